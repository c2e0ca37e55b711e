//! Algorithms whose partners are twice as far at each step. They keep operands in rank order.

use super::{powers_below, shares};
use crate::collective::Operands;
use crate::collective::memory::Span;
use crate::collective::schedule::Writer;

/// Dissemination.
pub(super) fn barrier(writer: &mut Writer<'_>) {
    powers_below(writer.size).for_each(|distance| writer.signal(writer.ahead(distance), writer.behind(distance)));
}

/// Recursive doubling; if `halving`, as a reduce-scatter and then an allgather.
///
/// It runs among a power of two members. The first ones pair up to leave so many, and the even of a pair sits out.
pub(super) fn allreduce(writer: &mut Writer<'_>, operands: &Operands, halving: bool) {
    let (me, (input, output)) = (writer.me, operands.spans());
    let players = 1 << writer.size.ilog2();
    let pairs = writer.size - players;
    let is_paired = me < 2 * pairs;
    if is_paired && me % 2 == 0 {
        writer.send(me + 1, input);
        writer.wait();
        return writer.receive(me + 1, output);
    }
    let (theirs, mut sum) = (writer.scratch(output.len), input);
    if is_paired {
        writer.receive(me - 1, theirs);
        writer.wait();
        writer.combine(theirs, input, output);
        sum = output;
    }
    let player = if is_paired { me / 2 } else { me - pairs };
    let member = |player: usize| if player < pairs { 2 * player + 1 } else { player + pairs };

    // The part of `whole` that `player` looks after once it has met its partner at `distance`.
    let part = |whole: Span, player: usize, distance: usize| {
        let turns = powers_below(if halving { 2 * distance } else { 1 });
        turns.fold(whole, |span, turn| {
            let half = usize::from(player & turn != 0);
            shares(span, 2, operands.operator.size())(half, half + 1)
        })
    };
    for distance in powers_below(players) {
        let (partner, mine) = (player ^ distance, |whole| part(whole, player, distance));
        writer.exchange((member(partner), part(sum, partner, distance)), (member(partner), mine(theirs)));
        let (left, right) = if partner < player { (theirs, sum) } else { (sum, theirs) };
        writer.combine(mine(left), mine(right), mine(output));
        sum = output;
    }
    writer.copy(sum, output);
    for distance in powers_below(if halving { players } else { 1 }).rev() {
        let partner = player ^ distance;
        writer.exchange(
            (member(partner), part(output, player, distance)),
            (member(partner), part(output, partner, distance)),
        );
    }
    if is_paired {
        writer.send(me - 1, output);
    }
}

/// After the step at a distance, a member has the sum of twice so many inputs, ending with its own.
pub(super) fn scan(writer: &mut Writer<'_>, operands: &Operands, inclusive: bool) {
    let (me, (input, output)) = (writer.me, operands.spans());
    let (theirs, sum) = (writer.scratch(output.len), if inclusive { output } else { writer.scratch(output.len) });
    writer.copy(input, sum);
    for distance in powers_below(writer.size) {
        let sent = if me + distance < writer.size { sum } else { Span::EMPTY };
        let received = if me >= distance { theirs } else { Span::EMPTY };
        writer.exchange((writer.ahead(distance), sent), (writer.behind(distance), received));
        if me >= distance {
            writer.combine(theirs, sum, sum);
            match (inclusive, distance) {
                (true, _) => {}
                (false, 1) => writer.copy(theirs, output),
                (false, _) => writer.combine(theirs, output, output),
            }
        }
    }
}
