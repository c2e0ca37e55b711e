//! The initiator's side of grants: those that one peer has given on one connection.

use std::collections::VecDeque;

use dapl_core::engine::EpId;
use dapl_core::{RemoteBuffer, Rights};
use foldhash::HashMap;

use crate::types::Place;
use crate::wire::RegionGrant;

/// Further ones are not used, so that a peer cannot fill this process's memory with them.
const MOST_GRANTS: usize = 4096;

pub(super) struct HeldGrants {
    pub ep: EpId,
    by_key: HashMap<u64, RegionGrant>,
    /// RDMA reads, which end in the order of posting.
    reads_posted: u64,
    reads_ended: u64,
    revoked: VecDeque<Revoked>,
}

/// A revocation to answer once so many reads have ended. A later frame can overtake a read, but not a write.
struct Revoked {
    key: u64,
    serial: u32,
    reads: u64,
}

impl HeldGrants {
    pub fn new(ep: EpId) -> Self {
        Self { ep, by_key: HashMap::default(), reads_posted: 0, reads_ended: 0, revoked: VecDeque::new() }
    }

    pub fn insert(&mut self, key: u64, grant: RegionGrant) {
        if self.by_key.len() + self.revoked.len() < MOST_GRANTS {
            self.by_key.insert(key, grant);
        }
    }

    /// Where the device finds these bytes, if a grant covers them. A device that is refused breaks the connection, so
    /// whatever the owner might refuse must go as a request.
    #[inline]
    pub fn locate(&self, at: Place, len: usize, needs: Rights) -> Option<RemoteBuffer> {
        let grant = self.by_key.get(&at.key).filter(|grant| grant.rights().include(needs))?;
        let offset = at.address.checked_sub(grant.origin.get())?;
        let fits = len > 0 && offset.checked_add(len as u64)? <= grant.len.get();
        fits.then(|| RemoteBuffer { key: grant.device_key.get(), address: grant.address.get().wrapping_add(offset) })
    }

    pub fn read_posted(&mut self) {
        self.reads_posted += 1;
    }

    pub fn read_ended(&mut self) {
        self.reads_ended += 1;
    }

    /// Stops using a grant. True if its key can be released at once, and otherwise it comes out of
    /// [`next_release`](Self::next_release).
    pub fn revoke(&mut self, key: u64, serial: u32) -> bool {
        let must_wait = self.by_key.remove(&key).is_some() && self.reads_ended < self.reads_posted;
        if must_wait {
            self.revoked.push_back(Revoked { key, serial, reads: self.reads_posted });
        }
        !must_wait
    }

    /// The key and the serial of a revocation that can now be answered.
    pub fn next_release(&mut self) -> Option<(u64, u32)> {
        let revoked = self.revoked.pop_front_if(|revoked| revoked.reads <= self.reads_ended)?;
        Some((revoked.key, revoked.serial))
    }
}
