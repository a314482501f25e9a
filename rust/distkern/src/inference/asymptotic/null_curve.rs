//! Weighted sums of chi-squares that approximate a score's null distribution.
//!
//! For large n the weights are products of eigenvalues. For the upper tail, scaling all degrees of
//! freedom by one factor, `df_scale`, matches the exact skewness. With a single weight, that is the
//! Pearson III fit.
//!
//! A nonnegative quadratic form of low rank has a high density just above zero. A fit to three
//! moments has an error of O(1/n) in that boundary, which moves p by O(1/sqrt(n)). So below the
//! median, a second curve matches the distance from the boundary to the mean, and the variance.

use super::moments::{PermutedMatrix, ScoreModel};
use super::saddlepoint::{
    ChiSquareTerm, StandardizedChiSquareSum, TailPoint, compute_skewness, sum_weight_powers,
};
use super::summary::MatrixSummary;

/// The number of largest weights that are not pooled.
const LEADING_COUNT: usize = 48;
/// A score with at most this skewness is treated as nearly normal.
const MIN_SKEWNESS: f64 = 1e-3;
/// Skewness that needs a smaller `df_scale` does not come from the leading weights. Attributing it
/// to them would underestimate p-values near the usual significance levels.
const MIN_SPECTRAL_DF_SCALE: f64 = 0.7;
/// With a smaller `df_scale`, the saddlepoint formula fails.
const MIN_DF_SCALE: f64 = 0.2;

/// Appends one term that brings the sums of squared and cubed weights to the given totals.
fn match_power_sums(mut terms: Vec<ChiSquareTerm>, squares: f64, cubes: f64) -> Vec<ChiSquareTerm> {
    let remainder = squares - sum_weight_powers(&terms, 2);
    if remainder > 1e-9 * squares {
        let weight = (cubes - sum_weight_powers(&terms, 3)) / remainder;
        let weight = weight.abs().clamp(1e-4 * remainder.sqrt(), remainder.sqrt()).copysign(weight);
        terms.push(ChiSquareTerm { weight, df: remainder / (weight * weight) });
    }
    terms
}

fn pool_small_terms(terms: impl Iterator<Item = ChiSquareTerm>) -> Vec<ChiSquareTerm> {
    let mut terms: Vec<_> = terms.collect();
    let [squares, cubes] = [2, 3].map(|power| sum_weight_powers(&terms, power));
    terms.retain(|term| term.weight != 0.0);
    terms.sort_unstable_by(|a, b| b.weight.abs().total_cmp(&a.weight.abs()));
    terms.truncate(LEADING_COUNT);
    match_power_sums(terms, squares, cubes)
}

fn multiply_spectra<'t>(
    left: &'t [ChiSquareTerm],
    right: &'t [ChiSquareTerm],
) -> impl Iterator<Item = ChiSquareTerm> + 't {
    let pairs = left.iter().flat_map(move |a| right.iter().map(move |b| (a, b)));
    pairs.map(|(a, b)| ChiSquareTerm { weight: a.weight * b.weight, df: a.df * b.df })
}

/// The limiting weights: one for each choice of an eigenvalue from two or more matrices, with the
/// mean from the others.
fn compute_limit_spectrum(matrices: &[PermutedMatrix], n: f64) -> Vec<ChiSquareTerm> {
    let from_weight = |weight| ChiSquareTerm { weight, df: 1.0 };
    let mut from_none = vec![from_weight(1.0)];
    let mut from_one = Vec::new();
    let mut from_more = Vec::new();
    for PermutedMatrix { summary, pair_mean, .. } in matrices {
        let leading = summary.eigenvalues.iter().map(|value| from_weight(value / n)).collect();
        let spectrum =
            match_power_sums(leading, summary.squares / n.powi(2), summary.triangles / n.powi(3));
        let mean = [from_weight(pair_mean.to_f64())];
        let from_earlier =
            multiply_spectra(&from_more, &mean).chain(multiply_spectra(&from_more, &spectrum));
        from_more = pool_small_terms(from_earlier.chain(multiply_spectra(&from_one, &spectrum)));
        from_one = pool_small_terms(
            multiply_spectra(&from_one, &mean).chain(multiply_spectra(&from_none, &spectrum)),
        );
        from_none = multiply_spectra(&from_none, &mean).collect();
    }
    from_more
}

/// The fitted null, with mean 0 and variance 1.
pub(super) struct NullCurve {
    spectral: StandardizedChiSquareSum,
    /// The Pearson III fit, if `df_scale` is below [`MIN_SPECTRAL_DF_SCALE`]. The larger tail
    /// probability is used.
    pearson: Option<StandardizedChiSquareSum>,
    pub skewness: f64,
}

