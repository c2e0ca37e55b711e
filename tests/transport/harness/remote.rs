//! A peer in another process, which a test can stop and kill.

use std::env;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, Stdio};

use hawser_transport::raw::WakeAddress;
use hawser_transport::{Address, Endpoint, LinkKind, Peer};
use rustix::process::{Pid, Signal, kill_process};
use zerocopy::{FromBytes, IntoBytes};

use super::{Role, host_segment, open};

/// Holds a remote's link and role.
const REMOTE: &str = "TRANSPORT_TEST_REMOTE";
/// Has a remote join a host's segment before it plays its role.
const JOINS: &str = "TRANSPORT_TEST_JOINS";

pub struct Remote {
    pub peer: Peer,
    pub address: Address,
    child: Child,
    control: UnixStream,
}

impl Remote {
    /// Starts a process that plays `role` towards `endpoint`, with messages of `len` bytes.
    pub fn spawn(endpoint: &Endpoint, link: LinkKind, role: Role, len: usize) -> Self {
        Self::spawn_with(endpoint, link, role, len, |_| {})
    }

    /// As [`spawn`](Self::spawn), once `prepare` has changed the command.
    pub fn spawn_with(
        endpoint: &Endpoint,
        link: LinkKind,
        role: Role,
        len: usize,
        prepare: impl FnOnce(&mut Command),
    ) -> Self {
        let (mut control, theirs) = UnixStream::pair().unwrap();
        let mut command = test_support::rerun_this_test();
        command.env(REMOTE, format!("{link} {role:?} {len}")).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        prepare(&mut command);
        let child = command.spawn().unwrap();
        drop(command);
        let address = swap_addresses(&mut control, endpoint);
        Self { peer: endpoint.insert(&address).unwrap(), address, child, control }
    }

    /// Starts a shm remote for each role, and joins a host's segment with them. `endpoint` has the first place.
    pub fn spawn_members<const N: usize>(
        endpoint: &Endpoint,
        roles: [(Role, usize); N],
        prepare: impl Fn(usize, &mut Command),
    ) -> [Self; N] {
        let mut remotes: [_; N] = std::array::from_fn(|index| {
            let (role, len) = roles[index];
            Self::spawn_with(endpoint, LinkKind::Shm, role, len, |command| {
                prepare(index, command.env(JOINS, (N + 1).to_string()))
            })
        });
        let mut wake_addresses = vec![host_segment::prepare(endpoint)];
        let mut addresses = endpoint.address().to_bytes().to_vec();
        for remote in &mut remotes {
            let mut bytes = [0; size_of::<WakeAddress>()];
            remote.control.read_exact(&mut bytes).unwrap();
            wake_addresses.push(WakeAddress::read_from_bytes(&bytes).unwrap());
            addresses.extend(remote.address.to_bytes());
        }
        host_segment::offer(endpoint, &wake_addresses);
        host_segment::join(endpoint, &addresses).unwrap();
        remotes.iter_mut().for_each(|remote| remote.control.write_all(&addresses).unwrap());
        remotes.iter_mut().for_each(|remote| remote.control.read_exact(&mut [0]).unwrap());
        remotes.iter_mut().for_each(|remote| remote.control.write_all(&[0]).unwrap());
        remotes
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits until the remote has played its role. It makes no further call to its endpoint.
    pub fn wait_until_done(&mut self) {
        self.control.read_exact(&mut [0]).unwrap();
    }

    pub fn wait_for_exit(&mut self) {
        assert!(self.child.wait().unwrap().success());
    }

    /// Returns once the process is gone.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Returns once the process has stopped.
    pub fn stop(&self) {
        test_support::stop(&self.child);
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.kill();
    }
}

/// In a remote's process, plays its role and never returns.
pub(super) fn serve_if_asked() {
    let Ok(order) = env::var(REMOTE) else { return };
    let [link, role, len] = order.split(' ').collect::<Vec<_>>()[..] else { panic!("bad order `{order}`") };
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let endpoint = open(link.parse().unwrap());
    let test = endpoint.insert(&swap_addresses(&mut control, &endpoint)).unwrap();
    if let Ok(members) = env::var(JOINS) {
        join_host_segment(&mut control, &endpoint, members.parse().unwrap());
    }
    let _still_open = Role::named(role).play(endpoint, test, len.parse().unwrap());
    control.write_all(&[0]).unwrap();
    io::copy(&mut control, &mut io::sink()).unwrap();
    process::exit(0);
}

fn join_host_segment(control: &mut UnixStream, endpoint: &Endpoint, members: usize) {
    control.write_all(host_segment::prepare(endpoint).as_bytes()).unwrap();
    let mut addresses = vec![0; members * Address::LEN];
    control.read_exact(&mut addresses).unwrap();
    // Some are meant to be refused.
    let _ = host_segment::join(endpoint, &addresses);
    control.write_all(&[0]).unwrap();
    control.read_exact(&mut [0]).unwrap();
}

fn swap_addresses(control: &mut UnixStream, endpoint: &Endpoint) -> Address {
    let mut bytes = endpoint.address().to_bytes();
    control.write_all(&bytes).unwrap();
    control.read_exact(&mut bytes).unwrap();
    Address::from_bytes(&bytes).unwrap()
}
