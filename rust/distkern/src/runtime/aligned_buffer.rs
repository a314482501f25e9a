//! Aligned buffers.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use super::context::ExecutionContext;
use super::memory_budget::MemoryReservation;
use crate::error::{Error, Result};

const HUGE_PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// A zeroed slice that is aligned to a cache line. A large one requests huge pages, without which
/// page faults and TLB misses take longer than the loops that read it.
pub(crate) struct AlignedBuffer<T> {
    storage: BufferStorage,
    bytes: usize,
    element: PhantomData<T>,
    _reservation: Option<MemoryReservation>,
}

enum BufferStorage {
    Heap(Vec<CacheLine>),
    Mapped { map: MmapMut, start: usize },
}

impl<T> Default for AlignedBuffer<T> {
    fn default() -> Self {
        let storage = BufferStorage::Heap(Vec::new());
        Self { storage, bytes: 0, element: PhantomData, _reservation: None }
    }
}

impl<T: Pod> AlignedBuffer<T> {
    /// A buffer that counts toward `max_memory` until it is dropped.
    pub fn new_reserved(ctx: &ExecutionContext, len: usize) -> Result<Self> {
        let reservation = ctx.reserve_bytes(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { _reservation: Some(reservation), ..Self::new_zeroed(len)? })
    }

    /// A buffer that does not count toward `max_memory`: it is small, or its owner has reserved it.
    pub fn new_zeroed(len: usize) -> Result<Self> {
        let bytes = len * size_of::<T>();
        let storage = if bytes < HUGE_PAGE_BYTES {
            BufferStorage::Heap(vec![CacheLine::zeroed(); bytes.div_ceil(size_of::<CacheLine>())])
        } else {
            let map = MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES)
                .map_err(|_| Error::Allocation { bytes })?;
            // A kernel without huge pages rejects this hint, which is harmless.
            #[cfg(target_os = "linux")]
            drop(map.advise(memmap2::Advice::HugePage));
            BufferStorage::Mapped { start: map.as_ptr().align_offset(HUGE_PAGE_BYTES), map }
        };
        Ok(Self { storage, bytes, element: PhantomData, _reservation: None })
    }

    /// The first `len` elements. A shorter buffer is replaced, and its contents are lost.
    pub fn ensure_len(&mut self, len: usize) -> Result<&mut [T]> {
        if self.len() < len {
            *self = Self::new_zeroed(len)?;
        }
        Ok(&mut self[..len])
    }
}

impl<T: Pod> Deref for AlignedBuffer<T> {
    type Target = [T];
    #[inline]
    fn deref(&self) -> &[T] {
        let allocation: &[u8] = match &self.storage {
            BufferStorage::Heap(lines) => bytemuck::cast_slice(lines),
            BufferStorage::Mapped { map, start } => &map[*start..],
        };
        bytemuck::cast_slice(&allocation[..self.bytes])
    }
}

impl<T: Pod> DerefMut for AlignedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let allocation: &mut [u8] = match &mut self.storage {
            BufferStorage::Heap(lines) => bytemuck::cast_slice_mut(lines),
            BufferStorage::Mapped { map, start } => &mut map[*start..],
        };
        bytemuck::cast_slice_mut(&mut allocation[..self.bytes])
    }
}
