//! Partitioning a round's tests into batches that each use few columns or groups.

use std::collections::BTreeMap;

use super::columns::REST;
use super::settings::Settings;
use super::table::Table;
use super::univariate_energy;
use crate::error::Result;
use crate::input::Labels;

/// Enough tasks to balance many workers, at a negligible scheduling cost.
const MAX_TASKS: usize = 128;
/// Each task regenerates the shared resamples, which costs as much as scoring this many entries per
/// row. Smaller tasks are merged, down to `MIN_TASKS`.
const ENTRIES_PER_ROW: usize = 200;
const MIN_TASKS: usize = 8;
/// Used if `max_memory` is not set, since the workers' memory is unknown.
const DEFAULT_MEMORY_BYTES: usize = 4 << 30;
/// The minimum `max_memory` per task. Most tasks run at full speed with it.
const MIN_TASK_BYTES: usize = 64 << 20;
/// For sparse groups, two blocks of about this many bytes at most are densified at a time.
const MAX_DENSE_GROUP_BYTES: usize = 32 << 20;

/// A round's tasks, for an executor to run.
#[doc(hidden)]
pub struct TaskPlan {
    /// The tests of each task.
    pub batches: Vec<TestBatch>,
    /// The maximum bytes of submitted, unfinished tasks. A queued task is held twice: as arrays,
    /// and serialized.
    pub max_pending_bytes: usize,
    /// If `max_memory` is set: the maximum number of submitted, unfinished tasks, and the
    /// `max_memory` of each. Their product is at most `max_memory - max_pending_bytes`.
    pub task_limits: Option<(usize, usize)>,
}

impl TaskPlan {
    fn compute_max_pending_bytes(settings: &Settings) -> usize {
        settings.options.max_memory.unwrap_or(DEFAULT_MEMORY_BYTES) / 4
    }

    fn new(batches: Vec<TestBatch>, settings: &Settings) -> Self {
        let max_pending = Self::compute_max_pending_bytes(settings);
        let task_limits = settings.options.max_memory.map(|limit| {
            let max_concurrent =
                ((limit - max_pending) / MIN_TASK_BYTES).clamp(1, batches.len().max(1));
            (max_concurrent, (limit - max_pending) / max_concurrent)
        });
        Self { batches, max_pending_bytes: max_pending, task_limits }
    }

    /// Plans tests of one column each or, if `is_pairwise`, of two.
    pub fn from_columns(
        table: &Table,
        tests: &[(usize, usize)],
        is_pairwise: bool,
        settings: &Settings,
    ) -> Result<Self> {
        let options = &settings.options;
        let counts =
            options.run_with_context(|ctx| table.validate_entries(ctx, options.nan_policy))?;
        let mut task_count = MAX_TASKS;
        if univariate_energy::is_supported(settings) {
            let columns = tests.chunk_by(|a, b| a.0 == b.0);
            let entries: usize = columns.map(|run| run.len() * counts[run[0].0]).sum();
            task_count =
                (entries / (ENTRIES_PER_ROW * table.shape().0).max(1)).clamp(MIN_TASKS, MAX_TASKS);
        }
        let max_bytes = Self::compute_max_pending_bytes(settings) / 4;
        let count_bytes = |column: usize| counts[column] * table.entry_bytes();
        let batches = split_into_batches(tests, is_pairwise, count_bytes, task_count, max_bytes);
        Ok(Self::new(batches, settings))
    }

