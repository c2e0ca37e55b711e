//! The state of all connections. It finds the one that a datagram, a call or a deadline concerns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::backoff::retry_span;
use super::connection::{Connection, Context};
use super::wire::{Kind, Message, Received, Unreadable};
use super::{Action, Call, Id, Offer, PURPOSE};
use crate::cm::proof::Key;
use crate::types::{Secret, UdAddress};

/// After each call, take [`next_action`](Self::next_action) until there is none, and heed
/// [`deadline`](Self::deadline). A call that does not suit a connection's stage does nothing.
pub(crate) struct Machine {
    context: Context,
    /// Ids are drawn with it, so that neither a stranger nor an earlier process at this address has them.
    random: Key,
    draws: u64,
    /// The timestamp at time zero.
    first_timestamp: u64,
    listeners: BTreeMap<u16, Key>,
    connections: BTreeMap<Id, Connection>,
    /// The listening side's connections, by their requesters' names for them.
    requests: BTreeMap<(Id, UdAddress), Id>,
    deadlines: BTreeSet<(Duration, Id)>,
}

impl Machine {
    /// A machine at `address` that repeats an unanswered message `retries` times. `seed` is its own, and random.
    pub fn new(address: UdAddress, seed: Secret, retries: u32) -> Self {
        let context = Context { address, retries, now: Duration::ZERO, actions: VecDeque::new() };
        let random = Key::new("hawser ucm ids", Some(seed));
        let first_timestamp = u64::from_le_bytes(random.draw(b"timestamp"));
        Self {
            context,
            random,
            draws: 0,
            first_timestamp,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            requests: BTreeMap::new(),
            deadlines: BTreeSet::new(),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.context.actions.pop_front()
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// How many entries it holds for connections, those in time-wait too.
    #[cfg(any(test, feature = "sim"))]
    pub fn entries(&self) -> usize {
        self.connections.len() + self.requests.len() + self.deadlines.len()
    }

    pub fn listen(&mut self, qualifier: u16, secret: Option<Secret>) {
        self.listeners.insert(qualifier, Key::new(PURPOSE, secret));
    }

    /// Requests that have been delivered can still be answered.
    pub fn unlisten(&mut self, qualifier: u16) {
        self.listeners.remove(&qualifier);
    }

    pub fn connect(&mut self, call: Call, now: Duration) -> Id {
        self.context.now = now;
        let id = self.new_id();
        let connection = Connection::request(id, Key::new(PURPOSE, call.secret), call, &mut self.context);
        self.insert(id, connection);
        id
    }

    pub fn accept(&mut self, id: Id, offer: Offer, now: Duration) {
        self.update(id, now, |connection, context| connection.accept(offer, context));
    }

    /// Rejects for the consumer.
    pub fn reject(&mut self, id: Id, private_data: &[u8], now: Duration) {
        self.update(id, now, |connection, context| connection.decline(Kind::Reject, private_data, context));
    }

    /// Rejects for the provider. `why` is no longer than private data.
    pub fn refuse(&mut self, id: Id, why: &[u8], now: Duration) {
        self.update(id, now, |connection, context| connection.decline(Kind::Refuse, why, context));
    }

    /// Establishes the requester's side, after [`Action::Accepted`].
    pub fn confirm(&mut self, id: Id, now: Duration) {
        self.update(id, now, Connection::confirm);
    }

    /// Abandons or disconnects, in any stage. Nothing but datagrams follows for `id`.
    pub fn release(&mut self, id: Id, now: Duration) {
        self.update(id, now, Connection::release);
    }

    /// A datagram could not be sent, and another would fare no better.
    pub fn send_failed(&mut self, id: Id, why: String, now: Duration) {
        self.update(id, now, |connection, context| connection.send_failed(why, context));
    }

    pub fn expire(&mut self, now: Duration) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.update(id, now, Connection::expire);
        }
    }

