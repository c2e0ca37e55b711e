//! The choice of a path on verbs: which of this side's ports talks to which of the peer's.
//!
//! Addresses only say which pairs are likely. A probe says which work, and that is remembered for a while.

#![deny(unsafe_code)]

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use crate::types::{Grade, GradedPath, Path, PortInfo};

/// How long a proof stands for further connections along its path.
const PROOF_LIFETIME: Duration = Duration::from_secs(2);
/// How long a path that has failed is left alone.
const FAILURE_LIFETIME: Duration = Duration::from_secs(30);
/// After so many failed paths, a host is taken to have none. Each failure can take seconds.
const MAX_FAILURES: usize = 4;
/// The most paths that are listed for one host: rails, and others. Using one opens its port, which pins memory.
const MAX_RAILS: usize = 4;
const MAX_OTHER_PATHS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PortPair {
    /// Places in the two lists of ports, which are best first.
    pub own: usize,
    pub peer: usize,
    pub peer_port: PortInfo,
}

#[derive(Default)]
pub(super) struct PathHistory {
    /// The latest of each path, by this side's port and the peer's GID.
    outcomes: HashMap<(usize, [u8; 16]), Outcome>,
    /// When a path last failed, by this side's port and the ordinal of the peer's. That hints at other hosts' cables.
    failed_pairings: HashMap<(usize, u8), Duration>,
}

struct Outcome {
    result: Result<(), String>,
    time: Duration,
}

impl PortPair {
    fn key(&self) -> (usize, [u8; 16]) {
        (self.own, self.peer_port.gid)
    }

    pub fn path(&self) -> Path {
        Path::between_ports(self.own, self.peer_port.ip())
    }

    /// Higher is better.
    pub fn grade(&self, own: &[PortInfo]) -> (bool, bool, u16) {
        let (own, peer) = (&own[self.own], &self.peer_port);
        (own.is_infiniband(), own.has_address(), own.gigabits.get().min(peer.gigabits.get()))
    }
}

/// Every pair of ports that speak one protocol.
pub(super) fn possible_paths<'a>(own: &'a [PortInfo], peer: &'a [PortInfo]) -> impl Iterator<Item = PortPair> + 'a {
    let from = |own| peer.iter().enumerate().map(move |(peer, &peer_port)| PortPair { own, peer, peer_port });
    (0..own.len()).flat_map(from).filter(|path| own[path.own].may_reach(&path.peer_port))
}

/// The likeliest paths between two hosts' ports, best first, and the one that a connection has `taken`.
pub(in crate::cm) fn grade_port_pairs(
    own: &[PortInfo],
    peer: &[PortInfo],
    taken: Option<Path>,
    link: usize,
) -> Vec<GradedPath> {
    let mut pairs: Vec<_> = possible_paths(own, peer).collect();
    pairs.sort_by_key(|pair| {
        let own_port = &own[pair.own];
        (Reverse(pair.grade(own)), !own_port.shares_subnet(&pair.peer_port), own_port.ordinal != pair.peer_port.ordinal)
    });
    let has_common_subnet = pairs.iter().any(|pair| own[pair.own].shares_subnet(&pair.peer_port));
    let (mut rails, mut paths) = (Vec::<PortPair>::new(), Vec::new());
    for pair in pairs {
        let is_rail =
            rails.len() < MAX_RAILS && rails.iter().all(|rail| rail.own != pair.own && rail.peer != pair.peer);
        // Where some ports share a subnet, those that do not are seldom joined, and a card takes long to find that out.
        let is_likely = own[pair.own].shares_subnet(&pair.peer_port) || !has_common_subnet;
        if is_rail || (is_likely && paths.len() - rails.len() < MAX_OTHER_PATHS) || Some(pair.path()) == taken {
            let (is_infiniband, has_address, gigabits) = pair.grade(own);
            let merit = u32::from(is_infiniband) << 17 | u32::from(has_address) << 16 | u32::from(gigabits);
            paths.push(GradedPath { path: pair.path(), grade: Grade { link, within_link: !merit }, is_rail });
            rails.extend(is_rail.then_some(pair));
        }
    }
    // Under `cma` and `ucm` the peer names no ports.
    let unlisted = taken.filter(|taken| paths.iter().all(|listed| listed.path != *taken));
    paths.extend(unlisted.map(|path| GradedPath {
        path,
        grade: Grade { link, within_link: u32::MAX },
        is_rail: false,
    }));
    paths
}

impl PathHistory {
    /// The best path that has not lately failed.
    pub fn choose(&self, own: &[PortInfo], peer: &[PortInfo], now: Duration) -> Option<PortPair> {
        if self.failures(own, peer, now).count() >= MAX_FAILURES {
            return None;
        }
        possible_paths(own, peer).filter(|path| self.failure(path, now).is_none()).min_by_key(|path| {
            let (own_port, peer_port) = (&own[path.own], &path.peer_port);
            let pairing = self.failed_pairings.get(&(path.own, peer_port.ordinal));
            (
                Reverse(path.grade(own)),
                !own_port.shares_subnet(peer_port),
                pairing.is_some_and(|failed| now - *failed < FAILURE_LIFETIME),
                // Each side's own first choice is on its NUMA node, and open already.
                (path.own, path.peer) != (0, 0),
                // Where rails are not joined, each holds the same port of every host.
                own_port.ordinal != peer_port.ordinal,
            )
        })
    }

