//! The `fi_tagged` calls: tagged messages.

use std::ffi::c_void;

use hawser_transport::{Label, Selector};

use super::buffer::{Span, Vector};
use super::sys::*;
use super::table::table;
use super::transmit::Form;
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
    // SAFETY: the caller's contract.
    unsafe { receive::post(ep, Span(buf, len), source, Selector::tagged(tag).ignoring(ignore), context, None) }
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
    // SAFETY: the caller's contract.
    unsafe { receive::post(ep, Vector(iov, count), source, Selector::tagged(tag).ignoring(ignore), context, None) }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let memory = Vector(msg.msg_iov, msg.iov_count);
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
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Span(buf, len), to, Label::tagged(tag), Form::Plain(context)) }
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
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Vector(iov, count), to, Label::tagged(tag), Form::Plain(context)) }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let form = Form::Flagged(msg.context, flags);
        let label = Label { data: form.data(msg.data), ..Label::tagged(msg.tag) };
        send::post(ep, Vector(msg.msg_iov, msg.iov_count), msg.addr, label, form)
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, to: fi_addr_t, tag: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::inject(ep, Span(buf, len), to, Label::tagged(tag)) }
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
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Span(buf, len), to, Label::tagged(tag).with_data(data), Form::Plain(context)) }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
    tag: u64,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::inject(ep, Span(buf, len), to, Label::tagged(tag).with_data(data)) }
}
