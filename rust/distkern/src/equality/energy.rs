//! The K-sample energy test (Szekely and Rizzo 2013).

use ndarray::Array2;

use super::design::{GroupDesign, SizeRequirement};
use super::samples::Samples;
use super::two_sample::{EffectKind, compute_witness_and_interval};
use crate::backend::{Contrast, GroupSums, SortedEnergy};
use crate::capabilities;
use crate::error::Result;
use crate::inference::{CyclicShiftCost, ObservedScore, Outcome};
use crate::numeric::{DoubleDouble, ScaleFactor};
use crate::options::Options;
use crate::pairwise::{MatrixKind, SortedValues};
use crate::runtime::ExecutionContext;

/// Below this row count, `Auto` uses Monte Carlo, so that seeded resamples match those of n4m.
const CYCLES_MIN_ROWS: usize = 6400;

/// The result of [`energy_distance`]. Its matrices have a row and a column for each group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EnergyDistance {
    /// The statistic and its calibration. The corrected effect is the mean, over pairs of groups,
    /// of `energy_unbiased` over twice the mean distance between the pair's groups.
    pub outcome: Outcome,
    /// The compared groups, numbered by first appearance. Those without usable rows are dropped.
    pub groups: Vec<usize>,
    /// The number of rows used from each group.
    pub sizes: Vec<usize>,
    /// E = 2 M(a, b) - M(a, a) - M(b, b).
    pub energy: Array2<f64>,
    /// E with the means within groups taken over distinct rows. NaN for a group of one row.
    pub energy_unbiased: Array2<f64>,
    /// M: the mean distance over ordered pairs, self-pairs included.
    pub mean_distances: Array2<f64>,
    /// A conservative estimate of each E's rounding error.
    pub energy_error: Array2<f64>,
    /// One value per input row, positive where it is more typical of the first group; NaN for
    /// a row that was omitted. `None` for three or more groups.
    pub witness: Option<Vec<f64>>,
}

/// Tests whether the groups have the same distribution, by the sum over pairs of groups of
/// n m / (n + m) times their energy distance.
///
/// ```
/// use distkern::equality::{Samples, energy_distance};
/// use distkern::{Options, ndarray::array};
///
/// let (x, y) = (array![[0.0], [2.0]], array![[1.0], [5.0]]);
/// let result = energy_distance(&Samples::separate([x.view(), y.view()]), &Options::default())?;
/// assert_eq!(result.energy[[0, 1]], 2.0);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn energy_distance(samples: &Samples, options: &Options) -> Result<EnergyDistance> {
    samples.run_test(&capabilities::ENERGY_DISTANCE, options, run_test)
}

pub(crate) fn compare_groups(
    ctx: &ExecutionContext,
    design: &GroupDesign,
) -> Result<(f64, Outcome)> {
    let result = run_test(ctx, design)?;
    Ok((result.energy.sum() / 2.0, result.outcome))
}

