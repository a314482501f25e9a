//! A pooled matrix's sums over each pair of groups, at full precision.

use std::ops::Range;
use std::sync::OnceLock;

use ndarray::Array2;

use super::contrast::{Contrast, GroupPairTable, MAX_GROUPS_IN_FULL_TABLE};
use super::submatrix::{EntryNorms, SubmatrixReader, add_columns};
use super::witness::{MaskedRowSums, RowSumsByGroup};
use crate::error::Result;
use crate::input::Partition;
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, compute_centered_norm, sum_compensated};
use crate::pairwise::{
    CenteredNorms, Matrix, RowSums, TileSpan, UCentering, count_tile_tasks, for_each_tile,
    pad_to_lanes,
};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// If U's sum of squares is below this fraction of the matrix's, it is computed in a separate pass.
const MIN_RESIDUAL_FRACTION: f64 = 1.0 / (1 << 16) as f64;

/// A pooled matrix with its block sums under the observed labels.
pub(crate) struct GroupSums<'m> {
    pub(super) matrix: &'m Matrix<'m>,
    pub(super) contrast: Contrast,
    pub(super) centering: UCentering,
    /// Over ordered pairs of distinct rows.
    pub block_sums: GroupPairTable,
    pub(super) max_abs_entry: f64,
    /// The sum of the squared off-diagonal entries.
    pub(super) squares: f64,
    pub(super) centered_norms: OnceLock<CenteredNorms>,
    /// For two groups, if requested.
    pub row_sums_by_group: Option<RowSumsByGroup>,
    pub(super) cached: Option<CachedReferenceSums>,
}

/// What [`GroupSums`] retains of a reference group whose pairs were summed in advance.
pub(super) struct CachedReferenceSums {
    pub reference_rows: Range<usize>,
    pub other_rows: Range<usize>,
    /// The row effects of the reference's matrix alone, and the norm of its U-centered part.
    pub row_effects: Vec<f64>,
    pub norm: f64,
    /// The relative error of converting its sums to the pooled matrix's unit.
    pub relative_error: f64,
}

/// One task's block sums for one labeling.
struct BlockSumAccumulator {
    /// The current row panel's sums with each group.
    panel: Vec<CompensatedLaneSums>,
    /// Over the pairs above the diagonal.
    upper: Array2<DoubleDouble>,
}

impl BlockSumAccumulator {
    fn new(k: usize) -> Self {
        Self { panel: vec![CompensatedLaneSums::default(); k], upper: Array2::default((k, k)) }
    }

    #[inline(always)]
    fn add_tile<S: Simd>(&mut self, simd: S, labels: &[u32], span: &TileSpan, tile: &[LaneArray]) {
        let columns = &labels[span.columns.clone()];
        if columns.iter().fold(true, |is_uniform, &label| is_uniform & (label == columns[0])) {
            add_columns(simd, tile, &mut self.panel[columns[0] as usize]);
        } else {
            for (column, &label) in tile.iter().zip(columns) {
                self.panel[label as usize].add_terms(simd, F64x16::load(simd, column));
            }
        }
        if span.columns.end == labels.len() {
            for (b, sum) in self.panel.iter_mut().map(std::mem::take).enumerate() {
                for (lane, &a) in labels[span.first_row..].iter().take(LANES).enumerate() {
                    self.upper[[a as usize, b]] += sum.get_lane(lane);
                }
            }
        }
    }

    fn merge_tasks<'b>(k: usize, tasks: impl Iterator<Item = &'b Self> + Clone) -> GroupPairTable {
        GroupPairTable::Full(Array2::from_shape_fn((k, k), |(a, b)| {
            let [a, b] = [a.min(b), a.max(b)];
            tasks.clone().map(|task| task.upper[[a, b]] + task.upper[[b, a]]).sum()
        }))
    }
}

/// Limits the tasks when each holds a large table or, for two groups, another sum for each row.
fn count_tasks(row_count: usize, group_count: usize) -> usize {
    let by_table_size = (1usize << 20).div_ceil(group_count * group_count).max(2);
    count_tile_tasks(row_count).min(if group_count == 2 { 20 } else { by_table_size })
}

impl<'m> GroupSums<'m> {
    pub fn estimate_bytes(row_count: usize, group_count: usize) -> usize {
        (group_count * group_count)
            .saturating_mul((count_tasks(row_count, group_count) + 8) * size_of::<DoubleDouble>())
            .saturating_add(RowSums::estimate_bytes(row_count))
    }

