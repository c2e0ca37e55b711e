//! The interface adapter.

use std::fmt;
use std::sync::Arc;

use super::Evd;
use super::provider::{Device, Provider};
use crate::engine::Engine;
use crate::{Error, IaAddress, Settings};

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
    pub(super) device: Arc<Device>,
    address: IaAddress,
    async_evd: Evd,
}

impl Ia {
    /// Opens an IA on the links that `settings` allow.
    ///
    /// # Errors
    /// If the system refuses a descriptor, memory or the helper thread.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::on(Engine::open(settings, Provider::default())?)
    }

    /// Opens an IA on a simulated network. It has no helper thread: alternate [`Ia::progress`] with
    /// [`Network::advance`](crate::sim::Network::advance), and dequeue events rather than wait for them.
    ///
    /// # Errors
    /// As [`Ia::open`].
    #[cfg(feature = "sim")]
    pub fn simulated(network: &crate::sim::Network) -> Result<Self, Error> {
        Self::on(Engine::simulated(network, Provider::default()))
    }

    fn on(engine: Engine<Provider>) -> Result<Self, Error> {
        let device = Device::new(engine);
        let async_evd = Evd::on(&device, ASYNC_EVD_CAPACITY)?;
        let address = device.with(|state| {
            state.handler.dispatchers.report_to(async_evd.id());
            Ok(state.adapter.address().clone())
        })?;
        Ok(Self { device, address, async_evd })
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
        self.device.with(|state| Ok(state.progress())).unwrap_or(false)
    }
}

impl fmt::Debug for Ia {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ia({})", self.address)
    }
}
