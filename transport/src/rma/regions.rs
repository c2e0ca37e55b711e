//! The memory that a domain offers its peers.
#![expect(unsafe_code, reason = "a region is raw memory")]

use std::sync::Arc;

use dapl_core::Rights;
use dapl_core::engine::{Adapter, Buffer, is_accessible};
use foldhash::HashMap;

use super::granted::Granted;
use super::operation::WRITE;
use crate::channel::{Channel, Channels};
use crate::types::{Addressing, Counted, Error, PeerIndex, Place, RefusalKind, RegionOptions, Service};
use crate::wire::RegionGrant;

/// Generated keys count up from here, away from the small numbers and the pointers that callers choose.
const FIRST_GENERATED_KEY: u64 = 1 << 63;
const NO_SUCH_REGION: Error = Error::InvalidArgument("no open region has this key");

#[derive(Default)]
pub(crate) struct Regions {
    by_key: HashMap<u64, Region>,
    generated: u64,
    /// The serial of the latest call for grants back.
    revocations: u32,
}

struct Region {
    /// The address of the first byte, and what peers call that byte.
    start: usize,
    origin: u64,
    len: u64,
    /// Whether it spans the address space, and so has holes.
    is_sparse: bool,
    /// `None` once it is closing.
    rights: Option<Rights>,
    context: u64,
    /// The transfers that have begun and still touch it.
    users: u32,
    service: Option<Arc<dyn Service>>,
    /// Whether peers need prompt answers while the caller computes.
    is_urgent: bool,
    granted: Granted,
}

impl Region {
    #[inline(always)]
    fn locate(&self, at: Place, len: usize, rights: Rights, needs: Rights) -> Result<Buffer, RefusalKind> {
        if !rights.include(needs) {
            return Err(RefusalKind::NoRight);
        }
        let fits = |offset: &u64| *offset <= self.len && len as u64 <= self.len - offset;
        let offset = at.address.checked_sub(self.origin).filter(fits).ok_or(RefusalKind::OutOfBounds)?;
        let address = self.start + offset as usize;
        let is_admitted = match &self.service {
            Some(service) => service.admits(at.address, len),
            None => !self.is_sparse || is_accessible(address, len, needs.write),
        };
        if !is_admitted {
            return Err(RefusalKind::OutOfBounds);
        }
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the bytes lie within the region. `access` is done with them before it returns, and `acquire` counts
        // a user, which keeps the region from being removed.
        Ok(unsafe { Buffer::new(start, len) })
    }
}

