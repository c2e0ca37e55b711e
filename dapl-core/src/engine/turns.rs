//! How long a thread that shares its core waits for its turn, whether it yields in Hawser or in its MPI.

use std::mem::MaybeUninit;
use std::os::unix::thread::RawPthread;
use std::time::{Duration, Instant};

use crate::os::thread::this_thread;

/// Asking the kernel more often would cost more than it tells.
const SHORTEST_SPAN: Duration = Duration::from_millis(2);
/// Time off the core counts as waiting only if there were so many preemptions for each sleep.
const PREEMPTIONS_PER_SLEEP: u32 = 4;

/// What the scheduler has done with this thread so far. The counts wrap.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    on_core: Duration,
    sleeps: u32,
    /// A yield that another thread takes up is one.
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

    fn turn_since(self, earlier: Self, span: Duration) -> Option<Duration> {
        let preemptions = self.preemptions.wrapping_sub(earlier.preemptions);
        let off_core = span.saturating_sub(self.on_core.saturating_sub(earlier.on_core));
        let is_waiting = self.sleeps.wrapping_sub(earlier.sleeps) <= preemptions / PREEMPTIONS_PER_SLEEP;
        off_core.checked_div(preemptions).filter(|_| is_waiting)
    }
}

#[derive(Default)]
pub(super) struct Turns(Option<(RawPthread, Instant, Usage)>);

impl Turns {
    /// This thread's mean wait since it last asked, if it has had to wait.
    pub fn measure(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.0.is_some_and(|(_, then, _)| now - then < SHORTEST_SPAN) {
            return None;
        }
        let (me, usage) = (this_thread(), Usage::now());
        let (_, then, earlier) = self.0.replace((me, now, usage)).filter(|(thread, ..)| *thread == me)?;
        usage.turn_since(earlier, now - then)
    }
}

#[test]
fn only_time_lost_to_other_threads_is_a_turn() {
    let (start, ms) = (Usage { on_core: Duration::ZERO, sleeps: 0, preemptions: u32::MAX }, Duration::from_millis);
    let after = |on_core, sleeps, preemptions: u32| {
        Usage { on_core: ms(on_core), sleeps, preemptions: preemptions.wrapping_sub(1) }.turn_since(start, ms(100))
    };
    assert_eq!(after(20, 1, 8), Some(ms(10)));
    assert_eq!(after(100, 0, 8), Some(ms(0)), "it computed");
    assert_eq!(after(1, 1, 1), None, "it slept");
    assert_eq!(after(100, 0, 0), None);
}
