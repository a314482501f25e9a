//! Screens of conditional independence. `given` is prepared once, and each column against it.

use ndarray::ArrayView2;

use super::columns::DenseColumns;
use super::paired::{self, PairedTest, SideSource};
use super::row::Row;
use super::settings::Settings;
use crate::conditional::{Given, ResidualBlock, report_peak_memory, test_pair};
use crate::error::{Result, reject_argument, require_rows};
use crate::independence::conditional::{MIN_ROWS, calibrate_pair};
use crate::input::{Block, BlockData, Measure, Metric, Variables};
use crate::runtime::ExecutionContext;

/// Tests pairs of columns, or columns against `target`.
pub(super) fn run_tests(
    ctx: &ExecutionContext,
    table: ArrayView2<f64>,
    target: Option<&Block>,
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Row>> {
    let measure = Measure { metric: Metric::Standardized, ..Measure::default() };
    let target = target.map(|target| target.clone().with_name("target").with(measure));
    let (columns, rows) = DenseColumns::new(ctx, table, target.as_ref(), None, settings)?;
    let none = Variables::none(table.nrows());
    let target_variables = target.as_ref().map(variables).transpose()?;
    let test = Conditional {
        table: &Variables::from(table).with_labels(settings.label_columns.iter().copied()),
        target: target_variables.as_ref().unwrap_or(&none),
        given: settings.model.given.as_ref().unwrap_or(&none),
        settings,
    };
    paired::run_tests(ctx, &test, (&columns, &rows), target.is_some(), tests)
        .map_err(|error| report_peak_memory(error, ctx, [test.table, test.target], test.given))
}

fn variables<'a>(target: &Block<'a>) -> Result<Variables<'a>> {
    match &target.data {
        BlockData::Coordinates(parts) => {
            Ok(Variables::from(parts[0]).with_labels(target.label_columns.iter().copied()))
        }
        BlockData::Precomputed(_) => {
            reject_argument("target", "cannot be precomputed for conditional_hsic")
        }
    }
}

struct Conditional<'a> {
    table: &'a Variables<'a>,
    /// These two have no columns if there are none.
    target: &'a Variables<'a>,
    given: &'a Variables<'a>,
    settings: &'a Settings,
}

struct Setup<'a> {
    rows: Vec<u32>,
    given: Given<'a>,
}

impl<'a> PairedTest for Conditional<'a> {
    type Setup = Setup<'a>;
    type Side = ResidualBlock;

    fn has_identical_measures(&self) -> bool {
        true
    }

    fn create_setup(&self, ctx: &ExecutionContext, rows: &[u32]) -> Result<Setup<'a>> {
        require_rows("table", rows.len(), MIN_ROWS)?;
        let given = Given::new(
            ctx,
            rows.len(),
            self.given.read_columns(ctx, "given", rows)?,
            self.settings.regressor.as_deref(),
        )?;
        Ok(Setup { rows: rows.to_vec(), given })
    }

    fn prepare_side(
        &self,
        ctx: &ExecutionContext,
        Setup { rows, given }: &Setup,
        source: SideSource,
    ) -> Result<ResidualBlock> {
        let columns = match source {
            SideSource::Column { index, .. } => vec![self.table.read_column("table", index, rows)?],
            SideSource::Target => self.target.read_columns(ctx, "target", rows)?,
        };
        ResidualBlock::new(ctx, given, &columns)
    }

    fn test_pair(
        &self,
        ctx: &ExecutionContext,
        setup: &Setup,
        sides: [&ResidualBlock; 2],
    ) -> Result<Row> {
        let pair = test_pair(ctx, &setup.given, sides)?;
        let outcome = calibrate_pair(ctx, &pair, setup.rows.len(), &self.settings.options)?;
        let [x, y] = pair.refitted.as_ref().map_or(sides, <[ResidualBlock; 2]>::each_ref);
        Ok(Row {
            determined: pair.determined.contains(&true),
            ..Row::new(&outcome, x.compute_correlation(y))
        })
    }

    /// A side reserves its own memory.
    fn estimate_bytes(&self, _: SideSource, _: usize) -> [usize; 2] {
        [0; 2]
    }
}
