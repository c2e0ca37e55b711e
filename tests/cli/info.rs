//! `hawser info`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{hawser, imitate_mpich_on_ch3};
use test_support::{Tree, succeed, within};

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command).stdout).expect("the output is JSON")
}

fn entry<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().and_then(|entries| entries.iter().find(|entry| entry[key] == value));
    found.unwrap_or_else(|| panic!("no {value} in {list}"))
}

#[test]
fn json_describes_the_tree_the_settings_and_the_mpi() {
    let tree = Tree::install();
    let report = report(hawser(&tree, &["info", "--json"]).env("HAWSER_LINKS", " TCP, "));
    assert_eq!(report["provider"], json!(tree.prefix().join("lib/libfabric/libhawser-fi.so")));
    assert_eq!(entry(&report["settings"], "name", "HAWSER_LINKS")["value"], "tcp");
    assert_eq!(entry(&report["links"], "name", "shm")["allowed"], false);
    assert_eq!(entry(&report["links"], "name", "tcp")["available"], true);
    assert_eq!(entry(&report["limits"], "name", "max_inject")["value"], hawser_transport::limits::MAX_INJECT);
    assert_eq!(entry(&report["launchers"], "mpi", "Open MPI")["libfabric"], true);
}

#[test]
fn it_says_when_the_registration_cache_is_off_and_why() {
    test_support::in_own_process(|| {
        let tree = Tree::install();
        assert_eq!(report(&mut hawser(&tree, &["info", "--json"]))["registration_cache"]["available"], true);

        test_support::forbid(&[libc::SYS_userfaultfd]);
        let text = succeed(&mut hawser(&tree, &["info"])).stdout;
        let state = text.lines().skip_while(|line| *line != "Registration cache").nth(1).expect("a section");
        assert!(state.starts_with("  off") && state.contains("userfaultfd"), "{state}");
    });
}

#[test]
fn what_is_missing_comes_with_advice() {
    let tree = Tree::install();
    fs::remove_dir_all(tree.prefix().join("lib")).unwrap();
    let missing = || {
        let mut command = within(60, "env");
        command.arg(format!("PATH={}", tree.scratch().display())).arg(tree.hawser()).arg("info");
        succeed(&mut command).stdout.split_once("\nMissing\n").expect("a section").1.to_owned()
    };
    let advice = missing();
    assert!(advice.contains("make install") && advice.contains("openmpi-bin"), "{advice}");

    imitate_mpich_on_ch3(tree.scratch());
    assert!(!missing().contains("mpiexec"), "an MPI needs no libfabric");
}
