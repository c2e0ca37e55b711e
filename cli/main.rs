//! The `hawser` command: runs MPI jobs over Hawser, describes the installation and measures it.

mod bench;
mod check;
mod error;
mod host;
mod info;
mod launcher;
mod manual;
mod progress;
mod provider;
mod run;
mod status;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use hawser_transport::Settings;

use crate::error::Error;

/// Hawser, a transport for MPI and PGAS programs over shared memory, RDMA and TCP.
#[derive(Parser)]
#[command(name = "hawser", version, after_help = "Settings are HAWSER_* variables; `hawser info` lists them.")]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run an MPI job over Hawser
    Run(run::Options),
    /// Say why a running job hangs, and what each rank is doing
    Status(status::Options),
    /// Show links, settings, limits and MPIs, and what is missing
    Info(info::Options),
    /// Connect all pairs of a job, and show link, latency and bandwidth for each pair of hosts
    #[command(after_help = check::HELP)]
    Check,
    /// Print a shell's completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Measure latency, bandwidth and message rate, between local ranks or those of a job
    Bench(bench::Options),
    /// One of the two processes that `bench` starts
    #[command(hide = true)]
    BenchRank(bench::RankOptions),
}

fn main() -> ExitCode {
    match perform(Cli::parse_from(run::join_report_file(std::env::args_os().collect())).action) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as in `hawser info | head -1`.
        Err(Error::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(Error::ToldElsewhere) => ExitCode::FAILURE,
        Err(error) => {
            // With standard error closed too, the status alone reports the failure.
            let _ = writeln!(io::stderr(), "hawser: {error}");
            error.status()
        }
    }
}

fn perform(action: Action) -> Result<(), Error> {
    let settings = Settings::from_env()?;
    settings.install_logger();
    match action {
        Action::Run(options) => run::run(options, &settings),
        Action::Status(options) => status::show(&options),
        Action::Info(options) => info::show(&options, &settings),
        Action::Check => check::check(&settings),
        Action::Completions { shell } => manual::print_completions(shell, Cli::command()),
        Action::Manual { folder } => manual::write_pages(Cli::command(), &folder),
        Action::Bench(options) => bench::measure(&options, &settings),
        Action::BenchRank(options) => bench::be_rank(&options, settings),
    }
}
