//! A long block that the kernel copies once, from its writer's own memory to its reader's.
//!
//! The writer *offers* the block's address in the pair's row, and the reader *pulls* it. A writer that would otherwise
//! only wait says so, and the reader may then ask it to write some or all of the block. A reader that cannot pull
//! refuses, and the block is posted after all.
//!
//! Both sides move the cell's tag through its [states](State) by compare-and-swap.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::{Duration, Instant};
use std::{io, thread};

use dapl_core::engine::cross_memory::{self, Span as Bytes};

use super::Host;
use super::awaited::Awaited;
use super::driver::Driver;
use super::name::{Label, State, Tag};
use super::post::Form;
use super::segment::{CellId, Geometry, INLINE, Process};
use super::stage::{Medium, Readers, Source, Stage};
use crate::collective::memory::Span;

/// The bytes of its cell that an offer takes.
pub(super) const LEN: usize = size_of::<Terms>();
const _: () = assert!(LEN <= INLINE);
const PAGE: usize = 4 << 10;
/// Too short for a process to die, be reaped, and have its id given to one that runs another program.
const TRUSTED_FOR: Duration = Duration::from_millis(1);

/// Below this, two copies cost less than a system call and the wait for its end.
#[inline(always)]
pub(super) fn shortest(geometry: &Geometry, is_one_way: bool) -> usize {
    // One way, the two copies are made at the same time. Members that take turns on cores wait long for an answer.
    if is_one_way || geometry.crowded { 64 << 10 } else { 16 << 10 }
}

/// The data of an offer's cell.
#[repr(C)]
struct Terms {
    source: AtomicU64,
    /// Not 0 if the writer has time to help.
    can_help: AtomicU64,
    /// From the reader, when it asks: where the block goes, and which of its bytes the writer is to copy.
    destination: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
}

/// How much of a block its reader would like the writer to copy.
#[derive(Clone, Copy)]
pub(super) enum Help {
    Half,
    All,
}

/// An offer's cell, as either side has it.
#[derive(Clone, Copy)]
struct Deal<'a> {
    host: &'a Host,
    cell: CellId,
    tag: Tag,
    /// The other side, as a member and as a place.
    member: usize,
    place: usize,
}

impl Deal<'_> {
    fn word(&self) -> &AtomicU64 {
        &self.host.segment.cell(self.cell).tag
    }

    fn terms(&self) -> &Terms {
        // SAFETY: they fit in the cell's data, which is aligned, and any bits are an atomic.
        unsafe { &*self.host.segment.cell(self.cell).data.get().cast() }
    }

    /// `None` once the cell has another post.
    fn state(&self) -> Option<State> {
        self.tag.state_in(self.word().load(Acquire))
    }

    /// False if the state was not `from`.
    fn change(&self, from: State, to: State) -> bool {
        let is_changed = self.word().compare_exchange(self.tag.with(from), self.tag.with(to), AcqRel, Acquire).is_ok();
        let writer = self.host.segment.status(self.cell.writer);
        if self.cell.writer == self.host.segment.me {
            writer.posted.wake()
        } else {
            writer.read.wake()
        }
        is_changed
    }

    async fn await_change(&self, state: State) {
        Driver::wait(|_| Awaited::Change { member: self.member, cell: self.cell, from: self.tag.with(state) }).await;
    }

    fn pid(&self) -> libc::pid_t {
        self.host.segment.status(self.place).process.pid.load(Relaxed) as libc::pid_t
    }

    /// False if the other side has gone, or its id names another process here, or the kernel keeps this one out of it.
    fn is_reachable(&self) -> bool {
        let (process, reach) = (&self.host.segment.status(self.place).process, &self.host.reach);
        let now = reach.epoch.elapsed().as_nanos() as u64;
        if now < reach.trusted_until[self.place].load(Relaxed) {
            return true;
        }
        let is_found =
            cross_memory::finds(self.pid(), process.key_address.load(Acquire) as usize, process.key.load(Relaxed));
        if is_found {
            reach.trusted_until[self.place].store(now + TRUSTED_FOR.as_nanos() as u64, Relaxed);
        }
        is_found
    }

    /// Fills `to` from `address` in the other side's memory.
    ///
    /// # Safety
    /// The span is plain bytes, and writable.
    unsafe fn read(&self, address: usize, to: Span) -> io::Result<()> {
        let (remote, local) = (Bytes::remote(address, to.len), Bytes::local(to.address(), to.len));
        // SAFETY: the caller vouches for the span.
        let outcome = unsafe { cross_memory::read(self.pid(), &mut [remote], &mut [local]) };
        if self.is_reachable() { outcome } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }
}

