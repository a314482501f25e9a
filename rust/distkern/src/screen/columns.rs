//! Selection of the rows and columns that each test of a screen uses.

use ndarray::{ArrayView2, Ix2};

use super::settings::{Settings, Test};
use crate::equality::{filter_complete_rows, require_constant_in_clusters};
use crate::error::Result;
use crate::input::{Block, CovariantView, Labels, select_usable_rows};
use crate::runtime::ExecutionContext;

/// A dense table in which a missing value drops its row only from the tests of that column.
pub(super) struct DenseColumns<'a> {
    table: CovariantView<'a, f64, Ix2>,
    is_complete: bool,
    is_label_column: Vec<bool>,
}

impl<'a> DenseColumns<'a> {
    /// Validates `table`, and also returns the rows that are complete in all other inputs.
    pub fn new(
        ctx: &ExecutionContext,
        table: ArrayView2<'a, f64>,
        target: Option<&Block>,
        groups: Option<&Labels>,
        settings: &Settings,
    ) -> Result<(Self, Vec<u32>)> {
        let options = &settings.options;
        let n = table.nrows();
        let block = Block::from(table).with_name("table");
        let is_complete = select_usable_rows(ctx, &[&block], &[], options.nan_policy)?.len() == n;
        let mut is_label_column = vec![false; table.ncols()];
        settings.label_columns.iter().for_each(|&column| is_label_column[column] = true);
        let rows = select_labeled_rows(ctx, n, target, groups, settings)?;
        Ok((Self { table, is_complete, is_label_column }, rows))
    }

    pub fn column_count(&self) -> usize {
        self.table.ncols()
    }

    pub fn get_block(&self, column: usize) -> Block<'a> {
        let values = self.table.index_axis_move(ndarray::Axis(1), column);
        let label_column = self.is_label_column[column].then_some(0);
        Block::from(values).with_labels(label_column).with_name("table")
    }

    /// The subset of `rows` that is complete in `columns`, or `None` if no row is dropped.
    pub fn drop_missing_rows(
        &self,
        rows: &[u32],
        columns: impl IntoIterator<Item = usize> + Clone,
    ) -> Option<Vec<u32>> {
        let is_present = |&row: &u32| {
            columns.clone().into_iter().all(|column| !self.table[[row as usize, column]].is_nan())
        };
        (!self.is_complete && !rows.iter().all(is_present))
            .then(|| rows.iter().copied().filter(is_present).collect())
    }
}

/// The rows of an `n`-row table that are complete in `target`, the labels and the covariates.
pub(super) fn select_labeled_rows(
    ctx: &ExecutionContext,
    n: usize,
    target: Option<&Block>,
    groups: Option<&Labels>,
    settings: &Settings,
) -> Result<Vec<u32>> {
    let placeholder = Block::new_placeholder("table", n);
    let blocks: Vec<_> = [&placeholder].into_iter().chain(target).collect();
    select_screen_rows(ctx, &blocks, groups, settings)
}

/// The rows that are complete in `blocks`, in the labels and in the covariates.
pub(super) fn select_screen_rows(
    ctx: &ExecutionContext,
    blocks: &[&Block],
    groups: Option<&Labels>,
    Settings { test, options, model, .. }: &Settings,
) -> Result<Vec<u32>> {
    let rows =
        select_usable_rows(ctx, blocks, &options.collect_labels(groups), options.nan_policy)?;
    let Some(given) = &model.given else { return Ok(rows) };
    let rows = filter_complete_rows(ctx, blocks[0], rows, given, options)?;
    // The independence tests validate `given` against clusters themselves.
    if *test == Test::Permanova {
        require_constant_in_clusters(given, &rows, options)?;
    }
    Ok(rows)
}

/// A value for `control` that compares each group with all other rows.
pub const REST: usize = usize::MAX;

/// The rows of one test, and their groups.
pub(super) struct PooledRows {
    pub rows: Vec<u32>,
    pub labels: Vec<u32>,
    pub group_count: usize,
}

impl PooledRows {
    /// Pools all groups among `rows`, or only `pair = (group, control)`, in that order.
    pub fn new(groups: &Labels, rows: &[u32], pair: Option<(usize, usize)>) -> Self {
        let labels = groups.select_codes(rows);
        let Some((group, control)) = pair else {
            return Self { rows: rows.to_vec(), labels, group_count: groups.class_count };
        };
        let mut first = Vec::new();
        let mut second = Vec::new();
        for (&row, label) in rows.iter().zip(labels) {
            if label as usize == group {
                first.push(row);
            } else if label as usize == control || control == REST {
                second.push(row);
            }
        }
        let labels = [vec![0; first.len()], vec![1; second.len()]].concat();
        Self { rows: [first, second].concat(), labels, group_count: 2 }
    }
}
