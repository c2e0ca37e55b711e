//! Posting one-sided operations, and taking their replies.

use std::collections::VecDeque;
use std::mem;

use dapl_core::engine::{Adapter, Buffer, EpId};
use dapl_core::{DtoError, RemoteBuffer};
use slab::Slab;
use zerocopy::IntoBytes;

use super::held::HeldGrants;
use super::operation::{Kind, Operation, refusal};
use crate::channel::{Body, Channel, Channels, Outgoing, Progress, Rdma, Token};
use crate::pool::Pool;
use crate::types::{Error, Peer, PeerIndex, Place, RefusalKind, Sink};
use crate::wire::{Header, LOW_DATA, RegionGrant, Reply, Request};

/// The most requests that may await one peer's replies, and the most operations that may be with the device.
const MOST_UNANSWERED: usize = 512;
/// With so many queued for a peer, an operation that would need a copy must try again.
const MOST_QUEUED_COPIES: usize = 256;

/// The operations that a domain has posted and that are not complete.
pub(crate) struct Initiator<C> {
    /// By peer index. Each is made on first use.
    peers: Vec<Option<Box<PeerRequests<C>>>>,
    /// By the number in their tokens.
    sent: Slab<SentRequest<C>>,
    unfinished: usize,
    /// Peers whose queued operations may be able to leave at the end of the pass.
    unblocked: Vec<PeerIndex>,
}

struct PeerRequests<C> {
    /// Operations that wait for a connection, or for their turn on it.
    queued: VecDeque<Operation<C>>,
    /// The numbers of the requests that await replies, oldest first.
    unanswered: VecDeque<u32>,
    unfinished: usize,
    /// The unfinished requests that later frames can overtake.
    gets: u32,
    rendezvous_puts: u32,
    /// Where the latest of those puts ends.
    rendezvous_end: Place,
    grants: Option<Box<HeldGrants>>,
    /// The unfinished operations under those.
    with_device: usize,
    /// How many messages had been sent at the latest fence, and at the latest fence that a request has followed.
    fenced_messages: u64,
    followed_messages: u64,
}

/// How an operation leaves.
#[derive(Clone, Copy)]
enum Route {
    Request(Kind),
    Rdma(EpId, RemoteBuffer),
}

struct SentRequest<C> {
    peer: PeerIndex,
    context: C,
    into: Buffer,
    at: Place,
    len: usize,
    kind: Kind,
    channel_has_buffer: bool,
    reply: Option<Result<(), RefusalKind>>,
}

impl<C> PeerRequests<C> {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self {
            queued: VecDeque::new(),
            unanswered: VecDeque::new(),
            unfinished: 0,
            gets: 0,
            rendezvous_puts: 0,
            rendezvous_end: Place { key: 0, address: 0 },
            grants: None,
            with_device: 0,
            fenced_messages: 0,
            followed_messages: 0,
        })
    }

    /// `None` if the operation must wait.
    #[inline(always)]
    fn route(&self, adapter: &Adapter, channel: &Channel, operation: &Operation<C>) -> Option<Route> {
        if self.grants.is_some()
            && let Some(rdma) = self.rdma_route(adapter, channel, operation)
        {
            return (self.with_device < MOST_UNANSWERED).then_some(rdma);
        }
        let kind = operation.kind(channel);
        self.has_room(kind, operation.at).then_some(Route::Request(kind))
    }

    /// The device would overtake what still waits for the peer's processor: a request, or a message before a fence.
    #[inline(never)]
    fn rdma_route(&self, adapter: &Adapter, channel: &Channel, operation: &Operation<C>) -> Option<Route> {
        let would_overtake = !self.unanswered.is_empty() || self.fenced_messages != self.followed_messages;
        let grants = self.grants.as_ref().filter(|grants| !would_overtake && channel.ep() == Some(grants.ep))?;
        // A write that is posted after a break would be missing from what the adapter tells of the old connection.
        if !channel.is_healthy(adapter) {
            return None;
        }
        let remote = grants.locate(operation.at, operation.len(), operation.request.rdma_needs()?)?;
        Some(Route::Rdma(grants.ep, remote))
    }

    /// Whether a request may leave now. A rendezvous put takes effect later than frames that follow it, and pulls may
    /// land in any order. So only another such put, of bytes further on, may follow one that is unfinished.
    #[inline(always)]
    fn has_room(&self, kind: Kind, at: Place) -> bool {
        let is_further_on = at.key == self.rendezvous_end.key && at.address >= self.rendezvous_end.address;
        let keeps_order = self.rendezvous_puts == 0 || (kind == Kind::RendezvousPut && is_further_on);
        self.unanswered.len() < MOST_UNANSWERED && keeps_order
    }
}

