//! The head of every frame.
//!
//! | Bits of word 0 | Field |
//! | --- | --- |
//! | 0 to 6 | The [`Opcode`] |
//! | 7 | Rendezvous: the body is an [`Rts`], and the real body waits at the sender |
//! | 8 to 13 | Flags, which depend on the opcode |
//! | 14 | The sender asks for a receipt |
//! | 15 | The frame was meant for an earlier connection |
//! | 16 to 63 | An argument. In a message: 16 bits of returned credits, then a 32-bit ticket |
//!
//! Word 2 of a reply or a control frame is a *receipt*: how many frames its sender has received.

use dapl_core::engine::{Grant, Head, Position};
use dapl_core::{RemoteBuffer, Rights};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::atomic::{AtomicOp, NUMBERS};
use crate::types::{Datatype, Envelope, Place, RefusalKind, TagSpace};

const OPCODE_MASK: u8 = 0x7f;
const RENDEZVOUS: u64 = 1 << 7;
const WANTS_RECEIPT: u64 = 1 << 14;
const RESENT: u64 = 1 << 15;
const FLAGS_SHIFT: u32 = 8;
const ARGUMENT_SHIFT: u32 = 16;
const TICKET_SHIFT: u32 = 32;

/// Word 2 is immediate data, and not the tag space. In a put, the argument is.
const HAS_DATA: u8 = 1;
/// With `HAS_DATA`, which of the two spaces of labels a message is in.
const TAGGED: u8 = 2;
const ACK_ON_ARRIVAL: u8 = 4;
const ACK_ON_MATCH: u8 = 8;
/// In a message or a piece, the place of the ticket holds the low bits of a receipt.
const HAS_RECEIPT: u8 = 16;
/// An atomic returns the earlier values.
const FETCHES: u8 = 1;
/// A decline answers a cancel.
const CANCELED: u8 = 1;
/// The argument of a rewrite holds its end, after its number.
const HAS_END: u8 = 1;

/// The bits of a put's immediate data that fit its own head.
pub(crate) const LOW_DATA: u64 = u64::MAX >> ARGUMENT_SHIFT;
pub(super) const REFUSALS: [RefusalKind; 3] = [RefusalKind::UnknownKey, RefusalKind::OutOfBounds, RefusalKind::NoRight];

/// Every kind of frame. [`Header`] says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Opcode {
    Message = 0,
    Piece = 1,
    GroupFailed = 2,
    Put = 3,
    HighData = 4,
    Get = 5,
    Atomic = 6,
    Done = 7,
    Refused = 8,
    Fetched = 9,
    Credits = 10,
    Ack = 11,
    Decline = 12,
    Cancel = 13,
    Recycle = 14,
    KeepOpen = 15,
    Call = 16,
    Grant = 17,
    Revoke = 18,
    Release = 19,
    Receipt = 20,
    Cts = 21,
    Data = 22,
    Closing = 23,
    Rewrite = 24,
    Ping = 25,
}

impl Opcode {
    /// Whether `head` is of this kind.
    #[inline(always)]
    pub fn is_in(self, head: &Head) -> bool {
        head[0] as u8 & OPCODE_MASK == self as u8
    }
}

/// A decoded head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DecodedHead {
    pub header: Header,
    pub fields: ChannelFields,
}