pub(super) fn run_test(ctx: &ExecutionContext, design: &GroupDesign) -> Result<EnergyDistance> {
    design.require_group_rows(1)?;
    let subsampled = design.subsample_clusters(ctx, SizeRequirement::Bounded)?;
    let design = subsampled.as_ref().unwrap_or(design);
    let sizes = &design.sizes;
    let k = design.sizes.len();
    let dense_rows = if design.is_sortable() { 0 } else { design.unit_count() };
    let bytes = GroupSums::estimate_bytes(dense_rows, k);
    let (matrix, _reservation) = &design.build_matrix(ctx, MatrixKind::Distance, bytes)?;
    let shift_cost = estimate_shift_cost(design);
    let observe = |score, error| build_observed(score, error, matrix.unit, matrix.is_definite());
    let (mut outcome, energy, means, errors, row_sums);
    if let Some(sorted) = SortedValues::from_matrix(ctx, matrix)? {
        let column = SortedEnergy::new(matrix, sorted, sizes, build_contrast);
        let within;
        (energy, within) = column.compute_distances(ctx, &design.labels)?;
        means = recover_mean_distances(&energy, &within);
        errors = &energy * SortedEnergy::RELATIVE_ERROR;
        let score = column.compute_score(&energy);
        let observed = observe(score, score * SortedEnergy::RELATIVE_ERROR);
        outcome = design.calibrate_statistic(ctx, &observed, &column, shift_cost)?;
        row_sums = design.needs_row_sums().then(|| {
            (column.compute_row_sums_by_group(&design.labels), column.compute_centered_norms())
        });
    } else {
        let sums = design.compute_group_sums(ctx, 0, matrix, build_contrast(sizes))?;
        ctx.check_cancelled()?;
        let mean = |a: usize, b: usize| sums.block_sums[[a, b]] / (sizes[a] * sizes[b]) as f64;
        means = Array2::from_shape_fn((k, k), |(a, b)| mean(a, b).to_f64());
        errors = Array2::from_shape_fn((k, k), |(a, b)| {
            let magnitude = 2.0 * means[[a, b]] + (means[[a, a]] + means[[b, b]]);
            f64::from(a != b) * sums.compute_relative_error() * magnitude
        });
        energy = Array2::from_shape_fn((k, k), |(a, b)| {
            let value = (mean(a, b).mul_power_of_two(2.0) - (mean(a, a) + mean(b, b))).to_f64();
            if value.abs() <= errors[[a, b]] { 0.0 } else { value }
        });
        ctx.check_cancelled()?;
        let observed = observe(sums.compute_score(), sums.compute_error_bound());
        outcome = match design.studentize_clusters(ctx, matrix)? {
            // For balanced groups, the statistic is k times the between-group sum of squares.
            Some(ratio) => {
                design.calibrate_by_ratio(ctx, &observed, &ratio, k as f64, shift_cost)?
            }
            None => design.calibrate_statistic(ctx, &observed, &sums, shift_cost)?,
        };
        let centered_norms = sums.compute_centered_norms(ctx)?;
        row_sums = sums.row_sums_by_group.map(|row_sums| (row_sums, centered_norms));
    }
    ctx.check_cancelled()?;
    let unbiased = compute_unbiased_energy(&energy, &means, sizes);
    outcome.effect_corrected = compute_corrected_effect(&unbiased, &means, sizes);
    let effect = EffectKind::Energy { between_mean: means[[0, 1]] };
    let witness = row_sums.and_then(|(sums, norms)| {
        compute_witness_and_interval(design, matrix, &sums, norms, effect, &mut outcome)
    });
    let to_input_units =
        |values: Array2<f64>| values.mapv_into(|value| matrix.unit.scale_value(value));
    Ok(EnergyDistance {
        outcome,
        groups: design.groups.clone(),
        sizes: sizes.clone(),
        energy: to_input_units(energy),
        energy_unbiased: to_input_units(unbiased),
        witness,
        mean_distances: to_input_units(means),
        energy_error: to_input_units(errors),
    })
}

pub(super) fn estimate_shift_cost(design: &GroupDesign) -> CyclicShiftCost {
    match design.is_sortable() {
        _ if design.unit_count() < CYCLES_MIN_ROWS => CyclicShiftCost::NEVER,
        true => CyclicShiftCost::from_sorted_groups(design.unit_count()),
        false => CyclicShiftCost::from_groups(&design.sizes),
    }
}

/// Recovers the mean distances between groups from `energy` and the `within`-group means.
pub(super) fn recover_mean_distances(energy: &Array2<f64>, within: &[f64]) -> Array2<f64> {
    Array2::from_shape_fn(energy.dim(), |(a, b)| (energy[[a, b]] + (within[a] + within[b])) / 2.0)
}

pub(super) fn compute_unbiased_energy(
    energy: &Array2<f64>,
    means: &Array2<f64>,
    sizes: &[usize],
) -> Array2<f64> {
    let bias: Vec<f64> = (0..sizes.len()).map(|a| means[[a, a]] / (sizes[a] - 1) as f64).collect();
    Array2::from_shape_fn(energy.dim(), |(a, b)| {
        if a == b { 0.0 } else { energy[[a, b]] - (bias[a] + bias[b]) }
    })
}

pub(super) fn compute_corrected_effect(
    unbiased: &Array2<f64>,
    means: &Array2<f64>,
    sizes: &[usize],
) -> f64 {
    let pairs = (0..sizes.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
    let normalize = |(a, b)| match unbiased[[a, b]] {
        0.0 => 0.0,
        energy => energy / (2.0 * means[[a, b]]),
    };
    pairs.map(normalize).sum::<f64>() / (sizes.len() * (sizes.len() - 1) / 2) as f64
}

pub(super) fn build_contrast(sizes: &[usize]) -> Contrast {
    let between = |a: usize, b: usize| DoubleDouble::from(1.0) / (sizes[a] + sizes[b]) as f64;
    let within = |a: usize| {
        let others = (0..sizes.len()).filter(|&b| b != a);
        -others.map(|b| between(a, b) * sizes[b] as f64).sum::<DoubleDouble>() / sizes[a] as f64
    };
    Contrast::new(sizes, |a, b| if a == b { within(a) } else { between(a, b) })
}

/// Uses the relative tie tolerance 2^-26, for compatibility with n4m's energy test.
pub(super) fn build_observed(
    score: f64,
    error: f64,
    unit: ScaleFactor,
    is_definite: bool,
) -> ObservedScore {
    let tolerance = f64::EPSILON.sqrt();
    let observed = ObservedScore::new(score, error, unit);
    ObservedScore { tolerance, is_nonnegative: is_definite, ..observed }
}
