//! The names of the connection managers.

use std::fmt;

/// A connection manager for the verbs link. Both sides must use the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Manager {
    /// Over a TCP socket for each peer.
    #[default]
    Scm,
    /// Through librdmacm, so the peer may be any program that uses it.
    ///
    /// A request, an accept and a reject hold 56, 196 and 148 bytes of private data, which arrive padded with zeros to
    /// those lengths. With a secret they hold 24 fewer, which arrive as they were sent.
    Cma,
    /// Over one datagram queue pair.
    Ucm,
}

impl Manager {
    /// All of them.
    pub const ALL: &'static [Self] = &[Self::Scm, Self::Cma, Self::Ucm];
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["scm", "cma", "ucm"][*self as usize])
    }
}
