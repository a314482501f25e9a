//! <Ux, Uy> for two univariate blocks, from sorted values and without their matrices.
//!
//! The only quadratic term is the sum of kx ky over pairs, with k as in [`MedianDeviations`]. It is
//! zero across x's median, so each half of x is summed separately. In descending order of x's
//! deviations, the current row has the smaller x-deviation in any pair with an earlier row, which
//! leaves a sum of minima of y-deviations. A prefix-sum tree over y's ranks gives that.

use crate::cost_model::TREE_PREFETCH_MIN_ROWS;
use crate::error::Result;
use crate::inference::ScoreEstimate;
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, dot_gathered, two_sum};
use crate::pairwise::MedianDeviations;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// One half of x: its descending deviations, and the rank in y of the row paired with each.
type HalfColumn<'s> = (&'s [f64], &'s [u32]);

/// Writes the rank in y that is paired with each rank in x, and returns the two halves of x.
pub(super) fn pair_ranks<'s>(
    [x, y]: [&'s MedianDeviations; 2],
    rows: [&[u32]; 2],
    y_ranks: &'s mut [u32],
) -> [HalfColumn<'s>; 2] {
    for (&i, &j) in rows[0].iter().zip(rows[1]) {
        y_ranks[x.rank_of_row[i as usize] as usize] = y.rank_of_row[j as usize];
    }
    [
        (&x.deviations[..x.lower_count], &y_ranks[..x.lower_count]),
        (&x.deviations[x.lower_count..], &y_ranks[x.lower_count..]),
    ]
}

/// <Ux, Uy> and the magnitude of its terms, from the sum of kx ky over `pairs`, the sum of the
/// products of their `rows` sums, and the product of their `totals`.
pub(super) fn combine_sums(
    n: usize,
    pairs: DoubleDouble,
    rows: DoubleDouble,
    totals: DoubleDouble,
) -> (DoubleDouble, f64) {
    if n < 4 {
        return (DoubleDouble::default(), 0.0);
    }
    let n = n as f64;
    let rows = rows.mul_power_of_two(2.0) / (n - 2.0);
    let totals = totals / (n - 1.0) / (n - 2.0);
    ((pairs - rows + totals).mul_power_of_two(4.0), 4.0 * (pairs + rows + totals).to_f64())
}

/// Estimates <Ux, Uy> for one permutation at a time.
pub(super) struct PrefixSumBackend<'c> {
    columns: [&'c MedianDeviations; 2],
    tree: PrefixSumTree,
    y_ranks: Vec<u32>,
    /// The term of the totals in [`combine_sums`], and its coefficient of the row sums' products.
    total_term: f64,
    row_weight: f64,
}

