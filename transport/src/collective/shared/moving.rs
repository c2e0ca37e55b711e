//! The collectives of a segment that only move bytes. Each byte is copied in once, and out by whoever wants it.

use super::Stopped;
use super::session::{Cut, Session, Turn};
use crate::collective::Blocks;
use crate::collective::call::Span;

impl Session<'_> {
    #[inline(always)]
    pub(super) fn barrier(&mut self) -> Result<(), Stopped> {
        self.pipeline::<1>(Cut { piece: 0, rounds: 1 }, |this, _, turn| {
            this.claim(turn.round)?;
            this.publish(turn.round);
            this.await_posts(turn.round)
        })
    }

    /// The longest block of any member, once all are known to expect the lengths that they are sent. Each member's
    /// `balance` is a sum over the blocks that it sends, less the same over those that it expects.
    pub(super) fn settle_lengths(&mut self, mine: usize, balance: u64) -> Result<usize, Stopped> {
        type Entry = (usize, u64);
        let entry = |this: &Self, round, member| this.board.post(round, member, size_of::<Entry>()).cast::<Entry>();
        let (mut longest, mut total) = (mine, balance);
        self.pipeline::<1>(Cut { piece: 0, rounds: 1 }, |this, _, Turn { round, .. }| {
            this.claim(round)?;
            // SAFETY: a cell is aligned, and this one is claimed.
            unsafe { entry(this, round, this.me()).write((mine, balance)) };
            this.publish(round);
            this.await_posts(round)?;
            // SAFETY: the cells are published.
            for (len, balance) in this.others().map(|member| unsafe { entry(this, round, member).read() }) {
                (longest, total) = (longest.max(len), total.wrapping_add(balance));
            }
            Ok(())
        })?;
        if total != 0 {
            self.mismatch(self.me(), "it or another member expects a block of another length than it is sent")?;
        }
        Ok(longest)
    }

    #[inline(never)]
    pub(super) fn broadcast(&mut self, root: usize, buffer: Span) -> Result<(), Stopped> {
        let cut = self.cut(buffer.len, || self.board.slot_len(), 1);
        self.pipeline::<1>(cut, |this, _, turn| {
            let post = this.board.sole_post(turn.round, root, cut.piece);
            if this.me() == root {
                this.claim(turn.round)?;
                this.put(turn.of(buffer), post);
                this.publish(turn.round);
            } else {
                this.await_post(turn.round, root)?;
                this.get(post, turn.of(buffer));
            }
            Ok(())
        })
    }

    #[inline(never)]
    pub(super) fn scatter(
        &mut self,
        root: usize,
        (input, blocks): (*const u8, Blocks<'_>),
        output: Span,
        longest: usize,
    ) -> Result<(), Stopped> {
        let cut = self.cut(longest, || self.board.geometry.lane, 1);
        self.pipeline::<1>(cut, |this, _, turn| {
            let post = this.board.sole_post(turn.round, root, cut.piece * this.size());
            if this.me() == root {
                this.post_for_each(turn, post, cut, |member| (member != root).then(|| blocks.of(input, member)))?;
                this.get(turn.of(blocks.of(input, root)).start, turn.of(output));
            } else {
                this.await_post(turn.round, root)?;
                this.get(post.wrapping_add(this.me() * cut.piece), turn.of(output));
            }
            Ok(())
        })
    }

    /// A member has an `output` if it wants the blocks, and its own `is_wanted` if another does.
    #[inline(never)]
    pub(super) fn gather(
        &mut self,
        input: Span,
        output: Option<(*mut u8, Blocks<'_>)>,
        is_wanted: bool,
        longest: usize,
    ) -> Result<(), Stopped> {
        let (me, cut) = (self.me(), self.cut(longest, || self.board.geometry.lane, 1));
        self.pipeline::<2>(cut, |this, phase, turn| {
            if phase == 0 && is_wanted {
                this.post_whole(turn, cut, input)?;
            }
            match output {
                Some((output, blocks)) if phase == 0 => this.get(turn.of(input).start, turn.of(blocks.of(output, me))),
                Some(output) => this.collect(turn, (cut.piece, 0), output)?,
                None => {}
            }
            Ok(())
        })
    }

    #[inline(never)]
    pub(super) fn alltoall(
        &mut self,
        (input, sent): (*const u8, Blocks<'_>),
        (output, received): (*mut u8, Blocks<'_>),
        longest: usize,
    ) -> Result<(), Stopped> {
        let (me, cut) = (self.me(), self.cut(longest, || self.board.geometry.lane / self.size(), 1));
        let len = cut.piece * self.size();
        self.pipeline::<2>(cut, |this, phase, turn| {
            if phase == 1 {
                return this.collect(turn, (len, me * cut.piece), (output, received));
            }
            let post = this.board.post(turn.round, me, len);
            this.post_for_each(turn, post, cut, |member| (member != me).then(|| sent.of(input, member)))?;
            this.get(turn.of(sent.of(input, me)).start, turn.of(received.of(output, me)));
            Ok(())
        })
    }

    /// Posts a piece of one block.
    #[inline(always)]
    pub(super) fn post_whole(&mut self, turn: Turn, cut: Cut, block: Span) -> Result<(), Stopped> {
        self.claim(turn.round)?;
        self.put(turn.of(block), self.board.post(turn.round, self.me(), cut.piece));
        self.publish(turn.round);
        Ok(())
    }

    /// Posts a piece of each member's block, side by side.
    #[inline(always)]
    pub(super) fn post_for_each(
        &mut self,
        turn: Turn,
        post: *mut u8,
        cut: Cut,
        block: impl Fn(usize) -> Option<Span>,
    ) -> Result<(), Stopped> {
        self.claim(turn.round)?;
        for member in 0..self.size() {
            if let Some(block) = block(member) {
                self.put(turn.of(block), post.wrapping_add(member * cut.piece));
            }
        }
        self.publish(turn.round);
        Ok(())
    }

    /// Fills a piece of each other member's block from an offset in its post of `len` bytes.
    #[inline(always)]
    fn collect(
        &mut self,
        turn: Turn,
        (len, offset): (usize, usize),
        (output, blocks): (*mut u8, Blocks<'_>),
    ) -> Result<(), Stopped> {
        for member in self.others() {
            self.await_post(turn.round, member)?;
            self.get(self.board.post(turn.round, member, len).wrapping_add(offset), turn.of(blocks.of(output, member)));
        }
        Ok(())
    }
}
