//! Keeps what passes through a meeting place from those who lack the job's key.

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};

use super::Result;
use crate::Secret;

const NONCE: usize = 24;

pub(super) struct Seal([u8; 32]);

impl Seal {
    /// How many bytes sealing adds.
    pub const OVERHEAD: usize = NONCE + 16;

    /// Without a key it hides nothing, but still detects damage.
    pub fn new(key: Option<Secret>) -> Self {
        Self(blake3::derive_key("hawser meeting", &key.map(Secret::to_bytes).unwrap_or_default()))
    }

    /// A public name that differs from key to key.
    pub fn name(&self) -> String {
        hex::encode(&blake3::derive_key("hawser meeting name", &self.0)[..4])
    }

    pub fn close(&self, plain: &[u8]) -> Result<Vec<u8>> {
        let nonce: [u8; NONCE] = random()?;
        let sealed = self.cipher().encrypt(&nonce.into(), plain).map_err(|_| "too much to encrypt")?;
        Ok([&nonce[..], &sealed].concat())
    }

    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE>()?;
        self.cipher().decrypt(&(*nonce).into(), rest).ok()
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(&self.0.into())
    }
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| format!("cannot draw random bytes: {cause}"))?;
    Ok(bytes)
}

#[test]
fn only_the_same_key_opens_it_and_only_if_it_is_intact() {
    let seal = Seal::new(Some(Secret::from_key(b"one")));
    let mut sealed = seal.close(b"an address").unwrap();
    assert_eq!(sealed.len(), 10 + Seal::OVERHEAD);
    assert!(!sealed.windows(7).any(|bytes| bytes == b"address"));
    assert_eq!(seal.open(&sealed).unwrap(), b"an address");
    assert_eq!(Seal::new(Some(Secret::from_key(b"two"))).open(&sealed), None);
    assert!((0..sealed.len()).all(|len| seal.open(&sealed[..len]).is_none()));
    sealed[NONCE] ^= 1;
    assert_eq!(seal.open(&sealed), None);
}
