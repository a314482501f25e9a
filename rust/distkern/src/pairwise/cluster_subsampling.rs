//! Random subsamples of clusters that depend on the distances alone.
//!
//! Rows are ranked by their sum of distances, and each cluster keeps a pseudo-random subset of its
//! ranks. Neither the order of the rows nor the data's unit changes which rows those are.

use super::centering::CenteredMatrix;
use super::construction::MatrixKind;
use super::matrix::Matrix;
use crate::error::Result;
use crate::input::{Block, ClusterLayout};
use crate::numeric::hash_u64;
use crate::rng::generate_permutation;
use crate::runtime::ExecutionContext;
use crate::sort::argsort;

/// Sums of distances that differ by less than this fraction share a rank, so that rounding cannot
/// order them.
const RANK_TOLERANCE: f64 = 1e-11;

/// The rows of each cluster in a pseudo-random order.
pub(crate) struct ShuffledClusters {
    rows: Vec<Vec<u32>>,
    /// A pseudo-random seed for each cluster.
    pub seeds: Vec<u64>,
}

impl ShuffledClusters {
    /// `rows` must be grouped by cluster.
    pub fn new(
        ctx: &ExecutionContext,
        block: &Block,
        rows: &[u32],
        clusters: &ClusterLayout,
    ) -> Result<Self> {
        let kind = MatrixKind::RawDistance;
        let bytes = CenteredMatrix::estimate_working_bytes(block, rows.len(), kind);
        let _reservation = ctx.reserve_bytes(bytes)?;
        let distances = Matrix::new(ctx, block, rows, kind)?.raise_to_power(1.0);
        let centered = CenteredMatrix::from_matrix(ctx, distances)?;
        let ranks = rank_with_ties(ctx, &centered.centering.row_sums)?;
        let source = &centered.matrix.source;
        let classes = source.get_row_classes(ctx)?;

        // A fixed seed would make one subsampling error for all data sets, and so bias the test.
        let rank_sums: Vec<u64> =
            clusters.split_by_cluster(&ranks).map(|ranks| ranks.iter().sum()).collect();
        let data_seed = rank_sums.iter().fold(0u64, |seed, &sum| seed.wrapping_add(hash_u64(sum)));
        let seeds: Vec<u64> =
            rank_sums.iter().map(|sum| hash_u64(sum.wrapping_add(data_seed))).collect();
        let shuffle_rows = |(indices, &seed): (&[u32], &u64)| {
            let mut indices: Vec<usize> = indices.iter().map(|&index| index as usize).collect();
            indices.sort_by_key(|&index| (ranks[index], classes[index]));
            let order = generate_permutation(seed.into(), indices.len());
            order.into_iter().map(|k| rows[indices[k as usize]]).collect()
        };
        let members = clusters.split_by_cluster(&source.row_indices);
        Ok(Self { rows: members.zip(&seeds).map(shuffle_rows).collect(), seeds })
    }

    /// Returns the first `subsample.sizes[k]` rows of each cluster k, grouped by cluster.
    pub fn take_rows(&self, subsample: &ClusterLayout) -> Vec<u32> {
        let clusters = self.rows.iter().zip(&subsample.sizes);
        clusters.flat_map(|(rows, &size)| &rows[..size]).copied().collect()
    }
}

fn rank_with_ties(ctx: &ExecutionContext, values: &[f64]) -> Result<Vec<u64>> {
    let mut ranks = vec![0; values.len()];
    for pair in argsort(ctx, values)?.windows(2) {
        let [lower, upper] = [pair[0] as usize, pair[1] as usize];
        let is_distinct = values[upper] - values[lower] > RANK_TOLERANCE * values[upper].abs();
        ranks[upper] = ranks[lower] + u64::from(is_distinct);
    }
    Ok(ranks)
}
