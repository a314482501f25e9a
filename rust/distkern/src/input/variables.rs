//! Blocks whose columns may be numbers or labels.

use ndarray::{Array2, ArrayBase, ArrayView1, ArrayView2, Axis, CowRepr, Data, Ix1, Ix2};

use super::block::Block;
use super::labels::Labels;
use super::missing_values::{NanPolicy, require_equal_rows, select_usable_rows};
use crate::error::{Result, reject_argument};
use crate::runtime::ExecutionContext;

/// Columns of numbers or labels, such as covariates. An array converts to columns of numbers, and
/// [`Labels`] to one column of labels.
///
/// ```
/// use distkern::{Variables, ndarray::array};
///
/// let age_and_site = array![[31.0, 7.0], [45.0, 2.0], [58.0, 7.0]];
/// let given = Variables::from(&age_and_site).with_labels([1]);
/// assert_eq!(given.rows(), 3);
/// ```
#[derive(Clone, Debug)]
pub struct Variables<'a> {
    /// The explicit element type makes this covariant in `'a`.
    values: ArrayBase<CowRepr<'a, f64>, Ix2, f64>,
    label_columns: Vec<usize>,
}

/// The values of one column in the selected rows. None is missing.
pub(crate) enum VariableColumn {
    Numbers(Vec<f64>),
    /// The classes are numbered from 0 in order of first appearance.
    Labels {
        codes: Vec<u32>,
        class_count: usize,
    },
}

impl VariableColumn {
    /// Whether the column is numeric with at least three distinct values.
    pub fn has_three_numbers(&self) -> bool {
        let Self::Numbers(values) = self else { return false };
        let mut others = values.iter().filter(|&&value| value != values[0]);
        others.next().is_some_and(|second| others.any(|value| value != second))
    }

    /// Returns each row's class, if the column holds labels or at most two distinct numbers.
    pub fn to_codes(&self) -> Option<Vec<u32>> {
        match self {
            Self::Labels { codes, .. } => Some(codes.clone()),
            Self::Numbers(_) if self.has_three_numbers() => None,
            Self::Numbers(values) => {
                Some(values.iter().map(|&value| u32::from(value != values[0])).collect())
            }
        }
    }

    pub fn class_count(&self) -> Option<usize> {
        match self {
            Self::Numbers(_) => None,
            Self::Labels { class_count, .. } => Some(*class_count),
        }
    }
}

impl Variables<'_> {
    /// Creates variables with `rows` rows and no columns.
    pub fn none(rows: usize) -> Self {
        Self { values: Array2::zeros((rows, 0)).into(), label_columns: Vec::new() }
    }

    /// Treats `columns` as labels: equal values are one class, and NaN is missing.
    pub fn with_labels(mut self, columns: impl IntoIterator<Item = usize>) -> Self {
        self.label_columns.extend(columns);
        self.label_columns.sort_unstable();
        self
    }

    /// Copies the values if they are borrowed.
    pub fn into_owned(self) -> Variables<'static> {
        Variables { values: self.values.into_owned().into(), label_columns: self.label_columns }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.values.nrows()
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.values.ncols()
    }

    pub(crate) fn values(&self) -> ArrayView2<'_, f64> {
        self.values.view()
    }

    /// Returns the columns as a block named "given".
    pub(crate) fn as_given(&self) -> Block<'_> {
        Block::from(self.values()).with_labels(self.label_columns.clone()).with_name("given")
    }

    pub(crate) fn validate_label_columns(&self, name: &str) -> Result<()> {
        if let Some(column) = self.label_columns.last().filter(|&&column| column >= self.width()) {
            return reject_argument(name, format!("has no column {column} to read as labels"));
        }
        Ok(())
    }

    /// Returns the rows that are complete in `blocks`, which must not be empty, and in these
    /// covariates, which may have no columns.
    pub(crate) fn select_usable_rows(
        &self,
        ctx: &ExecutionContext,
        blocks: &[&Block],
        policy: NanPolicy,
    ) -> Result<Vec<u32>> {
        self.validate_label_columns("given")?;
        require_equal_rows("given", self.rows(), blocks[0])?;
        let given = (self.width() > 0).then(|| Block::from(self.values()).with_name("given"));
        let blocks: Vec<&Block> = blocks.iter().copied().chain(&given).collect();
        select_usable_rows(ctx, &blocks, &[], policy)
    }

    pub(crate) fn read_column(
        &self,
        name: &str,
        index: usize,
        rows: &[u32],
    ) -> Result<VariableColumn> {
        let column = self.values.column(index);
        let values = rows.iter().map(|&row| column[row as usize]);
        if self.label_columns.binary_search(&index).is_err() {
            return Ok(VariableColumn::Numbers(values.collect()));
        }
        // Adding 0.0 maps -0.0 to 0.0, so that they are one label.
        let labels = Labels::new(values.map(|value| (value + 0.0).to_bits()));
        if 10 * labels.class_count > 9 * rows.len() {
            let problem = format!(
                "has {} different labels in the {} rows of its column {index}, which looks like row \
                 ids or numbers stored as text; drop that column or convert it to numbers",
                labels.class_count,
                rows.len()
            );
            return reject_argument(name, problem);
        }
        let codes = labels.codes.into_iter().flatten().collect();
        Ok(VariableColumn::Labels { codes, class_count: labels.class_count })
    }

    pub(crate) fn read_columns(
        &self,
        ctx: &ExecutionContext,
        name: &str,
        rows: &[u32],
    ) -> Result<Vec<VariableColumn>> {
        (0..self.width())
            .map(|k| ctx.check_cancelled().and_then(|()| self.read_column(name, k, rows)))
            .collect()
    }
}

impl<'a> From<ArrayView2<'a, f64>> for Variables<'a> {
    fn from(values: ArrayView2<'a, f64>) -> Self {
        Self { values: values.into(), label_columns: Vec::new() }
    }
}

impl<'a> From<ArrayView1<'a, f64>> for Variables<'a> {
    fn from(values: ArrayView1<'a, f64>) -> Self {
        values.insert_axis(Axis(1)).into()
    }
}

impl<'a, S: Data<Elem = f64>> From<&'a ArrayBase<S, Ix2>> for Variables<'a> {
    fn from(values: &'a ArrayBase<S, Ix2>) -> Self {
        values.view().into()
    }
}

impl<'a, S: Data<Elem = f64>> From<&'a ArrayBase<S, Ix1>> for Variables<'a> {
    fn from(values: &'a ArrayBase<S, Ix1>) -> Self {
        values.view().into()
    }
}

impl From<&Labels> for Variables<'_> {
    fn from(labels: &Labels) -> Self {
        let get_code = |row: usize| labels.codes[row].map_or(f64::NAN, f64::from);
        let values = Array2::from_shape_fn((labels.codes.len(), 1), |(row, _)| get_code(row));
        Self { values: values.into(), label_columns: vec![0] }
    }
}
