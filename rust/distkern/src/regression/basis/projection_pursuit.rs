//! Kernels along the few directions in which a target is nonlinear (Friedman and Stuetzle 1981).
//!
//! The target is fitted by a linear function plus a polynomial along each direction. Directions are
//! added one at a time, and all are then rotated by Gauss-Newton steps. A kernel on all covariates
//! needs far more rows to learn the same surface.

use std::sync::Arc;

use faer::Mat;

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::dense::Cholesky;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::nystrom::compute_univariate_features;
use crate::linalg::tall_product::{combine_columns, compute_cross_product, compute_gram};
use crate::linalg::vector::{
    add_scaled, as_slices, compute_mean_square, find_maximum, gather_rows, multiply_into,
    scale_vector, subtract_vectors,
};
use crate::numeric::{dot, hash_index};
use crate::regression::axis::{Axis, AxisKind};
use crate::regression::covariates::{LINEAR_GROUP, scale_rank};
use crate::runtime::ExecutionContext;
use crate::simd::vectorized;

/// Directions are sought on this many rows, and then corrected by one step on all of them.
const SAMPLE_ROWS: usize = 3000;
const MAX_DIRECTIONS: usize = 4;
/// With more coordinates, only the direction of the linear fit is used.
const MAX_COORDINATES: usize = 64;
/// Each direction u has Chebyshev polynomials of degrees 2 to `DEGREE` in u / sqrt(u^2 + SCALE^2).
const DEGREE: usize = 9;
const SCALE: f64 = 2.0;
const MAX_STEPS: usize = 10;
/// Steps end once one changes n ln(loss) by less than this.
const MIN_PROGRESS: f64 = 1.5;
/// The number of coordinate axes, and of arbitrary directions, that are tried as starts.
const START_COUNT: usize = 24;
/// A start is scored by the chi-square of the means in this many bins. Where the model shows no
/// signal, it needs this score.
const START_BINS: usize = 12;
const MIN_START_SCORE: f64 = 27.0;
/// The bandwidth and rank of the two kernels along a direction.
const COARSE_KERNEL: (f64, usize) = (1.2, 14);
const FINE_KERNEL: (f64, usize) = (0.35, 20);

#[derive(Default)]
pub(super) struct DirectionProposer {
    has_run: bool,
}

impl BasisProposer for DirectionProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let covariates = context.basis.covariates;
        let mut affine = covariates.basis.columns();
        affine.truncate(covariates.basis.ranges[LINEAR_GROUP].end);
        if std::mem::replace(&mut self.has_run, true)
            || affine.len() < 3
            || !covariates.columns.iter().any(|column| column.is_ordered())
        {
            return Ok(Vec::new());
        }
        let n = context.target.len();
        let all_rows = Pursuit { affine: &affine, target: context.target };
        let slopes =
            normalize_columns(compute_cross_product(ctx, &affine[1..], &[context.target])?);
        let mut directions = Mat::zeros(slopes.nrows(), 0);
        if slopes.nrows() <= MAX_COORDINATES {
            let rows = covariates.tree.sample_rows(SAMPLE_ROWS, Some(context.target));
            let sample = gather_rows(&[&affine[..], &[context.target]].concat(), &rows);
            let pursuit = Pursuit {
                affine: &as_slices(&sample[..affine.len()]),
                target: &sample[affine.len()],
            };
            directions = pursuit.find_directions(
                ctx,
                &slopes,
                if context.has_signal { 0.0 } else { MIN_START_SCORE },
            )?;
        }
        let is_nonlinear = directions.ncols() > 0;
        if !is_nonlinear && !context.has_signal {
            return Ok(Vec::new());
        } else if !is_nonlinear {
            directions = slopes;
        } else if n > SAMPLE_ROWS {
            directions = all_rows.rotate(ctx, all_rows.fit(ctx, directions)?, 1)?.directions;
        }
        let mut proposals =
            [Proposal::new(Vec::new(), Proposal::UNCONDITIONAL), Proposal::new(Vec::new(), 0.0)];
        proposals[1].is_interaction = true;
        for (k, projection) in combine_columns(ctx, &affine[1..], directions.as_ref())?
            .columns()
            .into_iter()
            .enumerate()
        {
            let compute = |(bandwidth, rank)| {
                compute_univariate_features(ctx, projection, bandwidth, scale_rank(rank, n))
                    .map(Arc::new)
            };
            let proposal = &mut proposals[k.min(1)];
            proposal.groups.push(compute(COARSE_KERNEL)?);
            proposal.axes.push(Arc::new(Axis::new(
                ctx,
                AxisKind::Projection,
                projection.to_vec(),
            )?));
            if is_nonlinear {
                proposals[1].groups.push(compute(FINE_KERNEL)?);
            }
        }
        Ok(proposals.into_iter().filter(|proposal| !proposal.groups.is_empty()).collect())
    }
}

