//! Screens, with separate entry points for scheduling and running, so that Python can distribute
//! the tests of a round.

use std::sync::Arc;

use distkern::ndarray::{Array2, ArrayView1};
use distkern::screen::{
    Adjust, ResampleCounts, Row, Settings, Table, TaskPlan, Test, TestBatch, Workload, run_rounds,
};
use distkern::{Error, Options, Rng, Variables};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::call::{PythonRegressor, run_without_gil, to_exception};
use crate::inputs::{FloatArray, MeasureSpec, SparseMatrix};
use crate::options::{Keyword, LabelCodes, parse_options, to_labels};
use crate::outputs::{Fields, METHODS, from_columns, set_fields, to_columns};

/// An array with two columns and one row per test.
type PairArray<'py> = PyReadonlyArray2<'py, usize>;

#[derive(FromPyObject)]
enum TableInput<'py> {
    Dense(FloatArray<'py>),
    Sparse(SparseMatrix<'py>),
}

impl TableInput<'_> {
    fn to_table(&self) -> PyResult<Table<'_>> {
        Ok(match self {
            Self::Dense(values) => values.as_rows()?.into(),
            Self::Sparse(sparse) => sparse.to_table()?.into(),
        })
    }
}

/// A `distkern._parallel.Workload`.
#[derive(FromPyObject)]
pub struct WorkloadInput<'py> {
    table: TableInput<'py>,
    target: Option<FloatArray<'py>>,
    groups: Option<LabelCodes<'py>>,
    by_rows: bool,
    control: Option<usize>,
    given: Option<FloatArray<'py>>,
    /// If `table` is a slice: the indices of its rows or columns in the caller's table.
    origin: Option<PyReadonlyArray1<'py, usize>>,
}

/// Reads a `distkern._parallel.Settings`.
fn parse_settings(object: &Bound<PyAny>) -> PyResult<(Settings, [MeasureSpec; 3])> {
    let get_keyword = |name| Keyword::from_attribute(object, name);
    let mut specs: [MeasureSpec; 3] = object.getattr("measures")?.extract()?;
    let defaults = Settings::new(get_keyword("test")?.parse_choice(Test::ALL)?);
    let is_permanova = defaults.test == Test::Permanova;
    let models = is_permanova.then(|| specs.each_mut().map(|spec| spec.take_model(None)));
    let settings = Settings {
        model: models.map(|[model, ..]| model).unwrap_or_default(),
        measures: [specs[0].measure, specs[1].measure],
        given_measure: specs[2].measure,
        options: parse_options(object.getattr("options")?.cast()?, defaults.options.clone())?,
        rising: object.getattr("increases_resamples")?.extract()?,
        adjust: get_keyword("adjust")?.parse_choice(&[
            ("bh", Adjust::BenjaminiHochberg),
            ("holm", Adjust::Holm),
            ("None", Adjust::None),
        ])?,
        alpha: get_keyword("alpha")?.extract("a number strictly between 0 and 1")?,
        ..defaults
    };
    Ok((settings, specs))
}

fn to_index_pairs(tests: &PairArray) -> Vec<(usize, usize)> {
    tests.as_array().rows().into_iter().map(|test| (test[0], test[1])).collect()
}

fn to_pair_array<'py>(py: Python<'py>, tests: &[(usize, usize)]) -> Bound<'py, PyArray2<usize>> {
    Array2::from(tests.iter().map(|&test| test.into()).collect::<Vec<[usize; 2]>>())
        .into_pyarray(py)
}

#[pyfunction]
pub fn list_all_pairs<'py>(
    count: usize,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyArray2<usize>>> {
    let tests = distkern::screen::all_pairs(count, &parse_options(keywords, Options::default())?)
        .map_err(to_exception)?;
    Ok(to_pair_array(keywords.py(), &tests))
}

#[pyfunction]
pub fn list_column_group_pairs<'py>(
    columns: usize,
    groups: usize,
    control: usize,
    keywords: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyArray2<usize>>> {
    let options = parse_options(keywords, Options::default())?;
    let tests = distkern::screen::list_column_group_pairs(columns, groups, control, &options);
    Ok(to_pair_array(keywords.py(), &tests.map_err(to_exception)?))
}

