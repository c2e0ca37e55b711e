//! MPI's windows. `docs/internals/windows.md` has the design.
//!
//! The host makes every window, and keeps its handle, attributes, name and error handler. If the members agree to,
//! Hawser carries all of its epochs and operations, and the host sees none. A call with an invalid argument still goes
//! to the host, for it to refuse.
//!
//! | File | Job |
//! | --- | --- |
//! | `lifecycle`, `meeting` | Making and freeing a window, and what its members exchange |
//! | `control`, `exposure` | What a member shows to the others: its locks, and its memory |
//! | `epoch`, `active`, `passive`, `lock` | Synchronisation |
//! | `entries`, `operation` | From the arguments of a put, a get or an accumulate to its pieces |
//! | `piece`, `update` | Cutting an operation up, and what a piece does to memory |
//! | `route`, `cross_memory`, `attention`, `mailbox` | The ways to a target, and the choice between them |
//! | `host_reduction` | Accumulates whose arithmetic only the host knows |

mod active;
pub mod attention;
mod constants;
mod control;
mod cross_memory;
mod entries;
mod epoch;
mod exposure;
mod host_reduction;
mod lifecycle;
mod lock;
mod mailbox;
mod meeting;
mod messages;
mod operation;
mod passive;
mod piece;
mod route;
mod update;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hawser_transport::Error;
use hawser_transport::raw::Group;

use self::control::Control;
use self::epoch::{Epochs, TargetEpoch};
use self::exposure::{Bounds, Exposure};
use self::messages::Messages;
use super::abi::{self, Class, Handle, SUCCESS};
use super::entry::Entry;
use super::handle_map::HandleMap;
use super::request::{Failure, Ledger};
use super::{host, job};

pub fn entries() -> Vec<Entry> {
    [lifecycle::entries(), active::entries(), passive::entries(), entries::entries()].concat()
}

static WINDOWS: HandleMap<Window> = HandleMap::new();

/// A window that Hawser carries.
struct Window {
    handle: Handle,
    flavor: Flavor,
    rank: usize,
    /// Names every member's memory, in requests.
    key: u64,
    members: Box<[Member]>,
    /// Whether some member is on another host.
    has_distant_members: bool,
    is_crowded: bool,
    exposure: Arc<Exposure>,
    /// What the members on this host read, to learn that they can read this process.
    _identity: Box<u64>,
    /// The host's group of the members.
    host_group: Handle,
    group: Mutex<Group>,
    messages: Messages,
    epochs: Epochs,
    ledger: Ledger,
    /// Counts the calls that had nothing to wait for. Threads may lose each other's counts, which is harmless.
    idle_calls: AtomicU32,
    /// Counts, as loosely, the short blocks for neighbours since the last flush.
    unflushed_blocks: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flavor {
    Created,
    Allocated,
    Dynamic,
}

/// A member of a window, as a target.
struct Member {
    rank: usize,
    /// The address of its memory, in its own process.
    base: usize,
    size: usize,
    unit: isize,
    bounds: Bounds,
    /// Where this process has its memory, if it does.
    mapped_base: Option<usize>,
    /// Its process, or 0 unless cross-memory attach reaches that.
    pid: AtomicI32,
    /// `None` if it is on another host.
    control: Option<NonNull<Control>>,
    epoch: TargetEpoch,
}

// SAFETY: the pointer acts as a shared reference to a `Control`, which is `Sync`.
unsafe impl Send for Member {}
// SAFETY: the pointer is never changed, and every other field is `Sync`.
unsafe impl Sync for Member {}

impl Member {
    #[inline(always)]
    fn control(&self) -> Option<&Control> {
        // SAFETY: it lies in the segment of the window's exposure, and a member is reached only through its window.
        self.control.map(|control| unsafe { control.as_ref() })
    }
}

/// Why Hawser has not carried a call to a good end.
enum Stop {
    /// An argument is invalid. Nothing has changed, and the host is to refuse the call.
    Declined,
    Refused(Class),
    Failed(Box<Error>),
    /// The host has raised this code.
    Raised(c_int),
}

type Outcome<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(_) => Self::Refused(Class::RmaRange),
            error => Self::Failed(error.into()),
        }
    }
}

