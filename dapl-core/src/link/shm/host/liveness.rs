//! How the members of a host's segment notice a death, with no descriptor for each pair.
//!
//! Each member locks the byte at its place in the segment's file. The kernel drops that lock when the process ends,
//! and not while it is only stopped. A member *checks* the locks of those that follow it, as far as the first that has
//! itself made a check since it last looked. So among running members a check takes no system call, and those that
//! sleep or are stopped are covered by whoever runs.

#![deny(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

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
    /// By place: the count of its checks when this member last looked.
    checks_seen: Vec<u64>,
    last_check: Duration,
}

impl Liveness {
    pub fn new(file: File, place: usize, members: usize, now: Duration) -> io::Result<Self> {
        byte_lock::take(&file, place)?;
        Ok(Self { file, checks_seen: vec![0; members], last_check: now })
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
        me.record(me.place).checks.0.fetch_add(1, Relaxed);
        for place in (me.place + 1..self.checks_seen.len()).chain(0..me.place) {
            let record = me.record(place);
            if record.state.load(Acquire) != Record::JOINED || is_set(me.segment.gone(), place) {
                continue;
            }
            let checks = record.checks.0.load(Relaxed);
            if std::mem::replace(&mut self.checks_seen[place], checks) != checks {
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
