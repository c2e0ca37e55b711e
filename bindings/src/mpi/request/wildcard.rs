//! Finds out whether a receive from any source still has a possible sender.
//!
//! Only a connection shows a death, and a rank cannot connect to every member of a large communicator. One living member
//! is enough, so a rank that waits long connects to the next, and goes further only past those that have gone.

#![deny(unsafe_code)]

use std::sync::Arc;

use hawser_transport::{FailureKind, Peer, PeerFailure};

use super::{Requests, ask_for_tending};
use crate::mpi::abi::Handle;
use crate::mpi::communicator;
use crate::mpi::job::{Access, Job};

/// A sleeping wait looks so many times in about half a second. It is prime, so that receives on several communicators
/// all get their turn.
const LOOKS_PER_CHECK: u32 = 1021;

#[derive(Default)]
pub struct Senders {
    looks: u32,
    /// The communicator that is due for a check.
    awaited: Option<Handle>,
    /// The peers that a check has asked for a connection.
    checked: Vec<Peer>,
    /// The peers that have finalized, or that a check could not reach and so may have.
    gone: Vec<Arc<PeerFailure>>,
}

impl Senders {
    /// Notes a failure. False if it may mean only that the peer has finalized.
    pub(super) fn is_death(&mut self, failure: &Arc<PeerFailure>) -> bool {
        let was_checked = self.checked.extract_if(.., |peer| *peer == failure.peer).count() > 0;
        let may_have_finalized =
            failure.kind == FailureKind::Closed || (failure.kind == FailureKind::Unreachable && was_checked);
        if may_have_finalized && self.failure_of(failure.peer).is_none() {
            self.gone.push(Arc::clone(failure));
        }
        !may_have_finalized
    }

    fn failure_of(&self, peer: Peer) -> Option<&Arc<PeerFailure>> {
        self.gone.iter().find(|failure| failure.peer == peer)
    }
}

impl Requests {
    /// A blocking call has looked in vain for a message from any source on `comm`.
    #[inline(always)]
    pub fn await_any_source(&mut self, comm: Handle) {
        self.senders.looks += 1;
        if self.senders.looks == LOOKS_PER_CHECK {
            self.senders.looks = 0;
            self.senders.awaited = Some(comm);
            ask_for_tending();
        }
    }
}

/// Makes the check that is due, if one is.
pub fn check_senders(job: &Job, access: &mut Access<'_>) {
    let Some(members) = access.sink().senders.awaited.take().and_then(communicator::members_of) else { return };
    let me = members.iter().position(|&member| member == job.members[job.rank]).unwrap_or(0);
    // Each that has gone adds one to the number that are checked, so that a job which has mostly died is soon known.
    let (mut wanted, mut unreachable, mut has_sender) = (1, None, false);
    for &peer in members[me + 1..].iter().chain(&members[..me]) {
        let senders = &mut access.sink().senders;
        if let Some(failure) = senders.failure_of(peer) {
            unreachable = unreachable.or_else(|| (failure.kind != FailureKind::Closed).then(|| Arc::clone(failure)));
            wanted += 1;
            continue;
        }
        has_sender = true;
        if !senders.checked.contains(&peer) {
            senders.checked.push(peer);
        }
        // The connection stays when the watch ends, and a failure comes to the sink.
        if access.watch(peer).is_ok() {
            access.unwatch(peer);
        }
        wanted -= 1;
        if wanted == 0 {
            break;
        }
    }
    if let (false, Some(failure)) = (has_sender, unreachable) {
        access.sink().lose(&failure);
    }
}
