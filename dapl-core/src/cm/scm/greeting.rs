//! The one message of the handshake, and its proof.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::cm::proof::{Key, MAGIC, Proof, VERSION};
use crate::types::{MAX_PRIVATE_DATA, QpInfo, Secret};

pub(crate) const GREETING_LEN: usize = size_of::<Greeting>();

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Hello = 1,
    Challenge,
    Request,
    Accept,
    Reject,
    Refuse,
    Ready,
    /// The consumer has accepted, but the path that was asked for cannot be used.
    NoPath,
}

/// Every kind has the same length, so that reading one never takes bytes of the connection's data.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    private_len: U16,
    /// The bit of the link that is to carry the connection. In a challenge, those of all that this stream can open.
    pub link: u8,
    /// On verbs, in a request and an accept: the sender's queue pair.
    pub qp: QpInfo,
    /// The sender's.
    pub(in crate::cm) nonce: Nonce,
    private_data: [u8; MAX_PRIVATE_DATA],
    proof: Proof,
}

impl Greeting {
    pub fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u8
    }

    fn covered(&self) -> &[u8] {
        &self.as_bytes()[..GREETING_LEN - size_of::<Proof>()]
    }

    fn private_data(&self) -> Option<&[u8]> {
        self.private_data.get(..self.private_len.get().into())
    }
}

/// One side's view of one stream: what it needs to make proofs and to check them.
pub(super) struct Signer {
    key: Key,
    pub own_nonce: Nonce,
    pub peer_nonce: Nonce,
    pub link: u8,
    pub qp: QpInfo,
}

impl Signer {
    pub fn new(secret: Option<Secret>, own_nonce: Nonce) -> Self {
        let key = Key::new(super::PURPOSE, secret);
        Self { key, own_nonce, peer_nonce: Nonce::default(), link: 0, qp: QpInfo::default() }
    }

    /// Forgets the last stream, with a nonce that only a holder of the secret could foresee.
    pub fn renew(&mut self) {
        self.own_nonce = self.key.draw(&self.own_nonce);
        self.peer_nonce = Nonce::default();
    }

    /// `private_data` is at most `MAX_PRIVATE_DATA` bytes.
    pub fn sign(&self, kind: Kind, private_data: &[u8]) -> Greeting {
        let mut greeting = Greeting {
            magic: MAGIC,
            version: VERSION,
            kind: kind as u8,
            link: self.link,
            qp: self.qp,
            nonce: self.own_nonce,
            ..Greeting::new_zeroed()
        };
        greeting.private_len.set(private_data.len() as u16);
        greeting.private_data[..private_data.len()].copy_from_slice(private_data);
        greeting.proof = self.key.prove(&[&self.peer_nonce, greeting.covered()]);
        greeting
    }

    /// The private data of `hello`, if a holder of the secret made it, though perhaps long ago.
    pub fn verify_hello<'a>(&self, hello: &'a Greeting) -> Option<&'a [u8]> {
        hello.private_data().filter(|_| self.key.verify(&[&Nonce::default(), hello.covered()], &hello.proof))
    }

    /// The private data of `greeting`, if it is a `kind` that a holder of the secret made for this stream.
    pub fn verify<'a>(&self, greeting: &'a Greeting, kind: Kind) -> Option<&'a [u8]> {
        let proved = greeting.is(kind) && self.key.verify(&[&self.own_nonce, greeting.covered()], &greeting.proof);
        greeting.private_data().filter(|_| proved)
    }
}
