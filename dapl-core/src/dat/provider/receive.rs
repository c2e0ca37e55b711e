//! Pairs messages with posted receives, oldest with oldest, and holds the messages that come first.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{EndpointKey, LentBuffer, Memory, MemoryRefs, Provider, QueueKey, Transfer};
use crate::dat::{Operation, Work};
use crate::engine::{Handler, State};
use crate::link::qp::Loan;
use crate::types::{Buffer, DtoError, Error};

/// The most that one endpoint holds for receives not yet posted.
pub(in crate::dat) const MAX_HELD: usize = 4 << 20;
/// What a held message counts besides its bytes, so that empty ones are bounded too.
const HELD_OVERHEAD: usize = 64;
pub(in crate::dat) const MAX_RECEIVES: usize = 1 << 16;

/// An SRQ, or one endpoint's own receives. Between calls at least one of the two lists is empty.
pub(in crate::dat) struct ReceiveQueue {
    pub capacity: usize,
    posted: VecDeque<Receive>,
    held: VecDeque<(EndpointKey, Arrival)>,
}

impl ReceiveQueue {
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub(super) fn revoke(&mut self, memory: &Arc<Memory>) {
        self.posted.iter_mut().for_each(|receive| receive.is_revoked |= receive.memory_refs.covers(memory));
    }
}

/// What uses up a receive.
enum Arrival {
    Message(Buffer),
    Write { immediate: u32, len: usize },
}

pub(in crate::dat) struct Receive {
    buffer: Buffer,
    work: Work,
    memory_refs: MemoryRefs,
    is_revoked: bool,
}

impl Receive {
    pub fn new(LentBuffer { buffer, memory_refs }: LentBuffer, work: Work) -> Self {
        Self { buffer, work, memory_refs, is_revoked: false }
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// How it would end with a message of `len` bytes.
    fn fit(&self, len: usize) -> Result<(), DtoError> {
        match self.is_revoked {
            true => Err(DtoError::LocalProtection),
            false if len > self.len() => Err(DtoError::LocalLength),
            false => Ok(()),
        }
    }

    /// Gives the receive to a write with immediate data.
    fn use_up(self, immediate: u32, len: usize) -> Transfer {
        Transfer { immediate: Some(immediate), ..self.take(len).1 }
    }

    /// Commits the receive to a message of `len` bytes.
    fn take(self, len: usize) -> (Buffer, Transfer) {
        let Self { buffer, work, memory_refs, .. } = self;
        (buffer, Transfer { operation: Operation::Receive, work, len, immediate: None, memory_refs })
    }
}

/// An endpoint's receiving side.
pub(super) struct RecvSide {
    queue: QueueKey,
    is_shared: bool,
    /// The receive that the link is filling. A message that lands while this is `None` is to be held.
    filling: Option<Transfer>,
    held_bytes: usize,
    /// A held message was too long for its receive, so no later one may succeed.
    overrun: bool,
}

impl RecvSide {
    pub fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.filling.as_ref().is_some_and(|transfer| transfer.memory_refs.covers(memory))
    }

    fn make_room(&mut self, len: usize) -> Result<(), DtoError> {
        let cost = len.saturating_add(HELD_OVERHEAD);
        if cost > MAX_HELD - self.held_bytes {
            return Err(DtoError::ReceiverNotReady);
        }
        self.held_bytes += cost;
        Ok(())
    }
}

/// Posts a receive, which completes at once if a message is held.
pub(in crate::dat) fn post_receive(
    state: &mut State<Provider>,
    queue: QueueKey,
    receive: Receive,
) -> Result<(), Error> {
    let receives = &mut state.handler.queues[queue];
    if receives.len() >= receives.capacity {
        return Err(Error::QueueFull("receive queue"));
    }
    receives.posted.push_back(receive);
    if !receives.held.is_empty() {
        state.handler.deliver_held(queue);
        if !state.handler.overrun.is_empty() {
            state.handler.settle(&mut state.adapter);
            state.progress();
        }
        state.notify();
    }
    Ok(())
}

impl Provider {
    pub fn add_queue(&mut self) -> QueueKey {
        self.queues.insert(ReceiveQueue { capacity: MAX_RECEIVES, posted: VecDeque::new(), held: VecDeque::new() })
    }

    pub fn queue(&mut self, queue: QueueKey) -> &mut ReceiveQueue {
        &mut self.queues[queue]
    }

    pub fn remove_queue(&mut self, queue: QueueKey) {
        self.queues.remove(queue);
    }

    /// The endpoint's own queue, if it may be given receives.
    pub fn queue_of(&self, key: EndpointKey) -> Result<QueueKey, Error> {
        match &self.endpoints[key] {
            endpoint if endpoint.recv_side.is_shared => {
                Err(Error::InvalidState("this endpoint takes its receives from an SRQ; post them there"))
            }
            endpoint if endpoint.reporting.receive.is_none() => {
                Err(Error::InvalidState("the endpoint has no receive EVD"))
            }
            endpoint => Ok(endpoint.recv_side.queue),
        }
    }

    pub(super) fn outstanding_receives(&self, key: EndpointKey) -> usize {
        let recv_side = &self.endpoints[key].recv_side;
        usize::from(recv_side.filling.is_some())
            + if recv_side.is_shared { 0 } else { self.queues[recv_side.queue].len() }
    }

    pub(super) fn open_recv_side(&mut self, srq: Option<QueueKey>) -> RecvSide {
        let queue = srq.unwrap_or_else(|| self.add_queue());
        RecvSide { queue, is_shared: srq.is_some(), filling: None, held_bytes: 0, overrun: false }
    }

