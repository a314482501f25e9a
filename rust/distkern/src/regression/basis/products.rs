//! A greedy choice among the products of two covariates, or of functions that are already in use.
//!
//! A selected product is a factor in later rounds, as in MARS (Friedman 1991), so products of three
//! or more arise too, and so do slopes that vary with a season or across a jump.

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::tall_product::compute_cross_product;
use crate::linalg::vector::{
    as_slices, multiply_into, multiply_vectors, sort_descending, standardize,
};
use crate::regression::covariates::{MAX_QUADRATIC_COORDINATES, compute_quadratic_terms};
use crate::regression::forward_selection::select_forward;
use crate::runtime::ExecutionContext;

/// Time a row is quadratic in the number of operands, which are coordinates and the latest factors.
const MAX_COORDINATES: usize = 256;
const MAX_FACTORS: usize = 48;
/// This many products with the largest marginal scores, and of significant subsets, are candidates.
const MAX_CANDIDATES: usize = 48;
const MAX_SUBSETS: usize = 6;
/// The k-th of m products needs a chi-square of 2 ln(m / k) plus this, which controls their FDR.
const THRESHOLD_OFFSET: f64 = 1.0;
/// All pairs are proposed as one group if their mean score has this z-score, and they are few.
const MIN_DENSE_ZSCORE: f64 = 2.5;
const MAX_DENSE_WIDTH: usize = 500;

#[derive(Default)]
pub(super) struct ProductProposer {
    has_proposed_all_pairs: bool,
}

/// For each pair of `operands`, the chi-square of their product, robust to unequal noise variances.
fn score_pairs(
    ctx: &ExecutionContext,
    operands: &FeatureMatrix,
    residuals: &[f64],
) -> Result<Vec<(f64, [usize; 2])>> {
    let n = residuals.len();
    let count = operands.width();
    let square = |matrix: &FeatureMatrix| {
        FeatureMatrix::from_fn(ctx, n, count, |j, output| {
            multiply_into(matrix.column(j), matrix.column(j), output)
        })
    };
    let weighted = FeatureMatrix::from_fn(ctx, n, count, |j, output| {
        multiply_into(operands.column(j), residuals, output)
    })?;
    let sums = compute_cross_product(ctx, &weighted.columns(), &operands.columns())?;
    let variances =
        compute_cross_product(ctx, &square(&weighted)?.columns(), &square(operands)?.columns())?;
    let pairs = (0..count).flat_map(|i| (0..i).map(move |j| (i, j)));
    Ok(pairs.map(|(i, j)| (sums[(i, j)].powi(2) / variances[(i, j)].max(1e-300), [i, j])).collect())
}

impl BasisProposer for ProductProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let covariates = context.basis.covariates;
        let mut operands = covariates.coordinates();
        operands.truncate(MAX_COORDINATES);
        let coordinate_count = operands.len();
        operands
            .extend(context.basis.factors.iter().rev().take(MAX_FACTORS).map(|factor| &factor[..]));
        let mut operands = FeatureMatrix::from_columns(ctx, &operands)?;
        operands.columns_mut().for_each(|column| _ = standardize(column));
        let mut pairs = score_pairs(ctx, &operands, context.residuals)?;
        let mut proposals = Vec::new();

        // Many weak interactions, none of which is significant alone.
        let dense_count = coordinate_count * (coordinate_count - 1) / 2;
        let excess: f64 = pairs[..dense_count].iter().map(|pair| pair.0 - 1.0).sum();
        if coordinate_count > MAX_QUADRATIC_COORDINATES
            && dense_count <= MAX_DENSE_WIDTH
            && excess > MIN_DENSE_ZSCORE * (2.0 * dense_count as f64).sqrt()
            && !std::mem::replace(&mut self.has_proposed_all_pairs, true)
        {
            let group = compute_quadratic_terms(ctx, &operands.columns()[..coordinate_count])?;
            proposals.push(Proposal::new(vec![group], 0.0));
        }

        let log_count = (pairs.len().max(MAX_CANDIDATES) as f64).ln();
        sort_descending(&mut pairs, |pair| pair.0);
        let mut candidates: Vec<Vec<f64>> = Vec::new();
        // Marginal scores understate what the model has partly absorbed, so this bound is lower.
        if pairs.first().is_some_and(|pair| pair.0 > 1.5 * log_count) {
            let multiply = |(_, [i, j]): &(f64, [usize; 2])| {
                multiply_vectors(operands.column(*i), operands.column(*j))
            };
            candidates.extend(pairs.iter().take(MAX_CANDIDATES).map(multiply));
        }
        for subset in context
            .find_significant_subsets(MAX_SUBSETS)
            .into_iter()
            .filter(|subset| subset.len() > 2)
        {
            let columns = subset.iter().map(|&j| &covariates.columns[j].axis.values);
            candidates.push(columns.fold(vec![1.0; context.target.len()], |product, column| {
                multiply_vectors(&product, column)
            }));
        }
        if candidates.is_empty() {
            return Ok(proposals);
        }
        candidates.iter_mut().for_each(|column| _ = standardize(column));
        let threshold = |selected: usize| {
            2.0 * (log_count - (1.0 + selected as f64).ln()).max(1.0) + THRESHOLD_OFFSET
        };
        let score = |_, selected, reduction: f64, _| {
            reduction / context.model.noise_variance - threshold(selected)
        };
        let selection =
            select_forward(ctx, context.ridge, context.target, &as_slices(&candidates), &score)?;
        let selected: Vec<&[f64]> = selection.indices.iter().map(|&j| &candidates[j][..]).collect();
        if !selected.is_empty() {
            let mut proposal =
                Proposal::new(vec![FeatureMatrix::from_columns(ctx, &selected)?], log_count / 2.0);
            selected.iter().for_each(|product| proposal.add_factor(product));
            proposals.push(proposal);
        }
        Ok(proposals)
    }
}
