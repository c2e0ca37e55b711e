//! `hawser run`: prepares the environment of a job, then becomes the job.

mod command_line;
mod dat;
mod forwarding;
mod libfabric;
mod preload;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use hawser_diagnosis::report::Format;
use hawser_transport::Settings;

use self::command_line::CommandLine;
use crate::error::Error;
use crate::launcher::Launcher;
use crate::provider::Provider;

/// What is added to the job's environment.
type Variables = BTreeMap<&'static str, OsString>;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hawser run -- mpiexec -n 4 ./solver\n  eval \"$(hawser run --print)\"")]
pub struct Options {
    /// Print the settings, and COMMAND if given, as lines for a job script; run nothing
    #[arg(long)]
    print: bool,
    /// Leave MPI's collectives to MPI; Hawser still carries the program's messages
    #[arg(long)]
    no_collectives: bool,
    /// End the job with a report of where its time went: on standard error, or in a .json or .html file
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    report: Option<Option<PathBuf>>,
    /// Preload nothing, and put the MPI on Hawser's libfabric provider: for statically linked programs
    #[arg(long, conflicts_with = "report")]
    libfabric: bool,
    /// The command that starts the job, usually mpiexec
    #[arg(trailing_var_arg = true, required_unless_present = "print")]
    command: Vec<OsString>,
}

pub fn run(options: Options, settings: &Settings) -> Result<(), Error> {
    let provider = if options.libfabric { Provider::locate() } else { Provider::locate_library() }?;
    let mut command = CommandLine::new(options.command);
    // A script most likely uses the launcher on PATH.
    let launcher = command.launcher().cloned().or_else(|| Launcher::named(OsStr::new("mpiexec")));
    let orte = launcher.filter(Launcher::is_orte);

    let mut variables = Variables::new();
    if options.libfabric {
        libfabric::refuse_conflicts(&command)?;
        libfabric::select(&mut variables, &provider, settings, orte.is_some());
        preload::exclude(&mut variables);
    } else {
        preload::include(&mut variables, provider.libraries(), &mut command)?;
    }
    if options.no_collectives {
        variables.insert("HAWSER_COLLECTIVES", "off".into());
    }
    if let Some(file) = options.report {
        variables.insert("HAWSER_REPORT", file.map_or(Ok("on".into()), report_file)?);
    }
    dat::arrange(&mut variables, &provider);
    forwarding::arrange(&mut variables, orte.as_ref(), &mut command);

    match command.words().split_first() {
        Some((program, arguments)) if !options.print => {
            // Otherwise a job that has no link runs on its MPI alone.
            if options.libfabric || settings.links_are_explicit() {
                require_a_link(settings)?;
            }
            Err(Error::Exec(program.into(), Command::new(program).args(arguments).envs(variables).exec()))
        }
        _ => Ok(write_script(&mut io::stdout().lock(), &variables, command.words())?),
    }
}

/// Lets `--report FILE` stand for `--report=FILE`. Any other word after `--report` begins the job's command.
pub fn join_report_file(mut words: Vec<OsString>) -> Vec<OsString> {
    let mut flags = words.iter().skip(2).take_while(|word| *word != "--" && word.as_encoded_bytes().starts_with(b"-"));
    if let Some(at) = flags.position(|word| word == "--report").map(|index| index + 2)
        && words.get(at + 1).is_some_and(|word| Format::of(word.as_ref()).is_some())
    {
        let file = words.remove(at + 1);
        words[at].extend([OsStr::new("="), &file]);
    }
    words
}

/// Rank 0 may start in another folder. And it is better to hear of a bad name now than when the job ends.
fn report_file(file: PathBuf) -> Result<OsString, Error> {
    if Format::of(&file).is_none() {
        return Err(Error::ReportFile(file, "its name must end in .json or .html"));
    }
    let file = path::absolute(file).map_err(|cause| Error::System("find the current folder", cause))?;
    if file.parent().is_some_and(Path::is_dir) {
        Ok(file.into())
    } else {
        Err(Error::ReportFile(file, "its folder does not exist"))
    }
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
