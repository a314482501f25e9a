//! Estimates of a matrix's typical entry, from a few probe rows.

use super::matrix::Matrix;
use crate::error::Result;
use crate::numeric::power_of_two;
use crate::runtime::ExecutionContext;

/// The number of rows that are sampled. It suffices that one of them is not an outlier.
const PROBE_COUNT: usize = 4;
/// One bin per binary exponent, from the value 4 down. Entries are at most about 1.
const BIN_COUNT: usize = 128;

/// For each probe row, the number of its positive distances with each binary exponent.
pub(super) struct ExponentHistogram([[u32; BIN_COUNT]; PROBE_COUNT]);

impl ExponentHistogram {
    pub const EMPTY: Self = Self([[0; BIN_COUNT]; PROBE_COUNT]);

    pub fn select_probes(n: usize) -> [u32; PROBE_COUNT] {
        std::array::from_fn(|k| ((2 * k + 1) * n / (2 * PROBE_COUNT)) as u32)
    }

    /// Counts `row_count` rows that have these `distances` from the probes.
    #[inline(always)]
    pub fn add_distances(&mut self, distances: [f64; PROBE_COUNT], row_count: u32) {
        for (counts, distance) in self.0.iter_mut().zip(distances) {
            let bin = 1025u64.saturating_sub(distance.to_bits() >> 52) as usize;
            counts[bin.min(BIN_COUNT - 1)] += row_count * u32::from(distance > 0.0);
        }
    }

    /// Returns the smallest lower quartile of any probe, divided by the largest distance.
    pub fn compute_ratio(&self) -> f64 {
        let find_quartile_bin = |counts: &[u32; BIN_COUNT]| {
            let rank = counts.iter().sum::<u32>() / 4;
            let mut cumulative_count = 0;
            counts.iter().rposition(|count| {
                cumulative_count += count;
                cumulative_count > rank
            })
        };
        let max_bin = self.0.iter().filter_map(|row| row.iter().position(|&count| count > 0)).min();
        let typical_bin = self.0.iter().filter_map(find_quartile_bin).max();
        let (Some(max_bin), Some(typical_bin)) = (max_bin, typical_bin) else { return 1.0 };
        power_of_two(max_bin as i32 - typical_bin as i32)
    }
}

impl Matrix<'_> {
    /// Whether this is a kernel minus 1 whose typical entry is nearly -1, judged from a few entries.
    /// Both forms of the kernel are correct, so a wrong answer only loses precision.
    pub fn is_mostly_zero(&self) -> Result<bool> {
        let n = self.n() as u32;
        let mut sum = 0.0;
        for row in (0..PROBE_COUNT as u32).map(|k| k * (n / 2) / PROBE_COUNT as u32) {
            sum += self.compute_entry(row, n - 1 - row)?;
        }
        Ok(self.is_kernel_minus_one() && self.unit.scale_value(sum) < -0.9 * PROBE_COUNT as f64)
    }

    /// Returns a typical positive distance divided by the largest, within a factor of two. "Typical" is
    /// the lower quartile, so a sentinel value may fill most rows and still count as an outlier.
    pub fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        let diagonal = self.compute_diagonal();
        let probes = ExponentHistogram::select_probes(self.n());
        let mut histogram = ExponentHistogram::EMPTY;
        let (mut reader, mut tile) = self.create_scratch()?;
        reader.set_rows(&probes);
        reader.scan_columns(ctx, &self.source.row_indices, &mut tile, |offset, tile| {
            for (lanes, other) in tile.iter().zip(&diagonal[offset..]) {
                // Twice a distance, or the squared distance that a kernel induces.
                let get_distance =
                    |k: usize| (diagonal[probes[k] as usize] + other - 2.0 * lanes[k]).abs();
                histogram.add_distances(std::array::from_fn(get_distance), 1);
            }
        })?;
        Ok(histogram.compute_ratio())
    }
}
