//! Screens of independence. A block that occurs in many tests is prepared once.

use ndarray::ArrayView2;

use super::columns::DenseColumns;
use super::parallel::{is_untestable, run_in_parallel};
use super::row::Row;
use super::settings::{Settings, TestDefinition};
use crate::diagnostics::{StationarityDiagnostic, require_stationary};
use crate::error::{Result, reject_argument};
use crate::independence::{BlockDesign, IndependenceTest, partial};
use crate::input::Block;
use crate::numeric::signed_sqrt;
use crate::pairwise::{CenteredMatrix, DistanceSource, MatrixKind};
use crate::runtime::ExecutionContext;

/// The input for one side of a test.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SideSource {
    /// A column, under `settings.measures[side]`.
    Column {
        index: usize,
        side: usize,
    },
    Target,
}

impl SideSource {
    fn column_index(self) -> Option<usize> {
        if let Self::Column { index, .. } = self { Some(index) } else { None }
    }
}

/// An independence test, split into the steps whose results a screen can reuse.
pub(super) trait PairedTest: Sync {
    /// The state that is common to all sides on the same rows.
    type Setup: Sync;
    type Side: Send + Sync;

    /// Whether a prepared column can be used on either side.
    fn has_identical_measures(&self) -> bool;
    fn create_setup(&self, ctx: &ExecutionContext, rows: &[u32]) -> Result<Self::Setup>;
    fn prepare_side(
        &self,
        ctx: &ExecutionContext,
        setup: &Self::Setup,
        source: SideSource,
    ) -> Result<Self::Side>;
    fn test_pair(
        &self,
        ctx: &ExecutionContext,
        setup: &Self::Setup,
        sides: [&Self::Side; 2],
    ) -> Result<Row>;

    /// The retained bytes and the working bytes of a side with `n` rows.
    fn estimate_bytes(&self, source: SideSource, n: usize) -> [usize; 2];
}

/// Tests pairs of columns, or columns against a target. `rows` are complete in all other inputs.
pub(super) fn run_tests<T: PairedTest>(
    ctx: &ExecutionContext,
    test: &T,
    (columns, rows): (&DenseColumns, &[u32]),
    has_target: bool,
    tests: &[(usize, usize)],
) -> Result<Vec<Row>> {
    let setup = match test.create_setup(ctx, rows) {
        Err(error) if is_untestable(&error) => {
            return Ok(vec![Row::new_untested(rows.len()); tests.len()]);
        }
        setup => setup?,
    };
    let side = usize::from(!test.has_identical_measures());
    let get_sources = |(first, second): (usize, usize)| {
        let column = SideSource::Column { index: second, side };
        let second = if has_target { SideSource::Target } else { column };
        [SideSource::Column { index: first, side: 0 }, second]
    };
    let drop_missing_rows = |sources: &[SideSource]| {
        columns.drop_missing_rows(rows, sources.iter().filter_map(|source| source.column_index()))
    };
    let count_bytes = |source| test.estimate_bytes(source, rows.len());
    let reserve_working = |ctx: &ExecutionContext, sources: &[SideSource]| {
        ctx.reserve_bytes(sources.iter().map(|&source| count_bytes(source)[1]).sum())
    };

    // A column that is tested against the target is used once, so it is not cached.
    let mut is_used = vec![[false; 2]; columns.column_count()];
    for &(first, second) in tests.iter().filter(|_| !has_target) {
        is_used[first][0] = true;
        is_used[second][side] = true;
    }
    let cached: Vec<SideSource> = (0..columns.column_count())
        .flat_map(|index| [(index, 0), (index, 1)])
        .filter(|&(index, side)| is_used[index][side])
        .map(|(index, side)| SideSource::Column { index, side })
        .chain((has_target && !tests.is_empty()).then_some(SideSource::Target))
        .filter(|&source| drop_missing_rows(&[source]).is_none())
        .collect();
    drop(ctx.reserve_bytes(cached.iter().map(|&source| count_bytes(source)[0]).sum())?);
    let prepared = ctx.map_parallel(&cached, f64::INFINITY, |ctx, &source| {
        let _reservation = reserve_working(ctx, &[source])?;
        test.prepare_side(ctx, &setup, source)
    })?;
    let find_cached =
        |source: SideSource| cached.binary_search(&source).ok().map(|index| &prepared[index]);

    run_in_parallel(ctx, tests, |ctx, pair, n| {
        let [x, y] = get_sources(pair);
        let complete_rows = drop_missing_rows(&[x, y]);
        let _reservation = reserve_working(ctx, &[x, y])?;
        let rows = complete_rows.as_deref().unwrap_or(rows);
        *n = rows.len();
        match (&complete_rows, find_cached(x), find_cached(y)) {
            (None, Some(x), Some(y)) => test.test_pair(ctx, &setup, [x, y]),
            (None, None, Some(y)) => {
                test.test_pair(ctx, &setup, [&test.prepare_side(ctx, &setup, x)?, y])
            }
            _ => {
                let setup = test.create_setup(ctx, rows)?;
                let [x, y] = [x, y].map(|source| test.prepare_side(ctx, &setup, source));
                test.test_pair(ctx, &setup, [&x?, &y?])
            }
        }
    })
}

