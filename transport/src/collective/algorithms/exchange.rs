//! Moving blocks: straight to where they belong, or by Bruck's algorithms in bundles.

use super::powers_below;
use crate::collective::memory::{Memory, Span};
use crate::collective::schedule::Writer;
use crate::collective::{Blocks, Transfer};

/// How many partners a pairwise exchange has at once.
const PARTNERS: usize = 8;
/// In place, it has one partner at a time if a block is longer than this.
const LONG_COPY: usize = 64 << 10;

pub(super) fn gather(writer: &mut Writer<'_>, root: usize, input: Span, block: impl Fn(usize) -> Span) {
    if writer.me != root {
        return writer.send(root, input);
    }
    (1..writer.size).for_each(|distance| writer.receive(writer.ahead(distance), block(writer.ahead(distance))));
    writer.copy(input, block(root));
}

pub(super) fn scatter(
    writer: &mut Writer<'_>,
    root: usize,
    block: impl Fn(usize) -> Span,
    output: Span,
    keeps_empty: bool,
) {
    let is_sent = |span: Span| span.len > 0 || keeps_empty;
    if writer.me != root {
        if is_sent(output) {
            writer.receive_even_if_empty(root, output);
        }
        return;
    }
    for distance in 1..writer.size {
        let member = writer.ahead(distance);
        if is_sent(block(member)) {
            writer.send_even_if_empty(member, block(member));
        }
    }
    writer.copy(block(root), output);
}

/// In each round the members pair up and swap blocks. In place, only the blocks being swapped need a copy.
pub(super) fn pairwise(
    writer: &mut Writer<'_>,
    sent: impl Fn(usize) -> Span,
    received: impl Fn(usize) -> Span,
    in_place: bool,
) {
    let (me, size) = (writer.me, writer.size);
    let partners = (0..size).map(|round| (round + size - me) % size).filter(|partner| *partner != me);
    let copy_len = partners.clone().filter(|_| in_place).map(|partner| sent(partner).len).max().unwrap_or(0);
    let at_once = if copy_len > LONG_COPY { 1 } else { PARTNERS };
    let copies = if in_place { writer.scratch(at_once * copy_len) } else { Span::EMPTY };
    let mut under_way = 0;
    for partner in partners.filter(|&partner| sent(partner).len > 0 || received(partner).len > 0) {
        if under_way == at_once {
            writer.wait();
            under_way = 0;
        }
        let mut block = sent(partner);
        if in_place {
            block = copies.part(under_way * copy_len, block.len);
            writer.copy(sent(partner), block);
        }
        writer.receive(partner, received(partner));
        writer.send(partner, block);
        under_way += 1;
    }
    writer.copy(sent(me), received(me));
}

/// Even an empty block is sent, since its receiver may have room for more.
pub(super) fn listed(
    writer: &mut Writer<'_>,
    input: Memory,
    sends: &[Transfer],
    output: Memory,
    receives: &[Transfer],
) {
    let me = writer.me;
    for receive in receives.iter().filter(|receive| receive.member != me) {
        writer.receive_even_if_empty(receive.member, receive.of(output));
    }
    for send in sends.iter().filter(|send| send.member != me) {
        writer.send_even_if_empty(send.member, send.of(input));
    }
    for (send, receive) in Transfer::own_pairs(sends, receives, me) {
        writer.copy(send.of(input), receive.of(output));
    }
}

/// Each member collects the blocks from its own onwards, doubling their number at each step.
pub(super) fn bruck_allgather(writer: &mut Writer<'_>, block: impl Fn(usize) -> Span) {
    writer.require_exact_lengths();
    let blocks: Vec<_> = (0..writer.size).map(|distance| block(writer.ahead(distance))).collect();
    let (all, places) = packed(writer, blocks.iter().map(|block| block.len));
    let offset =
        |count: usize| places.get(count).map_or(all.len, |place| place.address().addr() - all.address().addr());
    let run = |first: usize, count: usize| all.part(offset(first), offset(first + count) - offset(first));
    writer.copy(blocks[0], places[0]);
    for distance in powers_below(writer.size) {
        let count = distance.min(writer.size - distance);
        writer.exchange((writer.behind(distance), run(0, count)), (writer.ahead(distance), run(distance, count)));
    }
    writer.copy_all(places.iter().copied().zip(blocks).skip(1));
}

/// A block travels by the binary digits of the distance that it has to go.
pub(super) fn bruck_alltoall(writer: &mut Writer<'_>, input: Memory, output: Memory, len: usize) {
    writer.require_exact_lengths();
    let (me, size) = (writer.me, writer.size);
    let at = |base: Memory, index: usize| Blocks::Equal(len).of(base, index);
    let [by_distance, outgoing, incoming] = [size, size / 2, size / 2].map(|count| writer.scratch(count * len).memory);
    writer.copy_all((0..size).map(|distance| (at(input, (me + distance) % size), at(by_distance, distance))));
    for digit in powers_below(size) {
        let moving =
            (0..size).filter(|distance| distance & digit != 0).map(|distance| at(by_distance, distance)).enumerate();
        let bundle = |base: Memory| Span::new(base, moving.clone().count() * len);
        writer.copy_all(moving.clone().map(|(index, block)| (block, at(outgoing, index))));
        writer.exchange((writer.ahead(digit), bundle(outgoing)), (writer.behind(digit), bundle(incoming)));
        writer.copy_all(moving.clone().map(|(index, block)| (at(incoming, index), block)));
    }
    writer.copy_all((0..size).map(|distance| (at(by_distance, distance), at(output, (me + size - distance) % size))));
}

/// Scratch memory for blocks of these lengths, one after another: all of it, and each block's place.
pub(super) fn packed(writer: &mut Writer<'_>, lens: impl Iterator<Item = usize> + Clone) -> (Span, Vec<Span>) {
    let (all, mut offset) = (writer.scratch(lens.clone().sum()), 0);
    let place = |len| {
        offset += len;
        all.part(offset - len, len)
    };
    (all, lens.map(place).collect())
}
