//! Everything that `transport` puts on a connection. `docs/internals/wire.md` shows the same as tables.
//!
//! A *frame* is a head of three words and a body. [`Opcode`] lists every kind of frame, and [`DecodedHead`] is the decoded
//! head. Nothing here keeps state or does I/O.

mod frame;
mod introduction;
mod rail;
#[cfg(test)]
mod tests;

pub(crate) use frame::{
    AckRequest, AckWhen, AtomicRequest, ChannelFields, Control, DeclineReason, DecodedHead, Header, LOW_DATA, Opcode,
    RegionGrant, Reply, Request, Rewrite, Rts, asking_for_receipt, is_numbered, plain_message, resent, with_receipt,
};
pub(crate) use introduction::{Continuity, Credentials, History, Introduction, Rejection, WellKnown};
pub(crate) use rail::{Part, RailFrame};
