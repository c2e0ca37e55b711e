//! Making and freeing windows, and the questions to which the host would give the wrong answer.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use hawser_transport::Error;

use super::constants::{self, is_open_mpi};
use super::epoch::demand;
use super::meeting::{self, Decision, Meeting, Memory};
use super::{Flavor, Member, Outcome, WINDOWS, Window, attention, entry, lock, locked, prepare_to_block, require};
use crate::mpi::abi::{self, Handle, RawHandle, SUCCESS};
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::host::{self, Counted, counted};
use crate::mpi::request::Failure;
use crate::mpi::{job, progress};

host::functions! {
    Comm_get_errhandler(comm: Handle, handler: *mut Handle);
    Errhandler_free(handler: *mut Handle);
    Win_create_dynamic(info: Handle, comm: Handle, window: *mut Handle);
    Win_free(window: *mut Handle);
    Win_shared_query(window: Handle, rank: c_int, size: *mut isize, unit: *mut c_int, base: *mut usize);
}

pub fn entries() -> Vec<Entry> {
    entries![
        Win_create => create::<c_int>,
        Win_create_c => create::<i64>,
        Win_create_dynamic => create_dynamic,
        Win_allocate => allocate::<c_int>,
        Win_allocate_c => allocate::<i64>,
        Win_free => free,
        Win_get_attr => get_attr::<c_int>,
        Win_shared_query => shared_query::<c_int>,
        Win_shared_query_c => shared_query::<i64>,
    ]
}

/// # Safety
///
/// The arguments are as `MPI_Win_create` requires.
unsafe fn host_create(base: usize, size: isize, unit: i64, info: Handle, comm: Handle, window: *mut Handle) -> c_int {
    type Signature = unsafe extern "C-unwind" fn(usize, isize, i64, Handle, Handle, *mut Handle) -> c_int;
    let address = counted!(Win_create).address(&[unit]);
    prepare_to_block();
    // SAFETY: that is its signature, and the caller vouches for the arguments.
    unsafe { mem::transmute::<*const (), Signature>(address)(base, size, unit, info, comm, window) }
}

/// The arguments of `MPI_Win_allocate` that are not outputs.
#[derive(Clone, Copy)]
struct Allocation {
    size: isize,
    unit: i64,
    info: Handle,
    comm: Handle,
}

impl Allocation {
    /// # Safety
    ///
    /// `call` takes the arguments of `MPI_Win_allocate`, and these are as that requires.
    unsafe fn by_host(self, call: &Counted, base: *mut usize, window: *mut Handle) -> c_int {
        type Signature = unsafe extern "C-unwind" fn(isize, i64, Handle, Handle, *mut usize, *mut Handle) -> c_int;
        let Self { size, unit, info, comm } = self;
        prepare_to_block();
        // SAFETY: the caller vouches for both.
        unsafe { mem::transmute::<*const (), Signature>(call.address(&[unit]))(size, unit, info, comm, base, window) }
    }
}

/// The communicator, if Hawser may carry a window on it. A window of one member has nothing to gain.
///
/// # Safety
///
/// The thread is in a call on `comm`.
unsafe fn eligible<'a>(comm: Handle) -> Option<&'a Communicator> {
    // SAFETY: a communicator is not freed during a call on it.
    let found = unsafe { communicator::find(comm) };
    let size = found.map(|comm| comm.members.len());
    let is_eligible = job::get().carries_collectives && matches!(size, Some(2..=lock::MOST_MEMBERS));
    if !is_eligible && size != Some(1) && comm != abi::get().comm_self {
        progress::note_host_work();
    }
    found.filter(|_| is_eligible)
}

fn adopt(window: Box<Window>) -> c_int {
    WINDOWS.insert(window.handle, window.into());
    SUCCESS
}

#[cold]
fn raise(call: &str, comm: Handle, error: &Error) -> c_int {
    Failure::new(comm, error).raise(call)
}

