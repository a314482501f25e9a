//! The univariate energy test of many columns between groups, on shared resamples.
//!
//! Columns are read and sorted in chunks. Each comparison of groups then selects its rows from the
//! sorted entries, so no column is sorted twice and zeros are never stored.

use std::collections::{BTreeMap, HashMap};

use super::columns::{PooledRows, REST, select_labeled_rows};
use super::parallel::is_untestable;
use super::row::{ResampleCounts, Row};
use super::settings::{Settings, Test};
use super::table::{ColumnEntries, Table};
use crate::backend::SparseEnergy;
use crate::equality::{ColumnEffects, ColumnTestState, GroupDesign, UnivariateEnergyTests};
use crate::error::Result;
use crate::inference::{PartialResamples, ResamplingConfig, SharedResamples};
use crate::input::{Block, Labels, Metric};
use crate::options::Calibration;
use crate::pairwise::SparseColumn;
use crate::runtime::{ExecutionContext, Stage};
use crate::sort::RadixSorter;

/// The resample cache may use 3/4 of the table's size, or this many bytes if that is more.
const MIN_CACHE_BYTES: usize = 512 << 20;
/// The memory of a column and its pending test, excluding the entries.
const BYTES_PER_COLUMN: usize = 1024;
/// The pooled index of a row that is not in the comparison.
const NOT_POOLED: u32 = u32::MAX;

/// Whether the test depends only on each column's sorted values.
pub(super) fn is_supported(settings: &Settings) -> bool {
    let Settings { test, measures: [measure, _], options, .. } = settings;
    *test == Test::EnergyDistance
        && (measure.metric, measure.exponent) == (Metric::Euclidean, 1.0)
        && options.clusters.is_none()
        && options.confidence_level.is_none()
}

/// Identifies a cached set of resamples.
#[derive(PartialEq, Eq, Hash)]
enum CacheKey {
    /// Random resamples for two contiguous groups with this total row count.
    Rows(usize),
    Comparison(usize),
}

/// The state of the group comparisons that persists across chunks of columns.
struct GroupComparisons<'r> {
    groups: &'r Labels,
    control: Option<usize>,
    settings: &'r Settings,
    /// The rows with no missing label, and their count in each group.
    rows: Vec<u32>,
    sizes: Vec<usize>,
    /// A placeholder column, since the designs do not depend on the values.
    placeholder: &'r Block<'r>,
    cache: HashMap<CacheKey, SharedResamples>,
    /// The remaining capacity of `cache`.
    available_bytes: usize,
    /// The fraction of the total progress that one test represents.
    test_fraction: f64,
}

