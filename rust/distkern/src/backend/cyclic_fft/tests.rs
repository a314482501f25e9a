//! Tests the estimates of circular shifts against their error bound.

use crate::backend::group_sum::tests::{create_general_contrast, create_zero_sum_contrast};
use crate::backend::test_support::{BoundTestCase, InputKind, check_error_bounds};
use crate::backend::{GroupSums, SortedEnergy, TwoBlockProduct};
use crate::cost_model::DIAGONAL_CACHE_MIN_ROWS;
use crate::error::Result;
use crate::inference::PermutationStatistic;
use crate::pairwise::{CenteredMatrix, SortedValues};
use crate::permutation::{
    PermutationBatch, PermutationDesign, PermutationLayout, PermutationTarget,
};

/// Even, odd, prime and padded lengths, with one task and with several.
const ROW_COUNTS: [usize; 6] = [2, 3, 32, 37, 77, 523];

/// Compares three shifts of up to three `cycles` with their exact scores.
fn check_shifts(
    case: &BoundTestCase,
    statistic: &dyn PermutationStatistic,
    target: PermutationTarget,
    layout: &PermutationLayout,
    cycles: &[Vec<u32>],
) -> Result<()> {
    let &BoundTestCase { ctx, n, .. } = case;
    let design = PermutationDesign::new(target, None);
    let cycles = &cycles[..if n > 100 { 1 } else { 3 }];
    let shift_scorer = statistic.create_shift_scorer(ctx, layout)?;
    let items = cycles.concat();
    let batch = PermutationBatch::new(&items, n);
    let estimates = shift_scorer.estimate_scores(ctx, &layout.fixed_rows, batch)?;
    let scorer = statistic.create_scorer(ctx, layout)?;
    for (cycle, estimates) in cycles.iter().zip(estimates.chunks(n)) {
        for shift in [0, 1, n - 1] {
            let shifted = design.apply_circular_shift(layout, cycle, shift);
            let exact = scorer.compute_exact_scores(ctx, &[&shifted])?[0];
            case.assert_within_bound(estimates[shift].score - exact, estimates[shift].error_bound);
        }
    }
    Ok(())
}

fn check_two_blocks(case: &BoundTestCase, blocks: &[CenteredMatrix]) -> Result<()> {
    let pair = TwoBlockProduct::new(case.ctx, [&blocks[0], &blocks[1]])?;
    let layout = case.sample_layout(2);
    let target = PermutationTarget::Rows { row_count: case.n, block_count: 2 };
    check_shifts(case, &pair, target, &layout, &case.sample_permutations(&layout))
}

#[test]
fn shifts_of_blocks_are_within_bound() {
    check_error_bounds("shifts of blocks", &ROW_COUNTS, &InputKind::COMMON, |case| {
        let mut blocks = case.build_blocks(2)?;
        blocks[0].median_deviations = None;
        check_two_blocks(case, &blocks)
    });
}

#[test]
fn diagonal_cache_gives_identical_estimates() {
    let kinds = [InputKind::Gram];
    check_error_bounds("shifts of cached diagonals", &ROW_COUNTS[..5], &kinds, |case| {
        let layout = case.sample_layout(2);
        let blocks = case.build_blocks(2)?;
        let pair = TwoBlockProduct::new(case.ctx, [&blocks[0], &blocks[1]])?;
        let scorer = pair.create_shift_scorer(case.ctx, &layout)?;
        let cycles = case.sample_permutations(&layout)[..3].concat();
        let batch = PermutationBatch::new(&cycles, case.n);
        let estimate = || scorer.estimate_scores(case.ctx, &layout.fixed_rows, batch);
        let [direct, cached] =
            [false, true].map(|flag| DIAGONAL_CACHE_MIN_ROWS.run_with_override(flag, estimate));
        assert!(direct?.iter().zip(cached?).all(|(a, b)| a.score == b.score));
        DIAGONAL_CACHE_MIN_ROWS.run_with_override(true, || check_two_blocks(case, &blocks))
    });
}

#[test]
fn shifts_of_univariate_blocks_are_within_bound() {
    check_error_bounds("shifts of columns", &ROW_COUNTS, &[InputKind::Univariate], |case| {
        check_two_blocks(case, &case.build_blocks(2)?)
    });
}

#[test]
fn shifts_of_labels_are_within_bound() {
    check_error_bounds("shifts of labels", &ROW_COUNTS[..5], &InputKind::COMMON, |case| {
        let matrix = case.build_matrix(0)?;
        let layout = case.sample_layout(1);
        for sizes in case.list_group_sizes(&[2, 5]) {
            let cycles = case.sample_labelings(&sizes);
            let run = |statistic: &dyn PermutationStatistic| {
                let target = PermutationTarget::Labels(cycles[0].clone());
                check_shifts(case, statistic, target, &layout, &cycles)
            };
            for contrast in [create_zero_sum_contrast(&sizes), create_general_contrast(&sizes)] {
                run(&GroupSums::new(case.ctx, &matrix, &cycles[0], contrast, false)?)?;
            }
            let sorted = SortedValues::from_matrix(case.ctx, &matrix)?;
            if let (Some(sorted), 2) = (sorted, sizes.len()) {
                run(&SortedEnergy::new(&matrix, sorted, &sizes, create_zero_sum_contrast))?;
            }
        }
        Ok(())
    });
}