/// The part of a head that says what the frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// The body is for the oldest receive that matches.
    Message(Envelope),
    /// The body is a part of a group's collective call. The pieces of one call match in order.
    Piece { group: u64, call: u64 },
    /// A group has failed, and `fault` says through which member.
    GroupFailed { group: u64, fault: u64 },
    /// A one-sided request.
    Request(Place, Request),
    /// The rest of the next put's immediate data, beyond [`LOW_DATA`].
    HighData(u64),
    /// Answers the oldest unanswered requests, so neither side numbers them.
    Reply(Reply),
    /// The receiver may reach the region with this key by RDMA. The body is a [`RegionGrant`].
    Grant { key: u64 },
    /// Answers the oldest CTS.
    Data,
    /// The body is the bytes of an RDMA write that a break left in doubt.
    Rewrite(Rewrite),
    /// About the channel or a frame on it. It has no body.
    Control(Control),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// The body is the bytes.
    Put {
        data: Option<u64>,
    },
    Get {
        len: usize,
    },
    /// The body is the operands, then the values to compare with.
    Atomic(AtomicRequest),
    /// The body is the input of the region's service.
    Call {
        selector: u32,
        output_len: u16,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AtomicRequest {
    pub op: AtomicOp,
    pub datatype: Datatype,
    /// How many of the target's bytes it touches.
    pub len: u16,
    pub fetches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// So many requests that fetch nothing have taken effect.
    Done(u32),
    Refused(RefusalKind),
    /// The body is what the request fetches.
    Fetched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rewrite {
    pub at: Place,
    /// Its place among the rewrites from one connection.
    pub number: u16,
    /// Where the write ended on that connection, if all of it was posted.
    pub end: Option<Position>,
}

/// A *ticket* is the sender's number for one of its unfinished frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Returns so many credits.
    Credits(u32),
    /// Answers an [`AckRequest`].
    Ack { ticket: u32 },
    /// No receive will take the message. If it is a rendezvous, a pull of no bytes follows and ends its grant.
    Decline { ticket: u32, reason: DeclineReason },
    /// Asks for a `Decline`, unless a receive has matched the message already.
    Cancel { ticket: u32 },
    /// Asks for the first `len` bytes of a rendezvous whose grant has ended with its connection.
    Cts { ticket: u32, len: u64 },
    /// It has nothing to say but its receipt, and needs none itself.
    Receipt,
    /// It has nothing to say, and is sent for the receipt that it gets.
    Ping,
    /// The sender is closing its endpoint, and has sent all that it owes.
    Closing,
    /// Proposes, or agrees, to close the connection until it is needed again.
    Recycle,
    /// Refuses that.
    KeepOpen,
    /// Asks for a `Release` of the region with this key. `serial` tells the owner's revocations apart.
    Revoke { key: u64, serial: u32 },
    /// The sender no longer uses its grant of that region.
    Release { key: u64, serial: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeclineReason {
    /// The receiver is closing its endpoint.
    Closing,
    Canceled,
}

/// The part of a head that the channel fills in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ChannelFields {
    pub rendezvous: bool,
    pub wants_receipt: bool,
    pub is_resent: bool,
    /// Returned to the receiver of this frame. Only a message has room for them.
    pub credits: u16,
    /// Only in a message.
    pub ack: Option<AckRequest>,
    /// The low bits of a receipt. Only in a piece, or a message that asks for no ack.
    pub receipt: Option<u32>,
}

/// Asks for a [`Control::Ack`]. A rendezvous is acknowledged once its body has been pulled, whatever `when` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AckRequest {
    pub ticket: u32,
    pub when: AckWhen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckWhen {
    Arrived,
    Matched,
}

/// Ready to send: the body of a rendezvous frame. The receiver answers by pulling the real body under the grant.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Rts {
    pub len: U64,
    pub grant: [U64; 2],
    pub ticket: U32,
    /// Whether the sender keeps the body until an `Ack`, in case the connection breaks.
    pub is_kept: u8,
}

impl Rts {
    pub fn new(len: usize, grant: Grant, ticket: u32, is_kept: bool) -> Self {
        Self { len: U64::new(len as u64), grant: grant.map(U64::new), ticket: ticket.into(), is_kept: is_kept.into() }
    }
}

/// What an initiator needs to check a put or a get itself, and to have its device do it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RegionGrant {
    /// What a request calls the region's first byte.
    pub origin: U64,
    pub len: U64,
    /// What a device calls that byte.
    pub address: U64,
    pub device_key: U32,
    may_read: u8,
    may_write: u8,
}

