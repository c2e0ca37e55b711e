//! Does the I/O for the datagram connection manager, and opens a queue pair for each finished handshake.
#![cfg_attr(not(any(feature = "verbs", feature = "sim")), allow(unused, reason = "nothing can carry datagrams"))]

mod carrier;

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::time::Duration;

pub(super) use carrier::Mailbox;
use carrier::Pair;

use super::endpoint::ConnState;
use super::manager::ControlPath;
use super::{Adapter, Alarm, CrId, EpId, PspId, Target, stale};
use crate::cm::ucm::{Action, Call, Id, Manager, OVERHEAD, Offer, Service};
use crate::types::{Attempt, ConnectionEvent, Error, Event, MAX_PRIVATE_DATA, QpInfo, Qualifiers, Route, Secret};

pub(super) struct Ucm {
    manager: Manager,
    mailbox: Mailbox,
    /// Each qualifier's service point, and its context.
    listeners: BTreeMap<u16, (PspId, u64)>,
    /// Requests that the consumer has yet to answer.
    requests: HashMap<Id, Request>,
    handshakes: HashMap<Id, Handshake>,
    connections: HashMap<Id, EpId>,
    /// The earliest `Alarm::Ucm` that is known to be set.
    alarm: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Request {
    psp: PspId,
    qualifier: u16,
    details: QpInfo,
}

struct Handshake {
    ep: EpId,
    pair: Pair,
    fallback: Option<Box<Fallback>>,
}

/// The slower links to try if datagrams do not reach the peer.
struct Fallback {
    routes: Vec<Route>,
    target: Target,
    private_data: Vec<u8>,
    expiry: Option<Duration>,
}

fn service_of(details: &QpInfo) -> Service {
    if details.is_datagram() { Service::Datagram } else { Service::Reliable }
}

impl Ucm {
    pub fn asks_for_datagrams(&self, id: Id) -> Option<bool> {
        self.requests.get(&id).map(|request| request.details.is_datagram())
    }

    pub fn requester(&self, id: Id) -> Option<std::net::SocketAddr> {
        self.requests.get(&id).map(|request| (request.details.gid, 0).into())
    }

    pub fn is_handshaking(&self) -> bool {
        !self.handshakes.is_empty()
    }

    /// `wanted` if no service point has it, or for 0 any that is free.
    pub fn free_qualifier(&self, wanted: u16) -> Option<u16> {
        let mut candidates = if wanted == 0 { 0x8000..=u16::MAX } else { wanted..=wanted };
        candidates.find(|qualifier| !self.listeners.contains_key(qualifier))
    }

    pub fn listen(&mut self, psp: PspId, qualifier: u16, secret: Option<Secret>, context: u64) {
        self.listeners.insert(qualifier, (psp, context));
        self.manager.listen(qualifier, secret);
    }

    /// The most private data that a datagram carries.
    pub fn room(&self) -> usize {
        MAX_PRIVATE_DATA.min(self.mailbox.longest() - OVERHEAD)
    }

    fn check_room(&self, private_data: &[u8]) -> Result<(), Error> {
        match (private_data.len(), self.room()) {
            (len, room) if len > room => {
                Err(Error::InvalidParameter(format!("{len} bytes of private data; at this MTU only {room} fit")))
            }
            _ => Ok(()),
        }
    }
}

impl Adapter {
    /// Has the datagram manager make the connections of the link that `mailbox` belongs to.
    pub(super) fn start_ucm(&mut self, mailbox: Mailbox, seed: Secret, retries: u32) {
        self.address.set_station(mailbox.station());
        let manager = Manager::new(mailbox.station(), seed, retries);
        let (listeners, requests, handshakes, connections, alarm) = Default::default();
        self.ucm = Some(Box::new(Ucm { manager, mailbox, listeners, requests, handshakes, connections, alarm }));
    }

    /// How many entries the datagram manager holds for connections, past ones in time-wait too.
    #[cfg(feature = "sim")]
    pub fn ucm_entries(&self) -> usize {
        let count =
            |ucm: &Ucm| ucm.manager.entries() + ucm.requests.len() + ucm.handshakes.len() + ucm.connections.len();
        self.ucm.as_deref().map_or(0, count)
    }

