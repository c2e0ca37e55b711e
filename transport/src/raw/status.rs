//! Showing a domain to `hawser status`.

use std::sync::PoisonError;
use std::thread;
use std::time::Duration;

use hawser_diagnosis::{Detail, Interface, Mismatch};

use super::{Access, Domain, EndpointId, Sink};
use crate::collective::Membership;
use crate::status::{Job, Server, Survey};
use crate::types::{Error, MemberFailure, MemberFailureKind, Peer};

/// After a mismatch: time for the other members to reach the call, so that the odd one is outnumbered, and afterwards for
/// them to ask this one.
const SETTLING_TIME: Duration = Duration::from_millis(200);
/// An error most often ends the job. So members ask in turn, a few at a time, and in a large job most never do.
const TURN: Duration = Duration::from_millis(100);
const MEMBERS_PER_TURN: usize = 16;
const MOST_TURNS: usize = 20;

impl<S: Sink> Access<'_, S> {
    /// Says that `members`, in rank order, are the endpoint's job. Errors and the log then name them by rank, and any
    /// of them can [ask](Self::survey) the others. `hosts` has the names of their hosts, or is empty.
    pub fn set_job(&mut self, endpoint: EndpointId, members: &[Peer], hosts: &[&str]) -> Result<(), Error> {
        let worker = &mut self.0.handler;
        let rank = worker.pool.set_ranks(endpoint, members, hosts)?;
        let id = worker.pool.identity_of(members[0].index).to_string();
        worker.surveys.job = Some(Job { endpoint, id, rank, members: members.into() });
        Ok(())
    }

    /// How messages name a peer, such as `rank 1 (node3, pid 812)`.
    pub fn peer_name(&self, peer: Peer) -> String {
        let pool = &self.0.handler.pool;
        pool.check(peer).map_or_else(|error| error.to_string(), |peer| pool.name(peer))
    }

    /// How many connections surveys hold, so that a test can see the shape of the tree, or a leak.
    #[cfg(feature = "sim")]
    pub fn survey_connections(&self) -> usize {
        self.0.handler.surveys.connections()
    }

    /// Asks each rank of the job what it is doing. With no job, only this domain answers.
    pub fn survey(&mut self, detail: Detail) -> Survey {
        self.0.handler.start_survey(&mut self.0.adapter, detail)
    }
}

impl<S: Sink> Domain<S> {
    /// Lets this process's user ask the domain, by `hawser status`. Call it again after [`Access::set_job`].
    pub fn serve_status(&self, interface: Interface) {
        self.stop_serving_status();
        let job = self.with(|access| {
            let surveys = &mut access.0.handler.surveys;
            surveys.interface = Some(interface);
            surveys.job.clone()
        });
        let visitor = self.engine.visitor();
        let survey = move || visitor.with(|state| Access(state).survey(Detail::WithStacks));
        let server = Server::start(interface, job.as_ref(), Box::new(survey));
        let server = server.inspect_err(|error| tracing::info!("hawser status will not show this process: {error}"));
        *self.server.lock().unwrap_or_else(PoisonError::into_inner) = server.ok();
    }

    /// Asks the job what the members of a group called, after a collective of member `rank` has failed with a mismatch.
    /// `id` is the one that their answers give the group.
    #[cold]
    pub fn find_mismatch(&self, id: &str, rank: usize) -> Option<Mismatch> {
        self.with(|access| access.0.handler.surveys.job.is_some()).then_some(())?;
        thread::sleep(SETTLING_TIME + TURN * MOST_TURNS.min(rank / MEMBERS_PER_TURN) as u32);
        let snapshot = self.with(|access| access.survey(Detail::WithoutStacks)).wait()?;
        thread::sleep(SETTLING_TIME);
        Mismatch::find(&snapshot, id)
    }

    /// Ends a call in a strict group's history, and has a mismatch name the odd member and both calls.
    #[inline(always)]
    pub(super) fn end_strict_call(&self, membership: &Membership, result: Result<(), Error>) -> Result<(), Error> {
        let result = result.map_err(|error| self.explain_failure(membership, error));
        membership.history.calls.end();
        result
    }

    #[cold]
    fn explain_failure(&self, membership: &Membership, error: Error) -> Error {
        match &error {
            Error::InvalidArgument(_) => membership.history.calls.retract(),
            Error::Member(failure) if failure.kind == MemberFailureKind::Mismatch => {
                return membership
                    .history
                    .mismatch
                    .get_or_init(|| self.blame_odd_member(membership).unwrap_or(error))
                    .clone();
            }
            _ => {}
        }
        error
    }

    fn blame_odd_member(&self, membership: &Membership) -> Option<Error> {
        let Mismatch { odd, sentence } = self.find_mismatch(&membership.id(), membership.rank)?;
        self.with(|access| {
            let pool = &access.0.handler.pool;
            let member = membership
                .members
                .iter()
                .position(|peer| pool.check(*peer).ok().and_then(|peer| pool.rank_of(peer)) == odd.first())?;
            let (peer, kind) = (membership.members[member], MemberFailureKind::Mismatch);
            Some(Error::Member(
                MemberFailure { member, peer, kind, name: pool.name(peer.index), cause: sentence }.into(),
            ))
        })
    }

    /// Ends the thread that [`serve_status`](Self::serve_status) began, as dropping the domain does.
    pub fn stop_serving_status(&self) {
        let server = self.server.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A forked child has neither the thread nor the socket.
        if self.is_inherited() {
            std::mem::forget(server);
        }
    }
}
