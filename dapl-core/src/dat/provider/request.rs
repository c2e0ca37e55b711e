//! An endpoint's sends, reads, writes and atomics, from their posting to their completion.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::{EndpointKey, LentBuffer, Memory, MemoryRefs, Provider, Transfer};
use crate::dat::{Operation, Work};
use crate::engine::Adapter;
use crate::types::{Atomic, Buffer, Close, DtoError, EpId, EpState, Error, PeerId, RemoteBuffer};

/// What a request asks of the peer.
#[derive(Clone, Copy)]
pub(in crate::dat) enum RequestKind {
    Send,
    Write(RemoteBuffer),
    WriteWithImmediate(RemoteBuffer, u32),
    Read(RemoteBuffer),
    Atomic(RemoteBuffer, Atomic),
}

impl RequestKind {
    pub fn operation(self) -> Operation {
        match self {
            Self::Send => Operation::Send,
            Self::Write(_) => Operation::Write,
            Self::WriteWithImmediate(..) => Operation::WriteWithImmediate,
            Self::Read(_) => Operation::Read,
            Self::Atomic(_, Atomic::FetchAdd(_)) => Operation::FetchAdd,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => Operation::CompareSwap,
        }
    }
}

#[derive(Default)]
pub(super) struct SendSide {
    transfers: Slab<Transfer>,
    /// The reads and atomics that the engine has.
    fetching: usize,
    /// A fenced request, and all that were posted after it.
    waiting: VecDeque<Posted>,
    /// A graceful disconnect waits behind them.
    is_closing: bool,
}

struct Posted {
    kind: RequestKind,
    buffer: Buffer,
    index: usize,
}

impl SendSide {
    pub fn len(&self) -> usize {
        self.transfers.len()
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.transfers.iter().any(|(_, transfer)| transfer.memory_refs.covers(memory))
    }

    fn is_fenced(&self, index: usize) -> bool {
        self.fetching > 0 && self.transfers[index].work.is_fenced
    }

    #[inline(always)]
    fn start(&mut self, adapter: &mut Adapter, ep: EpId, Posted { kind, buffer, index }: Posted) {
        self.fetching += usize::from(kind.operation().fetches());
        let (head, index) = ([self.transfers[index].work.is_solicited.into(), 0, 0], index as u64);
        match kind {
            RequestKind::Send => adapter.send_confirmed(ep, head, buffer, index),
            RequestKind::Write(to) => adapter.write(ep, buffer, to, index),
            RequestKind::WriteWithImmediate(to, immediate) => {
                adapter.write_with_immediate(ep, buffer, to, immediate, index)
            }
            RequestKind::Read(from) => adapter.read(ep, buffer, from, index),
            RequestKind::Atomic(at, atomic) => adapter.atomic(ep, atomic, buffer, at, index),
        }
    }
}

impl Provider {
    #[inline(always)]
    pub fn post_request(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        kind: RequestKind,
        LentBuffer { buffer, memory_refs }: LentBuffer,
        work: Work,
    ) -> Result<(), Error> {
        match self.endpoints[key].state(adapter) {
            EpState::Connected | EpState::Disconnected => {}
            EpState::DisconnectPending => return Err(Error::InvalidState("the endpoint is disconnecting")),
            _ => return Err(Error::InvalidState("the endpoint is not connected yet; wait for Established")),
        }
        let index = self.begin_transfer(key, kind.operation(), buffer.len(), memory_refs, work)?;
        let endpoint = &mut self.endpoints[key];
        endpoint.counters.post(kind.operation(), buffer.len());
        let posted = Posted { kind, buffer, index };
        if endpoint.send_side.waiting.is_empty() && !endpoint.send_side.is_fenced(index) {
            endpoint.send_side.start(adapter, endpoint.id, posted);
        } else {
            endpoint.send_side.waiting.push_back(posted);
        }
        Ok(())
    }

    pub fn post_datagram(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        peer: PeerId,
        LentBuffer { buffer, memory_refs }: LentBuffer,
        work: Work,
    ) -> Result<(), Error> {
        let len = buffer.len();
        let index = self.begin_transfer(key, Operation::Send, len, memory_refs, work)?;
        let endpoint = &mut self.endpoints[key];
        let sent = adapter.send_datagram(endpoint.id, peer, buffer, index as u64);
        sent.inspect_err(|_| drop(endpoint.send_side.transfers.remove(index)))?;
        endpoint.counters.post(Operation::Send, len);
        Ok(())
    }

    /// A graceful disconnect takes its turn behind the requests that wait at a fence.
    pub fn disconnect(&mut self, adapter: &mut Adapter, key: EndpointKey, close: Close) -> Result<(), Error> {
        let endpoint = &mut self.endpoints[key];
        endpoint.counters.disconnects += 1;
        if close == Close::Graceful && !endpoint.send_side.waiting.is_empty() {
            endpoint.send_side.is_closing = true;
            return Ok(());
        }
        adapter.disconnect(endpoint.id, close)
    }

    /// Records a request, and returns its index, which is its cookie for the engine.
    #[inline(always)]
    fn begin_transfer(
        &mut self,
        key: EndpointKey,
        operation: Operation,
        len: usize,
        memory_refs: MemoryRefs,
        work: Work,
    ) -> Result<usize, Error> {
        let endpoint = &mut self.endpoints[key];
        if endpoint.reporting.request.is_none() {
            return Err(Error::InvalidState("the endpoint has no request EVD"));
        }
        Ok(endpoint.send_side.transfers.insert(Transfer { operation, work, len, immediate: None, memory_refs }))
    }

    #[inline(always)]
    pub(super) fn end_transfer(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        index: u64,
        status: Result<(), DtoError>,
    ) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        let transfer = endpoint.send_side.transfers.remove(index as usize);
        endpoint.send_side.fetching -= usize::from(transfer.operation.fetches());
        endpoint.complete(&mut self.dispatchers, transfer, status);
        // Waiting for all earlier requests keeps completions in order, should the waiting ones have to be flushed.
        if !endpoint.send_side.waiting.is_empty() && endpoint.send_side.waiting.len() == endpoint.send_side.len() {
            self.lift_fence(adapter, key);
        }
    }

    #[cold]
    fn lift_fence(&mut self, adapter: &mut Adapter, key: EndpointKey) {
        let endpoint = &mut self.endpoints[key];
        let is_connected = adapter.ep_state(endpoint.id) == Some(EpState::Connected);
        while let Some(posted) = endpoint.send_side.waiting.pop_front() {
            if endpoint.send_side.is_fenced(posted.index) {
                return endpoint.send_side.waiting.push_front(posted);
            } else if is_connected {
                endpoint.send_side.start(adapter, endpoint.id, posted);
            } else {
                let transfer = endpoint.send_side.transfers.remove(posted.index);
                endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::Flushed));
            }
        }
        if std::mem::take(&mut endpoint.send_side.is_closing) {
            // It fails only for an endpoint that was never connected.
            let _ = adapter.disconnect(endpoint.id, Close::Graceful);
        }
    }
}
