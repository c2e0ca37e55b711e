//! The I/O of the connection manager over librdmacm.
//!
//! Only the table of entries owns an id. Endpoints, requests, timers and the kernel's events name an entry by a key
//! that goes stale with it, so nothing can reach an id that has been destroyed.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, mem};

use slotmap::SlotMap;

use super::{Action, Input, Message, Offer, Origin, Outcome, Requester, Responder, refusal};
use crate::cm::driver::{ConnectRequest, Driver, Notice, RequestInfo, stale_request};
use crate::cm::pending_qp::PendingQp;
use crate::cm::{LocalEp, Rejection, Report, ServicePoint};
use crate::link::verbs::RcQp;
use crate::link::verbs::rdmacm::{Channel, CmEvent, Id};
use crate::link::{End, Resources};
use crate::os::Timers;
use crate::os::interfaces::local_ips;
use crate::settings::Settings;
use crate::types::{
    ConnId, ConnectionEvent, DtoError, EpId, Error, IaAddress, PspId, Qualifiers, Route, Secret, Token,
};

slotmap::new_key_type! {
    struct Key;
}

pub(in crate::cm) struct RdmacmDriver {
    /// An entry is `None` only while it changes from one stage to the next.
    entries: SlotMap<Key, Option<Entry>>,
    channel: Channel,
    retries: u32,
    timers: Timers<Key>,
    notices: VecDeque<Notice>,
}

/// An id, and how far its connection has come.
enum Entry {
    Listening {
        _id: Id,
        psp: PspId,
        secret: Option<Secret>,
    },
    Requesting(Box<Requesting>),
    /// The consumer has the request.
    Deciding(Id, PspId, Box<Responder>),
    Accepting(Id, EpId, Box<RcQp>),
    Open(Id, EpId),
    /// Its endpoint is done with it. The kernel repeats the disconnect until it is answered or gives up.
    Closing {
        _id: Id,
    },
}

struct Requesting {
    requester: Requester,
    ep: LocalEp,
    id: Option<Id>,
    qp: Option<RcQp>,
    /// The time of its latest timer.
    deadline: Option<Duration>,
}

impl Driver for RdmacmDriver {
    fn advertise(&self, address: &mut IaAddress) {
        address.put_first(self.channel.ip());
    }

    fn listen(&mut self, _: &mut Resources, psp: PspId, point: ServicePoint, qualifier: u16) -> io::Result<u16> {
        let id = self.channel.bind(qualifier)?;
        id.listen()?;
        let qualifier = id.local().port();
        self.insert(id, |id| Entry::Listening { _id: id, psp, secret: point.secret });
        Ok(qualifier)
    }

    fn unlisten(&mut self, psp: PspId) {
        self.entries.retain(|_, entry| !matches!(entry, Some(Entry::Listening { psp: its, .. }) if *its == psp));
    }

    fn request_room(&self, has_secret: bool) -> usize {
        Message::Request.room(has_secret)
    }

    fn connect(&mut self, resources: &mut Resources, request: &ConnectRequest, _: Vec<Route>) -> Result<ConnId, Error> {
        let ConnectRequest { ep, target, private_data, expiry, .. } = request;
        // The first IP of an address is its RDMA port's. Loopback belongs to no port, so it stands for this one.
        let ip = target.address.ips().next().filter(|ip| !ip.is_loopback()).unwrap_or(self.channel.ip());
        let (peer, entropy) = (SocketAddr::new(ip, target.qualifier), resources.net.secret()?.to_bytes());
        let requester = Requester::new(peer, target.secret, entropy, private_data, self.retries, *expiry)?;
        let requesting = Requesting { requester, ep: *ep, id: None, qp: None, deadline: None };
        let key = self.entries.insert(Some(Entry::Requesting(Box::new(requesting))));
        self.step(resources, key, Input::Timer);
        Ok(ConnId::of(key))
    }

    fn request(&self, id: ConnId) -> Option<RequestInfo> {
        let (id, psp, _) = self.unanswered(id.key()).ok()?;
        Some(RequestInfo { psp, from: Some(id.remote()), is_datagram: false, needs_qp: true })
    }

    fn accept(&mut self, resources: &mut Resources, id: ConnId, ep: LocalEp, private_data: &[u8]) -> Result<(), Error> {
        let key = id.key();
        let (id, _, responder) = self.unanswered(key)?;
        let reply = responder.answer(Message::Accept, private_data)?;
        let mut qp = resources.require_device()?.create_qp(ep.id, ep.zone, ep.reads)?;
        // Finding the path and accepting both fail if the requester has withdrawn.
        let mut is_accepted = false;
        if let Ok(path) = id.path() {
            qp.connect_along(resources.require_device()?, &path, responder.reads_within(qp.reads()))?;
            is_accepted = id.accept(&qp, &reply).is_ok();
        }
        self.update(key, |driver, entry| match entry {
            Entry::Deciding(id, ..) if is_accepted => Some(Entry::Accepting(id, ep.id, Box::new(qp))),
            _ => driver.finish(Notice::failed(ep.id, ConnectionEvent::AcceptCompletionError)),
        });
        Ok(())
    }