/// What a process knows of reaching the others' memory, and of their reaching its own.
pub(super) struct Reach {
    /// False once the kernel has kept a reader out.
    may_offer: AtomicBool,
    /// Shows another process that it has reached this one.
    key: u64,
    epoch: Instant,
    /// By place, until how many nanoseconds after the epoch its key need not be read again.
    trusted_until: Box<[AtomicU64]>,
}

impl Reach {
    pub fn new(places: usize) -> Self {
        let key = getrandom::u64();
        Self {
            may_offer: key.is_ok().into(),
            key: key.unwrap_or_default(),
            epoch: Instant::now(),
            trusted_until: (0..places).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Says how to reach this process. From now on this must stay where it is.
    pub fn show(&self, process: &Process) {
        process.pid.store(std::process::id().into(), Relaxed);
        process.key.store(self.key, Relaxed);
        process.key_address.store((&raw const self.key).expose_provenance() as u64, Release);
    }
}

/// The writer's side. Dropping it unanswered tells the reader that the block can no longer be trusted.
pub(super) struct Offer<'a> {
    deal: Deal<'a>,
    block: Span,
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        while let Some(state) = self.deal.state().filter(|state| *state != State::Read) {
            if self.deal.change(state, State::Withdrawn) {
                break;
            }
        }
    }
}

/// The reader's side. Dropping it makes sure that the writer no longer writes.
pub(super) struct Pull<'a> {
    deal: Deal<'a>,
    /// `None` if the offer is to be refused.
    block: Option<Span>,
    /// The bytes that the writer has been asked to copy: none, all, or one end.
    asked: Range<usize>,
}

impl Pull<'_> {
    pub fn has_asked(&self) -> bool {
        !self.asked.is_empty()
    }
}

impl Drop for Pull<'_> {
    fn drop(&mut self) {
        const PAUSE: Duration = Duration::from_micros(100);
        if self.has_asked() && !self.deal.change(State::Asked, State::Posted) {
            while self.deal.state() == Some(State::Writing) && self.deal.is_reachable() {
                thread::sleep(PAUSE);
            }
        }
    }
}

impl<'a> Stage<'a> {
    #[inline(always)]
    pub(super) fn can_offer(&self, block: Span, is_one_way: bool) -> bool {
        block.len >= shortest(self.geometry(), is_one_way)
            && block.is_plain()
            && self.site.host.reach.may_offer.load(Relaxed)
    }

