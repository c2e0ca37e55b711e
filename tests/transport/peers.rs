//! Connecting ahead of use, and what an endpoint tells of its peers.

use std::time::Duration;

use hawser_transport::{Completion, Error, FailureKind, LinkKind, PeerState};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, World, log, open, open_with, peer, promptly};

test_on!([shm, tcp, verbs, sim]: all_pairs_connect_at_once, counters_count_each_message_once);
test_on!([shm, tcp]:
    connecting_all_names_who_is_missing_and_why,
    connecting_all_accepts_a_peer_that_has_been_and_gone,
    a_watched_peers_death_is_noticed_without_traffic,
);
test_on!([tcp]: a_slower_link_is_explained_and_a_demanded_one_is_never_replaced);

fn all_pairs_connect_at_once(link: LinkKind) {
    let world = World::<5>::new(link);
    let all = &world.endpoints;
    let peers = all.each_ref().map(|at| all.iter().chain(&all[..2]).map(|other| peer(at, other)).collect::<Vec<_>>());
    // The last makes no such call, and is connected all the same.
    let calls: Vec<_> =
        all.iter().zip(&peers).take(4).map(|(at, to)| at.start_connect_all(to, Duration::MAX)).collect();
    for (call, (at, peers)) in calls.into_iter().zip(all.iter().zip(&peers)) {
        world.wait(call).unwrap();
        assert!(peers.iter().all(|&peer| at.peer_info(peer).unwrap().state == PeerState::Connected));
    }
    world.wait(all[0].start_connect_all(&[], Duration::ZERO)).unwrap();
    assert!(matches!(world.wait(all[0].start_connect_all(&peers[1], Duration::MAX)), Err(Error::UnknownPeer)));
    assert_eq!(log::lines(), [""; 0]);
}

fn connecting_all_names_who_is_missing_and_why(link: LinkKind) {
    let endpoint = open(link);
    let [mut dead, stopped, well] = [(); 3].map(|()| Remote::spawn(&endpoint, link, Role::Idle, 0));
    dead.kill();
    stopped.stop();
    let error = endpoint.connect_all(&[well.peer, stopped.peer, dead.peer], Duration::from_secs(2)).unwrap_err();
    let Error::Unconnected(failures) = &error else { panic!("{error}") };
    assert_eq!(failures.iter().map(|failure| failure.peer).collect::<Vec<_>>(), [dead.peer, stopped.peer]);
    for (failure, (remote, why)) in failures.iter().zip([(&dead, "nobody listens"), (&stopped, "no connection in 2s")])
    {
        let text = failure.to_string();
        assert!(text.contains(&remote.address.to_string()) && text.contains(why) && error.to_string().contains(&text));
    }
    assert_eq!(endpoint.link(well.peer), Some(link));
    stopped.resume();
    endpoint.connect_all(&[stopped.peer], Duration::MAX).unwrap();
}

fn connecting_all_accepts_a_peer_that_has_been_and_gone(link: LinkKind) {
    let (slow, quick) = (open(link), open(link));
    let to_quick = peer(&slow, &quick);
    quick.connect_all(&[peer(&quick, &slow)], Duration::MAX).unwrap();
    quick.close().unwrap();
    assert_eq!(slow.next_failure(Duration::MAX).unwrap().kind, FailureKind::Closed);
    slow.connect_all(&[to_quick], Duration::MAX).unwrap();
}

fn counters_count_each_message_once(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    assert_eq!(a.peer_info(peer(a, b)).unwrap().state, PeerState::Idle);
    let lens = [0, SHORT, 4000, 60_000, LONG];
    for to in [b, a] {
        for len in lens {
            let expected = to.start_recv(7, vec![0; len]);
            world.post(a, to, 7, &vec![0; len]);
            world.message(expected);
            let early = a.start_send(peer(a, to), 7, vec![0; len], Completion::Delivered);
            world.until(|| to.peek(7, Duration::ZERO).unwrap().is_some());
            world.recv(to, 7, len);
            world.wait(early).unwrap();
        }
        let (sent, received) = (a.peer_info(peer(a, to)).unwrap().sent, to.peer_info(peer(to, a)).unwrap().received);
        assert_eq!((sent.messages, sent.bytes), (10, 2 * lens.iter().sum::<usize>() as u64));
        assert_eq!(sent, received);
    }
    let info = a.peer_info(peer(a, b)).unwrap();
    assert_eq!((info.link, info.received.messages, info.failure.is_none()), (Some(link), 0, true));
}

fn a_watched_peers_death_is_noticed_without_traffic(link: LinkKind) {
    let endpoint = open(link);
    let mut remotes = [(); 3].map(|()| Remote::spawn(&endpoint, link, Role::Idle, 0));
    let [connected, unconnected, unwatched] = remotes.each_ref().map(|remote| remote.peer);
    endpoint.connect_all(&[connected], Duration::MAX).unwrap();
    remotes.iter_mut().skip(1).for_each(Remote::kill);
    [connected, unconnected].into_iter().for_each(|peer| endpoint.watch(peer).unwrap());
    remotes[0].kill();

    let mut dead = Vec::new();
    while dead.len() < 2 {
        let failure = endpoint.next_failure(10 * promptly()).unwrap();
        dead.extend((failure.kind == FailureKind::Unreachable).then_some(failure.peer));
    }
    assert!(dead.contains(&connected) && dead.contains(&unconnected));
    assert_eq!(endpoint.peer_info(connected).unwrap().state, PeerState::Failed);
    assert_eq!(endpoint.peer_info(unwatched).unwrap().state, PeerState::Idle);
    assert!(endpoint.watch(connected).is_err() && endpoint.next_failure(Duration::ZERO).is_none());
}

fn a_slower_link_is_explained_and_a_demanded_one_is_never_replaced(link: LinkKind) {
    let (free, bound) = (open_with(&[LinkKind::Shm, link]), open(link));
    free.send_until(peer(&free, &bound), 7, &[], Completion::Delivered).unwrap();
    for (at, other, reason) in [(&free, &bound, "allows no better link"), (&bound, &free, "HAWSER_LINKS here is tcp")] {
        let info = at.peer_info(peer(at, other)).unwrap();
        assert!(info.link == Some(link) && info.link_reason.as_ref().unwrap().contains(reason), "{info:?}");
    }
    #[cfg(feature = "verbs")]
    match hawser_transport::Endpoint::with_settings(&crate::harness::settings().with_links(&[LinkKind::Verbs])) {
        Ok(demanding) => assert!(demanding.send(peer(&demanding, &free), 7, &[]).is_err()),
        Err(error) => assert!(error.to_string().contains("RDMA"), "{error}"),
    }
}
