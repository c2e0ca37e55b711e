//! The `fi_collective` calls. A count is of one member's part: what it gives to a gather, or gets from a scatter.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use hawser_transport::raw::{Blocks, Collective, Operands, Operator};

use super::buffer::only_segment;
use super::error::{Errno, Result, boundary, require};
use super::handle::Handle;
use super::objects::Operation;
use super::sys::*;
use super::table::table;
use super::{element, group};

/// Flags that would change a collective's meaning, and are not offered.
const UNSUPPORTED_FLAGS: u64 = FI_INJECT | FI_FENCE | FI_TRIGGER | FI_REMOTE_CQ_DATA;

pub static OPS: fi_ops_collective = table!(fi_ops_collective {
    barrier: barrier,
    barrier2: barrier2,
    broadcast: broadcast,
    alltoall: alltoall,
    allreduce: allreduce,
    allgather: allgather,
    reduce_scatter: reduce_scatter,
    reduce: reduce,
    scatter: scatter,
    gather: gather,
    msg: msg,
});

/// The arguments of any of the calls.
#[derive(Clone, Copy)]
struct Call {
    kind: fi_collective_op,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: fi_datatype,
    op: fi_op,
    root: fi_addr_t,
}

impl Call {
    const BARRIER: Self = Self::new(FI_BARRIER, null_mut(), null_mut(), 0, FI_VOID);

    const fn new(
        kind: fi_collective_op,
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        datatype: fi_datatype,
    ) -> Self {
        Self { kind, input, output, count, datatype, op: FI_NOOP, root: FI_ADDR_NOTAVAIL }
    }

    fn operator(&self) -> Result<Operator> {
        Operator::new(element::reduction(self.op)?, element::datatype(self.datatype)?).or(Err(Errno(FI_EOPNOTSUPP)))
    }

    /// What the member of `rank` among `members` is to do.
    fn plan(&self, members: &[fi_addr_t], rank: usize) -> Result<Collective<'static>> {
        if self.kind == FI_BARRIER {
            return Ok(Collective::Barrier);
        }
        let len = self.count.saturating_mul(element::size(self.datatype)?);
        require(len <= isize::MAX as usize / members.len(), FI_EMSGSIZE)?;
        let root = members.iter().position(|member| *member == self.root).ok_or(Errno(FI_EINVAL));
        let (input, output, blocks) = (self.input.cast::<u8>(), self.output.cast::<u8>(), Blocks::Equal(len));
        let uses_input = self.kind != FI_SCATTER || root == Ok(rank);
        let uses_output = !matches!(self.kind, FI_REDUCE | FI_GATHER) || root == Ok(rank);
        require(len == 0 || !(uses_input && input.is_null() || uses_output && output.is_null()), FI_EFAULT)?;
        let operands = || self.operator().map(|operator| Operands { input, output, len, operator });
        Ok(match self.kind {
            FI_BROADCAST => Collective::Broadcast { root: root?, buffer: output.into(), len },
            FI_ALLTOALL => {
                Collective::Alltoall { input: input.into(), sent: blocks, output: output.into(), received: blocks }
            }
            FI_ALLREDUCE => Collective::Allreduce(operands()?),
            FI_ALLGATHER => Collective::Allgather { input: input.into(), output: output.into(), blocks },
            FI_REDUCE_SCATTER => Collective::ReduceScatter { input, blocks, output, operator: self.operator()? },
            FI_REDUCE => Collective::Reduce { root: root?, operands: operands()? },
            FI_SCATTER => Collective::Scatter { root: root?, input: input.into(), blocks, output: output.into(), len },
            FI_GATHER => Collective::Gather { root: root?, input: input.into(), len, output: output.into(), blocks },
            _ => return Err(Errno(FI_EINVAL)),
        })
    }
}

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    kind: fi_collective_op,
    attr: *mut fi_collective_attr,
    flags: u64,
) -> c_int {
    boundary(|| {
        // SAFETY: `fi_query_collective` takes attributes to read and fill.
        let attr = unsafe { attr.as_mut() }.filter(|attr| attr.mode == 0).ok_or(Errno(FI_EINVAL))?;
        require(flags == 0, FI_EBADFLAGS)?;
        require(kind <= FI_GATHER, FI_EOPNOTSUPP)?;
        if matches!(kind, FI_ALLREDUCE | FI_REDUCE_SCATTER | FI_REDUCE) {
            Call { datatype: attr.datatype, op: attr.op, ..Call::BARRIER }.operator()?;
        }
        let size = if kind == FI_BARRIER { 0 } else { element::size(attr.datatype)? };
        attr.datatype_attr = fi_atomic_attr { count: (isize::MAX as usize).checked_div(size).unwrap_or(0), size };
        attr.max_members = i32::MAX as usize;
        Ok(())
    })
}

