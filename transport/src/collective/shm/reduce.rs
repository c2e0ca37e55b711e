//! The reductions of a segment. All of them fold from the first member to the last, so they give the same bits.

use super::post::{Chunks, Others, Post, Stage};
use super::segment::LINE;
use crate::collective::caller::Stopped;
use crate::collective::memory::Span;
use crate::collective::{Blocks, Operands};
use crate::reduce::Operator;

/// Up to so many bytes from all members together, folding them all costs less than waiting once more for the others.
pub(super) const DIRECT: usize = 8 << 10;
const CROWDED_DIRECT: usize = 64 << 10;
/// Two members move as many bytes either way. Beyond their caches they still gain by folding only half each.
const PAIR_DIRECT: usize = 512 << 10;
/// Up to so many bytes from each, members leave a reduce without waiting for its root, as they would a short send.
const UNANSWERED: usize = 8 << 10;

/// Where a fold finds its operands: at `offset` in each member's post `index`, and for this member in `own`.
#[derive(Clone, Copy)]
struct Column<'o> {
    operator: &'o Operator,
    index: usize,
    offset: usize,
    own: Span,
    /// What each post must say of its block's length.
    block_len: usize,
}

impl<'a> Stage<'a, '_, '_> {
    /// To `root`, or if there is none, to everyone.
    #[inline(always)]
    pub(super) fn reduce(&mut self, operands: &Operands, root: Option<usize>) -> Result<(), Stopped> {
        let has_output = root.is_none_or(|root| root == self.me);
        if self.is_direct(operands) || (root.is_some() && (operands.len <= UNANSWERED || self.size == 2)) {
            self.fold_directly(operands, &self.root_or_all(root), if has_output { self.size } else { 0 })
        } else {
            self.reduce_in_shares(operands, &self.root_or_all(root), has_output)
        }
    }

    pub(super) fn scan(&mut self, operands: &Operands, inclusive: bool) -> Result<(), Stopped> {
        let folded = self.me + usize::from(inclusive);
        if self.is_direct(operands) || self.size == 2 {
            self.fold_directly(operands, &self.others(self.me..self.size), folded)
        } else {
            self.scan_in_shares(operands, &self.others(usize::from(!inclusive)..self.size), folded)
        }
    }

    #[inline(always)]
    fn is_direct(&self, operands: &Operands) -> bool {
        (self.size == 2 && operands.len <= PAIR_DIRECT)
            || operands.len * self.size <= if self.geometry().crowded { CROWDED_DIRECT } else { DIRECT }
    }

    #[inline(always)]
    fn cut_operands(&self, operands: &Operands) -> Chunks {
        self.cut(operands.len, || self.geometry().buffer_len, operands.operator.size())
    }

    /// Posts this member's input for `readers`, and folds the inputs of the first `folded` members into its output.
    #[inline(never)]
    fn fold_directly(&mut self, operands: &Operands, readers: &Others, folded: usize) -> Result<(), Stopped> {
        let (chunks, (input, output)) = (self.cut_operands(operands), operands.spans());
        self.pipeline::<2>(chunks, |stage, phase, index| {
            let own = chunks.of(input, index);
            match phase {
                0 if readers.len() > 0 => stage.post_chunk(index, readers, input.len, own),
                1 if folded > 0 => {
                    let column = Column { operator: &operands.operator, index, offset: 0, own, block_len: input.len };
                    stage.fold(column, folded, chunks.of(output, index))
                }
                _ => Ok(()),
            }
        })
    }

