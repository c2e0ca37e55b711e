//! The state of a domain's objects, and how a finished operation reaches its queue and counter.

use std::ffi::c_void;
use std::sync::Arc;

use hawser_transport::raw::Sink;
use hawser_transport::{Error, FailureKind, Status};
use slab::Slab;

use super::av::AddressVector;
use super::counter::Counter;
use super::cq::{Entry, Failure, Queue};
use super::endpoint::{Endpoint, Side};
use super::error::{Errno, peer_failure};
use super::sys::*;

/// Everything opened on one domain.
pub struct Objects {
    pub endpoints: Slab<Endpoint>,
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    pub vectors: Slab<AddressVector>,
    /// The interface version that the application asked for.
    pub api_version: u32,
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

    #[inline(always)]
    fn is_reported(self) -> bool {
        u64::from(self.flags) & FI_COMPLETION != 0
    }

    /// Its entry, with what is known of the message.
    #[inline(always)]
    pub fn entry(self, status: Option<&Status>) -> Entry {
        let mut entry =
            Entry { context: self.context, flags: u64::from(self.flags) & !FI_COMPLETION, ..Entry::default() };
        if let Some(status) = status {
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
    pub fn new(fabric: Arc<()>, api_version: u32) -> Self {
        Self {
            endpoints: Slab::new(),
            queues: Slab::new(),
            counters: Slab::new(),
            vectors: Slab::new(),
            api_version,
            _fabric: fabric,
        }
    }

    /// Whether `test` holds for the sending or receiving side of any endpoint.
    pub fn any_side(&self, test: impl Fn(&Side) -> bool) -> bool {
        self.endpoints.iter().any(|(_, endpoint)| test(&endpoint.tx) || test(&endpoint.rx))
    }

    #[inline(always)]
    pub fn report(&mut self, side: Side, entry: Entry) {
        if let Some(queue) = side.queue {
            self.queues[queue as usize].push(entry);
        }
    }

    pub fn report_failure(&mut self, side: Side, entry: Entry, failure: Failure) {
        if let Some(queue) = side.queue {
            self.queues[queue as usize].push_failure(entry, failure);
        }
    }

    #[inline(always)]
    fn count(&mut self, side: Side) {
        if let Some(counter) = side.counter {
            self.counters[counter as usize].add_success();
        }
    }

    /// Failures are reported even for operations whose success would not be.
    #[cold]
    fn fail(&mut self, operation: Operation, status: Option<&Status>, last: bool, error: Error) {
        let endpoint = &mut self.endpoints[operation.endpoint as usize];
        let mut entry = operation.entry(status);
        let is_receive = entry.flags & FI_RECV != 0;
        if is_receive && status.is_none() && peer_failure(&error) == Some(FailureKind::Closed) {
            return endpoint.unanswerable.push(operation);
        }
        if !last {
            entry.flags &= !FI_MULTI_RECV;
        }
        let side = if is_receive { endpoint.rx } else { endpoint.tx };
        if let Some(counter) = side.counter {
            self.counters[counter as usize].add_failure();
        }
        let failure = match &error {
            Error::Canceled => Failure::Canceled,
            Error::Truncated { message_len, .. } => {
                Failure::Truncated { excess: message_len.saturating_sub(entry.len) }
            }
            _ => Failure::Explained(Errno::from(&error), self.endpoints[operation.endpoint as usize].explain(&error)),
        };
        self.report_failure(side, entry, failure);
    }
}

impl Sink for Objects {
    type Context = Operation;

    #[inline(always)]
    fn sent(&mut self, operation: Operation, result: Result<(), Error>) {
        if let Err(error) = result {
            return self.fail(operation, None, true, error);
        }
        let side = self.endpoints[operation.endpoint as usize].tx;
        self.count(side);
        if operation.is_reported() {
            self.report(side, operation.entry(None));
        }
    }

    #[inline(always)]
    fn received(&mut self, operation: Operation, status: Option<&Status>, result: Result<(), Error>, last: bool) {
        if let Err(error) = result {
            return self.fail(operation, status, last, error);
        }
        let side = self.endpoints[operation.endpoint as usize].rx;
        let mut entry = operation.entry(status);
        if !last {
            entry.flags &= !FI_MULTI_RECV;
        }
        match status {
            Some(_) => self.count(side),
            // A multi-receive buffer that comes back without a message has this flag alone.
            None => entry.flags = FI_MULTI_RECV,
        }
        if operation.is_reported() || entry.flags & FI_MULTI_RECV != 0 {
            self.report(side, entry);
        }
    }
}
