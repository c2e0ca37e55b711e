//! `hawser bench`: starts two local ranks on each link and prints what they measure.

mod cores;
mod rank;
mod sizes;
mod workload;

use std::io::{self, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use hawser_transport::{Address, LinkKind, Settings};

pub use self::rank::{RankOptions, be_rank};
use self::sizes::Sizes;
use self::workload::Figures;
use crate::error::Error;
use crate::provider::own_executable;

#[derive(clap::Args)]
#[command(
    after_help = "Latency is half a round trip. Bandwidth and rate are for messages sent one way, many at a time.\n\
                        Every link in HAWSER_LINKS is measured."
)]
pub struct Options {
    /// Message sizes in bytes; k, m and g are powers of 1024
    #[arg(long, default_value = "8,64,512,4k,32k,256k,1m,4m")]
    sizes: Sizes,
}

pub fn measure(options: &Options, settings: &Settings) -> Result<(), Error> {
    let mut out = io::stdout().lock();
    let cpus = cores::two_apart();
    match cpus {
        Some([first, second]) => writeln!(out, "Two ranks, on CPUs {first} and {second}")?,
        None => writeln!(out, "Two ranks that share one CPU: expect far better figures from two")?,
    }
    for &link in &settings.links {
        if let Err(reason) = link.probe(settings) {
            writeln!(out, "\n{link} is unavailable: {reason}")?;
            continue;
        }
        writeln!(out, "\n{:<5}     bytes   latency (us)   bandwidth (MB/s)     messages/s", link.to_string())?;
        let start = |rank: usize| Rank::start(link, rank, cpus.map(|cpus| cpus[rank]), &options.sizes);
        measure_link(link, [start(0)?, start(1)?], &mut out)?;
    }
    Ok(())
}

fn measure_link(link: LinkKind, mut ranks: [Rank; 2], out: &mut impl Write) -> Result<(), Error> {
    // A pipe fails only if its rank has ended, and the rank's status says more than that error.
    if let Ok(reports) = introduce(&mut ranks) {
        for figures in serde_json::Deserializer::from_reader(reports).into_iter().map_while(Result::ok) {
            let Figures { bytes, latency_seconds, messages_per_second } = figures;
            let (latency, bandwidth) = (latency_seconds * 1e6, messages_per_second * bytes as f64 / 1e6);
            writeln!(out, "{bytes:>15}{latency:>15.2}{bandwidth:>19.1}{messages_per_second:>15.0}")?;
        }
    }
    // A rank that still waits for its peer's address gives up when its input closes.
    ranks.iter_mut().for_each(|rank| drop(rank.0.stdin.take()));
    for rank in &mut ranks {
        let status = rank.0.wait().map_err(|cause| Error::System("wait for a rank", cause))?;
        if !status.success() {
            return Err(Error::RankFailed(link, status));
        }
    }
    Ok(())
}

/// Gives each rank the other's address. Returns the pipe on which rank 0 goes on to report.
fn introduce([first, second]: &mut [Rank; 2]) -> io::Result<impl Read + use<>> {
    let addresses = [first.read_address()?, second.read_address()?];
    first.write_address(&addresses[1])?;
    second.write_address(&addresses[0])?;
    Ok(BufReader::new(first.0.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?))
}

/// A child process that does not outlive this value.
struct Rank(Child);

impl Rank {
    fn start(link: LinkKind, rank: usize, cpu: Option<usize>, sizes: &Sizes) -> Result<Self, Error> {
        let mut command = Command::new(own_executable()?);
        command.args(["bench-rank", &link.to_string(), &sizes.to_string()]);
        command.args(cpu.map(|cpu| format!("--cpu={cpu}"))).args((rank == 0).then_some("--leads"));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).map_err(|cause| Error::System("start a rank", cause))
    }

    fn read_address(&mut self) -> io::Result<[u8; Address::LEN]> {
        let mut address = [0; Address::LEN];
        self.0.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.read_exact(&mut address)?;
        Ok(address)
    }

    fn write_address(&mut self, address: &[u8]) -> io::Result<()> {
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(address)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // Both succeed for a child that has already ended.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
