//! The one wait loop: it spins, yields its core if another thread wants it, and after a while sleeps.

#![deny(unsafe_code)]

use std::time::{Duration, Instant};

use super::activity::Stopwatch;
use super::idle;
use crate::os::crowding::is_crowded;
use crate::os::quota;

const POLLS_PER_CLOCK_READ: u32 = 64;
/// A yield counts as this many.
const POLLS_PER_YIELD: u32 = 8;
/// Most crowded waits end within so many polls, which count nothing and read no clock.
const FIRST_TURNS: u32 = 10;
/// How long a wait polls in vain before it sleeps. Waking costs a tenth of this.
const SPIN_TIME: Duration = Duration::from_micros(500);
/// The same while a CPU quota runs out, since polling then takes time from the ranks that compute.
const THROTTLED_SPIN_TIME: Duration = Duration::from_micros(50);
/// About 1,000 polls of shared memory. A hook may cost as much as a message, so it must be rare.
const HOOK_PERIOD: Duration = Duration::from_micros(20);
/// How long a wait stays awake after its hook has reported work, since more is likely to follow.
const HOOK_BUSY_TIME: Duration = Duration::from_millis(5);
/// A sleep that may miss its wake-up lasts an eighth of the wait so far, within these bounds.
const MIN_SLEEP: Duration = Duration::from_millis(1);
const MAX_SLEEP: Duration = Duration::from_millis(50);

/// Something to wait for.
pub trait Condition {
    /// What the wait returns.
    type Output;

    /// Whether a sleeper can miss its wake-up, and so must look again now and then.
    const MAY_MISS_WAKEUP: bool;

    /// Looks up to `spins` times, which is at least once, pausing in between.
    fn poll(&mut self, spins: u32) -> Polled<Self::Output>;

    /// Looks, and then sleeps until it is woken or for `limit`.
    ///
    /// An idle wait calls it within 500 µs. While the hook has work, the limit is zero.
    fn sleep(&mut self, limit: Option<Duration>) -> Option<Self::Output>;

    /// Runs `yield_core`, which may keep the thread off its core for long. It returns true now and then, when there is
    /// time for slower checks.
    #[inline(always)]
    fn yielding(&mut self, yield_core: fn() -> bool) {
        yield_core();
    }
}

/// What [`Condition::poll`] found.
pub enum Polled<T> {
    /// The wait is over.
    Ready(T),
    /// Something else happened, so it is too early to sleep.
    Progressed,
    /// Nothing happened.
    Idle,
}

/// How one call waits: for how long, and what else it keeps moving meanwhile.
pub struct WaitPolicy<'a> {
    deadline: Deadline,
    hook: Option<&'a mut dyn FnMut() -> bool>,
    is_crowded: bool,
}

#[derive(Clone, Copy)]
enum Deadline {
    Never,
    At(Instant),
    /// So long after the first reading of the clock.
    After(Duration),
}

/// The state of one wait.
struct Wait {
    /// How many polls to make next.
    spins: u32,
    polls_since_clock_read: u32,
    idle_since: Option<Instant>,
    hook_due: Option<Instant>,
    hook_busy_until: Option<Instant>,
    stopwatch: Stopwatch,
}

enum Step {
    Poll,
    Yield,
    Sleep(Option<Duration>),
    TimeOut,
}

impl<'a> WaitPolicy<'a> {
    /// Waits until `deadline`, or with none, for ever.
    #[inline(always)]
    pub fn until(deadline: Option<Instant>) -> Self {
        Self { deadline: deadline.map_or(Deadline::Never, Deadline::At), hook: None, is_crowded: false }
    }

    /// Waits for `timeout` in all, or with none, for ever. A short wait reads no clock.
    #[inline(always)]
    pub fn timeout(timeout: Option<Duration>) -> Self {
        Self { deadline: timeout.map_or(Deadline::Never, Deadline::After), hook: None, is_crowded: false }
    }

