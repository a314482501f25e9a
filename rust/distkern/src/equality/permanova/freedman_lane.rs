//! PERMANOVA with covariates, whose resamples permute the design against the residual matrix
//! (Freedman and Lane 1983).
//!
//! Let G be the residual matrix, and T = N + R its trace. The data's ratio is N / D, where D is R
//! or the studentized denominator. With a = D / (N + D) and b = N / (N + D), a resample reaches
//! that ratio exactly when a N* - b D* + b T reaches b T. That is linear in G for each form of D*.

use std::sync::OnceLock;

use super::projection::{DesignBasis, DesignForm, ResidualCoordinates, compensated_dot};
use super::quadratic_forms::FormScore;
use crate::backend::{DENOMINATOR_FLOOR, GroupSums, TwoBlockProduct};
use crate::error::{Result, reject_argument};
use crate::inference::{CalibrationPlan, CyclicShiftCost, ObservedScore, Outcome};
use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF, compute_centered_norm, dot, sum_compensated};
use crate::pairwise::Matrix;
use crate::runtime::ExecutionContext;

/// A row whose leverage is within this of 1 has no residual.
const MIN_RESIDUAL_LEVERAGE: f64 = 1e-9;
/// Weights that are all within this of 1 are those of a balanced design, for which D is R.
const BALANCE_TOLERANCE: f64 = 1e-11;

/// A bias in D is corrected if it shifts the score by this many null standard deviations.
const MAX_BIAS: f64 = 0.25;

/// Sums of squares, in the matrix's units.
#[derive(Clone, Copy)]
pub(super) struct SumsOfSquares {
    pub between: f64,
    pub residual: f64,
    /// D before its floor, or R where resamples are ordered by F.
    pub weighted_residual: f64,
    /// A bound on the rounding error of `between` and `residual`.
    pub error: f64,
}

impl SumsOfSquares {
    pub fn get_floored_denominator(&self) -> f64 {
        self.weighted_residual.max(DENOMINATOR_FLOOR * self.residual)
    }
}

/// A linear model with covariates, fitted to a distance matrix.
pub(super) struct CovariateFit<'f> {
    matrix: &'f Matrix<'f>,
    matrix_norm: f64,
    /// The covariates' vectors, and then the groups'.
    basis: &'f DesignBasis,
    covariate_rank: usize,
    row_sums: &'f [f64],
    /// The matrix times each vector of the basis.
    images: Vec<Vec<f64>>,
    /// Each row's weight in D, minus 1. Empty if D is R.
    excess_weights: Vec<f64>,
    /// If set, the observed score exceeds the threshold b T.
    is_bias_corrected: bool,
    pub squares: SumsOfSquares,
}

/// H[i,i] / E[i,i], scaled so that it is 1 in a balanced design, minus 1.
fn compute_excess_weights(basis: &[Vec<f64>], covariate_rank: usize) -> Vec<f64> {
    let row_count = basis[0].len();
    let get_leverage =
        |vectors: &[Vec<f64>], row: usize| vectors.iter().map(|v| v[row] * v[row]).sum::<f64>();
    let leverages = (0..row_count).map(|row| {
        let residual = 1.0 - 1.0 / row_count as f64 - get_leverage(basis, row);
        (get_leverage(&basis[covariate_rank..], row), residual)
    });
    let leverages: Vec<(f64, f64)> = leverages.collect();
    let fitted_exactly = leverages.iter().filter(|row| row.1 <= MIN_RESIDUAL_LEVERAGE);
    let pooled_weight: f64 = fitted_exactly.map(|row| row.0).sum();
    let residual_df = (row_count - 1 - basis.len()) as f64;
    let group_df = (basis.len() - covariate_rank) as f64;
    let compute_excess = |&(group, residual): &(f64, f64)| match residual {
        ..=MIN_RESIDUAL_LEVERAGE => 0.0,
        _ => (group / residual * residual_df + pooled_weight) / group_df - 1.0,
    };
    let excess: Vec<f64> = leverages.iter().map(compute_excess).collect();
    if excess.iter().all(|weight| weight.abs() <= BALANCE_TOLERANCE) { Vec::new() } else { excess }
}

