//! An installed Hawser, for the tests that use it as a user does.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fs};

use tempfile::TempDir;

pub const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// The result of `make install`, moved away from where it was installed.
pub struct Tree {
    scratch: TempDir,
}

impl Tree {
    pub fn install() -> Self {
        Self::install_by(|prefix| drop(succeed(make_install().env("PREFIX", prefix))))
    }

    pub fn install_by(install: impl FnOnce(&Path)) -> Self {
        let tree = Self { scratch: TempDir::new().expect("a temporary directory") };
        let first = tree.scratch().join("first");
        install(&first);
        fs::rename(first, tree.prefix()).expect("the tree moves");
        tree
    }

    /// A directory for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn prefix(&self) -> PathBuf {
        self.scratch().join("moved tree")
    }

    pub fn hawser(&self) -> PathBuf {
        self.prefix().join("bin/hawser")
    }
}

pub fn make_install() -> Command {
    // The first call may have to build.
    let mut make = within(900, "make");
    make.args(["-C", SOURCE, "install"]).env_remove("MAKEFLAGS").env_remove("PREFIX").env_remove("DESTDIR");
    make
}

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

#[derive(Debug)]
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

#[track_caller]
pub fn succeed(command: &mut Command) -> Outcome {
    let outcome = finish(command);
    assert!(outcome.status.success(), "{command:?} failed:\n{}\n{}", outcome.stdout, outcome.stderr);
    outcome
}
