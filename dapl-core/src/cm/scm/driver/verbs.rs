//! The part of a handshake that finds a path on verbs, and proves it.
//!
//! A path that fails is replaced on the same stream, by the next or in the end by tcp. So each consumer sees one
//! request and one answer, however many were tried.

use zerocopy::IntoBytes;

use super::{Handshake, Role, SocketDriver};
use crate::cm::LocalEp;
use crate::cm::pending_qp::PendingQp;
use crate::cm::scm::paths::{PortPair, possible_paths};
use crate::cm::scm::{Failure, Greeting, Input};
use crate::link::Resources;
use crate::types::{Error, HandshakeId, LinkKind, MAX_PRIVATE_DATA, PortInfo, QpInfo};

/// What a hello or a challenge tells of this adapter's ports: the best that fit.
pub(super) fn advertised_ports(resources: &Resources) -> Vec<u8> {
    let mut ports = resources.devices.ports();
    ports.truncate(MAX_PRIVATE_DATA / size_of::<PortInfo>());
    ports.as_bytes().to_vec()
}

/// The requester's side.
impl SocketDriver {
    /// The challenge has come, with the responder's ports.
    pub(super) fn begin_path_search(&mut self, resources: &mut Resources, id: HandshakeId, ports: &[u8]) {
        if let Some(stream) = self.stream(id) {
            stream.set_peer_ports(ports);
            self.request_next_path(resources, id);
        }
    }

    /// Every path has failed, no other link is allowed, and some time has passed.
    pub(super) fn search_paths_again(&mut self, resources: &mut Resources, id: HandshakeId) {
        if let Some(stream) = &self.handshakes[id].stream {
            self.paths.forget(&resources.devices.ports(), &stream.peer_ports);
            self.request_next_path(resources, id);
        }
    }

    fn request_next_path(&mut self, resources: &mut Resources, id: HandshakeId) {
        let Handshake { role: Role::Requester(requester), ep: Some(ep), stream: Some(stream), .. } =
            &mut self.handshakes[id]
        else {
            return;
        };
        let mut on_first_port = stream.qp.take();
        let (own, now) = (resources.devices.ports(), resources.net.now());
        let sole_path = requester.sole_path();
        let mut sole_pair = possible_paths(&own, &stream.peer_ports).find(|pair| Some(pair.path()) == sole_path);
        while let Some(path) =
            if sole_path.is_some() { sole_pair.take() } else { self.paths.choose(&own, &stream.peer_ports, now) }
        {
            let made = on_first_port.take_if(|_| path.own == 0);
            let is_up =
                resources.devices.open_port(path.own, &mut resources.net).and_then(|device| device.check_port());
            match is_up.and_then(|()| made.map_or_else(|| PendingQp::new(resources, *ep, path.own), Ok)) {
                Ok(qp) => {
                    let request =
                        requester.request(LinkKind::Verbs, QpInfo { port: path.peer as u8, ..qp.info(resources) });
                    stream.qp = Some(qp);
                    stream.path = Some(path);
                    self.send(resources, id, &request);
                    return;
                }
                Err(error) => self.paths.record(&path, Err(error.to_string()), now),
            }
        }
        if requester.may_use_tcp() {
            stream.link = LinkKind::Tcp;
            let request = requester.request(LinkKind::Tcp, QpInfo::default());
            self.send(resources, id, &request);
            return;
        }
        let is_hopeless = possible_paths(&own, &stream.peer_ports).next().is_none();
        let why = self.describe_failed_paths(resources, id);
        self.step(resources, id, if is_hopeless { Input::Failed(Failure::Unusable(why)) } else { Input::NoPath(why) });
    }

    /// The accept has come, with the responder's queue pair.
    pub(super) fn prove_path(&mut self, resources: &mut Resources, id: HandshakeId) {
        let may_recall_proof = !self.handshakes[id].tries_one_path();
        let Some(stream) = self.handshakes[id].stream.as_deref_mut() else { return };
        let (Some(qp), Some(path)) = (&mut stream.qp, &stream.path) else { return };
        match qp.connect(resources, &stream.received.qp) {
            Err(error) => self.fail_path(resources, id, error.to_string()),
            // No card answers a datagram.
            Ok(())
                if qp.reliable().is_none() || (may_recall_proof && self.paths.is_proved(path, resources.net.now())) =>
            {
                self.step(resources, id, Input::Proved);
            }
            Ok(()) => self.probe_path(resources, id),
        }
    }

    pub(super) fn probe_path(&mut self, resources: &mut Resources, id: HandshakeId) {
        if let Some(qp) = self.stream(id).and_then(|stream| stream.qp.as_ref()?.reliable())
            && let Err(error) = qp.probe(&mut resources.devices[qp.device()])
        {
            self.fail_path(resources, id, error.to_string());
        }
    }

