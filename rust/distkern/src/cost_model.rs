//! The cost model: every timing that selects an algorithm. A wrong value changes no count.
//!
//! Costs are nanoseconds on one x86-64 core with AVX-512, fitted to the fastest of at least three
//! calls on uniform random data. For a crossover, both algorithms were timed through a public test
//! at five sizes a factor of 2 apart, and the size at which their ratio passes 1 was taken. The
//! entry cost is from passes over 1,000 rows of 2 to 100 columns. The group costs are from batches
//! of 2,000 labelings of 100 or 600 rows, in 2 to 120 groups. To refit a constant, change it and
//! compare runs of `cargo bench -p distkern`.
//!
//! Rough estimates that only decide whether to use threads stay beside their loops. The costs by
//! which `Auto` selects cycles do change results, so they are not part of this model.

use crate::simd::LANES;

/// The problem size from which a second algorithm is faster than the first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Crossover(usize);

/// The column count from which looking a distance up is faster than recomputing it.
pub(crate) const DISTANCE_CACHE_MIN_WIDTH: Crossover = Crossover(56);
/// The row count from which bracketing the median by a sample is faster than a full selection.
pub(crate) const SAMPLED_MEDIAN_MIN_ROWS: Crossover = Crossover(96);
/// The length from which a radix sort is faster than a comparison sort.
pub(crate) const RADIX_SORT_MIN_LENGTH: Crossover = Crossover(49);
/// The row count from which circular shifts are faster on a copy of a table in diagonal order.
pub(crate) const DIAGONAL_CACHE_MIN_ROWS: Crossover = Crossover(1000);
/// The row count from which prefix-sum trees exceed the cache, so that prefetching helps.
pub(crate) const TREE_PREFETCH_MIN_ROWS: Crossover = Crossover(1 << 14);
/// The group count from which ball divergence is faster at full precision than vectorized. The
/// vectorized backend stores labels as bytes, so this must not exceed 129.
pub(crate) const SCALAR_BALL_MIN_GROUPS: Crossover = Crossover(29);
/// The [`CoordinateWorkload::estimate_cost_percent`] from which stored matrices are faster.
pub(crate) const STORED_MATRIX_MIN_PERCENT: Crossover = Crossover(100);
/// The lookup tables need scratch memory for each group and labeling, which limits the groups.
pub(crate) const LOOKUP_TABLE_MAX_GROUPS: usize = 8;
/// With fewer groups, the lookup tables need only one pass and are faster than the weighted sum.
pub(crate) const WEIGHTED_SUM_MIN_GROUPS: usize = 3;
/// With fewer non-zero entries, upper bounds on a column's energy are no faster than estimates.
pub(crate) const UPPER_BOUND_MIN_ENTRIES: usize = 256;
/// With fewer groups, the univariate energy is faster on small batches, which stay in cache.
pub(crate) const LARGE_ENERGY_BATCH_MIN_GROUPS: usize = 4;

impl Crossover {
    /// Whether the second algorithm is faster at `size`.
    #[inline(always)]
    pub fn is_reached(self, size: usize) -> bool {
        #[cfg(test)]
        if let Some((_, is_reached)) = OVERRIDE.get().filter(|forced| forced.0 == self) {
            return is_reached;
        }
        size >= self.0
    }

    /// Runs `call` with this crossover fixed at `is_reached` for every size, on this thread.
    #[cfg(test)]
    pub fn run_with_override<T>(self, is_reached: bool, call: impl FnOnce() -> T) -> T {
        let previous = OVERRIDE.replace(Some((self, is_reached)));
        let result = call();
        OVERRIDE.set(previous);
        result
    }
}

#[cfg(test)]
thread_local! {
    static OVERRIDE: std::cell::Cell<Option<(Crossover, bool)>> = Default::default();
}

/// The maximum count of covariates and groups for which PERMANOVA's permutations are faster as
/// quadratic forms than by permuting a matrix.
pub(crate) fn compute_max_quadratic_forms(row_count: usize) -> usize {
    (row_count / 200).min(9)
}

