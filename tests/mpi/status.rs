//! `hawser status`, and what a job says by itself of a deadlock or a mismatch.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hawser_transport::{Collective, Endpoint, Job, Operator, Reduction, Selector};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::{Value, json};
use test_support::{ISOLATE, Outcome, SOURCE, finish, is_own_process, rerun_this_test_under, skip, succeed, within};

use crate::job::Cluster;
use crate::library::Mpi;

const PATIENCE: Duration = Duration::from_secs(30);

pub fn program(mpi: Mpi) -> PathBuf {
    mpi.compile("tests/mpi/hangs.c", &[])
}

/// A job that does not end by itself.
struct Hung<'a> {
    cluster: &'a Cluster,
    launcher: Child,
    /// By rank.
    pids: Vec<i32>,
}

impl<'a> Hung<'a> {
    fn start(cluster: &'a Cluster, mpi: Mpi, ranks: usize, case: &str) -> Self {
        let mut job = cluster.run(mpi, ranks);
        job.env("OMPI_MCA_orte_allowed_exit_without_sync", "1");
        Self::of(cluster, ranks, job.arg(program(mpi)).arg(case))
    }

    /// Returns once each rank has printed its pid.
    fn of(cluster: &'a Cluster, ranks: usize, job: &mut Command) -> Self {
        let mut launcher = job.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let parse = |line: String| {
            let (rank, pid) = line.rsplit_once("rank ")?.1.split_once(" has pid ")?;
            Some((rank.parse::<usize>().ok()?, pid.parse().ok()?))
        };
        let mut pids: Vec<_> = lines.filter_map(parse).take(ranks).collect();
        pids.sort_unstable();
        let hung = Self { cluster, launcher, pids: pids.into_iter().map(|(_, pid)| pid).collect() };
        assert_eq!(hung.pids.len(), ranks, "the job did not start");
        hung
    }

    /// Runs whatever the caller adds, on the host of `rank`.
    fn beside(&self, rank: usize) -> Command {
        let mut command = within(30, "nsenter");
        command.args(["--target", &self.pids[rank].to_string(), "--net", "--uts"]);
        if !geteuid().is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command
    }

    fn status(&self, options: &[&str]) -> Outcome {
        succeed(self.beside(0).arg(self.cluster.tree.hawser()).arg("status").args(options))
    }

    /// Asks until the answer begins with these lines, in which `*` stands for any text.
    #[track_caller]
    fn assert_says(&self, lines: &[&str]) -> String {
        let began = Instant::now();
        loop {
            let said = self.status(&[]).stdout;
            if begins_with(&said, lines) {
                return said;
            }
            assert!(began.elapsed() < PATIENCE, "expected {lines:#?}, but it says:\n{said}");
            // Answering is work, and polls count as vain only after a tenth of a second without any.
            std::thread::sleep(Duration::from_millis(150));
        }
    }

    /// As the first words of a sentence name `rank`.
    fn name(&self, rank: usize) -> String {
        let host = succeed(self.beside(rank).arg("hostname")).stdout;
        format!("Rank {rank} ({}, pid {})", host.trim(), self.pids[rank])
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.pids[rank]).unwrap(), signal).unwrap();
    }
}

impl Drop for Hung<'_> {
    fn drop(&mut self) {
        // A rank may have died already, and the launcher with it.
        for &pid in &self.pids {
            let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
        }
        let _ = kill_process(Pid::from_child(&self.launcher), Signal::TERM);
        self.launcher.wait().unwrap();
    }
}

fn matches(text: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return text == pattern };
    text.strip_prefix(start)
        .is_some_and(|text| (0..=text.len()).filter_map(|at| text.get(at..)).any(|end| matches(end, rest)))
}

fn begins_with(text: &str, patterns: &[&str]) -> bool {
    let mut lines = text.lines();
    patterns.iter().all(|pattern| lines.next().is_some_and(|line| matches(line, pattern)))
}

/// Four ranks on one host with MPICH, and on two with Open MPI.
fn on_one_host_and_two(test: impl Fn(&Cluster, Mpi)) {
    for (cluster, mpi) in [(Cluster::one_host(), Mpi::Mpich4), (Cluster::three_hosts(), Mpi::OpenMpi4)] {
        cluster.inspect(|cluster| test(cluster, mpi));
    }
}

