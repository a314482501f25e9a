//! A factor's entries from `f32` coordinates, and the error bound of their multiway sum.
//!
//! Let x be a factor's entries at full precision, and y those computed here. The bits of y depend
//! only on its two rows, so a permutation only reorders y - x, and one pass measures it for all
//! permutations. With d factors, write |x| for the d-th root of the mean of the d-th powers of x's
//! magnitudes, and F for the form, a sum of products of at most d distinct factors. By Hoelder's
//! inequality, under every permutation:
//!
//! - the mean of F(y) - F(x) is at most F(|x| + |y - x|) - F(|x|) in magnitude;
//! - the mean magnitude of F's terms, which rounding is relative to, is at most F(|x| + |y - x|).
//!
//! This holds for any cause of y - x: an offset, an outlier, underflow or the instruction set.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::Range;

use super::factor::{ProductFactor, ProductForm, compute_abs_power};
use crate::error::Result;
use crate::numeric::{F32_ROUNDOFF, UNIT_ROUNDOFF};
use crate::pairwise::{EntryTransform, PointSet, TileSpan, count_tile_tasks, for_each_tile};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// With more factors, the d-th power of an `f32` entry could underflow in `f64`.
pub(super) const MAX_FACTORS: usize = 8;
/// The depth of the tree in which the backend sums terms in `f32`.
pub(super) const REDUCTION_DEPTH: u32 = 3;
/// Coordinates are clamped to this magnitude, so that no sum of squares overflows.
const MAX_COORDINATE: f64 = 1e15;
/// Covers second-order terms, and rounding in `f64`: in the norms, in the backend's sums and in the
/// full-precision score.
const SAFETY_FACTOR: f64 = 1.0 + 1.0 / 256.0;
const MIN_NORMAL: f64 = f32::MIN_POSITIVE as f64;

/// The packed coordinates of 16 rows and of 16 columns, with one vector for each coordinate.
#[derive(Clone, Copy)]
pub(super) struct PanelPair<'s> {
    pub rows: &'s [LaneArray<f32>],
    pub columns: &'s [LaneArray<f32>],
}

/// One factor's coordinates, scaled so that its entries take few operations.
pub(super) struct F32Coordinates {
    /// Row-major, padded to whole vectors: the coordinates, then the offset unless it is a kernel.
    values: AlignedBuffer<LaneArray<f32>>,
    width: usize,
    /// The indices of its vectors within a packed panel.
    pub panel_range: Range<usize>,
    /// Whether the transform's argument is the squared distance.
    is_squared: bool,
    /// The argument for any two different classes, if the coordinates are class codes.
    max_argument: Option<f32>,
    /// The constant that is subtracted from a kernel, or `None` for a distance.
    kernel_offset: Option<f32>,
    /// A kernel's scale. That of a distance is negative, and its magnitude is in the coordinates.
    scale: f32,
}

/// The factor's points, if [`F32Coordinates`] supports its metric and transform.
pub(super) fn get_points<'p>(factor: &ProductFactor<'p>) -> Option<&'p PointSet> {
    let matrix = &factor.block.matrix;
    let points = matrix.source.points().filter(|points| !points.is_capped())?;
    (!matches!(matrix.get_transform().0, EntryTransform::Power(_))).then_some(points)
}

