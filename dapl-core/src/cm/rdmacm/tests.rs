use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use super::requester::{CONSUMER, NO_LISTENER, STALE_CONNECTION};
use super::*;
use crate::types::ConnectionEvent::{self, NonPeerRejected, PeerRejected, TimedOut, Unreachable};
use crate::types::Secret;

const PEER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 7));
const ORIGIN: Origin =
    Origin { address: SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 40_000)), queue_pair: 17 };
const RETRIES: u32 = 3;

fn secret(byte: u8) -> Option<Secret> {
    Some(Secret::from_bytes([byte; 16]))
}

/// As the kernel delivers it.
fn padded(message: Message, mut bytes: Vec<u8>) -> Vec<u8> {
    assert!(bytes.len() <= message.capacity());
    bytes.resize(message.capacity(), 0);
    bytes
}

fn offer(message: Message, bytes: Vec<u8>) -> Offer {
    Offer { private_data: padded(message, bytes), reads: ReadLimits { incoming: 8, outgoing: 2 } }
}

/// A requester and its clock.
struct Call {
    requester: Requester,
    now: Duration,
}

impl Call {
    fn new(secret: Option<Secret>, entropy: u8, private_data: &[u8]) -> Self {
        let requester = Requester::new(PEER, secret, [entropy; 16], private_data, RETRIES, None).unwrap();
        Self { requester, now: Duration::ZERO }
    }

    fn gets(&mut self, input: Input) -> Action {
        self.requester.handle(input, self.now).unwrap()
    }

    fn wakes(&mut self) {
        self.now = self.requester.deadline().unwrap();
        assert!(matches!(self.gets(Input::Timer), Action::ResolveAddress(PEER)));
    }

    fn requests(&mut self) -> Offer {
        self.wakes();
        assert!(matches!(self.gets(Input::AddressResolved), Action::ResolveRoute));
        assert!(matches!(self.gets(Input::RouteResolved), Action::Request));
        offer(Message::Request, self.requester.request(ORIGIN, self.now))
    }

    fn fails_on(&mut self, input: Input) -> ConnectionEvent {
        let (Action::Fail(event) | Action::NotReached(event)) = self.gets(input) else { panic!("it goes on") };
        event
    }

    fn is_rejected_with(&mut self, bytes: Vec<u8>) -> ConnectionEvent {
        self.fails_on(Input::Rejected(CONSUMER, padded(Message::Reject, bytes)))
    }
}

#[test]
fn with_a_secret_private_data_keeps_its_length() {
    for len in [0, 1, 32] {
        let mut call = Call::new(secret(1), 0, &vec![5; len]);
        let (responder, heard) = Responder::new(secret(1), ORIGIN, call.requests()).unwrap();
        assert_eq!(heard, vec![5; len]);
        let accept = offer(Message::Accept, responder.answer(Message::Accept, &vec![0; len]).unwrap());
        assert!(
            matches!(call.gets(Input::Accepted(accept)), Action::Establish(got) if got.private_data == vec![0; len])
        );
        let reject = responder.answer(Message::Reject, &vec![0; len]).unwrap();
        assert_eq!(call.is_rejected_with(reject), PeerRejected(vec![0; len]));
    }
}

#[test]
fn without_a_secret_private_data_goes_as_given() {
    let request = Call::new(None, 0, b"plain").requests();
    assert_eq!(request.private_data, padded(Message::Request, b"plain".into()));
    let (responder, _) = Responder::new(None, ORIGIN, request).unwrap();
    for message in [Message::Accept, Message::Reject] {
        assert_eq!(responder.answer(message, b"as is").unwrap(), b"as is");
    }
}

#[test]
fn too_much_private_data_is_an_error_that_names_the_limit() {
    for (secret, [request, accept, reject]) in [(None, [56, 196, 148]), (secret(1), [32, 172, 124])] {
        let error = Requester::new(PEER, secret, [0; 16], &vec![1; request + 1], 0, None).err().unwrap();
        assert!(error.to_string().contains(&format!("at most {request} ")), "{error}");
        let (responder, _) =
            Responder::new(secret, ORIGIN, Call::new(secret, 0, &vec![1; request]).requests()).unwrap();
        for (message, room) in [(Message::Accept, accept), (Message::Reject, reject)] {
            assert_eq!(responder.answer(message, &vec![1; room]).unwrap().len(), message.capacity());
            let error = responder.answer(message, &vec![1; room + 1]).unwrap_err();
            assert!(error.to_string().contains(&format!("at most {room} ")), "{error}");
        }
    }
}

