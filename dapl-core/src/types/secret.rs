//! The secret that a listener and those who may connect to it share.

use std::fmt;

use crate::types::Error;

/// Lets a listener and a requester prove to each other that they belong together. It never crosses a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Secret([u8; 16]);

impl Secret {
    /// A new secret from the system's random source.
    pub fn random() -> Result<Self, Error> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(Error::system("draw a random secret"))?;
        Ok(Self(bytes))
    }

    /// The secret that all who know `key` arrive at.
    pub fn from_key(key: &[u8]) -> Self {
        let mut bytes = [0; 16];
        blake3::Hasher::new_derive_key("hawser shared key").update(key).finalize_xof().fill(&mut bytes);
        Self(bytes)
    }

    /// The secret that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The secret, to hand to a peer by some other way.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// A public name for the secret's owner, which tells nothing about the secret.
    pub fn fingerprint(self) -> u128 {
        let mut name = [0; 16];
        name.copy_from_slice(&blake3::derive_key("hawser fingerprint", &self.0)[..16]);
        u128::from_le_bytes(name)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
