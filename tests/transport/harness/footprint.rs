//! What this process holds of the system's.

use std::fs;

#[derive(Debug, PartialEq)]
pub struct Footprint {
    /// Descriptors of every kind.
    pub descriptors: usize,
    /// Sockets among them.
    pub sockets: usize,
    pub shared_mappings: usize,
}

impl Footprint {
    pub fn now() -> Self {
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let targets: Vec<_> = targets.map(|target| target.display().to_string()).collect();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        // Shared memory with a name would outlive a killed process.
        assert!(!maps.contains("/dev/shm") && !maps.contains("/SYSV") && !targets.concat().contains("/dev/shm"));
        Self {
            descriptors: targets.len(),
            sockets: targets.iter().filter(|target| target.starts_with("socket:")).count(),
            shared_mappings: maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s')).count(),
        }
    }
}
