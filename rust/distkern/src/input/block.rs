//! A block of observations, with its metric and kernel.

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Ix2, ShapeBuilder};

use super::bandwidth::Bandwidth;
use super::precomputed::{CovariantView, Precomputed, PrecomputedMatrix};
use crate::error::{Result, reject_argument};

/// The distance between two rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// The L2 norm of the difference.
    #[default]
    Euclidean,
    /// The chord distance sqrt(2 - 2 cos): Euclidean between rows normalized to length 1.
    Cosine,
    /// 0 if the rows are equal, else 1.
    Discrete,
    /// Weights all columns equally. Numbers are divided by their standard deviation over the rows used.
    /// A column of labels (see [`Block::with_labels`]) adds 2 / (1 - the sum of its squared class
    /// proportions) to the squared distance of rows that differ in it.
    Standardized,
}

/// A kernel on distances d, with bandwidth s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// exp(-d^2 / (2 s^2)).
    #[default]
    Rbf,
    /// exp(-d / s).
    Laplacian,
}

/// How rows are compared. Distance tests read `metric` and `exponent`; kernel tests read
/// `metric`, `kernel` and `bandwidth`. Fields may be added, so end with `..Measure::default()`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measure {
    /// Ignored for precomputed input.
    pub metric: Metric,
    /// The power to which distances are raised, strictly between 0 and 2. 1 by default.
    pub exponent: f64,
    /// Ignored for a Gram matrix.
    pub kernel: Kernel,
    /// Must be left at its default for a Gram matrix.
    pub bandwidth: Bandwidth,
}

impl Default for Measure {
    fn default() -> Self {
        Self {
            metric: Metric::default(),
            exponent: 1.0,
            kernel: Kernel::default(),
            bandwidth: Bandwidth::default(),
        }
    }
}

impl Measure {
    pub(crate) fn validate_parameters(&self) -> Result<()> {
        if !(self.exponent > 0.0 && self.exponent < 2.0) {
            let problem = format!("must be strictly between 0 and 2, not {}", self.exponent);
            return reject_argument("exponent", problem);
        }
        self.bandwidth.validate_value()
    }
}

