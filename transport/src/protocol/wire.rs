//! What `transport` puts in a message's head and in an offer's body.

use dapl_core::DtoError;
use dapl_core::engine::{Grant, Head, Loan};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Label;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The body is the message.
    Eager,
    /// The body is an [`Offer`].
    Offer,
    /// The message with this ticket has been delivered.
    Ack,
    /// Nothing but credits.
    Credits,
    /// The offer with this ticket will never be received, as the endpoint is closing. A pull of nothing follows.
    Decline = 5,
    /// Proposes, or agrees, to close the connection until it is needed again.
    Rest,
    /// Refuses that.
    Stay,
}

const TAGGED: u64 = 1 << 8;
const HAS_DATA: u64 = 1 << 9;
const HAS_TICKET: u64 = 1 << 10;

/// The first word holds the kind, the flags, 16 bits of credits and 32 of ticket; the others hold tag and data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    /// Returned to the receiver of this header.
    pub credits: u16,
    /// On a message, asks for an `Ack` with this number.
    pub ticket: Option<u32>,
    pub label: Label,
}

impl Header {
    #[inline(always)]
    pub fn encode(self) -> Head {
        let Self { kind, credits, ticket, label: Label { tag, data } } = self;
        let flag = |present: bool, bit: u64| u64::from(present) * bit;
        let flags = flag(tag.is_some(), TAGGED) | flag(data.is_some(), HAS_DATA) | flag(ticket.is_some(), HAS_TICKET);
        let first = kind as u64 | flags | u64::from(credits) << 16 | u64::from(ticket.unwrap_or(0)) << 32;
        [first, tag.unwrap_or(0), data.unwrap_or(0)]
    }

    /// The label of an eager message that asks for no ack, and the credits that it returns.
    #[inline(always)]
    pub fn decode_plain(head: &Head) -> Option<(Label, u16)> {
        let plain = head[0] as u16 & !((TAGGED | HAS_DATA) as u16) == Kind::Eager as u16;
        plain.then(|| (Self::label(head), (head[0] >> 16) as u16))
    }

    #[inline(always)]
    fn label(&[first, tag, data]: &Head) -> Label {
        Label { tag: (first & TAGGED != 0).then_some(tag), data: (first & HAS_DATA != 0).then_some(data) }
    }

    #[inline(always)]
    pub fn decode(head @ &[first, ..]: &Head) -> Option<Self> {
        use Kind::*;
        Some(Self {
            kind: [Eager, Offer, Ack, Credits, Decline, Rest, Stay]
                .into_iter()
                .find(|kind| *kind as u8 == first as u8)?,
            credits: (first >> 16) as u16,
            ticket: (first & HAS_TICKET != 0).then_some((first >> 32) as u32),
            label: Self::label(head),
        })
    }
}

/// A message that waits at its sender.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    len: U64,
    grant: [U64; 2],
    /// Names it in a `Decline`.
    ticket: U32,
}

impl Offer {
    pub fn new(len: usize, grant: Grant, ticket: u32) -> Self {
        Self { len: U64::new(len as u64), grant: grant.map(U64::new), ticket: ticket.into() }
    }

    pub fn take(body: &Loan<'_>) -> Result<Self, DtoError> {
        let mut offer = Self::default();
        body.copy_to_slice(offer.as_mut_bytes());
        (body.len() == size_of::<Self>() && body.is_whole()).then_some(offer).ok_or(DtoError::BadResponse)
    }

    pub fn message_len(&self) -> usize {
        self.len.get() as usize
    }

    pub fn ticket(&self) -> u32 {
        self.ticket.get()
    }

    pub fn grant(&self) -> Grant {
        self.grant.map(U64::get)
    }
}

#[test]
fn a_header_survives_the_wire_and_an_unknown_kind_does_not() {
    for label in [Label::untagged(), Label::tagged(0), Label::tagged(u64::MAX).with_data(0)] {
        for ticket in [None, Some(0), Some(u32::MAX)] {
            let header = Header { kind: Kind::Offer, credits: u16::MAX, ticket, label };
            assert_eq!(Header::decode(&header.encode()), Some(header));
        }
    }
    assert_eq!(Header::decode(&[4, 0, 0]), None);
}
