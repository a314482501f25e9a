//! The initial coloring of rows and layers, from invariants that are cheap relative to the test.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::partition::OrderedPartition;
use crate::error::Result;
use crate::numeric::hash_u64;
use crate::pairwise::{CenteredMatrix, TILE_COLUMNS};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// An anchor is a row in a singleton cell, whose distances to all rows are used as an invariant.
const MAX_ANCHORS: usize = 3;
/// The maximum number of tied rows whose cross products between layers are computed.
const MAX_PROBED_ROWS: usize = 2048;

pub(super) struct InitialColoring<'p> {
    pub sources: &'p [&'p CenteredMatrix<'p>],
    /// The factors that scale each layer's typical entry to 1.
    pub scales: Vec<f64>,
    pub layers: OrderedPartition,
    /// One representative of each set of rows that are equal in every layer.
    pub rows: OrderedPartition,
    /// The other rows of each such set, by representative.
    duplicates: HashMap<u32, Vec<u32>>,
    /// Each layer's classes of equal rows. Empty unless some rows are tied.
    classes: Vec<&'p [u32]>,
}

/// Hashes `color` to a weight in [1, 2), so that a weighted sum distinguishes colors.
fn hash_color(color: u32) -> f64 {
    f64::from_bits(1f64.to_bits() | hash_u64(color.into()) >> 12)
}

impl<'p> InitialColoring<'p> {
    pub fn new(
        ctx: &ExecutionContext,
        sources: &'p [&'p CenteredMatrix<'p>],
        block_count: usize,
    ) -> Result<Self> {
        let n = sources[0].n();
        let mut scales = Vec::new();
        let mut sums = Vec::new();
        for source in sources {
            let row_sums = &source.centering.row_sums;
            let diagonal = source.matrix.compute_diagonal();
            let total: f64 = row_sums.iter().chain(&diagonal).map(|sum| sum.abs()).sum();
            let scale = if total > f64::MIN_POSITIVE.sqrt() { (n * n) as f64 / total } else { 0.0 };
            // Unequal weights stop the diagonal from canceling the row sum in a centered matrix.
            let normalize =
                |(sum, entry): (f64, f64)| (sum + hash_color(0) * entry) * (scale / n as f64);
            sums.push(row_sums.iter().copied().zip(diagonal).map(normalize).collect::<Vec<f64>>());
            scales.push(scale);
        }
        let mut coloring = Self {
            sources,
            scales,
            layers: OrderedPartition::new(sources.len(), block_count),
            rows: OrderedPartition::new(n, n),
            duplicates: HashMap::new(),
            classes: Vec::new(),
        };
        let sum_squares = |layer: u32| sums[layer as usize].iter().map(|sum| sum * sum).sum();
        coloring.layers.split_by_value(sum_squares);
        coloring.refine_cells(ctx, &sums)?;
        if !coloring.rows.is_discrete() {
            coloring.merge_duplicates(ctx)?;
            coloring.refine_cells(ctx, &sums)?;
        }
        coloring.refine_remaining_ties(ctx, &sums)?;
        Ok(coloring)
    }

    /// Splits rows and layers by the invariant `values[layer][row]`, until neither splits.
    fn refine_cells(&mut self, ctx: &ExecutionContext, values: &[Vec<f64>]) -> Result<()> {
        loop {
            for cell in self.layers.iter_cells() {
                ctx.check_cancelled()?;
                // Tied layers have no order yet, so only symmetric functions of them are invariant.
                let layers = &self.layers.order[cell];
                for power in 1..=layers.len().min(3) as i32 {
                    let get_power =
                        |layer: u32, row: u32| values[layer as usize][row as usize].powi(power);
                    self.rows.split_by_value(|row| layers.iter().map(|&k| get_power(k, row)).sum());
                }
            }
            if self.layers.is_discrete() {
                return Ok(());
            }
            let colors = self.rows.compute_colors(values[0].len());
            let sum_weighted = |layer: u32| {
                let term = |row: usize| hash_color(colors[row]) * values[layer as usize][row];
                self.rows.order.iter().map(|&row| term(row as usize)).sum()
            };
            if !self.layers.split_by_value(sum_weighted) {
                return Ok(());
            }
        }
    }

    fn compare_rows(&self, layers: &[u32], i: u32, j: u32) -> Ordering {
        let classes =
            |row: u32| layers.iter().map(move |&layer| self.classes[layer as usize][row as usize]);
        classes(i).cmp(classes(j))
    }

