//! Generalized ridge regression on groups of basis functions.
//!
//! A target is modelled as normal with covariance s^2 V, where V = B + sum_g v_g F_g F_g'. F_g are
//! a group's columns, v_g is its prior variance, and B is the identity or the covariance of a
//! [`LocalProcess`]. The residuals of a target t are V^-1 t.

use std::ops::Range;
use std::sync::Arc;

use faer::Mat;

use super::local_process::LocalProcess;
use crate::error::Result;
use crate::linalg::dense::{Cholesky, multiply_matrices};
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::tall_product::{combine_columns, compute_cross_product, compute_gram};
use crate::linalg::vector::{compute_mean, compute_mean_square};
use crate::runtime::{ExecutionContext, MemoryReservation};

/// The smallest penalty, divided by the number of rows. Below it, rounding would show.
pub(super) const MIN_PENALTY: f64 = 1e-10;
/// A floor on one minus the leverage, by which callers divide.
const MIN_RETENTION: f64 = 0.02;
/// Generalized cross-validation has the exponent 2, but here the basis was fitted to the noise too.
const GCV_EXPONENT: f64 = 2.5;
/// Leverages are computed from this many rows of the whitening matrix at a time.
const LEVERAGE_CHUNK: usize = 48;

/// Groups of functions and their inner products. A clone shares the functions' values.
#[derive(Clone)]
pub(crate) struct Basis {
    groups: Vec<Arc<FeatureMatrix>>,
    /// The indices of each group's columns.
    pub ranges: Vec<Range<usize>>,
    /// F' B^-1 F.
    pub gram: Mat<f64>,
    pub local: Option<Arc<LocalProcess>>,
    _memory: Option<Arc<MemoryReservation>>,
}

impl Basis {
    /// A basis without groups.
    pub fn new(local: Option<Arc<LocalProcess>>) -> Self {
        Self { groups: Vec::new(), ranges: Vec::new(), gram: Mat::new(), local, _memory: None }
    }

    pub fn with_groups(
        &self,
        ctx: &ExecutionContext,
        groups: &[Arc<FeatureMatrix>],
    ) -> Result<Self> {
        let mut basis = self.clone();
        for group in groups {
            basis.ranges.push(basis.width()..basis.width() + group.width());
            basis.groups.push(Arc::clone(group));
        }
        let old = self.width();
        let width = basis.width();
        if width == old {
            return Ok(basis);
        }
        basis._memory = Some(Arc::new(ctx.reserve_bytes(2 * width * width * size_of::<f64>())?));
        let columns = basis.columns();
        let mut gram = Mat::zeros(width, width);
        gram.get_mut(..old, ..old).copy_from(&self.gram);
        if let Some(local) = &self.local {
            let solved = local.solve(ctx, &columns[old..])?;
            gram.get_mut(.., old..).copy_from(compute_cross_product(
                ctx,
                &columns,
                &solved.columns(),
            )?);
        } else {
            gram.get_mut(old.., old..).copy_from(compute_gram(ctx, &columns[old..])?);
            if old > 0 {
                gram.get_mut(..old, old..).copy_from(compute_cross_product(
                    ctx,
                    &columns[..old],
                    &columns[old..],
                )?);
            }
        }
        for j in old..width {
            (0..j).for_each(|i| gram[(j, i)] = gram[(i, j)]);
        }
        basis.gram = gram;
        Ok(basis)
    }

    pub fn with_local(
        &self,
        ctx: &ExecutionContext,
        local: Option<Arc<LocalProcess>>,
    ) -> Result<Self> {
        if local.as_ref().map(Arc::as_ptr) == self.local.as_ref().map(Arc::as_ptr) {
            return Ok(self.clone());
        }
        Self::new(local).with_groups(ctx, &self.groups)
    }

    /// Removes the columns of the groups for which `is_kept` fails. Group indices do not change.
    pub fn retain_groups(
        &mut self,
        ctx: &ExecutionContext,
        is_kept: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut indices = Vec::new();
        for (index, (group, range)) in self.groups.iter_mut().zip(&mut self.ranges).enumerate() {
            let start = indices.len();
            if is_kept(index) {
                indices.extend(range.clone());
            } else {
                *group = Arc::new(FeatureMatrix::zeros(ctx, group.row_count(), 0)?);
            }
            *range = start..indices.len();
        }
        self.gram =
            Mat::from_fn(indices.len(), indices.len(), |i, j| self.gram[(indices[i], indices[j])]);
        Ok(())
    }

    pub fn width(&self) -> usize {
        self.ranges.last().map_or(0, |range| range.end)
    }

    pub fn columns(&self) -> Vec<&[f64]> {
        self.groups.iter().flat_map(|group| group.columns()).collect()
    }