/// Where `receive` makes its call.
fn place_of_receive() -> String {
    let source = fs::read_to_string(format!("{SOURCE}/tests/mpi/hangs.c")).unwrap();
    let line = source.lines().position(|line| line.contains("The tests look for this line")).unwrap() + 1;
    format!("    in receive (hangs.c:{line})")
}

const WRONG_TAG: &str =
    "has waited * in MPI_Recv for tag 8 from rank 0, and holds an unmatched message from rank 0 with tag 7.";

#[test]
fn a_wrong_tag_is_named_with_its_line() {
    on_one_host_and_two(|cluster, mpi| {
        let job = Hung::start(cluster, mpi, 4, "wrong_tag");
        let rest = "Ranks 0, 2-3 wait for it in MPI_Allreduce number 2 on MPI_COMM_WORLD.";
        job.assert_says(&[
            &format!("{} {WRONG_TAG}", job.name(1)),
            &place_of_receive(),
            rest,
            "    for *, in sum (hangs.c:*)",
        ]);

        let more = job.status(&["--calls", "--rank", "1"]).stdout;
        assert!(more.contains("rank 1: MPI_Init_thread, MPI_Allreduce, MPI_Irecv, MPI_Recv\n"), "{more}");
        assert!(more.contains("receive from rank 3, tag 99, on MPI_COMM_WORLD\n"), "{more}");
        let text = job.status(&["--json"]).stdout;
        let json: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            (&json["cause"], &json["ranks"][1]["unmatched"][0]["bytes"]),
            (&json!("unmatched_message"), &json!(4))
        );
        assert!(["RCES", "1397048146"].iter().all(|payload| !text.contains(payload)), "{text}");
    });
}

#[test]
fn a_cycle_is_named() {
    on_one_host_and_two(|cluster, mpi| {
        Hung::start(cluster, mpi, 4, "cycle").assert_says(&[
            "Ranks 0-3 wait for each other in a cycle: 0 -> 1 -> 2 -> 3 -> 0.",
            "Ranks 0-3 wait in MPI_Ssend (rank 0 for rank 1 to receive its message).",
        ]);
    });
}

#[test]
fn a_rank_that_computes_is_told_from_one_that_is_stopped() {
    on_one_host_and_two(|cluster, mpi| {
        let job = Hung::start(cluster, mpi, 4, "absent");
        let (last, rest) = (job.name(3), "Ranks 0-2 wait for it in MPI_Barrier number 1 on grid.");
        let computing = [&format!("{last} is computing, outside MPI."), "    after MPI_Comm_set_name", rest];
        job.assert_says(&computing);
        job.signal(3, Signal::STOP);
        job.assert_says(&[&format!("{last} is stopped, by a signal or a debugger."), rest]);
        job.signal(3, Signal::CONT);
        job.signal(0, Signal::STOP);
        job.assert_says(&[&format!("{} is stopped, by a signal or a debugger.", job.name(0))]);
        job.signal(0, Signal::CONT);
        job.assert_says(&computing);
    });
}

#[test]
fn a_rank_alone_on_its_host_is_told_from_a_host_that_cannot_be_reached() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let job = Hung::start(&cluster, Mpi::OpenMpi4, 2, "absent");
    job.assert_says(&[&format!("{} is computing, outside MPI.", job.name(1))]);
    job.signal(1, Signal::STOP);
    job.assert_says(&[&format!("{} does not answer, as happens when a process is stopped.", job.name(1))]);
    job.signal(1, Signal::CONT);
    succeed(job.beside(1).args(["ip", "link", "set", "far", "down"]));
    job.assert_says(&[&format!("{} cannot be reached: *", job.name(1))]);
}

#[test]
fn an_early_finalize_is_named() {
    on_one_host_and_two(|cluster, mpi| {
        let job = Hung::start(cluster, mpi, 4, "early_finalize");
        let rest = "Ranks 0-2 wait in MPI_Probe for a message from rank 3.";
        job.assert_says(&[&format!("{} has finalized.", job.name(3)), "    in main (hangs.c:*)", rest]);
    });
}

#[test]
fn a_death_is_named() {
    on_one_host_and_two(|cluster, _| {
        let rest = "Ranks 0-2 are computing or asleep outside MPI, and not on a CPU just now.";
        Hung::start(cluster, Mpi::OpenMpi4, 4, "death").assert_says(&["Rank 3 (*) has died.", rest]);
    });
}

