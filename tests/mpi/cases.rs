//! Ordinary jobs that a transport can easily get wrong. Most are in `cases.c`.

use std::path::PathBuf;
use std::process::Command;

use test_support::{Outcome, succeed};

use crate::job::Cluster;
use crate::library::Mpi;
use crate::report::Report;

/// How many messages the case `plain` sends.
pub const PLAIN_MESSAGES: u64 = 4;

pub fn program(mpi: Mpi) -> PathBuf {
    mpi.compile("tests/mpi/cases.c", &[])
}

#[track_caller]
pub fn assert_plain_is_carried(job: &mut Command, mpi: Mpi) -> Outcome {
    let (report, outcome) = Report::of_job(job.arg(program(mpi)).arg("plain"));
    assert!(outcome.stdout.contains("passed plain") && report.messages == PLAIN_MESSAGES, "{mpi:?}: {outcome:?}");
    outcome
}

/// Runs a case on an MPI, with Hawser carrying its messages.
#[track_caller]
fn carried(cluster: &Cluster, mpi: Mpi, case: &str) -> Outcome {
    let (report, outcome) = Report::of_job(cluster.run(mpi, 2).arg(program(mpi)).arg(case));
    assert!(outcome.stdout.contains(&format!("passed {case}")) && report.messages > 0, "{mpi:?}: {outcome:?}");
    outcome
}

fn passes(case: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        carried(&cluster, mpi, case);
    }
}

/// Whatever the case observes on an MPI alone, it must also observe with Hawser.
fn matches_the_mpi(case: &str) {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let alone = succeed(cluster.run_without_hawser(mpi, 2).arg(program(mpi)).arg(case)).stdout;
        let with_hawser = carried(&cluster, mpi, case).stdout;
        assert!(alone.contains("observed"), "{mpi:?}: {alone}");
        for line in alone.lines().filter(|line| line.starts_with("observed")) {
            assert!(with_hawser.lines().any(|found| found == line), "{mpi:?} alone {line}, but now:\n{with_hawser}");
        }
    }
}

macro_rules! cases {
    ($($test:ident: $check:ident($case:literal),)*) => {$(
        #[test]
        fn $test() {
            $check($case);
        }
    )*};
}

cases! {
    a_matched_receive_fills_a_vector: passes("matched_vector"),
    a_persistent_send_takes_the_right_row_of_a_subarray: passes("persistent_subarray"),
    a_permutation_without_gaps_is_not_taken_for_plain_bytes: passes("permutation"),
    a_matched_receive_completes_a_synchronous_send: passes("matched_ssend"),
    a_send_is_either_cancelled_or_delivered: passes("cancelled_send"),
    ranks_of_one_host_share_a_communicator_and_a_window: passes("shared_memory"),
    one_probe_finds_what_was_sent_before_a_barrier: passes("probe_after_barrier"),
    a_barrier_delivers_to_posted_receives: passes("received_by_barrier"),
    disconnecting_waits_for_a_freed_send: passes("disconnected"),
    open_mpis_waitall_returns_at_a_failure: passes("failed_waitall"),
    files_work_beside_messages: passes("file_access"),
    partitions_and_the_buffers_of_communicators_work_beside_messages: passes("newer_calls"),
    a_communicator_can_be_freed_from_atexit: passes("freed_at_exit"),
    a_collective_in_a_deferred_callback_harms_no_later_communicator: passes("deferred_callback"),
    a_callback_of_finalize_can_still_send: passes("finalize_callback"),
    a_waiting_rank_keeps_the_mpis_own_work_moving: passes("progress"),
    starting_a_collective_does_not_disturb_the_mpis_duplicates: passes("overlapping_duplicates"),
    a_function_taken_from_the_mpis_handle_is_carried_too: passes("looked_up"),
    the_last_of_many_messages_can_be_received_first: passes("backlog"),
    finalize_does_not_wait_for_sends_that_nobody_receives: passes("never_received"),
    tags_have_the_mpis_own_range: matches_the_mpi("high_tags"),
    errors_have_the_mpis_own_classes: matches_the_mpi("errors"),
}

#[test]
fn a_send_completes_unreceived_wherever_the_mpis_does() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let alone = succeed(cluster.run_without_hawser(mpi, 2).arg(program(mpi)).arg("unreceived")).stdout;
        let mut job = cluster.run(mpi, 2);
        job.envs(alone.lines().filter_map(|line| line.split_once('=')));
        let (report, _) = Report::of_job(job.arg(program(mpi)).arg("send_first"));
        assert!(report.messages > 0, "{mpi:?}: {alone}");
    }
}

