//! Pairs messages with posted receives, oldest with oldest, and holds the messages that come first.

use std::collections::VecDeque;

use super::{EndpointKey, Lease, Provider, QueueKey, Transfer};
use crate::engine::{Buffer, Handler, Loan, State};
use crate::{DtoError, Operation};

/// The most that one endpoint holds for receives not yet posted.
pub(in crate::dat) const HELD_LIMIT: usize = 4 << 20;
/// What a held message counts besides its bytes, so that empty ones are bounded too.
const HELD_OVERHEAD: usize = 64;

/// An SRQ, or one endpoint's own receives. Between calls at least one of the two lists is empty.
#[derive(Default)]
pub(super) struct ReceiveQueue {
    posted: VecDeque<Receive>,
    held: VecDeque<(EndpointKey, Arrival)>,
}

/// What uses up a receive.
enum Arrival {
    Message(Buffer),
    Write { immediate: u32, len: usize },
}

pub(in crate::dat) struct Receive {
    buffer: Buffer,
    cookie: u64,
    lease: Lease,
}

impl Receive {
    pub fn new((buffer, lease): (Buffer, Lease), cookie: u64) -> Self {
        Self { buffer, cookie, lease }
    }

    /// Gives the receive to a write with immediate data.
    fn use_up(self, immediate: u32, len: usize) -> Transfer {
        Transfer { immediate: Some(immediate), ..self.take(len).1 }
    }

    /// Commits the receive to a message of `len` bytes.
    fn take(self, len: usize) -> (Buffer, Transfer) {
        let Self { buffer, cookie, lease: _lease } = self;
        (buffer, Transfer { operation: Operation::Receive, cookie, len, immediate: None, _lease })
    }
}

/// An endpoint's receiving side.
pub(super) struct Inbox {
    queue: QueueKey,
    is_shared: bool,
    /// The receive that the link is filling. A message that lands while this is `None` is to be held.
    filling: Option<Transfer>,
    held_bytes: usize,
    /// A held message was too long for its receive, so no later one may succeed.
    overrun: bool,
}

impl Inbox {
    fn make_room(&mut self, len: usize) -> Result<(), DtoError> {
        let cost = len.saturating_add(HELD_OVERHEAD);
        if cost > HELD_LIMIT - self.held_bytes {
            return Err(DtoError::ReceiverNotReady);
        }
        self.held_bytes += cost;
        Ok(())
    }
}

/// Posts a receive, which completes at once if a message is held.
pub(in crate::dat) fn post_receive(state: &mut State<Provider>, queue: QueueKey, receive: Receive) {
    let receives = &mut state.handler.queues[queue];
    receives.posted.push_back(receive);
    if !receives.held.is_empty() {
        state.handler.deliver_held(queue);
        if !state.handler.overrun.is_empty() {
            state.handler.settle(&mut state.adapter);
            state.progress();
        }
        state.notify();
    }
}

impl Provider {
    pub fn add_queue(&mut self) -> QueueKey {
        self.queues.insert(ReceiveQueue::default())
    }

    pub fn remove_queue(&mut self, queue: QueueKey) {
        self.queues.remove(queue);
    }

    pub fn queue_of(&self, key: EndpointKey) -> QueueKey {
        self.endpoints[key].inbox.queue
    }

    pub(super) fn open_inbox(&mut self, srq: Option<QueueKey>) -> Inbox {
        let queue = srq.unwrap_or_else(|| self.add_queue());
        Inbox { queue, is_shared: srq.is_some(), filling: None, held_bytes: 0, overrun: false }
    }

    /// Forgets the messages of the last connection.
    pub fn reset_inbox(&mut self, key: EndpointKey) {
        let inbox = &mut self.endpoints[key].inbox;
        self.queues[inbox.queue].held.retain(|(owner, _)| *owner != key);
        (inbox.held_bytes, inbox.overrun) = (0, false);
    }

    pub(super) fn close_inbox(&mut self, key: EndpointKey) {
        let Inbox { queue, is_shared, .. } = self.endpoints[key].inbox;
        if is_shared {
            // The SRQ's owner has no other way to learn that the receive being filled is gone.
            self.flush_receives(key);
            self.reset_inbox(key);
        } else {
            self.remove_queue(queue);
        }
    }

