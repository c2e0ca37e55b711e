//! libfabric's layouts and constants.

#![allow(dead_code, non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));

// Macros that bindgen cannot evaluate.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
