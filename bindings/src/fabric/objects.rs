//! The state of a domain's objects, and how a finished operation reaches its queue and counter.

use std::ffi::c_void;
use std::sync::Arc;

use foldhash::HashMap;
use hawser_transport::raw::{EndpointId, RmaAccess, Sink};
use hawser_transport::{Error, Status};
use slab::Slab;

use super::av::AddressVector;
use super::av_set::AddressSet;
use super::counter::Counter;
use super::cq::{CompletionQueue, CqEntry, CqError};
use super::domain::DomainConfig;
use super::endpoint::{Direction, FiEndpoint};
use super::eq::EventQueue;
use super::error::Errno;
use super::group::{self, Membership};
use super::mr::MemoryRegion;
use super::poll::{PollSet, Pollable};
use super::sys::*;

/// No entry has this flag.
const JOIN: u32 = FI_MULTICAST as u32;

/// Everything opened on one domain.
pub struct Objects {
    pub endpoints: Slab<FiEndpoint>,
    /// Where each open endpoint is in `endpoints`.
    pub endpoint_keys: HashMap<EndpointId, usize>,
    pub queues: Slab<CompletionQueue>,
    pub counters: Slab<Counter>,
    pub avs: Slab<AddressVector>,
    pub sets: Slab<AddressSet>,
    pub groups: Slab<Membership>,
    /// How many groups have been joined.
    pub joins: usize,
    pub regions: Slab<MemoryRegion>,
    pub poll_sets: Slab<PollSet>,
    /// The domain's event queue.
    pub events: Option<Arc<EventQueue>>,
    pub config: DomainConfig,
    /// Keeps the fabric from closing.
    _fabric: Arc<()>,
}

/// What a posted operation must remember for its completion.
#[derive(Clone, Copy)]
pub struct Operation {
    /// The address of the application's context.
    pub context: usize,
    /// The address of a multi-receive buffer, or zero.
    pub base: usize,
    endpoint: u32,
    flags: u32,
}

impl Operation {
    /// `flags` are those of its entry, with `FI_COMPLETION` if success is to be reported.
    #[inline(always)]
    pub fn new(endpoint: usize, context: *mut c_void, flags: u64) -> Self {
        Self { context: context.expose_provenance(), base: 0, endpoint: endpoint as u32, flags: flags as u32 }
    }

    /// The barrier of a join, which ends in an event. It keeps the group's key and the join's number instead.
    pub fn join(endpoint: usize, group: usize, number: usize) -> Self {
        Self { context: number, base: group, endpoint: endpoint as u32, flags: JOIN }
    }

    #[inline(always)]
    fn is_reported(self) -> bool {
        u64::from(self.flags) & FI_COMPLETION != 0
    }

    /// Its entry, with what is known of the message that an endpoint has for it.
    #[inline(always)]
    pub fn entry(self, message: Option<(&Status, &FiEndpoint)>) -> CqEntry {
        let mut entry =
            CqEntry { context: self.context, flags: u64::from(self.flags) & !FI_COMPLETION, ..CqEntry::EMPTY };
        if let Some((status, endpoint)) = message {
            entry.source = endpoint.peers.source(status.source);
            entry.len = status.len;
            entry.buf = self.base + status.offset;
            entry.tag = status.label.tag.unwrap_or(0);
            entry.data = status.label.data.unwrap_or(0);
            entry.flags |= if status.label.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
        }
        entry
    }
}

impl Objects {
    pub fn new(fabric: Arc<()>, config: DomainConfig) -> Self {
        Self {
            endpoints: Slab::new(),
            endpoint_keys: HashMap::default(),
            queues: Slab::new(),
            counters: Slab::new(),
            avs: Slab::new(),
            sets: Slab::new(),
            groups: Slab::new(),
            joins: 0,
            regions: Slab::new(),
            poll_sets: Slab::new(),
            events: None,
            config,
            _fabric: fabric,
        }
    }

    /// Whether another object is bound to a queue or a counter, which then cannot close.
    pub fn is_in_use(&self, source: Pollable) -> bool {
        let mut endpoints = self.endpoints.iter().map(|(_, endpoint)| endpoint);
        let is_bound = match source {
            Pollable::Queue(key) => endpoints.any(|endpoint| endpoint.uses_queue(key)),
            Pollable::Counter(key) => {
                endpoints.any(|endpoint| endpoint.uses_counter(key))
                    || self.regions.iter().any(|(_, region)| region.counter == Some(key))
            }
        };
        is_bound || self.poll_sets.iter().any(|(_, set)| set.holds(source))
    }