    pub fn is_proved(&self, path: &PortPair, now: Duration) -> bool {
        matches!(self.outcomes.get(&path.key()), Some(Outcome { result: Ok(()), time }) if now - *time < PROOF_LIFETIME)
    }

    pub fn record(&mut self, path: &PortPair, result: Result<(), String>, now: Duration) {
        if result.is_err() {
            self.failed_pairings.insert((path.own, path.peer_port.ordinal), now);
        }
        self.outcomes.insert(path.key(), Outcome { result, time: now });
    }

    /// The paths to a peer that have lately failed, and why.
    pub fn failures<'a>(
        &'a self,
        own: &'a [PortInfo],
        peer: &'a [PortInfo],
        now: Duration,
    ) -> impl Iterator<Item = (PortPair, &'a str)> {
        possible_paths(own, peer).filter_map(move |path| Some((path, self.failure(&path, now)?)))
    }

    /// Lets every path to a peer be tried again.
    pub fn forget(&mut self, own: &[PortInfo], peer: &[PortInfo]) {
        for path in possible_paths(own, peer) {
            self.outcomes.remove(&path.key());
        }
    }

    fn failure(&self, path: &PortPair, now: Duration) -> Option<&str> {
        match self.outcomes.get(&path.key())? {
            Outcome { result: Err(why), time } if now - *time < FAILURE_LIFETIME => Some(why),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    /// Ports on one subnet, in the order of a rank that prefers the one at `first`.
    fn rails(host: u8, count: u8, first: u8) -> Vec<PortInfo> {
        let port = |ordinal| PortInfo { ordinal, ..PortInfo::example(&format!("192.0.2.{host}{ordinal}"), 100) };
        (0..count).map(|place| port((first + place) % count)).collect()
    }

    /// The ordinals of the paths that are tried, until one `works`.
    fn tried(
        history: &mut PathHistory,
        own: &[PortInfo],
        peer: &[PortInfo],
        works: fn(u8, u8) -> bool,
    ) -> Vec<(u8, u8)> {
        let mut tried = Vec::new();
        while let Some(path) = history.choose(own, peer, NOW) {
            let (from, to) = (own[path.own].ordinal, path.peer_port.ordinal);
            tried.push((from, to));
            if works(from, to) {
                break;
            }
            history.record(&path, Err("silent".into()), NOW);
        }
        tried
    }

    #[test]
    fn a_shared_subnet_goes_before_each_sides_first_choice_and_speed_before_both() {
        let ports = |list: [(&str, u16); 2]| list.map(|(address, gigabits)| PortInfo::example(address, gigabits));
        let choice = |own, peer| PathHistory::default().choose(&ports(own), &ports(peer), NOW).map(|p| (p.own, p.peer));
        let own = [("192.0.2.1", 100), ("198.51.100.1", 100)];
        assert_eq!(choice(own, [("198.51.100.2", 100), ("192.0.2.2", 100)]), Some((0, 1)));
        assert_eq!(choice(own, [("192.0.2.2", 25), ("203.0.113.2", 100)]), Some((0, 1)));
        assert_eq!(choice(own, [("2001:db8::2", 100), ("fe80::2", 100)]), None);
    }

    #[test]
    fn rails_share_no_port_and_the_path_that_was_taken_is_listed() {
        let (own, peer) = (rails(1, 8, 2), rails(2, 8, 5));
        let taken = Path::between_ports(7, peer[0].ip());
        let paths = grade_port_pairs(&own, &peer, Some(taken), 0);
        let rails: Vec<_> = paths.iter().filter(|path| path.is_rail).map(|rail| rail.path.peer.to_string()).collect();
        assert_eq!(rails, ["192.0.2.22", "192.0.2.23", "192.0.2.24", "192.0.2.25"]);
        assert_eq!((paths.len(), paths[6].path), (7, taken));
    }

    #[test]
    fn rails_that_are_not_joined_cost_one_failure_for_all_hosts() {
        let (mut history, own) = (PathHistory::default(), rails(1, 8, 2));
        assert_eq!(tried(&mut history, &own, &rails(2, 8, 5), |from, to| from == to), [(2, 5), (2, 2)]);
        assert_eq!(tried(&mut history, &own, &rails(3, 8, 5), |from, to| from == to), [(2, 2)]);
    }

    #[test]
    fn a_host_that_no_path_reaches_is_given_up_soon_and_for_a_while() {
        let (mut history, own, peer) = (PathHistory::default(), rails(1, 8, 0), rails(2, 8, 0));
        assert_eq!(tried(&mut history, &own, &peer, |_, _| false), [(0, 0), (1, 1), (2, 2), (3, 3)]);
        assert_eq!(history.choose(&own, &rails(2, 8, 6), NOW), None);
        assert!(history.choose(&own, &rails(3, 8, 0), NOW).is_some());
        assert!(history.choose(&own, &peer, NOW + FAILURE_LIFETIME).is_some());
    }
}
