//! The collectives among the neighbours in a communicator's topology.
//!
//! # Safety
//!
//! Each public function is an entry's body, and requires of its arguments what the standard does.

#![allow(clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{Block, Collective, Memory, Transfer};

use super::blocks::{BlockList, Divided, List, Numbers, Types, Varied};
use super::call::{Call, Outcome, Stop, Typed};
use crate::mpi::abi::{self, Handle, RawHandle, SUCCESS};
use crate::mpi::host;

host::functions! {
    Topo_test(comm: Handle, kind: *mut c_int);
    Cartdim_get(comm: Handle, dimensions: *mut c_int);
    Cart_shift(comm: Handle, dimension: c_int, distance: c_int, before: *mut c_int, after: *mut c_int);
    Graph_neighbors_count(comm: Handle, rank: c_int, count: *mut c_int);
    Graph_neighbors(comm: Handle, rank: c_int, count: c_int, ranks: *mut c_int);
    Dist_graph_neighbors_count(comm: Handle, sources: *mut c_int, destinations: *mut c_int, is_weighted: *mut c_int);
    Dist_graph_neighbors(
        comm: Handle, source_count: c_int, sources: *mut c_int, source_weights: *mut c_int,
        destination_count: c_int, destinations: *mut c_int, destination_weights: *mut c_int,
    );
}

/// The rank at the other side of each block. `MPI_PROC_NULL` is negative in every ABI.
pub struct Neighbors {
    sources: Vec<c_int>,
    destinations: Vec<c_int>,
    is_cartesian: bool,
}

impl Neighbors {
    /// Declines the call if its communicator has no topology.
    #[inline(always)]
    fn of<'a>(call: &Call<'a>) -> Outcome<&'a Self> {
        let ask = || Self::ask_host(call.comm(), call.rank() as c_int).map(Box::new);
        call.communicator.neighbors.get_or_init(ask).as_deref().ok_or(Stop::Declined)
    }

    #[cold]
    fn ask_host(comm: Handle, rank: c_int) -> Option<Self> {
        let [cartesian, graph, distributed] = abi::get().family.pick([2, 1, 3], [211, 212, 213], [1, 2, 3]);
        // SAFETY: the communicator is live, and the output is writable.
        match host::output(|kind| unsafe { Topo_test(comm, kind) })? {
            kind if kind == cartesian => Self::in_grid(comm),
            kind if kind == graph => Self::in_graph(comm, rank),
            kind if kind == distributed => Self::in_distributed_graph(comm),
            _ => None,
        }
    }

    fn in_grid(comm: Handle) -> Option<Self> {
        let mut ranks = Vec::new();
        // SAFETY: the communicator is Cartesian, and the output is writable.
        for dimension in 0..host::output(|dimensions| unsafe { Cartdim_get(comm, dimensions) })? {
            let mut before = 0;
            // SAFETY: the grid has this dimension, and both outputs are writable.
            let after = host::output(|after| unsafe { Cart_shift(comm, dimension, 1, &raw mut before, after) })?;
            ranks.extend([before, after]);
        }
        Some(Self { sources: ranks.clone(), destinations: ranks, is_cartesian: true })
    }

    fn in_graph(comm: Handle, rank: c_int) -> Option<Self> {
        // SAFETY: the communicator is a graph, and the output is writable.
        let count = host::output(|count| unsafe { Graph_neighbors_count(comm, rank, count) })?;
        let mut ranks = vec![0; count as usize];
        // SAFETY: the array has room for so many ranks.
        let code = unsafe { Graph_neighbors(comm, rank, count, ranks.as_mut_ptr()) };
        (code == SUCCESS).then(|| Self { sources: ranks.clone(), destinations: ranks, is_cartesian: false })
    }

    fn in_distributed_graph(comm: Handle) -> Option<Self> {
        let mut ins = 0;
        // SAFETY: the communicator is a distributed graph, and the outputs are writable.
        let outs = host::output(|outs| unsafe { Dist_graph_neighbors_count(comm, &raw mut ins, outs, &mut 0) })?;
        let (mut sources, mut destinations) = (vec![0; ins as usize], vec![0; outs as usize]);
        let mut weights = vec![0; ins.max(outs) as usize + 1];
        let (from, to, unused) = (sources.as_mut_ptr(), destinations.as_mut_ptr(), weights.as_mut_ptr());
        // SAFETY: each array has room for its count.
        let code = unsafe { Dist_graph_neighbors(comm, ins, from, unused, outs, to, unused) };
        (code == SUCCESS).then_some(Self { sources, destinations, is_cartesian: false })
    }

    /// Sends the block `sent(i)` of `input` to destination `i`, and fills the blocks of `output` from the sources.
    ///
    /// # Safety
    ///
    /// Both buffers are made from the arguments of `call`, with a block for each neighbour.
    unsafe fn exchange(
        &self,
        call: &mut Call<'_>,
        input: Memory,
        sent: impl Fn(usize) -> Block,
        output: &Divided<'_>,
    ) -> Outcome {
        let (mut sends, mut receives) = (List::new(), List::new());
        for (index, &to) in self.destinations.iter().enumerate() {
            if let Ok(member) = to.try_into() {
                let block = sent(index);
                call.bytes += block.len;
                sends.push(Transfer { member, block });
            }
        }
        // What a neighbour sends backwards comes from ahead. That matters where both neighbours in a dimension are one.
        for index in (0..self.sources.len()).map(|index| index ^ usize::from(self.is_cartesian)) {
            if let Ok(member) = self.sources[index].try_into() {
                receives.push(Transfer { member, block: output.blocks.get(index) });
            }
        }
        // SAFETY: each transfer is one of the blocks that the caller vouches for.
        unsafe { call.run(&Collective::Exchange { input, sends: &sends, output: output.memory, receives: &receives }) }
    }

    /// # Safety
    ///
    /// Both buffers are made from the arguments of `call`, and `output` has a block for each source.
    unsafe fn gather(&self, call: &mut Call<'_>, input: Typed, output: &Divided<'_>) -> Outcome {
        let input = Divided::equal_among(call, input, self.destinations.len().min(1))?;
        // SAFETY: every destination gets the one block of the input.
        unsafe { self.exchange(call, input.memory, |_| input.blocks.get(0), output) }
    }
}

