//! The listening side of one request.

use super::envelope::Envelope;
use super::{Input, Message, Offer, Origin};
use crate::types::{Error, ReadLimits, Secret};

pub(crate) struct Responder {
    envelope: Envelope,
    request: Offer,
}

/// What became of an accept.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Established,
    /// The requester confirmed it, and has disconnected since.
    EstablishedAndEnded,
    Failed,
}

impl Responder {
    /// The responder and the private data for the consumer, or the reason to refuse the request.
    pub fn new(secret: Option<Secret>, origin: Origin, request: Offer) -> Result<(Self, Vec<u8>), String> {
        let (envelope, private_data) = Envelope::open_request(secret, origin, &request.private_data)?;
        Ok((Self { envelope, request }, private_data))
    }

    /// The read limits to accept with, for an endpoint that allows `own`.
    pub fn reads_within(&self, own: ReadLimits) -> ReadLimits {
        self.request.reads_within(own)
    }

    /// The private data to send with the consumer's `Accept` or `Reject`.
    pub fn answer(&self, message: Message, private_data: &[u8]) -> Result<Vec<u8>, Error> {
        message.check(self.envelope.has_secret(), private_data)?;
        Ok(self.envelope.seal(message, private_data))
    }
}

impl Outcome {
    pub fn of(input: &Input) -> Option<Self> {
        match input {
            Input::Ready => Some(Self::Established),
            // Only a connected side disconnects, so its Ready was lost or overtaken, and its data may be here.
            Input::Disconnected => Some(Self::EstablishedAndEnded),
            Input::Rejected(..) | Input::Unanswered | Input::Failed(_) => Some(Self::Failed),
            _ => None,
        }
    }
}
