//! A thread of rank 0 that explains a deadlock, once.
//!
//! It sleeps until its own rank could have been blocked for long enough, and only then asks the others.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hawser_diagnosis::{Detail, Diagnosis, Snapshot, is_deadlocked, time_blocked, words};
use hawser_transport::raw::{activity, spawn_without_signals};
use hawser_transport::status::Symbols;

use super::{Caller, STAGE};
use crate::mpi::host;
use crate::mpi::interface::say;
use crate::mpi::job::Job;

/// The time between two snapshots, and for a launcher to pass output on.
const PAUSE: Duration = Duration::from_millis(300);

/// Dropping the sender ends the thread.
static RUNNING: Mutex<Option<(Sender<()>, JoinHandle<()>)>> = Mutex::new(None);
static MUST_ABORT: AtomicBool = AtomicBool::new(false);

pub(super) fn start(job: &'static Job, time: Duration, aborts: bool) {
    let (stop, stopped) = mpsc::channel();
    let watch = move || {
        if let Some((snapshot, seconds)) = await_deadlock(job, time, &stopped) {
            say(&announcement(snapshot, seconds, aborts));
            if aborts {
                abort();
            }
        }
    };
    match spawn_without_signals("hawser-watchdog", watch) {
        Ok(thread) => *RUNNING.lock().unwrap_or_else(PoisonError::into_inner) = Some((stop, thread)),
        Err(error) => tracing::info!("a deadlock will go unnoticed: {error}"),
    }
}

pub(super) fn stop() {
    if let Some((stop, thread)) = RUNNING.lock().unwrap_or_else(PoisonError::into_inner).take() {
        drop(stop);
        // A thread that panicked has said so already.
        let _ = thread.join();
    }
}

/// For how long some thread of this rank has been blocked.
fn own_time_blocked() -> Duration {
    let in_hawser = activity::waits().0.into_iter().map(|wait| wait.began.elapsed());
    let in_host =
        Caller::all().into_iter().filter_map(Caller::host_call).map(|call| Duration::from_secs_f64(call.seconds));
    if STAGE.load(Relaxed) == 0 { in_hawser.chain(in_host).max().unwrap_or_default() } else { Duration::MAX }
}

/// Gives the snapshot, and the seconds that it has lasted. `None` if the job ends first.
fn await_deadlock(job: &Job, time: Duration, stopped: &Receiver<()>) -> Option<(Snapshot, f64)> {
    let sleep =
        |time: Duration| (stopped.recv_timeout(time.max(PAUSE)) == Err(RecvTimeoutError::Timeout)).then_some(());
    let survey = |detail| job.domain.with(|access| access.survey(detail)).wait();
    let mut blocked = Duration::ZERO;
    loop {
        sleep(time.saturating_sub(blocked))?;
        blocked = own_time_blocked();
        if blocked < time {
            continue;
        }
        // If some rank may still move now, no deadlock can be old enough before the whole time has passed again.
        let earlier = survey(Detail::WithoutStacks);
        let seconds = earlier.as_ref().and_then(time_blocked).unwrap_or(0.0);
        blocked = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        if blocked >= time {
            sleep(PAUSE)?;
            match (earlier, survey(Detail::WithStacks)) {
                (Some(earlier), Some(later)) if is_deadlocked(&earlier, &later) => return Some((later, seconds)),
                _ => blocked = Duration::ZERO,
            }
        }
    }
}

fn announcement(snapshot: Snapshot, seconds: f64, aborts: bool) -> String {
    let explanation = Diagnosis::of(&Symbols::default().add_to(snapshot));
    let outcome = if aborts {
        "Ending the job, as HAWSER_ON_DEADLOCK asks."
    } else {
        "The job goes on waiting. With HAWSER_ON_DEADLOCK=abort it would end here."
    };
    let time = words::duration(seconds);
    format!(
        "hawser: deadlock: every rank has been blocked for {time}, with nothing on its way.\n{explanation}{outcome}\n"
    )
}

/// Only a thread of the program's may call MPI. If none waits in Hawser, the launcher ends the job for a failed rank.
fn abort() -> ! {
    thread::sleep(PAUSE);
    MUST_ABORT.store(true, Relaxed);
    thread::sleep(3 * PAUSE);
    // SAFETY: it runs no handler, and does not return.
    unsafe { libc::_exit(1) }
}

pub(super) fn abort_if_due(job: &Job) {
    if MUST_ABORT.load(Relaxed) && MUST_ABORT.swap(false, Relaxed) {
        // SAFETY: the thread is inside an MPI call, and the communicator is live.
        unsafe { host::Abort(job.private, 1) };
    }
}