impl<'c> PrefixSumBackend<'c> {
    pub fn new(columns @ [x, y]: [&'c MedianDeviations; 2]) -> Result<Self> {
        let n = x.deviations.len();
        let zero = DoubleDouble::default();
        let total_term = combine_sums(n, zero, zero, x.total * y.total).1;
        let row_weight = combine_sums(n, zero, 1.0.into(), zero).1;
        let tree = PrefixSumTree::new(y)?;
        Ok(Self { columns, tree, y_ranks: vec![0; n], total_term, row_weight })
    }

    /// The estimate and the exact score start from the same deviations and row sums. No term of the
    /// three sums in [`combine_sums`] is negative, so errors are roundoffs of their total.
    ///
    /// 1. Pairs. A half has m <= (n + 1) / 2 rows. The term of its t-th row sums fewer than t
    ///    deviations, takes 3 more roundings, and then passes m - t + 1 additions. That is below
    ///    m + 8, and adding the halves takes 2 more.
    /// 2. The exact score sums the high parts of deviations without error. A remainder is no larger
    ///    than its deviation, so at worst that side adds m + 5: with step 1, n + 16.
    /// 3. Row products take at most n + 2 roundings here, and 1 there. Totals take 1 here.
    /// 4. The three sums are combined in 2 roundings here, and in 1 there. Three more follow as the
    ///    diagonal part is added to both scores. So n + 22 roundings are needed.
    pub fn estimate_product(
        &mut self,
        ctx: &ExecutionContext,
        rows: [&[u32]; 2],
    ) -> Result<ScoreEstimate> {
        const FIXED_ROUNDINGS: f64 = 32.0;
        let [x, y] = self.columns;
        let n = self.y_ranks.len();
        let mut pair_term = 0.0;
        // A U-centered matrix of fewer than four rows is zero.
        for half in pair_ranks([x, y], rows, &mut self.y_ranks).into_iter().filter(|_| n >= 4) {
            pair_term += 4.0 * self.tree.sum_pairs(ctx, y, half, 0.0)?.to_f64();
        }
        let row_term = self.row_weight * dot_gathered(&x.row_sums, &y.row_sums, &self.y_ranks);
        let magnitude = pair_term + row_term + self.total_term;
        let error_bound = (n as f64 + FIXED_ROUNDINGS) * UNIT_ROUNDOFF * magnitude;
        Ok(ScoreEstimate { score: pair_term - row_term + self.total_term, error_bound })
    }
}

/// The children of a tree node fill one vector, so that an update is one addition.
const ARITY: usize = 8;
const ARITY_BITS: u32 = ARITY.ilog2();
/// How many rows ahead nodes are prefetched.
const PREFETCH_DISTANCE: usize = 16;

/// For each child: ones in the lanes after it, and ones in the lanes before it.
static SIBLING_MASKS: [[[f64; ARITY]; 2]; ARITY] = {
    let mut masks = [[[0.0; ARITY]; 2]; ARITY];
    let mut index = 0;
    while index < ARITY * ARITY {
        let [child, lane] = [index / ARITY, index % ARITY];
        if lane != child {
            masks[child][(lane < child) as usize][lane] = 1.0;
        }
        index += 1;
    }
    masks
};

/// The sum of kx ky in O(n log n), by one tree over the ranks on each side of y's median. The two
/// are interleaved. For each child, a node holds the count of rows at lower ranks, and the sum of
/// the deviations at higher ranks. With `FIELDS` = 3 that sum is split in two, to make it exact.
pub(super) struct PrefixSumTree<const FIELDS: usize = 2> {
    nodes: AlignedBuffer<[[f64; ARITY]; FIELDS]>,
    /// The index of each level's first node, from the leaves up.
    level_offsets: Vec<usize>,
}

impl<const FIELDS: usize> PrefixSumTree<FIELDS>
where
    [[f64; ARITY]; FIELDS]: bytemuck::Pod,
{
    pub fn new(y: &MedianDeviations) -> Result<Self> {
        let mut level_offsets = Vec::new();
        let mut node_count = 0;
        let mut width = y.deviations.len() - y.lower_count;
        while level_offsets.is_empty() || width > 1 {
            width = width.div_ceil(ARITY);
            level_offsets.push(node_count);
            node_count += 2 * width;
        }
        Ok(Self { nodes: AlignedBuffer::new_zeroed(node_count)?, level_offsets })
    }

    /// The sum of kx ky over the ordered pairs of one half of x. With three fields, y's deviations
    /// are split at the unit in the last place of `grid`.
    pub fn sum_pairs(
        &mut self,
        ctx: &ExecutionContext,
        y: &MedianDeviations,
        (x_deviations, y_ranks): HalfColumn,
        grid: f64,
    ) -> Result<DoubleDouble> {
        self.nodes.fill([[0.0; ARITY]; FIELDS]);
        let mut total = DoubleDouble::default();
        for (k, chunk) in x_deviations.chunks(1 << 16).zip(y_ranks.chunks(1 << 16)).enumerate() {
            if k > 0 {
                ctx.check_cancelled()?;
            }
            total += vectorized!(ctx.simd_level, simd => {
                insert_rows(simd, &mut self.nodes, &self.level_offsets, y, chunk, grid)
            });
        }
        Ok(total.mul_power_of_two(2.0))
    }
}

/// Inserts the rows into the tree, and returns the sum of their terms with all earlier rows.
#[inline(always)]
fn insert_rows<S: Simd, const FIELDS: usize>(
    simd: S,
    nodes: &mut [[[f64; ARITY]; FIELDS]],
    level_offsets: &[usize],
    y: &MedianDeviations,
    (x_deviations, y_ranks): HalfColumn,
    grid: f64,
) -> DoubleDouble {
    let [mut total, mut compensation] = [0.0; 2];
    let prefetched =
        if TREE_PREFETCH_MIN_ROWS.is_reached(y.deviations.len()) { y_ranks } else { &[] };
    for (i, (&x_deviation, &rank)) in x_deviations.iter().zip(y_ranks).enumerate() {
        if let Some(&rank) = prefetched.get(i + PREFETCH_DISTANCE) {
            let side = usize::from(rank as usize >= y.lower_count);
            prefetch(&y.deviations, rank as usize);
            for (depth, offset) in (1..3).zip(level_offsets) {
                let index = (rank as usize - side * y.lower_count) >> (depth * ARITY_BITS);
                let node = offset + 2 * index + side;
                (0..FIELDS).for_each(|field| prefetch(nodes.as_flattened(), node * FIELDS + field));
            }
        }
        let y_deviation = y.deviations[rank as usize];
        let side = usize::from(rank as usize >= y.lower_count);
        let high = if FIELDS > 2 { (y_deviation + grid) - grid } else { y_deviation };
        let increments = [1.0, high, y_deviation - high];
        let mut sums = [0.0; 3];
        let mut index = rank as usize - side * y.lower_count;
        for &offset in level_offsets {
            let child = index % ARITY;
            index >>= ARITY_BITS;
            let node = &mut nodes[offset + 2 * index + side];
            for field in 0..FIELDS {
                sums[field] += node[field][child];
                let mask = f64x8::from_slice(simd, &SIBLING_MASKS[child][field.min(1)]);
                mask.mul_add(increments[field], f64x8::from_slice(simd, &node[field]))
                    .store_slice(&mut node[field]);
            }
        }
        let term = x_deviation * (y_deviation * sums[0] + (sums[1] + sums[2]));
        if FIELDS > 2 {
            let (sum, error) = two_sum(total, term);
            total = sum;
            compensation += error;
        } else {
            total += term;
        }
    }
    DoubleDouble::from_sum(total, compensation)
}