    /// B^-1 `targets`, or `None` if B is the identity.
    pub(super) fn solve_local(
        &self,
        ctx: &ExecutionContext,
        targets: &[&[f64]],
    ) -> Result<Option<FeatureMatrix>> {
        self.local.as_ref().map(|local| local.solve(ctx, targets)).transpose()
    }
}

/// The mean squared error on new rows, from that on the training rows and their mean retention.
pub(super) fn extrapolate_error(training_error: f64, retention: f64) -> f64 {
    training_error / retention.powf(GCV_EXPONENT)
}

pub(crate) struct Ridge<'b> {
    basis: &'b Basis,
    /// The columns F whose prior variance is positive.
    columns: Vec<&'b [f64]>,
    /// The inverse Cholesky factor of F' B^-1 F plus the penalties.
    whitening: Mat<f64>,
}

impl<'b> Ridge<'b> {
    /// Each group's penalty is 1 / (`undersmoothing` * its variance).
    pub fn new(basis: &'b Basis, variances: &[f64], undersmoothing: f64) -> Result<Self> {
        let all_columns = basis.columns();
        let min_penalty = MIN_PENALTY * all_columns[0].len() as f64;
        let active = basis.ranges.iter().zip(variances).filter(|(_, variance)| **variance > 0.0);
        let (indices, penalties): (Vec<usize>, Vec<f64>) = active
            .flat_map(|(range, v)| range.clone().map(move |j| (j, 1.0 / (undersmoothing * v))))
            .unzip();
        let gram =
            Mat::from_fn(indices.len(), indices.len(), |i, j| basis.gram[(indices[i], indices[j])]);
        let whitening =
            Cholesky::new(gram.as_ref(), &|j| penalties[j].max(min_penalty))?.invert_lower();
        Ok(Self { basis, columns: indices.iter().map(|&j| all_columns[j]).collect(), whitening })
    }

    /// The targets minus the fit of the basis functions. They still contain the local process.
    pub fn compute_partial_residuals(
        &self,
        ctx: &ExecutionContext,
        targets: &[&[f64]],
    ) -> Result<FeatureMatrix> {
        let solved = self.basis.solve_local(ctx, targets)?;
        let solved = solved.as_ref().map_or_else(|| targets.to_vec(), FeatureMatrix::columns);
        let products = compute_cross_product(ctx, &self.columns, &solved)?;
        let scores = multiply_matrices(self.whitening.as_ref(), products.as_ref());
        let coefficients = multiply_matrices(self.whitening.transpose(), scores.as_ref());
        let mut residuals = combine_columns(ctx, &self.columns, coefficients.as_ref())?;
        for (column, target) in residuals.columns_mut().zip(targets) {
            column.iter_mut().zip(*target).for_each(|(fitted, value)| *fitted = value - *fitted);
        }
        Ok(residuals)
    }

    pub fn compute_residuals(
        &self,
        ctx: &ExecutionContext,
        targets: &[&[f64]],
    ) -> Result<FeatureMatrix> {
        let partial = self.compute_partial_residuals(ctx, targets)?;
        Ok(self.basis.solve_local(ctx, &partial.columns())?.unwrap_or(partial))
    }

    pub fn compute_residual(&self, ctx: &ExecutionContext, target: &[f64]) -> Result<Vec<f64>> {
        Ok(self.compute_residuals(ctx, &[target])?.column(0).to_vec())
    }

    /// The diagonal of V^-1, or one minus the leverage: the fraction of its noise that a row keeps.
    pub fn compute_retention(&self, ctx: &ExecutionContext) -> Result<Vec<f64>> {
        let mut retention = match &self.basis.local {
            Some(local) => local.retention.clone(),
            None => vec![1.0; self.columns[0].len()],
        };
        // The whitening matrix is triangular, so a chunk of its rows needs only leading columns.
        for start in (0..self.columns.len()).step_by(LEVERAGE_CHUNK) {
            let end = self.columns.len().min(start + LEVERAGE_CHUNK);
            let chunk = self.whitening.get(start..end, ..end).transpose();
            let whitened = combine_columns(ctx, &self.columns[..end], chunk)?;
            for column in
                self.basis.solve_local(ctx, &whitened.columns())?.unwrap_or(whitened).columns()
            {
                retention.iter_mut().zip(column).for_each(|(sum, value)| *sum -= value * value);
            }
        }
        retention.iter_mut().for_each(|value| *value = value.max(MIN_RETENTION));
        Ok(retention)
    }

    pub fn estimate_prediction_error(&self, ctx: &ExecutionContext, target: &[f64]) -> Result<f64> {
        let training_error = compute_mean_square(&self.compute_residual(ctx, target)?);
        Ok(extrapolate_error(training_error, compute_mean(&self.compute_retention(ctx)?)))
    }
}
