//! `fi_getinfo`: what the provider offers, and whether that meets an application's hints.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::sync::Once;

use hawser_transport::{Settings, limits};

use super::error::{Errno, Result, boundary, complain, require};
use super::sys::*;

/// The name of the provider, of its fabric and of its domain.
pub const NAME: &CStr = c"hawser";

/// The most segments in one vector.
pub const IOV_LIMIT: usize = 64;

/// The most bytes of text in an error entry, with the terminator.
pub const MAX_ERROR_TEXT: usize = 512;

const KINDS: u64 = FI_MSG | FI_TAGGED;
const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = KINDS | FI_SEND;
const RX_CAPS: u64 = KINDS | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;

const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// The flags that an endpoint may apply to every send.
pub const TX_OP_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;

/// The flags that an endpoint may apply to every receive.
pub const RX_OP_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Reported for what only memory limits, unless the hints ask for more.
const PLENTY: usize = 1 << 16;

/// All 64 bits, with no fields of their own.
const PLAIN_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// libfabric's private flag by which `ofi_rxm` and `ofi_rxd` look for providers to put themselves on top of.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

/// Whole registration modes, from before 1.5 made them bits. Newer headers hide them from bindgen.
const MR_BASIC: c_int = 1;
const MR_SCALABLE: c_int = 2;

/// The size of each structure handed out. A newer libfabric copies its own, longer ones, and finds zeros there.
const ROOM: usize = 1024;

/// What libfabric 1.20 to 2.5 appended to `fi_domain_attr`.
#[repr(C)]
struct DomainTail {
    max_ep_auth_key: usize,
    max_group_id: u32,
    max_cntr_value: u64,
    max_err_cntr_value: u64,
}

/// The settings in the environment. What is wrong with them is printed once, however often an MPI retries.
pub fn settings() -> Result<Settings> {
    static COMPLAINT: Once = Once::new();
    let settings = Settings::from_env().map_err(|error| {
        COMPLAINT.call_once(|| complain(error));
        Errno(FI_EINVAL)
    })?;
    settings.install_logger();
    Ok(settings)
}

/// The capabilities of an endpoint for which `wanted` was asked. Those that change behaviour are on only by request.
pub fn granted(wanted: u64) -> Result<u64> {
    require(wanted & !CAPS == 0, FI_ENODATA)?;
    let all_unless_named = |group| if wanted & group == 0 { group } else { 0 };
    Ok(match wanted {
        0 => CAPS,
        _ => wanted | all_unless_named(KINDS) | all_unless_named(DIRECTIONS) | FI_MULTI_RECV | REACH,
    })
}

pub unsafe extern "C" fn getinfo(
    asked_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    boundary(|| {
        require(flags & CORE_PROVIDERS_ONLY == 0, FI_ENODATA)?;
        settings()?;
        check(node.is_null() && service.is_null(), "a node or service")?;
        // SAFETY: the caller's contract makes the hints readable and `out` writable.
        unsafe { out.write(Info::read(hints)?.answer(asked_version)?.allocate()?) };
        Ok(())
    })
}

/// Refuses hints that ask for `what`, unless they are `met`.
fn check(met: bool, what: &str) -> Result {
    if !met {
        tracing::debug!("fi_getinfo asked for {what}, which Hawser does not offer");
    }
    require(met, FI_ENODATA)
}

/// The value in the hints, or `default` if they leave it open.
fn or<T: Default + PartialEq>(hint: T, default: T) -> T {
    if hint == T::default() { default } else { hint }
}

/// An `fi_info` with its parts. In hints, zero leaves a value open.
#[derive(Default)]
struct Info {
    top: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    ep: fi_ep_attr,
    domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

impl Info {
    /// # Safety
    ///
    /// `hints` and each pointer in it is null or readable.
    unsafe fn read(hints: *const fi_info) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe {
            let Some(&top) = hints.as_ref() else { return Ok(Self::default()) };
            let hints = Self {
                top,
                tx: top.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: top.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: top.ep_attr.as_ref().copied().unwrap_or_default(),
                domain: top.domain_attr.as_ref().copied().unwrap_or_default(),
                fabric: top.fabric_attr.as_ref().copied().unwrap_or_default(),
            };
            let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
            check(is_ours(hints.fabric.name) && is_ours(hints.domain.name), "another fabric or domain")?;
            Ok(hints)
        }
    }

    fn answer(&self, asked_version: u32) -> Result<Self> {
        check((self.top.caps | self.tx.caps | self.rx.caps | self.domain.caps) & !CAPS == 0, "other capabilities")?;
        check(self.top.addr_format == FI_FORMAT_UNSPEC, "an address format")?;
        check(self.top.src_addr.is_null() && self.top.dest_addr.is_null(), "a source or destination address")?;
        check((self.tx.msg_order | self.rx.msg_order) & !FI_ORDER_SAS == 0, "an order other than send after send")?;
        check(self.tx.comp_order | self.rx.comp_order == 0, "ordered completions")?;
        check(self.tx.iov_limit.max(self.rx.iov_limit) <= IOV_LIMIT, "longer vectors")?;
        check(self.ep.auth_key_size | self.domain.auth_key_size == 0, "an authorization key")?;
        let caps = granted(self.top.caps | self.tx.caps & !FI_SEND | self.rx.caps & !FI_RECV)?;
        Ok(Self {
            top: fi_info { caps, ..Default::default() },
            tx: transmit_side(&self.tx, caps)?,
            rx: receive_side(&self.rx, caps)?,
            ep: endpoint(&self.ep)?,
            domain: domain(&self.domain, asked_version)?,
            fabric: fi_fabric_attr::default(),
        })
    }

