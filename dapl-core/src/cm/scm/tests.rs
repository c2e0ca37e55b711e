use std::net::Ipv4Addr;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::*;
use crate::cm::proof::check_preamble;
use crate::types::{LinkKind, Secret};

const START: Duration = Duration::ZERO;

fn secret(byte: u8) -> Option<Secret> {
    Some(Secret::from_bytes([byte; 16]))
}

fn requester(key: u8) -> (Requester, Greeting) {
    let route = Route { link: LinkKind::Tcp, ip: Ipv4Addr::LOCALHOST.into(), folder: None };
    let mut requester = Requester::new(vec![route], secret(key), [1; 16], b"ask", START, None, Duration::from_secs(30));
    let Some(Action::Dial(_, hello)) = requester.handle(Input::Timer, START) else { panic!("it dials at once") };
    assert!(requester.handle(Input::Connected, START).is_none());
    (requester, hello)
}

fn sent(action: Option<Action>) -> Greeting {
    match action {
        Some(Action::Send(greeting) | Action::Establish(Some(greeting), _)) => greeting,
        other => panic!("expected a greeting, got {other:?}"),
    }
}

#[test]
fn a_recorded_handshake_fools_no_other_stream() {
    let (mut requester, hello) = requester(7);
    let mut responder = Responder::new(secret(7), [2; 16], LinkKind::Tcp.bit(), START);
    let challenge = sent(responder.handle(Input::Greeting(&hello), START));
    let request = sent(requester.handle(Input::Greeting(&challenge), START));
    assert!(
        matches!(responder.handle(Input::Greeting(&request), START), Some(Action::Deliver(data)) if data == b"ask")
    );
    let ready = sent(requester.handle(Input::Greeting(&responder.reply(Kind::Accept, b"yes")), START));
    assert!(matches!(responder.handle(Input::Greeting(&ready), START), Some(Action::Establish(..))));
    for greeting in [&hello, &challenge, &request, &ready] {
        assert!(!greeting.as_bytes().windows(16).any(|bytes| bytes == [7; 16]), "the secret was sent");
    }

    let mut later = Responder::new(secret(7), [3; 16], LinkKind::Tcp.bit(), START);
    sent(later.handle(Input::Greeting(&hello), START));
    assert!(matches!(later.handle(Input::Greeting(&request), START), Some(Action::Fail(_))));
}

#[test]
fn a_listener_with_another_secret_never_sees_the_private_data() {
    let (mut requester, hello) = requester(7);
    let challenge =
        sent(Responder::new(secret(8), [2; 16], LinkKind::Tcp.bit(), START).handle(Input::Greeting(&hello), START));
    assert!(matches!(requester.handle(Input::Greeting(&challenge), START), Some(Action::HangUp)));
}

#[test]
fn a_silent_stranger_is_dropped_but_a_silent_listener_is_awaited() {
    let mut responder = Responder::new(None, [2; 16], LinkKind::Tcp.bit(), START);
    assert!(responder.handle(Input::Timer, responder::UNPROVEN_TIMEOUT / 2).is_none());
    assert!(matches!(responder.handle(Input::Timer, responder::UNPROVEN_TIMEOUT), Some(Action::Fail(_))));
    assert_eq!(requester(7).0.deadline(), None);
}

#[test]
fn an_absent_listener_is_reported_well_within_a_second() {
    let (mut requester, _) = requester(7);
    let mut now = START;
    while let Some(Action::HangUp) = requester.handle(Input::Failed(Failure::Absent("refused".into())), now) {
        now = requester.deadline().unwrap();
        assert!(matches!(requester.handle(Input::Timer, now), Some(Action::Dial(..))));
    }
    assert_eq!(now, Duration::from_millis(255));
}

#[test]
fn a_shortage_is_waited_out_on_the_same_route_and_then_named() {
    let (mut requester, _) = requester(7);
    let mut now = START;
    let end = loop {
        match requester.handle(Input::Failed(Failure::NoDescriptor("raise the limit".into())), now) {
            Some(Action::HangUp) => now = requester.deadline().unwrap(),
            end => break end,
        }
        assert!(matches!(requester.handle(Input::Timer, now), Some(Action::Dial(..))));
    };
    assert!(matches!(end, Some(Action::Fail(ConnectionEvent::Unreachable(why))) if why.contains("raise the limit")));
    assert_eq!(now.as_secs(), 30);
}

#[test]
fn another_version_is_told_from_junk() {
    assert_eq!(check_preamble(b"HW"), Ok(()));
    assert!(check_preamble(b"GET").unwrap_err().contains("does not speak"));
    assert!(check_preamble(b"HWSR\x09").unwrap_err().contains("version 9"));
}
