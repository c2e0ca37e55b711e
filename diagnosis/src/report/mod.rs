//! Where a job's time went: each rank's part, and the whole as text, JSON or a page.

mod text;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::words::printable;
use crate::{Ranks, json};

/// The most columns of the heat map. A larger job has several ranks to a column, so that a rank's part stays small.
const MOST_COLUMNS: usize = 256;
/// A rank is named as waited for if that took this share of the job's time.
const NOTABLE_SHARE: f64 = 0.02;

json!(RankReport);

/// What a report's file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A [`Report`].
    Json,
    /// One page that needs no other file.
    Html,
}

/// One rank's part.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RankReport {
    host: String,
    seconds: f64,
    /// By name: how many, and their seconds.
    calls: BTreeMap<String, (u64, f64)>,
    /// By name: how many, how many of those Hawser carried, and their bytes.
    collectives: BTreeMap<String, [u64; 3]>,
    /// How many messages have lengths of so many bits.
    sizes: BTreeMap<u32, u64>,
    /// Bytes by column of the heat map.
    sent_to: BTreeMap<u32, u64>,
    /// What it sent.
    pub traffic: Traffic,
}

/// What Hawser sent.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// Point-to-point sends.
    messages: u64,
    /// Puts, gets and accumulates.
    pub one_sided: u64,
    /// Frames that were sent again, after a connection broke.
    pub resends: u64,
    /// Connections that came back by another path or link.
    pub failovers: u64,
    bytes_by_link: BTreeMap<String, u64>,
}

/// A whole job's report. It is the format of the JSON file.
#[derive(Debug, Serialize)]
pub struct Report {
    program: String,
    /// The longest that a rank took from `MPI_Init` to `MPI_Finalize`.
    seconds: f64,
    /// The share of all ranks' time that was spent in MPI, from 0 to 1.
    mpi_share: f64,
    /// Costliest first.
    calls: Vec<CallTotal>,
    collectives: Vec<CollectiveTotal>,
    message_sizes: Vec<SizeTotal>,
    traffic: Traffic,
    /// The ranks that others waited for, longest first.
    waited_for: Vec<u32>,
    /// The same in a sentence.
    verdict: String,
    ranks_per_column: usize,
    ranks: Vec<RankTotal>,
}

#[derive(Debug, Default, Serialize)]
struct CallTotal {
    name: String,
    calls: u64,
    /// The mean of all ranks.
    seconds: f64,
    /// The most at any rank, and that rank.
    most_seconds: f64,
    most_at_rank: u32,
}

#[derive(Debug, Serialize)]
struct CollectiveTotal {
    name: String,
    calls: u64,
    carried: u64,
    bytes: u64,
}

#[derive(Debug, Serialize)]
struct SizeTotal {
    least_bytes: u64,
    most_bytes: u64,
    messages: u64,
}

#[derive(Debug, Serialize)]
struct RankTotal {
    rank: u32,
    host: String,
    seconds: f64,
    mpi_seconds: f64,
    /// How much longer than the others it computed, while they were in MPI.
    waited_for_seconds: f64,
    /// Pairs of a column and the bytes sent to its ranks.
    sent_to: Vec<(u32, u64)>,
}

impl Format {
    /// By the file's extension.
    pub fn of(file: &Path) -> Option<Self> {
        match file.extension()?.to_ascii_lowercase().to_str()? {
            "json" => Some(Self::Json),
            "html" | "htm" => Some(Self::Html),
            _ => None,
        }
    }
}

fn ranks_per_column(size: usize) -> usize {
    size.div_ceil(MOST_COLUMNS).max(1)
}

fn add_nonzero<K: Ord>(sums: &mut BTreeMap<K, u64>, key: K, amount: u64) {
    if amount > 0 {
        *sums.entry(key).or_default() += amount;
    }
}

impl RankReport {
    /// That of a rank on `host` which ran for so many `seconds`.
    pub fn new(host: String, seconds: f64) -> Self {
        Self { host, seconds, ..Self::default() }
    }

    /// Counts calls of one name, such as `MPI_Send`.
    pub fn add_calls(&mut self, name: &str, calls: u64, seconds: f64) {
        if calls > 0 {
            let sums = self.calls.entry(name.into()).or_default();
            sums.0 += calls;
            sums.1 += seconds;
        }
    }

    /// Gives a collective's calls, those that Hawser carried, and their bytes.
    pub fn add_collective(&mut self, name: &str, sums: [u64; 3]) {
        if sums[0] > 0 {
            self.collectives.insert(name.into(), sums);
        }
    }