    fn merge_duplicates(&mut self, ctx: &ExecutionContext) -> Result<()> {
        let classes = self.sources.iter().map(|source| source.matrix.source.get_row_classes(ctx));
        self.classes = classes.collect::<Result<_>>()?;
        let mut distinct = OrderedPartition::new(0, 0);
        for (step, cell) in self.rows.iter_cells().enumerate() {
            ctx.check_cancelled_every(1024, step)?;
            if cell.len() == 1 {
                distinct.order.push(self.rows.order[cell.start]);
                continue;
            }
            let start = distinct.order.len();
            let mut members = self.rows.order[cell].to_vec();
            members.sort_unstable();
            let compare = |&i: &u32, &j: &u32| self.compare_rows(&self.layers.order, i, j);
            members.sort_by(compare);
            let sets: Vec<_> = members.chunk_by(|i, j| compare(i, j).is_eq()).collect();
            distinct.order.extend(sets.iter().map(|set| set[0]));
            distinct.tied.extend((sets.len() > 1).then_some(start..start + sets.len()));
            let repeated = sets.iter().filter(|set| set.len() > 1);
            self.duplicates.extend(repeated.map(|set| (set[0], set[1..].to_vec())));
        }
        self.rows = distinct;
        self.rows.split_by_key(|row| self.duplicates.get(&row).map_or(0, Vec::len) as u64);
        Ok(())
    }

    /// Applies more expensive invariants to the cells that are still tied.
    fn refine_remaining_ties(&mut self, ctx: &ExecutionContext, sums: &[Vec<f64>]) -> Result<()> {
        let n = self.sources[0].n();
        let mut anchors = Vec::new();
        let mut probed_count = 0;
        let mut probed_end = 0;
        while !(self.rows.is_discrete() && self.layers.is_discrete()) {
            // Once rows are ordered, layers that agree on all anchors are treated as duplicates.
            let max_anchors =
                if self.rows.is_discrete() { (MAX_ANCHORS + 1).max(4096 / n) } else { MAX_ANCHORS };
            let singletons = self.rows.iter_cells().filter(|cell| cell.len() == 1);
            let anchor = (singletons.map(|cell| self.rows.order[cell.start]))
                .take_while(|_| anchors.len() < max_anchors)
                .find(|row| !anchors.contains(row));
            let values = if let Some(anchor) = anchor {
                anchors.push(anchor);
                self.read_row(ctx, anchor)?
            } else {
                let mut rows = Vec::new();
                let unprobed = self.rows.tied.iter().filter(|cell| cell.start >= probed_end);
                for cell in unprobed.filter(|cell| cell.len() <= MAX_PROBED_ROWS) {
                    if rows.len() + cell.len() > probed_count.max(LANES) && !rows.is_empty() {
                        break;
                    }
                    rows.extend(&self.rows.order[cell.clone()]);
                }
                let Some(&last) = rows.last().filter(|_| probed_count < MAX_PROBED_ROWS) else {
                    break;
                };
                let last_index = self.rows.order.iter().position(|&row| row == last);
                probed_end = last_index.map_or(n, |index| index + 1);
                probed_count += rows.len();
                self.compute_cross_products(ctx, &rows)?
            };
            self.refine_cells(ctx, &values)?;
            self.refine_cells(ctx, sums)?;
        }
        Ok(())
    }

    /// The scaled entries of `row` in every layer.
    fn read_row(&self, ctx: &ExecutionContext, row: u32) -> Result<Vec<Vec<f64>>> {
        let mut tile = AlignedBuffer::new_zeroed(TILE_COLUMNS)?;
        let read_layer = |(source, scale): (&&CenteredMatrix, &f64)| {
            let mut reader = source.matrix.create_reader()?;
            let mut values = Vec::with_capacity(source.n());
            reader.set_rows(&[row]);
            reader.scan_columns(ctx, &source.matrix.source.row_indices, &mut tile, |_, tile| {
                values.extend(tile.iter().map(|column| column[0] * scale))
            })?;
            Ok(values)
        };
        self.sources.iter().zip(&self.scales).map(read_layer).collect()
    }

