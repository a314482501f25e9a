//! Ball divergence (Pan et al. 2018).

use ndarray::Array2;

use super::design::{GroupDesign, SizeRequirement};
use super::samples::Samples;
use crate::backend::BallStatistic;
use crate::capabilities;
use crate::error::{Result, reject_argument};
use crate::inference::{CyclicShiftCost, ObservedScore, Outcome};
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::MatrixKind;
use crate::runtime::ExecutionContext;

/// The result of [`ball_divergence`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BallDivergence {
    /// The sum of the divergences over pairs of groups, and its calibration. The corrected effect
    /// is the statistic minus the mean over resamples.
    pub outcome: Outcome,
    /// The compared groups, numbered by first appearance. Those without usable rows are dropped.
    pub groups: Vec<usize>,
    /// The number of rows used from each group.
    pub sizes: Vec<usize>,
    /// The divergence of each pair of groups.
    pub divergence: Array2<f64>,
}

/// Tests whether the groups have the same distribution. The statistic is the mean squared
/// difference between the fractions of two groups in each closed ball that is centered on one row
/// and passes through another row of its group. It depends only on the ranks of distances, so it is
/// robust to heavy tails.
///
/// ```
/// use distkern::equality::{Samples, ball_divergence};
/// use distkern::{Options, ndarray::array};
///
/// let (x, y) = (array![[6.66133815e-16], [3.0], [-6.66133815e-16]], array![[-1.0], [2.0], [2.0]]);
/// let result = ball_divergence(&Samples::separate([x.view(), y.view()]), &Options::default())?;
/// assert!((result.outcome.statistic - 31.0 / 81.0).abs() < 1e-15);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn ball_divergence(samples: &Samples, options: &Options) -> Result<BallDivergence> {
    samples.run_test(&capabilities::BALL_DIVERGENCE, options, run_test)
}

pub(crate) fn compare_groups(
    ctx: &ExecutionContext,
    design: &GroupDesign,
) -> Result<(f64, Outcome)> {
    let outcome = run_test(ctx, design)?.outcome;
    Ok((outcome.statistic, outcome))
}

fn run_test(ctx: &ExecutionContext, design: &GroupDesign) -> Result<BallDivergence> {
    design.require_group_rows(1)?;
    if design.block.is_gram() {
        let reason = "is a Gram matrix, but this test requires distances";
        return reject_argument(&design.block.name, reason);
    }
    if design.unit_count() > BallStatistic::MAX_ROWS {
        let reason =
            format!("have {} rows (maximum {})", design.unit_count(), BallStatistic::MAX_ROWS);
        return reject_argument("samples", reason + " for ball_divergence");
    }
    let subsampled = design.subsample_clusters(ctx, SizeRequirement::Matched)?;
    let design = subsampled.as_ref().unwrap_or(design);
    let sizes = &design.sizes;
    let bytes = BallStatistic::estimate_bytes(ctx, design.unit_count(), sizes.len());
    let (matrix, _reservation) = &design.build_matrix(ctx, MatrixKind::RawDistance, bytes)?;
    let counts = BallStatistic::new(ctx, matrix, sizes, design.plan.max_resamples > 0)?;
    let (divergence, score) = counts.compute_divergences(ctx, &design.labels)?;
    let observed =
        ObservedScore::new(score, score * BallStatistic::RELATIVE_ERROR, ScaleFactor::ONE);
    let observed = ObservedScore { is_nonnegative: true, ..observed };
    let mut outcome =
        design.calibrate_statistic(ctx, &observed, &counts, CyclicShiftCost::NEVER)?;
    outcome.effect_corrected = outcome.null_mean_deviation;
    Ok(BallDivergence { outcome, groups: design.groups.clone(), sizes: sizes.clone(), divergence })
}