    pub fn receive(&mut self, datagram: &[u8], now: Duration) {
        self.context.now = now;
        let received = match Received::parse(datagram) {
            Ok(received) => received,
            Err(Unreadable::OtherVersion(envelope, why)) => return self.handle_other_version(&envelope, why),
            Err(Unreadable::Junk) => return,
        };
        let message = &received.message;
        let opening = matches!(message.kind, Kind::Hello | Kind::Request);
        let id = if opening { self.requests.get(&(message.from, message.sender)).copied() } else { Some(message.to) };
        match (id, message.kind) {
            (None, _) => self.handle_new(&received),
            (Some(id), _) if self.connections.get(&id).is_some_and(|known| known.matches(&received)) => {
                self.update(id, now, |connection, context| connection.handle(message, context));
            }
            (_, Kind::Reply) => self.answer_unmatched(message, Kind::Absent),
            (_, Kind::DisconnectRequest) => self.answer_unmatched(message, Kind::DisconnectReply),
            _ => {}
        }
    }

    /// Takes a hello or a request that belongs to no connection yet.
    fn handle_new(&mut self, received: &Received<'_>) {
        let message = &received.message;
        let Some(&key) = self.listeners.get(&message.qualifier).filter(|key| received.is_proved_by(key)) else {
            return self.answer_unmatched(message, Kind::Absent);
        };
        let timestamp = self.first_timestamp.wrapping_add(self.context.now.as_millis() as u64);
        let age = Duration::from_millis(timestamp.wrapping_sub(message.timestamp));
        if message.kind == Kind::Request && age < retry_span(self.context.retries) {
            let id = self.new_id();
            let connection = Connection::requested(id, key, message, &mut self.context);
            self.requests.insert((message.from, message.sender), id);
            self.insert(id, connection);
        } else {
            let challenge = Message { timestamp, ..self.answer_to(message, Kind::Challenge) };
            self.send(message.sender, challenge.encode(Some(&key)));
        }
    }

    fn handle_other_version(&mut self, envelope: &Message<'_>, why: String) {
        match envelope.kind {
            Kind::Hello => self.answer_unmatched(envelope, Kind::Absent),
            Kind::Absent if self.connections.get(&envelope.to).is_some_and(|known| known.peer == envelope.sender) => {
                self.send_failed(envelope.to, why, self.context.now);
            }
            _ => {}
        }
    }

    /// Answers what matches nothing, so that its sender need not wait. Such an answer is never answered.
    fn answer_unmatched(&mut self, message: &Message<'_>, kind: Kind) {
        self.send(message.sender, self.answer_to(message, kind).encode(None));
    }

    fn answer_to(&self, message: &Message<'_>, kind: Kind) -> Message<'static> {
        Message::new(kind, self.context.address, message.to, message.from)
    }

    fn send(&mut self, to: UdAddress, datagram: Vec<u8>) {
        self.context.actions.push_back(Action::Send { id: None, to, datagram });
    }

    fn new_id(&mut self) -> Id {
        loop {
            self.draws += 1;
            let id = Id(u64::from_le_bytes(self.random.draw(&self.draws.to_le_bytes())));
            if id != Id::NONE && !self.connections.contains_key(&id) {
                return id;
            }
        }
    }

    fn insert(&mut self, id: Id, connection: Connection) {
        self.deadlines.extend(connection.deadline.map(|deadline| (deadline, id)));
        self.connections.insert(id, connection);
    }

    /// The one way to change a connection, so that the indexes follow it.
    fn update(&mut self, id: Id, now: Duration, change: impl FnOnce(&mut Connection, &mut Context)) {
        self.context.now = now;
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let Some(deadline) = connection.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        change(connection, &mut self.context);
        self.deadlines.extend(connection.deadline.map(|deadline| (deadline, id)));
        if connection.is_over() {
            if !connection.requester {
                self.requests.remove(&(connection.peer_id, connection.peer));
            }
            self.connections.remove(&id);
        }
    }
}