/// A task's test indices in the round, its columns or groups, and its tests as indices into those.
type Task<'py> =
    (Bound<'py, PyArray1<usize>>, Bound<'py, PyArray1<usize>>, Bound<'py, PyArray2<usize>>);

/// The tasks, the maximum pending bytes, and any limits on the task count and per-task memory.
type TaskPlanOutput<'py> = (Vec<Task<'py>>, usize, Option<(usize, usize)>);

/// Partitions a round into tasks, and returns the limits on pending tasks.
#[pyfunction]
pub fn plan_screen_tasks<'py>(
    workload: &Bound<'py, PyAny>,
    tests: PairArray,
    settings: &Bound<PyAny>,
    is_distributed: bool,
) -> PyResult<TaskPlanOutput<'py>> {
    let py = workload.py();
    let (settings, _) = parse_settings(settings)?;
    let tests = to_index_pairs(&tests);
    let table = workload.getattr("table")?;
    let groups = workload.getattr("groups")?;
    let tasks = if workload.getattr("by_rows")?.extract()? {
        let shape: Vec<usize> = table.getattr("shape")?.extract()?;
        let rows = (shape.get(1).copied().unwrap_or(1), table.hasattr("indptr")?);
        TaskPlan::from_groups(
            &to_labels(&groups.extract()?),
            rows,
            &tests,
            is_distributed,
            &settings,
        )
    } else {
        let table_input = table.extract::<TableInput>()?;
        let is_all_pairs = groups.is_none() && workload.getattr("target")?.is_none();
        let table = table_input.to_table()?;
        py.detach(|| TaskPlan::from_columns(&table, &tests, is_all_pairs, &settings))
    };
    let TaskPlan { batches: shares, max_pending_bytes: window, task_limits: allowance } =
        tasks.map_err(to_exception)?;
    let convert_task = |TestBatch { test_indices: positions, items, tests }| {
        (positions.into_pyarray(py), items.into_pyarray(py), to_pair_array(py, &tests))
    };
    Ok((shares.into_iter().map(convert_task).collect(), window, allowance))
}

/// The names of the tests of one family.
#[pyfunction]
pub fn list_screen_tests(is_equality: bool) -> Vec<&'static str> {
    let family = Test::ALL.iter().filter(|(_, test)| test.is_of_equality() == is_equality);
    family.map(|&(name, _)| name).collect()
}

/// Maps the location in an error from a slice of the table to the caller's table.
fn map_error_location(mut error: Error, origin: ArrayView1<usize>, by_rows: bool) -> Error {
    if let Error::Missing { argument, place }
    | Error::Infinite { argument, place }
    | Error::ZeroRow { argument, place } = &mut error
    {
        if by_rows {
            place.row = origin[place.row];
        } else if argument == "table" {
            place.column = Some(origin[place.column.unwrap_or(0)]);
        }
    }
    error
}

