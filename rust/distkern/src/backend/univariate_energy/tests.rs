//! Tests the univariate energy's estimates and upper bounds against its exact scores.

use super::{EnergyIntegrand, SortedEnergy, SparseEnergy};
use crate::backend::group_sum::tests::create_zero_sum_contrast;
use crate::backend::test_support::{BoundTestCase, InputKind, check_error_bounds};
use crate::error::Result;
use crate::inference::{PackedLabelScorer, PermutationStatistic};
use crate::pairwise::{SortedValues, SparseColumn};
use crate::permutation::{PackedLabels, PermutationBatch, PermutationLayout, RESAMPLES_PER_BLOCK};

#[test]
fn sorted_energy_estimates_are_within_bound() {
    check_error_bounds("sorted energy", &[2, 4, 37, 3000], &[InputKind::Univariate], |case| {
        let matrix = case.build_matrix(0)?;
        case.list_group_sizes(&[2, 3, 15]).iter().try_for_each(|sizes| {
            let sorted = SortedValues::from_matrix(case.ctx, &matrix)?.expect("one column");
            let energy = SortedEnergy::new(&matrix, sorted, sizes, create_zero_sum_contrast);
            let mut scorer =
                energy.create_scorer(case.ctx, &PermutationLayout::from_input_order(case.n, 1))?;
            case.assert_estimates_within_bounds(&mut *scorer, &case.sample_labelings(sizes))
        })
    });
}

/// The case's column without zeros, with zeros below its other values, and with zeros among them.
fn create_sparse_columns(case: &BoundTestCase) -> Result<[SparseColumn; 3]> {
    let SortedValues { order, values } =
        SortedValues::from_matrix(case.ctx, &case.build_matrix(0)?)?.expect("one column");
    Ok([0..0, 0..case.n * 3 / 4, case.n / 8..case.n / 2].map(|zeros| {
        let soft_threshold = |value: f64| match zeros.clone().last() {
            Some(last) => value - value.clamp(values[zeros.start], values[last]),
            None => value,
        };
        let entries = order.iter().zip(&values).map(|(&row, &value)| (row, soft_threshold(value)));
        let (rows, values) = entries.filter(|entry| entry.1 != 0.0).unzip();
        SparseColumn::new(case.n, rows, values)
    }))
}

/// For every sparse column and set of group sizes, calls `check_column` with its scorer, a block of
/// `block_len` labelings, and the number of distinct labelings in it.
fn check_sparse_columns(
    case: &BoundTestCase,
    block_len: usize,
    check_column: impl Fn(&mut SparseEnergy, &PackedLabels, usize) -> Result<()>,
) -> Result<()> {
    let &BoundTestCase { ctx, n, .. } = case;
    let mut designs = case.list_group_sizes(&[2, 3, 10]);
    designs.extend((n > 150).then(|| vec![1, 3, 10, 30, 100, n - 144]));
    for sizes in &designs {
        let labelings = case.sample_labelings(sizes);
        let integrand = EnergyIntegrand::new(sizes);
        let labels: Vec<u32> =
            labelings.iter().cycle().take(block_len).flatten().copied().collect();
        let mut block =
            PackedLabels::new(ctx, n, PackedLabels::count_planes(sizes.len()), block_len)?;
        block.pack_labelings(ctx, 0, PermutationBatch::new(&labels, n))?;
        let rows: Vec<u32> = (0..n as u32).collect();
        assert_eq!(block.unpack_labels(&rows, block_len - 1), labels[labels.len() - n..]);
        for column in create_sparse_columns(case)? {
            check_column(&mut SparseEnergy::new(column, &integrand), &block, labelings.len())?;
        }
    }
    Ok(())
}

#[test]
fn sparse_energy_estimates_are_within_bound() {
    check_error_bounds("sparse energy", &[2, 4, 37, 700], &[InputKind::Univariate], |case| {
        check_sparse_columns(case, 150, |energy, block, distinct_count| {
            let estimates = energy.estimate_scores(case.ctx, block)?;
            for (index, estimate) in estimates.iter().enumerate().rev().take(distinct_count) {
                let exact = energy.compute_exact_score(case.ctx, block, index)?;
                case.assert_within_bound(estimate.score - exact, estimate.error_bound);
            }
            Ok(())
        })
    });
}

#[test]
fn exact_scores_are_within_bounds_from_segments() {
    check_error_bounds("upper bounds", &[1900], &[InputKind::Univariate], |case| {
        check_sparse_columns(case, RESAMPLES_PER_BLOCK, |energy, block, distinct_count| {
            let bounds = energy.compute_upper_bounds(case.ctx, block)?.unwrap_or_default();
            for (index, &bound) in bounds.iter().enumerate().step_by(101).take(distinct_count) {
                let exact = energy.compute_exact_score(case.ctx, block, index)?;
                case.assert_within_bound(exact, bound);
            }
            Ok(())
        })
    });
}
