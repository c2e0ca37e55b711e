//! How much memory this process may pin.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::types::Error;

/// `RLIMIT_MEMLOCK`, where it binds.
pub(crate) struct LockLimit(Option<usize>);

/// Whether pinning less might cure `error`.
pub(super) fn may_explain(error: &Error) -> bool {
    match error {
        Error::LockedMemory { .. } => true,
        Error::System { source, .. } => source.raw_os_error() == Some(libc::ENOMEM),
        _ => false,
    }
}

impl LockLimit {
    pub fn current() -> Self {
        // The capability is worthless in a user namespace. Registrations then fail, and that evicts.
        let is_exempt = || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        Self(getrlimit(Resource::Memlock).current.filter(|_| !is_exempt()).and_then(|bytes| bytes.try_into().ok()))
    }

    /// Whether `len` bytes would fit if nothing else were pinned.
    pub fn admits(&self, len: usize) -> bool {
        self.0.is_none_or(|bytes| len <= bytes)
    }

    /// What a device's granted regions may pin. The cache makes way for them, but they make way for nothing.
    #[cfg(feature = "verbs")]
    pub fn regions_share(&self) -> usize {
        self.cache_share()
    }

    /// What the caches of a process may keep between them. The rest is for queues, and for other libraries.
    pub fn cache_share(&self) -> usize {
        self.0.map_or(usize::MAX, |bytes| bytes / 2)
    }
}
