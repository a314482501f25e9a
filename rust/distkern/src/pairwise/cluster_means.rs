//! Mean entries between clusters, from one pass over the pairs of rows.
//!
//! Sums are in double-double, since distances between clusters are small differences of them. They
//! then depend on neither the order of the rows nor the number of threads.

use std::ops::Range;

use super::entry_table::PackedTriangle;
use super::matrix::Matrix;
use super::tile_reader::TileReader;
use crate::error::Result;
use crate::input::ClusterLayout;
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The maximum number of rows that one lane processes per batch.
const MAX_RUN_LENGTH: usize = 16;
/// Reducing the lanes of one cluster's sum costs as much as this many lane arrays of entries.
const LANE_REDUCTION_COST: f64 = 8.0;
/// The target size of the batches' sums that are in memory at once.
const BATCH_SUM_BYTES: usize = 4 << 20;

/// Up to sixteen consecutive runs of rows, one per lane and each within one cluster. Lanes are
/// reduced once per batch and not once per row, which keeps small clusters cheap.
type RunBatch = Vec<Range<usize>>;

/// Returns the entries between `clusters`, and a bound on their error relative to a row's sum.
pub(super) fn aggregate_entries(
    ctx: &ExecutionContext,
    matrix: &Matrix,
    clusters: &ClusterLayout,
) -> Result<(PackedTriangle, f64)> {
    let n = clusters.cluster_count();
    let grouped = GroupedRows::new(matrix, clusters);
    let mut writer = ClusterMeanWriter::new(ctx, matrix, &grouped)?;
    let batch_bytes = n * (size_of::<CompensatedLaneSums>() + LANES * size_of::<DoubleDouble>());
    let batches = grouped.split_batches();
    let requested = batches.len().min((BATCH_SUM_BYTES / batch_bytes).max(2 * ctx.worker_count()));
    let chunk_size = (ctx.limit_to_available(requested * batch_bytes, 2) / batch_bytes).max(1);
    let _reservation = ctx.reserve_bytes(chunk_size * batch_bytes)?;

    // In reverse order, so that the within-cluster means of later clusters are already known.
    let mut totals = vec![DoubleDouble::default(); n];
    for batches in batches.rchunks(chunk_size) {
        let start = batches[0][0].start;
        let end = get_batch_range(&batches[batches.len() - 1]).end;
        let cost_ns = matrix.estimate_cost_ns((end - start) * (grouped.rows.len() - start));
        let create_scratch = || matrix.create_scratch();
        let sums =
            ctx.map_with_scratch(batches, cost_ns, create_scratch, |ctx, scratch, batch| {
                grouped.sum_batch(ctx, scratch, batch)
            })?;
        for (batch, sums) in batches.iter().zip(sums).rev() {
            let first = grouped.codes[batch[0].start] as usize;
            for (offset, sums) in sums.chunks_exact(n - first).enumerate().rev() {
                let cluster = first + offset;
                let pairs = totals[cluster..].iter_mut().zip(&sums[offset..]);
                pairs.for_each(|(total, &sum)| *total += sum);
                if grouped.get_range(cluster).start >= batch[0].start {
                    vectorized!(ctx.simd_level, _simd => writer.write_row(cluster, &totals[cluster..]));
                    totals[cluster..].fill(DoubleDouble::default());
                }
            }
            ctx.check_cancelled()?;
        }
    }
    let relative_error = writer.bound_relative_error();
    Ok((writer.triangle, relative_error))
}

fn get_batch_range(batch: &RunBatch) -> Range<usize> {
    batch[0].start..batch[batch.len() - 1].end
}

/// The rows to read, grouped by cluster.
#[derive(Default)]
struct GroupedRows {
    rows: Vec<u32>,
    /// The cluster of each of `rows`.
    codes: Vec<u32>,
    /// The end index of each cluster in `rows`.
    ends: Vec<usize>,
}

