//! The adapter: endpoints, service points, and the polling of their links.

mod endpoint;
mod handshake;
mod listen;
mod pass;
mod rings;
mod sockets;
mod transfer;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use endpoint::Endpoint;
pub use endpoint::Target;
use handshake::Handshake;
use listen::ServicePoint;
use rings::Rings;
use slotmap::SlotMap;
use sockets::Sockets;
pub use transfer::{Grant, Sent};

use crate::link::Commons;
use crate::link::shm::Pool;
use crate::net::{Net, Os};
use crate::{Error, IaAddress, LinkKind, Secret, Settings};

slotmap::new_key_type! {
    /// Names an endpoint of an [`Adapter`]. Once that is freed it names nothing.
    pub struct EpId;
    /// Names a public service point of an [`Adapter`].
    pub struct PspId;
    /// Names a connection request of an [`Adapter`], until it is answered.
    pub struct CrId;
}

/// An interface adapter, as whoever holds its [`Engine`](crate::engine::Engine) sees it.
///
/// No call blocks. The events that a call raises reach the handler in the next pass.
pub struct Adapter {
    address: IaAddress,
    links: Vec<LinkKind>,
    commons: Commons,
    endpoints: SlotMap<EpId, Endpoint>,
    service_points: SlotMap<PspId, ServicePoint>,
    handshakes: SlotMap<CrId, Handshake>,
    /// The endpoints to flush.
    backlogged: Vec<EpId>,
    rings: Rings,
    sockets: Sockets,
    alarms: BinaryHeap<Reverse<(Duration, Alarm)>>,
}

/// Something to do at a certain time. Its object may be gone by then, or no longer care.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Handshake(CrId),
    ResumeListening(PspId),
    Handler,
}

impl Adapter {
    pub(crate) fn open(settings: &Settings) -> Result<Self, Error> {
        let mut links = settings.links.clone();
        if links.is_empty() || links.iter().any(|link| !LinkKind::ALL.contains(link)) {
            return Err(Error::InvalidParameter(format!("{links:?} is no list of real links")));
        }
        let pool = match links.contains(&LinkKind::Shm).then(Pool::new).transpose() {
            Err(error) if links.len() > 1 => {
                tracing::warn!("the shm link is off, so peers on this host are slower to reach: {error}");
                links.retain(|link| *link != LinkKind::Shm);
                None
            }
            pool => pool?,
        };
        Ok(Self::new(IaAddress::local(&links)?, links, Net::Os(Os::new()?), pool))
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulated(network: &crate::sim::Network) -> Self {
        let (node, address) = crate::sim::Node::join(network);
        Self::new(address, vec![LinkKind::Sim], Net::Sim(node), None)
    }

    fn new(address: IaAddress, links: Vec<LinkKind>, net: Net, pool: Option<Pool>) -> Self {
        let (events, regions, scratch) = Default::default();
        let (endpoints, service_points, handshakes, backlogged, rings, sockets, alarms) = Default::default();
        let commons = Commons { net, events, regions, pool, scratch, pass: 0 };
        Self { address, links, commons, endpoints, service_points, handshakes, backlogged, rings, sockets, alarms }
    }

    /// Where peers reach it.
    pub fn address(&self) -> &IaAddress {
        &self.address
    }

    /// The time since it was opened, or a simulation's.
    pub fn now(&self) -> Duration {
        self.commons.net.now()
    }

    /// A random secret, which in a simulation follows from the seed.
    pub fn new_secret(&self) -> Result<Secret, Error> {
        self.commons.net.secret()
    }

    /// Asks for an [`Event::Timer`](crate::engine::Event::Timer) once [`now`](Self::now) reaches `time`.
    pub fn wake_at(&mut self, time: Duration) {
        self.set_alarm(time, Alarm::Handler);
    }

    fn set_alarm(&mut self, time: Duration, alarm: Alarm) {
        self.commons.net.expect_pass_at(time);
        self.alarms.push(Reverse((time, alarm)));
    }
}

fn check_private_data(private_data: &[u8]) -> Result<(), Error> {
    match private_data.len() {
        ..=crate::MAX_PRIVATE_DATA => Ok(()),
        len => Err(Error::InvalidParameter(format!(
            "{len} bytes of private data; at most {} fit",
            crate::MAX_PRIVATE_DATA
        ))),
    }
}

fn stale(object: &str) -> Error {
    Error::InvalidParameter(format!("this {object} no longer exists"))
}
