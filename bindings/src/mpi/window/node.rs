//! The one segment that the job's ranks on a node share for all their windows.
//!
//! Each rank has a part of it: a [`Header`], and an arena from which its windows take their [`Block`]s. So making a
//! window maps nothing, and a page costs memory only once it has been used.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Once, OnceLock};

use hawser_transport::Error;
use hawser_transport::raw::{SharedSegment, cross_memory};
use libc::pid_t;

use super::arena::Arena;
use super::mailbox::Mailboxes;
use super::messages::Messages;
use super::polling::{Backoff, PollingState};
use super::segment::{self, Share};
use super::spin_lock::{Guard, SpinLock};
use super::{OwnPage, Padded, locked};
use crate::mpi::job::Job;
use crate::mpi::{collective, communicator};

/// The pages of a node's arenas together, unless that takes each of them out of [`ARENA_PAGES`].
const NODE_PAGES: usize = 8192;
const ARENA_PAGES: Range<usize> = 256..1024;
/// Clearing so many bytes is quicker than giving their pages back and faulting them in again.
const MAX_CLEARED: usize = 128 << 10;

/// Values of [`Neighbour::pid`] that are no process.
const UNTRIED: pid_t = 0;
const UNREACHABLE: pid_t = -1;

static NODE: OnceLock<Result<Node, Error>> = OnceLock::new();

pub struct Node {
    segment: SharedSegment,
    /// This rank's index among the `neighbours`.
    pub place: usize,
    /// The job's ranks on this node, this one too.
    pub neighbours: Box<[Neighbour]>,
    pub is_crowded: bool,
    /// This rank's part of the segment.
    part: Range<usize>,
    arena: Mutex<Arena>,
    /// A random number in private memory. Whoever reads it by cross-memory attach has found the right process.
    token: u64,
}

/// The start of a rank's part of the segment. Zeroed memory is one.
#[repr(C)]
pub struct Header {
    /// Whoever applies an accumulate to the rank's memory holds it, so that any operation on any type is atomic.
    accumulate: OwnPage<SpinLock>,
    pub polling: Padded<PollingState>,
    pid: AtomicI32,
    token: AtomicU64,
    token_address: AtomicUsize,
    pub mailboxes: Mailboxes,
}

/// A rank on this node, as this one knows it.
pub struct Neighbour {
    pub header: &'static Header,
    pub backoff: Backoff,
    pid: AtomicI32,
    /// That of this process, which has its own copy here so that taking the lock reads nothing else.
    own_pid: pid_t,
}

/// Whole pages of this rank's arena, zeroed. Dropping it frees them.
pub struct Block {
    node: &'static Node,
    /// In the node's segment.
    pub range: Range<usize>,
}

pub fn page_size() -> usize {
    // SAFETY: it only answers a question.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Lets a forked child read these whole pages of a segment, as it could the memory of the host's windows.
pub fn keep_in_children(start: *mut u8, len: usize) {
    // SAFETY: the advice changes no byte, and no mapping of this process.
    unsafe { libc::madvise(start.cast(), len, libc::MADV_DOFORK) };
}

/// Makes each node's segment. Every rank calls it, once.
pub fn start(job: &Job) {
    NODE.get_or_init(|| Node::new(job));
}

/// The node, ready for this rank to be a member of a window.
pub fn join() -> Result<&'static Node, Error> {
    static PUBLISHED: Once = Once::new();
    let node = NODE.get().ok_or(Error::Closed)?.as_ref().map_err(Error::clone)?;
    PUBLISHED.call_once(|| node.publish());
    Ok(node)
}

impl Node {
    fn new(job: &Job) -> Result<Self, Error> {
        // The world never makes so many communicators.
        let context = communicator::derive_context(0, u64::MAX);
        let group = collective::make_group(job, &job.members, context)?;
        let ranks = group.local_ranks();
        let header_len = size_of::<Header>().next_multiple_of(page_size());
        let part_len = header_len + (NODE_PAGES / ranks.len()).clamp(ARENA_PAGES.start, ARENA_PAGES.end) * page_size();
        let messages = Messages::new(Arc::clone(&job.members), context);
        let Share { segment, offset } = segment::share(&messages, ranks, job.rank, part_len)?;
        let neighbour = |place: usize| Neighbour {
            // SAFETY: each part begins with a header, and the node, which keeps the segment, is never dropped.
            header: unsafe { &*segment.start().add(place * part_len).cast() },
            backoff: Backoff::default(),
            pid: UNTRIED.into(),
            own_pid: std::process::id().cast_signed(),
        };
        Ok(Self {
            place: offset / part_len,
            neighbours: (0..ranks.len()).map(neighbour).collect(),
            is_crowded: group.is_crowded(),
            part: offset..offset + part_len,
            arena: Mutex::new(Arena::new(offset + header_len..offset + part_len)),
            token: RandomState::new().hash_one(job.rank),
            segment,
        })
    }

    /// The neighbours read these words only once they have a window in common with this rank.
    fn publish(&'static self) {
        let own = self.own();
        own.header.pid.store(own.own_pid, Relaxed);
        own.header.token.store(self.token, Relaxed);
        own.header.token_address.store(ptr::from_ref(&self.token).expose_provenance(), Relaxed);
        keep_in_children(self.address(self.part.start), self.part.len());
    }

    #[inline(always)]
    pub fn own(&self) -> &Neighbour {
        &self.neighbours[self.place]
    }

    /// Where this process has a byte of the segment.
    pub fn address(&self, offset: usize) -> *mut u8 {
        self.segment.start().wrapping_add(offset)
    }

    /// `len` is in whole pages. `None` if the arena has no room.
    pub fn allocate(&'static self, len: usize) -> Option<Block> {
        locked(&self.arena).allocate(len).map(|range| Block { node: self, range })
    }
}

impl Neighbour {
    #[inline(always)]
    pub fn lock_accumulates(&self) -> Guard<'_> {
        self.header.accumulate.0.lock(self.own_pid)
    }

    /// Its process, if cross-memory attach reaches that.
    #[inline(always)]
    pub fn pid(&self) -> Option<pid_t> {
        match self.pid.load(Relaxed) {
            UNTRIED => self.try_to_reach(),
            UNREACHABLE => None,
            pid => Some(pid),
        }
    }

    #[cold]
    fn try_to_reach(&self) -> Option<pid_t> {
        let Header { pid, token, token_address, .. } = self.header;
        let is_reached = |&pid: &pid_t| cross_memory::finds(pid, token_address.load(Relaxed), token.load(Relaxed));
        let pid = Some(pid.load(Relaxed)).filter(is_reached);
        self.pid.store(pid.unwrap_or(UNREACHABLE), Relaxed);
        pid
    }

    /// Cross-memory attach has been forbidden, or the process has died.
    pub fn set_unreachable(&self) {
        self.pid.store(UNREACHABLE, Relaxed);
    }
}

impl Drop for Block {
    /// Programs take the memory of a new window to be zeroed, as the host's happens to be.
    fn drop(&mut self) {
        let (start, len) = (self.node.address(self.range.start), self.range.len());
        // SAFETY: the pages are this block's, and nobody uses them any more.
        unsafe {
            if len <= MAX_CLEARED || libc::madvise(start.cast(), len, libc::MADV_REMOVE) != 0 {
                start.write_bytes(0, len);
            }
        }
        locked(&self.node.arena).release(self.range.clone());
    }
}
