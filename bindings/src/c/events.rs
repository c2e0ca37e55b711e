//! The queue into which an endpoint's operations complete.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use hawser_transport::raw::{EndpointId, RmaAccess, Sink};
use hawser_transport::{Error, PeerFailure, Status};

use self::hawser_event_kind::*;
use super::argument::{deadline, output, outputs, require};
use super::endpoint::{Access, enter, hawser_endpoint};
use super::peers::{HAWSER_ANY_PEER, hawser_peer};
use super::regions::Regions;
use super::result::hawser_result::{self, HAWSER_OK};
use super::result::{Result, code, fail, peer_of};

/// As the context of a one-sided operation: it is to have no event. If it fails, `hawser_flush` says so.
pub const HAWSER_SILENT: *mut c_void = -1isize as *mut c_void;

/// What an event tells of. Pass over any kind that you do not know.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum hawser_event_kind {
    /// An operation other than a receive has ended.
    HAWSER_EVENT_DONE = 0,
    /// A receive has ended.
    HAWSER_EVENT_RECEIVED = 1,
    /// A peer has failed or left, as `result` says. It follows the events of the operations that this ended.
    HAWSER_EVENT_PEER_FAILED = 2,
    /// A peer's `hawser_put_notify` has taken effect here. The context is the region's, and the tag is the put's.
    HAWSER_EVENT_NOTIFIED = 3,
}

/// The end of an operation, or news of a peer. Fields that do not apply are 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hawser_event {
    /// What happened.
    pub kind: hawser_event_kind,
    /// How it went.
    pub result: hawser_result,
    /// The context that the operation was posted with.
    pub context: *mut c_void,
    /// The sender of the message or the put, or the peer that a failure names.
    pub peer: hawser_peer,
    /// The message's tag.
    pub tag: u64,
    /// The message's length in bytes. With `HAWSER_TRUNCATED`, that is more than the buffer took.
    pub length: usize,
}

// SAFETY: a context is only handed back, never followed.
unsafe impl Send for hawser_event {}

/// A caller's context pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(usize);

impl Context {
    const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    /// Refuses `HAWSER_SILENT`, for an operation that no flush waits for and that therefore needs its event.
    #[inline(always)]
    pub fn with_event(pointer: *mut c_void) -> Result<Self> {
        require(pointer != HAWSER_SILENT, "only a one-sided operation can be HAWSER_SILENT")?;
        Ok(Self::new(pointer))
    }
}

impl hawser_event {
    #[inline(always)]
    fn new(kind: hawser_event_kind, Context(context): Context) -> Self {
        let context = ptr::with_exposed_provenance_mut(context);
        Self { kind, result: HAWSER_OK, context, peer: 0, tag: 0, length: 0 }
    }
}

#[derive(Default)]
pub struct EventQueue {
    /// The first `taken` have been given to the caller.
    queue: Vec<hawser_event>,
    taken: usize,
    /// The cause of each failure in the queue.
    causes: VecDeque<Error>,
    /// For each peer, the first failure of a silent operation that no flush has reported.
    silent_failures: Vec<Error>,
    pub regions: Regions,
}

impl EventQueue {
    #[inline(always)]
    fn push(&mut self, event: hawser_event, result: Result) {
        match result {
            Ok(()) => self.queue.push(event),
            Err(cause) => self.push_failure(event, cause),
        }
    }

    #[cold]
    fn push_failure(&mut self, mut event: hawser_event, cause: Error) {
        event.result = (&cause).into();
        if event.peer == 0 {
            event.peer = peer_of(&cause);
        }
        self.queue.push(event);
        self.causes.push_back(cause);
    }

    #[cold]
    fn keep_for_flush(&mut self, cause: Error) {
        if self.silent_failures.iter().all(|earlier| peer_of(earlier) != peer_of(&cause)) {
            self.silent_failures.push(cause);
        }
    }

    /// How the silent operations to `peer`, or to any, have ended since this was last asked.
    pub fn silent_outcome(&mut self, peer: hawser_peer) -> Result {
        let found = self.silent_failures.iter().position(|cause| peer == HAWSER_ANY_PEER || peer_of(cause) == peer);
        found.map_or(Ok(()), |at| Err(self.silent_failures.remove(at)))
    }

