//! The I/O of the datagram connection manager.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::time::Duration;

use super::wire::OVERHEAD;
use super::{Action, Call, Id, Machine, Offer, Service};
use crate::cm::driver::{ConnectRequest, Driver, Notice, RequestInfo, stale_request};
use crate::cm::pending_qp::PendingQp;
use crate::cm::{LocalEp, Rejection, Report, ServicePoint};
use crate::link::{DatagramQp, End, Resources};
use crate::types::{
    ConnectionEvent, EpId, Error, IaAddress, MAX_PRIVATE_DATA, PspId, QpInfo, Qualifiers, Route, Secret,
};

/// The qualifiers to pick from, when the consumer names none and no socket has picked one.
const FIRST_DYNAMIC_QUALIFIER: u16 = 0x8000;

pub(in crate::cm) struct DatagramDriver<Qp> {
    machine: Machine,
    qp: Qp,
    /// By qualifier.
    listeners: BTreeMap<u16, PspId>,
    /// Those that the consumer has yet to answer.
    requests: HashMap<Id, IncomingRequest>,
    handshakes: HashMap<Id, Handshake>,
    connections: HashMap<Id, EpId>,
    /// No later than the machine's deadline. It stays when that moves later, since every change wakes the helper
    /// thread.
    wake_at: Option<Duration>,
    notices: VecDeque<Notice>,
}

#[derive(Clone, Copy)]
struct IncomingRequest {
    psp: PspId,
    qualifier: u16,
    qp: QpInfo,
}

struct Handshake {
    ep: EpId,
    qp: PendingQp,
    qualifiers: Qualifiers,
}

fn service_of(qp: &QpInfo) -> Service {
    if qp.is_datagram() { Service::Datagram } else { Service::Reliable }
}

impl<Qp: DatagramQp> Driver for DatagramDriver<Qp> {
    fn advertise(&self, address: &mut IaAddress) {
        address.set_ud_address(self.qp.address());
    }

    fn listen(&mut self, _: &mut Resources, psp: PspId, point: ServicePoint, qualifier: u16) -> io::Result<u16> {
        let mut candidates = if qualifier == 0 { FIRST_DYNAMIC_QUALIFIER..=u16::MAX } else { qualifier..=qualifier };
        let qualifier = candidates.find(|free| !self.listeners.contains_key(free)).ok_or(ErrorKind::AddrInUse)?;
        self.listeners.insert(qualifier, psp);
        self.machine.listen(qualifier, point.secret);
        Ok(qualifier)
    }

    fn unlisten(&mut self, psp: PspId) {
        for (qualifier, _) in self.listeners.extract_if(.., |_, owner| *owner == psp) {
            self.machine.unlisten(qualifier);
        }
    }

    fn request_room(&self, _has_secret: bool) -> usize {
        MAX_PRIVATE_DATA.min(self.qp.max_len() - OVERHEAD)
    }

    fn connect(&mut self, resources: &mut Resources, request: &ConnectRequest, _: Vec<Route>) -> Result<Id, Error> {
        let ConnectRequest { ep, target, private_data, expiry, .. } = request;
        self.check_room(private_data)?;
        let address = target.address.ud_address().ok_or(Error::InvalidState("the peer does not use ucm"))?;
        let qp = match PendingQp::new(resources, *ep, 0) {
            Ok(qp) => qp,
            Err(error) => {
                self.notices.push_back(Notice::NotReached(ep.id, ConnectionEvent::Unreachable(error.to_string())));
                return Ok(Id::NONE);
            }
        };
        let now = resources.net.now();
        let call = Call {
            address,
            qualifier: target.qualifier,
            secret: target.secret,
            service: service_of(&qp.info(resources)),
            offer: Offer { qp: qp.info(resources), private_data: private_data.clone() },
            timeout: expiry.map(|expiry| expiry.saturating_sub(now)),
        };
        let id = self.machine.connect(call, now);
        let qualifiers = Qualifiers { local: 0, remote: target.qualifier };
        self.handshakes.insert(id, Handshake { ep: ep.id, qp, qualifiers });
        self.run(resources);
        Ok(id)
    }

    fn request(&self, id: Id) -> Option<RequestInfo> {
        let &IncomingRequest { psp, qp, .. } = self.requests.get(&id)?;
        Some(RequestInfo { psp, from: Some((qp.gid, 0).into()), is_datagram: qp.is_datagram(), needs_qp: true })
    }

    fn accept(&mut self, resources: &mut Resources, id: Id, ep: LocalEp, private_data: &[u8]) -> Result<(), Error> {
        self.check_room(private_data)?;
        let request = *self.requests.get(&id).ok_or_else(stale_request)?;
        let mut qp = PendingQp::new(resources, ep, 0)?;
        qp.connect(resources, &request.qp)?;
        self.requests.remove(&id);
        self.machine.accept(
            id,
            Offer { qp: qp.info(resources), private_data: private_data.to_vec() },
            resources.net.now(),
        );
        let qualifiers = Qualifiers { local: request.qualifier, remote: 0 };
        self.handshakes.insert(id, Handshake { ep: ep.id, qp, qualifiers });
        self.run(resources);
        Ok(())
    }

    fn reject(&mut self, resources: &mut Resources, id: Id, rejection: Rejection<'_>) -> Result<(), Error> {
        if let Rejection::ByConsumer(private_data) = rejection {
            self.check_room(private_data)?;
        }
        self.requests.remove(&id).ok_or_else(stale_request)?;
        match rejection {
            Rejection::ByConsumer(private_data) => self.machine.reject(id, private_data, resources.net.now()),
            Rejection::ByProvider(why) => self.machine.refuse(id, why.as_bytes(), resources.net.now()),
        }
        self.run(resources);
        Ok(())
    }

