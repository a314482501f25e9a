//! Converts the crate's results to dictionaries, and a screen's rows to and from named arrays.

use distkern::screen::Row;
use distkern::{Canonical, Method, Order, Outcome};
use numpy::{Element, IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// A result's fields by name.
pub type Fields<'py> = Bound<'py, PyDict>;

/// Inserts `name: value` entries into a dictionary, and returns it.
macro_rules! set_fields {
    ($fields:expr; $($name:ident: $value:expr),+ $(,)?) => {{
        let fields: $crate::outputs::Fields = $fields;
        $(fields.set_item(pyo3::intern!(fields.py(), stringify!($name)), $value)?;)+
        fields
    }};
}
pub(crate) use set_fields;

pub const METHODS: &[(&str, Method)] = &[
    ("exact", Method::Exact),
    ("monte-carlo", Method::MonteCarlo),
    ("cycles", Method::Cycles),
    ("approximate", Method::Approximate),
    ("shifts", Method::Shifts),
];

fn get_method_name(method: Method) -> &'static str {
    METHODS.iter().find(|entry| entry.1 == method).map_or("", |entry| entry.0)
}

/// A test's fields, its minimum attainable p-value, and the final PCG64 state if one was passed.
///
/// `_core.pyi` declares each test's fields as a `TypedDict`.
pub type TestOutput<'py> = (Fields<'py>, f64, Option<(u128, u128, bool, u32)>);

/// Adds the fields that every result has to those of one test.
pub fn build_output(fields: Fields<'_>, outcome: Outcome) -> PyResult<TestOutput<'_>> {
    let py = fields.py();
    let min_pvalue = outcome.least_pvalue();
    let rng_state =
        outcome.stream.map(|rng| (rng.state, rng.increment, rng.has_uint32, rng.uinteger));
    let fields = set_fields!(fields;
        statistic: outcome.statistic,
        pvalue: outcome.pvalue,
        pvalue_is_bound: outcome.pvalue_is_bound(),
        effect_corrected: outcome.effect_corrected,
        effect_interval: outcome.effect_interval,
        zscore: outcome.zscore,
        n: outcome.n,
        n_clusters: outcome.n_clusters,
        calibration: outcome.calibration.map(get_method_name),
        n_resamples: outcome.n_resamples,
        exceedances: outcome.exceedances,
        stopped: outcome.stopped,
        mcse: outcome.mcse(),
        undecidable: outcome.undecidable,
        pvalue_conservative: outcome.pvalue_conservative,
        statistic_error: outcome.statistic_error,
        seed: outcome.seed,
        null_distribution: outcome.null_distribution.into_pyarray(py),
    );
    Ok((fields, min_pvalue, rng_state))
}

/// `labels` holds the codes of `groups`, which Python replaces by the caller's labels.
pub fn build_equality_output(
    fields: Fields<'_>,
    outcome: Outcome,
    groups: Vec<usize>,
    sizes: Vec<usize>,
) -> PyResult<TestOutput<'_>> {
    let py = fields.py();
    let fields =
        set_fields!(fields; labels: PyTuple::new(py, groups)?, sizes: PyTuple::new(py, sizes)?);
    build_output(fields, outcome)
}

pub fn build_independence_output(
    fields: Fields<'_>,
    mut outcome: Outcome,
    order: Option<Order>,
) -> PyResult<TestOutput<'_>> {
    let py = fields.py();
    let order = order.as_ref();
    let to_row_array =
        |order: &Order| PyArray1::from_iter(py, order.rows.iter().map(|&row| i64::from(row)));
    let by_lag = std::mem::take(&mut outcome.by_lag);
    let fields = set_fields!(fields;
        lag: outcome.lag,
        by_lag: outcome.lag.map(|_| by_lag.into_pyarray(py)),
        row_order: order.map(to_row_array),
        block_order: order.map(|order| PyTuple::new(py, &order.blocks)).transpose()?,
        canonical: order.map(|order| match order.canonical {
            Canonical::Metric => "metric",
            Canonical::Coordinate => "coordinate",
        }),
    );
    build_output(fields, outcome)
}

/// A field of a screen's [`Row`], and the NumPy element type of its column.
trait ColumnValue: Copy {
    type Dtype: Element + Copy;
    fn to_element(self) -> Self::Dtype;
    fn from_element(element: Self::Dtype) -> Self;
}

macro_rules! impl_column_value {
    ($($field:ty as $element:ty),+) => {$(
        impl ColumnValue for $field {
            type Dtype = $element;
            fn to_element(self) -> $element {
                self as $element
            }
            fn from_element(element: $element) -> Self {
                element as Self
            }
        }
    )+};
}
impl_column_value!(f64 as f64, bool as bool, usize as i64, isize as i64, u64 as i64);

impl ColumnValue for Option<Method> {
    type Dtype = u8;
    fn to_element(self) -> u8 {
        METHODS.iter().position(|entry| Some(entry.1) == self).map_or(u8::MAX, |code| code as u8)
    }
    fn from_element(code: u8) -> Self {
        METHODS.get(usize::from(code)).map(|entry| entry.1)
    }
}

fn read_column<T: ColumnValue>(
    column: Bound<PyAny>,
    rows: &mut Vec<Row>,
    field: fn(&mut Row) -> &mut T,
) -> PyResult<()> {
    let column: PyReadonlyArray1<T::Dtype> = column.extract()?;
    rows.resize(column.as_array().len(), Row::default());
    rows.iter_mut()
        .zip(column.as_array())
        .for_each(|(row, &element)| *field(row) = T::from_element(element));
    Ok(())
}

macro_rules! define_column_conversions {
    ($($name:ident),+) => {
        pub fn to_columns<'py>(py: Python<'py>, rows: &[Row]) -> PyResult<Fields<'py>> {
            Ok(set_fields!(PyDict::new(py);
                $($name: PyArray1::from_iter(py, rows.iter().map(|row| row.$name.to_element())),)+
            ))
        }

        pub fn from_columns(columns: &Bound<PyAny>) -> PyResult<Vec<Row>> {
            let mut rows = Vec::new();
            $(read_column(columns.get_item(stringify!($name))?, &mut rows, |row| &mut row.$name)?;)+
            Ok(rows)
        }
    };
}
define_column_conversions!(
    statistic,
    effect,
    effect_corrected,
    effect_low,
    effect_high,
    zscore,
    pvalue,
    pvalue_is_bound,
    n,
    lag,
    calibration,
    n_resamples,
    exceedances,
    unfinished,
    floor,
    determined
);
