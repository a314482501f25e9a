//! Sums of a pooled matrix's entries, weighted by the groups of their rows, under relabelings.

mod backend;
mod block_sums;
mod cached_sums;
mod contrast;
mod lookup_table;
mod scorer;
mod studentized;
mod submatrix;
#[cfg(test)]
pub(super) mod tests;
mod weighted_sum;
mod within_group;
mod witness;

pub(crate) use block_sums::GroupSums;
pub(crate) use cached_sums::WithinGroupSums;
pub(crate) use contrast::Contrast;
pub(crate) use studentized::{DENOMINATOR_FLOOR, StudentizedRatio};
pub(crate) use witness::RowSumsByGroup;
