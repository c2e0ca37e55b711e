//! What `/proc` says of a process, and of this one's threads.

use std::fs;

/// The names of the threads that Hawser keeps.
const OWN_THREADS: [&str; 4] = ["hawser", "hawser-memory", "hawser-status", "hawser-watchdog"];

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

/// Whether an address of this process lies in a mapping that no other can write to.
fn is_private(address: u64) -> bool {
    let holds_privately = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| rest.get(3..4) == Some("p"))
    };
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().find_map(holds_privately).unwrap_or(false)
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

    /// Whether Hawser has started it. The program's own threads begin with its name.
    pub fn is_hawsers(self) -> bool {
        self.0 != std::process::id()
            && name_and_state(&self.folder()).is_some_and(|(name, _)| OWN_THREADS.contains(&name.as_str()))
    }

    /// Whether it runs, or could if it had a CPU.
    pub fn is_running(self) -> bool {
        name_and_state(&self.folder()).is_some_and(|(_, state)| state == 'R')
    }

    /// Its CPU time in nanoseconds, if only another thread of this process can wake it: it waits on a futex in private
    /// memory with no time limit, as at a mutex, a condition variable or a join.
    pub fn time_if_parked(self) -> Option<u64> {
        let call = fs::read_to_string(self.folder() + "/syscall").ok()?;
        let [number, address, operation, _, timeout, ..] = call.split(' ').collect::<Vec<_>>()[..] else { return None };
        let argument = |text: &str| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
        let operation = argument(operation)? as i32;
        let waits_for_ever = number.parse() == Ok(libc::SYS_futex)
            && [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&(operation & libc::FUTEX_CMD_MASK))
            && timeout == "0x0";
        // A join lacks the flag, although its futex is private.
        let is_parked = waits_for_ever && (operation & libc::FUTEX_PRIVATE_FLAG != 0 || is_private(argument(address)?));
        let time = || fs::read_to_string(self.folder() + "/schedstat").ok()?.split(' ').next()?.parse().ok();
        is_parked.then(|| time().unwrap_or(0))
    }
}
