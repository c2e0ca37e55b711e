//! Picks the manager for each connection, and falls back on a slower link when verbs reaches no listener.

use std::cell::OnceCell;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use slotmap::{SecondaryMap, SlotMap};

use super::driver::{ConnectRequest, Driver, Notice, RequestInfo, stale_request};
use super::networks::{grade_routes, take_turn};
use super::shortage::QpShortage;
use super::slower_link::SlowerLinkWarnings;
use super::{LocalEp, Rejection, Report, ServicePoint, scm, ucm};
use crate::link::Resources;
use crate::link::verbs::CmQp;
use crate::os::interfaces::local_networks;
use crate::settings::Settings;
use crate::types::{
    ConnId, ConnectionEvent, CrId, EpId, Error, Event, GradedPath, HandshakeId, IaAddress, LinkKind, MAX_PRIVATE_DATA,
    Manager, Network, Path, PortInfo, PspId, Purpose, Route, Target,
};

/// How often to ask the kernel for a port, in search of one that is free on every link.
const PORT_TRIES: usize = 64;
/// How long `cma` and `ucm` try one path. No kernel tells them whether it is silent or the listener is stopped.
const DATAGRAM_PATIENCE: Duration = Duration::from_secs(2);

/// All the connection managers of one adapter.
///
/// After any call that takes `resources`, take [`next_report`](Self::next_report) until it is empty.
pub(crate) struct Managers {
    address: IaAddress,
    /// Best first.
    links: Vec<LinkKind>,
    scm: scm::SocketDriver,
    verbs: Option<VerbsManager>,
    /// Under `ucm`, whether to use `scm` for a peer that is known only by its IP address, as DAT programs know theirs.
    scm_as_backup: bool,
    /// The context of each.
    service_points: SlotMap<PspId, u64>,
    /// `HAWSER_PORTS`.
    ports: Option<RangeInclusive<u16>>,
    /// The endpoints that are connecting or connected.
    connections: SecondaryMap<EpId, Connection>,
    qp_shortage: QpShortage,
    /// Why this host's RDMA card cannot be used, until the first connection over tcp has said so.
    pub verbs_fault: Option<String>,
    warnings: SlowerLinkWarnings,
    /// `HAWSER_INTERFACE`.
    interfaces: Option<String>,
    /// Found when a peer first has several addresses.
    networks: OnceCell<Vec<Network>>,
    /// Counts the choices among equal networks. It starts from the core, on which a host's ranks differ.
    turn: usize,
    /// Cached, since every pass of the engine asks.
    is_handshaking: bool,
}

/// `rdmacm` or `ucm`, which takes the verbs link over from `scm`.
pub(crate) struct VerbsManager(Box<dyn Driver>);

struct Connection {
    manager: Manager,
    id: ConnId,
    fallback: Option<Box<Fallback>>,
    /// The peer's host, and why verbs is not being tried though both sides have it.
    lost_verbs: Option<Box<(IpAddr, String)>>,
}

/// What to try if the verbs manager reaches no listener.
struct Fallback {
    request: ConnectRequest,
    routes: Vec<Route>,
}

impl VerbsManager {
    /// Opens the one that `settings` asks for, on the adapter's RDMA device.
    pub fn open(resources: &mut Resources, settings: &Settings) -> Result<Option<Self>, Error> {
        let driver: Box<dyn Driver> = match settings.manager {
            #[cfg(feature = "verbs")]
            Manager::Cma => Box::new(super::rdmacm::RdmacmDriver::open(resources, settings)?),
            Manager::Ucm => {
                let (qp, seed) = (CmQp::open(resources)?, resources.net.secret()?);
                Box::new(ucm::DatagramDriver::new(qp, seed, settings.manager_retries))
            }
            _ => return Ok(None),
        };
        Ok(Some(Self(driver)))
    }

    /// `ucm`, if the node's network uses it.
    #[cfg(feature = "sim")]
    pub fn simulated(node: &crate::sim::Node) -> Option<Self> {
        node.ucm().map(|(qp, seed, retries)| Self(Box::new(ucm::DatagramDriver::new(qp, seed, retries))))
    }
}

