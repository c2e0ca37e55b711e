//! `hawser check`: connects all pairs of a job, and shows link, latency and bandwidth for each pair of hosts.
//!
//! It uses no collective, since it must work when some pairs do not.

mod alone;
mod echo;
mod member;
mod report;
mod rounds;
mod survey;

use hawser_transport::Settings;
use hawser_transport::limits::CONNECT_TIMEOUT;

use self::member::{Member, Note};
use crate::error::Error;
use crate::progress::{self, Regardless};

pub const HELP: &str = "Examples:\n  mpiexec -n 64 hawser check\n  srun --mpi=pmix hawser check\n  \
                        HAWSER_MEET=/shared/job HAWSER_RANK=0 HAWSER_SIZE=2 hawser check\n\n\
                        Started alone, it tries each link within this host. It fails if any pair does not work.";

pub fn check(settings: &Settings) -> Result<(), Error> {
    let mut lazy = settings.clone();
    lazy.connect_all = false;
    let job = progress::join(&lazy)?;
    if job.size() == 1 {
        job.close()?;
        return alone::check(settings);
    }

    let mut member = Member::new(&job);
    let patience = CONNECT_TIMEOUT.min(settings.join_timeout);
    let findings = member.connect(patience)?;
    let is_healthy = if job.rank() == 0 {
        let report = survey::conduct(&mut member, findings, patience)?;
        // First, since a launcher may end the job as soon as one rank fails.
        report.print(&mut Regardless)?;
        // A rank that cannot be told has been reported.
        (1..job.size()).for_each(|rank| _ = member.tell(rank, &Note::Finished(report.is_healthy())));
        report.is_healthy()
    } else {
        member.serve(findings)?
    };
    match (is_healthy, job.rank()) {
        (true, _) => Ok(job.close()?),
        (false, 0) => Err(Error::CheckFailed),
        (false, _) => Err(Error::ToldElsewhere),
    }
}