impl NullCurve {
    pub fn from_moments(score: &ScoreModel, skewness: f64) -> Self {
        let all_terms = compute_limit_spectrum(&score.matrices, score.n as f64);
        // Negative weights would cancel the skewness of the positive ones, which still determine
        // the upper tail. They are replaced by a normal term, which is conservative.
        let (mut terms, negative): (Vec<_>, Vec<_>) =
            all_terms.iter().partition(|term| term.weight > 0.0);
        let skewness =
            (skewness - compute_skewness(&negative, &all_terms).min(0.0)).max(MIN_SKEWNESS);
        if !negative.is_empty() {
            let weight = 1e-4 * sum_weight_powers(&all_terms, 2).sqrt();
            let df = sum_weight_powers(&negative, 2) / (weight * weight);
            terms.push(ChiSquareTerm { weight, df });
        }
        let single = ChiSquareTerm { weight: 1.0, df: 8.0 / (skewness * skewness) };
        let is_skewed = compute_skewness(&terms, &terms) > MIN_SKEWNESS;
        if !is_skewed {
            terms = vec![single];
        }
        let df_scale = (compute_skewness(&terms, &terms) / skewness).powi(2);
        Self {
            spectral: StandardizedChiSquareSum::new(&terms, df_scale.max(MIN_DF_SCALE)),
            pearson: (df_scale < MIN_SPECTRAL_DF_SCALE)
                .then(|| StandardizedChiSquareSum::new(&[single], 1.0)),
            skewness,
        }
    }

    pub fn evaluate_tail(&self, x: f64) -> TailPoint {
        let point = self.spectral.evaluate_tail(x);
        let other = self.pearson.as_ref().map(|pearson| pearson.evaluate_tail(x));
        other.filter(|other| other.probability > point.probability).unwrap_or(point)
    }

    /// A point whose tail probability is about `probability`, by Newton's method from `start`.
    pub fn find_quantile(&self, probability: f64, start: Option<&TailPoint>) -> TailPoint {
        let mut point = start.copied().unwrap_or_else(|| self.evaluate_tail(2.0));
        for _ in 0..12 {
            let log_ratio = (point.probability / probability).ln();
            if log_ratio.abs() < 0.1 {
                break;
            }
            let step = log_ratio / (point.tilt + 0.5 / point.x);
            point = self.evaluate_tail((point.x + step).max(point.x / 2.0));
        }
        point
    }
}

/// Between these p-values of the upper curve, the result changes linearly to that of the lower.
const BLEND_START: f64 = 0.3;
const BLEND_END: f64 = 0.6;
/// The number of eigenvalues of each matrix that are used. Later ones are rough estimates.
const EIGENVALUE_COUNT: usize = 5;

/// The p-value, given that of the upper curve. `compute_lower` is called only if it is needed.
pub(super) fn blend_pvalues(upper: f64, compute_lower: impl FnOnce() -> Option<f64>) -> f64 {
    if upper <= BLEND_START {
        return upper;
    }
    let fraction = ((upper - BLEND_START) / (BLEND_END - BLEND_START)).min(1.0);
    let lower = compute_lower().filter(|pvalue| pvalue.is_finite());
    lower.map_or(upper, |lower| (1.0 - fraction) * upper + fraction * lower)
}

/// Appends one term that brings the sums of the weights and of their squares to the given totals,
/// as far as a weight of at most `max_weight` can.
fn append_remainder(terms: &mut Vec<ChiSquareTerm>, sum: f64, squares: f64, max_weight: f64) {
    let remainder = sum - sum_weight_powers(terms, 1);
    let max_weight = max_weight.min(remainder);
    if max_weight > 0.0 {
        let weight = ((squares - sum_weight_powers(terms, 2)) / remainder)
            .clamp(1e-4 * max_weight, max_weight);
        terms.push(ChiSquareTerm { weight, df: remainder / weight });
    }
}

/// The eigenvalues of the doubly centered matrix over its trace, from those of its U-centered part.
/// `None` if the matrix is far from semidefinite.
fn estimate_spectrum(summary: &MatrixSummary, row_count: f64) -> Option<Vec<ChiSquareTerm>> {
    let diagonal = &summary.diagonal;
    let trace = diagonal.sum * (1.0 - 1.0 / row_count);
    let diagonal_squares =
        (1.0 - 2.0 / row_count) * diagonal.squares + (diagonal.sum / row_count).powi(2);
    let squares = (summary.squares + diagonal_squares) / (trace * trace);
    // Removing the diagonal lowers the leading eigenvalues by this much on average.
    let shift = diagonal_squares / (trace * trace);
    let eigenvalues = summary.eigenvalues.iter().map(|value| value / trace);
    // It also turns zero eigenvalues negative, by no more than its norm.
    if !squares.is_finite() || eigenvalues.clone().any(|value| value < -2.0 * shift.sqrt()) {
        return None;
    }
    // An eigenvalue no larger than the shift belongs to a few rows, whose diagonal entries add a
    // constant, not a chi-square. The factor was fitted to permutation nulls.
    let restore_eigenvalue =
        |value: f64| value + shift * value / (value + 1.5 * shift * (1.0 - value).powi(2));
    let mut terms: Vec<_> = (eigenvalues.filter(|&value| value > 0.1 * shift))
        .map(|value| ChiSquareTerm { weight: restore_eigenvalue(value), df: 1.0 })
        .collect();
    terms.sort_unstable_by(|a, b| b.weight.total_cmp(&a.weight));
    terms.truncate(EIGENVALUE_COUNT);
    let scale = (squares / sum_weight_powers(&terms, 2)).sqrt().min(1.0);
    terms.iter_mut().for_each(|term| term.weight *= scale);
    let min_weight = terms.iter().map(|term| term.weight).fold(1.0, f64::min);
    // The shift is accurate to first order, so a smaller remainder of the squares is not resolved.
    let squares = squares.max(sum_weight_powers(&terms, 2) + 3.0 * shift * shift);
    append_remainder(&mut terms, 1.0, squares, min_weight);
    Some(terms)
}

