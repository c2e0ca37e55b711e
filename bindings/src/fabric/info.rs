//! `fi_getinfo`: what the provider offers, and whether that meets an application's hints.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::Once;

use hawser_transport::{RdmaDevice, Settings, limits};

use super::answer::{DomainTail, Info, InfoTemplate};
use super::error::{Errno, Result, boundary, print_error, require};
use super::sys::*;
use super::{caps, domain, name, provider};

/// The name of the provider, of its fabric, and of the domain that is tied to no RDMA device.
pub const NAME: &CStr = c"hawser";

/// The most segments in one vector.
pub const IOV_LIMIT: usize = 64;

/// The most bytes of text in an error entry, with the terminator.
pub const MAX_ERROR_TEXT: usize = 512;

/// Anything may overtake a long read, but not an atomic. Order between messages and the rest needs `FI_FENCE`.
const ORDER: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAW | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);

const MAX_LEN: usize = isize::MAX as usize;

const PROTOCOL_VERSION: u32 = 1;

const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// The flags that an endpoint may apply to every send.
pub const TX_OP_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;

/// The flags that an endpoint may apply to every receive.
pub const RX_OP_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Reported for what only memory limits, unless the hints ask for more.
const DEFAULT_LIMIT: usize = 1 << 16;

/// All 64 bits, with no fields of their own.
const PLAIN_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// libfabric's private flag by which `ofi_rxm` and `ofi_rxd` look for providers to put themselves on top of.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

/// Whole registration modes, from before 1.5 made them bits. Newer headers hide them from bindgen.
pub const MR_BASIC: c_int = 1;
const MR_SCALABLE: c_int = 2;

/// The settings in the environment. What is wrong with them is printed once, however often an MPI retries.
pub fn settings() -> Result<Settings> {
    static COMPLAINT: Once = Once::new();
    let settings = Settings::from_env().map_err(|error| {
        COMPLAINT.call_once(|| print_error(error));
        Errno(FI_EINVAL)
    })?;
    settings.install_logger();
    Ok(settings)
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
        let settings = settings()?;
        // SAFETY: `fi_getinfo` takes strings and hints that are null or readable, and a writable `out`.
        unsafe {
            let hints = read(hints);
            check(name::text(hints.fabric.name).is_none_or(|name| name == NAME), "another fabric")?;
            check(hints.fabric.fabric.is_null() || provider::is_own(hints.fabric.fabric), "another provider's fabric")?;
            check(!DomainTail::asks_for_more(hints.top.domain_attr, asked_version), "keys or groups of peers")?;
            let mut info = answer(&hints, asked_version)?;
            let (source, destination) = usable(name::ends(node, service, flags, &hints.top), "such an address")?;
            let endpoint_key = usable(name::key(hints.ep.auth_key, hints.ep.auth_key_size), "such a key")?;
            let domain_key = usable(name::key(hints.domain.auth_key, hints.domain.auth_key_size), "such a key")?;
            let opened = usable(domain::name_of(hints.domain.domain), "another provider's domain")?;
            let wanted = name::text(hints.domain.name).or(opened.as_deref());
            check(opened.as_deref().is_none_or(|opened| wanted == Some(opened)), "two domains")?;
            let domains = domains(&settings, wanted);
            check(!domains.is_empty(), "another domain")?;
            // A card reaches a region only if its pages may be pinned.
            if info.domain.mr_mode == 0 && domains.iter().any(Option::is_some) {
                info.domain.mr_mode = hints.domain.mr_mode & FI_MR_ALLOCATED as c_int;
            }
            let answer = InfoTemplate { info, source, destination, endpoint_key, domain_key };
            out.write(domains.iter().rfold(null_mut(), |next, device| answer.allocate(device.as_ref(), next)));
        }
        Ok(())
    })
}

