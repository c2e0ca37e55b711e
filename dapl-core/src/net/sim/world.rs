//! The state of a simulated network: hosts, sockets, and the packets on their way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use super::Faults;
use crate::net::{Interest, Ready, Token};

pub type SocketId = u64;

/// The most bytes that a stream holds unread, each way.
const WINDOW: usize = 128 << 10;
/// Hosts are numbered within the prefix reserved for documentation.
const PREFIX: u128 = 0x2001_0db8 << 96;

pub struct World {
    pub now: Duration,
    pub random: fastrand::Rng,
    pub doomed_connects: u32,
    faults: Faults,
    serial: u64,
    hosts: BTreeMap<IpAddr, Host>,
    sockets: BTreeMap<SocketId, Socket>,
    /// By arrival time, then by the order of sending. `None` only stops the clock.
    agenda: BTreeMap<(Duration, u64), Option<(SocketId, Packet)>>,
}

#[derive(Default)]
struct Host {
    listeners: BTreeMap<u16, SocketId>,
    /// Sockets that may be ready.
    stirred: BTreeSet<SocketId>,
    silent: bool,
}

struct Socket {
    ip: IpAddr,
    watch: Option<(Token, Interest)>,
    backlog: VecDeque<SocketId>,
    peer: Option<SocketId>,
    inbox: VecDeque<u8>,
    /// Bytes written that the peer has not read.
    unread: usize,
    last_arrival: Duration,
    /// What a read gives once the inbox is empty.
    end: Option<Result<(), ErrorKind>>,
}

enum Packet {
    Connect(IpAddr, u16),
    Bytes(Vec<u8>),
    End(Result<(), ErrorKind>),
}

