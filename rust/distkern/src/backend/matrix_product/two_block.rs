//! Two blocks: the Frobenius inner product of their doubly centered matrices.
//!
//! It is <Ux, Uy> for the U-centered matrices, plus a *diagonal part* that depends only on the
//! diagonal residuals e and f: (1 - 2 / n) sum(e f) + sum(e) sum(f) / n^2. Only <Ux, Uy> takes more
//! than linear time.

use super::influence::estimate_sampling_error;
use super::inner_products::{InnerProducts, MAX_ROUNDINGS, as_univariate};
use super::prefix_sum_tree::PrefixSumBackend;
use super::tiled::TiledBackend;
use crate::backend::cyclic_fft::{BilinearForm, FftShiftScorer, ShiftOperand};
use crate::backend::planner::{TwoBlockPlan, plan_two_blocks};
use crate::error::Result;
use crate::inference::{
    CircularShiftScorer, MatrixSummary, NullMoments, PermutationStatistic, SamplingModel,
    ScoreEstimate, ScoreModel, Scorer, tabulate_counts,
};
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, dot_gathered, sum_compensated, sum_mapped};
use crate::pairwise::CenteredMatrix;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;

/// The observed inner product of two blocks, at full precision.
pub(crate) struct TwoBlockProduct<'p> {
    pub blocks: [&'p CenteredMatrix<'p>; 2],
    inner: InnerProducts,
    pub sum: f64,
    /// A bound on the error of `sum`.
    pub error_bound: f64,
}

impl<'p> TwoBlockProduct<'p> {
    pub fn new(ctx: &ExecutionContext, blocks: [&'p CenteredMatrix<'p>; 2]) -> Result<Self> {
        Self::with_partners(ctx, blocks, &blocks[0].matrix.source.row_indices)
    }

    /// Pairs row i of the first block with row `partners[i]` of the second, in the observed score
    /// only.
    pub fn with_partners(
        ctx: &ExecutionContext,
        blocks: [&'p CenteredMatrix<'p>; 2],
        partners: &[u32],
    ) -> Result<Self> {
        let rows = [&blocks[0].matrix.source.row_indices[..], partners];
        let inner = InnerProducts::new(ctx, blocks, rows)?;
        let sum = (inner.cross + compute_diagonal_part(blocks, rows)).to_f64();
        let error_bound = inner.compute_error_bound(blocks, rows);
        let mut pair = Self { blocks, inner, sum, error_bound };
        pair.error_bound += (0..2)
            .map(|k| blocks[k].matrix.cancellation_error * pair.compute_squared_norm(1 - k).sqrt())
            .sum::<f64>();
        Ok(pair)
    }

    /// The squared Frobenius norm of block `k`'s doubly centered matrix.
    pub fn compute_squared_norm(&self, k: usize) -> f64 {
        let diagonal =
            finish_diagonal_part([self.blocks[k]; 2], self.blocks[k].residual_square_sum);
        (self.inner.squares[k] + diagonal).to_f64().max(0.0)
    }

    /// The correlation of the doubly centered matrices, or 0 if either is zero.
    pub fn compute_correlation(&self) -> f64 {
        let squares = [self.compute_squared_norm(0), self.compute_squared_norm(1)];
        let is_nonzero = squares[0].min(squares[1]) > 0.0 && self.sum.abs() > self.error_bound;
        if is_nonzero { compute_cosine(self.sum, squares) } else { 0.0 }
    }

    /// The squared norm of block `k`'s U-centered matrix, or `None` if it is only rounding error.
    pub fn compute_u_centered_squared_norm(&self, k: usize) -> Option<f64> {
        let block = self.blocks[k];
        let squares = self.inner.squares[k].to_f64();
        let relative_error = block.matrix.relative_error + MAX_ROUNDINGS * UNIT_ROUNDOFF;
        let noise_floor = match self.inner.square_magnitudes[k] {
            0.0 => {
                let effect_squares =
                    sum_mapped(&block.centering.row_effects, |effect| effect * effect);
                relative_error * relative_error * 4.0 * block.n() as f64 * effect_squares
            }
            magnitude => relative_error * magnitude,
        };
        (squares > noise_floor + (2.0 * block.matrix.cancellation_error).powi(2)).then_some(squares)
    }

    /// The inner product of the U-centered matrices.
    pub fn get_u_centered_product(&self) -> f64 {
        self.inner.cross.to_f64()
    }

