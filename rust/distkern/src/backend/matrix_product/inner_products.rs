//! The inner products of two U-centered matrices at full precision, and their error bound.

use super::prefix_sum_tree::{PrefixSumTree, combine_sums, pair_ranks};
use crate::error::Result;
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, get_exponent, power_of_two, sum_compensated};
use crate::pairwise::{
    CenteredMatrix, MedianDeviations, PermutedView, TileSpan, count_tile_tasks, for_each_tile,
    gather_lanes,
};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// The maximum number of roundings in a term of the full-precision sum, beyond those in its
/// entries. [`InnerProducts::compute_error_bound`] counts them.
pub(super) const MAX_ROUNDINGS: f64 = 12.0;

/// The Frobenius inner products of the U-centered matrices U and V.
#[derive(Clone, Copy)]
pub(super) struct InnerProducts {
    /// <U, V>.
    pub cross: DoubleDouble,
    /// <U, U> and <V, V>.
    pub squares: [DoubleDouble; 2],
    /// The sum of the magnitudes of the terms in `cross`, which its error is relative to.
    pub magnitude: f64,
    /// The same for `squares` if they are computed as differences, and otherwise 0.
    pub square_magnitudes: [f64; 2],
}

/// Both blocks' sorted deviations, if both are distances within one column.
pub(super) fn as_univariate<'p>(
    [x, y]: [&'p CenteredMatrix; 2],
) -> Option<[&'p MedianDeviations; 2]> {
    Some([x.median_deviations.as_ref()?, y.median_deviations.as_ref()?])
}

impl InnerProducts {
    /// Pairs `rows[0][i]` of the first block with `rows[1][i]` of the second.
    pub fn new(
        ctx: &ExecutionContext,
        blocks: [&CenteredMatrix; 2],
        rows: [&[u32]; 2],
    ) -> Result<Self> {
        if let Some(columns) = as_univariate(blocks) {
            return Self::from_univariate(ctx, columns, rows);
        }
        let views = [0, 1].map(|k| PermutedView { matrix: &blocks[k].matrix, order: rows[k] });
        let count = count_tile_tasks(rows[0].len());
        let tasks = for_each_tile(ctx, &views, count, Default::default, |sums, span, tiles| {
            vectorized!(ctx.simd_level, simd => add_products(simd, blocks, rows, span, tiles, sums));
        })?;
        // The tiles cover each pair of rows in one order only.
        let [cross, x_squares, y_squares, magnitude] = [0, 1, 2, 3].map(|k| {
            tasks.iter().map(|sums| sums[k].sum_lanes()).sum::<DoubleDouble>().mul_power_of_two(2.0)
        });
        let magnitude = magnitude.to_f64() + 2.0 * cross.to_f64().abs();
        Ok(Self { cross, squares: [x_squares, y_squares], magnitude, square_magnitudes: [0.0; 2] })
    }

    fn from_univariate(
        ctx: &ExecutionContext,
        [x, y]: [&MedianDeviations; 2],
        rows: [&[u32]; 2],
    ) -> Result<Self> {
        let n = x.deviations.len();
        let mut y_ranks = vec![0; n];
        // Deviations rounded to this grid sum exactly, and their remainders are negligible.
        let grid = power_of_two(get_exponent(y.deviation_sum) + 1);
        let halves = pair_ranks([x, y], rows, &mut y_ranks);
        let tasks =
            halves.into_iter().zip([&x.row_sums[..x.lower_count], &x.row_sums[x.lower_count..]]);
        let create_tree = || PrefixSumTree::<3>::new(y);
        let cost_ns = 15.0 * n as f64;
        let sums =
            ctx.map_with_scratch(tasks, cost_ns, create_tree, |ctx, tree, (half, sums)| {
                let products =
                    sums.iter().zip(half.1).map(|(sum, &rank)| sum * y.row_sums[rank as usize]);
                Ok([tree.sum_pairs(ctx, y, half, grid)?, sum_compensated(products)])
            })?;
        let [pairs, row_products] = [0, 1].map(|k| sums[0][k] + sums[1][k]);
        let (cross, magnitude) = combine_sums(n, pairs, row_products, x.total * y.total);
        // A half sums at most n / 2 remainders, each at most u `grid`, so they add an error of at
        // most 2 u times this to `cross`.
        let remainder = (n * n) as f64 * UNIT_ROUNDOFF * x.deviation_sum * grid;
        let squares =
            [x, y].map(|x| combine_sums(n, x.square_sum, x.row_sum_squares, x.total * x.total));
        Ok(Self {
            cross,
            squares: squares.map(|(sum, _)| sum),
            magnitude: magnitude + remainder,
            square_magnitudes: squares.map(|(_, magnitude)| magnitude),
        })
    }