#[test]
fn a_rank_that_polls_is_shown_with_what_it_lacks() {
    let Some(cluster) = Cluster::one_host() else { return };
    let job = Hung::start(&cluster, Mpi::OpenMpi4, 3, "polling");
    job.assert_says(&[
        "Ranks 0-2 wait for each other in a cycle: 0 -> 1 -> 2 -> 0, unless one that polls has other work.",
        &format!("{} polls with MPI_Test for tag 8 from rank 1.", job.name(0)),
        "    in poll_for (hangs.c:*)",
        &format!("{} polls with MPI_Iprobe for tag 9 from rank 2.", job.name(1)),
        "    in polling (hangs.c:*)",
    ]);
}

#[test]
fn a_wait_on_a_window_names_the_rank_that_holds_it_up() {
    on_one_host_and_two(|cluster, mpi| {
        Hung::start(cluster, mpi, 4, "window").assert_says(&[
            "Rank 0 (*) is computing, outside MPI.",
            "    after MPI_Barrier",
            "Rank 1 (*) waits for it in MPI_Win_lock.",
            "    for *, in window (hangs.c:*)",
            "Rank 2 (*) waits for rank 1 in MPI_Win_wait.",
            "*",
            "Rank 3 (*) waits for ranks 0-2 in MPI_Win_fence number 1 on a window of 4 ranks.",
        ]);
    });
}

#[test]
fn several_jobs_are_listed_and_one_is_chosen() {
    let Some(cluster) = Cluster::one_host() else { return };
    let alone = finish(cluster.isolated().arg(cluster.tree.hawser()).arg("status"));
    assert!(!alone.status.success() && alone.stderr.contains("no job of yours"), "{alone:?}");

    let first = Hung::start(&cluster, Mpi::Mpich4, 2, "wrong_tag");
    let mut second = first.beside(0);
    second.arg(cluster.tree.hawser()).args(["run", "--"]).arg(program(Mpi::Mpich4)).arg("cycle");
    let second = Hung::of(&cluster, 1, &mut second);
    let list = first.assert_says(&["JOB * PROGRAM *", "* MPI *", "* MPI *", "", "Choose one, as in: hawser status *"]);
    assert!(first.status(&[list.rsplit(' ').next().unwrap()]).stdout.contains("\nJob "));
    assert!(first.status(&[&second.pids[0].to_string()]).stdout.contains("1 MPI rank on 1 host."));
    let unknown = finish(first.beside(0).arg(cluster.tree.hawser()).args(["status", "solver"]));
    assert!(!unknown.status.success() && unknown.stderr.contains("give one of"), "{unknown:?}");
}

#[test]
fn another_user_gets_no_answer() {
    const ASK: &str = "
import socket
name = next(line.split('@')[1].strip() for line in open('/proc/net/unix') if '@hawser-status' in line)
asker = socket.socket(socket.AF_UNIX)
asker.connect('\\0' + name)
try:
    asker.send(b'?')
    print(asker.recv(1))
except ConnectionError:
    print(b'')";
    if !geteuid().is_root() {
        return skip("only root can act as another user");
    }
    let Some(cluster) = Cluster::one_host() else { return };
    let job = Hung::start(&cluster, Mpi::Mpich4, 2, "wrong_tag");
    for (user, answer) in [("0", "b'!'"), ("1", "b''")] {
        let asked = succeed(job.beside(0).args(["setpriv", "--reuid", user, "/usr/bin/python3", "-c", ASK]));
        assert_eq!(asked.stdout.trim(), answer);
    }
}

#[test]
fn watching_shows_each_ranks_share_of_waiting() {
    let Some(cluster) = Cluster::one_host() else { return };
    let job = Hung::start(&cluster, Mpi::Mpich4, 2, "absent");
    let mut watcher =
        job.beside(0).arg(cluster.tree.hawser()).args(["status", "--watch"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| matches(&line, "      0 * MPI_Barrier * 100% *")));
    assert!(lines.any(|line| matches(&line, "      1 * computing *  0% *")));
    drop(job);
    assert_eq!(lines.last().unwrap(), "The job has ended on this host.");
    assert!(watcher.wait().unwrap().success());
}

