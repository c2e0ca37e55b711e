//! Decides which short sends may wait to share a system call with those that follow.
//!
//! The first send after a pass never waits, so a request and its answer lose nothing.

#![deny(unsafe_code)]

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

#[derive(Default)]
pub(super) struct Batching {
    /// The pass that the latest send followed.
    pass: Option<u64>,
    latest_send: Duration,
    waiting_since: Option<Duration>,
    off_until: Duration,
}

impl Batching {
    /// Whether a send that follows `pass` may wait in the batch.
    pub fn may_wait(&mut self, pass: u64, now: Duration) -> bool {
        let is_in_burst = self.pass.replace(pass) == Some(pass) && now - self.latest_send < MAX_GAP;
        self.latest_send = now;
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
    fn a_stranded_batch_stops_batching_for_a_while() {
        let mut batching = Batching { waiting_since: Some(Duration::ZERO), ..Batching::default() };
        batching.note_flush(|| 2 * STRANDED);
        let resumed = 2 * STRANDED * (1 + PENALTY);
        batching.may_wait(0, resumed - Duration::from_micros(2));
        assert!(!batching.may_wait(0, resumed - Duration::from_micros(1)));
        assert!(batching.may_wait(0, resumed));
    }
}