/// Runs the tests `(column, group)`. Returns `None` for those that require dense columns: all tests
/// if resamples cannot be shared, otherwise those of columns with missing values.
pub(super) fn run_sparse_tests(
    ctx: &ExecutionContext,
    table: &Table,
    groups: &Labels,
    control: Option<usize>,
    tests: &[(usize, usize)],
    progress: &[ResampleCounts],
    settings: &Settings,
) -> Result<Vec<Option<Row>>> {
    let mut results = vec![None; tests.len()];
    let n = table.shape().0;
    let compared_count = if control.is_some() { 2 } else { groups.class_count };
    // Only automatic calibrations may resume with partial resamples.
    let may_resume = settings.options.strata.is_none()
        && matches!(settings.options.calibration, Calibration::Auto | Calibration::Approximate);
    let progress = if may_resume { progress } else { &[] };
    let fits_in_memory = || {
        let min_bytes = SharedResamples::estimate_min_bytes(n, groups.class_count)
            + SparseEnergy::estimate_bytes(0, compared_count);
        // The dense path cannot resume, so `max_memory` must not select it: counts would differ.
        SparseEnergy::is_supported(n, compared_count)
            && (!progress.is_empty() || ctx.has_available_bytes(min_bytes, 4))
    };
    if !(is_supported(settings) && fits_in_memory()) {
        return Ok(results);
    }
    let entry_counts = table.validate_entries(ctx, settings.options.nan_policy)?;
    let rows = select_labeled_rows(ctx, n, None, Some(groups), settings)?;
    let mut sizes = vec![0; groups.class_count];
    groups.select_codes(&rows).into_iter().for_each(|group| sizes[group as usize] += 1);
    let mut by_column = BTreeMap::<usize, Vec<usize>>::new();
    for (index, &(column, _)) in tests.iter().enumerate() {
        by_column.entry(column).or_default().push(index);
    }
    let columns: Vec<usize> = by_column.keys().copied().collect();

    let count_bytes =
        |column: &usize| entry_counts[*column] * ColumnEntries::ENTRY_BYTES + BYTES_PER_COLUMN;
    let chunk_bytes = table.max_chunk_bytes(ctx);
    let reuses_resamples =
        control.is_some() || columns.iter().map(count_bytes).sum::<usize>() > chunk_bytes;
    let available_bytes =
        if reuses_resamples { MIN_CACHE_BYTES.max(table.total_bytes() / 4 * 3) } else { 0 };
    let mut comparisons = GroupComparisons {
        groups,
        control,
        settings,
        rows,
        sizes,
        placeholder: &Block::new_placeholder("table", n),
        cache: HashMap::new(),
        available_bytes: ctx.limit_to_available(available_bytes, 4),
        test_fraction: 1.0 / tests.len() as f64,
    };

    ctx.report_progress(Stage::Tests, 0, tests.len() as u64, tests.len() as u64);
    let mut remaining = &columns[..];
    while !remaining.is_empty() {
        let totals = remaining.iter().scan(0, |total, column| {
            *total += count_bytes(column);
            Some(*total)
        });
        let chunk_len = totals.take_while(|&total| total <= chunk_bytes).count().max(1);
        let chunk = remaining.split_off(..chunk_len).unwrap_or_default();
        let _chunk = ctx.reserve_bytes(chunk.iter().map(count_bytes).sum())?;
        let sorted = sort_columns(ctx, table.extract_columns(ctx, chunk, &entry_counts)?)?;
        let mut by_group = BTreeMap::<usize, (Vec<usize>, Vec<&ColumnEntries>)>::new();
        for (column, sorted) in chunk.iter().zip(&sorted) {
            for (&index, sorted) in by_column[column].iter().zip(sorted.iter().cycle()) {
                let (indices, columns) = by_group.entry(tests[index].1).or_default();
                indices.push(index);
                columns.push(sorted);
            }
        }
        for (group, (indices, columns)) in by_group {
            let progress: Vec<_> = indices.iter().filter_map(|&k| progress.get(k)).collect();
            let rows = comparisons.test_columns(ctx, group, &columns, &progress)?;
            indices.into_iter().zip(rows).for_each(|(index, row)| results[index] = Some(row));
        }
    }
    Ok(results)
}

/// Sorts each column in ascending order. A column with a missing value becomes `None`.
fn sort_columns(
    ctx: &ExecutionContext,
    columns: Vec<ColumnEntries>,
) -> Result<Vec<Option<ColumnEntries>>> {
    let cost_ns = 15.0 * columns.iter().map(|column| column.rows.len()).sum::<usize>() as f64;
    let sort_column =
        |ctx: &ExecutionContext, sorter: &mut RadixSorter, ColumnEntries { rows, values }| {
            if values.iter().any(|value| value.is_nan()) {
                return Ok(None);
            }
            let _reservation = ctx.reserve_bytes(32 * rows.len())?;
            let mut order = vec![0; rows.len()];
            sorter.argsort_into(ctx, &values, &mut order)?;
            let values = order.iter().map(|&index| values[index as usize]).collect();
            order.iter_mut().for_each(|index| *index = rows[*index as usize]);
            Ok(Some(ColumnEntries { rows: order, values }))
        };
    ctx.map_with_scratch(columns, cost_ns, || Ok(RadixSorter::default()), sort_column)
}

