//! Permutation designs, and the sampling and enumeration of their permutations.

mod batch;
mod canonical;
mod design;
mod enumerator;
mod packed_labels;
mod sampler;

pub(crate) use batch::{PermutationBatch, PermutationLayout};
pub(crate) use canonical::compute_canonical_order;
pub use canonical::{Canonical, Order};
pub(crate) use design::{PermutationDesign, PermutationTarget};
pub(crate) use packed_labels::{
    BitsetBlock, BitsetWord, PackedLabels, RESAMPLES_PER_BLOCK, RESAMPLES_PER_WORD,
};
pub(crate) use sampler::{BatchBuffer, PermutationSampler, SAMPLING_NS_PER_ENTRY};
