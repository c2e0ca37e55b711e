//! The `fi_msg` calls: untagged messages.

use std::ffi::c_void;

use hawser_transport::{Label, Selector};

use super::buffer::{Contiguous, IoVector};
use super::sys::*;
use super::table::table;
use super::transmit::CallForm;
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
    // SAFETY: `fi_recv` takes an open endpoint, and lends `buf` until the receive completes.
    unsafe { receive::post(ep, Contiguous(buf, len), source, Selector::untagged(), context, None) }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    source: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_recvv` takes an open endpoint, and lends the segments in `iov` until the receive completes.
    unsafe { receive::post(ep, IoVector(iov, count), source, Selector::untagged(), context, None) }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: `fi_recvmsg` takes an open endpoint and a readable `msg`, and lends its segments until the receive
    // completes.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        receive::post(
            ep,
            IoVector(msg.msg_iov, msg.iov_count),
            msg.addr,
            Selector::untagged(),
            msg.context,
            Some(flags),
        )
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
    // SAFETY: `fi_send` takes an open endpoint, and lends `buf` until the send completes.
    unsafe { send::post(ep, Contiguous(buf, len), to, Label::untagged(), CallForm::Plain(context)) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    iov: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: `fi_sendv` takes an open endpoint, and lends the segments in `iov` until the send completes.
    unsafe { send::post(ep, IoVector(iov, count), to, Label::untagged(), CallForm::Plain(context)) }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: `fi_sendmsg` takes an open endpoint and a readable `msg`, and lends its segments until the send
    // completes.
    unsafe {
        let Some(msg) = msg.as_ref() else { return -(FI_EINVAL as isize) };
        let form = CallForm::Flagged(msg.context, flags);
        let label = Label { data: form.data(msg.data), ..Label::untagged() };
        send::post(ep, IoVector(msg.msg_iov, msg.iov_count), msg.addr, label, form)
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, to: fi_addr_t) -> isize {
    // SAFETY: `fi_inject` takes an open endpoint, and `buf` is readable during the call.
    unsafe { send::inject(ep, Contiguous(buf, len), to, Label::untagged()) }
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
    // SAFETY: `fi_senddata` takes an open endpoint, and lends `buf` until the send completes.
    unsafe { send::post(ep, Contiguous(buf, len), to, Label::untagged().with_data(data), CallForm::Plain(context)) }
}

unsafe extern "C" fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, to: fi_addr_t) -> isize {
    // SAFETY: `fi_injectdata` takes an open endpoint, and `buf` is readable during the call.
    unsafe { send::inject(ep, Contiguous(buf, len), to, Label::untagged().with_data(data)) }
}