    /// The correlation of the U-centered matrices: 0 if either is zero, and NaN for n < 4.
    pub fn compute_unbiased_correlation(&self) -> f64 {
        if self.blocks[0].n() < 4 {
            return f64::NAN;
        }
        let squares =
            self.compute_u_centered_squared_norm(0).zip(self.compute_u_centered_squared_norm(1));
        squares.map_or(0.0, |(x, y)| compute_cosine(self.get_u_centered_product(), [x, y]))
    }

    /// The sampling error of the unbiased correlation.
    pub fn estimate_sampling_error(&self, ctx: &ExecutionContext) -> Result<SamplingModel> {
        let squares = [0, 1].map(|k| self.compute_squared_norm(k));
        let has_constant_block =
            (0..2).any(|k| squares[k] == 0.0 || self.compute_u_centered_squared_norm(k).is_none());
        let correlation = self.compute_correlation();
        estimate_sampling_error(ctx, self.blocks, squares, correlation, has_constant_block)
    }
}

/// Equal arguments give exactly 1, and no product of small sums underflows.
fn compute_cosine(cross: f64, squares: [f64; 2]) -> f64 {
    ((cross / squares[0]) * (cross / squares[1])).sqrt().min(1.0).copysign(cross)
}

/// The diagonal part at full precision, with `rows[0][i]` of x paired with `rows[1][i]` of y.
fn compute_diagonal_part([x, y]: [&CenteredMatrix; 2], rows: [&[u32]; 2]) -> DoubleDouble {
    let products = std::iter::zip(rows[0], rows[1])
        .map(|(&i, &j)| x.diagonal_residuals[i as usize] * y.diagonal_residuals[j as usize]);
    finish_diagonal_part([x, y], sum_compensated(products))
}

/// The diagonal part from `products`, which is sum(e f). Its coefficient is rounded only once.
fn finish_diagonal_part([x, y]: [&CenteredMatrix; 2], products: DoubleDouble) -> DoubleDouble {
    let n = x.n() as f64;
    products * ((n - 2.0) / n) + x.residual_sum * y.residual_sum / (n * n)
}

/// The diagonal part as `slope * sum(e f) + intercept`, for estimates and null moments.
#[derive(Clone, Copy)]
struct DiagonalForm {
    slope: f64,
    intercept: f64,
}

impl DiagonalForm {
    fn new([x, y]: [&CenteredMatrix; 2]) -> Self {
        let n = x.n() as f64;
        let intercept = (x.residual_sum * y.residual_sum).to_f64() / (n * n);
        Self { slope: 1.0 - 2.0 / n, intercept }
    }
}

