//! The provider, as a C program sees it through the installed libfabric. Each case is a process of its own.

#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

const DEADLINE: Duration = Duration::from_secs(60);

/// A folder with the C program, `cases`, and the provider under the name that libfabric looks for.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fabric");
    fs::create_dir_all(&folder).unwrap();
    let link = folder.join("libhawser-fi.so");
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(build_provider(), link).unwrap();

    let sources = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fabric")).unwrap();
    let sources = sources.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("c".as_ref()));
    let mut cc = Command::new("cc");
    cc.args(["-g", "-Wall", "-Wextra", "-pthread", "-rdynamic", "-o"]).arg(folder.join("cases"));
    output_of(cc.args(sources).args(["-lfabric", "-ldl"]));
    folder
});

/// Cargo builds no `cdylib` for another package's tests, so they take the one that users get.
fn build_provider() -> PathBuf {
    output_of(Command::new("make").args(["-C", env!("CARGO_MANIFEST_DIR"), "build"]).env_remove("MAKEFLAGS"));
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release").join("libhawser.so")
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the C function `test_<case>`, which must succeed, and gives what it printed to standard error.
fn run(case: &str, links: &str) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(BUILT.join("cases"));
    command.arg(format!("test_{case}")).env("FI_PROVIDER_PATH", &*BUILT).env("FI_PROVIDER", "hawser");
    command.env("HAWSER_LINKS", links).env_remove("HAWSER_LOG").env_remove("FI_LOG_LEVEL");
    command.stdin(Stdio::null()).stderr(File::options().append(true).open(&log).unwrap());
    let mut child = command.process_group(0).spawn().unwrap();
    let group = Pid::from_child(&child);
    let (ended, end) = mpsc::channel();
    std::thread::spawn(move || ended.send(child.wait().unwrap()));
    let status = end.recv_timeout(DEADLINE);
    if status.is_err() {
        kill_process_group(group, Signal::KILL).unwrap();
    }
    let printed = fs::read_to_string(&log).unwrap();
    assert!(status.is_ok_and(|status| status.success()), "{case} over {links} gave {status:?}:\n{printed}");
    printed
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
    failing { killed_peer, closed_peer, restarted_server, exit_drains, keys, lost_member }
}

#[test]
fn getinfo_answers_and_refuses() {
    assert_eq!(run("getinfo", "shm,tcp"), "");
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
    let dynamic = output_of(Command::new("readelf").arg("--dynamic").arg(&library));
    assert!(dynamic.contains("NODELETE") && !dynamic.contains("libfabric"), "{dynamic}");
}
