//! Runs the current test again in another process: to be alone there, or to play a peer.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

use crate::variable;

/// Names the one test that this process runs. Set it by hand to run a test in place, as under a debugger.
const TEST: &str = "TEST_PROCESS";
const SHOWN_LINES: usize = 100;

/// Whether this process runs one test only.
pub fn is_own_process() -> bool {
    env::var_os(TEST).is_some()
}

/// Runs `body` in a process of its own, where it can count descriptors, read logs, fork, and be ended if it hangs.
///
/// What the test does before this call, it does in both processes.
pub fn in_own_process(body: impl FnOnce()) {
    in_own_process_with(&[], body);
}

/// As [`in_own_process`], with more environment variables.
pub fn in_own_process_with(variables: &[(&str, &str)], body: impl FnOnce()) {
    if is_own_process() {
        return body();
    }
    let mut output = tempfile::tempfile().unwrap();
    let mut command = rerun_this_test();
    command.envs(variables.iter().copied()).stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
    let mut child = command.spawn().unwrap();

    let pid = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait().unwrap()));
    let deadline = Duration::from_secs(variable("TEST_DEADLINE", 180) as u64);
    let status = receiver.recv_timeout(deadline).inspect_err(|_| kill_process(pid, Signal::KILL).unwrap());

    let mut text = String::new();
    output.rewind().unwrap();
    output.read_to_string(&mut text).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let ending = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
    // A name that matches no test would succeed too, with none passed.
    assert!(status.is_ok_and(|status| status.success()) && text.contains(" 1 passed"), "{status:?}\n{ending}");
}

/// A command that runs the current test again. Its process is killed when the calling thread ends.
pub fn rerun_this_test() -> Command {
    // A test that has become another user may be shut out of the program's folder.
    select_this_test(Command::new("/proc/self/exe"))
}

/// As [`rerun_this_test`], behind a command that runs its arguments.
pub fn rerun_this_test_under(wrapper: &[&str]) -> Command {
    let [program, options @ ..] = wrapper else { return rerun_this_test() };
    let mut command = Command::new(program);
    command.args(options).arg(env::current_exe().unwrap());
    select_this_test(command)
}

fn select_this_test(mut command: Command) -> Command {
    // libtest gives a test's thread the name of the test.
    let name = env::var(TEST).unwrap_or_else(|_| thread::current().name().expect("the test's own thread").into());
    command.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(TEST, name);
    // SAFETY: the closure makes one system call, which neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// Stops `child`, as a debugger does, and returns once it has stopped.
pub fn stop(child: &Child) {
    let pid = Pid::from_child(child);
    kill_process(pid, Signal::STOP).unwrap();
    waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
}
