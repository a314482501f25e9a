//! The covariates in canonical form, and the basis that all targets share.

use std::sync::{Arc, OnceLock};

use rustfft::{Fft, FftPlanner};

use super::axis::{Axis, AxisKind, Covariate};
use super::kd_tree::KdTree;

use super::normalization::{NormalizedColumn, NumericColumn};
use super::ridge::{Basis, MIN_PENALTY};
use crate::error::Result;
use crate::input::VariableColumn;
use crate::linalg::dense::Cholesky;
use crate::linalg::feature_matrix::{FeatureMatrix, check_headroom};
use crate::linalg::nystrom::{
    CANDIDATES_PER_LANDMARK, compute_features, compute_univariate_features,
};
use crate::linalg::tall_product::{combine_columns, compute_gram};
use crate::linalg::vector::{
    add_scaled, as_slices, compute_mean, multiply_into, scale_vector, soft_clip, standardize,
};
use crate::numeric::{dot, hash_index};
use crate::runtime::{ExecutionContext, MemoryReservation};

/// Up to this many coordinates, the products of all pairs are in the common basis.
pub(super) const MAX_QUADRATIC_COORDINATES: usize = 10;
/// Up to this many columns each have a kernel in the common basis.
pub(super) const MAX_ADDITIVE_COLUMNS: usize = 12;
/// With more than either, this many columns have three nonlinear terms each.
const MAX_NONLINEAR_COLUMNS: usize = 40;
/// With this many rows for each coordinate, the linear terms are whitened and not penalized.
const MIN_ROWS_PER_SLOPE: usize = 8;
/// More columns are summed into this many for the k-d tree, which bounds its depth.
const MAX_TREE_COLUMNS: usize = 24;
const MIN_LANDMARK_CANDIDATES: usize = 192;
const NEIGHBOR_COUNT: usize = 4;
/// A periodogram has this many points more than four a row, and resolves a quarter as many cycles.
const EXTRA_FFT_LENGTH: usize = 4096;
/// Canonical scores that differ by less than this are tied.
const SCORE_TOLERANCE: f64 = 1e-10;

/// The index of the linear group in every basis. Group 0 is the constant.
pub(super) const LINEAR_GROUP: usize = 1;

pub(crate) struct Covariates {
    /// In an order and orientation that depend on neither the order of rows nor that of columns.
    pub columns: Vec<Covariate>,
    /// Whether a symmetry, such as that of a square grid, left that form ambiguous.
    pub is_symmetric: bool,
    /// A function of each row that is invariant to the order, unit and class names of columns.
    pub row_scores: Vec<f64>,
    pub basis: Basis,
    /// The prior variances that every model contains.
    pub initial_variances: Vec<f64>,
    /// The group of the finest kernel on all columns.
    pub(super) joint_group: usize,
    /// The group of the finest kernel, on all columns or on the only one.
    pub(super) finest_group: usize,
    pub tree: KdTree,
    pub(super) fft: Arc<dyn Fft<f64>>,
    neighbors: OnceLock<Vec<[u32; 2]>>,
    _memory: MemoryReservation,
}

/// Scales a Nystrom rank that suits 400 rows to `row_count`.
pub(crate) fn scale_rank(rank: usize, row_count: usize) -> usize {
    (rank as f64 * (row_count as f64 / 400.0).powf(0.25).clamp(0.5, 1.5)) as usize
}

pub(crate) fn count_coordinates(columns: &[VariableColumn]) -> usize {
    columns.iter().map(|column| column.class_count().filter(|&count| count > 2).unwrap_or(1)).sum()
}

