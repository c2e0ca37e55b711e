//! The short path, as calls of its own.
//!
//! Each does the common case or nothing. A binding tries one first, and makes the general call from a function that is
//! not inlined. The common case then pays for no error value, no spilled register and no clean-up.

use dapl_core::engine::State;

use super::{Access, Buffer, Domain, EndpointId, Envelope, Pattern, Sink};
use crate::types::{Peer, Status};
use crate::worker::Worker;

/// The longest buffer for [`Domain::try_receive`] to wait with. A longer message comes in parts, and needs a receive
/// that is posted.
const MAX_AWAITED: usize = 16 << 10;

/// A locked [`Domain`], for the calls that complete no operation and leave no work for a pass.
pub struct Short<'a, S: Sink>(&'a mut State<Worker<S>>);

impl<S: Sink> Short<'_, S> {
    /// The domain's sink.
    #[inline(always)]
    pub fn sink(&mut self) -> &mut S {
        &mut self.0.handler.tagged.sink
    }

    /// As [`Access::try_send`].
    #[inline(always)]
    pub fn try_send(&mut self, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
        Access(self.0).try_send(to, envelope, body)
    }

    /// As [`Access::try_inject`].
    #[inline(always)]
    pub fn try_inject(&mut self, to: Peer, envelope: Envelope, body: &Buffer) -> bool {
        Access(self.0).try_inject(to, envelope, body)
    }

    /// As [`Access::has_nothing_for`].
    #[inline(always)]
    pub fn has_nothing_for(&mut self, endpoint: EndpointId, pattern: Pattern) -> bool {
        Access(self.0).has_nothing_for(endpoint, pattern)
    }

    /// Stands for a [`Domain::poll`] whose caller has nothing, if a pass would find nothing either. False if the poll
    /// must be made.
    #[inline(always)]
    pub fn try_count_empty_poll(&mut self) -> bool {
        let is_empty = self.0.try_count_empty_poll();
        if is_empty {
            self.0.handler.pool.channels.count_empty_poll();
        }
        is_empty
    }

    /// Posts a receive, if there is no early message and its source is connected. Only then is `context` called.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        endpoint: EndpointId,
        pattern: Pattern,
        buffer: Buffer,
        context: impl FnOnce(&mut S) -> S::Context,
    ) -> bool {
        let worker = &mut self.0.handler;
        worker.tagged.try_post(&mut worker.pool.channels, endpoint, pattern, buffer, context).is_ok()
    }
}

impl<S: Sink> Domain<S> {
    /// Runs `work` if this thread can take the lock without a locked instruction, and otherwise returns false.
    #[inline(always)]
    pub fn try_short(&self, work: impl FnOnce(&mut Short<'_, S>) -> bool) -> bool {
        self.engine.try_with(
            #[inline(always)]
            |state| work(&mut Short(state)),
        )
    }

    /// The short path of a blocking receive, which needs no request: it fills `buffer` and calls `done`, under the lock.
    ///
    /// It takes an early message, or while no receive is posted, spins for a few microseconds on the shm rings. False
    /// if anything else happens first, and then nothing has changed.
    #[inline(always)]
    pub fn try_receive(
        &self,
        endpoint: EndpointId,
        pattern: Pattern,
        buffer: &mut Buffer,
        mut done: impl FnMut(&Status),
    ) -> bool {
        let mut state = self.engine.lock();
        let is_received = if state.handler.tagged.is_idle(endpoint) {
            buffer.len() <= MAX_AWAITED
                && state.await_message(
                    #[inline(always)]
                    |worker, context, head, body| {
                        let status = worker.try_receive_arrival(context, head, body, (endpoint, pattern), buffer);
                        status.inspect(&mut done).is_some()
                    },
                )
        } else {
            try_receive_early(&mut state.handler, endpoint, pattern, buffer, done)
        };
        let State { adapter, handler, .. } = &mut *state;
        handler.settle_arrivals(adapter);
        is_received
    }

    /// The short path of a blocking probe. While nothing is posted or early, it spins for a few microseconds on the shm
    /// rings, and describes the first message to come if `pattern` accepts that.
    ///
    /// The message stays in its ring, so that its receive copies it only once. It is the next to be matched.
    #[inline(always)]
    pub fn try_peek(&self, endpoint: EndpointId, pattern: Pattern) -> Option<Status> {
        let mut state = self.engine.lock();
        let mut found = None;
        if state.handler.tagged.is_idle(endpoint) {
            state.await_message(
                #[inline(always)]
                |worker, context, head, body| {
                    found = worker.peek_arrival(context, head, body, (endpoint, pattern));
                    false
                },
            );
        }
        found
    }
}

#[inline(never)]
fn try_receive_early<S: Sink>(
    worker: &mut Worker<S>,
    endpoint: EndpointId,
    pattern: Pattern,
    buffer: &mut Buffer,
    done: impl FnOnce(&Status),
) -> bool {
    worker.try_receive_early(endpoint, pattern, buffer).inspect(done).is_some()
}
