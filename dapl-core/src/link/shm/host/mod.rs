//! The host's segment, in which the processes of one job and user connect with no handshake and no socket.
//!
//! It holds each *member's* bounce buffers and doorbell, and the rings of each pair. A member opens a connection by
//! setting a bit, and may send at once. The other learns of it from that bit, and it makes no difference if both open
//! at the same time. A pair's rings serve one connection, so any later one is made by a connection manager.
//!
//! A member holds two descriptors, however many peers it has: a socket by which it is woken, and the file by which it
//! is [known to live](liveness).

mod layout;
mod liveness;
mod peer;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use layout::{HostSegment, Layout, Record};
use liveness::Liveness;
pub(super) use peer::HostPeer;
use peer::{Member, NEWS, is_set, mask, set};
use rustix::process::{Resource, getrlimit};

use super::control::Control;
use super::pipe::ShmPipe;
use super::pools::{BouncePools, PoolId};
use super::segment;
use crate::os::crowding::is_crowded;
use crate::os::placement::{self, Affinity};
use crate::os::{WakeAddress, WakeSocket};
use crate::types::EpId;

/// Under `ulimit -v`, the segment takes at most this fraction of the address space. The rest is the program's.
const SHARE_OF_ADDRESS_SPACE: u64 = 8;

/// This process's membership. Dropping it leaves.
pub(crate) struct Membership {
    me: Arc<Member>,
    liveness: Liveness,
    /// As it was on joining. It is taken once all members have shown theirs.
    affinity: Option<Affinity>,
    /// By place, the endpoints of those in `open`.
    endpoints: Vec<EpId>,
    /// Bitmaps of places: those whose rings this side has yet to use,
    unused: Vec<u64>,
    /// those that have opened a connection and have been reported for it,
    reported: Vec<u64>,
    /// and those whose connections this side has opened, until their ends are reported.
    open: Vec<u64>,
}

/// What another member has done.
pub(crate) enum News {
    /// It has opened a connection, which this side must [open](Membership::open) or [decline](Membership::decline).
    Opened(usize),
    /// It has closed its connection to this endpoint, or has gone. The endpoint may have been freed.
    Closed(EpId),
}

/// Makes a segment for these members, and passes it to each that has an address. It fails only if there is no segment.
pub(crate) fn offer(members: &[WakeAddress]) -> io::Result<()> {
    let path = segment::path_of(segment::create(Layout::new(members.len()).len)?)?;
    for member in members {
        // One that it does not reach finds nothing to join, and says so.
        let _ = member.pass(path.as_fd());
    }
    Ok(())
}

impl Membership {
    /// Takes a place in the segment that has been [offered](offer) to `socket`, and moves the common pool there.
    pub fn join(
        socket: WakeSocket,
        place: usize,
        members: usize,
        pools: &mut BouncePools,
        now: Duration,
    ) -> io::Result<Self> {
        let mut offers = Vec::new();
        socket.drain(&mut offers);
        let path = offers.first().ok_or_else(|| io::Error::other("none was offered"))?;
        if !pools.can_move() {
            return Err(io::Error::other("this process has other shm connections already"));
        }
        let layout = Layout::new(members);
        if getrlimit(Resource::As).current.is_some_and(|limit| limit / SHARE_OF_ADDRESS_SPACE < layout.len as u64) {
            return Err(io::Error::other("it would take too much of `ulimit -v`"));
        }
        let segment = HostSegment::attach(&segment::open(path)?, layout)?;
        let liveness = Liveness::new(segment::open(path)?, place, now)?;

        let record = &segment.records()[place];
        record.pid.store(std::process::id(), Relaxed);
        record.pid_namespace.store(std::fs::metadata("/proc/thread-self/ns/pid")?.ino(), Relaxed);
        for (word, value) in record.wake_address.iter().zip(<[u64; 2]>::from(socket.address())) {
            word.store(value, Relaxed);
        }
        let affinity = Affinity::of_this_thread();
        record.affinity.store(affinity.name(), Relaxed);
        record.state.store(Record::JOINED, Release);
        pools.move_to_host_segment(segment.process_memory(place));

        let words = members.div_ceil(64);
        let mut unused = vec![u64::MAX; words];
        unused[place / 64] &= !mask(place);
        Ok(Self {
            me: Arc::new(Member { segment, place, socket, passed: Default::default() }),
            liveness,
            affinity: Some(affinity),
            endpoints: vec![EpId::default(); members],
            unused,
            reported: vec![0; words],
            open: vec![0; words],
        })
    }

