//! The `fi_atomic` calls, in their three kinds: those that only update, those that fetch, and those that compare.

use std::ffi::{c_int, c_void};

use hawser_transport::raw::{Atomic, Buffer};
use hawser_transport::{AtomicOp, Datatype, limits};

use super::buffer::Elements::{self, Run, Runs};
use super::buffer::only_segment;
use super::element;
use super::error::{Result, boundary, require};
use super::handle::Handle;
use super::rma::RmaTarget;
use super::sys::*;
use super::table::table;
use super::transmit::{self, CallForm};

/// With `FI_TAGGED` the key would be a tag, and the target a receive buffer.
const UNSUPPORTED_FLAGS: u64 = FI_TAGGED | FI_REMOTE_CQ_DATA;

pub static OPS: fi_ops_atomic = table!(fi_ops_atomic {
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    readwrite: readwrite,
    readwritev: readwritev,
    readwritemsg: readwritemsg,
    compwrite: compwrite,
    compwritev: compwritev,
    compwritemsg: compwritemsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
});

/// What a call has besides its operand.
#[derive(Clone, Copy)]
enum Kind {
    Update,
    Fetch { result: Elements },
    Compare { compare: Elements, result: Elements },
}

/// The type and the operation, if calls of the kind that `fi_query_atomic` names by `flag` offer them.
#[inline(always)]
fn offered(datatype: fi_datatype, op: fi_op, flag: u64) -> Result<(Datatype, AtomicOp)> {
    let (datatype, op) = (element::datatype(datatype)?, element::atomic_op(op)?);
    let fits_kind = op.compares() == (flag == FI_COMPARE_ATOMIC) && (op != AtomicOp::Read || flag == FI_FETCH_ATOMIC);
    require(fits_kind && op.supports(datatype), FI_EOPNOTSUPP)?;
    Ok((datatype, op))
}

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    boundary(|| {
        require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
        require(matches!(flags, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC), FI_EBADFLAGS)?;
        let size = offered(datatype, op, flags)?.0.size();
        // SAFETY: `fi_query_atomic` takes null or attributes to fill.
        if let Some(out) = unsafe { out.as_mut() } {
            *out = fi_atomic_attr { count: limits::MAX_ATOMIC / size, size };
        }
        Ok(())
    })
}

unsafe extern "C" fn valid<const FLAG: u64>(
    _: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    boundary(|| {
        let size = offered(datatype, op, FLAG)?.0.size();
        // SAFETY: the `fi_*atomicvalid` calls take null or a count to fill.
        if let Some(count) = unsafe { count.as_mut() } {
            *count = limits::MAX_ATOMIC / size;
        }
        Ok(())
    })
}

/// The body of every atomic call.
///
/// # Safety
///
/// `ep` is open, the inputs are readable, and the result is lent until the operation completes.
#[inline(always)]
unsafe fn post(
    ep: *mut fid_ep,
    operand: Elements,
    kind: Kind,
    to: RmaTarget,
    what: (fi_datatype, fi_op),
    form: CallForm,
) -> isize {
    let (flag, direction, compare, result) = match kind {
        Kind::Update => (0, FI_WRITE, None, None),
        Kind::Fetch { result } => (FI_FETCH_ATOMIC, FI_READ, None, Some(result)),
        Kind::Compare { compare, result } => (FI_COMPARE_ATOMIC, FI_READ, Some(compare), Some(result)),
    };
    // SAFETY: `ep` is open. `atomic` copies the inputs before it returns, and keeps only the result, which is lent.
    unsafe {
        Handle::from_c(ep).enter_quickly(
            #[inline(always)]
            move |ep| {
                let (datatype, op) = offered(what.0, what.1, flag)?;
                let size = datatype.size();
                // A read's operand may be null.
                let operand = if op == AtomicOp::Read { Buffer::empty() } else { operand.lend(size)? };
                let compare = compare.map_or(Ok(Buffer::empty()), |compare| compare.lend(size))?;
                let result = result.map(|result| result.lend(size)).transpose()?;
                require(result.as_ref().unwrap_or(&operand).len() <= to.room.saturating_mul(size), FI_EINVAL)?;
                let atomic = Atomic { op, datatype, operand: &operand, compare: &compare };
                transmit::start(
                    ep,
                    to.peer,
                    FI_ATOMIC | direction,
                    form,
                    #[inline(always)]
                    move |access, peer, _, operation| access.atomic(peer, to.place, atomic, result, operation),
                )
            },
        )
    }
}

