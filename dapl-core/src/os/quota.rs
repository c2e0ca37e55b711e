//! Whether a cgroup's CPU quota is holding this process back.
//!
//! A container with fewer CPUs' worth of quota than busy threads looks roomy: each has a core, and a yield finds nobody
//! to run. Yet the time that one spends polling is taken from all. The kernel counts the periods in which the quota ran
//! out, whoever used it up.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// A quota's period, unless it is set otherwise.
const READ_PERIOD: Duration = Duration::from_millis(100);
/// Polling less may end the throttling, which would be back as soon as polling is.
const THROTTLED_FOR: Duration = Duration::from_secs(5);

static QUOTAS: OnceLock<Option<Mutex<Quotas>>> = OnceLock::new();

struct Quotas {
    /// The `cpu.stat` of each cgroup that has a quota, from the process's own up.
    statistics: Vec<PathBuf>,
    throttled_periods: u64,
    read_at: Instant,
    throttled_at: Option<Instant>,
}

/// Finds the process's quotas, so that [`is_throttled`] need not allocate.
pub(crate) fn watch() {
    QUOTAS.get_or_init(|| {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        Quotas::find(Path::new("/sys/fs/cgroup"), &memberships, Instant::now()).map(Mutex::new)
    });
}

/// Whether a quota has lately run out.
pub(crate) fn is_throttled(now: Instant) -> bool {
    let Some(Some(quotas)) = QUOTAS.get() else { return false };
    quotas.try_lock().is_ok_and(|mut quotas| quotas.is_throttled(now))
}

impl Quotas {
    /// `None` if there is none. A container may see its own cgroup as `root`, under a path that only the host has.
    fn find(root: &Path, memberships: &str, now: Instant) -> Option<Self> {
        let mut statistics = Vec::new();
        for line in memberships.lines() {
            let Some((controllers, path)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) else {
                continue;
            };
            let (mount, limit) = match controllers {
                "" => (root.to_owned(), "cpu.max"),
                _ if controllers.split(',').any(|name| name == "cpu") => (root.join("cpu"), "cpu.cfs_quota_us"),
                _ => continue,
            };
            for cgroup in Path::new(path.trim_start_matches('/')).ancestors().map(|path| mount.join(path)) {
                // No quota is `max` in version 2, and `-1` in version 1.
                let quota = fs::read_to_string(cgroup.join(limit)).unwrap_or_default();
                if quota.starts_with(|first: char| first.is_ascii_digit()) {
                    statistics.push(cgroup.join("cpu.stat"));
                }
            }
        }
        let throttled_periods = count_throttled_periods(&statistics);
        (!statistics.is_empty()).then_some(Self { statistics, throttled_periods, read_at: now, throttled_at: None })
    }

    fn is_throttled(&mut self, now: Instant) -> bool {
        if now - self.read_at >= READ_PERIOD {
            self.read_at = now;
            let periods = count_throttled_periods(&self.statistics);
            if periods > self.throttled_periods {
                self.throttled_periods = periods;
                self.throttled_at = Some(now);
            }
        }
        self.throttled_at.is_some_and(|time| now - time < THROTTLED_FOR)
    }
}

fn count_throttled_periods(statistics: &[PathBuf]) -> u64 {
    let count = |path: &PathBuf| {
        let mut bytes = [0; 1024];
        let len = File::open(path).ok()?.read(&mut bytes).ok()?;
        let mut lines = str::from_utf8(&bytes[..len]).ok()?.lines();
        lines.find_map(|line| line.strip_prefix("nr_throttled "))?.parse::<u64>().ok()
    };
    statistics.iter().filter_map(count).sum()
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    /// Makes the `files` of a cgroup file system, and finds the quotas there.
    fn find(root: &Path, files: &[(&str, &str)], memberships: &str, now: Instant) -> Option<Quotas> {
        for (name, text) in files {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), text).unwrap();
        }
        Quotas::find(root, memberships, now)
    }

    #[test]
    fn quotas_are_found_in_both_versions_and_in_ancestors() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("job/cpu.max", "200000 100000\n"),
            ("job/step/cpu.max", "max 100000\n"),
            ("cpu/cpu.cfs_quota_us", "50000\n"),
            ("cpu/free/cpu.cfs_quota_us", "-1\n"),
        ];
        let found = |memberships| find(root.path(), &files, memberships, Instant::now()).map(|found| found.statistics);
        assert_eq!(found("0::/job/step\n"), Some(vec![root.path().join("job/cpu.stat")]));
        for memberships in ["3:cpuset:/job\n2:cpu,cpuacct:/free\n0::/\n", "1:cpu:/docker/only/the/host/has/this\n"] {
            assert_eq!(found(memberships), Some(vec![root.path().join("cpu/cpu.stat")]));
        }
        assert_eq!(found("3:cpuset:/job\n0::/other\n"), None);
    }

    #[test]
    fn a_process_is_throttled_for_a_while_after_the_count_rises() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let files = [("cpu.max", "200000 100000\n"), ("cpu.stat", "nr_periods 90\nnr_throttled 7\n")];
        let mut quotas = find(root.path(), &files, "0::/\n", start).unwrap();
        assert!(!quotas.is_throttled(start + READ_PERIOD), "that was before the process began");
        fs::write(root.path().join("cpu.stat"), "nr_periods 92\nnr_throttled 8\n").unwrap();
        assert!(quotas.is_throttled(start + 2 * READ_PERIOD));
        assert!(quotas.is_throttled(start + THROTTLED_FOR));
        assert!(!quotas.is_throttled(start + 2 * THROTTLED_FOR));
    }
}