impl Regions {
    /// Offers `len` bytes at `start` to peers, and gives the region's key.
    ///
    /// # Safety
    /// Until the region is removed, any thread may access the bytes that a peer asks for, as the rights allow.
    pub unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        options: RegionOptions,
        context: u64,
    ) -> Result<u64, Error> {
        let start = start.expose_provenance();
        let key = match options.key {
            Some(key) if self.by_key.contains_key(&key) => return Err(Error::KeyInUse(key)),
            Some(key) => key,
            None => self.generate_key(),
        };
        let origin = if options.addressing == Addressing::Virtual { start as u64 } else { 0 };
        let len = len.min(usize::MAX - start) as u64;
        let rights = Some(options.rights);
        let is_sparse = start == 0 || isize::try_from(len).is_err();
        // It then has no pages of its own to pin.
        let grantable = if is_sparse { Rights::default() } else { options.rights };
        let granted = Granted::new(grantable, options.counted);
        self.by_key.insert(
            key,
            Region {
                start,
                origin,
                len,
                is_sparse,
                rights,
                context,
                users: 0,
                service: None,
                is_urgent: true,
                granted,
            },
        );
        Ok(key)
    }

    pub fn set_service(&mut self, key: u64, service: Arc<dyn Service>) -> Result<(), Error> {
        let region = self.by_key.get_mut(&key).ok_or(NO_SUCH_REGION)?;
        if region.granted.is_pinned() {
            return Err(Error::InvalidArgument("peers' cards reach this region already; set its service first"));
        }
        region.service = Some(service);
        Ok(())
    }

    /// Has a region's service carry out a peer's call.
    #[inline(always)]
    pub(super) fn call(&self, at: Place, selector: u32, input: &[u8], output: &mut [u8]) -> Result<(), RefusalKind> {
        let region = self.by_key.get(&at.key).filter(|region| region.rights.is_some());
        let service = region.ok_or(RefusalKind::UnknownKey)?.service.as_ref().ok_or(RefusalKind::NoRight)?;
        service.serve(at.address, selector, input, output)
    }

    fn generate_key(&mut self) -> u64 {
        loop {
            self.generated += 1;
            if !self.by_key.contains_key(&(FIRST_GENERATED_KEY + self.generated)) {
                return FIRST_GENERATED_KEY + self.generated;
            }
        }
    }

    /// Runs `work` on the bytes that a peer asks for, if it may have them, and gives the region's context.
    #[inline(always)]
    pub(super) fn access(
        &mut self,
        at: Place,
        len: usize,
        needs: Rights,
        work: impl FnOnce(Buffer),
    ) -> Result<u64, RefusalKind> {
        let (region, memory) = self.resolve(at, len, needs)?;
        work(memory);
        Ok(region.context)
    }

    /// The bytes that a peer asks for, if it may have them. The region stays until they are [released](Self::release).
    pub(super) fn acquire(&mut self, at: Place, len: usize, needs: Rights) -> Result<Buffer, RefusalKind> {
        let (region, memory) = self.resolve(at, len, needs)?;
        region.users += 1;
        Ok(memory)
    }

    /// As [`acquire`](Self::acquire), for a write under a grant, which a region that is closing still takes.
    pub(super) fn acquire_granted(&mut self, peer: PeerIndex, at: Place, len: usize) -> Option<Buffer> {
        let region = self.by_key.get_mut(&at.key).filter(|region| region.granted.has_holder(peer))?;
        let memory = region.locate(at, len, region.granted.rights(), WRITE).ok()?;
        region.users += 1;
        Some(memory)
    }

    #[inline(always)]
    fn resolve(&mut self, at: Place, len: usize, needs: Rights) -> Result<(&mut Region, Buffer), RefusalKind> {
        let region = self.by_key.get_mut(&at.key).ok_or(RefusalKind::UnknownKey)?;
        let memory = region.locate(at, len, region.rights.ok_or(RefusalKind::UnknownKey)?, needs)?;
        Ok((region, memory))
    }

    /// Ends a transfer's use of a region, and gives the region's context.
    pub(super) fn release(&mut self, key: u64) -> u64 {
        self.by_key.get_mut(&key).map_or(0, |region| {
            region.users -= 1;
            region.context
        })
    }

    pub fn has_urgent(&self) -> bool {
        self.by_key.values().any(|region| region.is_urgent)
    }

    pub fn clear_urgency(&mut self, key: u64) {
        if let Some(region) = self.by_key.get_mut(&key) {
            region.is_urgent = false;
        }
    }

    /// Has new operations on a region refused.
    pub fn begin_closing(&mut self, key: u64) -> Result<(), Error> {
        let rights = self.by_key.get_mut(&key).and_then(|region| region.rights.take());
        rights.map(drop).ok_or(NO_SUCH_REGION)
    }

    /// Removes a closing region whose grants have been [ended](Self::end_grants), unless it has users. True if it is gone.
    pub fn try_remove(&mut self, key: u64) -> bool {
        let unused = self.by_key.get(&key).is_none_or(|region| region.users == 0);
        if unused {
            self.by_key.remove(&key);
        }
        unused
    }

    /// Notes a put or a get that came as a request. True if its peer is now to be given a [grant](Self::grant).
    pub(super) fn note_request(&mut self, channel: &Channel, key: u64, needs: Rights) -> bool {
        // A service decides which addresses it admits, and a card would not ask it.
        let open = self.by_key.get_mut(&key).filter(|region| region.rights.is_some() && region.service.is_none());
        open.is_some_and(|region| region.granted.note_request(channel, needs))
    }

    /// `None` if the region cannot be pinned.
    pub(super) fn grant(&mut self, adapter: &mut Adapter, peer: PeerIndex, key: u64) -> Option<RegionGrant> {
        let Region { start, origin, len, granted, .. } = self.by_key.get_mut(&key)?;
        // SAFETY: these are the region's bytes, and `end_grants` takes them from the adapter before it is removed.
        let memory = unsafe { Buffer::new(std::ptr::with_exposed_provenance_mut(*start), *len as usize) };
        let (remote, rights) = granted.pin(adapter, peer, memory)?;
        Some(RegionGrant::new(*origin, *len, remote, rights))
    }

    /// Asks for a region's grants back, and gives no more until they have been [ended](Self::end_grants).
    pub fn revoke_grants(&mut self, adapter: &mut Adapter, channels: &mut Channels, key: u64) -> Result<(), Error> {
        self.revocations = self.revocations.wrapping_add(1);
        self.by_key.get_mut(&key).ok_or(NO_SUCH_REGION)?.granted.revoke(adapter, channels, key, self.revocations);
        Ok(())
    }

    pub fn grant_released(&mut self, peer: PeerIndex, key: u64, serial: u32) {
        if let Some(region) = self.by_key.get_mut(&key) {
            region.granted.released(peer, serial);
        }
    }

    /// Whether a peer may still use a grant of the region.
    pub fn is_granted(&self, adapter: &Adapter, channels: &Channels, key: u64) -> bool {
        self.by_key.get(&key).is_some_and(|region| region.granted.is_held(adapter, channels))
    }

    /// Afterwards no device reaches the region, until it is granted again.
    pub fn end_grants(&mut self, adapter: &mut Adapter, key: u64) {
        if let Some(region) = self.by_key.get_mut(&key) {
            region.granted.unpin(adapter);
        }
    }

    /// Counts these operations too. The region's grants must have been [ended](Self::end_grants).
    pub fn count_too(&mut self, key: u64, counted: Counted) {
        if let Some(region) = self.by_key.get_mut(&key) {
            region.granted = Granted::new(region.granted.rights(), counted);
        }
    }
}