    /// Moves events to `room`, up to the first failure, and says how many. `None` if there are none.
    #[inline(always)]
    fn take(&mut self, room: &mut [MaybeUninit<hawser_event>]) -> Option<usize> {
        let waiting = self.queue.get(self.taken..)?;
        let mut count = waiting.len().min(room.len());
        if count == 0 {
            return None;
        }
        if !self.causes.is_empty() {
            count = self.count_up_to_failure(count);
        }
        match (&self.queue[self.taken..][..count], room) {
            // One event is not worth a call of `memcpy`.
            ([event], [place, ..]) => _ = place.write(*event),
            (events, room) => _ = room[..count].write_copy_of_slice(events),
        }
        self.taken += count;
        if self.taken == self.queue.len() {
            self.queue.clear();
            self.taken = 0;
        } else if self.taken > self.queue.len() / 2 {
            self.drop_taken();
        }
        Some(count)
    }

    /// How many of the next `count` events end with the first failure, which becomes the thread's last error.
    #[cold]
    fn count_up_to_failure(&mut self, count: usize) -> usize {
        let failure = self.queue[self.taken..][..count].iter().position(|event| event.result != HAWSER_OK);
        let Some(position) = failure else { return count };
        self.causes.pop_front().map(fail);
        position + 1
    }

    #[inline(never)]
    fn drop_taken(&mut self) {
        self.queue.drain(..self.taken);
        self.taken = 0;
    }
}

impl Sink for EventQueue {
    type Context = Context;

    fn cancel_key(context: &Context) -> u64 {
        context.0 as u64
    }

    #[inline(always)]
    fn sent(&mut self, context: Context, result: Result) {
        if context != Context::new(HAWSER_SILENT) {
            self.push(hawser_event::new(HAWSER_EVENT_DONE, context), result);
        } else if let Err(cause) = result {
            self.keep_for_flush(cause);
        }
    }

    #[inline(always)]
    fn received(&mut self, context: Context, status: Option<&Status>, result: Result, _last: bool) {
        let mut event = hawser_event::new(HAWSER_EVENT_RECEIVED, context);
        if let Some(Status { source, label, message_len, .. }) = status {
            (event.peer, event.tag, event.length) = (source.to_bits(), label.tag.unwrap_or(0), *message_len);
        }
        self.push(event, result);
    }

    fn accessed(&mut self, access: &RmaAccess) {
        if let (Some(context), Some(tag)) = (self.regions.count(access), access.data) {
            let event = hawser_event::new(HAWSER_EVENT_NOTIFIED, context);
            self.queue.push(hawser_event { peer: access.source.to_bits(), tag, length: access.len, ..event });
        }
    }

    fn peer_failed(&mut self, _: EndpointId, failure: &Arc<PeerFailure>) {
        self.push_failure(hawser_event::new(HAWSER_EVENT_PEER_FAILED, Context::NONE), Error::Peer(Arc::clone(failure)));
    }
}

/// Makes progress without blocking, and gives up to `capacity` events, oldest first. `count` may be 0.
///
/// An event with a failure is the last of its batch, and `hawser_last_error` then describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_poll(
    endpoint: *mut hawser_endpoint,
    events: *mut hawser_event,
    capacity: usize,
    count: *mut usize,
) -> hawser_result {
    code((|| {
        // SAFETY: hawser.h requires an open endpoint, room for `capacity` events and a count to fill.
        let (endpoint, room, count) = unsafe { (enter(endpoint)?, outputs(events, capacity)?, output(count)?) };
        let taken = endpoint.domain.poll(
            #[inline(always)]
            |access| access.sink().take(room),
        );
        count.write(taken.unwrap_or(0));
        Ok(())
    })())
}

/// As `hawser_poll`, but blocks until there is an event, or fails with `HAWSER_TIMED_OUT`.
///
/// It polls for half a millisecond, and then sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_wait(
    endpoint: *mut hawser_endpoint,
    timeout_ms: c_int,
    events: *mut hawser_event,
    capacity: usize,
    count: *mut usize,
) -> hawser_result {
    code((|| {
        // SAFETY: hawser.h requires an open endpoint, room for `capacity` events and a count to fill.
        let (endpoint, room, count) = unsafe { (enter(endpoint)?, outputs(events, capacity)?, output(count)?) };
        require(capacity > 0, "a wait needs room for an event")?;
        let take = |access: &mut Access<'_>| access.sink().take(room);
        let Some(taken) = endpoint.domain.wait(deadline(timeout_ms), take) else { return Err(Error::TimedOut) };
        count.write(taken);
        Ok(())
    })())
}