    /// Each member folds one share of every chunk, and posts the result for `readers`.
    #[inline(never)]
    fn reduce_in_shares(&mut self, operands: &Operands, readers: &Others, has_output: bool) -> Result<(), Stopped> {
        let (chunks, (input, output)) = (self.cut_operands(operands), operands.spans());
        let shares = self.shares(chunks, &operands.operator);
        self.pipeline::<3>(chunks, |stage, phase, index| {
            let output = chunks.of(output, index);
            let column = stage.own_column(operands, chunks, shares, index);
            match phase {
                0 => stage.post_shares_of_others(chunks.of(input, index), column),
                1 if readers.len() == 0 => stage.fold(column, stage.size, shares.of(output, stage.me)),
                1 => stage.post(column.index + 1, readers, input.len, column.own.len, |stage, result| {
                    stage.fold(column, stage.size, result)?;
                    if has_output {
                        stage.copy(result, shares.of(output, stage.me));
                    }
                    Ok(())
                }),
                _ if has_output => stage.collect_shares(column, shares, 0, output),
                _ => Ok(()),
            }
        })
    }

    /// Each member posts every prefix of one share of every chunk. Its output is the fold of the first `folded`.
    #[inline(never)]
    fn scan_in_shares(&mut self, operands: &Operands, readers: &Others, folded: usize) -> Result<(), Stopped> {
        let (input, output) = operands.spans();
        let (operator, size) = (&operands.operator, self.size);
        // A share is rounded up, and a post holds one for each member.
        let unit = share_unit(operator);
        let chunks = self.cut(input.len, || self.geometry().buffer_len / size / unit * unit * size, operator.size());
        let shares = self.shares(chunks, operator);
        self.pipeline::<3>(chunks, |stage, phase, index| {
            let output = chunks.of(output, index);
            let column = stage.own_column(operands, chunks, shares, index);
            match phase {
                0 => stage.post_shares_of_others(chunks.of(input, index), column),
                1 => stage.post(column.index + 1, readers, input.len, size * shares.len, |stage, room| {
                    let prefix = |member| shares.of(room, member).part(0, column.own.len);
                    for member in 0..size {
                        let (operand, _post) = stage.operand(column, member)?;
                        match member.checked_sub(1) {
                            None => stage.copy(operand, prefix(0)),
                            Some(last) => stage.combine(operator, prefix(last), operand, prefix(member)),
                        }
                    }
                    if folded > 0 {
                        stage.copy(prefix(folded - 1), shares.of(output, stage.me));
                    }
                    Ok(())
                }),
                _ if folded > 0 => stage.collect_shares(column, shares, (folded - 1) * shares.len, output),
                _ => Ok(()),
            }
        })
    }

    /// A post has a chunk of every member's block, side by side.
    #[inline(never)]
    pub(super) fn reduce_scatter(
        &mut self,
        input: *const u8,
        blocks: Blocks<'_>,
        output: *mut u8,
        operator: &Operator,
    ) -> Result<(), Stopped> {
        let (me, size, everyone, longest) = (self.me, self.size, self.root_or_all(None), blocks.longest());
        let chunks = self.cut(longest, || self.geometry().buffer_len / size, operator.size());
        self.pipeline::<2>(chunks, |stage, phase, index| {
            let chunk = |member| chunks.of(blocks.of(input, member), index);
            if phase == 0 {
                return stage.post(index, &everyone, longest, size * chunks.len, |stage, room| {
                    everyone.iter().for_each(|reader| stage.put(chunk(reader), chunks.of(room, reader)));
                    Ok(())
                });
            }
            // In place, the output may overlap this member's block without being it.
            let own = if input == output && blocks.get(me).offset != 0 { stage.save(chunk(me)) } else { chunk(me) };
            let column = Column { operator, index, offset: me * chunks.len, own, block_len: longest };
            stage.fold(column, size, chunks.of(Span::new(output, blocks.len_of(me)), index))
        })
    }

    /// Takes each chunk through `PHASES` phases, each of which lags some chunks behind the one before.
    #[inline(always)]
    fn pipeline<const PHASES: usize>(
        &mut self,
        chunks: Chunks,
        mut run: impl FnMut(&mut Self, usize, usize) -> Result<(), Stopped>,
    ) -> Result<(), Stopped> {
        let lag = self.lag(chunks.count);
        for step in 0..chunks.count + (PHASES - 1) * lag {
            for phase in 0..PHASES {
                if let Some(index) = step.checked_sub(phase * lag).filter(|index| *index < chunks.count) {
                    run(self, phase, index)?;
                }
            }
        }
        Ok(())
    }

