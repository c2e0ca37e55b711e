//! Opening a buffer to one peer's RDMA read: exactly its bytes, and only until that peer has pulled it.
//!
//! A cached registration gives peers no rights, so a type 2 memory window is bound over the buffer, and the peer's
//! answer invalidates it. Where that cannot be done, the buffer gets a registration of its own.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use rdma_mummy_sys::*;

use super::events::SOFT_ROCE_VENDOR;
use super::memory::{Lease, Memory, Use, Zone};
use super::object::{Object, zeroed};
use crate::link::Grant;
use crate::link::qp::GRANT_INDEX;

/// In the first word of a grant, between the key and the index: the key is a window's, which its holder invalidates.
const IS_WINDOW: u64 = GRANT_INDEX + 1;
/// The most that mlx5 binds a window to.
const MAX_WINDOW_LEN: usize = 1 << 31;
const MOST_IDLE_WINDOWS: usize = 1024;

/// A device's unbound memory windows. Making one takes a system call, and binding it only a work request.
pub(super) struct Windows {
    idle: Vec<Window>,
    is_supported: bool,
}

struct Window {
    object: Object<ibv_mw>,
    /// That of its latest binding.
    key: u32,
}

/// One connection's grants, by their index in its queue pair.
#[derive(Default)]
pub(super) struct Grants(HashMap<u32, Opened>);

struct Opened {
    /// Dropped first, since a registration cannot end while a window is bound to it.
    window: Option<Window>,
    lease: Lease,
    start: u64,
    len: u64,
}

impl Windows {
    /// Broadcom's driver reports type 2 windows, but its library has neither them nor sends with invalidate. So one is made.
    pub fn new(device: &ibv_device_attr, zone: &Arc<Zone>) -> Self {
        let type_2 =
            ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let is_reported = device.device_cap_flags & type_2.0 != 0 && device.max_mw > 0;
        // When Soft-RoCE retransmits it repeats binds too, and the queue pair then stalls for ever.
        let is_reliable = device.vendor_id != SOFT_ROCE_VENDOR;
        Self { idle: Vec::new(), is_supported: is_reported && is_reliable && Window::new(zone).is_some() }
    }

    pub fn is_supported(&self) -> bool {
        self.is_supported
    }

    /// The key that this side's answer to a grant is to invalidate, given the grant's first word.
    pub fn key_to_invalidate(&self, word: u64) -> Option<u32> {
        (self.is_supported && word & IS_WINDOW != 0).then_some((word >> u32::BITS) as u32)
    }

    /// One whose key is new.
    fn take(&mut self, zone: &Arc<Zone>) -> Option<Window> {
        let mut window = self.idle.pop().or_else(|| Window::new(zone))?;
        // SAFETY: the window is unbound and this side's alone. A provider reads the present key of a type 2 window from
        // this field, and leaves it to the program to keep it true.
        unsafe { (*window.object.raw()).rkey = window.key };
        // The low byte is the program's to choose.
        window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
        Some(window)
    }
}

impl Window {
    fn new(zone: &Arc<Zone>) -> Option<Self> {
        unsafe extern "C" fn destroy(window: *mut ibv_mw) -> c_int {
            // SAFETY: `Object` calls this once, with the window that it was given.
            unsafe { ibv_dealloc_mw(window) }
        }
        // SAFETY: the zone holds the domain, and is the window's parent.
        let made = unsafe {
            let raw = ibv_alloc_mw(zone.domain.raw(), ibv_mw_type::IBV_MW_TYPE_2);
            Object::new("make a memory window", raw, destroy, &[zone.clone() as _])
        };
        let object = made.inspect_err(|error| tracing::debug!("{error}")).ok()?;
        Some(Self { key: object.field(|window| window.rkey), object })
    }
}

impl Grants {
    /// `None` if the buffer is better copied. If the grant [needs it](Self::bind_request), a bind must be posted before
    /// the peer is told.
    ///
    /// # Safety
    /// The memory stays mapped until the grant has ended.
    pub unsafe fn open(
        &mut self,
        memory: &mut Memory,
        zone: &Arc<Zone>,
        index: u32,
        (start, len): (*mut u8, usize),
    ) -> Option<Grant> {
        let (window, lease) = match Self::lease_with_window(memory, zone, start, len) {
            Some((window, lease)) => (Some(window), lease),
            // SAFETY: the lease is released when the grant ends, and this function requires the memory until then.
            None => (None, unsafe { memory.lease_for_one_use(zone, start, len, Use::Granted) }?),
        };
        let word = match &window {
            Some(window) => u64::from(window.key) << u32::BITS | IS_WINDOW,
            None => u64::from(lease.registration().remote_key()) << u32::BITS,
        };
        let start = start.expose_provenance() as u64;
        self.0.insert(index, Opened { window, lease, start, len: len as u64 });
        Some([word | u64::from(index), start])
    }

    fn lease_with_window(memory: &mut Memory, zone: &Arc<Zone>, start: *mut u8, len: usize) -> Option<(Window, Lease)> {
        if !memory.windows.is_supported || len > MAX_WINDOW_LEN {
            return None;
        }
        let lease = memory.lease_kept(zone, start, len)?;
        match memory.windows.take(zone) {
            Some(window) => Some((window, lease)),
            None => {
                memory.release(lease);
                None
            }
        }
    }

    /// The work request that binds a grant's window, if it has one. It is good until the grant ends.
    pub fn bind_request(&self, index: u32) -> Option<ibv_send_wr> {
        let Opened { window: Some(window), lease, start, len } = self.0.get(&index)? else { return None };
        let bind_info = ibv_mw_bind_info {
            mr: lease.registration().raw(),
            addr: *start,
            length: *len,
            mw_access_flags: ibv_access_flags::IBV_ACCESS_REMOTE_READ.0,
        };
        let bind_mw = bind_mw_t { mw: window.object.raw(), rkey: window.key, bind_info };
        let opcode = ibv_wr_opcode::IBV_WR_BIND_MW;
        Some(ibv_send_wr { opcode, bind_mw_tso_union: bind_mw_tso_union_t { bind_mw }, ..zeroed() })
    }

    /// Ends a grant, given the completion that brought the peer's answer. Afterwards the peer cannot read the buffer.
    pub fn end(&mut self, memory: &mut Memory, index: u32, answer: &ibv_wc) {
        let Some(Opened { window, lease, .. }) = self.0.remove(&index) else { return };
        let has_invalidated = answer.wc_flags & ibv_wc_flags::IBV_WC_WITH_INV.0 != 0;
        // SAFETY: both members are a `u32`.
        let invalidated = has_invalidated.then_some(unsafe { answer.imm_data_invalidated_rkey_union.invalidated_rkey });
        // A window that the peer has left valid is destroyed instead.
        let idle = &mut memory.windows.idle;
        let reusable = window.filter(|window| invalidated == Some(window.key) && idle.len() < MOST_IDLE_WINDOWS);
        idle.extend(reusable);
        memory.release(lease);
    }

    /// Destroys the windows, which must go before their queue pair does, and gives the leases.
    pub fn close(self) -> Vec<Lease> {
        self.0.into_values().map(|opened| opened.lease).collect()
    }
}
