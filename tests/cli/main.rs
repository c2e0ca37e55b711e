//! The `hawser` command, as installed.

mod bench;
mod info;
mod run;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use test_support::{Tree, finish, within};

fn hawser(tree: &Tree, arguments: &[&str]) -> Command {
    let mut command = within(60, tree.hawser());
    command.args(arguments);
    command
}

/// Makes `directory` look like the bin directory of an MPICH that was built without libfabric.
fn imitate_mpich_on_ch3(directory: &Path) {
    let banner = "HYDRA build details: Version: 4.1.2 Configure options: --with-device=ch3:nemesis";
    for (name, output) in [("mpiexec.hydra", banner), ("mpichversion", "MPICH Device: ch3:nemesis")] {
        let program = directory.join(name);
        fs::write(&program, format!("#!/bin/sh\necho {output}\n")).expect("the script is written");
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).expect("the script becomes executable");
    }
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let tree = Tree::install();
    for arguments in [&["info"][..], &["info", "--json"], &["run", "--print"], &["bench"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let outcome = finish(hawser(&tree, arguments).stdout(writer));
        assert!(outcome.status.success() && outcome.stderr.is_empty(), "{arguments:?}: {outcome:?}");
    }
}

#[test]
fn a_bad_setting_stops_every_command_and_is_named() {
    let tree = Tree::install();
    for arguments in [&["info"][..], &["run", "--", "echo", "ran"], &["run", "--print"], &["bench"]] {
        let outcome = finish(hawser(&tree, arguments).env("HAWSER_LINKS", "shm,pigeon"));
        assert!(!outcome.status.success() && outcome.stdout.is_empty(), "{arguments:?}: {outcome:?}");
        assert!(outcome.stderr.contains("HAWSER_LINKS") && outcome.stderr.contains("pigeon"), "{outcome:?}");
    }
}