    fn reject(&mut self, _: &mut Resources, id: ConnId, rejection: Rejection<'_>) -> Result<(), Error> {
        let key = id.key();
        let (id, _, responder) = self.unanswered(key)?;
        id.reject(&match rejection {
            Rejection::ByConsumer(private_data) => responder.answer(Message::Reject, private_data)?,
            Rejection::ByProvider(why) => refusal(why),
        });
        self.entries.remove(key);
        Ok(())
    }

    fn release(&mut self, _: &mut Resources, id: ConnId) -> Result<(), Error> {
        self.update(id.key(), |_, entry| match entry {
            Entry::Open(id, _) if id.disconnect().is_ok() => Some(Entry::Closing { _id: id }),
            Entry::Deciding(id, ..) => {
                id.reject(&refusal("the listener has closed"));
                None
            }
            _ => None,
        });
        Ok(())
    }

    fn poll(&mut self, resources: &mut Resources) {
        while let Some((tag, event)) = self.channel.next() {
            let key = ConnId(tag).key();
            let input = match event {
                CmEvent::Request { id, qp_number, private_data, reads } => {
                    let origin = Origin { address: id.remote(), queue_pair: qp_number };
                    self.handle_request(key, id, origin, Offer { private_data, reads });
                    continue;
                }
                CmEvent::AddressResolved => Input::AddressResolved,
                CmEvent::RouteResolved => Input::RouteResolved,
                CmEvent::Unresolved(why) => Input::Unresolved(why),
                CmEvent::Accepted { private_data, reads } => Input::Accepted(Offer { private_data, reads }),
                CmEvent::Rejected { reason, private_data } => Input::Rejected(reason, private_data),
                CmEvent::Established => Input::Ready,
                CmEvent::Disconnected => Input::Disconnected,
                CmEvent::Unreachable => Input::Unanswered,
                CmEvent::Failed(why) => Input::Failed(why),
            };
            self.step(resources, key, input);
        }
    }

    /// The kernel carries its handshakes on, and the occasional look at its descriptor is enough.
    fn is_handshaking(&self) -> bool {
        false
    }

    fn deadline(&self) -> Option<Duration> {
        self.timers.deadline()
    }