/// The body of every collective call. Without `flags` it takes the endpoint's.
///
/// # Safety
///
/// `ep` is open, and the call's buffers are lent until it completes.
unsafe fn post(ep: *mut fid_ep, group: fi_addr_t, call: Call, flags: Option<u64>, context: *mut c_void) -> isize {
    // SAFETY: `ep` is open, and the plan names only the call's buffers, which are lent.
    unsafe {
        Handle::from_c(ep).enter(|ep| {
            require(flags.unwrap_or(0) & UNSUPPORTED_FLAGS == 0, FI_EBADFLAGS)?;
            ep.domain.with(|access| {
                let side = access.sink().endpoints[ep.key].tx;
                let reported = (flags.unwrap_or(side.op_flags) | side.forced_flags) & FI_COMPLETION;
                let operation = Operation::new(ep.key, context, FI_COLLECTIVE | reported);
                group::start(access, ep.key, group, operation, |members, rank| call.plan(members, rank))
            })
        })
    }
}

unsafe extern "C" fn barrier(ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> isize {
    // SAFETY: `fi_barrier` takes an open endpoint, and has no buffers.
    unsafe { post(ep, group, Call::BARRIER, None, context) }
}

unsafe extern "C" fn barrier2(ep: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void) -> isize {
    // SAFETY: `fi_barrier2` takes an open endpoint, and has no buffers.
    unsafe { post(ep, group, Call::BARRIER, Some(flags), context) }
}

/// Each side has at most one segment, and a broadcast uses the message's. The count is the result's for the scatters,
/// and otherwise the message's.
unsafe extern "C" fn msg(
    ep: *mut fid_ep,
    msg: *const fi_msg_collective,
    results: *mut fi_ioc,
    _result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the call takes an open endpoint, a readable `msg` and `result_count` results, and lends their memory
    // until it completes.
    unsafe {
        let side = |runs, count| if count == 0 { Ok(fi_ioc::default()) } else { only_segment::<fi_ioc>(runs, count) };
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let (Ok(input), Ok(output)) = (side(msg.msg_iov, msg.iov_count), side(results, result_count)) else {
            return -(FI_EINVAL as isize);
        };
        let count = if matches!(msg.coll, FI_SCATTER | FI_REDUCE_SCATTER) { output.count } else { input.count };
        // A side that this member does not use may be empty.
        if [input, output].iter().any(|side| !side.addr.is_null() && side.count < count) && msg.coll != FI_BROADCAST {
            return -(FI_EINVAL as isize);
        }
        let output = if msg.coll == FI_BROADCAST { input.addr } else { output.addr };
        let call =
            Call { op: msg.op, root: msg.root_addr, ..Call::new(msg.coll, input.addr, output, count, msg.datatype) };
        post(ep, msg.coll_addr, call, Some(flags), msg.context)
    }
}

unsafe extern "C" fn broadcast(
    ep: *mut fid_ep,
    buf: *mut c_void,
    count: usize,
    _desc: *mut c_void,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { root, ..Call::new(FI_BROADCAST, buf, buf, count, datatype) };
    // SAFETY: `fi_broadcast` takes an open endpoint, and lends `buf` until the broadcast completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn alltoall(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call::new(FI_ALLTOALL, buf, result, count, datatype);
    // SAFETY: `fi_alltoall` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn allreduce(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { op, ..Call::new(FI_ALLREDUCE, buf, result, count, datatype) };
    // SAFETY: `fi_allreduce` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn allgather(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call::new(FI_ALLGATHER, buf, result, count, datatype);
    // SAFETY: `fi_allgather` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn reduce_scatter(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { op, ..Call::new(FI_REDUCE_SCATTER, buf, result, count, datatype) };
    // SAFETY: `fi_reduce_scatter` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn reduce(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { op, root, ..Call::new(FI_REDUCE, buf, result, count, datatype) };
    // SAFETY: `fi_reduce` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn scatter(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { root, ..Call::new(FI_SCATTER, buf, result, count, datatype) };
    // SAFETY: `fi_scatter` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}

unsafe extern "C" fn gather(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: *mut c_void,
) -> isize {
    let call = Call { root, ..Call::new(FI_GATHER, buf, result, count, datatype) };
    // SAFETY: `fi_gather` takes an open endpoint, and lends `buf` and `result` until it completes.
    unsafe { post(ep, group, call, Some(flags), context) }
}
