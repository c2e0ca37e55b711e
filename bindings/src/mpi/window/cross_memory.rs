//! Copies the blocks of a datatype to and from another process.

use std::io;

pub use hawser_transport::raw::cross_memory::finds;
use hawser_transport::raw::cross_memory::{self, Span};
use libc::pid_t;

use super::update::each_block;
use crate::mpi::datatype::Vector;

/// Copies the bytes of `vectors` from process `pid`.
///
/// # Safety
///
/// `to` is writable for all of them.
pub unsafe fn read(pid: pid_t, vectors: &[Vector], to: *mut u8) -> io::Result<()> {
    // SAFETY: the local span is as long as the vectors.
    with_spans(vectors, |remote, len| unsafe { cross_memory::read(pid, remote, &mut [Span::local(to, len)]) })
}

/// Fills the bytes of `vectors` in process `pid`.
///
/// # Safety
///
/// `from` is readable for all of them, and that process has offered them.
pub unsafe fn write(pid: pid_t, vectors: &[Vector], from: *const u8) -> io::Result<()> {
    // SAFETY: the remote spans are the offered vectors, and the local one is as long.
    with_spans(vectors, |remote, len| unsafe { cross_memory::write(pid, remote, &mut [Span::local(from, len)]) })
}

/// Gives `copy` the blocks, and the sum of their lengths.
fn with_spans<T>(vectors: &[Vector], copy: impl FnOnce(&mut [Span], usize) -> T) -> T {
    if let &[Vector { address, len, count: 1, .. }] = vectors {
        return copy(&mut [Span::remote(address, len)], len);
    }
    let mut spans = Vec::new();
    let mut total = 0;
    each_block(vectors, 0, |block, _, len| {
        spans.push(Span::remote(block.addr(), len));
        total += len;
    });
    copy(&mut spans, total)
}
