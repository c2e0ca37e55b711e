//! The names of the links, and what each offers on this machine.

use std::fmt;
use std::str::FromStr;

use super::shm::Pool;
use crate::Error;
use crate::address::local_ips;
use crate::net::Os;

/// A way of reaching peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory, within a host.
    Shm,
    /// TCP over IPv4 or IPv6.
    Tcp,
    /// A simulated network.
    #[cfg(feature = "sim")]
    Sim,
}

impl LinkKind {
    /// The real links, best first.
    pub const ALL: &'static [Self] = &[Self::Shm, Self::Tcp];

    /// What the link offers here, or why it cannot be used.
    pub fn probe(self) -> Result<String, Error> {
        let listen = || Os::new()?.listen(self, 0).map_err(Error::system("listen for connections"));
        match self {
            Self::Shm => {
                listen()?;
                Pool::new()?;
                Ok("reaches processes on this host, in this network namespace".into())
            }
            Self::Tcp => {
                listen()?;
                let ips: Vec<_> = local_ips()?.iter().map(ToString::to_string).collect();
                Ok(match ips.join(", ") {
                    none if none.is_empty() => {
                        "reaches this host only: no interface but loopback has an address".into()
                    }
                    ips => format!("reached at {ips}"),
                })
            }
            #[cfg(feature = "sim")]
            Self::Sim => Ok("simulated".into()),
        }
    }

    /// Its bit in an address.
    pub(crate) fn bit(self) -> u8 {
        match self {
            Self::Shm => 1,
            Self::Tcp => 2,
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
