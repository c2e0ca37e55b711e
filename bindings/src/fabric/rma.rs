//! The `fi_rma` calls: reads and writes of a peer's regions.

use std::ffi::c_void;

use hawser_transport::Place;

use super::buffer::{Memory, Span, Vector, sole};
use super::error::require;
use super::handle::enter_quickly;
use super::sys::*;
use super::table::table;
use super::transmit::{self, Form};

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
pub struct Target {
    pub peer: fi_addr_t,
    pub place: Place,
    /// How much the call says is there: bytes, or for an atomic elements.
    pub room: usize,
}

impl Target {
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
unsafe fn get(ep: *mut fid_ep, memory: impl Memory, from: Target, form: Form) -> isize {
    // SAFETY: as the caller promises.
    unsafe {
        enter_quickly(
            ep,
            #[inline(always)]
            move |ep| {
                let buffer = memory.lend()?;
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
}

/// # Safety
///
/// `ep` is open, and `memory` is lent until the write completes, or for an inject until this returns.
#[inline(always)]
unsafe fn put(ep: *mut fid_ep, memory: impl Memory, to: Target, data: Option<u64>, form: Form) -> isize {
    // SAFETY: as the caller promises.
    unsafe {
        enter_quickly(
            ep,
            #[inline(always)]
            move |ep| {
                let buffer = memory.lend()?;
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
}

/// Runs `call` with a message and its target.
///
/// # Safety
///
/// `msg` is null or valid.
#[inline(always)]
unsafe fn unpack(msg: *const fi_msg_rma, call: impl FnOnce(&fi_msg_rma, Target) -> isize) -> isize {
    // SAFETY: as the caller promises.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let Ok(remote) = sole(msg.rma_iov, msg.rma_iov_count) else { return -(FI_EINVAL as isize) };
        call(msg, Target { room: remote.len, ..Target::new(msg.addr, remote.addr, remote.key) })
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
    // SAFETY: the caller's contract.
    unsafe { get(ep, Span(buf, len), Target::new(from, address, key), Form::Plain(context)) }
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
    // SAFETY: the caller's contract.
    unsafe { get(ep, Vector(iov, count), Target::new(from, address, key), Form::Plain(context)) }
}

unsafe extern "C" fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        unpack(msg, |msg, from| get(ep, Vector(msg.msg_iov, msg.iov_count), from, Form::Flagged(msg.context, flags)))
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
    // SAFETY: the caller's contract.
    unsafe { put(ep, Span(buf, len), Target::new(to, address, key), None, Form::Plain(context)) }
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
    // SAFETY: the caller's contract.
    unsafe { put(ep, Vector(iov, count), Target::new(to, address, key), None, Form::Plain(context)) }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        unpack(msg, |msg, to| {
            let form = Form::Flagged(msg.context, flags);
            put(ep, Vector(msg.msg_iov, msg.iov_count), to, form.data(msg.data), form)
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
    // SAFETY: the caller's contract.
    unsafe { put(ep, Span(buf, len), Target::new(to, address, key), None, Form::Inject) }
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
    // SAFETY: the caller's contract.
    unsafe { put(ep, Span(buf, len), Target::new(to, address, key), Some(data), Form::Plain(context)) }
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
    // SAFETY: the caller's contract.
    unsafe { put(ep, Span(buf, len), Target::new(to, address, key), Some(data), Form::Inject) }
}
