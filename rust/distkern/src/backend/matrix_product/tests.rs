//! Tests each backend's estimates of a product against their error bound.

use ndarray::{Array2, Axis};

use super::{MultiwayProduct, ProductFactor, ProductForm, RowTerm, TwoBlockProduct};
use crate::backend::test_support::{BoundTestCase, InputKind, check_error_bounds};
use crate::cost_model::STORED_MATRIX_MIN_PERCENT;
use crate::error::Result;
use crate::inference::PermutationStatistic;
use crate::numeric::DoubleDouble;
use crate::pairwise::CenteredMatrix;

const KERNELS: [InputKind; 4] =
    [InputKind::Kernel, InputKind::NarrowKernel, InputKind::Laplacian, InputKind::Discrete];

fn check_scorer(
    case: &BoundTestCase,
    statistic: &dyn PermutationStatistic,
    block_count: usize,
) -> Result<()> {
    let layout = case.sample_layout(block_count);
    let mut scorer = statistic.create_scorer(case.ctx, &layout)?;
    case.assert_estimates_within_bounds(&mut *scorer, &case.sample_permutations(&layout))
}

fn check_two_blocks(case: &BoundTestCase) -> Result<()> {
    let blocks = case.build_blocks(2)?;
    check_scorer(case, &TwoBlockProduct::new(case.ctx, [&blocks[0], &blocks[1]])?, 2)
}

#[test]
fn tiled_estimates_are_within_bound() {
    check_error_bounds("tiled", &[3, 4, 37, 128, 290], &InputKind::COMMON, |case| {
        // Without its sorted deviations, a univariate block is read as a matrix too.
        let mut blocks = case.build_blocks(2)?;
        blocks[0].median_deviations = None;
        check_scorer(case, &TwoBlockProduct::new(case.ctx, [&blocks[0], &blocks[1]])?, 2)
    });
}

#[test]
fn prefix_sum_tree_estimates_are_within_bound() {
    let row_counts = [2, 3, 4, 5, 9, 37, 290, 5000];
    check_error_bounds("prefix-sum tree", &row_counts, &[InputKind::Univariate], |case| {
        assert!(case.build_blocks(2)?.iter().all(|block| block.median_deviations.is_some()));
        check_two_blocks(case)
    });
}

#[test]
fn diagonal_part_is_within_bound() {
    let row_counts = [2, 3, 7, 37, 290];
    check_error_bounds("diagonal part", &row_counts, &[InputKind::Diagonal], check_two_blocks);
}

#[test]
fn full_precision_product_is_within_bound() {
    let row_counts = [2, 3, 4, 7, 37, 100];
    check_error_bounds("full-precision product", &row_counts, &InputKind::EXACT, |case| {
        let double_center = |block: usize| {
            let entries = case.compute_exact_entries(block)?;
            let n = case.n as f64;
            let means =
                entries.map_axis(Axis(0), |row| row.iter().copied().sum::<DoubleDouble>() / n);
            let mean = means.iter().copied().sum::<DoubleDouble>() / n;
            let get_entry = |(i, j): (usize, usize)| entries[[i, j]] - means[i] - means[j] + mean;
            Result::Ok(Array2::from_shape_fn(entries.dim(), get_entry))
        };
        let [x, y] = [double_center(0)?, double_center(1)?];
        let expected: DoubleDouble = x.iter().zip(&y).map(|(&x, &y)| x * y).sum();
        let blocks = case.build_blocks(2)?;
        let pair = TwoBlockProduct::new(case.ctx, [&blocks[0], &blocks[1]])?;
        case.assert_within_bound((expected - pair.sum).to_f64(), pair.error_bound);
        Ok(())
    });
}

/// Checks a product of `count` factors, which cycle through the `blocks`. With `is_centered`, the
/// offsets remove their row effects.
fn check_multiway(
    case: &BoundTestCase,
    blocks: &[CenteredMatrix],
    form: ProductForm,
    count: usize,
    scale: f64,
    is_centered: bool,
) -> Result<()> {
    let blocks = blocks.iter().cycle().take(count);
    let scale_effects = |block: &CenteredMatrix, scale: f64| -> Vec<f64> {
        block.centering.row_effects.iter().map(|effect| scale * effect).collect()
    };
    let values = blocks.clone().map(|block| scale_effects(block, scale)).collect();
    let factors = blocks.map(|block| {
        let offsets = scale_effects(block, -scale * f64::from(is_centered));
        ProductFactor { block, scale, offsets, cancellation_magnitude: 0.0 }
    });
    let row_terms = vec![RowTerm { weight: -2.0, values }];
    let product =
        MultiwayProduct { form, factors: factors.collect(), row_terms, means: Vec::new() };
    check_scorer(case, &product, count)
}

#[test]
fn stored_matrix_estimates_are_within_bound() {
    check_error_bounds("stored matrices", &[6, 37, 150], &InputKind::COMMON, |case| {
        let blocks = case.build_blocks(4)?;
        STORED_MATRIX_MIN_PERCENT.run_with_override(true, || {
            check_multiway(case, &blocks, ProductForm::Direct, 3, -1.0, false)?;
            check_multiway(case, &blocks, ProductForm::Expanded, 3, -1.0, true)?;
            if case.n < 50 {
                // With 48 factors of small entries, their powers underflow.
                check_multiway(case, &blocks, ProductForm::Expanded, 48, 1e-8, false)?;
            }
            check_multiway(case, &blocks, ProductForm::Expanded, 4, -1.0, false)
        })
    });
}

#[test]
fn expanded_coordinate_estimates_are_within_bound() {
    let run = |case: &BoundTestCase, is_centered: bool| {
        let blocks = case.build_blocks(4)?;
        STORED_MATRIX_MIN_PERCENT.run_with_override(false, || {
            check_multiway(case, &blocks, ProductForm::Expanded, 3, -1.0, is_centered)?;
            check_multiway(case, &blocks, ProductForm::Expanded, 5, -0.7, false)
        })
    };
    let distances = [InputKind::Univariate, InputKind::Multivariate];
    check_error_bounds("coordinates, distances", &[6, 37, 150], &distances, |case| run(case, true));
    check_error_bounds("coordinates, kernels minus 1", &[6, 37, 150], &KERNELS, |case| {
        run(case, false)
    });
}

#[test]
fn direct_coordinate_estimates_are_within_bound() {
    check_error_bounds("coordinates, kernels", &[6, 37, 150], &KERNELS, |case| {
        let blocks = case.build_blocks(4)?.into_iter().map(|x| x.with_unshifted_kernel(case.ctx));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        STORED_MATRIX_MIN_PERCENT.run_with_override(false, || {
            check_multiway(case, &blocks, ProductForm::Direct, 3, 1.0, false)?;
            check_multiway(case, &blocks, ProductForm::Direct, 8, 1.0, false)
        })
    });
}

#[test]
fn estimates_over_several_cache_blocks_are_within_bound() {
    let kinds = [InputKind::Multivariate];
    check_error_bounds("coordinates, several cache blocks", &[530], &kinds, |case| {
        STORED_MATRIX_MIN_PERCENT.run_with_override(false, || {
            check_multiway(case, &case.build_blocks(4)?, ProductForm::Expanded, 3, -1.0, true)
        })
    });
}
