//! Protection domains and memory registration.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use rdma_mummy_sys::*;

use super::Port;
use super::object::{Object, Parent};
use crate::cache::{self, Cache, Registrar, Use};
use crate::types::{Error, Rights};

/// The zone that `hawser-transport` uses. DAT consumers get others.
pub(super) const DEFAULT_ZONE: u32 = 0;

/// A protection domain.
pub(crate) struct Zone {
    pub number: u32,
    pub domain: Arc<Object<ibv_pd>>,
}

pub(crate) struct Registration(Object<ibv_mr>);

/// Keeps memory registered for one operation.
pub(super) struct Lease {
    registration: Arc<Registration>,
    from_cache: Option<cache::Lease>,
}

pub(super) struct Memory {
    zones: HashMap<u32, Weak<Zone>>,
    /// The consumer's own regions, by zone and start.
    regions: BTreeMap<(u32, usize), Weak<Registration>>,
    /// Serves only the default zone. A consumer that makes its own zone wants peers to reach only what it registers.
    pub cache: Cache<DefaultZone>,
    warned: bool,
}

/// Zone 0, which lasts as long as the device.
pub(super) struct DefaultZone {
    zone: Arc<Zone>,
    max_regions: usize,
}

impl Registrar for DefaultZone {
    type Region = Arc<Registration>;

    fn max_regions(&self) -> usize {
        self.max_regions
    }

    fn register(&mut self, range: Range<usize>, purpose: Use) -> Result<Self::Region, Error> {
        // SAFETY: the pages stay pinned whatever is mapped there later, and the cache stops lending them by then.
        unsafe { Registration::for_use(&self.zone, range, purpose) }
    }
}

impl Zone {
    pub(super) fn new(port: &Port, number: u32) -> Result<Arc<Self>, Error> {
        let context = &port.context;
        // SAFETY: the port holds the context, and the new domain holds it as a parent.
        let domain = unsafe {
            Object::new(
                "create a protection domain",
                ibv_alloc_pd(context.raw()),
                ibv_dealloc_pd,
                &[context.clone() as _],
            )
        };
        Ok(Arc::new(Self { number, domain: Arc::new(domain?) }))
    }
}

impl Registration {
    /// # Safety
    /// `parents` keep `domain` alive. The memory is among them, or stays mapped while work uses the registration.
    unsafe fn new(
        domain: &Object<ibv_pd>,
        start: *mut u8,
        len: usize,
        access: ibv_access_flags,
        parents: &[Parent],
    ) -> Result<Self, Error> {
        // SAFETY: the domain is borrowed here, and this function requires the parents to keep it and the memory.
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

    /// # Safety
    /// The memory stays mapped for as long as work uses the registration.
    unsafe fn for_use(zone: &Arc<Zone>, range: Range<usize>, purpose: Use) -> Result<Arc<Self>, Error> {
        let access = match purpose {
            Use::Source => ibv_access_flags(0),
            Use::Destination => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            Use::Granted => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Use::Any => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ,
        };
        let start = ptr::with_exposed_provenance_mut(range.start);
        // SAFETY: the zone is a parent and holds the domain, and this function requires the memory to stay mapped.
        unsafe { Self::new(&zone.domain, start, range.len(), access, &[zone.clone() as _]) }.map(Arc::new)
    }

    pub(super) fn of_buffers(domain: &Arc<Object<ibv_pd>>, memory: &Arc<MmapRaw>) -> Result<Self, Error> {
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the memory is a parent.
        unsafe { Self::new(domain, memory.as_mut_ptr(), memory.len(), access, &[domain.clone(), memory.clone()]) }
    }

    /// Names some of its bytes in a work request.
    #[inline]
    pub fn sge(&self, start: *mut u8, len: usize) -> ibv_sge {
        ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: self.0.field(|region| region.lkey) }
    }

    /// The key also serves as the region's name, so it must be unique. Soft-RoCE gives 0 to every region that has no
    /// remote rights, and then the local key stands in.
    pub fn remote_key(&self) -> u32 {
        self.0.field(|region| if region.rkey == 0 { region.lkey } else { region.rkey })
    }

    fn end(&self) -> usize {
        self.0.field(|region| region.addr.addr() + region.length)
    }
}

impl Lease {
    pub fn registration(&self) -> &Registration {
        &self.registration
    }
}

impl Memory {
    pub fn new(port: &Port, default: Arc<Zone>) -> Self {
        let zones = HashMap::from([(DEFAULT_ZONE, Arc::downgrade(&default))]);
        let cache = Cache::new(DefaultZone { zone: default, max_regions: port.limits.max_mr as usize });
        Self { zones, regions: BTreeMap::new(), cache, warned: false }
    }

    /// A zone lasts while a queue pair or a region uses it.
    pub fn zone(&mut self, port: &Port, number: u32) -> Result<Arc<Zone>, Error> {
        if let Some(zone) = self.zones.get(&number).and_then(Weak::upgrade) {
            return Ok(zone);
        }
        let zone = Zone::new(port, number)?;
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
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if rights.read {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        }
        if rights.write {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        if atomic {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        // SAFETY: the zone is a parent and holds the domain, and the memory outlasts the registration, as required.
        let pin = |access| unsafe { Registration::new(&zone.domain, start, len, access, &[zone.clone() as _]) };
        let register = |_: &mut DefaultZone| match pin(access) {
            // Pages that are mapped read-only can still be a source.
            Err(Error::System { source, .. }) if source.raw_os_error() == Some(libc::EFAULT) && !rights.write => {
                pin(access & ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            }
            pinned => pinned,
        };
        let region = Arc::new(self.cache.with_room(len, register)?);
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
        let range = start.expose_provenance()..start.addr() + len;
        let leased = if let Some(registration) = own.filter(|_| purpose != Use::Granted) {
            Ok(Lease { registration, from_cache: None })
        } else if zone.number == DEFAULT_ZONE {
            let lease = self.cache.acquire(range, purpose);
            lease.map(|lease| Lease { registration: self.cache.region(&lease).clone(), from_cache: Some(lease) })
        } else {
            // SAFETY: the registration ends with its lease, and this function requires the memory to last until then.
            let registered =
                self.cache.with_room(len, |_| unsafe { Registration::for_use(zone, range.clone(), purpose) });
            registered.map(|registration| Lease { registration, from_cache: None })
        };
        if let Err(error) = &leased
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!("{error}; such transfers are copied instead, which is slower");
        }
        leased.ok()
    }

    pub fn release(&mut self, lease: Lease) {
        if let Some(lease) = lease.from_cache {
            self.cache.release(lease);
        }
    }
}
