//! Messages taken out of matching before they are received.

use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Duration;

use super::operation::{self, lend_mut};
use super::{Endpoint, Request};
use crate::raw::Claim;
use crate::{Error, Selector, Status};

/// A message that no other receive can take. Dropping it discards the message.
///
/// ```
/// use std::time::Duration;
/// use hawser_transport::Endpoint;
///
/// let endpoint = Endpoint::open()?;
/// endpoint.send(endpoint.insert(endpoint.address())?, 7, b"of unknown length")?;
///
/// let message = endpoint.claim(7, Duration::MAX)?.expect("there is no timeout");
/// let mut buffer = vec![0; message.status().message_len];
/// message.recv(&mut buffer)?;
/// assert_eq!(buffer, b"of unknown length");
/// # Ok::<(), hawser_transport::Error>(())
/// ```
#[must_use = "dropping a claimed message discards it"]
pub struct Claimed<'e> {
    endpoint: &'e Endpoint,
    status: Status,
    claim_bits: u64,
}

impl Endpoint {
    /// As [`peek`](Self::peek), but reserves the message, so that no other thread can receive it first.
    pub fn claim(&self, selector: impl Into<Selector>, timeout: Duration) -> Result<Option<Claimed<'_>>, Error> {
        self.claim_selected(selector.into(), timeout)
    }

    fn claim_selected(&self, selector: Selector, timeout: Duration) -> Result<Option<Claimed<'_>>, Error> {
        let found = self.poll_or_wait(timeout, |access| access.claim(self.id, selector))?;
        Ok(found.map(|(status, claim)| Claimed { endpoint: self, status, claim_bits: claim.into_bits() }))
    }
}

impl<'e> Claimed<'e> {
    /// The message's source, label and length.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Receives the message, as [`Endpoint::recv`] does.
    pub fn recv(self, buffer: &mut [u8]) -> Result<Status, Error> {
        let (endpoint, claim) = self.into_claim();
        // SAFETY: the receive ends within this borrow.
        let lent = unsafe { lend_mut(buffer) };
        operation::received(endpoint.run(None, |access, slot_id| access.receive_claimed(claim, lent, slot_id)))
    }

    /// Starts to receive the message, as [`Endpoint::start_recv`] does.
    pub fn start_recv(self, buffer: Vec<u8>) -> Request<'e, Status> {
        let (endpoint, claim) = self.into_claim();
        Request::receive(endpoint, buffer, |access, lent, slot_id| access.receive_claimed(claim, lent, slot_id))
    }

    fn into_claim(self) -> (&'e Endpoint, Claim) {
        let this = ManuallyDrop::new(self);
        (this.endpoint, Claim::from_bits(this.claim_bits))
    }
}

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        if !self.endpoint.domain.is_inherited() {
            // An error means that the message is gone already.
            let _ = self.endpoint.domain.with(|access| access.discard(Claim::from_bits(self.claim_bits)));
        }
    }
}

impl fmt::Debug for Claimed<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Claimed").field(&self.status).finish()
    }
}
