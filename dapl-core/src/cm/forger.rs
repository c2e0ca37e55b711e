//! For fuzzing: gives valid proofs to handshake messages that were changed on their way.

use zerocopy::FromBytes;

use super::proof::{Key, Proof};
use super::scm::Greeting;
use super::{scm, ucm};
use crate::types::Secret;

/// Lets a fuzzer's changes to `scm`'s greetings and `ucm`'s datagrams past their proofs.
#[derive(Default)]
pub struct Forger {
    secrets: Vec<Secret>,
    nonces: Vec<[u8; 16]>,
}

impl Forger {
    /// Gives it a listener's secret.
    pub fn learn(&mut self, secret: Secret) {
        self.secrets.push(secret);
    }

    /// Shows it a packet, in case that is a greeting, whose nonce the answer's proof covers.
    pub fn overhear(&mut self, packet: &[u8]) {
        self.nonces.extend(Greeting::ref_from_bytes(packet).map(|greeting| greeting.nonce));
    }

    /// Proves `forged` in the way that `original` was proved, if it was.
    pub fn prove(&self, original: &[u8], forged: &mut [u8]) -> Option<()> {
        let (covered, proof): (_, &Proof) = original.split_last_chunk()?;
        let (key, nonce) = self.secrets.iter().find_map(|&secret| {
            let [stream, datagram] = [scm::PURPOSE, ucm::PURPOSE].map(|purpose| Key::new(purpose, Some(secret)));
            let latest = self.nonces.iter().rev().take(6).map(|nonce| (stream, &nonce[..]));
            latest.chain([(datagram, &[][..])]).find(|(key, nonce)| key.verify(&[nonce, covered], proof))
        })?;
        let (covered, proof) = forged.split_last_chunk_mut()?;
        *proof = key.prove(&[nonce, covered]);
        Some(())
    }
}
