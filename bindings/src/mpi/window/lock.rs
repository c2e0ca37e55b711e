//! A member's window lock: one word, which its neighbours change with the processor's atomics and others by request.
//!
//! The word counts the readers and the writers that wait, and names the writer that holds it. Readers that have come
//! while a writer held the lock go next. A newcomer lets waiting writers go first, but only for a while, since they may
//! be waiting for a reader that in turn waits for the newcomer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use hawser_transport::raw::activity::Stopwatch;
use hawser_transport::raw::{Atomic, Buffer, Sink};
use hawser_transport::{AtomicOp, Datatype, Error, Peer, Place};

use super::control::Control;
use super::messages::{finish, until_accepted};
use super::service::Region;
use super::{Member, Outcome, Window, serve_peers};
use crate::mpi::abi::Handle;
use crate::mpi::deaths;
use crate::mpi::job::{self, Access};
use crate::mpi::request::{Receives, RequestId};

const FIELD_BITS: u32 = 21;
/// The fields can count no more.
pub const MOST_MEMBERS: usize = (1 << FIELD_BITS) - 1;
const READER: u64 = 1;
const WAITER: u64 = 1 << FIELD_BITS;
/// Times one more than its rank.
const WRITER: u64 = 1 << (2 * FIELD_BITS);
const WAITERS: u64 = WRITER - WAITER;

/// How long a newcomer lets waiting writers go first.
const WRITERS_FIRST: Duration = Duration::from_millis(2);
/// Between requests a rank pauses for an eighth of its wait so far, up to this.
const MAX_PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Shared,
    Exclusive,
}

struct Lock<'a> {
    window: &'a Window,
    target: &'a Member,
    waiting_since: Option<Instant>,
    stopwatch: Stopwatch,
    /// The peers whose death would leave the wait hopeless.
    watched: Vec<Peer>,
}

impl Window {
    fn holder(&self, mode: Mode) -> u64 {
        if mode == Mode::Shared { READER } else { WRITER * (self.rank as u64 + 1) }
    }

    #[inline(always)]
    pub(super) fn acquire(&self, target: &Member, mode: Mode) -> Outcome {
        let take_if_free = |control: &Control| control.lock.0.compare_exchange(0, self.holder(mode), SeqCst, Relaxed);
        if target.control().is_some_and(|control| take_if_free(control).is_ok()) {
            return Ok(());
        }
        self.acquire_slowly(target, mode)
    }

    #[inline(never)]
    fn acquire_slowly(&self, target: &Member, mode: Mode) -> Outcome {
        let mut lock =
            Lock { window: self, target, waiting_since: None, stopwatch: Stopwatch::default(), watched: Vec::new() };
        Ok(if mode == Mode::Shared { lock.acquire_shared() } else { lock.acquire_exclusive(self.holder(mode)) }?)
    }

    /// It does not wait for a reply. Later requests to the member follow it in order.
    pub(super) fn release(&self, target: &Member, mode: Mode) -> Outcome {
        let change = self.holder(mode).wrapping_neg();
        let Some(control) = target.control() else {
            return self.post_transfer(target, false, None, |access, id| {
                self.request_atomic(access, target, (AtomicOp::Sum, change, 0), None, id)
            });
        };
        control.lock.0.fetch_add(change, SeqCst);
        Ok(())
    }

    fn request_atomic(
        &self,
        access: &mut Access<'_>,
        target: &Member,
        (op, operand, compare): (AtomicOp, u64, u64),
        result: Option<Buffer>,
        id: RequestId,
    ) -> Result<(), Error> {
        let (peer, at) = (self.messages.peers[target.rank], Place { key: Region::Lock.key(self.key), address: 0 });
        Buffer::with_slice(&operand.to_ne_bytes(), |operand| {
            Buffer::with_slice(&compare.to_ne_bytes(), |compare| {
                access.atomic(peer, at, Atomic { op, datatype: Datatype::U64, operand, compare }, result, id)
            })
        })
    }
}

