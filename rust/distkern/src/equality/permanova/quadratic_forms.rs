//! Scoring resamples by design forms.
//!
//! A form's matrix is a weighted sum of v v' over a few unit vectors v, plus a diagonal. So its
//! score is -2 sum(weight v' R v), for the residual distances R and the permuted vectors, plus a
//! term that is linear in the rows. Over all resamples that is one matrix product, which is faster
//! than permuting a matrix if there are few vectors.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::traits::RealField;
use faer::{Accum, MatMut, MatRef, Par};

use super::projection::DesignForm;
use crate::backend::TwoBlockProduct;
use crate::cost_model;
use crate::error::Result;
use crate::inference::{NullMoments, PermutationStatistic, ScoreEstimate, ScoreModel, Scorer};
use crate::numeric::{F32_ROUNDOFF, UNIT_ROUNDOFF, dot, dot_gathered};
use crate::pairwise::TileReader;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The side length of the square blocks into which R is partitioned.
const BLOCK_SIZE: usize = 256;
/// The number of vectors multiplied by a block at a time, so that the product stays in cache.
const PANEL_WIDTH: usize = 192;
const MAX_TASKS: usize = 64;
/// The first estimate omits trailing vectors whose total contribution is below this many null
/// standard deviations. In a nearly balanced design, that is half of the vectors.
const MAX_TRUNCATION_ERROR: f64 = 0.03;

/// Gives a form's product with the residual distances, and a bound on the product of their norms.
type PairSource<'s> =
    dyn Fn(&ExecutionContext, usize) -> Result<(&'s TwoBlockProduct<'s>, f64)> + Sync + 's;

/// Four times the smaller of one or two forms, or the larger if the data's ratio is negative.
pub(super) struct FormScore<'s> {
    forms: &'s [DesignForm],
    get_pair: &'s PairSource<'s>,
    takes_max: bool,
    /// The product of the form that determines the observed score.
    pub active_pair: &'s TwoBlockProduct<'s>,
    norm_product: f64,
    pub observed: f64,
}

trait FloatPrecision: RealField + bytemuck::Pod + Into<f64> {
    const UNIT_ROUNDOFF: f64;
    fn round_from(value: f64) -> Self;
}

impl FloatPrecision for f32 {
    const UNIT_ROUNDOFF: f64 = F32_ROUNDOFF;
    fn round_from(value: f64) -> Self {
        value as f32
    }
}

impl FloatPrecision for f64 {
    const UNIT_ROUNDOFF: f64 = UNIT_ROUNDOFF;
    fn round_from(value: f64) -> Self {
        value
    }
}

impl<'s> FormScore<'s> {
    pub fn new(
        ctx: &ExecutionContext,
        forms: &'s [DesignForm],
        get_pair: &'s PairSource<'s>,
        active: usize,
        takes_max: bool,
    ) -> Result<Self> {
        let (active_pair, norm_product) = get_pair(ctx, active)?;
        let observed = active_pair.sum + 4.0 * forms[active].offset;
        Ok(Self { forms, get_pair, takes_max, active_pair, norm_product, observed })
    }

    fn select_extreme(&self, a: f64, b: f64) -> f64 {
        if self.takes_max { a.max(b) } else { a.min(b) }
    }

    /// The estimate of one resample's score, from each form's estimates without their offsets.
    fn combine_estimates(&self, by_form: &[Vec<ScoreEstimate>], index: usize) -> ScoreEstimate {
        let [low, score, high] = [-1.0, 0.0, 1.0].map(|side| {
            let bounds = self.forms.iter().zip(by_form).map(|(form, estimates)| {
                estimates[index].score + side * estimates[index].error_bound + 4.0 * form.offset
            });
            bounds.reduce(|a, b| self.select_extreme(a, b)).unwrap_or(f64::NAN)
        });
        let error = (score - low).max(high - score);
        let rounding_error = 4.0 * UNIT_ROUNDOFF * (score.abs() + error + self.observed.abs());
        ScoreEstimate { score, error_bound: error + rounding_error }
    }

    /// The scorer that permutes form `k` as a matrix.
    fn build_matrix_scorer(
        &self,
        ctx: &ExecutionContext,
        k: usize,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + 's>> {
        (self.get_pair)(ctx, k)?.0.create_scorer(ctx, layout)
    }
}

