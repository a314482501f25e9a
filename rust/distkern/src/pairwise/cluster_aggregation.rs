//! The matrix between clusters, each of which represents the distribution of its rows.
//!
//! With M the mean entry over pairs of rows, self-pairs included, a Gram matrix becomes M[c,d] and
//! distances become M[c,d] - (M[c,c] + M[d,d]) / 2, which is half the clusters' energy distance.

use std::sync::{Arc, Mutex, PoisonError};

use super::cluster_means::aggregate_entries;
use super::entry_table::PackedTriangle;
use super::matrix::{ClusterOrigin, DistanceSource, EntryStorage, Matrix};
use super::sorted_column::SortedValues;
use super::tile_reader::pad_to_lanes;
use crate::error::Result;
use crate::input::ClusterLayout;
use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF};
use crate::runtime::ExecutionContext;
use crate::simd::*;
use crate::sort::argsort;

/// Bounds the relative error of [`compute_cdf_distances`].
const CDF_DISTANCE_ERROR: f64 = 10.0 * UNIT_ROUNDOFF;

impl Matrix<'_> {
    /// Returns the matrix between the `clusters` of this matrix's rows, in the same unit. Without
    /// clusters, or if all are singletons, returns this matrix.
    pub fn aggregate_clusters(
        self,
        ctx: &ExecutionContext,
        clusters: Option<&ClusterLayout>,
    ) -> Result<Self> {
        let Some(clusters) = clusters.filter(|clusters| !clusters.are_singletons()) else {
            return Ok(self);
        };
        let is_raw = self.is_raw();
        let rows = if is_raw { self.raise_to_power(1.0) } else { self };
        let (mut entries, relative_error) = match SortedValues::from_matrix(ctx, &rows)? {
            Some(sorted) => (compute_cdf_distances(ctx, &sorted, clusters)?, CDF_DISTANCE_ERROR),
            None => aggregate_entries(ctx, &rows, clusters)?,
        };
        if is_raw {
            merge_near_ties(ctx, &mut entries, &rows, clusters, relative_error)?;
        }
        // Distances that are not of negative type can give entries of either sign, like a Gram matrix.
        let is_gram = rows.is_kernel() || (!rows.is_definite() && entries.has_negative_entry());
        let Self { unit, bandwidth, .. } = rows;
        let origin = Some(ClusterOrigin { rows, clusters: clusters.clone() });
        let storage = EntryStorage::Table { table: entries.into_table(), is_gram, origin };
        let source = DistanceSource::from_derived(ctx, storage, clusters.cluster_count())?;
        let raw = Self::from_raw(Arc::new(source));
        Ok(Self { unit, relative_error, bandwidth, ..raw })
    }

    /// Returns the distances `(K[i,i] + K[j,j]) / 2 - K[i,j]` of this Gram matrix between clusters.
    pub fn convert_to_distances(&self, ctx: &ExecutionContext) -> Result<Self> {
        let n = self.n();
        let diagonal = self.compute_diagonal();
        let mut entries = PackedTriangle::new(ctx, n)?;
        let mut max_entry = diagonal.iter().fold(0.0, |max, entry| entry.abs().max(max));
        let mut sum = 0.0;
        let Some(table) = self.source.get_table() else { return Ok(self.clone()) };
        for i in 0..n {
            ctx.check_cancelled()?;
            for (j, distance) in (i..).zip(entries.iter_row_mut(i)) {
                let entry = table.get_entry(i as u32, j as u32);
                *distance = (diagonal[i] + diagonal[j]) / 2.0 - entry;
                max_entry = max_entry.max(entry.abs());
                sum += distance.abs();
            }
        }
        let is_gram = entries.has_negative_entry();
        let storage = EntryStorage::Table { table: entries.into_table(), is_gram, origin: None };
        let raw = Self::from_raw(Arc::new(DistanceSource::from_derived(ctx, storage, n)?));
        // The entries' errors remain when the entries cancel.
        let mean_distance = (2.0 * sum / (n * n) as f64).max(f64::MIN_POSITIVE);
        let error_growth = (2.0 * max_entry / mean_distance).max(1.0);
        let relative_error = (self.relative_error + UNIT_ROUNDOFF) * error_growth;
        Ok(Self { unit: self.unit, relative_error, ..raw })
    }

    /// Switches from kernel - 1 to the kernel itself, and aggregates any clusters again.
    pub fn with_unshifted_kernel(mut self, ctx: &ExecutionContext) -> Result<Self> {
        if let Some(ClusterOrigin { rows, clusters }) = self.get_origin() {
            let unshifted = rows.clone().with_unshifted_kernel(ctx)?;
            return unshifted.aggregate_clusters(ctx, Some(clusters));
        }
        self.remove_kernel_offset();
        Ok(self)
    }
}