    /// Forgets the messages of the last connection.
    pub fn reset_recv_side(&mut self, key: EndpointKey) {
        let recv_side = &mut self.endpoints[key].recv_side;
        self.queues[recv_side.queue].held.retain(|(owner, _)| *owner != key);
        recv_side.held_bytes = 0;
        recv_side.overrun = false;
    }

    pub(super) fn close_recv_side(&mut self, key: EndpointKey) {
        let RecvSide { queue, is_shared, .. } = self.endpoints[key].recv_side;
        if is_shared {
            // The SRQ's owner has no other way to learn that the receive being filled is gone.
            self.flush_receives(key);
            self.reset_recv_side(key);
        } else {
            self.remove_queue(queue);
        }
    }

    /// Ends the receives of an endpoint whose connection is over. Its held messages stay, as their sender was told that
    /// they arrived.
    pub fn flush_receives(&mut self, key: EndpointKey) {
        let endpoint = &mut self.endpoints[key];
        if let Some(transfer) = endpoint.recv_side.filling.take() {
            endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::Flushed));
        }
        if !endpoint.recv_side.is_shared {
            for receive in self.queues[endpoint.recv_side.queue].posted.drain(..) {
                endpoint.complete(&mut self.dispatchers, receive.take(0).1, Err(DtoError::Flushed));
            }
        }
    }

    #[inline(always)]
    pub(super) fn begin_message(
        &mut self,
        key: EndpointKey,
        is_solicited: bool,
        body: &mut Loan<'_>,
    ) -> Result<(), DtoError> {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return Ok(()) };
        if endpoint.recv_side.overrun {
            return Err(DtoError::LocalLength);
        }
        let Some(receive) = self.queues[endpoint.recv_side.queue].posted.pop_front() else {
            return self.hold(key, body);
        };
        let (status, (mut buffer, mut transfer)) = (receive.fit(body.len()), receive.take(body.len()));
        if status.is_err() {
            endpoint.complete(&mut self.dispatchers, transfer, status);
            return status;
        }
        transfer.work.is_unsignalled |= endpoint.reporting.solicited_wait && !is_solicited;
        if body.is_whole() {
            body.copy_to(&mut buffer);
            endpoint.complete(&mut self.dispatchers, transfer, Ok(()));
        } else {
            body.land_in(buffer);
            endpoint.recv_side.filling = Some(transfer);
        }
        Ok(())
    }

    fn hold(&mut self, key: EndpointKey, body: &mut Loan<'_>) -> Result<(), DtoError> {
        self.endpoints[key].recv_side.make_room(body.len())?;
        body.land_in(Buffer::from(vec![0; body.len()].into_boxed_slice()));
        Ok(())
    }

    pub(super) fn end_message(&mut self, key: EndpointKey, buffer: Buffer) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        if let Some(transfer) = endpoint.recv_side.filling.take() {
            endpoint.complete(&mut self.dispatchers, transfer, Ok(()));
        } else if !endpoint.recv_side.overrun {
            let queue = endpoint.recv_side.queue;
            self.queues[queue].held.push_back((key, Arrival::Message(buffer)));
            self.deliver_held(queue);
        }
    }

    /// A datagram is never held, and one that is too long harms only its receive.
    pub(super) fn take_datagram(&mut self, key: EndpointKey, bytes: &Loan<'_>) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        let Some(receive) = self.queues[endpoint.recv_side.queue].posted.pop_front() else { return };
        let (status, (mut buffer, transfer)) = (receive.fit(bytes.len()), receive.take(bytes.len()));
        endpoint.complete(&mut self.dispatchers, transfer, status.map(|()| bytes.copy_to(&mut buffer)));
    }

    pub(super) fn note_write(&mut self, key: EndpointKey, immediate: u32, len: usize) -> Result<(), DtoError> {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return Ok(()) };
        if endpoint.recv_side.overrun {
            return Err(DtoError::LocalLength);
        }
        let queue = &mut self.queues[endpoint.recv_side.queue];
        if let Some(receive) = queue.posted.pop_front() {
            endpoint.complete(&mut self.dispatchers, receive.use_up(immediate, len), Ok(()));
        } else {
            endpoint.recv_side.make_room(0)?;
            queue.held.push_back((key, Arrival::Write { immediate, len }));
        }
        Ok(())
    }

    /// Pairs the oldest held message with the oldest receive, if there are both. One of them is new, so one pair at most
    /// is due.
    fn deliver_held(&mut self, queue: QueueKey) {
        let ReceiveQueue { posted, held, .. } = &mut self.queues[queue];
        let Some((key, arrival)) = held.pop_front_if(|_| !posted.is_empty()) else { return };
        let Some(receive) = posted.pop_front() else { return };
        let endpoint = &mut self.endpoints[key];
        endpoint.recv_side.held_bytes -= HELD_OVERHEAD;
        let message = match arrival {
            Arrival::Message(message) => message,
            Arrival::Write { immediate, len } => {
                return endpoint.complete(&mut self.dispatchers, receive.use_up(immediate, len), Ok(()));
            }
        };
        endpoint.recv_side.held_bytes -= message.len();
        let (status, (mut buffer, transfer)) = (receive.fit(message.len()), receive.take(message.len()));
        endpoint.complete(&mut self.dispatchers, transfer, status.map(|()| buffer.copy_from(&message)));
        if let Err(status) = status {
            endpoint.recv_side.overrun = true;
            held.retain(|(owner, _)| *owner != key);
            self.overrun.push((endpoint.id, status));
        }
    }
}
