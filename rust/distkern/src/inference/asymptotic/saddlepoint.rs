//! The upper tail of a weighted sum of chi-squares, by Barndorff-Nielsen's saddlepoint formula.

use std::f64::consts::FRAC_1_SQRT_2;

#[derive(Clone, Copy)]
pub(super) struct ChiSquareTerm {
    pub weight: f64,
    pub df: f64,
}

pub(super) fn sum_weight_powers(terms: &[ChiSquareTerm], power: i32) -> f64 {
    terms.iter().map(|term| term.df * term.weight.powi(power)).sum()
}

/// The contribution of the terms `part` to the skewness of the sum of `all_terms`.
pub(super) fn compute_skewness(part: &[ChiSquareTerm], all_terms: &[ChiSquareTerm]) -> f64 {
    8f64.sqrt() * sum_weight_powers(part, 3) / sum_weight_powers(all_terms, 2).powf(1.5)
}

/// A value `x` with its upper tail probability.
#[derive(Clone, Copy)]
pub(super) struct TailPoint {
    pub x: f64,
    pub probability: f64,
    /// The saddlepoint, which in the far tail is the decay rate of `probability`.
    pub tilt: f64,
}

/// A sum of chi-squares with positive weights, standardized to mean 0 and variance 1.
pub(super) struct StandardizedChiSquareSum(Vec<ChiSquareTerm>);

impl StandardizedChiSquareSum {
    /// The sum of `terms`, with their degrees of freedom multiplied by `df_scale`.
    pub fn new(terms: &[ChiSquareTerm], df_scale: f64) -> Self {
        let sd = (2.0 * df_scale * sum_weight_powers(terms, 2)).sqrt();
        let standardize = |term: &ChiSquareTerm| ChiSquareTerm {
            weight: term.weight / sd,
            df: term.df * df_scale,
        };
        Self(terms.iter().map(standardize).collect())
    }

    /// The first two derivatives of the cumulant generating function.
    fn compute_derivatives(&self, t: f64) -> (f64, f64) {
        self.0.iter().fold((0.0, 0.0), |(slope, curvature), &ChiSquareTerm { weight, df }| {
            let tilted = weight / (1.0 - 2.0 * weight * t);
            let common = 2.0 * df * tilted;
            (slope + common * weight * t, curvature + common * tilted)
        })
    }

    /// The t at which the first derivative is `x`. It lies between 0 and the pole with x's sign.
    fn solve_saddlepoint(&self, x: f64) -> f64 {
        let max_weight = self.0.iter().map(|term| term.weight * x.signum()).fold(1e-9, f64::max);
        let (mut near, mut far) = (0.0, x.signum() / (2.0 * max_weight));
        let mut t = x / (1.0 + x / far);
        for _ in 0..80 {
            let (slope, curvature) = self.compute_derivatives(t);
            if (slope - x).abs() <= 1e-12 * x.abs() {
                return t;
            }
            *(if slope.abs() < x.abs() { &mut near } else { &mut far }) = t;
            // Newton's step for the reciprocal of `slope`, which is nearly linear at a pole.
            t += (x - slope) / curvature * (slope / x).max(1.0);
            if (t - near) * (far - t) <= 0.0 {
                t = near.midpoint(far);
            }
        }
        near
    }

    pub fn evaluate_tail(&self, x: f64) -> TailPoint {
        let create_point = |tilt: f64, z: f64| {
            let probability = libm::erfc(z * FRAC_1_SQRT_2) / 2.0;
            TailPoint { x, probability: probability.clamp(f64::MIN_POSITIVE, 1.0), tilt }
        };
        if x.abs() < 1e-4 {
            return create_point(x, x + compute_skewness(&self.0, &self.0) / 6.0);
        }
        let t = self.solve_saddlepoint(x);
        let log_mgf = |w: f64| -(-2.0 * w * t).ln_1p() / 2.0 - w * t;
        let cumulant: f64 = self.0.iter().map(|term| term.df * log_mgf(term.weight)).sum();
        let root = (2.0 * (t * x - cumulant)).sqrt().copysign(x);
        create_point(t, root + (t * self.compute_derivatives(t).1.sqrt() / root).ln() / root)
    }
}