impl F32Coordinates {
    /// `start` is the index of its first vector in a packed panel. `None` if the factor is not
    /// supported, or exceeds the memory budget.
    pub fn new(
        ctx: &ExecutionContext,
        factor: &ProductFactor,
        start: usize,
    ) -> Result<Option<Self>> {
        let Some(points) = get_points(factor) else { return Ok(None) };
        let all_rows = &factor.block.matrix.source.row_indices;
        let (transform, [a, b, c]) = factor.block.matrix.get_transform();
        // Typical distances become about 1, and a kernel becomes 2^-argument.
        let (unit, is_squared, kernel_offset) = match transform {
            EntryTransform::Exponential { is_squared, offset } => {
                (if is_squared { LOG2_E.sqrt() } else { LOG2_E }, is_squared, Some(offset as f32))
            }
            _ => (factor.scale.abs(), false, None),
        };
        let rescale = |x: f64| (x * a * b * c * unit).clamp(-MAX_COORDINATE, MAX_COORDINATE);
        let max_argument =
            points.is_discrete().then(|| rescale(1.0).powi(1 + i32::from(is_squared)) as f32);
        // Class codes are doubled, so that rounding brings no two closer than `max_argument`.
        let spacing = if points.is_discrete() { 2.0 } else { 1.0 };
        let width = points.width;
        let panel_range = start..start + width + usize::from(kernel_offset.is_none());
        let stride = panel_range.len().next_multiple_of(LANES);
        if !ctx.has_available_bytes(all_rows.len() * stride * size_of::<f32>(), 4) {
            return Ok(None);
        }
        let mut values: AlignedBuffer<LaneArray<f32>> =
            AlignedBuffer::new_reserved(ctx, all_rows.len() * stride / LANES)?;
        let flat = values.as_flattened_mut();
        for k in 0..width {
            ctx.check_cancelled()?;
            // Centered at its median, a column loses no precision to an offset or an outlier.
            let mut column: Vec<f64> = all_rows.iter().map(|&row| points.get_row(row)[k]).collect();
            let median = *column.select_nth_unstable_by(all_rows.len() / 2, f64::total_cmp).1;
            for (values, &row) in flat.chunks_exact_mut(stride).zip(all_rows) {
                values[k] = rescale(spacing * (points.get_row(row)[k] - median)) as f32;
            }
        }
        if kernel_offset.is_none() {
            let rows = flat.chunks_exact_mut(stride).zip(&factor.offsets);
            rows.for_each(|(values, &offset)| values[width] = offset as f32);
        }
        let scale = factor.scale as f32;
        let coordinates =
            Self { values, width, panel_range, is_squared, max_argument, kernel_offset, scale };
        Ok(Some(coordinates))
    }

    /// Writes `rows` to this factor's range in each of the `panels`, which have `len` vectors each.
    /// The last row is repeated to fill its panel.
    pub fn pack_panels(
        &self,
        level: Level,
        rows: &[u32],
        panels: &mut [LaneArray<f32>],
        len: usize,
    ) {
        let values = &self.values[..];
        let stride = self.panel_range.len().div_ceil(LANES);
        let mut square = [[0.0; LANES]; LANES];
        vectorized!(level, simd => {
            for (rows, panel) in rows.chunks(LANES).zip(panels.chunks_exact_mut(len)) {
                for (k, target) in panel[self.panel_range.clone()].chunks_mut(LANES).enumerate() {
                    transpose_lane_arrays(
                        simd,
                        #[inline(always)]
                        |lane| &values[rows[lane.min(rows.len() - 1)] as usize * stride + k],
                        &mut square,
                        |index| index,
                    );
                    target.copy_from_slice(&square[..target.len()]);
                }
            }
        });
    }

    /// The transform's arguments for the `group`-th `N` columns of a square.
    #[inline(always)]
    pub fn compute_arguments<S: Simd, const N: usize>(
        &self,
        simd: S,
        pair: PanelPair,
        group: usize,
    ) -> [f32x16<S>; N] {
        let rows = &pair.rows[self.panel_range.start..][..self.width];
        let columns = &pair.columns[self.panel_range.start..][..self.width];
        let first = group % (LANES / N) * N;
        let mut sums = [f32x16::splat(simd, 0.0); N];
        if let ([rows], [columns], false) = (rows, columns, self.is_squared) {
            for c in 0..N {
                sums[c] = (f32x16::from_slice(simd, rows) - columns[first + c]).abs();
            }
        } else {
            for (rows, columns) in rows.iter().zip(columns) {
                let rows = f32x16::from_slice(simd, rows);
                for c in 0..N {
                    let difference = rows - columns[first + c];
                    sums[c] = difference.mul_add(difference, sums[c]);
                }
            }
            if !self.is_squared {
                for c in 0..N {
                    sums[c] = sums[c].sqrt();
                }
            }
        }
        if let Some(max_argument) = self.max_argument {
            for c in 0..N {
                sums[c] = sums[c].min(max_argument);
            }
        }
        sums
    }

