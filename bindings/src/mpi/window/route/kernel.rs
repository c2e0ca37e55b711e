//! Pieces that the origin carries out by cross-memory attach, so that their target need not run.

use std::io;

use hawser_transport::raw::cross_memory::{self, Span};
use libc::pid_t;

use crate::mpi::datatype::Vector;
use crate::mpi::window::action::{Action, staged};
use crate::mpi::window::node::Neighbour;
use crate::mpi::window::piece::Piece;
use crate::mpi::window::polling::Nanoseconds;
use crate::mpi::window::update::{Update, each_block, gather};

/// Rough costs. The kernel looks up and pins the pages of each block by itself.
const CALL_NANOSECONDS: usize = 500;
const BLOCK_NANOSECONDS: usize = 200;
const BYTES_PER_NANOSECOND: usize = 16;

/// Reading a gap of up to so many bytes is quicker than skipping it. It is less than a page, so the gap is mapped.
const MAX_GAP: usize = 2048;
/// The most that is read at once with its gaps, so that it stays in the cache.
const MAX_SPAN: usize = 64 << 10;

/// Whether the vector is best read whole, gaps and all.
fn is_read_with_gaps(vector: &Vector) -> bool {
    let gap = usize::try_from(vector.stride).ok().and_then(|stride| stride.checked_sub(vector.len));
    vector.count >= 4 && vector.len <= MAX_GAP && gap.is_some_and(|gap| gap <= MAX_GAP)
}

/// As [`cost`], for one short run.
#[inline(always)]
pub fn cost_of_run(update: Update, fetches: bool, len: usize) -> Nanoseconds {
    let calls = usize::from(reads(update, fetches)) + usize::from(update != Update::Keep);
    (calls * (CALL_NANOSECONDS + BLOCK_NANOSECONDS + len / BYTES_PER_NANOSECOND)) as Nanoseconds
}

#[inline(always)]
fn reads(update: Update, fetches: bool) -> bool {
    fetches || update != Update::Replace
}

/// About how long [`carry`] would take.
#[inline(always)]
pub fn cost(action: &Action, piece: Piece<'_>) -> Nanoseconds {
    let by_block = |vector: &Vector| vector.count * (BLOCK_NANOSECONDS + vector.len / BYTES_PER_NANOSECOND);
    let with_gaps = |vector: &Vector| vector.count * vector.stride.unsigned_abs() / BYTES_PER_NANOSECOND;
    let to_read = |vector: &Vector| if is_read_with_gaps(vector) { with_gaps(vector) } else { by_block(vector) };
    let mut cost = 0;
    if reads(action.update, action.fetches()) {
        cost += CALL_NANOSECONDS + piece.vectors.iter().map(to_read).sum::<usize>();
    }
    if action.update != Update::Keep {
        cost += CALL_NANOSECONDS + piece.vectors.iter().map(by_block).sum::<usize>();
    }
    cost as Nanoseconds
}

/// `pid` is the process of `target`, and the piece is memory that it offers.
pub fn carry(action: &Action, target: &Neighbour, pid: pid_t, piece: Piece<'_>) -> io::Result<()> {
    let lock = || action.is_atomic.then(|| target.lock_accumulates());
    match (action.update, action.sole_buffer()) {
        (Update::Keep, Some(result)) => {
            let _guard = lock();
            // SAFETY: the result has the piece's bytes.
            unsafe { read(pid, piece, result.add(piece.offset)) }
        }
        (Update::Replace, _) if !action.fetches() => action.with_input(&[], piece, |input| {
            let _guard = lock();
            write(pid, piece, input)
        }),
        (update, _) => action.with_output(piece, |earlier| {
            action.with_input(&[], piece, |input| {
                staged(piece.len, |copy| {
                    let _guard = lock();
                    // SAFETY: the copy is this function's own, and it and the buffers are made to fit the piece.
                    unsafe {
                        read(pid, piece, copy.as_mut_ptr())?;
                        update.apply(
                            &[Vector::run(copy.as_mut_ptr().expose_provenance(), piece.len)],
                            0,
                            input,
                            earlier,
                        );
                    }
                    if copy == earlier { Ok(()) } else { write(pid, piece, copy) }
                })
            })
        }),
    }
}

fn write(pid: pid_t, piece: Piece<'_>, from: &[u8]) -> io::Result<()> {
    let local = &mut [Span::local(from.as_ptr(), from.len())];
    // SAFETY: the target offers the piece, and the local bytes are only read.
    with_spans(piece.vectors, |remote| unsafe { cross_memory::write(pid, remote, local) })
}

/// # Safety
///
/// `to` has room for the piece.
unsafe fn read(pid: pid_t, piece: Piece<'_>, mut to: *mut u8) -> io::Result<()> {
    for vectors in piece.vectors.chunk_by(|one, next| !is_read_with_gaps(one) && !is_read_with_gaps(next)) {
        let len = vectors.iter().map(|vector| vector.len * vector.count).sum();
        // SAFETY: these vectors have the next `len` bytes of the piece.
        unsafe {
            if is_read_with_gaps(&vectors[0]) {
                read_with_gaps(pid, vectors[0], to)?;
            } else {
                with_spans(vectors, |remote| cross_memory::read(pid, remote, &mut [Span::local(to, len)]))?;
            }
            to = to.add(len);
        }
    }
    Ok(())
}

/// # Safety
///
/// `to` has room for the vector's blocks, and the vector [is one to read so](is_read_with_gaps).
unsafe fn read_with_gaps(pid: pid_t, vector: Vector, to: *mut u8) -> io::Result<()> {
    let stride = vector.stride.unsigned_abs();
    let blocks_per_call = (MAX_SPAN / stride).min(vector.count);
    let mut span = Vec::<u8>::with_capacity(blocks_per_call * stride);
    for first in (0..vector.count).step_by(blocks_per_call) {
        let count = blocks_per_call.min(vector.count - first);
        let (start, len) = (span.as_mut_ptr(), (count - 1) * stride + vector.len);
        let copied = Vector { address: start.expose_provenance(), count, ..vector };
        // SAFETY: the span has room for so many strides, and these blocks have their place at `to`.
        unsafe {
            cross_memory::read(pid, &mut [Span::remote(vector.block(first), len)], &mut [Span::local(start, len)])?;
            gather(&[copied], 0, to.add(first * vector.len));
        }
    }
    Ok(())
}

fn with_spans<T>(vectors: &[Vector], copy: impl FnOnce(&mut [Span]) -> T) -> T {
    if let &[Vector { address, len, count: 1, .. }] = vectors {
        return copy(&mut [Span::remote(address, len)]);
    }
    let mut spans = Vec::new();
    each_block(vectors, 0, |block, _, len| spans.push(Span::remote(block.addr(), len)));
    copy(&mut spans)
}