    /// Has a wait call `hook`, with no lock held: every 20 µs while it polls, and every millisecond once it sleeps.
    ///
    /// The hook returns true if it has work of its own. The wait then stays awake for a while, and calls it more often.
    #[inline(always)]
    #[must_use]
    pub fn with_hook(self, hook: Option<&'a mut dyn FnMut() -> bool>) -> Self {
        Self { hook, ..self }
    }

    /// Says that there are more threads than cores, so that a wait yields after every poll.
    #[inline(always)]
    #[must_use]
    pub fn crowded(self, is_crowded: bool) -> Self {
        Self { is_crowded, ..self }
    }

    /// Whether its time can run out.
    #[inline(always)]
    pub fn has_deadline(&self) -> bool {
        !matches!(self.deadline, Deadline::Never)
    }

    /// Waits for `condition`. `None` if the time runs out first.
    #[inline(always)]
    pub fn wait<C: Condition>(&mut self, condition: &mut C) -> Option<C::Output> {
        let (mut spins, mut first_turns) =
            if self.is_crowded || is_crowded() { (1, FIRST_TURNS) } else { (idle::FIRST_POLLS, 0) };
        // Set up only once the first polls have failed.
        let mut wait = None;
        loop {
            let has_progressed = match condition.poll(spins) {
                Polled::Ready(output) => return Some(output),
                Polled::Progressed => true,
                Polled::Idle => false,
            };
            let step = if first_turns > 0 {
                first_turns -= 1;
                if has_progressed { Step::Poll } else { Step::Yield }
            } else {
                let is_first = wait.is_none();
                let wait = wait.get_or_insert_with(|| Wait::new(spins));
                let step = self.next_step(wait, has_progressed || is_first, C::MAY_MISS_WAKEUP);
                spins = wait.spins;
                step
            };
            match step {
                Step::Poll => {}
                Step::Yield => condition.yielding(idle::yield_core),
                Step::Sleep(limit) => {
                    if let Some(output) = condition.sleep(limit) {
                        return Some(output);
                    }
                }
                Step::TimeOut => return None,
            }
        }
    }

    #[inline(never)]
    fn next_step(&mut self, wait: &mut Wait, has_progressed: bool, may_miss_wakeup: bool) -> Step {
        if has_progressed {
            wait.idle_since = None;
        }
        let step = if self.is_crowded {
            wait.polls_since_clock_read += POLLS_PER_YIELD;
            Step::Yield
        } else {
            wait.count_polls(has_progressed)
        };
        if wait.polls_since_clock_read < POLLS_PER_CLOCK_READ {
            return step;
        }
        wait.polls_since_clock_read = 0;
        let now = Instant::now();
        wait.stopwatch.tick(now);
        match self.step_at(now, wait, may_miss_wakeup) {
            Some(Step::Sleep(limit)) => Step::Sleep(wait.stopwatch.limit_sleep(limit)),
            other => other.unwrap_or(step),
        }
    }

    /// Calls the hook if that is due, and decides whether to stop polling.
    fn step_at(&mut self, now: Instant, wait: &mut Wait, may_miss_wakeup: bool) -> Option<Step> {
        let time_left = self.time_left(now);
        if time_left == Some(Duration::ZERO) {
            return Some(Step::TimeOut);
        }
        let hook_is_busy = self.hook.as_deref_mut().is_some_and(|hook| wait.run_hook(hook, now));
        let idle_time = now - *wait.idle_since.get_or_insert(now);
        if idle_time < THROTTLED_SPIN_TIME || (idle_time < SPIN_TIME && !quota::is_throttled(now)) {
            return None;
        }
        let limit = if hook_is_busy {
            wait.idle_since = Some(now);
            Some(Duration::ZERO)
        } else if self.hook.is_some() {
            Some(MIN_SLEEP)
        } else {
            may_miss_wakeup.then(|| (idle_time / 8).clamp(MIN_SLEEP, MAX_SLEEP))
        };
        Some(Step::Sleep([limit, time_left].into_iter().flatten().min()))
    }

