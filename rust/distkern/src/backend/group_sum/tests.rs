//! Tests each backend's estimates of a contrast against their error bound.

use super::scorer::GroupSumScorer;
use super::{Contrast, GroupSums};
use crate::backend::planner::GroupSumPlan::{self, LookupTable, WeightedSum, WithinGroup};
use crate::backend::test_support::{BoundTestCase, InputKind, check_error_bounds};
use crate::error::Result;
use crate::inference::PermutationStatistic;
use crate::numeric::DoubleDouble;
use crate::permutation::PermutationLayout;

/// Weights like the energy test's: row effects matter only through the diagonal.
pub(crate) fn create_zero_sum_contrast(sizes: &[usize]) -> Contrast {
    let mean = DoubleDouble::from(1.0) / sizes.iter().sum::<usize>() as f64;
    Contrast::new(sizes, |a, b| mean - DoubleDouble::from(f64::from(a == b)) / sizes[a] as f64)
}

/// Weights that differ between groups too, and whose rows do not sum to zero.
pub(crate) fn create_general_contrast(sizes: &[usize]) -> Contrast {
    Contrast::new(sizes, |a, b| {
        DoubleDouble::from(if a == b { 1.0 } else { -0.7 }) / (sizes[a] * sizes[b]) as f64
    })
}

/// Checks the backend of `plan` on all group sizes and contrasts that it supports.
fn check_backend(case: &BoundTestCase, plan: GroupSumPlan, group_counts: &[usize]) -> Result<()> {
    let matrix = case.build_matrix(0)?;
    for sizes in case.list_group_sizes(group_counts) {
        let labelings = case.sample_labelings(&sizes);
        for contrast in [create_zero_sum_contrast(&sizes), create_general_contrast(&sizes)] {
            let sums = GroupSums::new(case.ctx, &matrix, &labelings[0], contrast, false)?;
            if sums.describe_workload().estimate_cost_ns(plan).is_some() {
                let mut scorer = GroupSumScorer::new(&sums, plan);
                case.assert_estimates_within_bounds(&mut scorer, &labelings)?;
            }
        }
    }
    Ok(())
}

#[test]
fn lookup_table_estimates_are_within_bound() {
    check_error_bounds("lookup table", &[2, 4, 37, 100], &InputKind::COMMON, |case| {
        check_backend(case, LookupTable, &[2, 3, 8])
    });
    check_error_bounds("lookup table, several tiles", &[600], &[InputKind::Multivariate], |case| {
        check_backend(case, LookupTable, &[2])
    });
}

#[test]
fn weighted_sum_estimates_are_within_bound() {
    check_error_bounds("weighted sum", &[4, 32, 37, 96], &InputKind::COMMON, |case| {
        check_backend(case, WeightedSum, &[3, 20])
    });
}

#[test]
fn within_group_estimates_are_within_bound() {
    check_error_bounds("within group", &[4, 36, 270], &InputKind::COMMON, |case| {
        check_backend(case, WithinGroup, if case.n > 100 { &[2] } else { &[2, 3, 18] })
    });
}

#[test]
fn linear_part_is_within_bound() {
    check_error_bounds("linear part", &[2, 3, 4, 7, 37, 150], &[InputKind::Additive], |case| {
        check_backend(case, WithinGroup, &[2, 3])?;
        check_backend(case, LookupTable, &[2, 3])
    });
}

/// Checks the score of `labels` under the contrast of `sums` against the literal formula.
fn check_score(case: &BoundTestCase, sums: &GroupSums, labels: &[u32], score: f64) -> Result<()> {
    let entries = case.compute_exact_entries(0)?;
    let terms = entries.indexed_iter().filter(|((i, j), _)| i != j).map(|((i, j), &entry)| {
        entry * sums.contrast.weights[[labels[i] as usize, labels[j] as usize]]
    });
    let error = (terms.sum::<DoubleDouble>() - score).to_f64();
    case.assert_within_bound(error, sums.compute_error_bound());
    Ok(())
}

#[test]
fn full_precision_group_sum_is_within_bound() {
    check_error_bounds("full-precision group sum", &[4, 7, 37], &InputKind::EXACT, |case| {
        let matrix = case.build_matrix(0)?;
        for sizes in case.list_group_sizes(&[2, 3]) {
            for labels in &case.sample_labelings(&sizes)[..4] {
                let contrast = create_general_contrast(&sizes);
                let sums = GroupSums::new(case.ctx, &matrix, labels, contrast, false)?;
                check_score(case, &sums, labels, sums.compute_score())?;
            }
        }
        Ok(())
    });
}

/// A single labeling with a small group is scored from that group's rows only.
#[test]
fn scores_by_the_smaller_group_are_within_bound() {
    check_error_bounds("smaller group", &[45, 150], &InputKind::EXACT, |case| {
        let matrix = case.build_matrix(0)?;
        for sizes in [[1, case.n - 1], [case.n - case.n / 8, case.n / 8]] {
            let labelings = case.sample_labelings(&sizes);
            let contrast = create_general_contrast(&sizes);
            let sums = GroupSums::new(case.ctx, &matrix, &labelings[0], contrast, false)?;
            let scorer =
                sums.create_scorer(case.ctx, &PermutationLayout::from_input_order(case.n, 1))?;
            for labels in &labelings[..4] {
                let score = scorer.compute_exact_scores(case.ctx, &[labels])?[0];
                check_score(case, &sums, labels, score)?;
            }
        }
        Ok(())
    });
}
