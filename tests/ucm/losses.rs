//! Two ranks, and chosen datagrams lost.
//!
//! The requester sends hello, request and ready, and the listener challenge and reply.

use std::time::Duration;

use dapl_core::engine::Buffer;
use dapl_core::sim::{Datagrams, Fate};
use dapl_core::{Close, ConnectionEvent, DtoError, EpState};

use crate::cluster::{Cluster, DISCONNECTED, ESTABLISHED, Seen};

const RETRIES: usize = 15;
const ALL: usize = 1000;
const REQUESTER: usize = 0;
const LISTENER: usize = 1;

fn two_ranks() -> Cluster {
    let max_delay = Duration::from_micros(100);
    Cluster::new(2, 0, Datagrams { retries: RETRIES as u32, max_delay, ..Datagrams::default() })
}

fn connect(cluster: &Cluster) -> [Vec<Seen>; 2] {
    cluster.connect(REQUESTER, LISTENER);
    cluster.run();
    [cluster.seen(REQUESTER, LISTENER), cluster.seen(LISTENER, REQUESTER)]
}

fn connected() -> Cluster {
    let cluster = two_ranks();
    assert_eq!(connect(&cluster), [vec![ESTABLISHED], vec![Seen::Request, ESTABLISHED]]);
    cluster
}

fn is_unreachable(seen: &[Seen]) -> bool {
    matches!(seen, [Seen::Event(ConnectionEvent::Unreachable(_))])
}

#[test]
fn requests_or_replies_lost_within_the_retry_limit_give_one_connection() {
    for side in [REQUESTER, LISTENER] {
        let cluster = two_ranks();
        cluster.lose(side, 1, RETRIES - 1);
        assert_eq!(connect(&cluster), [vec![ESTABLISHED], vec![Seen::Request, ESTABLISHED]]);
        assert!(cluster.network.now() > Duration::from_secs(2), "nothing was repeated");
    }
}

#[test]
fn losing_every_request_leaves_the_listener_unreachable() {
    let cluster = two_ranks();
    cluster.lose(REQUESTER, 1, ALL);
    let [requester, listener] = connect(&cluster);
    assert!(is_unreachable(&requester), "{requester:?}");
    assert_eq!(listener, []);
    cluster.expect_nothing_left();
}

#[test]
fn losing_every_reply_fails_both_sides() {
    let cluster = two_ranks();
    cluster.lose(LISTENER, 1, ALL);
    let [requester, listener] = connect(&cluster);
    assert!(is_unreachable(&requester), "{requester:?}");
    assert_eq!(listener, [Seen::Request, Seen::Event(ConnectionEvent::AcceptCompletionError)]);
    cluster.expect_nothing_left();
}

#[test]
fn a_lost_ready_is_sent_again_with_no_second_event() {
    let cluster = two_ranks();
    cluster.lose(REQUESTER, 2, RETRIES);
    assert_eq!(connect(&cluster), [vec![ESTABLISHED], vec![Seen::Request, ESTABLISHED]]);
    assert!(cluster.network.now() > Duration::from_secs(20), "nothing was repeated");
}

#[test]
fn a_disconnect_that_overtakes_a_lost_ready_follows_the_message_before_it() {
    let cluster = two_ranks();
    cluster.lose(REQUESTER, 2, 1);
    cluster.engines[REQUESTER].lock().handler.plans[LISTENER] = Some(Close::Abrupt);
    let [requester, listener] = connect(&cluster);
    assert_eq!(requester, [ESTABLISHED, DISCONNECTED]);
    assert_eq!(listener, [Seen::Request, ESTABLISHED, Seen::Message, DISCONNECTED]);
    cluster.expect_nothing_left();
}

#[test]
fn an_endpoint_freed_with_its_pipe_full_is_seen_to_disconnect() {
    let cluster = connected();
    cluster.lose(REQUESTER, 0, 3);
    cluster.with_ep(REQUESTER, LISTENER, |adapter, ep| {
        // There is then no room to say so in band.
        (0..10_000).for_each(|_| adapter.inject(ep, [0; 3], &Buffer::empty()));
        adapter.free_ep(ep);
    });
    cluster.expect_nothing_left();
    assert_eq!(cluster.seen(REQUESTER, LISTENER), [ESTABLISHED]);
    let mut seen = cluster.seen(LISTENER, REQUESTER);
    seen.dedup();
    assert_eq!(seen, [Seen::Request, ESTABLISHED, Seen::Message, DISCONNECTED]);
}

#[test]
fn a_disconnect_request_that_cannot_be_sent_is_an_error_and_still_ends_the_connection() {
    let cluster = connected();
    cluster.network.script_datagrams(&cluster.targets[REQUESTER].address, [Fate::Refused]);
    cluster.with_ep(REQUESTER, LISTENER, |adapter, ep| {
        let error = adapter.disconnect(ep, Close::Abrupt).unwrap_err();
        assert!(error.to_string().contains("cannot send a datagram"), "{error}");
        assert_eq!(adapter.ep_state(ep), Some(EpState::Disconnected));
    });
    cluster.expect_nothing_left();
    assert_eq!(cluster.seen(REQUESTER, LISTENER), [ESTABLISHED, DISCONNECTED]);
}

#[test]
fn a_disconnect_does_not_wait_for_a_silent_peer() {
    let cluster = connected();
    cluster.network.silence(&cluster.targets[LISTENER].address);
    cluster.with_ep(REQUESTER, LISTENER, |adapter, ep| adapter.disconnect(ep, Close::Abrupt)).unwrap();
    cluster.engines[REQUESTER].lock().progress();
    assert_eq!(cluster.seen(REQUESTER, LISTENER), [ESTABLISHED, DISCONNECTED]);
    cluster.expect_nothing_left();
}

#[test]
fn a_dead_peer_is_noticed_without_a_socket() {
    let cluster = connected();
    cluster.network.kill(&cluster.targets[LISTENER].address);
    cluster.run();
    let seen = cluster.seen(REQUESTER, LISTENER);
    assert!(matches!(seen[1..], [Seen::Event(ConnectionEvent::Broken(DtoError::Transport, _))]), "{seen:?}");
    assert_eq!(cluster.engines[REQUESTER].lock().adapter.ucm_entries(), 0);
}
