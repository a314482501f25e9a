//! The planner: selects the backend that estimates a statistic's scores, from the cost model.
//!
//! Each form of statistic has one function here, which returns an enum that names the backend.
//! The statistic's scorer matches on it. No plan changes a count. `FullPrecision` means that no
//! backend applies, so that every resample is scored exactly.

use crate::cost_model::{self, CoordinateWorkload};
use crate::pairwise::Matrix;

/// The backend for the product of two blocks' matrices, in `matrix_product`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TwoBlockPlan {
    /// `tiled.rs`: `f32` tiles of both matrices, for any blocks.
    Tiled,
    /// `prefix_sum_tree.rs`: O(n log n) a permutation, for two univariate blocks.
    PrefixSumTree,
}

/// `is_univariate` is true if both blocks are distances within one sorted column.
pub(super) fn plan_two_blocks(is_univariate: bool) -> TwoBlockPlan {
    if is_univariate { TwoBlockPlan::PrefixSumTree } else { TwoBlockPlan::Tiled }
}

/// The backend for the product of three or more blocks' matrices, in `matrix_product`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MultiwayPlan {
    /// `coordinates.rs`: recomputes the entries from `f32` coordinates.
    Coordinates,
    /// `stored_matrices.rs`: reads `f32` copies of the matrices.
    StoredMatrices,
    FullPrecision,
}

/// `coordinates` is `None` if that backend does not apply. `can_store` is true if the stored
/// matrices fit in the memory budget.
pub(super) fn plan_multiway(
    coordinates: Option<CoordinateWorkload>,
    can_store: bool,
) -> MultiwayPlan {
    let is_slower =
        |percent| can_store && cost_model::STORED_MATRIX_MIN_PERCENT.is_reached(percent);
    match coordinates.map(CoordinateWorkload::estimate_cost_percent) {
        Some(percent) if !is_slower(percent) => MultiwayPlan::Coordinates,
        _ if can_store => MultiwayPlan::StoredMatrices,
        _ => MultiwayPlan::FullPrecision,
    }
}

/// The backend for a matrix summed under a contrast of groups, in `group_sum`.
#[derive(Clone, Copy)]
pub(super) enum GroupSumPlan {
    /// `lookup_table.rs`: tables of subset sums, for few groups.
    LookupTable,
    /// `weighted_sum.rs`: one multiplication an entry, for many groups.
    WeightedSum,
    /// `within_group.rs`: only the entries within groups, for small groups.
    WithinGroup,
    /// `scorer.rs`: `WithinGroup` for the first `switch_after` labelings, then `LookupTable`.
    Deferred {
        switch_after: usize,
    },
    FullPrecision,
}

/// The weighted sum stores labels as bytes, so that they index its weights without bounds checks.
pub(super) const WEIGHTED_SUM_MAX_GROUPS: usize = 256;

/// What the choice of a [`GroupSumPlan`] depends on.
pub(super) struct GroupSumWorkload<'w> {
    pub matrix: &'w Matrix<'w>,
    pub group_count: usize,
    /// The sizes of the groups with non-zero weight, if only pairs within groups have weight.
    pub within_group_sizes: Option<Vec<usize>>,
    /// Whether the observed score used cached sums, so that most entries were never computed.
    pub has_cached_sums: bool,
}

impl GroupSumWorkload<'_> {
    /// The cost of one labeling under `plan`, or `None` if that backend does not apply.
    pub fn estimate_cost_ns(&self, plan: GroupSumPlan) -> Option<f64> {
        let Self { matrix, group_count, .. } = *self;
        let n = matrix.n();
        match plan {
            GroupSumPlan::LookupTable => (group_count <= cost_model::LOOKUP_TABLE_MAX_GROUPS)
                .then(|| cost_model::estimate_lookup_table_cost_ns(n, group_count)),
            GroupSumPlan::WeightedSum => (cost_model::WEIGHTED_SUM_MIN_GROUPS
                ..=WEIGHTED_SUM_MAX_GROUPS)
                .contains(&group_count)
                .then(|| cost_model::estimate_weighted_sum_cost_ns(n, group_count)),
            GroupSumPlan::WithinGroup => {
                let sizes = self.within_group_sizes.as_ref()?.iter().copied();
                let width = matrix.source.count_computed_columns();
                let entry_ns = matrix.estimate_cost_ns(1);
                Some(cost_model::estimate_within_group_cost_ns(n, sizes, width, entry_ns))
            }
            GroupSumPlan::Deferred { .. } | GroupSumPlan::FullPrecision => None,
        }
    }
}

/// Selects the backend with the lowest cost a labeling.
///
/// Lookup tables first need every entry. If those were never computed, and the run may stop early,
/// the within-group backend runs until its extra cost equals that of computing them.
pub(super) fn plan_group_sum(workload: &GroupSumWorkload) -> GroupSumPlan {
    let plans = [GroupSumPlan::LookupTable, GroupSumPlan::WeightedSum, GroupSumPlan::WithinGroup];
    let costs_ns = plans.map(|plan| workload.estimate_cost_ns(plan));
    if let [Some(lookup_ns), _, Some(within_ns)] = costs_ns
        && within_ns > lookup_ns
        && workload.has_cached_sums
        && workload.matrix.source.count_computed_columns() > 0
    {
        let switch_after =
            (workload.matrix.estimate_caching_cost_ns() / (within_ns - lookup_ns)) as usize;
        return GroupSumPlan::Deferred { switch_after };
    }
    let candidates = plans.into_iter().zip(costs_ns).filter_map(|(plan, cost)| Some((plan, cost?)));
    candidates.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(GroupSumPlan::FullPrecision, |best| best.0)
}

/// The backend for a statistic that scans sorted rows: `univariate_energy` or `ball`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScanPlan {
    /// One scan in `f32` serves many labelings, one in each vector lane.
    Vectorized,
    FullPrecision,
}

/// Vectorized if `f32` counts the rows exactly, and the groups are few enough that the products of
/// errors in its bound are negligible.
pub(super) fn plan_univariate_energy(row_count: usize, group_count: usize) -> ScanPlan {
    let is_supported = row_count <= 1 << 24 && group_count <= 1 << 14;
    if is_supported { ScanPlan::Vectorized } else { ScanPlan::FullPrecision }
}

/// Vectorized for few groups, if the product of any two of their `sizes` fits in an `i32`.
pub(super) fn plan_ball(sizes: &[usize]) -> ScanPlan {
    let fits_i32 = |a: usize| sizes[..a].iter().all(|size| sizes[a] * size <= i32::MAX as usize);
    let is_faster = !cost_model::SCALAR_BALL_MIN_GROUPS.is_reached(sizes.len());
    let is_vectorized = is_faster && (0..sizes.len()).all(fits_i32);
    if is_vectorized { ScanPlan::Vectorized } else { ScanPlan::FullPrecision }
}
