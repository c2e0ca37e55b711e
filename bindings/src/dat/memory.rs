//! Protection zones and local memory regions.

use std::sync::atomic::{Ordering, fence};

use dapl_core::{Lmr, Privileges, Pz, Segment};

use super::Shareable;
use super::attributes::MAX_SEGMENTS;
use super::error::{Failure, Out, Result, boundary, require, write_query};
use super::handle::{self, Handle, ObjectType, Use};
use super::ia::DatIa;
use super::sys::*;

pub struct DatPz(pub Pz);

impl ObjectType for DatPz {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_PZ;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_PZ;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_INVALID_STATE_PZ_IN_USE;
}

/// Its LMR context is its [`Handle`].
pub struct DatLmr {
    core: Lmr,
    _zone: Use<DatPz>,
    /// All but the IA's handle.
    parameters: Shareable<DAT_LMR_PARAM>,
}

impl ObjectType for DatLmr {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_LMR;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_LMR;
}

pub unsafe extern "C" fn create_pz(ia: DAT_IA_HANDLE, out: *mut DAT_PZ_HANDLE) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_pz_create` takes a pointer to a handle to fill.
        let (ia, out) = (DatIa::get(ia)?, unsafe { Out::required(out, 2) }?);
        out.set(handle::create(&ia, |_| Ok(DatPz(Pz::new(&ia.core)?)))?.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn query_pz(raw: DAT_PZ_HANDLE, _: DAT_PZ_PARAM_MASK, out: *mut DAT_PZ_PARAM) -> DAT_RETURN {
    // SAFETY: `dat_pz_query` takes a pointer to a `DAT_PZ_PARAM` to fill.
    unsafe { write_query(out, || Ok(DAT_PZ_PARAM { ia_handle: handle::get::<DatPz>(raw)?.ia.raw() })) }
}

pub unsafe extern "C" fn create_lmr(
    ia: DAT_IA_HANDLE,
    mem_type: DAT_MEM_TYPE,
    region_desc: DAT_REGION_DESCRIPTION,
    length: DAT_VLEN,
    pz_handle: DAT_PZ_HANDLE,
    mem_priv: DAT_MEM_PRIV_FLAGS,
    va_type: DAT_VA_TYPE,
    out: *mut DAT_LMR_HANDLE,
    lmr_context: *mut DAT_LMR_CONTEXT,
    rmr_context: *mut DAT_RMR_CONTEXT,
    registered_size: *mut DAT_VLEN,
    registered_address: *mut DAT_VADDR,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_lmr_create` takes a pointer to a handle to fill. Every member of the union starts with a
        // pointer.
        let (out, pointer) = unsafe { (Out::required(out, 8)?, region_desc.for_va) };
        let (ia, zone) = (DatIa::get(ia)?, Use::new(handle::get::<DatPz>(pz_handle)?));
        require(va_type == DAT_VA_TYPE_VA, Failure(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE))?;
        let (start, length) = match mem_type {
            DAT_MEM_TYPE_VIRTUAL | DAT_MEM_TYPE_SHARED_VIRTUAL => (pointer.expose_provenance() as u64, length),
            DAT_MEM_TYPE_LMR => {
                handle::get::<DatLmr>(pointer).map(|other| (other.core.remote().address, other.core.len() as u64))?
            }
            _ => return Err(Failure::argument(2)),
        };
        let len = usize::try_from(length).map_err(|_| Failure::argument(4))?;
        let allows = |privileges| mem_priv & privileges != 0;
        let (read, write) = (allows(DAT_MEM_PRIV_REMOTE_READ_FLAG), allows(DAT_MEM_PRIV_REMOTE_WRITE_FLAG));
        let rights = Privileges { read, write, atomic: allows(DAT_IB_MEM_PRIV_REMOTE_ATOMIC) || (read && write) };
        let region = handle::create(&ia, |Handle(lmr_context)| {
            let pointer = std::ptr::with_exposed_provenance_mut(start as usize);
            // SAFETY: DAT requires the memory to stay mapped until `dat_lmr_free`.
            let core = unsafe { Lmr::register(&zone.0, pointer, len, rights, allows(DAT_MEM_PRIV_LOCAL_WRITE_FLAG)) }?;
            let parameters = DAT_LMR_PARAM {
                ia_handle: std::ptr::null_mut(),
                mem_type,
                region_desc,
                length,
                pz_handle,
                mem_priv,
                va_type,
                lmr_context,
                rmr_context: core.remote().key,
                registered_size: length,
                registered_address: start,
            };
            Ok(DatLmr { core, _zone: zone, parameters: Shareable(parameters) })
        })?;
        out.set(region.handle.raw());
        // SAFETY: `dat_lmr_create` takes each of the four as null or as a place to fill.
        unsafe {
            Out::optional(lmr_context).set(region.handle.0);
            Out::optional(rmr_context).set(region.core.remote().key);
            Out::optional(registered_size).set(length);
            Out::optional(registered_address).set(start);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn query_lmr(raw: DAT_LMR_HANDLE, _: DAT_LMR_PARAM_MASK, out: *mut DAT_LMR_PARAM) -> DAT_RETURN {
    let query =
        || handle::get::<DatLmr>(raw).map(|region| DAT_LMR_PARAM { ia_handle: region.ia.raw(), ..region.parameters.0 });
    // SAFETY: `dat_lmr_query` takes a pointer to a `DAT_LMR_PARAM` to fill.
    unsafe { write_query(out, query) }
}

/// Memory is coherent on every link, so this only checks and orders.
pub unsafe extern "C" fn sync(ia: DAT_IA_HANDLE, triplets: *const DAT_LMR_TRIPLET, count: DAT_VLEN) -> DAT_RETURN {
    boundary(|| {
        DatIa::get(ia)?;
        let check = |segments: &[Segment<'_>]| {
            fence(Ordering::SeqCst);
            segments.iter().try_for_each(|segment| segment.check())
        };
        // SAFETY: both `dat_lmr_sync_rdma_*` calls take `count` triplets.
        unsafe { with_segments(count.try_into().map_err(|_| Failure::argument(3))?, triplets, check) }
    })
}

/// Gives `action` the segments that a consumer's triplets name. One of no bytes needs no region.
///
/// # Safety
/// `triplets` is null or points to `count` of them.
#[inline]
pub unsafe fn with_segments(
    count: DAT_COUNT,
    triplets: *const DAT_LMR_TRIPLET,
    action: impl FnOnce(&[Segment<'_>]) -> std::result::Result<(), dapl_core::Error>,
) -> Result {
    require((0..=MAX_SEGMENTS).contains(&count), Failure::argument(2))?;
    require(count == 0 || !triplets.is_null(), Failure::argument(3))?;
    // SAFETY: `triplets` is not null, and `count` is not negative, so there are that many.
    let triplets = if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(triplets, count as usize) } };
    let region = |triplet: &DAT_LMR_TRIPLET| {
        Handle(triplet.lmr_context).object::<DatLmr>().ok_or(Failure(DAT_PRIVILEGES_VIOLATION, DAT_NO_SUBTYPE))
    };
    if let [triplet @ DAT_LMR_TRIPLET { segment_length: 1.., .. }] = triplets {
        return Ok(action(&[region(triplet)?.segment(triplet)])?);
    }
    let triplets = triplets.iter().filter(|triplet| triplet.segment_length > 0);
    let regions = triplets.clone().map(region).collect::<Result<Vec<_>>>()?;
    Ok(action(&regions.iter().zip(triplets).map(|(region, triplet)| region.segment(triplet)).collect::<Vec<_>>())?)
}

impl DatLmr {
    /// An address below the region wraps round, and so is out of bounds.
    #[inline]
    fn segment(&self, triplet: &DAT_LMR_TRIPLET) -> Segment<'_> {
        let start = triplet.virtual_address.wrapping_sub(self.core.remote().address).try_into().unwrap_or(usize::MAX);
        self.core.segment(start..start.saturating_add(triplet.segment_length as usize))
    }
}
