//! Each test gets a process, so that it can count descriptors, read logs, fork, and be ended if it hangs.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, panic, process, thread};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use super::{log, remote, variable};

/// Names the test that this process is for. Set it by hand to run a test in place, as under a debugger.
pub(super) const TEST: &str = "TRANSPORT_TEST";
const SHOWN_LINES: usize = 100;

/// Runs `body`, which is the test at `path`, in a new process.
pub fn run(path: &str, body: impl FnOnce()) {
    if env::var_os(TEST).is_some() {
        // A panic on any thread fails the test, the transport's own helper included.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            process::exit(1);
        }));
        log::record();
        remote::serve_if_asked();
        return body();
    }
    let (_crate, name) = path.split_once("::").unwrap();
    let mut output = tempfile::tempfile().unwrap();
    let mut child =
        rerun(name).stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap()).spawn().unwrap();
    let (pid, (done, wait)) = (Pid::from_child(&child), mpsc::channel());
    thread::spawn(move || done.send(child.wait().unwrap()));
    let deadline = Duration::from_secs(variable("TEST_DEADLINE", 180) as u64);
    let status = wait.recv_timeout(deadline).inspect_err(|_| kill_process(pid, Signal::KILL).unwrap());

    let mut text = String::new();
    output.rewind().unwrap();
    output.read_to_string(&mut text).unwrap();
    let ending: Vec<_> = text.lines().skip(text.lines().count().saturating_sub(SHOWN_LINES)).collect();
    assert!(
        status.is_ok_and(|status| status.success()) && text.contains("1 passed"),
        "{status:?}\n{}",
        ending.join("\n")
    );
}

/// A command that runs the current test again.
pub(super) fn rerun_this_test() -> Command {
    rerun(&env::var(TEST).unwrap())
}

/// As [`rerun_this_test`], behind a command that runs its arguments.
pub(super) fn rerun_this_test_under(wrapper: &[&str]) -> Command {
    let [program, options @ ..] = wrapper else { return rerun_this_test() };
    let mut command = Command::new(program);
    command.args(options).arg(env::current_exe().unwrap());
    select(command, &env::var(TEST).unwrap())
}

fn rerun(name: &str) -> Command {
    // A test that has become another user may be shut out of the program's folder.
    select(Command::new("/proc/self/exe"), name)
}

fn select(mut command: Command, name: &str) -> Command {
    command.args(["--exact", name, "--include-ignored", "--nocapture"]).env(TEST, name);
    // SAFETY: one system call, which neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}