    fn expire(&mut self, resources: &mut Resources, now: Duration) {
        while let Some(key) = self.timers.pop_due(now) {
            self.step(resources, key, Input::Timer);
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}

impl RdmacmDriver {
    pub fn open(resources: &mut Resources, settings: &Settings) -> Result<Self, Error> {
        let channel = Channel::open(resources.require_device()?, local_ips(settings.interface.as_deref())?)?;
        resources.net.watch_file(channel.as_fd(), Token::VerbsManager)?;
        let retries = settings.manager_retries;
        Ok(Self { entries: SlotMap::default(), channel, retries, timers: Timers::new(), notices: VecDeque::new() })
    }

    fn insert(&mut self, mut id: Id, entry: impl FnOnce(Id) -> Entry) -> Key {
        self.entries.insert_with_key(|key| {
            id.set_tag(ConnId::of(key).0);
            Some(entry(id))
        })
    }

    /// Replaces an entry by what `next` makes of it, or removes it.
    fn update(&mut self, key: Key, next: impl FnOnce(&mut Self, Entry) -> Option<Entry>) {
        let Some(entry) = self.entries.get_mut(key).and_then(Option::take) else { return };
        match next(self, entry) {
            Some(entry) => self.entries[key] = Some(entry),
            None => drop(self.entries.remove(key)),
        }
    }

    /// Gives an entry's last notice, and nothing to replace the entry.
    fn finish(&mut self, notice: Notice) -> Option<Entry> {
        self.notices.push_back(notice);
        None
    }

    fn unanswered(&self, key: Key) -> Result<(&Id, PspId, &Responder), Error> {
        match self.entries.get(key) {
            Some(Some(Entry::Deciding(id, psp, responder))) => Ok((id, *psp, responder)),
            _ => Err(stale_request()),
        }
    }

    fn handle_request(&mut self, listener: Key, id: Id, origin: Origin, request: Offer) {
        let Some(&Some(Entry::Listening { psp, secret, .. })) = self.entries.get(listener) else { return };
        match Responder::new(secret, origin, request) {
            Ok((responder, private_data)) => {
                let key = self.insert(id, |id| Entry::Deciding(id, psp, Box::new(responder)));
                self.notices.push_back(Notice::Request { id: ConnId::of(key), psp, private_data });
            }
            Err(why) => {
                tracing::debug!("refused a request from {}: {why}", origin.address);
                id.reject(&refusal(&why));
            }
        }
    }

    fn step(&mut self, resources: &mut Resources, key: Key, input: Input) {
        let ended = |ep, end| Notice::Report(ep, Report::Ended(end));
        self.update(key, |driver, entry| match (entry, input) {
            (Entry::Requesting(requesting), input) => driver.step_requester(resources, key, requesting, input),
            (Entry::Accepting(id, ep, qp), input) => match Outcome::of(&input) {
                None => Some(Entry::Accepting(id, ep, qp)),
                Some(Outcome::Established) => Some(driver.establish(id, ep, *qp, Vec::new())),
                Some(Outcome::EstablishedAndEnded) => {
                    driver.establish(id, ep, *qp, Vec::new());
                    driver.finish(ended(ep, End::Disconnected))
                }
                Some(Outcome::Failed) => driver.finish(Notice::failed(ep, ConnectionEvent::AcceptCompletionError)),
            },
            // A responder that gives up before it gets the confirmation rejects instead of disconnecting.
            (Entry::Open(_, ep), Input::Disconnected | Input::Rejected(..)) => {
                driver.finish(ended(ep, End::Disconnected))
            }
            (Entry::Open(_, ep), Input::Failed(why)) => driver.finish(ended(ep, End::remote(DtoError::Transport, why))),
            (
                Entry::Listening { .. } | Entry::Closing { .. },
                Input::Disconnected | Input::Rejected(..) | Input::Failed(_),
            ) => None,
            // Among these is a request, which stays valid until the consumer answers it.
            (entry, _) => Some(entry),
        });
    }

    fn step_requester(
        &mut self,
        resources: &mut Resources,
        key: Key,
        mut requesting: Box<Requesting>,
        mut input: Input,
    ) -> Option<Entry> {
        let ep = requesting.ep.id;
        while let Some(action) = requesting.requester.handle(input, resources.net.now()) {
            let performed = match action {
                Action::ResolveAddress(peer) => requesting.resolve_address(&self.channel, key, peer),
                Action::ResolveRoute => requesting.resolve_route(),
                Action::Request => requesting.send_request(resources),
                Action::HangUp => {
                    requesting.id = None;
                    requesting.qp = None;
                    Ok(())
                }
                Action::Establish(accept) => match requesting.confirm(resources, &accept) {
                    Ok((id, qp)) => return Some(self.establish(id, ep, qp, accept.private_data)),
                    Err(error) => Err(error),
                },
                Action::Fail(event) => return self.finish(Notice::failed(ep, event)),
                Action::NotReached(event) => return self.finish(Notice::NotReached(ep, event)),
            };
            let Err(error) = performed else { break };
            input = Input::Failed(error.to_string());
        }
        let deadline = requesting.requester.deadline();
        if mem::replace(&mut requesting.deadline, deadline) != deadline
            && let Some(deadline) = deadline
        {
            self.timers.set(&resources.net, deadline, key);
        }
        Some(Entry::Requesting(requesting))
    }

    fn establish(&mut self, id: Id, ep: EpId, qp: RcQp, private_data: Vec<u8>) -> Entry {
        let qualifiers = Qualifiers { local: id.local().port(), remote: id.remote().port() };
        self.notices.push_back(Notice::Report(ep, PendingQp::Reliable(qp).finish(qualifiers, private_data)));
        Entry::Open(id, ep)
    }
}

impl Requesting {
    fn resolve_address(&mut self, channel: &Channel, key: Key, peer: SocketAddr) -> Result<(), Error> {
        let mut id = channel.bind(0).map_err(Error::system("get a port from librdmacm"))?;
        id.set_tag(ConnId::of(key).0);
        self.id.insert(id).resolve_address(peer).map_err(Error::system("resolve the address"))
    }

    fn resolve_route(&self) -> Result<(), Error> {
        let id = self.id.as_ref().ok_or_else(|| Error::stale("id"))?;
        id.resolve_route().map_err(Error::system("resolve the route"))
    }

    fn send_request(&mut self, resources: &mut Resources) -> Result<(), Error> {
        let id = self.id.as_ref().ok_or_else(|| Error::stale("id"))?;
        let qp = resources.require_device()?.create_qp(self.ep.id, self.ep.zone, self.ep.reads)?;
        let origin = Origin { address: id.local(), queue_pair: qp.number() };
        let private_data = self.requester.request(origin, resources.net.now());
        id.request(&qp, &private_data).map_err(Error::system("send the request"))?;
        self.qp = Some(qp);
        Ok(())
    }

    /// Connects the queue pair, and confirms the accept.
    fn confirm(&mut self, resources: &mut Resources, accept: &Offer) -> Result<(Id, RcQp), Error> {
        let (id, mut qp) = self.id.take().zip(self.qp.take()).ok_or_else(|| Error::stale("id"))?;
        let withdrawn = || Error::system("confirm the accept, which the peer has withdrawn");
        qp.connect_along(
            resources.require_device()?,
            &id.path().map_err(withdrawn())?,
            accept.reads_within(qp.reads()),
        )?;
        id.establish().map_err(withdrawn())?;
        Ok((id, qp))
    }
}
