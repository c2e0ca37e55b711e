//! Cross-memory attach: the kernel copies between this process and another, which need not run.
//!
//! A copy fails with `EFAULT` if a span is not mapped, and part of it may then have been made. Any other error means that
//! the process has gone, or that this one may not reach it.

use std::{io, ptr};

use libc::{c_ulong, iovec, pid_t};

/// The most spans that one system call takes on each side.
const MOST_SPANS: usize = libc::UIO_MAXIOV as usize;

type Call = unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

/// Adjacent bytes in one process.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Span(iovec);

impl Span {
    /// Bytes of this process.
    pub fn local(start: *const u8, len: usize) -> Self {
        Self(iovec { iov_base: start.cast_mut().cast(), iov_len: len })
    }

    /// Bytes of the other process.
    pub fn remote(address: usize, len: usize) -> Self {
        Self(iovec { iov_base: ptr::without_provenance_mut(address), iov_len: len })
    }
}

/// Fills `local` from `remote` in process `pid`, in order. Both have as many bytes, and both lists are used up.
///
/// # Safety
///
/// The bytes of `local` may be written.
pub unsafe fn read(pid: pid_t, remote: &mut [Span], local: &mut [Span]) -> io::Result<()> {
    // SAFETY: in this process, the call writes only to `local`.
    unsafe { copy(libc::process_vm_readv, pid, remote, local) }
}

/// Fills `remote` in process `pid` from `local`, in order. Both have as many bytes, and both lists are used up.
///
/// # Safety
///
/// The bytes of `local` may be read, and that process has offered those of `remote`.
pub unsafe fn write(pid: pid_t, remote: &mut [Span], local: &mut [Span]) -> io::Result<()> {
    // SAFETY: the call reads only `local`, and writes only what was offered.
    unsafe { copy(libc::process_vm_writev, pid, remote, local) }
}

/// Whether this process may read process `pid`, and finds `value` at `address` there.
///
/// A random value shows that `pid` is the process meant. In another namespace of process ids, it could name a stranger.
pub fn finds(pid: pid_t, address: usize, value: u64) -> bool {
    let mut found = !value;
    let local = Span::local((&raw mut found).cast(), size_of::<u64>());
    // SAFETY: the span is `found`, which nothing borrows.
    let outcome = unsafe { read(pid, &mut [Span::remote(address, size_of::<u64>())], &mut [local]) };
    outcome.is_ok() && found == value
}

/// One call stops at [`MOST_SPANS`], short of 2 GiB, or before a page that is not mapped. The next goes on from there.
///
/// # Safety
///
/// `call` may use the bytes of both lists.
unsafe fn copy(call: Call, pid: pid_t, mut remote: &mut [Span], mut local: &mut [Span]) -> io::Result<()> {
    let count = |spans: &[Span]| spans.len().min(MOST_SPANS) as c_ulong;
    let mut copied = 0;
    loop {
        remote = skip(remote, copied);
        local = skip(local, copied);
        match (remote.is_empty(), local.is_empty()) {
            (true, true) => return Ok(()),
            (false, false) => {}
            _ => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
        // SAFETY: a `Span` is an `iovec`, the counts are within the lists, and the caller vouches for their bytes.
        let result =
            unsafe { call(pid, local.as_ptr().cast(), count(local), remote.as_ptr().cast(), count(remote), 0) };
        copied = match result {
            ..0 => return Err(io::Error::last_os_error()),
            // Only a filter of system calls answers so, since neither list starts with an empty span.
            0 => return Err(io::Error::from_raw_os_error(libc::EPERM)),
            _ => result.cast_unsigned(),
        };
    }
}

/// What follows the first `len` bytes of `spans`. It does not start with an empty span.
fn skip(mut spans: &mut [Span], mut len: usize) -> &mut [Span] {
    while let Some(Span(first)) = spans.first_mut() {
        if len < first.iov_len {
            first.iov_base = first.iov_base.wrapping_byte_add(len);
            first.iov_len -= len;
            break;
        }
        len -= first.iov_len;
        spans = &mut spans[1..];
    }
    spans
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn own_pid() -> pid_t {
        std::process::id().cast_signed()
    }

    #[test]
    fn more_spans_than_one_call_takes_are_copied_in_order() {
        let source: Vec<u8> = (0..=250).cycle().take(6 * MOST_SPANS).collect();
        let start = source.as_ptr().expose_provenance();
        let mut remote: Vec<Span> = (0..source.len()).step_by(2).map(|at| Span::remote(start + at, 1)).collect();
        remote.insert(0, Span::remote(0, 0));
        let mut copy = vec![0; source.len() / 2];
        let local = Span::local(copy.as_mut_ptr(), copy.len());
        // SAFETY: the span is `copy`, which nothing borrows.
        unsafe { read(own_pid(), &mut remote, &mut [local]) }.unwrap();
        assert!(copy.iter().eq(source.iter().step_by(2)));
    }

    #[test]
    fn a_copy_that_stops_part_of_the_way_is_an_error() {
        let mut target = [0u8; 4];
        let mut remote = [Span::remote(target.as_mut_ptr().expose_provenance(), 4), Span::remote(0, 4)];
        // SAFETY: the source has eight bytes, and `target` is this test's own.
        let outcome = unsafe { write(own_pid(), &mut remote, &mut [Span::local([1u8; 8].as_ptr(), 8)]) };
        assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EFAULT));
        assert_eq!(target, [1; 4]);
    }
}
