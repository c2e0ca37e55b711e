//! A simulated network with a virtual clock, on which the real connection manager and protocols run.
//!
//! One thread drives every node, so a seed replays a run exactly: make passes over the engines until none has
//! anything to do, call [`Network::advance`], and repeat.

mod hosts;
mod socket;
mod ud;
mod world;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hosts::node_ip;
pub(crate) use socket::{Node, Socket};
pub(crate) use ud::CmQp;
pub use ud::{Datagrams, Fate};
use world::World;

use crate::types::IaAddress;

/// How badly a [`Network`] behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Each packet takes up to this long. A stream's bytes stay in order.
    pub max_delay: Duration,
    /// Whether a write may take only some of its bytes.
    pub short_writes: bool,
    /// The share of connection attempts that are reset.
    pub connect_failure_rate: f64,
}

/// A handle to a simulated network.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

impl Network {
    /// An empty network whose every choice follows from `seed`.
    pub fn new(seed: u64, faults: Faults) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed, faults))))
    }

    /// Has the nodes that join from now on connect by `ucm`: they exchange datagrams, and their streams stand for
    /// queue pairs, which do not tell of a close.
    #[must_use]
    pub fn with_ucm(self, datagrams: Datagrams) -> Self {
        self.world().datagrams = Some(datagrams);
        self
    }

    /// Puts the nodes that join from now on `per_host` on each host, and gives each host a port on so many networks.
    /// Otherwise each node is a host, with one port.
    #[must_use]
    pub fn with_hosts(self, per_host: usize, networks: u8) -> Self {
        self.world().hosts.arrange(per_host, networks);
        self
    }

    /// For `time`, the host of the node that was `node`th to join gets nothing through on one network, numbered from 0.
    /// Streams lose no bytes by that.
    pub fn cut(&self, node: usize, network: u8, time: Duration) {
        self.world().cut(node, network, time);
    }

    /// As [`kill`](Self::kill), for the node that was `node`th to join.
    pub fn kill_node(&self, node: usize) {
        self.world().kill(node_ip(node));
    }

    /// Gives each node descriptors for only so many streams.
    #[must_use]
    pub fn with_descriptors(self, count: usize) -> Self {
        self.world().descriptors = count;
        self
    }

    /// How many datagrams the nodes have sent.
    pub fn datagrams_sent(&self) -> u64 {
        self.world().datagrams_sent
    }

    /// Decides what becomes of the next datagrams that the node at `address` sends.
    pub fn script_datagrams(&self, address: &IaAddress, fates: impl IntoIterator<Item = Fate>) {
        self.world().datagrams_of(host_of(address)).fates = fates.into_iter().collect();
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.world().now
    }

    /// Has [`advance`](Self::advance) stop at `time`, though nothing happens then.
    pub fn stop_clock_at(&self, time: Duration) {
        self.world().stop_clock_at(time);
    }

    /// Jumps to the next delivery or timer. False if there is none.
    pub fn advance(&self) -> bool {
        self.world().advance()
    }

    /// As [`advance`](Self::advance), and then on through all that is due within `span`. With many nodes that saves
    /// most rounds of passes.
    pub fn advance_through(&self, span: Duration) -> bool {
        self.world().advance_through(span)
    }

    /// Lets `edit` change the bytes that the next [`advance`](Self::advance) delivers, if it delivers any.
    pub fn tamper_with_next(&self, edit: impl FnOnce(&mut Vec<u8>)) {
        self.world().tamper_with_next(edit);
    }

    /// Resets one stream, losing the bytes on their way. False if there is none.
    pub fn reset_random_connection(&self) -> bool {
        self.world().reset_random_stream()
    }

    /// Resets the next `count` connection attempts.
    pub fn fail_next_connects(&self, count: u32) {
        self.world().connects_to_reset = count;
    }

    /// From now on the node at `address` neither sends nor receives.
    pub fn silence(&self, address: &IaAddress) {
        self.world().silence(host_of(address));
    }

    /// Closes every socket of the node at `address`, as the death of its process would.
    pub fn kill(&self, address: &IaAddress) {
        self.world().kill(host_of(address));
    }

    /// How many stream ends are open.
    pub fn open_streams(&self) -> usize {
        self.world().open_streams()
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An address from elsewhere gives one that no host has.
fn host_of(address: &IaAddress) -> IpAddr {
    address.ud_address().map(|ud| ud.ip()).or(address.ips().next()).unwrap_or(Ipv6Addr::UNSPECIFIED.into())
}
