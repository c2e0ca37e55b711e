//! The adapter: endpoints, service points, and the polling of their links.

#[cfg(feature = "verbs")]
mod cma;
#[cfg(feature = "verbs")]
mod datagram;
mod endpoint;
mod handshake;
mod inquiry;
mod listen;
mod manager;
mod pass;
mod rings;
mod sharing;
mod shortage;
mod silence;
mod sockets;
mod transfer;
mod ucm;
#[cfg(feature = "verbs")]
mod verbs;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::IpAddr;
use std::time::Duration;

use endpoint::Endpoint;
use handshake::Handshake;
pub use listen::MAX_UNPROVEN;
use listen::{Reception, ServicePoint};
use rings::Rings;
use shortage::Shortage;
use silence::Silence;
use slotmap::SlotMap;
use sockets::Sockets;
pub use transfer::Sent;
use ucm::Ucm;

use crate::link::shm::Pool;
use crate::link::{End, Resources};
use crate::os::{Net, Os};
use crate::settings::Settings;
#[cfg(feature = "verbs")]
use crate::types::PeerId;
use crate::types::{CrId, EpId, Error, HandshakeId, IaAddress, LinkKind, PspId, Secret, Target};

/// An interface adapter, as whoever holds its [`Engine`](crate::engine::Engine) sees it.
///
/// No call blocks. The events that a call raises reach the handler in the next pass.
pub struct Adapter {
    address: IaAddress,
    links: Vec<LinkKind>,
    endpoints: SlotMap<EpId, Endpoint>,
    service_points: SlotMap<PspId, ServicePoint>,
    handshakes: SlotMap<HandshakeId, Handshake>,
    reception: Reception,
    shortage: Shortage,
    silence: Silence,
    /// The address that last served after a peer's better ones had failed.
    detour: Option<IpAddr>,
    ucm: Option<Box<Ucm>>,
    /// Under `ucm`, whether a peer that is known by its IP address alone is met over a socket.
    meets_by_socket: bool,
    /// The endpoints to flush.
    backlogged: Vec<EpId>,
    rings: Rings,
    sockets: Sockets,
    alarms: BinaryHeap<Reverse<(Duration, Alarm)>>,
    /// Connections to end once what has arrived on them is delivered.
    severed: Vec<(EpId, End)>,
    /// Whether an `Alarm::Probe` is set.
    #[cfg(feature = "verbs")]
    probing: bool,
    #[cfg(feature = "verbs")]
    cma: Option<Box<cma::Cma>>,
    #[cfg(feature = "verbs")]
    peers: datagram::Peers,
    resources: Resources,
}

/// Something to do at a certain time. Its object may be gone by then, or no longer care.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Handshake(HandshakeId),
    ResumeListening(PspId),
    Silence,
    /// Only brings a thorough pass about.
    Look,
    Ucm,
    #[cfg(feature = "verbs")]
    Probe,
    #[cfg(feature = "verbs")]
    Cma(crate::types::CallId),
    Handler,
}

