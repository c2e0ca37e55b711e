//! The collectives that `hawser run` preloads. The job's own report tells who carried each call.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::job::{Cluster, DEADLINE_SECONDS, lines_of, open_mpi};
use test_support::{Outcome, SOURCE, succeed, within};

const COLLECTIVES: usize = 17;

/// The table of `--report`.
#[derive(Debug)]
pub struct Report {
    /// For each collective: its calls, those that Hawser carried, and their bytes.
    pub rows: BTreeMap<String, [u64; 3]>,
    /// The links that sent any bytes.
    pub links: Vec<String>,
}

impl Report {
    #[track_caller]
    pub fn of(outcome: &Outcome) -> Self {
        Self::in_lines(&lines_of(0, &outcome.stderr))
    }

    #[track_caller]
    fn in_lines(lines: &[&str]) -> Self {
        let row = |line: &&str| {
            let mut words = line.strip_prefix("MPI_")?.split_whitespace();
            let name = words.next()?.to_owned();
            Some((name, words.map_while(|word| word.parse().ok()).collect::<Vec<_>>().try_into().ok()?))
        };
        let by_link = lines.iter().find_map(|line| line.split_once("by link: "));
        let by_link = by_link.unwrap_or_else(|| panic!("there is no report: {lines:#?}")).1.split(", ");
        let used = by_link.filter_map(|entry| entry.split_once(' ')).filter(|(_, bytes)| *bytes != "0");
        Self { rows: lines.iter().filter_map(row).collect(), links: used.map(|(link, _)| link.to_owned()).collect() }
    }

    #[track_caller]
    pub fn assert_all_carried(&self, by_links: &[&str]) {
        assert!(self.rows.values().all(|[calls, carried, _]| calls == carried) && self.links == by_links, "{self:?}");
    }

    #[track_caller]
    fn assert_none_carried(&self) {
        let none = self.rows.values().all(|&[_, carried, _]| carried == 0);
        assert!(none && !self.rows.is_empty() && self.links.is_empty(), "{self:?}");
    }
}

#[track_caller]
pub fn passed(job: &mut Command) -> (Report, Outcome) {
    let outcome = succeed(job.env("HAWSER_REPORT", "on").env_remove("HAWSER_LOG"));
    assert!(lines_of(0, &outcome.stdout).contains(&"all passed"), "{outcome:?}");
    (Report::of(&outcome), outcome)
}

/// Built without optimisation, which would take longer than the job.
fn build(cluster: &Cluster, compiler: PathBuf, source: &str, options: &[&str]) -> PathBuf {
    let built = cluster.tree.scratch().join(format!("{}{}", source.replace(['/', '.'], "-"), options.concat()));
    let mut compiler = within(DEADLINE_SECONDS, compiler);
    succeed(compiler.args(options).arg(Path::new(SOURCE).join(source)).arg("-o").arg(&built));
    built
}

pub fn program(cluster: &Cluster) -> PathBuf {
    build(cluster, open_mpi("mpicc"), "tests/mpi/collectives.c", &["-Wall", "-Wextra", "-Werror", "-pthread"])
}

fn conformance(cluster: Option<Cluster>, ranks: usize, allowed: &str, used: &[&str]) {
    let Some(cluster) = cluster else { return };
    let (report, _) = passed(cluster.job(ranks).env("HAWSER_LINKS", allowed).arg(program(&cluster)));
    assert_eq!(report.rows.len(), COLLECTIVES, "{report:?}");
    report.assert_all_carried(used);
}

#[test]
fn three_ranks_conform_on_shm() {
    conformance(Cluster::one_host(), 3, "shm", &["shm"]);
}

#[test]
fn two_ranks_conform_on_tcp() {
    conformance(Cluster::one_host(), 2, "tcp", &["tcp"]);
}

#[test]
fn three_hosts_of_two_ranks_conform() {
    conformance(Cluster::three_hosts(), 6, "shm,tcp", &["shm", "tcp"]);
}

#[test]
fn what_hawser_cannot_carry_goes_to_mpi() {
    let Some(cluster) = Cluster::one_host() else { return };
    passed(cluster.job(3).arg(program(&cluster)).arg("declined")).0.assert_none_carried();
}

#[test]
fn a_collective_in_a_callback_of_a_freed_communicator_harms_no_later_one() {
    let Some(cluster) = Cluster::one_host() else { return };
    passed(cluster.job(3).arg(program(&cluster)).arg("callbacks"));
}

#[test]
fn counts_that_differ_are_an_error_at_every_rank() {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = program(&cluster);
    for link in ["shm", "tcp"] {
        passed(cluster.job(3).env("HAWSER_LINKS", link).arg(&program).arg("mismatched"));
    }
}

