//! The memory that peers may read and write.

use std::collections::HashMap;

use crate::engine::Buffer;
use crate::{Error, RemoteBuffer, Rights};

#[derive(Default)]
pub(crate) struct Regions {
    by_key: HashMap<u32, Region>,
    /// Keys count up, so that a stale one names nothing.
    last_key: u32,
}

struct Region {
    memory: Buffer,
    zone: u32,
    rights: Rights,
}

impl Regions {
    pub fn insert(&mut self, memory: Buffer, zone: u32, rights: Rights) -> Result<RemoteBuffer, Error> {
        let start =
            memory.contiguous().ok_or_else(|| Error::InvalidParameter("a region is one run of bytes".into()))?;
        loop {
            self.last_key = self.last_key.wrapping_add(1);
            if !self.by_key.contains_key(&self.last_key) {
                self.by_key.insert(self.last_key, Region { memory, zone, rights });
                return Ok(RemoteBuffer { key: self.last_key, address: start.addr() as u64 });
            }
        }
    }

    /// No transfer may be using the region.
    pub fn remove(&mut self, key: u32) {
        self.by_key.remove(&key);
    }

    /// The bytes that a peer in `zone` asks for, if it may have them.
    pub(super) fn resolve(
        &self,
        key: u64,
        zone: u32,
        address: u64,
        len: u64,
        allows: fn(Rights) -> bool,
    ) -> Option<Buffer> {
        let region =
            self.by_key.get(&key.try_into().ok()?).filter(|region| region.zone == zone && allows(region.rights))?;
        let start = region.memory.contiguous()?;
        let offset = address.checked_sub(start.addr() as u64)?;
        // SAFETY: the bytes lie within the region, and deregistering it first ends the transfers that use it.
        (offset.checked_add(len)? <= region.memory.len() as u64)
            .then(|| unsafe { Buffer::new(start.add(offset as usize), len as usize) })
    }
}