impl Covariates {
    /// `tie_breaker`, a standardized target, resolves a symmetry of the columns. Without one, the
    /// basis of symmetric columns is left incomplete.
    pub fn new(
        ctx: &ExecutionContext,
        row_count: usize,
        columns: &[VariableColumn],
        tie_breaker: Option<&[f64]>,
    ) -> Result<Self> {
        check_headroom(row_count)?;
        // Five vectors a coordinate, and twelve for the tree, the neighbors and the FFT.
        let _memory = ctx
            .reserve_bytes(row_count * (5 * count_coordinates(columns) + 12) * size_of::<f64>())?;
        let cost_ns = 30.0 * (row_count * columns.len()) as f64;
        let normalized = ctx.map_parallel(columns, cost_ns, NormalizedColumn::new)?;
        let row_scores = score_rows(&normalized, row_count, tie_breaker);
        let scored = ctx.map_parallel(
            normalized.into_iter().enumerate(),
            cost_ns,
            |ctx, (index, column)| canonicalize(ctx, index, column, &row_scores),
        )?;
        let mut scored: Vec<_> = scored.into_iter().flatten().collect();
        scored.sort_by(|a, b| b.score.total_cmp(&a.score));
        let is_symmetric = scored.iter().any(|column| column.is_symmetric)
            || scored.windows(2).any(|pair| pair[0].score - pair[1].score < SCORE_TOLERANCE);
        let columns: Vec<Covariate> = scored.into_iter().map(|column| column.covariate).collect();
        let tree = KdTree::new(ctx, &as_slices(&fold_columns(&columns)), row_count)?;
        let constant = FeatureMatrix::from_fn(ctx, row_count, 1, |_, output| output.fill(1.0))?;
        let fft_length = (4 * row_count + EXTRA_FFT_LENGTH).next_power_of_two();
        let mut covariates = Self {
            columns,
            is_symmetric,
            row_scores,
            basis: Basis::new(None).with_groups(ctx, &[Arc::new(constant)])?,
            initial_variances: vec![1.0 / (MIN_PENALTY * row_count as f64)],
            joint_group: 0,
            finest_group: 0,
            tree,
            fft: FftPlanner::new().plan_fft_forward(fft_length),
            neighbors: OnceLock::new(),
            _memory,
        };
        if !covariates.columns.is_empty() && (tie_breaker.is_some() || !is_symmetric) {
            covariates.add_common_groups(ctx)?;
        }
        Ok(covariates)
    }

    pub fn row_count(&self) -> usize {
        self.row_scores.len()
    }

