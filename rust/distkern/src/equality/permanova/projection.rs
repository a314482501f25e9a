//! Projections of a linear model: its orthonormal basis, the residual matrix G as a sum of implicit
//! matrices, and the linear forms of G whose coefficients a resample permutes.

use faer::Mat;
use ndarray::Array2;

use crate::error::{Error, Result};
use crate::input::{Block, VariableColumn};
use crate::numeric::{
    ScaleFactor, compute_symmetric_eigenvalues, dot, get_exponent, sum_compensated,
};
use crate::pairwise::{CenteredMatrix, Matrix, MatrixKind, MatrixTerm};
use crate::runtime::{ExecutionContext, MemoryReservation};

/// A column increases the rank if this fraction of its centered norm is outside the current span.
const RANK_TOLERANCE: f64 = 1e-7;

/// Memory is reserved for each vector, its product with the matrix, and the derived coordinates.
const VECTOR_COPIES: usize = 10;

/// Orthonormal vectors that are also orthogonal to a constant.
#[derive(Default)]
pub(super) struct DesignBasis {
    pub vectors: Vec<Vec<f64>>,
    reservations: Vec<MemoryReservation>,
}

pub(super) fn compensated_dot(a: &[f64], b: &[f64]) -> f64 {
    sum_compensated(a.iter().zip(b).map(|(a, b)| a * b)).to_f64()
}

impl DesignBasis {
    /// Extends the span by a numeric column, or by one indicator per label.
    pub fn add_column(&mut self, ctx: &ExecutionContext, column: &VariableColumn) -> Result<()> {
        match column {
            VariableColumn::Numbers(values) => {
                let max_abs = values.iter().fold(0.0, |max_abs, value| value.abs().max(max_abs));
                let scale = ScaleFactor::from_exponent(-get_exponent(max_abs));
                let origin = scale.scale_value(values[0]);
                let shifted = values.iter().map(|&value| scale.scale_value(value) - origin);
                self.add_vector(ctx, shifted.collect())
            }
            VariableColumn::Labels { codes, class_count } => {
                (1..*class_count as u32).try_for_each(|class| {
                    let indicator = codes.iter().map(|&code| f64::from(code == class));
                    self.add_vector(ctx, indicator.collect())
                })
            }
        }
    }

    pub fn try_clone(&self, ctx: &ExecutionContext) -> Result<Self> {
        let bytes =
            self.vectors.iter().map(|vector| VECTOR_COPIES * size_of_val(&vector[..])).sum();
        let reservations = vec![ctx.reserve_bytes(bytes)?];
        Ok(Self { vectors: self.vectors.clone(), reservations })
    }

    /// Orthonormalizes `vector`, and appends it if it increases the rank.
    fn add_vector(&mut self, ctx: &ExecutionContext, mut vector: Vec<f64>) -> Result<()> {
        let mut norms = [0.0; 2];
        // The second Gram-Schmidt pass removes the rounding error of the first.
        for norm in &mut norms {
            ctx.check_cancelled()?;
            let mean = sum_compensated(vector.iter().copied()).to_f64() / vector.len() as f64;
            vector.iter_mut().for_each(|value| *value -= mean);
            *norm = compensated_dot(&vector, &vector).sqrt();
            for unit in &self.vectors {
                let projection = ndarray::aview1(unit).dot(&ndarray::aview1(&vector));
                vector.iter_mut().zip(unit).for_each(|(value, unit)| *value -= projection * unit);
            }
        }
        let residual_norm = compensated_dot(&vector, &vector).sqrt();
        if residual_norm > RANK_TOLERANCE * norms[0] {
            self.reservations.push(ctx.reserve_bytes(VECTOR_COPIES * size_of_val(&vector[..]))?);
            self.vectors.push(vector.into_iter().map(|value| value / residual_norm).collect());
        }
        Ok(())
    }
}

/// With orthonormal covariates u, (I - P) D (I - P) is D - sum(u e' + e u') up to centering. These
/// are the points u + e and u - e, whose squared distances differ by four times those products.
pub(super) struct ResidualCoordinates {
    sums: Array2<f64>,
    differences: Array2<f64>,
}

fn stack_columns(vectors: &[Vec<f64>]) -> Array2<f64> {
    Array2::from_shape_fn((vectors[0].len(), vectors.len()), |(row, k)| vectors[k][row])
}

