//! The calls that make and free windows, and that attach memory to them.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::constants::{host_checks_addresses, is_open_mpi};
use super::epoch::check_sync;
use super::setup::{self, Arguments};
use super::{Flavor, Outcome, Stop, WINDOWS, Window, entry, lock, locked, prepare_to_block, require, service};
use crate::mpi::abi::{self, Class, Handle, RawHandle, SUCCESS};
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::diagnosis::Caller;
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, counted};
use crate::mpi::request::Failure;
use crate::mpi::{job, progress};

host::functions! {
    Win_create_dynamic(info: Handle, comm: Handle, window: *mut Handle);
    Win_free(window: *mut Handle);
}

thread_local! {
    /// It needs no destructor, and a program may free windows in an exit handler, after those have run.
    static BEING_FREED: RefCell<Option<ManuallyDrop<Arc<Window>>>> = const { RefCell::new(None) };
}

pub fn entries() -> Vec<Entry> {
    entries![
        Win_create => create::<c_int>,
        Win_create_c => create::<i64>,
        Win_create_dynamic => create_dynamic,
        Win_allocate => allocate::<c_int>,
        Win_allocate_c => allocate::<i64>,
        Win_free => free,
        Win_attach => attach::<c_int>,
        Win_detach => detach::<c_int>,
    ]
}

/// The communicator, if Hawser may carry a window on it. A window of one member has nothing to gain.
///
/// # Safety
///
/// The thread is in a call on `comm`.
unsafe fn eligible<'a>(comm: Handle) -> Option<&'a Communicator> {
    // SAFETY: a communicator is not freed during a call on it.
    let found = unsafe { communicator::find(comm) };
    if found.is_some() {
        Caller::current().note_call_within_job();
    }
    let size = found.map(|comm| comm.members.len());
    let is_eligible = job::get().carries_collectives && matches!(size, Some(2..=lock::MOST_MEMBERS));
    if !is_eligible && size != Some(1) && comm != abi::get().comm_self {
        progress::note_host_work();
    }
    found.filter(|_| is_eligible)
}

/// `None` if the host would refuse the size or the unit.
fn checked(flavor: Flavor, base: usize, size: isize, unit: i64, info: RawHandle) -> Option<Arguments> {
    let unit = usize::try_from(unit).ok().filter(|&unit| unit > 0)?;
    Some(Arguments { flavor, base, size: size.try_into().ok()?, unit, info: info.get() })
}

/// Makes a window and shows it to `made`, or else has `host` make the call.
///
/// # Safety
///
/// The thread is in the call `name`, with these arguments.
unsafe fn make(
    name: &str,
    arguments: Option<Arguments>,
    comm: RawHandle,
    handle: *mut Handle,
    made: impl FnOnce(&Window),
    host: impl FnOnce() -> c_int,
) -> c_int {
    if let Some(arguments) = arguments.filter(|_| !handle.is_null())
        // SAFETY: the call is one on this communicator.
        && let Some(communicator) = unsafe { eligible(comm.get()) }
    {
        // SAFETY: these are the program's own arguments.
        match unsafe { setup::make_window(communicator, arguments) } {
            Ok(Some(window)) => {
                made(&window);
                // SAFETY: the standard lets the call write the handle.
                unsafe { abi::get().write(handle, 0, window.handle) };
                WINDOWS.insert(window.handle, window);
                return SUCCESS;
            }
            Ok(None) => progress::note_host_work(),
            Err(error) => return Failure::new(comm.get(), &error).raise(name),
        }
    }
    prepare_to_block();
    host()
}

unsafe extern "C-unwind" fn create<C: Copy + Into<i64>>(
    base: usize,
    size: isize,
    unit: C,
    info: RawHandle,
    comm: RawHandle,
    window: *mut Handle,
) -> c_int {
    type Signature<C> = unsafe extern "C-unwind" fn(usize, isize, C, RawHandle, RawHandle, *mut Handle) -> c_int;
    let arguments = checked(Flavor::Created, base, size, unit.into(), info);
    // Open MPI takes a null base as `MPI_BOTTOM`, and MPICH refuses it.
    let arguments = arguments.filter(|_| base != 0 || size == 0 || is_open_mpi());
    // SAFETY: that is the host's signature, and these are the program's own arguments.
    unsafe {
        let function: Signature<C> = mem::transmute(counted!(Win_create).address_for::<C>());
        make("MPI_Win_create", arguments, comm, window, |_| (), || function(base, size, unit, info, comm, window))
    }
}

