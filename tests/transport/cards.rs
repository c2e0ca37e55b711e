//! The verbs link on the bench of cards, where Soft-RoCE has the limits and the quirks of real ones.

use std::time::Duration;

use hawser_transport::LinkKind::{Tcp, Verbs};
use hawser_transport::{Completion, Endpoint, Manager};
use rustix::process::{Resource, Rlimit, setrlimit};
use test_support::cards::{self, count, counted};

use crate::harness::remote::Remote;
use crate::harness::{
    Role, World, failure_of, isolate, log, open, open_with, payload, peer, settings, tags, unchosen_settings,
};

/// Makes each `fn()` a test that runs once on each of its cards.
macro_rules! test_on_cards {
    ($($body:ident: $cards:expr),+ $(,)?) => {
        $(mod $body {
            #[test]
            #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
            fn verbs_scm() {
                super::cards::on_each(&$cards, || super::isolate(super::$body));
            }
        })+
    };
}

test_on_cards!(
    messages_of_every_size_go_by_verbs: super::cards::WITH_RC,
    many_peers_fit_a_completion_queue_that_cannot_grow: ["hns,max_cqe=256", "irdma,max_cqe=512,resize_cq=0"],
    a_card_that_cannot_be_used_is_one_warning_with_the_cause: ["efa", "rxe,query_gid_ex=0", "rxe,rc=0"],
    managers_that_differ_are_one_warning: ["rxe"],
    a_refusal_carries_its_reason: ["rxe"],
    new_connections_follow_a_new_lid: ["hfi1"],
    a_failed_device_gives_way_to_tcp: ["mlx5"],
    verbs_is_told_of_forks_only_where_the_kernel_needs_it: ["rxe,copy_on_fork=0", "rxe,copy_on_fork=1"],
    a_peer_that_only_reports_windows_is_not_made_to_invalidate_one: ["mlx5"],
    a_short_message_fits_a_completion: ["mlx5"],
    a_backlog_shares_doorbells: ["mlx5"],
    a_stopped_peer_that_holds_every_send_slot_only_delays_the_others: ["hfi1"],
);

const SLOT: usize = 8 << 10;

fn card() -> String {
    std::env::var("TEST_CARD").unwrap()
}

#[track_caller]
fn check_delivery(from: &Endpoint, to: &Endpoint, len: usize) {
    let sent = payload(len as u64, len);
    let send = from.start_send(peer(from, to), tags::DATA, sent.clone(), Completion::Buffered);
    let mut received = vec![0; len];
    to.recv(tags::DATA, &mut received).unwrap();
    send.wait().0.unwrap();
    assert!(received == sent, "{len} bytes differ");
}

fn messages_of_every_size_go_by_verbs() {
    let [a, b] = [(); 2].map(|()| open_with(&[Verbs, Tcp]));
    for len in (0..130).step_by(7).chain([SLOT, 2 * SLOT, 100_000]) {
        check_delivery(&a, &b, len);
        check_delivery(&b, &a, len);
    }
    assert_eq!((a.link(peer(&a, &b)), log::lines()), (Some(Verbs), vec![]));
}

fn many_peers_fit_a_completion_queue_that_cannot_grow() {
    const PEERS: usize = 14;
    const BURST: usize = 30;
    let (hub, spokes) = (open(Verbs), [(); PEERS].map(|()| open(Verbs)));
    spokes.iter().for_each(|spoke| check_delivery(&hub, spoke, 1));
    for index in 0..BURST * PEERS {
        hub.send(peer(&hub, &spokes[index % PEERS]), tags::DATA, &[1]).unwrap();
    }
    for index in 0..BURST * PEERS {
        spokes[index % PEERS].recv(tags::DATA, &mut [0]).unwrap();
    }
    assert_eq!((count("queue_pairs"), log::lines()), (2 * PEERS, vec![]));
}

fn a_card_that_cannot_be_used_is_one_warning_with_the_cause() {
    let cause = match card().as_str() {
        "efa" => "neither InfiniBand nor RoCE",
        "rxe,rc=0" => "cannot create a queue pair",
        _ => "rdma-core 32",
    };
    // Where a named device has no usable port, opening fails instead.
    let settings = if card() == "rxe,rc=0" { settings() } else { unchosen_settings() }.with_links(&[Verbs, Tcp]);
    let endpoint = Endpoint::with_settings(&settings).unwrap();
    assert_eq!(log::lines(), [""; 0], "a job on one host loses nothing");
    for _ in 0..2 {
        let other = Endpoint::with_settings(&settings).unwrap();
        check_delivery(&endpoint, &other, 8);
        assert_eq!(endpoint.link(peer(&endpoint, &other)), Some(Tcp));
    }
    // Where the link is off, each of the three endpoints says so. Otherwise the one that dials does.
    let lines = log::lines();
    assert_eq!(lines.len(), if card() == "rxe,rc=0" { 1 } else { 3 }, "{lines:?}");
    assert!(lines.iter().all(|line| line.contains("tcp") && line.contains(cause)), "{lines:?}");
}

