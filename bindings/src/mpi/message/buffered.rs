//! Buffered sends. Their copies are in Hawser's memory, and the program's buffer only says how long one may be.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hawser_transport::Completion;
use hawser_transport::raw::Buffer;

use super::{Destination, send};
use crate::mpi::abi::{self, Family, Handle, RawHandle, SUCCESS};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, Counted, counted};
use crate::mpi::job::Access;
use crate::mpi::request::{self, Receives, State};

/// The sizes of the buffers that the program has attached.
struct Attached {
    process: usize,
    /// By handle.
    communicators: BTreeMap<usize, usize>,
    /// The largest that a session has had. MPI does not tell a communicator's session, so any send may be using it.
    sessions: usize,
}

fn attached() -> MutexGuard<'static, Attached> {
    static ATTACHED: Mutex<Attached> = Mutex::new(Attached { process: 0, communicators: BTreeMap::new(), sessions: 0 });
    ATTACHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn entries() -> Vec<Entry> {
    entries![
        Buffer_attach => attach::<c_int>,
        Buffer_attach_c => attach::<i64>,
        Buffer_detach => detach::<c_int>,
        Buffer_detach_c => detach::<i64>,
        Comm_attach_buffer => attach_to_comm::<c_int>,
        Comm_attach_buffer_c => attach_to_comm::<i64>,
        Comm_detach_buffer => detach_from_comm::<c_int>,
        Comm_detach_buffer_c => detach_from_comm::<i64>,
        Buffer_flush => flush,
        Comm_flush_buffer => flush_comm,
        Session_attach_buffer => attach_to_session::<c_int>,
        Session_attach_buffer_c => attach_to_session::<i64>,
    ]
}

/// Hawser refuses only what no host could take, since how soon a host frees its room is a matter of luck.
pub fn has_room_for(comm: Handle, len: usize) -> bool {
    /// Open MPI sends up to so much without the buffer, depending on the link.
    const UNBUFFERED: usize = 64 << 10;
    if abi::get().family == Family::OpenMpi && len <= UNBUFFERED {
        return true;
    }
    let attached = attached();
    let own = attached.communicators.get(&comm.0).copied().unwrap_or(0);
    len <= own.max(attached.process).max(attached.sessions)
}

pub fn post_copy(access: &mut Access<'_>, comm: Handle, to: Destination, body: &Buffer) {
    let requests = access.sink();
    let id = requests.take(comm, 0, Receives::Nothing);
    requests[id].state = State::Buffered;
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
        attached().process = room(buffer, size);
    }
    code
}

/// Waits for the copies that stand for the buffer of `comm`, or with none, for the process's. Programs flush or detach
/// a buffer to keep a sender from running far ahead.
fn wait_for_copies(comm: Option<Handle>) {
    let (owners, has_sessions) = {
        let attached = attached();
        (attached.communicators.clone(), attached.sessions > 0)
    };
    let owner_of = |sent_on: Handle| Some(sent_on).filter(|sent_on| owners.contains_key(&sent_on.0));
    if comm.is_some() || !has_sessions {
        request::wait_while(|request| request.state == State::Buffered && owner_of(request.comm) == comm);
    }
}

unsafe extern "C-unwind" fn flush() -> c_int {
    host::functions! {
        Buffer_flush();
    }
    wait_for_copies(None);
    // SAFETY: it takes no arguments.
    unsafe { Buffer_flush() }
}

unsafe extern "C-unwind" fn flush_comm(comm: RawHandle) -> c_int {
    host::functions! {
        Comm_flush_buffer(comm: Handle);
    }
    wait_for_copies(Some(comm.get()));
    // SAFETY: the host checks the handle.
    unsafe { Comm_flush_buffer(comm.get()) }
}

unsafe extern "C-unwind" fn detach_from_comm<C>(comm: RawHandle, buffer: *mut c_void, size: *mut C) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(Handle, *mut c_void, *mut c_void) -> c_int;
    wait_for_copies(Some(comm.get()));
    attached().communicators.remove(&comm.get().0);
    let form = form_writing::<C>(counted!(Comm_detach_buffer));
    // SAFETY: this form writes a size of the type that the program has room for.
    unsafe { std::mem::transmute::<*const (), Signature>(form)(comm.get(), buffer, size.cast()) }
}

/// The form of `call` that writes a count of type `C`.
fn form_writing<C>(Counted(narrow, wide): &Counted) -> *const () {
    if size_of::<C>() == size_of::<c_int>() { narrow.address() } else { wide.address() }
}

unsafe extern "C-unwind" fn detach<C>(buffer: *mut c_void, size: *mut C) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(*mut c_void, *mut c_void) -> c_int;
    wait_for_copies(None);
    let form = form_writing::<C>(counted!(Buffer_detach));
    // SAFETY: this form writes a size of that type, and these are the program's own arguments.
    let code = unsafe { std::mem::transmute::<*const (), Signature>(form)(buffer, size.cast()) };
    if code == SUCCESS {
        attached().process = 0;
    }
    code
}

/// # Safety
///
/// `call` takes these arguments, which are the program's own.
unsafe fn attach_to(call: &Counted, owner: RawHandle, buffer: *mut c_void, size: i64) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(Handle, *mut c_void, i64) -> c_int;
    // SAFETY: the caller vouches for the signature and the arguments.
    unsafe { std::mem::transmute::<*const (), Signature>(call.address(&[size]))(owner.get(), buffer, size) }
}

unsafe extern "C-unwind" fn attach_to_comm<C: Into<i64>>(comm: RawHandle, buffer: *mut c_void, size: C) -> c_int {
    let size = size.into();
    attached().communicators.insert(comm.get().0, room(buffer, size));
    // SAFETY: this is the call that the program made.
    unsafe { attach_to(counted!(Comm_attach_buffer), comm, buffer, size) }
}

unsafe extern "C-unwind" fn attach_to_session<C: Into<i64>>(session: RawHandle, buffer: *mut c_void, size: C) -> c_int {
    let size = size.into();
    let largest = attached().sessions.max(room(buffer, size));
    attached().sessions = largest;
    // SAFETY: this is the call that the program made.
    unsafe { attach_to(counted!(Session_attach_buffer), session, buffer, size) }
}