    /// The number of columns that are not constant.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    pub fn coordinates(&self) -> Vec<&[f64]> {
        self.columns.iter().flat_map(|column| as_slices(&column.coordinates)).collect()
    }

    pub fn get_source_indices(&self, columns: &[usize]) -> Vec<usize> {
        columns.iter().map(|&j| self.columns[j].source_index).collect()
    }

    /// The inverse of [`Self::get_source_indices`].
    pub fn find_columns(&self, source_indices: &[usize]) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|&j| source_indices.contains(&self.columns[j].source_index))
            .collect()
    }

    /// Pairs of sites of `tree` that are nearest neighbors.
    pub(super) fn get_neighbors(&self, ctx: &ExecutionContext) -> Result<&[[u32; 2]]> {
        if let Some(pairs) = self.neighbors.get() {
            return Ok(pairs);
        }
        let pairs = self.tree.find_neighbors(
            ctx,
            &as_slices(&fold_columns(&self.columns)),
            NEIGHBOR_COUNT,
        )?;
        Ok(self.neighbors.get_or_init(|| pairs))
    }

    /// Nystrom features of `points`, which are functions of the covariates.
    pub fn compute_kernel(
        &self,
        ctx: &ExecutionContext,
        points: &[&[f64]],
        bandwidth: f64,
        rank: usize,
    ) -> Result<FeatureMatrix> {
        if let [values] = points {
            return compute_univariate_features(ctx, values, bandwidth, rank);
        }
        let count = (CANDIDATES_PER_LANDMARK * rank).max(MIN_LANDMARK_CANDIDATES);
        compute_features(ctx, points, &self.tree.sample_rows(count, None), bandwidth, rank)
    }

    /// Adds linear and quadratic terms, and kernels on all columns and on each.
    fn add_common_groups(&mut self, ctx: &ExecutionContext) -> Result<()> {
        let n = self.row_count();
        let points = self.coordinates();
        let are_slopes_free = MIN_ROWS_PER_SLOPE * points.len() <= n;
        let mut linear = FeatureMatrix::from_columns(ctx, &points)?;
        linear.columns_mut().for_each(|column| _ = standardize(column));
        if are_slopes_free {
            let covariance = compute_gram(ctx, &linear.columns())? * (1.0 / n as f64);
            let whitening = Cholesky::new(covariance.as_ref(), &|_| 1e-7)?.invert_lower();
            linear = combine_columns(ctx, &linear.columns(), whitening.transpose())?;
        }
        let numeric = self.columns.iter().filter(|column| column.is_ordered());
        let numeric: Vec<&[f64]> = numeric.map(|column| &column.axis.values[..]).collect();
        let mut groups = Vec::new();
        if points.len() <= MAX_QUADRATIC_COORDINATES {
            groups.push(compute_quadratic_terms(ctx, &linear.columns())?);
        } else {
            let transforms: [fn(f64) -> f64; 3] =
                [|v| v * v, |v| soft_clip(v, 1.0), |v| soft_clip(v, 1.0).powi(2)];
            for transform in transforms.iter().filter(|_| !numeric.is_empty()) {
                let width = numeric.len().min(MAX_NONLINEAR_COLUMNS);
                groups.push(FeatureMatrix::from_fn(ctx, n, width, |j, output| {
                    output
                        .iter_mut()
                        .zip(numeric[j])
                        .for_each(|(output, &v)| *output = transform(v));
                })?);
            }
        }
        groups.insert(0, linear);
        let untransformed: Vec<_> =
            self.columns.iter().filter_map(|c| c.untransformed.as_deref()).collect();
        if !untransformed.is_empty() {
            groups.push(FeatureMatrix::from_columns(ctx, &untransformed)?);
        }
        // Bandwidths in standard deviations, and ranks. Fewer columns afford finer kernels.
        let distance = (self.columns.len() as f64).sqrt();
        let (joint, additive) = match self.columns.len() {
            1 => (vec![(2.5, 10)], vec![(0.9, 20), (0.3, scale_rank(42, n))]),
            2 => (
                vec![(2.5 * distance, 24), (distance, scale_rank(56, n))],
                vec![(2.5, 10), (0.7, scale_rank(20, n))],
            ),
            count => (
                vec![(2.5 * distance, 24), (1.6 * distance, scale_rank(64, n))],
                if count <= MAX_ADDITIVE_COLUMNS { vec![(1.6, scale_rank(12, n))] } else { vec![] },
            ),
        };
        let joint_group = groups.len() + joint.len();
        let mut kernels: Vec<_> = joint.iter().map(|&size| (&points[..], size)).collect();
        kernels.extend(
            numeric.chunks(1).flat_map(|column| additive.iter().map(move |&size| (column, size))),
        );
        let cost_ns = 4.0 * (n * kernels.iter().map(|(_, (_, rank))| rank).sum::<usize>()) as f64;
        groups.extend(ctx.map_parallel(kernels, cost_ns, |ctx, (points, (bandwidth, rank))| {
            self.compute_kernel(ctx, points, bandwidth, rank)
        })?);
        self.basis =
            self.basis.with_groups(ctx, &groups.into_iter().map(Arc::new).collect::<Vec<_>>())?;
        self.initial_variances.push(if are_slopes_free { self.initial_variances[0] } else { 0.0 });
        self.joint_group = joint_group;
        self.finest_group =
            if self.columns.len() == 1 { self.basis.ranges.len() - 1 } else { joint_group };
        Ok(())
    }
}

/// The products of all pairs of `columns`, scaled so that a common penalty favors no direction.
pub(super) fn compute_quadratic_terms(
    ctx: &ExecutionContext,
    columns: &[&[f64]],
) -> Result<FeatureMatrix> {
    let pairs: Vec<_> = (0..columns.len()).flat_map(|i| (0..=i).map(move |j| (i, j))).collect();
    FeatureMatrix::from_fn(ctx, columns[0].len(), pairs.len(), |k, output| {
        let (i, j) = pairs[k];
        multiply_into(columns[i], columns[j], output);
        scale_vector(output, if i == j { 0.5f64.sqrt() } else { 1.0 });
    })
}

/// The axes' values, or `MAX_TREE_COLUMNS` sums of them with arbitrary weights.
fn fold_columns(columns: &[Covariate]) -> Vec<Vec<f64>> {
    let mut sums: Vec<_> =
        columns.iter().take(MAX_TREE_COLUMNS).map(|c| c.axis.values.clone()).collect();
    for (j, column) in columns.iter().enumerate().skip(MAX_TREE_COLUMNS) {
        let weight = 0.5 + hash_index(j) as f64 / u64::MAX as f64;
        add_scaled(&mut sums[j % MAX_TREE_COLUMNS], weight, &column.axis.values);
    }
    sums
}

