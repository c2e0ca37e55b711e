//! Decides how a pass looks for arrivals on streams.
//!
//! While one stream has all the traffic it is read directly, which saves asking `epoll` first. Once all have been
//! quiet for a while, a pass that closely follows a look makes none, which saves the system call.

#![deny(unsafe_code)]

use std::time::Duration;

use crate::os::Net;
use crate::types::EpId;

/// The reads in a row after which a stream is read directly.
const STREAK: u32 = 4;
/// Even then, one look in this many asks `epoll` about all sockets. They are more if there is no other stream.
const LOOKS_PER_EPOLL: u32 = 8;
const LOOKS_PER_EPOLL_ALONE: u32 = 64;
/// The vain looks, about 100 µs' worth, after which looks are spaced.
const QUIET_AFTER: u32 = 512;
/// The time from the start of one to the next, well over the 0.7 µs that a look can take in a virtual machine. On
/// average it adds a hundredth to such a wait, or less.
const QUIET_GAP: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(crate) struct StreamPoller {
    streams: usize,
    /// The stream that was last read, and how many times in a row.
    latest: Option<(EpId, u32)>,
    looks: u32,
    /// The looks since one last found anything.
    vain_looks: u32,
    next_quiet_look: Duration,
}

/// What a pass does about the sockets.
pub(crate) enum Look {
    Nothing,
    Read(EpId),
    AskEpoll,
}

impl StreamPoller {
    pub fn add(&mut self) {
        self.streams += 1;
    }

    pub fn remove(&mut self, ep: EpId) {
        self.streams -= 1;
        self.latest.take_if(|(latest, _)| *latest == ep);
    }

    /// How many streams are open.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.streams
    }

    pub fn next_look(&mut self, net: &Net) -> Look {
        if self.vain_looks >= QUIET_AFTER && net.is_real() {
            let now = net.now();
            if now < self.next_quiet_look {
                return Look::Nothing;
            }
            self.next_quiet_look = now + QUIET_GAP;
        } else {
            self.vain_looks = self.vain_looks.saturating_add(1);
        }
        let period = if self.streams > 1 { LOOKS_PER_EPOLL } else { LOOKS_PER_EPOLL_ALONE };
        self.looks = (self.looks + 1) % period;
        match self.latest {
            Some((ep, STREAK)) if self.looks != 0 => Look::Read(ep),
            _ => Look::AskEpoll,
        }
    }

    /// A look has found something.
    pub fn note_activity(&mut self) {
        self.vain_looks = 0;
    }

    /// `epoll` has reported this stream, and it had bytes.
    pub fn note_read(&mut self, ep: EpId) {
        let streak = self.latest.filter(|(latest, _)| *latest == ep).map_or(0, |(_, streak)| streak);
        self.latest = Some((ep, STREAK.min(streak + 1)));
    }
}
