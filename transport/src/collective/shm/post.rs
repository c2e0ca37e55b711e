//! A post in the segment: how it is published, opened, and marked as read. Nothing here waits.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Relaxed, Release};

use dapl_core::engine::{Futex, SharedSegment};

use super::Host;
use super::name::{CELLS_PER_STAGE, State, Tag};
use super::outbox::{self, Blocker, Demand};
use super::segment::{CELLS, Cell, CellId, LINE, Location, Segment};
use crate::collective::call::{LENGTH_BITS, Signature};
use crate::collective::memory::Scratch;

/// The most bytes that are fetched ahead for a post that is yet to be made.
const PREFETCHED: usize = 1 << 10;

/// The length of the block that a post is a chunk of, then the signature of its call, and then its [`Form`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Header(pub u64);

/// What a cell's data is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// The post itself.
    Inline,
    /// The post's [`Location`].
    Buffer,
    /// A buffer that the members of a [ring](super::ring) pass on.
    Lease,
    /// Where the block is in [its writer's own memory](super::offer).
    Offer,
}

impl Header {
    const SIGNATURE_SHIFT: u32 = LENGTH_BITS;
    const FORM_SHIFT: u32 = 62;
    const WITHOUT_FORM: u64 = (1 << Self::FORM_SHIFT) - 1;

    #[inline(always)]
    pub fn new(signature: Signature, block_len: usize) -> Self {
        Self(u64::from(signature.0) << Self::SIGNATURE_SHIFT & Self::WITHOUT_FORM | block_len as u64)
    }

    #[inline(always)]
    pub fn with(self, form: Form) -> Self {
        Self(self.0 & Self::WITHOUT_FORM | (form as u64) << Self::FORM_SHIFT)
    }

    #[inline(always)]
    pub fn block_len(self) -> usize {
        (self.0 & ((1 << Self::SIGNATURE_SHIFT) - 1)) as usize
    }

    /// Only the low bits of its root are kept.
    pub fn signature(self) -> Signature {
        Signature(((self.0 & Self::WITHOUT_FORM) >> Self::SIGNATURE_SHIFT) as u32)
    }

    #[inline(always)]
    pub fn form(self) -> Form {
        match self.0 >> Self::FORM_SHIFT {
            0 => Form::Inline,
            1 => Form::Buffer,
            2 => Form::Lease,
            _ => Form::Offer,
        }
    }
}

/// A cell, and room for its post, which this thread has to itself until it publishes them.
pub(super) struct Claim<'a> {
    cell: &'a Cell,
    pub location: Option<Location>,
    pub data: *mut u8,
}

impl Host {
    #[inline(always)]
    pub(super) fn claim(&self, demand: &Demand) -> Result<Claim<'_>, Blocker> {
        let segment = &self.segment;
        let location = self.outbox.lock().claim(segment, demand)?;
        let cell = segment.cell(demand.cell);
        let data = location.map_or(cell.data.get().cast(), |location| segment.buffer(segment.me, location));
        Ok(Claim { cell, location, data })
    }
}

impl Claim<'_> {
    /// `len` is that of the demand.
    #[inline(always)]
    pub fn publish(self, segment: &Segment, tag: Tag, mut header: Header, len: usize) {
        if let Some(location) = self.location {
            // SAFETY: the cell is this thread's until its tag is written.
            unsafe { self.cell.data.get().cast::<Location>().write(location) };
            header = header.with(Form::Buffer);
        }
        self.cell.header.store(header.0, Relaxed);
        self.cell.tag.store(tag.with(State::Posted), Release);
        segment.status(segment.me).posted.wake();
        if self.location.is_some() && !segment.geometry.crowded && outbox::is_packed(&segment.geometry, len) {
            // The next post is likely to be as long, and will lie just behind this one.
            let next = self.data.wrapping_add(len.next_multiple_of(LINE));
            (0..len.min(PREFETCHED))
                .step_by(LINE)
                .for_each(|at| SharedSegment::prefetch_to_write(next.wrapping_add(at)));
        }
    }
}

/// Another member's post. Dropping it tells its writer that this member has finished with it.
pub(super) struct Post<'a> {
    /// Readable for the length of a buffer, whatever the writer has put there.
    pub data: *const u8,
    pub header: Header,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Counted {
        reads: &'a AtomicU16,
        writer: &'a Futex,
    },
    Pair {
        cell: &'a Cell,
        tag: Tag,
        writer: &'a Futex,
    },
    /// It is answered when its block has been copied.
    Offer,
    Message {
        _bytes: Scratch,
    },
}

impl<'a> Post<'a> {
    /// The post in a cell whose tag has been seen.
    #[inline(always)]
    pub fn open(segment: &'a Segment, id: CellId, tag: Tag) -> Self {
        let (cell, writer) = (segment.cell(id), &segment.status(id.writer).read);
        let header = Header(cell.header.load(Relaxed));
        let mut data = cell.data.get().cast::<u8>();
        if header.form() == Form::Buffer {
            // SAFETY: the cell is published, and its writer leaves it alone until this member has read it.
            data = segment.buffer(id.writer, unsafe { data.cast::<Location>().read() });
        }
        let origin = match id.reader {
            None => Origin::Counted { reads: read_count(segment, id), writer },
            Some(_) if header.form() == Form::Offer => Origin::Offer,
            Some(_) => Origin::Pair { cell, tag, writer },
        };
        Self { data, header, origin }
    }

    /// A post that has come as a message: its header in the first line, and then its bytes.
    ///
    /// # Safety
    /// That line has been filled, and the scratch has room for a buffer's length after it.
    pub unsafe fn from_message(mut message: Scratch) -> Self {
        let start = message.span(LINE).address();
        // SAFETY: the caller vouches for the first line.
        let header = Header(unsafe { start.cast::<u64>().read() });
        // An offer is never spilled, and has no cell in which to be answered.
        let header = if header.form() == Form::Offer { header.with(Form::Inline) } else { header };
        Self { data: start.wrapping_add(LINE), header, origin: Origin::Message { _bytes: message } }
    }

    /// The length of the block that it is a chunk of.
    #[inline(always)]
    pub fn block_len(&self) -> usize {
        self.header.block_len()
    }
}

impl Drop for Post<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.origin {
            Origin::Counted { reads, writer } => count_read(reads, writer),
            Origin::Pair { cell, tag, writer } => {
                cell.tag.store(tag.with(State::Read), Release);
                writer.wake();
            }
            Origin::Offer | Origin::Message { .. } => {}
        }
    }
}

/// This process's count for a cell that any may read.
#[inline(always)]
pub(super) fn read_count(segment: &Segment, cell: CellId) -> &AtomicU16 {
    &segment.read_counts(segment.me, cell.writer)[cell.index % CELLS]
}

/// Counts a post as read by this process, which alone writes `reads`.
#[inline(always)]
pub(super) fn count_read(reads: &AtomicU16, writer: &Futex) {
    reads.store(reads.load(Relaxed).wrapping_add(1), Release);
    writer.wake();
}

/// The cell of the same post in the next stage.
#[inline(always)]
pub(super) fn in_next_stage(segment: &Segment, cell: CellId) -> *const u8 {
    segment.cell(CellId { index: cell.index + CELLS_PER_STAGE, ..cell }).data.get().cast()
}
