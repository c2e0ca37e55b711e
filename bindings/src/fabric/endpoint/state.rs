//! What an endpoint is bound to, and how far through its life it is.

use std::sync::Arc;

use foldhash::HashMap;
use hawser_transport::raw::EndpointId;
use hawser_transport::{Error, Peer};

use super::peers::Peers;
use crate::fabric::eq::EventQueue;
use crate::fabric::error::{Errno, Result, require};
use crate::fabric::info;
use crate::fabric::objects::Operation;
use crate::fabric::sys::*;

const DEFAULT_MIN_MULTI_RECV: usize = 64;

/// What a counter can be bound for. These flags lie within eight bits, from `FI_COLLECTIVE` up.
const COUNTED: [u64; 7] = [FI_COLLECTIVE, FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE];
const COUNTER_SLOTS: usize = 8;

/// The completion queue and the flags of one direction: transmit or receive.
#[derive(Clone, Copy, Default)]
pub struct Direction {
    pub queue: Option<u32>,
    /// The flags of calls that take none.
    pub op_flags: u64,
    /// `FI_COMPLETION`, unless completion is selective.
    pub forced_flags: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Binding,
    Enabled,
    Drained,
}

pub struct FiEndpoint {
    pub id: EndpointId,
    pub tx: Direction,
    pub rx: Direction,
    counters: [Option<u32>; COUNTER_SLOTS],
    pub vector: Option<usize>,
    pub events: Option<Arc<EventQueue>>,
    pub min_multi_recv: usize,
    caps: u64,
    phase: Phase,
    /// For well-known addresses, its own and its peers'. It may be empty.
    pub auth_key: Vec<u8>,
    pub peers: Peers,
    /// How many groups of each list of members it has joined.
    pub joins: HashMap<Vec<Peer>, u64>,
    /// Receives from peers that have closed their endpoints. They wait to be canceled rather than fail, because a
    /// correct MPI program may still have one posted when the other rank finalizes.
    pub orphaned_receives: Vec<Operation>,
}

/// The counter's place for an operation whose entry has `flags`, of which one is in [`COUNTED`].
#[inline(always)]
fn slot(flags: u64) -> usize {
    (flags / FI_COLLECTIVE).trailing_zeros() as usize % COUNTER_SLOTS
}

impl FiEndpoint {
    pub fn new(id: EndpointId, caps: u64, [tx_flags, rx_flags]: [u64; 2], auth_key: Vec<u8>) -> Self {
        Self {
            id,
            tx: Direction { op_flags: tx_flags & info::TX_OP_FLAGS, ..Direction::default() },
            rx: Direction { op_flags: rx_flags & info::RX_OP_FLAGS, ..Direction::default() },
            counters: Default::default(),
            vector: None,
            events: None,
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            caps,
            phase: Phase::Binding,
            auth_key,
            peers: Peers::new(caps & FI_SOURCE != 0),
            joins: HashMap::default(),
            orphaned_receives: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn check_enabled(&self) -> Result {
        require(self.phase == Phase::Enabled, FI_EOPBADSTATE)
    }

    pub fn check_binding(&self) -> Result {
        require(self.phase == Phase::Binding, FI_EOPBADSTATE)
    }

    /// Whether a receive matches only messages from its source address.
    #[inline(always)]
    pub fn is_directed(&self) -> bool {
        self.caps & FI_DIRECTED_RECV != 0
    }

    /// The counter of operations whose entries have `flags`.
    #[inline(always)]
    pub fn counter(&self, flags: u64) -> Option<usize> {
        self.counters[slot(flags)].map(|counter| counter as usize)
    }

    pub fn uses_queue(&self, queue: usize) -> bool {
        [self.tx.queue, self.rx.queue].contains(&Some(queue as u32))
    }

    pub fn uses_counter(&self, counter: usize) -> bool {
        self.counters.contains(&Some(counter as u32))
    }

    /// The text of `error`, with the name by which the application knows the peer.
    pub fn explain(&self, error: &Error) -> String {
        let address = match error {
            Error::Peer(failure) => self.peers.find(failure.peer),
            Error::Member(failure) => self.peers.find(failure.peer),
            Error::Refused(refusal) => self.peers.find(refusal.peer),
            _ => None,
        };
        address.map_or_else(|| error.to_string(), |address| format!("fi_addr {address}: {error}"))
    }

    /// The sides that `FI_TRANSMIT` and `FI_RECV` in `flags` name.
    fn sides(&mut self, flags: u64) -> impl Iterator<Item = &mut Direction> {
        [(FI_TRANSMIT, &mut self.tx), (FI_RECV, &mut self.rx)]
            .into_iter()
            .filter_map(move |(flag, side)| (flags & flag != 0).then_some(side))
    }

    pub(super) fn bind_queue(&mut self, queue: usize, flags: u64) -> Result {
        require(flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) == 0, FI_EBADFLAGS)?;
        require(self.sides(flags).all(|side| side.queue.is_none()), FI_EINVAL)?;
        for side in self.sides(flags) {
            side.queue = Some(queue as u32);
            side.forced_flags = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    pub(super) fn bind_counter(&mut self, counter: usize, flags: u64) -> Result {
        let named = || COUNTED.into_iter().filter(|flag| flags & flag != 0);
        require(named().sum::<u64>() == flags, FI_EBADFLAGS)?;
        require(named().all(|flag| self.counter(flag).is_none()), FI_EINVAL)?;
        named().for_each(|flag| self.counters[slot(flag)] = Some(counter as u32));
        Ok(())
    }

    pub(super) fn enable(&mut self) -> Result {
        require(self.phase != Phase::Drained, FI_EOPBADSTATE)?;
        require(self.vector.is_some(), FI_ENOAV)?;
        let is_served = |side: Direction, kinds: &[u64]| {
            side.queue.is_some()
                || kinds.iter().all(|kind| self.caps & kind == 0)
                || kinds.iter().any(|&kind| self.counter(kind).is_some())
        };
        require(
            is_served(self.tx, &[FI_SEND, FI_READ, FI_WRITE, FI_COLLECTIVE]) && is_served(self.rx, &[FI_RECV]),
            FI_ENOCQ,
        )?;
        self.phase = Phase::Enabled;
        Ok(())
    }

    /// False if it was closing already.
    pub(super) fn begin_close(&mut self) -> bool {
        // What a closing endpoint leaves unfinished yields no completion: its contexts may be gone already.
        self.tx = Direction::default();
        self.rx = Direction::default();
        self.counters = Default::default();
        self.events = None;
        self.peers = Peers::default();
        std::mem::replace(&mut self.phase, Phase::Drained) != Phase::Drained
    }

    /// The default flags of the one side that `flags` names, and those that it may have.
    pub(super) fn op_flags(&mut self, flags: u64) -> Result<(&mut u64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&mut self.tx.op_flags, info::TX_OP_FLAGS)),
            FI_RECV => Ok((&mut self.rx.op_flags, info::RX_OP_FLAGS)),
            _ => Err(Errno(FI_EINVAL)),
        }
    }
}
