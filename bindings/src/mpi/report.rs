//! The table that `HAWSER_REPORT` asks for.

use std::ffi::c_int;
use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::abi::{self, SUCCESS};
use super::collective::{self, NAMES};
use super::host;
use super::interface::say;
use super::job::Job;

const LINKS: [&str; 3] = ["shm", "verbs", "tcp"];

/// A collective's calls, those that Hawser carried, their bytes and their nanoseconds.
type Row = [u64; 4];

pub struct Report {
    /// A row for each of the collectives' [`NAMES`].
    rows: Vec<[AtomicU64; 4]>,
    /// The puts, gets and accumulates that Hawser has carried.
    pub one_sided: AtomicU64,
}

impl Report {
    pub fn new() -> Self {
        Self { rows: NAMES.iter().map(|_| Default::default()).collect(), one_sided: AtomicU64::new(0) }
    }

    /// Counts a call of the collective `NAMES[row]`.
    #[cold]
    pub fn count(&self, row: usize, was_carried: bool, bytes: usize, time: Duration) {
        let amounts = [1, was_carried.into(), bytes as u64, time.as_nanos() as u64];
        for (sum, amount) in self.rows[row].iter().zip(amounts) {
            sum.fetch_add(amount, Relaxed);
        }
    }

    /// Adds up the reports of all ranks, and has the first print the table.
    pub fn print(&self, job: &Job) {
        let mut mine: Vec<Row> = self.rows.iter().map(|row| row.each_ref().map(|sum| sum.load(Relaxed))).collect();
        mine.extend([traffic(job), [self.one_sided.load(Relaxed), 0, 0, 0]]);
        let (abi, mut sums) = (abi::get(), mine.clone());
        let count = mine.as_flattened().len() as c_int;
        // SAFETY: both buffers hold that many numbers, and every rank makes this call as it ends.
        let code = unsafe {
            host::Allreduce(mine.as_ptr().cast(), sums.as_mut_ptr().cast(), count, abi.uint64, abi.sum, job.private)
        };
        if let (SUCCESS, 0, [rows @ .., traffic, [one_sided, ..]]) = (code, job.rank, &sums[..]) {
            say(&table(rows, traffic, *one_sided, job.members.len()));
        }
    }
}

/// The messages that this rank has sent, and then its bytes on each of the [`LINKS`].
fn traffic(job: &Job) -> Row {
    let mut bytes = [collective::shared_bytes(), 0, 0];
    job.domain.with(|access| {
        for info in job.members.iter().filter_map(|&peer| access.peer_info(peer).ok()) {
            let name = info.link.map(|link| link.to_string());
            if let Some(link) = LINKS.iter().position(|&link| Some(link) == name.as_deref()) {
                bytes[link] += info.sent.bytes;
            }
        }
        [access.sink().messages_sent, bytes[0], bytes[1], bytes[2]]
    })
}

fn table(rows: &[Row], &[messages, shm, verbs, tcp]: &Row, one_sided: u64, ranks: usize) -> String {
    let title = format!("Collectives of {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    let mut text = format!("{title:<26}{:>12}{:>12}{:>16}{:>15}\n", "calls", "by Hawser", "bytes", "seconds a rank");
    for (name, &[calls, carried, bytes, nanoseconds]) in NAMES.iter().zip(rows).filter(|(_, row)| row[0] > 0) {
        let seconds = nanoseconds as f64 / 1e9 / ranks as f64;
        // Writing to a string cannot fail.
        let _ = writeln!(text, "MPI_{name:<22}{calls:>12}{carried:>12}{bytes:>16}{seconds:>15.6}");
    }
    text += &format!("Messages that Hawser carried: {messages}\n");
    text += &format!("One-sided operations that Hawser carried: {one_sided}\n");
    text + &format!("Bytes that Hawser sent, by link: shm {shm}, verbs {verbs}, tcp {tcp}\n")
}
