//! Endpoints among threads, and across `fork`.

use std::thread;
use std::time::Duration;

use hawser_transport::{Completion, Error, LinkKind, Selector};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, failure_of, open, payload, peer, promptly, tags};

test_on!([shm, tcp, verbs]:
    many_threads_share_an_endpoint,
    threads_that_compete_for_messages_get_each_once,
    an_endpoint_moves_between_threads,
    a_forked_child_may_drop_what_it_inherits,
    a_forked_child_keeps_no_connection_open,
);

fn many_threads_share_an_endpoint(link: LinkKind) {
    let (a, b) = (&open(link), &open(link));
    let len_of = |n: u64| if n % 50 == 49 { LONG / 4 } else { SHORT };
    thread::scope(|scope| {
        for tag in 0..8 {
            // Every other pair of threads talks within one endpoint.
            let other = if tag % 2 == 0 { b } else { a };
            scope.spawn(move || {
                for n in 0..200 {
                    let (sent, mut echo) = (payload(tag << 32 | n, len_of(n)), vec![0; len_of(n)]);
                    a.send(peer(a, other), tag, &sent).unwrap();
                    a.recv(100 + tag, &mut echo).unwrap();
                    assert!(echo == sent);
                }
            });
            scope.spawn(move || {
                for n in 0..200 {
                    let (status, bytes) = other.start_recv(tag, vec![0; len_of(n)]).wait();
                    other.start_send(status.unwrap().source, 100 + tag, bytes, Completion::Matched).wait().0.unwrap();
                }
            });
        }
    });
}

fn threads_that_compete_for_messages_get_each_once(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let take = |claims: bool| {
        let mut bytes = [0; 4];
        let result = match claims {
            true => b.claim(7, Duration::MAX).unwrap().unwrap().recv(&mut bytes),
            // A timeout races with the arrival, and must not lose it.
            false => b.recv_timeout(7, &mut bytes, Duration::from_micros(20)),
        };
        (!matches!(result, Err(Error::TimedOut))).then(|| result.map(|_| u32::from_le_bytes(bytes)).unwrap())
    };
    let mut taken: Vec<_> = thread::scope(|scope| {
        let takers = [true, true, false, false]
            .map(|claims| scope.spawn(move || (0..).filter_map(|_: u64| take(claims)).take(1000).collect::<Vec<_>>()));
        (0..4000u32).for_each(|n| a.send(peer(&a, &b), 7, &n.to_le_bytes()).unwrap());
        takers.into_iter().flat_map(|taker| taker.join().unwrap()).collect()
    });
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..4000));
}

fn an_endpoint_moves_between_threads(link: LinkKind) {
    let mut endpoint = open(link);
    let remote = Remote::spawn(&endpoint, link, Role::Echo, 1);
    for n in 0..20 {
        let turn = thread::spawn(move || {
            for _ in 0..100 {
                let mut echo = [0];
                endpoint.send(remote.peer, tags::DATA, &[n]).unwrap();
                endpoint.recv(tags::DATA, &mut echo).unwrap();
                assert_eq!(echo, [n]);
            }
            endpoint
        });
        endpoint = turn.join().unwrap();
    }
    endpoint.close().unwrap();
}

/// `None` in the child.
fn fork() -> Option<Pid> {
    // SAFETY: the children only drop transport objects or pause, and leave by `_exit` or a signal.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    Pid::from_raw(pid)
}

fn a_forked_child_may_drop_what_it_inherits(link: LinkKind) {
    let endpoint = open(link);
    let remote = Remote::spawn(&endpoint, link, Role::Echo, LONG);
    endpoint.send(remote.peer, tags::DATA, &payload(0, LONG)).unwrap();
    let claimed = endpoint.claim(tags::DATA, Duration::MAX).unwrap().unwrap();
    let receive = endpoint.start_recv(tags::DATA, vec![0; LONG]);
    let Some(child) = fork() else {
        drop((claimed, receive));
        drop(endpoint);
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    };
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));

    assert!(claimed.start_recv(vec![0; LONG]).wait().1 == payload(0, LONG));
    endpoint.send(remote.peer, tags::DATA, &payload(1, LONG)).unwrap();
    assert!(receive.wait().1 == payload(1, LONG));
    let newcomer = open(link);
    newcomer.send_until(peer(&newcomer, &endpoint), 7, &[], Completion::Delivered).unwrap();
}

fn a_forked_child_keeps_no_connection_open(link: LinkKind) {
    let endpoint = open(link);
    let mut remote = Remote::spawn(&endpoint, link, Role::Fork, 0);
    let mut orphan = [0; 4];
    endpoint.recv(tags::DATA, &mut orphan).unwrap();
    let mut receive = endpoint.start_recv(Selector::tagged(tags::UNUSED).from(remote.peer), vec![]);
    remote.kill();
    assert!(receive.test_for(promptly()));
    failure_of(remote.peer, &remote.address, receive.wait().0);
    failure_of(remote.peer, &remote.address, endpoint.send_until(remote.peer, 7, &[], Completion::Delivered));
    // This fails unless the child outlived its parent.
    kill_process(Pid::from_raw(i32::from_le_bytes(orphan)).unwrap(), Signal::KILL).unwrap();
}
