//! The order in which a process prefers this host's ports, and the reason for its first.

#![deny(unsafe_code)]

use std::cmp::Reverse;

use crate::types::PortInfo;

/// What counts in the choice of a port.
#[derive(Clone, Copy)]
pub(super) struct Merit {
    pub info: PortInfo,
    /// Whether `HAWSER_INTERFACE` names its network interface.
    pub is_selected: bool,
    /// Whether it is on the calling thread's NUMA node.
    pub is_near: bool,
}

impl Merit {
    /// The same for all ranks of a host. Higher is better.
    fn grade(&self) -> (bool, bool, bool, u16) {
        (self.info.is_infiniband(), self.is_selected, self.info.has_address(), self.info.gigabits.get())
    }
}

/// Sorts `ports`, which is not empty, best first, and says why the first is. Ranks spread over equal ones by `core`.
///
/// A process that `has_one_port` cannot turn to another for a peer, so it spreads only within the lowest subnet.
pub(super) fn rank<T>(ports: &mut [(Merit, T)], core: usize, has_one_port: bool) -> String {
    ports.sort_by_key(|(merit, _)| (Reverse(merit.grade()), has_one_port.then(|| merit.info.subnet())));
    let best = ports[0].0;
    let is_equal =
        |merit: &Merit| merit.grade() == best.grade() && (!has_one_port || merit.info.shares_subnet(&best.info));
    let equal = ports.iter().take_while(|(merit, _)| is_equal(merit)).count();
    ports[..equal].sort_by_key(|(merit, _)| !merit.is_near);
    let nearest = ports[..equal].iter().filter(|(merit, _)| merit.is_near == ports[0].0.is_near).count();
    ports[..nearest].rotate_left(core % nearest);

    if nearest > 1 {
        return format!("this core's turn among {nearest} equal ports");
    }
    let Some((next, _)) = ports.get(1) else { return "the only usable port".into() };
    let (first, next) = (best.grade(), next.grade());
    let reason = match () {
        () if equal > 1 => "on this core's NUMA node",
        () if first.0 != next.0 => "InfiniBand goes before RoCE",
        () if first.1 != next.1 => "HAWSER_INTERFACE names it",
        () if first.2 != next.2 => "the only port with an IP address",
        () if first.3 != next.3 => "the fastest port",
        () => "on the lowest subnet of the fastest ports",
    };
    reason.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(address: &str, gigabits: u16) -> Merit {
        Merit { info: PortInfo::example(address, gigabits), is_selected: false, is_near: true }
    }

    /// The port that each of four cores takes, and the first one's reason.
    fn choices(ports: &[Merit], has_one_port: bool) -> ([usize; 4], String) {
        let choose = |core| {
            let mut ports: Vec<_> = ports.iter().copied().zip(0..).collect();
            let reason = rank(&mut ports, core, has_one_port);
            (ports[0].1, reason)
        };
        ([0, 1, 2, 3].map(|core| choose(core).0), choose(0).1)
    }

    #[test]
    fn a_process_with_one_port_spreads_only_within_a_subnet() {
        let ports = [port("198.51.100.1", 100), port("192.0.2.1", 100), port("192.0.2.2", 100)];
        assert_eq!(choices(&ports, true).0, [1, 2, 1, 2]);
        assert_eq!(choices(&ports, false), ([0, 1, 2, 0], "this core's turn among 3 equal ports".into()));
    }

    #[test]
    fn each_merit_outranks_the_next_and_is_named() {
        let infiniband = Merit { info: PortInfo { kind: 0, ..port("fe80::1", 10).info }, ..port("fe80::1", 10) };
        let ports = [
            (port("fe80::2", 400), "the only usable port"),
            (Merit { is_near: false, ..port("192.0.2.1", 25) }, "the only port with an IP address"),
            (port("192.0.2.2", 25), "on this core's NUMA node"),
            (Merit { is_near: false, ..port("192.0.2.3", 200) }, "the fastest port"),
            (Merit { is_selected: true, ..port("192.0.2.4", 10) }, "HAWSER_INTERFACE names it"),
            (infiniband, "InfiniBand goes before RoCE"),
        ];
        for (last, (_, reason)) in ports.iter().enumerate() {
            let present: Vec<_> = ports[..=last].iter().map(|(merit, _)| *merit).collect();
            assert_eq!(choices(&present, false), ([last; 4], reason.to_string()));
        }
    }
}
