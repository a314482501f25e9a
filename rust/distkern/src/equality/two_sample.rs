//! The witness function and the effect's confidence interval, for two groups.

use std::f64::consts::SQRT_2;

use super::design::GroupDesign;
use crate::backend::RowSumsByGroup;
use crate::inference::{Outcome, SamplingModel, compute_concentration, compute_rarity};
use crate::numeric::{ScaleFactor, compute_centered_norm};
use crate::pairwise::{CenteredNorms, Matrix};

/// The normalization of the corrected effect, an unbiased estimate of the squared distance between
/// the groups.
pub(super) enum EffectKind {
    /// The unnormalized MMD^2.
    Discrepancy,
    /// The energy distance divided by twice the mean between-group distance.
    Energy { between_mean: f64 },
}

impl EffectKind {
    /// A large kernel value, or a small distance, makes rows similar.
    fn get_similarity_sign(&self) -> f64 {
        if matches!(self, Self::Discrepancy) { 1.0 } else { -1.0 }
    }

    /// Intervals are computed on a scale on which the variance is nearly linear in the effect. For
    /// the energy, its divisor is twice the mean distance in an equal mixture of the groups.
    fn to_interval_scale(&self, effect: f64, unit: ScaleFactor) -> f64 {
        match self {
            Self::Discrepancy => unit.recip().scale_value(effect),
            Self::Energy { .. } => effect / (1.0 - effect / 2.0),
        }
    }

    fn to_effect_scale(&self, value: f64, unit: ScaleFactor) -> f64 {
        match self {
            Self::Discrepancy => unit.scale_value(value),
            Self::Energy { .. } => value / (1.0 + value / 2.0),
        }
    }
}

/// Sets `outcome.effect_interval` if `confidence_level` is set. Returns the witness, except in
/// screens.
pub(super) fn compute_witness_and_interval(
    design: &GroupDesign,
    matrix: &Matrix,
    sums: &RowSumsByGroup,
    norms: CenteredNorms,
    effect: EffectKind,
    outcome: &mut Outcome,
) -> Option<Vec<f64>> {
    let mut witness = sums.compute_witness(&design.labels, &design.sizes);
    let sign = effect.get_similarity_sign();
    if let Some(level) = design.confidence_level {
        let estimate = effect.to_interval_scale(outcome.effect_corrected, matrix.unit);
        let sampling =
            estimate_sampling_error(design, matrix, sums, norms, &witness, &effect, estimate);
        let limits: [f64; 2] = sampling.compute_interval(estimate, level).into();
        let [low, high] = limits.map(|limit| effect.to_effect_scale(limit, matrix.unit));
        // The scale conversions round, so clamp the limits to contain the estimate.
        let estimate = outcome.effect_corrected;
        let low = if low > estimate { estimate } else { low };
        let high = if high < estimate { estimate } else { high };
        outcome.effect_interval = Some((low, high));
    }
    design.reports_witness().then(|| {
        let [a, b, c] = matrix.unit.split_factors();
        witness.iter_mut().for_each(|value| *value = sign * *value * a * b * c);
        design.scatter_to_input_rows(witness)
    })
}

/// The sampling error of `estimate`, which is on the interval scale.
fn estimate_sampling_error(
    design: &GroupDesign,
    matrix: &Matrix,
    sums: &RowSumsByGroup,
    norms: CenteredNorms,
    witness: &[f64],
    effect: &EffectKind,
    estimate: f64,
) -> SamplingModel {
    let sign = effect.get_similarity_sign();
    let sizes = [0, 1].map(|group| design.sizes[group] as f64);
    let [n, m] = sizes;
    // With t the estimate, the energy's divisor is 2 B - E / 2 for the between-group mean B. So a
    // row changes t by (dE (1 + t / 2) - 2 t dB) / divisor.
    let (divisor, max_effect, slopes) = match *effect {
        EffectKind::Discrepancy => (1.0, f64::INFINITY, [1.0, 0.0]),
        EffectKind::Energy { between_mean } => {
            let factor = 1.0 + estimate / 2.0;
            let divisor = (2.0 * between_mean / factor).max(f64::MIN_POSITIVE);
            (divisor, 2.0, [factor, 2.0 * estimate / (n * m)])
        }
    };
    let diagonal = matrix.compute_diagonal();
    let mut influences = [Vec::new(), Vec::new()];
    // Each group's total variance in the feature space.
    let mut dispersions = [0.0; 2];
    for (row, &label) in design.labels.iter().enumerate() {
        let group = label as usize;
        let size = sizes[group];
        let group_sign = if group == 0 { sign } else { -sign };
        let influence =
            slopes[0] * 2.0 * group_sign * witness[row] / size - slopes[1] * sums.0[row][1 - group];
        influences[group].push(influence / divisor);
        dispersions[group] += sign * (diagonal[row] - sums.0[row][group] / (size - 1.0)) / size;
    }
    let bias = (dispersions[0] / n + dispersions[1] / m) / divisor;

    // Each row's squared distance from the pooled mean in the feature space.
    let row_count = n + m;
    let row_means: Vec<f64> = (sums.0.iter().zip(&diagonal))
        .map(|([first, second], entry)| (first + second + entry) / row_count)
        .collect();
    let grand_mean = row_means.iter().sum::<f64>() / row_count;
    let squared_norms: Vec<f64> = (row_means.iter().zip(&diagonal))
        .map(|(row_mean, entry)| (entry - 2.0 * row_mean + grand_mean).abs())
        .collect();
    let norm_sum: f64 = squared_norms.iter().sum();
    let pooled_bias = norm_sum / (row_count - 1.0) * (1.0 / n + 1.0 / m) / divisor;

    let pair_weights = 1.0 / (n * (n - 1.0)) + 2.0 / (n * m) + 1.0 / (m * (m - 1.0));
    let permutation_sd =
        norms.norm / divisor * (2.0 * pair_weights / (row_count * (row_count - 3.0))).sqrt();
    // The permutation variance is too small if the smaller group is the more dispersed.
    let null_sd = permutation_sd * (bias / pooled_bias).max(1.0);
    let concentration = compute_concentration(&squared_norms);
    let (min_null_sd, rare_row_step) = match effect {
        EffectKind::Discrepancy if norm_sum > 0.0 => {
            let rare_row_norm = (norm_sum * concentration).sqrt();
            (0.0, rare_row_norm * compute_rarity(&squared_norms) / n.min(m))
        }
        // An unobserved row is at most sqrt(2) from the others under a kernel of at most 1.
        EffectKind::Discrepancy => (0.0, SQRT_2 / n.min(m)),
        // Rows that are all equal but one have no U-centered part. They count as binary data.
        EffectKind::Energy { .. } if concentration > 0.5 => ((1.0 / n + 1.0 / m) / SQRT_2, 0.0),
        EffectKind::Energy { .. } => (0.0, 0.0),
    };
    SamplingModel {
        null_sd: null_sd.max(min_null_sd),
        biased_estimate: estimate + bias,
        variance: influences.iter().map(|values| compute_centered_norm(values).powi(2)).sum(),
        row_count: 2.0 * n.min(m),
        rare_row_step,
        // The smaller group may have unobserved rows that resemble the other group.
        min_null_weight: estimate / (2.0 * n.min(m)),
        range: (if matrix.is_definite() { 0.0 } else { -max_effect }, max_effect),
    }
}
