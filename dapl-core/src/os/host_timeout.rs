//! Finds hosts that have gone silent while bytes are on their way to them.
//!
//! TCP's keep-alive covers only idle streams, and its retransmissions go on for a quarter of an hour.
//! `TCP_USER_TIMEOUT` would shorten that, but it also fails a stopped process whose window is full.

use std::time::Duration;

use super::{Net, Socket};

const CHECKS_PER_TIMEOUT: u32 = 6;

/// Says when to check a set of TCP streams against `HAWSER_HOST_TIMEOUT`, and judges each.
pub(crate) struct HostTimeout {
    limit: Duration,
    next_check: Option<Duration>,
}

impl HostTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, next_check: None }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Schedules a check, unless one is. Call it when a stream opens, and after each check that leaves some open.
    pub fn schedule(&mut self, net: &Net) {
        if self.next_check.is_none() {
            self.next_check = Some(net.now().saturating_add(self.limit / CHECKS_PER_TIMEOUT));
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.next_check
    }

    /// True once for each scheduled check.
    pub fn take_due(&mut self, now: Duration) -> bool {
        self.next_check.take_if(|time| *time <= now).is_some()
    }

    /// Whether the stream's host will have been silent for the whole timeout before the next check.
    pub fn has_expired(&self, socket: &Socket) -> bool {
        socket.silence().is_some_and(|time| time >= self.limit - self.limit / CHECKS_PER_TIMEOUT)
    }

    pub fn cause(&self) -> String {
        format!("its host has gone silent; HAWSER_HOST_TIMEOUT allows {} s", self.limit.as_secs())
    }
}
