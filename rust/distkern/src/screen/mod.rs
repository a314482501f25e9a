//! Many tests in one call, with adjusted p-values.
//!
//! ```
//! use distkern::screen::{self, Settings, Test};
//! use distkern::ndarray::{Array1, Array2};
//!
//! let time = Array1::<f64>::linspace(0.0, 1.0, 60);
//! let table = Array2::from_shape_fn((60, 2), |(row, column)| [time[row].powi(2), 1.0][column]);
//! let result = screen::columns(table.view(), &time, &Settings::new(Test::DistanceCovariance))?;
//! assert!(result.pvalues_adjusted[0] < 0.05 && result.pvalues_adjusted[1] == 1.0);
//! # Ok::<(), distkern::Error>(())
//! ```

mod adjust;
mod columns;
mod conditional;
mod group_tests;
mod paired;
mod parallel;
mod rounds;
mod row;
mod settings;
mod table;
mod tasks;
mod univariate_energy;
mod workload;

pub use adjust::Adjust;
pub use columns::REST;
pub use rounds::{Screen, run_rounds};
pub use row::{ResampleCounts, Row};
pub use settings::{Settings, Test};
pub use table::{Number, Sparse, Table};
pub use tasks::{TaskPlan, TestBatch};
pub use workload::Workload;

use crate::equality::require_two_groups;
use crate::error::{Result, reject_argument};
use crate::input::{Block, Labels};
use crate::options::Options;

/// Tests each column for independence of `target`. Test k is `(k, 0)`.
pub fn columns<'t, 'a>(
    table: impl Into<Table<'t>>,
    target: impl Into<Block<'a>>,
    settings: &Settings,
) -> Result<Screen> {
    let table = table.into();
    let tests = list_columns(table.shape().1);
    run_screen(&Workload::Target { table, target: target.into() }, tests, settings)
}

/// Tests each column for equality between `groups`. Test k is `(k, 0)`.
pub fn columns_by_groups<'a>(
    table: impl Into<Table<'a>>,
    groups: Labels,
    settings: &Settings,
) -> Result<Screen> {
    let table = table.into();
    let tests = list_columns(table.shape().1);
    run_screen(&Workload::ByGroups { table, groups, control: None }, tests, settings)
}

/// Tests each column for equality between each group and the `control`, which may be [`REST`].
/// Tests are `(column, group)`, by column and then group. Groups are numbered in order of first
/// appearance.
///
/// ```
/// use distkern::screen::{self, REST, Settings, Test};
/// use distkern::{Labels, ndarray::Array2};
///
/// let groups = Labels::new((0..30).map(|row| row % 3));
/// let table = Array2::from_shape_fn((30, 2), |(row, column)| f64::from(row % 3 == column));
/// let settings = Settings::new(Test::EnergyDistance);
/// let result = screen::columns_against_control(table.view(), groups, REST, &settings)?;
/// assert_eq!((result.tests[4], result.rows[4].effect), ((1, 1), 2.0));
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn columns_against_control<'a>(
    table: impl Into<Table<'a>>,
    groups: Labels,
    control: usize,
    settings: &Settings,
) -> Result<Screen> {
    let table = table.into();
    let tests =
        list_column_group_pairs(table.shape().1, groups.class_count, control, &settings.options)?;
    run_screen(&Workload::ByGroups { table, groups, control: Some(control) }, tests, settings)
}

/// Tests every pair of columns `(i, j)`, i < j, for independence.
pub fn pairs<'a>(table: impl Into<Table<'a>>, settings: &Settings) -> Result<Screen> {
    let table = table.into();
    let tests = all_pairs(table.shape().1, &settings.options)?;
    run_screen(&Workload::Pairs { table }, tests, settings)
}

/// Tests each group against the `control`, which may be [`REST`], or every pair of groups, for
/// equality. Groups are numbered in order of first appearance.
pub fn groups<'a>(
    data: impl Into<Block<'a>>,
    groups: Labels,
    control: Option<usize>,
    settings: &Settings,
) -> Result<Screen> {
    let tests = match control {
        None => all_pairs(groups.class_count, &settings.options)?,
        Some(control) => list_compared_groups(control, groups.class_count)?
            .map(|group| (group, control))
            .collect(),
    };
    run_screen(&Workload::Groups { data: data.into(), groups }, tests, settings)
}

fn run_screen(
    workload: &Workload,
    tests: Vec<(usize, usize)>,
    settings: &Settings,
) -> Result<Screen> {
    run_rounds(tests, settings, |tests, progress, settings| {
        workload.run_tests(tests, progress, settings)
    })
}

/// The memory per test: its indices and row, in the copies that a round and its adjustment make.
const BYTES_PER_TEST: usize = 500;

/// The indices of the groups that are compared with `control`.
fn list_compared_groups(
    control: usize,
    group_count: usize,
) -> Result<impl Iterator<Item = usize> + Clone> {
    if control >= group_count && control != REST {
        let reason = format!("is {control}, but there are only {group_count} groups");
        return reject_argument("control", reason);
    }
    require_two_groups(group_count)?;
    Ok((0..group_count).filter(move |&group| group != control))
}

/// The tests of [`columns_against_control`]. Fails if their results would exceed `max_memory`.
#[doc(hidden)]
pub fn list_column_group_pairs(
    column_count: usize,
    group_count: usize,
    control: usize,
    options: &Options,
) -> Result<Vec<(usize, usize)>> {
    let compared = list_compared_groups(control, group_count)?;
    require_result_memory(column_count.saturating_mul(group_count), options)?;
    let list_tests = |column| compared.clone().map(move |group| (column, group));
    Ok((0..column_count).flat_map(list_tests).collect())
}

fn require_result_memory(test_count: usize, options: &Options) -> Result<()> {
    options.run_with_context(|ctx| {
        ctx.reserve_bytes(test_count.saturating_mul(BYTES_PER_TEST)).map(drop)
    })
}

/// The tests `(column, 0)`.
fn list_columns(count: usize) -> Vec<(usize, usize)> {
    (0..count).map(|column| (column, 0)).collect()
}

/// The tests `(i, j)` with i < j < `count`. Fails if their results would exceed `max_memory`.
pub fn all_pairs(count: usize, options: &Options) -> Result<Vec<(usize, usize)>> {
    require_result_memory(count.saturating_mul(count.saturating_sub(1)) / 2, options)?;
    Ok((0..count).flat_map(|first| (first + 1..count).map(move |second| (first, second))).collect())
}
