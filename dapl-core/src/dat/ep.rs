//! The endpoint.

use std::time::Duration;

use super::provider::{EndpointKey, HELD_LIMIT, Receive, Routes, Transfer, post_receive};
use super::{Evd, Operation, Pz, Segment, Srq};
use crate::engine::{Adapter, Buffer};
use crate::{Atomic, Close, EpId, EpState, Error, LinkKind, Qualifiers, ReadLimits, RemoteBuffer, Target};

/// An endpoint: one end of a reliable, ordered connection.
///
/// A posting call that succeeds has exactly one [`Completion`](crate::Completion), and one that fails has none. Sends,
/// reads, writes and atomics complete in the order posted, and so do receives. A failed operation breaks the connection
/// and flushes those behind it.
///
/// Dropping an endpoint disconnects it abruptly and abandons its operations without events.
#[derive(Debug)]
pub struct Ep {
    pub(super) key: EndpointKey,
    id: EpId,
    parts: EpBuilder,
}

/// The choices for a new [`Ep`], made by [`Ep::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EpBuilder {
    pz: Pz,
    receive: Evd,
    request: Evd,
    connection: Evd,
    srq: Option<Srq>,
}

impl EpBuilder {
    /// Sends the completions of receives to `evd`.
    pub fn receive_evd(self, evd: &Evd) -> Self {
        Self { receive: evd.clone(), ..self }
    }

    /// Sends the completions of sends, reads, writes and atomics to `evd`.
    pub fn request_evd(self, evd: &Evd) -> Self {
        Self { request: evd.clone(), ..self }
    }

    /// Takes receives from `srq`.
    pub fn srq(self, srq: &Srq) -> Self {
        Self { srq: Some(srq.clone()), ..self }
    }

    /// Makes an unconnected endpoint.
    ///
    /// # Errors
    /// If an EVD belongs to another IA, or the SRQ to another protection zone.
    pub fn build(&self) -> Result<Ep, Error> {
        self.build_with(|adapter, context, zone| Ok(adapter.create_ep(context, zone)))
    }

    /// `create` makes the adapter's endpoint, given its context and zone.
    pub(super) fn build_with(&self, create: fn(&mut Adapter, u64, u32) -> Result<EpId, Error>) -> Result<Ep, Error> {
        let Pz { device, zone } = &self.pz;
        let routes = Routes {
            receive: self.receive.serve(device)?,
            request: self.request.serve(device)?,
            connection: self.connection.serve(device)?,
        };
        let srq = self.srq.as_ref().map(|srq| srq.serve(&self.pz)).transpose()?;
        let (key, id) = device.with(|state| {
            state.handler.add_endpoint(routes, srq, |context| create(&mut state.adapter, context, *zone))
        })?;
        Ok(Ep { key, id, parts: self.clone() })
    }
}

impl Ep {
    /// How many bytes an endpoint holds of messages that find no receive, each counting 64 more than its length. The
    /// message that would exceed this breaks the connection with
    /// [`ReceiverNotReady`](crate::DtoError::ReceiverNotReady).
    pub const MAX_HELD_BYTES: usize = HELD_LIMIT;

    /// Makes an unconnected endpoint that reports everything to `evd`.
    ///
    /// # Errors
    /// If `evd` belongs to another IA.
    pub fn new(pz: &Pz, evd: &Evd) -> Result<Self, Error> {
        Self::builder(pz, evd).build()
    }

    /// Begins an endpoint that reports to `evd` its connection events, and the completions not sent elsewhere.
    pub fn builder(pz: &Pz, evd: &Evd) -> EpBuilder {
        EpBuilder { pz: pz.clone(), receive: evd.clone(), request: evd.clone(), connection: evd.clone(), srq: None }
    }

    /// The name by which events know this endpoint.
    pub fn id(&self) -> EpId {
        self.id
    }

    /// Its protection zone.
    pub fn pz(&self) -> &Pz {
        &self.parts.pz
    }

    /// Where it is in its life cycle. In a forked child it is `Disconnected`.
    pub fn state(&self) -> EpState {
        self.ask(|adapter| adapter.ep_state(self.id)).unwrap_or(EpState::Disconnected)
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
        self.pz().device.with(|state| state.adapter.set_read_limits(self.id, limits))
    }

    /// Asks `target` for a connection. One connection event follows: `Established`, or why not.
    ///
    /// # Errors
    /// If the endpoint is not `Unconnected`, or the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA)
    /// or than [`Manager::Cma`](crate::Manager::Cma) allows.
    pub fn connect(&self, target: &Target, private_data: &[u8], timeout: Option<Duration>) -> Result<(), Error> {
        self.pz().device.change(|state| state.adapter.connect(self.id, target.clone(), private_data, timeout))
    }

    /// Ends the connection, or the attempt at one, without waiting for the peer. A `Disconnected` event follows.
    ///
    /// A graceful close lets posted sends, reads and writes finish and refuses new ones. An abrupt one flushes them, and
    /// may overtake a graceful one. Repeating either does nothing.
    ///
    /// # Errors
    /// If the endpoint is `Unconnected`. Also if the peer could not be told, though the connection has ended.
    pub fn disconnect(&self, close: Close) -> Result<(), Error> {
        self.pz().device.change(|state| state.adapter.disconnect(self.id, close))
    }