impl Managers {
    pub fn new(mut address: IaAddress, links: Vec<LinkKind>, verbs: Option<VerbsManager>, settings: &Settings) -> Self {
        if let Some(VerbsManager(driver)) = &verbs {
            driver.advertise(&mut address);
        }
        let scm_as_backup = address.ud_address().is_some() && settings.serves_dat_programs;
        let by_scm = |link: &LinkKind| scm_as_backup || address.manager_of(*link) == Manager::Scm;
        let scm_links = links.iter().copied().filter(by_scm).collect();
        Self {
            scm: scm::SocketDriver::new(scm_links, address.in_folder(), settings.host_timeout),
            address,
            links,
            verbs,
            scm_as_backup,
            service_points: SlotMap::default(),
            ports: settings.ports.clone(),
            connections: SecondaryMap::default(),
            qp_shortage: QpShortage::default(),
            verbs_fault: None,
            warnings: SlowerLinkWarnings::default(),
            interfaces: settings.interface.clone(),
            networks: OnceCell::new(),
            turn: rustix::thread::sched_getcpu(),
            is_handshaking: false,
        }
    }

    pub fn address(&self) -> &IaAddress {
        &self.address
    }

    /// The links that are open, best first.
    pub fn links(&self) -> &[LinkKind] {
        &self.links
    }

    /// The best link to `peer`, if any reaches it.
    pub fn link_to(&self, peer: &IaAddress) -> Option<LinkKind> {
        self.address.routes_to(peer, &self.links).ok().map(|routes| routes[0].link)
    }

    fn driver(&self, manager: Manager) -> &dyn Driver {
        match &self.verbs {
            Some(VerbsManager(driver)) if manager != Manager::Scm => &**driver,
            _ => &self.scm,
        }
    }

    fn driver_mut(&mut self, manager: Manager) -> &mut dyn Driver {
        match &mut self.verbs {
            Some(VerbsManager(driver)) if manager != Manager::Scm => &mut **driver,
            _ => &mut self.scm,
        }
    }

    fn drivers(&mut self) -> impl Iterator<Item = &mut (dyn Driver + 'static)> {
        let verbs = self.verbs.as_mut().map(|VerbsManager(driver)| &mut **driver);
        [&mut self.scm as &mut dyn Driver].into_iter().chain(verbs)
    }
}

/// Service points and their requests.
impl Managers {
    /// Listens on every link, at `qualifier` or a free one, which it returns.
    pub fn listen(
        &mut self,
        resources: &mut Resources,
        point: ServicePoint,
        qualifier: Option<u16>,
    ) -> Result<(PspId, u16), Error> {
        let candidates = match (qualifier, self.ports.clone()) {
            (Some(0), _) => return Err(Error::InvalidParameter("a connection qualifier is from 1 to 65535".into())),
            (Some(qualifier), _) => vec![qualifier],
            (None, None) => vec![0; PORT_TRIES],
            (None, Some(ports)) => {
                // Ranks that start together should not all try the same ports in the same order.
                let mut ports: Vec<_> = ports.collect();
                let start = resources.net.secret()?.fingerprint().checked_rem(ports.len() as u128).unwrap_or(0);
                ports.rotate_left(start as usize);
                ports
            }
        };
        for candidate in candidates {
            let psp = self.service_points.insert(point.context);
            let bound = self.drivers().try_fold(candidate, |at, driver| driver.listen(resources, psp, point, at));
            match bound.inspect_err(|_| self.unlisten(resources, psp)) {
                Ok(qualifier) => return Ok((psp, qualifier)),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(Error::system("listen for connections")(error)),
            }
        }
        if let Some(qualifier) = qualifier {
            return Err(Error::QualifierInUse(qualifier));
        }
        let setting = if self.ports.is_some() { "HAWSER_PORTS" } else { "net.ipv4.ip_local_port_range" };
        let exhausted = io::Error::other(format!("every port of {setting} is in use; widen it"));
        Err(Error::system("listen for connections")(exhausted))
    }

    /// Stops listening, and turns away the requests that the handler has not yet seen.
    pub fn unlisten(&mut self, resources: &mut Resources, psp: PspId) {
        self.service_points.remove(psp);
        self.drivers().for_each(|driver| driver.unlisten(psp));
        let mut unseen = Vec::new();
        resources.events.retain(|event| match *event {
            Event::Request { cr, .. } if self.request(cr).is_some_and(|request| request.psp == psp) => {
                unseen.push(cr);
                false
            }
            _ => true,
        });
        for CrId { manager, id } in unseen {
            // A requester that cannot be told gives up by itself.
            let _ = self.driver_mut(manager).release(resources, id);
        }
    }

    /// Describes a request, unless it has been answered.
    pub fn request(&self, cr: CrId) -> Option<RequestInfo> {
        self.driver(cr.manager).request(cr.id)
    }

