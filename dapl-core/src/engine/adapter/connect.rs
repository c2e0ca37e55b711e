//! Listening, connecting and accepting. The connection managers do the work, and this applies what they report.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::Adapter;
use super::endpoint::{ConnState, Endpoint};
use crate::cm::{ConnectRequest, LocalEp, Managers, Rejection, Report, ServicePoint};
use crate::link::Resources;
use crate::types::{ConnectionEvent, CrId, EpId, Error, IaAddress, LinkKind, Path, PspId, Secret, Target};

/// The longest reason that every manager can carry.
const MAX_REASON: usize = 128;

impl Adapter {
    /// Listens on every link, at `qualifier` or a free one, which it returns. On tcp the qualifier is the port.
    ///
    /// Only a requester with the same `secret` is heard. Its [`Event::Request`](crate::engine::Event::Request) carries
    /// `context`.
    pub fn listen(
        &mut self,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        context: u64,
    ) -> Result<(PspId, u16), Error> {
        let ips: Vec<_> = self.address().listening_ips().collect();
        let point = ServicePoint { context, secret, ips: &ips, exclusive: false };
        self.with_managers(|managers, resources| managers.listen(resources, point, qualifier))
    }

    /// As [`listen`](Self::listen), but at `ip` alone if there is one. Whatever their links and IP addresses, no two
    /// such service points on a host have the same qualifier.
    pub fn listen_at(
        &mut self,
        ip: Option<IpAddr>,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        context: u64,
    ) -> Result<(PspId, u16), Error> {
        let ips = ip.map_or_else(|| self.address().listening_ips().collect(), |ip| vec![ip]);
        let point = ServicePoint { context, secret, ips: &ips, exclusive: true };
        self.with_managers(|managers, resources| managers.listen(resources, point, qualifier))
    }

    /// Stops listening. Requests that the handler has been given can still be answered.
    pub fn unlisten(&mut self, psp: PspId) {
        self.with_managers(|managers, resources| managers.unlisten(resources, psp));
    }

    /// Asks `target` for a connection, over the best link that reaches it. One connection event follows.
    ///
    /// Without a `timeout` it waits for as long as the listener's process lives, or under `ucm` answers.
    pub fn connect(
        &mut self,
        ep: EpId,
        target: Target,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.start_connecting(ep, target, None, private_data, timeout)
    }

    /// As [`connect`](Self::connect), but it tries one path, once, and gives up within about a second if that is silent
    /// from the start.
    ///
    /// It ends with `NonPeerRejected` only if the answer surely came from the peer's host.
    pub fn connect_along(
        &mut self,
        ep: EpId,
        target: Target,
        path: Path,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.start_connecting(ep, target, Some(path), private_data, timeout)
    }

    fn start_connecting(
        &mut self,
        ep: EpId,
        target: Target,
        along: Option<Path>,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        let expiry = timeout.and_then(|timeout| self.now().checked_add(timeout));
        let request =
            ConnectRequest { ep: self.local_ep(ep)?, target, private_data: private_data.into(), expiry, along };
        match self.managers.connect(&mut self.resources, request)? {
            Ok(()) => self.endpoints[ep].state = ConnState::Requesting,
            Err(why) => self.fail_to_connect(ep, ConnectionEvent::Unreachable(why)),
        }
        self.apply_reports();
        Ok(())
    }

    /// Accepts a request on an unconnected endpoint. One connection event follows. On an error nothing has changed.
    pub fn accept(&mut self, cr: CrId, ep: EpId, private_data: &[u8]) -> Result<(), Error> {
        let local = self.local_ep(ep)?;
        self.managers.accept(&mut self.resources, cr, local, private_data)?;
        self.endpoints[ep].state = ConnState::Accepting;
        self.apply_reports();
        Ok(())
    }

    /// Rejects a request: the requester gets `PeerRejected`. On an error nothing has changed.
    pub fn reject(&mut self, cr: CrId, private_data: &[u8]) -> Result<(), Error> {
        self.with_managers(|managers, resources| managers.reject(resources, cr, Rejection::ByConsumer(private_data)))
    }