    /// Refuses the requests that the handler has not been given.
    pub(super) fn ucm_unlisten(&mut self, psp: PspId) {
        let now = self.now();
        let Some(Ucm { manager, listeners, requests, .. }) = self.ucm.as_deref_mut() else { return };
        listeners.extract_if(.., |_, (owner, _)| *owner == psp).for_each(|(qualifier, _)| manager.unlisten(qualifier));
        self.resources.events.retain(|event| match *event {
            Event::Request { cr: CrId(Attempt::Ucm(id)), .. }
                if requests.get(&id).is_some_and(|request| request.psp == psp) =>
            {
                requests.remove(&id);
                manager.release(id, now);
                false
            }
            _ => true,
        });
        self.run_ucm();
    }

    pub(super) fn ucm_connect(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
        routes: Vec<Route>,
    ) -> Result<(), Error> {
        self.ucm()?.check_room(private_data)?;
        let station = target.address.station().ok_or(Error::InvalidState("the peer does not use ucm"))?;
        let Target { qualifier, secret, .. } = target;
        let expiry = timeout.and_then(|timeout| self.now().checked_add(timeout));
        let fallback = (!routes.is_empty())
            .then(|| Box::new(Fallback { routes, target, private_data: private_data.to_vec(), expiry }));
        self.endpoints[ep].qualifiers = Qualifiers { local: 0, remote: qualifier };
        match Pair::new(self, ep) {
            Ok(pair) => {
                let offer = Offer { details: pair.details(), private_data: private_data.to_vec() };
                let call = Call { station, qualifier, secret, service: service_of(&offer.details), offer, timeout };
                let (now, ucm) = (self.now(), self.ucm()?);
                let id = ucm.manager.connect(call, now);
                ucm.handshakes.insert(id, Handshake { ep, pair, fallback });
                self.endpoints[ep].state = ConnState::Requesting(Attempt::Ucm(id));
                self.run_ucm();
            }
            Err(error) => self.fall_back(ep, fallback, ConnectionEvent::Unreachable(error.to_string())),
        }
        Ok(())
    }

    pub(super) fn ucm_accept(&mut self, id: Id, ep: EpId, private_data: &[u8]) -> Result<(), Error> {
        self.ucm()?.check_room(private_data)?;
        let request = *self.ucm()?.requests.get(&id).ok_or_else(|| stale("connection request"))?;
        let mut pair = Pair::new(self, ep)?;
        pair.connect(&self.resources, &request.details)?;
        self.endpoints[ep].qualifiers = Qualifiers { local: request.qualifier, remote: 0 };
        let (now, ucm) = (self.now(), self.ucm()?);
        ucm.requests.remove(&id);
        ucm.manager.accept(id, Offer { details: pair.details(), private_data: private_data.to_vec() }, now);
        ucm.handshakes.insert(id, Handshake { ep, pair, fallback: None });
        self.run_ucm();
        Ok(())
    }

    /// `decline` is the manager's `reject` or `refuse`.
    pub(super) fn ucm_decline(
        &mut self,
        id: Id,
        decline: fn(&mut Manager, Id, &[u8], Duration),
        private_data: &[u8],
    ) -> Result<(), Error> {
        let (now, ucm) = (self.now(), self.ucm()?);
        ucm.check_room(private_data)?;
        ucm.requests.remove(&id).ok_or_else(|| stale("connection request"))?;
        decline(&mut ucm.manager, id, private_data, now);
        self.run_ucm();
        Ok(())
    }

    /// Abandons or disconnects. The error says that the peer could not be told.
    pub(super) fn ucm_release(&mut self, id: Id) -> Result<(), Error> {
        let (now, ucm) = (self.now(), self.ucm()?);
        ucm.handshakes.remove(&id);
        ucm.connections.remove(&id);
        ucm.manager.release(id, now);
        self.run_ucm().map_or(Ok(()), Err)
    }

    /// Tells the peers of unfinished handshakes that this adapter is closing, which no socket will.
    pub(super) fn ucm_close(&mut self) {
        let Some(ucm) = &self.ucm else { return };
        let mut unfinished: Vec<_> = ucm.requests.keys().chain(ucm.handshakes.keys()).copied().collect();
        // So that a seed replays a simulation.
        unfinished.sort();
        unfinished.into_iter().for_each(|id| _ = self.ucm_release(id));
    }

    /// The mailbox is ready.
    pub(super) fn serve_ucm(&mut self) {
        let now = self.now();
        let Some(Ucm { manager, mailbox, .. }) = self.ucm.as_deref_mut() else { return };
        mailbox.receive(|datagram| manager.receive(datagram, now));
        self.run_ucm();
    }

    pub(super) fn ucm_alarm(&mut self, now: Duration) {
        let Some(ucm) = &mut self.ucm else { return };
        ucm.alarm.take_if(|alarm| *alarm <= now);
        ucm.manager.expire(now);
        self.run_ucm();
    }

