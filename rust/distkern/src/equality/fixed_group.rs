//! A group that is compared with many others, whose within-group sums are computed once.

use std::sync::Arc;

use crate::backend::WithinGroupSums;
use crate::error::Result;
use crate::input::{Block, BlockData, Metric};
use crate::pairwise::{DistanceSource, Matrix, MatrixKind, PointSet};
use crate::runtime::{ExecutionContext, MemoryReservation};

/// Below this row count, the U-centered matrix is undefined and precomputation saves nothing.
const MIN_ROWS: usize = 4;

pub(crate) struct FixedGroup {
    /// Cached coordinates. If `None`, each comparison rebuilds them, with identical distances.
    pub points: Option<(PointSet, MemoryReservation)>,
    /// Cached within-group distances, for comparisons that read every pair.
    pub distances: Option<Arc<DistanceSource<'static>>>,
    /// One entry for distances, or one per kernel of a grid. Empty if the test cannot reuse sums.
    pub sums: Vec<WithinGroupSums>,
}

/// The position of a fixed group's rows in a comparison of two contiguous groups.
#[derive(Clone, Copy)]
pub(crate) enum FixedGroupRole<'r> {
    /// They form the group with this index.
    Group(usize),
    /// They form both groups. Holds each pooled row's index in the fixed group.
    Both(&'r [u32]),
}

/// Whether the distance between two rows is independent of the other rows.
pub(crate) fn is_pairwise_metric(metric: Metric) -> bool {
    match metric {
        Metric::Euclidean | Metric::Cosine | Metric::Discrete => true,
        Metric::Standardized => false,
    }
}

impl FixedGroup {
    /// `raw` holds the group's distances, from coordinates under a pairwise metric. Bandwidths must
    /// be numeric. Returns `None` if precomputation would save no time.
    pub fn new(
        ctx: &ExecutionContext,
        block: &Block,
        raw: &Matrix,
        family: MatrixKind,
    ) -> Result<Option<Self>> {
        let matrices = match family {
            MatrixKind::Kernel => raw.clone().apply_kernels(ctx, &block.measure, &[])?,
            _ => vec![raw.clone().apply_measure(ctx, &block.measure, family)?],
        };
        // The univariate energy test sorts the values instead.
        if raw.n() < MIN_ROWS || matrices[0].as_univariate().is_some() {
            return Ok(None);
        }
        let compute_sums = |mut matrix: Matrix| {
            if block.measure.bandwidth.is_grid() && matrix.is_mostly_zero()? {
                matrix = matrix.with_unshifted_kernel(ctx)?;
            }
            WithinGroupSums::new(ctx, &matrix)
        };
        Self::from_sums(ctx, raw, matrices.into_iter().map(compute_sums).collect::<Result<_>>()?)
            .map(Some)
    }

    pub fn from_sums(
        ctx: &ExecutionContext,
        raw: &Matrix,
        sums: Vec<WithinGroupSums>,
    ) -> Result<Self> {
        let mut points = None;
        if let Some(source) = raw.source.points() {
            let bytes = raw.n() * source.width * size_of::<f64>();
            let reservation =
                ctx.has_available_bytes(bytes, 2).then(|| ctx.reserve_bytes(bytes)).transpose()?;
            points = reservation.map(|reservation| (source.clone(), reservation));
        }
        Ok(Self { points, distances: None, sums })
    }

    /// The distance source of the pooled `rows`, which form two groups of the given `sizes`.
    pub fn join_source<'a>(
        &self,
        ctx: &ExecutionContext,
        block: &Block<'a>,
        rows: &[u32],
        sizes: &[usize],
        role: FixedGroupRole,
    ) -> Result<DistanceSource<'a>> {
        let FixedGroupRole::Group(group) = role else {
            return DistanceSource::new(ctx, block, rows);
        };
        let (first, second) = rows.split_at(sizes[0]);
        let new_rows = if group == 0 { second } else { first };
        if let (Some((fixed_points, _)), BlockData::Coordinates(parts)) =
            (&self.points, &block.data)
            && let Some(points) =
                fixed_points.join_rows(ctx, (block, parts), new_rows, group == 1)?
        {
            let mut source = DistanceSource::from_points(ctx, points, rows.len(), new_rows.len())?;
            source.set_last_rows(self.distances.clone().filter(|_| group == 1));
            return Ok(source);
        }
        DistanceSource::new(ctx, block, rows)
    }
}
