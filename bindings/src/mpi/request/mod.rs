//! Requests, into which operations complete in place.
//!
//! They live in the domain's [`Sink`], so its lock guards them all, at every threading level.

mod all;
mod array;
mod deferred;
mod fortran;
mod hold;
mod pending;
mod pool;
mod single;
mod some;
mod transfer;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::raw::{Claim, EndpointId, Inquiry, Sink, activity};
use hawser_transport::{Error, FailureKind, Peer, PeerFailure};

pub use self::fortran::find_integer_offset;
pub use self::hold::Hold;
pub use self::pending::Pending;
pub use self::pool::Requests;
pub use self::single::{complete, wait_while};
pub use self::transfer::Ledger;
use super::abi::{self, Class, Handle};
use super::entry::Entry;
use super::job::Job;
use super::message::Persistent;
use super::status::{Origin, Status};
use super::{collective, communicator, deaths, diagnosis, error};

pub fn entries() -> Vec<Entry> {
    [single::entries(), all::entries(), some::entries(), fortran::entries(), hold::entries()].concat()
}

/// Names a request of the [`Requests`], which alone can reach it, or one of their one-sided transfers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RequestId(NonNull<Request>);

// SAFETY: it is dereferenced only through the pool, under the domain's lock.
unsafe impl Send for RequestId {}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// The program holds it, and has yet to see it complete.
    Active,
    /// Complete from the start, and the handle of any number of operations.
    Shared,
    /// A persistent request that is not started.
    Inactive,
    /// A message that a probe has matched.
    Message,
    /// The program has freed it, and it goes back to the pool when its operation ends.
    Detached,
    /// The same for the copy of a buffered send.
    Buffered,
    Free,
}

/// What a request's receive takes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Receives {
    Nothing,
    /// Whatever its collective is sent.
    ForCollective,
    FromOne,
    FromAny,
    /// Its source has finalized. As without Hawser it stays pending, so that the program can poll and cancel it.
    FromFinalized,
}

/// In the pool, its optional fields are `None`.
#[repr(C)]
pub struct Request {
    pub state: State,
    /// How many of its operations have yet to end. An exchange has two, and so has a collective with a deferred step.
    pub pending: u8,
    pub receives: Receives,
    /// Its Fortran integer. Open MPI reads that through a handle, and the odd address tells ours from its own.
    integer: [u8; 4],
    handle: Handle,
    /// Whose handler its errors go to.
    pub comm: Handle,
    pub origin: Origin,
    pub len: usize,
    error: Option<Box<Error>>,
    pub details: Option<Box<Details>>,
    /// Where its send goes, if it has one.
    pub destination: Peer,
    next_free: Option<RequestId>,
}

pub enum Details {
    Persistent(Persistent),
    Claimed(Claim),
    Collective(Box<collective::CollectiveRequest>),
}

/// Why a request failed. It is raised once the lock is free.
pub struct Failure {
    comm: Handle,
    pub error: Error,
}

impl Request {
    #[inline(always)]
    pub fn handle(&self) -> Handle {
        self.handle
    }

    #[inline(always)]
    fn is_persistent(&self) -> bool {
        match self.details.as_deref() {
            Some(Details::Persistent(_)) => true,
            Some(Details::Collective(kept)) => kept.is_persistent,
            Some(Details::Claimed(_)) | None => false,
        }
    }

    /// Readies it for `pending` operations, whose status is empty unless one receives a message.
    #[inline(always)]
    pub fn activate(&mut self, comm: Handle, pending: u8, receives: Receives) {
        self.state = State::Active;
        self.pending = pending;
        self.receives = receives;
        self.comm = comm;
        if matches!(receives, Receives::Nothing | Receives::ForCollective) {
            self.origin = Origin::any();
            self.len = 0;
        }
    }

