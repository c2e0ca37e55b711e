//! Where on its host a process runs.

#![deny(unsafe_code)]

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The NUMA node and the last-level cache that a process is bound to, by the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domains {
    pub node: u32,
    pub cache: u32,
}

/// For a process that may run in several, or if the system does not say.
const ANY: u32 = u32::MAX;

impl Domains {
    pub const ANYWHERE: Self = Self { node: ANY, cache: ANY };

    /// It judges by the first and the last CPU that this thread may use.
    pub fn own() -> Self {
        let Ok(allowed) = sched_getaffinity(None) else { return Self::ANYWHERE };
        let cpus = || (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let common = |domain_of: fn(usize) -> Option<u32>| {
            let first = cpus().next().and_then(domain_of);
            first.filter(|_| cpus().next_back().and_then(domain_of) == first).unwrap_or(ANY)
        };
        Self { node: common(node_of), cache: common(cache_of) }
    }
}

fn node_of(cpu: usize) -> Option<u32> {
    let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

fn cache_of(cpu: usize) -> Option<u32> {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/cache/index3/id")).ok()?.trim().parse().ok()
}
