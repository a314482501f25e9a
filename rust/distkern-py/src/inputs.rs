//! Borrowed views of the arrays that the Python layer has validated.

use distkern::equality::Model;
use distkern::ndarray::{ArrayView2, Ix2};
use distkern::screen::{Number, Sparse};
use distkern::{Bandwidth, Block, Kernel, Measure, Metric, Variables};
use numpy::{Element, PyReadonlyArray1, PyReadonlyArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyFrozenSet, PySet};

use crate::call::to_exception;
use crate::options::Keyword;

const OTHER_METRIC_HINT: &str = "For another distance, pass \
    `scipy.spatial.distance.pdist(x, metric)` in place of x to a single test, with \
    metric='precomputed'. In a test of equality, x is the pooled sample, with groups";

#[derive(FromPyObject)]
pub enum FloatArray<'py> {
    F64(PyReadonlyArrayDyn<'py, f64>),
    F32(PyReadonlyArrayDyn<'py, f32>),
}

impl FloatArray<'_> {
    pub fn as_rows(&self) -> PyResult<ArrayView2<'_, f64>> {
        match self {
            Self::F64(values) => values.as_array().into_dimensionality::<Ix2>().ok(),
            Self::F32(_) => None,
        }
        .ok_or_else(|| PyValueError::new_err("coordinates must be a 2-D array of float64"))
    }
}

/// A `distkern._validation.Variables`.
#[derive(FromPyObject)]
pub struct VariablesInput<'py> {
    values: FloatArray<'py>,
    label_columns: Vec<usize>,
}

impl VariablesInput<'_> {
    pub fn to_variables(&self) -> PyResult<Variables<'_>> {
        Ok(Variables::from(self.values.as_rows()?).with_labels(self.label_columns.iter().copied()))
    }
}

/// The meaning of an array's entries.
#[derive(Clone, Copy)]
enum InputKind {
    Coordinates,
    Distances,
    Gram,
}

/// A `distkern._types.Measure`.
#[derive(Clone)]
pub struct MeasureSpec {
    input_kind: InputKind,
    pub measure: Measure,
    pub label_columns: Vec<usize>,
    equal_var: bool,
}

impl FromPyObject<'_, '_> for MeasureSpec {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let get_keyword = |name| Keyword::from_attribute(&object, name);
        let metric = get_keyword("metric")?.parse_choice(&[
            ("euclidean", Some(Metric::Euclidean)),
            ("cosine", Some(Metric::Cosine)),
            ("discrete", Some(Metric::Discrete)),
            ("standardized", Some(Metric::Standardized)),
            ("precomputed", None),
        ]);
        let metric = metric.map_err(|error| {
            PyValueError::new_err(format!("{}. {OTHER_METRIC_HINT}", error.value(object.py())))
        })?;
        let kernel = get_keyword("kernel")?.parse_choice(&[
            ("rbf", Some(Kernel::Rbf)),
            ("laplacian", Some(Kernel::Laplacian)),
            ("precomputed", None),
        ])?;
        let measure = Measure {
            metric: metric.unwrap_or_default(),
            exponent: get_keyword("exponent")?.extract("a number between 0 and 2")?,
            kernel: kernel.unwrap_or_default(),
            bandwidth: parse_bandwidth(get_keyword("bandwidth")?)?,
        };
        let input_kind = match (metric, kernel) {
            (_, None) => InputKind::Gram,
            (None, _) => InputKind::Distances,
            _ => InputKind::Coordinates,
        };
        let label_columns = object.getattr(pyo3::intern!(object.py(), "label_columns"))?;
        let label_columns = label_columns.extract::<Option<_>>()?.unwrap_or_default();
        let equal_var = Keyword {
            name: "equal_var",
            value: object.getattr(pyo3::intern!(object.py(), "equal_var"))?,
        };
        Ok(Self {
            input_kind,
            measure,
            label_columns,
            equal_var: equal_var.extract("True or False")?,
        })
    }
}

