//! The names of the links.

use std::fmt;
use std::str::FromStr;

/// A way of reaching peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory, within a host.
    Shm,
    /// InfiniBand or RoCE.
    Verbs,
    /// TCP over IPv4 or IPv6.
    Tcp,
    /// A simulated network.
    #[cfg(feature = "sim")]
    Sim,
}

impl LinkKind {
    /// The real links of this build, best first.
    pub const ALL: &'static [Self] = &[
        Self::Shm,
        #[cfg(feature = "verbs")]
        Self::Verbs,
        Self::Tcp,
    ];

    /// Whether a peer's registered memory is read and written without its processor. The simulation pretends so.
    pub fn has_rdma(self) -> bool {
        !matches!(self, Self::Shm | Self::Tcp)
    }

    /// Its bit in an address and in a greeting.
    pub(crate) fn bit(self) -> u8 {
        match self {
            Self::Shm => 1,
            Self::Tcp => 2,
            Self::Verbs => 4,
            #[cfg(feature = "sim")]
            Self::Sim => 128,
        }
    }

    /// As `HAWSER_LINKS` would have them.
    pub(crate) fn list(links: impl Iterator<Item = Self>) -> String {
        links.map(|link| link.to_string()).collect::<Vec<_>>().join(",")
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            #[cfg(feature = "sim")]
            Self::Sim => "sim",
        })
    }
}

impl FromStr for LinkKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all = Self::ALL.iter().copied();
        all.find(|link| link.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| format!("{name:?} is not a link: choose from {}", Self::list(Self::ALL.iter().copied())))
    }
}
