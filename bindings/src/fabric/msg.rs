//! The `fi_msg` calls: untagged messages.

use std::ffi::c_void;

use hawser_transport::{Label, Selector};

use super::buffer::{Span, Vector};
use super::sys::*;
use super::table::table;
use super::transmit::Form;
use super::{receive, send};

pub static OPS: fi_ops_msg = table!(fi_ops_msg {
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
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { receive::post(ep, Span(buf, len), source, Selector::untagged(), context, None) }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    source: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { receive::post(ep, Vector(iov, count), source, Selector::untagged(), context, None) }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        receive::post(ep, Vector(msg.msg_iov, msg.iov_count), msg.addr, Selector::untagged(), msg.context, Some(flags))
    }
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Span(buf, len), to, Label::untagged(), Form::Plain(context)) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Vector(iov, count), to, Label::untagged(), Form::Plain(context)) }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let form = Form::Flagged(msg.context, flags);
        let label = Label { data: form.data(msg.data), ..Label::untagged() };
        send::post(ep, Vector(msg.msg_iov, msg.iov_count), msg.addr, label, form)
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, to: fi_addr_t) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::inject(ep, Span(buf, len), to, Label::untagged()) }
}

unsafe extern "C" fn senddata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    _desc: *mut c_void,
    data: u64,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::post(ep, Span(buf, len), to, Label::untagged().with_data(data), Form::Plain(context)) }
}

unsafe extern "C" fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t) -> isize {
    // SAFETY: the caller's contract.
    unsafe { send::inject(ep, Span(buf, len), to, Label::untagged().with_data(data)) }
}
