//! Everything that can end the command early.

use std::io;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use hawser_transport::{LinkKind, SettingsError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Transport(#[from] hawser_transport::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    #[error(
        "the libfabric provider is not at {0}: run `make install PREFIX=DIR` in Hawser's source tree, \
         then use DIR/bin/hawser"
    )]
    NoProvider(PathBuf),
    #[error("the libfabric provider does not load; install Hawser again, on this system: {0}")]
    BadProvider(libloading::Error),
    #[error("the library to preload does not load; install Hawser again, on this system: {0}")]
    BadPreload(libloading::Error),
    #[error("the loader and libfabric cannot search {0}, because they split paths at colons: move the installed tree")]
    ColonInPath(PathBuf),
    #[error("no link in HAWSER_LINKS works here: {0}")]
    NoLink(String),
    #[error("{0} has no libfabric: leave out --libfabric, or use an MPICH configured with --with-device=ch4:ofi")]
    NoLibfabric(PathBuf),
    #[error("`{0}` would take the job off Hawser's provider: remove it, or leave out --libfabric")]
    Overridden(String),
    #[error("cannot run {0}: {1}")]
    Exec(PathBuf, io::Error),
    #[error("a rank of the {0} benchmark failed ({1})")]
    RankFailed(LinkKind, ExitStatus),
    #[error("a message of {0} bytes arrived with the wrong contents")]
    WrongData(usize),
    #[error("--ranks is for a benchmark that starts its own: in a job, every rank takes part")]
    RanksInJob,
    #[error("the check found faults")]
    CheckFailed,
    #[error("rank {rank} on {host} is cut off from rank 0: {cause}")]
    CutOff { rank: usize, host: String, cause: String },
    #[error("another rank is not running this release of `hawser check`: {0}")]
    Garbled(serde_json::Error),
    #[error("cannot write a report to {0}: {1}")]
    ReportFile(PathBuf, &'static str),
    #[error(
        "no job of yours uses Hawser on this host: ask on one of its hosts, as its user, and if it runs in a container \
         with a network of its own, from inside that"
    )]
    NoJob,
    #[error("no job of yours on this host is {0:?}: give one of {1}")]
    NoSuchJob(String, String),
    #[error("there is no rank {0}: the job has {1}, from 0")]
    NoSuchRank(u32, usize),
    #[error("the job has ended on this host")]
    JobEnded,
    /// It is not printed, or a large job would say it a thousand times.
    #[error("rank 0 has said what failed")]
    ToldElsewhere,
}

impl Error {
    /// Follows the shell's convention for a command that could not be started.
    pub fn status(&self) -> ExitCode {
        match self {
            Self::Exec(_, cause) if cause.kind() == io::ErrorKind::NotFound => ExitCode::from(127),
            Self::Exec(..) => ExitCode::from(126),
            _ => ExitCode::FAILURE,
        }
    }
}
