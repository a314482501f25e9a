//! Removing the unit, the origin and heavy tails from a column.

use crate::error::Result;
use crate::input::VariableColumn;
use crate::linalg::vector::{compute_mean, scale_vector, standardize};
use crate::numeric::dot;
use crate::runtime::ExecutionContext;
use crate::sort::argsort;

/// A transform is judged on this many quantiles.
const QUANTILE_COUNT: usize = 96;
/// A transform must raise the correlation with normal scores by this much.
const MIN_IMPROVEMENT: f64 = 0.03;
/// Repeated transforms serve outliers that are still extreme after a logarithm.
const MAX_TRANSFORMS: usize = 3;
/// With this parameter, Tukey's lambda distribution is close to the normal.
const TUKEY_LAMBDA: f64 = 0.14;
/// The length of the central 80% of a standard normal.
const NORMAL_INTERDECILE_RANGE: f64 = 2.56;

pub(crate) enum NormalizedColumn {
    Constant,
    /// Three or more classes: each row's class, and the number of classes.
    Categorical(Vec<u32>, usize),
    /// Numbers, or two classes.
    Numeric(NumericColumn),
}

#[derive(Clone)]
pub(crate) struct NumericColumn {
    /// Standardized, after a smooth monotone transform if the column is far from normal. A rank
    /// transform is rough, and would leave regression errors that x and y share.
    pub values: Vec<f64>,
    /// If there was a transform: the standardized original, and the log Jacobian to `values`.
    pub untransformed: Option<(Vec<f64>, f64)>,
    pub distinct_count: usize,
}

impl NormalizedColumn {
    pub fn new(ctx: &ExecutionContext, column: &VariableColumn) -> Result<Self> {
        Ok(match column {
            VariableColumn::Labels { class_count: 0 | 1, .. } => Self::Constant,
            VariableColumn::Labels { codes, class_count: 2 } => {
                Self::Numeric(NumericColumn::from_class(codes, 1))
            }
            VariableColumn::Labels { codes, class_count: classes } => {
                Self::Categorical(codes.clone(), *classes)
            }
            VariableColumn::Numbers(values) if values.iter().all(|&v| v == values[0]) => {
                Self::Constant
            }
            VariableColumn::Numbers(values) => Self::Numeric(NumericColumn::new(ctx, values)?),
        })
    }
}

impl NumericColumn {
    /// The standardized indicator of one class.
    pub fn from_class(codes: &[u32], class: u32) -> Self {
        let mut values: Vec<f64> = codes.iter().map(|&code| f64::from(code == class)).collect();
        standardize(&mut values);
        // Orienting by skewness makes the result independent of which of two classes is given.
        let sign = if values.iter().map(|v| v.powi(3)).sum::<f64>() < -1e-6 { -1.0 } else { 1.0 };
        scale_vector(&mut values, sign);
        Self { values, untransformed: None, distinct_count: 2 }
    }

    fn new(ctx: &ExecutionContext, original: &[f64]) -> Result<Self> {
        let n = original.len();
        let mut order = argsort(ctx, original)?;
        let is_step = |pair: &&[u32]| original[pair[0] as usize] != original[pair[1] as usize];
        let distinct_count = 1 + order.windows(2).filter(is_step).count();
        if distinct_count == 2 {
            let minimum = original[order[0] as usize];
            let codes: Vec<u32> = original.iter().map(|&v| u32::from(v > minimum)).collect();
            return Ok(Self::from_class(&codes, 1));
        }
        // Halves cannot overflow in a difference, and a range of one cannot in a square.
        let factor = if original.iter().any(|value| value.abs() > 1e300) { 0.5 } else { 1.0 };
        let sorted = |rank: usize| factor * original[order[rank] as usize];
        let median = f64::midpoint(sorted((n - 1) / 2), sorted(n / 2));
        let range = sorted(n - 1) - sorted(0);
        let mut values: Vec<f64> = original.iter().map(|v| (factor * v - median) / range).collect();
        // A column and its negative get the same orientation, unless the mean is the median.
        if compute_mean(&values) * (n as f64) < -1e-6 * values.iter().map(|v| v.abs()).sum::<f64>()
        {
            scale_vector(&mut values, -1.0);
            order.reverse();
        }
        let mut standardized = values.clone();
        let mut log_jacobian = n as f64 * standardize(&mut standardized).ln();
        let mut is_transformed = false;
        for _ in 0..MAX_TRANSFORMS {
            ctx.check_cancelled()?;
            let Some((center, scale)) = select_asinh_transform(&values, &order) else { break };
            log_jacobian -= values.iter().map(|v| (v - center).hypot(scale).ln()).sum::<f64>();
            values.iter_mut().for_each(|value| *value = ((*value - center) / scale).asinh());
            is_transformed = true;
        }
        log_jacobian -= n as f64 * standardize(&mut values).ln();
        let untransformed = is_transformed.then_some((standardized, log_jacobian));
        Ok(Self { values, untransformed, distinct_count })
    }
}

/// The center and scale for which asinh((x - center) / scale) is closest to normal, if that helps.
fn select_asinh_transform(values: &[f64], order: &[u32]) -> Option<(f64, f64)> {
    let n = values.len();
    let count = QUANTILE_COUNT.min(n);
    let sorted = |rank: usize| values[order[rank] as usize];
    let ranks = (0..count).map(|k| k * (n - 1) / (count - 1));
    let quantiles: Vec<f64> = ranks.clone().map(sorted).collect();
    let probabilities = ranks.map(|rank| (rank as f64 + 0.5) / n as f64);
    let mut normal_scores: Vec<f64> =
        probabilities.map(|p| p.powf(TUKEY_LAMBDA) - (1.0 - p).powf(TUKEY_LAMBDA)).collect();
    standardize(&mut normal_scores);
    let measure_normality = |mut quantiles: Vec<f64>| {
        standardize(&mut quantiles);
        dot(&quantiles, &normal_scores) / count as f64
    };
    let mut best_normality = measure_normality(quantiles.clone()) + MIN_IMPROVEMENT;
    if best_normality >= 1.0 {
        return None;
    }
    // The central 80% of the rows, or more of them if those are tied.
    let tails = std::iter::successors(Some(n / 10), |&tail| (tail > 0).then_some(tail / 2));
    let range = tails.map(|tail| sorted(n - 1 - tail) - sorted(tail)).find(|&range| range > 0.0)?;
    let deviation = (range / NORMAL_INTERDECILE_RANGE).max(1e-300);
    // Two transforms for heavy tails, two for right skew, and two for left skew.
    let candidates = [(n / 2, 1.0), (n / 2, 0.3), (0, 0.3), (0, 0.02), (n - 1, 0.3), (n - 1, 0.02)];
    let mut best = None;
    for (center, scale) in candidates.map(|(rank, scale)| (sorted(rank), scale * deviation)) {
        let normality =
            measure_normality(quantiles.iter().map(|v| ((v - center) / scale).asinh()).collect());
        if normality > best_normality + 1e-9 {
            best_normality = normality;
            best = Some((center, scale));
        }
    }
    best
}
