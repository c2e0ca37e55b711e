//! MPI's windows, by the random mix and the cases in `windows/`. `TEST_SEED` and `TEST_SCALE` vary the mix.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{SOURCE, succeed, variable, within};

use crate::job::{Cluster, DEADLINE_SECONDS};
use crate::library::Mpi;
use crate::report::Report;

fn program(mpi: Mpi) -> PathBuf {
    mpi.compile("tests/mpi/windows", &[])
}

/// Hawser must have carried every operation that the program counted.
#[track_caller]
fn assert_mix_passes(job: &mut Command, mpi: Mpi, rounds: usize, variant: &str) {
    let seed = variable("TEST_SEED", 0) * 1000 + mpi as usize * 100 + rounds + variant.len();
    let rounds = rounds * variable("TEST_SCALE", 1);
    job.arg(program(mpi)).args(["mix", &seed.to_string(), &rounds.to_string(), variant]);
    let (report, outcome) = Report::of_job(job);
    let counted = outcome.stdout.split_whitespace().find_map(|word| word.parse::<u64>().ok());
    assert!(counted.is_some_and(|counted| (1..=report.one_sided).contains(&counted)), "{job:?}: {outcome:?}");
}

fn mix(link: &str, ranks: usize, rounds: usize, variant: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        assert_mix_passes(cluster.run(mpi, ranks).env("HAWSER_LINKS", link), mpi, rounds, variant);
    }
}

/// Gives what the case printed.
#[track_caller]
fn passes(link: &str, mpi: Mpi, case: &str) -> Option<String> {
    let cluster = Cluster::one_host()?;
    let (report, outcome) = Report::of_job(cluster.run(mpi, 2).env("HAWSER_LINKS", link).arg(program(mpi)).arg(case));
    assert!(outcome.stdout.contains(&format!("passed {case}")) && report.one_sided > 0, "{mpi:?}: {outcome:?}");
    Some(outcome.stdout)
}

fn passes_on(links: &[&str], case: &str) {
    for mpi in Mpi::chosen() {
        links.iter().for_each(|link| _ = passes(link, mpi, case));
    }
}

#[test]
fn two_ranks_on_shm() {
    mix("shm", 2, 24, "");
}

#[test]
fn three_ranks_on_tcp() {
    mix("tcp", 3, 6, "");
}

#[test]
fn threads_with_windows_of_their_own() {
    mix("shm", 2, 3, "threads");
}

#[test]
fn cross_memory_attach_may_be_forbidden() {
    mix("shm", 3, 6, "forbidden");
}

#[test]
fn neighbours_and_distant_ranks_share_windows() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    assert_mix_passes(&mut cluster.run(Mpi::OpenMpi4, 4), Mpi::OpenMpi4, 3, "");
}

#[test]
fn threads_share_a_window() {
    passes_on(&["shm", "tcp"], "threads_on_one");
}

#[test]
fn a_target_need_make_no_call() {
    passes_on(&["shm", "tcp"], "computing_target");
}

#[test]
fn a_neighbour_need_not_even_run() {
    passes_on(&["shm"], "stopped_target");
}

#[test]
fn a_waiting_neighbour_runs_commands() {
    passes_on(&["shm"], "waiting_target");
}

#[test]
fn a_burst_of_accumulates_keeps_its_order() {
    passes_on(&["shm", "tcp"], "bursts");
}

#[test]
fn attributes_describe_the_programs_window() {
    passes_on(&["shm", "tcp"], "attributes");
}

#[test]
fn fortran_sees_the_programs_window() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        for binding in mpi.fortran_bindings() {
            let program = mpi.compile("tests/mpi/window_attributes.F90", &[binding, "-fallow-argument-mismatch"]);
            assert_eq!(Report::of_job(cluster.run(mpi, 2).arg(program)).0.one_sided, 2, "{mpi:?} {binding}");
        }
    }
}

#[test]
fn small_windows_map_nothing_and_reuse_their_memory() {
    passes_on(&["shm"], "many_windows");
}

#[test]
fn an_unmapped_address_in_a_dynamic_window_is_an_error() {
    passes_on(&["shm", "tcp"], "unmapped_address");
}

#[test]
fn memory_need_not_be_attached_where_the_mpi_allows_that() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen().into_iter().filter(|&mpi| mpi != Mpi::OpenMpi5) {
        let mut job = cluster.run(mpi, 2);
        job.env("OMPI_MCA_osc", "pt2pt").arg(program(mpi)).arg("memory_not_offered");
        assert_eq!(Report::of_job(&mut job).0.one_sided, 2, "{mpi:?}");
    }
}

#[test]
fn memory_may_be_freed_before_its_window() {
    passes_on(&["shm"], "memory_freed_first");
}

#[test]
fn freeing_a_posted_window_leaks_nothing() {
    let Some(cluster) = Cluster::one_host() else { return };
    Report::of_job(cluster.run(Mpi::OpenMpi4, 2).arg(program(Mpi::OpenMpi4)).arg("left_posted"));
}

#[test]
fn errors_have_the_mpis_own_classes() {
    let Some(cluster) = Cluster::one_host() else { return };
    let observed =
        |output: &str| Vec::from_iter(output.lines().filter(|line| line.starts_with("observed")).map(String::from));
    for mpi in Mpi::chosen() {
        let alone = observed(&succeed(cluster.run_without_hawser(mpi, 2).arg(program(mpi)).arg("errors")).stdout);
        assert!(!alone.is_empty());
        assert_eq!(passes("shm", mpi, "errors").map(|output| observed(&output)), Some(alone), "{mpi:?}");
    }
}

#[test]
fn a_dead_peer_fails_a_get_a_lock_and_a_fence() {
    let Some(cluster) = Cluster::one_host() else { return };
    for link in ["shm", "tcp"] {
        let mut job = cluster.run(Mpi::OpenMpi4, 2);
        job.env("HAWSER_LINKS", link).args(["--mca", "orte_allowed_exit_without_sync", "1"]);
        let outcome = succeed(job.arg(program(Mpi::OpenMpi4)).arg("dead_peer"));
        let names_it =
            |line: &&str| line.contains("in Hawser") && (line.contains("rank 1") || line.contains("member 1"));
        assert_eq!(outcome.stdout.lines().filter(names_it).count(), 3, "{link}: {outcome:?}");
    }
}

#[test]
fn a_dead_reader_on_another_host_fails_a_lock() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    let mut job = cluster.run(Mpi::OpenMpi4, 4);
    job.env(crate::cases::EARLY_LEAVING, "1").args(["--mca", "orte_allowed_exit_without_sync", "1"]);
    let outcome = succeed(job.arg(program(Mpi::OpenMpi4)).arg("dead_reader"));
    assert!(outcome.stdout.contains("MPI_Win_lock failed in Hawser: rank 3 "), "{outcome:?}");
}

#[test]
fn the_coarray_example_runs() {
    let Some(cluster) = Cluster::one_host() else { return };
    let (source, program) = (Path::new(SOURCE).join("examples/coarrays.f90"), cluster.tree.scratch().join("coarrays"));
    succeed(within(DEADLINE_SECONDS, "caf.openmpi").arg(source).arg("-o").arg(&program));
    for link in ["shm", "tcp"] {
        let (report, outcome) = Report::of_job(cluster.run(Mpi::OpenMpi4, 2).env("HAWSER_LINKS", link).arg(&program));
        assert!(outcome.stdout.contains("the answer is correct on 2 images") && report.one_sided > 0, "{outcome:?}");
    }
}
