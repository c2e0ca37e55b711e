//! The unfinished requests, for `hawser status` to show.

use std::collections::HashMap;

use hawser_transport::raw::Sink;

use super::{Receives, Requests, State};
use crate::mpi::abi::Handle;

#[derive(Clone, Copy)]
pub struct Pending {
    pub comm: Handle,
    pub is_collective: bool,
    pub is_persistent: bool,
}

impl Requests {
    /// By cancel key.
    pub fn pending(&self) -> HashMap<u64, Pending> {
        let ids = self.ids().into_iter().filter(|&id| self[id].state == State::Active && self[id].pending > 0);
        let describe = |id| {
            let request = &self[id];
            let is_collective = request.receives == Receives::ForCollective;
            (
                Self::cancel_key(&id),
                Pending { comm: request.comm, is_collective, is_persistent: request.is_persistent() },
            )
        };
        ids.map(describe).collect()
    }

    /// The cancel key of the request that a call last found unfinished.
    pub fn awaited(&self) -> Option<u64> {
        self.awaited.as_ref().map(Self::cancel_key)
    }
}
