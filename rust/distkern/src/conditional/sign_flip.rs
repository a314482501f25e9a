//! A sum of squared column sums, and its distribution when the rows get random signs.

use faer::{Mat, MatRef};

use crate::error::Result;
use crate::inference::QuadraticForm;
use crate::linalg::dense::{add_product, create_numerical_error};
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::tall_product::{combine_columns, compute_cross_product, compute_gram};
use crate::numeric::{
    UNIT_ROUNDOFF, compute_cube_root_moments, compute_symmetric_eigenvalues, dot,
};
use crate::runtime::ExecutionContext;

pub(super) const RESAMPLES_PER_TASK: usize = 48;
const PANEL_ROWS: usize = 512;

pub(super) struct SignFlipForm {
    terms: FeatureMatrix,
    diagonal: Vec<f64>,
    pub null: QuadraticForm,
}

impl SignFlipForm {
    /// With K the inner products of the rows of `terms`, a resample is s' K s. For independent signs
    /// s its mean is the trace. With K0 for K minus its diagonal d, its variance is 2 tr K0^2, and
    /// its third central moment is 8 tr K0^3 = 8 (tr K^3 - 3 sum d_i (K^2)_ii + 2 sum d_i^3).
    pub fn new(ctx: &ExecutionContext, terms: FeatureMatrix) -> Result<Self> {
        let columns = terms.columns();
        let gram = compute_gram(ctx, &columns)?;
        let eigenvalues = compute_symmetric_eigenvalues(gram.as_ref(), None)
            .ok_or_else(create_numerical_error)?;
        let products = combine_columns(ctx, &columns, gram.as_ref())?;
        let mut diagonal = vec![0.0; terms.row_count()];
        let mut square_diagonal = vec![0.0; terms.row_count()];
        for (column, product) in columns.iter().zip(products.columns()) {
            ctx.check_cancelled()?;
            diagonal.iter_mut().zip(*column).for_each(|(sum, value)| *sum += value * value);
            square_diagonal
                .iter_mut()
                .zip(*column)
                .zip(product)
                .for_each(|((sum, a), b)| *sum += a * b);
        }
        let sum_powers = |values: &[f64], power| values.iter().map(|v| v.powi(power)).sum::<f64>();
        let cube_trace = sum_powers(&eigenvalues, 3) - 3.0 * dot(&diagonal, &square_diagonal)
            + 2.0 * sum_powers(&diagonal, 3);
        let null = QuadraticForm {
            mean: sum_powers(&diagonal, 1),
            variance: 2.0 * (sum_powers(&eigenvalues, 2) - sum_powers(&diagonal, 2)).max(0.0),
            third_moment: 8.0 * cube_trace,
            eigenvalues,
        };
        Ok(Self { terms, diagonal, null })
    }

    /// The correlation of two forms under the same signs, whose covariance is 2 tr(K0 L0).
    pub fn compute_correlation(&self, ctx: &ExecutionContext, other: &Self) -> Result<f64> {
        let products = compute_cross_product(ctx, &self.terms.columns(), &other.terms.columns())?;
        let covariance = 2.0 * (products.squared_norm_l2() - dot(&self.diagonal, &other.diagonal));
        Ok((covariance / (self.null.variance * other.null.variance).sqrt()).clamp(0.0, 1.0))
    }

    /// -E[(Q - mean) / deviation; Q < value] for the gamma distribution Q with the form's moments,
    /// which is `value` times the density, over the root of the shape.
    pub fn compute_partial_moment(&self, value: f64) -> f64 {
        const RELATIVE_STEP: f64 = 0.01;
        let [below, above] = [-RELATIVE_STEP, RELATIVE_STEP]
            .map(|step| self.null.compute_pvalue(value * (1.0 + step)));
        (below - above) / (2.0 * RELATIVE_STEP) * self.null.variance.sqrt() / self.null.mean
    }

