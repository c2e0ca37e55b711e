//! Where operations complete.

use std::sync::Arc;
use std::task::Waker;

use dapl_core::engine::activity::Stack;
use hawser_diagnosis::{Frame, Message, Rank};

use super::{EndpointId, Error, Pattern, Peer, PeerFailure, Status};

/// Takes a domain's completions. It is called under the domain's lock, by whichever thread holds that, and possibly
/// inside the call that posts the operation.
pub trait Sink: Send + 'static {
    /// Tells one operation from another. It can point to the caller's own request, which then needs no queue.
    type Context: Copy + Send + 'static;

    /// The number by which the operation is named when it is to be canceled.
    fn cancel_key(context: &Self::Context) -> u64;

    /// An operation other than a receive has ended.
    fn sent(&mut self, context: Self::Context, result: Result<(), Error>);

    /// A receive has ended, or a multi-receive buffer has taken a message.
    ///
    /// There is no `status` if no message matched: the receive failed, or a multi-receive buffer has no room for the
    /// next. `last` is false while such a buffer is still in use.
    fn received(&mut self, context: Self::Context, status: Option<&Status>, result: Result<(), Error>, last: bool);

    /// A peer's one-sided operation has taken effect in a region. It may miss those that are not [counted](super::Counted).
    #[inline(always)]
    fn accessed(&mut self, _access: &RmaAccess) {}

    /// A peer of `endpoint` has failed or closed, and the operations that waited on it have ended.
    ///
    /// A death shows as `Broken`, and then as `Unreachable` once anything connects again, as a watch does.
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

    /// Puts this rank's answer to `hawser status` in the binding's own terms. The `key` of each operation in it is its
    /// cancel key.
    fn describe(&mut self, _rank: &mut Rank, _inquiry: &Inquiry<'_>) {}
}

/// What [`Sink::describe`] may need to know.
pub struct Inquiry<'a> {
    /// The kernel's numbers for the threads that are blocked, in the order of the rank's waits.
    pub threads: &'a [u32],
    /// Describes the messages that a pattern accepts.
    pub accepted_by: &'a dyn Fn(Pattern) -> Message,
    /// A peer's rank in the job.
    pub rank_of: &'a dyn Fn(Peer) -> Option<u32>,
    /// The frames of a stack that are the program's own, or none if the asker wants none.
    pub frames: &'a dyn Fn(&Stack) -> Vec<Frame>,
}

/// A peer's one-sided operation that has taken effect here.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmaAccess {
    /// The context that the region was registered with.
    pub region: u64,
    /// The endpoint that the peer addressed.
    pub endpoint: EndpointId,
    /// The peer.
    pub source: Peer,
    /// Where in the region, as peers name it.
    pub address: u64,
    /// How many of the region's bytes.
    pub len: usize,
    /// Whether it was a put, or an atomic other than a read.
    pub wrote: bool,
    /// Whether it was a get, or an atomic with a result.
    pub fetched: bool,
    /// A put's immediate data.
    pub data: Option<u64>,
}