    /// The memory estimate for a contrast from [`Contrast::from_diagonal`].
    pub fn estimate_diagonal_bytes(row_count: usize, group_count: usize) -> usize {
        let table_len = if group_count > MAX_GROUPS_IN_FULL_TABLE { 1 } else { group_count };
        Self::estimate_bytes(row_count, table_len) + 16 * group_count * size_of::<DoubleDouble>()
    }

    /// With `needs_row_sums` and two groups, also computes each row's sum with each group.
    pub fn new(
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
        labels: &[u32],
        contrast: Contrast,
        needs_row_sums: bool,
    ) -> Result<Self> {
        let n = matrix.n();
        let k = contrast.sizes.len();
        if let GroupPairTable::Diagonal { .. } = contrast.weights {
            let pooled = Self::from_single_group(ctx, matrix)?;
            let block_sums = pooled.sum_within_groups(ctx, labels)?;
            return Ok(Self { block_sums, contrast, ..pooled });
        }
        let needs_row_sums = needs_row_sums && k == 2;
        // The smaller group is summed directly, as its sums would cancel in a difference.
        let smaller = usize::from(contrast.find_largest_group() == 0);
        let to_mask = |labels| pad_to_lanes(labels).map(|a: u32| f64::from(a as usize == smaller));
        let masks: Vec<LaneArray> =
            labels.chunks(LANES).filter(|_| needs_row_sums).map(to_mask).collect();
        let init = || {
            let masked = needs_row_sums.then(|| MaskedRowSums::new(n));
            (BlockSumAccumulator::new(k), RowSums::new(n), EntryNorms::default(), masked)
        };
        let views = [matrix.as_view()];
        let tasks = for_each_tile(ctx, &views, count_tasks(n, k), init, |state, span, tile| {
            let (blocks, rows, norms, masked) = state;
            vectorized!(ctx.simd_level, simd => {
                blocks.add_tile(simd, labels, span, tile);
                rows.add_tile(simd, span, tile);
                norms.add_tile(simd, tile);
                if let Some(masked) = masked {
                    masked.add_tile(simd, &masks, span, tile);
                }
            });
        })?;
        let totals = RowSums::merge_tasks(n, tasks.iter().map(|task| &task.1));
        let norms = EntryNorms::from_tasks(tasks.iter().map(|task| task.2));
        Ok(Self {
            matrix,
            contrast,
            row_sums_by_group: needs_row_sums.then(|| {
                let sums = MaskedRowSums::merge_tasks(n, tasks.iter().flat_map(|task| &task.3));
                RowSumsByGroup::from_totals(smaller, &sums, &totals)
            }),
            centering: UCentering::from_row_sums(totals),
            block_sums: BlockSumAccumulator::merge_tasks(k, tasks.iter().map(|task| &task.0)),
            max_abs_entry: norms.max_abs,
            squares: 2.0 * norms.squares.to_f64(),
            centered_norms: OnceLock::new(),
            cached: None,
        })
    }

    /// The sums with all rows in one group.
    pub(super) fn from_single_group(
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
    ) -> Result<Self> {
        let contrast = Contrast::new(&[matrix.n()], |_, _| DoubleDouble::default());
        Self::new(ctx, matrix, &vec![0; matrix.n()], contrast, false)
    }

    /// The same sums under another `contrast` of the same layout.
    pub(super) fn with_contrast(&self, contrast: Contrast) -> Self {
        Self {
            contrast,
            centering: self.centering.clone(),
            block_sums: self.block_sums.clone(),
            centered_norms: self.centered_norms.clone(),
            row_sums_by_group: None,
            cached: None,
            ..*self
        }
    }

    pub fn row_sums(&self) -> &[f64] {
        &self.centering.row_sums
    }

