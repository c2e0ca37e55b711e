//! A datagram: a header, private data, and a proof of both.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Id, Service};
use crate::cm::proof::{Key, MAGIC, Proof, VERSION, check_preamble};
use crate::types::{MAX_PRIVATE_DATA, QpInfo, UdAddress};

/// The length of a datagram with no private data.
pub(crate) const OVERHEAD: usize = size_of::<Envelope>() + size_of::<Body>() + size_of::<Proof>();
pub(super) const MAX_DATAGRAM: usize = OVERHEAD + MAX_PRIVATE_DATA;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Hello,
    /// No service point, or no connection, matches what was sent.
    Absent,
    Challenge,
    Request,
    Deciding,
    Reply,
    Reject,
    Refuse,
    Ready,
    DisconnectRequest,
    DisconnectReply,
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        let handshake = [Hello, Absent, Challenge, Request, Deciding, Reply, Reject, Refuse, Ready];
        handshake.into_iter().chain([DisconnectRequest, DisconnectReply]).find(|kind| *kind as u8 == byte)
    }
}

/// The same in every version, as are the numbers of `Hello` and `Absent`, so that a mismatch can be reported.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Envelope {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    from: U64,
    to: U64,
    /// A completion does not tell a sender's whole address on every fabric.
    sender: UdAddress,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Body {
    service: u8,
    qualifier: U16,
    timestamp: U64,
    qp: QpInfo,
}

/// A datagram's meaning. Fields that its kind has no use for are zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message<'a> {
    pub kind: Kind,
    pub from: Id,
    pub to: Id,
    pub sender: UdAddress,
    pub service: Service,
    pub qualifier: u16,
    pub timestamp: u64,
    pub qp: QpInfo,
    pub private_data: &'a [u8],
}

/// A datagram that is well formed, and not yet believed.
pub(super) struct Received<'a> {
    pub message: Message<'a>,
    covered: &'a [u8],
    proof: &'a Proof,
}

pub(super) enum Unreadable {
    Junk,
    /// Its envelope, and the complaint.
    OtherVersion(Box<Message<'static>>, String),
}

impl Message<'_> {
    pub fn new(kind: Kind, sender: UdAddress, from: Id, to: Id) -> Self {
        let (qualifier, timestamp, qp, private_data) = Default::default();
        Self { kind, from, to, sender, service: Service::Reliable, qualifier, timestamp, qp, private_data }
    }

    /// Without a key the proof is blank.
    pub fn encode(&self, key: Option<&Key>) -> Vec<u8> {
        let Self { kind, from, to, sender, service, qualifier, timestamp, qp, private_data } = *self;
        let envelope =
            Envelope { magic: MAGIC, version: VERSION, kind: kind as u8, from: from.0.into(), to: to.0.into(), sender };
        let body = Body { service: service as u8, qualifier: qualifier.into(), timestamp: timestamp.into(), qp };
        let mut datagram = [envelope.as_bytes(), body.as_bytes(), private_data, &Proof::default()].concat();
        if let Some((key, (covered, proof))) = key.zip(datagram.split_last_chunk_mut()) {
            *proof = key.prove(&[covered]);
        }
        datagram
    }
}

impl<'a> Received<'a> {
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Unreadable> {
        let (envelope, _) = Envelope::ref_from_prefix(datagram).map_err(|_| Unreadable::Junk)?;
        let kind = Kind::from_byte(envelope.kind).filter(|_| envelope.magic == MAGIC).ok_or(Unreadable::Junk)?;
        let bare = Message::new(kind, envelope.sender, Id(envelope.from.get()), Id(envelope.to.get()));
        check_preamble(datagram).map_err(|why| Unreadable::OtherVersion(Box::new(bare), why))?;
        Self::parse_rest(bare, datagram).ok_or(Unreadable::Junk)
    }

    fn parse_rest(bare: Message<'a>, datagram: &'a [u8]) -> Option<Self> {
        let (covered, proof) = datagram.split_last_chunk().filter(|_| datagram.len() <= MAX_DATAGRAM)?;
        let (body, private_data) = Body::ref_from_prefix(covered.get(size_of::<Envelope>()..)?).ok()?;
        let service = *[Service::Reliable, Service::Datagram].get(usize::from(body.service))?;
        let (qualifier, timestamp, qp) = (body.qualifier.get(), body.timestamp.get(), body.qp);
        Some(Self { message: Message { service, qualifier, timestamp, qp, private_data, ..bare }, covered, proof })
    }

    pub fn is_proved_by(&self, key: &Key) -> bool {
        key.verify(&[self.covered], self.proof)
    }
}
