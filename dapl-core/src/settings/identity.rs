//! How this process is named to people: in its log, and in what its peers say of it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const NO_RANK: u32 = u32::MAX;

static RANK: AtomicU32 = AtomicU32::new(NO_RANK);

/// The name of this host.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Such as `node3, pid 812`.
pub fn describe_process(host_name: &str, pid: u32) -> String {
    format!("{host_name}, pid {pid}")
}

/// The host and the pid in such a description, or in a host's name alone.
pub fn parse_process(description: &str) -> (&str, Option<u32>) {
    description.rsplit_once(", pid ").map_or((description, None), |(host, pid)| (host, pid.parse().ok()))
}

/// Has the log name this process by its rank from now on.
pub fn set_rank(rank: u32) {
    RANK.store(rank, Relaxed);
}

/// Such as `rank 1 (node3, pid 812)`.
pub(super) fn this_process() -> String {
    let process = describe_process(&host_name(), std::process::id());
    match RANK.load(Relaxed) {
        NO_RANK => format!("({process})"),
        rank => format!("rank {rank} ({process})"),
    }
}
