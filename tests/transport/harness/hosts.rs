//! Hosts made of network namespaces, which only the test that made them can reach.

use std::env;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use test_support::{ISOLATE, can_isolate, is_own_process};

use super::{isolate, job};

/// Set once the test's process has a network of its own.
const INSIDE: &str = "TRANSPORT_TEST_INSIDE";

/// Runs a test in a process with a network of its own.
pub fn run(body: impl FnOnce()) {
    if !is_own_process() && !can_isolate() {
        return;
    }
    isolate(|| {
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
