//! Measures how long a thread that shares its core waits to get it back, whether it yields in Hawser or elsewhere.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use crate::sync::thread_id;

/// Asking the kernel more often would cost more than it tells.
const MIN_INTERVAL: Duration = Duration::from_millis(2);
/// Time off the core counts as waiting only if there were so many preemptions for each sleep.
const PREEMPTIONS_PER_SLEEP: u32 = 4;

/// What the scheduler has done with this thread so far. The counts wrap.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    on_core: Duration,
    sleeps: u32,
    /// A yield counts as one if another thread then ran.
    pub preemptions: u32,
}

impl Usage {
    pub fn now() -> Self {
        let mut usage = MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: zeroes are a valid `rusage`, whether or not the call fills it.
        let usage = unsafe {
            libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
            usage.assume_init()
        };
        let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let on_core = time(usage.ru_utime) + time(usage.ru_stime);
        Self { on_core, sleeps: usage.ru_nvcsw as u32, preemptions: usage.ru_nivcsw as u32 }
    }

    /// The mean time off the core for each preemption in the `interval` since `earlier`, unless it mostly slept.
    fn delay_since(self, earlier: Self, interval: Duration) -> Option<Duration> {
        let preemptions = self.preemptions.wrapping_sub(earlier.preemptions);
        if self.sleeps.wrapping_sub(earlier.sleeps) > preemptions / PREEMPTIONS_PER_SLEEP {
            return None;
        }
        let off_core = interval.saturating_sub(self.on_core.saturating_sub(earlier.on_core));
        off_core.checked_div(preemptions)
    }
}

#[derive(Clone, Copy)]
struct Sample {
    thread: usize,
    time: Instant,
    usage: Usage,
}

#[derive(Default)]
pub(super) struct RunDelay {
    latest: Option<Sample>,
}

impl RunDelay {
    /// This thread's mean wait for its core since it last asked, if it has had to wait.
    pub fn measure(&mut self) -> Option<Duration> {
        let time = Instant::now();
        if self.latest.is_some_and(|latest| time - latest.time < MIN_INTERVAL) {
            return None;
        }
        let sample = Sample { thread: thread_id(), time, usage: Usage::now() };
        let earlier = self.latest.replace(sample).filter(|earlier| earlier.thread == sample.thread)?;
        sample.usage.delay_since(earlier.usage, time - earlier.time)
    }
}

#[test]
fn only_time_lost_to_other_threads_is_a_delay() {
    let (start, ms) = (Usage { on_core: Duration::ZERO, sleeps: 0, preemptions: u32::MAX }, Duration::from_millis);
    let after = |on_core, sleeps, preemptions: u32| {
        Usage { on_core: ms(on_core), sleeps, preemptions: preemptions.wrapping_sub(1) }.delay_since(start, ms(100))
    };
    assert_eq!(after(20, 1, 8), Some(ms(10)));
    assert_eq!(after(100, 0, 8), Some(ms(0)), "it computed");
    assert_eq!(after(1, 1, 1), None, "it slept");
    assert_eq!(after(100, 0, 0), None);
}
