//! The calls that make an intracommunicator. The host makes it, and Hawser adopts it if it has adopted the parent.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use hawser_transport::Peer;

use super::abi::{self, Handle, RawHandle, SUCCESS, UNDEFINED};
use super::communicator::{self, Communicator};
use super::diagnosis::Caller;
use super::entry::{Entry, entries};
use super::{error, host, interface, job, progress};

/// Defines the entry for a call that is collective over its parent, the first argument. `$adopt` gets the parent, the
/// new handle and its context. The other arguments pass through as words.
macro_rules! constructor {
    ($name:ident($($before:ident),*; new $(, $after:ident)?) => $adopt:expr) => {{
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn entry(comm: RawHandle, $($before: usize,)* new: *mut Handle $(, $after: usize)?) -> c_int {
            host::functions! {
                $name(comm: Handle, $($before: usize,)* new: *mut Handle $(, $after: usize)?);
            }
            // SAFETY: the thread is in this call on `comm`, and the host writes `new` when it succeeds.
            unsafe { construct(comm.get(), new, &|| $name(comm.get(), $($before,)* new $(, $after)?), $adopt) }
        }
        (stringify!($name), entry as *const ())
    }};
}

pub fn entries() -> Vec<Entry> {
    let mut entries = entries![Comm_create_group => create_group];
    entries.extend([
        constructor!(Comm_dup(; new) => adopt_duplicate),
        constructor!(Comm_dup_with_info(info; new) => adopt_duplicate),
        constructor!(Comm_idup(; new, request) => adopt_unfinished_duplicate),
        constructor!(Comm_idup_with_info(info; new, request) => adopt_unfinished_duplicate),
        constructor!(Comm_create(group; new) => adopt_subset),
        constructor!(Comm_split(color, key; new) => adopt_subset),
        constructor!(Comm_split_type(kind, key, info; new) => adopt_subset),
        constructor!(Cart_create(count, sizes, periods, reorder; new) => adopt_subset),
        constructor!(Cart_sub(kept; new) => adopt_subset),
        constructor!(Graph_create(count, index, edges, reorder; new) => adopt_subset),
        constructor!(Dist_graph_create(count, sources, degrees, targets, weights, info, reorder; new) => adopt_subset),
        constructor!(
            Dist_graph_create_adjacent(ins, sources, in_weights, outs, targets, out_weights, info, reorder; new)
                => adopt_subset
        ),
    ]);
    entries
}

/// # Safety
///
/// The thread is in a call on `parent`, and if `make` succeeds it has written `new`.
unsafe fn construct(
    parent: Handle,
    new: *mut Handle,
    make: &dyn Fn() -> c_int,
    adopt: fn(&Communicator, Handle, u64) -> Option<()>,
) -> c_int {
    job::get().before_blocking_in_host();
    // SAFETY: a communicator is not freed during a call on it.
    let Some(parent) = (unsafe { communicator::find(parent) }) else { return make() };
    Caller::current().note_call_within_job();
    // Every rank counts the call, even one that fails or gets no communicator.
    let context = parent.next_child_context();
    let code = make();
    // SAFETY: `code` is the result of `make`, whose success means that `new` was written.
    match unsafe { made(code, new) } {
        Some(handle) => adopt(parent, handle, context).map_or_else(|| refuse(parent.handle), |()| SUCCESS),
        None => code,
    }
}

/// The communicator that a constructor has made, if any.
///
/// # Safety
///
/// If `code` is success, `new` is readable.
pub unsafe fn made(code: c_int, new: *mut Handle) -> Option<Handle> {
    // SAFETY: the call has succeeded.
    (code == SUCCESS).then(|| unsafe { abi::get().read(new, 0) }).filter(|&handle| handle != abi::get().comm_null)
}

/// Other ranks may have adopted it, so this one cannot quietly leave it to the host.
#[cold]
fn refuse(comm: Handle) -> c_int {
    error::raise(comm, "Making a communicator", &"the MPI would not describe it")
}

/// It asks the host nothing, and the duplicate has inherited the attribute.
fn adopt_duplicate(parent: &Communicator, handle: Handle, context: u64) -> Option<()> {
    communicator::adopt(Communicator::new(handle, parent.rank, Arc::clone(&parent.members), context));
    Some(())
}

fn adopt_unfinished_duplicate(parent: &Communicator, handle: Handle, context: u64) -> Option<()> {
    progress::note_host_work();
    adopt_duplicate(parent, handle, context)
}