    fn ucm(&mut self) -> Result<&mut Ucm, Error> {
        self.ucm.as_deref_mut().ok_or(Error::InvalidState("the adapter does not use ucm"))
    }

    /// Does all that the manager asks. Returns why a datagram could not be sent, if so; the manager knows already.
    fn run_ucm(&mut self) -> Option<Error> {
        let mut failure = None;
        while let Some(action) = self.ucm.as_mut()?.manager.next_action() {
            failure = self.obey(action).err().or(failure);
        }
        let ucm = self.ucm.as_mut()?;
        if let Some(deadline) = ucm.manager.deadline().filter(|due| ucm.alarm.is_none_or(|alarm| *due < alarm)) {
            ucm.alarm = Some(deadline);
            self.set_alarm(deadline, Alarm::Ucm);
        }
        failure
    }

    fn obey(&mut self, action: Action) -> Result<(), Error> {
        let now = self.now();
        let Some(ucm) = self.ucm.as_deref_mut() else { return Ok(()) };
        match action {
            Action::Send { id, to, datagram } => match ucm.mailbox.send(&self.resources, &to, datagram) {
                Ok(()) => {}
                // A busy network loses address look-ups as it does datagrams.
                Err(Error::System { source, .. }) if source.kind() == ErrorKind::TimedOut => {}
                Err(error) => {
                    tracing::debug!("no datagram for {to}: {error}");
                    id.inspect(|&id| ucm.manager.send_failed(id, error.to_string(), now));
                    return Err(error);
                }
            },
            Action::Requested { id, qualifier, service, offer: Offer { details, private_data } } => {
                match (ucm.listeners.get(&qualifier), service) {
                    (Some(&(psp, context)), service) if service == service_of(&details) => {
                        ucm.requests.insert(id, Request { psp, qualifier, details });
                        let cr = CrId(Attempt::Ucm(id));
                        self.resources.events.push_back(Event::Request { context, cr, private_data });
                    }
                    _ => ucm.manager.refuse(id, b"nobody there serves this kind of endpoint", now),
                }
            }
            Action::Accepted(id, Offer { details, private_data }) => {
                let Some(Handshake { ep, mut pair, fallback }) = ucm.handshakes.remove(&id) else { return Ok(()) };
                match pair.connect(&self.resources, &details) {
                    Ok(()) => {
                        ucm.manager.confirm(id, now);
                        self.ucm_open(id, ep, pair, private_data);
                    }
                    Err(error) => {
                        ucm.manager.release(id, now);
                        self.fall_back(ep, fallback, ConnectionEvent::Unreachable(error.to_string()));
                    }
                }
            }
            Action::Established(id) => {
                if let Some(Handshake { ep, pair, .. }) = ucm.handshakes.remove(&id) {
                    self.ucm_open(id, ep, pair, Vec::new());
                }
            }
            Action::Failed(id, event) => {
                if let Some(Handshake { ep, fallback, .. }) = ucm.handshakes.remove(&id) {
                    self.fall_back(ep, fallback, event);
                }
            }
            Action::Disconnected(id) => {
                if let Some(ep) = ucm.connections.remove(&id) {
                    self.peer_disconnected(ep);
                }
            }
        }
        Ok(())
    }

    fn ucm_open(&mut self, id: Id, ep: EpId, pair: Pair, private_data: Vec<u8>) {
        match pair.into_pipe(ep) {
            Ok((link, pipe)) => {
                self.ucm.iter_mut().for_each(|ucm| _ = ucm.connections.insert(id, ep));
                self.open_connection(ep, link, pipe, private_data, ControlPath::Ucm(id));
            }
            Err(_peer) => {
                #[cfg(feature = "verbs")]
                self.finish_proxy(ep, &_peer, private_data);
            }
        }
    }

    fn fall_back(&mut self, ep: EpId, fallback: Option<Box<Fallback>>, event: ConnectionEvent) {
        match (fallback, event) {
            (Some(fallback), ConnectionEvent::Unreachable(why)) => {
                tracing::info!("trying a slower link, since verbs failed: {why}");
                let Fallback { routes, target, private_data, expiry } = *fallback;
                let timeout = expiry.map(|expiry| expiry.saturating_sub(self.now()));
                if let Err(error) = self.scm_connect(ep, routes, &target, &private_data, timeout) {
                    self.fail_to_connect(ep, ConnectionEvent::Unreachable(error.to_string()));
                }
            }
            (_, event) => self.fail_to_connect(ep, event),
        }
    }
}
