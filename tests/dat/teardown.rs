//! Closing an IA, in this process and in a forked child.

use std::any::Any;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;
use std::{fs, thread};

use dapl_core::ConnectionEvent::{Disconnected, PeerRejected, Unreachable};
use dapl_core::DtoError::Flushed;
use dapl_core::Operation::{Receive, Send};
use dapl_core::{Close, EpState, Error, Evd, Ia, LinkKind, Manager, Psp, Settings, Srq};

use crate::harness::{Decoy, Node, PATIENCE, Side, World, in_own_process};

on_every_link!(
    closing_an_ia_frees_everything_in_any_order,
    connections_that_come_and_go_leave_nothing_behind,
    tearing_down_again_has_no_effect,
);
on_real_links!(objects_keep_their_ia_open, a_forked_child_tears_nothing_down, a_forked_child_keeps_no_connection_open,);
on_links!([shm, verbs]: an_endpoint_that_no_link_can_serve_fails_and_is_freed);

/// What IAs hold, as the kernel or the simulator counts it.
#[derive(Debug, PartialEq)]
enum Census {
    Real { descriptors: usize, threads: usize, shared_mappings: usize },
    Simulated { streams: usize },
}

impl Census {
    fn of(world: &World) -> Self {
        let count = |directory| fs::read_dir(directory).unwrap().count();
        match &world.network {
            Some(network) => Self::Simulated { streams: network.open_streams() },
            None => Self::Real {
                descriptors: count("/proc/self/fd"),
                threads: count("/proc/self/task"),
                shared_mappings: fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count(),
            },
        }
    }

    /// A joined thread stays listed for a moment, and a connection's last bytes may still be leaving.
    #[track_caller]
    fn returns(&self, world: &World) {
        let deadline = Instant::now() + PATIENCE;
        while Self::of(world) != *self && Instant::now() < deadline {
            world.step();
            thread::yield_now();
        }
        assert_eq!(Self::of(world), *self);
    }
}

/// Objects of two IAs in every stage of a connection's life, with work in flight.
fn clutter(client: &Node<'_>, server: &Node<'_>) -> Vec<Box<dyn Any>> {
    let psp = server.listen();
    let [(a, b), (c, d), (e, f)] = [(); 3].map(|()| (client.side(), server.side()));
    for (requester, accepter) in [(&a, &b), (&c, &d), (&e, &f)] {
        requester.join(accepter);
    }
    a.send(&vec![1; 1 << 20], 0);
    let inbox = a.receive(8, 1);
    c.ep.disconnect(Close::Graceful).unwrap();
    e.ep.disconnect(Close::Abrupt).unwrap();

    let [undecided, queued, dialling, unused] = [(); 4].map(|()| client.side());
    undecided.dial(&psp, &[]);
    let cr = server.request();
    queued.dial(&psp, &[]);
    server.world.until_queued(&server.requests, 1);
    let decoy = Decoy::new(server);
    dialling.ep.connect(&decoy.target, &[], None).unwrap();
    assert_is!(Psp::new(&server.ia, &server.requests, Some(psp.qualifier()), None), Err(_));
    let srq = Srq::new(&client.pz).unwrap();
    srq.post_receive(&[inbox.segment(..)], 2).unwrap();

    let mut objects: Vec<Box<dyn Any>> = vec![Box::new(cr), Box::new(inbox), Box::new(srq), Box::new(psp)];
    for Side { ep, evd, .. } in [a, b, c, d, e, f, undecided, queued, unused] {
        objects.extend([Box::new(ep) as Box<dyn Any>, Box::new(evd)]);
    }
    objects.push(Box::new((dialling.ep, decoy)));
    objects
}

fn closing_an_ia_frees_everything_in_any_order(world: &World) {
    in_own_process(world, || {
        if world.settings().manager == Manager::Cma {
            // librdmacm keeps each device open from its first use until the process ends, and there may be two.
            let threads = || fs::read_dir("/proc/self/task").unwrap().count();
            let alone = threads();
            for _ in 0..2 {
                drop(world.node().listen());
            }
            world.until(|| (threads() == alone).then_some(()));
        }
        let before = Census::of(world);
        for seed in 0..if world.has_card() { 3 } else { 8 } {
            let nodes = [world.node(), world.node()];
            let mut objects = clutter(&nodes[0], &nodes[1]);
            for Node { ia, pz, requests, .. } in nodes {
                objects.extend([Box::new(ia) as Box<dyn Any>, Box::new(pz), Box::new(requests)]);
            }
            assert_ne!(Census::of(world), before);
            fastrand::Rng::with_seed(seed).shuffle(&mut objects);
            drop(objects);
            before.returns(world);
        }
    });
}

fn connections_that_come_and_go_leave_nothing_behind(world: &World) {
    in_own_process(world, || {
        let (client, server) = (world.node(), world.node());
        let before = Census::of(world);
        for _ in 0..if world.has_card() { 2 } else { 5 } {
            drop(clutter(&client, &server));
            drop(server.request());
        }
        world.settle();
        before.returns(world);
    });
}

