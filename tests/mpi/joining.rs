//! Programs of Hawser's own API, which join a job under a launcher or at a meeting place.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use crate::job::{Cluster, DEADLINE_SECONDS, lines_of};
use crate::library::Mpi;
use test_support::{Outcome, SOURCE, finish, succeed, within};

fn example(cluster: &Cluster) -> PathBuf {
    compile(cluster, "examples/allreduce.c")
}

/// Builds a program of `hawser.h`, named by its path in the checkout.
pub fn compile(cluster: &Cluster, source: &str) -> PathBuf {
    let (prefix, program) = (cluster.tree.prefix(), cluster.tree.scratch().join("program"));
    let mut cc = within(DEADLINE_SECONDS, "cc");
    cc.args(["-std=c99", "-Wall", "-Wextra", "-Werror"]).arg(Path::new(SOURCE).join(source));
    cc.arg("-I").arg(prefix.join("include")).arg("-L").arg(prefix.join("lib")).arg("-lhawser");
    succeed(cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(prefix.join("lib")).arg("-o").arg(&program));
    program
}

#[track_caller]
fn assert_all_have_pi(size: usize, outcome: &Outcome) {
    for rank in 0..size {
        assert!(outcome.stdout.contains(&format!("rank {rank} of {size}: pi is 3.14159265")), "{outcome:?}");
    }
}

/// Starts `command` once for each of `ranks`, side by side, as an orchestrator would. It does not tell how they ended.
fn orchestrate(cluster: &Cluster, ranks: &str, settings: &[(&str, &str)], command: &[&OsStr]) -> Outcome {
    let script = r#"for rank in $0; do HAWSER_RANK=$rank "$@" & done; wait"#;
    finish(cluster.isolated().envs(settings.iter().copied()).args(["sh", "-c", script, ranks]).args(command))
}

#[test]
fn started_alone_it_is_a_job_of_one() {
    let Some(cluster) = Cluster::one_host() else { return };
    assert_all_have_pi(1, &succeed(cluster.isolated().arg(example(&cluster))));
}

#[test]
fn ranks_meet_through_open_mpis_pmix() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    assert_all_have_pi(6, &succeed(cluster.job(6).arg(example(&cluster))));
}

#[test]
fn ranks_meet_through_mpichs_pmi() {
    let Some(cluster) = Cluster::one_host() else { return };
    assert_all_have_pi(3, &succeed(cluster.run_without_hawser(Mpi::Mpich4, 3).arg(example(&cluster))));
}

#[test]
fn ranks_meet_in_a_folder_twice_and_leave_it_empty() {
    let Some(cluster) = Cluster::one_host() else { return };
    let (program, settings) = (example(&cluster), [("HAWSER_MEET", "./a Folder"), ("HAWSER_SIZE", "4")]);
    for _ in 0..2 {
        assert_all_have_pi(4, &orchestrate(&cluster, "3 2 1 0", &settings, &[program.as_ref()]));
        assert_eq!(fs::read_dir(cluster.tree.scratch().join("a Folder")).unwrap().count(), 0);
    }
}

#[test]
fn ranks_meet_at_a_port() {
    let Some(cluster) = Cluster::one_host() else { return };
    let settings = [("HAWSER_MEET", " LocalHost:7000"), ("HAWSER_SIZE", "4"), ("HAWSER_KEY", "a key")];
    assert_all_have_pi(4, &orchestrate(&cluster, "3 2 1 0", &settings, &[example(&cluster).as_ref()]));
}

#[test]
fn a_job_that_cannot_meet_fails_and_names_the_absent_ranks() {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = example(&cluster);
    for place in ["./folder", "127.0.0.1:7000"] {
        let settings =
            [("HAWSER_MEET", place), ("HAWSER_SIZE", "4"), ("HAWSER_KEY", "k"), ("HAWSER_JOIN_TIMEOUT", "1")];
        let outcome = orchestrate(&cluster, "0 1", &settings, &[program.as_ref()]);
        assert!(outcome.stdout.is_empty() && outcome.stderr.contains("2-3 did not come"), "{outcome:?}");
        assert!(outcome.stderr.contains("rank 1 of 4"), "{outcome:?}");
    }
}

#[test]
fn a_rank_with_another_key_is_kept_out() {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = example(&cluster);
    for place in ["./folder", "127.0.0.1:7000"] {
        let settings = [("HAWSER_MEET", place), ("HAWSER_SIZE", "2"), ("HAWSER_JOIN_TIMEOUT", "1")];
        let command = ["sh".as_ref(), "-c".as_ref(), r#"HAWSER_KEY=key$HAWSER_RANK "$0""#.as_ref(), program.as_ref()];
        let outcome = orchestrate(&cluster, "0 1", &settings, &command);
        assert!(outcome.stdout.is_empty() && outcome.stderr.contains("HAWSER_KEY"), "{outcome:?}");
    }
}

#[test]
fn the_check_shows_each_pair_of_hosts() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    let outcome = succeed(cluster.job(6).env_remove("HAWSER_LOG").arg(cluster.tree.hawser()).arg("check"));
    let lines = lines_of(0, &outcome.stdout);
    let links: Vec<_> = lines[1..7].iter().filter_map(|row| row.split_whitespace().nth(2)).collect();
    assert_eq!(links, ["shm", "tcp", "tcp", "shm", "tcp", "shm"], "{outcome:?}");
    assert_eq!(lines.last(), Some(&"Every pair of 6 ranks on 3 hosts is connected"));
}

#[test]
fn the_check_fails_and_names_ranks_that_no_link_joins() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let outcome = finish(cluster.job(2).env("HAWSER_LINKS", "shm").arg(cluster.tree.hawser()).arg("check"));
    assert!(!outcome.status.success(), "{outcome:?}");
    assert!(outcome.stdout.contains("cannot reach rank 1") && outcome.stdout.contains("HAWSER_LINKS"), "{outcome:?}");
}

#[test]
fn alone_the_check_tries_each_link() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = succeed(cluster.isolated().arg(cluster.tree.hawser()).arg("check"));
    for link in ["shm ", "tcp "] {
        let row = outcome.stdout.lines().find_map(|line| line.strip_prefix(link)).unwrap_or_default();
        let figures: Vec<f64> = row.split_whitespace().filter_map(|figure| figure.parse().ok()).collect();
        assert!(matches!(figures[..], [latency, bandwidth] if latency > 0.0 && bandwidth > 0.0), "{outcome:?}");
    }
}

#[test]
fn the_benchmark_measures_between_hosts() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let outcome = succeed(cluster.job(2).arg(cluster.tree.hawser()).args(["bench", "--sizes", "8"]));
    // Open MPI tags each piece of a line.
    let output = outcome.stdout.replace("[1,0]<stdout>:", "");
    let [hosts, _, headings, row] = output.lines().collect::<Vec<_>>()[..] else { panic!("{outcome:?}") };
    assert!(
        hosts.ends_with("rank 1 on far2") && headings.starts_with("tcp") && row.trim().starts_with("8 "),
        "{outcome:?}"
    );
}
