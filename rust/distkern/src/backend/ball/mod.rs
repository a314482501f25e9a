//! Ball divergence: label counts along each center's neighbors, in order of distance.

mod neighbors;
mod vectorized;

use ndarray::Array2;

use super::planner::{ScanPlan, plan_ball};
use crate::error::Result;
use crate::inference::{
    PermutationStatistic, ScoreEstimate, Scorer, compute_labeling_key, estimate_by_exact_scores,
};
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, sum_compensated, two_sum};
use crate::pairwise::Matrix;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;
use crate::simd::vectorized;
use neighbors::{Neighbor, NeighborLists};
use vectorized::compute_pair_weight;

/// The ball divergence of groups of the given `sizes`, as a function of the labeling.
pub(crate) struct BallStatistic<'m> {
    neighbors: NeighborLists<'m>,
    sizes: &'m [usize],
}

impl<'m> BallStatistic<'m> {
    /// A bound on the relative error of a full-precision result, none of whose terms is negative.
    ///
    /// A count difference is exact. Its term is rounded in two products (2), at the end of the
    /// scan's compensated sum (1), in its weight (4) and that product (1), and at the end of the
    /// sum over centers (1). That makes 9, which leaves 3 for products of errors.
    pub const RELATIVE_ERROR: f64 = 12.0 * UNIT_ROUNDOFF;
    /// Up to this row count, a difference of two groups' fractions times both sizes is exact.
    pub const MAX_ROWS: usize = 1 << 26;

    pub fn estimate_bytes(ctx: &ExecutionContext, row_count: usize, group_count: usize) -> usize {
        let sum_bytes = (group_count * group_count).saturating_mul(36 * size_of::<DoubleDouble>());
        NeighborLists::estimate_bytes(ctx, row_count).saturating_add(sum_bytes)
    }

    /// With `is_reused`, the neighbor lists are cached if they fit in the memory budget.
    pub fn new(
        ctx: &ExecutionContext,
        distances: &'m Matrix<'m>,
        sizes: &'m [usize],
        is_reused: bool,
    ) -> Result<Self> {
        Ok(Self { neighbors: NeighborLists::new(ctx, distances, is_reused)?, sizes })
    }

    /// The divergence of each pair of groups, and the sum over pairs.
    pub fn compute_divergences(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<(Array2<f64>, f64)> {
        let k = self.sizes.len();
        let sums = self.sum_over_centers(ctx, &[labels], k * k, |sums, _, group, terms| {
            sums[group * k..].iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
        })?;
        let divergences =
            Array2::from_shape_fn((k, k), |(a, b)| (sums[a * k + b] + sums[b * k + a]).to_f64());
        Ok((divergences, sums.into_iter().sum::<DoubleDouble>().to_f64()))
    }

    /// Accumulates `sum_count` sums. For each labeling and center, `add_terms` receives the sums,
    /// the labeling's index, the center's group and its term against every group.
    fn sum_over_centers(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
        sum_count: usize,
        add_terms: impl Fn(&mut [DoubleDouble], usize, usize, &[f64]) + Sync,
    ) -> Result<Vec<DoubleDouble>> {
        let init = || (vec![DoubleDouble::default(); sum_count], ExactBallScan::new(self.sizes));
        let cost_ns = 2.0 * labelings.len() as f64;
        let tasks = self.neighbors.fold_centers(ctx, cost_ns, init, |_, state, center, list| {
            let (sums, scan) = state;
            for (index, labels) in labelings.iter().enumerate() {
                let group = labels[center] as usize;
                vectorized!(ctx.simd_level, _simd => match self.sizes.len() {
                    2 => scan.compute_terms(2, group, labels, list),
                    k => scan.compute_terms(k, group, labels, list),
                });
                add_terms(sums, index, group, &scan.terms);
            }
            Ok(())
        })?;
        Ok((0..sum_count).map(|index| tasks.iter().map(|task| task.0[index]).sum()).collect())
    }
}

impl PermutationStatistic for BallStatistic<'_> {
    fn create_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        Ok(Box::new(self))
    }

    /// The statistic depends only on the ranks of the distances, so an outlier inflates no term.
    fn compute_typical_to_max_ratio(&self, _: &ExecutionContext) -> Result<f64> {
        Ok(1.0)
    }
}

