//! Does the I/O for the connection manager over librdmacm.
//!
//! Only the table of calls owns an id. Endpoints, requests, alarms and the kernel's events name a call by a key that
//! goes stale with it, so nothing can reach an id that has been destroyed.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, mem};

use slotmap::{Key, KeyData, SlotMap};

use super::Target;
use super::endpoint::ConnState;
use super::manager::ControlPath;
use super::{Adapter, Alarm, CrId, EpId, PspId, stale};
use crate::cm::rdmacm::{Action, Answerer, Dialer, Input, Message, Offer, Origin, Outcome, refusal};
use crate::link::verbs::rdmacm::{Channel, Id, Notice};
use crate::link::verbs::{Pair, Port, VerbsPipe};
use crate::link::{End, Pipe};
use crate::os::Net;
use crate::os::interfaces::local_ips;
use crate::settings::Settings;
use crate::types::{
    Attempt, CallId, ConnectionEvent, DtoError, Error, Event, LinkKind, Qualifiers, Route, Secret, Token,
};

const CLOSED: &str = "the listener has closed";

pub(super) struct Cma {
    calls: SlotMap<CallId, Call>,
    channel: Channel,
    retries: u32,
}

/// An id, and how far its connection has come. It gets a new key at each stage.
#[expect(dead_code, reason = "some ids are only kept alive")]
enum Call {
    Listening(Id, Listener),
    Dialing(Box<Dialing>),
    /// The consumer has the request.
    Deciding(Id, PspId, Box<Answerer>),
    Accepting(Id, EpId, Box<Pair>),
    Open(Id, EpId),
    /// Its endpoint is done with it, and the kernel repeats the disconnect until it is answered or gives up.
    Leaving(Id),
}

/// What a service point tells the manager.
#[derive(Clone, Copy)]
pub(super) struct Listener {
    pub psp: PspId,
    pub context: u64,
    pub secret: Option<Secret>,
}

struct Dialing {
    dialer: Dialer,
    ep: EpId,
    id: Option<Id>,
    pair: Option<Pair>,
    alarm: Option<Duration>,
    target: Target,
    /// The routes over other links, in case this one leads nowhere.
    others: Vec<Route>,
}

impl Cma {
    pub fn open(net: &mut Net, port: &Port, settings: &Settings) -> Result<Box<Self>, Error> {
        let channel = Channel::open(port, local_ips(settings.interface.as_deref())?)?;
        net.watch_file(channel.as_fd(), Token::Cma)?;
        Ok(Box::new(Self { calls: SlotMap::default(), channel, retries: settings.manager_retries }))
    }

    /// Where peers reach its listeners.
    pub fn ip(&self) -> IpAddr {
        self.channel.ip()
    }

    /// Listens at `qualifier`, or at a free one if that is 0, and returns the qualifier.
    pub fn listen(&mut self, listener: Listener, qualifier: u16) -> io::Result<u16> {
        let id = self.channel.bind(qualifier)?;
        id.listen()?;
        let qualifier = id.local().port();
        self.add(id, |id| Call::Listening(id, listener));
        Ok(qualifier)
    }

    /// Stops listening for `psp`, and refuses those of its requests that are still among `events`.
    pub fn unlisten(&mut self, psp: PspId, events: &mut VecDeque<Event>) {
        self.calls.retain(|_, call| !matches!(call, Call::Listening(_, listener) if listener.psp == psp));
        events.retain(|event| match *event {
            Event::Request { cr: CrId(Attempt::Cma(key)), .. }
                if matches!(self.calls.get(key), Some(Call::Deciding(_, came_to, _)) if *came_to == psp) =>
            {
                self.refuse(key, CLOSED).is_err()
            }
            _ => true,
        });
    }

    pub fn requester(&self, key: CallId) -> Option<SocketAddr> {
        self.deciding(key).ok().map(|(id, _)| id.remote())
    }

    pub fn reject(&mut self, key: CallId, private_data: &[u8]) -> Result<(), Error> {
        let (id, answerer) = self.deciding(key)?;
        id.reject(&answerer.answer(Message::Reject, private_data)?);
        self.calls.remove(key);
        Ok(())
    }

    pub fn refuse(&mut self, key: CallId, why: &str) -> Result<(), Error> {
        self.deciding(key)?.0.reject(&refusal(why));
        self.calls.remove(key);
        Ok(())
    }

    /// Abandons or disconnects a call, in any state.
    pub fn release(&mut self, key: CallId) {
        if let Some(Call::Open(id, _)) = self.calls.remove(key)
            && id.disconnect().is_ok()
        {
            self.add(id, Call::Leaving);
        }
    }

    fn add(&mut self, mut id: Id, call: impl FnOnce(Id) -> Call) -> CallId {
        self.calls.insert_with_key(|key| {
            id.set_tag(key.data().as_ffi());
            call(id)
        })
    }

