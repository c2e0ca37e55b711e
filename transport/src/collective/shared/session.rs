//! The steps that the algorithms of a segment are made of: claim, publish, await and release.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use dapl_core::engine::SharedSegment;

use super::board::{Board, LINE};
use super::waiting::{Stopped, Vigil, check_verdict, wait};
use crate::collective::call::Span;

/// A stamp holds the round, and in so many low bits a hash of the call, by which members that disagree are noticed.
const SIGNATURE_BITS: u32 = 16;
/// A long block is cut in at least so many pieces, so that readers copy one while its writer copies the next.
/// Shorter pieces would use less of each lane, and so come round again sooner.
const PIECES: usize = 2;
const SHORTEST_PIECE: usize = 4 << 10;

/// One call on a board.
pub(crate) struct Session<'a> {
    pub(super) board: &'a mut Board,
    vigil: &'a mut dyn Vigil,
    signature: u64,
}

/// How the blocks of a call are cut: one piece of each goes in each round.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub piece: usize,
    pub rounds: usize,
}

/// One round of a call.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub round: u64,
    offset: usize,
    piece: usize,
}

impl Turn {
    /// This round's piece of a block.
    #[inline(always)]
    pub fn of(self, block: Span) -> Span {
        block.part(self.offset, self.piece)
    }
}

impl<'a> Session<'a> {
    #[inline(always)]
    pub fn new(board: &'a mut Board, vigil: &'a mut dyn Vigil) -> Self {
        Self { board, vigil, signature: 0 }
    }

    #[inline(always)]
    pub(super) fn me(&self) -> usize {
        self.board.me
    }

    #[inline(always)]
    pub(super) fn size(&self) -> usize {
        self.board.geometry.members
    }

    /// The other members, from the next one round, so that they do not all read the same one at once.
    #[inline(always)]
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let (me, size) = (self.me(), self.size());
        (me + 1..me + size).map(move |member| if member < size { member } else { member - size })
    }

    #[inline(always)]
    pub(super) fn sign(&mut self, kind: u64, root: usize, len: usize) -> &mut Self {
        let call = (len as u64) << 16 ^ (root as u64) << 4 ^ kind;
        self.signature = call.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SIGNATURE_BITS);
        self
    }

    /// Cuts blocks of up to `longest` bytes into pieces of at most `room`, and of whole `unit`s.
    #[inline(always)]
    pub(super) fn cut(&self, longest: usize, room: impl FnOnce() -> usize, unit: usize) -> Cut {
        if longest <= LINE {
            return Cut { piece: longest, rounds: 1 };
        }
        let mut piece = room();
        // Members that take turns on a core gain nothing by overlap.
        if !self.board.geometry.crowded {
            piece = piece.min((longest / PIECES).next_power_of_two().max(SHORTEST_PIECE).max(unit));
        }
        if longest <= piece {
            return Cut { piece: longest, rounds: 1 };
        }
        piece -= piece % if LINE.is_multiple_of(unit) { LINE } else { unit };
        Cut { piece, rounds: longest.div_ceil(piece) }
    }

    /// Takes each round of a call through `PHASES` phases, and then releases it. A phase lags some rounds behind the one
    /// before, so that it seldom waits.
    #[inline(always)]
    pub(super) fn pipeline<const PHASES: usize>(
        &mut self,
        cut: Cut,
        mut phase: impl FnMut(&mut Self, usize, Turn) -> Result<(), Stopped>,
    ) -> Result<(), Stopped> {
        let (first, geometry) = (self.board.round, self.board.geometry);
        let lag = if geometry.crowded { geometry.slots / (PHASES + 1) } else { 1 };
        let lag = lag.min(cut.rounds - 1);
        self.board.round += cut.rounds as u64;
        for step in 0..cut.rounds + (PHASES - 1) * lag {
            for number in 0..PHASES {
                let Some(index) = step.checked_sub(number * lag).filter(|index| *index < cut.rounds) else { continue };
                let round = first + index as u64;
                phase(self, number, Turn { round, offset: index * cut.piece, piece: cut.piece })?;
                if number == PHASES - 1 {
                    self.announce(&self.board.status(self.me()).released.0, round);
                }
            }
        }
        Ok(())
    }

    /// Waits until this member may write to a round's slot.
    #[inline(always)]
    pub(super) fn claim(&mut self, round: u64) -> Result<(), Stopped> {
        if round < self.board.free_before { Ok(()) } else { self.await_room(round) }
    }

    #[inline(never)]
    fn await_room(&mut self, round: u64) -> Result<(), Stopped> {
        let (slots, mut oldest) = (self.board.geometry.slots as u64, round);
        for member in 0..self.size() {
            oldest = oldest.min(self.await_word(member, |board| &board.status(member).released.0, round - slots)?);
        }
        self.board.free_before = oldest + slots + 1;
        Ok(())
    }

    /// Copies a piece into this member's post.
    #[inline(always)]
    pub(super) fn put(&mut self, piece: Span, place: *mut u8) {
        self.board.posted += piece.len as u64;
        self.get(piece.start, Span::new(place, piece.len));
    }

    /// Copies to `piece`, unless it is in place already.
    #[inline(always)]
    pub(super) fn get(&self, place: *const u8, piece: Span) {
        if place != piece.start {
            // SAFETY: each is a buffer of the running call, or within a post that the cut has made room for.
            unsafe { SharedSegment::copy(place, piece.start, piece.len) };
        }
    }

    #[inline(always)]
    pub(super) fn publish(&self, round: u64) {
        self.announce(self.board.stamp(round, self.me()), round << SIGNATURE_BITS | self.signature);
    }

    #[inline(always)]
    pub(super) fn announce(&self, word: &AtomicU64, value: u64) {
        word.store(value, Release);
        self.board.status(self.me()).chime.0.wake();
    }

    #[inline(always)]
    pub(super) fn await_post(&mut self, round: u64, member: usize) -> Result<(), Stopped> {
        let stamp = self.await_word(member, |board| board.stamp(round, member), round << SIGNATURE_BITS)?;
        if stamp == round << SIGNATURE_BITS | self.signature {
            return Ok(());
        }
        self.mismatch(member, "its collective, root or length is not this member's")
    }

    #[inline(always)]
    pub(super) fn await_posts(&mut self, round: u64) -> Result<(), Stopped> {
        self.others().try_for_each(|member| self.await_post(round, member))
    }

    #[cold]
    pub(super) fn mismatch(&mut self, member: usize, cause: &str) -> Result<(), Stopped> {
        self.vigil.blame_for_mismatch(member, cause);
        check_verdict(self.board, self.vigil).and(Err(Stopped))
    }

    /// Waits until a word that `member` writes has reached `least`, and returns it.
    #[inline(always)]
    pub(super) fn await_word(
        &mut self,
        member: usize,
        word: impl FnOnce(&Board) -> &AtomicU64,
        least: u64,
    ) -> Result<u64, Stopped> {
        let word = word(self.board);
        match word.load(Acquire) {
            value if value >= least => Ok(value),
            _ => wait(self.board, self.vigil, member, word, least),
        }
    }
}