    /// Counts messages whose lengths have so many `bits`.
    pub fn add_messages(&mut self, bits: u32, messages: u64) {
        add_nonzero(&mut self.sizes, bits, messages);
        self.traffic.messages += messages;
    }

    /// Counts bytes that went to `rank`, in a job of `size`.
    pub fn add_bytes_to(&mut self, rank: usize, size: usize, bytes: u64) {
        add_nonzero(&mut self.sent_to, (rank / ranks_per_column(size)) as u32, bytes);
    }

    /// Several threads can be in MPI at once, but the rank for no more than all of its time.
    fn mpi_seconds(&self) -> f64 {
        self.calls.values().fold(0.0, |sum: f64, (_, seconds)| sum + seconds).min(self.seconds)
    }
}

impl Traffic {
    /// Counts bytes that a link carried. What a rank sends to itself has a link with no name, and is left out.
    pub fn add_bytes(&mut self, link: &str, bytes: u64) {
        if !link.is_empty() {
            add_nonzero(&mut self.bytes_by_link, link.into(), bytes);
        }
    }

    fn add(&mut self, other: &Self) {
        self.messages += other.messages;
        self.one_sided += other.one_sided;
        self.resends += other.resends;
        self.failovers += other.failovers;
        other.bytes_by_link.iter().for_each(|(link, &bytes)| self.add_bytes(link, bytes));
    }
}

impl Report {
    /// Adds up the `parts` of all ranks, in order.
    pub fn new(program: String, parts: Vec<RankReport>) -> Self {
        let bytes_by_link = ["shm", "verbs", "tcp"].map(|link| (link.into(), 0)).into();
        let mut traffic = Traffic { bytes_by_link, ..Traffic::default() };
        parts.iter().for_each(|part| traffic.add(&part.traffic));
        let ranks = rank_totals(&parts);
        let seconds = ranks.iter().map(|rank| rank.seconds).fold(0.0, f64::max);
        let sum = |of: fn(&RankTotal) -> f64| ranks.iter().map(of).sum::<f64>();
        let mut waited_for: Vec<_> =
            ranks.iter().filter(|rank| rank.waited_for_seconds > NOTABLE_SHARE * seconds).collect();
        waited_for.sort_by(|one, other| other.waited_for_seconds.total_cmp(&one.waited_for_seconds));
        Self {
            program,
            seconds,
            mpi_share: sum(|rank| rank.mpi_seconds) / sum(|rank| rank.seconds).max(f64::MIN_POSITIVE),
            calls: call_totals(&parts),
            collectives: collective_totals(&parts),
            message_sizes: size_totals(&parts),
            traffic,
            waited_for: waited_for.iter().map(|rank| rank.rank).collect(),
            verdict: verdict(&waited_for),
            ranks_per_column: ranks_per_column(parts.len()),
            ranks,
        }
    }

    /// The contents of a file.
    pub fn to_file(&self, format: Format) -> String {
        let json = serde_json::to_string(self).expect("every key is a string");
        match format {
            Format::Json => json + "\n",
            // Only `<` can end a script's element. The page shows every string as text.
            Format::Html => include_str!("page.html").replacen("REPORT_JSON", &json.replace('<', "\\u003c"), 1),
        }
    }
}

/// `waited_for` begins with the rank that held the others up longest.
fn verdict(waited_for: &[&RankTotal]) -> String {
    let Some(RankTotal { rank, host, waited_for_seconds, .. }) = waited_for.first() else {
        return "No rank kept the others waiting more than they kept it.".into();
    };
    let all: Ranks = waited_for.iter().map(|rank| rank.rank).collect();
    let several = if all.len() > 1 { format!("ranks {all}, and longest for ") } else { String::new() };
    format!("Others waited for {several}rank {rank} ({}), for about {waited_for_seconds:.3} s each.", printable(host))
}