#[test]
fn a_request_is_heard_only_with_the_listeners_secret_and_from_its_own_origin() {
    for (requester, listener) in [(secret(1), secret(2)), (None, secret(2)), (secret(1), None)] {
        let why = Responder::new(listener, ORIGIN, Call::new(requester, 0, b"hi").requests()).err().unwrap();
        assert!(why.contains("secret"), "{why}");
    }
    for origin in [Origin { queue_pair: 18, ..ORIGIN }, Origin { address: PEER, ..ORIGIN }] {
        assert!(Responder::new(secret(1), origin, Call::new(secret(1), 0, b"hi").requests()).is_err());
    }
    for index in 0..Message::Request.capacity() {
        let mut request = Call::new(secret(1), 0, &[3; 32]).requests();
        request.private_data[index] ^= 1;
        assert!(Responder::new(secret(1), ORIGIN, request).is_err(), "byte {index} is not covered");
    }
}

#[test]
fn an_answer_counts_only_for_its_own_request() {
    let (earlier, _) = Responder::new(secret(1), ORIGIN, Call::new(secret(1), 1, b"hi").requests()).unwrap();
    let mut call = Call::new(secret(1), 2, b"hi");
    let echo = call.requests().private_data;
    for bytes in [earlier.answer(Message::Accept, &[]).unwrap(), earlier.answer(Message::Reject, &[]).unwrap(), echo] {
        assert!(matches!(call.fails_on(Input::Accepted(offer(Message::Accept, bytes.clone()))), NonPeerRejected(_)));
        assert!(matches!(call.is_rejected_with(bytes), NonPeerRejected(_)));
    }
}

#[test]
fn a_consumers_reject_is_told_from_the_providers_and_the_kernels() {
    for secret in [None, secret(1)] {
        let mut call = Call::new(secret, 0, &[]);
        let (responder, _) = Responder::new(secret, ORIGIN, call.requests()).unwrap();
        let event = call.is_rejected_with(responder.answer(Message::Reject, &[]).unwrap());
        assert!(matches!(event, PeerRejected(bytes) if bytes.iter().all(|byte| *byte == 0)));
        assert!(matches!(call.is_rejected_with(refusal("full")), NonPeerRejected(why) if why.ends_with(": full")));
        assert!(matches!(call.is_rejected_with(Vec::new()), NonPeerRejected(_)));
        assert!(matches!(call.fails_on(Input::Rejected(3, b"no".into())), NonPeerRejected(_)));
    }
}

#[test]
fn read_limits_are_clamped_and_not_swapped_again() {
    let (responder, _) = Responder::new(None, ORIGIN, Call::new(None, 0, &[]).requests()).unwrap();
    let reads = responder.reads_within(ReadLimits { incoming: 4, outgoing: 16 });
    assert_eq!(reads, ReadLimits { incoming: 4, outgoing: 2 });
}

#[test]
fn setbacks_of_every_kind_share_one_count_of_retries() {
    let mut call = Call::new(None, 0, &[]);
    call.wakes();
    assert!(matches!(call.gets(Input::Unresolved("no address".into())), Action::HangUp));
    call.wakes();
    call.gets(Input::AddressResolved);
    assert!(matches!(call.gets(Input::Unresolved("no route".into())), Action::HangUp));
    call.requests();
    assert!(matches!(call.gets(Input::Rejected(STALE_CONNECTION, Vec::new())), Action::HangUp));
    call.wakes();
    let event = call.fails_on(Input::Unresolved("no address".into()));
    assert!(matches!(event, Unreachable(why) if why.contains("no address") && why.contains("HAWSER_CM_RETRIES")));
}

#[test]
fn a_missing_listener_is_awaited_for_a_quarter_of_a_second() {
    let mut call = Call::new(None, 0, b"same");
    let event = loop {
        assert!(call.requests().private_data.starts_with(b"same") && call.now < Duration::from_millis(300));
        if let Action::NotReached(event) = call.gets(Input::Rejected(NO_LISTENER, Vec::new())) {
            break event;
        }
    };
    assert!(matches!(event, NonPeerRejected(_)) && call.now >= Duration::from_millis(250));
}

#[test]
fn a_silent_host_is_given_up_and_a_stopped_listener_is_not() {
    let mut call = Call::new(None, 0, &[]);
    call.requests();
    call.now += Duration::from_secs(100);
    assert!(matches!(call.fails_on(Input::Unanswered), Unreachable(_)));
    call.now += Duration::from_secs(1000);
    assert!(matches!(call.gets(Input::Unanswered), Action::ResolveAddress(PEER)));
}

#[test]
fn the_consumers_timeout_ends_any_stage() {
    let expiry = Duration::from_secs(1);
    let mut call =
        Call { requester: Requester::new(PEER, None, [0; 16], &[], 0, Some(expiry)).unwrap(), now: Duration::ZERO };
    call.requests();
    assert!(call.requester.handle(Input::Timer, expiry / 2).is_none());
    call.now = call.requester.deadline().unwrap();
    assert_eq!((call.now, call.fails_on(Input::Timer)), (expiry, TimedOut));
}

#[test]
fn a_disconnect_that_overtakes_the_confirmation_stands_for_it() {
    assert_eq!(Outcome::of(&Input::Disconnected), Some(Outcome::EstablishedAndEnded));
    assert_eq!(Outcome::of(&Input::Rejected(CONSUMER, Vec::new())), Some(Outcome::Failed));
}
