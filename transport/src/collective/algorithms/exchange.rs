//! Moving blocks: straight to where they belong, or by Bruck's algorithms in bundles.

use super::powers_below;
use crate::collective::memory::{Memory, Span};
use crate::collective::schedule::Writer;
use crate::collective::{Blocks, Transfer};

/// How many partners a pairwise exchange has at once.
const PARTNERS: usize = 8;

pub(super) fn gather(plan: &mut Writer<'_>, root: usize, input: Span, block: impl Fn(usize) -> Span) {
    if plan.me != root {
        return plan.send(root, input);
    }
    (1..plan.size).for_each(|distance| plan.receive(plan.ahead(distance), block(plan.ahead(distance))));
    plan.copy(input, block(root));
}

/// Even an empty block is sent, since programs often give the size of their buffer as what they receive.
pub(super) fn scatter(plan: &mut Writer<'_>, root: usize, block: impl Fn(usize) -> Span, output: Span) {
    if plan.me != root {
        return plan.receive_even_if_empty(root, output);
    }
    (1..plan.size).for_each(|distance| plan.send_even_if_empty(plan.ahead(distance), block(plan.ahead(distance))));
    plan.copy(block(root), output);
}

pub(super) fn pairwise(
    plan: &mut Writer<'_>,
    sent: impl Fn(usize) -> Span,
    received: impl Fn(usize) -> Span,
    in_place: bool,
) {
    let mut blocks: Vec<_> = (0..plan.size).map(&sent).collect();
    if in_place {
        blocks = packed(plan, blocks.iter().map(|block| block.len)).1;
        plan.copy_all(blocks.iter().enumerate().map(|(member, copy)| (sent(member), *copy)));
    }
    plan.copy(blocks[plan.me], received(plan.me));
    for distance in 1..plan.size {
        plan.receive(plan.behind(distance), received(plan.behind(distance)));
        plan.send(plan.ahead(distance), blocks[plan.ahead(distance)]);
        if distance % PARTNERS == 0 {
            plan.wait();
        }
    }
}

/// Even an empty block is sent, since its receiver may have room for more.
pub(super) fn listed(plan: &mut Writer<'_>, input: Memory, sends: &[Transfer], output: Memory, receives: &[Transfer]) {
    let span =
        |memory: Memory, transfer: &Transfer| Span::new(memory.offset(transfer.block.offset), transfer.block.len);
    let me = plan.me;
    for receive in receives.iter().filter(|receive| receive.member != me) {
        plan.receive_even_if_empty(receive.member, span(output, receive));
    }
    for send in sends.iter().filter(|send| send.member != me) {
        plan.send_even_if_empty(send.member, span(input, send));
    }
    for (send, receive) in Transfer::own_pairs(sends, receives, me) {
        plan.copy(span(input, send), span(output, receive));
    }
}

/// Each member collects the blocks from its own onwards, doubling their number at each step.
pub(super) fn bruck_allgather(plan: &mut Writer<'_>, block: impl Fn(usize) -> Span) {
    let blocks: Vec<_> = (0..plan.size).map(|distance| block(plan.ahead(distance))).collect();
    let (all, places) = packed(plan, blocks.iter().map(|block| block.len));
    let offset =
        |count: usize| places.get(count).map_or(all.len, |place| place.address().addr() - all.address().addr());
    let run = |first: usize, count: usize| all.part(offset(first), offset(first + count) - offset(first));
    plan.copy(blocks[0], places[0]);
    for distance in powers_below(plan.size) {
        let count = distance.min(plan.size - distance);
        plan.exchange((plan.behind(distance), run(0, count)), (plan.ahead(distance), run(distance, count)));
    }
    plan.copy_all(places.iter().copied().zip(blocks).skip(1));
}

/// A block travels by the binary digits of the distance that it has to go.
pub(super) fn bruck_alltoall(plan: &mut Writer<'_>, input: Memory, output: Memory, len: usize) {
    let (me, size) = (plan.me, plan.size);
    let at = |base: Memory, index: usize| Blocks::Equal(len).of(base, index);
    let [by_distance, outgoing, incoming] = [size, size / 2, size / 2].map(|count| plan.scratch(count * len).memory);
    plan.copy_all((0..size).map(|distance| (at(input, (me + distance) % size), at(by_distance, distance))));
    for digit in powers_below(size) {
        let moving =
            (0..size).filter(|distance| distance & digit != 0).map(|distance| at(by_distance, distance)).enumerate();
        let bundle = |base: Memory| Span::new(base, moving.clone().count() * len);
        plan.copy_all(moving.clone().map(|(index, block)| (block, at(outgoing, index))));
        plan.exchange((plan.ahead(digit), bundle(outgoing)), (plan.behind(digit), bundle(incoming)));
        plan.copy_all(moving.clone().map(|(index, block)| (at(incoming, index), block)));
    }
    plan.copy_all((0..size).map(|distance| (at(by_distance, distance), at(output, (me + size - distance) % size))));
}

/// Scratch memory for blocks of these lengths, one after another: all of it, and each block's place.
pub(super) fn packed(plan: &mut Writer<'_>, lens: impl Iterator<Item = usize> + Clone) -> (Span, Vec<Span>) {
    let (all, mut offset) = (plan.scratch(lens.clone().sum()), 0);
    let place = |len| {
        offset += len;
        all.part(offset - len, len)
    };
    (all, lens.map(place).collect())
}
