//! Which simulated nodes share a host, the addresses of that host's ports, and which of those are cut off.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::time::Duration;

/// Nodes are numbered within the prefix reserved for documentation.
const PREFIX: u128 = 0x2001_0db8 << 96;

/// The address by which the world knows a node. It is also the only address of a node that is a host by itself.
pub fn node_ip(number: usize) -> IpAddr {
    Ipv6Addr::from(PREFIX + 1 + number as u128).into()
}

/// The ports at a stream's two ends. They are the same within a host.
#[derive(Clone, Copy)]
pub struct Route {
    pub near: IpAddr,
    pub far: IpAddr,
}

impl Route {
    pub fn reversed(self) -> Self {
        Self { near: self.far, far: self.near }
    }
}

#[derive(Default)]
pub struct Hosts {
    hosts: Vec<Host>,
    /// By the address of a node or of a port.
    by_ip: HashMap<IpAddr, usize>,
    nodes: usize,
    /// The nodes and the networks of each new host.
    arrangement: Option<(usize, u8)>,
    /// The latest of each port.
    cuts: HashMap<IpAddr, Range<Duration>>,
}

struct Host {
    nodes: Vec<IpAddr>,
    /// One on each network.
    ports: Vec<IpAddr>,
}

impl Hosts {
    pub fn arrange(&mut self, per_host: usize, networks: u8) {
        self.arrangement = Some((per_host, networks));
    }

    /// Gives the new node's number.
    pub fn add_node(&mut self) -> usize {
        let (node, per_host) = (node_ip(self.nodes), self.arrangement.map_or(1, |(per_host, _)| per_host));
        if self.hosts.last().is_none_or(|host| host.nodes.len() >= per_host) {
            let [high, low] = (self.hosts.len() as u16).to_be_bytes();
            let ports = match self.arrangement {
                Some((_, networks)) => (0..networks).map(|net| Ipv4Addr::new(10, net, high, low).into()).collect(),
                None => vec![node],
            };
            self.by_ip.extend(ports.iter().map(|&port| (port, self.hosts.len())));
            self.hosts.push(Host { nodes: Vec::new(), ports });
        }
        let host = self.hosts.len() - 1;
        self.hosts[host].nodes.push(node);
        self.by_ip.insert(node, host);
        self.nodes += 1;
        self.nodes - 1
    }

    /// The number of a node's host.
    pub fn of(&self, node: IpAddr) -> usize {
        self.by_ip[&node]
    }

    /// The addresses of a node's host.
    pub fn ips(&self, node: IpAddr) -> Vec<IpAddr> {
        self.hosts[self.of(node)].ports.clone()
    }

    /// The nodes of the host that has `ip`, if any does.
    pub fn nodes_at(&self, ip: IpAddr) -> impl Iterator<Item = IpAddr> {
        self.by_ip.get(&ip).into_iter().flat_map(|&host| self.hosts[host].nodes.iter().copied())
    }

    pub fn route(&self, from: IpAddr, to: IpAddr) -> Route {
        let network = self.by_ip.get(&to).and_then(|&host| self.hosts[host].ports.iter().position(|port| *port == to));
        let near = self.hosts[self.of(from)].ports[network.unwrap_or(0)];
        Route { near, far: if to.is_loopback() { near } else { to } }
    }

    /// A cut that begins during another prolongs that.
    pub fn cut(&mut self, node: IpAddr, network: u8, time: Range<Duration>) {
        let port = self.hosts[self.of(node)].ports[usize::from(network)];
        let cut = self.cuts.entry(port).or_insert(time.clone());
        *cut = if cut.contains(&time.start) { cut.start..cut.end.max(time.end) } else { time };
    }

    /// The cut that stops a route's packets now, if any does.
    pub fn cut_on(&self, Route { near, far }: Route, now: Duration) -> Option<Range<Duration>> {
        let cuts = [near, far].into_iter().filter(|_| near != far).filter_map(|port| self.cuts.get(&port));
        cuts.filter(|cut| cut.contains(&now)).min_by_key(|cut| cut.start).cloned()
    }
}
