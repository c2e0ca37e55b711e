//! Hosts made of network namespaces, which only the test that made them can reach.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{isolate, job};

const ISOLATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi/isolate");
/// Set once the test's process has a network of its own.
const INSIDE: &str = "TRANSPORT_TEST_INSIDE";

/// Runs the test at `path` in a process with a network of its own. Where that is forbidden it is skipped, or in CI fails.
pub fn run(path: &str, body: impl FnOnce()) {
    if env::var_os(isolate::TEST).is_none() && !Command::new(ISOLATE).arg("true").status().unwrap().success() {
        assert!(env::var_os("CI").is_none(), "cannot make network namespaces");
        // The test harness would hide an `eprintln!`.
        return io::stderr().write_all(format!("SKIPPED {path}: cannot make network namespaces\n").as_bytes()).unwrap();
    }
    isolate::run(path, || {
        if env::var_os(INSIDE).is_none() {
            let program = env::current_exe().unwrap();
            panic!("{}", Command::new(ISOLATE).arg(program).args(env::args().skip(1)).env(INSIDE, "").exec());
        }
        if !job::is_a_rank() {
            assert!(Command::new("mount").args(["-t", "tmpfs", "run", "/run"]).status().unwrap().success());
        }
        body();
    });
}

/// Runs `ip` on the test's own host.
#[track_caller]
pub fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

/// Another host, with nothing but loopback at first.
pub struct Host(&'static str);

impl Host {
    pub fn new(name: &'static str) -> Self {
        ip(&format!("netns add {name}"));
        let host = Self(name);
        host.ip("link set lo up");
        host
    }

    #[track_caller]
    pub fn ip(&self, arguments: &str) {
        ip(&format!("-netns {} {arguments}", self.0));
    }

    /// Joins it to the test's host by interfaces called `name`, which have these addresses.
    pub fn cable(&self, name: &str, here: &str, there: &str) {
        ip(&format!("link add {name} up type veth peer name {name} netns {}", self.0));
        ip(&format!("address add {here} dev {name}"));
        self.ip(&format!("address add {there} dev {name}"));
        self.ip(&format!("link set {name} up"));
    }

    /// Has `command` run on it.
    pub fn enter(&self, command: &mut Command) {
        let network = File::open(format!("/run/netns/{}", self.0)).unwrap();
        let enter = move || Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?);
        // SAFETY: one system call, which neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
    }
}
