//! The ways from an adapter to another host.

use std::net::IpAddr;

use super::LinkKind;

/// One way to a peer's host: a network, or a pair of RDMA ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub(crate) link: LinkKind,
    /// On verbs, the place of this side's port among the adapter's. Otherwise 0.
    pub(crate) port: u8,
    /// The peer's IP address, or on verbs its GID.
    pub(crate) peer: IpAddr,
}

impl Path {
    pub(crate) fn to_ip(link: LinkKind, ip: IpAddr) -> Self {
        Self { link, port: 0, peer: ip.to_canonical() }
    }

    pub(crate) fn between_ports(port: usize, gid: IpAddr) -> Self {
        Self { link: LinkKind::Verbs, port: port as u8, peer: gid }
    }
}

/// How good a path is, as far as that is known before it is used. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grade {
    /// The place of its link among those allowed.
    pub(crate) link: usize,
    pub(crate) within_link: u32,
}

/// A path, and how it compares with the others to the same host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GradedPath {
    /// The path.
    pub path: Path,
    /// How good it is.
    pub grade: Grade,
    /// Whether it shares no port with another rail of its grade, so that their bandwidths add up.
    pub is_rail: bool,
}