/// Each object is ended by a call and again by its drop, by when another may have taken its place.
fn tearing_down_again_has_no_effect(world: &World) {
    let (a, b) = world.pair();
    let psp = b.listen();
    a.ep.disconnect(Close::Abrupt).unwrap();
    assert_eq!([a.connection_event(), b.connection_event()], [Disconnected, Disconnected]);
    let (rejected, c, d) = (a.side(), a.side(), b.side());
    rejected.dial(&psp, &[]);
    let answered = b.request();
    answered.reject(&[]).unwrap();
    assert_is!(rejected.connection_event(), PeerRejected(_));

    c.dial(&psp, &[]);
    let cr = b.request();
    drop((answered, rejected));
    c.accepted_by(&d, &cr);
    drop((cr, a, b, Ia::clone(&c.ia), Ia::clone(&d.ia)));
    c.reaches(&d);
}

fn objects_keep_their_ia_open(world: &World) {
    let (a, b) = world.pair();
    let inbox = b.receive(4, 0);
    let Side { ep, evd, node } = b;
    drop((node, evd));
    a.send(b"open", 1);
    a.completes(Send, 1, Ok(4));
    world.until(|| (inbox.segment(..1).to_vec().unwrap() != [0]).then_some(()));
    drop(ep);
    assert_eq!(inbox.segment(..).to_vec().unwrap(), b"open");
}

fn an_endpoint_that_no_link_can_serve_fails_and_is_freed(world: &World) {
    in_own_process(world, || {
        let (a, b) = (world.node().side(), world.node().side());
        let tcp_ia = Ia::open(&Settings::default().with_links(&[LinkKind::Tcp])).unwrap();
        let psp = Psp::new(&tcp_ia, &Evd::new(&tcp_ia, 1).unwrap(), None, None).unwrap();
        let tcp_only = psp.target();
        let before = Census::of(world);
        a.side().ep.connect(tcp_only, &[], None).unwrap();
        a.receive(1, 0);
        a.ep.connect(tcp_only, &[], None).unwrap();
        a.completes(Receive, 0, Err(Flushed));
        assert_is!(a.connection_event(), Unreachable(why) if why.contains("HAWSER_LINKS"));
        assert_eq!(Census::of(world), before);
        a.ep.reset().unwrap();
        a.join(&b);
    });
}

/// A forked copy of this process.
struct Fork(libc::pid_t);

impl Fork {
    /// Gives `value` to `child` in a new process, and back to the caller in this one.
    fn run<T>(value: T, child: impl FnOnce(T)) -> (Self, T) {
        // SAFETY: no other test runs in this process, and the child never returns into the harness.
        match unsafe { libc::fork() } {
            0 => {
                // SAFETY: the alarm's default action ends a child that hangs.
                unsafe { libc::alarm(30) };
                let failed = panic::catch_unwind(AssertUnwindSafe(|| child(value))).is_err();
                // SAFETY: ends the child without the parent's exit handlers.
                unsafe { libc::_exit(failed.into()) }
            }
            -1 => panic!("cannot fork"),
            pid => (Self(pid), value),
        }
    }

    fn assert_success(self) {
        let mut status = -1;
        // SAFETY: reaps this test's own child.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        assert_eq!(status, 0, "the child failed");
    }
}

fn a_forked_child_tears_nothing_down(world: &World) {
    in_own_process(world, || {
        let (a, b) = world.pair();
        let (psp, c) = (b.listen(), a.side());
        c.dial(&psp, &[]);
        let cr = b.request();
        let inbox = b.receive(4, 0);
        let (child, (a, b, c, psp, cr, _inbox)) = Fork::run((a, b, c, psp, cr, inbox), |inherited| {
            let (a, b, .., cr, inbox) = &inherited;
            assert_is!(a.ep.post_send(&[], 0), Err(Error::InvalidState(_)));
            assert_is!(a.ep.disconnect(Close::Abrupt), Err(Error::InvalidState(_)));
            assert_is!(b.evd.dequeue(), Err(Error::InvalidState(_)));
            assert_is!(b.evd.wait(1, None), Err(Error::InvalidState(_)));
            assert_is!(cr.reject(&[]), Err(Error::InvalidState(_)));
            assert_is!(inbox.write(0, b"x"), Err(Error::InvalidState(_)));
            assert_eq!(a.ep.state(), EpState::Disconnected);
            let own = Ia::open(&Settings::default()).unwrap();
            drop(inherited);
            drop(own);
        });
        child.assert_success();
        a.send(b"goes", 1);
        b.completes(Receive, 0, Ok(4));
        c.accepted_by(&b.side(), &cr);
        let d = a.side();
        d.dial(&psp, &[]);
        d.accepted_by(&b.side(), &b.request());
    });
}

fn a_forked_child_keeps_no_connection_open(world: &World) {
    in_own_process(world, || {
        let (a, b) = world.pair();
        let psp = b.listen();
        let (child, (mut parent_end, _)) = Fork::run(UnixStream::pair().unwrap(), |(parent_end, mut own_end)| {
            drop(parent_end);
            own_end.write_all(b"!").unwrap();
            io::copy(&mut own_end, &mut io::sink()).unwrap();
        });
        parent_end.read_exact(&mut [0]).unwrap();
        let qualifier = psp.qualifier();
        drop((psp, b));
        assert_eq!(a.connection_event(), Disconnected);
        Psp::new(&a.ia, &a.requests, Some(qualifier), None).unwrap();
        drop(parent_end);
        child.assert_success();
    });
}
