//! What keeps a posted operation's memory alive.

use std::sync::Arc;

use memmap2::MmapRaw;

/// A region's memory.
#[derive(Debug)]
pub(in crate::dat) enum Memory {
    Owned(MmapRaw),
    /// The consumer's, which cannot be kept. The leases on it only tell who must let go when the region does.
    Lent {
        start: *mut u8,
        len: usize,
    },
}

// SAFETY: whoever lends memory lets any thread use it.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    #[inline]
    pub fn place(&self) -> (*mut u8, usize) {
        match *self {
            Self::Owned(ref mapping) => (mapping.as_mut_ptr(), mapping.len()),
            Self::Lent { start, len } => (start, len),
        }
    }
}

/// Keeps regions mapped. One region, the usual case, costs no allocation.
pub(in crate::dat) struct Lease {
    first: Option<Arc<Memory>>,
    rest: Vec<Arc<Memory>>,
}

impl Lease {
    pub fn on(mut regions: impl Iterator<Item = Arc<Memory>>) -> Self {
        Self { first: regions.next(), rest: regions.collect() }
    }

    pub fn covers(&self, memory: &Arc<Memory>) -> bool {
        self.first.iter().chain(&self.rest).any(|leased| Arc::ptr_eq(leased, memory))
    }
}
