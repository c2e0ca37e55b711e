//! This host's network interfaces, and which of them to offer to other hosts.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use if_addrs::Interface;

use crate::types::{Error, InterfaceFilter};

/// Bridges that exist on many hosts of a cluster, often with one address.
const HOST_ONLY: [&str; 6] = ["docker", "virbr", "br-", "lxcbr", "lxdbr", "podman"];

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
    interfaces.sort_by_cached_key(|one| {
        let host_only = HOST_ONLY.iter().any(|prefix| one.name.starts_with(prefix));
        (host_only, one.is_link_local(), !one.is_oper_up(), one.ip().is_ipv6(), Reverse(megabits(&one.name)))
    });
    Ok(interfaces.iter().map(Interface::ip).take(if only.is_some() { 1 } else { usize::MAX }).collect())
}

/// An interface's speed, if it has one.
fn megabits(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()
}

#[test]
fn a_subnet_selects_the_interface_with_an_address_in_it() {
    for subnet in ["127.0.0.0/8", "127.9.9.9 / 8", "127.0.0.1"] {
        assert_eq!(local_ips(Some(subnet)).unwrap(), [IpAddr::from([127, 0, 0, 1])]);
    }
    assert!(local_ips(Some("127.1.0.0/16")).unwrap_err().to_string().contains("HAWSER_INTERFACE"));
}
