//! Opening and closing an endpoint, and naming its peers.

use std::fmt;

use super::slots::Slots;
use crate::raw::{Domain, EndpointId, Interface};
use crate::{Address, Error, LinkKind, Peer, Settings};

/// A reliable, connectionless endpoint that any number of threads may share.
///
/// Give its [`address`](Self::address) to other endpoints, [`insert`](Self::insert) theirs, and send. Connections are
/// made on first use. Messages from one sender are matched in the order they were sent, and receives in the order they
/// were posted.
///
/// ```
/// use hawser_transport::Endpoint;
///
/// let (alice, bob) = (Endpoint::open()?, Endpoint::open()?);
/// alice.send(alice.insert(bob.address())?, 7, b"hello")?;
///
/// let mut buffer = [0; 16];
/// let status = bob.recv(7, &mut buffer)?;
/// assert_eq!(&buffer[..status.len], b"hello");
/// # Ok::<(), hawser_transport::Error>(())
/// ```
///
/// Dropping an endpoint [closes](Self::close) it.
///
/// # Panics
///
/// A forked child may drop the endpoints and requests it inherits. Any other use of them there panics.
pub struct Endpoint {
    pub(super) domain: Domain<Slots>,
    pub(super) id: EndpointId,
    address: Address,
}

impl Endpoint {
    /// Opens an endpoint as the `HAWSER_*` variables say, and logs to standard error as `HAWSER_LOG` says.
    pub fn open() -> Result<Self, Error> {
        let settings = Settings::from_env()?;
        settings.install_logger();
        Self::with_settings(&settings)
    }

    /// Opens an endpoint without reading the environment. Logs go to the program's own `tracing` subscriber.
    pub fn with_settings(settings: &Settings) -> Result<Self, Error> {
        Self::within(Self::open_domain(settings)?, None)
    }

    /// Opens an endpoint at a [well-known](Address::well_known) address, with that address's key. An unspecified IP
    /// address stands for every interface, and port 0 for any free port.
    pub fn open_at(settings: &Settings, at: &Address) -> Result<Self, Error> {
        Self::within(Self::open_domain(settings)?, Some(at))
    }

    /// Opens an endpoint on a simulated network. It has no helper thread: use requests, call
    /// [`progress`](Self::progress) on every endpoint, and advance the network when none has anything to do. Closing
    /// it does not wait.
    #[cfg(feature = "sim")]
    pub fn simulated(network: &crate::sim::Network) -> Result<Self, Error> {
        Self::within(Domain::simulated(network, Slots::default()), None)
    }

    fn open_domain(settings: &Settings) -> Result<Domain<Slots>, Error> {
        Domain::open(settings, Slots::default()).inspect(|domain| domain.serve_status(Interface::Rust))
    }

    fn within(domain: Domain<Slots>, at: Option<&Address>) -> Result<Self, Error> {
        let id = domain.with(|access| match at {
            Some(at) => access.open_endpoint_at(at),
            None => access.open_endpoint(),
        })?;
        let address = domain.with(|access| access.address(id))?;
        Ok(Self { domain, id, address })
    }

    /// What others need to reach this endpoint. It holds a secret: whoever has it can connect.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Names the endpoint at `address`, without connecting to it. The same address always gives the same peer, and
    /// the endpoint's own gives one for sends to itself.
    pub fn insert(&self, address: &Address) -> Result<Peer, Error> {
        self.domain.with(|access| access.insert(self.id, address))
    }

    /// The link that carries the connection to `peer`, if one is open.
    pub fn link(&self, peer: Peer) -> Option<LinkKind> {
        self.domain.with(|access| access.link(peer))
    }

    /// The RDMA port that it prefers and why, in words, if the verbs link is open.
    pub fn rdma_port(&self) -> Option<String> {
        self.domain.with(|access| access.rdma_port())
    }

    /// The memory held for messages that no receive has matched yet.
    pub fn early_bytes(&self) -> usize {
        self.domain.with(|access| access.early_bytes(self.id))
    }

    /// Makes one pass over the links, and says whether anything happened. Only a simulated endpoint needs this: a
    /// helper thread covers for a caller that is away.
    pub fn progress(&self) -> bool {
        self.domain.progress()
    }

    /// Causes a remote-access error on the open connection to `peer`. False if there is none.
    #[cfg(feature = "sim")]
    pub fn provoke_dto_error(&self, peer: Peer) -> bool {
        self.domain.with(|access| access.provoke_dto_error(peer))
    }

    /// What it is made of, for tests of the raw interface.
    #[cfg(feature = "sim")]
    pub fn raw_parts(&self) -> (&Domain<impl crate::raw::Sink>, EndpointId) {
        (&self.domain, self.id)
    }

    /// Closes the endpoint once its peers have taken what it sent, waiting up to [`CLOSE_TIMEOUT`](crate::limits::CLOSE_TIMEOUT).
    /// Unlike dropping it, this reports a failure to do so.
    pub fn close(self) -> Result<(), Error> {
        self.domain.close_endpoint(self.id)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Endpoint({})", self.address)
    }
}