/// The probability of at least `deviation` above the mean, for a sum of two matrices' products whose
/// standard deviation is `sd`. `None` for other scores, which have no sharp boundary.
pub(super) fn compute_pair_pvalue(score: &ScoreModel, deviation: f64, sd: f64) -> Option<f64> {
    let [first, second] = &score.matrices[..] else { return None };
    let summaries = [&first.summary, &second.summary];
    let row_count = score.n as f64;
    let [left, right] = summaries.map(|summary| estimate_spectrum(summary, row_count));
    let mut terms: Vec<_> = multiply_spectra(&left?, &right?).collect();
    if terms.len() > LEADING_COUNT {
        let [sum, squares] = [1, 2].map(|power| sum_weight_powers(&terms, power));
        terms.select_nth_unstable_by(LEADING_COUNT, |a, b| b.weight.total_cmp(&a.weight));
        terms.truncate(LEADING_COUNT);
        append_remainder(&mut terms, sum, squares, f64::INFINITY);
    }
    // The quadratic form is the sum of the doubly centered matrices' products.
    let [x, y] = summaries.map(|summary| &summary.diagonal);
    let form_mean = score.pair_weight * x.sum * y.sum * (row_count - 1.0) / (row_count * row_count);
    // The score differs from it in the weight of the diagonal, as an unbiased statistic does.
    let form_row_variance = (score.pair_weight * (1.0 - 2.0 / row_count)).powi(2)
        * x.compute_centered_squares(row_count)
        * y.compute_centered_squares(row_count);
    let score_row_variance =
        score.row_weight.powi(2) * first.summary.linear_squares * second.summary.linear_squares;
    let [form_row_sd, score_row_sd] = [form_row_variance, score_row_variance]
        .map(|variance| (variance / (row_count - 1.0)).sqrt() / sd);
    // That difference is a multiple of the form plus uncorrelated noise.
    let difference_sd = form_row_sd - score_row_sd;
    let form_variance = 1.0 - score_row_sd.powi(2) + form_row_sd.powi(2);
    let slope = difference_sd * form_row_sd / form_variance;
    let noise_variance = (difference_sd.powi(2) - slope * slope * form_variance).max(0.0);
    // The part of the diagonal along a leading eigenvector moves the boundary without blurring it.
    let MatrixSummary { bilinear, squares, linear_squares, .. } = first.summary;
    let alignment = bilinear.abs() / (squares.sqrt() * linear_squares).max(f64::MIN_POSITIVE);
    let noise_sd = (noise_variance * (1.0 - alignment.min(1.0))).sqrt();
    compute_form_pvalue(terms, (1.0 - slope) * form_mean / sd, noise_sd, deviation / sd)
}

/// The probability of at least `zscore`, for a nonnegative form with the relative weights `terms`
/// plus normal noise. `form_mean` and `noise_sd` are in standard deviations of that sum.
pub(super) fn compute_form_pvalue(
    mut terms: Vec<ChiSquareTerm>,
    form_mean: f64,
    noise_sd: f64,
    zscore: f64,
) -> Option<f64> {
    let form_variance = 1.0 - noise_sd * noise_sd;
    if !(form_mean > 0.0 && form_variance > 0.5) {
        return None;
    }
    let [sum, squares] = [1, 2].map(|power| sum_weight_powers(&terms, power));
    let weight_scale = form_variance * sum / (2.0 * form_mean * squares);
    let df_scale = form_mean / (weight_scale * sum);
    for term in &mut terms {
        *term = ChiSquareTerm { weight: term.weight * weight_scale, df: term.df * df_scale };
    }
    if noise_sd > 1e-4 {
        // A chi-square with 5,000 degrees of freedom is nearly normal.
        terms.push(ChiSquareTerm { weight: noise_sd / 100.0, df: 5000.0 });
    }
    Some(StandardizedChiSquareSum::new(&terms, 1.0).evaluate_tail(zscore).probability)
}
