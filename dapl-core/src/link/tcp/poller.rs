//! Decides how a pass looks for arrivals on streams.
//!
//! While one stream has all the traffic it is read directly, which saves asking `epoll` first.

#![deny(unsafe_code)]

use crate::types::EpId;

/// The reads in a row after which a stream is read directly.
const STREAK: u32 = 4;
/// Even then, one look in this many asks `epoll` about all sockets.
const LOOKS_PER_EPOLL: u32 = 8;

#[derive(Default)]
pub(crate) struct StreamPoller {
    streams: usize,
    /// The stream that was last read, and how many times in a row.
    latest: Option<(EpId, u32)>,
    looks: u32,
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

    /// The stream to read in this look, if it need not ask `epoll`.
    pub fn next_direct_read(&mut self) -> Option<EpId> {
        self.looks = (self.looks + 1) % LOOKS_PER_EPOLL;
        match self.latest {
            Some((ep, STREAK)) if self.looks != 0 => Some(ep),
            _ => None,
        }
    }

    /// `epoll` has reported this stream, and it had bytes.
    pub fn note_read(&mut self, ep: EpId) {
        let streak = self.latest.filter(|(latest, _)| *latest == ep).map_or(0, |(_, streak)| streak);
        self.latest = Some((ep, STREAK.min(streak + 1)));
    }
}
