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

/// A requester of a peer with two addresses, and its first hello.
fn requester_of_two_networks() -> (Requester, Vec<Route>) {
    let route = |link, last| Route { link, ip: Ipv4Addr::new(192, 0, 2, last).into(), folder: None };
    let routes = [LinkKind::Verbs, LinkKind::Tcp].map(|link| [route(link, 1), route(link, 2)]).concat();
    let mut requester = Requester::new(routes.clone(), secret(7), [1; 16], &[], START, None, Duration::from_secs(30));
    assert!(matches!(requester.handle(Input::Timer, START), Some(Action::Dial(first, _)) if first == routes[0]));
    (requester, routes)
}

/// The kernel takes the hello, and nothing more happens until the requester acts.
fn meet_silence(requester: &mut Requester) -> (Action, Duration) {
    requester.handle(Input::Connected, START);
    let now = requester.deadline().unwrap();
    (requester.handle(Input::Timer, now).unwrap(), now)
}

fn challenge(hello: &Greeting) -> Greeting {
    let links = LinkKind::Verbs.bit() | LinkKind::Tcp.bit();
    sent(Responder::new(secret(7), [2; 16], links, START).handle(Input::Greeting(hello), START))
}

#[test]
fn a_stopped_listener_is_never_dialled_over_a_slower_link() {
    let (mut requester, routes) = requester_of_two_networks();
    for _ in 0..100 {
        if let (Action::Dial(route, _), _) = meet_silence(&mut requester) {
            assert!(routes[..2].contains(&route), "{route}");
        }
    }
}

#[test]
fn a_listener_that_wakes_is_dialled_on_the_best_network_again_unless_that_leads_elsewhere() {
    let (mut requester, routes) = requester_of_two_networks();
    let (Action::Dial(_, hello), now) = meet_silence(&mut requester) else { panic!("the second address is next") };
    let woken = requester.handle(Input::Greeting(&challenge(&hello)), now);
    assert!(matches!(woken, Some(Action::Dial(route, _)) if route == routes[0]), "{woken:?}");

    let (Action::Dial(_, hello), now) = meet_silence(&mut requester) else { panic!("the second address is next") };
    assert!(matches!(requester.handle(Input::Greeting(&challenge(&hello)), now), Some(Action::ChoosePath(_))));
    assert_eq!(requester.route(), routes[1]);
}

#[test]
fn only_a_holder_of_the_secret_learns_the_ports() {
    for (key, expected) in [(7, true), (8, false)] {
        let route = Route { link: LinkKind::Verbs, ip: Ipv4Addr::LOCALHOST.into(), folder: None };
        let mut requester = Requester::new(vec![route], secret(key), [1; 16], &[], START, None, Duration::MAX);
        let Some(Action::Dial(_, hello)) = requester.handle(Input::Timer, START) else { panic!("it dials at once") };
        let mut responder =
            Responder::new(secret(7), [2; 16], LinkKind::Verbs.bit(), START).with_ports(b"ports".into());
        let challenge = sent(responder.handle(Input::Greeting(&hello), START));
        assert_eq!(challenge.as_bytes().windows(5).any(|bytes| bytes == b"ports"), expected);
    }
}
