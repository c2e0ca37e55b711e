//! What `/proc` says of a process, and of this one's threads.

use std::fs;

/// A thread of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread(pub u32);

/// The name and the state's letter of a process or thread.
fn name_and_state(folder: &str) -> Option<(String, char)> {
    let stat = fs::read(format!("{folder}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((name.into(), rest.chars().next()?))
}

/// The name of a process's program.
pub(super) fn program(pid: u32) -> String {
    name_and_state(&format!("/proc/{pid}")).map(|(name, _)| name).unwrap_or_default()
}

/// Whether a signal or a debugger has stopped a process.
pub(super) fn is_stopped(pid: u32) -> bool {
    name_and_state(&format!("/proc/{pid}")).is_some_and(|(_, state)| matches!(state, 'T' | 't'))
}

impl Thread {
    /// All of them.
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self).collect()
    }

    fn folder(self) -> String {
        format!("/proc/self/task/{}", self.0)
    }

    /// Whether Hawser has started it. The first thread has its program's name.
    pub fn is_hawsers(self) -> bool {
        self.0 != std::process::id()
            && name_and_state(&self.folder()).is_some_and(|(name, _)| name.starts_with("hawser"))
    }

    /// Whether it runs, or could if it had a CPU.
    pub fn is_running(self) -> bool {
        name_and_state(&self.folder()).is_some_and(|(_, state)| state == 'R')
    }

    /// Its CPU time in nanoseconds, if only another thread can wake it: it waits on a futex with no time limit, as at a
    /// mutex, a condition variable or a join.
    pub fn time_if_parked(self) -> Option<u64> {
        let call = fs::read_to_string(self.folder() + "/syscall").ok()?;
        let [number, _, operation, _, timeout, ..] = call.split(' ').collect::<Vec<_>>()[..] else { return None };
        let operation = i64::from_str_radix(operation.strip_prefix("0x")?, 16).ok()? as i32 & libc::FUTEX_CMD_MASK;
        let waits =
            number.parse() == Ok(libc::SYS_futex) && [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&operation);
        let time = || fs::read_to_string(self.folder() + "/schedstat").ok()?.split(' ').next()?.parse().ok();
        (waits && timeout == "0x0").then(|| time().unwrap_or(0))
    }
}
