//! Jobs with a rank on another host.

use std::fs;
use std::process::Command;

use crate::job::{Cluster, assert_carried_by, lines_of};
use test_support::{finish, succeed};

#[test]
fn ranks_on_two_hosts_conform_over_tcp() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let outcome = succeed(cluster.job(2).arg(cluster.compile("tests/mpi/conformance.c")));
    assert_eq!(lines_of(0, &outcome.stdout).last(), Some(&"all passed"), "{outcome:?}");
    assert_carried_by("tcp", 2, &outcome);
}

#[test]
fn a_peer_that_no_allowed_link_reaches_fails_the_job() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let outcome = finish(cluster.job(2).env("HAWSER_LINKS", "shm").arg(cluster.compile("examples/halo.c")));
    assert!(!outcome.status.success() && !outcome.stdout.contains("answer"), "{outcome:?}");
    assert!(outcome.stderr.contains("HAWSER_LINKS"), "{outcome:?}");
}

/// The remote rank must get Hawser's variables, and `MINE` too, which `forward_mine` asks for in its own way.
#[track_caller]
fn assert_forwards(forward_mine: impl FnOnce(&Cluster, &mut Command)) {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let mut job = cluster.job(2);
    job.env("MINE", "kept").env("UNASKED", "lost").env("HAWSER_LINKS", "tcp").env("HAWSER_LOG", "dapl_core=debug");
    forward_mine(&cluster, &mut job);
    let outcome = succeed(job.arg("env"));

    let remote = lines_of(1, &outcome.stdout);
    let search_path = format!("FI_PROVIDER_PATH={}/lib/libfabric", cluster.tree.prefix().display());
    for variable in [&search_path, "FI_PROVIDER=hawser", "HAWSER_LINKS=tcp", "HAWSER_LOG=dapl_core=debug", "MINE=kept"]
    {
        assert!(remote.contains(&variable), "the remote rank lacks {variable}: {remote:#?}");
    }
    assert!(!remote.contains(&"UNASKED=lost"), "the agent let the environment through");
}

#[test]
fn forwarding_joins_the_users_x_option() {
    assert_forwards(|_, job| _ = job.args(["-x", "MINE"]));
}

#[test]
fn forwarding_joins_a_list_in_the_environment() {
    assert_forwards(|_, job| {
        job.env("OMPI_MCA_mca_base_env_list", "A=1+MINE").env("OMPI_MCA_mca_base_env_list_delimiter", "+");
    });
}

#[test]
fn forwarding_joins_a_list_on_the_command_line() {
    assert_forwards(|_, job| _ = job.args(["--mca", "mca_base_env_list", "MINE"]));
}

#[test]
fn forwarding_joins_a_list_in_the_users_parameter_file() {
    assert_forwards(|cluster, _| {
        let directory = cluster.tree.scratch().join(".openmpi");
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("mca-params.conf"), "mca_base_env_list = A=b:c;MINE\n").unwrap();
    });
}

#[test]
fn forwarding_joins_a_tuning_file() {
    assert_forwards(|cluster, job| {
        let file = cluster.tree.scratch().join("tuning");
        fs::write(&file, "-x MINE\n").unwrap();
        job.arg("--tune").arg(file);
    });
}
