//! How a blocking call spends a wait: it polls, and then it sleeps.

use std::time::{Duration, Instant};

use dapl_core::engine::serves_peers;

/// How long a wait polls. Waking a sleeper costs a tenth of this.
const POLLING: Duration = Duration::from_micros(500);
/// How long it polls after `idle` has served a peer, whose next request would otherwise wait for a sleep to end.
const SERVING: Duration = Duration::from_millis(5);
/// A sleep is an eighth of the wait so far, within these bounds. A caller with an `idle` function gets the shorter.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

/// Lasts for one call, and reads no clock until a wait has gone on for a while.
pub(crate) struct Patience<'a> {
    timeout: Option<Duration>,
    idle: Option<&'a mut dyn FnMut()>,
    first_wait: Option<Instant>,
    last_served: Option<Instant>,
    /// Whether the timeout has run out, which is reported once.
    pub expired: bool,
}

/// What a wait does next.
pub(crate) enum Next {
    Poll,
    /// Looks just once, since peers wait for `idle`.
    Glance,
    Sleep(Duration),
    GiveUp,
}

impl<'a> Patience<'a> {
    #[inline(always)]
    pub fn new(timeout: Option<Duration>, idle: Option<&'a mut dyn FnMut()>) -> Self {
        Self { timeout, idle, first_wait: None, last_served: None, expired: false }
    }

    /// Follows a sleep, or some microseconds of polling. `since` starts each wait as `None`.
    pub fn next(&mut self, since: &mut Option<Instant>) -> Next {
        let has_served = self.idle.as_mut().is_some_and(serves_peers);
        let now = Instant::now();
        if has_served {
            self.last_served = Some(now);
        }
        let (waited, in_all) = (now - *since.get_or_insert(now), now - *self.first_wait.get_or_insert(now));
        if self.timeout.take_if(|timeout| *timeout <= in_all).is_some() {
            self.expired = true;
            return Next::GiveUp;
        }
        let is_serving = self.last_served.is_some_and(|time| now - time < SERVING);
        if waited < POLLING {
            return if is_serving { Next::Glance } else { Next::Poll };
        }
        if is_serving {
            // A sleep, however short, is when a wait looks for a member's death.
            *since = Some(now);
            return Next::Sleep(Duration::ZERO);
        }
        let longest = if self.idle.is_some() { SHORTEST_SLEEP } else { LONGEST_SLEEP };
        let left = self.timeout.map_or(Duration::MAX, |timeout| timeout - in_all);
        Next::Sleep((waited / 8).clamp(SHORTEST_SLEEP, longest).min(left))
    }
}