/// Debian's MPICH has no libfabric, so only its collectives are Hawser's.
#[test]
fn mpichs_abi_is_served() {
    let Some(cluster) = Cluster::one_host() else { return };
    let program = build(&cluster, "mpicc.mpich".into(), "tests/mpi/collectives.c", &["-pthread"]);
    let mut job = cluster.mpich_job(2);
    job.args(["env", "HAWSER_REPORT=on", "UCX_TLS=self,sm", "LD_PRELOAD=libhawser-mpi.so"]).arg(program);
    let outcome = succeed(job.env("LD_LIBRARY_PATH", cluster.tree.prefix().join("lib")));
    assert!(outcome.stdout.contains("all passed"), "{outcome:?}");
    Report::in_lines(&outcome.stderr.lines().collect::<Vec<_>>()).assert_all_carried(&["shm"]);
}

#[test]
fn a_dead_member_is_named_to_every_survivors_handler() {
    let Some(cluster) = Cluster::one_host() else { return };
    let mut job = cluster.job(3);
    let outcome =
        succeed(job.args(["--mca", "orte_allowed_exit_without_sync", "1"]).arg(program(&cluster)).arg("dying"));
    for rank in 0..2 {
        let said = lines_of(rank, &outcome.stdout).concat();
        assert!(said.starts_with("MPI_Allreduce failed in Hawser: member 2 "), "{outcome:?}");
    }
}

#[test]
fn each_fortran_binding_is_carried() {
    let Some(cluster) = Cluster::one_host() else { return };
    for binding in ["-DMPIF_H", "-DUSE_MPI", "-DUSE_MPI_F08"] {
        let program = build(&cluster, open_mpi("mpifort"), "tests/mpi/collectives.F90", &[binding]);
        let report = Report::of(&succeed(cluster.job(2).env("HAWSER_REPORT", "on").arg(program)));
        let expected = [("Allgather", 8), ("Allreduce", 16), ("Barrier", 0), ("Scan", 16)];
        assert_eq!(report.rows, expected.map(|(name, bytes)| (name.to_owned(), [2, 2, bytes])).into(), "{binding}");
    }
}

#[test]
fn a_profiler_sees_every_call_wherever_it_is_preloaded() {
    let Some(cluster) = Cluster::one_host() else { return };
    let (program, profiler) = (program(&cluster), profiler(&cluster, &[]).display().to_string());
    let (mut before, mut after, mut by_option) = (cluster.job(2), cluster.job(2), cluster.job(2));
    before.env("LD_PRELOAD", &profiler);
    after.args(["env", &format!("LD_PRELOAD=libhawser-mpi.so:{profiler}")]);
    by_option.args(["-x", &format!("LD_PRELOAD={profiler}")]);
    for mut job in [before, after, by_option] {
        let (report, outcome) = passed(job.arg(&program).arg("reductions"));
        report.assert_all_carried(&["shm"]);
        let seen = format!("profiled {}", report.rows["Allreduce"][0] / 2);
        assert!(lines_of(1, &outcome.stdout) == [seen], "{outcome:?}");
    }
}

fn profiler(cluster: &Cluster, options: &[&str]) -> PathBuf {
    build(cluster, open_mpi("mpicc"), "tests/mpi/profiler.c", &[&["-shared", "-fPIC"], options].concat())
}

/// One rank's GPU is enough, since all must choose alike.
#[test]
fn an_mpi_that_takes_gpu_buffers_keeps_its_collectives_unless_the_user_asks() {
    let Some(cluster) = Cluster::one_host() else { return };
    let (program, gpu) = (program(&cluster), profiler(&cluster, &["-DGPU"]));
    let report = |setting| {
        let mut job = cluster.job(1);
        job.env("HAWSER_COLLECTIVES", setting).arg(&program).args(["progress", ":", "-n", "1", "env"]);
        passed(job.arg(format!("LD_PRELOAD={}:libhawser-mpi.so", gpu.display())).arg(&program).arg("progress")).0
    };
    report("auto").assert_none_carried();
    report(" Yes").assert_all_carried(&["shm"]);
}

#[test]
fn an_mpi_that_is_loaded_locally_is_found_and_large_counts_are_narrowed() {
    let Some(cluster) = Cluster::one_host() else { return };
    let host = build(&cluster, "cc".into(), "tests/mpi/plugin.c", &[]);
    let plugin = build(&cluster, open_mpi("mpicc"), "tests/mpi/plugin.c", &["-shared", "-fPIC", "-DLIBRARY"]);
    let report = Report::of(&succeed(cluster.job(2).env("HAWSER_REPORT", "on").arg(host).arg(plugin)));
    assert_eq!(report.rows, [("Allgatherv".to_owned(), [2, 2, 8])].into());
}
