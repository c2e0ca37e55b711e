//! The layer under the safe API, for bindings that keep their own requests and buffers.
//!
//! A [`Domain`] holds endpoints that progress together. Operations are posted through its [`Access`], each with a
//! context of the caller's choosing, and complete into its [`Sink`].

mod access;
mod blocking;
mod domain;
mod group;
mod one_sided;
mod peers;
mod sharing;

use std::sync::Arc;
use std::task::Waker;

pub use access::Access;
pub use dapl_core::engine::{Buffer, Layout, WakeupFd};
pub use domain::Domain;
pub use group::Group;
pub use one_sided::{Atomic, Visit};

pub use crate::collective::{Block, Blocks, Collective, Operands};
pub use crate::reduce::{CombineFn, Operator};
use crate::{Error, PeerFailure, Status};

/// Takes a domain's completions. It is called under the domain's lock, by whichever thread holds that, and possibly
/// inside the call that posts the operation.
pub trait Sink: Send + 'static {
    /// Tells one operation from another.
    type Context: Copy + Send + 'static;

    /// An operation other than a receive has ended.
    fn sent(&mut self, context: Self::Context, result: Result<(), Error>);

    /// A receive has ended, or a multi-receive buffer has taken a message.
    ///
    /// There is no `status` if no message matched: the receive failed, or a multi-receive buffer has no room for the
    /// next. `last` is false while such a buffer is still in use.
    fn received(&mut self, context: Self::Context, status: Option<&Status>, result: Result<(), Error>, last: bool);

    /// A peer's one-sided operation has taken effect in a region.
    #[inline(always)]
    fn visited(&mut self, _visit: &Visit) {}

    /// A peer of `endpoint` has failed or closed, and the operations that waited on it have ended.
    ///
    /// A death shows as `Broken`, and then as `Unreachable` once anything connects again, as a
    /// [watch](Access::watch) does.
    fn peer_failed(&mut self, _endpoint: EndpointId, _failure: &Arc<PeerFailure>) {}

    /// The tasks to wake once the domain is unlocked.
    #[inline(always)]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        None
    }

    /// Whether a task waits for a completion without polling. Senders are then not held to the early-message budget
    /// for long, as with a caller that polls in vain.
    fn has_waiters(&self) -> bool {
        false
    }
}

/// Names an endpoint of a [`Domain`]. Once that is closed, calls with it fail with [`Error::Closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId {
    pub(crate) index: u32,
    pub(crate) serial: u32,
}

/// The right to an early message that no other receive can match.
#[derive(Debug)]
#[must_use = "a claimed message is kept until it is received or discarded"]
pub struct Claim {
    pub(crate) serial: u32,
    pub(crate) number: u32,
}

impl Claim {
    /// The claim as a number, never 0, for a C caller to keep.
    pub fn into_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.number)
    }

    /// The claim that [`into_bits`](Self::into_bits) gave. Any other is refused when it is used.
    pub fn from_bits(bits: u64) -> Self {
        Self { serial: (bits >> 32) as u32, number: bits as u32 }
    }
}
