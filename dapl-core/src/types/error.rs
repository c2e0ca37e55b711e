//! Why a call failed.

use std::io;

/// Why a call failed. What goes wrong later, on a connection, is an event instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The object cannot do this in its present state.
    #[error("invalid state: {0}")]
    InvalidState(&'static str),
    /// An argument is wrong.
    #[error("invalid parameter: {0}")]
    InvalidParameter(String),
    /// An object is used outside its protection zone.
    #[error("the {0} belongs to another protection zone")]
    OtherZone(&'static str),
    /// An operation would write a region that may only be read.
    #[error("the memory region may not be written")]
    ReadOnly,
    /// A queue has no room.
    #[error("the {0} is full")]
    QueueFull(&'static str),
    /// A wait met an EVD that is not waitable.
    #[error("the EVD is not waitable")]
    Unwaitable,
    /// A wait was ended by the closing of what it waited on.
    #[error("the wait was aborted")]
    Aborted,
    /// Something else on this host listens on the qualifier.
    #[error("connection qualifier {0} is in use on this host: choose another, or let Hawser pick one")]
    QualifierInUse(u16),
    /// A link cannot be used here.
    #[error("{0}")]
    LinkUnavailable(String),
    /// An RDMA device may not pin so much memory.
    #[error("cannot register {len} bytes with the RDMA device: `ulimit -l` (RLIMIT_MEMLOCK) is {}",
        limit.map_or("unlimited, so memory is short".into(), |bytes| format!("{} KiB; raise it", bytes >> 10)))]
    LockedMemory {
        /// The bytes asked for.
        len: usize,
        /// The limit in bytes, if there is one.
        limit: Option<u64>,
    },
    /// The operating system refused something.
    #[error("cannot {action}: {source}{}", advice(source))]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
}

impl Error {
    /// For a handle whose object is gone.
    pub(crate) fn stale(object: &str) -> Self {
        Self::InvalidParameter(format!("this {object} no longer exists"))
    }

    /// For `map_err`.
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }
}

fn advice(source: &io::Error) -> &'static str {
    match source.raw_os_error() {
        Some(libc::EADDRNOTAVAIL) => "; the address is not this host's, or net.ipv4.ip_local_port_range is used up",
        Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise `ulimit -n`",
        Some(libc::ENOMEM) => "; check free memory, `ulimit -v` and vm.max_map_count",
        Some(libc::ENOSYS | libc::EPERM) => "; a container's system-call filter may forbid it",
        _ => "",
    }
}
