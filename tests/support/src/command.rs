//! Commands that cannot hang a test.

use std::env;
use std::ffi::OsStr;
use std::process::{Command, ExitStatus, Stdio};

/// A command with a deadline, and without the settings of whoever runs the tests.
pub fn within(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--verbose", "--kill-after=5", &seconds.to_string()]).arg(program).stdin(Stdio::null());
    for (name, _) in env::vars_os() {
        let prefixes = ["HAWSER_", "DAPL_", "DAT_", "FI_", "OMPI_", "PMIX_", "MPI4PY_"];
        if prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    command
}

/// How a command ended, and what it printed.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` to its end, which must come before its deadline.
#[track_caller]
pub fn finish(command: &mut Command) -> Outcome {
    let output = command.output().expect("the command starts");
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    assert!(!stderr.contains("timeout: sending signal"), "{command:?} did not end:\n{stdout}\n{stderr}");
    Outcome { status: output.status, stdout, stderr }
}

/// As [`finish`], and it must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> Outcome {
    let outcome = finish(command);
    assert!(outcome.status.success(), "{command:?} failed:\n{}\n{}", outcome.stdout, outcome.stderr);
    outcome
}