/// # Safety
///
/// As for [`post`], and `msg` is null or valid.
#[inline(always)]
unsafe fn post_message(ep: *mut fid_ep, msg: *const fi_msg_atomic, kind: Kind, flags: u64) -> isize {
    // SAFETY: a valid `msg` has as many entries in each array as it says, and `post` has this function's other
    // requirements.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        if flags & UNSUPPORTED_FLAGS != 0 {
            return -(FI_EBADFLAGS as isize);
        }
        let Ok(remote) = only_segment(msg.rma_iov, msg.rma_iov_count) else { return -(FI_EINVAL as isize) };
        let to = RmaTarget { room: remote.count, ..RmaTarget::new(msg.addr, remote.addr, remote.key) };
        post(
            ep,
            Runs(msg.msg_iov, msg.iov_count),
            kind,
            to,
            (msg.datatype, msg.op),
            CallForm::Flagged(msg.context, flags),
        )
    }
}

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_atomic` takes an open endpoint and readable operands.
    unsafe {
        post(
            ep,
            Run(buf, count),
            Kind::Update,
            RmaTarget::new(to, address, key),
            (datatype, op),
            CallForm::Plain(context),
        )
    }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_atomicv` takes an open endpoint and readable operands.
    unsafe {
        post(
            ep,
            Runs(iov, count),
            Kind::Update,
            RmaTarget::new(to, address, key),
            (datatype, op),
            CallForm::Plain(context),
        )
    }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: `fi_atomicmsg` takes an open endpoint and readable operands.
    unsafe { post_message(ep, msg, Kind::Update, flags) }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
) -> isize {
    // SAFETY: `fi_inject_atomic` takes an open endpoint and readable operands.
    unsafe {
        post(ep, Run(buf, count), Kind::Update, RmaTarget::new(to, address, key), (datatype, op), CallForm::Inject)
    }
}

unsafe extern "C" fn readwrite(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let kind = Kind::Fetch { result: Run(result, count) };
    // SAFETY: `fi_fetch_atomic` takes an open endpoint and readable operands, and lends `result` until it completes.
    unsafe {
        post(ep, Run(buf, count), kind, RmaTarget::new(to, address, key), (datatype, op), CallForm::Plain(context))
    }
}

unsafe extern "C" fn readwritev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    _desc: *mut *mut c_void,
    count: usize,
    results: *mut fi_ioc,
    _result_desc: *mut *mut c_void,
    result_count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let kind = Kind::Fetch { result: Runs(results, result_count) };
    // SAFETY: `fi_fetch_atomicv` takes an open endpoint and readable operands, and lends the results until it
    // completes.
    unsafe {
        post(ep, Runs(iov, count), kind, RmaTarget::new(to, address, key), (datatype, op), CallForm::Plain(context))
    }
}

unsafe extern "C" fn readwritemsg(
    ep: *mut fid_ep,
    msg: *const fi_msg_atomic,
    results: *mut fi_ioc,
    _result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    let kind = Kind::Fetch { result: Runs(results, result_count) };
    // SAFETY: `fi_fetch_atomicmsg` takes an open endpoint and readable operands, and lends the results until it
    // completes.
    unsafe { post_message(ep, msg, kind, flags) }
}

unsafe extern "C" fn compwrite(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    _desc: *mut c_void,
    compare: *const c_void,
    _compare_desc: *mut c_void,
    result: *mut c_void,
    _result_desc: *mut c_void,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let kind = Kind::Compare { compare: Run(compare, count), result: Run(result, count) };
    // SAFETY: `fi_compare_atomic` takes an open endpoint and readable operands, and lends `result` until it completes.
    unsafe {
        post(ep, Run(buf, count), kind, RmaTarget::new(to, address, key), (datatype, op), CallForm::Plain(context))
    }
}

unsafe extern "C" fn compwritev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    _desc: *mut *mut c_void,
    count: usize,
    compares: *const fi_ioc,
    _compare_desc: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    _result_desc: *mut *mut c_void,
    result_count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> isize {
    let kind = Kind::Compare { compare: Runs(compares, compare_count), result: Runs(results, result_count) };
    // SAFETY: `fi_compare_atomicv` takes an open endpoint and readable operands, and lends the results until it
    // completes.
    unsafe {
        post(ep, Runs(iov, count), kind, RmaTarget::new(to, address, key), (datatype, op), CallForm::Plain(context))
    }
}

unsafe extern "C" fn compwritemsg(
    ep: *mut fid_ep,
    msg: *const fi_msg_atomic,
    compares: *const fi_ioc,
    _compare_desc: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    _result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    let kind = Kind::Compare { compare: Runs(compares, compare_count), result: Runs(results, result_count) };
    // SAFETY: `fi_compare_atomicmsg` takes an open endpoint and readable operands, and lends the results until it
    // completes.
    unsafe { post_message(ep, msg, kind, flags) }
}