struct Pursuit<'p> {
    /// The constant, then coordinates with variance 1.
    affine: &'p [&'p [f64]],
    target: &'p [f64],
}

/// A fit along fixed directions.
struct RidgeFunctions {
    /// Unit vectors, as columns.
    directions: Mat<f64>,
    polynomials: FeatureMatrix,
    /// Each function's derivative at each row.
    derivatives: FeatureMatrix,
    residuals: Vec<f64>,
    loss: f64,
}

impl Pursuit<'_> {
    fn find_directions(
        &self,
        ctx: &ExecutionContext,
        slopes: &Mat<f64>,
        min_score: f64,
    ) -> Result<Mat<f64>> {
        let width = slopes.nrows();
        let n = self.target.len();
        let axis_count = width.min(START_COUNT);
        let starts =
            normalize_columns(Mat::from_fn(width, axis_count + START_COUNT + 1, |i, j| match j {
                _ if j < axis_count => f64::from(i == j),
                _ if j < axis_count + START_COUNT => hash_index(j * width + i) as i64 as f64,
                _ => slopes[(i, 0)],
            }));
        let projections = combine_columns(ctx, &self.affine[1..], starts.as_ref())?;
        let mut best = self.fit(ctx, Mat::zeros(width, 0))?;
        // Akaike's criterion admits a direction, and holds only with several rows a parameter.
        let parameter_count = DEGREE + width;
        let max_count = MAX_DIRECTIONS.min(width).min(n / (4 * parameter_count));
        while best.directions.ncols() < max_count && best.loss > 1e-12 {
            let (start, score) = find_maximum(
                projections.columns().into_iter().map(|u| sum_binned_squares(u, &best.residuals)),
            );
            if score < min_score * best.loss {
                break;
            }
            let count = best.directions.ncols();
            let directions = Mat::from_fn(width, count + 1, |i, j| {
                if j < count { best.directions[(i, j)] } else { starts[(i, start)] }
            });
            let candidate = self.rotate(ctx, self.fit(ctx, directions)?, MAX_STEPS)?;
            if n as f64 * (best.loss / candidate.loss).ln() < 2.0 * parameter_count as f64 {
                break;
            }
            best = candidate;
        }
        Ok(best.directions)
    }

    fn fit(&self, ctx: &ExecutionContext, directions: Mat<f64>) -> Result<RidgeFunctions> {
        let n = self.target.len();
        let count = directions.ncols();
        let mut polynomials = FeatureMatrix::zeros(ctx, n, count * (DEGREE - 1))?;
        let mut slopes = FeatureMatrix::zeros(ctx, n, count * (DEGREE - 1))?;
        let mut outputs = polynomials.columns_mut().zip(slopes.columns_mut());
        for projection in combine_columns(ctx, &self.affine[1..], directions.as_ref())?.columns() {
            evaluate_chebyshev(ctx, projection, &mut outputs.by_ref().take(DEGREE - 1));
        }
        let columns = [self.affine, &polynomials.columns()].concat();
        let coefficients = solve_damped(ctx, &columns, self.target, 0, 0.0)?;
        let residuals = subtract_vectors(
            self.target,
            combine_columns(ctx, &columns, coefficients.as_ref())?.column(0),
        );
        let derivatives = FeatureMatrix::from_fn(ctx, n, count, |k, output| {
            for j in k * (DEGREE - 1)..(k + 1) * (DEGREE - 1) {
                add_scaled(output, coefficients[(self.affine.len() + j, 0)], slopes.column(j));
            }
        })?;
        let loss = compute_mean_square(&residuals).max(f64::MIN_POSITIVE);
        Ok(RidgeFunctions { directions, polynomials, derivatives, residuals, loss })
    }

    /// Up to `step_count` damped Gauss-Newton steps on the directions.
    fn rotate(
        &self,
        ctx: &ExecutionContext,
        mut current: RidgeFunctions,
        step_count: usize,
    ) -> Result<RidgeFunctions> {
        let n = self.target.len();
        let (width, count) = current.directions.shape();
        let mut damping = 0.01;
        for _ in 0..step_count {
            let jacobian = FeatureMatrix::from_fn(ctx, n, count * width, |j, output| {
                multiply_into(
                    current.derivatives.column(j / width),
                    self.affine[1 + j % width],
                    output,
                )
            })?;
            let columns =
                [&jacobian.columns(), self.affine, &current.polynomials.columns()].concat();
            let step = solve_damped(ctx, &columns, &current.residuals, count * width, damping)?;
            let rotated = Mat::from_fn(width, count, |i, k| {
                current.directions[(i, k)] + step[(k * width + i, 0)]
            });
            let next = self.fit(ctx, normalize_columns(rotated))?;
            let progress = n as f64 * (current.loss / next.loss).ln();
            damping *= if progress > 0.0 { 0.3 } else { 20.0 };
            if progress > 0.0 {
                current = next;
            }
            if progress.abs() < MIN_PROGRESS {
                break;
            }
        }
        Ok(current)
    }
}