impl RegionGrant {
    pub fn new(origin: u64, len: u64, remote: RemoteBuffer, rights: Rights) -> Self {
        Self {
            origin: origin.into(),
            len: len.into(),
            address: remote.address.into(),
            device_key: remote.key.into(),
            may_read: rights.read.into(),
            may_write: rights.write.into(),
        }
    }

    #[inline]
    pub fn rights(&self) -> Rights {
        Rights { read: self.may_read != 0, write: self.may_write != 0 }
    }
}

/// The envelope of an eager message that has no flags and returns no credits. One comparison recognises it.
#[inline(always)]
pub(crate) fn plain_message(&[first, tag, space]: &Head) -> Option<Envelope> {
    (first == Opcode::Message as u64).then_some(Envelope::in_space(TagSpace(space), tag))
}

/// Puts a receipt in the head of a reply or a control frame.
#[inline(always)]
pub(crate) fn with_receipt([first, second, _]: Head, received: u64) -> Head {
    [first, second, received]
}

#[inline(always)]
pub(crate) fn asking_for_receipt([first, second, third]: Head) -> Head {
    [first | WANTS_RECEIPT, second, third]
}

pub(crate) fn resent([first, second, third]: Head) -> Head {
    [first | RESENT, second, third]
}

/// Whether both sides count the frame. A receipt and those about recycling mean nothing on a later connection, and a
/// rewrite stands for a write that had no number.
pub(crate) fn is_numbered(head: &Head) -> bool {
    ![Opcode::Receipt, Opcode::Recycle, Opcode::KeepOpen, Opcode::Rewrite].iter().any(|opcode| opcode.is_in(head))
}

#[inline(always)]
fn head(opcode: Opcode, flags: u8, argument: u64, [second, third]: [u64; 2]) -> Head {
    [opcode as u64 | u64::from(flags) << FLAGS_SHIFT | argument << ARGUMENT_SHIFT, second, third]
}

#[inline(always)]
fn flag_if(condition: bool, flag: u8) -> u8 {
    if condition { flag } else { 0 }
}

impl Header {
    /// As [`is_numbered`].
    #[inline(always)]
    pub fn is_numbered(self) -> bool {
        !matches!(self, Self::Control(Control::Receipt | Control::Recycle | Control::KeepOpen) | Self::Rewrite(_))
    }

    /// The receipt in `head`, from which this was decoded.
    #[inline(always)]
    pub fn receipt(self, head: &Head) -> Option<u64> {
        matches!(self, Self::Reply(_) | Self::Control(_)).then_some(head[2])
    }

    /// The head, with empty [`ChannelFields`].
    #[inline(always)]
    pub fn encode(self) -> Head {
        match self {
            Self::Message(Envelope { space, tag, data: None }) => head(Opcode::Message, 0, 0, [tag, space.0]),
            Self::Message(Envelope { space, tag, data: Some(data) }) => {
                head(Opcode::Message, HAS_DATA | flag_if(space == TagSpace::TAGGED, TAGGED), 0, [tag, data])
            }
            Self::Piece { group, call } => head(Opcode::Piece, 0, 0, [call, group]),
            Self::GroupFailed { group, fault } => head(Opcode::GroupFailed, 0, 0, [fault, group]),
            Self::Request(Place { key, address }, request) => request.encode([key, address]),
            Self::HighData(data) => head(Opcode::HighData, 0, 0, [data, 0]),
            Self::Reply(Reply::Done(count)) => head(Opcode::Done, 0, count.into(), [0; 2]),
            Self::Reply(Reply::Refused(kind)) => head(Opcode::Refused, 0, kind as u64, [0; 2]),
            Self::Reply(Reply::Fetched) => head(Opcode::Fetched, 0, 0, [0; 2]),
            Self::Grant { key } => head(Opcode::Grant, 0, 0, [key, 0]),
            Self::Data => head(Opcode::Data, 0, 0, [0; 2]),
            Self::Rewrite(Rewrite { at, number, end }) => {
                let argument = u64::from(number) | u64::from(end.unwrap_or_default().get()) << u16::BITS;
                head(Opcode::Rewrite, flag_if(end.is_some(), HAS_END), argument, [at.key, at.address])
            }
            Self::Control(control) => control.encode(),
        }
    }
}

