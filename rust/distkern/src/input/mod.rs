//! Input types, their validation, and the selection of complete rows.

mod bandwidth;
mod block;
mod cluster_sizes;
mod labels;
mod missing_values;
mod precomputed;
mod variables;

pub(crate) use bandwidth::reject_grid;
pub use bandwidth::{Bandwidth, Grid, MAX_BANDWIDTHS};
pub(crate) use block::BlockData;
pub use block::{Block, Kernel, Measure, Metric};
pub(crate) use cluster_sizes::{
    SizeClasses, find_size_limit, match_size_quantiles, sizes_differ_by_group,
};
pub use labels::Labels;
pub(crate) use labels::{ClusterLayout, ClusterMembership, Partition, factorize_codes};
pub use missing_values::NanPolicy;
pub(crate) use missing_values::{select_complete_rows, select_usable_rows};
pub use precomputed::Precomputed;
pub(crate) use precomputed::{CovariantView, FloatView, PrecomputedMatrix, ValidationStats};
pub(crate) use variables::VariableColumn;
pub use variables::Variables;
