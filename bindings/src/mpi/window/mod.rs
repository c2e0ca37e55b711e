//! MPI's windows. `docs/internals/windows.md` has the design.
//!
//! If the members agree to, Hawser makes a window and carries all of its epochs and operations. The host has only a
//! placeholder for it. A call with an invalid argument goes to the host, for it to refuse.
//!
//! A *node* is a machine, and a rank's *neighbours* are the ranks on its own. Other members are *distant*.
//!
//! | File | Job |
//! | --- | --- |
//! | `lifecycle`, `setup`, `placeholder`, `attributes` | Making, describing and freeing a window |
//! | `node`, `segment`, `arena`, `control`, `spin_lock` | The memory that neighbours share |
//! | `epoch`, `active`, `passive`, `lock`, `messages` | Synchronisation |
//! | `entries`, `short`, `operation`, `action` | From the arguments of a put, a get or an accumulate to its pieces |
//! | `piece`, `update` | Cutting an operation up, and what a piece does to memory |
//! | `route`, `mailbox`, `polling`, `service` | The ways to a target, and the target's side of them |
//! | `host_reduction` | Accumulates whose arithmetic only the host knows |
//! | `constants` | The constants of the one-sided calls, in each ABI |

mod action;
mod active;
mod arena;
mod attributes;
mod constants;
mod control;
mod entries;
mod epoch;
mod host_reduction;
mod lifecycle;
mod lock;
mod mailbox;
mod messages;
mod node;
mod operation;
mod passive;
mod piece;
mod placeholder;
pub mod polling;
mod route;
mod segment;
mod service;
mod setup;
mod short;
mod spin_lock;
mod update;

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hawser_transport::raw::{CallLog, Group};
use hawser_transport::{Error, Peer};

use self::attributes::Attributes;
use self::control::Control;
use self::epoch::{Epochs, TargetEpoch};
use self::messages::Messages;
use self::node::{Neighbour, Node};
pub use self::placeholder::free_communicator;
use self::setup::{HostGroup, Storage};
use super::abi::{self, Class, Handle, SUCCESS};
use super::entry::Entry;
use super::handle_map::HandleMap;
use super::request::{Failure, Ledger};
use super::{host, job};

pub fn entries() -> Vec<Entry> {
    [lifecycle::entries(), attributes::entries(), active::entries(), passive::entries(), entries::entries()].concat()
}

/// Every rank calls it, once, before any call on a window is routed.
pub fn start(job: &job::Job) {
    node::start(job);
    placeholder::start();
}

/// Visits the key, the members and the fences of each window. `visit` may not call MPI.
pub fn each(mut visit: impl FnMut(u64, &Arc<[Peer]>, &CallLog)) {
    WINDOWS.read().values().for_each(|window| visit(window.key, &window.messages.peers, &window.fences));
}

static WINDOWS: HandleMap<Window> = HandleMap::new();

/// A window that Hawser carries.
struct Window {
    /// That of its placeholder.
    handle: Handle,
    flavor: Flavor,
    rank: usize,
    /// The keys of every member's regions derive from it.
    key: u64,
    members: Box<[Member]>,
    attributes: Attributes,
    has_distant_members: bool,
    /// Whether neighbours may send this rank commands.
    uses_mailboxes: bool,
    node: &'static Node,
    _storage: Storage,
    host_group: HostGroup,
    group: Mutex<Group>,
    fences: CallLog,
    messages: Messages,
    epochs: Epochs,
    ledger: Ledger,
    /// Held while this rank's attachments change.
    attaching: Mutex<()>,
    /// The handle for an operation that is complete when its call returns.
    complete_request: Handle,
    /// Counts the calls that had nothing to wait for. Threads may lose each other's counts, which is harmless.
    idle_calls: AtomicU32,
    is_closed: AtomicBool,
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
    unit: usize,
    /// Empty in a dynamic window.
    bounds: Bounds,
    /// Where this process has its memory, if it does.
    mapped_base: Option<usize>,
    /// `None` if it is distant.
    local: Option<Local>,
    epoch: TargetEpoch,
}

/// What this process shares with a member on its node.
struct Local {
    neighbour: &'static Neighbour,
    control: NonNull<Control>,
}

// SAFETY: the pointer acts as a shared reference to a `Control`, which is `Sync`.
unsafe impl Send for Local {}
// SAFETY: the pointer is never changed.
unsafe impl Sync for Local {}

/// A range of addresses in a member's process.
#[derive(Clone, Copy)]
struct Bounds {
    start: usize,
    len: usize,
}

/// Has two cache lines to itself, since some processors fetch them in pairs.
#[repr(C, align(128))]
struct Padded<T>(T);

/// Has a page to itself. When a processor misses a line it fetches others of the page too, and would take this one from
/// the core that writes it.
#[repr(C, align(4096))]
struct OwnPage<T>(T);

impl Local {
    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: it lies in the window's shared memory, and a member is reached only through its window.
        unsafe { self.control.as_ref() }
    }
}

impl Member {
    #[inline(always)]
    fn control(&self) -> Option<&Control> {
        self.local.as_ref().map(Local::control)
    }