impl Request {
    #[inline(always)]
    fn encode(self, place: [u64; 2]) -> Head {
        match self {
            Self::Put { data } => head(Opcode::Put, flag_if(data.is_some(), HAS_DATA), data.unwrap_or(0), place),
            Self::Get { len } => head(Opcode::Get, 0, len as u64, place),
            Self::Atomic(AtomicRequest { op, datatype, len, fetches }) => {
                let argument = op as u64 | (datatype as u64) << 8 | u64::from(len) << 16;
                head(Opcode::Atomic, flag_if(fetches, FETCHES), argument, place)
            }
            Self::Call { selector, output_len } => {
                head(Opcode::Call, 0, u64::from(selector) | u64::from(output_len) << u32::BITS, place)
            }
        }
    }
}

impl Control {
    fn encode(self) -> Head {
        let (opcode, flags, argument) = match self {
            Self::Credits(credits) => (Opcode::Credits, 0, credits),
            Self::Ack { ticket } => (Opcode::Ack, 0, ticket),
            Self::Decline { ticket, reason } => {
                (Opcode::Decline, flag_if(reason == DeclineReason::Canceled, CANCELED), ticket)
            }
            Self::Cancel { ticket } => (Opcode::Cancel, 0, ticket),
            Self::Cts { ticket, len } => return head(Opcode::Cts, 0, ticket.into(), [len, 0]),
            Self::Receipt => (Opcode::Receipt, 0, 0),
            Self::Ping => (Opcode::Ping, 0, 0),
            Self::Closing => (Opcode::Closing, 0, 0),
            Self::Recycle => (Opcode::Recycle, 0, 0),
            Self::KeepOpen => (Opcode::KeepOpen, 0, 0),
            Self::Revoke { key, serial } => return head(Opcode::Revoke, 0, serial.into(), [key, 0]),
            Self::Release { key, serial } => return head(Opcode::Release, 0, serial.into(), [key, 0]),
        };
        head(opcode, flags, argument.into(), [0; 2])
    }
}

impl AtomicRequest {
    pub fn body_len(self) -> usize {
        let vectors = usize::from(self.op != AtomicOp::Read) + usize::from(self.op.compares());
        usize::from(self.len) * vectors
    }

    #[inline]
    fn decode(argument: u64, fetches: bool) -> Option<Self> {
        let op = *AtomicOp::ALL.get(usize::from(argument as u8))?;
        let datatype = *NUMBERS.get(usize::from((argument >> 8) as u8))?;
        let len = (argument >> 16) as u16;
        op.check(datatype, len.into()).ok()?;
        Some(Self { op, datatype, len, fetches })
    }
}

impl ChannelFields {
    /// Adds the fields that are known before the frame is numbered to a head that [`Header::encode`] gave.
    #[inline(always)]
    pub fn add_to(self, mut head: Head) -> Head {
        head[0] |= u64::from(self.credits) << ARGUMENT_SHIFT;
        if self.rendezvous {
            head[0] |= RENDEZVOUS;
        }
        if let Some(AckRequest { ticket, when }) = self.ack {
            let flag = if when == AckWhen::Matched { ACK_ON_MATCH } else { ACK_ON_ARRIVAL };
            head[0] |= u64::from(flag) << FLAGS_SHIFT | u64::from(ticket) << TICKET_SHIFT;
        }
        if let Some(receipt) = self.receipt {
            head[0] |= u64::from(HAS_RECEIPT) << FLAGS_SHIFT | u64::from(receipt) << TICKET_SHIFT;
        }
        head
    }
}

