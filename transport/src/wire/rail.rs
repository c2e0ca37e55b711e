//! The frames on a rail. They are not numbered or kept: the receiver asks again for what a broken rail owed.

use dapl_core::engine::{Grant, Head};

// None is 0, which the short path takes for a message.
const ASK: u8 = 1;
const PART: u8 = 2;
const GRANTED: u8 = 3;
const PING: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RailFrame {
    Ask(Part),
    /// Answers the oldest unanswered `Ask`. The body is the bytes.
    Part,
    /// Answers it on a link with RDMA, where the asker pulls the bytes.
    Granted(Grant),
    /// Has the peer's kernel or card show that the path works.
    Ping,
}

/// Some of the bytes of the rendezvous with this ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub ticket: u32,
    pub offset: usize,
    pub len: usize,
}

impl RailFrame {
    pub fn encode(self) -> Head {
        match self {
            Self::Ask(Part { ticket, offset, len }) => {
                [u64::from(ASK) | u64::from(ticket) << u32::BITS, offset as u64, len as u64]
            }
            Self::Part => [PART.into(), 0, 0],
            Self::Granted([first, second]) => [GRANTED.into(), first, second],
            Self::Ping => [PING.into(), 0, 0],
        }
    }

    pub fn decode(&[first, second, third]: &Head) -> Option<Self> {
        Some(match first as u8 {
            ASK => Self::Ask(Part {
                ticket: (first >> u32::BITS) as u32,
                offset: second.try_into().ok()?,
                len: third.try_into().ok()?,
            }),
            PART => Self::Part,
            GRANTED => Self::Granted([second, third]),
            PING => Self::Ping,
            _ => return None,
        })
    }
}