    /// For each layer and each of `rows`, the mean of its entries times a weighted sum of all
    /// layers' entries. This includes the sums of squares and the cross products of blocks.
    fn compute_cross_products(
        &self,
        ctx: &ExecutionContext,
        rows: &[u32],
    ) -> Result<Vec<Vec<f64>>> {
        let all_rows = &self.sources[0].matrix.source.row_indices;
        let layer_count = self.sources.len();
        let colors = self.layers.compute_colors(layer_count).into_iter().map(hash_color);
        let weights: Vec<f64> =
            colors.zip(&self.scales).map(|(hash, scale)| hash * scale).collect();
        let entry_count = rows.len() * all_rows.len();
        let cost_ns =
            self.sources.iter().map(|source| source.matrix.estimate_cost_ns(entry_count)).sum();
        let panels = ctx.map_parallel(rows.chunks(LANES), cost_ns, |ctx, rows| {
            let readers = self.sources.iter().map(|source| source.matrix.create_reader());
            let mut readers = readers.collect::<Result<Vec<_>>>()?;
            readers.iter_mut().for_each(|reader| reader.set_rows(rows));
            let mut tiles = AlignedBuffer::new_zeroed(layer_count * TILE_COLUMNS)?;
            let mut sums = vec![[0.0; LANES]; layer_count];
            for (step, columns) in all_rows.chunks(TILE_COLUMNS).enumerate() {
                ctx.check_cancelled_every(64, step)?;
                for (reader, tile) in readers.iter().zip(tiles.chunks_exact_mut(TILE_COLUMNS)) {
                    reader.fill_tile(columns, tile);
                }
                vectorized!(ctx.simd_level, simd => for j in 0..columns.len() {
                    add_cross_products(simd, &tiles[j..], &weights, &mut sums);
                });
            }
            Ok(sums)
        })?;
        let mut values = vec![vec![0.0; all_rows.len()]; layer_count];
        for (layer, values) in values.iter_mut().enumerate() {
            for (k, &row) in rows.iter().enumerate() {
                values[row as usize] = panels[k / LANES][layer][k % LANES] * self.scales[layer]
                    / all_rows.len() as f64;
            }
        }
        Ok(values)
    }

    /// The layers and the rows, cell by cell, with ties broken by coordinates. Reordering the
    /// data's rows or blocks does not change this order, but rotating them may.
    pub fn sort_by_coordinates(&self) -> (Vec<u32>, Vec<u32>) {
        let mut layers = self.layers.order.clone();
        let mut rows = self.rows.order.clone();
        let colors = self.rows.compute_colors(self.sources[0].n());
        let hash_layer = |layer: &u32| {
            let points = self.sources[*layer as usize].matrix.source.points();
            let hash_row = |row: u32| {
                let values = points.map_or(&[][..], |points| points.get_row(row));
                let bits = values.iter().map(|value| (value + 0.0).to_bits());
                bits.fold(colors[row as usize].into(), |hash, bits| hash_u64(hash ^ bits))
            };
            self.rows.order.iter().fold(0u64, |sum, &row| sum.wrapping_add(hash_row(row)))
        };
        for cell in &self.layers.tied {
            layers[cell.clone()].sort_by_cached_key(hash_layer);
        }
        for cell in &self.rows.tied {
            rows[cell.clone()].sort_by(|&i, &j| self.compare_rows(&layers, i, j));
        }
        (layers, rows)
    }

    /// All rows in order, each followed by its duplicates.
    pub fn expand_duplicates(&self) -> Vec<u32> {
        if self.duplicates.is_empty() {
            return self.rows.order.clone();
        }
        let get_duplicates = |row| self.duplicates.get(row).into_iter().flatten();
        let rows = self.rows.order.iter();
        rows.flat_map(|row| std::iter::once(row).chain(get_duplicates(row))).copied().collect()
    }
}

/// Adds to `sums` the first column of each layer's tile times the weighted sum of those columns.
#[inline(always)]
fn add_cross_products<S: Simd>(
    simd: S,
    tiles: &[LaneArray],
    weights: &[f64],
    sums: &mut [LaneArray],
) {
    let mut weighted_sum = F64x16::splat(simd, 0.0);
    for (layer, &weight) in weights.iter().enumerate() {
        weighted_sum = weighted_sum + F64x16::load(simd, &tiles[layer * TILE_COLUMNS]) * weight;
    }
    for (layer, sum) in sums.iter_mut().enumerate() {
        let entries = F64x16::load(simd, &tiles[layer * TILE_COLUMNS]);
        *sum = entries.mul_add(weighted_sum, F64x16::load(simd, sum)).to_array();
    }
}
