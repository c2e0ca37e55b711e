//! What the engine's lock guards.

#![deny(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::helper::Signals;
use super::preemption::RunDelay;
use super::{Adapter, Handler};

/// An adapter and its handler.
pub struct State<H> {
    /// Dropped first, since its connections may use the handler's memory.
    pub adapter: Adapter,
    /// The layer above.
    pub handler: H,
    signals: Arc<Signals>,
    /// Who sleeps on the armed adapter, until a caller makes a pass.
    armed_for: Option<Sleeper>,
    /// The adapter's next alarm when it was armed.
    armed_alarm: Option<Duration>,
    /// Whether a thread may be asleep in a wait, on the futex.
    has_sleepers: bool,
    watcher: Watcher,
    run_delay: RunDelay,
    /// Whether anything has happened since [`take_worked`](Self::take_worked).
    worked: bool,
    /// Empty polls in a row that their thread has not yet counted.
    pub(super) empty_polls: u8,
    /// How many it counts at a time.
    pub(super) polls_per_count: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Helper,
    Watcher,
}

/// The first caller to sleep in a wait watches the adapter's descriptor itself, so that an arrival wakes one thread.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Watcher {
    Absent,
    Asleep,
    /// By another thread, and not yet back under the lock.
    Woken,
}

impl<H: Handler> State<H> {
    pub(super) fn new(adapter: Adapter, handler: H, signals: Arc<Signals>) -> Self {
        Self {
            adapter,
            handler,
            signals,
            armed_for: None,
            armed_alarm: None,
            has_sleepers: false,
            watcher: Watcher::Absent,
            run_delay: RunDelay::default(),
            worked: false,
            empty_polls: 0,
            polls_per_count: 1,
        }
    }

