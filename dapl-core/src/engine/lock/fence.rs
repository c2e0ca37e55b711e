//! A pair of fences of which one side is free, since the other makes the kernel fence every thread of the process.

#![deny(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{compiler_fence, fence};
use std::thread;
use std::time::Duration;

use rustix::io::Result;
use rustix::thread::{CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity};

/// The last resort. A light fence fails only while the store before it waits in its core's store buffer, which a core
/// drains by itself within microseconds, and at every interrupt. This is ten ticks of the slowest timer.
const STORES_DRAIN_WITHIN: Duration = Duration::from_millis(100);

/// A `light` fence and a `heavy` one order memory as two sequentially consistent fences do.
pub trait AsymmetricFence {
    /// Prepares for heavy fences. False if they would not be quick.
    fn register(&self) -> bool;
    fn light(&self);
    fn heavy(&self) -> Fenced;
}

/// How a heavy fence reached the other threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fenced {
    Quickly,
    Slowly,
}

/// The kernel's fence.
pub struct Membarrier;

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
        if run_on_every_cpu().is_err() {
            thread::sleep(STORES_DRAIN_WITHIN);
            fence(SeqCst);
        }
        Fenced::Slowly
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
