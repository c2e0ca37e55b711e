//! An order for measuring every pair of hosts in which no host has two measurements at a time.

/// In round `r`, a host meets the one whose number adds up with its own to `r`. That may be itself.
pub fn pairs_in(round: usize, hosts: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..hosts).map(move |first| (first, (round + hosts - first) % hosts)).filter(|(first, second)| first <= second)
}

#[test]
fn as_many_rounds_as_hosts_have_each_pair_once_and_no_host_twice() {
    for hosts in 1..10 {
        let mut all = Vec::new();
        for round in 0..hosts {
            let pairs: Vec<_> = pairs_in(round, hosts).collect();
            assert!((0..hosts).all(|host| pairs.iter().filter(|(a, b)| *a == host || *b == host).count() == 1));
            all.extend(pairs);
        }
        all.sort_unstable();
        assert_eq!(all, (0..hosts).flat_map(|a| (a..hosts).map(move |b| (a, b))).collect::<Vec<_>>());
    }
}
