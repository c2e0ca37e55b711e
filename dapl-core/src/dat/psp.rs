//! Service points, public and reserved.

use std::sync::Arc;

use super::provider::{EndpointKey, Service, ServiceKey, SharedEngine};
use super::{Ep, Evd, Ia};
use crate::types::{Error, Secret, Target};

/// A public service point: it listens on a qualifier, and posts an [`Event::Request`](crate::Event::Request) for each
/// peer that connects. Dropping it frees the qualifier; requests already posted stay valid.
#[derive(Debug)]
pub struct Psp {
    engine: Arc<SharedEngine>,
    key: ServiceKey,
    target: Target,
    _evd: Evd,
}

/// A reserved service point: a [`Psp`] for one request, which only its endpoint can accept. Later ones are refused.
///
/// The endpoint is `Reserved` until the request comes, and then `PassiveConnectionPending` until that is answered.
/// Dropping the service point before then makes it `Unconnected` again.
#[derive(Debug)]
pub struct Rsp(Psp);

impl Psp {
    /// Listens on `qualifier`, or on a free one if it is `None`. On tcp the qualifier is the port.
    ///
    /// With a `secret`, only peers that prove they hold it get as far as `evd`. Without one, anybody does.
    ///
    /// # Errors
    /// [`Error::QualifierInUse`]; or if `evd` belongs to another IA, or the system refuses a socket.
    pub fn new(ia: &Ia, evd: &Evd, qualifier: Option<u16>, secret: Option<Secret>) -> Result<Self, Error> {
        Self::listen(ia, evd, qualifier, secret, None)
    }

    fn listen(
        ia: &Ia,
        evd: &Evd,
        qualifier: Option<u16>,
        secret: Option<Secret>,
        reserved: Option<EndpointKey>,
    ) -> Result<Self, Error> {
        let service =
            Service { owner: ia.id(), evd: evd.id_for(&ia.engine)?, qualifier: 0, id: Default::default(), reserved };
        let (key, qualifier) =
            ia.engine.with(|state| state.handler.add_service(&mut state.adapter, service, qualifier, secret))?;
        let target = Target { address: ia.address().clone(), qualifier, secret };
        Ok(Self { engine: Arc::clone(&ia.engine), key, target, _evd: evd.clone() })
    }

    /// The qualifier that it listens on.
    pub fn qualifier(&self) -> u16 {
        self.target.qualifier
    }

    /// What a peer passes to [`Ep::connect`] to get here.
    pub fn target(&self) -> &Target {
        &self.target
    }
}

impl Rsp {
    /// Listens as [`Psp::new`] does, and reserves `ep`.
    ///
    /// # Errors
    /// As [`Psp::new`], or unless `ep` is an unconnected endpoint of this IA.
    pub fn new(ia: &Ia, evd: &Evd, qualifier: Option<u16>, secret: Option<Secret>, ep: &Ep) -> Result<Self, Error> {
        ia.engine.check_same(&ep.engine, "endpoint")?;
        Psp::listen(ia, evd, qualifier, secret, Some(ep.key)).map(Self)
    }

    /// What a peer passes to [`Ep::connect`] to get here.
    pub fn target(&self) -> &Target {
        self.0.target()
    }
}

impl Drop for Psp {
    fn drop(&mut self) {
        self.engine.unless_forked(|state| state.handler.remove_service(&mut state.adapter, self.key));
    }
}
