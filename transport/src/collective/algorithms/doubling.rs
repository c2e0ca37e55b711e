//! Algorithms whose partners are twice as far at each step. They keep operands in rank order.

use super::{powers_below, shares};
use crate::collective::Operands;
use crate::collective::memory::Span;
use crate::collective::schedule::Writer;

/// Dissemination.
pub(super) fn barrier(plan: &mut Writer<'_>) {
    powers_below(plan.size).for_each(|distance| plan.signal(plan.ahead(distance), plan.behind(distance)));
}

/// Recursive doubling; if `halving`, as a reduce-scatter and then an allgather.
///
/// It runs among a power of two members. The first ones pair up to leave so many, and the even of a pair sits out.
pub(super) fn allreduce(plan: &mut Writer<'_>, operands: &Operands, halving: bool) {
    let (me, (input, output)) = (plan.me, operands.spans());
    let players = 1 << plan.size.ilog2();
    let pairs = plan.size - players;
    let is_paired = me < 2 * pairs;
    if is_paired && me % 2 == 0 {
        plan.send(me + 1, input);
        plan.wait();
        return plan.receive(me + 1, output);
    }
    let (theirs, mut sum) = (plan.scratch(output.len), input);
    if is_paired {
        plan.receive(me - 1, theirs);
        plan.wait();
        plan.combine(theirs, input, output);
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
        plan.exchange((member(partner), part(sum, partner, distance)), (member(partner), mine(theirs)));
        let (left, right) = if partner < player { (theirs, sum) } else { (sum, theirs) };
        plan.combine(mine(left), mine(right), mine(output));
        sum = output;
    }
    plan.copy(sum, output);
    for distance in powers_below(if halving { players } else { 1 }).rev() {
        let partner = player ^ distance;
        plan.exchange(
            (member(partner), part(output, player, distance)),
            (member(partner), part(output, partner, distance)),
        );
    }
    if is_paired {
        plan.send(me - 1, output);
    }
}

/// After the step at a distance, a member has the sum of twice so many inputs, ending with its own.
pub(super) fn scan(plan: &mut Writer<'_>, operands: &Operands, inclusive: bool) {
    let (me, (input, output)) = (plan.me, operands.spans());
    let (theirs, sum) = (plan.scratch(output.len), if inclusive { output } else { plan.scratch(output.len) });
    plan.copy(input, sum);
    for distance in powers_below(plan.size) {
        let sent = if me + distance < plan.size { sum } else { Span::EMPTY };
        let received = if me >= distance { theirs } else { Span::EMPTY };
        plan.exchange((plan.ahead(distance), sent), (plan.behind(distance), received));
        if me >= distance {
            plan.combine(theirs, sum, sum);
            match (inclusive, distance) {
                (true, _) => {}
                (false, 1) => plan.copy(theirs, output),
                (false, _) => plan.combine(theirs, output, output),
            }
        }
    }
}
