//! The handler that `transport` installs on an engine. It holds the parts of a domain, and routes between them.
//!
//! Each part knows only those below it, so whatever must go up passes through here: an arriving frame goes to the part
//! that its opcode names, and a token that a channel returns goes to the part that made it.
//!
//! A part that cannot finish something at once leaves it queued, and [`Worker::settle`] empties all those queues. It
//! runs after every call from above, and after every arrival or event that leaves the short path. So a call always
//! finds the queues empty.

mod calls;
mod short;
mod status;

use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, Event, Handler, Head, Loan, Taken, WholeBody};
use slab::Slab;

use crate::channel::{Body, ChannelEvent, Landed, Token, TransferError};
use crate::collective::Collectives;
use crate::pool::{Pool, PoolEvent};
use crate::rma::{Initiator, Target};
use crate::status::Surveys;
use crate::tagged::Tagged;
use crate::types::{Error, FailureKind, PeerIndex, SideId, Sink};
use crate::wire::{Control, DecodedHead, Header};

/// Everything that a domain's endpoints know and have under way.
pub(crate) struct Worker<S: Sink> {
    pub pool: Pool,
    pub tagged: Tagged<S>,
    pub initiator: Initiator<S::Context>,
    pub target: Target,
    pub collectives: Collectives,
    pub surveys: Surveys,
    /// Who waits for each collective or `connect_all`, by the number that its part was given.
    callers: Slab<Caller<S::Context>>,
    /// Holds the inputs of one atomic at a time.
    atomic_inputs: Vec<u8>,
    /// Whether an arrival in this pass may have left something queued.
    needs_settling: bool,
}

/// Who waits for an operation.
pub(crate) enum Caller<C> {
    Sink(C),
    Thread(Arc<OnceLock<Result<(), Error>>>),
}

impl<S: Sink> Worker<S> {
    pub fn new(sink: S) -> Self {
        Self {
            pool: Pool::default(),
            tagged: Tagged::new(sink),
            initiator: Initiator::default(),
            target: Target::default(),
            collectives: Collectives::default(),
            surveys: Surveys::default(),
            callers: Slab::new(),
            atomic_inputs: Vec::new(),
            needs_settling: false,
        }
    }

    /// Does all that the parts have queued, and what follows from that.
    #[inline(always)]
    pub fn settle(&mut self, adapter: &mut Adapter) {
        if !self.is_settled() {
            self.run_queues(adapter);
        }
    }

    /// The same after arrivals, most of which queue nothing.
    #[inline(always)]
    pub fn settle_arrivals(&mut self, adapter: &mut Adapter) {
        if self.needs_settling {
            self.needs_settling = false;
            self.run_queues(adapter);
        }
    }

    #[inline(always)]
    fn is_settled(&self) -> bool {
        self.pool.is_settled()
            && self.target.is_settled()
            && self.initiator.is_settled()
            && self.collectives.is_settled()
    }

    #[inline(never)]
    fn run_queues(&mut self, adapter: &mut Adapter) {
        loop {
            // A channel's events come before the pool's, so that a failure is announced after its operations have ended.
            if let Some((peer, event)) = self.pool.channels.next_event() {
                self.on_channel_event(adapter, peer, event);
            } else if !self.target.is_settled() {
                self.target.send_replies(&mut self.tagged.sink, adapter, &mut self.pool.channels);
            } else if !self.initiator.is_settled() {
                self.initiator.send_unblocked(adapter, &mut self.pool);
            } else if !self.pool.channels.is_settled() {
                self.pool.channels.run_deferred(adapter);
            } else if let Some((caller, result)) = self.collectives.next_ended() {
                self.tell_caller(caller, result);
            } else if !self.collectives.is_settled() {
                self.collectives.advance(adapter, &mut self.pool);
            } else if let Some(event) = self.pool.next_event() {
                self.on_pool_event(adapter, event);
            } else if !self.surveys.is_settled() {
                self.advance_surveys(adapter);
            } else {
                return;
            }
        }
    }

