//! Simulated datagrams and queue pairs, shaped like an RDMA device's.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::Network;
use crate::types::UdAddress;

/// Datagrams that a node has not taken. More are dropped, as a full receive queue drops them.
const DEPTH: usize = 512;

/// How the nodes of a [`Network`] connect when they use the datagram connection manager.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagrams {
    /// The share that is lost.
    pub loss_rate: f64,
    /// The share that is sent twice. Each copy is lost or delayed on its own.
    pub duplication_rate: f64,
    /// Each takes up to this long, so they overtake each other.
    pub max_delay: Duration,
    /// As `HAWSER_CM_RETRIES`.
    pub retries: u32,
}

/// What becomes of one datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It takes its chances, like any other.
    Sent,
    /// It vanishes.
    Lost,
    /// The sender's device will not take it.
    Refused,
}

/// A host's datagrams.
#[derive(Default)]
pub(super) struct Queues {
    pub arrived: VecDeque<Vec<u8>>,
    /// Of the next ones that it sends.
    pub fates: VecDeque<Fate>,
    pub closed: bool,
}

impl Queues {
    pub fn deliver(&mut self, datagram: Vec<u8>) {
        if !self.closed && self.arrived.len() < DEPTH {
            self.arrived.push_back(datagram);
        }
    }

    pub fn close(&mut self) {
        *self = Self { closed: true, ..Self::default() };
    }
}

/// A node's one datagram queue pair. Its GID is the node's IP address.
pub(crate) struct CmQp {
    network: Network,
    ip: IpAddr,
}

impl CmQp {
    pub(super) fn new(network: Network, ip: IpAddr) -> Self {
        Self { network, ip }
    }

    pub fn ud_address(&self) -> UdAddress {
        let gid = match self.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        UdAddress::new(gid.octets(), 0, 1)
    }

    pub fn send_to(&self, to: &UdAddress, datagram: Vec<u8>) -> io::Result<()> {
        self.network.world().send_datagram(self.ip, to.ip(), datagram)
    }

    pub fn take_arrived(&self) -> VecDeque<Vec<u8>> {
        std::mem::take(&mut self.network.world().datagrams_of(self.ip).arrived)
    }
}

impl Drop for CmQp {
    fn drop(&mut self) {
        self.network.world().datagrams_of(self.ip).close();
    }
}
