//! When descriptors or queue pairs run short, new connections wait, and an `Event::Shortage` asks for old ones to close.

use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::link::Resources;
use crate::types::{Error, Event, Purpose};

/// How long connections wait while no queue pair at all comes free.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// A dial this soon after a failure does not ask the device again.
const MIN_RETRY_GAP: Duration = Duration::from_millis(2);
/// Failures that are further apart belong to different shortages.
const MAX_FAILURE_GAP: Duration = Duration::from_secs(1);

/// Counts the times that any real adapter of this process has lacked a descriptor. Another one may hold them all.
static DESCRIPTOR_FAILURES: AtomicU32 = AtomicU32::new(0);

pub(super) struct DescriptorShortage {
    /// The value of `DESCRIPTOR_FAILURES` that this adapter last saw.
    failures_seen: u32,
    warned: bool,
}

impl DescriptorShortage {
    pub fn new() -> Self {
        Self { failures_seen: DESCRIPTOR_FAILURES.load(Relaxed), warned: false }
    }

    /// A dial or an accept of this adapter has found no descriptor.
    pub fn report(&mut self, resources: &mut Resources) {
        if !mem::replace(&mut self.warned, true) {
            tracing::warn!("descriptors are short, so new connections wait for others to close; raise `ulimit -Hn`");
        }
        if resources.net.is_real() {
            self.failures_seen = DESCRIPTOR_FAILURES.fetch_add(1, Relaxed).wrapping_add(1);
        }
        resources.events.push_back(Event::Shortage);
    }

    /// Raises the event here too if another adapter of this process has reported since the last call. True if so.
    pub fn relay(&mut self, resources: &mut Resources) -> bool {
        let failures = DESCRIPTOR_FAILURES.load(Relaxed);
        let is_new = mem::replace(&mut self.failures_seen, failures) != failures && resources.net.is_real();
        if is_new {
            resources.events.push_back(Event::Shortage);
        }
        is_new
    }
}

#[derive(Default)]
pub(super) struct QpShortage {
    /// A device that never gave a queue pair is not short of them, but unusable.
    has_succeeded: bool,
    has_failed: bool,
    /// The first and the latest failure since the last success.
    failures: Option<(Duration, Duration)>,
}

impl QpShortage {
    /// Reserves a queue pair, or else says whether it is still worth waiting for one.
    pub fn should_wait(&mut self, resources: &mut Resources, purpose: Purpose) -> bool {
        let now = resources.net.now();
        let failures = self.failures.filter(|&(_, latest)| now - latest < MAX_FAILURE_GAP);
        let first = failures.map_or(now, |(first, _)| first);
        if purpose == Purpose::Accept || failures.is_none_or(|(_, latest)| now - latest >= MIN_RETRY_GAP) {
            let Err(error) = self.reserve(resources, purpose) else {
                self.has_succeeded = true;
                self.failures = None;
                return false;
            };
            if !self.has_succeeded {
                return false;
            }
            if !mem::replace(&mut self.has_failed, true) {
                tracing::warn!("queue pairs are short, so new connections wait for others to close: {error}");
            }
            self.failures = Some((first, now));
            resources.events.push_back(Event::Shortage);
        }
        now - first < MAX_WAIT
    }

    fn reserve(&self, resources: &mut Resources, purpose: Purpose) -> Result<(), Error> {
        // A dial leaves one for an accept. Otherwise all could be tied up in dials to each other.
        let count = if self.has_failed && purpose == Purpose::Dial { 2 } else { 1 };
        match resources.devices.first() {
            Some(device) => device.reserve_qps(count),
            // A simulated queue pair is a stream.
            None => resources.net.check_room(purpose).map_err(Error::system("create a queue pair")),
        }
    }
}