/// Takes over the window that the host has just made of the program's memory, if `code` says that it has.
///
/// # Safety
///
/// The thread is in that call, which has written `window` if it has succeeded.
unsafe fn take_over(call: &str, code: c_int, comm: Handle, window: *mut Handle, memory: Memory) -> c_int {
    // SAFETY: the call is one on this communicator.
    let Some(communicator) = (code == SUCCESS).then(|| unsafe { eligible(comm) }).flatten() else { return code };
    // SAFETY: it has succeeded.
    let memory = Memory { handle: unsafe { abi::get().read(window, 0) }, ..memory };
    let decide = |mut meeting: Meeting| {
        meeting.share_segment(0)?;
        meeting.conclude(Some(memory), |_| None)
    };
    match Meeting::new(communicator).and_then(decide) {
        Ok(Decision::Hawser(window)) => adopt(window),
        Ok(Decision::Host { .. }) => {
            progress::note_host_work();
            SUCCESS
        }
        Err(error) => raise(call, comm, &error),
    }
}

unsafe extern "C-unwind" fn create<C: Into<i64>>(
    base: usize,
    size: isize,
    unit: C,
    info: RawHandle,
    comm: RawHandle,
    window: *mut Handle,
) -> c_int {
    let unit = unit.into();
    let memory =
        Memory { handle: Handle::default(), flavor: Flavor::Created, base, size: size as usize, unit: unit as isize };
    // SAFETY: these are the program's own arguments.
    unsafe {
        let code = host_create(base, size, unit, info.get(), comm.get(), window);
        take_over("MPI_Win_create", code, comm.get(), window, memory)
    }
}

unsafe extern "C-unwind" fn create_dynamic(info: RawHandle, comm: RawHandle, window: *mut Handle) -> c_int {
    let memory = Memory { handle: Handle::default(), flavor: Flavor::Dynamic, base: 0, size: 0, unit: 1 };
    prepare_to_block();
    // SAFETY: these are the program's own arguments.
    unsafe {
        let code = Win_create_dynamic(info.get(), comm.get(), window);
        take_over("MPI_Win_create_dynamic", code, comm.get(), window, memory)
    }
}

unsafe extern "C-unwind" fn allocate<C: Into<i64>>(
    size: isize,
    unit: C,
    info: RawHandle,
    comm: RawHandle,
    base: *mut usize,
    window: *mut Handle,
) -> c_int {
    let allocation = Allocation { size, unit: unit.into(), info: info.get(), comm: comm.get() };
    let is_valid = size >= 0 && allocation.unit > 0 && !base.is_null() && !window.is_null();
    // SAFETY: the thread is in a call on the communicator.
    if let Some(communicator) = is_valid.then(|| unsafe { eligible(allocation.comm) }).flatten() {
        match Meeting::new(communicator).and_then(|meeting| try_allocate(meeting, allocation)) {
            Ok(Some(made)) => {
                // SAFETY: the standard lets the call write both.
                unsafe {
                    base.write_unaligned(made.members[made.rank].base);
                    abi::get().write(window, 0, made.handle);
                }
                return adopt(made);
            }
            Ok(None) => progress::note_host_work(),
            Err(error) => return raise("MPI_Win_allocate", allocation.comm, &error),
        }
    }
    // SAFETY: these are the program's own arguments.
    unsafe { allocation.by_host(counted!(Win_allocate), base, window) }
}

/// `None` if the members have agreed to leave the call to the host.
///
/// The host's window is one that is created over Hawser's shared memory, so its attributes give the right base and
/// size. Open MPI on one host is asked for a shared window instead. It allocates both kinds in the same way, whereas
/// creating a window takes a component that may be missing.
fn try_allocate(mut meeting: Meeting, allocation: Allocation) -> Result<Option<Box<Window>>, Error> {
    let Allocation { size, unit, info, comm } = allocation;
    let is_host_mapped = is_open_mpi() && meeting.is_on_one_host();
    let memory = meeting.share_segment(if is_host_mapped { 0 } else { size as usize })?;
    let (mut base, own_size) = memory.map_or((0, 0), |base| (base, size));
    let handle = with_errors_returned(comm, || {
        // SAFETY: the outputs are writable, and the memory lasts until the window is freed.
        abi::get().output(|window| unsafe {
            if is_host_mapped {
                allocation.by_host(counted!(Win_allocate_shared), &raw mut base, window)
            } else {
                host_create(base, own_size, unit, info, comm, window)
            }
        })
    });
    let memory = handle.map(|handle| Memory {
        handle,
        flavor: Flavor::Allocated,
        base,
        size: size as usize,
        unit: unit as isize,
    });
    let mapped_base = |rank: usize| {
        let handle = handle.filter(|_| is_host_mapped)?;
        // SAFETY: the window is a shared one with that member, and the outputs are writable.
        host::output(|base| unsafe { Win_shared_query(handle, rank as c_int, &mut 0, &mut 0, base) })
    };
    match meeting.conclude(memory, mapped_base)? {
        Decision::Hawser(window) => Ok(Some(window)),
        Decision::Host { all_have_window } => {
            if let Some(handle) = handle.filter(|_| all_have_window) {
                // SAFETY: the program has not seen the window, and every member frees it.
                unsafe { Win_free(&mut abi::get().store(handle)) };
            }
            Ok(None)
        }
    }
}

