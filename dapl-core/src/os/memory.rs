//! Asks the kernel whether this process may touch some of its own addresses.

use std::ptr;

use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use rustix::param::page_size;

/// Whether `len` bytes at `address` can be read, or written, without a signal. It faults their pages in.
///
/// Before Linux 5.14 it can tell only whether they are mapped.
pub fn is_accessible(address: usize, len: usize, is_write: bool) -> bool {
    let Some(end) = address.checked_add(len) else { return false };
    let first_page = address - address % page_size();
    let start = ptr::without_provenance_mut(first_page);
    let advice = if is_write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: neither advice changes a byte.
    let populate = |len| unsafe { madvise(start, len, advice) }.is_ok();
    // SAFETY: with this flag the call only checks that the pages are mapped.
    let is_mapped = || unsafe { msync(start, end - first_page, MsyncFlags::ASYNC) }.is_ok();
    // A kernel that lacks the advice refuses it even for no bytes.
    len == 0 || populate(end - first_page) || (!populate(0) && is_mapped())
}