    pub fn accept(
        &mut self,
        resources: &mut Resources,
        cr: CrId,
        ep: LocalEp,
        private_data: &[u8],
    ) -> Result<(), Error> {
        check_private_data(private_data)?;
        if self.request(cr).ok_or_else(stale_request)?.is_datagram != ep.datagram_qp.is_some() {
            let why = "a datagram endpoint's request takes a datagram endpoint, and any other a reliable one";
            return Err(Error::InvalidParameter(why.into()));
        }
        self.driver_mut(cr.manager).accept(resources, cr.id, ep, private_data)?;
        self.connections.insert(ep.id, Connection { manager: cr.manager, id: cr.id, fallback: None, lost_verbs: None });
        Ok(())
    }

    pub fn reject(&mut self, resources: &mut Resources, cr: CrId, rejection: Rejection<'_>) -> Result<(), Error> {
        if let Rejection::ByConsumer(private_data) = rejection {
            check_private_data(private_data)?;
        }
        self.driver_mut(cr.manager).reject(resources, cr.id, rejection)
    }

    pub fn should_delay_accept(&mut self, resources: &mut Resources, cr: CrId) -> bool {
        self.request(cr).is_some_and(|request| request.needs_qp)
            && self.qp_shortage.should_wait(resources, Purpose::Accept)
    }
}

/// Connections.
impl Managers {
    /// The most private data that a request to `target` can carry.
    pub fn request_room(&self, target: &Target) -> usize {
        let manager = self.link_to(&target.address).map_or(Manager::Scm, |link| self.address.manager_of(link));
        self.driver(manager).request_room(target.secret.is_some())
    }

    pub fn should_delay_connect(&mut self, resources: &mut Resources, target: &Target) -> bool {
        let needs_qp = |link| link == LinkKind::Verbs || self.address.manager_of(link) == Manager::Ucm;
        self.link_to(&target.address).is_some_and(needs_qp) && self.qp_shortage.should_wait(resources, Purpose::Dial)
    }

    /// Starts to connect over the best link. The inner error says why no link reaches `target`.
    pub fn connect(&mut self, resources: &mut Resources, request: ConnectRequest) -> Result<Result<(), String>, Error> {
        check_private_data(&request.private_data)?;
        if let Some(path) = request.along {
            return self.connect_along(resources, request, path);
        }
        let ep = request.ep;
        let usable = |link: &LinkKind| *link == LinkKind::Verbs || ep.datagram_qp.is_none();
        let links: Vec<_> = self.links.iter().copied().filter(usable).collect();
        let peer = request.target.address.clone();
        if let Some(ip) = peer.ips().next().filter(|_| self.scm_as_backup && peer.ud_address().is_none()) {
            let routes = links.into_iter().map(|link| Route { link, ip, folder: None }).collect();
            return self.start(resources, Manager::Scm, request, routes, Vec::new()).map(Ok);
        }
        let mut routes = match self.address.routes_to(&peer, &links) {
            Ok(routes) => routes,
            Err(why) => return Ok(Err(why)),
        };
        self.spread(&mut routes);
        let manager = self.address.manager_of(routes[0].link);
        let host = routes[0].ip;
        let is_mismatched = routes[0].link == LinkKind::Tcp
            && links.iter().take_while(|link| **link != LinkKind::Tcp).any(|link| *link == LinkKind::Verbs)
            && self.address.differs_in_manager(&peer);
        let (by_scm, by_verbs_manager) =
            routes.into_iter().partition(|route| self.address.manager_of(route.link) == Manager::Scm);
        match manager {
            Manager::Scm => self.start(resources, manager, request, by_scm, Vec::new())?,
            _ => self.start(resources, manager, request, by_verbs_manager, by_scm)?,
        }
        if is_mismatched {
            let cause = format!("HAWSER_CM is {} there and {} here", peer.manager(), self.address.manager());
            self.connections[ep.id].lost_verbs = Some(Box::new((host, cause)));
        }
        Ok(Ok(()))
    }

    fn connect_along(
        &mut self,
        resources: &mut Resources,
        mut request: ConnectRequest,
        path: Path,
    ) -> Result<Result<(), String>, Error> {
        let mut routes = self.routes_over(path.link, &request.target.address);
        routes.retain(|route| path.link == LinkKind::Verbs || route.ip == path.peer);
        if routes.is_empty() {
            return Ok(Err("its address does not name that path".into()));
        }
        let manager = self.address.manager_of(path.link);
        if manager != Manager::Scm {
            request.expiry = request.expiry.into_iter().chain([resources.net.now() + DATAGRAM_PATIENCE]).min();
        }
        self.start(resources, manager, request, routes, Vec::new()).map(Ok)
    }

