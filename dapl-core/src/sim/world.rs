//! The state of a simulated network: nodes, sockets, and the packets on their way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::hosts::{Hosts, Route, node_ip};
use super::ud::Queues;
use super::{Datagrams, Fate, Faults};
use crate::types::{Flow, Interest, Purpose, Ready, Token};

pub type SocketId = u64;

/// The most bytes that a stream holds unread, each way.
const WINDOW: usize = 128 << 10;
/// How long a queue pair takes to find that its peer is gone, as a device's probe and retries do.
const PROBE_TIME: Duration = Duration::from_secs(6);
/// How long a kernel's retransmissions go unanswered before a stream counts as silent.
const SILENT_AFTER: Duration = Duration::from_millis(600);
/// The clock stops this often during a cut, since nodes look for silence without asking it to.
const CUT_STEP: Duration = Duration::from_millis(250);

pub struct World {
    pub now: Duration,
    pub random: fastrand::Rng,
    pub connects_to_reset: u32,
    /// Present if new nodes use `ucm`.
    pub datagrams: Option<Datagrams>,
    pub datagrams_sent: u64,
    pub descriptors: usize,
    pub hosts: Hosts,
    faults: Faults,
    serial: u64,
    nodes: BTreeMap<IpAddr, Node>,
    sockets: BTreeMap<SocketId, Socket>,
    /// By arrival time, then by the order of sending. `None` only stops the clock.
    agenda: BTreeMap<(Duration, u64), Option<Delivery>>,
}

enum Delivery {
    Packet(SocketId, Packet),
    /// A cut that held up a socket's packets ends.
    Held(SocketId),
    Datagram(IpAddr, Vec<u8>),
    /// The probe of a queue pair fails, which it does on a silent host too.
    Orphaned(SocketId),
}

#[derive(Default)]
struct Node {
    listeners: BTreeMap<u16, SocketId>,
    /// Sockets that may be ready.
    maybe_ready: BTreeSet<SocketId>,
    /// Its sockets, those that wait to be accepted included.
    sockets: usize,
    datagrams: Queues,
    silent: bool,
}

struct Socket {
    ip: IpAddr,
    /// Whether it stands for a queue pair.
    pair: bool,
    watch: Option<(Token, Interest)>,
    /// The addresses of a stream's two ends.
    route: Option<Route>,
    backlog: VecDeque<SocketId>,
    peer: Option<SocketId>,
    /// Packets that wait for a cut to end, and those behind them.
    held: VecDeque<Packet>,
    inbox: VecDeque<u8>,
    /// Bytes written that the peer has not read.
    unread: usize,
    last_arrival: Duration,
    /// What a read gives once the inbox is empty.
    end: Option<Result<(), ErrorKind>>,
}

enum Packet {
    Connect(u16),
    Bytes(Vec<u8>),
    End(Result<(), ErrorKind>),
}

