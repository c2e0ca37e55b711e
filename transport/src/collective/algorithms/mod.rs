//! The algorithms over messages, and the choice among them.
//!
//! A choice rests only on what all members are bound to agree on.

#![deny(unsafe_code)]

mod doubling;
mod exchange;
mod ring;
mod tree;

use super::memory::Span;
use super::schedule::{Schedule, Writer};
use super::stages::Team;
use super::{Agreement, Blocks, Collective, Operands};
use crate::reduce::Operator;

/// Up to so many bytes, a further message costs more than sending the same bytes several times.
const SHORT: usize = 16 << 10;
/// A ring takes a step for each member, which pays once each step moves so many bytes.
const RING_STEP: usize = 32 << 10;
/// Up to so many bytes for each member, blocks are forwarded in bundles.
const BUNDLED: usize = 512;
/// Those who forward a root's bundles must know the true length of a block, which with [`Agreement::Lenient`] they may
/// not. So then the root of up to so many members deals with each of them directly.
const DIRECT_MEMBERS: usize = 32;

/// Adds the steps of one member of `team` to `schedule`.
pub(crate) fn write(schedule: &mut Schedule, team: Team<'_>, collective: &Collective<'_>) {
    schedule.operator = collective.operator().copied().or(schedule.operator);
    let may_bundle = schedule.agreement == Agreement::Strict || team.size > DIRECT_MEMBERS;
    let keeps_empty = collective.sends_empty_blocks(schedule.is_started);
    let (writer, size) = (&mut Writer::new(schedule, team), team.size);
    let suits_ring = |len: usize| size > 1 && len / size >= RING_STEP;
    let goes_round = |operands: &Operands| {
        operands.operator.is_commutative() && can_share(operands, size) && suits_ring(operands.len)
    };
    let total = |blocks: &Blocks<'_>| (0..size).map(|member| blocks.len_of(member)).sum::<usize>();
    match *collective {
        Collective::Barrier => doubling::barrier(writer),
        Collective::Broadcast { root, buffer, len } if size > 2 && suits_ring(len) => {
            writer.require_exact_lengths();
            let share = shares(Span::new(buffer, len), size, 1);
            tree::scatter_in_place(writer, root, share);
            ring::allgather(writer, Some(root), |member| {
                share((member + size - root) % size, (member + size - root) % size + 1)
            });
        }
        Collective::Broadcast { root, buffer, len } => tree::broadcast(writer, root, Span::new(buffer, len)),
        Collective::Reduce { root, operands } if size > 2 && goes_round(&operands) => {
            let (input, output) = element_shares(&operands, size);
            let mine = if writer.me == root { output(root) } else { writer.scratch(input(writer.me).len) };
            ring::reduce_scatter(writer, input, mine);
            exchange::gather(writer, root, mine, output);
        }
        Collective::Reduce { root, operands } => tree::reduce(writer, root, &operands),
        Collective::Allreduce(operands) if goes_round(&operands) => {
            let (input, output) = element_shares(&operands, size);
            ring::reduce_scatter(writer, input, output(writer.me));
            ring::allgather(writer, None, output);
        }
        Collective::Allreduce(operands) => allreduce_by_doubling(writer, &operands),
        Collective::Scan(operands) => doubling::scan(writer, &operands, true),
        Collective::ExclusiveScan(operands) => doubling::scan(writer, &operands, false),
        Collective::ReduceScatter { input, blocks, output, operator } => {
            let (block, output) = (|member| blocks.of(input, member), Span::new(output, blocks.len_of(writer.me)));
            if operator.is_commutative() && size > 1 && total(&blocks) > SHORT.max(size * BUNDLED) {
                ring::reduce_scatter(writer, block, output);
            } else {
                reduce_all_and_keep_one(writer, block, output, operator);
            }
        }
        Collective::Gather { root, input, len, output, blocks } => {
            let (input, block) = (Span::new(input, len), |member| blocks.of(output, member));
            match blocks {
                Blocks::Equal(_) if may_bundle && len <= BUNDLED => tree::gather(writer, root, input, block),
                _ => exchange::gather(writer, root, input, block),
            }
        }
        Collective::Scatter { root, input, blocks, output, len } => {
            let (block, output) = (|member| blocks.of(input, member), Span::new(output, len));
            match blocks {
                Blocks::Equal(len @ ..=BUNDLED) if may_bundle => tree::scatter(writer, root, block, len, output),
                _ => exchange::scatter(writer, root, block, output, keeps_empty),
            }
        }
        Collective::Allgather { input, output, blocks } => {
            let block = |member| blocks.of(output, member);
            writer.copy(Span::new(input, blocks.len_of(writer.me)), block(writer.me));
            if size <= 3 || suits_ring(total(&blocks)) {
                ring::allgather(writer, None, block);
            } else {
                exchange::bruck_allgather(writer, block);
            }
        }
        Collective::Alltoall { input, sent: Blocks::Equal(len @ ..=BUNDLED), output, .. } if size >= 8 => {
            exchange::bruck_alltoall(writer, input, output, len);
        }
        Collective::Alltoall { input, sent, output, received } => {
            exchange::pairwise(
                writer,
                |member| sent.of(input, member),
                |member| received.of(output, member),
                collective.swaps_in_place(size),
            );
        }
        Collective::Exchange { input, sends, output, receives } => {
            exchange::listed(writer, input, sends, output, receives)
        }
    }
    writer.wait();
}

fn allreduce_by_doubling(writer: &mut Writer<'_>, operands: &Operands) {
    doubling::allreduce(writer, operands, operands.len > SHORT && writer.size > 3 && can_share(operands, writer.size));
}

/// Whether there is an element for each of `size` members.
fn can_share(operands: &Operands, size: usize) -> bool {
    operands.operator.count(operands.len) >= size
}

fn reduce_all_and_keep_one(writer: &mut Writer<'_>, block: impl Fn(usize) -> Span, output: Span, operator: Operator) {
    let (all, places) = exchange::packed(writer, (0..writer.size).map(|member| block(member).len));
    writer.copy_all(places.iter().enumerate().map(|(member, place)| (block(member), *place)));
    allreduce_by_doubling(writer, &Operands { input: all.address(), output: all.address(), len: all.len, operator });
    writer.wait();
    writer.copy(places[writer.me], output);
}

/// Cuts `whole` into `count` nearly equal shares of whole units, and gives those from a first up to an end.
fn shares(whole: Span, count: usize, unit: usize) -> impl Fn(usize, usize) -> Span + Copy {
    let (each, over) = (whole.len / unit / count, whole.len / unit % count);
    let offset = move |share: usize| (share * each + share.min(over)) * unit;
    move |first, end| whole.part(offset(first), offset(end) - offset(first))
}

/// Each member's share of the input, and of the output.
fn element_shares(operands: &Operands, size: usize) -> (impl Fn(usize) -> Span + Copy, impl Fn(usize) -> Span + Copy) {
    let by_member = |whole| {
        let share = shares(whole, size, operands.operator.size());
        move |member| share(member, member + 1)
    };
    (by_member(operands.spans().0), by_member(operands.spans().1))
}

/// 1, 2, 4 and so on, below `limit`.
fn powers_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}
