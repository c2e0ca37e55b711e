//! The protection zone.

use std::sync::Arc;

use super::Ia;
use super::provider::Device;
use crate::Error;

/// A protection zone. An endpoint, and the peer behind it, can reach only the memory regions of its own zone.
#[derive(Clone, Debug)]
pub struct Pz {
    pub(super) device: Arc<Device>,
    pub(super) zone: u32,
}

impl Pz {
    /// Makes a zone that shares nothing with any other.
    ///
    /// # Errors
    /// If the IA has already made 2<sup>32</sup> − 1 of them.
    pub fn new(ia: &Ia) -> Result<Self, Error> {
        let zone = ia.device.with(|state| state.handler.new_zone())?;
        Ok(Self { device: Arc::clone(&ia.device), zone })
    }

    /// Checks that `what`, which lies in `other`, may be used in this zone.
    pub(super) fn admit(&self, other: &Self, what: &str) -> Result<(), Error> {
        if Arc::ptr_eq(&self.device, &other.device) && self.zone == other.zone {
            return Ok(());
        }
        Err(Error::InvalidParameter(format!("the {what} belongs to another protection zone")))
    }
}