    fn start(
        &mut self,
        resources: &mut Resources,
        manager: Manager,
        request: ConnectRequest,
        routes: Vec<Route>,
        slower: Vec<Route>,
    ) -> Result<(), Error> {
        let (ep, id) = (request.ep.id, self.driver_mut(manager).connect(resources, &request, routes)?);
        let fallback = (!slower.is_empty()).then(|| Box::new(Fallback { request, routes: slower }));
        self.connections.insert(ep, Connection { manager, id, fallback, lost_verbs: None });
        Ok(())
    }

    /// Tries the endpoint's slower links, or returns the event that it fails with.
    fn fall_back(&mut self, resources: &mut Resources, ep: EpId, event: ConnectionEvent) -> Option<ConnectionEvent> {
        let Some(fallback) = self.connections.remove(ep).and_then(|connection| connection.fallback) else {
            return Some(event);
        };
        let host = fallback.routes[0].ip;
        if let Err(error) = self.start(resources, Manager::Scm, fallback.request, fallback.routes, Vec::new()) {
            return Some(ConnectionEvent::Unreachable(error.to_string()));
        }
        if let ConnectionEvent::Unreachable(why) | ConnectionEvent::NonPeerRejected(why) = event {
            self.connections[ep].lost_verbs = Some(Box::new((host, format!("verbs failed: {why}"))));
        }
        None
    }

    /// The endpoint has a connection. Only now is a slower link worth a warning: the peer might just have been dead.
    fn note_connected(&mut self, ep: EpId, link: LinkKind) {
        if let Some((host, cause)) = self.connections.get_mut(ep).and_then(|its| its.lost_verbs.take()).as_deref() {
            self.warnings.warn(*host, link, cause);
        }
        if let Some(fault) = self.verbs_fault.take_if(|_| link == LinkKind::Tcp) {
            tracing::warn!("this host has an RDMA card but uses tcp, which is slower, since {fault}");
        }
    }

    /// Abandons the endpoint's handshake, or tells the peer that its connection has ended. It waits for nothing.
    /// An error says that the peer could not be told.
    pub fn release(&mut self, resources: &mut Resources, ep: EpId) -> Result<(), Error> {
        let Some(Connection { manager, id, .. }) = self.connections.remove(ep) else { return Ok(()) };
        self.driver_mut(manager).release(resources, id)
    }

    pub fn close(&mut self, resources: &mut Resources) {
        self.drivers().for_each(|driver| driver.close(resources));
    }
}

/// Paths.
impl Managers {
    /// The paths to `peer`, best first. It has named `peer_ports`, and a connection to it has `taken` one path.
    pub fn paths_to(
        &self,
        resources: &Resources,
        peer: &IaAddress,
        peer_ports: &[PortInfo],
        taken: Option<Path>,
    ) -> Vec<GradedPath> {
        let mut paths = Vec::new();
        for (place, &link) in self.links.iter().enumerate().filter(|(_, link)| **link != LinkKind::Shm) {
            let routes = self.routes_over(link, peer);
            match link {
                LinkKind::Verbs => {
                    let taken = taken.filter(|path| path.link == link);
                    paths.extend(scm::grade_port_pairs(&resources.devices.ports(), peer_ports, taken, place));
                }
                _ if routes.len() < 2 => paths.extend(grade_routes(&routes, &[], place)),
                _ => paths.extend(grade_routes(&routes, self.networks(), place)),
            }
        }
        paths.sort_by_key(|path| path.grade);
        paths
    }

    /// It leaves out an address of both hosts, which would lead back here, if there is another.
    fn routes_over(&self, link: LinkKind, peer: &IaAddress) -> Vec<Route> {
        let mut routes = self.address.routes_to(peer, &[link]).unwrap_or_default();
        let leads_away = |route: &Route| self.address.ips().all(|own| own != route.ip);
        if routes.iter().any(leads_away) {
            routes.retain(leads_away);
        }
        routes
    }

    /// On verbs the ranking of the ports spreads a host's ranks, and the route only carries the handshake.
    fn spread(&mut self, routes: &mut [Route]) {
        for same_link in routes.chunk_by_mut(|a, b| a.link == b.link) {
            if same_link.len() > 1 && same_link[0].link != LinkKind::Verbs {
                take_turn(same_link, self.networks(), self.turn);
                self.turn += 1;
            }
        }
    }

