//! How the members of a host's segment notice a death, with no descriptor for each pair.
//!
//! Each member locks the byte at its place in the segment's file. The kernel drops that lock when the process ends,
//! and not while it is only stopped. A member *checks* the locks of those that follow it, as far as the first that has
//! itself made a check lately. So among running members a check takes no system call, and those that
//! sleep or are stopped are covered by whoever runs.

#![deny(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, SystemTime};

use super::layout::Record;
use super::peer::{Member, NEWS, is_set, set};
use crate::link::shm::segment::File;
use crate::os::byte_lock;

/// The time between the checks of a member that makes passes anyway, and of one that has to wake for them.
const PERIOD: Duration = Duration::from_millis(10);
const IDLE_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Liveness {
    /// Holds this member's lock. Nothing is mapped through it, and no other process has it.
    file: File,
    last_check: Duration,
}

impl Liveness {
    pub fn new(file: File, place: usize, now: Duration) -> io::Result<Self> {
        byte_lock::take(&file, place)?;
        Ok(Self { file, last_check: now })
    }

    /// When a sleeper must wake to call [`check_if_due`](Self::check_if_due).
    pub fn deadline(&self) -> Duration {
        self.last_check + IDLE_PERIOD
    }

    pub fn check_if_due(&mut self, me: &Member, now: Duration) {
        if now < self.last_check + PERIOD {
            return;
        }
        self.last_check = now;
        // All processes share this clock. If it is stepped, one check is longer.
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        me.record(me.place).checked_at.0.store(time, Relaxed);
        for place in (me.place + 1..me.segment.records().len()).chain(0..me.place) {
            let record = me.record(place);
            if record.state.load(Acquire) != Record::JOINED || is_set(me.segment.gone(), place) {
                continue;
            }
            if Duration::from_millis(record.checked_at.0.load(Relaxed).abs_diff(time)) < 2 * PERIOD {
                return;
            }
            // A member whose system calls are forbidden condemns nobody.
            if byte_lock::is_held(&self.file, place).is_ok_and(|is_held| !is_held) {
                announce_death(me, place);
            }
        }
    }
}

fn announce_death(me: &Member, dead: usize) {
    if set(me.segment.gone(), dead) {
        let is_connected = |place: &usize| is_set(me.segment.opened_to(dead), *place);
        (0..me.segment.records().len()).filter(is_connected).for_each(|place| me.ring(place, NEWS));
    }
}