    /// Ends the receives of an endpoint whose connection is over. Its held messages stay, as their sender was told that
    /// they arrived.
    pub fn flush_receives(&mut self, key: EndpointKey) {
        let endpoint = &mut self.endpoints[key];
        if let Some(transfer) = endpoint.inbox.filling.take() {
            endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::Flushed));
        }
        if !endpoint.inbox.is_shared {
            for receive in self.queues[endpoint.inbox.queue].posted.drain(..) {
                endpoint.complete(&mut self.dispatchers, receive.take(0).1, Err(DtoError::Flushed));
            }
        }
    }

    pub(super) fn begin_message(&mut self, key: EndpointKey, body: &mut Loan<'_>) -> Result<(), DtoError> {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return Ok(()) };
        if endpoint.inbox.overrun {
            return Err(DtoError::LocalLength);
        }
        let Some(receive) = self.queues[endpoint.inbox.queue].posted.pop_front() else { return self.hold(key, body) };
        let (mut buffer, transfer) = receive.take(body.len());
        if body.len() > buffer.len() {
            endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::LocalLength));
            return Err(DtoError::LocalLength);
        }
        if body.is_whole() {
            body.copy_to(&mut buffer);
            endpoint.complete(&mut self.dispatchers, transfer, Ok(()));
        } else {
            body.land_in(buffer);
            endpoint.inbox.filling = Some(transfer);
        }
        Ok(())
    }

    fn hold(&mut self, key: EndpointKey, body: &mut Loan<'_>) -> Result<(), DtoError> {
        self.endpoints[key].inbox.make_room(body.len())?;
        body.land_in(Buffer::from(vec![0; body.len()].into_boxed_slice()));
        Ok(())
    }

    pub(super) fn end_message(&mut self, key: EndpointKey, buffer: Buffer) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        if let Some(transfer) = endpoint.inbox.filling.take() {
            endpoint.complete(&mut self.dispatchers, transfer, Ok(()));
        } else if !endpoint.inbox.overrun {
            let queue = endpoint.inbox.queue;
            self.queues[queue].held.push_back((key, Arrival::Message(buffer)));
            self.deliver_held(queue);
        }
    }

    /// A datagram is never held, and one that is too long harms only its receive.
    pub(super) fn take_datagram(&mut self, key: EndpointKey, bytes: &Loan<'_>) {
        let Some(endpoint) = self.endpoints.get(key) else { return };
        let Some(receive) = self.queues[endpoint.inbox.queue].posted.pop_front() else { return };
        let (mut buffer, transfer) = receive.take(bytes.len());
        let status = (bytes.len() <= buffer.len()).then(|| bytes.copy_to(&mut buffer)).ok_or(DtoError::LocalLength);
        endpoint.complete(&mut self.dispatchers, transfer, status);
    }

    pub(super) fn note_write(&mut self, key: EndpointKey, immediate: u32, len: usize) -> Result<(), DtoError> {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return Ok(()) };
        if endpoint.inbox.overrun {
            return Err(DtoError::LocalLength);
        }
        let queue = &mut self.queues[endpoint.inbox.queue];
        if let Some(receive) = queue.posted.pop_front() {
            endpoint.complete(&mut self.dispatchers, receive.use_up(immediate, len), Ok(()));
        } else {
            endpoint.inbox.make_room(0)?;
            queue.held.push_back((key, Arrival::Write { immediate, len }));
        }
        Ok(())
    }

    /// Pairs the oldest held message with the oldest receive, if there are both. One of them is new, so one pair at most
    /// is due.
    fn deliver_held(&mut self, queue: QueueKey) {
        let ReceiveQueue { posted, held } = &mut self.queues[queue];
        let Some((key, arrival)) = held.pop_front_if(|_| !posted.is_empty()) else { return };
        let Some(receive) = posted.pop_front() else { return };
        let endpoint = &mut self.endpoints[key];
        endpoint.inbox.held_bytes -= HELD_OVERHEAD;
        let message = match arrival {
            Arrival::Message(message) => message,
            Arrival::Write { immediate, len } => {
                return endpoint.complete(&mut self.dispatchers, receive.use_up(immediate, len), Ok(()));
            }
        };
        endpoint.inbox.held_bytes -= message.len();
        let (mut buffer, transfer) = receive.take(message.len());
        if message.len() <= buffer.len() {
            buffer.copy_from(&message);
            return endpoint.complete(&mut self.dispatchers, transfer, Ok(()));
        }
        endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::LocalLength));
        endpoint.inbox.overrun = true;
        held.retain(|(owner, _)| *owner != key);
        self.overrun.push(endpoint.id);
    }
}
