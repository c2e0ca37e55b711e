//! The reductions of a segment. All of them fold from the first member to the last, so they give the same bits.

use super::Stopped;
use super::board::LINE;
use super::session::{Cut, Session, Turn};
use crate::collective::call::Span;
use crate::collective::{Blocks, Operands};
use crate::reduce::Operator;

/// Up to so many bytes from all members together, folding them all costs less than waiting once more for the others.
const DIRECT: usize = 8 << 10;
const CROWDED_DIRECT: usize = 64 << 10;

impl Session<'_> {
    /// This member's output is the fold of the first `wanted` members: all, or none if there is another `root`.
    #[inline(always)]
    pub(super) fn reduce(&mut self, operands: &Operands, wanted: usize, root: Option<usize>) -> Result<(), Stopped> {
        if self.is_direct(operands) {
            self.fold_directly(operands, wanted, root != Some(self.me()))
        } else {
            self.fold_in_shares(operands, wanted > 0)
        }
    }

    /// This member's output is the fold of the first `wanted` members.
    #[inline(always)]
    pub(super) fn scan(&mut self, operands: &Operands, wanted: usize) -> Result<(), Stopped> {
        if self.is_direct(operands) {
            self.fold_directly(operands, wanted, self.me() + 1 < self.size())
        } else {
            self.scan_in_shares(operands, wanted)
        }
    }

    #[inline(always)]
    fn is_direct(&self, operands: &Operands) -> bool {
        self.size() == 2
            || operands.len * self.size() <= if self.board.geometry.crowded { CROWDED_DIRECT } else { DIRECT }
    }

    #[inline(always)]
    fn cut_operands(&self, operands: &Operands) -> Cut {
        self.cut(operands.len, || self.board.geometry.lane, operands.operator.size())
    }

    /// Everyone posts its input if that `is_wanted`, and folds the posts that it wants.
    #[inline(never)]
    fn fold_directly(&mut self, operands: &Operands, wanted: usize, is_wanted: bool) -> Result<(), Stopped> {
        let (me, cut, (input, output)) = (self.me(), self.cut_operands(operands), operands.spans());
        // In place, the first step of a fold overwrites the input of any member but its own two.
        let is_overwritten = input.start == output.start && me >= 2;
        self.pipeline::<2>(cut, |this, phase, turn| match phase {
            0 if is_wanted || is_overwritten => this.post_whole(turn, cut, input),
            1 if wanted > 0 => {
                let own = (!is_overwritten).then_some(turn.of(input));
                this.fold(&operands.operator, turn, (wanted, own), (cut.piece, 0), turn.of(output))
            }
            _ => Ok(()),
        })
    }

    /// Each member folds one share of every piece, and posts the result where its own input for that share would be.
    #[inline(never)]
    fn fold_in_shares(&mut self, operands: &Operands, is_reader: bool) -> Result<(), Stopped> {
        let (me, cut, (input, output)) = (self.me(), self.cut_operands(operands), operands.spans());
        let share = self.share_of(cut, &operands.operator);
        self.pipeline::<3>(cut, |this, phase, turn| {
            let (input, output) = (turn.of(input), turn.of(output));
            let posted = |this: &Self, member| Span::new(this.board.post(turn.round, member, cut.piece), input.len);
            let (post, start, end) = (posted(this, me), me * share, (me + 1) * share);
            match phase {
                0 => {
                    this.claim(turn.round)?;
                    this.put(input.part(0, start), post.start);
                    this.put(input.part(end, input.len), post.part(end, 0).start);
                    this.publish(turn.round);
                }
                1 => {
                    let (own, result) = (input.part(start, share), post.part(start, share));
                    this.fold(&operands.operator, turn, (this.size(), Some(own)), (cut.piece, start), result)?;
                    this.board.posted += result.len as u64;
                    this.announce(&this.board.status(me).reduced.0, turn.round);
                    if is_reader {
                        this.get(result.start, output.part(start, share));
                    }
                }
                _ => {
                    for member in this.others().filter(|_| is_reader) {
                        this.await_word(member, |board| &board.status(member).reduced.0, turn.round)?;
                        this.get(
                            posted(this, member).part(member * share, 0).start,
                            output.part(member * share, share),
                        );
                    }
                }
            }
            Ok(())
        })
    }

    /// Each member turns one share of every post into the fold of the posts so far.
    #[inline(never)]
    fn scan_in_shares(&mut self, operands: &Operands, wanted: usize) -> Result<(), Stopped> {
        let (me, cut, (input, output)) = (self.me(), self.cut_operands(operands), operands.spans());
        let share = self.share_of(cut, &operands.operator);
        self.pipeline::<3>(cut, |this, phase, turn| {
            let posted =
                |this: &Self, member| Span::new(this.board.post(turn.round, member, cut.piece), turn.of(input).len);
            match phase {
                0 => this.post_whole(turn, cut, input)?,
                1 => {
                    this.await_posts(turn.round)?;
                    for member in 1..this.size() {
                        let [before, own] =
                            [member - 1, member].map(|member| posted(this, member).part(me * share, share));
                        // SAFETY: this share of every post is this member's alone until it says that it has reduced.
                        unsafe { operands.operator.apply(own.start, before.start, own.start, own.len) };
                    }
                    this.announce(&this.board.status(me).reduced.0, turn.round);
                }
                _ if wanted == 0 => {}
                _ => {
                    for member in this.others() {
                        this.await_word(member, |board| &board.status(member).reduced.0, turn.round)?;
                    }
                    this.get(posted(this, wanted - 1).start, turn.of(output));
                }
            }
            Ok(())
        })
    }

    #[inline(never)]
    pub(super) fn reduce_scatter(
        &mut self,
        input: *const u8,
        blocks: Blocks<'_>,
        output: *mut u8,
        operator: &Operator,
    ) -> Result<(), Stopped> {
        let (me, size) = (self.me(), self.size());
        let cut = self.cut(blocks.longest(), || self.board.geometry.lane / size, operator.size());
        let (len, in_place, output) = (cut.piece * size, input == output, Span::new(output, blocks.len_of(me)));
        self.pipeline::<2>(cut, |this, phase, turn| {
            if phase == 1 {
                let own = (!in_place).then(|| turn.of(blocks.of(input, me)));
                return this.fold(operator, turn, (size, own), (len, me * cut.piece), turn.of(output));
            }
            let post = this.board.post(turn.round, me, len);
            this.post_for_each(turn, post, cut, |member| (member != me || in_place).then(|| blocks.of(input, member)))
        })
    }

    /// The bytes of a piece that one member looks after: whole elements, and whole lines if they can be.
    fn share_of(&self, cut: Cut, operator: &Operator) -> usize {
        let unit = if LINE.is_multiple_of(operator.size()) { LINE } else { operator.size() };
        cut.piece.div_ceil(self.size()).next_multiple_of(unit)
    }

    /// Folds what lies at an offset in the posts of the first `count` members, which are `len` bytes long. This member's
    /// operand may be its `own` memory instead.
    #[inline(always)]
    fn fold(
        &mut self,
        operator: &Operator,
        turn: Turn,
        (count, own): (usize, Option<Span>),
        (len, offset): (usize, usize),
        result: Span,
    ) -> Result<(), Stopped> {
        let mut sum = result.start.cast_const();
        for member in 0..count {
            if member != self.me() {
                self.await_post(turn.round, member)?;
            }
            let posted = self.board.post(turn.round, member, len).wrapping_add(offset);
            let operand = own.filter(|_| member == self.me()).map_or(posted, |own| own.start);
            if member == 0 {
                sum = operand;
            } else if result.len > 0 {
                // SAFETY: each is a buffer of the running call or within a post, and the result is an operand or apart.
                unsafe { operator.apply(result.start, sum, operand, result.len) };
                sum = result.start;
            }
        }
        self.get(sum, result);
        Ok(())
    }
}
