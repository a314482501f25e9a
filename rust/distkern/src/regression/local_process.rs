//! A Gaussian process that is exact within blocks of nearby rows, and independent between them.
//!
//! It fits rough functions of a few covariates at any resolution, in linear time. With the kernel
//! matrix K of a block's sites and their row counts N, the noise covariance is B = I + Z K Z',
//! where Z maps sites to rows. B^-1 keeps deviations from a site's mean, and multiplies the
//! normalized site sums N^-1/2 Z' t by G = (I + N^1/2 K N^1/2)^-1.

use std::ops::Range;
use std::sync::Arc;

use faer::Mat;

use super::axis::{AxisKind, Covariate};
use super::kd_tree::KdTree;
use crate::error::Result;
use crate::linalg::dense::{Cholesky, multiply_matrices};
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{as_slices, compute_mean};
use crate::numeric::dot;
use crate::runtime::{ExecutionContext, MemoryReservation};

/// Larger blocks use fewer degrees of freedom at their edges, and their time a row is quadratic.
const MAX_BLOCK_SITES: usize = 256;
/// Smaller correlations are 0, because subnormal products are slow.
const MAX_EXPONENT: f64 = 30.0;

/// In simulations, the estimated smoothness of a process with less retention could not be trusted.
/// A process on one covariate has a higher bound, because only its neighbors on two sides help.
const MIN_SERIES_RETENTION: f64 = 0.78;
const MIN_FIELD_RETENTION: f64 = 0.62;

/// The Matern kernels of smoothness 1/2, 3/2 and infinity.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Smoothness {
    Rough,
    Differentiable,
    Analytic,
}

#[derive(Clone)]
pub(super) struct MaternKernel {
    /// The index and length scale of each covariate that it depends on.
    pub length_scales: Vec<(usize, f64)>,
    pub smoothness: Smoothness,
    /// Relative to the noise variance.
    pub variance: f64,
}

impl MaternKernel {
    /// A tree in the kernel's metric.
    pub fn build_tree(&self, ctx: &ExecutionContext, covariates: &[Covariate]) -> Result<KdTree> {
        let scale = |&(j, length): &(usize, f64)| {
            covariates[j].axis.values.iter().map(|v| v / length).collect()
        };
        let points: Vec<Vec<f64>> = self.length_scales.iter().map(scale).collect();
        KdTree::new(ctx, &as_slices(&points), points[0].len())
    }

    /// The factor of I + N^1/2 K N^1/2 for the sites that `rows` represent, with N^1/2 `weights`.
    pub fn factor_block(
        &self,
        covariates: &[Covariate],
        rows: &[u32],
        weights: &[f64],
    ) -> Result<Cholesky> {
        let mut matrix = Mat::<f64>::zeros(rows.len(), rows.len());
        for &(column, length) in &self.length_scales {
            let axis = &covariates[column].axis;
            let values: Vec<f64> =
                rows.iter().map(|&row| axis.values[row as usize] / length).collect();
            for (j, &origin) in values.iter().enumerate() {
                let entries = matrix.col_as_slice_mut(j)[j..].iter_mut().zip(&values[j..]);
                if axis.kind == AxisKind::Categorical {
                    entries
                        .for_each(|(sum, &v)| *sum += f64::from(v != origin) / (length * length));
                } else {
                    entries.for_each(|(sum, v)| *sum += (v - origin) * (v - origin));
                }
            }
        }
        let decay = |exponent: f64| if exponent < MAX_EXPONENT { (-exponent).exp() } else { 0.0 };
        for j in 0..rows.len() {
            for (entry, weight) in matrix.col_as_slice_mut(j)[j..].iter_mut().zip(&weights[j..]) {
                let correlation = match self.smoothness {
                    Smoothness::Rough => decay(entry.sqrt() / 2.0),
                    Smoothness::Differentiable => (1.0 + entry.sqrt()) * decay(entry.sqrt()),
                    Smoothness::Analytic => decay(*entry / 4.0),
                };
                *entry = self.variance * weights[j] * weight * correlation;
            }
        }
        Cholesky::new(matrix.as_ref(), &|_| 1.0)
    }
}

pub(crate) struct LocalProcess {
    pub(super) kernel: MaternKernel,
    tree: Arc<KdTree>,
    /// Each block's sites, and its matrix G.
    blocks: Vec<(Range<usize>, Mat<f64>)>,
    pub(super) log_determinant: f64,
    /// The diagonal of B^-1.
    pub retention: Vec<f64>,
    /// The diagonal of B^-2: the variance that unit noise has in the residuals.
    pub noise_variances: Vec<f64>,
    _memory: MemoryReservation,
}

pub(crate) struct ResidualAnalysis {
    /// The fraction of the residuals' variance that is regression error.
    pub error_fraction: f64,
    /// The z-score that this error gives a sum of products of two such residuals, if they share it.
    pub bias: f64,
    /// For each row, sum_j C_ij^2 / C_ii^2: how the correlations C of the residual noise inflate
    /// the variance of that sum.
    pub variance_inflation: Vec<f64>,
}

