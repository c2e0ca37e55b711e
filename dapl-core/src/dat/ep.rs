//! The endpoint.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::provider::{EndpointKey, MAX_HELD, Receive, RequestKind, SharedEngine, post_receive};
use super::{EpBuilder, EpCounters, Evd, Operation, Outstanding, Pz, Segment, Work};
use crate::engine::Adapter;
use crate::types::{Atomic, Close, EpId, EpState, Error, LinkKind, Qualifiers, ReadLimits, RemoteBuffer, Target};

/// An endpoint: one end of a reliable, ordered connection.
///
/// A posting call that succeeds has exactly one [`Completion`](crate::Completion), unless it is
/// [suppressed](Work::suppressed), and one that fails has none. Sends,
/// reads, writes and atomics complete in the order posted, and so do receives. A failed operation breaks the connection
/// and flushes those behind it.
///
/// Dropping an endpoint disconnects it abruptly and abandons its operations without events.
#[derive(Debug)]
pub struct Ep {
    pub(super) engine: Arc<SharedEngine>,
    pub(super) key: EndpointKey,
    id: EpId,
    /// That of `parts`, which posting need not lock.
    zone: AtomicU32,
    parts: Mutex<EpBuilder>,
    /// Whom it last asked for a connection, unless it was reset since.
    target: Mutex<Option<Target>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Ep {
    /// How many bytes an endpoint holds of messages that find no receive, each counting 64 more than its length. The
    /// message that would exceed this breaks the connection with
    /// [`ReceiverNotReady`](crate::DtoError::ReceiverNotReady).
    pub const MAX_HELD_BYTES: usize = MAX_HELD;

    /// Makes an unconnected endpoint that reports everything to `evd`.
    ///
    /// # Errors
    /// If `evd` belongs to another IA.
    pub fn new(pz: &Pz, evd: &Evd) -> Result<Self, Error> {
        Self::builder(pz, evd).build()
    }

    /// Begins an endpoint that reports to `evd` its connection events, and the completions not sent elsewhere.
    pub fn builder(pz: &Pz, evd: &Evd) -> EpBuilder {
        EpBuilder::new(pz).connection_evd(evd).receive_evd(evd).request_evd(evd)
    }

    /// `create` makes the adapter's endpoint, given its context and zone.
    pub(super) fn create(
        parts: &EpBuilder,
        create: fn(&mut Adapter, u64, u32) -> Result<EpId, Error>,
    ) -> Result<Self, Error> {
        let (Pz { engine, zone, .. }, (reporting, srq)) = (&parts.pz, parts.resolve()?);
        let (key, id) = engine.with(|state| {
            state.handler.add_endpoint(reporting, srq, |context| create(&mut state.adapter, context, *zone))
        })?;
        let (engine, zone, parts) = (Arc::clone(engine), (*zone).into(), parts.clone().into());
        Ok(Self { engine, key, id, zone, parts, target: Mutex::default() })
    }

    /// Gives it the zone, EVDs and other choices of `parts`. Its posted receives stay.
    ///
    /// # Errors
    /// As [`EpBuilder::build`]; if the SRQ differs; unless it is unconnected, or set aside; or if it has receives that
    /// would be left in another zone or with no EVD.
    pub fn modify(&self, parts: &EpBuilder) -> Result<(), Error> {
        self.reshape(parts, |adapter| adapter.set_zone(self.id, parts.pz.zone))
    }

    /// `move_zone` has the last word, and does the adapter's part.
    pub(super) fn reshape(
        &self,
        parts: &EpBuilder,
        move_zone: impl FnOnce(&mut Adapter) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.engine.check_same(&parts.pz.engine, "protection zone")?;
        let mut present = lock(&self.parts);
        let (reporting, srq) = parts.resolve()?;
        if srq != present.resolve()?.1 {
            return Err(Error::InvalidParameter("an endpoint's SRQ cannot be changed".into()));
        }
        self.engine.with(|state| {
            let strands = parts.pz.zone != self.zone() || reporting.receive.is_none();
            if strands && state.handler.outstanding(self.key).receives > 0 {
                return Err(Error::InvalidState("the endpoint's posted receives need its zone and a receive EVD"));
            }
            move_zone(&mut state.adapter)?;
            state.handler.endpoint(self.key).reporting = reporting;
            self.zone.store(parts.pz.zone, Ordering::Relaxed);
            Ok(())
        })?;
        *present = parts.clone();
        Ok(())
    }

    /// The name by which events know this endpoint.
    pub fn id(&self) -> EpId {
        self.id
    }

    /// Its protection zone.
    pub fn pz(&self) -> Pz {
        lock(&self.parts).pz.clone()
    }

    #[inline]
    pub(super) fn zone(&self) -> u32 {
        self.zone.load(Ordering::Relaxed)
    }

    /// Where it is in its life cycle. In a forked child it is `Disconnected`.
    pub fn state(&self) -> EpState {
        self.engine
            .with(|state| Ok(state.handler.endpoint(self.key).state(&state.adapter)))
            .unwrap_or(EpState::Disconnected)
    }

    /// Its operations that have not ended.
    pub fn outstanding(&self) -> Outstanding {
        self.engine.with(|state| Ok(state.handler.outstanding(self.key))).unwrap_or_default()
    }

    /// What it has done.
    pub fn counters(&self) -> EpCounters {
        self.engine.with(|state| Ok(state.handler.endpoint(self.key).counters)).unwrap_or_default()
    }

    /// The link that carries its connection, if it has one.
    pub fn link(&self) -> Option<LinkKind> {
        self.ask(|adapter| adapter.ep_link(self.id))
    }

    /// The qualifiers of its connection's two ends, if it has one.
    pub fn qualifiers(&self) -> Option<Qualifiers> {
        self.ask(|adapter| adapter.qualifiers(self.id))
    }

    /// The read limits in force on its verbs connection, or else those that it asks for.
    pub fn read_limits(&self) -> ReadLimits {
        self.ask(|adapter| adapter.read_limits(self.id)).unwrap_or_default()
    }

    /// Sets the read limits that its connections ask for. The device's and the peer's may lower them. Reads and atomics
    /// beyond a limit wait their turn, and at a limit of 0 the peer's processor serves them.
    ///
    /// # Errors
    /// If the endpoint is not `Unconnected`.
    pub fn set_read_limits(&self, limits: ReadLimits) -> Result<(), Error> {
        self.engine.with(|state| state.adapter.set_read_limits(self.id, limits))
    }

    /// Makes now what the RDMA device needs for its next connection, so that connecting is quicker and a shortage shows
    /// here. Without the verbs link it does nothing.
    ///
    /// # Errors
    /// If the endpoint is not unconnected, or the device refuses a queue pair or locked memory.
    pub fn prepare(&self) -> Result<(), Error> {
        self.engine.with(|state| state.adapter.prepare(self.id))?;
        Ok(())
    }

    /// Asks `target` for a connection. One connection event follows: `Established`, or why not.
    ///
    /// # Errors
    /// If the endpoint is not `Unconnected`, or the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA)
    /// or than [`Manager::Cma`](crate::Manager::Cma) allows.
    pub fn connect(&self, target: &Target, private_data: &[u8], timeout: Option<Duration>) -> Result<(), Error> {
        // A CNO's agent may use the endpoint as soon as the events are raised, so they are not raised under this lock.
        let mut last = lock(&self.target);
        self.engine.with(|state| {
            let endpoint = state.handler.endpoint(self.key);
            endpoint.check_free()?;
            state.adapter.connect(self.id, target.clone(), private_data, timeout)?;
            endpoint.counters.connects += 1;
            Ok(())
        })?;
        *last = Some(target.clone());
        drop(last);
        self.engine.with_progress(|_| Ok(()))
    }

    /// Asks for a connection from the service point that `other` is connected to.
    ///
    /// # Errors
    /// As [`Ep::connect`], or unless `other` is `Connected` by its own request.
    pub fn dup_connect(&self, other: &Self, private_data: &[u8], timeout: Option<Duration>) -> Result<(), Error> {
        let target = lock(&other.target).clone().filter(|_| other.state() == EpState::Connected);
        let target =
            target.ok_or(Error::InvalidState("the endpoint to duplicate is not connected by its own request"))?;
        self.connect(&target, private_data, timeout)
    }

    /// Ends the connection, or the attempt at one, without waiting for the peer. A `Disconnected` event follows.
    ///
    /// A graceful close lets posted sends, reads and writes finish and refuses new ones. An abrupt one flushes them, and
    /// may overtake a graceful one. Repeating either does nothing.
    ///
    /// # Errors
    /// If the endpoint is `Unconnected`. Also if the peer could not be told, though the connection has ended.
    pub fn disconnect(&self, close: Close) -> Result<(), Error> {
        self.engine.with_progress(|state| state.handler.disconnect(&mut state.adapter, self.key, close))
    }

    /// Makes a `Disconnected` endpoint `Unconnected` again, and discards the messages that it holds.
    ///
    /// # Errors
    /// If the endpoint is connected, on its way to or from that, or set aside.
    pub fn reset(&self) -> Result<(), Error> {
        self.engine.with(|state| {
            state.handler.endpoint(self.key).check_unreserved()?;
            // The end of the old connection must not flush receives posted for the next.
            state.progress();
            state.adapter.reset(self.id)?;
            state.handler.reset_recv_side(self.key);
            Ok(())
        })?;
        *lock(&self.target) = None;
        Ok(())
    }

    /// Offers `segments` for the next message, in any state. On a `Disconnected` endpoint the receive takes a message
    /// that is still held, or else is flushed.
    ///
    /// A message longer than the segments fails with [`LocalLength`](crate::DtoError::LocalLength).
    ///
    /// # Errors
    /// If a segment is out of bounds, in another protection zone, or overlaps another; the endpoint uses an SRQ; or
    /// [`Error::QueueFull`].
    pub fn post_receive(&self, segments: &[Segment<'_>], work: impl Into<Work>) -> Result<(), Error> {
        let receive = Receive::new(Segment::lend_to_fill(segments, &self.engine, self.zone())?, work.into());
        self.engine.with(|state| {
            let len = receive.len();
            post_receive(state, state.handler.queue_of(self.key)?, receive)?;
            state.handler.endpoint(self.key).counters.post(Operation::Receive, len);
            if state.adapter.ep_state(self.id) == Some(EpState::Disconnected) {
                state.handler.flush_receives(self.key);
                state.notify();
            }
            Ok(())
        })
    }

    /// Sends `segments` as one message. It completes when the peer has it, in a receive or
    /// [held](Ep::MAX_HELD_BYTES) for one. On verbs it completes when the peer's card has it, so a message that the peer
    /// then refuses shows only in the end of the connection.
    ///
    /// # Errors
    /// If a segment is out of bounds or in another protection zone; or unless the endpoint is `Connected`, or
    /// `Disconnected`, when the operation is flushed.
    pub fn post_send(&self, segments: &[Segment<'_>], work: impl Into<Work>) -> Result<(), Error> {
        self.post(RequestKind::Send, segments, work.into())
    }

    /// Writes `segments` to the peer's memory at `to`. It completes when the bytes are in place, or with
    /// [`RemoteAccess`](crate::DtoError::RemoteAccess) if the peer's key, bounds, rights or zone forbid it.
    ///
    /// # Errors
    /// As [`Ep::post_send`].
    pub fn post_write(&self, segments: &[Segment<'_>], to: RemoteBuffer, work: impl Into<Work>) -> Result<(), Error> {
        self.post(RequestKind::Write(to), segments, work.into())
    }

    /// As [`Ep::post_write`], and then uses up one of the peer's receives, whose completion carries
    /// [`immediate`](crate::Completion::immediate). It keeps its place among the messages, and is held as they are.
    ///
    /// # Errors
    /// As [`Ep::post_send`].
    pub fn post_write_with_immediate(
        &self,
        segments: &[Segment<'_>],
        to: RemoteBuffer,
        immediate: u32,
        work: impl Into<Work>,
    ) -> Result<(), Error> {
        self.post(RequestKind::WriteWithImmediate(to, immediate), segments, work.into())
    }

    /// Applies `atomic` to the peer's word `at`, and puts the word's earlier value in `result`. The peer's region needs
    /// both rights.
    ///
    /// # Errors
    /// As [`Ep::post_send`], or unless `result` is 8 bytes long and both it and `at` are aligned to 8 bytes.
    pub fn post_atomic(
        &self,
        result: Segment<'_>,
        at: RemoteBuffer,
        atomic: Atomic,
        work: impl Into<Work>,
    ) -> Result<(), Error> {
        result.check_word()?;
        if !at.address.is_multiple_of(8) {
            return Err(Error::InvalidParameter(format!("an atomic's address {:#x} is no multiple of 8", at.address)));
        }
        self.post(RequestKind::Atomic(at, atomic), &[result], work.into())
    }

    /// Fills `segments` from the peer's memory at `from`. It is checked as [`Ep::post_write`] is.
    ///
    /// # Errors
    /// As [`Ep::post_send`], or if segments overlap.
    pub fn post_read(&self, segments: &[Segment<'_>], from: RemoteBuffer, work: impl Into<Work>) -> Result<(), Error> {
        self.post(RequestKind::Read(from), segments, work.into())
    }

    /// Each kind of request gets its own copy, with the tests of the kind folded away.
    #[inline(always)]
    fn post(&self, kind: RequestKind, segments: &[Segment<'_>], work: Work) -> Result<(), Error> {
        let lent = if kind.operation().fetches() {
            Segment::lend_to_fill(segments, &self.engine, self.zone())?
        } else {
            Segment::lend(segments, &self.engine, self.zone())?
        };
        let state = &mut *self.engine.get()?.lock();
        state.handler.post_request(&mut state.adapter, self.key, kind, lent, work)
    }

    fn ask<T>(&self, question: impl FnOnce(&Adapter) -> Option<T>) -> Option<T> {
        self.engine.with(|state| Ok(question(&state.adapter))).ok().flatten()
    }
}

impl Drop for Ep {
    fn drop(&mut self) {
        self.engine.unless_forked(|state| {
            state.handler.remove_endpoint(&mut state.adapter, self.key);
            state.notify();
        });
    }
}