impl PermutationStatistic for TwoBlockProduct<'_> {
    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        compute_typical_to_max_ratio(ctx, self.blocks)
    }

    fn create_scorer(
        &self,
        _: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        let blocks = [0, 1].map(|k| self.blocks[layout.block_order[k]]);
        let norms =
            [0, 1].map(|k| self.inner.squares[layout.block_order[k]].to_f64().max(0.0).sqrt());
        let DiagonalForm { slope, intercept } = DiagonalForm::new(blocks);
        let weights =
            layout.fixed_rows.iter().map(|&row| slope * blocks[0].diagonal_residuals[row as usize]);
        let error_bound = compute_diagonal_error_bound(blocks);
        Ok(Box::new(TwoBlockScorer {
            blocks,
            layout: layout.clone(),
            plan: plan_two_blocks(as_univariate(blocks).is_some()),
            tiled: TiledBackend::new(blocks, norms),
            diagonal_weights: weights.collect(),
            diagonal: ScoreEstimate { score: intercept, error_bound },
        }))
    }

    fn create_shift_scorer(
        &self,
        _: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        let blocks @ [x, y] = [0, 1].map(|k| self.blocks[layout.block_order[k]]);
        // By Cauchy-Schwarz, this bounds the terms of the univariate sum under any permutation.
        let roots = self.inner.square_magnitudes.map(f64::sqrt);
        let magnitude = roots[0] * roots[1] + self.inner.magnitude;
        let bound_mismatch = move |norms: [f64; 2]| {
            if as_univariate(blocks).is_none() {
                // At full precision the entries have the same bits, and a product is rounded once
                // itself and eight times in a partial sum.
                return 10.0 * UNIT_ROUNDOFF * norms[0] * norms[1];
            }
            // The univariate sum reads no matrix. An entry M - a[i] - a[j] has an error of sixteen
            // roundoffs of |U| + 2 |a[i]| + 2 |a[j]| and of the mean |a|, a matrix whose norm is at
            // most |U| + 6 sqrt(n) |a|.
            let bound_entries = |k: usize| {
                let effects = blocks[k].centering.row_effects.iter();
                let effect_norm = effects.fold(0.0, |norm: f64, &effect| norm.hypot(effect));
                (norms[k] + 6.0 * (x.n() as f64).sqrt() * effect_norm) * norms[1 - k]
            };
            16.0 * UNIT_ROUNDOFF * (bound_entries(0) + bound_entries(1) + magnitude)
        };
        let DiagonalForm { slope, intercept } = DiagonalForm::new(blocks);
        let form = BilinearForm {
            operands: blocks
                .map(|x| ShiftOperand::Rows(&x.matrix, x.centering.row_effects[..].into())),
            linear: [
                x.diagonal_residuals.iter().map(|residual| slope * residual).collect(),
                y.diagonal_residuals.clone(),
            ],
            constant: intercept,
            bound_mismatch: Box::new(bound_mismatch),
        };
        Ok(Box::new(FftShiftScorer(vec![form])))
    }

    fn compute_null_moments(
        &self,
        _: &ExecutionContext,
        observed: f64,
    ) -> Result<Option<NullMoments>> {
        let [x, y] = self.blocks;
        let n = x.n() as f64;
        let deviation =
            (-(x.residual_sum * y.residual_sum * (n - 1.0) / (n * n)) + observed).to_f64();
        let pair_norms =
            [0, 1].map(|k| self.compute_u_centered_squared_norm(k).map_or(0.0, f64::sqrt));
        let row_norms =
            [DiagonalForm::new([x, y]).slope * x.residual_centered_norm, y.residual_centered_norm];
        Ok(Some(NullMoments::new(x.n(), deviation, pair_norms, row_norms)))
    }

    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        let summarize = |ctx: &ExecutionContext, block: &CenteredMatrix| {
            let CenteredMatrix { matrix, centering, diagonal_residuals, .. } = block;
            Ok(MatrixSummary::from_matrix(ctx, matrix, centering, 1.0, diagonal_residuals)?.into())
        };
        let [x, y] = self.blocks;
        let n = x.n();
        let is_parallel = ctx.prefers_thread_per_block(n);
        let cost_ns = if is_parallel { 2.0 * x.matrix.estimate_cost_ns(n * n) } else { 0.0 };
        Ok(ScoreModel {
            n,
            matrices: ctx.map_parallel(self.blocks, cost_ns, summarize)?,
            pair_weight: 1.0,
            row_weight: DiagonalForm::new([x, y]).slope,
            mean: (x.residual_sum * y.residual_sum).to_f64() * (n as f64 - 1.0)
                / (n as f64 * n as f64),
        })
    }
}

struct TwoBlockScorer<'p> {
    /// The fixed block, then the permuted one.
    blocks: [&'p CenteredMatrix<'p>; 2],
    layout: PermutationLayout,
    plan: TwoBlockPlan,
    /// Allocates nothing unless the plan uses it.
    tiled: TiledBackend<'p>,
    /// The coefficients of the permuted block's residuals in the diagonal part.
    diagonal_weights: Vec<f64>,
    /// The intercept of the diagonal part, and the error bound of the whole part.
    diagonal: ScoreEstimate,
}

