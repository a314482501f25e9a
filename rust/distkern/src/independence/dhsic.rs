//! The d-variable Hilbert-Schmidt independence criterion (Pfister et al. 2018).

use super::dcov;
use super::hsic::Hsic;
use super::statistic::{IndependenceTest, name_by_index};
use crate::backend::{MultiwayProduct, ProductFactor, ProductForm, RowTerm};
use crate::capabilities;
use crate::error::Result;
use crate::input::Block;
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::{CenteredMatrix, MatrixKind};

pub(crate) const DEFINITION: IndependenceTest = IndependenceTest {
    capabilities: &capabilities::DHSIC,
    multiway_capabilities: &capabilities::MULTIWAY_DHSIC,
    family: MatrixKind::Kernel,
    min_rows: |blocks| 2 * blocks,
    ..dcov::DEFINITION
};

/// Tests whether the blocks are mutually independent, by
/// n [mean(prod K) + prod mean(K) - 2 mean(prod rowmean(K))] for their Gram matrices K.
/// It needs twice as many rows as blocks.
///
/// ```
/// use distkern::{Options, independence::dhsic, ndarray::Array1};
///
/// let bits = |bit: fn(usize) -> usize| Array1::from_shape_fn(40, |i| (bit(i) % 2) as f64);
/// let (x, y, xor) = (bits(|i| i), bits(|i| i / 2), bits(|i| i + i / 2));
/// assert!(dhsic([&x, &y, &xor], &Options::default())?.outcome.pvalue < 0.05);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn dhsic<'a>(
    blocks: impl IntoIterator<Item: Into<Block<'a>>>,
    options: &Options,
) -> Result<Hsic> {
    DEFINITION.run_test(&name_by_index(blocks), options, |ctx, design, mut blocks| {
        if let [x, y] = &blocks[..] {
            return Ok(Hsic::new(DEFINITION.test_pair(ctx, design, [x, y])?.1, &blocks));
        }
        let form = select_product_form(&blocks);
        if form == ProductForm::Direct {
            let unshifted = blocks.into_iter().map(|block| block.with_unshifted_kernel(ctx));
            blocks = unshifted.collect::<Result<_>>()?;
        }
        let (product, constant, unit) = build_product(&blocks, form);
        Ok(Hsic::new(DEFINITION.test_multiway(ctx, design, &product, constant, unit)?, &blocks))
    })
}

/// Selects the form with smaller terms, and so less cancellation: entries of wide kernels are all
/// near 1, while the product of many typical kernels is near 0.
fn select_product_form(blocks: &[CenteredMatrix]) -> ProductForm {
    let mean_minus_one = |k: usize| blocks[k].matrix.unit.scale_value(blocks[k].compute_mean());
    let is_expandable = blocks.iter().all(|block| block.matrix.is_kernel_minus_one());
    let magnitude = |form: ProductForm, offset: f64| {
        form.combine_entries(blocks.len(), |k| offset + mean_minus_one(k)).abs()
    };
    let is_smaller = || magnitude(ProductForm::Expanded, 0.0) < magnitude(ProductForm::Direct, 1.0);
    if is_expandable && is_smaller() { ProductForm::Expanded } else { ProductForm::Direct }
}

/// Returns the product, the constant term that its score omits, and the unit of both.
fn build_product<'p>(
    blocks: &'p [CenteredMatrix<'p>],
    form: ProductForm,
) -> (MultiwayProduct<'p>, f64, ScaleFactor) {
    let n = blocks[0].n();
    let (scales, unit) = compute_scales(blocks, form);
    let mut row_means: Vec<Vec<f64>> = Vec::new();
    let mut diagonals: Vec<Vec<f64>> = Vec::new();
    let mut factors = Vec::new();
    for (block, &scale) in blocks.iter().zip(&scales) {
        let diagonal = block.matrix.compute_diagonal();
        let rows = block.centering.row_sums.iter().zip(&diagonal);
        row_means.push(rows.map(|(sum, entry)| scale * ((sum + entry) / n as f64)).collect());
        diagonals.push(diagonal.iter().map(|entry| scale * entry).collect());
        let offsets = vec![0.0; n];
        factors.push(ProductFactor { block, scale, offsets, cancellation_magnitude: 0.0 });
    }
    let mut row_terms = vec![RowTerm { weight: -2.0, values: row_means }];
    let mut constant = 0.0;
    if diagonals.iter().all(|diagonal| diagonal.iter().all(|&entry| entry == diagonal[0])) {
        constant = form.combine_entries(blocks.len(), |k| diagonals[k][0]);
    } else {
        row_terms.push(RowTerm { weight: 1.0 / n as f64, values: diagonals });
    }
    let means =
        blocks.iter().zip(&scales).map(|(block, scale)| scale * block.compute_mean()).collect();
    (MultiwayProduct { form, factors, row_terms, means }, constant, unit)
}

/// The scale factor for each block's entries, and the unit of the resulting score.
fn compute_scales(blocks: &[CenteredMatrix], form: ProductForm) -> (Vec<f64>, ScaleFactor) {
    let units = blocks.iter().map(|block| block.matrix.unit);
    if form == ProductForm::Direct {
        let unit = units.fold(ScaleFactor::ONE, |product, unit| product * unit);
        return (vec![1.0; blocks.len()], unit);
    }
    // If even the narrowest kernel is extremely wide, only products of two entries are significant.
    // Scaling all blocks by one factor then prevents those from underflowing.
    let varying = blocks.iter().filter(|block| block.compute_mean() != 0.0);
    let exponent = varying.map(|block| 1 - block.matrix.unit.get_exponent()).min();
    let common_scale = ScaleFactor::from_exponent(exponent.unwrap_or(0));
    let scales = units.map(|unit| (unit * common_scale).scale_value(1.0).min(1.0)).collect();
    (scales, (common_scale * common_scale).recip())
}
