//! The adapter: endpoints, and the polling of their links.

mod connect;
mod datagram;
mod device;
mod endpoint;
mod host;
mod open;
mod pass;
mod paths;
mod rings;
mod sharing;
mod sockets;
mod timers;
mod transfer;

use std::time::Duration;

use datagram::Peers;
use endpoint::Endpoint;
use host::Host;
use slotmap::SlotMap;
use timers::Deadlines;
pub use transfer::Sent;

use crate::cm::Managers;
use crate::link::shm::RingPoller;
use crate::link::tcp::StreamPoller;
use crate::link::{End, Resources};
use crate::settings::Settings;
use crate::types::{EpId, Error, IaAddress, LinkKind, Ready, Secret};

/// An interface adapter: a process's access to the links, with its endpoints, service points and registered memory.
///
/// Reach it by locking its [`Engine`](super::Engine). The [module's documentation](super) gives the order of calls.
/// No call blocks, and none calls the handler: the events that it raises are delivered by the next pass.
pub struct Adapter {
    endpoints: SlotMap<EpId, Endpoint>,
    managers: Managers,
    /// Those of datagram endpoints.
    peers: Peers,
    /// The endpoints to flush.
    backlogged: Vec<EpId>,
    /// Connections to end once what has arrived on them is delivered.
    severed: Vec<(EpId, End)>,
    /// The endpoint on which a buffer was last granted.
    latest_grant: EpId,
    rings: RingPoller,
    host: Host,
    streams: StreamPoller,
    /// Room for the sockets that a pass finds ready.
    ready: Vec<Ready>,
    deadlines: Deadlines,
    /// Dropped last, since the others use its device and its memory.
    resources: Resources,
}

impl Adapter {
    fn new(managers: Managers, resources: Resources, settings: &Settings) -> Self {
        Self {
            endpoints: SlotMap::default(),
            managers,
            peers: Peers::default(),
            backlogged: Vec::new(),
            severed: Vec::new(),
            latest_grant: EpId::default(),
            rings: RingPoller::default(),
            host: Host::Outside,
            streams: StreamPoller::default(),
            ready: Vec::new(),
            deadlines: Deadlines::new(settings.host_timeout),
            resources,
        }
    }

    /// Where peers reach it.
    pub fn address(&self) -> &IaAddress {
        self.managers.address()
    }

    /// The links that are open, best first.
    pub fn open_links(&self) -> &[LinkKind] {
        self.managers.links()
    }

    /// The time since it was opened, or a simulation's virtual time.
    pub fn now(&self) -> Duration {
        self.resources.net.now()
    }

    /// A random secret, which in a simulation follows from the seed.
    pub fn new_secret(&self) -> Result<Secret, Error> {
        self.resources.net.secret()
    }
}