/// An arbitrary positive function of each row's absolute values and class frequencies.
fn score_rows(
    columns: &[NormalizedColumn],
    row_count: usize,
    tie_breaker: Option<&[f64]>,
) -> Vec<f64> {
    let mut sums = vec![0.0; row_count];
    for column in columns {
        match column {
            NormalizedColumn::Constant => {}
            NormalizedColumn::Numeric(column) => {
                sums.iter_mut().zip(&column.values).for_each(|(sum, value)| *sum += value.abs());
            }
            NormalizedColumn::Categorical(codes, class_count) => {
                let mut counts = vec![0.0; *class_count];
                codes.iter().for_each(|&code| counts[code as usize] += 1.0);
                let rarity = |code: u32| (row_count as f64 / counts[code as usize]).sqrt();
                sums.iter_mut().zip(codes).for_each(|(sum, &code)| *sum += rarity(code));
            }
        }
    }
    let offset = |row: usize| tie_breaker.map_or(0.0, |values| soft_clip(values[row], 0.5));
    (0..row_count)
        .map(|row| 1.0 / (1.0 + sums[row] / columns.len().max(1) as f64 + offset(row)))
        .collect()
}

/// Renumbers the classes by their sums of `row_scores`. Returns those sums in descending order.
pub(crate) fn sort_classes(codes: &mut [u32], class_count: usize, row_scores: &[f64]) -> Vec<f64> {
    let mut classes: Vec<(f64, usize)> = (0..class_count).map(|class| (0.0, class)).collect();
    codes.iter().zip(row_scores).for_each(|(&code, score)| classes[code as usize].0 += score);
    classes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut new_codes = vec![0; class_count];
    (0..).zip(&classes).for_each(|(code, &(_, class))| new_codes[class] = code);
    codes.iter_mut().for_each(|code| *code = new_codes[*code as usize]);
    classes.into_iter().map(|(sum, _)| sum).collect()
}

struct ScoredCovariate {
    covariate: Covariate,
    /// The key by which columns are sorted.
    score: f64,
    is_symmetric: bool,
}

/// Orients a numeric column, or numbers the classes of a categorical one, by `row_scores`.
fn canonicalize(
    ctx: &ExecutionContext,
    source_index: usize,
    column: NormalizedColumn,
    row_scores: &[f64],
) -> Result<Option<ScoredCovariate>> {
    let n = row_scores.len() as f64;
    Ok(match column {
        NormalizedColumn::Constant => None,
        NormalizedColumn::Numeric(NumericColumn { mut values, untransformed, .. }) => {
            let covariance = dot(&values, row_scores) / n;
            scale_vector(&mut values, if covariance < -SCORE_TOLERANCE { -1.0 } else { 1.0 });
            let magnitudes: Vec<f64> = values.iter().map(|value| value.abs()).collect();
            let score = covariance.abs() + compute_mean(&magnitudes);
            let coordinates = vec![values.clone()];
            let axis = Axis::new(ctx, AxisKind::Numeric, values)?;
            let covariate = Covariate {
                source_index,
                axis,
                coordinates,
                untransformed: untransformed.map(|u| u.0),
            };
            Some(ScoredCovariate {
                covariate,
                score,
                is_symmetric: covariance.abs() <= SCORE_TOLERANCE,
            })
        }
        NormalizedColumn::Categorical(mut codes, class_count) => {
            let sums = sort_classes(&mut codes, class_count, row_scores);
            let is_symmetric = sums.windows(2).any(|pair| pair[0] - pair[1] < SCORE_TOLERANCE * n);
            // Rows of different classes are a distance of 2 apart, like distant numbers.
            let indicate =
                |class| codes.iter().map(|&code| 2f64.sqrt() * f64::from(code == class)).collect();
            let coordinates = (0..class_count as u32).map(indicate).collect();
            let mut values: Vec<f64> = codes.iter().map(|&code| f64::from(code)).collect();
            standardize(&mut values);
            let axis = Axis::new(ctx, AxisKind::Categorical, values)?;
            let covariate = Covariate { source_index, axis, coordinates, untransformed: None };
            // Negative, so that categorical columns come last.
            Some(ScoredCovariate { covariate, score: -dot(&sums, &sums) / (n * n), is_symmetric })
        }
    })
}
