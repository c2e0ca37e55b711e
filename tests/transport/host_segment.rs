//! Endpoints that connect in their host's segment, with no socket.

use std::time::Duration;

use hawser_transport::{Completion, Endpoint, FailureKind, LinkKind, Selector};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::remote::Remote;
use crate::harness::{
    Footprint, LONG, Role, SHORT, failure_of, host_segment, log, open, payload, peer, promptly, tags,
};

test_on!([shm]:
    all_pairs_connect_with_no_descriptor_and_little_memory,
    a_death_is_noticed_past_a_stopped_member,
    a_forked_child_does_not_hide_a_death,
    what_a_dead_member_sent_still_arrives,
    a_broken_pair_connects_again_by_a_handshake,
    a_member_that_did_not_join_is_still_reached,
    closing_is_no_death,
);

/// So many endpoints of this process, of which the first `joining` join.
fn members(count: usize, joining: usize) -> Vec<Endpoint> {
    let all: Vec<_> = (0..count).map(|_| open(LinkKind::Shm)).collect();
    host_segment::offer(&all[0], &all.iter().map(host_segment::prepare).collect::<Vec<_>>());
    let addresses: Vec<_> = all.iter().flat_map(|member| member.address().to_bytes()).collect();
    all[..joining].iter().for_each(|member| host_segment::join(member, &addresses).unwrap());
    all
}

fn check_delivery(from: &Endpoint, to: &Endpoint, len: usize) {
    let receive = to.start_recv(tags::DATA, vec![0; len]);
    from.send(peer(from, to), tags::DATA, &payload(1, len)).unwrap();
    assert!(receive.wait().1 == payload(1, len));
}

fn all_pairs_connect_with_no_descriptor_and_little_memory(_: LinkKind) {
    // More than one word of a bitmap holds.
    const COUNT: usize = 70;
    let before = Footprint::now();
    let all = members(COUNT, COUNT);
    let joined = Footprint::now();
    for (number, from) in (0u8..).zip(&all) {
        all.iter().for_each(|to| from.send(peer(from, to), tags::DATA, &[number; SHORT]).unwrap());
    }
    for to in &all {
        for (number, from) in (0u8..).zip(&all) {
            let mut bytes = [0; SHORT];
            to.recv(Selector::tagged(tags::DATA).from(peer(to, from)), &mut bytes).unwrap();
            assert_eq!(bytes, [number; SHORT]);
        }
    }
    assert_eq!(Footprint::now(), joined);
    let for_each_pair = Footprint::memory("Pss_Shmem") / (COUNT * (COUNT - 1) / 2);
    assert!(for_each_pair < 2 << 10, "{for_each_pair} bytes");
    check_delivery(&all[COUNT - 1], &all[1], LONG);
    drop(all);
    assert_eq!(Footprint::now(), before);
    assert_eq!(log::lines(), [""; 0]);
}

fn a_death_is_noticed_past_a_stopped_member(link: LinkKind) {
    let endpoint = open(link);
    let [stopped, mut victim] = Remote::spawn_members(&endpoint, [(Role::Echo, LONG), (Role::Idle, 0)], |_, _| {});
    let sockets = Footprint::now().sockets;
    stopped.stop();
    let start = |to: &Remote| endpoint.start_send(to.peer, tags::DATA, payload(0, LONG), Completion::Matched);
    let (mut to_stopped, mut to_victim) = (start(&stopped), start(&victim));
    assert!(!to_victim.test_for(promptly() / 2));
    assert_eq!(Footprint::now().sockets, sockets);

    victim.kill();
    assert!(to_victim.test_for(promptly()));
    let failure = failure_of(victim.peer, &victim.address, to_victim.wait().0);
    assert!(failure.to_string().contains(&format!("pid {}", victim.pid())), "{failure}");
    assert!(!to_stopped.test());
    stopped.resume();
    to_stopped.wait().0.unwrap();
    assert!(endpoint.start_recv(tags::DATA, vec![0; LONG]).wait().1 == payload(0, LONG));
}

fn a_forked_child_does_not_hide_a_death(link: LinkKind) {
    let endpoint = open(link);
    let [mut parent] = Remote::spawn_members(&endpoint, [(Role::Fork, 0)], |_, _| {});
    let mut child = [0; 4];
    endpoint.recv(tags::DATA, &mut child).unwrap();
    parent.kill();
    let failure = endpoint.next_failure(promptly());
    kill_process(Pid::from_raw(i32::from_le_bytes(child)).unwrap(), Signal::KILL).unwrap();
    assert_eq!(failure.map(|failure| failure.kind), Some(FailureKind::Broken));
}

fn what_a_dead_member_sent_still_arrives(link: LinkKind) {
    const LEN: usize = 100;
    let endpoint = open(link);
    let [mut sender] = Remote::spawn_members(&endpoint, [(Role::BurstThenCompute, LEN)], |_, _| {});
    // The lock keeps the helper thread from reading the ring first.
    endpoint.raw_parts().0.with(|_| {
        sender.wait_until_done();
        sender.kill();
    });
    assert!(endpoint.next_failure(promptly()).is_some());
    for number in 0..Role::BURST {
        let mut bytes = [0; LEN];
        endpoint.recv(tags::DATA, &mut bytes).unwrap();
        assert!(bytes[..] == payload(number, LEN));
    }
}

fn a_broken_pair_connects_again_by_a_handshake(_: LinkKind) {
    let all = members(2, 2);
    check_delivery(&all[0], &all[1], LONG);
    assert!(all[0].provoke_dto_error(peer(&all[0], &all[1])));
    all.iter().for_each(|member| assert_eq!(member.next_failure(promptly()).unwrap().kind, FailureKind::Broken));
    check_delivery(&all[1], &all[0], LONG);
    check_delivery(&all[0], &all[1], LONG);
}

fn a_member_that_did_not_join_is_still_reached(_: LinkKind) {
    let all = members(3, 2);
    for (from, to) in [(0, 2), (2, 1), (1, 0)] {
        check_delivery(&all[from], &all[to], LONG);
    }
}

fn closing_is_no_death(_: LinkKind) {
    let mut all = members(3, 3);
    check_delivery(&all[0], &all[1], SHORT);
    let never_connected = peer(&all[0], &all[2]);
    all.truncate(1);
    assert_eq!(all[0].next_failure(promptly()).unwrap().kind, FailureKind::Closed);
    assert!(all[0].next_failure(Duration::from_millis(300)).is_none());
    assert!(all[0].send_until(never_connected, tags::DATA, &[], Completion::Delivered).is_err());
}
