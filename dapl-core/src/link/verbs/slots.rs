//! Bounce buffers: registered memory, cut into slots, that frames are copied through.

use std::ptr;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rdma_mummy_sys::ibv_sge;

use super::memory::{Registration, Zone};
use crate::types::Error;

/// Room for the longest message that can be injected, and its frame's header.
pub(super) const SLOT: usize = (8 << 10) + 64;

/// Slots that are registered in one zone. Their number can grow.
#[derive(Default)]
pub(super) struct Slots {
    /// The whole of each slot, as a work request names it.
    all: Vec<ibv_sge>,
    /// Each keeps its memory mapped.
    registrations: Vec<Registration>,
    /// Those that the device does not have.
    pub free: Vec<u16>,
}

impl Slots {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Adds `count` free slots.
    pub fn grow(&mut self, zone: &Zone, count: usize) -> Result<(), Error> {
        let numbers = u16::try_from(self.len() + count).map_err(|_| Error::QueueFull("table of RDMA buffers"))?;
        let memory = map_buffers(count * SLOT)?;
        let registration = Registration::of_buffers(&zone.domain, &memory)?;
        self.free.extend(self.len() as u16..numbers);
        self.all.extend((0..count).map(|index| registration.sge(memory.as_mut_ptr().wrapping_add(index * SLOT), SLOT)));
        self.registrations.push(registration);
        Ok(())
    }

    #[inline]
    pub fn sge(&self, slot: u16) -> ibv_sge {
        self.all[usize::from(slot)]
    }

    #[inline]
    pub fn start(&self, slot: u16) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.sge(slot).addr as usize)
    }
}

pub(super) fn map_buffers(len: usize) -> Result<Arc<MmapRaw>, Error> {
    let memory = MmapRaw::from(MmapOptions::new().len(len).map_anon().map_err(Error::system("map RDMA buffers"))?);
    // If this fails, a fork merely copies the buffers.
    let _ = memory.advise(Advice::DontFork);
    Ok(Arc::new(memory))
}
