//! Cross-memory attach: the kernel copies between this process and another, which need not run.

use std::io;

use libc::{iovec, pid_t};

use super::update::each_block;
use crate::mpi::datatype::Vector;

/// The most blocks that one system call takes.
const MOST_BLOCKS: usize = libc::UIO_MAXIOV as usize;

type Call =
    unsafe extern "C" fn(pid_t, *const iovec, libc::c_ulong, *const iovec, libc::c_ulong, libc::c_ulong) -> isize;

/// Copies the bytes of `vectors` from process `pid`.
///
/// # Safety
///
/// `to` is writable for all of them.
pub unsafe fn read(pid: pid_t, vectors: &[Vector], to: *mut u8) -> io::Result<()> {
    // SAFETY: the call writes only those bytes.
    unsafe { copy(libc::process_vm_readv, pid, vectors, to) }
}

/// Fills the bytes of `vectors` in process `pid`.
///
/// # Safety
///
/// `from` is readable for all of them, and that process has offered them.
pub unsafe fn write(pid: pid_t, vectors: &[Vector], from: *const u8) -> io::Result<()> {
    // SAFETY: the call only reads this process's memory.
    unsafe { copy(libc::process_vm_writev, pid, vectors, from.cast_mut()) }
}

/// Whether this process may read that one, and finds `value` at `address` there. In another namespace of process ids,
/// `pid` could name a stranger.
pub fn finds(pid: pid_t, address: usize, value: u64) -> bool {
    let mut found = !value;
    // SAFETY: the number has room for its own size.
    unsafe { read(pid, &[Vector::run(address, size_of::<u64>())], (&raw mut found).cast()) }.is_ok() && found == value
}

/// # Safety
///
/// `call` may use as many bytes at `local` as the vectors have.
unsafe fn copy(call: Call, pid: pid_t, vectors: &[Vector], mut local: *mut u8) -> io::Result<()> {
    let mut copy_blocks = |blocks: &[iovec]| {
        let len: usize = blocks.iter().map(|block| block.iov_len).sum();
        let here = iovec { iov_base: local.cast(), iov_len: len };
        local = local.wrapping_add(len);
        // SAFETY: `here` is the next part of the caller's bytes, and the kernel checks the rest.
        match unsafe { call(pid, &here, 1, blocks.as_ptr(), blocks.len() as _, 0) } {
            -1 => Err(io::Error::last_os_error()),
            copied if copied as usize == len => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    };
    if let &[Vector { address, len, count: 1, .. }] = vectors {
        return copy_blocks(&[iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: len }]);
    }
    let mut blocks = Vec::new();
    each_block(vectors, 0, |block, _, len| blocks.push(iovec { iov_base: block.cast(), iov_len: len }));
    blocks.chunks(MOST_BLOCKS).try_for_each(copy_blocks)
}