    /// A probe has completed on the queue pair with this device and number.
    pub fn probed(
        &mut self,
        resources: &mut Resources,
        id: HandshakeId,
        qp: (usize, u32),
        outcome: Result<(), String>,
    ) {
        let Some(stream) = self.stream(id) else { return };
        let is_current =
            stream.qp.as_ref().and_then(PendingQp::reliable).is_some_and(|own| (own.device(), own.number()) == qp);
        match (stream.path.filter(|_| is_current), outcome) {
            (None, _) => {}
            (Some(path), Ok(())) => {
                self.paths.record(&path, Ok(()), resources.net.now());
                self.step(resources, id, Input::Proved);
            }
            (Some(_), Err(why)) => self.fail_path(resources, id, why),
        }
    }

    pub(super) fn fail_path(&mut self, resources: &mut Resources, id: HandshakeId, why: String) {
        let Some(stream) = self.stream(id) else { return };
        if let Some(path) = stream.path.take() {
            stream.qp = None;
            self.paths.record(&path, Err(why.clone()), resources.net.now());
            if self.handshakes[id].tries_one_path() {
                self.step(resources, id, Input::NoPath(format!("{}: {why}", describe(resources, &path))));
            } else {
                self.request_next_path(resources, id);
            }
        }
    }

    /// Says so if the connection that is about to open has not got the best path.
    pub(super) fn report_detour(&mut self, resources: &Resources, id: HandshakeId) {
        let Handshake { role: Role::Requester(requester), stream: Some(stream), .. } = &self.handshakes[id] else {
            return;
        };
        if requester.route().link != LinkKind::Verbs || requester.sole_path().is_some() {
            return;
        }
        let (own, host) = (resources.devices.ports(), requester.route().ip);
        let best_failure = self.paths.failures(&own, &stream.peer_ports, resources.net.now());
        let best_failure = best_failure.map(|(path, _)| path.grade(&own)).max();
        let cause = |driver: &Self| format!("verbs failed: {}", driver.describe_failed_paths(resources, id));
        match stream.path {
            None => self.warnings.warn(host, LinkKind::Tcp, &cause(self)),
            Some(path) if best_failure > Some(path.grade(&own)) => {
                self.warnings.warn(host, describe(resources, &path), &cause(self));
            }
            Some(path) if best_failure.is_some() => {
                tracing::info!("{host} is reached over {}, since {}", describe(resources, &path), cause(self));
            }
            Some(_) => {}
        }
    }

    fn describe_failed_paths(&self, resources: &Resources, id: HandshakeId) -> String {
        let own = resources.devices.ports();
        let peer = self.handshakes[id].stream.as_ref().map_or(&[][..], |stream| &stream.peer_ports);
        let failures = self.paths.failures(&own, peer, resources.net.now());
        let causes: Vec<_> = failures.map(|(path, why)| format!("{}: {why}", describe(resources, &path))).collect();
        if !causes.is_empty() {
            return format!("{}; check the cables and routes, HAWSER_DEVICE and HAWSER_GID_INDEX", causes.join("; "));
        }
        let list = |ports: &[PortInfo]| {
            ports.iter().map(|port| format!("{} at {}", port.kind_name(), port.ip())).collect::<Vec<_>>().join(" and ")
        };
        format!("this host has {}, and the peer has {}", list(&own), list(peer))
    }
}

fn describe(resources: &Resources, path: &PortPair) -> String {
    format!("{} to {}", resources.devices.port_id(path.own), path.peer_port.ip())
}

/// The responder's side.
impl SocketDriver {
    /// The answer to the latest request, which the consumer has accepted for `ep`.
    ///
    /// It fails only for want of a queue pair, and only if the requester can have no other link.
    pub(super) fn answer(
        &mut self,
        resources: &mut Resources,
        id: HandshakeId,
        ep: LocalEp,
        private_data: &[u8],
    ) -> Result<Greeting, Error> {
        let may_use_tcp = self.links.contains(&LinkKind::Tcp) && ep.datagram_qp.is_none();
        let (responder, stream) = self.responder(id)?;
        let Some(stream) = stream.filter(|stream| stream.link == LinkKind::Verbs || ep.datagram_qp.is_some()) else {
            return Ok(responder.accept(QpInfo::default(), private_data));
        };
        let peer = stream.received.qp;
        let mut qp = match PendingQp::new(resources, ep, peer.port.into()) {
            Ok(qp) => qp,
            Err(error) if !may_use_tcp && responder.is_deciding() => return Err(error),
            Err(error) => return Ok(responder.decline_path(&error.to_string(), private_data)),
        };
        if let Err(error) = qp.connect(resources, &peer) {
            return Ok(responder.decline_path(&error.to_string(), private_data));
        }
        let accept = responder.accept(qp.info(resources), private_data);
        stream.qp = Some(qp);
        Ok(accept)
    }

    /// The requester has given up the last path, and asks for another or for tcp.
    pub(super) fn answer_again(&mut self, resources: &mut Resources, id: HandshakeId, private_data: &[u8]) {
        let handshake = &mut self.handshakes[id];
        // The peer has answered a reject as if it were an accept.
        let (Some(ep), Some(stream)) = (handshake.ep, &mut handshake.stream) else {
            return drop(self.handshakes.remove(id));
        };
        stream.qp = None;
        stream.adopt_requested_link(&self.links);
        if let Ok(answer) = self.answer(resources, id, ep, private_data) {
            self.send(resources, id, &answer);
        }
    }
}
