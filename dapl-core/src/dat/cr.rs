//! The connection request.

use std::sync::Arc;

use super::Ep;
use super::provider::{Device, Request};
use crate::Error;

/// A connection request, to be accepted or rejected once. It outlives its [`Psp`](crate::Psp).
///
/// A call that fails leaves it unanswered. Dropping it unanswered refuses it, and the requester gets
/// [`NonPeerRejected`](crate::ConnectionEvent::NonPeerRejected).
#[derive(Debug)]
pub struct Cr {
    pub(super) device: Arc<Device>,
    pub(super) request: Request,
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

    /// Connects `ep` to the requester, which gets `private_data` with its
    /// [`Established`](crate::ConnectionEvent::Established). The outcome comes to the connection EVD of `ep`.
    ///
    /// # Errors
    /// If `ep` is not an unconnected endpoint of this IA, the data is longer than
    /// [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the request was already answered or is a datagram endpoint's.
    /// `ep` is then unchanged.
    pub fn accept(&self, ep: &Ep, private_data: &[u8]) -> Result<(), Error> {
        self.device.admit(&ep.pz().device, "endpoint")?;
        self.device.change(|state| state.adapter.accept(self.request.cr, ep.id(), private_data))
    }

    /// Turns the requester away. It gets `private_data` with its
    /// [`PeerRejected`](crate::ConnectionEvent::PeerRejected).
    ///
    /// # Errors
    /// If the data is longer than [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), or the request was already answered.
    pub fn reject(&self, private_data: &[u8]) -> Result<(), Error> {
        self.device.change(|state| state.adapter.reject(self.request.cr, private_data))
    }
}

impl Drop for Cr {
    fn drop(&mut self) {
        self.device.release(|state| state.adapter.refuse(self.request.cr));
    }
}
