//! Every rank connects to every other at once, and then disconnects.

use std::env;
use std::time::Duration;

use dapl_core::Close;
use dapl_core::sim::Datagrams;

use crate::cluster::{Cluster, DISCONNECTED, ESTABLISHED, Seen};

const RANKS: usize = 128;
const FAULTS: Datagrams =
    Datagrams { loss_rate: 0.2, duplication_rate: 0.2, max_delay: Duration::from_millis(60), retries: 30 };

/// `UCM_SEEDS=200` runs more.
fn seeds() -> u64 {
    env::var("UCM_SEEDS").map_or(3, |count| count.trim().parse().expect("UCM_SEEDS is a number"))
}

/// Each pair once, with the requester first. Every rank plays both parts.
fn pairs() -> impl Iterator<Item = (usize, usize)> {
    (0..RANKS).flat_map(|a| (0..a).map(move |b| if (a + b) % 2 == 0 { (a, b) } else { (b, a) }))
}

#[test]
fn each_side_sees_one_established_and_one_disconnected_and_no_state_remains() {
    for seed in 0..seeds() {
        let (cluster, mut random) = (Cluster::new(RANKS, seed, FAULTS), fastrand::Rng::with_seed(seed));
        let closes = [Close::Abrupt, Close::Graceful];
        // Half the pairs have a side that closes at once, while copies of the handshake are still about.
        let mut hasty = Vec::new();
        for (from, to) in pairs() {
            if random.bool() {
                let (rank, peer) = if random.bool() { (from, to) } else { (to, from) };
                cluster.engines[rank].lock().handler.plans[peer] = random.choice(closes);
                hasty.push((rank, peer));
            }
            cluster.connect(from, to);
        }
        cluster.run();
        // Of the others, one side or both close in the same instant.
        for (from, to) in pairs() {
            let sides = [(from, to), (to, from)];
            for &(rank, peer) in &sides[random.choice([0..1, 1..2, 0..2]).unwrap()] {
                let close = random.choice(closes).unwrap();
                cluster.with_ep(rank, peer, |adapter, ep| adapter.disconnect(ep, close)).unwrap();
            }
        }
        cluster.expect_nothing_left();

        hasty.sort();
        for (from, to) in pairs() {
            for (rank, peer) in [(from, to), (to, from)] {
                let request = (rank == to).then_some(Seen::Request);
                let message = hasty.binary_search(&(peer, rank)).is_ok().then_some(Seen::Message);
                let expected: Vec<_> =
                    [request, Some(ESTABLISHED), message, Some(DISCONNECTED)].into_iter().flatten().collect();
                assert_eq!(cluster.seen(rank, peer), expected, "seed {seed}: rank {rank}, of peer {peer}");
            }
        }
    }
}
