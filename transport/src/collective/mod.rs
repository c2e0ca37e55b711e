//! Collectives, apart from any connection.
//!
//! A call is cut into [`stages`] by where its members are. Within a host a blocking call's stage runs on a [`shared`]
//! segment. Every other stage becomes a [`schedule`] of messages, which [`runs`] carries out.

pub(crate) mod algorithms;
mod call;
pub(crate) mod patience;
pub(crate) mod roster;
mod runs;
pub(crate) mod schedule;
pub(crate) mod shared;
pub(crate) mod stages;

pub(crate) use call::Span;
pub use call::{Block, Blocks, Collective, Operands};
pub(crate) use runs::Collectives;
