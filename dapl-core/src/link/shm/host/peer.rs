//! What one member of a host's segment can do to another, and learn of it.

#![deny(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::layout::{HostSegment, Record};
use crate::link::shm::segment::{self, File};
use crate::os::{WakeAddress, WakeSocket};

/// The bit of a doorbell for news that is no ring's. Any would do.
pub(super) const NEWS: u64 = 1;

/// What a member's connections have in common.
pub(super) struct Member {
    pub segment: HostSegment,
    pub place: usize,
    pub socket: WakeSocket,
    /// Paths of segments that members have passed, and that nobody has asked for yet.
    pub passed: Mutex<Vec<File>>,
}

impl Member {
    pub fn record(&self, place: usize) -> &Record {
        &self.segment.records()[place]
    }

    /// Sets `bit` of a member's doorbell, and wakes it if it sleeps.
    pub fn ring(&self, place: usize, bit: u64) {
        if self.record(place).doorbell.ring_first(bit) {
            self.socket.wake(self.wake_address(place));
        }
    }

    /// Empties the socket, and gives the paths that have been passed.
    pub fn read_socket(&self) -> MutexGuard<'_, Vec<File>> {
        let mut passed = self.passed.lock().unwrap_or_else(PoisonError::into_inner);
        self.socket.drain(&mut passed);
        passed
    }

    fn wake_address(&self, place: usize) -> WakeAddress {
        self.record(place).wake_address.each_ref().map(|word| word.load(Relaxed)).into()
    }
}

pub(super) fn is_set(bitmap: &[AtomicU64], place: usize) -> bool {
    bitmap[place / 64].load(SeqCst) & mask(place) != 0
}

/// True if that is a change.
pub(super) fn set(bitmap: &[AtomicU64], place: usize) -> bool {
    bitmap[place / 64].fetch_or(mask(place), SeqCst) & mask(place) == 0
}

pub(super) fn mask(place: usize) -> u64 {
    1 << (place % 64)
}

/// This side of the connection to the member at a place. Dropping it closes that.
pub(in crate::link::shm) struct HostPeer {
    pub(super) me: Arc<Member>,
    pub(super) place: usize,
}

impl HostPeer {
    pub fn ring(&self, bit: u64) {
        self.me.ring(self.place, bit);
    }

    pub fn pid(&self) -> Option<i32> {
        let namespace = |place| self.me.record(place).pid_namespace.load(Relaxed);
        let pid = self.me.record(self.place).pid.load(Relaxed).cast_signed();
        (namespace(self.place) == namespace(self.me.place)).then_some(pid)
    }

    /// Whether it has closed the connection, or has gone.
    pub fn has_closed(&self) -> bool {
        is_set(self.me.segment.closed_to(self.me.place), self.place) || is_set(self.me.segment.gone(), self.place)
    }

    /// Whether it left on purpose before it had seen this connection.
    pub fn has_left_unaware(&self) -> bool {
        self.me.record(self.place).state.load(Acquire) == Record::LEFT
            && !is_set(self.me.segment.closed_to(self.me.place), self.place)
    }

    pub fn close(&self) {
        if set(self.me.segment.closed_to(self.place), self.me.place) && !self.has_closed() {
            self.ring(NEWS);
        }
    }

    /// Anyone may take the socket's name once its member has died, so only a path is sent.
    pub fn pass(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        self.me.wake_address(self.place).pass(segment::path_of(file)?.as_fd())
    }

    pub fn take_passed(&self, is_it: impl FnMut(&File) -> bool) -> io::Result<Option<File>> {
        let mut passed = self.me.read_socket();
        passed.iter().position(is_it).map(|index| segment::open(&passed.swap_remove(index))).transpose()
    }
}

impl Drop for HostPeer {
    fn drop(&mut self) {
        self.close();
    }
}
