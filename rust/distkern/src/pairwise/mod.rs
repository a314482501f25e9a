//! Implicit distance and Gram matrices, whose entries are computed one tile at a time.

mod bandwidth;
mod centering;
mod cluster_aggregation;
mod cluster_means;
mod cluster_subsampling;
mod construction;
mod dense;
mod diagonal_reader;
mod dynamic_range;
mod entry_table;
mod kernel;
mod matrix;
mod metric;
mod preprocessing;
mod series_features;
mod sorted_column;
mod tile_reader;

pub(crate) use centering::{CenteredMatrix, RowSums, UCentering};
pub(crate) use cluster_subsampling::ShuffledClusters;
pub(crate) use construction::{MAX_CACHE_BYTES, MatrixKind, MatrixTerm};
pub use dense::{distance_matrix, gram_matrix};
pub(crate) use diagonal_reader::{DiagonalReader, WINDOW, count_diagonal_groups, gather_wrapped};
pub(crate) use kernel::EntryTransform;
pub(crate) use matrix::{DistanceSource, Matrix};
pub(crate) use metric::PointSet;
pub(crate) use sorted_column::{
    CenteredNorms, MedianDeviations, SortedValues, SparseColumn, compute_distance_sums,
};
pub(crate) use tile_reader::{
    PermutedView, TILE_COLUMNS, TileReader, TileSpan, clear_diagonal, count_tile_tasks,
    for_each_tile, gather_lanes, pad_to_lanes,
};