impl<C> Default for Initiator<C> {
    fn default() -> Self {
        Self { peers: Vec::new(), sent: Slab::new(), unfinished: 0, unblocked: Vec::new() }
    }
}

impl<C: Copy> Initiator<C> {
    /// Sends an operation to a peer other than the endpoint itself, or queues it.
    #[inline(always)]
    pub fn post(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        peer: PeerIndex,
        operation: Operation<C>,
    ) -> Result<(), Error> {
        let channel = &pool.channels[peer];
        let requests = self.requests(peer);
        if channel.is_open()
            && requests.queued.is_empty()
            && let Some(route) = requests.route(adapter, channel, &operation)
        {
            self.count_posted(pool, peer);
            self.start(adapter, pool, peer, operation, route);
            Ok(())
        } else {
            self.enqueue(adapter, pool, peer, operation)
        }
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        peer: PeerIndex,
        mut operation: Operation<C>,
    ) -> Result<(), Error> {
        pool.check_reachable(peer)?;
        let queued = &mut self.requests(peer).queued;
        if operation.is_copied {
            if queued.len() >= MOST_QUEUED_COPIES {
                return Err(Error::TryAgain);
            }
            operation.body = operation.body.to_owned();
        }
        queued.push_back(operation);
        self.count_posted(pool, peer);
        pool.connect_on_use(adapter, peer);
        Ok(())
    }

    #[inline(always)]
    fn count_posted(&mut self, pool: &mut Pool, peer: PeerIndex) {
        self.unfinished += 1;
        self.requests(peer).unfinished += 1;
        pool.channels[peer].set_has_requests(true);
    }

    /// Gives an operation to a channel that is open.
    #[inline(always)]
    fn start(
        &mut self,
        adapter: &mut Adapter,
        pool: &mut Pool,
        peer: PeerIndex,
        operation: Operation<C>,
        route: Route,
    ) {
        match route {
            Route::Request(kind) => self.send(adapter, pool, peer, operation, kind),
            Route::Rdma(ep, remote) => self.start_rdma(adapter, &mut pool.channels, (peer, ep), operation, remote),
        }
    }

    #[inline(never)]
    fn start_rdma(
        &mut self,
        adapter: &mut Adapter,
        channels: &mut Channels,
        (peer, ep): (PeerIndex, EpId),
        operation: Operation<C>,
        remote: RemoteBuffer,
    ) {
        let len = operation.len();
        let Operation { at, request, body, is_copied, into, context } = operation;
        let (kind, rdma) = match request {
            Request::Get { .. } => (Kind::RdmaRead, Rdma::Read(into)),
            _ if is_copied => (Kind::RdmaWrite, Rdma::WriteCopy(body)),
            _ => (Kind::RdmaWrite, Rdma::Write(body)),
        };
        let (into, reply) = (Buffer::empty(), Some(Ok(())));
        let number =
            self.sent.insert(SentRequest { peer, context, into, at, len, kind, channel_has_buffer: true, reply });
        channels.start_rdma(adapter, (peer, ep), rdma, (at, remote), Token::RmaRequest(number as u32));

        let requests = self.requests(peer);
        requests.with_device += 1;
        if let (Kind::RdmaRead, Some(grants)) = (kind, &mut requests.grants) {
            requests.gets += 1;
            grants.read_posted();
        }
    }

    #[inline(always)]
    fn send(&mut self, adapter: &mut Adapter, pool: &mut Pool, peer: PeerIndex, operation: Operation<C>, kind: Kind) {
        let (len, policy) = (operation.len(), operation.policy());
        let Operation { at, request, body, into, context, .. } = operation;
        let number = self.sent.vacant_key() as u32;
        if let Request::Put { data: Some(data) } = request
            && data > LOW_DATA
        {
            send_frame(adapter, pool, peer, Outgoing::empty(Header::HighData(data & !LOW_DATA)));
        }
        let header = Header::Request(at, request);
        let channel_has_buffer = !pool.channels[peer].try_send_frame(adapter, header.encode(), &body)
            && send_frame(adapter, pool, peer, Outgoing::new(header, body, policy, Some(Token::RmaRequest(number))));
        self.sent.insert(SentRequest { peer, context, into, at, len, kind, channel_has_buffer, reply: None });

        let requests = self.requests(peer);
        requests.unanswered.push_back(number);
        requests.followed_messages = requests.fenced_messages;
        requests.gets += u32::from(kind == Kind::Get);
        if kind == Kind::RendezvousPut {
            requests.rendezvous_puts += 1;
            requests.rendezvous_end = at.offset(len);
        }
    }

