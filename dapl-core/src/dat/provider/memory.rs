//! What keeps a posted operation's memory alive.

use std::sync::Arc;

use memmap2::MmapRaw;

use crate::types::Buffer;

/// A region's memory.
#[derive(Debug)]
pub(in crate::dat) enum Memory {
    Owned(MmapRaw),
    /// The consumer's, which cannot be kept. References to it only show which operations to fail when it goes.
    Lent {
        start: *mut u8,
        len: usize,
    },
}

// SAFETY: `Lmr::register` requires that any thread may use the memory.
unsafe impl Send for Memory {}
// SAFETY: a shared `Memory` only gives out the pointer, and those who use that hold the engine's lock.
unsafe impl Sync for Memory {}

impl Memory {
    #[inline]
    pub fn raw_parts(&self) -> (*mut u8, usize) {
        match *self {
            Self::Owned(ref mapping) => (mapping.as_mut_ptr(), mapping.len()),
            Self::Lent { start, len } => (start, len),
        }
    }
}

/// Keeps regions mapped. One region, the usual case, costs no allocation.
pub(in crate::dat) struct MemoryRefs {
    first: Option<Arc<Memory>>,
    rest: Vec<Arc<Memory>>,
}

/// A buffer with the regions that it points into. Only the provider can part the two, and it keeps the regions until
/// the engine has given the buffer back.
pub(in crate::dat) struct LentBuffer {
    pub(super) buffer: Buffer,
    pub(super) memory_refs: MemoryRefs,
}

impl LentBuffer {
    /// # Safety
    /// Each of `runs` lies within one of `regions`.
    pub unsafe fn new(
        runs: impl Iterator<Item = (*mut u8, usize)>,
        mut regions: impl Iterator<Item = Arc<Memory>>,
    ) -> Self {
        // SAFETY: the references keep owned memory mapped. The drop of an `Lmr` on lent memory fails every operation
        // that refers to it. Threads touch either kind only under the engine's lock.
        let buffer = unsafe { Buffer::vector(runs) };
        Self { buffer, memory_refs: MemoryRefs { first: regions.next(), rest: regions.collect() } }
    }

    /// # Safety
    /// The run lies within `region`.
    #[inline(always)]
    pub unsafe fn of_one((start, len): (*mut u8, usize), region: Arc<Memory>) -> Self {
        // SAFETY: the reference keeps the region mapped, or has its `Lmr` fail the operation when that is dropped.
        let buffer = unsafe { Buffer::new(start, len) };
        Self { buffer, memory_refs: MemoryRefs { first: Some(region), rest: Vec::new() } }
    }
}

impl MemoryRefs {
    pub fn covers(&self, memory: &Arc<Memory>) -> bool {
        self.first.iter().chain(&self.rest).any(|held| Arc::ptr_eq(held, memory))
    }
}
