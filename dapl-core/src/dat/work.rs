//! How a posted operation is to be reported and ordered.

/// The cookie of an operation, and DAT's completion flags. A bare `u64` is a cookie with no flag.
///
/// ```
/// let work = dapl_core::Work::new(7).suppressed(true).fenced(true);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Work {
    pub(super) cookie: u64,
    pub(super) is_suppressed: bool,
    pub(super) is_unsignalled: bool,
    pub(super) is_solicited: bool,
    pub(super) is_fenced: bool,
}

impl Work {
    /// An operation whose [`Completion`](crate::Completion) carries `cookie`.
    pub fn new(cookie: u64) -> Self {
        Self { cookie, ..Self::default() }
    }

    /// It has a completion only if it fails.
    pub fn suppressed(self, is_suppressed: bool) -> Self {
        Self { is_suppressed, ..self }
    }

    /// Its success is queued, but ends no wait that has begun and triggers no [`Cno`](crate::Cno).
    pub fn unsignalled(self, is_unsignalled: bool) -> Self {
        Self { is_unsignalled, ..self }
    }

    /// A send whose arrival is signalled even where the peer
    /// [waits for solicited messages](crate::EpBuilder::solicited_wait).
    pub fn solicited(self, is_solicited: bool) -> Self {
        Self { is_solicited, ..self }
    }

    /// It does not start, nor does any later request, while an earlier read or atomic is unfinished.
    pub fn fenced(self, is_fenced: bool) -> Self {
        Self { is_fenced, ..self }
    }
}

impl From<u64> for Work {
    fn from(cookie: u64) -> Self {
        Self::new(cookie)
    }
}
