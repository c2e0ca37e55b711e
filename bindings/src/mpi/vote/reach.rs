//! Whether Hawser reaches the other ranks, and by links no worse than the MPI's.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Duration;

use hawser_transport::limits::CONNECT_TIMEOUT;
use hawser_transport::{Error, LinkKind, Peer, Settings};

use crate::mpi::abi::Handle;
use crate::mpi::job::Job;
use crate::mpi::request::Receives;
use crate::mpi::status::Status;

/// A firewall that drops packets delays the job by this much.
const REACH_TIMEOUT: Duration = Duration::from_secs(10);

/// The same for the processes of one kernel and network namespace.
pub fn node_id() -> u64 {
    let mut hasher = DefaultHasher::new();
    fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
    fs::read_link("/proc/self/ns/net").ok().hash(&mut hasher);
    hasher.finish()
}

/// The first rank of each node connects to that of the next, so the check costs a node two connections.
pub fn check(job: &Job, settings: &Settings, nodes: &[u64], connects_all: bool) -> Result<(), String> {
    let may_choose = !settings.links_are_explicit();
    let shares_node = nodes.iter().filter(|&&node| node == nodes[job.rank]).count() > 1;
    if may_choose && shares_node {
        LinkKind::Shm.probe(settings).map_err(|error| format!("shared memory cannot be used: {error}"))?;
    }
    if connects_all {
        connect(job, &job.members, CONNECT_TIMEOUT).map_err(|error| error.to_string())?;
    }

    let mut seen = BTreeSet::new();
    let firsts: Vec<_> = (0..nodes.len()).filter(|&rank| seen.insert(nodes[rank])).collect();
    let Some(place) = firsts.iter().position(|&first| first == job.rank).filter(|_| firsts.len() > 1) else {
        return Ok(());
    };
    let next = firsts[(place + 1) % firsts.len()];
    let peer = job.members[next];
    connect(job, &[peer], REACH_TIMEOUT).map_err(|error| format!("Hawser cannot reach rank {next}: {error}"))?;
    let is_tcp = job.domain.with(|access| access.link(peer)) == Some(LinkKind::Tcp);
    match fast_fabric().filter(|_| may_choose && is_tcp) {
        Some(device) => Err(format!("Hawser would use tcp in place of {device} (HAWSER_LINKS=shm,tcp allows that)")),
        None => Ok(()),
    }
}

fn connect(job: &Job, peers: &[Peer], timeout: Duration) -> Result<(), Error> {
    let id = job.domain.with(|access| {
        let id = access.sink().take(Handle::default(), 1, Receives::Nothing);
        access.connect_all(job.endpoint, peers, timeout, id).map(|()| id)
    })?;
    // SAFETY: the status is ignored.
    let result = job.wait(|access| unsafe { access.sink().finish_blocking(id, Status::ignore()) });
    result.map_err(|failure| failure.error)
}

/// A network device of this host that an MPI drives without tcp.
fn fast_fabric() -> Option<String> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_active = |port: &Path| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"));
    let rdma = list("/sys/class/infiniband".as_ref())
        .filter(|device| list(&device.join("ports")).any(|port| is_active(&port)));
    // Slingshot, Aries and BXI.
    let others =
        ["/sys/class/cxi", "/sys/class/gni", "/sys/class/bxi"].into_iter().flat_map(|class| list(class.as_ref()));
    Some(rdma.chain(others).next()?.file_name()?.to_string_lossy().into_owned())
}