    /// Writes the status of a complete request, and gives its failure.
    ///
    /// # Safety
    ///
    /// `status` is writable, or ignored.
    #[inline(always)]
    unsafe fn report(&self, status: Status) -> Result<(), Box<Failure>> {
        let is_cancelled = matches!(self.error.as_deref(), Some(Error::Canceled));
        // SAFETY: `set` asks of `status` just what `report` does.
        unsafe { status.set(self.origin, self.len, is_cancelled) };
        match self.error.as_deref() {
            Some(error) if !is_cancelled => Err(Failure::new(self.comm, error)),
            _ => Ok(()),
        }
    }

    fn has_failed(&self) -> bool {
        !matches!(self.error.as_deref(), None | Some(Error::Canceled))
    }

    fn has_lost_peer(&self) -> bool {
        matches!(self.error.as_deref(), Some(Error::Peer(_)))
    }

    /// Keeps the first error.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if !matches!(error, Error::Canceled) {
            HAS_HAD_FAILURES.store(true, Relaxed);
        }
        self.error.get_or_insert_with(|| Box::new(error));
    }
}

impl Failure {
    #[cold]
    pub fn new(comm: Handle, error: &Error) -> Box<Self> {
        Box::new(Self { comm, error: error.clone() })
    }

    /// The error code, for `call` to return or to put in a status.
    pub fn code(&self, call: &str) -> c_int {
        match &self.error {
            Error::Truncated { .. } => abi::get().class(Class::Truncate),
            Error::Peer(failure) if has_finalized(&self.error) => {
                error::code_for(&format!("{call} failed in Hawser: {} has finalized", failure.name()))
            }
            error => error::code_for(&format!("{call} failed in Hawser: {error}")),
        }
    }

    /// Calls the communicator's handler, and gives `code` back.
    fn raise_as(&self, code: c_int) -> c_int {
        // The program may have freed the communicator, and its handler with it.
        if communicator::members_of(self.comm).is_some() {
            error::raise_code(self.comm, code)
        } else if communicator::members_of(abi::get().comm_world).is_some() && matches!(self.error, Error::Peer(_)) {
            error::raise_code(abi::get().comm_world, code)
        } else {
            code
        }
    }

    #[cold]
    pub fn raise(&self, call: &str) -> c_int {
        self.raise_as(self.code(call))
    }
}

/// Whether `error` says only that the peer has finalized.
pub fn has_finalized(error: &Error) -> bool {
    matches!(error, Error::Peer(failure) if failure.kind == FailureKind::Closed)
}

/// Spares a long wait the lock while no peer has died.
static HAS_LOST_PEERS: AtomicBool = AtomicBool::new(false);

/// Set now and then while a call is blocked on any source.
static AWAITS_ANY_SOURCE: AtomicBool = AtomicBool::new(false);

/// Spares `MPI_Waitall` a search for failed requests while there have been none.
static HAS_HAD_FAILURES: AtomicBool = AtomicBool::new(false);

impl Sink for Requests {
    type Context = RequestId;

    #[inline(always)]
    fn cancel_key(id: &RequestId) -> u64 {
        id.0.addr().get() as u64
    }

    #[inline]
    fn sent(&mut self, id: RequestId, result: Result<(), Error>) {
        if let Some(key) = id.as_transfer() {
            return self.end_transfer(key, result);
        }
        // Sending to a rank that finalizes without a receive is no error in any MPI.
        if let Err(error) = result
            && !has_finalized(&error)
        {
            self[id].fail(error);
        }
        if self[id].receives == Receives::ForCollective && self[id].pending > 1 {
            self.due.push(id);
        }
        self.end_operation(id);
    }

    #[inline(always)]
    fn received(
        &mut self,
        id: RequestId,
        status: Option<&hawser_transport::Status>,
        result: Result<(), Error>,
        _: bool,
    ) {
        let request = &mut self[id];
        request.origin = status.map_or_else(Origin::any, |status| Origin(status.label.tag.unwrap_or(0)));
        request.len = status.map_or(0, |status| status.len);
        if let Err(error) = result {
            let is_stranded = status.is_none() && has_finalized(&error);
            request.fail(error);
            if is_stranded {
                request.receives = Receives::FromFinalized;
                return;
            }
        }
        self.end_operation(id);
    }