impl PermutationStatistic for FormScore<'_> {
    fn create_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        let form = &self.forms[0];
        let row_count = layout.fixed_rows.len();
        // The null's standard deviation is about sqrt(2) / n times the product of the norms.
        let max_norm =
            MAX_TRUNCATION_ERROR * form.compute_trailing_norm(0) * 1.4 / row_count as f64;
        let is_within_tolerance = |&count: &usize| {
            !form.diagonal.is_empty() && form.compute_trailing_norm(count) <= max_norm
        };
        let leading_count =
            (1..form.vectors.len()).find(is_within_tolerance).unwrap_or(form.vectors.len());
        let uses_product = leading_count
            <= self.forms.len() * cost_model::compute_max_quadratic_forms(row_count)
            && layout.block_order[0] == 0;
        let matrix_scorers = (0..self.forms.len())
            .filter(|_| !uses_product)
            .map(|k| self.build_matrix_scorer(ctx, k, layout))
            .collect::<Result<_>>()?;
        let layout = layout.clone();
        Ok(Box::new(FormScorer { score: self, layout, leading_count, matrix_scorers }))
    }

    /// Ignoring the other form can only raise p.
    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        let mut approximation = self.active_pair.fit_approximation(ctx)?;
        approximation.mean += self.observed - self.active_pair.sum;
        Ok(approximation)
    }

    fn compute_null_moments(
        &self,
        ctx: &ExecutionContext,
        _observed: f64,
    ) -> Result<Option<NullMoments>> {
        self.active_pair.compute_null_moments(ctx, self.active_pair.sum)
    }

    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        self.active_pair.compute_typical_to_max_ratio(ctx)
    }
}

struct FormScorer<'r, 's> {
    score: &'r FormScore<'s>,
    layout: PermutationLayout,
    /// The vectors of the first form that the first estimate uses.
    leading_count: usize,
    /// One for each form, or none if the matrix product is faster.
    matrix_scorers: Vec<Box<dyn Scorer + 's>>,
}

impl Scorer for FormScorer<'_, '_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        resamples: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let by_form = if self.matrix_scorers.is_empty() {
            self.estimate_by_product(ctx, &resamples.iter().collect::<Vec<_>>())?
        } else {
            let ctx = &ctx.split_progress(self.matrix_scorers.len());
            let scorers = self.matrix_scorers.iter_mut();
            scorers.map(|scorer| scorer.estimate_scores(ctx, resamples)).collect::<Result<_>>()?
        };
        Ok((0..resamples.len()).map(|i| self.score.combine_estimates(&by_form, i)).collect())
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        resamples: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let mut scores = vec![f64::NAN; resamples.len()];
        for (k, form) in self.score.forms.iter().enumerate() {
            let scorer = self.score.build_matrix_scorer(ctx, k, &self.layout)?;
            let sums = scorer.compute_exact_scores(ctx, resamples)?;
            for (score, sum) in scores.iter_mut().zip(sums) {
                *score = self.score.select_extreme(*score, sum + 4.0 * form.offset);
            }
        }
        Ok(scores)
    }

    /// Rows that are interchangeable in the first form are so in the design, and so in the second.
    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        permutation: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        self.score.build_matrix_scorer(ctx, 0, &self.layout)?.compute_cache_key(ctx, permutation)
    }
}

impl FormScorer<'_, '_> {
    /// Estimates in `f32` on the leading vectors, then in `f64` on all vectors for resamples whose
    /// error bound contains the observed score. Those need one pass over R in total, whereas exact
    /// scores need one each.
    fn estimate_by_product(
        &self,
        ctx: &ExecutionContext,
        resamples: &[&[u32]],
    ) -> Result<Vec<Vec<ScoreEstimate>>> {
        let FormScore { forms, observed, .. } = *self.score;
        let leading = &forms[0].vectors[..self.leading_count];
        let mut by_form = self.estimate_forms::<f32>(ctx, forms, leading, resamples)?;
        let is_near = |estimate: ScoreEstimate, offset: f64| {
            (estimate.score + offset - observed).abs() <= 1.25 * estimate.error_bound
        };
        for (k, form) in forms.iter().enumerate() {
            let is_undecided = |&index: &usize| {
                is_near(self.score.combine_estimates(&by_form, index), 0.0)
                    && is_near(by_form[k][index], 4.0 * form.offset)
            };
            let undecided: Vec<usize> = (0..resamples.len()).filter(is_undecided).collect();
            let selected: Vec<_> = undecided.iter().map(|&index| resamples[index]).collect();
            let ctx = &ctx.without_progress();
            let refined =
                self.estimate_forms::<f64>(ctx, &forms[k..=k], &form.vectors, &selected)?;
            for (&index, &estimate) in undecided.iter().zip(&refined[0]) {
                by_form[k][index] = estimate;
            }
        }
        Ok(by_form)
    }

