//! Protection domains and memory registration.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use rdma_mummy_sys::*;

use super::Port;
use super::grants::Windows;
use super::object::{Object, Parent};
use super::slots::SLOT;
use crate::cache::{self, Cache, LockLimit, Registrar};
use crate::types::{Error, Privileges};

/// The zone that `hawser-transport` uses. DAT consumers get others.
pub(super) const DEFAULT_ZONE: u32 = 0;
/// Registering and deregistering take the card some tens of microseconds, in which both sides can copy this much.
const LONGEST_COPY: usize = 256 << 10;

/// What a registration is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// The device reads the memory.
    Source,
    /// The device writes it.
    Destination,
    /// A peer reads it.
    Granted,
    /// It outlasts its operations, so it gives peers no rights, but windows can be bound to it.
    Kept { has_windows: bool },
}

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
    /// By start, and the adapter's key.
    granted: BTreeMap<(usize, u32), GrantedRegion>,
    pub windows: Windows,
    /// Serves only the default zone. A consumer that makes its own zone wants peers to reach only what it registers.
    pub cache: Cache<DefaultZone>,
    warned: bool,
}

/// A region of the default zone that peers' devices may reach. Its pages stay, so it needs no watching.
struct GrantedRegion {
    len: usize,
    /// The registration that admits peers. No lease holds it, so that they are shut out as soon as it is closed.
    remote: Registration,
    /// Made when the cache cannot keep a buffer that lies in the region.
    local: Option<Arc<Registration>>,
}

/// Zone 0, which lasts as long as the device.
pub(super) struct DefaultZone {
    zone: Arc<Zone>,
    max_regions: usize,
    has_windows: bool,
}

impl Registrar for DefaultZone {
    type Region = Arc<Registration>;

    fn max_regions(&self) -> usize {
        self.max_regions
    }

