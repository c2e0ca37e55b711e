//! Carrying out peers' one-sided requests.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use dapl_core::engine::{Adapter, Buffer, WHOLE_BODY};
use dapl_core::{DtoError, Rights};
use foldhash::HashMap;
use slab::Slab;
use zerocopy::IntoBytes;

use super::operation::{Operation, READ, WRITE, refusal};
use super::regions::Regions;
use crate::atomic::AtomicOp;
use crate::channel::{Body, Channel, Channels, Outgoing, Progress, SendPolicy, Token};
use crate::pool::Pool;
use crate::types::limits::MAX_CALL;
use crate::types::{PeerIndex, Place, RefusalKind, RmaAccess, Sink};
use crate::wire::{AtomicRequest, Header, Reply, Request};

/// A domain's regions, and the requests on them that are under way.
#[derive(Default)]
pub(crate) struct Target {
    pub regions: Regions,
    /// By the number in their tokens.
    transfers: Slab<RegionTransfer>,
    /// The numbers of each peer's unanswered puts, oldest first.
    puts: HashMap<PeerIndex, VecDeque<u32>>,
    /// They wait for the end of the pass, in the order of their requests.
    replies: VecDeque<(PeerIndex, QueuedReply)>,
    /// The high bits of the immediate data of these peers' next puts.
    high_data: HashMap<PeerIndex, u64>,
}

/// What a request does to a region.
#[derive(Clone, Copy)]
struct RegionUse {
    at: Place,
    len: usize,
    needs: Rights,
    data: Option<u64>,
}

