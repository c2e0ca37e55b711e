//! When to repeat a message, and when to give up.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::Id;

const FIRST_WAIT: Duration = Duration::from_millis(40);
/// With this many doublings, 15 retries span at most half a minute.
const DOUBLINGS: u32 = 6;
const LONGEST_WAIT: Duration = FIRST_WAIT.saturating_mul(1 << DOUBLINGS);

/// No peer with this retry limit repeats an unanswered message for longer.
pub(super) fn retry_span(retries: u32) -> Duration {
    LONGEST_WAIT * retries.saturating_add(1)
}

/// Counts the sendings of one message.
#[derive(Clone, Copy, Default)]
pub(super) struct Backoff {
    sent: u32,
    unanswered: u32,
}

impl Backoff {
    /// Counts a sending, and says how long to wait for its answer.
    pub fn next_wait(&mut self, id: Id, retries: u32) -> Duration {
        // The last wait is a long one, so that a low limit does not give up on a peer that is only slow.
        let doublings = if self.unanswered >= retries { DOUBLINGS } else { self.sent.min(DOUBLINGS) };
        self.sent = self.sent.saturating_add(1);
        self.unanswered = self.unanswered.saturating_add(1);
        // Up to a quarter less, so that ranks whose datagrams overflowed one queue do not all come back together.
        let mut jitter = DefaultHasher::new();
        (id, self.sent).hash(&mut jitter);
        FIRST_WAIT * (1 << doublings) / 1024 * (1024 - u32::from(jitter.finish() as u8))
    }

    pub fn has_retried(&self, times: u32) -> bool {
        self.unanswered > times
    }

    /// The peer is there, and its answer is yet to come.
    pub fn reset_retries(&mut self) {
        self.unanswered = 0;
    }
}
