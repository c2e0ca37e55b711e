//! The interface adapter.

use std::fmt;
use std::sync::Arc;

use super::Evd;
use super::provider::{IaId, Provider, SharedEngine};
use crate::engine::Engine;
use crate::settings::Settings;
use crate::types::{Error, IaAddress, LinkKind};

/// How many events the async EVD holds until it is resized.
const ASYNC_EVD_CAPACITY: usize = 64;

/// An interface adapter: one user's access to the links, and the parent of every other object.
///
/// It closes when it and everything made from it have been dropped, in any order. Closing joins its helper thread and
/// frees every socket and mapping.
///
/// In a forked child an inherited IA is dead: calls fail with [`Error::InvalidState`], and dropping it or its objects
/// does nothing, so the parent's connections go on.
#[derive(Clone)]
pub struct Ia {
    pub(super) engine: Arc<SharedEngine>,
    address: IaAddress,
    async_evd: Evd,
}

impl Ia {
    /// Opens an IA on the links that `settings` allow.
    ///
    /// # Errors
    /// If the system refuses a descriptor, memory or the helper thread.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let mut settings = settings.clone();
        settings.verbs.has_one_port = true;
        Self::on(SharedEngine::new(Engine::open(&settings, Provider::default())?))
    }

    /// Opens an IA on a simulated network. It has no helper thread: alternate [`Ia::progress`] with
    /// [`Network::advance`](crate::sim::Network::advance), and dequeue events rather than wait for them.
    ///
    /// # Errors
    /// As [`Ia::open`].
    #[cfg(feature = "sim")]
    pub fn simulated(network: &crate::sim::Network) -> Result<Self, Error> {
        Self::on(SharedEngine::new(Engine::simulated(network, Provider::default())))
    }

    /// Opens another IA at the same address, which shares this one's links and helper thread.
    ///
    /// It has an async EVD of its own, and is [closed](Ia::close) on its own. The objects of the two can be mixed.
    ///
    /// # Errors
    /// In a forked child.
    pub fn sibling(&self) -> Result<Self, Error> {
        Self::on(Arc::clone(&self.engine))
    }

    fn on(engine: Arc<SharedEngine>) -> Result<Self, Error> {
        let async_evd = Evd::on(&engine, None, ASYNC_EVD_CAPACITY)?;
        let address = engine.with(|state| Ok(state.adapter.address().clone()))?;
        Ok(Self { engine, address, async_evd })
    }

    pub(super) fn id(&self) -> IaId {
        IaId(self.async_evd.id())
    }

    /// Stops its service points, disconnects its endpoints abruptly, and fails every wait on its EVDs and CNOs, now and
    /// later, with [`Error::Aborted`]. Queued events can still be dequeued. Dropping its objects then frees them.
    pub fn close(&self) {
        self.engine.unless_forked(|state| {
            state.handler.close(&mut state.adapter, self.id());
            state.progress();
            state.notify();
        });
    }

    /// The links that it has opened, best first. In a forked child it has none.
    pub fn links(&self) -> Vec<LinkKind> {
        self.engine.with(|state| Ok(state.adapter.open_links().to_vec())).unwrap_or_default()
    }

    /// The MTU of its RDMA port, if it has the verbs link.
    pub fn mtu(&self) -> Option<usize> {
        self.engine.with(|state| Ok(state.adapter.mtu())).ok().flatten()
    }

    /// Where peers reach this IA's service points.
    pub fn address(&self) -> &IaAddress {
        &self.address
    }

    /// The EVD that reports the overflow of the others, and what happens to the RDMA device. If it overflows itself it
    /// delivers what it holds, and then every dequeue and wait fails.
    pub fn async_evd(&self) -> &Evd {
        &self.async_evd
    }

    /// Makes one pass over the links, and tells whether anything happened. Only a simulated IA needs this: otherwise
    /// dequeues, waits and the helper thread make the passes.
    pub fn progress(&self) -> bool {
        self.engine.with(|state| Ok(state.progress())).unwrap_or(false)
    }
}

impl fmt::Debug for Ia {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ia({})", self.address)
    }
}