    fn release(&mut self, resources: &mut Resources, id: Id) -> Result<(), Error> {
        self.requests.remove(&id);
        self.handshakes.remove(&id);
        self.connections.remove(&id);
        self.machine.release(id, resources.net.now());
        self.run(resources).map_or(Ok(()), Err)
    }

    fn poll(&mut self, resources: &mut Resources) {
        let now = resources.net.now();
        self.qp.receive(|datagram| self.machine.receive(datagram, now));
        self.run(resources);
    }

    fn is_handshaking(&self) -> bool {
        !self.handshakes.is_empty()
    }

    fn deadline(&self) -> Option<Duration> {
        self.wake_at
    }

    fn expire(&mut self, resources: &mut Resources, now: Duration) {
        if self.wake_at.take_if(|time| *time <= now).is_some() {
            self.machine.expire(now);
            self.run(resources);
        }
    }

    /// No socket's end will tell the peers of unfinished handshakes.
    fn close(&mut self, resources: &mut Resources) {
        let mut unfinished: Vec<_> = self.requests.keys().chain(self.handshakes.keys()).copied().collect();
        // A fixed order lets a seed replay a simulation.
        unfinished.sort();
        for id in unfinished {
            // A peer that cannot be told gives up by itself.
            let _ = self.release(resources, id);
        }
    }

    #[cfg(feature = "sim")]
    fn entries(&self) -> usize {
        self.machine.entries() + self.requests.len() + self.handshakes.len() + self.connections.len()
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}

impl<Qp: DatagramQp> DatagramDriver<Qp> {
    /// `seed` is random. An unanswered message is repeated `retries` times.
    pub fn new(qp: Qp, seed: Secret, retries: u32) -> Self {
        Self {
            machine: Machine::new(qp.address(), seed, retries),
            qp,
            listeners: BTreeMap::new(),
            requests: HashMap::new(),
            handshakes: HashMap::new(),
            connections: HashMap::new(),
            wake_at: None,
            notices: VecDeque::new(),
        }
    }

    fn check_room(&self, private_data: &[u8]) -> Result<(), Error> {
        let (len, room) = (private_data.len(), self.request_room(false));
        if len > room {
            return Err(Error::InvalidParameter(format!("{len} bytes of private data; at this MTU only {room} fit")));
        }
        Ok(())
    }

    /// Does all that the machine asks. If a datagram could not be sent, returns why; the machine knows already.
    fn run(&mut self, resources: &mut Resources) -> Option<Error> {
        let mut failure = None;
        while let Some(action) = self.machine.next_action() {
            failure = self.perform(resources, action).err().or(failure);
        }
        if let Some(deadline) = self.machine.deadline()
            && self.wake_at.is_none_or(|time| deadline < time)
        {
            self.wake_at = Some(deadline);
            resources.net.expect_pass_at(deadline);
        }
        failure
    }

    fn perform(&mut self, resources: &mut Resources, action: Action) -> Result<(), Error> {
        let now = resources.net.now();
        match action {
            Action::Send { id, to, datagram } => match self.qp.send(resources, &to, datagram) {
                Ok(()) => {}
                // A busy network loses address look-ups as it does datagrams, and the retry covers both.
                Err(Error::System { source, .. }) if source.kind() == ErrorKind::TimedOut => {}
                Err(error) => {
                    tracing::debug!("no datagram for {to}: {error}");
                    if let Some(id) = id {
                        self.machine.send_failed(id, error.to_string(), now);
                    }
                    return Err(error);
                }
            },
            Action::Requested { id, qualifier, service, offer: Offer { qp, private_data } } => {
                match self.listeners.get(&qualifier) {
                    Some(&psp) if service == service_of(&qp) => {
                        self.requests.insert(id, IncomingRequest { psp, qualifier, qp });
                        self.notices.push_back(Notice::Request { id, psp, private_data });
                    }
                    _ => self.machine.refuse(id, b"nobody there serves this kind of endpoint", now),
                }
            }
            Action::Accepted(id, offer) => {
                let Some(handshake) = self.handshakes.get_mut(&id) else { return Ok(()) };
                if let Err(error) = handshake.qp.connect(resources, &offer.qp) {
                    self.machine.release(id, now);
                    self.fail(id, Notice::NotReached, ConnectionEvent::Unreachable(error.to_string()));
                } else {
                    self.machine.confirm(id, now);
                    self.establish(id, offer.private_data);
                }
            }
            Action::Established(id) => self.establish(id, Vec::new()),
            Action::Failed(id, event) => self.fail(id, Notice::failed, event),
            Action::NotReached(id, event) => self.fail(id, Notice::NotReached, event),
            Action::Disconnected(id) => {
                let ep = self.connections.remove(&id);
                self.notices.extend(ep.map(|ep| Notice::Report(ep, Report::Ended(End::Disconnected))));
            }
        }
        Ok(())
    }

    fn establish(&mut self, id: Id, private_data: Vec<u8>) {
        let Some(Handshake { ep, qp, qualifiers }) = self.handshakes.remove(&id) else { return };
        let report = qp.finish(qualifiers, private_data);
        if matches!(report, Report::Connected(_)) {
            self.connections.insert(id, ep);
        }
        self.notices.push_back(Notice::Report(ep, report));
    }

    fn fail(&mut self, id: Id, notice: fn(EpId, ConnectionEvent) -> Notice, event: ConnectionEvent) {
        if let Some(handshake) = self.handshakes.remove(&id) {
            self.notices.push_back(notice(handshake.ep, event));
        }
    }
}