impl<'f> CovariateFit<'f> {
    /// `name` identifies the input in error messages.
    pub fn new(
        ctx: &ExecutionContext,
        name: &str,
        matrix: &'f Matrix<'f>,
        sums: &'f GroupSums,
        basis: &'f DesignBasis,
        covariate_rank: usize,
        is_studentized: bool,
    ) -> Result<Self> {
        let vectors = &basis.vectors;
        let images = matrix.multiply_vectors(ctx, vectors)?;
        let get_squares = |k: usize| -compensated_dot(&vectors[k], &images[k]) / 2.0;
        // The error of a unit vector's quadratic form is the entries' error plus 12 roundoffs,
        // times the norm.
        let matrix_norm = sums.compute_norm();
        let error = (matrix.relative_error + 12.0 * UNIT_ROUNDOFF)
            * (vectors.len() + 1) as f64
            * matrix_norm;
        let flush_to_zero = |value: f64| if value.abs() <= error { 0.0 } else { value };
        let between = flush_to_zero((covariate_rank..vectors.len()).map(get_squares).sum());
        let explained: f64 = (0..covariate_rank).map(get_squares).sum();
        let residual = flush_to_zero(sums.compute_total_sum_of_squares() - explained - between);
        if residual < 0.0 || between + residual < 0.0 {
            return reject_argument(
                name,
                "has a negative residual sum of squares after fitting given, because its distances \
                 are far from Euclidean. Use their square roots",
            );
        }
        let excess_weights = match is_studentized && residual > 0.0 {
            true => compute_excess_weights(vectors, covariate_rank),
            false => Vec::new(),
        };
        let squares = SumsOfSquares { between, residual, weighted_residual: residual, error };
        let mut fit = Self {
            matrix,
            matrix_norm,
            basis,
            covariate_rank,
            row_sums: sums.row_sums(),
            images,
            excess_weights,
            is_bias_corrected: false,
            squares,
        };
        if !fit.excess_weights.is_empty() {
            fit.squares.weighted_residual +=
                fit.sum_weighted_residuals(ctx, &fit.excess_weights)?;
        }
        Ok(fit)
    }

    /// The sum over rows of `weights` times (E G E)[i,i]. With u running over the basis and
    /// the constant unit vector, that entry is sum(u[i] (M u)[i]) - sum(u[i] v[i] u' M v) / 2.
    fn sum_weighted_residuals(&self, ctx: &ExecutionContext, weights: &[f64]) -> Result<f64> {
        let row_sums = self.row_sums;
        let root = (row_sums.len() as f64).sqrt();
        let constant = vec![1.0 / root; row_sums.len()];
        let constant_image: Vec<f64> = row_sums.iter().map(|sum| sum / root).collect();
        let pairs =
            self.basis.vectors.iter().zip(&self.images).chain([(&constant, &constant_image)]);
        let pairs: Vec<_> = pairs.collect();
        let cost_ns = (2 * pairs.len() * pairs.len() * row_sums.len()) as f64;
        let terms = ctx.map_parallel(&pairs, cost_ns, |ctx, &(u, image)| {
            ctx.check_cancelled()?;
            let weighted: Vec<f64> = u.iter().zip(weights).map(|(u, w)| u * w).collect();
            let cross = pairs.iter().map(|&(v, _)| dot(&weighted, v) * compensated_dot(v, image));
            Ok(compensated_dot(&weighted, image) - sum_compensated(cross).to_f64() / 2.0)
        })?;
        Ok(sum_compensated(terms).to_f64())
    }

    /// Estimates the downward bias of D under unequal dispersions.
    ///
    /// Row i's residual contains Q[i,j]^2 of row j's dispersion, which is therefore weighted by
    /// w[i] instead of w[j]. That dispersion is estimated by (E G E)[j,j] / E[j,j].
    fn estimate_bias(&self, ctx: &ExecutionContext) -> Result<f64> {
        let weights = &self.excess_weights;
        let constant = vec![1.0 / (weights.len() as f64).sqrt(); weights.len()];
        let vectors: Vec<_> = self.basis.vectors.iter().chain([&constant]).collect();
        let mut leverages = vec![0.0; weights.len()];
        let mut received_weights = vec![0.0; weights.len()];
        for &u in &vectors {
            ctx.check_cancelled()?;
            let weighted: Vec<f64> = u.iter().zip(weights).map(|(u, w)| u * w).collect();
            leverages.iter_mut().zip(u).for_each(|(sum, u)| *sum += u * u);
            for &v in &vectors {
                let product = dot(&weighted, v);
                let terms = received_weights.iter_mut().zip(u).zip(v);
                terms.for_each(|((sum, u), v)| *sum += product * u * v);
            }
        }
        let compute_row_bias = |row: usize| match 1.0 - leverages[row] {
            ..=MIN_RESIDUAL_LEVERAGE => 0.0,
            residual => (weights[row] * leverages[row] - received_weights[row]) / residual,
        };
        let row_biases: Vec<f64> = (0..weights.len()).map(compute_row_bias).collect();
        self.sum_weighted_residuals(ctx, &row_biases)
    }