/// Runs each of `tests` once. `previous_counts` is empty, or has each test's counts of resamples
/// and exceedances.
#[pyfunction]
pub fn run_screen_tests<'py>(
    workload: WorkloadInput,
    tests: PairArray,
    previous_counts: PairArray,
    settings: &Bound<'py, PyAny>,
    progress: &Bound<PyAny>,
) -> PyResult<Fields<'py>> {
    let regressor: Option<Py<PyAny>> = settings.getattr("regressor")?.extract()?;
    let regressor = regressor.map(|function| Arc::new(PythonRegressor::new(function)));
    let py = settings.py();
    let (mut settings, specs) = parse_settings(settings)?;
    settings.regressor = regressor.clone().map(|regressor| regressor as _);
    let WorkloadInput { table, target, groups, by_rows, control, given, origin } = &workload;
    if let Some(given) = given {
        let given = Variables::from(given.as_rows()?).with_labels(specs[2].label_columns.clone());
        settings.model.given = Some(given.into_owned());
    }
    let is_label_column = |column: &usize| specs[0].label_columns.binary_search(column).is_ok();
    settings.label_columns = match origin {
        _ if *by_rows => Vec::new(),
        Some(origin) => (0..)
            .zip(origin.as_array())
            .filter_map(|(index, column)| is_label_column(column).then_some(index))
            .collect(),
        None => specs[0].label_columns.clone(),
    };
    let workload = match (table, target, groups.as_ref().map(to_labels)) {
        (TableInput::Dense(data), _, Some(groups)) if *by_rows => {
            Workload::Groups { data: specs[0].to_block(data)?, groups }
        }
        _ if *by_rows => return Err(PyValueError::new_err("the rows of groups must be dense")),
        (_, _, Some(groups)) => {
            Workload::ByGroups { table: table.to_table()?, groups, control: *control }
        }
        (_, Some(target), None) => {
            Workload::Target { table: table.to_table()?, target: specs[1].to_block(target)? }
        }
        (_, None, None) => Workload::Pairs { table: table.to_table()? },
    };
    let tests = to_index_pairs(&tests);
    let origin = origin.as_ref().map(|origin| origin.as_array());
    let convert_counts = |(resample_count, exceedances)| ResampleCounts {
        resample_count: resample_count as u64,
        exceedances: exceedances as u64,
    };
    let previous_counts: Vec<_> =
        to_index_pairs(&previous_counts).into_iter().map(convert_counts).collect();
    let rows = run_without_gil(progress, settings.options.clone(), |options| {
        workload.run_tests(&tests, &previous_counts, &Settings { options, ..settings }).map_err(
            |error| match origin {
                Some(origin) => map_error_location(error, origin, *by_rows),
                None => error,
            },
        )
    });
    let restore_exception = |error| match &regressor {
        Some(regressor) => regressor.restore_exception(py, error),
        None => error,
    };
    to_columns(py, &rows.map_err(restore_exception)?)
}

struct RoundError(PyErr);

impl From<Error> for RoundError {
    fn from(error: Error) -> Self {
        Self(to_exception(error))
    }
}

/// Runs all rounds. `run_round` receives the undecided tests, their previous counts, and the
/// options that the round overrides.
#[pyfunction]
pub fn run_screen_rounds<'py>(
    tests: PairArray,
    settings: &Bound<'py, PyAny>,
    run_round: &Bound<PyAny>,
) -> PyResult<Fields<'py>> {
    let py = settings.py();
    let call_python = |tests: &[(usize, usize)],
                       previous_counts: &[ResampleCounts],
                       round: &Settings| {
        let convert_counts =
            |entry: &ResampleCounts| (entry.resample_count as usize, entry.exceedances as usize);
        let previous_counts =
            to_pair_array(py, &previous_counts.iter().map(convert_counts).collect::<Vec<_>>());
        let mut option_overrides = set_fields!(PyDict::new(py);
            n_resamples: round.options.n_resamples,
            first_round: round.options.first_round,
        );
        if let Rng::Seed(seed) = round.options.rng {
            option_overrides = set_fields!(option_overrides; rng: seed);
        }
        from_columns(&run_round.call1((
            to_pair_array(py, tests),
            previous_counts,
            option_overrides,
        ))?)
    };
    let screen = run_rounds(
        to_index_pairs(&tests),
        &parse_settings(settings)?.0,
        |tests, previous_counts, settings| {
            call_python(tests, previous_counts, settings).map_err(RoundError)
        },
    )
    .map_err(|failure| failure.0)?;
    let names: Vec<_> = METHODS.iter().map(|(name, _)| PyString::intern(py, name)).collect();
    let get_method_name = |row: &Row| {
        METHODS
            .iter()
            .zip(&names)
            .find(|(entry, _)| Some(entry.1) == row.calibration)
            .map(|(_, name)| name)
    };
    Ok(set_fields!(to_columns(py, &screen.rows)?;
        calibration: PyTuple::new(py, screen.rows.iter().map(get_method_name))?,
        pvalue_adjusted: screen.pvalues_adjusted.into_pyarray(py),
        unattainable_count: screen.out_of_reach,
        seed: screen.seed,
    ))
}
