//! This host's network interfaces, and which of them to offer to other hosts.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use if_addrs::{IfAddr, Interface};

use crate::types::{Error, InterfaceFilter, Network};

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

/// The addresses by which other hosts may reach this one, best first. `only` gives one for each of its items.
pub(crate) fn local_ips(only: Option<&str>) -> Result<Vec<IpAddr>, Error> {
    Ok(usable_interfaces(only)?.iter().map(Interface::ip).collect())
}

/// The networks of those addresses, but for virtual ones.
pub(crate) fn local_networks(only: Option<&str>) -> Vec<Network> {
    let network = |one: Interface| Network {
        ip: one.ip(),
        prefix_len: match &one.addr {
            IfAddr::V4(address) => address.prefixlen.into(),
            IfAddr::V6(address) => address.prefixlen.into(),
        },
        megabits: megabits(&one.name),
        interface: one.name,
    };
    let all = usable_interfaces(only).unwrap_or_default().into_iter();
    all.filter(|one| only.is_some() || !is_virtual(one)).map(network).collect()
}

fn usable_interfaces(only: Option<&str>) -> Result<Vec<Interface>, Error> {
    let invalid = |why| Error::InvalidParameter(format!("HAWSER_INTERFACE: {why}"));
    let filters = InterfaceFilter::parse_list(only.unwrap_or_default()).map_err(invalid)?;
    let mut interfaces = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    // A link-local IPv6 address is no use without the peer's interface index.
    let needs_scope = |ip| matches!(ip, IpAddr::V6(ip) if Ipv6Addr::is_unicast_link_local(&ip));
    interfaces.retain(|one| !needs_scope(one.ip()) && (!one.is_loopback() || !filters.is_empty()));
    if filters.is_empty() {
        rank(&mut interfaces, megabits);
        return Ok(interfaces);
    }
    let mut chosen = Vec::new();
    for filter in filters {
        let missing = || invalid(format!("{filter} is missing or has no address here; see `ip address`"));
        // Ranked among all, an IPv6 address may move ahead of its own interface's IPv4 address.
        let mut selected: Vec<_> = interfaces.iter().filter(|one| filter.selects(one)).cloned().collect();
        rank(&mut selected, megabits);
        let best = selected.first().ok_or_else(missing)?;
        if !chosen.contains(best) {
            chosen.push(best.clone());
        }
    }
    Ok(chosen)
}

fn is_virtual(interface: &Interface) -> bool {
    VIRTUAL.iter().any(|prefix| interface.name.starts_with(prefix))
}

fn rank(interfaces: &mut [Interface], megabits: impl Fn(&str) -> Option<u32>) {
    let flaws = |one: &Interface| (is_virtual(one), one.is_link_local(), !one.is_oper_up());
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
    use if_addrs::{IfOperStatus, Ifv4Addr, Ifv6Addr};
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

#[test]
fn every_item_of_a_list_must_be_there_and_counts_once() {
    assert_eq!(local_ips(Some(" LO,,127.0.0.0/8 ")).unwrap(), [IpAddr::from([127, 0, 0, 1])]);
    assert!(local_ips(Some("lo,no-such-if0")).unwrap_err().to_string().contains("no-such-if0 is missing"));
}
