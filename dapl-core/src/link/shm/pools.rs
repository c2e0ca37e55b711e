//! Which bounce buffers and which doorbell each shm peer is shown.
//!
//! Whoever maps a pool can read and write all that passes through it. So only *trusted* peers, which are of this
//! process's job and user, get the *common* pool. Each other peer gets a *private* one, whose doorbell is not polled:
//! it always says that its owner sleeps, so the peer writes to its socket too.

#![deny(unsafe_code)]

use std::io;
use std::sync::Arc;

use slab::Slab;

use super::bounce::BounceBuffers;
use super::doorbell::Doorbell;
use super::memory::{Memory, ProcessMemory};
use super::segment::File;
use crate::types::Error;

pub(crate) struct BouncePools {
    common: BounceBuffers,
    origin: Origin,
    private: Slab<BounceBuffers>,
}

/// Where the common pool lies.
enum Origin {
    File {
        file: Arc<File>,
        was_shown: bool,
    },
    /// Only that segment's members see it.
    HostSegment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PoolId {
    Common,
    Private(u32),
}

impl BouncePools {
    pub fn new() -> Result<Self, Error> {
        let (memory, file) = ProcessMemory::create().map_err(Error::system("create shared memory"))?;
        let origin = Origin::File { file: Arc::new(file), was_shown: false };
        Ok(Self { common: BounceBuffers::new(memory, 1), origin, private: Slab::new() })
    }

    /// The one doorbell that is polled.
    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        self.common.doorbell()
    }

    /// Picks or makes the pool for the connection that has `memory`, and gives the descriptor to pass to its peer.
    pub fn show(&mut self, memory: &mut Memory, is_trusted: bool) -> io::Result<Arc<File>> {
        if is_trusted && let Origin::File { file, was_shown } = &mut self.origin {
            *was_shown = true;
            return Ok(Arc::clone(file));
        }
        let (own, file) = ProcessMemory::create()?;
        own.doorbell.set_asleep(true);
        memory.private = Some(BounceBuffers::new(own, self.private.len() + 1));
        Ok(Arc::new(file))
    }

    /// Takes in the pool that [`show`](Self::show) has made, if it has.
    pub(super) fn add(&mut self, private: Option<BounceBuffers>) -> PoolId {
        private.map_or(PoolId::Common, |pool| PoolId::Private(self.private.insert(pool) as u32))
    }

    #[inline(always)]
    pub(super) fn get(&mut self, id: PoolId) -> &mut BounceBuffers {
        match id {
            PoolId::Common => &mut self.common,
            PoolId::Private(index) => &mut self.private[index as usize],
        }
    }

    pub(super) fn remove_private(&mut self, index: u32) {
        self.private.remove(index as usize);
    }

    /// Whether no peer has been shown the common pool.
    pub(super) fn can_move(&self) -> bool {
        matches!(self.origin, Origin::File { was_shown: false, .. })
    }

    /// Moves the common pool into the host's segment, if it [can](Self::can_move).
    pub(super) fn move_to_host_segment(&mut self, memory: ProcessMemory) {
        self.common = BounceBuffers::new(memory, 1);
        self.origin = Origin::HostSegment;
    }
}