    /// The values of up to `RESAMPLES_PER_TASK` resamples, whose labels 0 and 1 mean plus and minus.
    pub fn evaluate(&self, ctx: &ExecutionContext, resamples: &[&[u32]]) -> Result<Vec<f64>> {
        // Always the full width, so that a resample rounds alike in any batch.
        let mut sums = Mat::zeros(self.terms.width(), RESAMPLES_PER_TASK);
        let mut signs = Vec::new();
        for start in (0..self.terms.row_count()).step_by(PANEL_ROWS) {
            ctx.check_cancelled()?;
            let panel = start..self.terms.row_count().min(start + PANEL_ROWS);
            signs.clear();
            for labels in resamples {
                signs.extend(
                    labels[panel.clone()].iter().map(|&label| f64::from(1 - 2 * label as i32)),
                );
            }
            signs.resize(RESAMPLES_PER_TASK * panel.len(), 0.0);
            let signs = MatRef::from_column_major_slice(&signs, panel.len(), RESAMPLES_PER_TASK);
            add_product(sums.as_mut(), self.terms.view().get(panel, ..).transpose(), signs);
        }
        Ok((0..resamples.len()).map(|k| dot(sums.col_as_slice(k), sums.col_as_slice(k))).collect())
    }

    /// Those of the chi-square that has the form's mean and variance.
    fn compute_df(&self) -> f64 {
        2.0 * self.null.mean.powi(2) / self.null.variance
    }

    /// About the value that a chi-square with one degree of freedom exceeds as rarely.
    pub fn convert_to_score(&self, value: f64) -> f64 {
        match_quantile(value / self.null.mean, self.compute_df(), 1.0)
    }

    pub fn convert_from_score(&self, score: f64) -> f64 {
        self.null.mean * match_quantile(score, 1.0, self.compute_df())
    }

    /// A bound on the rounding error of a resample near `score`. The sum of a column t errs by at
    /// most n u sum |t| <= n u sqrt(n) |t|, and its square by twice the sum times that.
    pub fn bound_rounding_error(&self, score: f64) -> f64 {
        let n = self.terms.row_count() as f64;
        let value = self.convert_from_score(score);
        let error = 2.0 * n * UNIT_ROUNDOFF * (n * self.null.mean * value).sqrt();
        (self.convert_to_score(value + error) - self.convert_to_score(value)).abs()
            + 64.0 * UNIT_ROUNDOFF * score
    }

    pub fn count_entries(&self) -> usize {
        self.terms.row_count() * self.terms.width()
    }
}

/// Maps `ratio`, a chi-square over its `source_df`, to the same quantile for `target_df`.
fn match_quantile(ratio: f64, source_df: f64, target_df: f64) -> f64 {
    let (source_mean, source_variance) = compute_cube_root_moments(source_df);
    let (target_mean, target_variance) = compute_cube_root_moments(target_df);
    (target_mean + (ratio.cbrt() - source_mean) * (target_variance / source_variance).sqrt())
        .max(0.0)
        .powi(3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn test_moments_match_enumeration_of_all_signs() -> Result<()> {
        Options::default().run_with_context(|ctx| {
            let entry = |i: usize, j: usize| ((i * i + 3 * j) as f64).sin() + 0.1 * i as f64;
            let terms = FeatureMatrix::from_fn(ctx, 9, 3, |j, output| {
                (0..9).for_each(|i| output[i] = entry(i, j))
            })?;
            let form = SignFlipForm::new(ctx, terms)?;
            let mut values = Vec::new();
            for bits in 0..512 {
                let labels: Vec<u32> = (0..9).map(|i| bits >> i & 1).collect();
                values.extend(form.evaluate(ctx, &[&labels])?);
            }
            let moment = |power| {
                values.iter().map(|v| (v - form.null.mean).powi(power)).sum::<f64>() / 512.0
            };
            assert!(moment(1).abs() < 1e-12 * form.null.mean);
            assert!((moment(2) / form.null.variance - 1.0).abs() < 1e-12);
            assert!((moment(3) / form.null.third_moment - 1.0).abs() < 1e-12);
            assert!((form.convert_from_score(form.convert_to_score(40.0)) - 40.0).abs() < 1e-10);
            Ok(())
        })
    }
}