fn normalize_columns(mut directions: Mat<f64>) -> Mat<f64> {
    for j in 0..directions.ncols() {
        let column = directions.col_as_slice_mut(j);
        scale_vector(column, 1.0 / dot(column, column).sqrt().max(1e-300));
    }
    directions
}

/// Least squares, with a relative `damping` of the first `damped_count` columns.
fn solve_damped(
    ctx: &ExecutionContext,
    columns: &[&[f64]],
    target: &[f64],
    damped_count: usize,
    damping: f64,
) -> Result<Mat<f64>> {
    let gram = compute_gram(ctx, columns)?;
    let ridge = |j| {
        1e-6 * target.len() as f64 + if j < damped_count { damping * gram[(j, j)] } else { 0.0 }
    };
    Ok(Cholesky::new(gram.as_ref(), &ridge)?
        .solve(compute_cross_product(ctx, columns, &[target])?.as_ref()))
}

/// The sum of squares of `values` between bins of `positions`, whose variance is near 1.
fn sum_binned_squares(positions: &[f64], values: &[f64]) -> f64 {
    let mut bins = [(0.0, 1.0); START_BINS];
    for (position, value) in positions.iter().zip(values) {
        // Bins are 0.4 wide, and the offset keeps a position of 0 off their edges.
        let bin = &mut bins[((2.5 * position + 5.97) as usize).min(START_BINS - 1)];
        *bin = (bin.0 + value, bin.1 + 1.0);
    }
    bins.iter().map(|(sum, count)| sum * sum / count).sum()
}

/// Writes the polynomials from degree 2 on, each with its derivative by the position.
fn evaluate_chebyshev<'o>(
    ctx: &ExecutionContext,
    positions: &[f64],
    outputs: &mut dyn Iterator<Item = (&'o mut [f64], &'o mut [f64])>,
) {
    let n = positions.len();
    let scales: Vec<f64> = positions.iter().map(|u| 1.0 / (u * u + SCALE * SCALE).sqrt()).collect();
    let arguments: Vec<f64> = positions.iter().zip(&scales).map(|(u, scale)| u * scale).collect();
    // T_k = v T_(k-1) - (1 - v^2) U_(k-2), U_(k-1) = v U_(k-2) + T_(k-1), and T_k' = k U_(k-1).
    let mut first_kind = arguments.clone();
    let mut second_kind = vec![1.0; n];
    vectorized!(ctx.simd_level, _simd => {
        for (k, (values, derivatives)) in outputs.enumerate() {
            let previous = first_kind.iter_mut().zip(&mut second_kind).zip(arguments.iter().zip(&scales));
            for (((t, u), (v, scale)), (value, derivative)) in previous.zip(values.iter_mut().zip(derivatives)) {
                *value = v * *t - (1.0 - v * v) * *u;
                *u = v * *u + *t;
                *t = *value;
                *derivative = (k + 2) as f64 * *u * SCALE * SCALE * scale * scale * scale;
            }
        }
    })
}
