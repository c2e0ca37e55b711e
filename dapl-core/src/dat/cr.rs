//! The connection request.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Ep;
use super::provider::{CrRecord, SharedEngine};
use crate::types::{EpId, Error};

/// A connection request, to be accepted or rejected once. It outlives its [`Psp`](crate::Psp).
///
/// A call that fails leaves it unanswered. Dropping it unanswered refuses it, and the requester gets
/// [`NonPeerRejected`](crate::ConnectionEvent::NonPeerRejected).
#[derive(Debug)]
pub struct Cr {
    pub(super) engine: Arc<SharedEngine>,
    pub(super) request: Box<CrRecord>,
}

impl Cr {
    /// The qualifier of the service point that the request came to.
    pub fn qualifier(&self) -> u16 {
        self.request.qualifier
    }

    /// The bytes that the requester gave to [`Ep::connect`].
    pub fn private_data(&self) -> &[u8] {
        &self.request.private_data
    }

    /// Whether a datagram endpoint asks. Only another such endpoint can accept it.
    pub fn is_datagram(&self) -> bool {
        self.request.is_datagram
    }

    /// The requester's IP address, and its port if it has one. Over shm it has neither.
    pub fn requester(&self) -> Option<SocketAddr> {
        self.request.requester
    }

    /// The endpoint that is set aside for it, by an [`Rsp`](crate::Rsp) or by [`Cr::set_aside`].
    pub fn reserved(&self) -> Option<EpId> {
        self.request.reserved
    }

    /// Makes `ep` the only endpoint that can accept it. That is `TentativeConnectionPending` until the answer.
    ///
    /// # Errors
    /// Unless `ep` is an unconnected endpoint of this IA, and the request has none yet.
    pub fn set_aside(&mut self, ep: &Ep) -> Result<(), Error> {
        self.check_same(ep)?;
        self.engine.with(|state| state.handler.set_aside(&state.adapter, ep.key, self.request.cr))?;
        self.request.reserved = Some(ep.id());
        Ok(())
    }

    fn check_same(&self, ep: &Ep) -> Result<(), Error> {
        if self.reserved().is_some_and(|reserved| reserved != ep.id()) {
            return Err(Error::InvalidParameter("another endpoint is set aside for this request".into()));
        }
        self.engine.check_same(&ep.engine, "endpoint")
    }

    /// Connects `ep` to the requester, which gets `private_data` with its
    /// [`Established`](crate::ConnectionEvent::Established). The outcome comes to the connection EVD of `ep`.
    ///
    /// # Errors
    /// If `ep` is not an unconnected endpoint of this IA, the data is longer than
    /// [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the request was already answered or is a datagram endpoint's.
    /// `ep` is then unchanged.
    pub fn accept(&self, ep: &Ep, private_data: &[u8]) -> Result<(), Error> {
        self.check_same(ep)?;
        self.engine
            .with_progress(|state| state.handler.accept(&mut state.adapter, self.request.cr, ep.key, private_data))
    }

    /// Turns the requester away. It gets `private_data` with its
    /// [`PeerRejected`](crate::ConnectionEvent::PeerRejected).
    ///
    /// # Errors
    /// If the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the request was already answered.
    pub fn reject(&self, private_data: &[u8]) -> Result<(), Error> {
        self.engine.with_progress(|state| {
            state.adapter.reject(self.request.cr, private_data)?;
            state.handler.drop_reservation(&self.request);
            Ok(())
        })
    }
}

impl Drop for Cr {
    fn drop(&mut self) {
        self.engine.unless_forked(|state| state.handler.refuse(&mut state.adapter, &self.request));
    }
}
