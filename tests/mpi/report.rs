//! The table of `hawser run --report`, which proves who carried a job.

use std::collections::BTreeMap;
use std::process::Command;

use test_support::{Outcome, succeed};

#[derive(Debug)]
pub struct Report {
    /// For each collective: its calls, those that Hawser carried, and their bytes.
    pub rows: BTreeMap<String, [u64; 3]>,
    /// The point-to-point sends that Hawser carried.
    pub messages: u64,
    /// The puts, gets and accumulates that Hawser carried.
    pub one_sided: u64,
    /// The links that sent any bytes.
    pub links: Vec<String>,
}

impl Report {
    /// Runs a job, which must end well and must have used Hawser.
    #[track_caller]
    pub fn of_job(job: &mut Command) -> (Self, Outcome) {
        let outcome = succeed(job.env("HAWSER_REPORT", "on"));
        (Self::of(&outcome), outcome)
    }

    #[track_caller]
    pub fn of(outcome: &Outcome) -> Self {
        let after = |label| outcome.stderr.lines().find_map(|line| Some(line.split_once(label)?.1));
        let (Some(messages), Some(by_link)) = (after("Messages that Hawser carried: "), after("by link: ")) else {
            panic!("there is no report: {outcome:?}")
        };
        let row = |line: &str| {
            let mut words = line.split_once("MPI_")?.1.split_whitespace();
            let name = words.next()?.to_owned();
            Some((name, words.map_while(|word| word.parse().ok()).collect::<Vec<_>>().try_into().ok()?))
        };
        let used = by_link.split(", ").filter_map(|entry| entry.split_once(' ')).filter(|(_, bytes)| *bytes != "0");
        Self {
            rows: outcome.stderr.lines().filter_map(row).collect(),
            messages: messages.parse().unwrap(),
            one_sided: after("One-sided operations that Hawser carried: ").unwrap().parse().unwrap(),
            links: used.map(|(link, _)| link.to_owned()).collect(),
        }
    }

    #[track_caller]
    pub fn assert_all_collectives_carried(&self, by_links: &[&str]) {
        assert!(self.rows.values().all(|[calls, carried, _]| calls == carried) && self.links == by_links, "{self:?}");
    }

    #[track_caller]
    pub fn assert_no_collective_carried(&self) {
        assert!(self.rows.values().all(|&[_, carried, _]| carried == 0), "{self:?}");
    }
}