    fn deciding(&self, key: CallId) -> Result<(&Id, &Answerer), Error> {
        match self.calls.get(key) {
            Some(Call::Deciding(id, _, answerer)) => Ok((id, answerer)),
            _ => Err(stale("connection request")),
        }
    }

    fn dialing(&mut self, key: CallId) -> Result<&mut Dialing, Error> {
        match self.calls.get_mut(key) {
            Some(Call::Dialing(dialing)) => Ok(dialing),
            _ => Err(stale("attempt to connect")),
        }
    }

    /// The event for the consumer, unless the request is refused.
    fn hear(&mut self, listening: CallId, id: Id, origin: Origin, request: Offer) -> Option<Event> {
        let &Call::Listening(_, Listener { psp, context, secret }) = self.calls.get(listening)? else { return None };
        let (answerer, private_data) = Answerer::new(secret, origin, request)
            .inspect_err(|why| {
                tracing::debug!("refused a request from {}: {why}", origin.address);
                id.reject(&refusal(why));
            })
            .ok()?;
        let key = self.add(id, |id| Call::Deciding(id, psp, Box::new(answerer)));
        Some(Event::Request { context, cr: CrId(Attempt::Cma(key)), private_data })
    }
}

impl Dialing {
    fn id(&self) -> Result<&Id, Error> {
        self.id.as_ref().ok_or_else(|| stale("id"))
    }
}

impl Adapter {
    pub(super) fn cma(&mut self) -> Result<&mut Cma, Error> {
        self.cma.as_deref_mut().ok_or(Error::InvalidState("the adapter does not use librdmacm"))
    }

    /// `others` are the routes to try if this one leads nowhere.
    pub(super) fn cma_connect(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
        others: Vec<Route>,
    ) -> Result<(), Error> {
        let (entropy, expiry) =
            (self.new_secret()?.to_bytes(), timeout.and_then(|timeout| self.now().checked_add(timeout)));
        let cma = self.cma()?;
        // An address has its RDMA port's first. Loopback belongs to no port.
        let ip = target.address.ips().next().filter(|ip| !ip.is_loopback()).unwrap_or(cma.ip());
        let peer = SocketAddr::new(ip, target.qualifier);
        let dialer = Dialer::new(peer, target.secret, entropy, private_data, cma.retries, expiry)?;
        let dialing = Dialing { dialer, ep, id: None, pair: None, alarm: None, target, others };
        let key = cma.calls.insert(Call::Dialing(Box::new(dialing)));
        self.endpoints[ep].state = ConnState::Requesting(Attempt::Cma(key));
        self.step_dialer(key, Input::Timer);
        Ok(())
    }

    /// On an error the request can still be answered.
    pub(super) fn cma_accept(&mut self, key: CallId, ep: EpId, private_data: &[u8]) -> Result<(), Error> {
        let (id, answerer) = self.cma()?.deciding(key)?;
        let (reply, path) = (answerer.answer(Message::Accept, private_data)?, id.path());
        let mut pair = self.create_pair(ep)?;
        let cma = self.cma()?;
        if let Ok(path) = &path {
            pair.connect_along(path, cma.deciding(key)?.1.reads_within(pair.reads()))?;
        }
        match cma.calls.remove(key) {
            Some(Call::Deciding(id, ..)) if path.is_ok() && id.accept(&pair, &reply).is_ok() => {
                let key = cma.add(id, |id| Call::Accepting(id, ep, Box::new(pair)));
                self.endpoints[ep].state = ConnState::Accepting(Attempt::Cma(key));
            }
            // The requester has withdrawn.
            _ => self.fail_to_connect(ep, ConnectionEvent::AcceptCompletionError),
        }
        Ok(())
    }

    /// The event channel is readable.
    pub(super) fn serve_cma(&mut self) {
        while let Some(cma) = &mut self.cma
            && let Some((tag, notice)) = cma.channel.next()
        {
            let key = KeyData::from_ffi(tag).into();
            match notice {
                Notice::Request(id, origin, request) => {
                    self.resources.events.extend(cma.hear(key, id, origin, request))
                }
                Notice::Step(input) => self.step_call(key, input),
            }
        }
    }

