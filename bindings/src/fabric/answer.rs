//! An `fi_info`, in the pieces that `fi_freeinfo` hands to `free`.

use std::alloc::{Layout, handle_alloc_error};
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::null_mut;

use hawser_transport::{Address, RdmaDevice};

use super::info::NAME;
use super::nic;
use super::sys::*;

/// The size of each structure handed out. A newer libfabric copies its own, longer ones, and finds zeros there.
const STRUCT_SIZE: usize = 1024;

/// What libfabric 1.20 to 2.5 appended to `fi_domain_attr`.
#[repr(C)]
pub struct DomainTail {
    max_ep_auth_key: usize,
    max_group_id: u32,
    max_cntr_value: u64,
    max_err_cntr_value: u64,
}

impl DomainTail {
    const OFFSET: usize = (offset_of!(fi_domain_attr, tclass) + size_of::<u32>()).next_multiple_of(align_of::<Self>());

    /// Whether hints ask for more than the answer has. The limits on counters are the highest there are.
    ///
    /// # Safety
    ///
    /// `hints` is null, or has all the fields of `asked_version`.
    pub unsafe fn asks_for_more(hints: *const fi_domain_attr, asked_version: u32) -> bool {
        let tail = hints.wrapping_byte_add(Self::OFFSET).cast::<Self>();
        let has_fields_of = |added_in| !hints.is_null() && asked_version >= added_in;
        // SAFETY: each field is read only if the version has it.
        unsafe {
            (has_fields_of(version(1, 20)) && (*tail).max_ep_auth_key > 0)
                || (has_fields_of(version(2, 0)) && (*tail).max_group_id > 0)
        }
    }
}

/// An `fi_info` with its parts. In hints, zero leaves a value open.
#[derive(Default)]
pub struct Info {
    pub top: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

/// What `fi_getinfo` says of every domain.
pub struct InfoTemplate {
    /// Its pointers are all null.
    pub info: Info,
    pub source: Address,
    pub destination: Option<Address>,
    pub endpoint_key: Vec<u8>,
    pub domain_key: Vec<u8>,
}

impl InfoTemplate {
    /// The entry for the domain of `device`, or for the one that leaves the choice to Hawser, ahead of `next`.
    pub fn allocate(&self, device: Option<&RdmaDevice>, next: *mut fi_info) -> *mut fi_info {
        let Self { info, source, destination, endpoint_key, domain_key } = self;
        let destination = destination.as_ref().map_or_else(Vec::new, |address| address.to_bytes().into());
        let domain_attr = structure(fi_domain_attr {
            name: bytes(device.map_or(NAME.to_bytes(), |device| device.name.as_bytes())),
            auth_key: bytes(domain_key),
            auth_key_size: domain_key.len(),
            ..info.domain
        });
        let limits =
            DomainTail { max_ep_auth_key: 0, max_group_id: 0, max_cntr_value: u64::MAX, max_err_cntr_value: u64::MAX };
        // SAFETY: the tail is aligned, and ends within the structure's STRUCT_SIZE bytes.
        unsafe { domain_attr.byte_add(DomainTail::OFFSET).cast::<DomainTail>().write(limits) };
        structure(fi_info {
            next,
            src_addr: bytes(&source.to_bytes()),
            src_addrlen: Address::LEN,
            dest_addr: bytes(&destination),
            dest_addrlen: destination.len(),
            tx_attr: structure(info.tx),
            rx_attr: structure(info.rx),
            ep_attr: structure(fi_ep_attr {
                auth_key: bytes(endpoint_key),
                auth_key_size: endpoint_key.len(),
                ..info.ep
            }),
            domain_attr,
            fabric_attr: structure(fi_fabric_attr { name: bytes(NAME.to_bytes()), ..info.fabric }),
            nic: device.map_or(null_mut(), nic::describe),
            ..info.top
        })
    }
}

fn structure<T: Copy>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= STRUCT_SIZE) };
    let piece = zeroed(STRUCT_SIZE).cast::<T>();
    // SAFETY: the piece is large enough, and `calloc` aligns it for any C type.
    unsafe { piece.write(value) };
    piece
}

/// A terminated copy, or null if there is nothing to copy.
fn bytes<T>(bytes: &[u8]) -> *mut T {
    if bytes.is_empty() {
        return null_mut();
    }
    let piece = zeroed(bytes.len() + 1);
    // SAFETY: the piece is new, and longer.
    unsafe { piece.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    piece.cast()
}

fn zeroed(len: usize) -> *mut c_void {
    // SAFETY: the call has no conditions.
    let piece = unsafe { libc::calloc(1, len) };
    if piece.is_null() {
        handle_alloc_error(Layout::new::<[u8; STRUCT_SIZE]>());
    }
    piece
}