impl LocalProcess {
    pub(super) fn new(
        ctx: &ExecutionContext,
        covariates: &[Covariate],
        kernel: MaternKernel,
        tree: Arc<KdTree>,
    ) -> Result<Self> {
        let ranges = tree.split_blocks(MAX_BLOCK_SITES);
        let entry_count: usize = ranges.iter().map(|sites| sites.len().pow(2)).sum();
        let _memory = ctx.reserve_bytes((entry_count + 4 * tree.row_count()) * size_of::<f64>())?;
        let blocks = ctx.map_parallel(ranges, 30.0 * entry_count as f64, |_, sites| {
            let weights: Vec<f64> =
                sites.clone().map(|s| (tree.get_site_rows(s).len() as f64).sqrt()).collect();
            let factor = kernel.factor_block(
                covariates,
                &tree.get_representatives(sites.clone()),
                &weights,
            )?;
            let inverse = factor.invert_lower();
            Ok((
                (sites, multiply_matrices(inverse.transpose(), inverse.as_ref())),
                factor.log_determinant(),
            ))
        })?;
        let log_determinant = blocks.iter().map(|block| block.1).sum();
        let blocks = blocks.into_iter().map(|block| block.0).collect();
        let mut process = Self {
            kernel,
            tree,
            blocks,
            log_determinant,
            retention: vec![],
            noise_variances: vec![],
            _memory,
        };
        process.retention = process.expand_diagonal(
            process
                .blocks
                .iter()
                .map(|(_, g)| g.diagonal().column_vector().iter().copied().collect()),
        );
        process.noise_variances =
            process.expand_diagonal(process.blocks.iter().map(|(_, g)| dot_columns(g, g)));
        Ok(process)
    }

    /// The mean retention, minus the smallest at which the rows resolve the process.
    pub fn measure_resolution(&self) -> f64 {
        let is_series = self.kernel.length_scales.len() == 1;
        compute_mean(&self.retention)
            - if is_series { MIN_SERIES_RETENTION } else { MIN_FIELD_RETENTION }
    }

    /// The same process with `factor` times the prior variance.
    pub fn scale_variance(
        &self,
        ctx: &ExecutionContext,
        covariates: &[Covariate],
        factor: f64,
    ) -> Result<Self> {
        let kernel =
            MaternKernel { variance: factor * self.kernel.variance, ..self.kernel.clone() };
        Self::new(ctx, covariates, kernel, Arc::clone(&self.tree))
    }

    /// The diagonal of a power of B^-1, from that power of each block's G.
    fn expand_diagonal(&self, block_diagonals: impl Iterator<Item = Vec<f64>>) -> Vec<f64> {
        let mut diagonal = vec![0.0; self.tree.row_count()];
        for (site, entry) in block_diagonals.flatten().enumerate() {
            let rows = self.tree.get_site_rows(site);
            rows.iter()
                .for_each(|&row| diagonal[row as usize] = 1.0 - (1.0 - entry) / rows.len() as f64);
        }
        diagonal
    }

    /// What is left of a target that is multiplied by B^-1 twice, if the process's true variance is
    /// 1 / `undersmoothing` of the kernel's.
    pub fn analyze_residuals(
        &self,
        ctx: &ExecutionContext,
        undersmoothing: f64,
    ) -> Result<ResidualAnalysis> {
        let cost_ns = 10_000.0 * self.tree.site_count() as f64;
        let diagonals = ctx.map_parallel(&self.blocks, cost_ns, |_, (_, matrix)| {
            let square = multiply_matrices(matrix.as_ref(), matrix.as_ref());
            let fourth = multiply_matrices(square.as_ref(), square.as_ref());
            Ok([
                dot_columns(matrix, &square),
                dot_columns(&square, &square),
                dot_columns(&fourth, &fourth),
            ])
        })?;
        let [third, fourth, eighth] =
            [0, 1, 2].map(|k| self.expand_diagonal(diagonals.iter().map(|block| block[k].clone())));
        // The noise has the covariance C = B^-4, and the process leaves B^-2 (B - I) B^-2.
        let noise: f64 = fourth.iter().sum();
        let error = (third.iter().sum::<f64>() - noise) / undersmoothing;
        Ok(ResidualAnalysis {
            error_fraction: error / (error + noise),
            bias: error / eighth.iter().sum::<f64>().sqrt(),
            variance_inflation: eighth
                .iter()
                .zip(fourth)
                .map(|(total, v)| (total / (v * v).max(1e-30)).max(1.0))
                .collect(),
        })
    }

    /// B^-1 `targets`.
    pub(super) fn solve(
        &self,
        ctx: &ExecutionContext,
        targets: &[&[f64]],
    ) -> Result<FeatureMatrix> {
        let mut solution = FeatureMatrix::from_columns(ctx, targets)?;
        for (sites, matrix) in &self.blocks {
            ctx.check_cancelled()?;
            let site_rows: Vec<&[u32]> =
                sites.clone().map(|site| self.tree.get_site_rows(site)).collect();
            let scales: Vec<f64> =
                site_rows.iter().map(|rows| 1.0 / (rows.len() as f64).sqrt()).collect();
            let sums = Mat::from_fn(sites.len(), targets.len(), |s, t| {
                scales[s] * site_rows[s].iter().map(|&row| targets[t][row as usize]).sum::<f64>()
            });
            let filtered = multiply_matrices(matrix.as_ref(), sums.as_ref());
            for (t, column) in solution.columns_mut().enumerate() {
                for (s, rows) in site_rows.iter().enumerate() {
                    let change = scales[s] * (filtered[(s, t)] - sums[(s, t)]);
                    rows.iter().for_each(|&row| column[row as usize] += change);
                }
            }
        }
        Ok(solution)
    }
}

fn dot_columns(a: &Mat<f64>, b: &Mat<f64>) -> Vec<f64> {
    (0..a.ncols()).map(|j| dot(a.col_as_slice(j), b.col_as_slice(j))).collect()
}
