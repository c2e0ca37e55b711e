//! What a peer is told of an RDMA port, so that it can choose a path.

use std::net::IpAddr;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const INFINIBAND: u8 = 0;
const ROCE_V1: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct PortInfo {
    pub gid: [u8; 16],
    /// As `ibv_gid_type`.
    pub kind: u8,
    /// How many leading bits of the GID name its subnet.
    pub prefix_len: u8,
    /// Its rate, each second.
    pub gigabits: U16,
    /// Its place among its host's usable ports, by name. Hosts of a cluster are mostly cabled alike.
    pub ordinal: u8,
}

impl PortInfo {
    pub fn is_infiniband(&self) -> bool {
        self.kind == INFINIBAND
    }

    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            INFINIBAND => "InfiniBand",
            ROCE_V1 => "RoCE v1",
            _ => "RoCE v2",
        }
    }

    /// The GID as it is written. On RoCE that is the port's IP address.
    pub fn ip(&self) -> IpAddr {
        IpAddr::from(self.gid).to_canonical()
    }

    /// False for an Ethernet port that is cabled but not configured, and so has only a link-local address.
    pub fn has_address(&self) -> bool {
        self.is_infiniband() || !matches!(self.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    pub fn subnet(&self) -> u128 {
        u128::from_be_bytes(self.gid) & !u128::MAX.unbounded_shr(self.prefix_len.into())
    }

    pub fn shares_subnet(&self, other: &Self) -> bool {
        self.may_reach(other) && self.subnet() == Self { gid: other.gid, ..*self }.subnet()
    }

    /// Whether both speak one protocol. Only a packet can tell whether a path joins them.
    pub fn may_reach(&self, other: &Self) -> bool {
        let family = |port: &Self| (port.ip().is_ipv4(), port.has_address());
        self.kind == other.kind && (self.kind <= ROCE_V1 || family(self) == family(other))
    }

    /// A RoCE v2 port whose address, if it is IPv4, is in a /24.
    #[cfg(test)]
    pub fn example(address: &str, gigabits: u16) -> Self {
        let (gid, prefix_len) = match address.parse().unwrap() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), 120),
            IpAddr::V6(ip) => (ip, 64),
        };
        Self { gid: gid.octets(), kind: 2, prefix_len, gigabits: gigabits.into(), ordinal: 0 }
    }
}
