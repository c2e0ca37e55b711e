//! The posting of data transfers.

use dapl_core::{Error, RemoteBuffer, Segment, Work};

use super::ep::{DatEp, either};
use super::error::{Failure, Result, boundary, require};
use super::handle;
use super::memory::with_segments;
use super::sys::*;

pub const FLAGS: DAT_COMPLETION_FLAGS = DAT_COMPLETION_SUPPRESS_FLAG
    | DAT_COMPLETION_SOLICITED_WAIT_FLAG
    | DAT_COMPLETION_UNSIGNALLED_FLAG
    | DAT_COMPLETION_BARRIER_FENCE_FLAG
    | DAT_COMPLETION_EVD_THRESHOLD_FLAG;

/// The arguments that every transfer has.
pub struct Dto {
    pub count: DAT_COUNT,
    pub triplets: *const DAT_LMR_TRIPLET,
    pub cookie: DAT_DTO_COOKIE,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Dto {
    /// # Safety
    /// `triplets` is null or points to `count` of them.
    #[inline]
    pub unsafe fn post(
        self,
        endpoint: &DatEp,
        post: impl FnOnce(&[Segment<'_>], Work) -> std::result::Result<(), Error>,
    ) -> Result {
        let has = |flag| self.flags & flag != 0;
        require(!has(!FLAGS), Failure(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE))?;
        // SAFETY: `as_64` spans the whole union, and any bits are a valid `u64`.
        let work = Work::new(unsafe { self.cookie.as_64 })
            .suppressed(has(DAT_COMPLETION_SUPPRESS_FLAG))
            .solicited(has(DAT_COMPLETION_SOLICITED_WAIT_FLAG))
            .unsignalled(has(DAT_COMPLETION_UNSIGNALLED_FLAG))
            .fenced(has(DAT_COMPLETION_BARRIER_FENCE_FLAG));
        // SAFETY: this function has the same requirement of `triplets`.
        let posted = unsafe { with_segments(self.count, self.triplets, |segments| post(segments, work)) };
        posted.map_err(|failure| endpoint.name_state(failure))
    }
}

/// As in uDAPL, the local segments give the length, and the triplet's own is not read.
///
/// # Safety
/// `triplet` is null or valid.
#[inline]
pub unsafe fn remote(triplet: *const DAT_RMR_TRIPLET) -> Result<RemoteBuffer> {
    // SAFETY: `triplet` is null or valid, and is only read here.
    let triplet = unsafe { triplet.as_ref() }.ok_or(Failure::argument(5))?;
    Ok(RemoteBuffer { key: triplet.rmr_context, address: triplet.virtual_address })
}

pub unsafe extern "C" fn send(
    raw: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        let ep = endpoint.reliable()?;
        // SAFETY: `dat_ep_post_send` takes `count` triplets. The memory that they name is checked against its LMR.
        unsafe { Dto { count, triplets, cookie, flags }.post(&endpoint, |from, work| ep.post_send(from, work)) }
    })
}

pub unsafe extern "C" fn receive(
    raw: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    boundary(|| {
        let endpoint = handle::get::<DatEp>(raw)?;
        // A card reports every receive, and programs that pass this flag count on that.
        let dto = Dto { count, triplets, cookie, flags: flags & !DAT_COMPLETION_SUPPRESS_FLAG };
        // SAFETY: `dat_ep_post_recv` takes `count` triplets.
        unsafe { dto.post(&endpoint, |into, work| either!(endpoint, ep => ep.post_receive(into, work))) }
    })
}

pub unsafe extern "C" fn read(
    raw: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    from: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    // SAFETY: `dat_ep_post_rdma_read` takes `count` local triplets and one remote triplet.
    boundary(|| unsafe {
        let endpoint = handle::get::<DatEp>(raw)?;
        let (ep, from) = (endpoint.reliable()?, remote(from)?);
        Dto { count, triplets, cookie, flags }.post(&endpoint, |into, work| ep.post_read(into, from, work))
    })
}

pub unsafe extern "C" fn write(
    raw: DAT_EP_HANDLE,
    count: DAT_COUNT,
    triplets: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    to: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    // SAFETY: `dat_ep_post_rdma_write` takes `count` local triplets and one remote triplet.
    boundary(|| unsafe {
        let endpoint = handle::get::<DatEp>(raw)?;
        let (ep, to) = (endpoint.reliable()?, remote(to)?);
        Dto { count, triplets, cookie, flags }.post(&endpoint, |from, work| ep.post_write(from, to, work))
    })
}
