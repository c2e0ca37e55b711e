//! What an IA and the provider say of themselves.

use std::ffi::{CStr, CString, c_char};

use dapl_core::{Evd, Ia, MAX_PRIVATE_DATA, Manager, ReadLimits, Srq};

use super::error::{Out, boundary};
use super::handle::{self, MAX_OBJECTS};
use super::ia::{DatIa, IaHandle};
use super::sys::*;

const OBJECTS: DAT_COUNT = MAX_OBJECTS as _;
pub const MAX_SEGMENTS: DAT_COUNT = 1024;
const MOST_BYTES: DAT_SEG_LENGTH = 1 << 31;
/// What a request holds under librdmacm.
const CMA_PRIVATE_DATA: DAT_COUNT = 56;
/// Programs size their messages by the MTU, also where there is none.
const NOMINAL_MTU: usize = 4096;

/// The provider-specific attributes, and the text of the one that varies.
pub fn features(ia: &Ia, manager: Manager) -> (Vec<DAT_NAMED_ATTR>, CString) {
    let mtu = CString::new(ia.mtu().unwrap_or(NOMINAL_MTU).to_string()).unwrap_or_default();
    let has_datagrams = ia.mtu().is_some() && manager != Manager::Cma;
    let features = [
        (c"DAT_EXTENSION_INTERFACE", c"TRUE"),
        (c"DAT_IB_FETCH_AND_ADD", c"TRUE"),
        (c"DAT_IB_CMP_AND_SWAP", c"TRUE"),
        (c"DAT_IB_IMMED_DATA", c"TRUE"),
        (c"DAT_IB_RDMA_READ", c"TRUE"),
        (c"DAT_IB_UD", if has_datagrams { c"TRUE" } else { c"FALSE" }),
        (c"DAT_COUNTERS", c"TRUE"),
        (c"DAT_IB_TRANSPORT_MTU", &mtu),
    ];
    (features.map(|(name, value)| DAT_NAMED_ATTR { name: name.as_ptr(), value: value.as_ptr() }).into(), mtu)
}

/// Those of an endpoint that was given none.
pub fn of_default_endpoint() -> DAT_EP_ATTR {
    let reads = ReadLimits::default();
    DAT_EP_ATTR {
        service_type: DAT_SERVICE_TYPE_RC,
        max_message_size: MOST_BYTES,
        max_rdma_size: MOST_BYTES,
        max_recv_dtos: Srq::MAX_CAPACITY as _,
        max_request_dtos: Srq::MAX_CAPACITY as _,
        max_recv_iov: MAX_SEGMENTS,
        max_request_iov: MAX_SEGMENTS,
        max_rdma_read_in: reads.incoming.into(),
        max_rdma_read_out: reads.outgoing.into(),
        max_rdma_read_iov: MAX_SEGMENTS,
        max_rdma_write_iov: MAX_SEGMENTS,
        ..Default::default()
    }
}

fn name(text: &CStr) -> [c_char; DAT_NAME_MAX_LENGTH as usize] {
    let mut name = [0; _];
    name.iter_mut().rev().skip(1).rev().zip(text.to_bytes()).for_each(|(to, from)| *to = *from as c_char);
    name
}

fn of_adapter(ia: &DatIa) -> DAT_IA_ATTR {
    let endpoint = of_default_endpoint();
    DAT_IA_ATTR {
        adapter_name: name(&ia.line.name),
        vendor_name: name(c"Hawser"),
        ia_address_ptr: ia.device.address.pointer(),
        max_eps: OBJECTS,
        max_dto_per_ep: endpoint.max_recv_dtos,
        max_rdma_read_per_ep_in: endpoint.max_rdma_read_in,
        max_rdma_read_per_ep_out: endpoint.max_rdma_read_out,
        max_evds: OBJECTS,
        max_evd_qlen: Evd::MAX_CAPACITY as _,
        max_iov_segments_per_dto: MAX_SEGMENTS,
        max_lmrs: OBJECTS,
        max_lmr_block_size: DAT_SEG_LENGTH::MAX,
        max_lmr_virtual_address: isize::MAX as _,
        max_pzs: OBJECTS,
        max_message_size: MOST_BYTES,
        max_rdma_size: MOST_BYTES,
        max_rmr_target_address: isize::MAX as _,
        max_srqs: OBJECTS,
        max_ep_per_srq: OBJECTS,
        max_recv_per_srq: Srq::MAX_CAPACITY as _,
        max_iov_segments_per_rdma_read: MAX_SEGMENTS,
        max_iov_segments_per_rdma_write: MAX_SEGMENTS,
        max_rdma_read_in: OBJECTS,
        max_rdma_read_out: OBJECTS,
        max_rdma_read_per_ep_in_guaranteed: DAT_TRUE,
        max_rdma_read_per_ep_out_guaranteed: DAT_TRUE,
        extension_supported: DAT_EXTENSION_IB,
        extension_version: DAT_IB_EXTENSION_VERSION as _,
        ..Default::default()
    }
}

fn of_provider(ia: &DatIa) -> DAT_PROVIDER_ATTR {
    let (info, (features, _)) = (&ia.line.info, &ia.device.features.0);
    DAT_PROVIDER_ATTR {
        provider_name: name(&ia.line.name),
        provider_version_major: env!("CARGO_PKG_VERSION_MAJOR").parse().unwrap_or(0),
        provider_version_minor: env!("CARGO_PKG_VERSION_MINOR").parse().unwrap_or(0),
        // libdat2 finds the line again by these three when the IA is closed.
        dapl_version_major: info.dapl_version_major,
        dapl_version_minor: info.dapl_version_minor,
        is_thread_safe: info.is_thread_safe,
        lmr_mem_types_supported: DAT_MEM_TYPE_VIRTUAL | DAT_MEM_TYPE_LMR | DAT_MEM_TYPE_SHARED_VIRTUAL,
        iov_ownership_on_return: DAT_IOV_CONSUMER,
        completion_flags_supported: super::transfer::FLAGS,
        max_private_data_size: if ia.device.manager == Manager::Cma { CMA_PRIVATE_DATA } else { MAX_PRIVATE_DATA as _ },
        ep_creator: DAT_PSP_CREATES_EP_IFASKED,
        pz_support: DAT_PZ_UNIQUE,
        optimal_buffer_alignment: 64,
        evd_stream_merging_supported: [[DAT_TRUE; _]; _],
        srq_supported: DAT_TRUE,
        srq_info_supported: 0x11,
        num_provider_specific_attr: features.len() as _,
        provider_specific_attr: features.as_ptr().cast_mut(),
        ..Default::default()
    }
}

pub unsafe extern "C" fn query(
    raw: DAT_IA_HANDLE,
    async_evd: *mut DAT_EVD_HANDLE,
    adapter_mask: DAT_IA_ATTR_MASK,
    adapter: *mut DAT_IA_ATTR,
    provider_mask: DAT_PROVIDER_ATTR_MASK,
    provider: *mut DAT_PROVIDER_ATTR,
) -> DAT_RETURN {
    // SAFETY: `dat_ia_query` takes each of the three as null or as a place to fill.
    let (async_evd, adapter, provider) =
        unsafe { (Out::optional(async_evd), Out::optional(adapter), Out::optional(provider)) };
    boundary(|| {
        let opened = handle::get::<IaHandle>(raw)?;
        async_evd.set(handle::raw(&opened.async_evd));
        if adapter_mask != 0 {
            adapter.set(of_adapter(&opened.ia));
        }
        if provider_mask != 0 {
            provider.set(of_provider(&opened.ia));
        }
        Ok(())
    })
}