/// Tests pairs of columns, or columns against `target`.
pub(super) fn run_independence_tests(
    ctx: &ExecutionContext,
    table: ArrayView2<f64>,
    target: Option<&Block>,
    tests: &[(usize, usize)],
    settings: &Settings,
) -> Result<Vec<Row>> {
    let TestDefinition::Independence(statistic) = settings.test.get_definition() else {
        return reject_argument("test", "must be a test of independence for this screen");
    };
    let target = target.map(|target| target.clone().with_name("target").with(settings.measures[1]));
    let (columns, rows) = DenseColumns::new(ctx, table.view(), target.as_ref(), None, settings)?;
    let test =
        IndependenceScreen { statistic, columns: &columns, target: target.as_slice(), settings };
    run_tests(ctx, &test, (&columns, &rows), target.is_some(), tests)
}

struct IndependenceScreen<'a> {
    statistic: IndependenceTest,
    columns: &'a DenseColumns<'a>,
    /// Empty if there is no target.
    target: &'a [Block<'a>],
    settings: &'a Settings,
}

/// A design, with the covariates that are projected out of every block on it.
struct SharedDesign<'a> {
    design: BlockDesign,
    given: Option<CenteredMatrix<'a>>,
}

impl<'a> IndependenceScreen<'a> {
    fn get_block(&self, source: SideSource) -> Block<'a> {
        match source {
            SideSource::Column { index, side } => {
                self.columns.get_block(index).with(self.settings.measures[side])
            }
            SideSource::Target => self.target[0].clone(),
        }
    }
}

impl<'a> PairedTest for IndependenceScreen<'a> {
    type Setup = SharedDesign<'a>;
    type Side = (CenteredMatrix<'a>, Option<StationarityDiagnostic>);

    fn has_identical_measures(&self) -> bool {
        self.settings.measures[0] == self.settings.measures[1]
    }

    fn create_setup(&self, ctx: &ExecutionContext, rows: &[u32]) -> Result<SharedDesign<'a>> {
        let Settings { model, given_measure, options, .. } = self.settings;
        let given = model.given.as_ref().map(|given| given.as_given().with(*given_measure));
        if let Some(given) = &given {
            given.validate_metadata()?;
            partial::validate_given(ctx, given, rows, options)?;
        }
        let design = self.statistic.build_design(rows.to_vec(), "table", 2, options)?;
        let given = given.map(|block| design.prepare_block(ctx, &block, self.statistic.family));
        Ok(SharedDesign { given: given.transpose()?, design })
    }

    fn prepare_side(
        &self,
        ctx: &ExecutionContext,
        setup: &Self::Setup,
        source: SideSource,
    ) -> Result<Self::Side> {
        let block = self.get_block(source);
        let mut centered = setup.design.prepare_block(ctx, &block, self.statistic.family)?;
        if let Some(given) = &setup.given {
            centered = partial::project_out(ctx, &centered, given)?;
        }
        let diagnostic = setup.design.diagnose_series(ctx, &centered)?;
        Ok((centered, diagnostic))
    }

    fn test_pair(
        &self,
        ctx: &ExecutionContext,
        setup: &Self::Setup,
        sides: [&Self::Side; 2],
    ) -> Result<Row> {
        require_stationary(ctx, &sides.map(|side| side.1.as_ref()))?;
        let sides = sides.map(|side| &side.0);
        let (pair, calibrated) = self.statistic.test_pair(ctx, &setup.design, sides)?;
        let effect = if !self.statistic.is_symmetric {
            calibrated.outcome.effect_corrected
        } else if self.statistic.family == MatrixKind::Distance {
            signed_sqrt(pair.compute_correlation())
        } else {
            pair.compute_correlation()
        };
        Ok(Row::new(&calibrated.outcome, effect))
    }

    fn estimate_bytes(&self, source: SideSource, n: usize) -> [usize; 2] {
        let block = self.get_block(source);
        let working = CenteredMatrix::estimate_working_bytes(&block, n, self.statistic.family);
        [DistanceSource::estimate_bytes(&block, n), working]
    }
}
