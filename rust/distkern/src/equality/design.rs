//! The design of an equality test: its rows, groups, clusters and permutation set.

use super::fixed_group::{FixedGroup, FixedGroupRole};
use crate::backend::{Contrast, GroupSums, StudentizedRatio};
use crate::capabilities::Feature;
use crate::error::{Error, Result, reject_argument, require_rows};
use crate::inference::{
    CalibrationPlan, CyclicShiftCost, ObservedScore, Outcome, PermutationStatistic,
};
use crate::input::{
    Block, BlockData, ClusterLayout, ClusterMembership, Labels, find_size_limit,
    match_size_quantiles, sizes_differ_by_group,
};
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::{DistanceSource, Matrix, MatrixKind, ShuffledClusters};
use crate::permutation::{PermutationDesign, PermutationTarget};
use crate::runtime::{ExecutionContext, MemoryReservation};

/// A group is small if it has fewer than `1 / SMALL_GROUP_RATIO` of the rows.
const SMALL_GROUP_RATIO: usize = 8;

/// An equality test for screens. It returns the effect size and the outcome.
pub(crate) type GroupTestFn = fn(&ExecutionContext, &GroupDesign) -> Result<(f64, Outcome)>;

/// The rows that a call uses, their groups, and how it is calibrated.
#[derive(Clone)]
pub(crate) struct GroupDesign<'d> {
    pub block: &'d Block<'d>,
    pub(super) rows: Vec<u32>,
    /// If set, `rows` are ordered by cluster, and `labels` and `sizes` refer to clusters.
    pub clusters: Option<ClusterLayout>,
    pub labels: Vec<u32>,
    pub sizes: Vec<usize>,
    /// The input label code of each group. Groups without usable rows are omitted.
    pub groups: Vec<usize>,
    pub plan: CalibrationPlan,
    pub confidence_level: Option<f64>,
    /// For two contiguous groups: the precomputed group, and its position in the pooled rows.
    pub fixed: Option<(&'d FixedGroup, FixedGroupRole<'d>)>,
    /// The labels of all input rows, including omitted ones. `None` in screens.
    pub(super) input_labels: Option<&'d Labels>,
    /// Whether each group was passed as a separate argument, for error messages.
    pub(super) is_separate: bool,
}

pub(crate) fn require_two_groups(group_count: usize) -> Result<()> {
    if group_count < 2 {
        let reason = format!("must have at least two distinct labels, not {group_count}");
        return reject_argument("groups", reason);
    }
    Ok(())
}

/// Drops empty groups if at least two remain, and returns the original codes of the remainder.
fn drop_empty_groups(labels: &mut [u32], sizes: &mut Vec<usize>) -> Vec<usize> {
    let nonempty: Vec<usize> = (0..sizes.len()).filter(|&group| sizes[group] > 0).collect();
    if nonempty.len() < 2 || nonempty.len() == sizes.len() {
        return (0..sizes.len()).collect();
    }
    for label in labels {
        *label = nonempty.partition_point(|&group| group < *label as usize) as u32;
    }
    sizes.retain(|&size| size > 0);
    nonempty
}

