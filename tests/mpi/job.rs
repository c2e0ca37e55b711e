//! Starts real jobs, each in namespaces of its own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{ISOLATE, Outcome, SOURCE, Tree, can_isolate, within};

use crate::library::Mpi;

pub const DEADLINE_SECONDS: u32 = 180;

/// An installed Hawser and the hosts that its jobs run on.
pub struct Cluster {
    pub tree: Tree,
    network: Network,
}

#[derive(Clone, Copy, PartialEq)]
enum Network {
    Loopback,
    TwoHosts,
    ThreeHosts,
    EightHosts,
    /// The host's own, since an RDMA device's addresses belong to one namespace.
    #[cfg(feature = "verbs")]
    Device,
}

impl Cluster {
    /// `None`, with a message, where namespaces are forbidden. In CI that is a failure.
    pub fn one_host() -> Option<Self> {
        Self::new(Network::Loopback)
    }

    /// Rank 0 runs here, and rank 1 on a host that none of the launcher's variables reach by themselves.
    pub fn two_hosts() -> Option<Self> {
        Self::new(Network::TwoHosts)
    }

    /// Two ranks to a host.
    pub fn three_hosts() -> Option<Self> {
        Self::new(Network::ThreeHosts)
    }

    /// Four ranks to a host. `LOSS` in a job's environment is the percentage of packets that are dropped.
    pub fn eight_hosts() -> Option<Self> {
        Self::new(Network::EightHosts)
    }

    /// One host with an RDMA device.
    #[cfg(feature = "verbs")]
    pub fn with_device() -> Self {
        Self { tree: Tree::install(), network: Network::Device }
    }

    fn new(network: Network) -> Option<Self> {
        can_isolate().then(|| Self { tree: Tree::install(), network })
    }

    /// `hawser run -- mpiexec -n RANKS`, to which the caller adds options and a program.
    pub fn run(&self, mpi: Mpi, ranks: usize) -> Command {
        self.run_with(&[], mpi, ranks)
    }

    /// The same, with `flags` for `hawser run`.
    pub fn run_with(&self, flags: &[&str], mpi: Mpi, ranks: usize) -> Command {
        let mut job = self.isolated();
        job.arg(self.tree.hawser()).arg("run").args(flags).arg("--");
        self.add_launcher(&mut job, mpi, ranks);
        job
    }

    /// The same, with no part of Hawser.
    pub fn run_without_hawser(&self, mpi: Mpi, ranks: usize) -> Command {
        let mut job = self.isolated();
        self.add_launcher(&mut job, mpi, ranks);
        job
    }

    /// A job of Debian's Open MPI, in whose output [`lines_of`] and [`links_of`] find each rank's.
    pub fn job(&self, ranks: usize) -> Command {
        tagged(self.run(Mpi::OpenMpi4, ranks))
    }

    /// The same, over the libfabric provider.
    pub fn libfabric_job(&self, ranks: usize) -> Command {
        tagged(self.run_with(&["--libfabric"], Mpi::OpenMpi4, ranks))
    }

    /// Adds `mpiexec -n RANKS`, with what it needs to reach the hosts.
    pub fn add_launcher(&self, job: &mut Command, mpi: Mpi, ranks: usize) {
        let (hosts, slots) = match self.network {
            Network::TwoHosts => (2, 1),
            Network::ThreeHosts => (3, 2),
            Network::EightHosts => (8, 4),
            _ => (1, ranks),
        };
        let host_list = (1..=hosts).map(|host| format!("198.51.100.{host}:{slots}")).collect::<Vec<_>>().join(",");
        mpi.prepare(job);
        job.arg(mpi.tool("mpiexec"));
        if mpi.is_open_mpi() {
            // Tests run side by side, so the cores are shared even by a job of two.
            job.env("OMPI_MCA_mpi_yield_when_idle", "1");
            job.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
            if hosts > 1 {
                job.args(["--host", &host_list, "--mca", "plm_rsh_agent", "fake-ssh"]);
                // Open MPI would try docker0.
                job.args(["--mca", "oob_tcp_if_include", "198.51.100.0/24"]);
                job.args(["--mca", "btl_tcp_if_include", "198.51.100.0/24"]);
            }
        } else if hosts > 1 {
            job.args(["-hosts", &host_list, "-localhost", "198.51.100.1"]);
            job.args(["-launcher", "rsh", "-launcher-exec"]).arg(Path::new(SOURCE).join("tests/mpi/fake-ssh"));
            // UCX would take the hosts for one, as they share a kernel.
            job.env("UCX_TLS", "self,tcp");
        } else {
            job.args(["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]);
        }
        job.args(["-n", &ranks.to_string()]);
    }

    /// Runs whatever the caller adds, on the first host.
    pub fn isolated(&self) -> Command {
        let scripts = Path::new(SOURCE).join("tests/mpi");
        let mut command = match self.network {
            Network::Loopback => within(DEADLINE_SECONDS, ISOLATE),
            Network::TwoHosts => within(DEADLINE_SECONDS, scripts.join("two-hosts")),
            Network::ThreeHosts | Network::EightHosts => within(DEADLINE_SECONDS, scripts.join("eight-hosts")),
            #[cfg(feature = "verbs")]
            Network::Device => {
                let mut command = within(DEADLINE_SECONDS, "env");
                command.args(["OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_btl_tcp_if_include=lo"]);
                command
            }
        };
        // Open MPI splits an agent's name at spaces, so `fake-ssh` is found through PATH.
        command.env("PATH", format!("{}:{}", scripts.display(), env::var("PATH").expect("PATH is set")));
        command.current_dir(self.tree.scratch()).env("HOME", self.tree.scratch());
        command
    }
}

fn tagged(mut job: Command) -> Command {
    job.arg("--tag-output").env("HAWSER_LOG", "info");
    job
}

/// Builds a C program for [`Cluster::job`].
pub fn compile(source: &str) -> PathBuf {
    Mpi::OpenMpi4.compile(source, &[])
}

/// The lines that `rank` wrote, out of a job's tagged output.
pub fn lines_of(rank: usize, output: &str) -> Vec<&str> {
    let tag = format!(",{rank}]<");
    output.lines().filter_map(|line| Some(line.split_once(&tag)?.1.split_once(">:")?.1)).collect()
}

/// The links that `rank` said carry its peers, one for each connection.
pub fn links_of(rank: usize, outcome: &Outcome) -> Vec<&str> {
    let lines = lines_of(rank, &outcome.stderr).into_iter();
    lines.filter_map(|line| line.split_once("is carried by ")?.1.split(':').next()).collect()
}

/// Every rank must have said that `link` carries its peers, and none that another does.
#[track_caller]
pub fn assert_carried_by(link: &str, ranks: usize, outcome: &Outcome) {
    for rank in 0..ranks {
        let links = links_of(rank, outcome);
        let proven = !links.is_empty() && links.iter().all(|named| *named == link);
        assert!(proven, "rank {rank} did not use {link} alone:\n{}", outcome.stderr);
    }
}
