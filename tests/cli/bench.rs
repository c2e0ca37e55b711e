//! `hawser bench`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::hawser;
use test_support::{Tree, succeed};

#[test]
fn every_link_gets_a_row_for_every_size() {
    let outcome = succeed(hawser(&Tree::install(), &["bench", "--sizes", "1,1m"]).env("HAWSER_LOG", "info"));
    let tables: Vec<_> = outcome.stdout.split("\n\n").skip(1).filter(|table| !table.starts_with("verbs")).collect();
    assert_eq!(tables.len(), 2, "{outcome:?}");
    for (table, link) in tables.into_iter().zip(["shm", "tcp"]) {
        assert!(table.starts_with(link) && outcome.stderr.contains(&format!("is carried by {link}")), "{outcome:?}");
        let numbers = |row: &str| row.split_whitespace().map(|cell| cell.parse().unwrap()).collect::<Vec<f64>>();
        let rows: Vec<_> = table.lines().skip(1).map(numbers).collect();
        assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), [1.0, 1048576.0]);
        assert!(rows.iter().all(|row| row.len() == 4 && row[1] > 0.0 && row[3] > 0.0), "{table}");
    }
}

#[test]
fn every_collective_gets_a_time() {
    let arguments = ["bench", "--collectives", "--ranks", "3", "--sizes", "100"];
    let outcome = succeed(hawser(&Tree::install(), &arguments).env("HAWSER_LINKS", "shm"));
    let [_, _, "shm", barrier, headings, row] = outcome.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{outcome:?}")
    };
    assert!(barrier.starts_with("barrier: ") && headings.split_whitespace().count() == 11, "{outcome:?}");
    assert_eq!(row.split_whitespace().filter(|cell| cell.parse::<f64>().unwrap() > 0.0).count(), 11, "{row}");
}

fn children(parent: Pid) -> Vec<Pid> {
    let parent = parent.as_raw_nonzero().to_string();
    let child = |entry: std::io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(entry.ok()?.path().join("stat")).ok()?;
        let (pid, rest) = (stat.split_once(' ')?.0, stat.rsplit_once(") ")?.1);
        (rest.split(' ').nth(1)? == parent).then(|| Pid::from_raw(pid.parse().ok()?))?
    };
    fs::read_dir("/proc").expect("/proc is mounted").filter_map(child).collect()
}

/// Starts a benchmark that would last for minutes, and returns once it has printed a row.
fn start_long_bench(tree: &Tree) -> (Child, Pid, impl BufRead + use<>) {
    let mut command = hawser(tree, &["bench", "--sizes", &"8,".repeat(2000)]);
    let mut deadline = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("the command starts");
    let mut output = BufReader::new(deadline.stdout.take().expect("a pipe"));
    assert!((&mut output).lines().map_while(Result::ok).any(|line| line.trim_start().starts_with("8 ")));
    let bench = children(Pid::from_child(&deadline))[0];
    (deadline, bench, output)
}

#[test]
fn the_death_of_either_rank_fails_the_benchmark() {
    let tree = Tree::install();
    for victim in 0..2 {
        let (deadline, bench, _output) = start_long_bench(&tree);
        kill_process(children(bench)[victim], Signal::KILL).unwrap();
        // The ranks share this pipe, so its end shows that both are gone.
        let output = deadline.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("a rank of the shm benchmark failed"), "{output:?}");
    }
}

#[test]
fn the_ranks_die_with_their_parent() {
    let tree = Tree::install();
    let (mut deadline, bench, _output) = start_long_bench(&tree);
    let ranks: Vec<_> =
        children(bench).into_iter().map(|rank| (rank, pidfd_open(rank, PidfdFlags::empty()).unwrap())).collect();
    assert_eq!(ranks.len(), 2);
    kill_process(bench, Signal::KILL).unwrap();
    deadline.wait().unwrap();
    for (rank, handle) in ranks {
        let ended = poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&Timespec { tv_sec: 20, tv_nsec: 0 }));
        assert_eq!(ended, Ok(1), "{rank:?} is an orphan");
    }
}
