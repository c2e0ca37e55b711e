//! The `fi_rma` calls: reads and writes of a peer's regions.

use std::ffi::c_void;

use hawser_transport::Place;

use super::buffer::{Contiguous, IoVector, Memory, only_segment};
use super::error::require;
use super::handle::Handle;
use super::sys::*;
use super::table::table;
use super::transmit::{self, CallForm};

pub static OPS: fi_ops_rma = table!(fi_ops_rma {
    read: read,
    readv: readv,
    readmsg: readmsg,
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    writedata: writedata,
    injectdata: injectdata,
});

/// Where a one-sided operation goes.
#[derive(Clone, Copy)]
pub struct RmaTarget {
    pub peer: fi_addr_t,
    pub place: Place,
    /// How much the call says is there: bytes, or for an atomic elements.
    pub room: usize,
}

impl RmaTarget {
    /// That of a call which gives only the local length.
    #[inline(always)]
    pub fn new(peer: fi_addr_t, address: u64, key: u64) -> Self {
        Self { peer, place: Place { key, address }, room: usize::MAX }
    }
}

/// # Safety
///
/// `ep` is open, and `memory` is lent until the read completes.
#[inline(always)]
unsafe fn get(ep: *mut fid_ep, memory: impl Memory, from: RmaTarget, form: CallForm) -> isize {
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep) }.enter_quickly(
        #[inline(always)]
        move |ep| {
            // SAFETY: this function requires that `memory` is lent for as long as the read uses it.
            let buffer = unsafe { memory.lend() }?;
            require(buffer.len() <= from.room, FI_EINVAL)?;
            transmit::start(
                ep,
                from.peer,
                FI_RMA | FI_READ,
                form,
                #[inline(always)]
                move |access, peer, _, operation| access.get(peer, from.place, buffer, operation),
            )
        },
    )
}

/// # Safety
///
/// `ep` is open, and `memory` is lent until the write completes, or for an inject until this returns.
#[inline(always)]
unsafe fn put(ep: *mut fid_ep, memory: impl Memory, to: RmaTarget, data: Option<u64>, form: CallForm) -> isize {
    // SAFETY: `ep` is open, as this function requires.
    unsafe { Handle::from_c(ep) }.enter_quickly(
        #[inline(always)]
        move |ep| {
            // SAFETY: this function requires that `memory` is lent for as long as the write uses it.
            let buffer = unsafe { memory.lend() }?;
            require(buffer.len() <= to.room, FI_EINVAL)?;
            transmit::start(
                ep,
                to.peer,
                FI_RMA | FI_WRITE,
                form,
                #[inline(always)]
                move |access, peer, flags, operation| match flags & FI_INJECT {
                    0 => access.put(peer, to.place, buffer, data, operation),
                    _ => access.put_copy(peer, to.place, &buffer, data, operation),
                },
            )
        },
    )
}

/// Runs `call` with a message and its target.
///
/// # Safety
///
/// `msg` is null or valid.
#[inline(always)]
unsafe fn unpack(msg: *const fi_msg_rma, call: impl FnOnce(&fi_msg_rma, RmaTarget) -> isize) -> isize {
    // SAFETY: a valid `msg` has `rma_iov_count` entries at `rma_iov`.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let Ok(remote) = only_segment(msg.rma_iov, msg.rma_iov_count) else { return -(FI_EINVAL as isize) };
        call(msg, RmaTarget { room: remote.len, ..RmaTarget::new(msg.addr, remote.addr, remote.key) })
    }
}

unsafe extern "C" fn read(
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    _desc: *mut c_void,
    from: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_read` takes an open endpoint, and lends `buf` until the read completes.
    unsafe { get(ep, Contiguous(buf, len), RmaTarget::new(from, address, key), CallForm::Plain(context)) }
}

unsafe extern "C" fn readv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    from: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_readv` takes an open endpoint, and lends the segments in `iov` until the read completes.
    unsafe { get(ep, IoVector(iov, count), RmaTarget::new(from, address, key), CallForm::Plain(context)) }
}

unsafe extern "C" fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: `fi_readmsg` takes an open endpoint and a readable `msg`, and lends its segments until the read
    // completes.
    unsafe {
        unpack(msg, |msg, from| {
            get(ep, IoVector(msg.msg_iov, msg.iov_count), from, CallForm::Flagged(msg.context, flags))
        })
    }
}

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_write` takes an open endpoint, and lends `buf` until the write completes.
    unsafe { put(ep, Contiguous(buf, len), RmaTarget::new(to, address, key), None, CallForm::Plain(context)) }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_writev` takes an open endpoint, and lends the segments in `iov` until the write completes.
    unsafe { put(ep, IoVector(iov, count), RmaTarget::new(to, address, key), None, CallForm::Plain(context)) }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: `fi_writemsg` takes an open endpoint and a readable `msg`, and lends its segments until the write
    // completes.
    unsafe {
        unpack(msg, |msg, to| {
            let form = CallForm::Flagged(msg.context, flags);
            put(ep, IoVector(msg.msg_iov, msg.iov_count), to, form.data(msg.data), form)
        })
    }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: `fi_inject_write` takes an open endpoint, and `buf` is readable during the call.
    unsafe { put(ep, Contiguous(buf, len), RmaTarget::new(to, address, key), None, CallForm::Inject) }
}

unsafe extern "C" fn writedata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    data: u64,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_writedata` takes an open endpoint, and lends `buf` until the write completes.
    unsafe { put(ep, Contiguous(buf, len), RmaTarget::new(to, address, key), Some(data), CallForm::Plain(context)) }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: `fi_inject_writedata` takes an open endpoint, and `buf` is readable during the call.
    unsafe { put(ep, Contiguous(buf, len), RmaTarget::new(to, address, key), Some(data), CallForm::Inject) }
}
