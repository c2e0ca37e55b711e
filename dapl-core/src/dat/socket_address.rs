//! An IA's address as DAT programs pass it around: a socket address, of which some keep only a part.
//!
//! It is an IP address, except under `ucm`. There it takes uDAPL's form: IPv6, with the GID as its address, the LID as
//! its port and the queue pair in its flow label. Its scope is an IPv4 address of the host, since uDAPL's own test
//! programs drop the GID.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use super::Ia;
use crate::os::interfaces::local_ips;
use crate::types::{IaAddress, LinkKind, UdAddress};

/// Above the queue pair's 24 bits. No real flow label has the first.
const IS_UD: u32 = 1 << 31;
const GID_IS_SCOPE: u32 = 1 << 30;
/// Programs take a port of 0 for no address, and this is no port's LID.
const NO_LID: u16 = u16::MAX;

impl Ia {
    /// Its address in the form that [`Ia::locate`] takes. It is IPv4 if that can be.
    pub fn socket_address(&self) -> SocketAddr {
        let mut ips: Vec<_> = self.address().ips().collect();
        if ips.is_empty() {
            ips = local_ips(None).unwrap_or_default();
        }
        let ip = ips.into_iter().min_by_key(IpAddr::is_ipv6).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let Some(ud) = self.address().ud_address() else { return SocketAddr::new(ip, 0) };
        let (scope, flag) = match (ud.ip(), ip) {
            (IpAddr::V4(gid), _) => (gid, GID_IS_SCOPE),
            (_, IpAddr::V4(host)) => (host, 0),
            _ => (Ipv4Addr::UNSPECIFIED, 0),
        };
        let port = Some(ud.lid.get()).filter(|lid| *lid != 0).unwrap_or(NO_LID);
        SocketAddrV6::new(ud.gid.into(), port, IS_UD | flag | ud.qpn(), scope.to_bits()).into()
    }

    /// The IA that `address` stands for: another's [`Ia::socket_address`], or any IP address of its host.
    pub fn locate(&self, address: SocketAddr) -> IaAddress {
        match address {
            SocketAddr::V6(address) if address.flowinfo() & IS_UD != 0 => locate_by_ud_address(address),
            _ if self.links() == [LinkKind::Shm] && is_local(address.ip().to_canonical()) => self.address().clone(),
            _ => IaAddress::from_ip(address.ip().to_canonical()),
        }
    }
}

fn locate_by_ud_address(address: SocketAddrV6) -> IaAddress {
    let host = Ipv4Addr::from_bits(address.scope_id());
    let gid = if address.flowinfo() & GID_IS_SCOPE == 0 { *address.ip() } else { host.to_ipv6_mapped() };
    let mut located = IaAddress::from_ip(host.into());
    if !gid.is_unspecified() {
        let lid = if address.port() == NO_LID { 0 } else { address.port() };
        located.set_ud_address(UdAddress::new(gid.octets(), lid, address.flowinfo()));
    }
    located
}

fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified() || local_ips(None).is_ok_and(|ips| ips.contains(&ip))
}