fn adopt_subset(_: &Communicator, handle: Handle, context: u64) -> Option<()> {
    adopt(handle, members(handle)?, context)
}

pub fn adopt(handle: Handle, members: Arc<[Peer]>, context: u64) -> Option<()> {
    // SAFETY: the communicator is live, and the attribute's value is never read.
    let rank = unsafe {
        (host::Comm_set_attr(handle, job::get().key, ptr::null_mut()) == SUCCESS).then_some(())?;
        host::output(|rank| host::Comm_rank(handle, rank))?
    };
    communicator::adopt(Communicator::new(handle, rank as usize, members, context));
    Some(())
}

/// The members' ranks in the group of the `whole` job. `None` if one is outside it. Then each member has some other
/// outside its own job, so all agree.
fn ranks_in(comm: Handle, whole: Handle) -> Option<Vec<c_int>> {
    host::functions! {
        Group_translate_ranks(from: Handle, count: c_int, ranks: *const c_int, to: Handle, translated: *mut c_int);
    }
    let abi = abi::get();
    // SAFETY: the handles are live, and both arrays have an item for each member.
    unsafe {
        let size = host::output(|size| host::Comm_size(comm, size))?;
        let group = abi.output(|group| host::Comm_group(comm, group))?;
        let (ranks, mut in_job) = (Vec::from_iter(0..size), vec![UNDEFINED; size as usize]);
        Group_translate_ranks(group, size, ranks.as_ptr(), whole, in_job.as_mut_ptr());
        host::Group_free(&mut abi.store(group));
        (!in_job.contains(&UNDEFINED)).then_some(in_job)
    }
}

fn members(comm: Handle) -> Option<Arc<[Peer]>> {
    let job = job::get();
    ranks_in(comm, job.group)?.into_iter().map(|rank| job.members.get(rank as usize).copied()).collect()
}

/// The proposal of a member that cannot adopt a communicator.
const VETO: u64 = 0;

/// The lowest of the contexts that the members of a new communicator propose.
fn agree(comm: Handle, proposal: u64) -> Result<u64, c_int> {
    static WAS_VETOED: AtomicBool = AtomicBool::new(false);
    let (abi, mut lowest) = (abi::get(), VETO);
    // SAFETY: each buffer holds one number, and every member makes this call first.
    match unsafe {
        host::Allreduce((&raw const proposal).cast(), (&raw mut lowest).cast(), 1, abi.uint64, abi.min, comm)
    } {
        SUCCESS => {
            if lowest == VETO && !WAS_VETOED.swap(true, Relaxed) {
                interface::stand_aside("the program ended all of its sessions, and began anew", job::get().rank == 0);
            }
            Ok(lowest)
        }
        code => Err(code),
    }
}

/// Adopts a communicator that only its own members have made, unless one of them is outside the job or vetoes. They
/// share no count of calls, so they must agree on its context.
pub fn adopt_by_agreement(handle: Handle) -> c_int {
    static PROPOSED: AtomicU64 = AtomicU64::new(0);
    let Some(members) = members(handle) else { return SUCCESS };
    // The complement is no communicator's context, since those have 63 bits.
    let proposal = communicator::derive_context(!(job::get().rank as u64), PROPOSED.fetch_add(1, Relaxed));
    match agree(handle, proposal) {
        Ok(VETO) => SUCCESS,
        Ok(context) => adopt(handle, members, context).map_or_else(|| refuse(handle), |()| SUCCESS),
        Err(code) => code,
    }
}

/// The part in [`adopt_by_agreement`] of a member whose job has ended. `whole` is the group of that job.
pub fn veto(handle: Handle, whole: Handle) -> c_int {
    ranks_in(handle, whole).and_then(|_| agree(handle, VETO).err()).unwrap_or(SUCCESS)
}

unsafe extern "C-unwind" fn create_group(comm: RawHandle, group: RawHandle, tag: c_int, new: *mut Handle) -> c_int {
    host::functions! {
        Comm_create_group(comm: Handle, group: Handle, tag: c_int, new: *mut Handle);
    }
    job::get().before_blocking_in_host();
    let is_adopted = communicator::members_of(comm.get()).is_some();
    if is_adopted {
        Caller::current().note_call_within_job();
    }
    // SAFETY: the host checks the handles, and has written `new` if it succeeds.
    unsafe {
        let code = Comm_create_group(comm.get(), group.get(), tag, new);
        made(code, new).filter(|_| is_adopted).map_or(code, adopt_by_agreement)
    }
}
