//! DAT's layouts and constants.

#![allow(dead_code, non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn, unused_imports)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/dat.rs"));

// Macros that bindgen cannot evaluate.
pub const DAT_EVD_ASYNC_EXISTS: DAT_EVD_HANDLE = std::ptr::without_provenance_mut(1);
pub const DAT_EVD_OUT_OF_SCOPE: DAT_EVD_HANDLE = std::ptr::without_provenance_mut(2);
pub const DAT_EP_FIELD_PZ_HANDLE: u64 = 0x80;
pub const DAT_EP_FIELD_RECV_EVD_HANDLE: u64 = 0x100;
pub const DAT_EP_FIELD_REQUEST_EVD_HANDLE: u64 = 0x200;
pub const DAT_EP_FIELD_CONNECT_EVD_HANDLE: u64 = 0x400;
/// The first of a run with one bit for each field of `DAT_EP_ATTR`, in order.
pub const DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE: u64 = 0x1000;
pub const DAT_EP_FIELD_EP_ATTR_ALL: u64 = 0x7fff_f000;
