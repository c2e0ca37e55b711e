//! The protection zone.

use std::sync::Arc;

use super::Ia;
use super::provider::{IaId, SharedEngine};
use crate::types::Error;

/// A protection zone. An endpoint, and the peer behind it, can reach only the memory regions of its own zone.
#[derive(Clone, Debug)]
pub struct Pz {
    pub(super) engine: Arc<SharedEngine>,
    pub(super) zone: u32,
    pub(super) owner: IaId,
}

impl Pz {
    /// Makes a zone that shares nothing with any other.
    ///
    /// # Errors
    /// If the IA has already made 2<sup>32</sup> − 1 of them.
    pub fn new(ia: &Ia) -> Result<Self, Error> {
        let zone = ia.engine.with(|state| state.handler.new_zone())?;
        Ok(Self { engine: Arc::clone(&ia.engine), zone, owner: ia.id() })
    }

    /// Checks that `what`, which lies in this zone, may be used in `zone` of `engine`.
    #[inline]
    pub(super) fn check(&self, engine: &Arc<SharedEngine>, zone: u32, what: &'static str) -> Result<(), Error> {
        if Arc::ptr_eq(&self.engine, engine) && self.zone == zone { Ok(()) } else { Err(Error::OtherZone(what)) }
    }
}