impl GroupedRows {
    fn new(matrix: &Matrix, clusters: &ClusterLayout) -> Self {
        let mut grouped = Self::default();
        for (members, cluster) in clusters.split_by_cluster(&matrix.source.row_indices).zip(0..) {
            // One row represents a cluster of equal rows, such as a cluster-level covariate.
            let is_constant = matrix.is_definite() && !matrix.source.has_distinct_rows(members);
            grouped.rows.extend(if is_constant { &members[..1] } else { members });
            grouped.codes.resize(grouped.rows.len(), cluster);
            grouped.ends.push(grouped.rows.len());
        }
        grouped
    }

    fn get_range(&self, cluster: usize) -> Range<usize> {
        cluster.checked_sub(1).map_or(0, |previous| self.ends[previous])..self.ends[cluster]
    }

    /// Splits the rows into batches, each with the run length that maximizes its throughput.
    fn split_batches(&self) -> Vec<RunBatch> {
        let n = self.rows.len();
        let create_batch = |start: usize, length: usize| -> RunBatch {
            let create_run = |start: usize| {
                Some(start..self.ends[*self.codes.get(start)? as usize].min(start + length))
            };
            let runs = std::iter::successors(create_run(start), |run| create_run(run.end));
            runs.take(LANES).collect()
        };
        let overhead = LANE_REDUCTION_COST * self.ends.len() as f64 / n as f64;
        let mut batches = Vec::new();
        let mut start = 0;
        while start < n {
            // Pairs within a batch are read in both orders, so a batch stays a small fraction of n.
            let throughputs = (1..=MAX_RUN_LENGTH.min(1 + n / 512)).map(|length| {
                let row_count = get_batch_range(&create_batch(start, length)).len();
                (row_count as f64 / (length as f64 + overhead), length)
            });
            let length = throughputs.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(1, |best| best.1);
            batches.push(create_batch(start, length));
            start = get_batch_range(&batches[batches.len() - 1]).end;
        }
        batches
    }

    /// For each cluster in `batch`, returns its partial sums with every cluster from the batch's first.
    fn sum_batch(
        &self,
        ctx: &ExecutionContext,
        (reader, tile): &mut (TileReader, AlignedBuffer<LaneArray>),
        batch: &RunBatch,
    ) -> Result<Vec<DoubleDouble>> {
        let Range { start, end } = get_batch_range(batch);
        let [first, last] = [start, end - 1].map(|index| self.codes[index] as usize);
        let width = self.ends.len() - first;
        let mut lane_sums = vec![CompensatedLaneSums::default(); width];
        // For the last cluster's rows after the batch, whose pairs are read in one order only.
        let mut tail_sum = [CompensatedLaneSums::default()];
        for step in 0..batch.iter().map(Range::len).max().unwrap_or(0) {
            let get_run = |lane: usize| batch.get(lane).filter(|run| step < run.len());
            let get_row = |lane| self.rows[get_run(lane).map_or(start, |run| run.start + step)];
            let mask: LaneArray = std::array::from_fn(|lane| f64::from(get_run(lane).is_some()));
            reader.set_rows(&std::array::from_fn::<_, LANES, _>(get_row));
            let mut add_columns = |columns: Range<usize>, sums: &mut [_], first: usize| {
                reader.scan_columns(ctx, &self.rows[columns.clone()], tile, |offset, tile| {
                    let index = columns.start + offset;
                    vectorized!(ctx.simd_level, simd => self.add_tile(simd, index, tile, &mask, sums, first));
                })
            };
            add_columns(start..end, &mut lane_sums, first)?;
            add_columns(end..self.ends[last], &mut tail_sum, last)?;
            add_columns(self.ends[last]..self.rows.len(), &mut lane_sums, first)?;
        }
        let mut sums = vec![DoubleDouble::default(); (last + 1 - first) * width];
        for (lane, run) in batch.iter().enumerate() {
            let cluster = self.codes[run.start] as usize;
            let row = &mut sums[(cluster - first) * width..][..width];
            row.iter_mut().zip(&lane_sums).for_each(|(sum, lanes)| *sum += lanes.get_lane(lane));
            let multiplicity = if cluster == last { 2.0 } else { 1.0 };
            row[last - first] += tail_sum[0].get_lane(lane).mul_power_of_two(multiplicity);
        }
        Ok(sums)
    }

