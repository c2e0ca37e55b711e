//! Encrypts what passes through a meeting place, since an address holds the secret that admits a peer.

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use dapl_core::Secret;

use super::Result;

const NONCE: usize = 24;

pub(super) struct Cipher([u8; 32]);

impl Cipher {
    /// How many bytes encryption adds: the nonce and the authentication tag.
    pub const OVERHEAD: usize = NONCE + 16;

    /// Without a key it hides nothing, but still detects damage.
    pub fn new(key: Option<Secret>) -> Self {
        Self(blake3::derive_key("hawser meeting", &key.map(Secret::to_bytes).unwrap_or_default()))
    }

    /// A public name that differs from key to key.
    pub fn name(&self) -> String {
        hex::encode(&blake3::derive_key("hawser meeting name", &self.0)[..4])
    }

    pub fn encrypt(&self, plain: &[u8]) -> Result<Vec<u8>> {
        let nonce: [u8; NONCE] = random()?;
        let encrypted = self.aead().encrypt(&nonce.into(), plain).map_err(|_| "too much to encrypt")?;
        Ok([&nonce[..], &encrypted].concat())
    }

    pub fn decrypt(&self, encrypted: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = encrypted.split_first_chunk::<NONCE>()?;
        self.aead().decrypt(&(*nonce).into(), rest).ok()
    }

    fn aead(&self) -> XChaCha20Poly1305 {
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
    let cipher = Cipher::new(Some(Secret::from_key(b"one")));
    let mut encrypted = cipher.encrypt(b"an address").unwrap();
    assert_eq!(encrypted.len(), 10 + Cipher::OVERHEAD);
    assert!(!encrypted.windows(7).any(|bytes| bytes == b"address"));
    assert_eq!(cipher.decrypt(&encrypted).unwrap(), b"an address");
    assert_eq!(Cipher::new(Some(Secret::from_key(b"two"))).decrypt(&encrypted), None);
    assert!((0..encrypted.len()).all(|len| cipher.decrypt(&encrypted[..len]).is_none()));
    encrypted[NONCE] ^= 1;
    assert_eq!(cipher.decrypt(&encrypted), None);
}
