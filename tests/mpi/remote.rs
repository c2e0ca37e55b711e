//! Jobs with a rank on another host.

use std::fs;
use std::process::Command;

use crate::job::{Cluster, lines_of};
use crate::library::Mpi;
use crate::{cases, mix};
use test_support::succeed;

#[test]
fn the_mix_passes_between_hosts() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    for mpi in Mpi::chosen() {
        mix::assert_passes(cluster.run(mpi, 2), mpi, 20, "single", &["tcp"]);
    }
}

#[test]
fn the_mix_passes_within_and_between_hosts() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    mix::assert_passes(cluster.run(Mpi::OpenMpi4, 5), Mpi::OpenMpi4, 10, "single", &["shm", "tcp"]);
}

#[test]
fn hawser_reaches_ranks_from_which_hydra_withholds_the_environment() {
    let Some(cluster) = Cluster::one_host() else { return };
    cases::assert_plain_is_carried(cluster.run(Mpi::Mpich4, 2).arg("-genvnone"), Mpi::Mpich4);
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
    let adapters = remote.iter().find_map(|variable| variable.strip_prefix("DAT_OVERRIDE="));
    assert!(adapters.is_some_and(|file| fs::exists(file).unwrap()), "{remote:#?}");
    for variable in ["LD_PRELOAD=libhawser-mpi.so", "HAWSER_LINKS=tcp", "HAWSER_LOG=dapl_core=debug", "MINE=kept"] {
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

#[test]
fn a_libfabric_program_gets_hawser_on_every_host() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let outcome = succeed(cluster.job(2).arg("fi_info"));
    for rank in 0..2 {
        let mut providers = lines_of(rank, &outcome.stdout);
        providers.retain(|line| line.starts_with("provider: "));
        providers.dedup();
        assert_eq!(providers, ["provider: hawser"], "{outcome:?}");
    }
}