#[test]
fn finalize_waits_for_a_receiver_that_is_later_than_the_close_timeout() {
    let Some(cluster) = Cluster::one_host() else { return };
    let late_by = hawser_transport::limits::CLOSE_TIMEOUT.as_secs() + 1;
    let mut job = cluster.run(Mpi::OpenMpi4, 2);
    job.env("LATE_BY", late_by.to_string()).arg(program(Mpi::OpenMpi4)).arg("late_receiver");
    assert_eq!(Report::of_job(&mut job).0.messages, 1);
}

#[test]
fn a_report_that_one_rank_asks_for_covers_the_job() {
    let Some(cluster) = Cluster::one_host() else { return };
    for mpi in Mpi::chosen() {
        let mut job = cluster.run(mpi, 1);
        job.arg(program(mpi)).args(["plain", ":", "-n", "1", "env", "HAWSER_REPORT=on"]).arg(program(mpi)).arg("plain");
        assert_eq!(Report::of(&succeed(&mut job)).messages, PLAIN_MESSAGES);
    }
}

#[test]
fn the_users_settings_for_the_mpis_libfabric_do_no_harm() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mut job = cluster.run(Mpi::OpenMpi4, 2);
    assert_plain_is_carried(job.env("OMPI_MCA_mtl_ofi_provider_exclude", "shm"), Mpi::OpenMpi4);
}

/// Shared memory counts as a file.
#[test]
fn a_limit_on_the_size_of_files_kills_no_rank() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mut job = cluster.run(Mpi::OpenMpi4, 2);
    job.args(["bash", "-c", r#"ulimit -f 10000 && exec "$@""#, "-"]);
    assert!(succeed(job.arg(program(Mpi::OpenMpi4)).arg("plain")).stdout.contains("passed plain"));
}

#[test]
fn a_programs_arguments_may_look_like_the_launchers() {
    let Some(cluster) = Cluster::one_host() else { return };
    let arguments = ["--envlist", "a", "-genvnone", "--mca", "pml", "ob1", "-x", "LD_PRELOAD=mine"];
    for mpi in Mpi::chosen() {
        let outcome = succeed(cluster.run(mpi, 1).arg("echo").args(arguments));
        assert_eq!(outcome.stdout.trim_end(), arguments.join(" "), "{mpi:?}");
    }
}

#[test]
fn a_dead_peer_is_an_error_that_names_it() {
    let Some(cluster) = Cluster::one_host() else { return };
    for link in ["shm", "tcp"] {
        let mut job = cluster.run(Mpi::OpenMpi4, 2);
        job.env("HAWSER_LINKS", link).args(["--mca", "orte_allowed_exit_without_sync", "1"]);
        let outcome = succeed(job.arg(program(Mpi::OpenMpi4)).arg("dead_peer"));
        let names_it = |line: &&str| line.contains("in Hawser") && line.contains("rank 1");
        assert_eq!(outcome.stdout.lines().filter(names_it).count(), 2, "{link}: {outcome:?}");
    }
}

/// Lets a rank leave `MPI_Finalize` before the others have called it, as MPICH may.
pub const EARLY_LEAVING: &str = "OMPI_MCA_async_mpi_finalize";

/// Runs a case with `variable` set, on three ranks that are connected only as they talk.
fn among_strangers(case: &str, variable: &str) -> Option<Outcome> {
    let cluster = Cluster::one_host()?;
    let mut job = cluster.run(Mpi::OpenMpi4, 3);
    job.env("HAWSER_LINKS", "tcp").env(variable, "1");
    Some(succeed(job.args(["--mca", "orte_allowed_exit_without_sync", "1"]).arg(program(Mpi::OpenMpi4)).arg(case)))
}

fn assert_dead_stranger_is_found(variable: &str) {
    let Some(outcome) = among_strangers("dead_stranger", variable) else { return };
    assert!(outcome.stdout.contains("MPI_Recv failed in Hawser: rank 1 "), "{outcome:?}");
}

#[test]
fn a_receive_from_any_source_fails_when_a_member_dies_unconnected() {
    assert_dead_stranger_is_found("POLLS");
}

#[test]
fn where_a_dead_member_may_have_finalized_the_receive_fails_once_nobody_can_send() {
    assert_dead_stranger_is_found(EARLY_LEAVING);
}

#[test]
fn a_receive_from_any_source_outlasts_a_member_that_finalizes_unconnected() {
    let Some(outcome) = among_strangers("finalized_stranger", EARLY_LEAVING) else { return };
    assert!(outcome.stdout.contains("passed finalized_stranger"), "{outcome:?}");
}

#[test]
fn a_receive_from_any_source_takes_the_message_that_was_probed() {
    let Some(cluster) = Cluster::one_host() else { return };
    let (_, outcome) =
        Report::of_job(cluster.run(Mpi::OpenMpi4, 3).arg(program(Mpi::OpenMpi4)).arg("probed_comes_first"));
    assert!(outcome.stdout.contains("passed probed_comes_first"), "{outcome:?}");
}
