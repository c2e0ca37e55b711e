//! This host's network interfaces, and which of them to offer to other hosts.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use if_addrs::Interface;

use crate::types::{Error, InterfaceFilter};

/// Bridges, overlays and tunnels of containers and VPNs. Many hosts of a cluster have them, often with one address.
const VIRTUAL: [&str; 17] = [
    "docker",
    "virbr",
    "br-",
    "lxcbr",
    "lxdbr",
    "podman",
    "cni",
    "flannel",
    "cali",
    "kube-",
    "cilium",
    "nodelocaldns",
    "vxlan.calico",
    "weave",
    "tun",
    "wg",
    "tailscale",
];
/// What an interface that names no speed is taken for: more than a management port, and less than a cluster's network.
const UNKNOWN_MEGABITS: u32 = 5000;
/// An address has room for only so many IPv4 addresses beside one of IPv6.
const IPV4_BEFORE_IPV6: usize = 2;

/// The addresses by which other hosts may reach this one, best first.
pub(crate) fn local_ips(only: Option<&str>) -> Result<Vec<IpAddr>, Error> {
    let invalid = |why| Error::InvalidParameter(format!("HAWSER_INTERFACE: {why}"));
    let choice = only.map(InterfaceFilter::parse).transpose().map_err(invalid)?;
    let mut interfaces = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    // A link-local IPv6 address is no use without the peer's interface index.
    let needs_scope = |ip| matches!(ip, IpAddr::V6(ip) if Ipv6Addr::is_unicast_link_local(&ip));
    let wanted = |one: &Interface| choice.as_ref().map_or(!one.is_loopback(), |choice| choice.selects(one));
    interfaces.retain(|interface| wanted(interface) && !needs_scope(interface.ip()));
    if let Some(name) = only.filter(|_| interfaces.is_empty()) {
        return Err(invalid(format!("{name} is missing or has no address here; see `ip address`")));
    }
    rank(&mut interfaces, megabits);
    Ok(interfaces.iter().map(Interface::ip).take(if only.is_some() { 1 } else { usize::MAX }).collect())
}

fn rank(interfaces: &mut [Interface], megabits: impl Fn(&str) -> Option<u32>) {
    let flaws = |one: &Interface| {
        (VIRTUAL.iter().any(|prefix| one.name.starts_with(prefix)), one.is_link_local(), !one.is_oper_up())
    };
    interfaces.sort_by_cached_key(|one| {
        (flaws(one), one.ip().is_ipv6(), Reverse(megabits(&one.name).unwrap_or(UNKNOWN_MEGABITS)))
    });
    let best_ipv6 = interfaces.iter().position(|one| one.ip().is_ipv6() && flaws(one) == flaws(&interfaces[0]));
    if let Some(place) = best_ipv6.filter(|place| *place > IPV4_BEFORE_IPV6) {
        interfaces[IPV4_BEFORE_IPV6..=place].rotate_right(1);
    }
}

/// An interface's speed, if it has one.
fn megabits(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()
}

#[cfg(test)]
fn ranked(interfaces: &[(&str, &str, Option<u32>)]) -> Vec<String> {
    use if_addrs::{IfAddr, IfOperStatus, Ifv4Addr, Ifv6Addr};
    let make = |&(name, ip, _): &(&str, &str, _)| {
        let addr = match ip.parse().unwrap() {
            IpAddr::V4(ip) => IfAddr::V4(Ifv4Addr { ip, netmask: ip, prefixlen: 32, broadcast: None }),
            IpAddr::V6(ip) => IfAddr::V6(Ifv6Addr { ip, netmask: ip, prefixlen: 128, broadcast: None }),
        };
        Interface { name: name.into(), addr, index: None, oper_status: IfOperStatus::Up }
    };
    let mut made: Vec<_> = interfaces.iter().map(make).collect();
    rank(&mut made, |name| interfaces.iter().find(|one| one.0 == name)?.2);
    made.into_iter().map(|one| one.name).collect()
}

#[test]
fn the_networks_of_containers_rank_below_a_slower_real_one() {
    for name in ["cni0", "flannel.1", "cali12ab", "kube-ipvs0", "docker0"] {
        assert_eq!(ranked(&[(name, "192.0.2.1", Some(10_000)), ("eno1", "192.0.2.2", Some(1000))]), ["eno1", name]);
    }
}

#[test]
fn an_unknown_speed_ranks_between_a_management_port_and_a_fast_one() {
    let interfaces =
        [("eno1", "192.0.2.1", Some(1000)), ("ens5", "192.0.2.2", None), ("ib0", "192.0.2.3", Some(100_000))];
    assert_eq!(ranked(&interfaces), ["ib0", "ens5", "eno1"]);
}

#[test]
fn ipv4_addresses_leave_room_for_the_best_of_ipv6() {
    let interfaces = [("a", "192.0.2.1"), ("b", "192.0.2.2"), ("c", "192.0.2.3"), ("d", "2001:db8::1")];
    assert_eq!(ranked(&interfaces.map(|(name, ip)| (name, ip, None))), ["a", "b", "d", "c"]);
}

#[test]
fn a_subnet_selects_the_interface_with_an_address_in_it() {
    for subnet in ["127.0.0.0/8", "127.9.9.9 / 8", "127.0.0.1"] {
        assert_eq!(local_ips(Some(subnet)).unwrap(), [IpAddr::from([127, 0, 0, 1])]);
    }
    assert!(local_ips(Some("127.1.0.0/16")).unwrap_err().to_string().contains("HAWSER_INTERFACE"));
}