    /// Adds the columns of `tile`, which start at `index`, to their clusters' `sums`, which start at
    /// `first_cluster`. `mask` is 1 in the lanes that are in use.
    #[inline(always)]
    fn add_tile<S: Simd>(
        &self,
        simd: S,
        mut index: usize,
        mut tile: &[LaneArray],
        mask: &LaneArray,
        sums: &mut [CompensatedLaneSums],
        first_cluster: usize,
    ) {
        let mask = F64x16::load(simd, mask);
        while !tile.is_empty() {
            let cluster = self.codes[index] as usize;
            let (columns, remaining) = tile.split_at(tile.len().min(self.ends[cluster] - index));
            // A local sum stays in registers.
            let mut sum = sums[cluster - first_cluster];
            for lanes in columns {
                sum.add_terms(simd, F64x16::load(simd, lanes) * mask);
            }
            sums[cluster - first_cluster] = sum;
            tile = remaining;
            index += columns.len();
        }
    }
}

/// Converts sums to entries, one cluster at a time in reverse order.
struct ClusterMeanWriter {
    triangle: PackedTriangle,
    /// The reciprocal of each cluster's row count in [`GroupedRows`].
    weights: Vec<DoubleDouble>,
    /// For distances: half of each within-cluster mean.
    half_means: Option<Vec<DoubleDouble>>,
    /// Each cluster's sum of absolute entries.
    abs_sums: Vec<f64>,
    /// The relative error of the row-level entries.
    input_error: f64,
}

impl ClusterMeanWriter {
    fn new(ctx: &ExecutionContext, matrix: &Matrix, grouped: &GroupedRows) -> Result<Self> {
        let n = grouped.ends.len();
        let get_weight = |k| DoubleDouble::from(1.0) / grouped.get_range(k).len() as f64;
        Ok(Self {
            triangle: PackedTriangle::new(ctx, n)?,
            weights: (0..n).map(get_weight).collect(),
            half_means: (!matrix.is_kernel()).then(|| vec![DoubleDouble::default(); n]),
            abs_sums: vec![0.0; n],
            // The second term covers the summation error, which matters if the entries are exact.
            input_error: matrix.relative_error + UNIT_ROUNDOFF / (1 << 20) as f64,
        })
    }

    /// `sums` are those of cluster `i` with itself and with each later cluster.
    #[inline(always)]
    fn write_row(&mut self, i: usize, sums: &[DoubleDouble]) {
        let weight = self.weights[i];
        if let Some(half_means) = &mut self.half_means {
            half_means[i] = (sums[0] * weight * weight).mul_power_of_two(0.5);
        }
        let mut abs_sum = 0.0;
        for ((entry, &sum), j) in self.triangle.iter_row_mut(i).zip(sums).zip(i..) {
            let mean = sum * weight * self.weights[j];
            *entry = mean.to_f64();
            if let Some(half_means) = &self.half_means {
                let distance = (mean - (half_means[i] + half_means[j])).to_f64();
                let is_noise = distance.abs() <= 2.0 * self.input_error * mean.to_f64();
                *entry = if is_noise { 0.0 } else { distance };
                abs_sum += entry.abs();
                self.abs_sums[j] += entry.abs();
            }
        }
        self.abs_sums[i] += abs_sum;
    }

    /// A distance inherits the errors of three means, which are larger than it. Between two similar
    /// clusters it may be all error, so the bound is relative to a row's sum and not to an entry.
    fn bound_relative_error(&self) -> f64 {
        let growth = self.half_means.as_ref().map_or(0.0, |half_means| {
            let total: f64 = half_means.iter().map(|half| half.to_f64()).sum();
            let rows = half_means.iter().zip(&self.abs_sums).filter(|row| *row.1 > 0.0);
            rows.map(|(half, sum)| 2.0 * (half_means.len() as f64 * half.to_f64() + total) / sum)
                .fold(0.0, f64::max)
        });
        self.input_error * (1.0 + growth) + UNIT_ROUNDOFF
    }
}