    /// Cuts a chunk into a share for each member.
    fn shares(&self, chunks: Chunks, operator: &Operator) -> Chunks {
        Chunks { len: chunks.len.div_ceil(self.size).next_multiple_of(share_unit(operator)), count: self.size }
    }

    /// This member's share of chunk `index`. A chunk takes two posts: its input, and then its result.
    fn own_column<'o>(&self, operands: &'o Operands, chunks: Chunks, shares: Chunks, index: usize) -> Column<'o> {
        let own = shares.of(chunks.of(operands.spans().0, index), self.me);
        let offset = self.me * shares.len;
        Column { operator: &operands.operator, index: 2 * index, offset, own, block_len: operands.len }
    }

    /// Posts a chunk of the input, with a hole for this member's own share.
    fn post_shares_of_others(&mut self, chunk: Span, column: Column<'_>) -> Result<(), Stopped> {
        let after = column.offset + column.own.len;
        self.post(column.index, &self.root_or_all(None), column.block_len, chunk.len, |stage, room| {
            stage.put(chunk.part(0, column.offset), room);
            stage.put(chunk.part(after, chunk.len), room.part(after, chunk.len));
            Ok(())
        })
    }

    /// Fills the other members' shares of `output`, from `offset` in the posts of their results.
    fn collect_shares(
        &mut self,
        column: Column<'_>,
        shares: Chunks,
        offset: usize,
        output: Span,
    ) -> Result<(), Stopped> {
        for writer in self.root_or_all(None).iter() {
            let post = self.read(writer, column.index + 1)?;
            self.get(&post, offset, shares.of(output, writer));
        }
        Ok(())
    }

    /// A copy of `chunk`, which lasts until the next.
    fn save(&mut self, chunk: Span) -> Span {
        let copy = self.state.scratch.span(chunk.len);
        self.copy(chunk, copy);
        copy
    }

    /// A member's operand, and the post that it lies in.
    #[inline(always)]
    fn operand(&mut self, column: Column<'_>, member: usize) -> Result<(Span, Option<Post<'a>>), Stopped> {
        if member == self.me {
            return Ok((column.own, None));
        }
        let post = self.read(member, column.index)?;
        if post.block_len != column.block_len {
            return Err(self.caller.mismatch(self.team.rank_of(member), "it reduces another number of bytes"));
        }
        Ok((Span::new(post.data.wrapping_add(column.offset), column.own.len), Some(post)))
    }

    /// Folds the operands of the first `count` members into `result`.
    #[inline(always)]
    fn fold(&mut self, mut column: Column<'_>, count: usize, result: Span) -> Result<(), Stopped> {
        // In place, the first step overwrites the operand of any member but its own two.
        if self.me >= 2 && column.own.memory == result.memory {
            column.own = self.save(column.own);
        }
        let (mut sum, _first_post) = self.operand(column, 0)?;
        if count == 1 {
            self.copy(sum, result);
        }
        for member in 1..count {
            let (operand, _post) = self.operand(column, member)?;
            self.combine(column.operator, sum, operand, result);
            sum = result;
        }
        Ok(())
    }

    #[inline(always)]
    fn combine(&self, operator: &Operator, left: Span, right: Span, result: Span) {
        if result.len > 0 {
            // SAFETY: each is a chunk of the stage's buffers or of a post, cut to the same length, and the result is
            // one of the operands or apart from both.
            unsafe { operator.apply(result.address(), left.address(), right.address(), result.len) };
        }
    }
}

/// A share is whole elements, and whole cache lines if it can be.
fn share_unit(operator: &Operator) -> usize {
    if LINE.is_multiple_of(operator.size()) { LINE } else { operator.size() }
}