    /// Estimates each of `forms` from the quadratic forms of `vectors`. M is R minus its row
    /// effects, to which the vectors are orthogonal. The error bound:
    ///
    /// 1. A term of v' M v is rounded in its entry, its two factors, its product and at most
    ///    `BLOCK_SIZE` - 1 additions. At most `BLOCK_SIZE` + 3 more follow in `f64` within a
    ///    block, and then one for each block. By Cauchy-Schwarz the terms' magnitudes add up to
    ///    at most |M|.
    /// 2. The part of a form outside the vectors' span adds at most twice its norm times |M|.
    /// 3. The diagonal's dot product is off by n roundoffs of the product of its factors' norms.
    /// 4. The exact score differs from that of true unit vectors with sum zero by a few dozen
    ///    roundoffs of the product of the norms: see the bound in `two_block.rs`, and a squared
    ///    distance's one rounding for each vector. That is far above any underflow, as entries
    ///    reach about 1.
    fn estimate_forms<T: FloatPrecision>(
        &self,
        ctx: &ExecutionContext,
        forms: &[DesignForm],
        vectors: &[Vec<f64>],
        resamples: &[&[u32]],
    ) -> Result<Vec<Vec<ScoreEstimate>>> {
        let n = self.layout.fixed_rows.len();
        let bytes = vectors.len() * (n * size_of::<T>() + MAX_TASKS * size_of::<f64>());
        let batch_size = (ctx.limit_to_available(resamples.len() * bytes, 2) / bytes).max(1);
        let double_roundings = (BLOCK_SIZE + 3 + n.div_ceil(BLOCK_SIZE).pow(2)) as f64;
        let relative_error =
            (BLOCK_SIZE + 4) as f64 * T::UNIT_ROUNDOFF + double_roundings * UNIT_ROUNDOFF;
        let form_count = self.score.forms.len() as f64;
        let diagonal = self.compute_centered_diagonal();
        let diagonal_squares = dot(&diagonal, &diagonal);
        let mut by_form = vec![Vec::new(); forms.len()];
        for batch in resamples.chunks(batch_size) {
            let _memory = ctx.reserve_bytes(batch.len() * bytes)?;
            let mut permuted = AlignedBuffer::<T>::new_zeroed(batch.len() * vectors.len() * n)?;
            let cost_ns = permuted.len() as f64;
            let tasks = permuted.chunks_mut(vectors.len() * n).zip(batch);
            let linear_terms = ctx.map_parallel(tasks, cost_ns, |_, (outputs, permutation)| {
                for (output, vector) in outputs.chunks_mut(n).zip(vectors) {
                    let values = permutation.iter().map(|&row| T::round_from(vector[row as usize]));
                    output.iter_mut().zip(values).for_each(|(output, value)| *output = value);
                }
                let get_term = |form: &DesignForm| match form.diagonal[..] {
                    [] => 0.0,
                    _ => dot_gathered(&diagonal, &form.diagonal, permutation),
                };
                Ok(forms.iter().map(get_term).collect::<Vec<_>>())
            })?;
            let fraction = batch.len() as f64 / resamples.len() as f64;
            let (values, norm) = self.compute_quadratic_forms(ctx, &permuted, fraction)?;
            for (k, form) in forms.iter().enumerate() {
                let (weights, remainder) = form.project_onto(vectors);
                let weight_sum: f64 = weights.iter().map(|weight| weight.abs()).sum();
                let linear_norm = (diagonal_squares * dot(&form.diagonal, &form.diagonal)).sqrt();
                let error_bound = 2.0 * (weight_sum * relative_error + remainder) * norm
                    + 2.0 * n as f64 * UNIT_ROUNDOFF * linear_norm
                    + 256.0 * form_count * UNIT_ROUNDOFF * self.score.norm_product;
                for (values, linear) in values.chunks(vectors.len()).zip(&linear_terms) {
                    let score = -2.0 * (dot(values, &weights) + linear[k]);
                    by_form[k].push(ScoreEstimate { score, error_bound });
                }
            }
        }
        Ok(by_form)
    }