    pub(super) fn as_centered(&self) -> SubmatrixReader<'_> {
        SubmatrixReader { matrix: self.matrix, centering: Some(&self.centering) }
    }

    pub fn compute_centered_norms(&self, ctx: &ExecutionContext) -> Result<CenteredNorms> {
        if let Some(&norms) = self.centered_norms.get() {
            return Ok(norms);
        }
        let effects = &self.centering.row_effects;
        let explained =
            sum_compensated(effects.iter().zip(self.row_sums()).map(|(a, sum)| a * sum));
        let mut squares = self.squares - 2.0 * explained.to_f64();
        if squares < MIN_RESIDUAL_FRACTION * self.squares {
            squares = self.sum_centered_squares(ctx)?;
        }
        Ok(*self.centered_norms.get_or_init(|| CenteredNorms {
            row_effect_sum: sum_compensated(effects.iter().copied()).to_f64(),
            row_effect_norm: compute_centered_norm(effects),
            norm: squares.sqrt(),
        }))
    }

    /// U's sum of squares, from its entries. Those within a cached reference group are not read.
    ///
    /// There, U is the reference's U plus d[i] + d[j], where d is the difference of the two sets of
    /// row effects. The reference's U has zero row sums, so the squares of the two parts add.
    fn sum_centered_squares(&self, ctx: &ExecutionContext) -> Result<f64> {
        let reader = self.as_centered();
        let rows = &self.matrix.source.row_indices;
        let Some(cached) = &self.cached else {
            return Ok(2.0 * reader.sum_within(ctx, rows)?.norms.squares.to_f64());
        };
        let reference = &rows[cached.reference_rows.clone()];
        let others = &rows[cached.other_rows.clone()];
        let computed = reader.sum_within(ctx, others)?.norms.squares
            + reader.sum_between(ctx, others, reference)?.norms.squares;
        let pooled_effects = &self.centering.row_effects[cached.reference_rows.clone()];
        let (sum, squares) = (cached.row_effects.iter().zip(pooled_effects))
            .map(|(effect, pooled)| effect - pooled)
            .fold((0.0, 0.0), |(sum, squares), d| (sum + d, squares + d * d));
        let shift_squares = (reference.len() as f64 - 2.0) * squares + sum * sum;
        Ok(cached.norm * cached.norm + 2.0 * (shift_squares + computed.to_f64()))
    }

    /// The Frobenius norm of the matrix without its diagonal.
    pub fn compute_norm(&self) -> f64 {
        self.squares.sqrt()
    }

    pub fn compute_score(&self) -> f64 {
        self.contrast.score_block_sums(&self.block_sums)
    }

    /// A bound on the relative error of a block sum whose entries have one sign. The sum is
    /// compensated, so it adds one rounding to the entries' errors. One more is a safety margin.
    pub fn compute_relative_error(&self) -> f64 {
        let cached_error = self.cached.as_ref().map_or(0.0, |cached| cached.relative_error);
        self.matrix.relative_error + cached_error + 2.0 * UNIT_ROUNDOFF
    }

    /// An upper bound on each row's sum of magnitudes.
    pub(super) fn iter_row_magnitudes(&self) -> impl Iterator<Item = f64> {
        let signed =
            self.matrix.source.is_gram().then(|| self.max_abs_entry * self.matrix.n() as f64);
        self.row_sums().iter().map(move |sum| signed.unwrap_or(sum.abs()))
    }

    /// A bound on the score's error under any labeling, since a score that ties with the observed
    /// one may be a sum of much larger terms.
    ///
    /// 1. Weights and sums are double-doubles, so the score's error is at most
    ///    [`Self::compute_relative_error`] times the sum of |weight| |entry|.
    /// 2. The block of groups a and b lies within the rows of the smaller. Its magnitudes sum to at
    ///    most that many largest row magnitudes, and to at most its size times the largest entry.
    /// 3. The total is also at most the largest weight times the sum of all magnitudes.
    pub fn compute_error_bound(&self) -> f64 {
        let Contrast { sizes, weights } = &self.contrast;
        let mut cumulative: Vec<f64> = self.iter_row_magnitudes().collect();
        cumulative.sort_unstable_by(|a, b| b.total_cmp(a));
        (1..cumulative.len()).for_each(|i| cumulative[i] += cumulative[i - 1]);
        let total = cumulative[cumulative.len() - 1];
        let bound_block = |(a, b): (usize, usize)| {
            let by_entries = (sizes[a] * sizes[b]) as f64 * self.max_abs_entry;
            weights[[a, b]].to_f64().abs() * cumulative[sizes[a].min(sizes[b]) - 1].min(by_entries)
        };
        let by_blocks: f64 = match weights {
            GroupPairTable::Full(cells) => {
                cells.indexed_iter().map(|(pair, _)| bound_block(pair)).sum()
            }
            GroupPairTable::Diagonal { between, .. } => {
                let within: f64 = (0..sizes.len()).map(|a| bound_block((a, a))).sum();
                within + between.to_f64().abs() * total
            }
        };
        self.compute_relative_error() * by_blocks.min(self.contrast.find_max_weight() * total)
    }

    /// The block sums for a diagonal contrast, from the pairs within groups and the grand total.
    fn sum_within_groups(&self, ctx: &ExecutionContext, labels: &[u32]) -> Result<GroupPairTable> {
        let reader = SubmatrixReader::new(self.matrix);
        let sum_group =
            |members: &[u32]| Ok(reader.sum_within(ctx, members)?.total.mul_power_of_two(2.0));
        let within: Vec<DoubleDouble> =
            Partition::from_codes(labels).iter_classes().map(sum_group).collect::<Result<_>>()?;
        let between = self.block_sums.iter_cells().sum::<DoubleDouble>()
            - within.iter().copied().sum::<DoubleDouble>();
        Ok(GroupPairTable::Diagonal { within, between })
    }

    /// Two groups' block sums, from the rows of the smaller. The sum within the larger is the grand
    /// total minus the others, a difference that is accurate in double-double.
    fn sum_by_smaller_group(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<GroupPairTable> {
        let reader = SubmatrixReader::new(self.matrix);
        let larger = self.contrast.find_largest_group();
        let (larger_rows, smaller_rows): (Vec<u32>, Vec<u32>) =
            (0..labels.len() as u32).partition(|&row| labels[row as usize] as usize == larger);
        let within = reader.sum_within(ctx, &smaller_rows)?.total.mul_power_of_two(2.0);
        let between = reader.sum_between(ctx, &smaller_rows, &larger_rows)?.total;
        let mut sums = Array2::from_elem((2, 2), between);
        sums[[1 - larger; 2]] = within;
        sums[[larger; 2]] = self.block_sums.iter_cells().sum::<DoubleDouble>()
            - within
            - between.mul_power_of_two(2.0);
        Ok(GroupPairTable::Full(sums))
    }

    /// `compute_score` of the block sums under each of the `labelings`, which share each tile.
    pub(super) fn map_block_sums(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
        compute_score: impl Fn(&GroupPairTable) -> f64 + Sync,
    ) -> Result<Vec<f64>> {
        let n = self.matrix.n();
        let k = self.contrast.sizes.len();
        if let GroupPairTable::Diagonal { .. } = self.block_sums {
            return ctx.map_parallel(labelings, f64::INFINITY, |ctx, labels| {
                Ok(compute_score(&self.sum_within_groups(ctx, labels)?))
            });
        }
        let chunk_len = (4096 / (k * k)).clamp(1, 32);
        // The rows of a small group, for each labeling, are fewer entries than one shared pass.
        if let [a, b] = self.contrast.sizes[..]
            && 2 * a.min(b).next_multiple_of(LANES) * labelings.len().min(chunk_len) < n
        {
            let cost_ns = self.matrix.estimate_cost_ns(labelings.len() * a.min(b).max(LANES) * n);
            return ctx.map_parallel(labelings, cost_ns, |ctx, labels| {
                Ok(compute_score(&self.sum_by_smaller_group(ctx, labels)?))
            });
        }
        let views = [self.matrix.as_view()];
        let cost_ns = (labelings.len() * n * n) as f64 / 8.0;
        let chunks = ctx.map_parallel(labelings.chunks(chunk_len), cost_ns, |ctx, chunk| {
            let init = || chunk.iter().map(|_| BlockSumAccumulator::new(k)).collect::<Vec<_>>();
            let tasks =
                for_each_tile(ctx, &views, count_tasks(n, k), init, |blocks, span, tile| {
                    let blocks = blocks.iter_mut().zip(chunk);
                    vectorized!(ctx.simd_level, simd => for (blocks, labels) in blocks {
                        blocks.add_tile(simd, labels, span, tile);
                    });
                })?;
            let merge = |i| BlockSumAccumulator::merge_tasks(k, tasks.iter().map(|task| &task[i]));
            Ok((0..chunk.len()).map(|i: usize| compute_score(&merge(i))).collect::<Vec<_>>())
        })?;
        Ok(chunks.concat())
    }
}