/// Observations and their [`Measure`]. Arrays, views and slices of `f64` convert into it: rows are
/// observations, and a 1-D array is one column.
///
/// ```
/// use distkern::{Block, Kernel, Measure, ndarray::array};
///
/// let x = array![[0.0, 1.0], [2.0, 0.5], [3.0, 3.0]];
/// let block = Block::from(&x).with(Measure { kernel: Kernel::Laplacian, ..Measure::default() });
/// assert_eq!(block.rows(), 3);
/// assert_eq!(Block::from(&vec![0.0, 2.0]).rows(), Block::from(&[[0.0; 5]; 2][..]).rows());
/// ```
#[derive(Clone, Debug)]
pub struct Block<'a> {
    pub(crate) data: BlockData<'a>,
    pub(crate) measure: Measure,
    pub(crate) name: String,
    pub(crate) label_columns: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum BlockData<'a> {
    /// One array per sample. Row indices run through their concatenation.
    Coordinates(Vec<CovariantView<'a, f64, Ix2>>),
    Precomputed(PrecomputedMatrix<'a>),
}

impl<'a> Block<'a> {
    pub(crate) fn new(data: BlockData<'a>) -> Self {
        Self { data, measure: Measure::default(), name: String::new(), label_columns: Vec::new() }
    }

    /// Precomputed distances, `f32` or `f64`: a square matrix, or its upper triangle row by row.
    pub fn distances(matrix: impl Precomputed<'a>) -> Self {
        let view = matrix.into_float_view();
        Self::new(BlockData::Precomputed(PrecomputedMatrix { view, is_gram: false }))
    }

    /// A precomputed square Gram matrix, `f32` or `f64`, for a kernel test.
    pub fn gram(matrix: impl Precomputed<'a>) -> Self {
        let view = matrix.into_float_view();
        Self::new(BlockData::Precomputed(PrecomputedMatrix { view, is_gram: true }))
    }

    /// Replaces the block's [`Measure`].
    pub fn with(self, measure: Measure) -> Self {
        Self { measure, ..self }
    }

    /// Treats `columns` as labels, for [`Metric::Standardized`]: equal values are one class.
    pub fn with_labels(mut self, columns: impl IntoIterator<Item = usize>) -> Self {
        self.label_columns.extend(columns);
        self
    }

    /// The number of observations.
    pub fn rows(&self) -> usize {
        match &self.data {
            BlockData::Coordinates(samples) => samples.iter().map(ArrayView2::nrows).sum(),
            BlockData::Precomputed(matrix) => matrix.count_rows(),
        }
    }

    /// Sets the argument name that error messages use.
    pub(crate) fn with_name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Creates a zero-stride column of zeros, for checks that need only `name` and `row_count`.
    pub(crate) fn new_placeholder(name: &str, row_count: usize) -> Self {
        let zeros = ArrayView2::from_shape((row_count, 1).strides((0, 0)), &[0.0]);
        Self::from(zeros.expect("zero strides are valid for a read-only view")).with_name(name)
    }

    pub(crate) fn is_gram(&self) -> bool {
        matches!(&self.data, BlockData::Precomputed(matrix) if matrix.is_gram)
    }

    pub(crate) fn require_distances(&self) -> Result<()> {
        if self.is_gram() {
            return reject_argument(&self.name, "is a Gram matrix, but this test needs distances");
        }
        Ok(())
    }

    /// Whether the distances are the absolute differences of one column.
    pub(crate) fn is_sortable(&self) -> bool {
        let is_absolute = self.measure.metric == Metric::Euclidean && self.measure.exponent == 1.0;
        is_absolute
            && matches!(&self.data, BlockData::Coordinates(samples) if samples[0].ncols() == 1)
    }

    pub(crate) fn format_sample_name(&self, index: usize) -> String {
        match &self.data {
            BlockData::Coordinates(samples) if samples.len() > 1 => {
                format!("{}[{index}]", self.name)
            }
            _ => self.name.clone(),
        }
    }

    /// Validates the parameters and shapes, without reading the entries.
    pub(crate) fn validate_metadata(&self) -> Result<()> {
        self.measure.validate_parameters()?;
        if self.is_gram() && self.measure.bandwidth != Bandwidth::Median {
            return reject_argument("bandwidth", "cannot be set for a precomputed Gram matrix");
        }
        let samples = match &self.data {
            BlockData::Precomputed(matrix) => return matrix.validate_shape(&self.name),
            BlockData::Coordinates(samples) => samples,
        };
        if let Some(&column) = self.label_columns.iter().max() {
            if !matches!(self.measure.metric, Metric::Standardized | Metric::Discrete) {
                let problem = "has labels, which need the standardized or discrete metric";
                return reject_argument(&self.name, problem);
            }
            if samples.first().is_some_and(|sample| column >= sample.ncols()) {
                let problem = format!("has no column {column} to read as labels");
                return reject_argument(&self.name, problem);
            }
        }
        for (k, width) in samples.iter().map(ArrayView2::ncols).enumerate() {
            let expected = samples[0].ncols();
            if width == 0 {
                return reject_argument(self.format_sample_name(k), "has no columns");
            }
            if width != expected {
                let first_name = self.format_sample_name(0);
                let problem = format!("has {width} columns but {first_name} has {expected}");
                return reject_argument(self.format_sample_name(k), problem);
            }
        }
        Ok(())
    }
}

impl<'a> From<ArrayView2<'a, f64>> for Block<'a> {
    fn from(rows: ArrayView2<'a, f64>) -> Self {
        Self::new(BlockData::Coordinates(vec![rows]))
    }
}

impl<'a> From<ArrayView1<'a, f64>> for Block<'a> {
    fn from(column: ArrayView1<'a, f64>) -> Self {
        column.insert_axis(Axis(1)).into()
    }
}

/// Implements `From<&$source>` for [`Block`] through the array view that `$to_view` returns.
macro_rules! impl_from_reference {
    ($source:ty, $to_view:expr $(, const $length:ident)?) => {
        impl<'a $(, const $length: usize)?> From<&'a $source> for Block<'a> {
            fn from(values: &'a $source) -> Self {
                $to_view(values).into()
            }
        }
    };
}

impl_from_reference!(Array2<f64>, ArrayView2::<f64>::from);
impl_from_reference!(Array1<f64>, ArrayView1::<f64>::from);
impl_from_reference!([f64], ArrayView1::<f64>::from);
impl_from_reference!(Vec<f64>, ArrayView1::<f64>::from);
impl_from_reference!([f64; ROWS], ArrayView1::<f64>::from, const ROWS);
impl_from_reference!([[f64; COLUMNS]], ArrayView2::<f64>::from, const COLUMNS);
