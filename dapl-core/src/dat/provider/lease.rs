//! What keeps a posted operation's memory alive.

use std::sync::Arc;

use memmap2::MmapRaw;

/// Keeps regions mapped. One region, the usual case, costs no allocation.
pub(in crate::dat) struct Lease {
    _first: Option<Arc<MmapRaw>>,
    _rest: Vec<Arc<MmapRaw>>,
}

impl Lease {
    pub fn on(mut regions: impl Iterator<Item = Arc<MmapRaw>>) -> Self {
        Self { _first: regions.next(), _rest: regions.collect() }
    }
}