    fn deal(&self, member: usize, cell: CellId, label: Label) -> Deal<'a> {
        Deal { host: &self.site.host, cell, tag: label.tag, member, place: self.site.place(member) }
    }

    /// `None` if its cell is not to be had.
    pub(super) async fn offer(&self, reader: usize, label: Label, block: Span, can_help: bool) -> Option<Offer<'a>> {
        let draft = self.draft(label, Readers::Only(reader), LEN).await;
        if let Medium::Message(_) = draft.medium {
            return None;
        }
        let deal = self.deal(reader, self.demand(label, Readers::Only(reader), LEN).cell, label);
        deal.terms().source.store(block.address().expose_provenance() as u64, Relaxed);
        deal.terms().can_help.store((can_help && !self.geometry().crowded).into(), Relaxed);
        self.publish(draft, self.header(block.len).with(Form::Offer)).await;
        Some(Offer { deal, block })
    }

    /// Waits for the answer, and helps if it is asked. False if the offer is refused.
    pub(super) async fn finish_offer(&self, offer: Offer<'_>) -> bool {
        let deal = offer.deal;
        loop {
            match deal.state() {
                Some(state @ (State::Posted | State::Written)) => deal.await_change(state).await,
                Some(State::Asked) if deal.change(State::Asked, State::Writing) => {
                    let is_written = help(&offer);
                    deal.change(State::Writing, if is_written { State::Written } else { State::Posted });
                }
                Some(State::Asked) => {}
                Some(state @ (State::Refused | State::Forbidden)) => {
                    self.site.host.reach.may_offer.fetch_and(state == State::Refused, Relaxed);
                    deal.change(state, State::Read);
                    return false;
                }
                _ => {
                    self.bytes_posted.set(self.bytes_posted.get() + offer.block.len as u64);
                    return true;
                }
            }
        }
    }

    /// Takes up an offer that has been read, for a `block` that is no longer than the one offered.
    pub(super) async fn pull(&self, writer: usize, label: Label, block: Option<Span>, help: Help) -> Pull<'a> {
        let deal = self.deal(writer, self.locate(writer, Source::ForMe(label)).0, label);
        let mut pull = Pull { deal, block: block.filter(|block| block.is_plain()), asked: 0..0 };
        let (Some(block), terms) = (pull.block, deal.terms()) else { return pull };
        // A writer that is stopped in the middle would hold the call past its deadline.
        if terms.can_help.load(Relaxed) == 0 || Driver::ask(|driver| driver.has_deadline).await {
            return pull;
        }
        // Each of the two copies the same end whichever way a block goes, and may still have that in its cache.
        let middle = block.len / 2 / PAGE * PAGE;
        let asked = match help {
            Help::All => 0..block.len,
            Help::Half if writer < self.me => 0..middle,
            Help::Half => middle..block.len,
        };
        terms.destination.store(block.address().expose_provenance() as u64, Relaxed);
        terms.start.store(asked.start as u64, Relaxed);
        terms.end.store(asked.end as u64, Relaxed);
        if !asked.is_empty() && deal.change(State::Posted, State::Asked) {
            pull.asked = asked;
        }
        pull
    }

    /// Copies all that the writer does not, and answers. False if that was a refusal.
    pub(super) async fn finish_pull(&self, mut pull: Pull<'_>) -> bool {
        let (deal, asked) = (pull.deal, pull.asked.clone());
        let source = deal.terms().source.load(Relaxed) as usize;
        let read = |block: Span, part: Range<usize>| {
            // SAFETY: it is a part of a plain block of this stage's, which the writer is not copying.
            let read = || unsafe { deal.read(source + part.start, block.part(part.start, part.len())) };
            if part.is_empty() { Ok(()) } else { read() }
        };
        let (mut state, mut answer) = (State::Posted, State::Refused);
        if let Some(block) = pull.block {
            let mut outcome = read(block, if asked.start == 0 { asked.end..block.len } else { 0..asked.start });
            if !asked.is_empty() && !deal.change(State::Asked, State::Posted) {
                deal.await_change(State::Writing).await;
                state = deal.state().filter(|state| *state == State::Written).unwrap_or(State::Posted);
            }
            pull.asked = 0..0;
            if state == State::Posted {
                outcome = outcome.and_then(|()| read(block, asked));
            }
            answer = match outcome {
                Ok(()) => State::Read,
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => State::Refused,
                Err(_) => State::Forbidden,
            };
        }
        // If the offer still stands after the copy, the block was the writer's throughout.
        fence(SeqCst);
        if !deal.change(state, answer) {
            // The writer's call has failed, as this one's will once it has learned why.
            deal.await_change(State::Withdrawn).await;
        }
        answer == State::Read
    }
}

/// Copies what the reader has asked for. False if that was not possible.
fn help(offer: &Offer<'_>) -> bool {
    let (terms, reader) = (offer.deal.terms(), offer.deal);
    let [destination, start, end] =
        [&terms.destination, &terms.start, &terms.end].map(|word| word.load(Relaxed) as usize);
    let part = offer.block.part(start, end.saturating_sub(start));
    let mut remote = [Bytes::remote(destination.wrapping_add(start), part.len)];
    let mut local = [Bytes::local(part.address(), part.len)];
    // SAFETY: the part lies in the block, and the reader leaves its own alone while the state is `Writing`.
    reader.is_reachable() && unsafe { cross_memory::write(reader.pid(), &mut remote, &mut local) }.is_ok()
}