impl GroupComparisons<'_> {
    /// Tests the sorted `columns` for one group against the control, or between all groups.
    /// `progress` has the counts to resume from, or is empty.
    fn test_columns(
        &mut self,
        ctx: &ExecutionContext,
        group: usize,
        columns: &[&ColumnEntries],
        progress: &[&ResampleCounts],
    ) -> Result<Vec<Row>> {
        let pair = self.control.map(|control| (group, control));
        let PooledRows { rows, labels, group_count } =
            PooledRows::new(self.groups, &self.rows, pair);
        let n = rows.len();
        let mut pooled_indices = vec![NOT_POOLED; self.placeholder.rows()];
        rows.iter().zip(0..).for_each(|(&row, index)| pooled_indices[row as usize] = index);
        let design =
            GroupDesign::new(self.placeholder, labels, group_count, rows, &self.settings.options);
        let design = match design.and_then(|design| design.require_group_rows(1).map(|()| design)) {
            Err(error) if is_untestable(&error) => {
                ctx.advance_progress(self.test_fraction * columns.len() as f64);
                return Ok(vec![Row::new_untested(n); columns.len()]);
            }
            design => design?,
        };
        let select_rows = |ColumnEntries { rows, values }: &&ColumnEntries| {
            let mut selected = (Vec::with_capacity(rows.len()), Vec::with_capacity(rows.len()));
            let entries =
                rows.iter().map(|&row| pooled_indices[row as usize]).zip(values.iter().copied());
            selected.extend(entries.filter(|entry| entry.0 != NOT_POOLED));
            SparseColumn::new(n, selected.0, selected.1)
        };
        let max_entries = columns.iter().map(|column| column.rows.len()).max().unwrap_or(0);
        let thread_bytes = SparseEnergy::estimate_bytes(max_entries.min(n), group_count);
        let thread_count =
            (ctx.limit_to_available(thread_bytes * ctx.worker_count(), 2) / thread_bytes).max(1);
        let _reservation = ctx.reserve_bytes(thread_count * thread_bytes)?;
        let ctx = &ctx.with_max_threads(thread_count);

        let tests = UnivariateEnergyTests::new(&design)?;
        let states = ctx.map_parallel(columns, f64::INFINITY, |ctx, column| {
            let state = tests.start_test(ctx, &select_rows(column))?;
            if matches!(state.1, ColumnTestState::Finished(_)) {
                ctx.advance_progress(self.test_fraction);
            }
            Ok(state)
        })?;
        let resumes = !progress.is_empty() && tests.config.is_monte_carlo();
        let build_row = |effects: &ColumnEffects, outcome| {
            Row::new(&effects.fill_outcome(outcome), effects.effect)
        };
        let mut results = vec![Row::new_untested(n); columns.len()];
        let mut pending = Vec::new();
        for (k, (effects, state)) in states.into_iter().enumerate() {
            match state {
                ColumnTestState::Finished(outcome) => results[k] = build_row(&effects, outcome),
                ColumnTestState::Pending(mut counter) => {
                    if resumes {
                        let ResampleCounts { resample_count, exceedances } = *progress[k];
                        counter = counter.resume_from(resample_count, exceedances);
                    }
                    pending.push(((k, effects), counter));
                }
            }
        }
        let has_pending = !pending.is_empty();
        let counters = (&mut pending[..], self.test_fraction);
        let create_scorer = |(k, _): &(usize, _)| {
            let mut column = select_rows(&columns[*k]);
            if resumes {
                column.rows = (0..column.rows.len() as u32).collect();
            }
            SparseEnergy::new(column, &tests.integrand)
        };
        if resumes {
            let count_entries = |(k, _): &(usize, _)| {
                let rows = columns[*k].rows.iter();
                rows.filter(|&&row| pooled_indices[row as usize] != NOT_POOLED).count().min(n - 1)
            };
            let resamples = PartialResamples { config: &tests.config, group_sizes: &design.sizes };
            resamples.count_exceedances(ctx, counters, count_entries, create_scorer)?;
        } else if has_pending {
            let (key, mut resamples) = self.take_resamples(ctx, &design, &tests.config, group)?;
            let config = (&tests.config, design.sizes[0]);
            let available = &mut self.available_bytes;
            resamples.count_exceedances(ctx, config, available, counters, create_scorer)?;
            if resamples.has_cached_blocks() {
                self.cache.insert(key, resamples);
            }
        }
        for ((k, effects), counter) in pending {
            results[k] = build_row(&effects, counter.into_outcome(&tests.config));
        }
        Ok(results)
    }

    /// Removes the cached resamples for `design` from the cache, or creates them.
    fn take_resamples(
        &mut self,
        ctx: &ExecutionContext,
        design: &GroupDesign,
        config: &ResamplingConfig,
        group: usize,
    ) -> Result<(CacheKey, SharedResamples)> {
        let is_nested =
            self.control.is_some() && design.plan.design.is_unrestricted() && config.is_random();
        let row_count = design.unit_count();
        let key = if is_nested { CacheKey::Rows(row_count) } else { CacheKey::Comparison(group) };
        let resamples = match (self.cache.remove(&key), self.control) {
            (Some(resamples), _) => resamples,
            (None, Some(REST)) if is_nested => {
                SharedResamples::new_nested(ctx, self.sizes.clone(), config)?
            }
            (None, _) => SharedResamples::new(ctx, design.plan.design.clone(), config)?,
        };
        Ok((key, resamples))
    }
}