    #[inline(always)]
    pub fn report(&mut self, side: Direction, entry: CqEntry) {
        if let Some(queue) = side.queue {
            self.queues[queue as usize].push(entry);
        }
    }

    pub fn report_failure(&mut self, side: Direction, entry: CqEntry, failure: CqError) {
        if let Some(queue) = side.queue {
            self.queues[queue as usize].push_failure(entry, failure);
        }
    }

    #[inline(always)]
    fn count(&mut self, counter: Option<usize>) {
        if let Some(counter) = counter {
            self.counters[counter].add_success();
        }
    }

    /// Failures are reported even for operations whose success would not be.
    #[cold]
    fn fail(&mut self, operation: Operation, status: Option<&Status>, last: bool, error: Error) {
        let endpoint = &mut self.endpoints[operation.endpoint as usize];
        let mut entry = operation.entry(status.map(|status| (status, &*endpoint)));
        let is_receive = entry.flags & FI_RECV != 0;
        if is_receive && status.is_none() && endpoint.peers.has_left_for_good(&error) {
            // Unless it is the last, a message still on its way into a multi-receive buffer will release that.
            return endpoint.orphaned_receives.extend(last.then_some(operation));
        }
        if !last {
            entry.flags &= !FI_MULTI_RECV;
        }
        let side = if is_receive { endpoint.rx } else { endpoint.tx };
        if let Some(counter) = endpoint.counter(entry.flags) {
            self.counters[counter].add_failure();
        }
        let failure = match &error {
            Error::Canceled => CqError::Canceled,
            Error::Truncated { message_len, .. } => {
                CqError::Truncated { excess: message_len.saturating_sub(entry.len) }
            }
            _ => CqError::Explained(Errno::from(&error), self.endpoints[operation.endpoint as usize].explain(&error)),
        };
        self.report_failure(side, entry, failure);
    }
}

impl Sink for Objects {
    type Context = Operation;

    fn cancel_key(operation: &Operation) -> u64 {
        operation.context as u64
    }

    #[inline(always)]
    fn sent(&mut self, operation: Operation, result: Result<(), Error>) {
        if operation.flags & JOIN != 0 {
            return group::joined(self, operation.base, operation.context, result);
        }
        if let Err(error) = result {
            return self.fail(operation, None, true, error);
        }
        let endpoint = &self.endpoints[operation.endpoint as usize];
        let side = endpoint.tx;
        self.count(endpoint.counter(operation.flags.into()));
        if operation.is_reported() {
            self.report(side, operation.entry(None));
        }
    }

    #[inline(always)]
    fn received(&mut self, operation: Operation, status: Option<&Status>, result: Result<(), Error>, last: bool) {
        if let Err(error) = result {
            return self.fail(operation, status, last, error);
        }
        let endpoint = &self.endpoints[operation.endpoint as usize];
        let side = endpoint.rx;
        let mut entry = operation.entry(status.map(|status| (status, endpoint)));
        if !last {
            entry.flags &= !FI_MULTI_RECV;
        }
        match status {
            Some(_) => self.count(endpoint.counter(FI_RECV)),
            // A multi-receive buffer that comes back without a message has this flag alone.
            None => entry.flags = FI_MULTI_RECV,
        }
        if operation.is_reported() || entry.flags & FI_MULTI_RECV != 0 {
            self.report(side, entry);
        }
    }

    #[inline(always)]
    fn accessed(&mut self, access: &RmaAccess) {
        if access.wrote {
            self.count(self.regions[access.region as usize].counter);
        }
        let Some(&key) = self.endpoint_keys.get(&access.endpoint) else { return };
        let endpoint = &self.endpoints[key];
        let counter = endpoint.counter(if access.fetched { FI_REMOTE_READ } else { FI_REMOTE_WRITE });
        if let Some(data) = access.data {
            let (flags, source) = (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, endpoint.peers.source(access.source));
            self.report(endpoint.rx, CqEntry { flags, len: access.len, data, source, ..CqEntry::EMPTY });
        }
        self.count(counter);
    }

    fn has_waiters(&self) -> bool {
        self.queues.iter().any(|(_, queue)| queue.wait_object.is_armed())
            || self.counters.iter().any(|(_, counter)| counter.wait_object.is_armed())
    }
}