    /// The error bound of the full-precision score with its diagonal part, to first order in u and
    /// in the entries' relative error r. X and Y are the matrices.
    ///
    /// 1. An error in X's row effects is orthogonal to V, so it does not change <U, V>.
    /// 2. Otherwise an entry of U has an error of (r + u) |X| + 2 u |U|, and likewise V. Products
    ///    are summed in chunks of eight, then with compensation. So a term's error is at most
    ///    (r + u) (|X| |V| + |Y| |U|) + (2 + 2 + 8) u |U| |V|, and `magnitude` sums all three.
    /// 3. For univariate blocks no term in `magnitude` is negative, and a product of row sums has
    ///    the most roundings: 4 in each row sum, and 1 itself.
    /// 4. [`compute_diagonal_magnitude`] propagates the errors into the diagonal part.
    pub fn compute_error_bound(&self, [x, y]: [&CenteredMatrix; 2], rows: [&[u32]; 2]) -> f64 {
        let relative_error =
            x.matrix.relative_error.max(y.matrix.relative_error) + MAX_ROUNDINGS * UNIT_ROUNDOFF;
        let diagonal = compute_diagonal_magnitude([x, y], self.squares[0], rows)
            + compute_diagonal_magnitude([y, x], self.squares[1], [rows[1], rows[0]]);
        relative_error * (self.magnitude + diagonal)
    }
}

/// The magnitude of the terms in which errors in x's entries multiply y's diagonal residuals f.
///
/// 1. Errors d in x's row sums change the diagonal part by -(2 / n) sum(d (f - mean(f) / 2)).
/// 2. An entry is a[i] + a[j] + U[i,j], and is rounded at most 9 times in a row sum. The effect
///    a[i] is common to the row's entries, so it has their mean number of roundings, which is below
///    6.5.
/// 3. Computing a[i] and the residual takes 3 more, and the product's 3 are shared with y: 11 in
///    all.
/// 4. With s for x's `residual_error_scales`, the a give 2 s |f| against f, and s mean(|f|) against
///    its mean. By Cauchy-Schwarz, U gives at most 2 |U| |f| / sqrt(n) in norms.
fn compute_diagonal_magnitude(
    [x, y]: [&CenteredMatrix; 2],
    x_squares: DoubleDouble,
    rows: [&[u32]; 2],
) -> f64 {
    let [mut products, mut scales, mut residuals] = [0.0; 3];
    for (&i, &j) in rows[0].iter().zip(rows[1]) {
        products += x.residual_error_scales[i as usize] * y.diagonal_residuals[j as usize].abs();
        scales += x.residual_error_scales[i as usize];
        residuals += y.diagonal_residuals[j as usize].abs();
    }
    let n = x.n() as f64;
    let norms = (x_squares.to_f64().abs() * y.residual_square_sum.to_f64() / n).sqrt();
    2.0 * products + scales * residuals / n + 2.0 * norms
}

/// Adds a tile's terms of <U, V>, <U, U>, <V, V> and the magnitude to `totals`.
#[inline(always)]
fn add_products<S: Simd>(
    simd: S,
    blocks: [&CenteredMatrix; 2],
    rows: [&[u32]; 2],
    span: &TileSpan,
    tiles: &[LaneArray],
    totals: &mut [CompensatedLaneSums; 4],
) {
    let (x_tile, y_tile) = tiles.split_at(span.columns.len());
    let x_effects = &blocks[0].centering.row_effects[..];
    let y_effects = &blocks[1].centering.row_effects[..];
    let x_panel = gather_lanes(simd, x_effects, &rows[0][span.first_row..]);
    let y_panel = gather_lanes(simd, y_effects, &rows[1][span.first_row..]);
    for first in span.columns.clone().step_by(8) {
        let mut sums = [F64x16::splat(simd, 0.0); 4];
        for j in first..span.columns.end.min(first + 8) {
            let x = F64x16::load(simd, &x_tile[j - span.columns.start]);
            let y = F64x16::load(simd, &y_tile[j - span.columns.start]);
            let u = span.mask_column(simd, j, x - (x_panel + x_effects[rows[0][j] as usize]));
            let v = span.mask_column(simd, j, y - (y_panel + y_effects[rows[1][j] as usize]));
            let magnitude = (x.abs() + u.abs()).mul_add(v.abs(), y.abs().mul_add(u.abs(), sums[3]));
            sums = [u.mul_add(v, sums[0]), u.mul_add(u, sums[1]), v.mul_add(v, sums[2]), magnitude];
        }
        for k in 0..4 {
            totals[k].add_terms(simd, sums[k]);
        }
    }
}