/// A put or a get whose bytes a channel is moving.
struct RegionTransfer {
    peer: PeerIndex,
    /// The bytes of a refused put go nowhere. Its reply still waits for them, as the initiator's buffer is in use.
    outcome: Result<RegionUse, RefusalKind>,
    kind: TransferKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransferKind {
    Get,
    /// A put is answered only after those before it, though its bytes may land sooner.
    Put {
        has_landed: bool,
    },
    /// It stands for an RDMA write, and like one is neither answered nor reported.
    Rewrite,
}

enum QueuedReply {
    Done(u32),
    Refused(RefusalKind),
    Short([u8; WHOLE_BODY], u8),
    Copied(Box<[u8]>),
    /// The bytes of a region that has been [acquired](Regions::acquire).
    Lent(Buffer, RegionUse),
    /// A grant of the region with this key. It answers no request, and goes ahead of the reply to the one that earned it.
    Grant(u64),
}

impl Target {
    #[inline(always)]
    pub fn request_arrived(
        &mut self,
        sink: &mut impl Sink,
        channels: &mut Channels,
        peer: PeerIndex,
        (at, request): (Place, Request),
        body: Body<'_, '_>,
    ) -> Result<(), DtoError> {
        // A target that spins on what one request writes must see what the requests before it wrote.
        fence(Release);
        if channels[peer].has_rdma() {
            self.consider_grant(&channels[peer], at.key, request);
        }
        match request {
            Request::Put { data } => {
                let data = data.map(|low| low | self.high_data.remove(&peer).unwrap_or(0));
                self.serve_put(sink, channels, peer, RegionUse { at, len: body.len(), needs: WRITE, data }, body);
            }
            Request::Get { len } => {
                self.serve_get(sink, &channels[peer], RegionUse { at, len, needs: READ, data: None })
            }
            Request::Atomic(atomic) if body.len() != atomic.body_len() => return Err(DtoError::BadResponse),
            Request::Atomic(atomic) => {
                // If the inputs are still coming, the request arrives again once they are here.
                if let Some(inputs) = channels.store(peer, body) {
                    let inputs = inputs.bytes().ok_or(DtoError::BadResponse)?;
                    self.answer(peer, atomic.fetches.then_some(atomic.len.into()), |target, earlier| {
                        target.apply(sink, &channels[peer], at, atomic, inputs, earlier)
                    });
                }
            }
            Request::Call { .. } if body.len() > MAX_CALL => return Err(DtoError::BadResponse),
            Request::Call { selector, output_len } => {
                if let Some(input) = channels.store(peer, body) {
                    let input = input.bytes().ok_or(DtoError::BadResponse)?;
                    self.answer(peer, (output_len > 0).then_some(output_len.into()), |target, output| {
                        target.regions.call(at, selector, input, output)
                    });
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn consider_grant(&mut self, channel: &Channel, key: u64, request: Request) {
        if request.rdma_needs().is_some_and(|needs| self.regions.note_request(channel, key, needs)) {
            self.replies.push_back((channel.peer().index, QueuedReply::Grant(key)));
        }
    }

    #[cold]
    pub fn high_data_arrived(&mut self, peer: PeerIndex, data: u64) {
        self.high_data.insert(peer, data);
    }

    #[inline(always)]
    fn serve_put(
        &mut self,
        sink: &mut impl Sink,
        channels: &mut Channels,
        peer: PeerIndex,
        put: RegionUse,
        body: Body<'_, '_>,
    ) {
        if let Body::Lent(_, loan) = &body
            && loan.is_whole()
        {
            let outcome = self.access_now(sink, &channels[peer], put, |mut memory| loan.copy_to(&mut memory));
            return self.queue_done(peer, outcome);
        }
        let (into, outcome) = match self.regions.acquire(put.at, put.len, put.needs) {
            Ok(memory) => (memory, Ok(put)),
            Err(kind) => (Buffer::empty(), Err(kind)),
        };
        let number =
            self.transfers.insert(RegionTransfer { peer, outcome, kind: TransferKind::Put { has_landed: false } })
                as u32;
        self.puts.entry(peer).or_default().push_back(number);
        if channels.receive(peer, body, into, Some(Token::RmaAccess(number))) == Progress::Done {
            self.transfer_ended(sink, channels, number, true);
        }
    }

    /// The peer repeats an RDMA write that had not landed when its connection broke.
    #[cold]
    pub fn rewrite_arrived(
        &mut self,
        sink: &mut impl Sink,
        channels: &mut Channels,
        peer: PeerIndex,
        at: Place,
        body: Body<'_, '_>,
    ) -> Result<(), DtoError> {
        let into = self.regions.acquire_granted(peer, at, body.len()).ok_or(DtoError::RemoteAccess)?;
        let outcome = Ok(RegionUse { at, len: body.len(), needs: WRITE, data: None });
        let number = self.transfers.insert(RegionTransfer { peer, outcome, kind: TransferKind::Rewrite }) as u32;
        fence(Release);
        if channels.receive(peer, body, into, Some(Token::RmaAccess(number))) == Progress::Done {
            self.transfer_ended(sink, channels, number, true);
        }
        Ok(())
    }

    #[inline(always)]
    fn serve_get(&mut self, sink: &mut impl Sink, channel: &Channel, get: RegionUse) {
        let reply = if get.len <= WHOLE_BODY {
            let mut bytes = [0; WHOLE_BODY];
            let outcome = self.access_now(sink, channel, get, |memory| memory.copy_to_slice(&mut bytes));
            outcome.map(|()| QueuedReply::Short(bytes, get.len as u8))
        } else {
            self.regions.acquire(get.at, get.len, get.needs).map(|memory| QueuedReply::Lent(memory, get))
        };
        self.replies.push_back((channel.peer().index, reply.unwrap_or_else(QueuedReply::Refused)));
    }

    /// Has `work` carry out a request that may fetch some bytes, and queues the reply.
    #[inline(always)]
    fn answer(
        &mut self,
        peer: PeerIndex,
        fetched_len: Option<usize>,
        work: impl FnOnce(&mut Self, &mut [u8]) -> Result<(), RefusalKind>,
    ) {
        let reply = match fetched_len {
            None => {
                let outcome = work(self, &mut []);
                return self.queue_done(peer, outcome);
            }
            Some(len @ ..=WHOLE_BODY) => {
                let mut fetched = [0; WHOLE_BODY];
                work(self, &mut fetched[..len]).map(|()| QueuedReply::Short(fetched, len as u8))
            }
            Some(len) => {
                let mut fetched = vec![0; len].into_boxed_slice();
                work(self, &mut fetched).map(|()| QueuedReply::Copied(fetched))
            }
        };
        self.replies.push_back((peer, reply.unwrap_or_else(QueuedReply::Refused)));
    }

    #[inline(never)]
    #[expect(unsafe_code, reason = "it changes a region's memory in place")]
    fn apply(
        &mut self,
        sink: &mut impl Sink,
        channel: &Channel,
        at: Place,
        AtomicRequest { op, datatype, len, fetches }: AtomicRequest,
        inputs: &[u8],
        earlier: &mut [u8],
    ) -> Result<(), RefusalKind> {
        let needs = Rights { read: fetches, write: op != AtomicOp::Read };
        self.access_now(sink, channel, RegionUse { at, len: len.into(), needs, data: None }, |memory| {
            if let Some(start) = memory.contiguous() {
                // SAFETY: the bytes lie in a region whose rights allow this. Decoding or posting the request has
                // checked the operation against its type and length, and the inputs against those.
                unsafe { op.apply(datatype, start, memory.len(), inputs, earlier) };
            }
        })
    }

    /// Carries out and completes an endpoint's operation on its own domain's region.
    #[inline(never)]
    pub fn serve_loopback<S: Sink>(
        &mut self,
        sink: &mut S,
        pool: &Pool,
        peer: PeerIndex,
        operation: Operation<S::Context>,
    ) {
        let (channel, len) = (&pool.channels[peer], operation.len());
        let Operation { at, request, body, mut into, context, .. } = operation;
        let outcome = match request {
            Request::Put { data } => {
                self.access_now(sink, channel, RegionUse { at, len, needs: WRITE, data }, |mut memory| {
                    memory.move_from(&body)
                })
            }
            Request::Get { .. } => {
                self.access_now(sink, channel, RegionUse { at, len, needs: READ, data: None }, |memory| {
                    into.move_from(&memory)
                })
            }
            Request::Atomic(atomic) => {
                let mut inputs = Vec::new();
                body.append_to(&mut inputs);
                let mut earlier = vec![0; into.len()];
                self.apply(sink, channel, at, atomic, &inputs, &mut earlier).map(|()| into.copy_from_slice(&earlier))
            }
            Request::Call { selector, .. } => {
                let (mut input, mut output) = (Vec::new(), vec![0; into.len()]);
                body.append_to(&mut input);
                self.regions.call(at, selector, &input, &mut output).map(|()| into.copy_from_slice(&output))
            }
        };
        sink.sent(context, outcome.map_err(|kind| refusal(pool, peer, kind, at, len)));
    }

    /// Checks a request, and has `work` carry it out at once on the region's bytes.
    #[inline(always)]
    fn access_now(
        &mut self,
        sink: &mut impl Sink,
        channel: &Channel,
        used: RegionUse,
        work: impl FnOnce(Buffer),
    ) -> Result<(), RefusalKind> {
        let context = self.regions.access(used.at, used.len, used.needs, work)?;
        sink.accessed(&used.report(context, channel));
        Ok(())
    }

    /// The channel has returned the token of a put or a get.
    pub fn transfer_ended(&mut self, sink: &mut impl Sink, channels: &Channels, number: u32, has_succeeded: bool) {
        let RegionTransfer { peer, kind, .. } = &mut self.transfers[number as usize];
        let peer = *peer;
        let TransferKind::Put { has_landed } = kind else {
            let is_reported = has_succeeded && *kind == TransferKind::Get;
            return self.end_transfer(sink, channels, number, is_reported).unwrap_or(());
        };
        *has_landed = true;
        if !has_succeeded {
            // The channel has been reset, so no put that waits behind this one is answered either.
            return self.drop_landed_puts(peer);
        }
        let has_landed = |transfers: &Slab<RegionTransfer>, number: u32| {
            transfers[number as usize].kind == TransferKind::Put { has_landed: true }
        };
        while let Some(puts) = self.puts.get_mut(&peer)
            && let Some(oldest) = puts.pop_front_if(|oldest| has_landed(&self.transfers, *oldest))
        {
            let outcome = self.end_transfer(sink, channels, oldest, true);
            self.queue_done(peer, outcome);
        }
    }

    fn end_transfer(
        &mut self,
        sink: &mut impl Sink,
        channels: &Channels,
        number: u32,
        is_reported: bool,
    ) -> Result<(), RefusalKind> {
        let RegionTransfer { peer, outcome, .. } = self.transfers.remove(number as usize);
        let used = outcome?;
        let context = self.regions.release(used.at.key);
        if is_reported {
            sink.accessed(&used.report(context, &channels[peer]));
        }
        Ok(())
    }

    fn drop_landed_puts(&mut self, peer: PeerIndex) {
        let Some(puts) = self.puts.get_mut(&peer) else { return };
        puts.retain(|&number| {
            let has_landed = self.transfers[number as usize].kind == TransferKind::Put { has_landed: true };
            if has_landed && let Ok(used) = self.transfers.remove(number as usize).outcome {
                self.regions.release(used.at.key);
            }
            !has_landed
        });
    }

    /// Answers a request that fetches nothing. A run of them shares one reply.
    #[inline(always)]
    fn queue_done(&mut self, peer: PeerIndex, outcome: Result<(), RefusalKind>) {
        match (outcome, self.replies.back_mut()) {
            (Ok(()), Some((last, QueuedReply::Done(count)))) if *last == peer => *count += 1,
            (Ok(()), _) => self.replies.push_back((peer, QueuedReply::Done(1))),
            (Err(kind), _) => self.replies.push_back((peer, QueuedReply::Refused(kind))),
        }
    }

    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.replies.is_empty()
    }

    #[inline(never)]
    pub fn send_replies(&mut self, sink: &mut impl Sink, adapter: &mut Adapter, channels: &mut Channels) {
        while let Some((peer, reply)) = self.replies.pop_front() {
            let (reply, bytes): (Reply, &[u8]) = match reply {
                QueuedReply::Done(count) => (Reply::Done(count), &[]),
                QueuedReply::Refused(kind) => (Reply::Refused(kind), &[]),
                QueuedReply::Short(ref bytes, len) => (Reply::Fetched, &bytes[..len.into()]),
                QueuedReply::Copied(ref bytes) => (Reply::Fetched, bytes),
                QueuedReply::Grant(key) => {
                    self.send_grant(adapter, channels, peer, key);
                    continue;
                }
                QueuedReply::Lent(memory, get) => {
                    let number =
                        self.transfers.insert(RegionTransfer { peer, outcome: Ok(get), kind: TransferKind::Get })
                            as u32;
                    let token = Some(Token::RmaAccess(number));
                    let frame = Outgoing::new(Header::Reply(Reply::Fetched), memory, SendPolicy::Expected, token);
                    let progress = channels.reply(adapter, peer, frame);
                    if progress != Some(Progress::Pending) {
                        self.transfer_ended(sink, channels, number, progress.is_some());
                    }
                    continue;
                }
            };
            Buffer::with_slice(bytes, |body| channels.inject_reply(adapter, peer, Header::Reply(reply).encode(), body));
        }
    }

    #[cold]
    fn send_grant(&mut self, adapter: &mut Adapter, channels: &mut Channels, peer: PeerIndex, key: u64) {
        if let Some(grant) = self.regions.grant(adapter, peer, key) {
            let head = Header::Grant { key }.encode();
            Buffer::with_slice(grant.as_bytes(), |body| channels.inject_reply(adapter, peer, head, body));
        }
    }

    /// Forgets what belonged to the connection of a channel that has been reset.
    pub fn forget(&mut self, peer: PeerIndex) {
        self.high_data.remove(&peer);
    }

    /// The peers whose transfers still touch the region with this key.
    pub fn users_of(&self, key: u64) -> Vec<PeerIndex> {
        let using = self.transfers.iter().filter(|(_, transfer)| transfer.outcome.is_ok_and(|used| used.at.key == key));
        let mut peers: Vec<_> = using.map(|(_, transfer)| transfer.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}

impl RegionUse {
    #[inline(always)]
    fn report(self, region: u64, channel: &Channel) -> RmaAccess {
        let Self { at: Place { address, .. }, len, needs: Rights { read: fetched, write: wrote }, data } = self;
        RmaAccess { region, endpoint: channel.endpoint(), source: channel.peer(), address, len, wrote, fetched, data }
    }
}
