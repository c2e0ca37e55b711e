//! A simulated host and its sockets, shaped like the kernel's.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::world::SocketId;
use super::{CmQp, Network};
use crate::types::{
    Error, Flow, IaAddress, Interest, LinkKind, Network as Subnet, Purpose, QpInfo, Ready, Route, Secret, Token,
};

pub(crate) struct Node {
    network: Network,
    ip: IpAddr,
    number: usize,
}

pub(crate) struct Socket {
    network: Network,
    id: SocketId,
}

impl Node {
    pub fn join(network: &Network) -> (Self, IaAddress) {
        let mut world = network.world();
        let (number, ip) = world.add_node();
        let address = IaAddress::new(&[LinkKind::Sim], world.hosts.of(ip) as u64 + 1, world.hosts.ips(ip));
        (Self { network: network.clone(), ip, number }, address)
    }

    /// How many joined before it.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Those of its host, which all have one speed.
    pub fn networks(&self) -> Vec<Subnet> {
        let subnet = |ip: IpAddr| Subnet { interface: ip.to_string(), ip, prefix_len: 16, megabits: Some(1) };
        self.network.world().hosts.ips(self.ip).into_iter().map(subnet).collect()
    }

    /// If the network uses `ucm`: this node's UD queue pair, its manager's seed, and the retry limit.
    pub fn ucm(&self) -> Option<(CmQp, Secret, u32)> {
        let retries = self.network.world().datagrams?.retries;
        Some((CmQp::new(self.network.clone(), self.ip), self.secret().ok()?, retries))
    }

    /// One end of a stream that stands for a queue pair, to be [joined](Socket::join) to another.
    pub fn create_qp(&self) -> Socket {
        Socket { network: self.network.clone(), id: self.network.world().open_pair(self.ip) }
    }

    pub fn now(&self) -> Duration {
        self.network.now()
    }

    pub fn secret(&self) -> Result<Secret, Error> {
        Ok(Secret::from_bytes(self.network.world().random.u128(..).to_le_bytes()))
    }

    pub fn check_room(&self, purpose: Purpose) -> io::Result<()> {
        self.network.world().check_room(self.ip, purpose)
    }

    pub fn dial(&self, route: Route, qualifier: u16) -> io::Result<Socket> {
        let id = self.network.world().dial(self.ip, route.ip, qualifier);
        Ok(Socket { network: self.network.clone(), id })
    }

    pub fn listen(&self, _: LinkKind, _: Option<IpAddr>, qualifier: u16) -> io::Result<(Socket, u16)> {
        let (id, qualifier) = self.network.world().listen(self.ip, qualifier)?;
        Ok((Socket { network: self.network.clone(), id }, qualifier))
    }

    pub fn ready(&mut self, ready: &mut Vec<Ready>) {
        self.network.world().ready(self.ip, ready);
    }

    pub fn expect_pass_at(&self, deadline: Duration) {
        self.network.world().stop_clock_at(deadline);
    }
}

impl Socket {
    /// Names it, as a queue pair.
    pub fn qp_info(&self) -> QpInfo {
        QpInfo { gid: u128::from(self.id).to_le_bytes(), ..QpInfo::default() }
    }

    /// Connects it, as a queue pair, to the one that `peer` names.
    pub fn join(&self, peer: &QpInfo) -> io::Result<()> {
        self.network.world().join(self.id, u128::from_le_bytes(peer.gid) as SocketId)
    }

    pub fn watch(&mut self, wanted: Option<(Token, Interest)>) -> io::Result<()> {
        self.network.world().watch(self.id, wanted)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let id = self.network.world().accept(self.id)?;
        Ok(Self { network: self.network.clone(), id })
    }

    pub fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    pub fn read_vectored(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.network.world().read(self.id, into)
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.write_with(&[IoSlice::new(bytes)], &[])
    }

    pub fn write_with(&self, bytes: &[IoSlice<'_>], _: &[BorrowedFd<'_>]) -> io::Result<usize> {
        self.network.world().write(self.id, bytes)
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.network.world().peer_ip(self.id).map(|ip| SocketAddr::new(ip, 0))
    }

    pub fn silence(&self) -> Option<Duration> {
        self.network.world().silence_of(self.id)
    }

    pub fn flow(&self) -> Flow {
        self.network.world().flow(self.id)
    }

    pub fn finish(&self) {
        self.network.world().finish(self.id);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.world().close(self.id);
    }
}
