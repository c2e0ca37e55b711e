//! What a rank tells `hawser status`, and what it says by itself of a deadlock or a mismatch.
//!
//! | File | Job |
//! | --- | --- |
//! | `calls` | The calls that `libhawser-mpi.so` numbers, and hearing when they begin and end |
//! | `caller` | What each thread is doing |
//! | `threads` | Which threads could still help |
//! | `record` | A communicator's name and its last collectives |
//! | `describe` | A rank's answer, in MPI's terms |
//! | `watchdog` | Noticing a deadlock |
//!
//! `docs/internals/status.md` has the design.

mod caller;
pub mod calls;
mod describe;
mod record;
mod threads;
mod watchdog;

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

pub use caller::{Caller, InHost};
pub use describe::describe;
use hawser_transport::Settings;
use hawser_transport::raw::{Interface, activity};
pub use record::{Arguments, Record, entries, explain_mismatch, warn_of};
pub use threads::starting_host;

use super::abi::{self, Family, RawHandle, SUCCESS};
use super::host;
use super::job::{self, Job};

/// How far this rank is through `MPI_Finalize`.
static STAGE: AtomicU8 = AtomicU8::new(0);
const FINALIZING: u8 = 1;
const FINALIZED: u8 = 2;
/// Whether `MPI_Finalize` may yet run callbacks of the program's, which may compute and then communicate.
static HAS_CALLBACKS_LEFT: AtomicBool = AtomicBool::new(false);

/// The thread that was last seen to poll in vain.
static POLLER: AtomicU32 = AtomicU32::new(0);

/// Called once the job's calls are routed.
pub fn start(job: &'static Job) {
    Caller::note_first_thread();
    calls::observe(job);
    job.domain.serve_status(Interface::Mpi);
    let Settings { deadlock_time, aborts_on_deadlock, .. } = job.settings;
    // Every rank is blocked in a deadlock, so one is enough to notice it.
    if let (0, Some(time)) = (job.rank, deadlock_time) {
        watchdog::start(job, time, aborts_on_deadlock);
    }
}

/// The hook of long waits, and of every so many short calls.
pub fn tend(job: &Job) {
    // The vote waits too, and a record made then would lack its tally.
    if job::running().is_none() {
        return;
    }
    activity::note_call();
    let caller = Caller::current();
    caller.note_recent_calls();
    if activity::is_polling() {
        POLLER.store(caller.thread(), Relaxed);
        caller.note_stack_if_due();
    }
    watchdog::abort_if_due(job);
}

/// Arranges to hear when `MPI_Finalize` has run the program's callbacks. It is called in `MPI_Init`.
///
/// Those delete the attributes of `MPI_COMM_SELF`, newest first, so one that is set now goes last. MPICH then does the same
/// for `MPI_COMM_WORLD`.
pub fn watch_callbacks() {
    extern "C" fn delete(_: RawHandle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        HAS_CALLBACKS_LEFT.store(false, Relaxed);
        SUCCESS
    }
    let abi = abi::get();
    let last = if abi.family == Family::Mpich { abi.comm_world } else { abi.comm_self };
    // SAFETY: the callbacks have the standard's signatures.
    let key = host::output(|key| unsafe { host::Comm_create_keyval(host::never_copy, delete, key, ptr::null_mut()) });
    // SAFETY: the communicator is predefined, and the attribute's value is never read.
    let is_set = key.is_some_and(|key| unsafe { host::Comm_set_attr(last, key, ptr::null_mut()) } == SUCCESS);
    HAS_CALLBACKS_LEFT.store(is_set, Relaxed);
}

pub fn begin_finalizing() {
    Caller::current().note_stack();
    STAGE.store(FINALIZING, Relaxed);
}

/// The host has finalized. Other ranks can still ask this one until its endpoint closes.
pub fn stop(job: &Job) {
    STAGE.store(FINALIZED, Relaxed);
    watchdog::stop();
    job.domain.stop_serving_status();
}