    pub(super) fn step_call(&mut self, key: CallId, input: Input) {
        let Some(Cma { calls, .. }) = self.cma.as_deref_mut() else { return };
        match (calls.get(key), input) {
            (Some(Call::Dialing(_)), input) => self.step_dialer(key, input),
            (Some(Call::Accepting(..)), input) => {
                let Some(outcome) = Outcome::of(&input) else { return };
                let Some(Call::Accepting(id, ep, pair)) = calls.remove(key) else { return };
                if outcome == Outcome::Failed {
                    return self.fail_to_connect(ep, ConnectionEvent::AcceptCompletionError);
                }
                if let Some(key) = self.open_call(id, ep, *pair, Vec::new())
                    && outcome == Outcome::EstablishedAndEnded
                {
                    self.step_call(key, input);
                }
            }
            // An accepter that gives up before it hears the confirmation rejects instead of disconnecting.
            (Some(&Call::Open(_, ep)), Input::Disconnected | Input::Rejected(..)) => {
                calls.remove(key);
                self.peer_disconnected(ep);
            }
            (Some(&Call::Open(_, ep)), Input::Failed(why)) => {
                calls.remove(key);
                self.sever(ep, End::remote(DtoError::Transport, why));
            }
            (
                Some(Call::Listening(..) | Call::Leaving(_)),
                Input::Disconnected | Input::Rejected(..) | Input::Failed(_),
            ) => {
                calls.remove(key);
            }
            // A request stays valid until the consumer answers it.
            _ => {}
        }
    }

    fn step_dialer(&mut self, key: CallId, input: Input) {
        let now = self.now();
        let Ok(dialing) = self.cma().and_then(|cma| cma.dialing(key)) else { return };
        let (ep, action, deadline) = (dialing.ep, dialing.dialer.handle(input, now), dialing.dialer.deadline());
        if mem::replace(&mut dialing.alarm, deadline) != deadline
            && let Some(deadline) = deadline
        {
            self.set_alarm(deadline, Alarm::Cma(key));
        }
        if let Some(Err(error)) = action.map(|action| self.act(key, ep, action)) {
            self.step_dialer(key, Input::Failed(error.to_string()));
        }
    }

    fn act(&mut self, key: CallId, ep: EpId, action: Action) -> Result<(), Error> {
        let now = self.now();
        match action {
            Action::ResolveAddress(peer) => {
                let cma = self.cma()?;
                let mut id = cma.channel.bind(0).map_err(Error::system("get a port from librdmacm"))?;
                id.set_tag(key.data().as_ffi());
                cma.dialing(key)?.id.insert(id).resolve_address(peer).map_err(Error::system("resolve the address"))?;
            }
            Action::ResolveRoute => {
                self.cma()?.dialing(key)?.id()?.resolve_route().map_err(Error::system("resolve the route"))?;
            }
            Action::Request => {
                let pair = self.create_pair(ep)?;
                let dialing = self.cma()?.dialing(key)?;
                let origin = Origin { address: dialing.id()?.local(), queue_pair: pair.number() };
                let request = dialing.dialer.request(origin, now);
                dialing.id()?.request(&pair, &request).map_err(Error::system("send the request"))?;
                dialing.pair = Some(pair);
            }
            Action::HangUp => {
                let dialing = self.cma()?.dialing(key)?;
                (dialing.id, dialing.pair) = (None, None);
            }
            Action::Establish(accept) => {
                let cma = self.cma()?;
                let dialing = cma.dialing(key)?;
                let (id, mut pair) = dialing.id.take().zip(dialing.pair.take()).ok_or_else(|| stale("id"))?;
                let withdrawn = || Error::system("confirm the accept, which the peer has withdrawn");
                pair.connect_along(&id.path().map_err(withdrawn())?, accept.reads_within(pair.reads()))?;
                id.establish().map_err(withdrawn())?;
                cma.calls.remove(key);
                self.open_call(id, ep, pair, accept.private_data);
            }
            Action::GiveUp(ConnectionEvent::Unreachable(why) | ConnectionEvent::NonPeerRejected(why))
                if !self.cma()?.dialing(key)?.others.is_empty() =>
            {
                tracing::info!("trying a slower link: {why}");
                let Dialing { dialer, target, others, .. } = self.cma()?.dialing(key)?;
                let (private_data, timeout) = dialer.remainder(now);
                let (private_data, target, others) = (private_data.to_vec(), target.clone(), mem::take(others));
                self.scm_connect(ep, others, &target, &private_data, timeout)?;
                self.cma()?.calls.remove(key);
            }
            Action::Fail(event) | Action::GiveUp(event) => {
                self.cma()?.calls.remove(key);
                self.fail_to_connect(ep, event);
            }
        }
        Ok(())
    }

    fn open_call(&mut self, id: Id, ep: EpId, pair: Pair, private_data: Vec<u8>) -> Option<CallId> {
        self.endpoints[ep].qualifiers = Qualifiers { local: id.local().port(), remote: id.remote().port() };
        let key = self.cma.as_mut()?.add(id, |id| Call::Open(id, ep));
        let pipe = Pipe::Verbs(Box::new(VerbsPipe::new(pair)));
        self.open_connection(ep, LinkKind::Verbs, pipe, private_data, ControlPath::Cma(key));
        Some(key)
    }
}
