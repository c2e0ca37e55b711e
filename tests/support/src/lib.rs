//! What the test suites share: processes with deadlines, an installed tree, private networks and C test programs.
//!
//! It does not link Hawser, so the unit tests of every crate can use it too.
#![allow(clippy::unwrap_used, reason = "a panic is how a test's helpers fail")]

mod c;
pub mod cards;
mod command;
mod process;
mod system;
mod tree;

use std::env;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

pub use c::compile_cases;
pub use command::{Outcome, finish, succeed, within};
pub use process::{in_own_process, in_own_process_with, is_own_process, rerun_this_test, rerun_this_test_under, stop};
pub use system::{ISOLATE, can_isolate, forbid};
pub use tree::{SOURCE, Tree, build_dir, has_release_build, make_install};

/// Says why a test cannot run here. In CI that fails the test.
#[track_caller]
pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "{why}");
    // libtest would hide an `eprintln!`.
    io::stderr().write_all(format!("SKIPPED: {why}\n").as_bytes()).unwrap();
}

/// The number in the variable `name`, with which a run by hand can ask for more than CI's sample.
pub fn variable(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |value| value.trim().parse().expect(name))
}

/// The next of the RDMA devices in `RXE_DEVICES`, if that is set, so that a test's two sides talk over a wire.
pub fn next_rdma_device() -> Option<String> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let devices = env::var("RXE_DEVICES").ok()?;
    let devices: Vec<_> = devices.split(',').collect();
    Some(devices[TURN.fetch_add(1, Ordering::Relaxed) % devices.len()].into())
}

/// Bytes that differ by seed and by position, so that a misplaced or stale piece shows.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
