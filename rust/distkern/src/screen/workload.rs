//! The input data of a screen, and the dispatch of its tests.

use std::collections::BTreeSet;

use ndarray::{Array2, ArrayView2};

use super::columns::REST;
use super::row::{ResampleCounts, Row};
use super::settings::{Settings, Test};
use super::table::{ColumnEntries, Table};
use super::tasks::{TestBatch, split_into_batches};
use super::univariate_energy::run_sparse_tests;
use super::{conditional, group_tests, paired};
use crate::error::{Result, reject_argument};
use crate::input::{Block, Labels, Metric};
use crate::runtime::{ExecutionContext, Stage};

/// The data of a screen. A test is a pair of indices, whose meaning each variant documents.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Workload<'a> {
    /// A column, and 0 for the target.
    Target {
        /// One column per test.
        table: Table<'a>,
        /// The block that each column is tested against.
        target: Block<'a>,
    },
    /// Two columns.
    Pairs {
        /// The columns.
        table: Table<'a>,
    },
    /// A column, and 0 or, with a control, a group.
    ByGroups {
        /// One column per test.
        table: Table<'a>,
        /// The groups between which each is compared.
        groups: Labels,
        /// The group with which each other one is compared, or [`REST`].
        control: Option<usize>,
    },
    /// Two groups, or a group and [`REST`] in every test.
    Groups {
        /// All rows.
        data: Block<'a>,
        /// Each row's group.
        groups: Labels,
    },
}

impl Workload<'_> {
    fn validate_label_columns(&self, settings: &Settings) -> Result<()> {
        let Some(&last) = settings.label_columns.iter().max() else { return Ok(()) };
        let (width, side_count) = match self {
            Self::Pairs { table: Table::Dense(table) } => (table.ncols(), 2),
            Self::Target { table: Table::Dense(table), .. }
            | Self::ByGroups { table: Table::Dense(table), .. } => (table.ncols(), 1),
            _ => (0, 0),
        };
        if last >= width {
            return reject_argument("label_columns", "must be columns of a dense table");
        }
        let mut metrics = settings.measures[..side_count].iter().map(|measure| measure.metric);
        if settings.test == Test::ConditionalHsic
            || metrics.all(|metric| matches!(metric, Metric::Standardized | Metric::Discrete))
        {
            return Ok(());
        }
        reject_argument("label_columns", "require the standardized or discrete metric")
    }

    /// Runs each of `tests` once, with `settings.options`, without adjusting p-values. `progress`
    /// is empty in the first round, and has one entry per test afterwards.
    pub fn run_tests(
        &self,
        tests: &[(usize, usize)],
        progress: &[ResampleCounts],
        settings: &Settings,
    ) -> Result<Vec<Row>> {
        let against_rest = tests.iter().any(|test| test.1 == REST);
        let (first_count, second_range) = match self {
            Self::ByGroups { table, groups, control: Some(_) } => {
                (table.shape().1, 0..=groups.class_count.max(1) - 1)
            }
            Self::Target { table, .. } | Self::ByGroups { table, .. } => (table.shape().1, 0..=0),
            Self::Pairs { table } => (table.shape().1, 0..=table.shape().1.max(1) - 1),
            Self::Groups { groups, .. } if against_rest => (groups.class_count, REST..=REST),
            Self::Groups { groups, .. } => (groups.class_count, 0..=groups.class_count.max(1) - 1),
        };
        let is_invalid = |test: &&(_, _)| test.0 >= first_count || !second_range.contains(&test.1);
        if let Some(test) = tests.iter().find(is_invalid) {
            return reject_argument("tests", format!("contain {test:?}, which is out of bounds"));
        }
        if !progress.is_empty() && progress.len() != tests.len() {
            return reject_argument("progress", "must be empty, or have one entry per test");
        }
        settings.validate_values()?;
        self.validate_label_columns(settings)?;
        // Runs the tests that require dense columns, for any variant that has a table.
        let run_dense = |ctx: &ExecutionContext, table: &Table, tests: &[(usize, usize)]| {
            let is_pairwise = matches!(self, Self::Pairs { .. });
            let target = if let Self::Target { target, .. } = self { Some(target) } else { None };
            densify_and_run(ctx, table, tests, is_pairwise, settings, |ctx, table, tests| {
                if let Self::ByGroups { groups, control, .. } = self {
                    group_tests::compare_by_column(ctx, table, groups, *control, tests, settings)
                } else if settings.test == Test::ConditionalHsic {
                    conditional::run_tests(ctx, table, target, tests, settings)
                } else {
                    paired::run_independence_tests(ctx, table, target, tests, settings)
                }
            })
        };
        settings.options.run_with_context(|ctx| match self {
            Self::Target { table, .. } | Self::Pairs { table } => run_dense(ctx, table, tests),
            Self::ByGroups { table, groups, control } => {
                let rows =
                    run_sparse_tests(ctx, table, groups, *control, tests, progress, settings)?;
                let unresolved = tests.iter().zip(&rows).filter(|(_, row)| row.is_none());
                let dense_tests: Vec<_> = unresolved.map(|(&test, _)| test).collect();
                // With no tests, the dense path still runs, to validate the inputs.
                if dense_tests.is_empty() && !tests.is_empty() {
                    return Ok(rows.into_iter().flatten().collect());
                }
                let mut dense_rows = run_dense(ctx, table, &dense_tests)?.into_iter();
                Ok(rows.into_iter().filter_map(|row| row.or_else(|| dense_rows.next())).collect())
            }
            Self::Groups { data, groups } if against_rest => {
                group_tests::compare_against_rest(ctx, data, groups, tests, settings)
            }
            Self::Groups { data, groups } => {
                group_tests::compare_group_pairs(ctx, data, groups, tests, settings)
            }
        })
    }
}

