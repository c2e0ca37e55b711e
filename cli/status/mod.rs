//! `hawser status`: asks a job that runs on this host what its ranks are doing.

mod details;
mod jobs;
mod watch;

use std::io::{self, Write};

use hawser_diagnosis::{Diagnosis, Snapshot};
use hawser_transport::status::Symbols;

use self::jobs::Job;
use crate::error::Error;

#[derive(clap::Args)]
#[command(after_help = "Run it on any host of the job, as the job's user. Nothing needs to be arranged beforehand.")]
pub struct Options {
    /// Which job, if this host has several: its id, its program's name, or the pid of one of its processes
    job: Option<String>,
    /// Print the diagnosis and every rank's state as JSON
    #[arg(long)]
    json: bool,
    /// Keep showing each rank's state, share of time waiting, and traffic
    #[arg(long, conflicts_with_all = ["calls", "rank"])]
    watch: bool,
    /// Also show each rank's last few MPI calls
    #[arg(long, conflicts_with = "json")]
    calls: bool,
    /// Also show all that is known of these ranks: stack, receives, sends and unmatched messages
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = parse_rank, conflicts_with = "json")]
    rank: Vec<u32>,
}

fn parse_rank(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "a rank is a number from 0")
}

pub fn show(options: &Options) -> Result<(), Error> {
    let out = &mut io::stdout().lock();
    let jobs = Job::find(options.job.as_deref().map(str::trim).filter(|name| !name.is_empty()))?;
    let [job] = &jobs[..] else { return Ok(jobs::list(out, &jobs, options.json)?) };
    if options.watch {
        return watch::watch(out, job, options.json);
    }
    let snapshot = Symbols::default().add_to(job.ask()?);
    if options.json {
        return Ok(write_json(out, &snapshot)?);
    }
    if let Some(&rank) = options.rank.iter().find(|&&rank| rank as usize >= snapshot.ranks.len()) {
        return Err(Error::NoSuchRank(rank, snapshot.ranks.len()));
    }
    write!(out, "{}\n{}\n", Diagnosis::of(&snapshot), job.title(&snapshot))?;
    if options.calls {
        details::write_calls(out, &snapshot)?;
    }
    for &rank in &options.rank {
        details::write_rank(out, &snapshot.ranks[rank as usize])?;
    }
    Ok(())
}

fn write_json(out: &mut impl Write, snapshot: &Snapshot) -> io::Result<()> {
    out.write_all(&Diagnosis::of(snapshot).to_json(snapshot))?;
    writeln!(out)
}
