//! What the ranks of a job are doing, and why it hangs or is slow.
//!
//! Ranks describe themselves in these types, and [`Diagnosis::of`] turns a [`Snapshot`] of them into sentences. Nothing
//! here does I/O or reads a clock. Only Hawser uses this crate, so it may change in any release.

#![forbid(unsafe_code)]

mod deadlock;
mod explain;
mod graph;
mod mismatch;
mod ranks;
pub mod report;
mod sentences;
mod state;
#[cfg(test)]
mod tests;
pub mod words;

pub use deadlock::{is_deadlocked, time_blocked};
pub use explain::{Cause, Diagnosis, Line};
pub use mismatch::Mismatch;
pub use ranks::Ranks;
pub use state::{
    Call, Counters, Detail, Frame, Group, Interface, Message, Query, Rank, Snapshot, State, Wait, WaitKind,
};

/// Gives a type `to_json` and `from_json`. They are not generic, so that their code is compiled here and only once.
macro_rules! json {
    ($($type:ty),*) => { $(
        impl $type {
            /// It has no line break.
            pub fn to_json(&self) -> Vec<u8> {
                serde_json::to_vec(self).expect("every key is a string")
            }

            /// `None` for anything that `to_json` did not give.
            pub fn from_json(bytes: &[u8]) -> Option<Self> {
                serde_json::from_slice(bytes).ok()
            }
        }
    )* };
}
use json;
