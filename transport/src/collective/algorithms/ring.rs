//! Rings, in which no byte crosses a link twice.

use crate::collective::memory::Span;
use crate::collective::schedule::Writer;

/// Each member starts with its own block. One that is `complete` has them all, and is sent none.
pub(super) fn allgather(plan: &mut Writer<'_>, complete: Option<usize>, block: impl Fn(usize) -> Span) {
    let (next, previous) = (plan.ahead(1), plan.behind(1));
    let needed = |by: usize, span| if complete == Some(by) { Span::EMPTY } else { span };
    for step in 1..plan.size {
        let (sent, received) = (block(plan.behind(step - 1)), block(plan.behind(step)));
        plan.exchange((next, needed(next, sent)), (previous, needed(plan.me, received)));
    }
}

/// Each block's sum starts just after its owner and goes once round, so the operator must be commutative.
pub(super) fn reduce_scatter(plan: &mut Writer<'_>, block: impl Fn(usize) -> Span, output: Span) {
    let longest = (0..plan.size).map(|member| block(member).len).max().unwrap_or(0);
    let sums = [plan.scratch(longest), plan.scratch(longest)];
    let mut sum = block(plan.behind(1));
    for step in 2..=plan.size {
        let own = block(plan.behind(step));
        let theirs = sums[step % 2].part(0, own.len);
        plan.exchange((plan.ahead(1), sum), (plan.behind(1), theirs));
        // In place, the output may overlap this member's block without being it.
        let distance = own.address().addr().abs_diff(output.address().addr());
        sum = if step == plan.size && !(1..own.len).contains(&distance) { output } else { theirs };
        plan.combine(theirs, own, sum);
    }
    plan.copy(sum, output);
}
