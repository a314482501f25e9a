//! One of a bilinear form's two matrices, and its wrapped diagonals as signals.

use std::borrow::Cow;

use ndarray::Array2;

use crate::error::Result;
use crate::pairwise::{DiagonalReader, Matrix, WINDOW, gather_wrapped};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// A symmetric matrix, indexed by items that are rows or labels.
pub(crate) enum ShiftOperand<'m> {
    /// A matrix minus these row effects.
    Rows(&'m Matrix<'m>, Cow<'m, [f64]>),
    /// A weight for each pair of labels.
    Labels(Array2<f64>),
    /// The same, with one weight `between` any two different labels.
    DiagonalLabels { within: Vec<f64>, between: f64 },
}

/// An operand with its items in one order. The variants are those of [`ShiftOperand`], with their
/// vectors indexed by position and extended circularly.
enum OperandEntries<'s> {
    Rows(Box<DiagonalReader<'s>>),
    Labels { labels: Vec<u32>, weights: &'s Array2<f64> },
    DiagonalLabels { labels: Vec<f64>, within: Vec<f64>, between: f64 },
}

pub(super) struct PermutedOperand<'s> {
    row_count: usize,
    source: OperandEntries<'s>,
}

impl ShiftOperand<'_> {
    /// The memory of one [`PermutedOperand`].
    pub(super) fn estimate_bytes(&self, row_count: usize) -> usize {
        match self {
            Self::Rows(matrix, _) => DiagonalReader::estimate_bytes(matrix),
            _ => 2 * (row_count + WINDOW) * size_of::<f64>(),
        }
    }

    /// The operand in each of the `orders`. Subtracts the size of any caches from `cache_bytes`.
    pub(super) fn apply_orders(
        &self,
        ctx: &ExecutionContext,
        orders: &[&[u32]],
        cache_bytes: &mut usize,
    ) -> Result<Vec<PermutedOperand<'_>>> {
        let sources: Vec<OperandEntries> = match self {
            Self::Rows(matrix, row_effects) => {
                let centered = (*matrix, &row_effects[..]);
                let readers =
                    DiagonalReader::from_permutations(ctx, centered, orders, cache_bytes)?;
                readers.into_iter().map(|reader| OperandEntries::Rows(reader.into())).collect()
            }
            Self::Labels(weights) => {
                let labelings = orders.iter().map(|order| gather_wrapped(order, |label| label));
                labelings.map(|labels| OperandEntries::Labels { labels, weights }).collect()
            }
            Self::DiagonalLabels { within, between } => (orders.iter())
                .map(|order| OperandEntries::DiagonalLabels {
                    labels: gather_wrapped(order, f64::from),
                    within: gather_wrapped(order, |label| within[label as usize]),
                    between: *between,
                })
                .collect(),
        };
        let row_count = orders[0].len();
        Ok(sources.into_iter().map(|source| PermutedOperand { row_count, source }).collect())
    }
}

impl PermutedOperand<'_> {
    /// Sets `tile[j][lane]` to the entry at `row + lane` and `column + lane + j`.
    #[inline(always)]
    fn fill_tile<S: Simd>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        tile: &mut [LaneArray; LANES],
    ) {
        match &self.source {
            OperandEntries::Rows(reader) => reader.fill_tile(simd, row, column, tile),
            OperandEntries::DiagonalLabels { labels, within, between } => {
                let row_labels = F64x16::load_at(simd, labels, row);
                let column_labels = &labels[column..][..WINDOW];
                let within = F64x16::load_at(simd, within, row);
                let between = f64x8::splat(simd, *between);
                for (j, diagonal) in tile.iter_mut().enumerate() {
                    let labels = F64x16::load_at(simd, column_labels, j);
                    let low = row_labels.0.simd_eq(labels.0).select(within.0, between);
                    let high = row_labels.1.simd_eq(labels.1).select(within.1, between);
                    *diagonal = F64x16(low, high).to_array();
                }
            }
            OperandEntries::Labels { labels, weights } => {
                let cells = weights.as_slice().unwrap_or_default();
                let column_labels = &labels[column..][..WINDOW];
                for (lane, &label) in labels[row..][..LANES].iter().enumerate() {
                    let row_weights = &cells[label as usize * weights.ncols()..][..weights.ncols()];
                    for j in 0..LANES {
                        tile[j][lane] = row_weights[column_labels[lane + j] as usize];
                    }
                }
            }
        }
    }

    /// Writes the 16 diagonals from `first` on, times their `scales`, as the real and imaginary
    /// parts of 8 signals. Returns their sum of squares.
    pub fn write_signals(
        &self,
        level: Level,
        first: usize,
        scales: &LaneArray,
        output: &mut [f64],
    ) -> f64 {
        let n = self.row_count;
        let signal_len = output.len() / (LANES / 2);
        vectorized!(level, simd => {
            let mut tile = [[0.0; LANES]; LANES];
            let mut squares = [F64x16::splat(simd, 0.0); 2];
            for row in (0..n).step_by(LANES) {
                let column = if row + first < n { row + first } else { row + first - n };
                self.fill_tile(simd, row, column, &mut tile);
                if row + LANES > n {
                    tile.iter_mut().for_each(|diagonal| diagonal[n - row..].fill(0.0));
                }
                for k in 0..LANES / 2 {
                    let real = F64x16::load(simd, &tile[2 * k]) * scales[2 * k];
                    let imaginary = F64x16::load(simd, &tile[2 * k + 1]) * scales[2 * k + 1];
                    squares[0] = real.mul_add(real, squares[0]);
                    squares[1] = imaginary.mul_add(imaginary, squares[1]);
                    let (a, b) = real.0.interleave(imaginary.0);
                    let (c, d) = real.1.interleave(imaginary.1);
                    let target = &mut output[k * signal_len + 2 * row..][..2 * LANES];
                    for (j, values) in [a, b, c, d].into_iter().enumerate() {
                        values.store_slice(&mut target[8 * j..][..8]);
                    }
                }
            }
            (squares[0] + squares[1]).reduce_sum()
        })
    }
}
