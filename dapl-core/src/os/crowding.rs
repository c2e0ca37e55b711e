//! Whether this process has to take turns on its cores. The engine's waits find that out, and any layer may ask.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static IS_CROWDED: AtomicBool = AtomicBool::new(false);

/// Whether other threads took the core when a waiting thread of this process last offered it.
///
/// If so, a peer is probably not running, and any time that is spent here is taken from others.
#[inline(always)]
pub fn is_crowded() -> bool {
    IS_CROWDED.load(Relaxed)
}

pub(crate) fn set_crowded(is_crowded: bool) {
    // Every wait reads the word, so it is written only to change it.
    if IS_CROWDED.load(Relaxed) != is_crowded {
        IS_CROWDED.store(is_crowded, Relaxed);
    }
}