    /// Makes one pass over the links. True if anything happened, and then more may have arrived than it took.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        if !self.has_only_rings_to_poll() {
            return self.long_pass();
        }
        let worked = self.adapter.short_pass(&mut self.handler);
        self.end_pass(worked)
    }

    /// Counts a poll that has found nothing, if a pass would find nothing either. False if the poll must be made.
    ///
    /// The first polls after any work are always made, since they pause. An answer may be on its way then, while a caller
    /// that goes on polling in vain is more likely to have work of its own in between.
    #[inline(always)]
    pub fn try_count_empty_poll(&mut self) -> bool {
        let is_empty = !self.worked
            && self.empty_polls + 1 < self.polls_per_count
            && self.has_only_rings_to_poll()
            && !self.adapter.has_ring_arrivals()
            && !self.handler.needs_polling();
        if is_empty {
            self.empty_polls += 1;
        }
        is_empty
    }

    /// Says whether peers may need answers while the caller computes. If so, the helper takes over within a millisecond.
    pub fn set_serves_peers(&mut self, serves_peers: bool) {
        self.signals.set_serves_peers(serves_peers);
    }

    /// Has the threads in [`Engine::wait`](super::Engine::wait) look again, after a change made outside a pass.
    #[inline(always)]
    pub fn notify(&mut self) {
        if self.is_anyone_asleep() {
            self.wake_sleepers();
        }
    }

    #[inline(always)]
    fn is_anyone_asleep(&self) -> bool {
        self.has_sleepers | (self.watcher == Watcher::Asleep)
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        if mem::take(&mut self.has_sleepers) {
            self.signals.wake_sleepers();
        }
        self.wake_watcher();
    }

    fn wake_watcher(&mut self) {
        if self.watcher == Watcher::Asleep {
            self.watcher = Watcher::Woken;
            self.signals.wake_watcher();
        }
    }

    /// Says that the caller will not poll for now, so that the helper thread takes over at once.
    pub fn hand_over(&mut self) {
        if self.armed_for.is_none() {
            self.signals.request_takeover();
        }
    }

    #[inline(always)]
    pub(super) fn has_only_rings_to_poll(&self) -> bool {
        !self.signals.wants_full_pass() && self.adapter.has_only_rings_to_poll()
    }

    #[inline(never)]
    fn long_pass(&mut self) -> bool {
        if self.signals.wants_full_pass() {
            return self.caller_full_pass();
        }
        let is_handshaking = self.adapter.is_handshaking();
        if is_handshaking {
            self.signals.set_connecting(true);
        }
        let worked = self.adapter.pass(&mut self.handler);
        if is_handshaking {
            self.signals.set_connecting(false);
        }
        self.end_pass(worked)
    }

    /// Runs `work`, which may make connections and ends with a pass. The helper could only wait for the lock meanwhile.
    pub(crate) fn connecting<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.signals.set_connecting(true);
        let result = work(self);
        self.signals.set_connecting(false);
        result
    }

    #[cold]
    #[inline(never)]
    fn caller_full_pass(&mut self) -> bool {
        if self.signals.has_helper() {
            self.signals.note_full_pass();
            super::activity::note_call();
            if let Some(delay) = self.run_delay.measure() {
                self.signals.note_run_delay(delay);
            }
        }
        self.disarm();
        self.connecting(Self::full_pass)
    }

    /// A caller is back, so the helper stands by.
    fn disarm(&mut self) {
        match self.armed_for.take() {
            None => return,
            Some(Sleeper::Helper) => self.signals.end_takeover(),
            Some(Sleeper::Watcher) => self.signals.end_watch(),
        }
        self.adapter.disarm();
    }

    /// Whether an empty poll should pause. That spares the cache lines of rings, and only delays any other link.
    #[inline(always)]
    pub(super) fn should_pause(&self) -> bool {
        self.adapter.polls_rings()
    }

    pub(super) fn may_watch(&self) -> bool {
        self.watcher == Watcher::Absent && self.signals.has_helper()
    }

    /// The caller is about to unlock, and sleep as the watcher. Returns for how long it may, if not for ever.
    pub(super) fn begin_watch(&mut self) -> Option<Duration> {
        self.signals.note_full_pass();
        self.disarm();
        let sleep = self.arm();
        self.armed_for = Some(Sleeper::Watcher);
        self.armed_alarm = self.adapter.next_alarm();
        self.watcher = Watcher::Asleep;
        self.signals.begin_watch();
        sleep
    }

    /// The watcher is back. It makes a pass, unless other threads have made them meanwhile: then it returns false.
    pub(super) fn end_watch(&mut self) -> bool {
        if mem::replace(&mut self.watcher, Watcher::Absent) == Watcher::Woken {
            self.signals.clear_watcher_wakeup();
        }
        let is_its_turn = self.armed_for == Some(Sleeper::Watcher);
        if is_its_turn {
            self.caller_full_pass();
        }
        is_its_turn
    }

    /// The helper's pass. Returns how long it may then sleep, if not for ever.
    pub(super) fn helper_pass(&mut self) -> Option<Duration> {
        let sleep = if self.full_pass() { Some(Duration::ZERO) } else { self.arm() };
        self.armed_for = Some(Sleeper::Helper);
        self.armed_alarm = self.adapter.next_alarm();
        sleep
    }

    /// Prepares to sleep on the adapter's descriptor. Returns for how long at most, if not for ever.
    fn arm(&mut self) -> Option<Duration> {
        let limit = self.handler.arm(&mut self.adapter);
        if limit == Some(Duration::ZERO) {
            self.note_work();
            self.notify();
            return limit;
        }
        limit.into_iter().chain(self.adapter.arm()).min()
    }

    #[inline(never)]
    fn full_pass(&mut self) -> bool {
        let worked = self.adapter.full_pass(&mut self.handler);
        self.end_pass(worked)
    }

    #[inline(always)]
    fn end_pass(&mut self, links_worked: bool) -> bool {
        let worked = links_worked | (self.handler.needs_polling() && self.handler.poll(&mut self.adapter));
        if worked {
            self.note_work();
            if self.is_anyone_asleep() && self.handler.take_news() {
                self.wake_sleepers();
            }
        }
        worked
    }

    /// Whether a poll must make a pass even if it has something to return.
    #[inline(always)]
    pub(super) fn is_pass_due(&self) -> bool {
        self.adapter.has_deferred_work()
            || (self.signals.wants_full_pass() && self.signals.has_helper() && self.armed_for.is_none())
    }

    #[inline(always)]
    pub(super) fn note_work(&mut self) {
        self.worked = true;
        self.empty_polls = 0;
    }

    pub(super) fn take_worked(&mut self) -> bool {
        mem::take(&mut self.worked)
    }

    /// The caller is about to unlock and sleep. Returns what it gives to [`Signals::sleep_as_caller`].
    pub(super) fn add_sleeper(&mut self) -> u32 {
        self.has_sleepers = true;
        // A watcher that has lost the adapter to busier threads makes way for them.
        if self.armed_for != Some(Sleeper::Watcher) {
            self.wake_watcher();
        }
        self.hand_over();
        self.signals.wakeups()
    }

    /// A caller is about to unlock. If it leaves work or an alarm behind, whoever sleeps on the adapter must wake.
    #[inline(always)]
    pub(super) fn before_unlock(&mut self) {
        if self.armed_for.is_some() {
            self.wake_if_needed();
        }
    }

    #[cold]
    fn wake_if_needed(&mut self) {
        if self.adapter.has_deferred_work() || self.armed_alarm != self.adapter.next_alarm() {
            match self.armed_for {
                Some(Sleeper::Watcher) => self.wake_watcher(),
                _ => self.signals.wake_helper(),
            }
        }
    }
}