    /// The factor's entries, from the `values` that [`Self::compute_arguments`] returned.
    #[inline(always)]
    pub fn compute_entries<S: Simd, const N: usize>(
        &self,
        simd: S,
        pair: PanelPair,
        group: usize,
        mut values: [f32x16<S>; N],
    ) -> [f32x16<S>; N] {
        if let Some(offset) = self.kernel_offset {
            for c in 0..N {
                values[c] = exp2_neg_minus(values[c], offset) * self.scale;
            }
        } else {
            let index = self.panel_range.start + self.width;
            let row_offsets = f32x16::from_slice(simd, &pair.rows[index]);
            let column_offsets = &pair.columns[index];
            for c in 0..N {
                values[c] = (row_offsets + column_offsets[group % (LANES / N) * N + c]) - values[c];
            }
        }
        values
    }
}

/// The bound in the module comment. Its fields are means over ordered pairs of distinct rows.
pub(super) struct CoordinateErrorBound {
    form: ProductForm,
    factor_count: usize,
    /// F(|x| + |y - x|) - F(|x|).
    entry_error: f64,
    /// F(|x| + |y - x|).
    magnitude: f64,
    fixed_norm: f64,
    /// The effect of underflow in a product or an exponential.
    underflow: f64,
    /// The magnitude of a typical permutation's terms.
    typical_term: f64,
}

impl CoordinateErrorBound {
    /// `permuted` are the factors after the first, which fill `panel_len` vectors of a packed
    /// panel.
    pub fn new(
        ctx: &ExecutionContext,
        form: ProductForm,
        factors: &[ProductFactor],
        permuted: &[F32Coordinates],
        panel_len: usize,
    ) -> Result<Self> {
        let rows = &factors[0].block.matrix.source.row_indices;
        let d = factors.len();
        let mut panels = AlignedBuffer::new_reserved(ctx, rows.len().div_ceil(LANES) * panel_len)?;
        permuted.iter().for_each(|x| x.pack_panels(ctx.simd_level, rows, &mut panels, panel_len));
        let get_panel = |row: usize| &panels[row / LANES * panel_len..][..panel_len];
        let views: Vec<_> = factors.iter().map(|factor| factor.block.matrix.as_view()).collect();
        let init = || vec![[0.0; 2]; d];
        let tasks =
            for_each_tile(ctx, &views, count_tile_tasks(rows.len()), init, |sums, span, tiles| {
                for (k, tile) in tiles.chunks_exact_mut(span.columns.len()).enumerate() {
                    let coordinates = k.checked_sub(1).map(|k| &permuted[k]);
                    let columns = &rows[span.columns.clone()];
                    let terms = vectorized!(ctx.simd_level, simd => {
                        factors[k].map_tile(simd, &rows[span.first_row..], columns, tile);
                        sum_powers(simd, form, d, coordinates, get_panel, span, tile)
                    });
                    sums[k] = [sums[k][0] + terms[0], sums[k][1] + terms[1]];
                }
            })?;
        let pair_count = (rows.len() * (rows.len() - 1) / 2) as f64;
        // The powers of magnitudes below `MIN_NORMAL` may have underflowed.
        let compute_norm = |k: usize, index: usize| {
            let sum: f64 = tasks.iter().map(|sums| sums[k][index]).sum();
            (sum / pair_count).powf(1.0 / d as f64) + MIN_NORMAL
        };
        let bound_norm = |k: usize| compute_norm(k, 0) + compute_norm(k, 1);
        let magnitude = form.combine_entries(d, bound_norm);
        let amplification = ProductForm::Direct.combine_entries(d, |k| 1.0 + bound_norm(k));
        Ok(Self {
            form,
            factor_count: d,
            // The difference cancels, so it is rounded up.
            entry_error: (1.0 + 64.0 * UNIT_ROUNDOFF) * magnitude
                - form.combine_entries(d, |k| compute_norm(k, 0)),
            magnitude,
            fixed_norm: bound_norm(0),
            // A loss is at most 4 `MIN_NORMAL`, and is multiplied only by factors, or 1 plus them.
            underflow: 4.0 * d as f64 * MIN_NORMAL * amplification,
            typical_term: match form {
                ProductForm::Expanded => magnitude,
                ProductForm::Direct => form.combine_entries(d, |k| factors[k].block.compute_mean()),
            },
        })
    }