#[test]
fn a_rust_program_shows_in_its_own_terms() {
    if is_own_process() {
        let endpoint = Endpoint::open().unwrap();
        let itself = endpoint.insert(endpoint.address()).unwrap();
        endpoint.send(itself, 7, b"early").unwrap();
        println!("rank 0 has pid {}", std::process::id());
        endpoint.recv(Selector::tagged(8), &mut [0; 8]).unwrap();
    }
    let Some(cluster) = Cluster::one_host() else { return };
    let job = Hung::of(&cluster, 1, &mut rerun_this_test_under(&[ISOLATE]));
    let waits =
        "Process * has waited * for tag 8 from any peer, and holds an unmatched message from itself with tag 7.";
    job.assert_says(&[
        waits,
        "    in *a_rust_program_shows_in_its_own_terms (*)",
        "",
        "*: 1 Rust process on this host.",
    ]);
}

#[test]
fn a_c_job_shows_with_its_ranks_on_both_hosts() {
    let Some(cluster) = Cluster::two_hosts() else { return };
    let program = crate::joining::compile(&cluster, "tests/mpi/hangs_without_mpi.c");
    let job = Hung::of(&cluster, 2, cluster.run(Mpi::OpenMpi4, 2).arg(program));
    let waits = "has waited * for tag 8 from rank 0, and holds an unmatched message from rank 0 with tag 7.";
    let said = job.assert_says(&[&format!("{} {waits}", job.name(1)), "    in main (*)"]);
    assert!(said.ends_with("2 C ranks on 2 hosts.\n"), "{said}");
}

#[test]
fn a_libfabric_job_shows_as_its_processes() {
    let Some(cluster) = Cluster::one_host() else { return };
    let job = Hung::of(&cluster, 2, cluster.libfabric_job(2).arg(program(Mpi::OpenMpi4)).arg("wrong_tag"));
    let holds = format!(
        "Process {} (*) polls for tag *, and holds an unmatched message from process {} *",
        job.pids[1], job.pids[0]
    );
    let said = job.assert_says(&[&holds]);
    assert!(said.ends_with("2 libfabric processes on this host.\n"), "{said}");
}

/// A job in which a deadlock takes a second, and ends it.
fn strict_job(cluster: &Cluster, mpi: Mpi, ranks: usize, case: &str) -> Command {
    let mut job = cluster.run(mpi, ranks);
    job.env("HAWSER_DEADLOCK_TIME", "1").env("HAWSER_ON_DEADLOCK", "abort").arg(program(mpi)).arg(case);
    job
}

fn run_strictly(cluster: &Cluster, mpi: Mpi, ranks: usize, case: &str) -> Outcome {
    finish(&mut strict_job(cluster, mpi, ranks, case))
}

#[track_caller]
fn assert_deadlock(outcome: &Outcome, lines: &[&str]) {
    let parts: Vec<_> = outcome.stderr.split("hawser: deadlock: every rank has been blocked for ").collect();
    let explanation = parts.get(1).and_then(|part| part.split_once('\n')).map_or("", |(_, rest)| rest);
    assert!(!outcome.status.success() && parts.len() == 2 && begins_with(explanation, lines), "{}", outcome.stderr);
}