/// The maximum bytes of densified columns per batch, for each side of its tests.
const MAX_DENSE_BYTES: usize = 16 << 20;
/// Progress advances once per batch, so use this many batches if each can occupy all threads.
const MAX_DENSE_BATCHES: usize = 32;
const TESTS_PER_THREAD: usize = 16;

/// Calls `run_batch` with a dense table and its tests. A sparse table is densified in batches.
fn densify_and_run(
    ctx: &ExecutionContext,
    table: &Table,
    tests: &[(usize, usize)],
    is_pairwise: bool,
    settings: &Settings,
    run_batch: impl Fn(&ExecutionContext, ArrayView2<f64>, &[(usize, usize)]) -> Result<Vec<Row>>,
) -> Result<Vec<Row>> {
    if let Table::Dense(table) = table {
        return run_batch(ctx, *table, tests);
    }
    let entry_counts = table.validate_entries(ctx, settings.options.nan_policy)?;
    let n = table.shape().0;
    let column_bytes = n.saturating_mul(size_of::<f64>());
    if tests.is_empty() {
        // Run with no tests, to validate the other inputs.
        let _column = ctx.reserve_bytes(column_bytes)?;
        return run_batch(ctx, Array2::zeros((n, table.shape().1.min(1))).view(), tests);
    }
    let batch_count =
        (tests.len() / (TESTS_PER_THREAD * ctx.worker_count())).clamp(1, MAX_DENSE_BATCHES);
    let max_bytes = ctx.limit_to_available(MAX_DENSE_BYTES, 16);
    let batches = split_into_batches(tests, is_pairwise, |_| column_bytes, batch_count, max_bytes);
    let mut rows = vec![Row::new_untested(0); tests.len()];
    let chunk_bytes = table.max_chunk_bytes(ctx);
    ctx.report_progress(Stage::Tests, 0, tests.len() as u64, tests.len() as u64);
    let mut remaining = &batches[..];
    while !remaining.is_empty() {
        // Extracting columns from a CSR matrix takes a full pass, so read many batches at once.
        let mut columns = BTreeSet::new();
        let mut bytes = 0;
        let mut chunk_len = 0;
        while chunk_len == 0 || (chunk_len < remaining.len() && bytes < chunk_bytes) {
            for &column in remaining[chunk_len].items.iter().filter(|&&k| columns.insert(k)) {
                bytes += entry_counts[column] * ColumnEntries::ENTRY_BYTES;
            }
            chunk_len += 1;
        }
        let _chunk = ctx.reserve_bytes(bytes)?;
        let columns = Vec::from_iter(columns);
        let entries = table.extract_columns(ctx, &columns, &entry_counts)?;
        let chunk = remaining.split_off(..chunk_len).unwrap_or_default();
        for TestBatch { test_indices, items, tests: batch_tests } in chunk {
            let _dense = ctx.reserve_bytes(items.len().saturating_mul(column_bytes))?;
            let column = |item: &usize| &entries[columns.partition_point(|other| other < item)];
            let dense = ColumnEntries::stack_dense(n, items.iter().map(column));
            let batch_rows = run_batch(&ctx.without_progress(), dense.view(), batch_tests)?;
            test_indices.iter().zip(batch_rows).for_each(|(&index, row)| rows[index] = row);
            ctx.advance_progress(batch_tests.len() as f64 / tests.len() as f64);
        }
    }
    Ok(rows)
}
