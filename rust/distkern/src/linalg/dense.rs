//! Operations on small matrices, all from faer and on one thread.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use crate::error::{Error, Result};

/// `sum += left * right`.
pub(crate) fn add_product(sum: MatMut<f64>, left: MatRef<f64>, right: MatRef<f64>) {
    faer::linalg::matmul::matmul(sum, Accum::Add, left, right, 1.0, Par::Seq);
}

pub(crate) fn multiply_matrices(left: MatRef<f64>, right: MatRef<f64>) -> Mat<f64> {
    let mut product = Mat::zeros(left.nrows(), right.ncols());
    add_product(product.as_mut(), left, right);
    product
}

/// Adds `factor` A' A to the lower triangle of `sum`.
pub(crate) fn add_lower_gram(sum: MatMut<f64>, a: MatRef<f64>, factor: f64) {
    let lower = BlockStructure::TriangularLower;
    let full = BlockStructure::Rectangular;
    triangular::matmul(sum, lower, Accum::Add, a.transpose(), full, a, full, factor, Par::Seq);
}

/// Replaces the lower triangle of a positive definite matrix by its Cholesky factor.
pub(crate) fn factor_in_place(matrix: MatMut<f64>) -> Result<()> {
    let layout = cholesky_in_place_scratch::<f64>(matrix.nrows(), Par::Seq, Default::default());
    let mut memory = MemBuffer::new(layout);
    let stack = MemStack::new(&mut memory);
    let status = cholesky_in_place(matrix, Default::default(), Par::Seq, stack, Default::default());
    status.map(drop).map_err(|_| create_numerical_error())
}

/// The Cholesky factor L of a symmetric matrix, in the lower triangle.
pub(crate) struct Cholesky(Mat<f64>);

impl Cholesky {
    /// Factors `matrix`, whose lower triangle is read, with `ridge(j)` added to its diagonal.
    pub fn new(matrix: MatRef<f64>, ridge: &dyn Fn(usize) -> f64) -> Result<Self> {
        let mut factor = matrix.to_owned();
        (0..matrix.nrows()).for_each(|j| factor[(j, j)] += ridge(j));
        factor_in_place(factor.as_mut())?;
        Ok(Self(factor))
    }

    pub fn log_determinant(&self) -> f64 {
        (0..self.0.nrows()).map(|j| 2.0 * self.0[(j, j)].ln()).sum()
    }

    /// L^-1 `right`.
    pub fn solve_lower(&self, right: MatRef<f64>) -> Mat<f64> {
        let mut solution = right.to_owned();
        solve_lower_triangular_in_place(self.0.as_ref(), solution.as_mut(), Par::Seq);
        solution
    }

    /// (L L')^-1 `right`.
    pub fn solve(&self, right: MatRef<f64>) -> Mat<f64> {
        let mut solution = self.solve_lower(right);
        let reversed = self.0.transpose().reverse_rows_and_cols();
        solve_lower_triangular_in_place(reversed, solution.as_mut().reverse_rows_mut(), Par::Seq);
        solution
    }

    /// L^-1.
    pub fn invert_lower(&self) -> Mat<f64> {
        self.solve_lower(Mat::identity(self.0.nrows(), self.0.nrows()).as_ref())
    }
}

/// The error of a failed decomposition, which no finite input should cause.
pub(crate) fn create_numerical_error() -> Error {
    let problem = "has values for which a matrix decomposition failed".into();
    Error::Invalid { argument: "given".into(), problem }
}
