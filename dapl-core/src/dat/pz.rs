//! The protection zone.

use std::sync::Arc;

use super::Ia;
use super::provider::{Device, IaId};
use crate::types::Error;

/// A protection zone. An endpoint, and the peer behind it, can reach only the memory regions of its own zone.
#[derive(Clone, Debug)]
pub struct Pz {
    pub(super) device: Arc<Device>,
    pub(super) zone: u32,
    pub(super) owner: IaId,
}

impl Pz {
    /// Makes a zone that shares nothing with any other.
    ///
    /// # Errors
    /// If the IA has already made 2<sup>32</sup> − 1 of them.
    pub fn new(ia: &Ia) -> Result<Self, Error> {
        let zone = ia.device.with(|state| state.handler.new_zone())?;
        Ok(Self { device: Arc::clone(&ia.device), zone, owner: ia.id() })
    }

    /// Checks that `what`, which lies in this zone, may be used in `zone` of `device`.
    #[inline]
    pub(super) fn check(&self, device: &Arc<Device>, zone: u32, what: &'static str) -> Result<(), Error> {
        if Arc::ptr_eq(&self.device, device) && self.zone == zone { Ok(()) } else { Err(Error::OtherZone(what)) }
    }
}
