//! The address of a datagram queue pair.

use std::fmt;
use std::net::IpAddr;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Where datagrams go: a port, by GID and on InfiniBand by LID too, and a queue pair on it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct UdAddress {
    pub gid: [u8; 16],
    pub lid: U16,
    qpn: [u8; 3],
}

impl UdAddress {
    /// A queue pair's number has 24 bits.
    pub fn new(gid: [u8; 16], lid: u16, qpn: u32) -> Self {
        let [qpn @ .., _] = qpn.to_le_bytes();
        Self { gid, lid: lid.into(), qpn }
    }

    /// The GID as it is written. On RoCE v2 that is the port's IP address.
    pub fn ip(&self) -> IpAddr {
        IpAddr::from(self.gid).to_canonical()
    }

    pub fn qpn(&self) -> u32 {
        let [low, middle, high] = self.qpn;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

impl fmt::Display for UdAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue pair {} at {}", self.qpn(), self.ip())
    }
}