unsafe extern "C-unwind" fn create_dynamic(info: RawHandle, comm: RawHandle, window: *mut Handle) -> c_int {
    let arguments = checked(Flavor::Dynamic, 0, 0, 1, info);
    // SAFETY: these are the program's own arguments.
    unsafe {
        let host = || Win_create_dynamic(info.get(), comm.get(), window);
        make("MPI_Win_create_dynamic", arguments, comm, window, |_| (), host)
    }
}

unsafe extern "C-unwind" fn allocate<C: Copy + Into<i64>>(
    size: isize,
    unit: C,
    info: RawHandle,
    comm: RawHandle,
    base: *mut usize,
    window: *mut Handle,
) -> c_int {
    type Signature<C> = unsafe extern "C-unwind" fn(isize, C, RawHandle, RawHandle, *mut usize, *mut Handle) -> c_int;
    let arguments = checked(Flavor::Allocated, 0, size, unit.into(), info).filter(|_| !base.is_null());
    // SAFETY: that is the host's signature, these are the program's own arguments, and the call may write `base`.
    unsafe {
        let function: Signature<C> = mem::transmute(counted!(Win_allocate).address_for::<C>());
        let made = |window: &Window| base.write_unaligned(window.own().base);
        make("MPI_Win_allocate", arguments, comm, window, made, || function(size, unit, info, comm, base, window))
    }
}

unsafe extern "C-unwind" fn free(window: *mut Handle) -> c_int {
    // SAFETY: it is not null.
    let handle = if window.is_null() { Handle::default() } else { unsafe { abi::get().read(window, 0) } };
    // SAFETY: this call is the one that removes the window.
    let found = unsafe { WINDOWS.find(handle) };
    if found.is_some() {
        Caller::current().note_call_within_job();
    }
    match found.map(Window::shut_down) {
        None => prepare_to_block(),
        Some(Ok(())) => {}
        Some(Err(stop)) => return super::raise("MPI_Win_free", handle, stop).unwrap_or(host::ABSENT),
    }
    // The host may give the handle to another thread before it returns, so from here only this one knows the window.
    let outer = BEING_FREED.replace(WINDOWS.remove(handle).map(ManuallyDrop::new));
    // SAFETY: it is the program's own argument.
    let code = unsafe { Win_free(window) };
    if let Some(carried) = BEING_FREED.replace(outer).map(ManuallyDrop::into_inner).filter(|_| code != SUCCESS) {
        WINDOWS.insert(handle, carried);
    }
    code
}

/// The window with this handle, for a callback that the host makes while this thread frees it.
///
/// # Safety
///
/// That call does not return during `'a`.
#[cold]
pub(super) unsafe fn find_being_freed<'a>(handle: Handle) -> Option<&'a Window> {
    let window = BEING_FREED.with_borrow(|window| window.as_deref().map(Arc::as_ptr))?;
    // SAFETY: `free` keeps the window until the host returns.
    Some(unsafe { &*window }).filter(|window| window.handle == handle)
}

entry! {
    fn attach = Win_attach(window: RawHandle, base: usize, size: isize) on window {
        // The placeholder may have another of Open MPI's components, which gives another class.
        if window.flavor == Flavor::Created && host_checks_addresses() {
            return Err(Stop::Refused(Class::RmaFlavor));
        }
        require(window.flavor == Flavor::Dynamic && size >= 0)?;
        let _guard = locked(&window.attaching);
        window.own().control().ok_or(Stop::Declined)?.attachments.attach(base, size as usize);
        Ok(())
    }
    fn detach = Win_detach(window: RawHandle, base: usize) on window {
        require(window.flavor == Flavor::Dynamic)?;
        let _guard = locked(&window.attaching);
        let was_attached = window.own().control().ok_or(Stop::Declined)?.attachments.detach(base);
        if was_attached || !host_checks_addresses() { Ok(()) } else { Err(Stop::Refused(Class::Unknown)) }
    }
}

impl Window {
    /// Waits until no member uses the window, and closes its memory to them. Open MPI does not mind open epochs.
    fn shut_down(&self) -> Outcome {
        // The host gives up freeing a window if a callback of the program's fails, and the program may try again.
        if !self.is_closed.load(Relaxed) {
            check_sync(is_open_mpi() || !(self.epochs.has_access() || locked(&self.epochs.exposure).is_open))?;
            // Even if an operation has failed, the others have passed the barrier, and will not meet at a second.
            let flushed = self.flush_together();
            if is_open_mpi() {
                self.abandon_epochs();
            }
            service::close_regions(self.key);
            self.is_closed.store(true, Relaxed);
            flushed?;
        }
        Ok(())
    }
}
