//! Decides which short sends may wait to share a system call with those that follow.
//!
//! The first send after a pass does not wait, so a request and its answer lose nothing. The exception is a stream whose
//! first sends have lately all had close followers, and then a pass soon after.

#![deny(unsafe_code)]

use std::mem;
use std::time::Duration;

/// Sends further apart than this gain little from sharing a system call.
const MAX_GAP: Duration = Duration::from_micros(10);
/// How long a batch may wait for more.
const MAX_AGE: Duration = Duration::from_micros(50);
/// A batch that waited this long was left behind by a caller who went off to compute.
const STRANDED: Duration = Duration::from_micros(200);
/// Batching then stops for this many times as long, which bounds the share of time lost to it.
const PENALTY: u32 = 32;
const MAX_PENALTY: Duration = Duration::from_secs(1);
/// After so many bursts in a row, a first send is taken to begin another.
const HABIT: u8 = 8;

#[derive(Default)]
pub(super) struct Batching {
    /// The pass that the latest send followed.
    pass: Option<u64>,
    latest_send: Duration,
    waiting_since: Option<Duration>,
    off_until: Duration,
    /// Whether the latest send closely followed another.
    is_in_burst: bool,
    /// How many first sends in a row have begun a burst, up to `HABIT`.
    bursts: u8,
}

impl Batching {
    /// Whether a send that follows `pass` may wait in the batch.
    pub fn may_wait(&mut self, pass: u64, now: Duration) -> bool {
        let follows = self.pass.replace(pass) == Some(pass) && now - self.latest_send < MAX_GAP;
        self.latest_send = now;
        let was_in_burst = mem::replace(&mut self.is_in_burst, follows);
        if !follows {
            self.bursts = if was_in_burst { HABIT.min(self.bursts + 1) } else { 0 };
        }
        let is_in_burst = follows || self.bursts == HABIT;
        is_in_burst && now >= self.off_until && now - *self.waiting_since.get_or_insert(now) < MAX_AGE
    }

    /// A send's system call has returned. The time that it took is no gap between sends.
    pub fn note_sent(&mut self, now: Duration) {
        self.latest_send = now;
    }

    /// The batch is about to leave.
    pub fn note_flush(&mut self, now: impl FnOnce() -> Duration) {
        if let Some(since) = self.waiting_since.take() {
            let now = now();
            if now - since > MAX_AGE {
                self.bursts = 0;
            }
            if now - since > STRANDED {
                self.off_until = now + MAX_PENALTY.min((now - since) * PENALTY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_close_followers_of_a_send_wait() {
        let (mut batching, at) = (Batching::default(), Duration::from_micros);
        assert!(!batching.may_wait(0, at(1)), "the first send");
        assert!(batching.may_wait(0, at(2)));
        assert!(!batching.may_wait(1, at(3)), "the first after a pass");
        assert!(!batching.may_wait(1, at(3) + MAX_GAP), "one after a pause");
    }

    #[test]
    fn a_first_send_waits_only_while_bursts_are_the_habit() {
        let (mut batching, at) = (Batching::default(), Duration::from_micros);
        let mut round = |pass: u64, sends: u64, flushed_after: Duration| {
            let start = at(1000 * pass);
            let first_waits = batching.may_wait(pass, start);
            (1..sends).for_each(|send| assert!(batching.may_wait(pass, start + at(send))));
            batching.note_flush(|| start + flushed_after);
            first_waits
        };
        let habit = u64::from(HABIT);
        assert!((0..habit).all(|pass| !round(pass, 2, at(5))));
        assert!(round(habit, 1, at(5)));
        assert!((habit + 1..=2 * habit).all(|pass| !round(pass, 2, at(5))), "after a lone send");
        assert!(round(2 * habit + 1, 2, 2 * MAX_AGE));
        assert!(!round(2 * habit + 2, 2, at(5)), "after a burst that no pass soon followed");
    }

    #[test]
    fn a_stranded_batch_stops_batching_for_a_while() {
        let mut batching = Batching { waiting_since: Some(Duration::ZERO), ..Batching::default() };
        batching.note_flush(|| 2 * STRANDED);
        let resumed = 2 * STRANDED * (1 + PENALTY);
        batching.may_wait(0, resumed - Duration::from_micros(2));
        assert!(!batching.may_wait(0, resumed - Duration::from_micros(1)));
        assert!(batching.may_wait(0, resumed));
    }
}