    /// Makes a `Disconnected` endpoint `Unconnected` again, and discards the messages that it holds.
    ///
    /// # Errors
    /// If the endpoint is connected, or on its way to or from that.
    pub fn reset(&self) -> Result<(), Error> {
        self.pz().device.with(|state| {
            // The end of the old connection must not flush receives posted for the next.
            state.progress();
            state.adapter.reset(self.id)?;
            state.handler.reset_inbox(self.key);
            Ok(())
        })
    }

    /// Offers `segments` for the next message, in any state. On a `Disconnected` endpoint the receive takes a message
    /// that is still held, or else is flushed.
    ///
    /// A message longer than the segments fails with [`LocalLength`](crate::DtoError::LocalLength).
    ///
    /// # Errors
    /// If a segment is out of bounds, in another protection zone, or overlaps another; or the endpoint uses an SRQ.
    pub fn post_receive(&self, segments: &[Segment<'_>], cookie: u64) -> Result<(), Error> {
        if self.parts.srq.is_some() {
            return Err(Error::InvalidState("this endpoint takes its receives from an SRQ; post them there"));
        }
        let receive = Receive::new(Segment::lend_to_fill(segments, self.pz())?, cookie);
        self.pz().device.with(|state| {
            post_receive(state, state.handler.queue_of(self.key), receive);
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
    pub fn post_send(&self, segments: &[Segment<'_>], cookie: u64) -> Result<(), Error> {
        self.post(Operation::Send, segments, cookie, |adapter, buffer, ticket| {
            adapter.send_confirmed(self.id, [0; 3], buffer, ticket);
        })
    }

    /// Writes `segments` to the peer's memory at `to`. It completes when the bytes are in place, or with
    /// [`RemoteAccess`](crate::DtoError::RemoteAccess) if the peer's key, bounds, rights or zone forbid it.
    ///
    /// # Errors
    /// As [`Ep::post_send`].
    pub fn post_write(&self, segments: &[Segment<'_>], to: RemoteBuffer, cookie: u64) -> Result<(), Error> {
        self.post(Operation::Write, segments, cookie, |adapter, buffer, ticket| {
            adapter.write(self.id, buffer, to, ticket)
        })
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
        cookie: u64,
    ) -> Result<(), Error> {
        self.post(Operation::Write, segments, cookie, |adapter, buffer, ticket| {
            adapter.write_with_immediate(self.id, buffer, to, immediate, ticket)
        })
    }

    /// Applies `atomic` to the peer's word `at`, and puts the word's earlier value in `result`. The peer's region needs
    /// both rights.
    ///
    /// # Errors
    /// As [`Ep::post_send`], or unless `result` is 8 bytes long and both it and `at` are aligned to 8 bytes.
    pub fn post_atomic(&self, result: Segment<'_>, at: RemoteBuffer, atomic: Atomic, cookie: u64) -> Result<(), Error> {
        result.check_word()?;
        if !at.address.is_multiple_of(8) {
            return Err(Error::InvalidParameter(format!("an atomic's address {:#x} is no multiple of 8", at.address)));
        }
        self.post(Operation::Atomic, &[result], cookie, |adapter, buffer, ticket| {
            adapter.atomic(self.id, atomic, buffer, at, ticket)
        })
    }

    /// Fills `segments` from the peer's memory at `from`. It is checked as [`Ep::post_write`] is.
    ///
    /// # Errors
    /// As [`Ep::post_send`], or if segments overlap.
    pub fn post_read(&self, segments: &[Segment<'_>], from: RemoteBuffer, cookie: u64) -> Result<(), Error> {
        self.post(Operation::Read, segments, cookie, |adapter, buffer, ticket| {
            adapter.read(self.id, buffer, from, ticket)
        })
    }

    fn post(
        &self,
        operation: Operation,
        segments: &[Segment<'_>],
        cookie: u64,
        start: impl FnOnce(&mut Adapter, Buffer, u64),
    ) -> Result<(), Error> {
        let lend = if operation == Operation::Read { Segment::lend_to_fill } else { Segment::lend };
        let (buffer, _lease) = lend(segments, self.pz())?;
        let transfer = Transfer { operation, cookie, len: buffer.len(), immediate: None, _lease };
        self.pz().device.with(|state| {
            match state.adapter.ep_state(self.id) {
                Some(EpState::Connected | EpState::Disconnected) => {}
                Some(EpState::DisconnectPending) => return Err(Error::InvalidState("the endpoint is disconnecting")),
                _ => return Err(Error::InvalidState("the endpoint is not connected yet; wait for Established")),
            }
            start(&mut state.adapter, buffer, state.handler.begin_transfer(self.key, transfer));
            Ok(())
        })
    }

    fn ask<T>(&self, question: impl FnOnce(&Adapter) -> Option<T>) -> Option<T> {
        self.pz().device.with(|state| Ok(question(&state.adapter))).ok().flatten()
    }
}

impl Drop for Ep {
    fn drop(&mut self) {
        self.pz().device.release(|state| {
            state.handler.remove_endpoint(&mut state.adapter, self.key);
            state.notify();
        });
    }
}