    /// Notes that a peer's queued operations may be able to leave.
    #[inline(always)]
    pub fn unblock(&mut self, peer: PeerIndex) {
        let has_queued = self.existing(peer).is_some_and(|requests| !requests.queued.is_empty());
        if has_queued && self.unblocked.last() != Some(&peer) {
            self.unblocked.push(peer);
        }
    }

    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.unblocked.is_empty()
    }

    /// Sends the queued operations whose turn has come.
    #[inline(never)]
    pub fn send_unblocked(&mut self, adapter: &mut Adapter, pool: &mut Pool) {
        while let Some(peer) = self.unblocked.pop() {
            while pool.channels[peer].is_open()
                && let requests = self.requests(peer)
                && let Some(next) = requests.queued.front()
                && let Some(route) = requests.route(adapter, &pool.channels[peer], next)
                && let Some(operation) = requests.queued.pop_front()
            {
                self.start(adapter, pool, peer, operation, route);
            }
        }
    }

    #[inline(always)]
    pub fn reply_arrived(
        &mut self,
        sink: &mut impl Sink<Context = C>,
        pool: &mut Pool,
        peer: PeerIndex,
        reply: Reply,
        body: Body<'_, '_>,
    ) -> Result<(), DtoError> {
        match reply {
            Reply::Done(count) => {
                for _ in 0..count {
                    let (number, request) = self.answer_oldest(peer, Ok(()))?;
                    if matches!(request.kind, Kind::Get | Kind::FetchingAtomic) {
                        return Err(DtoError::BadResponse);
                    }
                    self.complete_if_done(sink, pool, number);
                }
            }
            Reply::Refused(kind) => {
                let (number, _) = self.answer_oldest(peer, Err(kind))?;
                self.complete_if_done(sink, pool, number);
            }
            Reply::Fetched => {
                let (number, request) = self.answer_oldest(peer, Ok(()))?;
                if !matches!(request.kind, Kind::Get | Kind::FetchingAtomic) || body.len() != request.len {
                    return Err(DtoError::BadResponse);
                }
                let into = mem::replace(&mut request.into, Buffer::empty());
                let progress = pool.channels.receive(peer, body, into, Some(Token::RmaRequest(number)));
                request.channel_has_buffer = progress == Progress::Pending;
                self.complete_if_done(sink, pool, number);
            }
        }
        self.unblock(peer);
        Ok(())
    }

    #[inline(always)]
    fn answer_oldest(
        &mut self,
        peer: PeerIndex,
        reply: Result<(), RefusalKind>,
    ) -> Result<(u32, &mut SentRequest<C>), DtoError> {
        let number = self.requests(peer).unanswered.pop_front().ok_or(DtoError::BadResponse)?;
        let request = &mut self.sent[number as usize];
        request.reply = Some(reply);
        Ok((number, request))
    }

    /// The channel has finished with a request's buffer. If it fails instead, [`fail_all`](Self::fail_all) follows.
    pub fn buffer_returned(&mut self, sink: &mut impl Sink<Context = C>, pool: &mut Pool, number: u32) {
        let request = &mut self.sent[number as usize];
        request.channel_has_buffer = false;
        let (peer, kind) = (request.peer, request.kind);
        if matches!(kind, Kind::RdmaWrite | Kind::RdmaRead) {
            self.rdma_ended(&mut pool.channels, peer, kind);
        }
        self.complete_if_done(sink, pool, number);
        self.unblock(peer);
    }

    /// A break has cut an RDMA read short. It goes again, as a request.
    #[cold]
    pub fn repeat_read(&mut self, channels: &mut Channels, number: u32, into: Buffer) {
        let SentRequest { peer, context, at, len, kind, .. } = self.sent.remove(number as usize);
        self.rdma_ended(channels, peer, kind);
        let get =
            Operation { at, request: Request::Get { len }, body: Buffer::empty(), is_copied: false, into, context };
        self.requests(peer).queued.push_front(get);
    }

    fn rdma_ended(&mut self, channels: &mut Channels, peer: PeerIndex, kind: Kind) {
        let requests = self.requests(peer);
        requests.with_device -= 1;
        if let (Kind::RdmaRead, Some(grants)) = (kind, &mut requests.grants) {
            requests.gets -= 1;
            grants.read_ended();
            while let Some((key, serial)) = grants.next_release() {
                channels.release_grant(peer, key, serial);
            }
        }
    }

    #[cold]
    pub fn grant_arrived(&mut self, channel: &Channel, key: u64, body: Body<'_, '_>) -> Result<(), DtoError> {
        let mut grant = RegionGrant::default();
        match body {
            Body::Lent(_, loan) if loan.len() == size_of::<RegionGrant>() => loan.copy_to_slice(grant.as_mut_bytes()),
            _ => return Err(DtoError::BadResponse),
        }
        let Some(ep) = channel.ep().filter(|_| channel.has_rdma()) else { return Ok(()) };
        let grants = &mut self.requests(channel.peer().index).grants;
        // A connection that was recycled has left its grants behind.
        grants.take_if(|grants| grants.ep != ep);
        grants.get_or_insert_with(|| Box::new(HeldGrants::new(ep))).insert(key, grant);
        Ok(())
    }

    #[cold]
    pub fn revoke_arrived(&mut self, channels: &mut Channels, peer: PeerIndex, key: u64, serial: u32) {
        if self.requests(peer).grants.as_mut().is_none_or(|grants| grants.revoke(key, serial)) {
            channels.release_grant(peer, key, serial);
        }
    }

    #[inline(always)]
    fn complete_if_done(&mut self, sink: &mut impl Sink<Context = C>, pool: &mut Pool, number: u32) {
        let SentRequest { channel_has_buffer: false, reply: Some(reply), peer, context, at, len, kind, .. } =
            self.sent[number as usize]
        else {
            return;
        };
        self.sent.remove(number as usize);
        self.unfinished -= 1;
        let requests = self.requests(peer);
        requests.unfinished -= 1;
        requests.gets -= u32::from(kind == Kind::Get);
        requests.rendezvous_puts -= u32::from(kind == Kind::RendezvousPut);
        pool.channels[peer].set_has_requests(requests.unfinished > 0);
        sink.sent(context, reply.map_err(|kind| refusal(pool, peer, kind, at, len)));
    }

    /// Fails every operation for a peer whose channel has been reset.
    pub fn fail_all(&mut self, sink: &mut impl Sink<Context = C>, pool: &mut Pool, peer: PeerIndex, error: &Error) {
        let Some(requests) = self.peers.get_mut(peer.as_usize()).and_then(Option::take) else { return };
        self.unfinished -= requests.unfinished;
        pool.channels[peer].set_has_requests(false);
        if requests.unfinished > requests.queued.len() {
            self.sent.retain(|_, request| {
                if request.peer == peer {
                    sink.sent(request.context, Err(error.clone()));
                }
                request.peer != peer
            });
        }
        for operation in requests.queued {
            sink.sent(operation.context, Err(error.clone()));
        }
    }

    /// How many operations have not completed: of those to `peer`, or of all.
    #[inline]
    pub fn unfinished(&self, pool: &Pool, peer: Option<Peer>) -> Result<usize, Error> {
        let Some(peer) = peer else { return Ok(self.unfinished) };
        Ok(self.existing(pool.check(peer)?).map_or(0, |requests| requests.unfinished))
    }

    /// Whether a frame that is sent now could take effect before an operation that has been posted.
    pub fn can_be_overtaken(&self, peer: PeerIndex) -> bool {
        self.existing(peer)
            .is_some_and(|requests| !requests.queued.is_empty() || requests.gets + requests.rendezvous_puts > 0)
    }

    /// Keeps later operations behind the messages that have been sent on `channel`.
    pub fn fence_messages(&mut self, channel: &Channel) {
        if let Some(Some(requests)) = self.peers.get_mut(channel.peer().index.as_usize()) {
            let (sent, _) = channel.traffic();
            requests.fenced_messages = sent.messages;
        }
    }

    #[inline(always)]
    fn existing(&self, peer: PeerIndex) -> Option<&PeerRequests<C>> {
        self.peers.get(peer.as_usize())?.as_deref()
    }

    #[inline(always)]
    fn requests(&mut self, peer: PeerIndex) -> &mut PeerRequests<C> {
        if self.peers.len() <= peer.as_usize() {
            self.peers.resize_with(peer.as_usize() + 1, || None);
        }
        self.peers[peer.as_usize()].get_or_insert_with(PeerRequests::new)
    }
}

/// True if the channel keeps the frame's buffer.
#[inline(never)]
fn send_frame(adapter: &mut Adapter, pool: &mut Pool, peer: PeerIndex, frame: Outgoing) -> bool {
    // An open channel's peer is reachable, so this cannot fail.
    matches!(pool.send(adapter, peer, frame), Ok(Progress::Pending))
}