    /// The id that a member's process has in its own namespace, if a connection to it can be opened here.
    pub fn can_open(&self, place: usize) -> Option<u32> {
        let segment = &self.me.segment;
        let record = segment.records().get(place).filter(|_| self.is_unused(place))?;
        // What a member sent before it went must still be read.
        let is_there = !is_set(segment.gone(), place) || is_set(segment.opened_to(self.me.place), place);
        (record.state.load(Acquire) != 0 && is_there).then(|| record.pid.load(Relaxed))
    }

    /// Opens the connection to a member, which must be [possible](Self::can_open).
    pub fn open(&mut self, place: usize, ep: EpId, pools: &mut BouncePools) -> ShmPipe {
        let control = Control::Host(self.use_rings(place));
        let Member { segment, place: me, .. } = &*self.me;
        self.endpoints[place] = ep;
        self.open[place / 64] |= mask(place);
        set(segment.opened_to(place), *me);
        if !is_set(segment.opened_to(*me), place) {
            self.me.ring(place, NEWS);
        }
        // A thread of this process that sleeps has not asked to be woken by the new ring.
        self.me.ring(*me, NEWS);
        ShmPipe::new(segment.rings(*me, place), segment.process_memory(place), control, PoolId::Common, pools)
    }

    /// Closes the connection that a member has opened, unless this side has opened it too.
    pub fn decline(&mut self, place: usize) {
        if self.is_unused(place) {
            self.use_rings(place).close();
        }
    }

    fn is_unused(&self, place: usize) -> bool {
        place < self.endpoints.len() && self.unused[place / 64] & mask(place) != 0
    }

    fn use_rings(&mut self, place: usize) -> HostPeer {
        self.unused[place / 64] &= !mask(place);
        HostPeer { me: Arc::clone(&self.me), place }
    }

    /// The first thing that has not been reported yet.
    pub fn next_news(&mut self) -> Option<News> {
        let (word, opened, closed) = self.find_news()?;
        if opened != 0 {
            let place = 64 * word + opened.trailing_zeros() as usize;
            self.reported[word] |= mask(place);
            return Some(News::Opened(place));
        }
        let place = 64 * word + closed.trailing_zeros() as usize;
        self.open[word] &= !mask(place);
        Some(News::Closed(self.endpoints[place]))
    }

    pub fn has_news(&self) -> bool {
        self.find_news().is_some()
    }

    /// The first word of the bitmaps with news, and the places in it that have opened and that have closed.
    fn find_news(&self) -> Option<(usize, u64, u64)> {
        let Member { segment, place, .. } = &*self.me;
        let (opened, closed, gone) = (segment.opened_to(*place), segment.closed_to(*place), segment.gone());
        (0..self.open.len()).find_map(|word| {
            let opened = opened[word].load(SeqCst) & self.unused[word] & !self.reported[word];
            let closed = (closed[word].load(SeqCst) | gone[word].load(SeqCst)) & self.open[word];
            (opened | closed != 0).then_some((word, opened, closed))
        })
    }

    /// Takes wake-ups off the socket.
    pub fn read_socket(&self) {
        drop(self.me.read_socket());
    }

    /// Looks for members that have died, if that is due.
    pub fn maintain(&mut self, now: Duration) {
        self.liveness.check_if_due(&self.me, now);
        if is_crowded() {
            self.choose_home();
        }
    }

    /// Shares this process's CPUs out among the members that have the same.
    fn choose_home(&mut self) {
        let records = self.me.segment.records();
        let have_all_joined = |_: &mut _| records.iter().all(|record| record.state.load(Acquire) != 0);
        let Some(affinity) = self.affinity.take_if(have_all_joined) else { return };
        let name = affinity.name();
        let sharers =
            |records: &[Record]| records.iter().filter(|record| record.affinity.load(Relaxed) == name).count();
        let before = sharers(&records[..self.me.place]);
        placement::choose_home(affinity, before, before + 1 + sharers(&records[self.me.place + 1..]));
    }

    /// When a sleeper must wake to call [`maintain`](Self::maintain). That also makes up for a wake-up that was lost.
    pub fn deadline(&self) -> Duration {
        self.liveness.deadline()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Member { segment, place, .. } = &*self.me;
        self.me.record(*place).state.store(Record::LEFT, Release);
        set(segment.gone(), *place);
    }
}