    /// The bound for a permutation whose terms have this `mean`.
    pub fn evaluate_at(&self, mean: f64) -> f64 {
        let d = self.factor_count as f64;
        let depth = f64::from(REDUCTION_DEPTH);
        let roundings = match self.form {
            // A term is rounded at most twice for each factor after the first, once more if the
            // first step is not fused, and in the reduction.
            ProductForm::Expanded => (2.0 * d - 1.0 + depth) * self.magnitude,
            // A term is y exp(-t), which is positive. It is rounded in the exponential, in the
            // product and in the reduction, and t has d - 2 roundings, each of which is amplified
            // by t. For any T, t exp(-t) <= T exp(-t) + exp(-T - 1); `tangent` is the best T.
            ProductForm::Direct => {
                let tangent = ((self.fixed_norm / mean.max(MIN_NORMAL)).ln() - 1.0).max(0.0);
                let amplified = tangent * mean + self.fixed_norm * (-tangent - 1.0).exp();
                (EXP2_NEG_ROUNDOFFS + 1.0 + depth) * mean + (d - 2.0) * amplified
            }
        };
        SAFETY_FACTOR * (self.entry_error + roundings * F32_ROUNDOFF) + self.underflow
    }

    /// A typical permutation's bound, in `f32` roundoffs of the magnitude of its terms.
    pub fn count_typical_roundings(&self) -> f64 {
        self.evaluate_at(self.typical_term) / (self.typical_term * F32_ROUNDOFF)
    }
}

/// A tile's sums of |x| and of |y - x| to the power `exponent`. The fixed factor has no
/// `coordinates`: its y is x rounded to `f32`.
#[inline(always)]
fn sum_powers<'s, S: Simd>(
    simd: S,
    form: ProductForm,
    exponent: usize,
    coordinates: Option<&F32Coordinates>,
    get_panel: impl Fn(usize) -> &'s [LaneArray<f32>],
    span: &TileSpan,
    tile: &[LaneArray],
) -> [f64; 2] {
    let rows = get_panel(span.first_row);
    let mut sums = [F64x16::splat(simd, 0.0); 2];
    for (j, column) in span.columns.clone().zip(tile) {
        let x = F64x16::load(simd, column);
        let pair = PanelPair { rows, columns: get_panel(j) };
        let y = match (coordinates, form) {
            (None, _) => F64x16::from_f32(x.to_f32()),
            (Some(factor), ProductForm::Expanded) => {
                let arguments = factor.compute_arguments::<S, 1>(simd, pair, j);
                F64x16::from_f32(factor.compute_entries(simd, pair, j, arguments)[0])
            }
            // The backend takes one exponential for all factors, whose error is bounded separately.
            (Some(factor), ProductForm::Direct) => {
                let t =
                    F64x16::from_f32(factor.compute_arguments::<S, 1>(simd, pair, j)[0]) * -LN_2;
                let (scale, fraction) = compute_exp_parts(simd, t);
                fraction.mul_add(scale, scale)
            }
        };
        for (sum, value) in sums.iter_mut().zip([x, y - x]) {
            *sum = *sum + compute_abs_power(span.mask_column(simd, j, value), exponent);
        }
    }
    [sums[0].reduce_sum(), sums[1].reduce_sum()]
}