pub unsafe fn allgather(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
) -> Outcome {
    let neighbors = Neighbors::of(call)?;
    let output = Divided::equal_among(call, Typed::output(output, received, received_type), neighbors.sources.len())?;
    // SAFETY: the output was just given a block for each source, and the input is the program's one block.
    unsafe { neighbors.gather(call, Typed::input(input, sent, sent_type), &output) }
}

pub unsafe fn allgatherv(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    counts: Numbers,
    displacements: Numbers,
    received_type: RawHandle,
) -> Outcome {
    let neighbors = Neighbors::of(call)?;
    let output = Varied::output(output, counts, displacements, Types::One(received_type.get()));
    let mut list = BlockList::new();
    // SAFETY: the arrays have an item for each source.
    let output = unsafe { Divided::varied_among(call, &output, neighbors.sources.len(), &mut list) }?;
    // SAFETY: the output has a block for each source where its displacement says, and the input is one block.
    unsafe { neighbors.gather(call, Typed::input(input, sent, sent_type), &output) }
}

pub unsafe fn alltoall(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: i64,
    sent_type: RawHandle,
    output: *mut c_void,
    received: i64,
    received_type: RawHandle,
) -> Outcome {
    let neighbors = Neighbors::of(call)?;
    let input = Divided::equal_among(call, Typed::input(input, sent, sent_type), neighbors.destinations.len())?;
    let output = Divided::equal_among(call, Typed::output(output, received, received_type), neighbors.sources.len())?;
    // SAFETY: the input was just given a block for each destination, and the output one for each source.
    unsafe { neighbors.exchange(call, input.memory, |index| input.blocks.get(index), &output) }
}

pub unsafe fn alltoallv(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: Numbers,
    sent_at: Numbers,
    sent_type: RawHandle,
    output: *mut c_void,
    received: Numbers,
    received_at: Numbers,
    received_type: RawHandle,
) -> Outcome {
    let input = Varied::input(input, sent, sent_at, Types::One(sent_type.get()));
    // SAFETY: the standard gives two arrays an item for each destination, and two an item for each source.
    unsafe {
        exchange_varied(call, input, Varied::output(output, received, received_at, Types::One(received_type.get())))
    }
}

pub unsafe fn alltoallw(
    call: &mut Call<'_>,
    input: *mut c_void,
    sent: Numbers,
    sent_at: Numbers,
    sent_types: *const Handle,
    output: *mut c_void,
    received: Numbers,
    received_at: Numbers,
    received_types: *const Handle,
) -> Outcome {
    let input = Varied::input(input, sent, sent_at, Types::PerRank(sent_types));
    // SAFETY: as the counts and displacements do, the arrays of datatypes have an item for each neighbour.
    unsafe {
        exchange_varied(call, input, Varied::output(output, received, received_at, Types::PerRank(received_types)))
    }
}

/// # Safety
///
/// Both are the arguments of this call.
unsafe fn exchange_varied(call: &mut Call<'_>, input: Varied, output: Varied) -> Outcome {
    let neighbors = Neighbors::of(call)?;
    let (mut sent, mut received) = (BlockList::new(), BlockList::new());
    // SAFETY: the input's arrays have an item for each destination, and the output's for each source.
    unsafe {
        let input = Divided::varied_among(call, &input, neighbors.destinations.len(), &mut sent)?;
        let output = Divided::varied_among(call, &output, neighbors.sources.len(), &mut received)?;
        neighbors.exchange(call, input.memory, |index| input.blocks.get(index), &output)
    }
}
