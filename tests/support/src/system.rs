//! Private networks and system-call filters, as containers have them.

use std::env;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{finish, skip, within};

/// A script that runs its arguments with a loopback network and a `/dev/shm` of their own.
pub const ISOLATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../mpi/isolate");

/// Whether [`ISOLATE`] works here. If not, the test is [skipped](skip).
pub fn can_isolate() -> bool {
    let trial = finish(within(60, ISOLATE).arg("true"));
    if !trial.status.success() {
        skip(&format!("cannot make network namespaces: {}", trial.stderr));
    }
    trial.status.success()
}

/// Has these system calls fail from now on, in every thread and in the processes that they start.
pub fn forbid(calls: &[libc::c_long]) {
    let rules = calls.iter().map(|&call| (call, vec![])).collect();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, env::consts::ARCH.try_into().unwrap());
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
