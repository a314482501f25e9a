//! A confidence interval for a corrected effect, valid from the null to strong effects.
//!
//! Near the null such an estimate behaves as a weighted, shifted, non-central chi-square, and far
//! from it as a normal variable. In both its variance is the null's plus 4 w times the true effect.
//! The interval holds the effects under which the estimate is in neither tail.
//!
//! The weight w is measured at the estimate, and may be larger at other effects: two binary columns
//! that agree in every row have w = 0. So, as in Wilson's interval for a proportion, w changes with
//! the hypothesized effect. It does so as it would for binary data, and never decreases.

use std::f64::consts::FRAC_1_SQRT_2;

/// A model of a corrected effect's sampling distribution, estimated from the data.
pub(crate) struct SamplingModel {
    /// Its standard deviation if there is no effect. Infinite if the data do not constrain it.
    pub null_sd: f64,
    /// The uncorrected estimate, and that estimate's variance to first order, from each row's
    /// influence on it.
    pub biased_estimate: f64,
    pub variance: f64,
    /// The number of rows from which that variance was estimated.
    pub row_count: f64,
    /// The change in the effect's square root from one rare row. Their count has a Poisson variance.
    pub rare_row_step: f64,
    /// A lower bound on w near the null, where `null_sd` may understate it.
    pub min_null_weight: f64,
    /// The minimum and maximum of the true effect.
    pub range: (f64, f64),
}

/// The multiple of the uncorrected estimate's null mean that regularizes the ratio for w, which is
/// otherwise 0 / 0 when discrete data show no effect at all.
const PRIOR_WEIGHT: f64 = 0.25;

/// Up to about this multiple of a single chi-square's weight, an estimate is mostly noise.
const NOISE_THRESHOLD: f64 = 5.0;
/// A variance from influences is too small by a fraction of about this over `row_count`, including
/// the coverage lost to its sampling error. Both constants were fitted by the audit of intervals.
const VARIANCE_INFLATION: f64 = 20.0;
/// The increase of w toward the null is halved where it equals this multiple of the measured weight.
const MEASURED_WEIGHT_MARGIN: f64 = 1.1;

/// The sum of the squared fractions of the total magnitude: 1 / k if k values are equal and the
/// others zero, and 1 if all are zero.
pub(crate) fn compute_concentration(values: &[f64]) -> f64 {
    let total: f64 = values.iter().map(|value| value.abs()).sum();
    if total > 0.0 { values.iter().map(|value| (value / total).powi(2)).sum() } else { 1.0 }
}

/// The degree to which a few rows dominate a block, from each row's squared distance to the center: near 1 for
/// rare binary values, and near 0 for unimodal or balanced data.
pub(crate) fn compute_rarity(squared_norms: &[f64]) -> f64 {
    let norms: Vec<f64> = squared_norms.iter().map(|square| square.abs().sqrt()).collect();
    // For binary data with a fraction p of ones, this is 4 p (1 - p).
    let evenness = 1.0 / (norms.len() as f64 * compute_concentration(&norms));
    (1.0 - evenness).powi(2)
}

/// The point between `inside` and `outside` at which `predicate` stops being true.
fn find_boundary(mut inside: f64, mut outside: f64, predicate: impl Fn(f64) -> bool) -> f64 {
    for _ in 0..64 {
        let middle = inside.midpoint(outside);
        *(if predicate(middle) { &mut inside } else { &mut outside }) = middle;
    }
    inside
}

impl SamplingModel {
    /// For data that are compatible with every effect in `range`.
    pub fn without_information(range: (f64, f64)) -> Self {
        Self {
            null_sd: f64::INFINITY,
            biased_estimate: 0.0,
            variance: 0.0,
            row_count: 0.0,
            rare_row_step: 0.0,
            min_null_weight: 0.0,
            range,
        }
    }

    /// The weight of the one chi-square that would have the null's whole variance. No direction's
    /// weight exceeds it.
    fn get_max_null_weight(&self) -> f64 {
        self.null_sd * FRAC_1_SQRT_2
    }

