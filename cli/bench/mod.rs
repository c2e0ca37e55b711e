//! `hawser bench`: measures between the ranks of its job, or if it is alone, starts local ranks on each link.

mod collectives;
mod cores;
mod launched;
mod rank;
mod sizes;
mod workload;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use hawser_transport::{Address, LinkKind, Settings};

pub use self::rank::{RankOptions, be_rank};
use self::sizes::Sizes;
use self::workload::Figures;
use crate::error::Error;
use crate::progress;
use crate::provider::own_executable;

#[derive(clap::Args)]
#[command(
    after_help = "Latency is half a round trip. Bandwidth and rate are for messages sent one way, many at a time.\n\
                        A collective's time is that of one call, in microseconds, on doubles; the size is that of its\n\
                        longer buffer, and the ranks take turns as root.\n\
                        Started alone, it starts its own ranks and measures every link in HAWSER_LINKS. Under mpiexec or\n\
                        srun, or with HAWSER_MEET, it measures the job: messages between rank 0 and the first rank on\n\
                        another host, and collectives among all."
)]
pub struct Options {
    /// Message sizes in bytes; k, m and g are powers of 1024
    #[arg(long, default_value = "8,64,512,4k,32k,256k,1m,4m")]
    sizes: Sizes,
    /// Time the collectives, in place of messages
    #[arg(long)]
    collectives: bool,
    /// How many ranks to start for the collectives [default: 2]
    #[arg(long, requires = "collectives", value_parser = clap::value_parser!(u16).range(2..=1024))]
    ranks: Option<u16>,
}

impl Options {
    fn ranks(&self) -> usize {
        self.ranks.map_or(2, usize::from)
    }
}

pub fn measure(options: &Options, settings: &Settings) -> Result<(), Error> {
    let job = progress::join(settings)?;
    if job.size() > 1 {
        return launched::measure(job, options);
    }
    job.close()?;
    measure_locally(options, settings)
}

fn measure_locally(options: &Options, settings: &Settings) -> Result<(), Error> {
    let mut out = io::stdout().lock();
    let cpus = cores::two_apart().filter(|_| options.ranks() == 2);
    match (cpus, options.ranks()) {
        (Some([first, second]), _) => writeln!(out, "Two ranks, on CPUs {first} and {second}")?,
        (None, 2) => writeln!(out, "Two ranks that share one CPU: expect far better figures from two")?,
        (None, ranks) => writeln!(out, "{ranks} ranks, on any CPUs")?,
    }
    for &link in &settings.links {
        if let Err(reason) = link.probe(settings) {
            writeln!(out, "\n{link} is unavailable: {reason}")?;
            continue;
        }
        let start = |rank: usize| Rank::start(link, rank, cpus.map(|cpus| cpus[rank]), options);
        let mut ranks = (0..options.ranks()).map(start).collect::<Result<Vec<_>, _>>()?;
        // A pipe fails only if its rank has ended, and the rank's status says more than that error.
        match introduce(&mut ranks) {
            Ok(table) if options.collectives => {
                writeln!(out, "\n{link}")?;
                let bar = progress::bar("Measuring", collectives::lines(&options.sizes));
                table.lines().map_while(Result::ok).try_for_each(|line| progress::print_step(&bar, &mut out, &line))?;
            }
            Ok(reports) => {
                let rows = serde_json::Deserializer::from_reader(reports).into_iter().map_while(Result::ok);
                print_messages(&link.to_string(), &options.sizes, rows.map(Ok), &mut out)?;
            }
            Err(_) => {}
        }
        await_ranks(link, ranks)?;
    }
    Ok(())
}

fn print_messages(
    link: &str,
    sizes: &Sizes,
    rows: impl Iterator<Item = Result<Figures, Error>>,
    out: &mut impl Write,
) -> Result<(), Error> {
    writeln!(out, "\n{link:<5}     bytes   latency (us)   bandwidth (MB/s)     messages/s")?;
    let bar = progress::bar("Measuring", sizes.0.len());
    for figures in rows {
        let Figures { bytes, latency_seconds, messages_per_second } = figures?;
        let (latency, bandwidth) = (latency_seconds * 1e6, messages_per_second * bytes as f64 / 1e6);
        let row = format!("{bytes:>15}{latency:>15.2}{bandwidth:>19.1}{messages_per_second:>15.0}");
        progress::print_step(&bar, out, &row)?;
    }
    Ok(())
}

fn await_ranks(link: LinkKind, mut ranks: Vec<Rank>) -> Result<(), Error> {
    // A rank that still waits for addresses gives up when its input closes.
    ranks.iter_mut().for_each(|rank| drop(rank.0.stdin.take()));
    for rank in &mut ranks {
        let status = rank.0.wait().map_err(|cause| Error::System("wait for a rank", cause))?;
        if !status.success() {
            return Err(Error::RankFailed(link, status));
        }
    }
    Ok(())
}

/// Gives each rank everyone's address. Returns the pipe on which rank 0 goes on to report.
fn introduce(ranks: &mut [Rank]) -> io::Result<impl BufRead + use<>> {
    let addresses = ranks.iter_mut().map(Rank::read_address).collect::<Result<Vec<_>, _>>()?;
    ranks.iter_mut().try_for_each(|rank| rank.write_addresses(addresses.as_flattened()))?;
    Ok(BufReader::new(ranks[0].0.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?))
}

/// A child process that does not outlive this value.
struct Rank(Child);

impl Rank {
    fn start(link: LinkKind, rank: usize, cpu: Option<usize>, options: &Options) -> Result<Self, Error> {
        let mut command = Command::new(own_executable()?);
        command.args([
            "bench-rank",
            &link.to_string(),
            &options.sizes.to_string(),
            &rank.to_string(),
            &options.ranks().to_string(),
        ]);
        command.args(cpu.map(|cpu| format!("--cpu={cpu}"))).args(options.collectives.then_some("--collectives"));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).map_err(|cause| Error::System("start a rank", cause))
    }

    fn read_address(&mut self) -> io::Result<[u8; Address::LEN]> {
        let mut address = [0; Address::LEN];
        self.0.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.read_exact(&mut address)?;
        Ok(address)
    }

    fn write_addresses(&mut self, addresses: &[u8]) -> io::Result<()> {
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(addresses)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // Both succeed for a child that has already ended.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
