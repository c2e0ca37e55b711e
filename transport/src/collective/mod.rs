//! Collectives.
//!
//! A [`group`] cuts each call into [`stages`] by where its members are. Within a host, a stage runs in
//! [`shm`]. For every other stage one of the [`algorithms`] writes a [`schedule`] of messages, which [`runs`] carries out.

mod algorithms;
mod call;
mod caller;
mod group;
mod history;
mod kept;
mod membership;
mod memory;
mod runs;
mod schedule;
mod sharing;
mod shm;
mod sparse;
mod stages;
mod topology;

pub use call::{Block, Blocks, Collective, Operands, Transfer};
pub(crate) use caller::{Messenger, Runner};
pub(crate) use group::Start;
pub use group::{Group, Plan};
pub use membership::{Agreement, Dissent, derive_id};
pub(crate) use membership::{Fault, Membership};
pub use memory::{Memory, TypedMemory};
pub(crate) use runs::Collectives;
pub(crate) use schedule::Schedule;
