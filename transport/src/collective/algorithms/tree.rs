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
    fn mine(writer: &Writer<'_>, root: usize) -> Self {
        Self { root, size: writer.size, place: 0, end: 0 }.at(writer.behind(root))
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
    fn bundle(self, writer: &mut Writer<'_>, len: usize) -> impl Fn(usize, usize) -> Span + Copy + use<> {
        writer.require_exact_lengths();
        let all = writer.scratch((self.end - self.place) * len);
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

pub(super) fn broadcast(writer: &mut Writer<'_>, root: usize, buffer: Span) {
    scatter_in_place(writer, root, |_, _| buffer);
}

/// Hands each subtree the span for its places.
pub(super) fn scatter_in_place(writer: &mut Writer<'_>, root: usize, span: impl Fn(usize, usize) -> Span) {
    let node = Node::mine(writer, root);
    if let Some(parent) = node.parent() {
        writer.receive(parent, span(node.place, node.end));
        writer.wait();
    }
    node.children().rev().for_each(|child| writer.send(child.member(), span(child.place, child.end)));
    writer.wait();
}

/// Every block has `len` bytes.
pub(super) fn scatter(writer: &mut Writer<'_>, root: usize, block: impl Fn(usize) -> Span, len: usize, output: Span) {
    let node = Node::mine(writer, root);
    let bundle = node.bundle(writer, len);
    // In place, the root's output is part of an input that may be read-only.
    let own = if writer.me == root { block(root) } else { bundle(node.place, node.place + 1) };
    if writer.me == root {
        writer.copy_all(node.by_member(bundle, block).map(|(bundled, block)| (block, bundled)));
    }
    scatter_in_place(writer, root, bundle);
    writer.copy(own, output);
}

/// Every member's input is as long as this one's.
pub(super) fn gather(writer: &mut Writer<'_>, root: usize, input: Span, block: impl Fn(usize) -> Span) {
    let node = Node::mine(writer, root);
    let bundle = node.bundle(writer, input.len);
    writer.copy(input, bundle(node.place, node.place + 1));
    node.children().for_each(|child| writer.receive(child.member(), bundle(child.place, child.end)));
    writer.wait();
    match node.parent() {
        Some(parent) => writer.send(parent, bundle(node.place, node.end)),
        None => writer.copy_all(node.by_member(bundle, block)),
    }
}

/// Only a tree from member 0 keeps the operands in rank order.
pub(super) fn reduce(writer: &mut Writer<'_>, root: usize, operands: &Operands) {
    let top = if operands.operator.is_commutative() { root } else { 0 };
    let (node, (mut sum, output)) = (Node::mine(writer, top), operands.spans());
    if node.children().next().is_some() {
        let (theirs, ours) =
            (writer.scratch(sum.len), if writer.me == root { output } else { writer.scratch(sum.len) });
        for child in node.children() {
            writer.receive(child.member(), theirs);
            writer.wait();
            writer.combine(sum, theirs, ours);
            sum = ours;
        }
    }
    match node.parent() {
        Some(parent) => writer.send(parent, sum),
        None if writer.me == root => writer.copy(sum, output),
        None => writer.send(root, sum),
    }
    if writer.me == root && top != root {
        writer.wait();
        writer.receive(top, output);
    }
}
