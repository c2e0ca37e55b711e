//! Rings, in which no byte crosses a link twice.

use crate::collective::memory::Span;
use crate::collective::schedule::Writer;

/// Each member starts with its own block. One that is `complete` has them all, and is sent none.
pub(super) fn allgather(writer: &mut Writer<'_>, complete: Option<usize>, block: impl Fn(usize) -> Span) {
    let (next, previous) = (writer.ahead(1), writer.behind(1));
    let needed = |by: usize, span| if complete == Some(by) { Span::EMPTY } else { span };
    for step in 1..writer.size {
        let (sent, received) = (block(writer.behind(step - 1)), block(writer.behind(step)));
        writer.exchange((next, needed(next, sent)), (previous, needed(writer.me, received)));
    }
}

/// Each block's sum starts just after its owner and goes once round, so the operator must be commutative.
pub(super) fn reduce_scatter(writer: &mut Writer<'_>, block: impl Fn(usize) -> Span, output: Span) {
    let longest = (0..writer.size).map(|member| block(member).len).max().unwrap_or(0);
    let sums = [writer.scratch(longest), writer.scratch(longest)];
    let mut sum = block(writer.behind(1));
    for step in 2..=writer.size {
        let own = block(writer.behind(step));
        let theirs = sums[step % 2].part(0, own.len);
        writer.exchange((writer.ahead(1), sum), (writer.behind(1), theirs));
        // In place, the output may overlap this member's block without being it.
        let distance = own.address().addr().abs_diff(output.address().addr());
        sum = if step == writer.size && !(1..own.len).contains(&distance) { output } else { theirs };
        writer.combine(theirs, own, sum);
    }
    writer.copy(sum, output);
}
