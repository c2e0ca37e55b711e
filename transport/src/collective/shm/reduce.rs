//! The reductions that fold from the first member to the last, and so all give the same bits.

use super::post::Post;
use super::segment::LINE;
use super::stage::{Chunks, Others, Source, Stage};
use crate::collective::memory::{Scratch, Span};
use crate::collective::{Blocks, Operands};
use crate::reduce::Operator;

/// Up to so many bytes from all members together, folding them all costs less than waiting once more for the others.
const DIRECT: usize = 8 << 10;
const CROWDED_DIRECT: usize = 64 << 10;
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

/// Takes each chunk through some phases, each of which lags some chunks behind the one before.
struct Pipeline {
    phases: usize,
    chunks: usize,
    lag: usize,
    step: usize,
    phase: usize,
}

impl Iterator for Pipeline {
    /// A phase and a chunk.
    type Item = (usize, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        while self.step < self.chunks + (self.phases - 1) * self.lag {
            let (phase, chunk) = (self.phase, self.step.wrapping_sub(self.phase * self.lag));
            self.phase += 1;
            if self.phase == self.phases {
                self.phase = 0;
                self.step += 1;
            }
            if chunk < self.chunks {
                return Some((phase, chunk));
            }
        }
        None
    }
}

impl Stage<'_> {
    /// Whether each member that wants a result folds all the inputs itself. Two move as many bytes either way.
    #[inline(always)]
    pub(super) fn is_direct(&self, len: usize, root: Option<usize>) -> bool {
        self.size == 2
            || len * self.size <= if self.geometry().crowded { CROWDED_DIRECT } else { DIRECT }
            || (root.is_some() && len <= UNANSWERED)
    }

    /// Posts this member's input for `readers`, and folds the inputs of the first `folded` members into its output.
    pub(super) async fn fold_directly(
        &self,
        operands: &Operands,
        readers: Others,
        folded: usize,
        scratch: &mut Scratch,
    ) {
        let (chunks, (input, output)) = (self.cut_operands(operands), operands.spans());
        for (phase, index) in self.pipeline(2, chunks) {
            let own = chunks.of(input, index);
            if phase == 0 && readers.len() > 0 {
                self.post_chunk(index, readers, input.len, own).await;
            } else if phase == 1 && folded > 0 {
                let column = Column { operator: &operands.operator, index, offset: 0, own, block_len: input.len };
                self.fold(column, folded, chunks.of(output, index), scratch).await;
            }
        }
    }

    /// Each member folds one share of every chunk, and posts the result for `root`, or if there is none, for all.
    pub(super) async fn reduce_in_shares(&self, operands: &Operands, root: Option<usize>, scratch: &mut Scratch) {
        let (chunks, (input, output)) = (self.cut_operands(operands), operands.spans());
        let (shares, readers) = (self.shares(chunks, &operands.operator), self.root_or_all(root));
        let has_output = root.is_none_or(|root| root == self.me);
        for (phase, index) in self.pipeline(3, chunks) {
            let output = chunks.of(output, index);
            let column = self.own_column(operands, chunks, shares, index);
            match phase {
                0 => self.post_shares_of_others(chunks.of(input, index), column).await,
                1 if readers.len() == 0 => self.fold(column, self.size, shares.of(output, self.me), scratch).await,
                1 => {
                    let result = self.draft(self.name.label(column.index + 1), readers.into(), column.own.len).await;
                    self.fold(column, self.size, result.room, scratch).await;
                    if has_output {
                        self.copy(result.room, shares.of(output, self.me));
                    }
                    self.publish(result, self.header(input.len)).await;
                }
                _ if has_output => self.collect_shares(column, shares, 0, output).await,
                _ => {}
            }
        }
    }

    /// A chain takes a step for each member, but the least work in all, which is what counts if they take turns on cores.
    #[inline(always)]
    pub(super) fn scans_in_chain(&self) -> bool {
        self.geometry().crowded
    }

    /// Each member adds its input to the sum that the one before it has posted.
    pub(super) async fn scan_in_chain(&self, operands: &Operands, inclusive: bool) {
        let (me, chunks, (input, output)) = (self.me, self.cut_operands(operands), operands.spans());
        for index in 0..chunks.count {
            let (own, output) = (chunks.of(input, index), chunks.of(output, index));
            let before = match me {
                0 => None,
                _ => Some(self.read_exactly(me - 1, Source::ForAny(index), input.len).await),
            };
            let add = |room| self.add_to_chain(&operands.operator, before.as_ref(), (own, output), room, inclusive);
            if me + 1 == self.size {
                add(None);
            } else {
                let next = self.others(me + 1..me + 2).into();
                self.post(self.name.label(index), next, input.len, own.len, |room| add(Some(room))).await;
            }
        }
    }

    /// One member's step, from the sum `before` it. The last has no `room` in a post.
    #[inline(always)]
    pub(super) fn add_to_chain(
        &self,
        operator: &Operator,
        before: Option<&Post<'_>>,
        (own, output): (Span, Span),
        room: Option<Span>,
        inclusive: bool,
    ) {
        let before = before.map(|post| Span::new(post.data, own.len));
        let sum = room.or(inclusive.then_some(output));
        match (before, sum) {
            (Some(before), Some(sum)) => self.combine(operator, before, own, sum),
            (None, Some(sum)) => self.copy(own, sum),
            (_, None) => {}
        }
        if let Some(result) = if inclusive { sum } else { before } {
            self.copy(result, output);
        }
    }

    /// Each member posts every prefix of one share of every chunk. Its output is the fold of the first `folded`.
    pub(super) async fn scan_in_shares(&self, operands: &Operands, readers: Others, folded: usize) {
        let (input, output) = operands.spans();
        let (operator, size) = (&operands.operator, self.size);
        // A share is rounded up, and a post holds one for each member.
        let unit = share_unit(operator);
        let chunks = self.cut(input.len, || self.geometry().buffer_len / size / unit * unit * size, operator.size());
        let shares = self.shares(chunks, operator);
        self.expect_to_post(input.len);
        for (phase, index) in self.pipeline(3, chunks) {
            let output = chunks.of(output, index);
            let column = self.own_column(operands, chunks, shares, index);
            match phase {
                0 => self.post_shares_of_others(chunks.of(input, index), column).await,
                1 => {
                    let prefixes =
                        self.draft(self.name.label(column.index + 1), readers.into(), size * shares.len).await;
                    let room = prefixes.room;
                    let prefix = |member| shares.of(room, member).part(0, column.own.len);
                    for member in 0..size {
                        let (operand, _post) = self.operand(column, member).await;
                        match member.checked_sub(1) {
                            None => self.copy(operand, prefix(0)),
                            Some(last) => self.combine(operator, prefix(last), operand, prefix(member)),
                        }
                    }
                    if folded > 0 {
                        self.copy(prefix(folded - 1), shares.of(output, self.me));
                    }
                    self.publish(prefixes, self.header(input.len)).await;
                }
                _ if folded > 0 => self.collect_shares(column, shares, (folded - 1) * shares.len, output).await,
                _ => {}
            }
        }
    }

    /// A post has a chunk of every member's block, side by side.
    pub(super) async fn reduce_scatter(
        &self,
        input: *const u8,
        blocks: Blocks<'_>,
        output: *mut u8,
        operator: &Operator,
        scratch: &mut Scratch,
    ) {
        let (me, size, everyone, longest) = (self.me, self.size, self.everyone(), blocks.longest());
        let chunks = self.cut(longest, || self.geometry().buffer_len / size, operator.size());
        self.expect_to_post(longest * size);
        for (phase, index) in self.pipeline(2, chunks) {
            let chunk = |member| chunks.of(blocks.of(input, member), index);
            if phase == 0 {
                let fill = |room| everyone.iter().for_each(|reader| self.put(chunk(reader), chunks.of(room, reader)));
                self.post(self.name.label(index), everyone.into(), longest, size * chunks.len, fill).await;
                continue;
            }
            // In place, the output may overlap this member's block without being it.
            let overlaps = input == output && blocks.get(me).offset != 0;
            let own = if overlaps { self.save(chunk(me), scratch) } else { chunk(me) };
            let column = Column { operator, index, offset: me * chunks.len, own, block_len: longest };
            let result = chunks.of(Span::new(output, blocks.len_of(me)), index);
            self.fold(column, size, result, scratch).await;
        }
    }

    #[inline(always)]
    fn cut_operands(&self, operands: &Operands) -> Chunks {
        self.expect_to_post(operands.len);
        self.cut(operands.len, || self.geometry().buffer_len, operands.operator.size())
    }

    #[inline(always)]
    fn pipeline(&self, phases: usize, chunks: Chunks) -> Pipeline {
        Pipeline { phases, chunks: chunks.count, lag: self.lag(chunks.count), step: 0, phase: 0 }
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
    async fn post_shares_of_others(&self, chunk: Span, column: Column<'_>) {
        let after = column.offset + column.own.len;
        let fill = |room: Span| {
            self.put(chunk.part(0, column.offset), room);
            self.put(chunk.part(after, chunk.len), room.part(after, chunk.len));
        };
        self.post(self.name.label(column.index), self.everyone().into(), column.block_len, chunk.len, fill).await;
    }

    /// Fills the other members' shares of `output`, from `offset` in the posts of their results.
    async fn collect_shares(&self, column: Column<'_>, shares: Chunks, offset: usize, output: Span) {
        for writer in self.everyone().iter() {
            let post = self.read(writer, Source::ForAny(column.index + 1)).await;
            self.get(&post, offset, shares.of(output, writer));
        }
    }

    /// A copy of `chunk`, which lasts until the next.
    fn save(&self, chunk: Span, scratch: &mut Scratch) -> Span {
        let copy = scratch.span(chunk.len);
        self.copy(chunk, copy);
        copy
    }

    /// A member's operand, and the post that it lies in.
    #[inline(always)]
    async fn operand(&self, column: Column<'_>, member: usize) -> (Span, Option<Post<'_>>) {
        if member == self.me {
            return (column.own, None);
        }
        let post = self.read_exactly(member, Source::ForAny(column.index), column.block_len).await;
        (Span::new(post.data.wrapping_add(column.offset), column.own.len), Some(post))
    }

    /// Folds the operands of the first `count` members into `result`.
    async fn fold(&self, mut column: Column<'_>, count: usize, result: Span, scratch: &mut Scratch) {
        // In place, the first step overwrites the operand of any member but its own two.
        if self.me >= 2 && column.own.memory == result.memory {
            column.own = self.save(column.own, scratch);
        }
        let (mut sum, _first_post) = self.operand(column, 0).await;
        if count == 1 {
            self.copy(sum, result);
        }
        for member in 1..count {
            let (operand, _post) = self.operand(column, member).await;
            self.combine(column.operator, sum, operand, result);
            sum = result;
        }
    }
}

/// A share is whole elements, and whole cache lines if it can be.
pub(super) fn share_unit(operator: &Operator) -> usize {
    if LINE.is_multiple_of(operator.size()) { LINE } else { operator.size() }
}
