//! The maximum mean discrepancy (Gretton et al. 2012).

use super::design::{GroupDesign, SizeRequirement};
use super::samples::Samples;
use super::two_sample::{EffectKind, compute_witness_and_interval};
use crate::backend::{Contrast, GroupSums};
use crate::capabilities;
use crate::error::{Result, reject_argument};
use crate::inference::{
    CyclicShiftCost, JointMaxStatistic, MaxStatistic, ObservedScore, Outcome, PermutationStatistic,
    Standardizer,
};
use crate::input::{Bandwidth, Measure};
use crate::numeric::DoubleDouble;
use crate::options::Options;
use crate::pairwise::Matrix;
use crate::runtime::ExecutionContext;

/// The adaptive grid is the median times 2^k for these k. Ties select the earlier entry.
const LOG2_BANDWIDTH_FACTORS: [i32; 7] = [0, 1, -1, -2, -3, -4, -5];

/// The result of [`mmd`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mmd {
    /// The unbiased MMD^2, which may be negative and is its own corrected effect, and its
    /// calibration. With a bandwidth grid, the statistic is the maximum z-score, and the other
    /// fields describe the selected bandwidth.
    pub outcome: Outcome,
    /// The compared groups, numbered by first appearance. Those without usable rows are dropped.
    pub groups: Vec<usize>,
    /// The number of rows used from each group.
    pub sizes: Vec<usize>,
    /// In the data's units. NaN for a Gram matrix, and for the median of a constant sample.
    pub bandwidth: f64,
    /// One value per input row, positive where it is more typical of the first group; NaN for
    /// a row that was omitted.
    pub witness: Vec<f64>,
}

/// Tests whether two groups have the same distribution, by the mean kernel value over distinct rows
/// within each group, minus twice that between them.
///
/// ```
/// use distkern::equality::{Samples, mmd};
/// use distkern::{Options, ndarray::array};
///
/// let x = array![[0.0], [1.0]];
/// let result = mmd(&Samples::separate([x.view(), x.view()]), &Options::default())?;
/// assert!((result.outcome.statistic + 0.393469).abs() < 1e-6);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn mmd(samples: &Samples, options: &Options) -> Result<Mmd> {
    samples.run_test(&capabilities::MMD, options, run_test)
}

pub(crate) fn compare_groups(
    ctx: &ExecutionContext,
    design: &GroupDesign,
) -> Result<(f64, Outcome)> {
    let outcome = run_test(ctx, design)?.outcome;
    Ok((outcome.effect_corrected, outcome))
}

pub(super) fn run_test(ctx: &ExecutionContext, design: &GroupDesign) -> Result<Mmd> {
    let sizes = &design.sizes;
    if sizes.len() != 2 {
        let reason = format!("compares exactly two samples or groups, not {}", sizes.len());
        return reject_argument("mmd", reason);
    }
    design.require_group_rows(2)?;
    let subsampled = design.subsample_clusters(ctx, SizeRequirement::Bounded)?;
    let design = subsampled.as_ref().unwrap_or(design);
    let bytes = GroupSums::estimate_bytes(design.unit_count(), 2);
    let (mut kernels, _reservation) =
        design.build_kernel_matrices(ctx, &LOG2_BANDWIDTH_FACTORS, bytes)?;
    let is_grid = design.block.measure.bandwidth.is_grid();
    let _sums =
        ctx.reserve_bytes((kernels.len() - 1) * design.unit_count() * 4 * size_of::<f64>())?;
    for (k, kernel) in kernels.iter_mut().enumerate().filter(|_| is_grid) {
        // A narrow kernel's variance is in its tiny entries, which subtracting 1 would round away.
        let cached = design.fixed.and_then(|(fixed, _)| fixed.sums.get(k));
        if cached.map_or_else(|| kernel.is_mostly_zero(), |sums| Ok(!sums.is_kernel_minus_one))? {
            *kernel = kernel.clone().with_unshifted_kernel(ctx)?;
        }
    }
    let compute_sums = |k| design.compute_group_sums(ctx, k, &kernels[k], build_contrast(sizes));
    let kernel_sums = (0..kernels.len()).map(compute_sums).collect::<Result<Vec<_>>>()?;
    let (mut outcome, best_index) =
        match calibrate_studentized(ctx, design, &kernels, &kernel_sums)? {
            Some(calibrated) => calibrated,
            None => calibrate_kernels(ctx, design, &kernels, &kernel_sums)?,
        };
    let matrix = &kernels[best_index];
    let sums = &kernel_sums[best_index];
    outcome.effect_corrected =
        if is_grid { build_observed(matrix, sums).compute_statistic() } else { outcome.statistic };
    let norms = sums.compute_centered_norms(ctx)?;
    let effect = EffectKind::Discrepancy;
    let witness = sums.row_sums_by_group.as_ref().and_then(|row_sums| {
        compute_witness_and_interval(design, matrix, row_sums, norms, effect, &mut outcome)
    });
    let bandwidth = matrix.bandwidth;
    let witness = witness.unwrap_or_default();
    Ok(Mmd { outcome, groups: design.groups.clone(), sizes: sizes.clone(), bandwidth, witness })
}