    /// What to add to an address of the member's to get this process's own, if it has one.
    #[inline(always)]
    fn shift(&self) -> Option<usize> {
        self.mapped_base.map(|mapped| mapped.wrapping_sub(self.base))
    }
}

impl Bounds {
    #[inline(always)]
    fn contain(self, address: usize, len: usize) -> bool {
        address.checked_sub(self.start).is_some_and(|offset| offset <= self.len && len <= self.len - offset)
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

/// The outcome of a call on the host, which has raised any error.
fn raised(code: c_int) -> Outcome {
    if code == SUCCESS { Ok(()) } else { Err(Stop::Raised(code)) }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Window {
    fn own(&self) -> &Member {
        &self.members[self.rank]
    }

    #[inline(always)]
    fn count_operation(&self) {
        if let Some(report) = &job::get().report {
            report.one_sided.fetch_add(1, Relaxed);
        }
    }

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
        let outcome = self.wait_for_replies(rank);
        // Stores to a mapped window must be visible before whatever this process loads next.
        fence(SeqCst);
        outcome
    }

    #[inline(always)]
    fn wait_for_replies(&self, rank: Option<usize>) -> Outcome {
        self.wait_until_none(|| self.ledger.unfinished(rank))
    }

    /// Waits until they no longer use the program's buffers.
    #[inline(always)]
    fn flush_local(&self, rank: Option<usize>) -> Outcome {
        self.wait_until_none(|| self.ledger.borrowing(rank))
    }

    #[inline(always)]
    fn wait_until_none(&self, count: impl Fn() -> u32) -> Outcome {
        if count() == 0 {
            self.count_idle_call();
        } else {
            wait_until(&|| count() == 0);
        }
        Ok(self.ledger.take_failure()?)
    }

    /// A program may repeat such a call until a peer has changed a window, so now and then it serves peers.
    #[inline(always)]
    fn count_idle_call(&self) {
        let calls = self.idle_calls.load(Relaxed).wrapping_add(1);
        self.idle_calls.store(calls, Relaxed);
        if self.node.is_crowded || calls & if self.has_distant_members { 3 } else { 63 } == 0 {
            serve_peers();
        } else {
            polling::run_commands();
            job::get().tick();
        }
    }
}

#[inline(never)]
fn wait_until(is_over: &dyn Fn() -> bool) {
    job::get().wait(|_| is_over().then_some(()));
}

/// Makes one pass. A thread that has long done so in vain gives its core away.
#[inline(never)]
fn serve_peers() {
    job::get().poll(|_| None::<()>);
}

fn prepare_to_block() {
    job::get().before_blocking_in_host();
}

/// # Safety
///
/// The thread is in a call on the window during `'a`.
#[inline(always)]
unsafe fn find<'a>(handle: Handle) -> Option<&'a Window> {
    // SAFETY: a window is not freed during a call on it, unless that is a callback of `MPI_Win_free`.
    unsafe { WINDOWS.find(handle).or_else(|| lifecycle::find_being_freed(handle)) }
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
    match unsafe { find(handle) }.map_or(Err(Stop::Declined), attempt) {
        Ok(()) => SUCCESS,
        Err(stop) => raise(name, handle, stop).unwrap_or_else(host),
    }
}

/// What to call the target in a call that goes to the host. A placeholder has just one member.
fn rank_for_host(handle: Handle, rank: c_int) -> c_int {
    // SAFETY: the thread is in a call on the window.
    let is_member = unsafe { find(handle) }.is_some_and(|window| matches!(window.member(rank), Ok(Some(_))));
    if is_member { 0 } else { rank }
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
/// `target` names the argument that is a member's rank. `short` is tried first, and gives `Some` if it has made the call.
macro_rules! entry {
    ($(
        $(#[before_host = $before_host:ident])?
        $(#[target = $target:ident])?
        $(#[short = $short:expr])?
        fn $name:ident = $call:ident($($argument:ident: $type:ty),* $(,)?) on $window:ident $body:block
    )*) => { $(
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn $name<C: Copy + Into<i64>>($($argument: $type),*) -> std::ffi::c_int {
            #[inline(never)]
            unsafe extern "C-unwind" fn general<C: Copy + Into<i64>>($($argument: $type),*) -> std::ffi::c_int {
                let attempt = |$window: &$crate::mpi::window::Window| $body;
                // SAFETY: the host's function has the entry's own signature, and gets the program's own arguments.
                unsafe {
                    let host = || {
                        $($before_host();)?
                        $(let $target = $crate::mpi::window::rank_for_host($window.get(), $target);)?
                        let address = $crate::mpi::host::counted!($call).address_for::<C>();
                        let function: unsafe extern "C-unwind" fn($($type),*) -> _ = std::mem::transmute_copy(&address);
                        function($($argument),*)
                    };
                    $crate::mpi::window::carry(concat!("MPI_", stringify!($call)), $window.get(), attempt, host)
                }
            }
            // SAFETY: the thread is in this call, during which the window is not freed.
            unsafe {
                $(if let Some($window) = $crate::mpi::window::WINDOWS.find_cached($window.get()) && $short.is_some() {
                    return $crate::mpi::abi::SUCCESS;
                })?
                general::<C>($($argument),*)
            }
        }
    )* };
}
use entry;
