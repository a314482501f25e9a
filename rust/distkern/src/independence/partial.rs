//! Partial distance covariance (Szekely and Rizzo 2014).

use super::statistic::{IndependenceTest, name_pair};
use crate::backend::TwoBlockProduct;
use crate::capabilities;
use crate::diagnostics::{reject_condensed_distances, require_stationary};
use crate::error::Result;
use crate::inference::Outcome;
use crate::input::{Block, ClusterMembership, select_usable_rows};
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::{CenteredMatrix, DistanceSource, MatrixKind};
use crate::runtime::ExecutionContext;

/// A residual matrix below this fraction of its block's norm is treated as rounding error.
const MIN_RESIDUAL_FRACTION: f64 = 1.0 / (1u64 << 36) as f64;

/// Applies to blocks returned by [`project_out`].
pub(crate) const DEFINITION: IndependenceTest = IndependenceTest {
    family: MatrixKind::Distance,
    is_squared_norm: false,
    capabilities: &capabilities::PARTIAL_DISTANCE_COVARIANCE,
    multiway_capabilities: &capabilities::PARTIAL_DISTANCE_COVARIANCE,
    is_symmetric: false,
    min_rows: |_| 4,
    unit: |x, y| x.matrix.unit * y.matrix.unit * ScaleFactor::from_f64(x.n() as f64 - 3.0).recip(),
};

/// The result of [`partial_distance_covariance`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PartialDistanceCovariance {
    /// The statistic n `pdcov`, and its calibration.
    pub outcome: Outcome,
    /// The projected matrices' inner product over n (n - 3). It is signed.
    pub pdcov: f64,
    /// Their cosine, or 0 if either projected matrix is zero.
    pub pdcor: f64,
}

/// Measures the dependence of `x` and `y` once their U-centered distance matrices are projected off
/// that of `given`.
///
/// **This is not a test of conditional independence**: it can be far from zero where `x` and `y`
/// are independent given `given`, and zero where they are not. For that question, use
/// [`conditional_hsic`](super::conditional_hsic). A resample permutes the projected matrix of `y`.
///
/// ```
/// use distkern::{Options, independence::partial_distance_covariance, ndarray::array};
///
/// let (x, z) = (array![0.0, 1.0, 3.0, 7.0, 8.0, 12.0], array![2.0, 0.0, 5.0, 4.0, 11.0, 9.0]);
/// assert_eq!(partial_distance_covariance(&x, &x, &z, &Options::default())?.pdcor, 1.0);
/// assert_eq!(partial_distance_covariance(&x, &z, &z, &Options::default())?.pdcor, 0.0);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn partial_distance_covariance<'a>(
    x: impl Into<Block<'a>>,
    y: impl Into<Block<'a>>,
    given: impl Into<Block<'a>>,
    options: &Options,
) -> Result<PartialDistanceCovariance> {
    let [x, y] = name_pair(x, y);
    let given = given.into().with_name("given");
    options.run_with_context(|ctx| {
        DEFINITION.capabilities.validate_options(options, false)?;
        let blocks = [&x, &y, &given];
        let rows =
            select_usable_rows(ctx, &blocks, &options.collect_labels(None), options.nan_policy)?;
        validate_given(ctx, &given, &rows, options)?;
        reject_condensed_distances(&blocks[..2])?;
        let design = DEFINITION.build_design(rows, "x", 2, options)?;
        let _reservation =
            ctx.reserve_bytes(5 * DistanceSource::estimate_working_bytes(design.rows.len()))?;
        let given = design.prepare_block(ctx, &given, MatrixKind::Distance)?;
        let prepare_side = |block| {
            project_out(ctx, &design.prepare_block(ctx, block, MatrixKind::Distance)?, &given)
        };
        let x = prepare_side(&x)?;
        let y = prepare_side(&y)?;
        let diagnostics = [design.diagnose_series(ctx, &x)?, design.diagnose_series(ctx, &y)?];
        require_stationary(ctx, &diagnostics.each_ref().map(Option::as_ref))?;
        let outcome = DEFINITION.test_pair(ctx, &design, [&x, &y])?.1.outcome;
        let pdcov = outcome.statistic / x.n() as f64;
        let pdcor = outcome.effect_corrected;
        Ok(PartialDistanceCovariance { outcome, pdcov, pdcor })
    })
}

/// With `clusters`, checks that `given` is constant within each cluster.
pub(crate) fn validate_given(
    ctx: &ExecutionContext,
    given: &Block,
    rows: &[u32],
    options: &Options,
) -> Result<()> {
    if let Some(clusters) = options.clusters.as_ref().filter(|_| !rows.is_empty()) {
        let source = DistanceSource::new(ctx, given, rows)?;
        ClusterMembership::new(clusters, rows)
            .collapse_by_cluster("given", source.get_row_classes(ctx)?)?;
    }
    Ok(())
}

/// The block's U-centered matrix, minus its projection on that of `given`.
pub(crate) fn project_out<'a>(
    ctx: &ExecutionContext,
    block: &CenteredMatrix<'a>,
    given: &CenteredMatrix<'a>,
) -> Result<CenteredMatrix<'a>> {
    let pair = TwoBlockProduct::new(ctx, [block, given])?;
    let build_zero = || CenteredMatrix::from_u_centered_terms(ctx, &[(0.0, block, 0.0)]);
    let Some(squares) = pair.compute_u_centered_squared_norm(0) else { return build_zero() };
    let block_term = (1.0, block, squares.sqrt());
    let Some(given_squares) = pair.compute_u_centered_squared_norm(1) else {
        return CenteredMatrix::from_u_centered_terms(ctx, &[block_term]);
    };
    let slope = pair.get_u_centered_product() / given_squares;
    let given_norm = given_squares.sqrt();
    let mut residual =
        CenteredMatrix::from_u_centered_terms(ctx, &[block_term, (-slope, given, given_norm)])?;
    // The slope's error is at most that of its numerator, plus an equal term for its denominator.
    residual.matrix.cancellation_error += 2.0 * pair.error_bound / given_norm;
    // A correlation this close to 1 cannot resolve the residual, so compute its norm directly.
    if pair.compute_unbiased_correlation().abs() > 1.0 - MIN_RESIDUAL_FRACTION.sqrt() {
        let residual_squares =
            TwoBlockProduct::new(ctx, [&residual, &residual])?.compute_u_centered_squared_norm(0);
        let min_squares = MIN_RESIDUAL_FRACTION.powi(2) * squares;
        if residual_squares.is_none_or(|sum| sum < min_squares) {
            return build_zero();
        }
    }
    Ok(residual)
}
