//! Finds the deaths that no connection shows, for a wait that any of many ranks might end.
//!
//! A rank cannot keep a connection to each of them. So one that has waited long surveys the job, as `hawser status` does,
//! and dials only those at whose addresses nobody answers. The pool then fails them as it would any peer.

#![deny(unsafe_code)]

use std::sync::Mutex;
use std::time::{Duration, Instant};

use hawser_diagnosis::{Detail, Rank, Snapshot, State, is_deadlocked};
use hawser_transport::raw::Survey;

use super::abi::{self, Family};
use super::job::Job;
use super::{host, lifecycle};

/// How long rank 0 waits before its first survey.
const PATIENCE: Duration = Duration::from_secs(1);
/// Each rank waits so much longer than the one before it, and so long for each rank between its surveys. So a job makes
/// at most four a second, however many of its ranks wait.
const TURN: Duration = Duration::from_millis(250);
/// A survey is over by then.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);

struct Search {
    /// When the latest survey began.
    surveyed_at: Option<Instant>,
    survey: Option<Survey>,
    /// A snapshot that lacks some ranks, while a second survey is to confirm it.
    unconfirmed: Option<Snapshot>,
}

static SEARCH: Mutex<Search> = Mutex::new(Search { surveyed_at: None, survey: None, unconfirmed: None });

/// Takes the next step, for a thread whose wait `began` then, and which does not hold the domain's lock.
pub fn search(job: &Job, began: Instant) {
    let waited = began.elapsed();
    if waited < PATIENCE + TURN * job.rank as u32 {
        return;
    }
    // Another thread is at it.
    let Ok(mut search) = SEARCH.try_lock() else { return };
    // What an earlier wait has left is no evidence of the present.
    if search.surveyed_at.is_some_and(|time| time < began) {
        search.survey = None;
        search.unconfirmed = None;
    }
    if let Some(snapshot) = search.survey.as_ref().and_then(Survey::test) {
        search.survey = None;
        match search.unconfirmed.take() {
            Some(earlier) => dial(job, &find_dead(earlier, snapshot)),
            None if snapshot.ranks.iter().any(is_missing) => {
                search.unconfirmed = Some(snapshot);
                search.start_survey(job);
            }
            None => {}
        }
    }
    let interval = SHORTEST_INTERVAL.max(TURN * job.members.len() as u32).max(waited / 4);
    if search.surveyed_at.is_none_or(|time| time.elapsed() >= interval) {
        search.unconfirmed = None;
        search.start_survey(job);
    }
}

impl Search {
    fn start_survey(&mut self, job: &Job) {
        self.surveyed_at = Some(Instant::now());
        self.survey = Some(job.domain.with(|access| access.survey(Detail::WithoutStacks)));
    }
}

fn is_missing(rank: &Rank) -> bool {
    matches!(rank.state, State::Dead | State::Unreachable)
}

/// The ranks that both snapshots lack.
///
/// One that has finalized unseen looks the same. So a rank counts only if that cannot be, if another has seen it fail, or
/// if the job would never move again anyway.
fn find_dead(mut earlier: Snapshot, mut later: Snapshot) -> Vec<usize> {
    let is_missing_twice = |&rank: &usize| is_missing(&earlier.ranks[rank]) && is_missing(&later.ranks[rank]);
    let mut missing: Vec<_> = (0..later.ranks.len()).filter(is_missing_twice).collect();
    for &rank in &missing {
        earlier.ranks[rank].state = State::Finalized;
        later.ranks[rank].state = State::Finalized;
    }
    if may_ranks_leave_early() && !is_deadlocked(&earlier, &later) {
        missing.retain(|&rank| later.ranks.iter().any(|witness| witness.lost_peers.contains(rank as u32)));
    }
    missing
}

/// Open MPI's `MPI_Finalize` waits for every rank, unless it is told not to. MPICH's may not.
fn may_ranks_leave_early() -> bool {
    abi::get().family != Family::OpenMpi
        || !lifecycle::ends_in_finalize()
        || host::is_open_mpi_flag_set(c"ompi_async_mpi_finalize")
}

fn dial(job: &Job, ranks: &[usize]) {
    job.domain.with(|access| {
        for &rank in ranks {
            // The dial outlasts the watch, and its failure comes to the sink. An error is one that has come already.
            if access.watch(job.members[rank]).is_ok() {
                access.unwatch(job.members[rank]);
            }
        }
    });
}
