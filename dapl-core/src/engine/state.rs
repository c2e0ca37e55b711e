//! What the holder of an engine holds.

use std::os::unix::thread::RawPthread;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::sync::Unparker;

use super::helper::Signals;
use super::turns::Turns;
use super::{Adapter, Handler};
use crate::os::thread::this_thread;

/// An adapter and its handler.
pub struct State<H> {
    /// Dropped first, since its connections may use the handler's memory.
    pub adapter: Adapter,
    /// The layer above.
    pub handler: H,
    signals: Arc<Signals>,
    /// Whether the adapter is armed and the helper waits on it.
    covered: bool,
    /// The adapter's next alarm when the helper last went to sleep.
    known_alarm: Option<Duration>,
    sleepers: Vec<(RawPthread, Unparker)>,
    turns: Turns,
    /// Whether anything has happened since the thread last counted empty polls.
    pub(super) worked: bool,
    /// The same for the links alone.
    pub(super) served: bool,
    /// Polls in a row that found nothing, and that the thread has not yet counted.
    pub(super) vain_polls: u8,
}

impl<H: Handler> State<H> {
    pub(super) fn new(adapter: Adapter, handler: H, signals: Arc<Signals>) -> Self {
        Self {
            adapter,
            handler,
            signals,
            covered: false,
            known_alarm: None,
            sleepers: Vec::new(),
            turns: Turns::default(),
            worked: false,
            served: false,
            vain_polls: 0,
        }
    }

    /// Makes one pass over the links. True if anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        if self.covered {
            self.end_cover();
        }
        let thorough = self.signals.begin_pass();
        if thorough {
            self.signals.report_turn(&mut self.turns);
        }
        self.pass(thorough)
    }

    /// Has the threads in [`Engine::wait`](super::Engine::wait) look again, after a change made outside a pass.
    #[inline(always)]
    pub fn notify(&mut self) {
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
    }

    /// Says that the caller will not poll for now, so that the helper thread takes over at once.
    pub fn hand_over(&mut self) {
        if !self.covered {
            self.signals.summon();
        }
    }

    #[inline(always)]
    fn pass(&mut self, thorough: bool) -> bool {
        let worked = self.adapter.pass(&mut self.handler, thorough);
        if worked {
            (self.worked, self.served) = (true, true);
            self.notify();
        }
        worked
    }

    /// Whether a poll must make a pass even if it has something to return.
    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        self.adapter.has_leftovers() || self.signals.wants_thorough_pass()
    }

    pub(super) fn add_sleeper(&mut self, unparker: Unparker) {
        let me = this_thread();
        self.sleepers.retain(|(sleeper, _)| *sleeper != me);
        self.sleepers.push((me, unparker));
        self.hand_over();
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|(_, unparker)| unparker.unpark());
    }

    /// The helper's pass. Returns how long it may then sleep, if not for ever.
    pub(super) fn cover(&mut self) -> Option<Duration> {
        let sleep = if self.pass(true) { Some(Duration::ZERO) } else { self.adapter.arm() };
        (self.covered, self.known_alarm) = (true, self.adapter.next_alarm());
        sleep
    }

    #[cold]
    fn end_cover(&mut self) {
        self.covered = false;
        self.adapter.disarm();
        self.signals.report_turn(&mut self.turns);
        self.signals.dismiss();
    }

    /// A caller unlocks: if it leaves work of which a sleeping helper knows nothing, that must wake.
    #[inline(always)]
    pub(super) fn leave(&mut self) {
        if self.covered {
            self.brief_helper();
        }
    }

    #[cold]
    fn brief_helper(&mut self) {
        if self.adapter.has_leftovers() || self.known_alarm != self.adapter.next_alarm() {
            self.signals.kick();
        }
    }
}