    /// Plans tests of two groups, whose rows have `width` columns. Unless `is_distributed`, tests
    /// are split only to limit the rows of a sparse table that are dense at a time.
    pub fn from_groups(
        groups: &Labels,
        (width, is_sparse): (usize, bool),
        tests: &[(usize, usize)],
        is_distributed: bool,
        settings: &Settings,
    ) -> Result<Self> {
        let mut sizes = vec![0; groups.class_count];
        groups.codes.iter().flatten().for_each(|&code| sizes[code as usize] += 1);
        let max_pending = Self::compute_max_pending_bytes(settings);
        let max_bytes =
            if is_sparse { MAX_DENSE_GROUP_BYTES.min(max_pending / 2) } else { max_pending / 4 };
        // Against the rest, every test uses all rows, so smaller tasks would save no memory.
        let against_rest = tests.iter().any(|test| test.1 == REST);
        let max_bytes = if against_rest { usize::MAX } else { max_bytes };
        let count_bytes = |group: usize| sizes[group] * width * size_of::<f64>();
        let task_count = if is_distributed { MAX_TASKS } else { 1 };
        let batches = split_into_batches(tests, !against_rest, count_bytes, task_count, max_bytes);
        if is_sparse {
            let count_batch_bytes = |batch: &TestBatch| match against_rest {
                true => (0..groups.class_count).map(count_bytes).sum(),
                false => batch.items.iter().copied().map(count_bytes).sum(),
            };
            let max_batch_bytes = batches.iter().map(count_batch_bytes).max().unwrap_or(0);
            let options = &settings.options;
            options.run_with_context(|ctx| ctx.reserve_bytes(max_batch_bytes).map(drop))?;
        }
        Ok(Self::new(batches, settings))
    }
}

/// A batch of a round's tests. An item is a column or a group.
#[doc(hidden)]
pub struct TestBatch {
    /// The index of each test in the round.
    pub test_indices: Vec<usize>,
    /// The items that the tests use, in ascending order.
    pub items: Vec<usize>,
    /// The tests, with each item replaced by its index in `items`.
    pub tests: Vec<(usize, usize)>,
}

/// Splits `tests` into about `batch_count` batches, or more if the items of one side would far
/// exceed `max_bytes`. A test's first index is an item, and so is its second if `is_pairwise`.
pub(super) fn split_into_batches(
    tests: &[(usize, usize)],
    is_pairwise: bool,
    item_bytes: impl Fn(usize) -> usize,
    batch_count: usize,
    max_bytes: usize,
) -> Vec<TestBatch> {
    // Pairwise tests form a triangle of blocks.
    let is_triangle = is_pairwise && tests.iter().any(|test| test.1 != tests[0].1);
    let block_count = if is_triangle { (2 * batch_count).isqrt() } else { batch_count };
    let assign_blocks = |side: fn(&(usize, usize)) -> usize| {
        let mut sizes = vec![0; tests.iter().map(side).max().map_or(0, |last| last + 1)];
        tests.iter().map(side).for_each(|item| sizes[item] = item_bytes(item).max(1));
        let limit = sizes.iter().sum::<usize>().div_ceil(block_count).min(max_bytes).max(1);
        let get_block =
            |offset: &mut usize, size| Some(std::mem::replace(offset, *offset + size) / limit);
        sizes.into_iter().scan(0, get_block).collect::<Vec<_>>()
    };
    let first_blocks = assign_blocks(|test| test.0);
    let second_blocks = is_pairwise.then(|| assign_blocks(|test| test.1));
    let mut grouped = BTreeMap::<_, Vec<usize>>::new();
    for (index, &(first, second)) in tests.iter().enumerate() {
        let key = (first_blocks[first], second_blocks.as_ref().map(|blocks| blocks[second]));
        grouped.entry(key).or_default().push(index);
    }
    let build_batch = |test_indices: Vec<usize>| {
        let batch_tests = test_indices.iter().map(|&index| tests[index]);
        let mut items: Vec<usize> = batch_tests.clone().map(|test| test.0).collect();
        items.extend(batch_tests.clone().filter(|_| is_pairwise).map(|test| test.1));
        items.sort_unstable();
        items.dedup();
        let find_index = |item: usize| items.partition_point(|&other| other < item);
        let reindex = |(a, b)| (find_index(a), if is_pairwise { find_index(b) } else { b });
        let tests = batch_tests.map(reindex).collect();
        TestBatch { test_indices, items, tests }
    };
    grouped.into_values().map(build_batch).collect()
}