/// A rank holds others up if it computes for longer than they do, and they spend that time in MPI. That holds for a
/// barrier, and also for a chain of neighbours, in which most ranks wait for one that is only waiting itself.
fn rank_totals(parts: &[RankReport]) -> Vec<RankTotal> {
    let computing = |part: &RankReport| part.seconds - part.mpi_seconds();
    let all_computing: f64 = parts.iter().map(computing).sum();
    let all_mpi: f64 = parts.iter().map(RankReport::mpi_seconds).sum();
    let others = (parts.len() as f64 - 1.0).max(1.0);
    let total = |(rank, part): (u32, &RankReport)| {
        let longer_computing = computing(part) - (all_computing - computing(part)) / others;
        let shorter_in_mpi = (all_mpi - part.mpi_seconds()) / others - part.mpi_seconds();
        RankTotal {
            rank,
            host: part.host.clone(),
            seconds: part.seconds,
            mpi_seconds: part.mpi_seconds(),
            waited_for_seconds: longer_computing.min(shorter_in_mpi).max(0.0),
            sent_to: part.sent_to.iter().map(|(&column, &bytes)| (column, bytes)).collect(),
        }
    };
    (0..).zip(parts).map(total).collect()
}

fn call_totals(parts: &[RankReport]) -> Vec<CallTotal> {
    let mut totals = BTreeMap::<&str, CallTotal>::new();
    for (rank, part) in (0..).zip(parts) {
        for (name, &(calls, seconds)) in &part.calls {
            let total = totals.entry(name).or_insert_with(|| CallTotal { name: name.clone(), ..CallTotal::default() });
            total.calls += calls;
            total.seconds += seconds / parts.len() as f64;
            if seconds > total.most_seconds {
                total.most_seconds = seconds;
                total.most_at_rank = rank;
            }
        }
    }
    let mut totals: Vec<_> = totals.into_values().collect();
    totals.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
    totals
}

fn collective_totals(parts: &[RankReport]) -> Vec<CollectiveTotal> {
    let mut totals = BTreeMap::<&str, [u64; 3]>::new();
    for (name, sums) in parts.iter().flat_map(|part| &part.collectives) {
        totals.entry(name).or_default().iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    let total = |(name, [calls, carried, bytes]): (&str, [u64; 3])| CollectiveTotal {
        name: name.into(),
        calls,
        carried,
        bytes,
    };
    totals.into_iter().map(total).collect()
}

fn size_totals(parts: &[RankReport]) -> Vec<SizeTotal> {
    let mut totals = BTreeMap::new();
    for (&bits, &messages) in parts.iter().flat_map(|part| &part.sizes) {
        add_nonzero(&mut totals, bits.min(63), messages);
    }
    let total = |(bits, messages): (u32, u64)| SizeTotal {
        least_bytes: (1 << bits) / 2,
        most_bytes: (1 << bits) - 1,
        messages,
    };
    totals.into_iter().map(total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank runs for 10 s, and spends so many of them in MPI.
    fn report(program: &str, mpi_seconds: &[f64]) -> Report {
        let part = |(rank, &seconds)| {
            let mut part = RankReport::new("node3".into(), 10.0);
            part.add_calls("MPI_Recv", 100, seconds);
            part.add_bytes_to((rank + 1) % mpi_seconds.len(), mpi_seconds.len(), 8);
            RankReport::from_json(&part.to_json()).expect("it is what `to_json` gave")
        };
        Report::new(program.into(), mpi_seconds.iter().enumerate().map(part).collect())
    }

    #[test]
    fn only_a_rank_that_computes_while_others_wait_is_named() {
        let unbalanced = report("solver", &[6.0, 6.0, 1.0, 6.0]);
        assert_eq!((unbalanced.mpi_share, &unbalanced.waited_for[..]), (0.475, &[2][..]));
        assert!(unbalanced.to_text().contains("Others waited for rank 2 (node3), for about 5.000 s each."));
        let several = report("solver", &[6.0, 2.0, 1.0, 6.0]).verdict;
        assert!(several.starts_with("Others waited for ranks 1-2, and longest for rank 2 (node3)"), "{several}");
        assert_eq!(report("solver", &[6.0, 6.1, 5.9, 6.0]).waited_for, [0u32; 0]);
        assert_eq!(report("solver", &[6.0]).waited_for, [0u32; 0]);
    }

    #[test]
    fn a_large_job_has_several_ranks_to_a_column() {
        let report = report("solver", &[1.0; 1000]);
        assert_eq!((report.ranks_per_column, &report.ranks[998].sent_to[..]), (4, &[(249, 8)][..]));
    }

    #[test]
    fn a_name_cannot_end_the_pages_script() {
        let page = report("</script><script>alert(1)<!--", &[1.0]).to_file(Format::Html);
        let harmless = report("solver", &[1.0]).to_file(Format::Html);
        assert_eq!(page.matches('<').count(), harmless.matches('<').count());
    }
}
