//! Keeps ranks that outnumber their CPUs spread evenly over them, with neighbours together.
//!
//! The kernel is content with five polling ranks on one core and three on another, in any order. A rank then often gets
//! its turn before the neighbours that it waits for have had theirs. So each rank has a *home* CPU, and goes back there
//! when it finds itself crowded elsewhere. Its affinity stays what it was, and the kernel may move it again at once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Bounds on the time between two looks. It doubles with each move, since a kernel that keeps moving the thread away
/// has its reasons, such as ranks that sleep. It halves whenever the thread is found at home.
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_secs(2);

static HOME: Mutex<Option<Home>> = Mutex::new(None);

struct Home {
    cpu: usize,
    /// A thread that has been bound otherwise is left alone.
    affinity: CpuSet,
    pause: Duration,
    next_look: Instant,
}

/// The CPUs on which a thread may run.
#[derive(Clone, Copy)]
pub(crate) struct Affinity(CpuSet);

impl Affinity {
    /// Empty if the system does not say.
    pub fn of_this_thread() -> Self {
        Self(sched_getaffinity(None).unwrap_or_default())
    }

    /// The same in every process that has the same CPUs.
    pub fn name(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        hasher.finish()
    }
}

/// Says that this process is number `place` of the `sharers` whose affinity is `affinity`.
pub(crate) fn choose_home(Affinity(affinity): Affinity, place: usize, sharers: usize) {
    let home = home_cpu(&affinity, place, sharers);
    *HOME.lock().unwrap_or_else(PoisonError::into_inner) =
        home.map(|cpu| Home { cpu, affinity, pause: MIN_PAUSE, next_look: Instant::now() });
}

/// `None` unless the sharers outnumber several CPUs.
fn home_cpu(affinity: &CpuSet, place: usize, sharers: usize) -> Option<usize> {
    let count = affinity.count() as usize;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu));
    cpus.nth(place * count / sharers).filter(|_| (2..sharers).contains(&count))
}

/// Moves this thread to the process's home, if it has one and that is due.
pub(crate) fn go_home() {
    if let Ok(mut home) = HOME.try_lock()
        && let Some(home) = &mut *home
    {
        home.look(Instant::now());
    }
}

impl Home {
    fn look(&mut self, now: Instant) {
        if now < self.next_look {
            return;
        }
        let is_away = sched_getcpu() != self.cpu;
        if is_away && sched_getaffinity(None).is_ok_and(|affinity| affinity == self.affinity) {
            let mut only = CpuSet::new();
            only.set(self.cpu);
            // If it is forbidden, the thread stays where it is.
            let _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &self.affinity));
        }
        self.pause = if is_away { self.pause * 2 } else { self.pause / 2 }.clamp(MIN_PAUSE, MAX_PAUSE);
        self.next_look = now + self.pause;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn homes_are_even_blocks_and_only_for_ranks_that_outnumber_their_cpus() {
        let homes = |cpus: &[usize], sharers| {
            let mut affinity = CpuSet::new();
            cpus.iter().for_each(|&cpu| affinity.set(cpu));
            (0..sharers).filter_map(|place| home_cpu(&affinity, place, sharers)).collect::<Vec<_>>()
        };
        assert_eq!(homes(&[2, 5, 70], 7), [2, 2, 2, 5, 5, 70, 70]);
        assert_eq!(homes(&[2, 5, 70], 3), []);
        assert_eq!(homes(&[2], 3), []);
    }

    #[test]
    fn a_thread_that_goes_home_keeps_its_affinity() {
        let (affinity, now) = (sched_getaffinity(None).unwrap(), Instant::now());
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)).take(2) {
            let mut home = Home { cpu, affinity, pause: MIN_PAUSE, next_look: now };
            home.look(now);
            assert_eq!(sched_getaffinity(None).unwrap(), affinity);
            assert!(home.next_look > now);
        }
    }
}
