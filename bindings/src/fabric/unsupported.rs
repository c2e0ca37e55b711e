//! The families of endpoint calls that the provider does not advertise.

use super::sys::*;
use super::table::table;

pub static RMA: fi_ops_rma = table!(fi_ops_rma {} unsupported {
    read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata,
});

pub static ATOMIC: fi_ops_atomic = table!(fi_ops_atomic {} unsupported {
    write, writev, writemsg, inject, readwrite, readwritev, readwritemsg, compwrite, compwritev, compwritemsg,
    writevalid, readwritevalid, compwritevalid,
});

pub static COLLECTIVE: fi_ops_collective = table!(fi_ops_collective {} unsupported {
    barrier, broadcast, alltoall, allreduce, allgather, reduce_scatter, reduce, scatter, gather, msg, barrier2,
});