    fn time_left(&mut self, now: Instant) -> Option<Duration> {
        match self.deadline {
            Deadline::Never => None,
            Deadline::At(deadline) => Some(deadline.saturating_duration_since(now)),
            Deadline::After(timeout) => {
                self.deadline = now.checked_add(timeout).map_or(Deadline::Never, Deadline::At);
                Some(timeout)
            }
        }
    }
}

impl Wait {
    fn new(spins: u32) -> Self {
        Self {
            spins,
            polls_since_clock_read: 0,
            idle_since: None,
            hook_due: None,
            hook_busy_until: None,
            stopwatch: Stopwatch::default(),
        }
    }

    /// Counts the polls just made, and decides how many to make next.
    fn count_polls(&mut self, has_progressed: bool) -> Step {
        self.polls_since_clock_read += self.spins;
        let until_yield = idle::count_waiting(self.spins, has_progressed);
        if until_yield == 0 {
            self.polls_since_clock_read += POLLS_PER_YIELD;
            self.spins = idle::first_polls();
            return Step::Yield;
        }
        self.spins = until_yield.min(POLLS_PER_CLOCK_READ);
        Step::Poll
    }

    /// Calls `hook` if that is due. True if it has lately had work.
    fn run_hook(&mut self, hook: &mut dyn FnMut() -> bool, now: Instant) -> bool {
        let mut is_busy = self.hook_busy_until.is_some_and(|time| now < time);
        if is_busy || *self.hook_due.get_or_insert(now + HOOK_PERIOD) <= now {
            self.hook_due = Some(now + HOOK_PERIOD);
            if hook() {
                self.hook_busy_until = Some(now + HOOK_BUSY_TIME);
                is_busy = true;
            }
        }
        is_busy
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The sleeps of an idle wait that reads a made-up clock every microsecond for `millis`.
    fn sleeps(mut policy: WaitPolicy<'_>, may_miss_wakeup: bool, millis: u64) -> Vec<Option<Duration>> {
        let (mut wait, mut now, mut sleeps) = (Wait::new(1), Instant::now(), Vec::new());
        let end = now + Duration::from_millis(millis);
        while now < end {
            match policy.step_at(now, &mut wait, may_miss_wakeup) {
                Some(Step::TimeOut) => break,
                Some(Step::Sleep(limit)) => {
                    sleeps.push(limit);
                    now += limit.unwrap_or(end - now);
                }
                _ => {}
            }
            now += Duration::from_micros(1);
        }
        sleeps
    }

    #[test]
    fn an_idle_wait_sleeps_until_its_deadline() {
        assert_eq!(sleeps(WaitPolicy::until(None), false, 100), [None]);
        let timeout = Duration::from_millis(30);
        assert_eq!(sleeps(WaitPolicy::timeout(Some(timeout)), false, 100), [Some(timeout - SPIN_TIME)]);
    }

    #[test]
    fn sleeps_that_may_miss_their_wakeup_grow_to_a_bound() {
        let sleeps = sleeps(WaitPolicy::until(None), true, 1000);
        assert!(sleeps.is_sorted());
        assert_eq!((sleeps.first(), sleeps.last()), (Some(&Some(MIN_SLEEP)), Some(&Some(MAX_SLEEP))));
    }

    #[test]
    fn a_hook_is_called_rarely_and_between_short_sleeps() {
        let mut calls = 0;
        let mut hook = || {
            calls += 1;
            false
        };
        let sleeps = sleeps(WaitPolicy::until(None).with_hook(Some(&mut hook)), false, 100);
        assert_eq!(sleeps, [Some(MIN_SLEEP); 100]);
        assert_eq!(calls, 500 / 20 + 99);
    }

    #[test]
    fn a_busy_hook_keeps_the_wait_awake() {
        let sleeps = sleeps(WaitPolicy::until(None).with_hook(Some(&mut || true)), false, 10);
        assert_eq!(sleeps, [Some(Duration::ZERO); 19]);
    }
}