impl Scorer for &BallStatistic<'_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        match plan_ball(self.sizes) {
            ScanPlan::Vectorized => {
                vectorized::estimate_scores(ctx, &self.neighbors, self.sizes, batch)
            }
            ScanPlan::FullPrecision => estimate_by_exact_scores(self, ctx, batch),
        }
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let sums =
            self.sum_over_centers(ctx, labelings, labelings.len(), |sums, k, _, terms| {
                sums[k] += sum_compensated(terms.iter().copied());
            })?;
        Ok(sums.into_iter().map(DoubleDouble::to_f64).collect())
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        let classes = self.neighbors.distances.source.get_row_classes(ctx)?;
        Ok(Some(compute_labeling_key(classes, labels)))
    }
}

/// Scratch memory for the full-precision scan of one center's neighbors, indexed by group.
struct ExactBallScan {
    sizes: Vec<f64>,
    counts: Vec<u32>,
    /// The sum, over the balls through a member of the center's group, of the squared difference
    /// between that group's and each other group's fraction inside the ball.
    terms: Vec<f64>,
    compensations: Vec<f64>,
}

impl ExactBallScan {
    fn new(sizes: &[usize]) -> Self {
        let k = sizes.len();
        let sizes = sizes.iter().map(|&size| size as f64).collect();
        Self { sizes, counts: vec![0; k], terms: vec![0.0; k], compensations: vec![0.0; k] }
    }

    /// Writes the `terms` of a center in `group`. The group count `k` is a parameter so that a
    /// constant can unroll the loop over groups.
    #[inline(always)]
    fn compute_terms(&mut self, k: usize, group: usize, labels: &[u32], neighbors: &[Neighbor]) {
        let sizes = &self.sizes[..k];
        let counts = &mut self.counts[..k];
        let terms = &mut self.terms[..k];
        let compensations = &mut self.compensations[..k];
        counts.fill(0);
        terms.fill(0.0);
        compensations.fill(0.0);
        let group_size = sizes[group];
        let mut member_count = 0;
        let mut summed_count = 0;
        for neighbor in neighbors {
            let label = labels[neighbor.row()] as usize;
            counts[label] += 1;
            member_count += u32::from(label == group);
            // With few groups, adding zeros is cheaper than an unpredictable branch.
            if ((k <= 3) | (member_count > summed_count)) && !neighbor.is_tied_with_next() {
                let ball_count = f64::from(member_count - summed_count);
                for b in 0..k {
                    let difference =
                        f64::from(member_count) * sizes[b] - f64::from(counts[b]) * group_size;
                    let (sum, error) = two_sum(terms[b], difference * difference * ball_count);
                    terms[b] = sum;
                    compensations[b] += error;
                }
                summed_count = member_count;
            }
        }
        for b in 0..k {
            terms[b] = (terms[b] + compensations[b]) * compute_pair_weight(group_size, sizes[b]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::BallStatistic;
    use crate::backend::test_support::{InputKind, check_error_bounds};
    use crate::cost_model::SCALAR_BALL_MIN_GROUPS;

    #[test]
    fn vectorized_ball_estimates_are_within_bound() {
        // Only the ranks of distances matter. 530 neighbors need more than one `f32` chunk.
        check_error_bounds("vectorized ball", &[4, 37, 530], &[InputKind::Univariate], |case| {
            let matrix = case.build_matrix(0)?;
            let designs = match case.n {
                ..100 => case.list_group_sizes(&[2, 3, 33]),
                n => vec![vec![n - 19, 19], vec![n - 37, 37]],
            };
            designs.iter().try_for_each(|sizes| {
                let statistic = BallStatistic::new(case.ctx, &matrix, sizes, true)?;
                let labelings = case.sample_labelings(sizes);
                SCALAR_BALL_MIN_GROUPS.run_with_override(false, || {
                    case.assert_estimates_within_bounds(&mut &statistic, &labelings)
                })
            })
        });
    }
}
