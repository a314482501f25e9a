//! The only unsafe code: table lookups whose indices are clamped sixteen at a time, and
//! prefetching.

#![allow(unsafe_code)]

use fearless_simd::{prelude::*, u32x16};

use super::{LANES, LaneArray};

/// Offsets count 8-byte words, the largest scale factor of x86-64 addressing.
const WORDS_PER_ROW: u32 = (size_of::<LaneArray<f32>>() / 8) as u32;

/// `SETS` sets of sixteen row indices into `table`. Indices are clamped in one vector operation,
/// since a comparison, a branch and a shift for each lookup would slow the inner loops.
pub(crate) struct GatheredRows<'t, const SETS: usize> {
    table: &'t [LaneArray<f32>],
    offsets: [LaneArray<u32>; SETS],
}

impl<'t, const SETS: usize> GatheredRows<'t, SETS> {
    /// Every index starts as 0. Panics if `table` is empty.
    #[inline(always)]
    pub fn new(table: &'t [LaneArray<f32>]) -> Self {
        assert!(!table.is_empty());
        Self { table, offsets: [[0; LANES]; SETS] }
    }

    /// Indices in `rows` past the end of the table are clamped to its last row.
    #[inline(always)]
    pub fn set_rows<S: Simd>(&mut self, set: usize, rows: u32x16<S>) {
        let max_row = (self.table.len() - 1).min((u32::MAX / WORDS_PER_ROW) as usize) as u32;
        (rows.min(max_row) * WORDS_PER_ROW).store_slice(&mut self.offsets[set]);
    }

    #[inline(always)]
    pub fn get_row(&self, set: usize, lane: usize) -> &'t LaneArray<f32> {
        // SAFETY: the read is of a valid reference. It is volatile only so that it is not merged
        // into a vector load, from which lanes are expensive to extract.
        let offset = unsafe { std::ptr::read_volatile(&self.offsets[set][lane]) };
        // SAFETY: the table is not empty, and an offset is either 0 or was set by `set_rows`, which
        // clamps it to the start of one of the table's rows without overflow.
        unsafe { &*self.table.as_ptr().byte_add(8 * offset as usize) }
    }
}

/// Prefetches the cache line of `items[index]`; `index` may be out of bounds. Does nothing on
/// targets other than x86-64.
#[inline(always)]
pub(crate) fn prefetch<T>(items: &[T], index: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address has no effect on the
    // program.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(items.as_ptr().wrapping_add(index).cast());
    }
    let _ = (items, index);
}
