//! Endpoints on the bench of cards, where Soft-RoCE has the limits and the quirks of real ones.

use dapl_core::{Close, ReadLimits};
use test_support::cards::{count, counted, on_each};

use crate::harness::World;

on_links!([verbs_scm]:
    no_receive_is_lost_with_a_queue_pair,
    the_receive_queue_grows_with_the_peers,
    a_card_lowers_the_read_limits,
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