impl DecodedHead {
    /// `None` for a head that no release of this version writes.
    #[inline(always)]
    pub fn decode(&[first, second, third]: &Head) -> Option<Self> {
        let opcode = Opcode::try_read_from_bytes(&[first as u8 & OPCODE_MASK]).ok()?;
        let has = |flag: u8| (first >> FLAGS_SHIFT) as u8 & flag != 0;
        let argument = first >> ARGUMENT_SHIFT;
        let place = Place { key: second, address: third };
        let ticket = argument as u32;

        let mut fields = ChannelFields {
            rendezvous: first & RENDEZVOUS != 0,
            wants_receipt: first & WANTS_RECEIPT != 0,
            is_resent: first & RESENT != 0,
            credits: 0,
            ack: None,
            receipt: (matches!(opcode, Opcode::Message | Opcode::Piece) && has(HAS_RECEIPT))
                .then_some((first >> TICKET_SHIFT) as u32),
        };
        let may_be_long = matches!(opcode, Opcode::Message | Opcode::Piece | Opcode::Put | Opcode::Fetched);
        if fields.rendezvous && !may_be_long {
            return None;
        }
        let header = match opcode {
            Opcode::Message => {
                fields.credits = argument as u16;
                if has(ACK_ON_ARRIVAL | ACK_ON_MATCH) {
                    let when = if has(ACK_ON_MATCH) { AckWhen::Matched } else { AckWhen::Arrived };
                    fields.ack = Some(AckRequest { ticket: (first >> TICKET_SHIFT) as u32, when });
                }
                Header::Message(if has(HAS_DATA) {
                    let space = if has(TAGGED) { TagSpace::TAGGED } else { TagSpace::UNTAGGED };
                    Envelope { space, tag: second, data: Some(third) }
                } else {
                    Envelope::in_space(TagSpace(third), second)
                })
            }
            Opcode::Piece => Header::Piece { group: third, call: second },
            Opcode::GroupFailed => Header::GroupFailed { group: third, fault: second },
            Opcode::Put => Header::Request(place, Request::Put { data: has(HAS_DATA).then_some(argument) }),
            Opcode::HighData => Header::HighData(second),
            Opcode::Get => Header::Request(place, Request::Get { len: argument.try_into().ok()? }),
            Opcode::Atomic => Header::Request(place, Request::Atomic(AtomicRequest::decode(argument, has(FETCHES))?)),
            Opcode::Call => {
                let output_len = (argument >> u32::BITS) as u16;
                Header::Request(place, Request::Call { selector: argument as u32, output_len })
            }
            Opcode::Done => Header::Reply(Reply::Done(argument.try_into().ok()?)),
            Opcode::Refused => Header::Reply(Reply::Refused(*REFUSALS.get(usize::try_from(argument).ok()?)?)),
            Opcode::Fetched => Header::Reply(Reply::Fetched),
            Opcode::Credits => Header::Control(Control::Credits(argument as u32)),
            Opcode::Ack => Header::Control(Control::Ack { ticket }),
            Opcode::Decline => {
                let reason = if has(CANCELED) { DeclineReason::Canceled } else { DeclineReason::Closing };
                Header::Control(Control::Decline { ticket, reason })
            }
            Opcode::Cancel => Header::Control(Control::Cancel { ticket }),
            Opcode::Cts => Header::Control(Control::Cts { ticket, len: second }),
            Opcode::Data => Header::Data,
            Opcode::Rewrite => {
                let end = has(HAS_END).then(|| Position::new((argument >> u16::BITS) as u32));
                Header::Rewrite(Rewrite { at: place, number: argument as u16, end })
            }
            Opcode::Receipt => Header::Control(Control::Receipt),
            Opcode::Ping => Header::Control(Control::Ping),
            Opcode::Closing => Header::Control(Control::Closing),
            Opcode::Recycle => Header::Control(Control::Recycle),
            Opcode::KeepOpen => Header::Control(Control::KeepOpen),
            Opcode::Grant => Header::Grant { key: second },
            Opcode::Revoke => Header::Control(Control::Revoke { key: second, serial: argument as u32 }),
            Opcode::Release => Header::Control(Control::Release { key: second, serial: argument as u32 }),
        };
        Some(Self { header, fields })
    }
}