fn build_observed(kernel: &Matrix, sums: &GroupSums) -> ObservedScore {
    ObservedScore::new(sums.compute_score(), sums.compute_error_bound(), kernel.unit)
}

/// Returns the outcome and the index of the selected kernel.
fn calibrate_kernels(
    ctx: &ExecutionContext,
    design: &GroupDesign,
    kernels: &[Matrix],
    kernel_sums: &[GroupSums],
) -> Result<(Outcome, usize)> {
    let shift_cost = CyclicShiftCost::from_groups(&design.sizes);
    let mut members = Vec::new();
    for sums in kernel_sums.iter().filter(|_| design.block.measure.bandwidth.is_grid()) {
        let score = sums.compute_score();
        let error_bound = sums.compute_error_bound();
        let standardizer = Standardizer::from_statistic(ctx, sums, score, error_bound)?;
        members.push((sums as &dyn PermutationStatistic, standardizer));
    }
    let Some((maximum, observed, best_index)) = MaxStatistic::from_members(members.iter().copied())
    else {
        let observed = build_observed(&kernels[0], &kernel_sums[0]);
        return Ok((design.calibrate_statistic(ctx, &observed, &kernel_sums[0], shift_cost)?, 0));
    };
    let active = kernel_sums.iter().zip(&members).filter(|(_, member)| member.1.is_some());
    let shift_scorer = &GroupSums::create_joint_shift_scorer(active.map(|(sums, _)| sums));
    let statistic = JointMaxStatistic { max_statistic: maximum, shift_scorer };
    let outcome = design.calibrate_statistic(ctx, &observed, &statistic, shift_cost)?;
    Ok((Outcome { zscore: outcome.statistic, ..outcome }, best_index))
}

/// Like [`calibrate_kernels`], for unbalanced groups of clusters. Returns `None` for other designs,
/// and if all clusters are identical.
fn calibrate_studentized(
    ctx: &ExecutionContext,
    design: &GroupDesign,
    kernels: &[Matrix],
    kernel_sums: &[GroupSums],
) -> Result<Option<(Outcome, usize)>> {
    if !design.studentizes_clusters() {
        return Ok(None);
    }
    let shift_cost = CyclicShiftCost::from_groups(&design.sizes);
    let distances = kernels.iter().map(|kernel| kernel.convert_to_distances(ctx));
    let distances = distances.collect::<Result<Vec<_>>>()?;
    let mut ratios = Vec::new();
    for (index, matrix) in distances.iter().enumerate() {
        ratios.extend(design.studentize_clusters(ctx, matrix)?.map(|ratio| (index, ratio)));
    }
    if design.block.measure.bandwidth.is_grid() {
        let mut members = Vec::new();
        for (_, ratio) in &ratios {
            let ObservedScore { score, error_bound, .. } = ratio.compute_observed_score();
            let standardizer = Standardizer::from_statistic(ctx, ratio, score, error_bound)?;
            members.push((ratio as &dyn PermutationStatistic, standardizer));
        }
        let Some((maximum, observed, best_index)) = MaxStatistic::from_members(members) else {
            return Ok(None);
        };
        let outcome = design.calibrate_statistic(ctx, &observed, &maximum, shift_cost)?;
        return Ok(Some((Outcome { zscore: outcome.statistic, ..outcome }, ratios[best_index].0)));
    }
    let Some((_, ratio)) = ratios.first() else { return Ok(None) };
    // MMD^2 is this multiple of the sum of squares between groups, minus its expectation.
    let slope = 2.0 * design.unit_count() as f64 / (design.sizes[0] * design.sizes[1]) as f64;
    let observed = build_observed(&kernels[0], &kernel_sums[0]);
    Ok(Some((design.calibrate_by_ratio(ctx, &observed, ratio, slope, shift_cost)?, 0)))
}

/// Resolves a median or adaptive bandwidth from the `raw` distances. Returns `None` if a resulting
/// bandwidth is not a normal float.
pub(crate) fn resolve_bandwidth(
    ctx: &ExecutionContext,
    raw: &Matrix,
    measure: &Measure,
) -> Result<Option<Bandwidth>> {
    if !matches!(measure.bandwidth, Bandwidth::Median | Bandwidth::Adaptive) {
        return Ok(Some(measure.bandwidth));
    }
    let kernels = raw.clone().apply_kernels(ctx, measure, &LOG2_BANDWIDTH_FACTORS)?;
    let bandwidths: Vec<f64> = kernels.iter().map(|kernel| kernel.bandwidth).collect();
    match bandwidths[..] {
        _ if !bandwidths.iter().all(|bandwidth| bandwidth.is_normal()) => Ok(None),
        [median] => Ok(Some(Bandwidth::Fixed(median))),
        _ => Bandwidth::grid(bandwidths).map(Some),
    }
}

fn build_contrast(sizes: &[usize]) -> Contrast {
    Contrast::new(sizes, |a, b| {
        DoubleDouble::from(if a == b { 1.0 } else { -1.0 })
            / (sizes[a] * (sizes[b] - usize::from(a == b))) as f64
    })
}