    /// A copy for `fi_freeinfo`, which hands each piece to `free`.
    fn allocate(self) -> Result<*mut fi_info> {
        // SAFETY: every piece is checked for null, then written within its ROOM bytes, which `calloc` aligns.
        unsafe {
            let pieces = [(); 8].map(|()| libc::calloc(1, ROOM));
            if pieces.iter().any(|piece| piece.is_null()) {
                pieces.into_iter().for_each(|piece| libc::free(piece));
                return Err(Errno(FI_ENOMEM));
            }
            let [top, tx, rx, ep, domain, fabric, domain_name, fabric_name] = pieces;
            let [domain_name, fabric_name] =
                [domain_name, fabric_name].map(|to| libc::strcpy(to.cast(), NAME.as_ptr()));
            let (tx_attr, rx_attr, ep_attr) = (tx.cast(), rx.cast(), ep.cast());
            let (domain_attr, fabric_attr) = (domain.cast(), fabric.cast());
            *top.cast() = fi_info { tx_attr, rx_attr, ep_attr, domain_attr, fabric_attr, ..self.top };
            *tx_attr = self.tx;
            *rx_attr = self.rx;
            *ep_attr = self.ep;
            *domain_attr = fi_domain_attr { name: domain_name, ..self.domain };
            *fabric_attr = fi_fabric_attr { name: fabric_name, ..self.fabric };
            let tail =
                (offset_of!(fi_domain_attr, tclass) + size_of::<u32>()).next_multiple_of(align_of::<DomainTail>());
            *domain.byte_add(tail).cast() = DomainTail {
                max_ep_auth_key: 0,
                max_group_id: 0,
                max_cntr_value: u64::MAX,
                max_err_cntr_value: u64::MAX,
            };
            Ok(top.cast())
        }
    }
}

fn transmit_side(hints: &fi_tx_attr, caps: u64) -> Result<fi_tx_attr> {
    check(hints.op_flags & !TX_OP_FLAGS == 0, "other flags on sends")?;
    check(hints.inject_size <= limits::MAX_INJECT, "a larger inject size")?;
    Ok(fi_tx_attr {
        caps: caps & TX_CAPS,
        op_flags: hints.op_flags,
        msg_order: FI_ORDER_SAS,
        inject_size: limits::MAX_INJECT,
        size: hints.size.max(PLENTY),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn receive_side(hints: &fi_rx_attr, caps: u64) -> Result<fi_rx_attr> {
    check(hints.op_flags & !RX_OP_FLAGS == 0, "other flags on receives")?;
    Ok(fi_rx_attr {
        caps: caps & RX_CAPS,
        op_flags: hints.op_flags,
        msg_order: FI_ORDER_SAS,
        size: hints.size.max(PLENTY),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn endpoint(hints: &fi_ep_attr) -> Result<fi_ep_attr> {
    check(or(hints.type_, FI_EP_RDM) == FI_EP_RDM, "an endpoint type other than FI_EP_RDM")?;
    check(hints.protocol == FI_PROTO_UNSPEC, "another protocol")?;
    check(hints.tx_ctx_cnt.max(hints.rx_ctx_cnt) <= 1, "scalable or shared contexts")?;
    Ok(fi_ep_attr {
        type_: FI_EP_RDM,
        protocol_version: 1,
        max_msg_size: isize::MAX as usize,
        mem_tag_format: or(hints.mem_tag_format, PLAIN_TAG_FORMAT),
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    })
}

fn domain(hints: &fi_domain_attr, asked_version: u32) -> Result<fi_domain_attr> {
    check(hints.cq_data_size <= size_of::<u64>(), "more than 8 bytes of immediate data")?;
    check(hints.max_ep_tx_ctx.max(hints.max_ep_rx_ctx) <= 1, "scalable endpoints")?;
    check(hints.max_ep_stx_ctx | hints.max_ep_srx_ctx == 0, "shared contexts")?;
    // Every level of threading and progress is met, and MPICH insists on getting back the one it named.
    let mut domain = fi_domain_attr {
        threading: or(hints.threading, FI_THREAD_SAFE),
        control_progress: or(hints.control_progress, FI_PROGRESS_AUTO),
        resource_mgmt: FI_RM_ENABLED,
        av_type: or(hints.av_type, FI_AV_TABLE),
        mr_mode: match hints.mr_mode {
            MR_BASIC | MR_SCALABLE => hints.mr_mode,
            _ if asked_version < version(1, 5) => MR_SCALABLE,
            _ => 0,
        },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: hints.cq_cnt.max(PLENTY),
        ep_cnt: hints.ep_cnt.max(PLENTY),
        tx_ctx_cnt: hints.tx_ctx_cnt.max(PLENTY),
        rx_ctx_cnt: hints.rx_ctx_cnt.max(PLENTY),
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: hints.cntr_cnt.max(PLENTY),
        mr_iov_limit: IOV_LIMIT,
        caps: REACH,
        max_err_data: MAX_ERROR_TEXT,
        mr_cnt: hints.mr_cnt.max(PLENTY),
        ..Default::default()
    };
    *data_progress(&mut domain) = or(*data_progress(&mut hints.clone()), FI_PROGRESS_AUTO);
    Ok(domain)
}

/// Found by position, because 2.x's headers wrap this field in a union.
fn data_progress(domain: &mut fi_domain_attr) -> &mut fi_progress {
    let offset = offset_of!(fi_domain_attr, control_progress) + size_of::<fi_progress>();
    // SAFETY: in every version the field follows `control_progress`, and has its type.
    unsafe { &mut *std::ptr::from_mut(domain).byte_add(offset).cast() }
}
