//! Converts a block's rows to the coordinates that its metric compares: normalized, standardized,
//! and scaled by a power of two.

use ndarray::ArrayView2;

use crate::error::{Error, Place, Result};
use crate::input::{Block, Metric};
use crate::numeric::{ScaleFactor, get_exponent, sum_compensated};
use crate::runtime::ExecutionContext;

/// Returns the coordinates of `rows` in row-major order and, under the standardized metric, the cap
/// on each column's differences.
pub(super) fn preprocess_rows(
    ctx: &ExecutionContext,
    block: &Block,
    samples: &[ArrayView2<f64>],
    rows: &[u32],
) -> Result<(Vec<f64>, Vec<f64>)> {
    let width = samples[0].ncols();
    let mut coordinates = gather_rows(ctx, samples, rows)?;
    let mut caps = Vec::new();
    if block.measure.metric == Metric::Cosine {
        for (index, values) in coordinates.chunks_exact_mut(width).enumerate() {
            ctx.check_cancelled_every(1024, index)?;
            if !normalize_row(values) {
                let mut position = Place { row: rows[index] as usize, column: None };
                let mut sample = 0;
                while position.row >= samples[sample].nrows() {
                    position.row -= samples[sample].nrows();
                    sample += 1;
                }
                let argument = block.format_sample_name(sample);
                return Err(Error::ZeroRow { argument, place: position });
            }
        }
    } else if block.measure.metric == Metric::Standardized {
        let _reservation = ctx.reserve_bytes(size_of_val(&coordinates[..]))?;
        let columns = ctx.map_parallel(0..width, 20.0 * coordinates.len() as f64, |ctx, k| {
            let mut values: Vec<f64> = coordinates.iter().skip(k).step_by(width).copied().collect();
            ctx.check_cancelled()?;
            Ok((standardize_column(&mut values, block.label_columns.contains(&k)), values))
        })?;
        for (index, row) in coordinates.chunks_exact_mut(width).enumerate() {
            row.iter_mut().zip(&columns).for_each(|(value, (_, column))| *value = column[index]);
        }
        caps = columns.iter().map(|&(cap, _)| cap).collect();
    }
    Ok((coordinates, caps))
}

/// Copies `rows` of the concatenated `samples`. The rows must not return to an earlier sample.
fn gather_rows(
    ctx: &ExecutionContext,
    mut samples: &[ArrayView2<f64>],
    rows: &[u32],
) -> Result<Vec<f64>> {
    let width = samples[0].ncols();
    if let ([sample], 1) = (samples, width) {
        let column = sample.column(0);
        return Ok(rows.iter().map(|&row| column[row as usize]).collect());
    }
    let mut coordinates = Vec::with_capacity(rows.len() * width);
    let mut sample_start = 0;
    for (index, &row) in rows.iter().enumerate() {
        ctx.check_cancelled_every(1024, index)?;
        while row as usize >= sample_start + samples[0].nrows() {
            sample_start += samples[0].nrows();
            samples = &samples[1..];
        }
        let values = samples[0].row(row as usize - sample_start);
        match values.as_slice() {
            Some(values) => coordinates.extend_from_slice(values),
            None => coordinates.extend(values),
        }
    }
    Ok(coordinates)
}

/// Scales `row` to length 1. Returns false if it is all zeros.
fn normalize_row(row: &mut [f64]) -> bool {
    // Dividing by the largest entry first makes parallel rows bitwise equal.
    let max_abs = row.iter().fold(0.0, |max, value| value.abs().max(max));
    row.iter_mut().for_each(|value| *value /= max_abs);
    let length = row.iter().map(|value| value * value).sum::<f64>().sqrt();
    row.iter_mut().for_each(|value| *value /= length);
    max_abs > 0.0
}

