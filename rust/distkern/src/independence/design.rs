//! The design of an independence test: its rows, clusters and permutation set.

use ndarray::Array1;

use crate::diagnostics::StationarityDiagnostic;
use crate::error::{Error, Result, reject_argument, require_rows};
use crate::inference::{
    CalibrationPlan, CyclicShiftCost, Method, ObservedScore, Outcome, PermutationStatistic,
};
use crate::input::{
    Block, ClusterLayout, ClusterMembership, Measure, Metric, Partition, SizeClasses,
};
use crate::options::{Calibration, Options};
use crate::pairwise::{CenteredMatrix, MatrixKind, ShuffledClusters};
use crate::permutation::{
    Order, PermutationDesign, PermutationLayout, PermutationTarget, compute_canonical_order,
};
use crate::runtime::ExecutionContext;

/// The rows that a call uses, and how it is calibrated.
pub(crate) struct BlockDesign {
    pub rows: Vec<u32>,
    /// If set, `rows` are ordered by cluster, and clusters are the exchangeable units.
    pub clusters: Option<ClusterLayout>,
    /// The cluster sizes after subsampling, if any cluster is subsampled.
    subsampled: Option<ClusterLayout>,
    /// Whether the strata are only the size classes of the clusters.
    is_stratified_by_size: bool,
    is_symmetric: bool,
    pub(super) plan: CalibrationPlan,
    pub(super) confidence_level: Option<f64>,
}

pub(crate) struct OrderedOutcome {
    pub outcome: Outcome,
    pub order: Option<Order>,
}

impl BlockDesign {
    pub(super) fn new(
        rows: Vec<u32>,
        name: &str,
        block_count: usize,
        min_rows: usize,
        is_symmetric: bool,
        options: &Options,
    ) -> Result<Self> {
        if options.serial
            && let Some(pair) = rows.windows(2).find(|pair| pair[1] != pair[0] + 1)
        {
            let reason = format!(
                "requires consecutive rows, but nan_policy=\"omit\" would drop row {} from inside \
                 the series; interpolate the gaps, or test a segment without gaps",
                pair[0] + 1
            );
            return reject_argument("serial", reason);
        }
        let build_plan = |row_count: usize, strata: Option<Vec<u32>>| {
            require_rows(name, row_count, min_rows)?;
            let design = if options.serial {
                PermutationDesign::from_series(row_count, block_count)
            } else {
                PermutationDesign::new(PermutationTarget::Rows { row_count, block_count }, strata)
            };
            CalibrationPlan::new(options, design)
        };
        let strata = options.strata.as_ref().map(|strata| strata.select_codes(&rows));
        let confidence_level = options.confidence_level;
        let Some(cluster_ids) = &options.clusters else {
            return Ok(Self {
                plan: build_plan(rows.len(), strata)?,
                rows,
                clusters: None,
                subsampled: None,
                is_stratified_by_size: false,
                is_symmetric,
                confidence_level,
            });
        };
        let members = ClusterMembership::new(cluster_ids, &rows);
        let strata =
            strata.map(|strata| members.collapse_by_cluster("strata", &strata)).transpose()?;
        let SizeClasses { mut kept_sizes, classes } =
            SizeClasses::new(&members.sizes, strata.as_deref());
        let (rows, clusters) = members.list_rows(|cluster| kept_sizes[cluster] > 0);
        kept_sizes.retain(|&size| size > 0);
        let is_stratified_by_size = strata.is_none() && classes.iter().any(|&class| class > 0);
        if is_stratified_by_size
            && matches!(options.calibration, Calibration::Cycles | Calibration::Approximate)
        {
            return reject_argument(
                "calibration",
                "cannot be \"cycles\" or \"approximate\" for clusters of unequal sizes, which are \
                 permuted only within size classes. Use \"auto\", or equal cluster sizes",
            );
        }
        let strata = (is_stratified_by_size || strata.is_some()).then_some(classes);
        Ok(Self {
            plan: build_plan(clusters.cluster_count(), strata)
                .map_err(Error::into_cluster_error)?,
            rows,
            subsampled: (kept_sizes != clusters.sizes)
                .then_some(ClusterLayout { sizes: kept_sizes }),
            clusters: Some(clusters),
            is_stratified_by_size,
            is_symmetric,
            confidence_level,
        })
    }

