//! Binomial trees.

use super::powers_below;
use crate::collective::Operands;
use crate::collective::memory::Span;
use crate::collective::schedule::Writer;

/// A member in a tree. Places count from the root, and a subtree is a run of places that begins with its own root.
#[derive(Clone, Copy)]
struct Node {
    root: usize,
    size: usize,
    place: usize,
    /// Of its subtree.
    end: usize,
}

impl Node {
    fn mine(plan: &Writer<'_>, root: usize) -> Self {
        Self { root, size: plan.size, place: 0, end: 0 }.at(plan.behind(root))
    }

    fn at(self, place: usize) -> Self {
        let end = if place == 0 { self.size } else { self.size.min(place + (1 << place.trailing_zeros())) };
        Self { place, end, ..self }
    }

    fn member(self) -> usize {
        (self.root + self.place) % self.size
    }

    fn parent(self) -> Option<usize> {
        (self.place > 0).then(|| self.at(self.place & (self.place - 1)).member())
    }

    /// Nearest, and smallest, first.
    fn children(self) -> impl DoubleEndedIterator<Item = Self> {
        powers_below(self.end - self.place).map(move |distance| self.at(self.place + distance))
    }

    /// Room for a block of `len` bytes for each place of its subtree, as a function of a first place and an end.
    fn bundle(self, plan: &mut Writer<'_>, len: usize) -> impl Fn(usize, usize) -> Span + Copy + use<> {
        let all = plan.scratch((self.end - self.place) * len);
        move |first, end| all.part((first - self.place) * len, (end - first) * len)
    }

    /// Pairs each block of the root's bundle with the same member's `block` of the caller's.
    fn by_member(
        self,
        bundle: impl Fn(usize, usize) -> Span,
        block: impl Fn(usize) -> Span,
    ) -> impl Iterator<Item = (Span, Span)> {
        (0..self.size).map(move |place| (bundle(place, place + 1), block(self.at(place).member())))
    }
}

pub(super) fn broadcast(plan: &mut Writer<'_>, root: usize, buffer: Span) {
    scatter_in_place(plan, root, |_, _| buffer);
}

/// Hands each subtree the span for its places.
pub(super) fn scatter_in_place(plan: &mut Writer<'_>, root: usize, span: impl Fn(usize, usize) -> Span) {
    let node = Node::mine(plan, root);
    if let Some(parent) = node.parent() {
        plan.receive(parent, span(node.place, node.end));
        plan.wait();
    }
    node.children().rev().for_each(|child| plan.send(child.member(), span(child.place, child.end)));
    plan.wait();
}

/// Every block has `len` bytes.
pub(super) fn scatter(plan: &mut Writer<'_>, root: usize, block: impl Fn(usize) -> Span, len: usize, output: Span) {
    let node = Node::mine(plan, root);
    let bundle = node.bundle(plan, len);
    // In place, the root's output is part of an input that may be read-only.
    let own = if plan.me == root { block(root) } else { bundle(node.place, node.place + 1) };
    if plan.me == root {
        plan.copy_all(node.by_member(bundle, block).map(|(bundled, block)| (block, bundled)));
    }
    scatter_in_place(plan, root, bundle);
    plan.copy(own, output);
}

/// Every member's input is as long as this one's.
pub(super) fn gather(plan: &mut Writer<'_>, root: usize, input: Span, block: impl Fn(usize) -> Span) {
    let node = Node::mine(plan, root);
    let bundle = node.bundle(plan, input.len);
    plan.copy(input, bundle(node.place, node.place + 1));
    node.children().for_each(|child| plan.receive(child.member(), bundle(child.place, child.end)));
    plan.wait();
    match node.parent() {
        Some(parent) => plan.send(parent, bundle(node.place, node.end)),
        None => plan.copy_all(node.by_member(bundle, block)),
    }
}

/// Only a tree from member 0 keeps the operands in rank order.
pub(super) fn reduce(plan: &mut Writer<'_>, root: usize, operands: &Operands) {
    let top = if operands.operator.is_commutative() { root } else { 0 };
    let (node, (mut sum, output)) = (Node::mine(plan, top), operands.spans());
    if node.children().next().is_some() {
        let (theirs, ours) = (plan.scratch(sum.len), if plan.me == root { output } else { plan.scratch(sum.len) });
        for child in node.children() {
            plan.receive(child.member(), theirs);
            plan.wait();
            plan.combine(sum, theirs, ours);
            sum = ours;
        }
    }
    match node.parent() {
        Some(parent) => plan.send(parent, sum),
        None if plan.me == root => plan.copy(sum, output),
        None => plan.send(root, sum),
    }
    if plan.me == root && top != root {
        plan.wait();
        plan.receive(top, output);
    }
}
