//! What this process holds of the system's.

use std::time::{Duration, Instant};
use std::{fs, thread};

#[derive(Debug, PartialEq)]
pub struct Footprint {
    /// Descriptors of every kind.
    pub descriptors: usize,
    /// Sockets among them.
    pub sockets: usize,
    pub shared_mappings: usize,
    /// Those of an RDMA device's queues are counted apart.
    pub queue_mappings: usize,
}

impl Footprint {
    /// Waits for the process to be back at this, since a helper thread lets go of a dead peer's memory in its own time.
    #[track_caller]
    pub fn await_return(&self, endpoints: usize) {
        let deadline = Instant::now() + Duration::from_secs(20);
        // A dial that is refused at once leaves its queue pair for the next, so each endpoint may have a spare one.
        let is_back = |now: Self| {
            (now.descriptors, now.sockets) == (self.descriptors, self.sockets)
                && now.shared_mappings <= self.shared_mappings
                && now.queue_mappings <= self.queue_mappings + endpoints
        };
        while !is_back(Self::now()) {
            assert!(Instant::now() < deadline, "{:?} is left of {self:?}", Self::now());
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// The bytes of a line of `smaps_rollup`, such as `Rss`.
    pub fn memory(field: &str) -> usize {
        let text = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    pub fn now() -> Self {
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let targets: Vec<_> = targets.map(|target| target.display().to_string()).collect();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        // Shared memory with a name would outlive a killed process.
        assert!(!maps.contains("/dev/shm") && !maps.contains("/SYSV") && !targets.concat().contains("/dev/shm"));
        let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
        let (queues, others): (Vec<_>, Vec<_>) = shared.partition(|line| line.contains("/dev/infiniband/"));
        Self {
            descriptors: targets.len(),
            sockets: targets.iter().filter(|target| target.starts_with("socket:")).count(),
            shared_mappings: others.len(),
            queue_mappings: queues.len(),
        }
    }
}