    /// Turns away a request that the consumer never saw: the requester gets `NonPeerRejected`, with the start of `why`.
    pub fn refuse(&mut self, cr: CrId, why: &str) {
        let rejection = Rejection::ByProvider(&why[..why.floor_char_boundary(MAX_REASON)]);
        // It fails only for a request that is answered already.
        let _ = self.with_managers(|managers, resources| managers.reject(resources, cr, rejection));
    }

    /// The most private data that a request to `target` can carry. An accept can carry at least 128 bytes.
    pub fn request_room(&self, target: &Target) -> usize {
        self.managers.request_room(target)
    }

    /// Whether a [`connect`](Self::connect) to `target` had better wait, because queue pairs are short. If so, an
    /// [`Event::Shortage`](crate::engine::Event::Shortage) asks for room. It is false again once waiting has proved
    /// useless.
    pub fn should_delay_connect(&mut self, target: &Target) -> bool {
        self.managers.should_delay_connect(&mut self.resources, target)
    }

    /// The same for an [`accept`](Self::accept).
    pub fn should_delay_accept(&mut self, cr: CrId) -> bool {
        self.managers.should_delay_accept(&mut self.resources, cr)
    }

    /// Whether an unanswered request is a datagram endpoint's.
    pub fn asks_for_datagrams(&self, cr: CrId) -> Option<bool> {
        self.managers.request(cr).map(|request| request.is_datagram)
    }

    /// Where an unanswered request comes from, unless that is over shm.
    pub fn requester(&self, cr: CrId) -> Option<SocketAddr> {
        let from = self.managers.request(cr)?.from?;
        Some(SocketAddr::new(from.ip().to_canonical(), from.port()))
    }

    /// Whether an endpoint is connecting over a socket that no kernel has taken, as one would for a stopped process.
    pub fn awaits_host(&self, ep: EpId) -> bool {
        self.managers.awaits_host(ep)
    }

    /// How many connections are being made over sockets, in either direction.
    pub fn handshakes(&self) -> usize {
        self.managers.socket_handshakes()
    }

    /// How many entries `ucm` holds for connections, past ones in time-wait too.
    #[cfg(feature = "sim")]
    pub fn ucm_entries(&self) -> usize {
        self.managers.verbs_manager_entries()
    }

    /// Why `link` is the one that this adapter uses for the adapter at `peer`, if that is known.
    pub fn explain_link(&self, link: LinkKind, peer: Option<&IaAddress>) -> String {
        let links = self.open_links();
        match peer.and_then(|peer| self.managers.link_to(peer)) {
            _ if link == LinkKind::Shm => "it is on this host".into(),
            _ if links[0] == link => format!("HAWSER_LINKS here is {}", LinkKind::list(links.iter().copied())),
            Some(best) if best == link => "it is on another host, or allows no better link".into(),
            Some(best) => format!("{best} failed, or the peer prefers {link}"),
            None => "the peer chose it".into(),
        }
    }

    /// Reads what has come for connections that are being made. True if there are events to deliver.
    pub(crate) fn catch_up_on_handshakes(&mut self) -> bool {
        self.with_managers(Managers::poll);
        !self.resources.events.is_empty()
    }

    /// Makes a call on the connection managers, and applies what they report.
    pub(super) fn with_managers<T>(&mut self, call: impl FnOnce(&mut Managers, &mut Resources) -> T) -> T {
        let result = call(&mut self.managers, &mut self.resources);
        self.apply_reports();
        result
    }

    fn apply_reports(&mut self) {
        while let Some((ep, report)) = self.managers.next_report(&mut self.resources) {
            match report {
                Report::Connected(connected) => self.open_connection(ep, *connected),
                Report::Resolved { peer, private_data } => self.finish_proxy(ep, &peer, private_data),
                Report::Failed(event) => self.fail_to_connect(ep, event),
                Report::Ended(end) => self.sever(ep, end),
            }
        }
    }

    /// Describes an endpoint to the managers, if it is free to connect.
    fn local_ep(&self, ep: EpId) -> Result<LocalEp, Error> {
        self.check_unconnected(ep)?;
        let Endpoint { zone, reads, trusts_peer, .. } = self.endpoints[ep];
        Ok(LocalEp { id: ep, zone, reads, trusts_peer, datagram_qp: self.proxied_qp(ep) })
    }
}