impl Lock<'_> {
    fn acquire_shared(&mut self) -> Result<(), Error> {
        let mut word = self.add(READER)?;
        if word & WAITERS != 0 {
            self.add(READER.wrapping_neg())?;
            self.let_writers_pass(word)?;
            word = self.add(READER)?;
        }
        while word >= WRITER {
            self.pause(word)?;
            word = self.read()?;
        }
        Ok(())
    }

    fn acquire_exclusive(&mut self, holder: u64) -> Result<(), Error> {
        let mut word = self.swap_if_equal(0, holder)?;
        if word == 0 {
            return Ok(());
        }
        self.let_writers_pass(word)?;
        word = self.add(WAITER)? + WAITER;
        loop {
            let free = word & WAITERS;
            word = self.swap_if_equal(free, free.wrapping_sub(WAITER).wrapping_add(holder))?;
            if word == free {
                return Ok(());
            }
            self.pause(word)?;
        }
    }

    fn let_writers_pass(&mut self, mut word: u64) -> Result<(), Error> {
        while word & WAITERS != 0 && self.pause(word)? < WRITERS_FIRST {
            word = self.read()?;
        }
        Ok(())
    }

    /// Serves peers for a moment, and gives how long this rank has waited. `word` is the lock as it was last seen.
    fn pause(&mut self, word: u64) -> Result<Duration, Error> {
        let now = Instant::now();
        self.stopwatch.tick(now);
        let began = *self.waiting_since.get_or_insert(now);
        let waited = now - began;
        let pause = if self.target.local.is_some() { Duration::ZERO } else { MAX_PAUSE.min(waited / 8) };
        loop {
            serve_peers();
            if self.window.node.is_crowded {
                thread::yield_now();
            }
            if now.elapsed() >= pause {
                break;
            }
        }
        if waited > WRITERS_FIRST {
            deaths::search(job::get(), began);
            job::get().domain.with(|access| self.check_holders(access, word))?;
        }
        Ok(waited)
    }

    /// Fails if a member has died. Readers have no names, so of those only the neighbours are watched, and
    /// the others are left to [`deaths`].
    fn check_holders(&mut self, access: &mut Access<'_>, word: u64) -> Result<(), Error> {
        let Window { members, messages, rank, .. } = self.window;
        let writer = ((word / WRITER) as usize).checked_sub(1).and_then(|rank| members.get(rank));
        access.sink().lock_holder = writer.map(|writer| messages.peers[writer.rank]);
        let all_once = if self.watched.is_empty() { &members[..] } else { &[] };
        let neighbours = all_once.iter().filter(|member| member.local.is_some());
        for member in neighbours.chain(writer).chain([self.target]).filter(|member| member.rank != *rank) {
            let peer = messages.peers[member.rank];
            if !self.watched.contains(&peer) {
                access.watch(peer)?;
                self.watched.push(peer);
            }
        }
        access.sink().lost_among(&messages.peers).map_or(Ok(()), Err)
    }

    fn read(&self) -> Result<u64, Error> {
        self.target.control().map_or_else(|| self.add(0), |control| Ok(control.lock.0.load(Acquire)))
    }

    /// Gives the earlier word.
    fn add(&self, change: u64) -> Result<u64, Error> {
        match self.target.control() {
            Some(control) => Ok(control.lock.0.fetch_add(change, SeqCst)),
            None => self.fetch((AtomicOp::Sum, change, 0)),
        }
    }

    /// Gives the earlier word.
    fn swap_if_equal(&self, expected: u64, new: u64) -> Result<u64, Error> {
        let Some(control) = self.target.control() else { return self.fetch((AtomicOp::SwapIfEq, new, expected)) };
        // Looking first leaves the cache line shared while the lock is held.
        let swap = |word| (word == expected).then_some(new);
        let (Ok(word) | Err(word)) = control.lock.0.fetch_update(SeqCst, Acquire, swap);
        Ok(word)
    }

    fn fetch(&self, atomic: (AtomicOp, u64, u64)) -> Result<u64, Error> {
        let mut word = 0u64;
        let into = (&raw mut word).cast();
        let id = job::get().domain.with(|access| access.sink().take(Handle::default(), 1, Receives::Nothing));
        let posted = until_accepted(|access| {
            // SAFETY: the word is left alone until the request has ended.
            let result = unsafe { Buffer::new(into, size_of::<u64>()) };
            self.window.request_atomic(access, self.target, atomic, Some(result), id)
        });
        if posted.is_err() {
            job::get().domain.with(|access| access.sink().sent(id, Ok(())));
        }
        finish(id).and(posted).map(|()| word)
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if !self.watched.is_empty() {
            job::get().domain.with(|access| self.watched.iter().for_each(|&peer| access.unwatch(peer)));
        }
    }
}
