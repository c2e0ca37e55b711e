//! A pair of fences of which one side is free, since the other makes the kernel fence every thread of the process.

#![deny(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{compiler_fence, fence};

use rustix::io::Result;
use rustix::thread::{CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity};

/// A `light` fence and a `heavy` one that succeeds order memory as two sequentially consistent fences do.
pub(in crate::engine) trait AsymmetricFence {
    /// Prepares for heavy fences. False if they would not be quick.
    fn register(&self) -> bool;
    fn light(&self);
    fn heavy(&self) -> Fenced;
}

/// Whether a heavy fence reached the other threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Fenced {
    Quickly,
    Slowly,
    No,
}

/// The kernel's fence.
pub(in crate::engine) struct Membarrier;

/// Does now what opening the first engine would. Once a process has a second thread, that takes 10 ms or more.
pub fn prepare_process() {
    Membarrier.register();
}

impl AsymmetricFence for Membarrier {
    fn register(&self) -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    #[inline(always)]
    fn light(&self) {
        compiler_fence(SeqCst);
    }

    fn heavy(&self) -> Fenced {
        fence(SeqCst);
        if membarrier(MembarrierCommand::PrivateExpedited).is_ok() {
            return Fenced::Quickly;
        }
        // A system-call filter was installed after the lock was biased.
        match run_on_every_cpu() {
            Ok(()) => Fenced::Slowly,
            Err(error) => {
                tracing::warn!(
                    "membarrier and sched_setaffinity both fail ({error}), so this thread must wait until the one that \
                     last called Hawser calls it again; allow membarrier in the system-call filter"
                );
                Fenced::No
            }
        }
    }
}

/// Moves this thread to each CPU of the process's cpuset in turn, and back.
///
/// By then every thread that was running has been switched out, and the scheduler executes a full fence at each
/// switch. `membarrier` relies on the same fence for the threads that it does not interrupt.
fn run_on_every_cpu() -> Result<()> {
    let before = sched_getaffinity(None)?;
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // The kernel cuts the mask down to the cpuset.
    sched_setaffinity(None, &all)?;
    let visited = sched_getaffinity(None).and_then(|allowed| {
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).try_for_each(|cpu| {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)
        })
    });
    sched_setaffinity(None, &before).and(visited)
}
