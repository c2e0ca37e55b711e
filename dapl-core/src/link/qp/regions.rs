//! The memory that peers may read and write.

use std::collections::HashMap;
use std::sync::Arc;

use crate::types::{Buffer, Error, Privileges};

#[derive(Default)]
pub(crate) struct Regions {
    by_key: HashMap<u32, Region>,
    /// Keys count up, so that a stale one names nothing.
    last_key: u32,
}

struct Region {
    /// The device's registration, which ends before the memory does.
    _pinned: Option<Pinned>,
    memory: Buffer,
    zone: u32,
    privileges: Privileges,
}

pub(crate) type Pinned = Arc<dyn Send + Sync>;

impl Regions {
    /// Returns the region's key: the device's, if it is `pinned`. `memory` is one run of bytes.
    pub fn insert(
        &mut self,
        memory: Buffer,
        zone: u32,
        privileges: Privileges,
        pinned: Option<(u32, Pinned)>,
    ) -> Result<u32, Error> {
        let (key, _pinned) = pinned.unzip();
        let mut fresh = std::iter::repeat_with(|| {
            self.last_key = self.last_key.wrapping_add(1);
            self.last_key
        });
        let key = key
            .or_else(|| fresh.find(|key| !self.by_key.contains_key(key)))
            .filter(|key| !self.by_key.contains_key(key));
        let key = key.ok_or(Error::InvalidState("the device gave a key that an empty region has; register again"))?;
        self.by_key.insert(key, Region { _pinned, memory, zone, privileges });
        Ok(key)
    }

    /// No transfer may be using the region. Returns its zone and its start.
    pub fn remove(&mut self, key: u32) -> Option<(u32, *mut u8)> {
        self.by_key.remove(&key).and_then(|region| Some((region.zone, region.memory.contiguous()?)))
    }

    /// Its start and length, and what peers may do.
    pub fn get(&self, key: u32) -> Option<((*mut u8, usize), Privileges)> {
        let Region { memory, privileges, .. } = self.by_key.get(&key)?;
        Some(((memory.contiguous()?, memory.len()), *privileges))
    }

    /// The bytes that a peer in `zone` asks for, if it may have them.
    pub(super) fn resolve(
        &self,
        key: u64,
        zone: u32,
        address: u64,
        len: u64,
        allows: fn(Privileges) -> bool,
    ) -> Option<Buffer> {
        let region =
            self.by_key.get(&key.try_into().ok()?).filter(|region| region.zone == zone && allows(region.privileges))?;
        let start = region.memory.contiguous()?;
        let offset = address.checked_sub(start.addr() as u64)?;
        if offset.checked_add(len)? > region.memory.len() as u64 {
            return None;
        }
        // SAFETY: the bytes lie within the region, and deregistering it first ends the transfers that use it.
        Some(unsafe { Buffer::new(start.add(offset as usize), len as usize) })
    }
}
