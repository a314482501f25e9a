//! The input of an equality test, and the selection of its usable rows.

use ndarray::ArrayView2;

use super::design::GroupDesign;
use crate::capabilities::{Capabilities, Feature};
use crate::error::{Result, reject_argument, require_rows};
use crate::input::{
    Block, BlockData, ClusterMembership, Labels, Measure, Variables, select_usable_rows,
};
use crate::options::Options;
use crate::runtime::ExecutionContext;

/// Observations in groups. Results list groups in order of first appearance.
#[derive(Clone, Debug)]
pub struct Samples<'a> {
    pub(super) pooled: Block<'a>,
    pub(super) groups: Labels,
    pub(super) is_separate: bool,
}

impl<'a> Samples<'a> {
    /// One array per group, all with the same columns.
    pub fn separate(samples: impl IntoIterator<Item = ArrayView2<'a, f64>>) -> Self {
        let parts: Vec<_> = samples.into_iter().collect();
        let codes = parts
            .iter()
            .zip(0..)
            .flat_map(|(part, group)| std::iter::repeat_n(Some(group), part.nrows()))
            .collect();
        let groups = Labels { codes, class_count: parts.len() };
        let pooled = Block::new(BlockData::Coordinates(parts)).with_name("samples");
        Self { pooled, groups, is_separate: true }
    }

    /// All rows together, or their precomputed matrix, with one label per row.
    pub fn pooled(pooled: impl Into<Block<'a>>, groups: Labels) -> Self {
        Self { pooled: pooled.into().with_name("samples[0]"), groups, is_separate: false }
    }

    /// Reads these columns as labels; see [`Block::with_labels`].
    pub fn with_labels(self, columns: impl IntoIterator<Item = usize>) -> Self {
        Self { pooled: self.pooled.with_labels(columns), ..self }
    }

    /// The same samples under another measure.
    pub fn with(self, measure: Measure) -> Self {
        Self { pooled: self.pooled.with(measure), ..self }
    }

    /// Validates the samples and options, and calls `test` with the design.
    pub(super) fn run_test<T>(
        &self,
        capabilities: &Capabilities,
        options: &Options,
        test: impl FnOnce(&ExecutionContext, &GroupDesign) -> Result<T>,
    ) -> Result<T> {
        options.validate_values()?;
        let has_grid = capabilities.supports_feature(Feature::Adaptive)
            && self.pooled.measure.bandwidth.is_grid();
        capabilities.validate_options(options, has_grid)?;
        self.run_with_covariates(None, options, test)
    }

    /// Like [`Self::run_test`], also omitting rows with a missing value in `given`.
    pub(super) fn run_with_covariates<T>(
        &self,
        given: Option<&Variables>,
        options: &Options,
        test: impl FnOnce(&ExecutionContext, &GroupDesign) -> Result<T>,
    ) -> Result<T> {
        options.run_with_context(|ctx| {
            if self.is_separate && self.groups.class_count < 2 {
                let reason = "must be two or more, or one pooled sample with groups";
                return reject_argument("samples", reason);
            }
            if let (true, BlockData::Coordinates(parts)) = (self.is_separate, &self.pooled.data)
                && let Some(empty) = parts.iter().position(|part| part.nrows() == 0)
            {
                require_rows(&self.pooled.format_sample_name(empty), 0, 1)?;
            }
            let labels = options.collect_labels(Some(&self.groups));
            let mut rows = select_usable_rows(ctx, &[&self.pooled], &labels, options.nan_policy)?;
            if let Some(given) = given {
                rows = filter_complete_rows(ctx, &self.pooled, rows, given, options)?;
                require_constant_in_clusters(given, &rows, options)?;
            }
            let labels = self.groups.select_codes(&rows);
            let mut design =
                GroupDesign::new(&self.pooled, labels, self.groups.class_count, rows, options)?;
            design.input_labels = Some(&self.groups);
            design.is_separate = self.is_separate;
            test(ctx, &design)
        })
    }
}

/// Filters `rows` of `block` to those with no missing value in `given`.
pub(crate) fn filter_complete_rows(
    ctx: &ExecutionContext,
    block: &Block,
    mut rows: Vec<u32>,
    given: &Variables,
    options: &Options,
) -> Result<Vec<u32>> {
    let placeholder = Block::new_placeholder(&block.name, block.rows());
    let complete = given.select_usable_rows(ctx, &[&placeholder], options.nan_policy)?;
    rows.retain(|row| complete.binary_search(row).is_ok());
    Ok(rows)
}

pub(crate) fn require_constant_in_clusters(
    given: &Variables,
    rows: &[u32],
    options: &Options,
) -> Result<()> {
    let Some(clusters) = &options.clusters else { return Ok(()) };
    let values = given.values();
    let covariate_rows: Vec<_> = rows.iter().map(|&row| values.row(row as usize)).collect();
    ClusterMembership::new(clusters, rows).collapse_by_cluster("given", &covariate_rows).map(drop)
}