/// For one column, the distance between two clusters is the integral of (F - G)^2 over their
/// empirical distribution functions. No term is negative, so there is no cancellation.
fn compute_cdf_distances(
    ctx: &ExecutionContext,
    sorted: &SortedValues,
    clusters: &ClusterLayout,
) -> Result<PackedTriangle> {
    let n = clusters.cluster_count();
    let codes = clusters.expand_codes();
    let codes: Vec<u32> = sorted.order.iter().map(|&row| codes[row as usize]).collect();
    let sizes: Vec<f64> = clusters.sizes.iter().map(|&size| size as f64).collect();
    let triangle = Mutex::new(PackedTriangle::new(ctx, n)?);
    let panel_count = n.div_ceil(LANES);
    let _reservation =
        ctx.reserve_bytes(ctx.worker_count().min(panel_count) * n * 3 * size_of::<LaneArray>())?;
    let cost_ns = (4 * codes.len() * panel_count) as f64;
    ctx.map_parallel((0..n).step_by(LANES), cost_ns, |ctx, start| {
        let sums = integrate_cdf_differences(ctx, &sorted.values, &codes, &sizes, start)?;
        // An entry is the sum of two terms, so it does not depend on the order of the tasks.
        let mut triangle = triangle.lock().unwrap_or_else(PoisonError::into_inner);
        for (i, sums) in sums.iter().enumerate() {
            for j in start..n.min(start + LANES) {
                *triangle.get_mut(i, j) += sums.get_lane(j - start).to_f64();
            }
        }
        Ok(())
    })?;
    let mut triangle = triangle.into_inner().unwrap_or_else(PoisonError::into_inner);
    for row in 0..n {
        ctx.check_cancelled_every(16, row)?;
        for (entry, size) in triangle.iter_row_mut(row).zip(&sizes[row..]) {
            *entry /= (sizes[row] * size).powi(2);
        }
    }
    Ok(triangle)
}

/// For each cluster k and each of the sixteen from `start`: the integral of (F - G)^2 over the steps
/// that end at a value of k, times both sizes squared. `codes` are the clusters of the sorted `values`.
fn integrate_cdf_differences(
    ctx: &ExecutionContext,
    values: &[f64],
    codes: &[u32],
    sizes: &[f64],
    start: usize,
) -> Result<Vec<CompensatedLaneSums>> {
    let mut sums = vec![CompensatedLaneSums::default(); sizes.len()];
    // For each cluster: the number of its rows so far, and its latest value.
    let mut counts = vec![0.0; sizes.len() + LANES];
    let mut latest = vec![values[0]; sizes.len() + LANES];
    for (values, codes) in values.chunks(1 << 16).zip(codes.chunks(1 << 16)) {
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, simd => {
            let other_sizes = F64x16::load(simd, &pad_to_lanes(&sizes[start..]));
            for (&value, &code) in values.iter().zip(codes) {
                let k = code as usize;
                let step_start = F64x16::load_at(simd, &latest, start).max(F64x16::splat(simd, latest[k]));
                let difference = other_sizes * counts[k] - F64x16::load_at(simd, &counts, start) * sizes[k];
                sums[k].add_terms(simd, (F64x16::splat(simd, value) - step_start) * (difference * difference));
                counts[k] += 1.0;
                latest[k] = value;
            }
        });
    }
    Ok(sums)
}

/// Makes `entries` equal if they differ by no more than their `relative_error` plus the rounding of
/// the coordinates. For a rank-based test, decimal data would otherwise lose their exact ties.
fn merge_near_ties(
    ctx: &ExecutionContext,
    entries: &mut PackedTriangle,
    rows: &Matrix,
    clusters: &ClusterLayout,
    relative_error: f64,
) -> Result<()> {
    let Some(points) = rows.source.points() else { return Ok(()) };
    let to_data_unit = ScaleFactor::from_exponent(points.unit_exponent);
    let to_entry_unit = to_data_unit * rows.unit.recip();
    let bound_error = |members: &[u32]| {
        // Integers were not rounded.
        let values = members.iter().flat_map(|&row| points.get_row(row));
        let rounded = values.filter(|&&value| to_data_unit.scale_value(value).fract() != 0.0);
        let errors =
            rounded.map(|value| to_entry_unit.scale_value(4.0 * UNIT_ROUNDOFF * value.abs()));
        errors.sum::<f64>() / members.len() as f64
    };
    let errors: Vec<f64> =
        clusters.split_by_cluster(&rows.source.row_indices).map(bound_error).collect();

    let n = clusters.cluster_count() as u32;
    let _reservation = ctx.reserve_bytes(errors.len() * errors.len() * 20)?;
    let pairs: Vec<_> = (0..n).flat_map(|i| (i..n).map(move |j| [i, j])).collect();
    let values: Vec<_> =
        pairs.iter().map(|&[i, j]| *entries.get_mut(i as usize, j as usize)).collect();
    // The first value of the current class of ties, and an upper bound on its exact value.
    let mut tied_value = 0.0;
    let mut upper_bound = 0.0;
    for (step, index) in argsort(ctx, &values)?.into_iter().enumerate() {
        ctx.check_cancelled_every(1 << 16, step)?;
        let [i, j] = pairs[index as usize].map(|k| k as usize);
        let value = values[index as usize];
        let tolerance = errors[i] + errors[j] + relative_error * value;
        if value - tolerance > upper_bound {
            tied_value = value;
            upper_bound = value + tolerance;
        }
        *entries.get_mut(i, j) = tied_value;
    }
    Ok(())
}
