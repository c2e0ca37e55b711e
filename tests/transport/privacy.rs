//! A shm peer of another user, or one that came by a well-known address, shares no memory with any other peer.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use hawser_transport::raw::SharedSegment;
use hawser_transport::{Address, Endpoint, LinkKind, Selector};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, open, payload, settings, tags};

test_on!([shm]: clients_of_a_well_known_address_share_nothing, another_user_shares_nothing, another_user_is_kept_out_of_the_hosts_segment);

/// The inodes of the memory that a process maps.
fn memory_of(remote: &Remote) -> BTreeSet<String> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", remote.pid())).unwrap();
    let shared = maps.lines().filter(|line| line.contains("memfd:hawser"));
    shared.map(|line| line.split_whitespace().nth(4).unwrap().to_owned()).collect()
}

/// Has each remote echo a long message. The last must then share nothing with the first two.
fn check(endpoint: &Endpoint, remotes: &[Remote; 3], first_two_share: bool) {
    for remote in remotes {
        endpoint.send(remote.peer, tags::DATA, &payload(1, LONG)).unwrap();
        let echo = endpoint.start_recv(Selector::tagged(tags::DATA).from(remote.peer), vec![0; LONG]);
        assert!(echo.wait().1 == payload(1, LONG));
    }
    let (_, segment) = SharedSegment::create(4096).unwrap();
    let is_passed = |to: &Remote| endpoint.raw_parts().0.with(|access| access.pass_segment(to.peer, &segment)).is_ok();
    let [first, second, last] = remotes.each_ref().map(memory_of);
    assert_eq!(!first.is_disjoint(&second), first_two_share);
    assert!(!last.is_empty() && last.is_disjoint(&first) && last.is_disjoint(&second));
    assert_eq!(remotes.each_ref().map(is_passed), [first_two_share, first_two_share, false]);
}

fn can_change_user() -> bool {
    let can = Command::new("true").uid(1).status().is_ok();
    if !can {
        test_support::skip("only root can start a process as another user");
    }
    can
}

fn make_the_last_another_user(index: usize, command: &mut Command) {
    if index == 2 {
        command.uid(1);
    }
}

fn clients_of_a_well_known_address_share_nothing(link: LinkKind) {
    let at = Address::well_known((Ipv4Addr::LOCALHOST, 0).into());
    let server = Endpoint::open_at(&settings().with_links(&[link]), &at).unwrap();
    check(&server, &[(); 3].map(|()| Remote::spawn(&server, link, Role::Echo, LONG)), false);
}

fn another_user_shares_nothing(link: LinkKind) {
    if can_change_user() {
        let endpoint = open(link);
        let spawn = |index| {
            Remote::spawn_with(&endpoint, link, Role::Echo, LONG, |command| make_the_last_another_user(index, command))
        };
        check(&endpoint, &[0, 1, 2].map(spawn), true);
    }
}

fn another_user_is_kept_out_of_the_hosts_segment(link: LinkKind) {
    if can_change_user() {
        let endpoint = open(link);
        check(&endpoint, &Remote::spawn_members(&endpoint, [(Role::Echo, LONG); 3], make_the_last_another_user), true);
    }
}
