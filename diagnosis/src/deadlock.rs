//! When a job is certain never to move again.

use crate::graph::Graph;
use crate::{Rank, Snapshot, State, WaitKind};

/// For how many seconds every rank has been blocked with nothing on its way. `None` if something may yet happen.
///
/// A rank that polls is not blocked, as it may have work or a time limit of its own. Nor is one in a call that the MPI
/// may be busy with.
pub fn time_blocked(snapshot: &Snapshot) -> Option<f64> {
    let ranks = &snapshot.ranks;
    let waits = || ranks.iter().flat_map(|rank| &rank.waits);
    let graph = Graph::new(snapshot);
    // Callbacks in MPI_Finalize may compute, and then communicate.
    let callbacks_wait = ranks.iter().any(|rank| rank.is_finalizing && rank.state == State::Waiting);
    let is_blocked = |rank: &Rank| match rank.state {
        State::Waiting => rank.free_threads == 0,
        State::Finalized => !callbacks_wait,
        _ => false,
    };
    let first = waits().next()?;
    // Nothing shows that such a call, a fence say, is not just slow.
    let are_all_in_one_call = ranks.iter().all(|rank| rank.state == State::Waiting)
        && waits().all(|wait| {
            wait.call == first.call && wait.group.is_none() && wait.receives.is_empty() && wait.sends.is_empty()
        });
    let is_certain = ranks.iter().all(|rank| is_blocked(rank) && graph.is_stuck(rank.rank))
        && waits().all(|wait| wait.kind != WaitKind::Mpi)
        && waits().any(|wait| wait.kind == WaitKind::Hawser)
        && !are_all_in_one_call
        && ranks.iter().fold(0, |sum: i64, rank| sum.wrapping_add(rank.counters.balance)) == 0;
    waits().map(|wait| wait.seconds).min_by(f64::total_cmp).filter(|_| is_certain)
}

/// Whether two snapshots show the same ranks in the same calls, all blocked, and nothing sent in between.
///
/// Ranks answer at different times, so one snapshot cannot show that. But all were blocked between the two.
pub fn is_deadlocked(earlier: &Snapshot, later: &Snapshot) -> bool {
    let is_unchanged = |(before, after): (&Rank, &Rank)| {
        let progress = |rank: &Rank| {
            let counters = rank.counters;
            (rank.state, counters.sent_messages, counters.received_messages, counters.parked_nanoseconds)
        };
        let elapsed = after.counters.seconds - before.counters.seconds;
        progress(before) == progress(after)
            && before.waits.len() == after.waits.len()
            && after.waits.iter().all(|wait| wait.seconds > elapsed)
    };
    time_blocked(earlier).is_some()
        && time_blocked(later).is_some()
        && earlier.ranks.iter().zip(&later.ranks).all(is_unchanged)
}