impl<'d> GroupDesign<'d> {
    /// `labels[i]` is the group of `rows[i]`. Rows are pooled in that order.
    pub fn new(
        block: &'d Block<'d>,
        mut labels: Vec<u32>,
        group_count: usize,
        mut rows: Vec<u32>,
        options: &Options,
    ) -> Result<Self> {
        require_two_groups(group_count)?;
        let mut strata = options.strata.as_ref().map(|strata| strata.select_codes(&rows));
        let mut clusters = None;
        if let Some(ids) = &options.clusters {
            let members = ClusterMembership::new(ids, &rows);
            labels = members.collapse_by_cluster("groups", &labels)?;
            strata =
                strata.map(|strata| members.collapse_by_cluster("strata", &strata)).transpose()?;
            let (ordered_rows, layout) = members.list_rows(|_| true);
            rows = ordered_rows;
            clusters = Some(layout);
        }
        let mut sizes = vec![0; group_count];
        labels.iter().for_each(|&label| sizes[label as usize] += 1);
        let groups = drop_empty_groups(&mut labels, &mut sizes);
        let design = PermutationDesign::new(PermutationTarget::Labels(labels.clone()), strata);
        let plan = CalibrationPlan::new(options, design)
            .map_err(|error| if clusters.is_some() { error.into_cluster_error() } else { error })?;
        let confidence_level = options.confidence_level;
        if confidence_level.is_some() && groups.len() > 2 {
            return Feature::ConfidenceLevel
                .reject_option("is not available for three or more groups");
        }
        Ok(Self {
            confidence_level,
            block,
            rows,
            clusters,
            labels,
            sizes,
            groups,
            plan,
            fixed: None,
            input_labels: None,
            is_separate: false,
        })
    }

    /// The number of exchangeable units: clusters if there are any, otherwise rows.
    pub fn unit_count(&self) -> usize {
        self.labels.len()
    }

    /// The input row index of each unit. For a cluster, that of its first row.
    pub fn list_first_rows(&self) -> Vec<u32> {
        match &self.clusters {
            Some(clusters) => clusters.split_by_cluster(&self.rows).map(|rows| rows[0]).collect(),
            None => self.rows.clone(),
        }
    }

    /// Whether the shape and measure guarantee that the matrix is that of one sortable column.
    pub fn is_sortable(&self) -> bool {
        self.block.is_sortable() && self.unit_count() == self.rows.len()
    }

    /// Whether the units are clusters, at least one of which has several rows.
    pub fn aggregates_clusters(&self) -> bool {
        self.clusters.as_ref().is_some_and(|clusters| !clusters.are_singletons())
    }

    /// Whether all groups have equal size, in which case studentizing preserves the ranks of
    /// resamples.
    pub fn is_balanced(&self) -> bool {
        self.sizes.iter().all(|&size| size == self.sizes[0])
    }

    /// Whether per-group row sums are required, for the witness or the confidence interval.
    pub fn needs_row_sums(&self) -> bool {
        self.sizes.len() == 2 && (self.reports_witness() || self.confidence_level.is_some())
    }

    pub fn reports_witness(&self) -> bool {
        self.input_labels.is_some()
    }

    /// Expands one value per unit to one per input row, with NaN for omitted rows.
    pub fn scatter_to_input_rows(&self, values: Vec<f64>) -> Vec<f64> {
        if self.clusters.is_none() && values.len() == self.block.rows() {
            return values;
        }
        let units = self.clusters.as_ref().map(ClusterLayout::expand_codes);
        let mut scattered = vec![f64::NAN; self.block.rows()];
        for (i, &row) in self.rows.iter().enumerate() {
            scattered[row as usize] = values[units.as_ref().map_or(i, |units| units[i] as usize)];
        }
        scattered
    }

    pub fn require_group_rows(&self, min_rows: usize) -> Result<()> {
        let Some(k) = self.sizes.iter().position(|&size| size < min_rows) else { return Ok(()) };
        let first = self.labels.iter().position(|&label| label as usize == k);
        let find_omitted = || {
            self.input_labels?.codes.iter().position(|&code| code == Some(self.groups[k] as u32))
        };
        let format_name = || self.block.format_sample_name(self.groups[k]);
        match first.map(|index| self.list_first_rows()[index] as usize).or_else(find_omitted) {
            Some(row) if !self.is_separate => {
                Err(Error::SmallGroup { row, rows: self.sizes[k], needed: min_rows })
            }
            _ => require_rows(&format_name(), self.sizes[k], min_rows),
        }
        .map_err(|error| if self.clusters.is_some() { error.into_cluster_error() } else { error })
    }

