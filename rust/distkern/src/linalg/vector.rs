//! Arithmetic on single columns.

use crate::numeric::{dot, sum_mapped};

/// Scores within this relative difference are tied, so that rounding does not decide a choice.
pub(crate) const TIE_TOLERANCE: f64 = 1e-7;

pub(crate) fn as_slices(columns: &[Vec<f64>]) -> Vec<&[f64]> {
    columns.iter().map(Vec::as_slice).collect()
}

pub(crate) fn gather_rows(columns: &[&[f64]], rows: &[u32]) -> Vec<Vec<f64>> {
    columns.iter().map(|column| rows.iter().map(|&row| column[row as usize]).collect()).collect()
}

/// `output[i] = a[i] * b[i]`.
pub(crate) fn multiply_into(a: &[f64], b: &[f64], output: &mut [f64]) {
    output.iter_mut().zip(a).zip(b).for_each(|((output, a), b)| *output = a * b);
}

pub(crate) fn multiply_vectors(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

pub(crate) fn subtract_vectors(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// `sums[i] += factor * values[i]`.
#[inline(always)]
pub(crate) fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub(crate) fn scale_vector(values: &mut [f64], factor: f64) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub(crate) fn compute_mean(values: &[f64]) -> f64 {
    sum_mapped(values, |value| value) / values.len() as f64
}

pub(crate) fn compute_mean_square(values: &[f64]) -> f64 {
    dot(values, values) / values.len() as f64
}

/// Rescales to mean 0 and variance 1, or to zeros. Returns the original standard deviation.
pub(crate) fn standardize(values: &mut [f64]) -> f64 {
    let mean = compute_mean(values);
    values.iter_mut().for_each(|value| *value -= mean);
    let deviation = compute_mean_square(values).sqrt();
    scale_vector(values, if deviation > 0.0 { 1.0 / deviation } else { 0.0 });
    deviation
}

/// Close to `value` near 0, and bounded by `limit`.
#[inline(always)]
pub(crate) fn soft_clip(value: f64, limit: f64) -> f64 {
    value / (1.0 + value * value / (limit * limit)).sqrt()
}

/// The index and value of the largest of non-negative `scores`. The first of tied ones wins.
pub(crate) fn find_maximum(scores: impl IntoIterator<Item = f64>) -> (usize, f64) {
    let keep_larger = |best: (usize, f64), next: (usize, f64)| {
        if next.1 > best.1 * (1.0 + TIE_TOLERANCE) { next } else { best }
    };
    scores.into_iter().enumerate().fold((0, 0.0), keep_larger)
}

/// A stable sort by descending `score`, in single precision so that near ties keep their order.
pub(crate) fn sort_descending<T>(items: &mut [T], score: impl Fn(&T) -> f64) {
    items.sort_by(|a, b| (score(b) as f32).total_cmp(&(score(a) as f32)));
}
