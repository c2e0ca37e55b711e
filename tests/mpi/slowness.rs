//! What `hawser run --report` says of a job in which rank 2 is slow.

use std::fs;

use serde_json::{Value, json};
use test_support::{Outcome, finish, succeed};

use crate::job::Cluster;
use crate::library::Mpi;
use crate::status::program;

fn run(cluster: &Cluster, flags: &[&str], mpi: Mpi) -> Outcome {
    succeed(cluster.run_with(flags, mpi, 4).arg(program(mpi)).args(["unbalanced", "</script><b>"]))
}

#[test]
fn the_report_names_the_slow_rank_the_calls_and_the_traffic() {
    let Some(cluster) = Cluster::three_hosts() else { return };
    run(&cluster, &["--report", "a report.JSON"], Mpi::OpenMpi4);
    let report: Value =
        serde_json::from_slice(&fs::read(cluster.tree.scratch().join("a report.JSON")).unwrap()).unwrap();
    assert_eq!((&report["waited_for"][0], &report["ranks"][2]["host"]), (&json!(2), &json!("far2")), "{report}");
    assert!(report["mpi_share"].as_f64().unwrap() > 0.5, "{report}");
    let mut calls: Vec<_> =
        report["calls"].as_array().unwrap().iter().map(|call| format!("{} {}", call["name"], call["calls"])).collect();
    calls.sort();
    assert_eq!(calls, [r#""MPI_Allreduce" 40"#, r#""MPI_Iprobe" 20000"#, r#""MPI_Sendrecv_replace" 40"#]);
    assert_eq!(report["message_sizes"], json!([{ "least_bytes": 2048, "most_bytes": 4095, "messages": 40 }]));
    for link in ["shm", "tcp"] {
        assert!(report["traffic"]["bytes_by_link"][link].as_u64().unwrap() >= 60_000, "{report}");
    }
    let to_first = &report["ranks"][3]["sent_to"][0];
    assert!(to_first[0] == 0 && to_first[1].as_u64().unwrap() >= 30_000, "{report}");
}

#[test]
fn the_report_comes_as_text_or_as_a_page_in_which_names_stay_text() {
    let Some(cluster) = Cluster::one_host() else { return };
    let text = run(&cluster, &["--report"], Mpi::Mpich4).stderr;
    assert!(text.contains("Others waited for rank 2 (") && text.contains("2 KiB to under 4 KiB"), "{text}");
    run(&cluster, &["--report=page.html"], Mpi::Mpich4);
    let page = fs::read_to_string(cluster.tree.scratch().join("page.html")).unwrap();
    assert!(page.contains(r"\u003c/script>\u003cb>") && !page.contains("<b>"), "{page}");
}

#[test]
fn the_report_does_not_hold_up_a_callback_in_finalize() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mpi = Mpi::OpenMpi4;
    let text = succeed(cluster.run_with(&["--report"], mpi, 2).arg(program(mpi)).arg("callback")).stderr;
    assert!(text.starts_with("2 ranks ran for"), "{text}");
}

#[test]
fn a_file_that_cannot_take_the_report_is_refused_before_the_job_starts() {
    let Some(cluster) = Cluster::one_host() else { return };
    for (flag, why) in
        [("--report=report.txt", ".json or .html"), ("--report=absent/report.html", "folder does not exist")]
    {
        let outcome = finish(cluster.isolated().arg(cluster.tree.hawser()).args(["run", flag, "echo", "started"]));
        assert!(!outcome.status.success() && outcome.stdout.is_empty() && outcome.stderr.contains(why), "{outcome:?}");
    }
}