    /// The diagonal of the doubly centered R, in the order of the fixed rows.
    fn compute_centered_diagonal(&self) -> Vec<f64> {
        let residuals = self.score.active_pair.blocks[0];
        let n = residuals.n() as f64;
        let common = residuals.residual_sum.to_f64() / (n * n);
        let get_entry =
            |&row: &u32| (1.0 - 2.0 / n) * residuals.diagonal_residuals[row as usize] + common;
        self.layout.fixed_rows.iter().map(get_entry).collect()
    }

    /// Returns v' M v for each vector in `permuted`, and the norm of M. Advances progress by
    /// `fraction`.
    fn compute_quadratic_forms<T: FloatPrecision>(
        &self,
        ctx: &ExecutionContext,
        permuted: &[T],
        fraction: f64,
    ) -> Result<(Vec<f64>, f64)> {
        let n = self.layout.fixed_rows.len();
        let matrix = &self.score.active_pair.blocks[0].matrix;
        let count = permuted.len() / n;
        let block_range = |first: usize| first..n.min(first + BLOCK_SIZE);
        let vectors_matrix = MatRef::from_column_major_slice(permuted, n, count);
        let starts_from = |first: usize| (first..n).step_by(BLOCK_SIZE);
        let origins: Vec<_> =
            starts_from(0).flat_map(|i| starts_from(i).map(move |j| (i, j))).collect();
        let cost_ns = matrix.estimate_cost_ns(n * n / 2) + 0.005 * (n * n) as f64 * count as f64;
        let buffer_len = BLOCK_SIZE * (BLOCK_SIZE + PANEL_WIDTH);
        let _scratch = ctx.reserve_bytes(ctx.worker_count() * buffer_len * size_of::<T>())?;
        let allocate = || {
            let reader = matrix.create_reader()?;
            let tile = AlignedBuffer::new_zeroed(BLOCK_SIZE)?;
            Ok((reader, tile, AlignedBuffer::<T>::new_zeroed(buffer_len)?))
        };
        let tasks = origins.chunks(origins.len().div_ceil(MAX_TASKS));
        let parts =
            ctx.map_with_scratch(tasks, cost_ns, allocate, |ctx, (reader, tile, buffer), task| {
                let mut sums = vec![0.0; count];
                let mut squares = 0.0;
                let (entries, images) = buffer.split_at_mut(BLOCK_SIZE * BLOCK_SIZE);
                for &(i, j) in task {
                    // An off-diagonal block also counts for its transpose.
                    let rows = block_range(i);
                    let columns = block_range(j);
                    let multiplicity = if i == j { 1.0 } else { 2.0 };
                    squares += multiplicity
                        * self.fill_block(ctx, reader, tile, [&rows, &columns], entries);
                    let block = MatRef::from_column_major_slice(entries, BLOCK_SIZE, BLOCK_SIZE);
                    let block = block.get(..rows.len(), ..columns.len());
                    let panels = sums.chunks_mut(PANEL_WIDTH);
                    for (first, sums) in (0..).step_by(PANEL_WIDTH).zip(panels) {
                        ctx.check_cancelled()?;
                        let images = &mut images[..rows.len() * sums.len()];
                        let out =
                            MatMut::from_column_major_slice_mut(images, rows.len(), sums.len());
                        let right = vectors_matrix.get(columns.clone(), first..first + sums.len());
                        matmul(out, Accum::Replace, block, right, T::round_from(1.0), Par::Seq);
                        let vector_pairs =
                            images.chunks(rows.len()).zip(permuted[first * n..].chunks(n));
                        vectorized!(ctx.simd_level, _simd => {
                            for (sum, (image, vector)) in sums.iter_mut().zip(vector_pairs) {
                                *sum += multiplicity * dot_in_f64(image, &vector[rows.clone()]);
                            }
                        });
                    }
                }
                ctx.advance_progress(fraction * task.len() as f64 / origins.len() as f64);
                Ok((sums, squares))
            })?;
        let forms = (0..count).map(|k| parts.iter().map(|(sums, _)| sums[k]).sum()).collect();
        Ok((forms, parts.iter().map(|(_, squares)| squares).sum::<f64>().sqrt()))
    }

