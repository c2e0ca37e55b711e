//! Starts real jobs under Debian's Open MPI, each in namespaces of its own.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{Outcome, SOURCE, Tree, finish, succeed, within};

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

    /// One host with an RDMA device. It may be an emulated one with no cargo, so Hawser must be built already.
    #[cfg(feature = "verbs")]
    pub fn with_device() -> Self {
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release");
        let mut install = within(DEADLINE_SECONDS, Path::new(SOURCE).join("scripts/install"));
        let tree = Tree::install_by(|prefix| drop(succeed(install.arg(built).arg(prefix).env_remove("DESTDIR"))));
        Self { tree, network: Network::Device }
    }

    fn new(network: Network) -> Option<Self> {
        let cluster = Self { tree: Tree::install(), network };
        let trial = finish(cluster.isolated().arg("true"));
        if !trial.status.success() {
            assert!(env::var_os("CI").is_none(), "cannot make network namespaces: {}", trial.stderr);
            // The test harness would hide an `eprintln!`.
            let notice = format!("SKIPPED: cannot make network namespaces: {}", trial.stderr);
            io::stderr().write_all(notice.as_bytes()).expect("standard error is open");
            return None;
        }
        Some(cluster)
    }

    /// Builds a C program, named by its path in the source tree.
    pub fn compile(&self, source: &str) -> PathBuf {
        let source = Path::new(SOURCE).join(source);
        let program = self.tree.scratch().join(source.file_stem().expect("a file name"));
        let mut mpicc = within(DEADLINE_SECONDS, open_mpi("mpicc"));
        succeed(
            mpicc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&program).arg(source).arg("-lm"),
        );
        program
    }

    /// `hawser run -- mpiexec -n RANKS`, to which the caller adds options and a program.
    pub fn job(&self, ranks: usize) -> Command {
        let mut job = self.isolated();
        job.arg(self.tree.hawser()).args(["run", "--"]).arg(open_mpi("mpiexec"));
        job.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--tag-output"]);
        job.args(["-n", &ranks.to_string()]).env("HAWSER_LOG", "info");
        if self.network == Network::TwoHosts {
            job.args(["--host", "198.51.100.1,198.51.100.2", "--mca", "plm_rsh_agent", "fake-ssh"]);
        }
        if matches!(self.network, Network::ThreeHosts | Network::EightHosts) {
            let (count, slots) = if self.network == Network::ThreeHosts { (3, 2) } else { (8, 4) };
            let hosts: Vec<_> = (1..=count).map(|host| format!("198.51.100.{host}:{slots}")).collect();
            job.args(["--host", &hosts.join(","), "--mca", "plm_rsh_agent", "fake-ssh"]);
            // Open MPI's own daemons would try docker0.
            job.args(["--mca", "oob_tcp_if_include", "cluster"]);
        }
        job
    }

    /// Debian's MPICH on its own transport, with no part of Hawser.
    pub fn mpich_job(&self, ranks: usize) -> Command {
        let mut job = self.isolated();
        job.args(["mpiexec.mpich", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", &ranks.to_string()]);
        job
    }

    /// Runs whatever the caller adds, on the first host.
    pub fn isolated(&self) -> Command {
        let scripts = Path::new(SOURCE).join("tests/mpi");
        let mut command = match self.network {
            Network::Loopback => within(DEADLINE_SECONDS, scripts.join("isolate")),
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

/// Debian's suffixed names reach Open MPI even where another MPI is the default.
pub fn open_mpi(tool: &str) -> PathBuf {
    which::which(format!("{tool}.openmpi")).unwrap_or_else(|_| tool.into())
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