/// `weight` times the squared distances between `points`.
pub(super) fn build_squared_distances<'a>(
    ctx: &ExecutionContext,
    weight: f64,
    points: &'a Array2<f64>,
) -> Result<MatrixTerm<'a>> {
    let rows: Vec<u32> = (0..points.nrows() as u32).collect();
    let matrix =
        Matrix::new(ctx, &Block::from(points), &rows, MatrixKind::RawDistance)?.raise_to_power(2.0);
    // A squared distance is at most twice the sum of the two squared lengths.
    let fourth_powers: f64 = points.rows().into_iter().map(|row| row.dot(&row).powi(2)).sum();
    let norm = matrix.unit.recip().scale_value(4.0 * (rows.len() as f64 * fourth_powers).sqrt());
    Ok(MatrixTerm { coefficient: matrix.unit.scale_value(weight), matrix, norm })
}

/// A bound on the Frobenius norm of the sum of `terms`.
pub(super) fn bound_norm(terms: &[MatrixTerm]) -> f64 {
    terms.iter().map(|term| term.coefficient.abs() * term.norm).sum()
}

impl ResidualCoordinates {
    /// `images` are D times the `covariates`.
    pub fn new(covariates: &[Vec<f64>], images: &[Vec<f64>]) -> Self {
        let mut u = stack_columns(covariates);
        let products = Array2::from_shape_fn((images.len(), images.len()), |(a, b)| {
            compensated_dot(&covariates[a], &images[b]) / 2.0
        });
        let mut e = stack_columns(images);
        // Row by row, so that equal rows stay bitwise equal.
        for (mut e, u) in e.rows_mut().into_iter().zip(u.rows()) {
            e.iter_mut().zip(products.rows()).for_each(|(e, row)| *e -= row.dot(&u));
        }
        for (mut u, mut e) in u.columns_mut().into_iter().zip(e.columns_mut()) {
            let mean = e.mean().unwrap_or(0.0);
            e -= mean;
            // Equal norms minimize cancellation in the difference of squares.
            let balance = e.dot(&e).max(f64::MIN_POSITIVE).powf(0.25);
            u *= balance;
            e /= balance;
        }
        Self { sums: &u + &e, differences: &u - &e }
    }

    /// The residual distances and a bound on their norm. `norm` is at least that of `distances`.
    pub fn build_matrix<'a>(
        &'a self,
        ctx: &ExecutionContext,
        distances: &Matrix<'a>,
        norm: f64,
    ) -> Result<(CenteredMatrix<'a>, f64)> {
        let terms = vec![
            MatrixTerm { coefficient: 1.0, matrix: distances.clone(), norm },
            build_squared_distances(ctx, 0.25, &self.sums)?,
            build_squared_distances(ctx, -0.25, &self.differences)?,
        ];
        let norm = bound_norm(&terms);
        let matrix = Matrix::from_terms(ctx, terms, ScaleFactor::ONE)?;
        Ok((CenteredMatrix::from_matrix(ctx, matrix)?, norm))
    }
}

/// `offset` + tr(L G), where L is a diagonal matrix plus a weighted sum of v v'.
pub(super) struct DesignForm {
    /// Orthonormal, each with sum zero.
    pub vectors: Vec<Vec<f64>>,
    pub weights: Vec<f64>,
    /// Empty if it is zero.
    pub diagonal: Vec<f64>,
    pub offset: f64,
    /// The vectors with positive and with negative weights, each scaled by sqrt(|weight|).
    points: [Array2<f64>; 2],
}

/// Adds `factor` times `source` to `target`. Rows that are equal in both stay bitwise equal.
fn add_scaled(target: &mut [f64], factor: f64, source: &[f64]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target += factor * source);
}

impl DesignForm {
    pub fn new(vectors: Vec<Vec<f64>>, weights: Vec<f64>, diagonal: Vec<f64>, offset: f64) -> Self {
        let points = [true, false].map(|positive| {
            let selected: Vec<_> =
                weights.iter().zip(&vectors).filter(|term| (*term.0 >= 0.0) == positive).collect();
            Array2::from_shape_fn((vectors[0].len(), selected.len()), |(row, k)| {
                selected[k].0.abs().sqrt() * selected[k].1[row]
            })
        });
        Self { vectors, weights, diagonal, offset, points }
    }