/// Declines the call unless its arguments `are_valid`.
#[inline(always)]
fn require(are_valid: bool) -> Outcome {
    if are_valid { Ok(()) } else { Err(Stop::Declined) }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Window {
    /// `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    fn member(&self, rank: c_int) -> Outcome<Option<&Member>> {
        match self.members.get(rank.cast_unsigned() as usize) {
            None => require(rank == abi::get().proc_null).map(|()| None),
            member => Ok(member),
        }
    }

    /// Waits until the operations on one rank, or on all, have taken effect.
    #[inline(always)]
    fn flush(&self, rank: Option<usize>) -> Outcome {
        let outcome = self.wait_until_none(|| self.ledger.unfinished(rank));
        // Stores to a mapped window must be visible before whatever this process loads next.
        fence(SeqCst);
        outcome
    }

    /// Waits until they no longer use the program's buffers.
    #[inline(always)]
    fn flush_local(&self, rank: Option<usize>) -> Outcome {
        self.wait_until_none(|| self.ledger.borrowing(rank))
    }

    #[inline(always)]
    fn wait_until_none(&self, count: impl Fn() -> u32) -> Outcome {
        self.unflushed_blocks.store(0, Relaxed);
        if count() == 0 {
            self.count_idle_call();
        } else {
            job::get().wait(|_| (count() == 0).then_some(()));
        }
        Ok(self.ledger.take_failure()?)
    }

    /// A program may repeat such a call until a peer has changed a window, so now and then it serves peers.
    #[inline(always)]
    fn count_idle_call(&self) {
        let calls = self.idle_calls.load(Relaxed).wrapping_add(1);
        self.idle_calls.store(calls, Relaxed);
        if self.is_crowded || calls & if self.has_distant_members { 3 } else { 63 } == 0 {
            serve_peers();
        } else {
            job::get().tick();
        }
    }
}

/// Makes one pass. A thread that has long done so in vain gives its core away.
#[inline(never)]
fn serve_peers() {
    job::get().poll(|_| None::<()>);
}

fn prepare_to_block() {
    job::get().before_blocking_in_host();
}

/// Gives the call `name` to `attempt` if Hawser carries the window, and otherwise, or if that declines, to `host`.
///
/// # Safety
///
/// The thread is in that call, on the window `handle`.
#[inline(always)]
unsafe fn carry(
    name: &'static str,
    handle: Handle,
    attempt: impl FnOnce(&Window) -> Outcome,
    host: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: a window is not freed during a call on it.
    match unsafe { WINDOWS.find(handle) }.map_or(Err(Stop::Declined), attempt) {
        Ok(()) => SUCCESS,
        Err(stop) => raise(name, handle, stop).unwrap_or_else(host),
    }
}

/// Calls the window's error handler, and gives the code. `None` if the call is the host's.
#[cold]
fn raise(name: &str, handle: Handle, stop: Stop) -> Option<c_int> {
    host::functions! {
        Win_call_errhandler(window: Handle, code: c_int);
    }
    let code = match stop {
        Stop::Declined => return None,
        Stop::Raised(code) => return Some(code),
        Stop::Refused(class) => abi::get().class(class),
        Stop::Failed(error) => Failure::new(handle, &error).code(name),
    };
    // SAFETY: the window is live.
    unsafe { Win_call_errhandler(handle, code) };
    Some(code)
}

/// Defines the entry for a call on a window. Its body gets the [`Window`] in place of the handle, and gives an
/// [`Outcome`]. The entry is generic over the type of its counts, `C`. `before_host` runs if the call is the host's.
macro_rules! entry {
    ($(
        $(#[before_host = $before_host:ident])?
        fn $name:ident = $call:ident($($argument:ident: $type:ty),* $(,)?) on $window:ident $body:block
    )*) => { $(
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn $name<C: Copy + Into<i64>>($($argument: $type),*) -> std::ffi::c_int {
            let attempt = |$window: &$crate::mpi::window::Window| $body;
            // SAFETY: the host's function has the entry's own signature, and gets the program's own arguments.
            unsafe {
                let host = || {
                    $($before_host();)?
                    let address = $crate::mpi::host::counted!($call).address_for::<C>();
                    let function: unsafe extern "C-unwind" fn($($type),*) -> _ = std::mem::transmute_copy(&address);
                    function($($argument),*)
                };
                $crate::mpi::window::carry(concat!("MPI_", stringify!($call)), $window.get(), attempt, host)
            }
        }
    )* };
}
use entry;
