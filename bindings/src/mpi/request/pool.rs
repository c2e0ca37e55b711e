//! Where requests live, and how a handle names one.
//!
//! | ABI | A handle of Hawser's | Why the host has none like it |
//! | --- | --- | --- |
//! | MPICH | `MPI_REQUEST_NULL`, plus one, plus its index | Such handles are of the kind "invalid" |
//! | Standard | 2^62, plus its index | It is neither an address nor an `int` |
//! | Open MPI | An address, from which the host's Fortran layer reads the request's integer | It is odd |

use std::ffi::c_int;
use std::mem::offset_of;
use std::ops::{Index, IndexMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use hawser_transport::raw::Pattern;
use hawser_transport::{Peer, PeerFailure};
use slab::Slab;

use super::transfer::Transfer;
use super::{Receives, Request, RequestId, State};
use crate::mpi::abi::{self, Family, Handle};
use crate::mpi::status::Origin;

/// The Fortran integer of the first request. Hosts count theirs from 0, or use other kinds of MPICH's handles.
const FIRST_INTEGER: c_int = 0x4000_0000;
/// MPICH's ABI has room for no more.
const MOST: usize = (1 << 26) - 1;
const GROWTH: usize = 64;

/// A rank's requests, and whatever else the domain's lock guards. A request's memory is never freed.
pub struct Requests {
    all: Vec<RequestId>,
    free: Option<RequestId>,
    /// How many are out of the pool, the shared ones apart.
    pub in_use: usize,
    /// The handle of the first, where handles are numbers.
    first_handle: usize,
    /// 1 where they are addresses, and then how far one lies from its request.
    address_bit: usize,
    address_offset: usize,
    /// The handle of every send that was complete when its call returned.
    pub sent: Handle,
    /// The handle of every receive from `MPI_PROC_NULL`.
    pub received_nothing: Handle,
    /// The peers that have died.
    pub(super) lost: Vec<Arc<PeerFailure>>,
    /// Counts the vain looks of calls that are blocked on any source.
    pub(super) any_source_looks: u8,
    /// The collectives that have only their deferred step left.
    pub(super) due: Vec<RequestId>,
    /// By the number of bits in their length.
    pub messages_sent: [u64; 64],
    /// For `hawser status`: the request that a call last found unfinished.
    pub(super) awaited: Option<RequestId>,
    /// What a probe last looked for.
    pub probed: Option<Pattern>,
    /// Who held the exclusive lock that a call last found taken.
    pub lock_holder: Option<Peer>,
    pub(super) transfers: Slab<Transfer>,
}

impl Requests {
    /// `integer_offset` is where Open MPI expects a request's Fortran integer.
    pub fn new(integer_offset: usize) -> Self {
        let abi = abi::get();
        let mut requests = Self {
            all: Vec::new(),
            free: None,
            in_use: 0,
            first_handle: if abi.family == Family::Mpich { abi.request_null.0 + 1 } else { 1 << 62 },
            address_bit: (abi.family == Family::OpenMpi).into(),
            address_offset: offset_of!(Request, integer).wrapping_sub(integer_offset),
            sent: Handle::default(),
            received_nothing: Handle::default(),
            lost: Vec::new(),
            any_source_looks: 0,
            due: Vec::new(),
            messages_sent: [0; 64],
            awaited: None,
            probed: None,
            lock_holder: None,
            transfers: Slab::new(),
        };
        requests.sent = requests.share(Origin::any());
        requests.received_nothing = requests.share(Origin::nowhere());
        requests.in_use = 0;
        requests
    }

    fn share(&mut self, origin: Origin) -> Handle {
        let id = self.take(Handle::default(), 0, Receives::Nothing);
        self[id].state = State::Shared;
        self[id].origin = origin;
        self[id].handle
    }

    /// An active request for `pending` operations.
    #[inline(always)]
    pub fn take(&mut self, comm: Handle, pending: u8, receives: Receives) -> RequestId {
        let id = self.free.unwrap_or_else(|| self.grow());
        self.free = self[id].next_free;
        self.in_use += 1;
        self[id].activate(comm, pending, receives);
        id
    }

    /// Gives the first of a new list of free requests.
    #[cold]
    fn grow(&mut self) -> RequestId {
        const { assert!(offset_of!(Request, integer) % 2 == 1) };
        assert!(self.all.len() + GROWTH <= MOST, "the program has more than {MOST} requests");
        let mut next_free = None;
        for _ in 0..GROWTH {
            let index = self.all.len();
            let id = RequestId(NonNull::from(Box::leak(Box::new(Request {
                state: State::Free,
                pending: 0,
                receives: Receives::Nothing,
                integer: (FIRST_INTEGER + index as c_int).to_ne_bytes(),
                handle: Handle(self.first_handle + index),
                comm: Handle::default(),
                origin: Origin(0),
                len: 0,
                error: None,
                details: None,
                destination: Peer::from_bits(0),
                next_free,
            }))));
            if self.address_bit != 0 {
                self[id].handle = Handle(id.0.expose_provenance().get().wrapping_add(self.address_offset));
            }
            self.all.push(id);
            next_free = Some(id);
        }
        self.all[self.all.len() - 1]
    }

    /// Puts back a request that has no operation under way.
    #[inline(always)]
    pub fn release(&mut self, id: RequestId) {
        if self[id].error.is_some() || self[id].details.is_some() {
            self.clear(id);
        }
        self[id].state = State::Free;
        self[id].next_free = self.free;
        self.free = Some(id);
        self.in_use -= 1;
    }

    #[cold]
    fn clear(&mut self, id: RequestId) {
        self[id].error = None;
        self[id].details = None;
    }

    /// The program has seen a request complete. True if its handle becomes null.
    #[inline(always)]
    pub(super) fn retire(&mut self, id: RequestId) -> bool {
        let request = &mut self[id];
        if request.is_persistent() {
            request.state = State::Inactive;
            request.error = None;
            return false;
        }
        if request.state == State::Active {
            self.release(id);
        }
        true
    }

    #[inline(always)]
    pub(super) fn end_operation(&mut self, id: RequestId) {
        self[id].pending -= 1;
        if self[id].state != State::Active {
            self.end_detached_operation(id);
        }
    }

    #[cold]
    fn end_detached_operation(&mut self, id: RequestId) {
        if self[id].pending == 0 {
            self.release(id);
        }
    }

    /// The request that `handle` names, unless that is null or the host's.
    #[inline(always)]
    pub fn find(&self, handle: Handle) -> Option<RequestId> {
        if handle.0 & self.address_bit != 0 {
            NonNull::new(ptr::with_exposed_provenance_mut(handle.0.wrapping_sub(self.address_offset))).map(RequestId)
        } else {
            self.all.get(handle.0.wrapping_sub(self.first_handle)).copied()
        }
    }

    pub(super) fn to_integer(&self, handle: Handle) -> Option<c_int> {
        self.find(handle).map(|id| c_int::from_ne_bytes(self[id].integer))
    }

    pub(super) fn handle_of_integer(&self, integer: c_int) -> Option<Handle> {
        self.all.get(integer.wrapping_sub(FIRST_INTEGER) as usize).map(|&id| self[id].handle)
    }

    pub(super) fn ids(&self) -> Vec<RequestId> {
        self.all.clone()
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Request {
        // SAFETY: a request is never freed, and is borrowed only through the process's one pool.
        unsafe { id.0.as_ref() }
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, mut id: RequestId) -> &mut Request {
        // SAFETY: a request is never freed, and borrowing the one pool mutably excludes every other borrow of it.
        unsafe { id.0.as_mut() }
    }
}