/// Runs `call` with `MPI_ERRORS_RETURN` as the communicator's handler.
fn with_errors_returned<T>(comm: Handle, call: impl FnOnce() -> T) -> T {
    let abi = abi::get();
    // SAFETY: the communicator is live.
    let own = abi.output(|handler| unsafe { Comm_get_errhandler(comm, handler) });
    let Some((own, errors_return)) = own.zip(abi.errors_return()) else { return call() };
    // SAFETY: the handler is a predefined one.
    unsafe { host::Comm_set_errhandler(comm, errors_return) };
    let result = call();
    // SAFETY: the reference to the program's handler was taken above, and is not used again.
    unsafe {
        host::Comm_set_errhandler(comm, own);
        Errhandler_free(&mut abi.store(own));
    }
    result
}

unsafe extern "C-unwind" fn free(window: *mut Handle) -> c_int {
    // SAFETY: it is not null.
    let handle = if window.is_null() { Handle::default() } else { unsafe { abi::get().read(window, 0) } };
    // SAFETY: this call is the one that frees it.
    if let Some(carried) = unsafe { WINDOWS.find(handle) }
        && let Err(stop) = carried.shut_down()
        && let Some(code) = super::raise("MPI_Win_free", handle, stop)
    {
        return code;
    }
    // The host may give the handle to another thread at once, and its callbacks may still read the memory.
    let carried = WINDOWS.remove(handle);
    prepare_to_block();
    // SAFETY: it is the program's own argument.
    let code = unsafe { Win_free(window) };
    if code != SUCCESS {
        // The host still has the window, and so needs its memory.
        mem::forget(carried);
    }
    code
}

entry! {
    fn get_attr = Win_get_attr(window: RawHandle, key: c_int, value: *mut *const c_int, found: *mut c_int) on window {
        let constants = constants::get();
        require(window.flavor == Flavor::Allocated && key == constants.flavor_key)?;
        require(!value.is_null() && !found.is_null())?;
        // SAFETY: the standard lets the call write both.
        unsafe {
            value.write(&raw const constants.flavor_allocate);
            found.write(1);
        }
        Ok(())
    }
    fn shared_query = Win_shared_query(
        window: RawHandle, rank: c_int, size: *mut isize, unit: *mut C, base: *mut *mut c_void,
    ) on window {
        require(window.flavor == Flavor::Allocated && !size.is_null() && !unit.is_null() && !base.is_null())?;
        let member = window.member(rank)?.unwrap_or_else(|| window.first_with_memory());
        // SAFETY: the standard lets the call write all three, and `C` is the type of one of its two forms.
        unsafe {
            size.write(member.mapped_base.map_or(0, |_| member.size as isize));
            base.write_unaligned(ptr::with_exposed_provenance_mut(member.mapped_base.unwrap_or(0)));
            if size_of::<C>() == size_of::<c_int>() {
                unit.cast::<c_int>().write(member.unit as c_int);
            } else {
                unit.cast::<isize>().write(member.unit);
            }
        }
        Ok(())
    }
}

impl Window {
    fn first_with_memory(&self) -> &Member {
        let has_memory = |member: &&Member| member.size > 0 && member.mapped_base.is_some();
        self.members.iter().find(has_memory).unwrap_or(&self.members[0])
    }

    /// Waits until no member uses the window, and closes its memory to them. Open MPI does not mind open epochs.
    fn shut_down(&self) -> Outcome {
        demand(is_open_mpi() || !(self.epochs.has_access() || locked(&self.epochs.posted).is_some()))?;
        self.flush_together()?;
        attention::remove(&self.exposure);
        meeting::withdraw(self.key, self.host_group);
        Ok(())
    }
}
