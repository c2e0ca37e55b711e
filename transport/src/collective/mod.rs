//! Collectives.
//!
//! A [`group`] cuts each call into [`stages`] by where its members are. Within a host, a blocking call's stage runs in
//! [`shm`]. For every other stage one of the [`algorithms`] writes a [`schedule`] of messages, which [`runs`] carries out.

mod algorithms;
mod call;
mod caller;
mod group;
mod membership;
mod memory;
mod runs;
mod schedule;
mod sharing;
mod shm;
mod stages;

pub use call::{Block, Blocks, Collective, Operands, Transfer};
pub(crate) use caller::Messenger;
pub use group::{Group, Plan};
pub use membership::Agreement;
pub(crate) use membership::{Fault, Membership};
pub use memory::{Memory, TypedMemory};
pub(crate) use runs::Collectives;
pub(crate) use schedule::Schedule;
