//! The tcp link, and sim's: frames on a byte stream, each a 32-byte header and then its body.

mod batching;
mod pipe;
mod poller;

pub(crate) use pipe::{Scratch, StreamPipe};
pub(crate) use poller::{Look, StreamPoller};
