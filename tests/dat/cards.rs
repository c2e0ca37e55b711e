//! Endpoints on the bench of cards, where Soft-RoCE has the limits and the quirks of real ones.

use std::time::Duration;

use dapl_core::engine::{Adapter, Buffer, Engine, EpId, Event, Handler, Head, Loan};
use dapl_core::{Close, ConnectionEvent, DeviceEvent, DtoError, ReadLimits, Target};
use test_support::cards::{count, counted, on_each, raise};

use crate::harness::World;

on_links!([verbs_scm]:
    no_receive_is_lost_with_a_queue_pair,
    a_queue_pair_is_not_destroyed_while_its_port_is_down,
    the_receive_queue_grows_with_the_peers,
    a_card_lowers_the_read_limits,
    a_caller_that_never_polls_still_sends_each_message_in_one_piece,
);

fn no_receive_is_lost_with_a_queue_pair(world: &World) {
    on_each(&["mlx5"], || {
        let (near, far) = (world.node(), world.node());
        for _ in 0..5 {
            let (sender, receiver) = (near.side(), far.side());
            sender.join(&receiver);
            let message = sender.region(b"late");
            (0..16).for_each(|cookie| sender.ep.post_send(&[message.segment(..)], cookie).unwrap_or_default());
            receiver.ep.disconnect(Close::Abrupt).unwrap();
        }
        assert_eq!(count("lost_receives"), 0);
    });
}

fn a_queue_pair_is_not_destroyed_while_its_port_is_down(world: &World) {
    const PORT_ACTIVE: i32 = 9;
    const PORT_ERR: i32 = 10;
    on_each(&["mlx5"], || {
        let node = world.node();
        let report = |raised, expected: DeviceEvent| {
            raise(raised);
            while !matches!(world.next(node.ia.async_evd()), dapl_core::Event::Device(event) if event == expected) {}
        };
        let (a, b) = (node.side(), node.side());
        a.join(&b);
        let connected = count("queue_entries");
        report(PORT_ERR, DeviceEvent::PortDown);
        drop((a, b));
        assert_eq!(count("queue_entries"), connected);

        let [made] = counted(["queue_pairs"], || {
            let (requester, psp) = (node.side(), node.listen());
            requester.ep.connect(&world.target(&psp), &[], Some(Duration::from_secs(1))).unwrap();
            assert_eq!(requester.connection_event(), ConnectionEvent::TimedOut);
        });
        assert!(made > 0);
        assert_eq!(count("queue_entries"), connected, "one that never connected is kept");

        report(PORT_ACTIVE, DeviceEvent::PortUp);
        assert!(count("queue_entries") < connected);
    });
}

fn the_receive_queue_grows_with_the_peers(world: &World) {
    on_each(&["mlx5,late_ms=0"], || {
        let node = world.node();
        let connect = || {
            let (a, b) = (node.side(), node.side());
            a.join(&b);
            (a, b)
        };
        let mut pairs = vec![connect()];
        let [added] = counted(["receives"], || pairs.extend((0..32).map(|_| connect())));
        assert!(added >= 64, "{added}");
    });
}

fn a_card_lowers_the_read_limits(world: &World) {
    on_each(&["mlx5,max_qp_rd_atom=4"], || {
        let (a, b) = world.pair();
        let lowered = ReadLimits { incoming: 4, outgoing: 4 };
        assert_eq!([a.ep.read_limits(), b.ep.read_limits()], [lowered; 2]);
    });
}

/// Accepts every request, and counts what arrives.
#[derive(Default)]
struct Tally {
    open: Vec<EpId>,
    arrivals: usize,
}

impl Handler for Tally {
    fn event(&mut self, adapter: &mut Adapter, event: Event) {
        match event {
            Event::Request { cr, .. } => {
                let ep = adapter.create_ep(0, 0);
                adapter.accept(cr, ep, &[]).unwrap();
            }
            Event::Connection { ep, event: ConnectionEvent::Established(_), .. } => self.open.push(ep),
            _ => {}
        }
    }

    fn arrived(&mut self, _: u64, _: &Head, _: &mut Loan<'_>) -> Result<(), DtoError> {
        self.arrivals += 1;
        Ok(())
    }

    fn landed(&mut self, _: u64, _: Buffer) {}
}

fn a_caller_that_never_polls_still_sends_each_message_in_one_piece(world: &World) {
    const CONNECTIONS: usize = 3;
    const BURST: usize = 40;
    on_each(&["mlx5"], || {
        // It has no helper thread to poll for it.
        let engine = Engine::unattended(&world.settings(), Tally::default()).unwrap();
        let state = &mut *engine.lock();
        let (_, qualifier) = state.adapter.listen(None, None, 0).unwrap();
        let target = Target { address: state.adapter.address().clone(), qualifier, secret: None };
        for _ in 0..CONNECTIONS {
            let ep = state.adapter.create_ep(0, 0);
            state.adapter.connect(ep, target.clone(), &[], None).unwrap();
        }
        while state.handler.open.len() < 2 * CONNECTIONS {
            state.progress();
        }
        let body = Buffer::from(Box::<[u8]>::from([0; 1000]));
        for &ep in &state.handler.open {
            (0..BURST).for_each(|_| state.adapter.inject(ep, [0; 3], &body));
        }
        while state.handler.arrivals < 2 * CONNECTIONS * BURST {
            state.progress();
        }
        assert_eq!(count("sends"), 2 * CONNECTIONS * BURST);
    });
}
