//! The heads of one-sided requests and their replies.
//!
//! A head's first word holds a kind, a byte of detail and a 48-bit argument. Replies come in the order of the
//! requests, so neither needs a number.

use dapl_core::engine::{Grant, Head};

use crate::atomic::NUMBERS;
use crate::{AtomicOp, Datatype, Place, RefusalKind};

const PUT: u8 = 8;
const OFFERED_PUT: u8 = 9;
const GET: u8 = 10;
const ATOMIC: u8 = 11;
const HIGH_DATA: u8 = 12;
const VERDICT: u8 = 13;
const BYTES: u8 = 14;
const GRANTED: u8 = 15;

/// The bits of a put's immediate data that fit its own head.
pub(super) const LOW_DATA: u64 = u64::MAX >> 16;
const REFUSALS: [RefusalKind; 3] = [RefusalKind::UnknownKey, RefusalKind::OutOfBounds, RefusalKind::NoRight];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Request(Place, Request),
    /// The rest of the next put's immediate data.
    HighData(u64),
    Reply(Reply),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// The body is the bytes, or if `offered`, an `Offer` of them.
    Put {
        offered: bool,
        data: Option<u64>,
    },
    Get {
        len: usize,
    },
    /// The body is the operands, then the values to compare with.
    Atomic(Update),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Update {
    pub op: AtomicOp,
    pub datatype: Datatype,
    /// Of the target's bytes.
    pub len: u16,
    pub fetches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// So many requests that fetch nothing have taken effect.
    Done(u32),
    Refused(RefusalKind),
    /// The body is what the request fetches.
    Bytes,
    /// What the request fetches waits under this grant.
    Granted(Grant),
}

impl Update {
    pub fn body_len(self) -> usize {
        usize::from(self.len) * (usize::from(self.op != AtomicOp::Read) + usize::from(self.op.compares()))
    }

    #[inline]
    fn decode(argument: u64, fetches: bool) -> Option<Self> {
        let op = *AtomicOp::ALL.get(usize::from(argument as u8))?;
        let datatype = *NUMBERS.get(usize::from((argument >> 8) as u8))?;
        let len = (argument >> 16) as u16;
        op.check(datatype, len.into()).ok().map(|()| Self { op, datatype, len, fetches })
    }
}

impl Frame {
    /// Whether a head is of one of these kinds.
    #[inline(always)]
    pub fn is(head: &Head) -> bool {
        (PUT..=GRANTED).contains(&(head[0] as u8))
    }

    #[inline(always)]
    pub fn encode(self) -> Head {
        let (kind, detail, argument, [a, b]) = match self {
            Self::Request(Place { key, address }, request) => {
                let (kind, detail, argument) = match request {
                    Request::Put { offered, data } => {
                        (if offered { OFFERED_PUT } else { PUT }, data.is_some(), data.unwrap_or(0))
                    }
                    Request::Get { len } => (GET, false, len as u64),
                    Request::Atomic(Update { op, datatype, len, fetches }) => {
                        (ATOMIC, fetches, op as u64 | (datatype as u64) << 8 | u64::from(len) << 16)
                    }
                };
                (kind, detail.into(), argument, [key, address])
            }
            Self::HighData(data) => (HIGH_DATA, 0, 0, [data, 0]),
            Self::Reply(Reply::Done(count)) => (VERDICT, 0, count.into(), [0; 2]),
            Self::Reply(Reply::Refused(kind)) => (VERDICT, 1 + kind as u8, 0, [0; 2]),
            Self::Reply(Reply::Bytes) => (BYTES, 0, 0, [0; 2]),
            Self::Reply(Reply::Granted(grant)) => (GRANTED, 0, 0, grant),
        };
        [u64::from(kind) | u64::from(detail) << 8 | argument << 16, a, b]
    }

    #[inline(always)]
    pub fn decode(&[first, a, b]: &Head) -> Option<Self> {
        let (kind, detail, argument) = (first as u8, (first >> 8) as u8, first >> 16);
        let request = |request| Self::Request(Place { key: a, address: b }, request);
        Some(match kind {
            PUT | OFFERED_PUT => {
                request(Request::Put { offered: kind != PUT, data: (detail != 0).then_some(argument) })
            }
            GET => request(Request::Get { len: argument.try_into().ok()? }),
            ATOMIC => request(Request::Atomic(Update::decode(argument, detail != 0)?)),
            HIGH_DATA => Self::HighData(a),
            VERDICT if detail == 0 => Self::Reply(Reply::Done(argument.try_into().ok()?)),
            VERDICT => Self::Reply(Reply::Refused(*REFUSALS.get(usize::from(detail - 1))?)),
            BYTES => Self::Reply(Reply::Bytes),
            GRANTED => Self::Reply(Reply::Granted([a, b])),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: Place = Place { key: u64::MAX, address: u64::MAX - 1 };

    fn atomic(op: AtomicOp, datatype: Datatype, len: u16) -> Frame {
        Frame::Request(AT, Request::Atomic(Update { op, datatype, len, fetches: true }))
    }

    #[test]
    fn every_frame_survives_the_wire() {
        let puts = [None, Some(0), Some(LOW_DATA)].map(|data| Request::Put { offered: data == Some(0), data });
        let requests = puts.into_iter().chain([Request::Get { len: 1 << 47 }]).map(|asked| Frame::Request(AT, asked));
        let atomics = AtomicOp::ALL.iter().flat_map(|&op| {
            let supported = NUMBERS.iter().filter(move |&&datatype| op.supports(datatype));
            supported.map(move |&datatype| atomic(op, datatype, 64))
        });
        let replies = [Reply::Done(u32::MAX), Reply::Bytes, Reply::Granted([1, u64::MAX])];
        let replies = replies.into_iter().chain(REFUSALS.map(Reply::Refused)).map(Frame::Reply);
        for frame in requests.chain(atomics).chain(replies).chain([Frame::HighData(u64::MAX)]) {
            assert!(Frame::is(&frame.encode()));
            assert_eq!(Frame::decode(&frame.encode()), Some(frame));
        }
    }

    #[test]
    fn an_atomic_that_makes_no_sense_does_not() {
        for frame in [
            atomic(AtomicOp::BitOr, Datatype::F32, 4),
            atomic(AtomicOp::Sum, Datatype::U64, 12),
            atomic(AtomicOp::Sum, Datatype::U8, u16::MAX),
        ] {
            assert_eq!(Frame::decode(&frame.encode()), None);
        }
    }
}
