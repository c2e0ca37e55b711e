//! One request and its answer with no device under them, for a fuzzer to tamper with.

use std::net::SocketAddr;
use std::time::Duration;

use super::requester::CONSUMER;
use super::{Action, Input, Message, Offer, Origin, Requester, Responder, refusal};
use crate::types::{ConnectionEvent, ReadLimits, Secret};

/// Sends `private_data` from a requester to a listener, each with its own secret, and back in an accept or a reject.
/// Returns what their consumers are given.
pub fn fuzz_rdmacm_handshake(
    [requesters, listeners]: [Option<Secret>; 2],
    private_data: &[u8],
    accept: bool,
    mut tamper: impl FnMut(&mut Vec<u8>),
) -> Vec<Vec<u8>> {
    let address = SocketAddr::from(([192, 0, 2, 1], 7));
    let origin = Origin { address, queue_pair: 17 };
    let Ok(mut requester) = Requester::new(address, requesters, [1; 16], private_data, 0, None) else {
        return Vec::new();
    };
    let mut carry = |message: Message, mut bytes: Vec<u8>| {
        bytes.resize(message.capacity(), 0);
        tamper(&mut bytes);
        Offer { private_data: bytes, reads: ReadLimits::default() }
    };

    let request = carry(Message::Request, requester.request(origin, Duration::ZERO));
    let message = if accept { Message::Accept } else { Message::Reject };
    let (mut given, message, answer) = match Responder::new(listeners, origin, request) {
        Ok((responder, heard)) => (vec![heard], message, responder.answer(message, private_data).unwrap_or_default()),
        Err(why) => (Vec::new(), Message::Reject, refusal(&why)),
    };
    let input = match (message, carry(message, answer)) {
        (Message::Accept, offer) => Input::Accepted(offer),
        (_, offer) => Input::Rejected(CONSUMER, offer.private_data),
    };
    given.extend(match requester.handle(input, Duration::ZERO) {
        Some(Action::Establish(offer)) => Some(offer.private_data),
        Some(Action::Fail(ConnectionEvent::PeerRejected(private_data))) => Some(private_data),
        _ => None,
    });
    given
}
