//! The families of endpoint calls that the provider does not advertise.

use super::sys::*;
use super::table::table;

pub static COLLECTIVE: fi_ops_collective = table!(fi_ops_collective {} unsupported {
    barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather, msg, barrier2,
});
