//! Containers that forbid a system call, from the start or later.

use std::thread;

use hawser_transport::LinkKind::{self, Shm, Tcp};
use hawser_transport::{Collective, Completion, Endpoint, Operator, Reduction};

use crate::harness::{LONG, SHORT, forbid, log, open, open_with, payload, peer, settings};

test_on!([shm, tcp]: calls_that_only_bring_speed_can_be_forbidden_at_any_time);
test_on!([tcp]: without_shared_memory_tcp_serves_and_the_user_is_told);

/// Messages and a collective, each side on a thread of its own.
fn converse(a: &Endpoint, b: &Endpoint) {
    let play = |me: &Endpoint, other: &Endpoint| {
        for len in [SHORT, LONG].repeat(10) {
            let (sent, mut buffer) = (payload(len as u64, len), vec![0; len]);
            let send = me.start_send(peer(me, other), 7, sent.clone(), Completion::Buffered);
            me.recv(7, &mut buffer).unwrap();
            assert!(send.wait().0.is_ok() && buffer == sent);
        }
        let (sum, mut values) = (Operator::new(Reduction::Sum).unwrap(), vec![1u8; 100_000]);
        let mut group = me.group(&[peer(me, a), peer(me, b)], 0).unwrap();
        group.run(Collective::Allreduce(&sum), &mut values[..]).unwrap();
        assert!(values == [2; 100_000]);
    };
    thread::scope(|scope| {
        scope.spawn(|| play(a, b));
        play(b, a);
    });
}

fn calls_that_only_bring_speed_can_be_forbidden_at_any_time(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    converse(&a, &b);
    forbid(&[libc::SYS_membarrier, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_userfaultfd]);
    converse(&a, &b);
    converse(&open(link), &open(link));
    assert_eq!(log::lines(), [""; 0]);
}

fn without_shared_memory_tcp_serves_and_the_user_is_told(_: LinkKind) {
    let [a, b, c] = [(); 3].map(|()| open_with(&[Shm, Tcp]));
    forbid(&[libc::SYS_memfd_create]);
    for (one, other) in [(&a, &b), (&c, &open_with(&[Shm, Tcp]))] {
        converse(one, other);
        assert_eq!(one.link(peer(one, other)), Some(Tcp));
    }
    assert!(log::lines().iter().any(|line| line.contains("system-call filter")), "{:?}", log::lines());
    let error = Endpoint::with_settings(&settings().with_links(&[Shm])).unwrap_err();
    assert!(error.to_string().contains("system-call filter"), "{error}");
}
