//! A batch of permutations, and the layout in which scorers interpret it.

/// The entries that justify a parallel task, if the work on a permutation is linear in its width.
pub(super) const ENTRIES_PER_TASK: usize = 1 << 13;

/// Permutations of equal width, stored consecutively.
#[derive(Clone, Copy)]
pub(crate) struct PermutationBatch<'d> {
    entries: &'d [u32],
    width: usize,
}

impl<'d> PermutationBatch<'d> {
    pub fn new(entries: &'d [u32], width: usize) -> Self {
        Self { entries, width }
    }

    pub fn len(self) -> usize {
        self.entries.len() / self.width
    }

    pub fn get(self, index: usize) -> &'d [u32] {
        &self.entries[index * self.width..][..self.width]
    }

    pub fn iter(self) -> std::slice::ChunksExact<'d, u32> {
        self.entries.chunks_exact(self.width)
    }

    /// Consecutive chunks of at most `size` permutations.
    pub fn split_chunks(self, size: usize) -> impl ExactSizeIterator<Item = Self> + Clone + Send {
        self.entries.chunks(size * self.width).map(move |entries| Self { entries, ..self })
    }

    /// Consecutive chunks of about `ENTRIES_PER_TASK` entries.
    pub fn split_tasks(self) -> impl ExactSizeIterator<Item = Self> + Send {
        self.split_chunks(ENTRIES_PER_TASK.div_ceil(self.width))
    }
}

/// In a test of independence, the first block of `block_order` is fixed, with its rows in the order
/// `fixed_rows`, and a permutation lists the rows of each further block that are paired with those.
/// In a test of equality there is one block, and a permutation is a label for each row, in input
/// order.
#[derive(Clone)]
pub(crate) struct PermutationLayout {
    pub fixed_rows: Vec<u32>,
    pub block_order: Vec<usize>,
}

impl PermutationLayout {
    pub fn from_input_order(row_count: usize, block_count: usize) -> Self {
        let fixed_rows = (0..row_count as u32).collect();
        Self { fixed_rows, block_order: (0..block_count).collect() }
    }

    /// In a test of independence, each block's rows under `permutation`, in `block_order`.
    pub fn iter_block_rows<'d>(
        &'d self,
        permutation: &'d [u32],
    ) -> impl Iterator<Item = &'d [u32]> + Clone {
        std::iter::once(&self.fixed_rows[..]).chain(permutation.chunks_exact(self.fixed_rows.len()))
    }
}