    /// The weight w at the estimate.
    fn estimate_weight(&self, estimate: f64) -> f64 {
        let null_weight = self.get_max_null_weight();
        let measured = (self.variance / 4.0 + PRIOR_WEIGHT * null_weight * null_weight)
            / (self.biased_estimate.abs() + PRIOR_WEIGHT * null_weight).max(f64::MIN_POSITIVE);
        // A noisy estimate does not identify a weak effect's direction, so assume the maximum weight.
        let signal_ratio =
            estimate.max(0.0) / (NOISE_THRESHOLD * null_weight).max(f64::MIN_POSITIVE);
        let noise_fraction = 1.0 / (1.0 + signal_ratio.powi(2));
        (measured * (1.0 + (1.0 - noise_fraction) * VARIANCE_INFLATION / self.row_count))
            .max(noise_fraction * null_weight)
    }

    /// The part of w that rare rows cause, from the variance of the phi coefficient of a 2 x 2 table
    /// with equal margins.
    fn compute_rare_row_weight(&self, effect: f64) -> f64 {
        let root = effect.max(0.0).sqrt();
        let fraction = (root / self.range.1.sqrt()).min(1.0);
        self.rare_row_step * root * (1.0 - fraction) * (1.0 - fraction / 2.0)
    }

    /// How much larger w is at `effect` than the `weight` at `estimate`.
    fn compute_weight_increase(&self, effect: f64, estimate: f64, weight: f64) -> f64 {
        let null_fraction =
            if estimate > 0.0 { (1.0 - effect / estimate).clamp(0.0, 1.0) } else { 0.0 };
        let null_weight = self.get_max_null_weight().max(self.min_null_weight);
        let binary_increase = null_fraction * (null_weight - weight).max(0.0);
        // An increase that is small relative to the measured weight is within that weight's margin.
        let relative_weight =
            MEASURED_WEIGHT_MARGIN * weight / binary_increase.max(f64::MIN_POSITIVE);
        let toward_null = binary_increase / (1.0 + relative_weight.powi(4));
        let rare_rows =
            self.compute_rare_row_weight(effect) - self.compute_rare_row_weight(estimate);
        toward_null + rare_rows.max(0.0)
    }

    /// The quantile of the estimate at the normal deviate `z`, for a true `effect` and its `weight`.
    fn compute_quantile(&self, effect: f64, weight: f64, z: f64) -> f64 {
        // A bounded effect varies less as it nears its bound.
        let headroom = 1.0 - (effect.max(0.0) / self.range.1).min(1.0);
        let null_variance = (headroom * self.null_sd).powi(2);
        let variance = null_variance + 4.0 * weight * effect.abs();
        if variance == 0.0 {
            return effect;
        }
        let third_moment = 4.0 * weight.min(self.get_max_null_weight()) * null_variance
            + 24.0 * (headroom * weight).powi(2) * effect.abs();
        let skewness = (third_moment / variance.powf(1.5)).clamp(1e-6, 8f64.sqrt());
        // Wilson and Hilferty's cube, for a gamma variable of that skewness.
        let cube = (1.0 + skewness * z / 6.0 - skewness * skewness / 36.0).max(0.0).powi(3);
        effect + variance.sqrt() * (cube - 1.0) * 2.0 / skewness
    }

    pub fn compute_interval(&self, estimate: f64, level: f64) -> (f64, f64) {
        if !estimate.is_finite() || self.null_sd.is_nan() {
            return (f64::NAN, f64::NAN);
        }
        if self.null_sd.is_infinite() {
            return self.range;
        }
        let z = find_boundary(0.0, 10.0, |z| libm::erfc(z * FRAC_1_SQRT_2) > 1.0 - level);
        let weight = self.estimate_weight(estimate);
        let compute_quantile = |effect: f64, z: f64| {
            let increase = self.compute_weight_increase(effect, estimate, weight);
            self.compute_quantile(effect, weight + increase, z)
        };
        let multiplier = 4.0 * (1.0 + z * z);
        let scale = self.null_sd + 4.0 * weight + multiplier * self.rare_row_step.powi(2);
        let search_radius = 2.0 * estimate.abs() + 2.0 * multiplier * scale;
        let min_effect = self.range.0.max(-search_radius);
        let max_effect = self.range.1.min(search_radius);
        let start = estimate.clamp(min_effect, max_effect);
        let is_not_too_low = |effect| compute_quantile(effect, z) >= estimate;
        let low = if is_not_too_low(min_effect) {
            min_effect
        } else {
            find_boundary(start, min_effect, is_not_too_low)
        };
        let high =
            find_boundary(start, max_effect, |effect| compute_quantile(effect, -z) <= estimate);
        (low.min(estimate), high.max(estimate))
    }
}