    /// Builds the centered matrix of `block` on this design's rows or clusters.
    pub fn prepare_block<'a>(
        &self,
        ctx: &ExecutionContext,
        block: &Block<'a>,
        family: MatrixKind,
    ) -> Result<CenteredMatrix<'a>> {
        if let (Some(clusters), Some(subsampled)) = (&self.clusters, &self.subsampled) {
            let rows =
                ShuffledClusters::new(ctx, block, &self.rows, clusters)?.take_rows(subsampled);
            return CenteredMatrix::from_clusters(ctx, block, &rows, Some(subsampled), family);
        }
        CenteredMatrix::from_clusters(ctx, block, &self.rows, self.clusters.as_ref(), family)
    }

    /// The block's trends and seasons, if it is a series that will be shifted.
    pub fn diagnose_series(
        &self,
        ctx: &ExecutionContext,
        block: &CenteredMatrix,
    ) -> Result<Option<StationarityDiagnostic>> {
        if self.plan.method != Some(Method::Shifts) {
            return Ok(None);
        }
        let (features, deviations) = block.compute_series_features(ctx)?;
        StationarityDiagnostic::new(ctx, features, &deviations)
    }

    pub(super) fn calibrate_statistic(
        &self,
        ctx: &ExecutionContext,
        blocks: &[&CenteredMatrix],
        observed: &ObservedScore,
        score: &dyn PermutationStatistic,
    ) -> Result<OrderedOutcome> {
        self.require_varying_blocks(blocks)?;
        let mut order = None;
        let shift_cost = if blocks.iter().all(|block| block.is_sortable) {
            CyclicShiftCost::from_two_columns(self.plan.design.row_count())
        } else {
            CyclicShiftCost::from_two_blocks()
        };
        let outcome = self.plan.calibrate_statistic(ctx, observed, score, shift_cost, || {
            if !self.is_symmetric {
                return Ok(None);
            }
            let Order { rows, blocks, .. } = order.insert(self.find_canonical_order(ctx, blocks)?);
            Ok(Some(PermutationLayout { fixed_rows: rows.clone(), block_order: blocks.clone() }))
        })?;
        let n_clusters = self.clusters.as_ref().map(ClusterLayout::cluster_count);
        let subsampled = self.subsampled.as_ref();
        let n = subsampled.map_or(self.rows.len(), |clusters| clusters.sizes.iter().sum());
        Ok(OrderedOutcome { outcome: Outcome { n, n_clusters, ..outcome }, order })
    }

    /// Permuting a block that is constant within every stratum has no effect, so two blocks must
    /// vary within strata. A block that is constant overall is trivially independent, and is
    /// accepted.
    fn require_varying_blocks(&self, blocks: &[&CenteredMatrix]) -> Result<()> {
        let Some(strata) = self.plan.design.strata() else { return Ok(()) };
        let count_varying = |strata: &[u32]| {
            let partition = Partition::from_codes(strata);
            let varies = |block: &CenteredMatrix| {
                partition.iter_classes().any(|rows| block.matrix.source.has_distinct_rows(rows))
            };
            blocks.iter().filter(|block| varies(block)).count()
        };
        if count_varying(strata) >= 2 || count_varying(&vec![0; strata.len()]) < 2 {
            return Ok(());
        }
        Err(if self.is_stratified_by_size { Error::SizesDecide } else { Error::NothingMoves })
    }

    fn find_canonical_order(
        &self,
        ctx: &ExecutionContext,
        blocks: &[&CenteredMatrix],
    ) -> Result<Order> {
        let Some(strata) = self.plan.design.strata() else {
            return compute_canonical_order(ctx, blocks, None);
        };
        let labels: Array1<f64> = strata.iter().map(|&stratum| f64::from(stratum)).collect();
        let block =
            Block::from(&labels).with(Measure { metric: Metric::Discrete, ..Measure::default() });
        let rows = &blocks[0].matrix.source.row_indices;
        let strata_matrix = CenteredMatrix::new(ctx, &block, rows, MatrixKind::Distance)?;
        compute_canonical_order(ctx, blocks, Some(&strata_matrix))
    }
}
