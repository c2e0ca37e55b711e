//! `hawser run`: prepares the environment of an MPI job, then becomes the job.

mod dat;
mod forwarding;
mod overrides;
mod preload;
mod variables;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use hawser_transport::Settings;

use self::variables::Variables;
use crate::error::Error;
use crate::launcher::{Launcher, Mpi};
use crate::provider::Provider;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hawser run -- mpiexec -n 4 ./solver\n  eval \"$(hawser run --print)\"")]
pub struct Options {
    /// Print the settings, and COMMAND if given, as lines for a job script; run nothing
    #[arg(long)]
    print: bool,
    /// Leave MPI's collectives to MPI
    #[arg(long)]
    no_collectives: bool,
    /// End the job with a table of its collectives: calls, bytes, time, and how many Hawser carried
    #[arg(long)]
    report: bool,
    /// The command that starts the job, usually mpiexec
    #[arg(trailing_var_arg = true, required_unless_present = "print")]
    command: Vec<OsString>,
}

pub fn run(Options { print, no_collectives, report, mut command }: Options, settings: &Settings) -> Result<(), Error> {
    let provider = Provider::locate()?;
    // The launcher can follow a wrapper, such as `time`.
    let named = command.iter().enumerate().find_map(|(at, word)| Some((at, Launcher::named(word)?)));
    let (launcher, arguments) = match named {
        Some((at, launcher)) => {
            require_libfabric(&launcher)?;
            (Some(launcher), &mut command[at + 1..])
        }
        // A script most likely uses the launcher on PATH.
        None => (Launcher::named(OsStr::new("mpiexec")), &mut [][..]),
    };
    overrides::refuse(arguments)?;

    let orte = launcher.as_ref().filter(|launcher| launcher.is_orte());
    let mut variables = variables::for_job(&provider, settings, orte.is_some());
    dat::arrange(&mut variables, &provider);
    variables.extend(no_collectives.then(|| ("HAWSER_COLLECTIVES", "off".into())));
    variables.extend(report.then(|| ("HAWSER_REPORT", "on".into())));
    if report || settings.report || !(no_collectives || settings.collectives == Some(false)) {
        preload::include(provider.libraries(), &mut variables, arguments)?;
    } else {
        preload::exclude(&mut variables);
    }
    forwarding::arrange(&mut variables, orte, arguments);

    match command.split_first() {
        Some((program, arguments)) if !print => {
            require_a_link(settings)?;
            Err(Error::Exec(program.into(), Command::new(program).args(arguments).envs(variables).exec()))
        }
        _ => Ok(write_script(&mut io::stdout().lock(), &variables, &command)?),
    }
}

/// An MPICH built on ch3 ignores every variable and would run quietly on its own transport. The other MPIs fail.
fn require_libfabric(launcher: &Launcher) -> Result<(), Error> {
    if launcher.is_mpich_ch3() {
        return Err(Error::NoLibfabric(launcher.path().to_owned(), Mpi::Mpich.remedy()));
    }
    Ok(())
}

fn require_a_link(settings: &Settings) -> Result<(), Error> {
    let mut reasons = Vec::new();
    for link in &settings.links {
        match link.probe(settings) {
            Ok(_) => return Ok(()),
            Err(reason) => reasons.push(format!("{link}: {reason}")),
        }
    }
    Err(Error::NoLink(reasons.join("; ")))
}

fn write_script(out: &mut impl Write, variables: &Variables, command: &[OsString]) -> io::Result<()> {
    for (name, value) in variables {
        write!(out, "export {name}=")?;
        write_quoted(out, [value])?;
    }
    if command.is_empty() { Ok(()) } else { write_quoted(out, command) }
}

fn write_quoted<'a>(out: &mut impl Write, words: impl IntoIterator<Item = &'a OsString>) -> io::Result<()> {
    let words = words.into_iter().map(|word| word.as_encoded_bytes());
    out.write_all(&shlex::bytes::try_join(words).map_err(io::Error::other)?)?;
    writeln!(out)
}