    /// Builds the pooled matrix, and reserves its working memory plus `extra_bytes`.
    pub fn build_matrix(
        &self,
        ctx: &ExecutionContext,
        family: MatrixKind,
        extra_bytes: usize,
    ) -> Result<(Matrix<'d>, MemoryReservation)> {
        let (rows, reservation) = self.build_row_matrix(ctx, family, extra_bytes)?;
        Ok((rows.aggregate_clusters(ctx, self.clusters.as_ref())?, reservation))
    }

    /// Like [`Self::build_matrix`], for distances raised to `exponent` instead of the block's
    /// exponent.
    pub fn build_power_matrix(
        &self,
        ctx: &ExecutionContext,
        exponent: f64,
        extra_bytes: usize,
    ) -> Result<(Matrix<'d>, MemoryReservation)> {
        self.block.require_distances()?;
        let (raw, reservation) =
            self.build_row_matrix(ctx, MatrixKind::RawDistance, extra_bytes)?;
        let powers = raw.raise_to_power(exponent);
        Ok((powers.aggregate_clusters(ctx, self.clusters.as_ref())?, reservation))
    }

    /// Like [`Self::build_matrix`], for each of the block's kernels; see [`Matrix::apply_kernels`].
    pub fn build_kernel_matrices(
        &self,
        ctx: &ExecutionContext,
        log2_factors: &[i32],
        extra_bytes: usize,
    ) -> Result<(Vec<Matrix<'d>>, MemoryReservation)> {
        let (raw, reservation) =
            self.build_row_matrix(ctx, MatrixKind::RawDistance, extra_bytes)?;
        let kernels = raw.apply_kernels(ctx, &self.block.measure, log2_factors)?.into_iter();
        let kernels = kernels.map(|rows| rows.aggregate_clusters(ctx, self.clusters.as_ref()));
        Ok((kernels.collect::<Result<_>>()?, reservation))
    }

    fn build_row_matrix(
        &self,
        ctx: &ExecutionContext,
        family: MatrixKind,
        extra_bytes: usize,
    ) -> Result<(Matrix<'d>, MemoryReservation)> {
        let working_bytes = DistanceSource::estimate_working_bytes(self.rows.len());
        let reservation = ctx.reserve_bytes(working_bytes.saturating_add(extra_bytes))?;
        let Some((fixed, role)) = self.fixed else {
            return Ok((Matrix::new(ctx, self.block, &self.rows, family)?, reservation));
        };
        let source = fixed.join_source(ctx, self.block, &self.rows, &self.sizes, role)?;
        // With a small group, only some backends read all pairs, and those cache them on demand.
        let is_small = SMALL_GROUP_RATIO * self.sizes[0].min(self.sizes[1]) < self.unit_count();
        let reads_all_pairs = fixed.sums.is_empty()
            || self.plan.uses_approximation
            || (self.plan.max_resamples > 0 && !is_small);
        let raw = Matrix::from_source(ctx, source, reads_all_pairs)?;
        Ok((raw.apply_measure(ctx, &self.block.measure, family)?, reservation))
    }