fn managers_that_differ_are_one_warning() {
    let mut under_ucm = settings().with_links(&[Verbs, Tcp]);
    under_ucm.manager = Manager::Ucm;
    let (a, b) = (open_with(&[Verbs, Tcp]), Endpoint::with_settings(&under_ucm).unwrap());
    check_delivery(&a, &b, 8);
    let lines = log::lines();
    assert!(lines.len() == 1 && lines[0].contains("HAWSER_CM is ucm there and scm here"), "{lines:?}");
}

fn a_refusal_carries_its_reason() {
    let endpoint = open(Verbs);
    let remote = Remote::spawn_with(&endpoint, Verbs, Role::Idle, 0, |command| {
        command.env("TEST_CARD", "rxe,rc=0");
    });
    let sent = endpoint.send_until(remote.peer, tags::DATA, &[], Completion::Delivered);
    let failure = failure_of(remote.peer, &remote.address, sent).to_string();
    assert!(failure.contains("cannot create a queue pair: Operation not supported"), "{failure}");
}

fn new_connections_follow_a_new_lid() {
    const LID_CHANGE: i32 = 11;
    let world = World::<2>::new(Verbs);
    let [a, b] = &world.endpoints;
    cards::set("lid_offset=8");
    cards::raise(LID_CHANGE);
    world.until(|| log::lines().len() == 2);
    check_delivery(a, b, 8);
}

fn a_failed_device_gives_way_to_tcp() {
    const DEVICE_FATAL: i32 = 8;
    let [a, b] = [(); 2].map(|()| open_with(&[Verbs, Tcp]));
    cards::raise(DEVICE_FATAL);
    while log::lines().len() < 2 {
        std::thread::yield_now();
    }
    check_delivery(&a, &b, 8);
    assert_eq!(a.link(peer(&a, &b)), Some(Tcp));
    let lines = log::lines();
    assert!(lines.len() == 3 && lines[2].contains("over tcp") && lines[2].contains("device failed"), "{lines:?}");
}

fn verbs_is_told_of_forks_only_where_the_kernel_needs_it() {
    let [a, b] = [(); 2].map(|()| open(Verbs));
    check_delivery(&a, &b, 8);
    assert_eq!(count("fork_inits"), usize::from(card().ends_with("copy_on_fork=0")));
}

fn a_peer_that_only_reports_windows_is_not_made_to_invalidate_one() {
    let endpoint = open(Verbs);
    let echo = Remote::spawn_with(&endpoint, Verbs, Role::Echo, 3 * SLOT, |command| {
        command.env("TEST_CARD", "bnxt_re");
    });
    let (sent, mut received) = (payload(1, 3 * SLOT), vec![0; 3 * SLOT]);
    endpoint.send(echo.peer, tags::DATA, &sent).unwrap();
    endpoint.recv(tags::DATA, &mut received).unwrap();
    assert!(received == sent);
    assert_eq!((count("binds"), count("exposed_bytes"), count("queue_pairs")), (1, 0, 1));
}

fn a_short_message_fits_a_completion() {
    let [a, b] = [(); 2].map(|()| open(Verbs));
    check_delivery(&a, &b, 8);
    let [sends, bytes] = counted(["sends", "sent_bytes"], || check_delivery(&a, &b, 16));
    assert!(sends == 1 && bytes <= 32, "{sends} sends of {bytes} bytes");
}

fn a_backlog_shares_doorbells() {
    // The stopped peer's card takes as many as it has receives, and the rest wait here.
    const MESSAGES: usize = 450;
    let endpoint = open(Verbs);
    let sink = Remote::spawn(&endpoint, Verbs, Role::Sink, 1);
    endpoint.send_until(sink.peer, tags::DATA, &[], Completion::Delivered).unwrap();
    sink.stop();
    (0..MESSAGES).for_each(|_| drop(endpoint.start_send(sink.peer, tags::DATA, vec![0], Completion::Buffered)));
    let [sends, doorbells] = counted(["sends", "doorbells"], || {
        sink.resume();
        endpoint.send_until(sink.peer, tags::DATA, &[], Completion::Delivered).unwrap();
    });
    assert!(sends > 100 && doorbells <= sends / 4, "{sends} sends, {doorbells} doorbells");
}

fn a_stopped_peer_that_holds_every_send_slot_only_delays_the_others() {
    // That allows 15 receives and 7 send slots.
    setrlimit(Resource::Memlock, Rlimit { current: Some(512 << 10), maximum: Some(512 << 10) }).unwrap();
    let endpoint = open(Verbs);
    let [stopped, running] = [(); 2].map(|()| Remote::spawn(&endpoint, Verbs, Role::Sink, 1));
    endpoint.connect_all(&[stopped.peer, running.peer], Duration::MAX).unwrap();
    stopped.stop();
    let mut sends = [(); 24].map(|()| endpoint.start_send(stopped.peer, tags::DATA, vec![0], Completion::Buffered));
    assert!(!sends[23].test_for(Duration::from_millis(100)), "the slots have not run out");
    endpoint.send_until(running.peer, tags::DATA, &[], Completion::Delivered).unwrap();
}