impl Adapter {
    pub(crate) fn open(settings: &Settings) -> Result<Self, Error> {
        let mut adapter = Self::new(IaAddress::NOWHERE, Vec::new(), Resources::new(Net::Os(Os::new(settings)?)));
        (adapter.reception.ports, adapter.silence.limit) = (settings.ports.clone(), settings.host_timeout);
        let mut refusal = Error::InvalidParameter("no link is allowed".into());
        for &link in &settings.links {
            match adapter.start_link(link, settings) {
                Ok(()) => adapter.links.push(link),
                // Most hosts have no RDMA device, which is nothing to warn of.
                Err(error @ Error::LinkUnavailable(_)) if !settings.verbs.is_chosen() => {
                    tracing::debug!("the {link} link is off: {error}");
                    refusal = error;
                }
                Err(error @ Error::LinkUnavailable(_)) => return Err(error),
                Err(error) => {
                    tracing::warn!("the {link} link is off: {error}");
                    refusal = error;
                }
            }
        }
        if adapter.links.is_empty() {
            return Err(refusal);
        }
        adapter.address = crate::os::local_address(&adapter.links, settings)?;
        #[cfg(feature = "verbs")]
        if let Some(cma) = &adapter.cma {
            adapter.address.put_first(cma.ip());
        }
        #[cfg(feature = "verbs")]
        if settings.manager == crate::types::Manager::Ucm && adapter.resources.device.is_some() {
            adapter.open_mailbox(settings)?;
        }
        Ok(adapter)
    }

    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    fn start_link(&mut self, link: LinkKind, settings: &Settings) -> Result<(), Error> {
        match link {
            LinkKind::Shm => self.resources.pool = Some(Pool::new()?),
            #[cfg(feature = "verbs")]
            LinkKind::Verbs => {
                let device = verbs::open_device(&mut self.resources.net, settings)?;
                if settings.manager == crate::types::Manager::Cma {
                    self.cma = Some(cma::Cma::open(&mut self.resources.net, &device.port, settings)?);
                }
                self.resources.device = Some(device);
            }
            LinkKind::Tcp => {}
            #[cfg(feature = "sim")]
            LinkKind::Sim => return Err(Error::InvalidParameter("sim is no real link".into())),
        }
        Ok(())
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulated(network: &crate::sim::Network) -> Self {
        let (node, address) = crate::sim::Node::join(network);
        let ucm = node.ucm();
        let mut adapter = Self::new(address, vec![LinkKind::Sim], Resources::new(Net::Sim(node)));
        if let Some((mailbox, seed, retries)) = ucm {
            adapter.start_ucm(ucm::Mailbox::Sim(mailbox), seed, retries);
        }
        adapter
    }

    fn new(address: IaAddress, links: Vec<LinkKind>, resources: Resources) -> Self {
        Self {
            address,
            links,
            endpoints: SlotMap::default(),
            service_points: SlotMap::default(),
            handshakes: SlotMap::default(),
            reception: Reception::default(),
            shortage: Shortage::default(),
            silence: Silence::default(),
            detour: None,
            ucm: None,
            meets_by_socket: false,
            backlogged: Vec::new(),
            rings: Rings::default(),
            sockets: Sockets::default(),
            alarms: BinaryHeap::new(),
            severed: Vec::new(),
            #[cfg(feature = "verbs")]
            probing: false,
            #[cfg(feature = "verbs")]
            cma: None,
            #[cfg(feature = "verbs")]
            peers: datagram::Peers::default(),
            resources,
        }
    }

    /// Where peers reach it.
    pub fn address(&self) -> &IaAddress {
        &self.address
    }

    /// The time since it was opened, or a simulation's.
    pub fn now(&self) -> Duration {
        self.resources.net.now()
    }

    /// A random secret, which in a simulation follows from the seed.
    pub fn new_secret(&self) -> Result<Secret, Error> {
        self.resources.net.secret()
    }

    /// Asks for an [`Event::Timer`](crate::engine::Event::Timer) once [`now`](Self::now) reaches `time`.
    pub fn wake_at(&mut self, time: Duration) {
        self.set_alarm(time, Alarm::Handler);
    }

    fn set_alarm(&mut self, time: Duration, alarm: Alarm) {
        self.resources.net.expect_pass_at(time);
        self.alarms.push(Reverse((time, alarm)));
    }
}

fn check_private_data(private_data: &[u8]) -> Result<(), Error> {
    match private_data.len() {
        ..=crate::types::MAX_PRIVATE_DATA => Ok(()),
        len => Err(Error::InvalidParameter(format!(
            "{len} bytes of private data; at most {} fit",
            crate::types::MAX_PRIVATE_DATA
        ))),
    }
}

fn stale(object: &str) -> Error {
    Error::InvalidParameter(format!("this {object} no longer exists"))
}