    /// The group sums of `matrix`, which is at `kernel_index` in the bandwidth grid, if any.
    pub fn compute_group_sums<'m>(
        &self,
        ctx: &ExecutionContext,
        kernel_index: usize,
        matrix: &'m Matrix<'m>,
        contrast: Contrast,
    ) -> Result<GroupSums<'m>> {
        let with_rows = self.needs_row_sums();
        let Some((fixed, role)) = self.fixed.filter(|(fixed, _)| !fixed.sums.is_empty()) else {
            return GroupSums::new(ctx, matrix, &self.labels, contrast, with_rows);
        };
        let sums = &fixed.sums[kernel_index];
        match role {
            FixedGroupRole::Both(rows) => {
                sums.split_into_groups(ctx, matrix, rows, contrast, with_rows)
            }
            FixedGroupRole::Group(k) => sums.extend_with_group(ctx, matrix, k, contrast, with_rows),
        }
    }

    pub fn calibrate_statistic(
        &self,
        ctx: &ExecutionContext,
        observed: &ObservedScore,
        score: &dyn PermutationStatistic,
        shift_cost: CyclicShiftCost,
    ) -> Result<Outcome> {
        let is_precomputed = matches!(self.block.data, BlockData::Precomputed(_));
        let cost = if is_precomputed { shift_cost.with_precomputed_matrix() } else { shift_cost };
        let outcome = self.plan.calibrate_statistic(ctx, observed, score, cost, || Ok(None))?;
        Ok(self.with_sample_size(outcome))
    }

    /// Sets the row count and the cluster count of `outcome`.
    pub fn with_sample_size(&self, outcome: Outcome) -> Outcome {
        let n_clusters = self.clusters.as_ref().map(ClusterLayout::cluster_count);
        Outcome { n: self.rows.len(), n_clusters, ..outcome }
    }

    /// The design with subsampled clusters, or `None` if `requirement` already holds.
    pub(super) fn subsample_clusters(
        &self,
        ctx: &ExecutionContext,
        requirement: SizeRequirement,
    ) -> Result<Option<Self>> {
        let Some(clusters) = &self.clusters else { return Ok(None) };
        let sizes = &clusters.sizes;
        let max_size = find_size_limit(sizes, &self.labels)
            .filter(|&max_size| sizes.iter().any(|&size| size > max_size));
        if (requirement == SizeRequirement::Bounded && max_size.is_none())
            || !sizes_differ_by_group(sizes, &self.labels)
        {
            return Ok(None);
        }
        let shuffled = ShuffledClusters::new(ctx, self.block, &self.rows, clusters)?;
        let strata = self.plan.design.strata();
        let sizes = match max_size.filter(|_| requirement == SizeRequirement::Bounded) {
            Some(max_size) => sizes.iter().map(|&size| size.min(max_size)).collect(),
            None => match_size_quantiles(sizes, &self.labels, strata, &shuffled.seeds),
        };
        let clusters = ClusterLayout { sizes };
        let rows = shuffled.take_rows(&clusters);
        Ok(Some(Self { rows, clusters: Some(clusters), ..self.clone() }))
    }

    /// The studentized ratio of the `distances` between clusters, or `None` if it would rank the
    /// resamples as the unstudentized statistic does.
    pub(super) fn studentize_clusters<'m>(
        &self,
        ctx: &ExecutionContext,
        distances: &'m Matrix<'m>,
    ) -> Result<Option<StudentizedRatio<'m>>> {
        if !self.studentizes_clusters() {
            return Ok(None);
        }
        let between = GroupSums::from_anova_contrast(ctx, distances, &self.labels, &self.sizes)?;
        Ok(StudentizedRatio::new(&between))
    }

    pub(super) fn studentizes_clusters(&self) -> bool {
        self.aggregates_clusters() && !self.is_balanced()
    }

    /// Calibrates `observed` by the resamples of `ratio`. The null distribution is the ratio's
    /// scores times `slope`, shifted so that the observed ratio maps to the statistic.
    pub(super) fn calibrate_by_ratio(
        &self,
        ctx: &ExecutionContext,
        observed: &ObservedScore,
        ratio: &StudentizedRatio,
        slope: f64,
        shift_cost: CyclicShiftCost,
    ) -> Result<Outcome> {
        let ratio_observed = ratio.compute_observed_score();
        let mut outcome = self.calibrate_statistic(ctx, &ratio_observed, ratio, shift_cost)?;
        let unit = observed.unit * ScaleFactor::from_f64(slope);
        for value in &mut outcome.null_distribution {
            *value = observed.compute_statistic() + unit.scale_value(*value - ratio_observed.score);
        }
        outcome.statistic = observed.compute_statistic();
        outcome.statistic_error = observed.compute_statistic_error();
        Ok(outcome)
    }
}

/// The condition under which a statistic is valid when cluster sizes differ between groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SizeRequirement {
    /// For studentized statistics: sizes are capped only if a group has few clusters.
    Bounded,
    /// The same distribution of sizes in every group.
    Matched,
}