    fn describe(&mut self, rank: &mut hawser_diagnosis::Rank, inquiry: &Inquiry<'_>) {
        diagnosis::describe(self, rank, inquiry);
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        if failure.kind != FailureKind::Closed {
            self.lose(failure);
        }
    }
}

impl Requests {
    fn lose(&mut self, failure: &Arc<PeerFailure>) {
        if self.lost.iter().all(|lost| lost.peer != failure.peer) {
            self.lost.push(Arc::clone(failure));
            HAS_LOST_PEERS.store(true, Relaxed);
        }
    }

    #[inline(always)]
    fn may_have_failures(&self) -> bool {
        HAS_HAD_FAILURES.load(Relaxed) || !self.lost.is_empty()
    }

    /// For a caller that would wait for ever for this pending request. Ends a receive whose source has finalized, with
    /// that error.
    #[inline(always)]
    fn end_if_stranded(&mut self, id: RequestId) {
        self.awaited = Some(id);
        match self[id].receives {
            Receives::FromFinalized => {
                self[id].receives = Receives::FromOne;
                self.end_operation(id);
            }
            Receives::FromAny => self.await_any_source(),
            _ => {}
        }
    }

    /// A blocking call has looked in vain for a message from any source. A sleeping one looks every half millisecond.
    #[inline(always)]
    pub fn await_any_source(&mut self) {
        self.any_source_looks = self.any_source_looks.wrapping_add(1);
        if self.any_source_looks == 0 {
            AWAITS_ANY_SOURCE.store(true, Relaxed);
        }
    }

    #[inline(always)]
    pub fn has_lost_peers(&self) -> bool {
        !self.lost.is_empty()
    }

    /// The failure of a member of `comm`, for which a receive from any source might wait for ever.
    #[inline(always)]
    pub fn lost_member(&self, comm: Handle) -> Option<Error> {
        if self.lost.is_empty() { None } else { self.find_lost_member(comm) }
    }

    #[cold]
    fn find_lost_member(&self, comm: Handle) -> Option<Error> {
        self.lost_among(&communicator::members_of(comm)?)
    }

    pub fn lost_peers(&self) -> impl Iterator<Item = Peer> {
        self.lost.iter().map(|lost| lost.peer)
    }

    /// The failure of one of `members`, if any has died.
    pub fn lost_among(&self, members: &[Peer]) -> Option<Error> {
        self.lost.iter().find(|lost| members.contains(&lost.peer)).cloned().map(Error::Peer)
    }
}

/// Surveys the job for dead ranks now and then, while a call is blocked on any source.
pub fn search_for_dead_sources(job: &Job) {
    if !AWAITS_ANY_SOURCE.load(Relaxed) {
        return;
    }
    AWAITS_ANY_SOURCE.store(false, Relaxed);
    let (long_waits, _) = activity::waits();
    let thread = activity::this_thread();
    if let Some(wait) = long_waits.iter().find(|wait| wait.thread == thread) {
        deaths::search(job, wait.began);
    }
}

/// Fails the receives that a dead peer leaves waiting although they do not name it: those from any source, and those
/// of an exchange whose send has failed.
pub fn fail_hopeless_receives(job: &Job) {
    if !HAS_LOST_PEERS.load(Relaxed) {
        return;
    }
    job.domain.with(|access| {
        for id in access.sink().ids() {
            let requests = &*access.sink();
            let request = &requests[id];
            let error = match (request.state, request.pending, request.receives) {
                (State::Active, 1.., Receives::FromAny) => requests.lost_member(request.comm),
                (State::Active, 1.., Receives::FromOne) => request.error.as_deref().cloned(),
                _ => None,
            };
            if let Some(error) = error
                && access.cancel(job.endpoint, Requests::cancel_key(&id))
            {
                access.sink()[id].error = Some(Box::new(error));
            }
        }
    });
}