    /// Writes a block of M in column-major order, and returns its sum of squares.
    fn fill_block<T: FloatPrecision>(
        &self,
        ctx: &ExecutionContext,
        reader: &mut TileReader,
        tile: &mut [LaneArray],
        [rows, columns]: [&Range<usize>; 2],
        entries: &mut [T],
    ) -> f64 {
        let row_effects = &self.score.active_pair.blocks[0].centering.row_effects;
        let columns = &self.layout.fixed_rows[columns.clone()];
        let mut squares = [0.0; LANES];
        let panels = self.layout.fixed_rows[rows.clone()].chunks(LANES);
        for (first, panel) in (0..).step_by(LANES).zip(panels) {
            reader.set_rows(panel);
            reader.fill_tile(columns, tile);
            // As in the reader, the last row repeats. That can only raise the sum of squares.
            let panel_effects: LaneArray =
                std::array::from_fn(|k| row_effects[panel[k.min(panel.len() - 1)] as usize]);
            vectorized!(ctx.simd_level, _simd => {
                for ((lanes, &column), out) in tile.iter().zip(columns).zip(entries.chunks_mut(BLOCK_SIZE)) {
                    let column_effect = row_effects[column as usize];
                    let out = &mut out[first..first + LANES];
                    for lane in 0..LANES {
                        let entry = lanes[lane] - (panel_effects[lane] + column_effect);
                        squares[lane] += entry * entry;
                        out[lane] = T::round_from(entry);
                    }
                }
            });
        }
        squares.iter().sum()
    }
}

#[inline(always)]
fn dot_in_f64<T: FloatPrecision>(a: &[T], b: &[T]) -> f64 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane].into() * b[lane].into();
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| a.into() * b.into());
    sums.into_iter().chain(rest).sum()
}

#[cfg(test)]
mod tests {
    use super::super::projection::{DesignBasis, ResidualCoordinates};
    use super::*;
    use crate::backend::test_support::{InputKind, check_error_bounds};
    use crate::input::VariableColumn;

    #[test]
    fn estimates_are_within_bound() {
        check_error_bounds("quadratic forms", &[7, 40, 275], &[InputKind::Univariate], |case| {
            let ctx = case.ctx;
            let n = case.n;
            let mut basis = DesignBasis::default();
            let values = (0..n).map(|i| (i as f64).sin()).collect();
            basis.add_column(ctx, &VariableColumn::Numbers(values))?;
            // One group is a single row.
            let codes = (0..n as u32).map(|i| if i == 3 { 2 } else { i % 2 }).collect();
            basis.add_column(ctx, &VariableColumn::Labels { codes, class_count: 3 })?;
            let matrix = case.build_matrix(0)?;
            let covariates = &basis.vectors[..1];
            let coordinates =
                ResidualCoordinates::new(covariates, &matrix.multiply_vectors(ctx, covariates)?);
            let (residuals, residual_norm) = coordinates.build_matrix(ctx, &matrix, n as f64)?;
            let diagonal = (0..n).map(|i| 0.1 * (i as f64).cos()).collect();
            let forms = [
                DesignForm::with_residual_weights(ctx, &basis, &[0.3, 1.0, 1.0], diagonal)?,
                DesignForm::new(basis.vectors.clone(), vec![0.1, 0.8, 0.8], Vec::new(), 1e-3),
            ];
            let designs = [forms[0].build_matrix(ctx)?, forms[1].build_matrix(ctx)?];
            let pairs = [
                TwoBlockProduct::new(ctx, [&residuals, &designs[0].0])?,
                TwoBlockProduct::new(ctx, [&residuals, &designs[1].0])?,
            ];
            let get_pair =
                |_: &ExecutionContext, k: usize| Ok((&pairs[k], residual_norm * designs[k].1));
            let layout = PermutationLayout { block_order: vec![0, 1], ..case.sample_layout(2) };
            for (form_count, leading_count) in [(1, forms[0].vectors.len()), (2, 3)] {
                let score = &FormScore::new(ctx, &forms[..form_count], &get_pair, 0, false)?;
                let layout = layout.clone();
                let permutations = case.sample_permutations(&layout);
                let mut scorer =
                    FormScorer { score, layout, leading_count, matrix_scorers: vec![] };
                case.assert_estimates_within_bounds(&mut scorer, &permutations)?;
            }
            Ok(())
        });
    }
}
