//! Jobs over an RDMA device, which between them use every connection manager.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use crate::job::{Cluster, assert_carried_by, compile, lines_of, links_of};
use crate::library::Mpi;
use crate::{collectives, mix};
use test_support::{Outcome, succeed, within};

const RANKS: usize = 4;
const CONFORMANCE: &str = "tests/mpi/conformance.c";

/// Jobs take turns, since they have no network of their own and may have only two cores.
pub fn alone<T>(run: impl FnOnce(&Cluster) -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    run(&Cluster::with_device())
}

#[track_caller]
pub fn assert_all_passed(outcome: &Outcome) {
    assert_eq!(lines_of(0, &outcome.stdout).last(), Some(&"all passed"), "{outcome:?}");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn four_ranks_conform_over_libfabric() {
    let outcome = alone(|cluster| {
        let mut job = cluster.libfabric_job(RANKS);
        succeed(job.envs([("HAWSER_LINKS", "verbs"), ("HAWSER_CM", "cma")]).arg(compile(CONFORMANCE)))
    });
    assert_all_passed(&outcome);
    assert_carried_by("verbs", RANKS, &outcome);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn the_mix_passes_with_threads() {
    alone(|cluster| {
        let mut job = cluster.run(Mpi::OpenMpi4, 2);
        job.envs([("HAWSER_LINKS", "verbs"), ("HAWSER_CM", "ucm")]);
        mix::assert_passes(job, Mpi::OpenMpi4, 3, "multiple", &["verbs"]);
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn windows_work() {
    let outcome = alone(|cluster| {
        succeed(cluster.libfabric_job(2).env("HAWSER_LINKS", "verbs").arg(compile("tests/mpi/one_sided.c")))
    });
    assert_all_passed(&outcome);
    assert_carried_by("verbs", 2, &outcome);
}

/// Ranks 2 and 3 offer no shm, so to the others they are as ranks on other hosts.
#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn one_job_mixes_shared_memory_and_verbs() {
    let checks = ["sizes", "wildcards", "collectives"];
    let outcome = alone(|cluster| {
        let mut job = cluster.job(2);
        job.arg(compile(CONFORMANCE)).args(checks);
        succeed(job.args([":", "-n", "2", "env", "HAWSER_LINKS=verbs"]).arg(compile(CONFORMANCE)).args(checks))
    });
    assert_all_passed(&outcome);
    for rank in 0..RANKS {
        let mut links = links_of(rank, &outcome);
        links.sort_unstable();
        assert_eq!(links, [if rank < 2 { "shm" } else { "verbs" }, "verbs", "verbs"], "rank {rank}: {outcome:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn sixteen_ranks_connect_all_pairs_under_each_manager() {
    alone(|cluster| {
        for manager in ["scm", "cma", "ucm"] {
            let settings = [("HAWSER_LINKS", "verbs"), ("HAWSER_CM", manager), ("HAWSER_CONNECT", "all")];
            crate::wire_up::assert_meshes(cluster, cluster.job(16).envs(settings), &[], &["verbs"; 15]);
        }
    });
}

/// The jobs above take the first of these domains.
#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn each_device_is_a_domain() {
    let listing =
        alone(|cluster| succeed(within(60, cluster.tree.hawser()).args(["run", "--", "fi_info", "-v"]))).stdout;
    let domains: Vec<_> = listing.split("fi_domain_attr:").skip(1).collect();
    assert!(!domains.is_empty(), "{listing}");
    for domain in domains {
        let values = |field| domain.lines().filter_map(move |line| line.trim().strip_prefix(field));
        let [name, _fabric, device] = values("name: ").collect::<Vec<_>>()[..] else { panic!("{listing}") };
        assert_eq!(name, device);
        let folder = fs::canonicalize(Path::new("/sys/class/infiniband").join(name)).expect("the device exists");
        let pci = values("pci: ").next().expect("the device is described");
        assert!(folder.iter().any(|part| part == if pci == "none" { "virtual" } else { pci }), "{folder:?}: {listing}");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn preloaded_collectives_conform() {
    let report = alone(|cluster| {
        let mut job = cluster.job(3);
        job.env("HAWSER_LINKS", "verbs").arg(collectives::program(Mpi::OpenMpi4));
        collectives::passed(job.args(["movers", "reductions", "progress"]))
    });
    report.assert_all_collectives_carried(&["verbs"]);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn the_check_names_each_ranks_port() {
    let outcome = alone(|cluster| {
        let mut job = cluster.job(2);
        succeed(job.env_remove("HAWSER_LOG").env("HAWSER_LINKS", "verbs").arg(cluster.tree.hawser()).arg("check"))
    });
    let output = outcome.stdout.replace("[1,0]<stdout>:", "");
    let choices: Vec<_> = output.lines().filter_map(|line| line.split_once(", rank")?.1.split_once(": ")).collect();
    assert_eq!(choices.iter().flat_map(|(ranks, _)| ranks.split(',')).count(), 2, "{output}");
    for (_, choice) in choices {
        let (device, _) = choice.split_once(':').unwrap();
        assert!(Path::new("/sys/class/infiniband").join(device).exists() && choice.contains(": "), "{output}");
    }
    assert!(output.contains("  connections: ") && !output.contains("none on verbs"), "{output}");
}
