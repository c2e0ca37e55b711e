//! Where DAT programs run: an installed tree, an adapter, and a network.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use test_support::{SOURCE, Tree, succeed, within};

/// Seconds. It also bounds every wait for a program that is running.
const DEADLINE: u32 = 120;
/// Where dtest, dtestx and dtestcm pass the server's address, as `/proc/net/tcp` shows a listener there.
const SIDE_PORT: &str = ":3DD4";
const LISTENING: &str = "0A";
/// Most of the programs end with status 0 whatever has happened, so their lines are searched for these.
/// The first is what dtest shows if its read has not landed.
const COMPLAINTS: [&str; 7] = ["blah, blah", "error", "err:", "fail", "skipping", "unexpected", " warn "];

pub struct Host {
    pub tree: Tree,
    /// Such as `hawser-shm`.
    pub adapter: String,
    pub ip: String,
    /// A process that keeps a network namespace. An RDMA device has to be used in the machine's own.
    network: Option<Child>,
}

/// A program whose output goes to a file.
pub struct Running {
    child: Child,
    log: NamedTempFile,
    title: String,
}

/// A client and its server.
pub struct Pair(pub [Running; 2]);

impl Pair {
    pub fn say(self, wanted: &[&str]) {
        self.0.into_iter().for_each(|side| side.says(wanted));
    }
}

impl Host {
    pub fn isolated(link: &str) -> Self {
        let mut keeper = Command::new(test_support::ISOLATE);
        keeper.args(["sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut keeper = keeper.spawn().unwrap();
        let ready = BufReader::new(keeper.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        assert_eq!(ready, 1, "no network namespace could be made");
        Self { tree: Tree::install(), adapter: format!("hawser-{link}"), ip: "127.0.0.1".into(), network: Some(keeper) }
    }

    /// Runs `test` on each verbs adapter. scripts/test-verbs has built the tree, which cargo is slow to check under emulation.
    pub fn each_with_device(test: fn(&Self)) {
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release");
        let install = Path::new(SOURCE).join("scripts/install");
        let tree = Tree::install_by(|prefix| {
            drop(succeed(within(DEADLINE, install).arg(built).arg(prefix).env_remove("DESTDIR")))
        });
        let lines = succeed(within(DEADLINE, Path::new(SOURCE).join("scripts/dat-conf")).arg(tree.prefix())).stdout;
        fs::write(tree.scratch().join("dat.conf"), lines).unwrap();
        let mut host = Self { tree, adapter: String::new(), ip: env::var("RXE_ADDR").unwrap(), network: None };
        for manager in ["cma", "scm", "ucm"] {
            host.adapter = format!("hawser-{manager}");
            test(&host);
        }
    }

    pub fn has_device(&self) -> bool {
        self.network.is_none()
    }

    pub fn has_datagrams(&self) -> bool {
        self.has_device() && self.adapter != "hawser-cma"
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = within(DEADLINE, if self.has_device() { "stdbuf" } else { "nsenter" });
        match &self.network {
            Some(keeper) => {
                let as_user =
                    ["--user", "--preserve-credentials"].iter().filter(|_| !rustix::process::geteuid().is_root());
                command.arg(format!("--target={}", keeper.id())).arg("--net").args(as_user);
                command.arg(self.tree.hawser()).args(["run", "--", "stdbuf"])
            }
            None => command.env("DAT_OVERRIDE", self.tree.scratch().join("dat.conf")),
        };
        command.arg("-oL").arg(program);
        command
    }

    /// `line` is a program and its arguments, none of which holds a space.
    pub fn start(&self, line: &str) -> Running {
        let (log, mut words) = (NamedTempFile::new().unwrap(), line.split_whitespace());
        let output = || File::options().append(true).open(&log).unwrap();
        let child = self.command(words.next().unwrap()).args(words).stdout(output()).stderr(output()).spawn().unwrap();
        Running { child, log, title: line.into() }
    }

    /// Starts a server and its client, which meet at the side port.
    pub fn start_pair(&self, line: &str, client_options: &str) -> Pair {
        static SHARED_SIDE_PORT: Mutex<()> = Mutex::new(());
        let _turn = self.has_device().then(|| SHARED_SIDE_PORT.lock().unwrap_or_else(PoisonError::into_inner));
        let mut server = self.start(&format!("{line} -P {}", self.adapter));
        server.until(|_| self.side_port_listens());
        let mut client = self.start(&format!("{line} -P {} {client_options} -h {}", self.adapter, self.ip));
        client.until(|_| !self.side_port_listens());
        Pair([client, server])
    }

    fn side_port_listens(&self) -> bool {
        let process = self.network.as_ref().map_or("self".into(), |keeper| keeper.id().to_string());
        let tables =
            ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{process}/net/{name}")).unwrap_or_default());
        let mut rows =
            tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.any(|row| row[1].ends_with(SIDE_PORT) && row[3] == LISTENING)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.network.iter_mut().for_each(|keeper| drop(keeper.wait()));
    }
}

impl Running {
    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Waits until `ready`, which is given the output so far.
    pub fn until(&mut self, ready: impl Fn(&str) -> bool) {
        loop {
            let has_ended = self.child.try_wait().unwrap().is_some();
            if ready(&self.output()) {
                return;
            }
            assert!(!has_ended, "`{}` ended early:\n{}", self.title, self.output());
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits for its end, by which it must have printed all of `wanted` and no complaint.
    pub fn says(mut self, wanted: &[&str]) {
        let (status, output) = (self.child.wait().unwrap(), self.output());
        let lowered = output.to_lowercase();
        let complaint = COMPLAINTS.iter().find(|complaint| lowered.contains(*complaint));
        let missing = wanted.iter().find(|text| !output.contains(*text));
        let passed = status.success() && complaint.is_none() && missing.is_none();
        assert!(passed, "`{}`: {status}, complaint {complaint:?}, missing {missing:?}:\n{output}", self.title);
    }
}

impl Drop for Running {
    /// `timeout` passes the signal on.
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) && kill_process(Pid::from_child(&self.child), Signal::TERM).is_ok()
        {
            drop(self.child.wait());
        }
    }
}
