//! Protection domains and memory registration.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use rdma_mummy_sys::*;

use super::Port;
use super::object::{Object, Parent};
use super::slots::Slots;
use crate::{Error, Rights};

/// A protection domain, with the send slots registered in it.
pub(crate) struct Zone {
    pub number: u32,
    pub domain: Arc<Object<ibv_pd>>,
    pub(super) slots: Registration,
}

pub(crate) struct Registration(Object<ibv_mr>);

/// What an operation does to a caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Source,
    Destination,
    /// A peer reads it.
    Granted,
}

/// Keeps memory registered for one operation.
pub(super) struct Lease(Arc<Registration>);

#[derive(Default)]
pub(super) struct Memory {
    zones: HashMap<u32, Weak<Zone>>,
    /// The consumer's own regions, by zone and start.
    regions: BTreeMap<(u32, usize), Weak<Registration>>,
    complained: bool,
}

impl Registration {
    /// # Safety
    /// The memory stays mapped for as long as the registration lives, or is among `parents`.
    unsafe fn new(
        domain: &Object<ibv_pd>,
        start: *mut u8,
        len: usize,
        access: ibv_access_flags,
        parents: &[Parent],
    ) -> Result<Self, Error> {
        // SAFETY: the domain is alive and among the parents, and the caller vouches for the memory.
        let region = unsafe {
            Object::new(
                "register memory",
                ibv_reg_mr(domain.raw(), start.cast(), len, access.0 as i32),
                ibv_dereg_mr,
                parents,
            )
        };
        region.map(Self).map_err(|error| match error {
            Error::System { source, .. } if matches!(source.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
                Error::LockedMemory { len, limit }
            }
            other => other,
        })
    }

    pub(super) fn of_buffers(domain: &Arc<Object<ibv_pd>>, memory: &Arc<MmapRaw>) -> Result<Self, Error> {
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the memory is a parent.
        unsafe { Self::new(domain, memory.as_mut_ptr(), memory.len(), access, &[domain.clone(), memory.clone()]) }
    }

    /// Names some of its bytes in a work request.
    #[inline]
    pub fn place(&self, start: *mut u8, len: usize) -> ibv_sge {
        ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: self.0.field(|region| region.lkey) }
    }

    pub fn remote_key(&self) -> u32 {
        self.0.field(|region| region.rkey)
    }

    fn end(&self) -> usize {
        self.0.field(|region| region.addr.addr() + region.length)
    }
}

impl Lease {
    pub fn registration(&self) -> &Registration {
        &self.0
    }
}

impl Memory {
    /// A zone lasts while a queue pair or a region uses it.
    pub fn zone(&mut self, port: &Port, sends: &Slots, number: u32) -> Result<Arc<Zone>, Error> {
        if let Some(zone) = self.zones.get(&number).and_then(Weak::upgrade) {
            return Ok(zone);
        }
        let context = &port.context;
        // SAFETY: the context is alive, and is kept so.
        let domain = unsafe {
            Object::new(
                "create a protection domain",
                ibv_alloc_pd(context.raw()),
                ibv_dealloc_pd,
                &[context.clone() as _],
            )
        };
        let domain = Arc::new(domain?);
        let zone = Arc::new(Zone { number, slots: Registration::of_buffers(&domain, &sends.memory)?, domain });
        self.zones.retain(|_, zone| zone.strong_count() > 0);
        self.zones.insert(number, Arc::downgrade(&zone));
        Ok(zone)
    }

    /// Registers a region of the consumer's. Local operations on it then need no registration of their own.
    ///
    /// # Safety
    /// The memory stays mapped and writable for as long as the registration lives.
    pub unsafe fn register(
        &mut self,
        port: &Port,
        zone: &Arc<Zone>,
        start: *mut u8,
        len: usize,
        rights: Rights,
    ) -> Result<Arc<Registration>, Error> {
        let atomic = rights.read && rights.write && port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE;
        let access = [
            (rights.read, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
            (rights.write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE),
            (atomic, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let access = access
            .iter()
            .filter(|(wanted, _)| *wanted)
            .fold(ibv_access_flags::IBV_ACCESS_LOCAL_WRITE, |all, (_, flag)| all | *flag);
        // SAFETY: the caller's word.
        let region = Arc::new(unsafe { Registration::new(&zone.domain, start, len, access, &[zone.clone() as _]) }?);
        self.regions.insert((zone.number, start.addr()), Arc::downgrade(&region));
        Ok(region)
    }

    /// Forgets the region that started at `start`, if it is gone.
    pub fn forget(&mut self, zone: u32, start: *mut u8) {
        let key = (zone, start.addr());
        if self.regions.get(&key).is_some_and(|region| region.strong_count() == 0) {
            self.regions.remove(&key);
        }
    }

    /// `None` if the memory cannot be registered, so that the operation must go by copies.
    ///
    /// # Safety
    /// The memory stays mapped until the lease is released.
    pub unsafe fn lease(&mut self, zone: &Arc<Zone>, start: *mut u8, len: usize, purpose: Use) -> Option<Lease> {
        let own = self.regions.range((zone.number, 0)..=(zone.number, start.addr())).next_back();
        let own = own.and_then(|(_, region)| region.upgrade()).filter(|region| start.addr() + len <= region.end());
        if let Some(region) = own.filter(|_| purpose != Use::Granted) {
            return Some(Lease(region));
        }
        let access = match purpose {
            Use::Source => ibv_access_flags(0),
            Use::Destination => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            Use::Granted => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
        };
        // SAFETY: the caller's word.
        let registered = unsafe { Registration::new(&zone.domain, start, len, access, &[zone.clone() as _]) };
        if let Err(error) = &registered
            && !std::mem::replace(&mut self.complained, true)
        {
            tracing::warn!("{error}; such transfers are copied instead, which is slower");
        }
        registered.ok().map(|region| Lease(Arc::new(region)))
    }

    pub fn release(&mut self, lease: Lease) {
        drop(lease);
    }
}
