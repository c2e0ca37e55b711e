//! What the managers' messages share: how they begin, and the proof that their sender holds a secret.

use crate::types::Secret;

pub(super) const MAGIC: [u8; 4] = *b"HWSR";
/// Covers all that follows on the connection too: frames, ring layout, and the layers above.
pub(super) const VERSION: u8 = 2;

pub(super) type Proof = [u8; blake3::OUT_LEN];

/// Judges the first bytes of a message, so that junk or another version is known whatever its length.
pub(crate) fn check_preamble(bytes: &[u8]) -> Result<(), String> {
    if bytes.iter().zip(MAGIC).any(|(got, expected)| *got != expected) {
        return Err("it does not speak Hawser's protocol".into());
    }
    match bytes.get(MAGIC.len()) {
        Some(&other) if other != VERSION => Err(format!(
            "it speaks version {other} of Hawser's protocol and this process version {VERSION}; use one release"
        )),
        _ => Ok(()),
    }
}

/// Makes proofs and checks them.
#[derive(Clone, Copy)]
pub(super) struct Key([u8; blake3::KEY_LEN]);

impl Key {
    /// A proof made for one `purpose` is worthless for another.
    pub fn new(purpose: &'static str, secret: Option<Secret>) -> Self {
        Self(blake3::derive_key(purpose, &secret.map(Secret::to_bytes).unwrap_or_default()))
    }

    pub fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.hash(parts).finalize().into()
    }

    pub fn verify(&self, parts: &[&[u8]], proof: &Proof) -> bool {
        // The hash's comparison takes constant time.
        self.hash(parts).finalize() == *proof
    }

    /// Bytes that only a holder of the key can foresee from `seed`.
    pub fn draw<const N: usize>(&self, seed: &[u8]) -> [u8; N] {
        let mut bytes = [0; N];
        self.hash(&[seed]).finalize_xof().fill(&mut bytes);
        bytes
    }

    fn hash(&self, parts: &[&[u8]]) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        parts.iter().for_each(|part| _ = hasher.update(part));
        hasher
    }
}
