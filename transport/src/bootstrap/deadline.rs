//! The time that a rank allows for joining.

use std::time::{Duration, Instant};
use std::{fmt, thread};

/// It is displayed as the time that was allowed, for error messages.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    pub fn left(self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }

    /// Sleeps before another look, for longer as the wait goes on. False if the time is up.
    pub fn pause(self) -> bool {
        let pause = (self.start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250));
        let left = self.left();
        thread::sleep(pause.min(left));
        !left.is_zero()
    }
}

impl fmt::Display for Deadline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "within {:?} (HAWSER_JOIN_TIMEOUT)", self.allowed)
    }
}
