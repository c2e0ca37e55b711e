//! The table that `HAWSER_REPORT` asks for.

use std::ffi::c_int;
use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::abi::{Predefined, SUCCESS};
use crate::entry::Kind;
use crate::hawser::{HAWSER_LINK_SHM, HAWSER_LINK_TCP, HAWSER_LINK_VERBS, LinkBytes};
use crate::layer::{Layer, say};
use crate::{operation, pmpi};

const UINT64: Predefined = Predefined(0x4c00_083e, c"ompi_mpi_uint64_t");
const LINKS: [(&str, u32); 3] = [("shm", HAWSER_LINK_SHM), ("verbs", HAWSER_LINK_VERBS), ("tcp", HAWSER_LINK_TCP)];

/// For each collective: its calls, those that Hawser carried, their bytes and their nanoseconds.
#[derive(Default)]
pub struct Report([[AtomicU64; 4]; Kind::ALL.len()]);

impl Report {
    #[cold]
    pub fn count(&self, kind: Kind, was_carried: bool, bytes: usize, time: Duration) {
        let amounts = [1, was_carried.into(), bytes as u64, time.as_nanos() as u64];
        self.0[kind as usize].iter().zip(amounts).for_each(|(sum, amount)| _ = sum.fetch_add(amount, Relaxed));
    }

    /// Adds up the reports of all ranks, and has the first print the table.
    pub fn print(&self, Layer { abi, .. }: &Layer, link_bytes: LinkBytes) -> Option<()> {
        let rows = self.0.iter().map(|row| row.each_ref().map(|sum| sum.load(Relaxed)));
        let mine: Vec<[u64; 4]> = rows.chain([link_bytes]).collect();
        let (mut sums, count, world) = (mine.clone(), mine.as_flattened().len() as c_int, abi.comm_world);
        let (datatype, sum) = (abi.resolve(UINT64)?, abi.resolve(operation::SUM)?);
        // SAFETY: the buffers have that length, and every rank is in `MPI_Finalize`. Unlike a reduce, this lets no
        // rank close its links before all have read their counters.
        let (code, rank, ranks) = unsafe {
            let code = pmpi::Allreduce(mine.as_ptr().cast(), sums.as_mut_ptr().cast(), count, datatype, sum, world);
            (
                code,
                pmpi::output(|rank| pmpi::Comm_rank(world, rank))?,
                pmpi::output(|size| pmpi::Comm_size(world, size))?,
            )
        };
        let (link_bytes, rows) = sums.split_last()?;
        (code == SUCCESS && rank == 0).then(|| say(&table(rows, link_bytes, ranks)))
    }
}

fn table(rows: &[[u64; 4]], link_bytes: &LinkBytes, ranks: c_int) -> String {
    let title = format!("Collectives of {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    let mut text = format!("{title:<26}{:>12}{:>12}{:>16}{:>15}\n", "calls", "by Hawser", "bytes", "seconds a rank");
    for (kind, &[calls, carried, bytes, nanoseconds]) in Kind::ALL.iter().zip(rows).filter(|(_, row)| row[0] > 0) {
        let (name, seconds) = (format!("MPI_{kind:?}"), nanoseconds as f64 / 1e9 / f64::from(ranks));
        // Writing to a string cannot fail.
        let _ = writeln!(text, "{name:<26}{calls:>12}{carried:>12}{bytes:>16}{seconds:>15.6}");
    }
    let links = LINKS.map(|(name, link)| format!("{name} {}", link_bytes[link as usize]));
    text + &format!("Bytes that Hawser's collectives sent, by link: {}\n", links.join(", "))
}
