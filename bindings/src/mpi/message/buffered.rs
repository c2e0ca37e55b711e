//! Buffered sends. Their copies are in Hawser's memory, and the program's buffer only says how long one may be.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::Completion;
use hawser_transport::raw::Buffer;

use super::{Destination, send};
use crate::mpi::abi::{self, Family, Handle, RawHandle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{Counted, counted};
use crate::mpi::job::{self, Access};
use crate::mpi::request::{Receives, State};

/// The size of the process's buffer.
static ATTACHED: AtomicUsize = AtomicUsize::new(0);
/// The size of the largest buffer that a communicator or a session has had.
static ATTACHED_ELSEWHERE: AtomicUsize = AtomicUsize::new(0);

pub fn entries() -> Vec<Entry> {
    entries![
        Buffer_attach => attach::<c_int>,
        Buffer_attach_c => attach::<i64>,
        Buffer_detach => detach::<c_int>,
        Buffer_detach_c => detach::<i64>,
        Comm_attach_buffer => attach_to_comm::<c_int>,
        Comm_attach_buffer_c => attach_to_comm::<i64>,
        Session_attach_buffer => attach_to_session::<c_int>,
        Session_attach_buffer_c => attach_to_session::<i64>,
    ]
}

/// Hawser refuses only what no host could take, since how soon a host frees its room is a matter of luck.
pub fn has_room_for(len: usize) -> bool {
    /// Open MPI sends up to so much without the buffer, depending on the link.
    const UNBUFFERED: usize = 64 << 10;
    let unbuffered = if abi::get().family == Family::OpenMpi { UNBUFFERED } else { 0 };
    len <= ATTACHED.load(Relaxed).max(ATTACHED_ELSEWHERE.load(Relaxed)).max(unbuffered)
}

pub fn post_copy(access: &mut Access<'_>, to: Destination, body: &Buffer) {
    let requests = access.sink();
    let id = requests.take(Handle::default(), 0, Receives::Nothing);
    requests[id].state = State::Buffered;
    requests.buffered_sends += 1;
    send::post(access, id, to, body.to_owned(), Completion::Buffered);
}

fn room(buffer: *mut c_void, size: i64) -> usize {
    let is_automatic = Some(buffer.addr()) == abi::get().family.pick(Some(-2isize as usize), Some(2), Some(4));
    if is_automatic { usize::MAX } else { size.try_into().unwrap_or(0) }
}

unsafe extern "C-unwind" fn attach<C: Into<i64>>(buffer: *mut c_void, size: C) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(*mut c_void, i64) -> c_int;
    let size = size.into();
    // SAFETY: that is its signature, and these are the program's own arguments.
    let code =
        unsafe { std::mem::transmute::<*const (), Signature>(counted!(Buffer_attach).address(&[size]))(buffer, size) };
    if code == SUCCESS {
        ATTACHED.store(room(buffer, size), Relaxed);
    }
    code
}

/// Waits for the copies to leave, since programs use this call to keep a sender from running far ahead.
unsafe extern "C-unwind" fn detach<C>(buffer: *mut c_void, size: *mut C) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(*mut c_void, *mut c_void) -> c_int;
    job::get().wait(|access| (access.sink().buffered_sends == 0).then_some(()));
    let Counted(narrow, wide) = counted!(Buffer_detach);
    let form = if size_of::<C>() == size_of::<c_int>() { narrow } else { wide };
    // SAFETY: this form writes a size of that type, and these are the program's own arguments.
    let code = unsafe { std::mem::transmute::<*const (), Signature>(form.address())(buffer, size.cast()) };
    if code == SUCCESS {
        ATTACHED.store(0, Relaxed);
    }
    code
}

/// # Safety
///
/// `call` takes these arguments, which are the program's own.
unsafe fn attach_to(call: &Counted, owner: RawHandle, buffer: *mut c_void, size: i64) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(Handle, *mut c_void, i64) -> c_int;
    ATTACHED_ELSEWHERE.fetch_max(room(buffer, size), Relaxed);
    // SAFETY: the caller vouches for the signature and the arguments.
    unsafe { std::mem::transmute::<*const (), Signature>(call.address(&[size]))(owner.get(), buffer, size) }
}

unsafe extern "C-unwind" fn attach_to_comm<C: Into<i64>>(comm: RawHandle, buffer: *mut c_void, size: C) -> c_int {
    // SAFETY: this is the call that the program made.
    unsafe { attach_to(counted!(Comm_attach_buffer), comm, buffer, size.into()) }
}

unsafe extern "C-unwind" fn attach_to_session<C: Into<i64>>(session: RawHandle, buffer: *mut c_void, size: C) -> c_int {
    // SAFETY: this is the call that the program made.
    unsafe { attach_to(counted!(Session_attach_buffer), session, buffer, size.into()) }
}
