//! The address of an endpoint.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use dapl_core::engine::Target;
use dapl_core::{IaAddress, Secret};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::Error;

const VERSION: u8 = 2;
/// Shares the version's byte.
const WELL_KNOWN: u8 = 0x80;

/// Where an endpoint is, and the secret that lets its holder connect. Give it only to members of the job.
///
/// A [well-known](Self::well_known) address names an IP address and port instead, and so whichever endpoint listens there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    listener: ListenAddress,
    secret: Secret,
    is_well_known: bool,
}

/// Where an endpoint listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ListenAddress {
    pub adapter: IaAddress,
    pub port: u16,
}

/// The public name of an endpoint. It follows from its secret, or at a well-known address is drawn when it opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity(pub u128);

impl Identity {
    /// Whether it lies in the half of the circle of identities that leads up to `other`.
    pub fn is_behind(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    version: u8,
    port: U16,
    secret: [u8; 16],
    adapter: [u8; IaAddress::LEN],
}

impl Address {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 56;

    pub(crate) fn new(adapter: IaAddress, port: u16, secret: Secret) -> Self {
        Self { listener: ListenAddress { adapter, port }, secret, is_well_known: false }
    }

    /// The address of whichever endpoint is [opened at](crate::Endpoint::open_at) an IP address and port.
    ///
    /// It has no secret, so anyone who can reach the port can connect, unless both sides [have a key](Self::with_key).
    pub fn well_known(at: SocketAddr) -> Self {
        let listener = ListenAddress { adapter: IaAddress::from_ip(at.ip().to_canonical()), port: at.port() };
        Self { listener, secret: Secret::from_key(&[]), is_well_known: true }
    }

    /// A well-known address with a shared key in place of a secret. An empty key is none, and any other address stays
    /// as it is. A listener's answer lets a stranger test guesses at the key, so make it long and random.
    #[must_use]
    pub fn with_key(self, key: &[u8]) -> Self {
        if self.is_well_known { Self { secret: Secret::from_key(key), ..self } } else { self }
    }

    /// The best IP address and the port of a well-known address.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        let ip = self.listener.adapter.ips().next().unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        self.is_well_known.then_some(SocketAddr::new(ip, self.listener.port))
    }

    /// The address, to hand to peers.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let (secret, adapter) = (self.secret.to_bytes(), self.listener.adapter.to_bytes());
        let version = if self.is_well_known { VERSION | WELL_KNOWN } else { VERSION };
        transmute!(Layout { version, port: self.listener.port.into(), secret, adapter })
    }

    /// The address that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let Ok(Layout { version, port, secret, adapter }) = Layout::read_from_bytes(bytes) else {
            return Err(Error::BadAddress(format!("it has {} bytes, not {}", bytes.len(), Self::LEN)));
        };
        let (version, is_well_known) = (version & !WELL_KNOWN, version & WELL_KNOWN != 0);
        if version != VERSION {
            let why = format!("its version is {version}, not {VERSION}; every rank must use one release of Hawser");
            return Err(Error::BadAddress(why));
        }
        let adapter = IaAddress::from_bytes(&adapter).map_err(|_| Error::BadAddress("it names no link".into()))?;
        Ok(Self { is_well_known, ..Self::new(adapter, port.get(), Secret::from_bytes(secret)) })
    }

    /// Unknown for a well-known address.
    pub(crate) fn identity(&self) -> Option<Identity> {
        (!self.is_well_known).then(|| Identity::of(self.secret))
    }

    pub(crate) fn listener(&self) -> &ListenAddress {
        &self.listener
    }

    pub(crate) fn moved_to(&self, listener: ListenAddress) -> Self {
        Self { listener, ..*self }
    }

    pub(crate) fn target(&self) -> Target {
        Target { address: self.listener.adapter.clone(), qualifier: self.listener.port, secret: Some(self.secret) }
    }
}

impl ListenAddress {
    /// Whether one listener is at both.
    pub fn is_same_listener(&self, other: &Self) -> bool {
        self.port == other.port && self.adapter.shares_host_with(&other.adapter)
    }
}

impl Identity {
    /// That of the endpoint at a well-known address, until it has been met.
    pub const UNKNOWN: Self = Self(0);

    pub fn of(secret: Secret) -> Self {
        Self(secret.fingerprint())
    }
}

/// Shows the endpoint's public name and where it listens, never the secret.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.identity() {
            Some(identity) => write!(f, "{identity}@{}", self.listener),
            None => self.listener.fmt(f),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.adapter, self.port)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0 as u32)
    }
}
