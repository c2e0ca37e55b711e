//! An endpoint's sends, reads, writes and atomics, from their posting to their completion.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::{EndpointKey, Lease, Memory, Provider, Transfer};
use crate::dat::{Operation, Work};
use crate::engine::Adapter;
use crate::types::{Atomic, Buffer, Close, DtoError, EpId, EpState, Error, RemoteBuffer};

/// What a request asks of the peer.
#[derive(Clone, Copy)]
pub(in crate::dat) enum Order {
    Send,
    Write(RemoteBuffer),
    WriteWithImmediate(RemoteBuffer, u32),
    Read(RemoteBuffer),
    Atomic(RemoteBuffer, Atomic),
}

impl Order {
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
pub(super) struct Outbox {
    transfers: Slab<Transfer>,
    /// The reads and atomics that the engine has.
    fetching: usize,
    /// A fenced request, and all that were posted after it.
    waiting: VecDeque<Posted>,
    /// A graceful disconnect waits behind them.
    is_closing: bool,
}

struct Posted {
    order: Order,
    buffer: Buffer,
    ticket: usize,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.transfers.len()
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.transfers.iter().any(|(_, transfer)| transfer.lease.covers(memory))
    }

    fn is_fenced(&self, ticket: usize) -> bool {
        self.fetching > 0 && self.transfers[ticket].work.is_fenced
    }

    #[inline]
    fn start(&mut self, adapter: &mut Adapter, ep: EpId, Posted { order, buffer, ticket }: Posted) {
        self.fetching += usize::from(order.operation().fetches());
        let (head, ticket) = ([self.transfers[ticket].work.is_solicited.into(), 0, 0], ticket as u64);
        match order {
            Order::Send => adapter.send_confirmed(ep, head, buffer, ticket),
            Order::Write(to) => adapter.write(ep, buffer, to, ticket),
            Order::WriteWithImmediate(to, immediate) => adapter.write_with_immediate(ep, buffer, to, immediate, ticket),
            Order::Read(from) => adapter.read(ep, buffer, from, ticket),
            Order::Atomic(at, atomic) => adapter.atomic(ep, atomic, buffer, at, ticket),
        }
    }
}

impl Provider {
    #[inline]
    pub fn post_request(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        order: Order,
        (buffer, lease): (Buffer, Lease),
        work: Work,
    ) -> Result<(), Error> {
        match self.endpoints[key].state(adapter) {
            EpState::Connected | EpState::Disconnected => {}
            EpState::DisconnectPending => return Err(Error::InvalidState("the endpoint is disconnecting")),
            _ => return Err(Error::InvalidState("the endpoint is not connected yet; wait for Established")),
        }
        let ticket = self.begin_transfer(key, order.operation(), buffer.len(), lease, work)?;
        let endpoint = &mut self.endpoints[key];
        endpoint.counters.post(order.operation(), buffer.len());
        let posted = Posted { order, buffer, ticket };
        if endpoint.outbox.waiting.is_empty() && !endpoint.outbox.is_fenced(ticket) {
            endpoint.outbox.start(adapter, endpoint.id, posted);
        } else {
            endpoint.outbox.waiting.push_back(posted);
        }
        Ok(())
    }

    pub fn post_datagram(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        peer: crate::types::PeerId,
        (buffer, lease): (Buffer, Lease),
        work: Work,
    ) -> Result<(), Error> {
        let len = buffer.len();
        let ticket = self.begin_transfer(key, Operation::Send, len, lease, work)?;
        let endpoint = &mut self.endpoints[key];
        let sent = adapter.send_datagram(endpoint.id, peer, buffer, ticket as u64);
        sent.inspect_err(|_| drop(endpoint.outbox.transfers.remove(ticket)))?;
        endpoint.counters.post(Operation::Send, len);
        Ok(())
    }

    /// A graceful disconnect takes its turn behind the requests that wait at a fence.
    pub fn disconnect(&mut self, adapter: &mut Adapter, key: EndpointKey, close: Close) -> Result<(), Error> {
        let endpoint = &mut self.endpoints[key];
        endpoint.counters.disconnects += 1;
        if close == Close::Graceful && !endpoint.outbox.waiting.is_empty() {
            endpoint.outbox.is_closing = true;
            return Ok(());
        }
        adapter.disconnect(endpoint.id, close)
    }

    /// Records a request, and gives the ticket by which the engine is to know it.
    #[inline]
    fn begin_transfer(
        &mut self,
        key: EndpointKey,
        operation: Operation,
        len: usize,
        lease: Lease,
        work: Work,
    ) -> Result<usize, Error> {
        let endpoint = &mut self.endpoints[key];
        if endpoint.routes.request.is_none() {
            return Err(Error::InvalidState("the endpoint has no request EVD"));
        }
        Ok(endpoint.outbox.transfers.insert(Transfer { operation, work, len, immediate: None, lease }))
    }

    pub(super) fn end_transfer(
        &mut self,
        adapter: &mut Adapter,
        key: EndpointKey,
        ticket: u64,
        status: Result<(), DtoError>,
    ) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        let transfer = endpoint.outbox.transfers.remove(ticket as usize);
        endpoint.outbox.fetching -= usize::from(transfer.operation.fetches());
        endpoint.complete(&mut self.dispatchers, transfer, status);
        // Waiting for all earlier requests keeps completions in order, should the waiting ones have to be flushed.
        if !endpoint.outbox.waiting.is_empty() && endpoint.outbox.waiting.len() == endpoint.outbox.len() {
            self.lift_fence(adapter, key);
        }
    }

    #[cold]
    fn lift_fence(&mut self, adapter: &mut Adapter, key: EndpointKey) {
        let endpoint = &mut self.endpoints[key];
        let is_connected = adapter.ep_state(endpoint.id) == Some(EpState::Connected);
        while let Some(posted) = endpoint.outbox.waiting.pop_front() {
            if endpoint.outbox.is_fenced(posted.ticket) {
                return endpoint.outbox.waiting.push_front(posted);
            } else if is_connected {
                endpoint.outbox.start(adapter, endpoint.id, posted);
            } else {
                let transfer = endpoint.outbox.transfers.remove(posted.ticket);
                endpoint.complete(&mut self.dispatchers, transfer, Err(DtoError::Flushed));
            }
        }
        if std::mem::take(&mut endpoint.outbox.is_closing) {
            // It fails only for an endpoint that was never connected.
            let _ = adapter.disconnect(endpoint.id, Close::Graceful);
        }
    }
}