    /// The form with L = U diag(`weights`) U' + E diag(`diagonal`) E, where U is the `basis` and E
    /// projects off it and a constant. Vectors are sorted by descending magnitude of weight.
    ///
    /// G annihilates constants, so with W the diagonal matrix, E W E acts as W - U V' - V U' for
    /// V = W U - U (U' W U) / 2. That is of low rank, and is diagonalized in the span of U and V.
    pub fn with_residual_weights(
        ctx: &ExecutionContext,
        basis: &DesignBasis,
        weights: &[f64],
        diagonal: Vec<f64>,
    ) -> Result<Self> {
        let rank = weights.len();
        let weighted: Vec<Vec<f64>> = (basis.vectors.iter())
            .map(|vector| vector.iter().zip(&diagonal).map(|(u, w)| u * w).collect())
            .collect();
        let mut span = basis.try_clone(ctx)?;
        for vector in &weighted {
            span.add_column(ctx, &VariableColumn::Numbers(vector.clone()))?;
        }
        let size = span.vectors.len();
        let _matrices = ctx.reserve_bytes(4 * size * size * size_of::<f64>())?;
        let mut lower = Mat::zeros(size, size);
        for column in 0..rank {
            ctx.check_cancelled()?;
            for row in column..size {
                lower[(row, column)] = -dot(&span.vectors[row], &weighted[column]);
            }
            lower[(column, column)] += weights[column];
        }
        let mut rotation = Mat::zeros(size, size);
        let eigenvalues = compute_symmetric_eigenvalues(lower.as_ref(), Some(rotation.as_mut()))
            .ok_or_else(|| Error::System("the eigenvalues of the design".into()))?;
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|&a, &b| eigenvalues[b].abs().total_cmp(&eigenvalues[a].abs()));
        let cost_ns = 0.2 * (size * size * diagonal.len()) as f64;
        let vectors = ctx.map_parallel(&order, cost_ns, |ctx, &k| {
            ctx.check_cancelled()?;
            let mut vector = vec![0.0; diagonal.len()];
            (0..size).for_each(|j| add_scaled(&mut vector, rotation[(j, k)], &span.vectors[j]));
            Ok(vector)
        })?;
        Ok(Self::new(vectors, order.iter().map(|&k| eigenvalues[k]).collect(), diagonal, 0.0))
    }

    /// The Frobenius norm of the low-rank part, without the first `skipped` vectors.
    pub fn compute_trailing_norm(&self, skipped: usize) -> f64 {
        dot(&self.weights[skipped..], &self.weights[skipped..]).sqrt()
    }

    /// The weights on other orthonormal `vectors` that come closest to the low-rank part, and a
    /// bound on the Frobenius norm of the difference.
    pub fn project_onto(&self, vectors: &[Vec<f64>]) -> (Vec<f64>, f64) {
        if self.vectors.starts_with(vectors) {
            let count = vectors.len();
            return (self.weights[..count].to_vec(), self.compute_trailing_norm(count));
        }
        let project = |target: &Vec<f64>| {
            let terms = self.weights.iter().zip(&self.vectors);
            terms.map(|(weight, vector)| weight * dot(vector, target).powi(2)).sum()
        };
        let weights: Vec<f64> = vectors.iter().map(project).collect();
        // The 1e-8 margin far exceeds the errors of rounding and of imperfect orthogonality.
        let squares =
            (1.0 + 1e-8) * self.compute_trailing_norm(0).powi(2) - dot(&weights, &weights);
        (weights, squares.sqrt())
    }

    /// A matrix that double centering turns into -2 L, and a bound on its norm.
    pub fn build_matrix(&self, ctx: &ExecutionContext) -> Result<(CenteredMatrix<'_>, f64)> {
        let signed_points = [1.0, -1.0].into_iter().zip(&self.points);
        let terms = signed_points
            .filter(|(_, points)| points.ncols() > 0)
            .map(|(sign, points)| build_squared_distances(ctx, sign, points))
            .collect::<Result<Vec<_>>>()?;
        let diagonal: Vec<f64> = self.diagonal.iter().map(|entry| -2.0 * entry).collect();
        let norm = bound_norm(&terms) + dot(&diagonal, &diagonal).sqrt();
        let matrix = Matrix::from_terms(ctx, terms, ScaleFactor::ONE)?;
        Ok((CenteredMatrix::with_added_diagonal(ctx, matrix, &diagonal)?, norm))
    }
}
