//! The features of a series that the stationarity diagnostic reads.
//!
//! They take no pass over pairs of rows, and exist for any width or metric.

use super::centering::{CenteredMatrix, UCentering};
use super::matrix::Matrix;
use crate::error::Result;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// Multiples of this fraction of the series' length align with no period.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
/// Deviations are clipped at this multiple of their mean, so that outliers do not dominate.
const MAX_RELATIVE_DEVIATION: f64 = 3.0;

impl CenteredMatrix<'_> {
    /// Returns the level features and the deviations of the rows as a series. They are computed from
    /// distances even for a kernel, which would flatten the peaks.
    pub fn compute_series_features(
        &self,
        ctx: &ExecutionContext,
    ) -> Result<(AlignedBuffer<LaneArray>, Vec<f64>)> {
        let distances =
            self.matrix.get_kernel_distances().map(|matrix| Self::from_matrix(ctx, matrix));
        let distances = distances.transpose()?;
        let Self { matrix, centering, .. } = distances.as_ref().unwrap_or(self);
        Ok((read_level_features(ctx, matrix, centering)?, compute_deviations(matrix, centering)))
    }
}

/// Returns each row's U-centered entries with sixteen landmark rows, spread over the series.
fn read_level_features(
    ctx: &ExecutionContext,
    matrix: &Matrix,
    centering: &UCentering,
) -> Result<AlignedBuffer<LaneArray>> {
    let rows = &matrix.source.row_indices;
    let landmarks: LaneArray<u32> = std::array::from_fn(|lane| {
        (((lane + 1) as f64 * GOLDEN_RATIO).fract() * rows.len() as f64) as u32
    });
    let mut reader = matrix.create_reader()?;
    let mut features = AlignedBuffer::<LaneArray>::new_reserved(ctx, rows.len())?;
    reader.set_rows(&landmarks);
    reader.fill_tile(rows, &mut features);
    vectorized!(ctx.simd_level, simd => centering.center_tile(simd, &landmarks, rows, &mut features));
    landmarks.iter().enumerate().for_each(|(lane, &row)| features[row as usize][lane] = 0.0);
    Ok(features)
}

/// Returns each row's distance from the center. A row's centered diagonal entry is quadratic
/// in that distance near the center, so its root is used.
fn compute_deviations(matrix: &Matrix, centering: &UCentering) -> Vec<f64> {
    let mut deviations = matrix.compute_diagonal();
    for (entry, row_effect) in deviations.iter_mut().zip(&centering.row_effects) {
        *entry = (*entry - 2.0 * row_effect).abs();
    }
    let min_entry = deviations.iter().copied().fold(f64::INFINITY, f64::min);
    // Smaller differences may be rounding errors, which can follow the order of the rows.
    let noise_floor = min_entry * f64::EPSILON.sqrt();
    for entry in &mut deviations {
        *entry = (*entry - min_entry - noise_floor).max(0.0).sqrt();
    }
    let mean = deviations.iter().sum::<f64>() / deviations.len() as f64;
    deviations.iter_mut().for_each(|entry| *entry = entry.min(MAX_RELATIVE_DEVIATION * mean));
    deviations
}
