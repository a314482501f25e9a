//! Forward selection of single functions, given a ridge regression (orthogonal least squares).

use faer::Mat;

use super::ridge::Ridge;
use crate::error::Result;
use crate::linalg::dense::Cholesky;
use crate::linalg::tall_product::{combine_columns, compute_cross_product};
use crate::linalg::vector::{add_scaled, find_maximum, scale_vector, subtract_vectors};
use crate::numeric::dot;
use crate::runtime::ExecutionContext;

/// A candidate is redundant if the model leaves less than this fraction of its sum of squares.
const MIN_NOVELTY: f64 = 1e-6;

pub(super) struct Selection {
    /// The selected candidates, and their coefficients.
    pub indices: Vec<usize>,
    pub coefficients: Vec<f64>,
    pub residuals: Vec<f64>,
}

/// Adds the best of `candidates` to `ridge`, without a penalty, while `score` is positive. Its
/// arguments are a candidate's index, the number selected so far, the reduction in the residual sum
/// of squares, and the candidate's sum of squares that the model does not explain.
pub(super) fn select_forward(
    ctx: &ExecutionContext,
    ridge: &Ridge,
    target: &[f64],
    candidates: &[&[f64]],
    score: &dyn Fn(usize, usize, f64, f64) -> f64,
) -> Result<Selection> {
    let count = candidates.len();
    let solved = ridge.compute_residuals(ctx, &[candidates, &[target]].concat())?;
    let solved = solved.columns();
    let products = compute_cross_product(ctx, candidates, &solved)?;
    let floors: Vec<f64> =
        candidates.iter().map(|column| MIN_NOVELTY * dot(column, column)).collect();
    let mut novelties: Vec<f64> = (0..count).map(|j| products[(j, j)]).collect();
    let mut covariances = products.col_as_slice(count).to_vec();
    let mut factor: Vec<Vec<f64>> = Vec::new();
    let mut indices = Vec::new();
    loop {
        ctx.check_cancelled()?;
        let (best, best_score) = find_maximum((0..count).map(|j| {
            let reduction = covariances[j].powi(2) / novelties[j];
            if novelties[j] > floors[j] {
                score(j, indices.len(), reduction, novelties[j])
            } else {
                0.0
            }
        }));
        if best_score <= 0.0 {
            break;
        }
        let mut column = products.col_as_slice(best).to_vec();
        factor.iter().for_each(|earlier| add_scaled(&mut column, -earlier[best], earlier));
        let pivot = novelties[best].sqrt();
        scale_vector(&mut column, 1.0 / pivot);
        let projection = covariances[best] / pivot;
        add_scaled(&mut covariances, -projection, &column);
        novelties.iter_mut().zip(&column).for_each(|(novelty, value)| *novelty -= value * value);
        novelties[best] = 0.0;
        factor.push(column);
        indices.push(best);
    }
    if indices.is_empty() {
        return Ok(Selection {
            indices,
            coefficients: Vec::new(),
            residuals: solved[count].to_vec(),
        });
    }
    let gram =
        Mat::from_fn(indices.len(), indices.len(), |i, j| products[(indices[i], indices[j])]);
    let right = Mat::from_fn(indices.len(), 1, |i, _| products[(indices[i], count)]);
    let coefficients =
        Cholesky::new(gram.as_ref(), &|i| 1e-3 * floors[indices[i]])?.solve(right.as_ref());
    let selected: Vec<&[f64]> = indices.iter().map(|&j| solved[j]).collect();
    let fitted = combine_columns(ctx, &selected, coefficients.as_ref())?;
    let residuals = subtract_vectors(solved[count], fitted.column(0));
    Ok(Selection { indices, coefficients: coefficients.col_as_slice(0).to_vec(), residuals })
}
