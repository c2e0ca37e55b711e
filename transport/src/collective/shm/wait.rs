//! Driving the stage of a blocking call.
//!
//! A wait that lasts also moves the domain's messages, since the awaited member may be held up by one of them.

#![deny(unsafe_code)]

use std::hint::spin_loop;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use dapl_core::engine::{Condition, Polled};

use super::Site;
use super::awaited::{Awaited, Watch};
use super::driver::{Driver, Pending};
use crate::collective::caller::{Caller, Messenger, Stopped};

/// About a microsecond.
const SPINS_PER_PROGRESS: u32 = 64;
const SPINS_PER_YIELD: u32 = 8;

/// Polls a stage until it has ended and its spilled posts have left.
#[inline(always)]
pub(super) fn block_on<T>(
    caller: &mut Caller<'_, '_>,
    site: &Site,
    mut stage: Pin<&mut impl Future<Output = T>>,
) -> Result<T, Stopped> {
    let mut pending = Pending::default();
    let watch = Watch { runner: caller.messenger, membership: caller.membership, site };
    let mut driver = Driver { watch, pending: &mut pending, has_deadline: caller.policy.has_deadline() };
    let mut result = loop {
        if let Poll::Ready(output) = driver.poll(stage.as_mut()) {
            break Ok(output);
        }
        if let Err(stopped) = wait(caller, watch, &mut driver.pending.awaited) {
            break Err(stopped);
        }
    };
    while let Some(run) = driver.pending.spills.pop_front() {
        result = caller.finish(run).and(result);
    }
    if result.is_err() {
        watch.publish_fault();
    }
    if pending.dissent.is_some() && site.host.segment.status(0).has_dissent.swap(1, Relaxed) == 0 {
        caller.dissent = pending.dissent.take();
    }
    if let Some(truncation) = pending.truncation.take() {
        caller.error.get_or_insert(truncation);
    }
    result
}

#[inline(never)]
fn wait(caller: &mut Caller<'_, '_>, watch: Watch<'_>, awaited: &mut Option<Awaited>) -> Result<(), Stopped> {
    match awaited {
        Some(Awaited::Run(run)) => caller.finish(*run),
        None | Some(Awaited::Failure) => Err(Stopped),
        Some(awaited) => {
            caller.wait(&mut Waiter { watch, messenger: caller.messenger, awaited, spins: 0, is_serving: false })
        }
    }
}

struct Waiter<'a> {
    watch: Watch<'a>,
    messenger: &'a dyn Messenger,
    awaited: &'a mut Awaited,
    spins: u32,
    /// Whether the domain has had work during this wait. More is likely, such as a peer's next one-sided request.
    is_serving: bool,
}

impl Waiter<'_> {
    #[inline(always)]
    fn has_come(&mut self) -> bool {
        self.watch.has_come(self.awaited)
    }

    /// The group may have failed after the awaited member did its part.
    fn outcome(&mut self) -> Option<Result<(), Stopped>> {
        let has_failed = self.watch.membership.failure.get().is_some();
        if self.has_come() { Some(Ok(())) } else { has_failed.then_some(Err(Stopped)) }
    }
}

impl Condition for Waiter<'_> {
    type Output = Result<(), Stopped>;
    const MAY_MISS_WAKEUP: bool = true;

    #[inline(always)]
    fn poll(&mut self, spins: u32) -> Polled<Self::Output> {
        // Each look for room takes the lines that readers are counting in.
        let looks_often = !matches!(self.awaited, Awaited::Room { .. });
        let mut has_progressed = false;
        for _ in 0..spins {
            if looks_often && self.has_come() {
                return Polled::Ready(Ok(()));
            }
            if self.is_serving && self.messenger.progress() {
                has_progressed = true;
            } else {
                spin_loop();
            }
        }
        if let Some(outcome) = self.outcome() {
            return Polled::Ready(outcome);
        }
        // Most waits end before they touch the domain.
        self.spins += spins.max(SPINS_PER_YIELD);
        if self.spins >= SPINS_PER_PROGRESS {
            self.spins = 0;
            has_progressed |= self.messenger.progress();
        }
        self.is_serving |= has_progressed;
        if has_progressed { Polled::Progressed } else { Polled::Idle }
    }

    fn sleep(&mut self, limit: Option<Duration>) -> Option<Self::Output> {
        self.watch.futex(self.awaited).sleep(limit.unwrap_or(Duration::MAX), || self.has_come());
        if self.has_come() {
            return Some(Ok(()));
        }
        self.messenger.progress();
        self.watch.check_members(self.awaited);
        self.outcome()
    }
}
