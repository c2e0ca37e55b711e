//! The public service point.

use std::sync::Arc;

use super::provider::{Device, ServiceKey};
use super::{Evd, Ia};
use crate::engine::PspId;
use crate::{Error, Secret, Target};

/// A public service point: it listens on a qualifier, and posts an [`Event::Request`](crate::Event::Request) for each
/// peer that connects. Dropping it frees the qualifier; requests already posted stay valid.
#[derive(Debug)]
pub struct Psp {
    device: Arc<Device>,
    key: ServiceKey,
    id: PspId,
    target: Target,
    _evd: Evd,
}

impl Psp {
    /// Listens on `qualifier`, or on a free one if it is `None`. On tcp the qualifier is the port.
    ///
    /// With a `secret`, only peers that prove they hold it get as far as `evd`. Without one, anybody does.
    ///
    /// # Errors
    /// [`Error::QualifierInUse`]; or if `evd` belongs to another IA, or the system refuses a socket.
    pub fn new(ia: &Ia, evd: &Evd, qualifier: Option<u16>, secret: Option<Secret>) -> Result<Self, Error> {
        let requests = evd.serve(&ia.device)?;
        let (key, id, qualifier) =
            ia.device.with(|state| state.handler.add_service(&mut state.adapter, requests, qualifier, secret))?;
        let target = Target { address: ia.address().clone(), qualifier, secret };
        Ok(Self { device: Arc::clone(&ia.device), key, id, target, _evd: evd.clone() })
    }

    /// The qualifier that it listens on.
    pub fn qualifier(&self) -> u16 {
        self.target.qualifier
    }

    /// What a peer passes to [`Ep::connect`](crate::Ep::connect) to get here.
    pub fn target(&self) -> &Target {
        &self.target
    }
}

impl Drop for Psp {
    fn drop(&mut self) {
        self.device.release(|state| {
            state.adapter.unlisten(self.id);
            state.handler.remove_service(self.key);
        });
    }
}
