//! Matrices with one row for each row of the data.

use faer::{MatMut, MatRef};

use crate::error::Result;
use crate::runtime::{AlignedBuffer, ExecutionContext};

/// Each matrix of this size or more is followed by [`check_headroom`].
const MIN_CHECKED_BYTES: usize = 1 << 18;
const HEADROOM_BYTES: usize = 48 << 20;
const HEADROOM_VECTORS: usize = 256;

/// `Vec` and faer abort when an allocation fails. This fails first, unless the system could provide
/// more than they allocate between two checks. The pages are mapped but never touched.
pub(crate) fn check_headroom(row_count: usize) -> Result<()> {
    AlignedBuffer::<u8>::new_zeroed(
        HEADROOM_BYTES + HEADROOM_VECTORS * row_count * size_of::<f64>(),
    )
    .map(drop)
}

/// Stored in column-major order, and counted toward `max_memory`.
pub(crate) struct FeatureMatrix {
    entries: AlignedBuffer<f64>,
    row_count: usize,
}

impl FeatureMatrix {
    pub fn zeros(ctx: &ExecutionContext, row_count: usize, width: usize) -> Result<Self> {
        let entries = AlignedBuffer::new_reserved(ctx, row_count * width)?;
        if size_of_val(&*entries) >= MIN_CHECKED_BYTES {
            check_headroom(row_count)?;
        }
        Ok(Self { entries, row_count })
    }

    /// `fill` receives the index and the entries of each column.
    pub fn from_fn(
        ctx: &ExecutionContext,
        row_count: usize,
        width: usize,
        mut fill: impl FnMut(usize, &mut [f64]),
    ) -> Result<Self> {
        let mut matrix = Self::zeros(ctx, row_count, width)?;
        for (j, column) in matrix.columns_mut().enumerate() {
            ctx.check_cancelled()?;
            fill(j, column);
        }
        Ok(matrix)
    }

    /// Copies one or more `columns`.
    pub fn from_columns(ctx: &ExecutionContext, columns: &[&[f64]]) -> Result<Self> {
        let copy = |j: usize, output: &mut [f64]| output.copy_from_slice(columns[j]);
        Self::from_fn(ctx, columns[0].len(), columns.len(), copy)
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn width(&self) -> usize {
        self.entries.len() / self.row_count
    }

    pub fn column(&self, j: usize) -> &[f64] {
        &self.entries[j * self.row_count..][..self.row_count]
    }

    pub fn columns(&self) -> Vec<&[f64]> {
        self.entries.chunks_exact(self.row_count).collect()
    }

    pub fn columns_mut(&mut self) -> std::slice::ChunksExactMut<'_, f64> {
        self.entries.chunks_exact_mut(self.row_count)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f64> {
        let width = self.width();
        MatMut::from_column_major_slice_mut(&mut self.entries, self.row_count, width)
    }

    pub fn view(&self) -> MatRef<'_, f64> {
        MatRef::from_column_major_slice(&self.entries, self.row_count, self.width())
    }
}
