//! Real MPI jobs under `hawser run`, from a tree that was installed and then moved.

mod collectives;
mod job;
mod joining;
mod one_sided;
mod remote;
#[cfg(feature = "verbs")]
mod verbs;
mod wire_up;

use std::fs;

use job::{Cluster, assert_carried_by, lines_of};
use test_support::{finish, succeed};

fn conformance(link: &str, ranks: usize, checks: &[&str]) {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = cluster.compile("tests/mpi/conformance.c");
    // MPI's own collectives are part of what the provider must carry.
    let settings = [("HAWSER_LINKS", link), ("HAWSER_COLLECTIVES", "off")];
    let outcome = succeed(cluster.job(ranks).envs(settings).arg(program).args(checks));
    assert_eq!(lines_of(0, &outcome.stdout).last(), Some(&"all passed"), "{outcome:?}");
    assert_carried_by(link, ranks, &outcome);
}

fn hpc_challenge(link: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    let directory = cluster.tree.scratch();
    fs::write(directory.join("hpccinf.txt"), include_str!("hpccinf.txt")).expect("the input is written");
    let outcome = succeed(cluster.job(4).envs([("HAWSER_LINKS", link), ("HAWSER_REPORT", "on")]).arg("hpcc"));
    assert_carried_by(link, 4, &outcome);
    let collectives = collectives::Report::of(&outcome);
    assert!(["Allreduce", "Alltoall", "Bcast"].iter().all(|&name| collectives.rows[name][1] > 0), "{collectives:?}");

    let report = fs::read_to_string(directory.join("hpccoutf.txt")).expect("hpcc writes a report");
    for line in ["Success=1", "HPL_N=600", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"] {
        assert!(report.lines().any(|found| found == line), "no {line} in:\n{report}");
    }
    assert!(report.contains("End of HPC Challenge tests.") && !report.contains("FAILED"), "{report}");
}

/// The tests that every link must pass.
macro_rules! over_link {
    ($link:ident) => {
        mod $link {
            const LINK: &str = stringify!($link);

            #[test]
            fn two_ranks_conform() {
                super::conformance(LINK, 2, &[]);
            }

            #[test]
            fn four_ranks_conform() {
                super::conformance(LINK, 4, &[]);
            }

            #[test]
            fn threads_converse_at_once() {
                super::conformance(LINK, 2, &["threads"]);
            }

            #[test]
            fn hpc_challenge_succeeds() {
                super::hpc_challenge(LINK);
            }
        }
    };
}

over_link!(shm);
over_link!(tcp);

#[test]
fn by_default_the_demo_runs_on_shared_memory() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = succeed(cluster.job(3).arg(cluster.compile("examples/halo.c")).args(["50", "500"]));
    assert!(outcome.stdout.contains("the answer is correct"), "{outcome:?}");
    assert_carried_by("shm", 3, &outcome);
}

#[test]
fn a_healthy_job_prints_nothing_of_hawsers() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome =
        succeed(cluster.job(2).env_remove("HAWSER_LOG").arg(cluster.compile("examples/halo.c")).args(["8", "9"]));
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_job_whose_ranks_cannot_find_the_provider_fails() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = finish(cluster.job(2).args(["-x", "FI_PROVIDER_PATH=/"]).arg(cluster.compile("examples/halo.c")));
    assert!(!outcome.status.success() && !outcome.stdout.contains("answer"), "{outcome:?}");
    assert!(outcome.stderr.contains("PML cm cannot be selected"), "{outcome:?}");
}

#[test]
fn a_rank_with_a_bad_setting_fails_the_job_and_names_it() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = finish(cluster.job(2).args(["-x", "HAWSER_LINKS=pigeon"]).arg(cluster.compile("examples/halo.c")));
    assert!(!outcome.status.success() && !outcome.stdout.contains("answer"), "{outcome:?}");
    assert!(outcome.stderr.contains("HAWSER_LINKS") && outcome.stderr.contains("pigeon"), "{outcome:?}");
}
