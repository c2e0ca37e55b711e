//! Collects what `HAWSER_REPORT` asks for. `hawser-diagnosis` puts it into words.

mod tally;

use std::fs;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hawser_diagnosis::report::{self, Format, RankReport};
use hawser_transport::Error;
use hawser_transport::raw::{Block, Blocks, Collective, Group, WaitPolicy, identity};
pub use tally::Tally;
use zerocopy::IntoBytes;

use super::collective::{self, NAMES};
use super::diagnosis::{Caller, calls};
use super::interface::say;
use super::job::Job;

/// That of the group which gathers the parts. No context has the highest bit.
const GROUP_ID: u64 = 1 << 63 | 1;

pub struct Report {
    began: Instant,
    /// For each of the collectives' [`NAMES`]: its calls, those that Hawser carried, and their bytes.
    collectives: Vec<[AtomicU64; 3]>,
    /// The puts, gets and accumulates that Hawser has carried.
    pub one_sided: AtomicU64,
}

impl Report {
    pub fn new() -> Self {
        let collectives = NAMES.iter().map(|_| Default::default()).collect();
        Self { began: Instant::now(), collectives, one_sided: AtomicU64::new(0) }
    }

    /// Counts a call of the collective `NAMES[row]`.
    #[cold]
    pub fn count(&self, row: usize, was_carried: bool, bytes: usize) {
        for (sum, amount) in self.collectives[row].iter().zip([1, was_carried.into(), bytes as u64]) {
            sum.fetch_add(amount, Relaxed);
        }
    }

    /// This rank's part, as `MPI_Finalize` begins.
    pub fn own_part(&self, job: &Job) -> RankReport {
        let mut part = RankReport::new(identity::host_name(), self.began.elapsed().as_secs_f64());
        for tally in Caller::all().into_iter().filter_map(|caller| caller.tally.as_deref()) {
            for (number, name) in (0..calls::COUNT).filter_map(|number| Some((number, calls::name(number)?))) {
                let [calls, nanoseconds] = tally.calls(number);
                part.add_calls(name, calls, nanoseconds as f64 / 1e9);
            }
        }
        for (name, row) in NAMES.iter().zip(&self.collectives) {
            part.add_collective(&format!("MPI_{name}"), row.each_ref().map(|sum| sum.load(Relaxed)));
        }
        part.traffic.one_sided = self.one_sided.load(Relaxed);
        part.traffic.add_bytes("shm", collective::shared_bytes());
        job.domain.with(|access| {
            for (bits, &messages) in (0..).zip(&access.sink().messages_sent) {
                part.add_messages(bits, messages);
            }
            for (rank, info) in job.members.iter().map(|&peer| access.peer_info(peer)).enumerate() {
                let Ok(info) = info else { continue };
                part.traffic.resends += info.resent_frames;
                part.traffic.failovers += u64::from(info.failovers);
                part.add_bytes_to(rank, job.members.len(), info.sent.bytes);
                part.traffic.add_bytes(&info.link.map(|link| link.to_string()).unwrap_or_default(), info.sent.bytes);
            }
        });
        part
    }
}

/// Collects every rank's part at the first, which prints the report or writes its file. The host has finalized.
pub fn conclude(job: &Job, part: &RankReport) {
    let outcome = job.domain.with(|access| access.group(job.endpoint, &job.members, GROUP_ID)).and_then(|mut group| {
        let parts = gather(job, &mut group, &part.to_json())?;
        if job.rank == 0 {
            publish(job, parts);
        }
        // A launcher ends the job as soon as one rank exits with an error.
        // SAFETY: the group is this domain's, and a barrier has no buffers.
        let _ = unsafe { job.domain.collective(&mut group, &Collective::Barrier, WaitPolicy::until(None)) };
        Ok(())
    });
    if let (0, Err(error)) = (job.rank, outcome) {
        say(&format!("hawser: there is no report: {error}\n"));
    }
}

/// Every rank calls it, and the first gets the parts of all.
fn gather(job: &Job, group: &mut Group, own: &[u8]) -> Result<Vec<RankReport>, Error> {
    let mut gather_into = |output: &mut [u8], blocks: Blocks<'_>, input: &[u8]| {
        let (len, input, output) = (input.len(), input.as_ptr().into(), output.as_mut_ptr().into());
        let collective = Collective::Gather { root: 0, input, len, output, blocks };
        // SAFETY: the group is this domain's, and at the root both callers below give room for all the blocks.
        unsafe { job.domain.collective(group, &collective, WaitPolicy::until(None)) }
    };
    let mut lens = vec![0usize; if job.rank == 0 { job.members.len() } else { 0 }];
    gather_into(lens.as_mut_bytes(), Blocks::Equal(size_of::<usize>()), own.len().as_bytes())?;
    let (mut blocks, mut all) = (Vec::new(), Vec::new());
    for len in lens {
        blocks.push(Block { offset: all.len() as isize, len });
        all.resize(all.len() + len, 0);
    }
    gather_into(&mut all, Blocks::Varied(&blocks), own)?;
    let part = |block: &Block| RankReport::from_json(&all[block.offset as usize..][..block.len]).unwrap_or_default();
    Ok(blocks.iter().map(part).collect())
}

fn publish(job: &Job, parts: Vec<RankReport>) {
    let command = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>();
    let report = report::Report::new(command.join(" "), parts);
    let Some((file, format)) = job.settings.report_file.as_ref().and_then(|file| Some((file, Format::of(file)?)))
    else {
        return say(&report.to_text());
    };
    say(&match fs::write(file, report.to_file(format)) {
        Ok(()) => format!("hawser: the report is in {}\n", file.display()),
        Err(error) => format!("hawser: cannot write the report to {}: {error}\n{}", file.display(), report.to_text()),
    });
}