/// Rescales a column so that it adds 2 to the mean squared distance, and returns the cap on its
/// differences. The result does not depend on the order of the rows.
fn standardize_column(values: &mut [f64], is_categorical: bool) -> f64 {
    let n = values.len() as f64;
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    if sorted.first() == sorted.last() {
        return f64::INFINITY;
    }
    if is_categorical {
        let sizes = sorted.chunk_by(PartialEq::eq).map(|class| class.len() as f64);
        let unequal_pair_count: f64 = sizes.map(|size| size * (n - size)).sum();
        let distance = n * (2.0 / unequal_pair_count).sqrt();
        sorted.dedup();
        // Two classes need no cap. More are spaced wider than `distance`, and capped at it.
        let step = if sorted.len() == 2 { distance } else { 2.0 * distance };
        // Centered, so that two classes are equally far from the origin in either order.
        let center = (sorted.len() - 1) as f64 / 2.0;
        for value in values {
            *value = step * (sorted.partition_point(|label| label < value) as f64 - center);
        }
        return if sorted.len() == 2 { f64::INFINITY } else { distance };
    }
    // Subtracting the median loses no precision in typical values, whatever the outliers.
    let scale = ScaleFactor::from_exponent(-get_exponent(sorted[sorted.len() - 1].max(-sorted[0])));
    let median = scale.scale_value(sorted[sorted.len() / 2]);
    let center_value = |value: &f64| scale.scale_value(*value) - median;
    let mean = sum_compensated(sorted.iter().map(center_value)).to_f64() / n;
    let squares = sum_compensated(sorted.iter().map(|value| (center_value(value) - mean).powi(2)));
    let standard_deviation = (squares.to_f64() / n).sqrt();
    values.iter_mut().for_each(|value| *value = center_value(value) / standard_deviation);
    f64::INFINITY
}

/// A column's minimum, maximum and smallest non-zero magnitude.
#[derive(Clone, Copy)]
pub(super) struct ColumnRange {
    min: f64,
    max: f64,
    min_abs: f64,
}

impl ColumnRange {
    pub const EMPTY: Self = Self { min: f64::MAX, max: f64::MIN, min_abs: f64::MAX };

    /// Extends the columns' `ranges` to include the row-major `rows`.
    pub fn include_rows(
        ctx: &ExecutionContext,
        mut ranges: Vec<Self>,
        rows: &[f64],
    ) -> Result<Vec<Self>> {
        for (index, row) in rows.chunks_exact(ranges.len()).enumerate() {
            ctx.check_cancelled_every(1024, index)?;
            for (range, &value) in ranges.iter_mut().zip(row) {
                let magnitude = if value == 0.0 { f64::MAX } else { value.abs() };
                range.min = if value < range.min { value } else { range.min };
                range.max = if value > range.max { value } else { range.max };
                range.min_abs = if magnitude < range.min_abs { magnitude } else { range.min_abs };
            }
        }
        Ok(ranges)
    }

    fn is_varying(&self) -> bool {
        self.min < self.max
    }

    pub fn iter_varying(ranges: &[Self]) -> impl Iterator<Item = &Self> {
        ranges.iter().filter(|range| range.is_varying())
    }

    /// Returns the binary exponents of the smallest and largest magnitudes in non-constant columns.
    pub fn find_exponents(ranges: &[Self]) -> [i32; 2] {
        let include_range = |[min, max]: [f64; 2], range: &Self| {
            [range.min_abs.min(min), range.max.max(-range.min).max(max)]
        };
        Self::iter_varying(ranges).fold([f64::MAX, 0.0], include_range).map(get_exponent)
    }
}

/// Drops constant columns, which add nothing to a distance, and divides the others by
/// 2^`unit_exponent`. Returns a bound on the distances, and the rescaled `caps`.
pub(super) fn rescale_coordinates(
    coordinates: &mut Vec<f64>,
    ranges: &[ColumnRange],
    caps: &[f64],
    unit_exponent: i32,
) -> (f64, Vec<f64>) {
    if !ranges.iter().all(ColumnRange::is_varying) {
        let mut is_varying = ranges.iter().map(ColumnRange::is_varying).cycle();
        coordinates.retain(|_| is_varying.next() == Some(true));
    }
    let [a, b, c] = ScaleFactor::from_exponent(-unit_exponent).split_factors();
    let rescale = |value: f64| value * a * b * c;
    coordinates.iter_mut().for_each(|value| *value = rescale(*value));
    let caps = caps.iter().zip(ranges).filter(|(_, range)| range.is_varying());
    let caps: Vec<f64> = caps.map(|(&cap, _)| rescale(cap)).collect();
    let max_differences = ColumnRange::iter_varying(ranges).enumerate().map(|(k, range)| {
        (rescale(range.max) - rescale(range.min)).min(*caps.get(k).unwrap_or(&f64::INFINITY))
    });
    (max_differences.fold(0.0, f64::hypot), caps)
}