/// The cost of one matrix entry, computed from `width` columns or, if that is 0, read from a table.
/// With `is_transformed`, it then passes through a power or a kernel.
pub(crate) fn estimate_entry_cost_ns(width: usize, is_transformed: bool) -> f64 {
    const FIXED_NS: f64 = 0.3;
    const COLUMN_NS: f64 = 0.02;
    const TRANSFORM_NS: f64 = 0.4;
    FIXED_NS + COLUMN_NS * width as f64 + if is_transformed { TRANSFORM_NS } else { 0.0 }
}

/// A product of three or more blocks whose entries can be computed from `f32` coordinates.
#[derive(Clone, Copy)]
pub(crate) struct CoordinateWorkload {
    pub row_count: usize,
    /// The mean column count of the permuted blocks.
    pub mean_width: f64,
    /// The number of `f32` values in a native vector.
    pub lane_count: usize,
    /// How much looser the error bound is than that of stored matrices, in `f32` roundoffs.
    pub extra_roundings: f64,
}

impl CoordinateWorkload {
    /// The cost by coordinates, as a percentage of the cost by stored matrices.
    pub fn estimate_cost_percent(self) -> usize {
        // Stored matrices slow down as they exceed each cache level, up to this row count.
        const OUT_OF_CACHE_ROWS: usize = 3000;
        const COLUMN_COST: f64 = 220.0;
        // The fraction of permutations that are rescored grows with the rows and with the bound.
        const RESCORING_COST: f64 = 3e-4;
        let columns = (self.mean_width + 1.0) * (LANES / self.lane_count) as f64;
        let rescoring = RESCORING_COST * self.row_count as f64 * self.extra_roundings.max(0.0);
        let cache_factor = (self.row_count.min(OUT_OF_CACHE_ROWS) as f64).sqrt();
        (COLUMN_COST * columns / cache_factor + rescoring) as usize
    }
}

/// The cost of one labeling by lookup tables: a pass over the matrix for all groups but one.
pub(crate) fn estimate_lookup_table_cost_ns(row_count: usize, group_count: usize) -> f64 {
    const ENTRY_NS: f64 = 0.0027;
    // Packing a row's membership bit, and reducing its sum against each group.
    const ROW_NS: f64 = 0.2;
    const ROW_PASS_NS: f64 = 0.1;
    let n = row_count as f64;
    let passes = (group_count - 1) as f64;
    passes * (ENTRY_NS * n * n + (ROW_NS + ROW_PASS_NS * passes) * n)
}

/// The cost of one labeling by the weighted sum: one pass for any `group_count`.
pub(crate) fn estimate_weighted_sum_cost_ns(row_count: usize, group_count: usize) -> f64 {
    const ENTRY_NS: f64 = 0.012;
    // Converting a row's label to a byte, and transposing its weights 16 groups at a time.
    const ROW_NS: f64 = 1.5;
    const TRANSPOSE_NS: f64 = 1.8;
    let n = row_count as f64;
    ENTRY_NS * n * n + (ROW_NS + TRANSPOSE_NS * group_count.div_ceil(LANES) as f64) * n
}

/// The cost of one labeling by recomputing the entries within groups of these `sizes`, each from
/// `width` columns at `entry_ns`.
pub(crate) fn estimate_within_group_cost_ns(
    row_count: usize,
    sizes: impl ExactSizeIterator<Item = usize>,
    width: usize,
    entry_ns: f64,
) -> f64 {
    // Gathering the coordinates of a row panel.
    const PANEL_NS: f64 = 80.0;
    const PANEL_COLUMN_NS: f64 = 8.0;
    // Centering and summing 16 entries, which miss the cache if they are read from a table.
    let vector_ns = LANES as f64 * entry_ns + if width == 0 { 20.0 } else { 1.0 };
    // Finding one group's rows by vector comparisons, or partitioning the rows of all groups.
    let row_ns = if sizes.len() == 1 { 0.1 } else { 2.0 };
    let panel_ns = PANEL_NS + PANEL_COLUMN_NS * width as f64;
    let estimate_group_ns = |size: usize| {
        size.div_ceil(LANES) as f64 * (panel_ns + vector_ns * (size / 2 + LANES / 2) as f64)
    };
    sizes.map(estimate_group_ns).sum::<f64>() + row_count as f64 * row_ns
}