    fn networks(&self) -> &[Network] {
        self.networks.get_or_init(|| local_networks(self.interfaces.as_deref()))
    }

    #[cfg(feature = "sim")]
    pub fn simulate_networks(&mut self, node: &crate::sim::Node) {
        self.networks = node.networks().into();
        self.turn = node.number();
    }
}

/// Progress.
impl Managers {
    /// A listener's socket is ready.
    pub fn serve_listener(&mut self, resources: &mut Resources, psp: PspId) {
        self.scm.serve_listener(resources, psp);
    }

    /// A handshake's socket is ready.
    pub fn serve_handshake(&mut self, resources: &mut Resources, id: HandshakeId, writable: bool) {
        self.scm.serve_socket(resources, id, writable);
    }

    /// A probe has completed on the queue pair with this device and number, whose connection is not yet open.
    pub fn probed(&mut self, resources: &mut Resources, ep: EpId, qp: (usize, u32), outcome: Result<(), String>) {
        // The other managers' own messages have taken the path already.
        if let Some(&Connection { manager: Manager::Scm, id, .. }) = self.connections.get(ep) {
            self.scm.probed(resources, id.key(), qp, outcome);
        }
    }

    /// The verbs manager's descriptor is ready.
    pub fn serve_verbs_manager(&mut self, resources: &mut Resources) {
        if let Some(VerbsManager(driver)) = &mut self.verbs {
            driver.poll(resources);
        }
    }

    /// Reads whatever has arrived for any handshake.
    pub fn poll(&mut self, resources: &mut Resources) {
        self.drivers().for_each(|driver| driver.poll(resources));
    }

    #[inline(always)]
    pub fn is_handshaking(&self) -> bool {
        self.is_handshaking
    }

    pub fn awaits_host(&self, ep: EpId) -> bool {
        self.scm.awaits_host(ep)
    }

    pub fn socket_handshakes(&self) -> usize {
        self.scm.handshakes()
    }

    #[cfg(feature = "sim")]
    pub fn verbs_manager_entries(&self) -> usize {
        self.verbs.as_ref().map_or(0, |VerbsManager(driver)| driver.entries())
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Option<Duration> {
        let verbs = self.verbs.as_ref().and_then(|VerbsManager(driver)| driver.deadline());
        self.scm.deadline().into_iter().chain(verbs).min()
    }

    pub fn expire(&mut self, resources: &mut Resources, now: Duration) {
        self.drivers().for_each(|driver| driver.expire(resources, now));
    }

    /// The next thing that happened to an endpoint. Connection requests go straight to the adapter's events.
    pub fn next_report(&mut self, resources: &mut Resources) -> Option<(EpId, Report)> {
        while let Some((manager, notice)) = self.next_notice() {
            match notice {
                Notice::Request { id, psp, private_data } => {
                    let (context, cr) = (self.service_points[psp], CrId { manager, id });
                    resources.events.push_back(Event::Request { context, cr, private_data });
                }
                Notice::NotReached(ep, event) => {
                    if let Some(event) = self.fall_back(resources, ep, event) {
                        return Some((ep, Report::Failed(event)));
                    }
                }
                Notice::Report(ep, report) => {
                    if matches!(report, Report::Failed(_) | Report::Resolved { .. }) {
                        self.connections.remove(ep);
                    } else if let Some(connection) = self.connections.get_mut(ep) {
                        connection.fallback = None;
                    }
                    if let Report::Connected(connected) = &report {
                        self.note_connected(ep, connected.link);
                    }
                    return Some((ep, report));
                }
            }
        }
        let is_handshaking = self.drivers().any(|driver| driver.is_handshaking());
        self.is_handshaking = is_handshaking;
        None
    }

    fn next_notice(&mut self) -> Option<(Manager, Notice)> {
        if let Some(notice) = self.scm.next_notice() {
            return Some((Manager::Scm, notice));
        }
        let notice = self.verbs.as_mut()?.0.next_notice()?;
        Some((self.address.manager(), notice))
    }
}

fn check_private_data(private_data: &[u8]) -> Result<(), Error> {
    match private_data.len() {
        ..=MAX_PRIVATE_DATA => Ok(()),
        len => Err(Error::InvalidParameter(format!("{len} bytes of private data; at most {MAX_PRIVATE_DATA} fit"))),
    }
}
