//! The `fi_tagged` calls: tagged messages.

use std::ffi::c_void;

use hawser_transport::{Label, Selector};

use super::buffer::{Contiguous, IoVector};
use super::sys::*;
use super::table::table;
use super::transmit::CallForm;
use super::{receive, send};

pub static OPS: fi_ops_tagged = table!(fi_ops_tagged {
    recv: recv,
    recvv: recvv,
    recvmsg: recvmsg,
    send: send,
    sendv: sendv,
    sendmsg: sendmsg,
    inject: inject,
    senddata: senddata,
    injectdata: injectdata,
});

unsafe extern "C" fn recv(
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    _desc: *mut c_void,
    source: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_trecv` takes an open endpoint, and lends `buf` until the receive completes.
    unsafe { receive::post(ep, Contiguous(buf, len), source, Selector::tagged(tag).ignoring(ignore), context, None) }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    source: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_trecvv` takes an open endpoint, and lends the segments in `iov` until the receive completes.
    unsafe { receive::post(ep, IoVector(iov, count), source, Selector::tagged(tag).ignoring(ignore), context, None) }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: `fi_trecvmsg` takes an open endpoint and a readable `msg`, and lends its segments until the receive
    // completes. With `FI_CLAIM` its context is an `fi_context`.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let memory = IoVector(msg.msg_iov, msg.iov_count);
        let selector = Selector::tagged(msg.tag).ignoring(msg.ignore);
        if flags & FI_PEEK != 0 {
            receive::peek(ep, msg.addr, selector, msg.context, flags)
        } else if flags & FI_CLAIM != 0 {
            receive::take_claimed(ep, memory, msg.context, flags)
        } else {
            receive::post(ep, memory, msg.addr, selector, msg.context, Some(flags))
        }
    }
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_tsend` takes an open endpoint, and lends `buf` until the send completes.
    unsafe { send::post(ep, Contiguous(buf, len), to, Label::tagged(tag), CallForm::Plain(context)) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_tsendv` takes an open endpoint, and lends the segments in `iov` until the send completes.
    unsafe { send::post(ep, IoVector(iov, count), to, Label::tagged(tag), CallForm::Plain(context)) }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: `fi_tsendmsg` takes an open endpoint and a readable `msg`, and lends its segments until the send
    // completes.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let form = CallForm::Flagged(msg.context, flags);
        let label = Label { data: form.data(msg.data), ..Label::tagged(msg.tag) };
        send::post(ep, IoVector(msg.msg_iov, msg.iov_count), msg.addr, label, form)
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, to: fi_addr_t, tag: u64) -> isize {
    // SAFETY: `fi_tinject` takes an open endpoint, and `buf` is readable during the call.
    unsafe { send::inject(ep, Contiguous(buf, len), to, Label::tagged(tag)) }
}

unsafe extern "C" fn senddata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    data: u64,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_tsenddata` takes an open endpoint, and lends `buf` until the send completes.
    unsafe { send::post(ep, Contiguous(buf, len), to, Label::tagged(tag).with_data(data), CallForm::Plain(context)) }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
    tag: u64,
) -> isize {
    // SAFETY: `fi_tinjectdata` takes an open endpoint, and `buf` is readable during the call.
    unsafe { send::inject(ep, Contiguous(buf, len), to, Label::tagged(tag).with_data(data)) }
}