impl World {
    pub fn new(seed: u64, faults: Faults) -> Self {
        Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            connects_to_reset: 0,
            datagrams: None,
            datagrams_sent: 0,
            descriptors: usize::MAX,
            faults,
            serial: 0,
            nodes: BTreeMap::new(),
            hosts: Hosts::default(),
            sockets: BTreeMap::new(),
            agenda: BTreeMap::new(),
        }
    }

    pub fn add_node(&mut self) -> (usize, IpAddr) {
        let number = self.hosts.add_node();
        self.nodes.insert(node_ip(number), Node::default());
        (number, node_ip(number))
    }

    pub fn cut(&mut self, node: usize, network: u8, time: Duration) {
        self.hosts.cut(node_ip(node), network, self.now..self.now + time);
        for step in 1..=time.div_duration_f64(CUT_STEP) as u32 {
            self.stop_clock_at(self.now + CUT_STEP * step);
        }
    }

    pub fn peer_ip(&self, id: SocketId) -> Option<IpAddr> {
        let socket = self.sockets.get(&id)?;
        match socket.route {
            Some(Route { near, far }) if near == far => Some(Ipv4Addr::LOCALHOST.into()),
            Some(route) => Some(route.far),
            None => Some(self.sockets.get(&socket.peer?)?.ip),
        }
    }

    /// How long the stream's path has been cut.
    pub fn silence_of(&self, id: SocketId) -> Option<Duration> {
        Some(self.now - self.hosts.cut_on(self.sockets.get(&id)?.route?, self.now)?.start)
    }

    pub fn flow(&self, id: SocketId) -> Flow {
        match self.sockets.get(&id) {
            Some(socket) if socket.unread == 0 => Flow::Idle,
            _ if self.silence_of(id) >= Some(SILENT_AFTER) => Flow::Silent,
            _ => Flow::Moving,
        }
    }

    pub fn stop_clock_at(&mut self, time: Duration) {
        self.agenda.insert((time.max(self.now), 0), None);
    }

    pub fn advance(&mut self) -> bool {
        let Some(((time, _), delivery)) = self.agenda.pop_first() else { return false };
        self.now = time;
        match delivery {
            Some(Delivery::Packet(id, packet)) => self.arrive(id, packet),
            Some(Delivery::Held(id)) => self.deliver_held(id),
            Some(Delivery::Orphaned(id)) => {
                self.sockets.entry(id).and_modify(|socket| _ = socket.end.get_or_insert(Err(ErrorKind::TimedOut)));
                self.mark_maybe_ready(id);
            }
            Some(Delivery::Datagram(ip, datagram)) if !self.node(ip).silent => self.datagrams_of(ip).deliver(datagram),
            _ => {}
        }
        true
    }

    pub fn advance_through(&mut self, span: Duration) -> bool {
        let advanced = self.advance();
        let end = self.now + span;
        while self.agenda.first_key_value().is_some_and(|((time, _), _)| *time <= end) {
            self.advance();
        }
        advanced
    }

    pub fn tamper_with_next(&mut self, edit: impl FnOnce(&mut Vec<u8>)) {
        match self.agenda.values_mut().next() {
            Some(Some(Delivery::Datagram(_, datagram))) => edit(datagram),
            Some(Some(Delivery::Packet(to, Packet::Bytes(bytes)))) => {
                let writer = self.sockets.get(to).and_then(|reader| reader.peer);
                let before = bytes.len();
                edit(bytes);
                if let Some(writer) = writer.and_then(|writer| self.sockets.get_mut(&writer)) {
                    writer.unread = writer.unread + bytes.len() - before;
                }
            }
            _ => {}
        }
    }

    pub fn silence(&mut self, ip: IpAddr) {
        self.node(ip).silent = true;
        let pairs = self.sockets.iter().filter(|(_, socket)| socket.pair && socket.ip == ip);
        let ends: Vec<_> = pairs.filter_map(|(id, socket)| Some([*id, socket.peer?])).flatten().collect();
        ends.into_iter().for_each(|id| self.fail_after_probe(id));
    }

    pub fn kill(&mut self, ip: IpAddr) {
        let doomed: Vec<_> = self.sockets.iter().filter(|(_, socket)| socket.ip == ip).map(|(id, _)| *id).collect();
        doomed.into_iter().for_each(|id| self.close(id));
        self.datagrams_of(ip).close();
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
        self.sockets.len() - self.nodes.values().map(|node| node.listeners.len()).sum::<usize>()
    }

    pub fn listen(&mut self, ip: IpAddr, wanted: u16) -> io::Result<(SocketId, u16)> {
        let mut candidates = if wanted == 0 { 0x8000..=u16::MAX } else { wanted..=wanted };
        let port = candidates.find(|port| self.listener_at(ip, *port).is_none()).ok_or(ErrorKind::AddrInUse)?;
        let id = self.open(ip, None);
        self.node(ip).listeners.insert(port, id);
        Ok((id, port))
    }

    /// The listener on the host that has `ip`.
    fn listener_at(&self, ip: IpAddr, port: u16) -> Option<SocketId> {
        self.hosts.nodes_at(ip).find_map(|node| self.nodes.get(&node)?.listeners.get(&port).copied())
    }

    pub fn check_room(&self, ip: IpAddr, purpose: Purpose) -> io::Result<()> {
        let node = &self.nodes[&ip];
        let waiting: usize = node.listeners.values().map(|id| 1 + self.sockets[id].backlog.len()).sum();
        let has_room = node.sockets - waiting + purpose as usize <= self.descriptors;
        if has_room { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EMFILE)) }
    }

    pub fn dial(&mut self, from: IpAddr, to: IpAddr, port: u16) -> SocketId {
        let id = self.open(from, None);
        let route = self.hosts.route(from, to);
        self.sockets.entry(id).and_modify(|socket| socket.route = Some(route));
        let doomed = self.connects_to_reset > 0 || self.random.f64() < self.faults.connect_failure_rate;
        self.connects_to_reset = self.connects_to_reset.saturating_sub(1);
        self.post(from, id, if doomed { Packet::End(Err(ErrorKind::ConnectionReset)) } else { Packet::Connect(port) });
        id
    }

    pub fn open_pair(&mut self, ip: IpAddr) -> SocketId {
        let id = self.open(ip, None);
        self.sockets.entry(id).and_modify(|socket| socket.pair = true);
        id
    }

    pub fn join(&mut self, id: SocketId, peer: SocketId) -> io::Result<()> {
        self.socket(id)?.peer = Some(peer);
        if self.sockets.get(&peer).is_none_or(|peer| self.nodes[&peer.ip].silent) {
            self.fail_after_probe(id);
        }
        Ok(())
    }

    pub fn datagrams_of(&mut self, ip: IpAddr) -> &mut Queues {
        &mut self.node(ip).datagrams
    }

    pub fn send_datagram(&mut self, from: IpAddr, to: IpAddr, datagram: Vec<u8>) -> io::Result<()> {
        let Datagrams { loss_rate, duplication_rate, max_delay, .. } = self.datagrams.unwrap_or_default();
        self.datagrams_sent += 1;
        let Node { datagrams: queues, silent, .. } = self.node(from);
        let copies = match queues.fates.pop_front() {
            Some(Fate::Refused) => return Err(ErrorKind::NetworkDown.into()),
            Some(Fate::Lost) => 0,
            _ if *silent || queues.closed => 0,
            _ => 1 + usize::from(self.random.f64() < duplication_rate),
        };
        for copy in std::iter::repeat_n(datagram, copies) {
            if self.random.f64() >= loss_rate {
                let arrival = self.now + max_delay.mul_f64(self.random.f64());
                self.schedule(arrival, Delivery::Datagram(to, copy));
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, id: SocketId) -> io::Result<SocketId> {
        self.sockets.get_mut(&id).and_then(|socket| socket.backlog.pop_front()).ok_or(ErrorKind::WouldBlock.into())
    }

    pub fn watch(&mut self, id: SocketId, wanted: Option<(Token, Interest)>) -> io::Result<()> {
        self.socket(id)?.watch = wanted;
        self.mark_maybe_ready(id);
        Ok(())
    }

    pub fn ready(&mut self, ip: IpAddr, ready: &mut Vec<Ready>) {
        let Some(node) = self.nodes.get_mut(&ip) else { return };
        let datagrams = Ready { token: Token::VerbsManager, readable: true, writable: false };
        ready.extend((!node.datagrams.arrived.is_empty()).then_some(datagrams));
        node.maybe_ready.retain(|id| {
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
            self.mark_maybe_ready(peer);
        }
        Ok(len)
    }

    pub fn write(&mut self, id: SocketId, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = self.socket(id)?;
        socket.end.unwrap_or(Ok(()))?;
        let (ip, room) = (socket.ip, WINDOW.saturating_sub(socket.unread));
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
        // A device's send is done only once the peer's has the bytes, so no datagram sent afterwards overtakes them.
        // Only the news of them is delayed.
        let heard = |ip| !self.nodes[&ip].silent;
        if let Some(reader) = self.sockets.get_mut(&peer)
            && (reader.pair && reader.end.is_none() && heard(ip) && heard(reader.ip))
        {
            reader.inbox.extend(bytes.drain(..));
        }
        self.post(ip, peer, Packet::Bytes(bytes));
        Ok(len)
    }

    pub fn finish(&mut self, id: SocketId) {
        match self.sockets.get(&id) {
            Some(&Socket { pair: true, peer: Some(peer), .. }) => self.fail_after_probe(peer),
            Some(&Socket { ip, peer: Some(peer), .. }) => self.post(ip, peer, Packet::End(Ok(()))),
            _ => {}
        }
    }

    pub fn close(&mut self, id: SocketId) {
        self.finish(id);
        if let Some(socket) = self.sockets.remove(&id) {
            self.node(socket.ip).sockets -= 1;
            self.node(socket.ip).listeners.retain(|_, listener| *listener != id);
            socket.backlog.into_iter().for_each(|waiting| self.close(waiting));
        }
    }

    fn open(&mut self, ip: IpAddr, peer: Option<SocketId>) -> SocketId {
        self.serial += 1;
        self.node(ip).sockets += 1;
        let (backlog, held, inbox) = Default::default();
        let socket = Socket {
            ip,
            pair: false,
            watch: None,
            route: None,
            backlog,
            peer,
            held,
            inbox,
            unread: 0,
            last_arrival: self.now,
            end: None,
        };
        self.sockets.insert(self.serial, socket);
        self.serial
    }

    fn post(&mut self, from: IpAddr, to: SocketId, packet: Packet) {
        let arrival = self.now + self.faults.max_delay.mul_f64(self.random.f64());
        if !self.node(from).silent
            && let Some(socket) = self.sockets.get_mut(&to)
        {
            socket.last_arrival = socket.last_arrival.max(arrival);
            let arrival = socket.last_arrival;
            self.schedule(arrival, Delivery::Packet(to, packet));
        }
    }

    /// The peer of the queue pair `id` is gone.
    fn fail_after_probe(&mut self, id: SocketId) {
        if self.sockets.contains_key(&id) {
            self.schedule(self.now + PROBE_TIME, Delivery::Orphaned(id));
        }
    }

    fn schedule(&mut self, arrival: Duration, delivery: Delivery) {
        self.serial += 1;
        self.agenda.insert((arrival, self.serial), Some(delivery));
    }

    /// Delivers a packet, or if its path is cut, has it arrive when that is whole again.
    fn arrive(&mut self, id: SocketId, packet: Packet) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        socket.held.push_back(packet);
        if socket.held.len() == 1 {
            self.deliver_held(id);
        }
    }

    fn deliver_held(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        match socket.route.and_then(|route| self.hosts.cut_on(route, self.now)) {
            Some(cut) => self.schedule(cut.end, Delivery::Held(id)),
            None => std::mem::take(&mut socket.held).into_iter().for_each(|packet| self.deliver(id, packet)),
        }
    }

    fn deliver(&mut self, id: SocketId, packet: Packet) {
        let is_deaf = |node| self.nodes.get(&node).is_none_or(|node| node.silent);
        let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.end.is_none() && !is_deaf(socket.ip))
        else {
            return;
        };
        match (packet, socket.route) {
            (Packet::Bytes(bytes), _) => socket.inbox.extend(bytes),
            (Packet::End(end), _) => socket.end = Some(end),
            (Packet::Connect(port), Some(route)) if !self.hosts.nodes_at(route.far).all(is_deaf) => {
                self.connect(id, route, port);
            }
            (Packet::Connect(_), _) => {}
        }
        self.mark_maybe_ready(id);
    }

    fn connect(&mut self, id: SocketId, route: Route, port: u16) {
        let Some(listener) = self.listener_at(route.far, port) else {
            self.sockets.entry(id).and_modify(|socket| socket.end = Some(Err(ErrorKind::ConnectionRefused)));
            return;
        };
        let accepted = self.open(self.sockets[&listener].ip, Some(id));
        self.sockets.entry(accepted).and_modify(|socket| socket.route = Some(route.reversed()));
        self.sockets.entry(id).and_modify(|socket| socket.peer = Some(accepted));
        self.sockets.entry(listener).and_modify(|socket| socket.backlog.push_back(accepted));
        self.mark_maybe_ready(listener);
    }

    fn mark_maybe_ready(&mut self, id: SocketId) {
        if let Some(&Socket { ip, .. }) = self.sockets.get(&id) {
            self.node(ip).maybe_ready.insert(id);
        }
    }

    fn node(&mut self, ip: IpAddr) -> &mut Node {
        self.nodes.entry(ip).or_default()
    }

    fn socket(&mut self, id: SocketId) -> io::Result<&mut Socket> {
        self.sockets.get_mut(&id).ok_or(ErrorKind::NotConnected.into())
    }
}

#[test]
fn short_writes_do_not_grind_a_long_transfer_into_tiny_packets() {
    let mut world = World::new(0, Faults { short_writes: true, ..Faults::default() });
    let (_, ip) = world.add_node();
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
