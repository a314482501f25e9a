//! Variables with their sort order.

use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::sort::argsort;

/// Standardized values that differ by less than this are tied.
const MIN_GAP: f64 = 1e-11;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AxisKind {
    Numeric,
    /// The values number the classes.
    Categorical,
    /// An estimated linear combination of covariates, whose order is only approximately right.
    Projection,
}

pub(crate) struct Axis {
    pub kind: AxisKind,
    pub values: Vec<f64>,
    /// The rows by ascending value.
    pub order: Vec<u32>,
    /// For each row, the number of distinct values below its own.
    pub ranks: Vec<u32>,
    pub distinct_count: usize,
}

impl Axis {
    pub fn new(ctx: &ExecutionContext, kind: AxisKind, values: Vec<f64>) -> Result<Self> {
        let order = argsort(ctx, &values)?;
        let mut ranks = vec![0; values.len()];
        let mut rank = 0;
        for pair in order.windows(2) {
            rank += u32::from(values[pair[1] as usize] - values[pair[0] as usize] > MIN_GAP);
            ranks[pair[1] as usize] = rank;
        }
        Ok(Self { kind, values, order, ranks, distinct_count: rank as usize + 1 })
    }
}

/// One column that is not constant.
pub(crate) struct Covariate {
    /// Its index among the caller's columns.
    pub source_index: usize,
    pub axis: Axis,
    /// Its values, or one indicator for each class.
    pub coordinates: Vec<Vec<f64>>,
    /// Its standardized values, if the axis holds transformed ones.
    pub untransformed: Option<Vec<f64>>,
}

impl Covariate {
    /// Whether it has three or more ordered values, and so nonlinear functions.
    pub fn is_ordered(&self) -> bool {
        self.axis.kind == AxisKind::Numeric && self.axis.distinct_count > 2
    }
}