/// The devices of the domains that are `wanted`, best first. `None` is the domain that is tied to none.
fn domains(settings: &Settings, wanted: Option<&CStr>) -> Vec<Option<RdmaDevice>> {
    let devices = if wanted == Some(NAME) { Vec::new() } else { settings.rdma_devices() };
    let mut domains = if devices.is_empty() { vec![None] } else { devices.into_iter().map(Some).collect() };
    if let Some(wanted) = wanted.map(CStr::to_bytes) {
        domains.retain(|device| wanted == device.as_ref().map_or(NAME.to_bytes(), |device| device.name.as_bytes()));
    }
    domains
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

/// A hint's value, or a refusal of `what` if it makes no sense.
fn usable<T>(value: Result<T>, what: &str) -> Result<T> {
    check(value.is_ok(), what).and(value)
}

/// # Safety
///
/// `hints` and each pointer in it is null or readable.
unsafe fn read(hints: *const fi_info) -> Info {
    // SAFETY: every pointer is checked for null, and what it points to is copied.
    unsafe {
        let Some(&top) = hints.as_ref() else { return Info::default() };
        Info {
            top,
            tx: top.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: top.rx_attr.as_ref().copied().unwrap_or_default(),
            ep: top.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: top.domain_attr.as_ref().copied().unwrap_or_default(),
            fabric: top.fabric_attr.as_ref().copied().unwrap_or_default(),
        }
    }
}

fn answer(hints: &Info, asked_version: u32) -> Result<Info> {
    let Info { top, tx, rx, .. } = hints;
    check((top.caps | tx.caps | rx.caps | hints.domain.caps) & !caps::ALL == 0, "other capabilities")?;
    check(top.addr_format == FI_FORMAT_UNSPEC, "an address format")?;
    check(top.handle.is_null(), "a passive endpoint or a connection request")?;
    check(hints.fabric.prov_version <= provider::VERSION, "a later release")?;
    check((tx.msg_order | rx.msg_order) & !ORDER == 0, "another order")?;
    check(tx.comp_order | rx.comp_order == 0, "ordered completions")?;
    check(tx.iov_limit.max(rx.iov_limit) <= IOV_LIMIT, "longer vectors")?;
    let caps = caps::granted(top.caps | (tx.caps | rx.caps) & !caps::DIRECTIONS)?;
    check((tx.caps | rx.caps) & !caps == 0, "a direction on one side that the endpoint as a whole lacks")?;
    Ok(Info {
        top: fi_info { caps, ..Default::default() },
        tx: transmit_side(tx, caps)?,
        rx: receive_side(rx, caps)?,
        ep: endpoint(&hints.ep)?,
        domain: domain(&hints.domain, asked_version)?,
        fabric: fi_fabric_attr { fabric: hints.fabric.fabric, ..Default::default() },
    })
}

fn transmit_side(hints: &fi_tx_attr, caps: u64) -> Result<fi_tx_attr> {
    check(hints.op_flags & !TX_OP_FLAGS == 0, "other flags on sends")?;
    check(hints.inject_size <= limits::MAX_INJECT, "a larger inject size")?;
    check(hints.rma_iov_limit <= 1, "vectors at the target")?;
    Ok(fi_tx_attr {
        caps: caps & caps::TRANSMIT,
        op_flags: hints.op_flags,
        msg_order: ORDER,
        inject_size: limits::MAX_INJECT,
        size: hints.size.max(DEFAULT_LIMIT),
        iov_limit: IOV_LIMIT,
        rma_iov_limit: 1,
        tclass: traffic_class(hints.tclass)?,
        ..Default::default()
    })
}

/// A label only describes the traffic. A DSCP value would have to be in its packets.
fn traffic_class(hint: u32) -> Result<u32> {
    let is_label = (FI_TC_BEST_EFFORT..=FI_TC_NETWORK_CTRL).contains(&hint);
    check(hint == FI_TC_UNSPEC || is_label, "a DSCP value or an unknown traffic class")?;
    Ok(hint)
}

fn receive_side(hints: &fi_rx_attr, caps: u64) -> Result<fi_rx_attr> {
    check(hints.op_flags & !RX_OP_FLAGS == 0, "other flags on receives")?;
    Ok(fi_rx_attr {
        caps: caps & caps::RECEIVE,
        op_flags: hints.op_flags,
        msg_order: ORDER,
        total_buffered_recv: hints.total_buffered_recv,
        size: hints.size.max(DEFAULT_LIMIT),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn endpoint(hints: &fi_ep_attr) -> Result<fi_ep_attr> {
    check(or(hints.type_, FI_EP_RDM) == FI_EP_RDM, "an endpoint type other than FI_EP_RDM")?;
    check(hints.protocol == FI_PROTO_UNSPEC, "another protocol")?;
    check(hints.protocol_version <= PROTOCOL_VERSION, "a later version of the protocol")?;
    check(hints.max_msg_size <= MAX_LEN, "longer messages")?;
    check(hints.max_order_raw_size.max(hints.max_order_waw_size) <= MAX_LEN, "order among longer operations")?;
    check(hints.max_order_war_size <= limits::MAX_ATOMIC, "order among longer operations")?;
    check(hints.tx_ctx_cnt.max(hints.rx_ctx_cnt) <= 1, "scalable or shared contexts")?;
    Ok(fi_ep_attr {
        type_: FI_EP_RDM,
        protocol_version: PROTOCOL_VERSION,
        max_msg_size: MAX_LEN,
        max_order_raw_size: MAX_LEN,
        max_order_war_size: limits::MAX_ATOMIC,
        max_order_waw_size: MAX_LEN,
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
    check(hints.mr_iov_limit <= 1, "regions of several segments")?;
    check(hints.mr_key_size <= size_of::<u64>(), "keys of more than 8 bytes")?;
    check(hints.max_err_data <= MAX_ERROR_TEXT, "longer texts in error entries")?;
    // Every level of threading and progress is met, and MPICH insists on getting back the one it named.
    let mut domain = fi_domain_attr {
        domain: hints.domain,
        threading: or(hints.threading, FI_THREAD_SAFE),
        control_progress: or(hints.control_progress, FI_PROGRESS_AUTO),
        resource_mgmt: FI_RM_ENABLED,
        av_type: hints.av_type,
        mr_mode: match hints.mr_mode & !(FI_MR_LOCAL as c_int) {
            whole @ (MR_BASIC | MR_SCALABLE) => whole,
            _ if asked_version < version(1, 5) => MR_SCALABLE,
            _ => 0,
        },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: hints.cq_cnt.max(DEFAULT_LIMIT),
        ep_cnt: hints.ep_cnt.max(DEFAULT_LIMIT),
        tx_ctx_cnt: hints.tx_ctx_cnt.max(DEFAULT_LIMIT),
        rx_ctx_cnt: hints.rx_ctx_cnt.max(DEFAULT_LIMIT),
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: hints.cntr_cnt.max(DEFAULT_LIMIT),
        mr_iov_limit: 1,
        caps: hints.caps | caps::REACH,
        max_err_data: MAX_ERROR_TEXT,
        mr_cnt: hints.mr_cnt.max(DEFAULT_LIMIT),
        tclass: traffic_class(hints.tclass)?,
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
