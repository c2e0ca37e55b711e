//! One request and its answer with no device under them, for a fuzzer to tamper with.

use std::net::SocketAddr;
use std::time::Duration;

use super::dialer::CONSUMER;
use super::{Action, Answerer, Dialer, Input, Message, Offer, Origin, refusal};
use crate::types::{ConnectionEvent, ReadLimits, Secret};

/// Sends `private_data` from a requester to a listener, each with its own secret, and back in an accept or a reject.
/// Returns what their consumers are given.
pub fn rehearse_cma(
    [requesters, listeners]: [Option<Secret>; 2],
    private_data: &[u8],
    accept: bool,
    mut tamper: impl FnMut(&mut Vec<u8>),
) -> Vec<Vec<u8>> {
    let address = SocketAddr::from(([192, 0, 2, 1], 7));
    let origin = Origin { address, queue_pair: 17 };
    let Ok(mut dialer) = Dialer::new(address, requesters, [1; 16], private_data, 0, None) else { return Vec::new() };
    let mut carry = |message: Message, mut bytes: Vec<u8>| {
        bytes.resize(message.capacity(), 0);
        tamper(&mut bytes);
        Offer { private_data: bytes, reads: ReadLimits::default() }
    };

    let request = carry(Message::Request, dialer.request(origin, Duration::ZERO));
    let message = if accept { Message::Accept } else { Message::Reject };
    let (mut given, message, answer) = match Answerer::new(listeners, origin, request) {
        Ok((answerer, heard)) => (vec![heard], message, answerer.answer(message, private_data).unwrap_or_default()),
        Err(why) => (Vec::new(), Message::Reject, refusal(&why)),
    };
    let input = match (message, carry(message, answer)) {
        (Message::Accept, offer) => Input::Accepted(offer),
        (_, offer) => Input::Rejected(CONSUMER, offer.private_data),
    };
    given.extend(match dialer.handle(input, Duration::ZERO) {
        Some(Action::Establish(offer)) => Some(offer.private_data),
        Some(Action::Fail(ConnectionEvent::PeerRejected(private_data))) => Some(private_data),
        _ => None,
    });
    given
}