impl Scorer for TwoBlockScorer<'_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let Self { blocks, layout, plan, tiled, diagonal_weights, diagonal } = self;
        let add_diagonal = |inner: ScoreEstimate, permutation: &[u32]| {
            let dot = dot_gathered(diagonal_weights, &blocks[1].diagonal_residuals, permutation);
            let score = inner.score + (dot + diagonal.score);
            ScoreEstimate { score, error_bound: inner.error_bound + diagonal.error_bound }
        };
        let index_count = (batch.len() * layout.fixed_rows.len()) as f64;
        let chunks: Vec<Vec<ScoreEstimate>> = match (*plan, as_univariate(*blocks)) {
            (TwoBlockPlan::Tiled, _) | (_, None) => {
                let inner = tiled.estimate_products(ctx, &layout.fixed_rows, batch)?;
                let chunk_len = batch.split_tasks().next().map_or(1, PermutationBatch::len);
                let tasks = batch.split_tasks().zip(inner.chunks(chunk_len));
                ctx.map_parallel(tasks, 0.4 * index_count, |_, (chunk, inner)| {
                    Ok(chunk.iter().zip(inner).map(|(y, &inner)| add_diagonal(inner, y)).collect())
                })?
            }
            (TwoBlockPlan::PrefixSumTree, Some(columns)) => {
                let init = || PrefixSumBackend::new(columns);
                let cost_ns = 5.0 * index_count;
                ctx.map_with_scratch(batch.split_tasks(), cost_ns, init, |ctx, backend, chunk| {
                    ctx.advance_progress(chunk.len() as f64 / batch.len() as f64);
                    let estimate = |y| {
                        let inner = backend.estimate_product(ctx, [&layout.fixed_rows, y])?;
                        Ok(add_diagonal(inner, y))
                    };
                    chunk.iter().map(estimate).collect()
                })?
            }
        };
        Ok(chunks.concat())
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        permutations: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let blocks = self.blocks;
        let cost_ns = blocks[0].matrix.estimate_cost_ns(permutations.len() * blocks[0].n().pow(2));
        ctx.map_parallel(permutations, cost_ns, |ctx, &permutation| {
            let rows = [&self.layout.fixed_rows[..], permutation];
            let cross = InnerProducts::new(ctx, blocks, rows)?.cross;
            Ok((cross + compute_diagonal_part(blocks, rows)).to_f64())
        })
    }

    fn is_exact_score_quadratic(&self) -> bool {
        self.plan == TwoBlockPlan::Tiled
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        permutation: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        let rows = self.layout.iter_block_rows(permutation);
        compute_contingency_key(ctx, self.blocks.into_iter().zip(rows))
    }
}

/// The error bound of an estimate of the diagonal part, for residuals that both scores share.
///
/// 1. By Cauchy-Schwarz the magnitudes of the part's terms sum to at most |e| |f|, the product of
///    the norms, under any permutation.
/// 2. The estimate rounds 1 - 2 / n (3 roundoffs at n = 3), its product with e (1), the dot product
///    (n), and two additions (2). The intercept takes fewer.
/// 3. The exact score rounds each product, (n - 2) / n and its result (3). That makes n + 9.
fn compute_diagonal_error_bound(blocks: [&CenteredMatrix; 2]) -> f64 {
    const FIXED_ROUNDINGS: f64 = 16.0;
    let norms = blocks.map(|block| block.residual_square_sum.to_f64().sqrt());
    (blocks[0].n() as f64 + FIXED_ROUNDINGS) * UNIT_ROUNDOFF * norms[0] * norms[1]
}

/// The contingency table of the blocks' distinct rows, each block in its given row order. `None` if
/// the cell indices overflow a `u64`.
pub(super) fn compute_contingency_key<'p>(
    ctx: &ExecutionContext,
    blocks: impl Iterator<Item = (&'p CenteredMatrix<'p>, &'p [u32])>,
) -> Result<Option<Vec<u64>>> {
    let mut cells = Vec::new();
    let mut cell_count = 1u64;
    for (block, rows) in blocks {
        let classes = block.matrix.source.get_row_classes(ctx)?;
        let class_count = classes.iter().max().map_or(1, |&max| u64::from(max) + 1);
        let Some(product) = cell_count.checked_mul(class_count) else { return Ok(None) };
        cell_count = product;
        cells.resize(rows.len(), 0);
        for (cell, &row) in cells.iter_mut().zip(rows) {
            *cell = *cell * class_count + u64::from(classes[row as usize]);
        }
    }
    Ok(Some(tabulate_counts(cells)))
}

/// Outliers in the same row of two blocks inflate a term by their product. Uses the two smallest
/// ratios only: a product of many moderate ratios would look like an outlier.
pub(super) fn compute_typical_to_max_ratio<'p>(
    ctx: &ExecutionContext,
    blocks: impl IntoIterator<Item = &'p CenteredMatrix<'p>>,
) -> Result<f64> {
    let ratios = blocks.into_iter().map(|block| block.matrix.compute_typical_to_max_ratio(ctx));
    let mut ratios = ratios.collect::<Result<Vec<_>>>()?;
    ratios.sort_unstable_by(f64::total_cmp);
    Ok(ratios[0] * ratios[1])
}