fn parse_bandwidth(keyword: Keyword) -> PyResult<Bandwidth> {
    if keyword.as_text().is_some() {
        return keyword
            .parse_choice(&[("median", Bandwidth::Median), ("adaptive", Bandwidth::Adaptive)]);
    }
    if !(keyword.value.is_instance_of::<PySet>() || keyword.value.is_instance_of::<PyFrozenSet>()) {
        return keyword
            .extract("'median', 'adaptive', a positive number or a set of them")
            .map(Bandwidth::Fixed);
    }
    let values = keyword
        .value
        .try_iter()?
        .map(|value| Keyword { name: keyword.name, value: value? }.extract("a set of numbers"));
    Bandwidth::grid(values.collect::<PyResult<Vec<f64>>>()?).map_err(to_exception)
}

impl MeasureSpec {
    /// Moves the exponent into a model for PERMANOVA, where the crate expects it.
    pub fn take_model<'a>(&mut self, given: Option<Variables<'a>>) -> Model<'a> {
        let exponent = std::mem::replace(&mut self.measure.exponent, Measure::default().exponent);
        Model {
            given: given.filter(|given| given.width() > 0),
            exponent,
            equal_var: self.equal_var,
        }
    }

    pub fn to_block<'a>(&self, values: &'a FloatArray) -> PyResult<Block<'a>> {
        let block = match (self.input_kind, values) {
            (InputKind::Coordinates, _) => values.as_rows()?.into(),
            (InputKind::Distances, FloatArray::F64(values)) => Block::distances(values.as_array()),
            (InputKind::Distances, FloatArray::F32(values)) => Block::distances(values.as_array()),
            (InputKind::Gram, FloatArray::F64(values)) => Block::gram(values.as_array()),
            (InputKind::Gram, FloatArray::F32(values)) => Block::gram(values.as_array()),
        };
        Ok(block.with(self.measure).with_labels(self.label_columns.iter().copied()))
    }
}

#[derive(FromPyObject)]
enum Indices<'py> {
    I32(PyReadonlyArray1<'py, i32>),
    I64(PyReadonlyArray1<'py, i64>),
}

/// A SciPy CSR or CSC matrix, whose three arrays keep their dtypes.
#[derive(FromPyObject)]
pub struct SparseMatrix<'py> {
    format: String,
    shape: (usize, usize),
    indptr: Indices<'py>,
    indices: Indices<'py>,
    data: SparseValues<'py>,
}

macro_rules! define_sparse_values {
    ($($variant:ident $number:ty),+) => {
        #[derive(FromPyObject)]
        enum SparseValues<'py> {
            $($variant(PyReadonlyArray1<'py, $number>),)+
        }

        impl SparseMatrix<'_> {
            pub fn to_table(&self) -> PyResult<Sparse<'_>> {
                match (&self.indices, &self.data) {$(
                    (Indices::I32(indices), SparseValues::$variant(values)) => self.to_typed_table(indices, values),
                    (Indices::I64(indices), SparseValues::$variant(values)) => self.to_typed_table(indices, values),
                )+}
            }
        }
    };
}
define_sparse_values!(F64 f64, F32 f32, I64 i64, I32 i32, I16 i16, I8 i8, U64 u64, U32 u32, U16 u16, U8 u8, Bool bool);

impl SparseMatrix<'_> {
    fn to_typed_table<'a, I: Element + Copy + TryInto<usize>, V: Element + Number>(
        &self,
        indices: &'a PyReadonlyArray1<I>,
        values: &'a PyReadonlyArray1<V>,
    ) -> PyResult<Sparse<'a>> {
        let starts: Vec<i64> = match &self.indptr {
            Indices::I32(starts) => starts.as_array().iter().map(|&start| start.into()).collect(),
            Indices::I64(starts) => starts.as_array().to_vec(),
        };
        let indices = indices.as_slice()?;
        let values = values.as_slice()?;
        let table = if self.format == "csr" {
            Sparse::by_rows(self.shape, &starts, indices, values)
        } else {
            Sparse::by_columns(self.shape, &starts, indices, values)
        };
        table.map_err(to_exception)
    }
}