    /// Calibrates by permutation within cells. On high-dimensional data that null is so narrow that
    /// a bias of a few percent in D matters. The bias is then added to the observed D, which is
    /// conservative.
    pub fn calibrate_within_cells(
        &mut self,
        ctx: &ExecutionContext,
        plan: &CalibrationPlan,
    ) -> Result<Outcome> {
        let outcome = self.calibrate_ratio(ctx, plan)?;
        let scores = &outcome.null_distribution;
        if self.excess_weights.is_empty() || scores.is_empty() {
            return Ok(outcome);
        }
        let bias = self.estimate_bias(ctx)?;
        let group_df = self.basis.vectors.len() - self.covariate_rank;
        let residual_df = self.matrix.n() - 1 - self.basis.vectors.len();
        let null_sd = compute_centered_norm(scores) / (scores.len() as f64).sqrt();
        if bias * group_df as f64 <= MAX_BIAS * null_sd * residual_df as f64 {
            return Ok(outcome);
        }
        self.squares.weighted_residual += bias;
        self.is_bias_corrected = true;
        self.calibrate_ratio(ctx, plan)
    }

    /// The linear forms for D* and, if it can be the larger, for its floor.
    fn build_forms(&self, ctx: &ExecutionContext, denominator: f64) -> Result<Vec<DesignForm>> {
        let SumsOfSquares { between, residual, error, .. } = self.squares;
        let divisor = (between + denominator).max((between + residual) / 4.0).max(error);
        let (a, b) =
            if between == 0.0 { (1.0, 0.0) } else { (denominator / divisor, between / divisor) };
        // R* is T minus the forms of all the basis's vectors.
        let get_weights = |fraction: f64| -> Vec<f64> {
            let is_group = (0..self.basis.vectors.len()).map(|k| k >= self.covariate_rank);
            is_group.map(|is_group| f64::from(is_group) * a + fraction * b).collect()
        };
        let build_unweighted = |fraction: f64| {
            let offset = (1.0 - fraction) * b * (between + residual);
            DesignForm::new(self.basis.vectors.clone(), get_weights(fraction), Vec::new(), offset)
        };
        if self.excess_weights.is_empty() || between == 0.0 {
            return Ok(vec![build_unweighted(1.0)]);
        }
        let diagonal = self.excess_weights.iter().map(|weight| -b * weight).collect();
        let weighted =
            DesignForm::with_residual_weights(ctx, self.basis, &get_weights(1.0), diagonal)?;
        // Every (E G E)[i,i] of Euclidean distances is at least 0.
        let stays_above_floor = self.matrix.is_definite()
            && self.excess_weights.iter().all(|weight| 1.0 + weight >= DENOMINATOR_FLOOR);
        let floor = (!stays_above_floor).then(|| build_unweighted(DENOMINATOR_FLOOR));
        Ok([weighted].into_iter().chain(floor).collect())
    }

    /// The outcome's null distribution holds the values of a N* - b D* + b T.
    pub fn calibrate_ratio(
        &self,
        ctx: &ExecutionContext,
        plan: &CalibrationPlan,
    ) -> Result<Outcome> {
        let SumsOfSquares { between, residual, weighted_residual, error } = self.squares;
        let denominator = self.squares.get_floored_denominator();
        let forms = self.build_forms(ctx, denominator)?;
        let rank = self.covariate_rank;
        let coordinates =
            ResidualCoordinates::new(&self.basis.vectors[..rank], &self.images[..rank]);
        let (residuals, residual_norm) =
            coordinates.build_matrix(ctx, self.matrix, self.matrix_norm)?;
        // Building a form's matrix takes two passes, and the floor's form is rarely used, so it is
        // lazy.
        let designs = [OnceLock::new(), OnceLock::new()];
        let pairs = [OnceLock::new(), OnceLock::new()];
        let get_pair = |ctx: &ExecutionContext, k: usize| {
            let design = designs[k].get_or_init(|| forms[k].build_matrix(ctx)).as_ref();
            let (design, norm) = design.map_err(Clone::clone)?;
            let pair =
                pairs[k].get_or_init(|| TwoBlockProduct::new(ctx, [&residuals, design])).as_ref();
            Ok((pair.map_err(Clone::clone)?, residual_norm * norm))
        };
        let active = if denominator > weighted_residual { forms.len() - 1 } else { 0 };
        let mut score = FormScore::new(ctx, &forms, &get_pair, active, between < 0.0)?;
        // Per unit of weight, D has at most three terms with the error of R.
        let max_weight = self.excess_weights.iter().fold(0.0, |max, weight| weight.abs().max(max));
        let between_fraction = (between / (between + denominator)).abs().min(1.0);
        let slope_error = 4.0 * error * (1.0 + 3.0 * max_weight * between_fraction);
        let score_error = forms.len() as f64 * score.active_pair.error_bound + slope_error;
        if self.is_bias_corrected {
            score.observed = 4.0 * (between + residual) * between / (between + denominator);
        }
        let observed = ObservedScore {
            // With Euclidean distances, no resample scores below an observed sum of squares of 0.
            is_nonnegative: self.matrix.is_definite() || between + residual == 0.0,
            ..ObservedScore::new(score.observed, score_error, ScaleFactor::from_exponent(-2))
        };
        plan.calibrate_statistic(ctx, &observed, &score, CyclicShiftCost::NEVER, || Ok(None))
    }
}