impl World {
    pub fn new(seed: u64, faults: Faults) -> Self {
        Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            doomed_connects: 0,
            faults,
            serial: 0,
            hosts: BTreeMap::new(),
            sockets: BTreeMap::new(),
            agenda: BTreeMap::new(),
        }
    }

    pub fn add_host(&mut self) -> (u64, IpAddr) {
        let number = self.hosts.len() as u64 + 1;
        let ip = Ipv6Addr::from(PREFIX | u128::from(number)).into();
        self.hosts.insert(ip, Host::default());
        (number, ip)
    }

    pub fn stop_clock_at(&mut self, time: Duration) {
        self.agenda.insert((time.max(self.now), 0), None);
    }

    pub fn advance(&mut self) -> bool {
        let Some(((time, _), delivery)) = self.agenda.pop_first() else { return false };
        self.now = time;
        if let Some((id, packet)) = delivery {
            self.deliver(id, packet);
        }
        true
    }

    pub fn silence(&mut self, ip: IpAddr) {
        self.host(ip).silent = true;
    }

    pub fn kill(&mut self, ip: IpAddr) {
        let doomed: Vec<_> = self.sockets.iter().filter(|(_, socket)| socket.ip == ip).map(|(id, _)| *id).collect();
        doomed.into_iter().for_each(|id| self.close(id));
    }

    pub fn reset_random_stream(&mut self) -> bool {
        let live = self.sockets.iter().filter(|(_, socket)| socket.end.is_none());
        let streams: Vec<_> = live.filter_map(|(id, socket)| Some([*id, socket.peer?])).collect();
        let Some(ends) = self.random.choice(streams) else { return false };
        for id in ends {
            self.deliver(id, Packet::End(Err(ErrorKind::ConnectionReset)));
        }
        true
    }

    pub fn open_streams(&self) -> usize {
        self.sockets.len() - self.hosts.values().map(|host| host.listeners.len()).sum::<usize>()
    }

    pub fn listen(&mut self, ip: IpAddr, wanted: u16) -> io::Result<(SocketId, u16)> {
        let listeners = &self.host(ip).listeners;
        let mut candidates = if wanted == 0 { 0x8000..=u16::MAX } else { wanted..=wanted };
        let port = candidates.find(|port| !listeners.contains_key(port)).ok_or(ErrorKind::AddrInUse)?;
        let id = self.open(ip, None);
        self.host(ip).listeners.insert(port, id);
        Ok((id, port))
    }

    pub fn dial(&mut self, from: IpAddr, to: IpAddr, port: u16) -> SocketId {
        let id = self.open(from, None);
        let doomed = self.doomed_connects > 0 || self.random.f64() < self.faults.connect_failure_rate;
        self.doomed_connects = self.doomed_connects.saturating_sub(1);
        self.post(
            from,
            id,
            if doomed { Packet::End(Err(ErrorKind::ConnectionReset)) } else { Packet::Connect(to, port) },
        );
        id
    }

    pub fn accept(&mut self, id: SocketId) -> io::Result<SocketId> {
        self.sockets.get_mut(&id).and_then(|socket| socket.backlog.pop_front()).ok_or(ErrorKind::WouldBlock.into())
    }

    pub fn watch(&mut self, id: SocketId, wanted: Option<(Token, Interest)>) -> io::Result<()> {
        self.socket(id)?.watch = wanted;
        self.stir(id);
        Ok(())
    }

    pub fn ready(&mut self, ip: IpAddr, ready: &mut Vec<Ready>) {
        let Some(host) = self.hosts.get_mut(&ip) else { return };
        host.stirred.retain(|id| {
            let Some(socket @ &Socket { watch: Some((token, interest)), .. }) = self.sockets.get(id) else {
                return false;
            };
            let readable = !socket.inbox.is_empty() || !socket.backlog.is_empty() || socket.end.is_some();
            // As in a kernel, a little room wakes nobody. Short writes would otherwise split packets ever smaller.
            let writable = interest == Interest::ReadWrite && socket.peer.is_some() && socket.unread <= WINDOW / 2;
            ready.extend((readable || writable).then_some(Ready { token, readable, writable }));
            readable || writable
        });
    }

    pub fn read(&mut self, id: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let socket = self.socket(id)?;
        if socket.inbox.is_empty() {
            return Ok(socket.end.unwrap_or(Err(ErrorKind::WouldBlock)).map(|()| 0)?);
        }
        let len = (&*socket.inbox.make_contiguous()).read_vectored(into)?;
        socket.inbox.drain(..len);
        if let Some(peer) = socket.peer
            && let Ok(writer) = self.socket(peer)
        {
            writer.unread -= len;
            self.stir(peer);
        }
        Ok(len)
    }

    pub fn write(&mut self, id: SocketId, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = self.socket(id)?;
        socket.end.unwrap_or(Ok(()))?;
        let (ip, room) = (socket.ip, WINDOW - socket.unread);
        let peer = socket.peer.filter(|_| room > 0).ok_or(ErrorKind::WouldBlock)?;
        let mut len = room.min(slices.iter().map(|slice| slice.len()).sum());
        if self.faults.short_writes && len > 1 && self.random.bool() {
            len = self.random.usize(1..len);
        }
        let mut bytes = Vec::with_capacity(len);
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(len - bytes.len())]);
        }
        self.socket(id)?.unread += len;
        self.post(ip, peer, Packet::Bytes(bytes));
        Ok(len)
    }

    pub fn finish(&mut self, id: SocketId) {
        if let Some(&Socket { ip, peer: Some(peer), .. }) = self.sockets.get(&id) {
            self.post(ip, peer, Packet::End(Ok(())));
        }
    }

    pub fn close(&mut self, id: SocketId) {
        self.finish(id);
        if let Some(socket) = self.sockets.remove(&id) {
            self.host(socket.ip).listeners.retain(|_, listener| *listener != id);
            socket.backlog.into_iter().for_each(|waiting| self.close(waiting));
        }
    }

    fn open(&mut self, ip: IpAddr, peer: Option<SocketId>) -> SocketId {
        self.serial += 1;
        let (backlog, inbox) = Default::default();
        let socket = Socket { ip, watch: None, backlog, peer, inbox, unread: 0, last_arrival: self.now, end: None };
        self.sockets.insert(self.serial, socket);
        self.serial
    }

    fn post(&mut self, from: IpAddr, to: SocketId, packet: Packet) {
        let arrival = self.now + self.faults.max_delay.mul_f64(self.random.f64());
        if !self.host(from).silent
            && let Some(socket) = self.sockets.get_mut(&to)
        {
            socket.last_arrival = socket.last_arrival.max(arrival);
            self.serial += 1;
            self.agenda.insert((socket.last_arrival, self.serial), Some((to, packet)));
        }
    }

    fn deliver(&mut self, id: SocketId, packet: Packet) {
        let deaf = |ip| self.hosts.get(&ip).is_none_or(|host| host.silent);
        let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.end.is_none() && !deaf(socket.ip)) else {
            return;
        };
        match packet {
            Packet::Bytes(bytes) => socket.inbox.extend(bytes),
            Packet::End(end) => socket.end = Some(end),
            Packet::Connect(ip, _) if deaf(ip) => {}
            Packet::Connect(ip, port) => match self.hosts[&ip].listeners.get(&port) {
                None => socket.end = Some(Err(ErrorKind::ConnectionRefused)),
                Some(&listener) => {
                    let accepted = self.open(ip, Some(id));
                    self.sockets.entry(id).and_modify(|socket| socket.peer = Some(accepted));
                    self.sockets.entry(listener).and_modify(|socket| socket.backlog.push_back(accepted));
                    self.stir(listener);
                }
            },
        }
        self.stir(id);
    }

    fn stir(&mut self, id: SocketId) {
        if let Some(&Socket { ip, .. }) = self.sockets.get(&id) {
            self.host(ip).stirred.insert(id);
        }
    }

    fn host(&mut self, ip: IpAddr) -> &mut Host {
        self.hosts.entry(ip).or_default()
    }

    fn socket(&mut self, id: SocketId) -> io::Result<&mut Socket> {
        self.sockets.get_mut(&id).ok_or(ErrorKind::NotConnected.into())
    }
}

#[test]
fn short_writes_do_not_grind_a_long_transfer_into_tiny_packets() {
    let mut world = World::new(0, Faults { short_writes: true, ..Faults::default() });
    let (_, ip) = world.add_host();
    let (listener, port) = world.listen(ip, 0).unwrap();
    let writer = world.dial(ip, ip, port);
    world.advance();
    let reader = world.accept(listener).unwrap();
    world.watch(writer, Some((Token::Endpoint(Default::default()), Interest::ReadWrite))).unwrap();
    let (mut bytes, mut ready, mut moved) = (vec![0; WINDOW], Vec::new(), 0);
    for _ in 0..2000 {
        world.ready(ip, &mut ready);
        if ready.pop().is_some() {
            while world.write(writer, &[IoSlice::new(&bytes)]).is_ok() {}
        }
        world.advance();
        moved += world.read(reader, &mut [IoSliceMut::new(&mut bytes)]).unwrap();
    }
    assert!(moved > 2000 * 10_000, "{moved} bytes");
}
