//! Asking the handler to close connections, when descriptors or queue pairs run short.

use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Adapter, Alarm, CrId, Target};
use crate::types::{Attempt, Error, Event, Manager, Purpose};

/// How long connections wait while no queue pair at all comes free.
const PATIENCE: Duration = Duration::from_secs(10);
/// Dials that follow a refusal so closely do not ask the device again.
const RESPITE: Duration = Duration::from_millis(2);
/// Refusals that are further apart are not of one shortage.
const LULL: Duration = Duration::from_secs(1);
/// A dial that waits for a descriptor tries again within this.
const LOOK_AGAIN: Duration = Duration::from_millis(150);

/// Counts the times that any real adapter of this process has lacked a descriptor. Another may hold them all.
static DESCRIPTOR_LACKS: AtomicU32 = AtomicU32::new(0);

pub(super) struct Shortage {
    /// What this adapter has seen of `DESCRIPTOR_LACKS`.
    lacks_seen: u32,
    has_lacked_descriptors: bool,
    /// A device that never gave a queue pair is not short of them, but unusable.
    has_had_a_pair: bool,
    has_lacked_pairs: bool,
    /// The first and the latest refusal since a queue pair was last had.
    refusals: Option<(Duration, Duration)>,
}

impl Default for Shortage {
    fn default() -> Self {
        let (has_lacked_descriptors, has_had_a_pair, has_lacked_pairs, refusals) = Default::default();
        let lacks_seen = DESCRIPTOR_LACKS.load(Relaxed);
        Self { lacks_seen, has_lacked_descriptors, has_had_a_pair, has_lacked_pairs, refusals }
    }
}

impl Adapter {
    /// A dial or an accept waits for a descriptor.
    pub(super) fn note_shortage(&mut self) {
        if !mem::replace(&mut self.shortage.has_lacked_descriptors, true) {
            tracing::warn!("descriptors are short, so new connections wait for others to close; raise `ulimit -Hn`");
        }
        if self.resources.net.is_real() {
            self.shortage.lacks_seen = DESCRIPTOR_LACKS.fetch_add(1, Relaxed).wrapping_add(1);
        }
        self.drop_strangers();
        self.resources.events.push_back(Event::Shortage);
    }

    /// Gives descriptors up for the other adapters of this process.
    pub(super) fn share_shortage(&mut self, now: Duration) {
        let lacks = DESCRIPTOR_LACKS.load(Relaxed);
        if mem::replace(&mut self.shortage.lacks_seen, lacks) != lacks && self.resources.net.is_real() {
            self.resources.events.push_back(Event::Shortage);
            self.set_alarm(now + LOOK_AGAIN, Alarm::Look);
        }
    }

    /// Whether a [`connect`](Self::connect) to `target` had better wait, since queue pairs are short. If so, an
    /// [`Event::Shortage`] asks for room. It is false again once waiting has proved useless.
    pub fn should_delay_connect(&mut self, target: &Target) -> bool {
        let link = self.address.routes_to(&target.address, &self.links).ok().map(|routes| routes[0].link);
        link.is_some_and(|link| link.is_verbs() || self.address.manager_of(link) == Manager::Ucm)
            && self.awaits_pair(Purpose::Dial)
    }

    /// The same for an [`accept`](Self::accept).
    pub fn should_delay_accept(&mut self, CrId(attempt): CrId) -> bool {
        let needs_pair = match attempt {
            Attempt::Scm(id) => self.handshakes.get(id).is_some_and(|handshake| handshake.is_for_verbs()),
            _ => true,
        };
        needs_pair && self.awaits_pair(Purpose::Accept)
    }

    fn awaits_pair(&mut self, purpose: Purpose) -> bool {
        let now = self.now();
        let refusals = self.shortage.refusals.filter(|&(_, latest)| now - latest < LULL);
        let first = refusals.map_or(now, |(first, _)| first);
        if purpose == Purpose::Accept || refusals.is_none_or(|(_, latest)| now - latest >= RESPITE) {
            let Err(error) = self.stock_pairs(purpose) else {
                (self.shortage.has_had_a_pair, self.shortage.refusals) = (true, None);
                return false;
            };
            if !self.shortage.has_had_a_pair {
                return false;
            }
            if !mem::replace(&mut self.shortage.has_lacked_pairs, true) {
                tracing::warn!("queue pairs are short, so new connections wait for others to close: {error}");
            }
            self.shortage.refusals = Some((first, now));
            self.resources.events.push_back(Event::Shortage);
        }
        now - first < PATIENCE
    }

    /// Once they have been short, a dial leaves one for an accept, or all could be in dials to each other.
    fn stock_pairs(&mut self, purpose: Purpose) -> Result<(), Error> {
        #[cfg(feature = "verbs")]
        if let Some(device) = &mut self.resources.device {
            return device.stock_pairs(if self.shortage.has_lacked_pairs { purpose as usize } else { 1 });
        }
        // A simulated one is a stream.
        self.resources.net.check_room(purpose).map_err(Error::system("create a queue pair"))
    }
}
