//! The provider, as a C program sees it through the installed libfabric. Each case is a process of its own.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use test_support::{build_dir, cards, compile_cases, has_release_build, succeed, within};

const DEADLINE_SECONDS: u32 = 60;

/// A folder with the C program, `cases`, and the provider under the name that libfabric looks for.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fabric");
    fs::create_dir_all(&folder).unwrap();
    let link = folder.join("libhawser-fi.so");
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(build_dir().join("libhawser.so"), link).unwrap();
    succeed(compile_cases("tests/fabric").args(["-lfabric", "-o"]).arg(folder.join("cases")));
    folder
});

/// Runs the C function `test_<case>`, which must succeed, and gives what it printed to standard error.
fn run(case: &str, links: &str) -> String {
    succeed(&mut command(case, links)).stderr
}

fn command(case: &str, links: &str) -> Command {
    let mut command = within(DEADLINE_SECONDS, BUILT.join("cases"));
    command.arg(format!("test_{case}")).env("FI_PROVIDER_PATH", &*BUILT).env("FI_PROVIDER", "hawser");
    command.env("HAWSER_LINKS", links);
    command
}

/// Cases in which nothing goes wrong must print nothing; the `failing` ones may log.
macro_rules! on_each_link {
    (quiet { $($quiet:ident),* $(,)? } failing { $($failing:ident),* $(,)? }) => {
        on_each_link!(shm: $($quiet)*; $($failing)*);
        on_each_link!(tcp: $($quiet)*; $($failing)*);
    };
    ($link:ident: $($quiet:ident)*; $($failing:ident)*) => {
        mod $link {
            $(#[test]
            fn $quiet() {
                assert_eq!(super::run(stringify!($quiet), stringify!($link)), "");
            })*
            $(#[test]
            fn $failing() {
                let printed = super::run(stringify!($failing), stringify!($link));
                assert!(!printed.contains("panicked"), "{printed}");
            })*
        }
    };
}

on_each_link! {
    quiet {
        untagged_forms, tagged_forms, sizes, vectors, inject_copies, tag_matching, directed_receive,
        undirected_receive_ignores_source, message_before_its_address, send_to_self, truncation, cancel, peek, claim,
        discard, multi_receive, selective_completion, default_flags, completion_levels, formats,
        queue_outgrows_its_size, failures_keep_their_place, blocking_read, signal, counters, counter_wait,
        removed_index_is_reused, threads, closing_is_silent, forked_child_is_harmless, client_and_server,
        sources_follow_the_address_vector, epoll_wakes_for_each_queue_alone, epoll_wakes_for_counters_and_events,
        poll_set, rma_forms, long_rma_from_a_stranger, addressing, refusals, remote_data, one_sided_counters,
        atomic_forms, each_operation_and_type_has_its_meaning, fence, every_collective, several_groups,
    }
    failing { killed_peer, closed_peer, restarted_server, exit_drains, keys, lost_member, injects_to_a_closed_endpoint }
}

#[test]
fn getinfo_answers_and_refuses() {
    assert_eq!(run("getinfo", "shm,tcp"), "");
}

#[test]
fn getinfo_meets_a_hint_or_refuses_it() {
    assert_eq!(run("no_hint_is_lowered", "shm,tcp"), "");
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
fn verbs_on_a_card_a_put_is_one_work_request() {
    assert_eq!(succeed(command("rma_by_the_card", "verbs").envs(cards::environment("mlx5"))).stderr, "");
}

#[test]
fn nodes_and_services_are_resolved() {
    assert!(run("resolution", "shm,tcp").contains("skips address 1 of 2: a peer's port is from 1 to 65535"));
}

#[test]
fn without_an_rdma_device_there_is_one_domain() {
    assert_eq!(run("one_domain", "shm,tcp"), "");
}

#[test]
fn event_queues_keep_what_is_written() {
    assert_eq!(run("event_queue", "shm,tcp"), "");
}

#[test]
fn insertions_and_registrations_are_announced() {
    assert_eq!(run("insertions_and_registrations_are_announced", "shm,tcp"), "");
}

#[test]
fn a_counter_wait_reports_an_earlier_failure_once() {
    assert_eq!(run("counter_wait_reports_an_earlier_failure_once", "shm"), "");
}

#[test]
fn a_signal_handler_can_exit_from_inside_a_call() {
    assert_eq!(run("exit_from_inside_a_call", "shm"), "");
}

#[test]
fn an_exit_handler_can_log() {
    let printed = run("warning_at_exit", "shm");
    assert_eq!(printed.lines().map(|line| line.contains("skips address")).collect::<Vec<_>>(), [true; 2], "{printed}");
}

#[test]
fn atomics_can_be_queried() {
    assert_eq!(run("atomic_queries", "shm,tcp"), "");
}

#[test]
fn address_sets_combine_and_collectives_check_their_arguments() {
    assert_eq!(run("sets_and_queries", "shm,tcp"), "");
}

#[test]
fn short_messages_allocate_nothing() {
    assert_eq!(run("no_allocation", "shm"), "");
}

#[test]
fn short_messages_make_no_system_call() {
    if has_release_build() {
        assert_eq!(run("no_system_call", "shm"), "");
    }
}

#[test]
fn objects_check_their_use() {
    assert_eq!(run("misuse", "shm,tcp").matches("at address 0").count(), 2);
}

#[test]
fn address_vectors_skip_bad_addresses_and_say_so() {
    assert!(run("address_vector", "shm,tcp").contains("fi_av_insert skips address 1 of 3"));
}

#[test]
fn a_bad_setting_fails_getinfo_and_is_named_once() {
    let printed = run("no_provider", "shm,pigeon");
    assert!(printed.contains("HAWSER_LINKS") && printed.contains("pigeon"), "{printed}");
    assert_eq!(printed.lines().count(), 1, "{printed}");
}

#[test]
fn the_library_links_no_libfabric_and_stays_loaded() {
    let library = BUILT.join("libhawser-fi.so");
    let dynamic = succeed(within(DEADLINE_SECONDS, "readelf").arg("--dynamic").arg(&library)).stdout;
    assert!(dynamic.contains("NODELETE") && !dynamic.contains("libfabric"), "{dynamic}");
}