    /// Gives a frame to the part that it is for.
    #[inline(always)]
    fn route(&mut self, peer: PeerIndex, header: Header, body: Body<'_, '_>) -> Result<(), DtoError> {
        let (sink, channels) = (&mut self.tagged.sink, &mut self.pool.channels);
        match header {
            Header::Message(envelope) => self.tagged.arrived(channels, peer, envelope, body),
            Header::Request(at, request) => self.target.request_arrived(sink, channels, peer, (at, request), body)?,
            Header::HighData(data) => self.target.high_data_arrived(peer, data),
            Header::Reply(reply) => self.initiator.reply_arrived(sink, &mut self.pool, peer, reply, body)?,
            // It was for an earlier connection, which may have used another card.
            Header::Grant { .. } if matches!(body, Body::Lent(frame, _) if frame.fields.is_resent) => {}
            Header::Grant { key } => self.initiator.grant_arrived(&channels[peer], key, body)?,
            Header::Piece { group, call } => self.collectives.piece_arrived(channels, peer, group, call, body),
            Header::GroupFailed { group, fault } => {
                self.collectives.fault_arrived(channels[peer].peer(), group, fault)?
            }
            Header::Rewrite(rewrite) => self.target.rewrite_arrived(sink, channels, peer, rewrite.at, body)?,
            Header::Data => channels.data_arrived(peer, body)?,
            Header::Control(control) => self.on_control(peer, control)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn on_frame(&mut self, context: u64, head: &Head, loan: &mut Loan<'_>) -> Result<(), DtoError> {
        self.needs_settling = true;
        if Surveys::owns(context) {
            return self.surveys.arrived(context, head, loan);
        }
        if let Some(rail) = SideId::from_context(context) {
            return self.pool.channels.rail_frame_arrived(rail, head, loan);
        }
        let peer = PeerIndex::from_context(context);
        let frame = DecodedHead::decode(head).ok_or(DtoError::BadResponse)?;
        if let Some(count) = frame.header.receipt(head) {
            self.pool.channels.receipt_arrived(peer, count)?;
        } else if let Some(low_bits) = frame.fields.receipt {
            self.pool.channels.short_receipt_arrived(peer, low_bits)?;
        }
        match self.pool.channels.arrived(peer, &frame, loan)? {
            Some(body) => self.route(peer, frame.header, body),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn on_control(&mut self, peer: PeerIndex, control: Control) -> Result<(), DtoError> {
        let channels = &mut self.pool.channels;
        match control {
            Control::Credits(credits) => channels.credits_returned(peer, credits),
            Control::Ack { ticket } => channels.acknowledged(peer, ticket)?,
            Control::Decline { ticket, reason } => channels.declined(peer, ticket, reason)?,
            Control::Cancel { ticket } => self.tagged.cancel_arrived(channels, peer, ticket),
            Control::Cts { ticket, len } => channels.cts_arrived(peer, ticket, len)?,
            Control::Receipt | Control::Ping => {}
            Control::Closing => self.pool.peer_is_closing(peer),
            Control::Recycle => self.pool.push_event(PoolEvent::RecycleProposed(peer)),
            Control::KeepOpen => self.pool.push_event(PoolEvent::RecycleRefused(peer)),
            Control::Revoke { key, serial } => self.initiator.revoke_arrived(channels, peer, key, serial),
            Control::Release { key, serial } => self.target.regions.grant_released(peer, key, serial),
        }
        Ok(())
    }

    fn on_channel_event(&mut self, adapter: &mut Adapter, peer: PeerIndex, event: ChannelEvent) {
        match event {
            ChannelEvent::Completed(token, result) => self.on_completion(peer, token, result),
            ChannelEvent::Opened => self.initiator.unblock(peer),
            ChannelEvent::WantsRails => self.pool.want_rails(adapter, peer),
            ChannelEvent::ReadInterrupted(Token::RmaRequest(number), into) => {
                self.initiator.repeat_read(&mut self.pool.channels, number, into);
            }
            ChannelEvent::ReadInterrupted(..) => {}
            ChannelEvent::Reset(error) => {
                self.initiator.fail_all(&mut self.tagged.sink, &mut self.pool, peer, &error);
                self.target.forget(peer);
                self.collectives.fail_receives(peer, &error);
            }
        }
    }

    /// Gives a token back to the part that made it.
    fn on_completion(&mut self, peer: PeerIndex, token: Token, result: Result<(), TransferError>) {
        let result = result.map_err(|error| self.pool.to_error(peer, error));
        let sink = &mut self.tagged.sink;
        match token {
            Token::Send(number) => self.tagged.send_ended(number, result),
            Token::Receive(number) => self.tagged.delivery_ended(&self.pool.channels, number, result),
            Token::RmaRequest(number) if result.is_ok() => self.initiator.buffer_returned(sink, &mut self.pool, number),
            // The reset that follows fails all the peer's requests.
            Token::RmaRequest(_) => {}
            Token::RmaAccess(number) => self.target.transfer_ended(sink, &self.pool.channels, number, result.is_ok()),
            Token::Collective(run) => self.collectives.piece_ended(run, peer, result),
            Token::Buffering(_) => {}
        }
    }

    #[cold]
    fn on_pool_event(&mut self, adapter: &mut Adapter, event: PoolEvent) {
        match event {
            PoolEvent::PeerFailed(endpoint, failure) => {
                let error = Error::Peer(Arc::clone(&failure));
                self.tagged.fail_receives(endpoint, &error, |source| source == Some(failure.peer));
                self.tagged.sink.peer_failed(endpoint, &failure);
            }
            PoolEvent::RecycleProposed(peer) => {
                self.pool.answer_recycle(adapter, peer, &|peer| is_awaited(&self.tagged, &self.collectives, peer));
            }
            PoolEvent::RecycleRefused(peer) => self.pool.keep_open(peer),
            PoolEvent::Recycled(peer) => {
                self.pool.watch_recycled(adapter, peer, is_awaited(&self.tagged, &self.collectives, peer));
            }
            PoolEvent::ConnectedAll(caller, result) => self.tell_caller(caller, result),
        }
    }

    fn on_timer(&mut self, adapter: &mut Adapter) {
        self.pool.expire(adapter);
        self.pool.channels.buffer_unmatched(adapter);
        self.pool.channels.trim_kept_frames(adapter);
        for peer in self.pool.channels.relieve_stalls(adapter, self.tagged.sink.has_waiters()) {
            self.pool.fail(adapter, peer, FailureKind::Faulty, "it sent far more than its credits allowed");
        }
        self.collectives.expire_runs(adapter, &mut self.pool);
        self.surveys.expire(adapter, &self.pool);
        self.collectives.check_tasks(adapter, &mut self.pool);
    }

    /// Settling would do it too, but only after looking at every other queue.
    #[inline(always)]
    fn report_ended_collectives(&mut self) {
        while let Some((caller, result)) = self.collectives.next_ended() {
            self.tell_caller(caller, result);
        }
    }

    fn tell_caller(&mut self, caller: u32, result: Result<(), Error>) {
        match self.callers.remove(caller as usize) {
            Caller::Sink(context) => self.tagged.sink.sent(context, result),
            Caller::Thread(outcome) => _ = outcome.set(result),
        }
    }
}

/// Whether a receive or a collective waits to hear from this peer.
fn is_awaited<S: Sink>(tagged: &Tagged<S>, collectives: &Collectives, peer: PeerIndex) -> bool {
    tagged.awaits(peer) || collectives.awaits(peer)
}

impl<S: Sink> Handler for Worker<S> {
    #[inline(always)]
    fn try_arrived(&mut self, context: u64, head: &Head, body: WholeBody<'_>) -> Taken {
        self.try_deliver(context, head, body)
    }

    #[inline(always)]
    fn arrived(&mut self, context: u64, head: &Head, body: &mut Loan<'_>) -> Result<(), DtoError> {
        if body.whole().is_some_and(|whole| self.try_deliver(context, head, whole) != Taken::No) {
            return Ok(());
        }
        self.on_frame(context, head, body)
    }

    fn landed(&mut self, context: u64, buffer: Buffer) {
        self.needs_settling = true;
        if Surveys::owns(context) {
            return self.surveys.landed(context, buffer);
        }
        if let Some(rail) = SideId::from_context(context) {
            return self.pool.channels.part_landed(rail);
        }
        let peer = PeerIndex::from_context(context);
        match self.pool.channels.landed(peer) {
            Some(Landed::Received(token)) => self.on_completion(peer, token, Ok(())),
            // The frame was checked when it began to arrive.
            Some(Landed::Stored(header, body)) => _ = self.route(peer, header, Body::Stored(body)),
            None => {}
        }
    }

    fn event(&mut self, adapter: &mut Adapter, event: Event) {
        // What arrivals have queued belongs to the connections as they were before this event.
        Worker::settle(self, adapter);
        match event {
            _ if Surveys::takes(&event) => self.on_survey_event(adapter, event),
            Event::Completion { context, cookie, status: Ok(()) } => match SideId::from_context(context) {
                Some(rail) => self.pool.channels.part_completed(rail, cookie),
                None => self.pool.channels.link_completed(cookie),
            },
            Event::Request { context, cr, private_data } => {
                self.pool.answer_request(adapter, context as usize, cr, &private_data);
            }
            Event::MemberRequest { place } => self.pool.answer_member(adapter, place),
            Event::Connection { context, event, .. } => match SideId::from_context(context) {
                Some(side) => self.pool.side_changed(adapter, side, event),
                None => self.pool.connection_changed(adapter, PeerIndex::from_context(context), event),
            },
            Event::Silent { context } => match SideId::from_context(context) {
                Some(side) => self.pool.close_side(adapter, side),
                None => self.pool.connection_is_silent(adapter, PeerIndex::from_context(context)),
            },
            Event::Draining { context, .. } => match SideId::from_context(context) {
                Some(side) => self.pool.close_side(adapter, side),
                None => self.pool.begin_draining(PeerIndex::from_context(context)),
            },
            Event::Shortage => {
                self.pool.recycle_idle(adapter, &|peer| is_awaited(&self.tagged, &self.collectives, peer))
            }
            Event::Timer => self.on_timer(adapter),
            // A transfer that fails ends its connection, and that event decides what becomes of it.
            _ => {}
        }
        self.pool.advance(adapter);
        Worker::settle(self, adapter);
    }

    #[inline(always)]
    fn settle(&mut self, adapter: &mut Adapter) {
        self.settle_arrivals(adapter);
    }

    #[inline(always)]
    fn needs_polling(&self) -> bool {
        self.collectives.has_tasks()
    }

    #[inline(never)]
    fn poll(&mut self, adapter: &mut Adapter) -> bool {
        let has_moved = self.collectives.advance_tasks(adapter, &mut self.pool);
        self.report_ended_collectives();
        Worker::settle(self, adapter);
        has_moved
    }

    fn arm(&mut self, adapter: &mut Adapter) -> Option<Duration> {
        let limit = self.collectives.ask_for_wakeups();
        if self.needs_polling() && self.poll(adapter) { Some(Duration::ZERO) } else { limit }
    }

    #[inline(always)]
    fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        self.tagged.sink.take_wakers()
    }
}
