//! Gives the ranks of each node one segment, in which any two connect at no cost.

use hawser_transport::Error;

use super::{Ballot, together};
use crate::mpi::abi::Handle;
use crate::mpi::job::Job;

/// Every rank calls it before any connects, also one that has no `job`. A rank that cannot join makes a handshake with
/// each peer instead.
pub fn join(job: Option<&Job>, private: Handle, ballots: &[Ballot]) {
    if ballots.iter().all(|ballot| ballot.awaits_segment == 0) {
        return;
    }
    let shared = job.and_then(|job| Some((job, members(job.rank, ballots)?)));
    let explain = |error: Error| tracing::info!("connections on this host take a handshake each: {error}");
    if let Some((job, ranks)) = shared.as_ref().filter(|(job, ranks)| ranks[0] == job.rank) {
        let addresses: Vec<_> = ranks.iter().map(|&rank| ballots[rank].wake_address).collect();
        job.domain.with(|access| access.offer_host_segment(&addresses)).unwrap_or_else(explain);
    }
    together::barrier(private, ballots.len());
    if let Some((job, ranks)) = &shared {
        let peers: Vec<_> = ranks.iter().map(|&rank| job.members[rank]).collect();
        job.domain.with(|access| access.join_host_segment(job.endpoint, &peers)).unwrap_or_else(explain);
    }
    together::barrier(private, ballots.len());
}

/// The ranks that share a segment with `me`, if any do.
fn members(me: usize, ballots: &[Ballot]) -> Option<Vec<usize>> {
    let is_member = |rank: &usize| ballots[*rank].awaits_segment != 0 && ballots[*rank].node == ballots[me].node;
    let ranks: Vec<_> = (0..ballots.len()).filter(is_member).collect();
    (ranks.len() > 1 && is_member(&me)).then_some(ranks)
}
