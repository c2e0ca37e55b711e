//! What two queue pairs must know of each other.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// One side's queue pair, as a connection manager carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct QpInfo {
    pub gid: [u8; 16],
    pub lid: U16,
    pub qpn: U32,
    /// The number of its first packet.
    pub psn: U32,
    /// As `ibv_mtu`.
    pub mtu: u8,
    pub reads_in: u8,
    pub reads_out: u8,
    /// 1 for a datagram endpoint's queue pair.
    pub datagram: u8,
    /// 1 if every packet to its port needs the global routing header.
    pub needs_grh: u8,
    /// In a request of `scm`'s: which of the ports in the challenge it asks for.
    pub port: u8,
}

impl QpInfo {
    pub fn is_datagram(&self) -> bool {
        self.datagram != 0
    }

    #[cfg(feature = "verbs")]
    pub fn needs_grh(&self) -> bool {
        self.needs_grh != 0
    }
}
