//! How long a close waits for peers.

use std::time::{Duration, Instant};

use super::{Access, Domain, Sink};

/// A close looks for faults of the network so many times in its timeout.
const CHECKS: u32 = 10;

/// The time that one close has, over all its waits. It stands still while the network cuts a peer off.
pub(super) struct CloseTimer {
    deadline: Instant,
    /// How far the deadline has been put off. That ends at the host timeout.
    extension: Duration,
}

impl<S: Sink> Domain<S> {
    pub(super) fn start_close_timer(&self) -> CloseTimer {
        CloseTimer { deadline: Instant::now() + self.close_timeout, extension: Duration::ZERO }
    }

    /// Waits until `ready` has something, or the timer runs out.
    pub(super) fn wait_to_close<T>(
        &self,
        timer: &mut CloseTimer,
        mut ready: impl FnMut(&mut Access<'_, S>) -> Option<T>,
    ) -> Option<T> {
        let period = self.close_timeout / CHECKS;
        loop {
            if let Some(found) = self.wait(Some(timer.deadline.min(Instant::now() + period)), &mut ready) {
                return Some(found);
            }
            let may_extend = self.with(|access| {
                let (pool, adapter) = (&access.0.handler.pool, &mut access.0.adapter);
                pool.watch_every_path(adapter);
                pool.is_cut_off(adapter) && timer.extension < adapter.host_timeout()
            });
            if may_extend {
                timer.deadline += period;
                timer.extension += period;
            }
            if Instant::now() >= timer.deadline {
                return None;
            }
        }
    }
}
