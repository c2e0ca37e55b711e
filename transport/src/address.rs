//! The address of an endpoint.

use std::fmt;

use dapl_core::engine::Target;
use dapl_core::{IaAddress, Secret};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::Error;

const VERSION: u8 = 1;

/// Where an endpoint is, and the secret that lets its holder connect. Give it only to members of the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    adapter: IaAddress,
    port: u16,
    secret: Secret,
}

/// The public name of an endpoint, which follows from its secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity(pub u128);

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
        Self { adapter, port, secret }
    }

    /// The address, to hand to peers.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let (secret, adapter) = (self.secret.to_bytes(), self.adapter.to_bytes());
        transmute!(Layout { version: VERSION, port: self.port.into(), secret, adapter })
    }

    /// The address that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let Ok(Layout { version, port, secret, adapter }) = Layout::read_from_bytes(bytes) else {
            return Err(Error::BadAddress(format!("it has {} bytes, not {}", bytes.len(), Self::LEN)));
        };
        if version != VERSION {
            let why = format!("its version is {version}, not {VERSION}; every rank must use one release of Hawser");
            return Err(Error::BadAddress(why));
        }
        let adapter = IaAddress::from_bytes(&adapter).map_err(|_| Error::BadAddress("it names no link".into()))?;
        Ok(Self::new(adapter, port.get(), Secret::from_bytes(secret)))
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity(self.secret.fingerprint())
    }

    pub(crate) fn adapter(&self) -> &IaAddress {
        &self.adapter
    }

    pub(crate) fn target(&self) -> Target {
        Target { address: self.adapter.clone(), qualifier: self.port, secret: Some(self.secret) }
    }
}

/// Shows the endpoint's public name and its place, never the secret.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}:{}", self.identity(), self.adapter, self.port)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0 as u32)
    }
}