    fn register(&mut self, range: Range<usize>) -> Result<Self::Region, Error> {
        // SAFETY: the pages stay pinned whatever is mapped there later, and the cache stops lending them by then.
        unsafe { Registration::for_use(&self.zone, range, Use::Kept { has_windows: self.has_windows }) }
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
                over_the_limit(len)
            }
            other => other,
        })
    }

    /// # Safety
    /// The memory stays mapped for as long as work uses the registration.
    unsafe fn for_use(zone: &Arc<Zone>, range: Range<usize>, purpose: Use) -> Result<Arc<Self>, Error> {
        let access = match purpose {
            Use::Source => ibv_access_flags(0),
            Use::Destination | Use::Kept { has_windows: false } => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            Use::Granted => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Use::Kept { has_windows: true } => {
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_MW_BIND
            }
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

    pub(super) fn raw(&self) -> *mut ibv_mr {
        self.0.raw()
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
    fn of(registration: Arc<Registration>) -> Self {
        Self { registration, from_cache: None }
    }

    pub fn registration(&self) -> &Registration {
        &self.registration
    }
}

impl Memory {
    pub fn new(port: &Port, default: Arc<Zone>) -> Self {
        let zones = HashMap::from([(DEFAULT_ZONE, Arc::downgrade(&default))]);
        let windows = Windows::new(&port.limits, &default);
        let max_regions = port.limits.max_mr as usize;
        let cache = Cache::new(DefaultZone { zone: default, max_regions, has_windows: windows.is_supported() });
        Self { zones, regions: BTreeMap::new(), granted: BTreeMap::new(), windows, cache, warned: false }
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
        mut privileges: Privileges,
    ) -> Result<Arc<Registration>, Error> {
        privileges.atomic &= port.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE;
        // SAFETY: this function has the same requirement.
        let region = Arc::new(unsafe { self.pin(zone, start, len, privileges) }?);
        self.regions.insert((zone.number, start.addr()), Arc::downgrade(&region));
        Ok(region)
    }

    /// # Safety
    /// The memory stays mapped for as long as the registration lives.
    unsafe fn pin(
        &mut self,
        zone: &Arc<Zone>,
        start: *mut u8,
        len: usize,
        privileges: Privileges,
    ) -> Result<Registration, Error> {
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if privileges.read {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        }
        if privileges.write {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        if privileges.atomic {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        // SAFETY: the zone is a parent and holds the domain, and the memory outlasts the registration, as required.
        let pin = |access| unsafe { Registration::new(&zone.domain, start, len, access, &[zone.clone() as _]) };
        let register = |_: &mut DefaultZone| match pin(access) {
            // Pages that are mapped read-only can still be a source.
            Err(Error::System { source, .. })
                if source.raw_os_error() == Some(libc::EFAULT) && !privileges.allow_changes() =>
            {
                pin(access & ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            }
            pinned => pinned,
        };
        self.cache.with_room(len, register)
    }

    /// The device's key for the region that the adapter calls `key`. The first call pins it, if it can.
    ///
    /// # Safety
    /// The memory stays mapped until [`revoke_region`](Self::revoke_region).
    pub unsafe fn grant_region(
        &mut self,
        zone: &Arc<Zone>,
        key: u32,
        (start, len): (*mut u8, usize),
        privileges: Privileges,
    ) -> Option<u32> {
        if let Some(region) = self.granted.get(&(start.addr(), key)) {
            return Some(region.remote.remote_key());
        }
        // SAFETY: the registration ends in `revoke_region`, and this function requires the memory until then.
        let pinned = self.check_room_for_granted(len).and_then(|()| unsafe { self.pin(zone, start, len, privileges) });
        let remote =
            pinned.inspect_err(|error| self.warn_once(error, "peers' puts and gets there need this process")).ok()?;
        let remote_key = remote.remote_key();
        self.granted.insert((start.expose_provenance(), key), GrantedRegion { len, remote, local: None });
        Some(remote_key)
    }

    /// Afterwards no peer reaches the region through this device.
    pub fn revoke_region(&mut self, key: u32, start: *mut u8) {
        self.granted.remove(&(start.addr(), key));
    }

    fn warn_once(&mut self, error: &Error, consequence: &str) {
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!("{error}; {consequence} instead, which is slower");
        }
    }

    /// Granted regions must leave room for the queue pairs of later connections.
    fn check_room_for_granted(&self, len: usize) -> Result<(), Error> {
        let pinned_by = |region: &GrantedRegion| region.len * (1 + usize::from(region.local.is_some()));
        let pinned: usize = self.granted.values().map(pinned_by).sum();
        if pinned.saturating_add(len) > LockLimit::current().regions_share() {
            return Err(over_the_limit(len));
        }
        Ok(())
    }

    /// Forgets the region that started at `start`, if it is gone.
    pub fn forget(&mut self, zone: u32, start: *mut u8) {
        let key = (zone, start.addr());
        if self.regions.get(&key).is_some_and(|region| region.strong_count() == 0) {
            self.regions.remove(&key);
        }
    }

    /// For a buffer that the device is to read or write. `None` if it is better copied, or cannot be registered.
    ///
    /// # Safety
    /// The memory stays mapped until the lease is released.
    pub unsafe fn lease(&mut self, zone: &Arc<Zone>, start: *mut u8, len: usize, purpose: Use) -> Option<Lease> {
        let own = self.regions.range((zone.number, 0)..=(zone.number, start.addr())).next_back();
        let own = own.and_then(|(_, region)| region.upgrade()).filter(|region| start.addr() + len <= region.end());
        let kept = own.map(Lease::of).or_else(|| self.lease_kept(zone, start, len));
        // SAFETY: this function has the same requirement.
        kept.or_else(|| unsafe { self.lease_for_one_use(zone, start, len, purpose) })
    }

    /// A registration that outlasts the lease, and so costs next to nothing the next time.
    pub fn lease_kept(&mut self, zone: &Arc<Zone>, start: *mut u8, len: usize) -> Option<Lease> {
        // Even a hit takes a system call, in which a slot can be filled.
        if zone.number != DEFAULT_ZONE || len <= SLOT {
            return None;
        }
        let range = start.expose_provenance()..start.addr() + len;
        let region = self.granted.range(..=(range.start, u32::MAX)).next_back();
        let region = region.filter(|&(&(first, _), region)| range.end <= first + region.len);
        if let Some(local) = region.and_then(|(_, region)| region.local.clone()) {
            return Some(Lease::of(local));
        }
        let region = region.map(|(&name, _)| name);
        match self.cache.acquire(range) {
            Some(lease) => Some(Lease { registration: self.cache.region(&lease).clone(), from_cache: Some(lease) }),
            None => self.register_locally(region?).map(Lease::of),
        }
    }

    #[cold]
    fn register_locally(&mut self, name @ (start, _): (usize, u32)) -> Option<Arc<Registration>> {
        let len = self.granted.get(&name)?.len;
        self.check_room_for_granted(len).ok()?;
        let local = self.cache.with_room(len, |zone| zone.register(start..start + len)).ok()?;
        self.granted.get_mut(&name)?.local = Some(Arc::clone(&local));
        Some(local)
    }

    /// Registers exactly these bytes, if that is cheaper than copying them.
    ///
    /// # Safety
    /// The memory stays mapped until the lease is released.
    pub unsafe fn lease_for_one_use(
        &mut self,
        zone: &Arc<Zone>,
        start: *mut u8,
        len: usize,
        purpose: Use,
    ) -> Option<Lease> {
        if zone.number == DEFAULT_ZONE && len <= LONGEST_COPY {
            return None;
        }
        let range = start.expose_provenance()..start.addr() + len;
        // SAFETY: the registration ends with its lease, and this function requires the memory to last until then.
        let registered = self.cache.with_room(len, |_| unsafe { Registration::for_use(zone, range.clone(), purpose) });
        registered.inspect_err(|error| self.warn_once(error, "such transfers are copied")).ok().map(Lease::of)
    }

    pub fn release(&mut self, lease: Lease) {
        if let Some(lease) = lease.from_cache {
            self.cache.release(lease);
        }
    }
}

fn over_the_limit(len: usize) -> Error {
    Error::LockedMemory { len, limit: rustix::process::getrlimit(rustix::process::Resource::Memlock).current }
}