#[test]
fn a_deadlock_explains_itself_and_can_end_the_job() {
    on_one_host_and_two(|cluster, mpi| {
        let wrong_tag = format!("Rank 1 (*) {WRONG_TAG}");
        assert_deadlock(&run_strictly(cluster, mpi, 4, "wrong_tag"), &[&wrong_tag, &place_of_receive()]);
        assert_deadlock(&run_strictly(cluster, mpi, 4, "cycle"), &["Ranks 0-3 wait for each other in a cycle: *"]);
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn on_verbs_a_deadlock_explains_itself_under_each_manager() {
    for manager in ["scm", "cma", "ucm"] {
        let outcome = crate::verbs::alone(|cluster| {
            let mut job = strict_job(cluster, Mpi::OpenMpi4, 3, "wrong_tag");
            finish(job.envs([("HAWSER_LINKS", "verbs"), ("HAWSER_CM", manager)]))
        });
        assert_deadlock(&outcome, &[&format!("Rank 1 (*) {WRONG_TAG}")]);
    }
}

#[test]
fn a_deadlock_is_found_through_finalize_a_constructor_and_threads() {
    let Some(cluster) = Cluster::one_host() else { return };
    let run = |case| run_strictly(&cluster, Mpi::OpenMpi4, 2, case);
    assert_deadlock(&run("early_finalize"), &["Rank 1 (*) has finalized."]);
    assert_deadlock(
        &run("joined_threads"),
        &["Ranks 0-1 wait for each other in a cycle: *", "Ranks 0-1 wait in MPI_Recv*"],
    );
    let lines = [
        "Every rank is waiting.",
        "Rank 0 (*) waits for rank 1 in MPI_Wait on MPI_Ibarrier number 1 on MPI_COMM_WORLD.",
        "*",
        "Rank 1 (*) waits in MPI_Comm_split, which is left to the MPI.",
        "    for *, in split (hangs.c:*)",
    ];
    assert_deadlock(&run("split"), &lines);
}

#[track_caller]
fn assert_no_deadlock(cluster: Option<Cluster>, ranks: usize, case: &str) {
    let Some(cluster) = cluster else { return };
    let outcome = run_strictly(&cluster, Mpi::OpenMpi4, ranks, case);
    assert!(outcome.status.success() && !outcome.stderr.contains("hawser"), "{outcome:?}");
}

#[test]
fn a_slow_job_with_busy_threads_says_nothing() {
    assert_no_deadlock(Cluster::two_hosts(), 2, "slow");
}

#[test]
fn a_callback_that_computes_in_finalize_is_no_deadlock() {
    assert_no_deadlock(Cluster::one_host(), 2, "slow_callback");
}

#[test]
fn a_slow_constructor_on_an_intercommunicator_is_no_deadlock() {
    assert_no_deadlock(Cluster::one_host(), 3, "slow_duplicate");
}

#[test]
fn a_thread_that_another_process_will_wake_is_no_deadlock() {
    assert_no_deadlock(Cluster::one_host(), 2, "shared_semaphore");
}

/// It comes as an error where the calls meet, and otherwise as a deadlock.
#[test]
fn a_mismatch_names_the_odd_rank_and_both_calls() {
    on_one_host_and_two(|cluster, mpi| {
        for (case, sentence) in [
            ("other_call", "Rank 2 (*) called MPI_Bcast where ranks 0-1, 3 called MPI_Allreduce"),
            ("other_root", "Rank 2 (*) called MPI_Reduce with root 2 where ranks 0-1, 3 called MPI_Reduce with root 0"),
            (
                "other_length",
                "Rank 0 (*) called MPI_Allreduce on 8 bytes where ranks 1-3 called MPI_Allreduce on 4 bytes",
            ),
        ] {
            let outcome = run_strictly(cluster, mpi, 4, case);
            let pattern = format!("*{sentence}, in collective number 1 on MPI_COMM_WORLD*");
            assert!(
                !outcome.status.success() && outcome.stderr.lines().any(|line| matches(line, &pattern)),
                "{outcome:?}"
            );
        }
    });
}

#[test]
fn a_mismatch_that_the_mpis_let_finish_is_only_a_warning() {
    let Some(cluster) = Cluster::one_host() else { return };
    let outcome = run_strictly(&cluster, Mpi::OpenMpi4, 4, "tolerated");
    let warning = "hawser: warning: rank 2 (*) called MPI_Allreduce with MPI_MAX where rank* called it with MPI_BOR, \
                   in collective number 1 on MPI_COMM_WORLD. The result is undefined.\n";
    let is_said_once = outcome.stderr.lines().count() == 1 && matches(&outcome.stderr, warning);
    assert!(outcome.status.success() && is_said_once, "{outcome:?}");
}

#[test]
fn a_mismatch_in_a_rust_job_blames_the_odd_member() {
    if is_own_process() {
        let job = Job::join().unwrap();
        let sum = Operator::new(Reduction::Sum).unwrap();
        let call = if job.rank() == 2 { Collective::Broadcast { root: 0 } } else { Collective::Allreduce(&sum) };
        return println!("{}", job.world().unwrap().run(call, &mut [1_u64][..]).unwrap_err());
    }
    let Some(cluster) = Cluster::one_host() else { return };
    let script = r#"for rank in 0 1 2 3; do HAWSER_RANK=$rank "$@" & done; wait"#;
    let mut job = rerun_this_test_under(&["timeout", "60", ISOLATE, "sh", "-c", script, "sh"]);
    let said = succeed(job.env("HAWSER_MEET", cluster.tree.scratch()).env("HAWSER_SIZE", "4")).stdout;
    let error = "*member 2 of the group, rank 2 *called broadcast where ranks 0-1, 3 called allreduce, *";
    assert!(said.lines().any(|line| matches(line, error)) && !said.contains("member 0 of"), "{said}");
}
