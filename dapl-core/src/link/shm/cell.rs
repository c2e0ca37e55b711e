//! How a frame is laid out in a ring's cells.
//!
//! | Word | Holds |
//! | --- | --- |
//! | 0 | The frame's control word, with the ring's sequence number in its low byte, and [`BOUNCED`] |
//! | 1 to 3 | The frame's head |
//! | 4 to 7 | Up to 32 bytes of body, or the offset and length of a part of it in the sender's bounce buffers, and whether that is on trial |
//!
//! A long body takes many cells, so that the receiver copies one part out while the sender copies the next in.

use std::sync::atomic::Ordering::Relaxed;

use super::ring::Cell;
use super::stores::Stores;
use crate::link::{Head, WHOLE_BODY};
use crate::types::Buffer;
use crate::types::buffer::Span;

/// Set in the control word if the cell's part lies in the bounce buffers.
pub(super) const BOUNCED: u64 = 0x80 << 8;

const BODY: usize = 4;

impl Cell {
    #[inline(always)]
    pub fn head(&self) -> Head {
        [self.0[1].load(Relaxed), self.0[2].load(Relaxed), self.0[3].load(Relaxed)]
    }

    #[inline(always)]
    pub fn set_head(&self, head: &Head) {
        self.0[1].store(head[0], Relaxed);
        self.0[2].store(head[1], Relaxed);
        self.0[3].store(head[2], Relaxed);
    }

    /// The first `len` bytes of body in the cell itself, or as many as it holds.
    #[inline(always)]
    pub fn inline_part(&self, len: usize) -> Span<'_> {
        // SAFETY: the last four words are `WHOLE_BODY` bytes of `self`.
        unsafe { Span::new(self.inline_address(), len.min(WHOLE_BODY)) }
    }

    /// Fills the cell with as much of `body` from `offset` on as it holds.
    #[inline(always)]
    pub fn set_inline_part(&self, body: &Buffer, offset: usize) {
        // SAFETY: the last four words are `WHOLE_BODY` writable bytes, and no buffer lies in a ring.
        unsafe { body.gather(offset, self.inline_address(), WHOLE_BODY) };
    }

    /// The offset and length of the part, as the peer claims them.
    #[inline(always)]
    pub fn bounced_part(&self) -> (u64, u64) {
        (self.0[BODY].load(Relaxed), self.0[BODY + 1].load(Relaxed))
    }

    /// How the part in the bounce buffers was stored, if it is on trial.
    #[inline(always)]
    pub fn trial(&self) -> Option<Stores> {
        match self.0[BODY + 2].load(Relaxed) {
            1 => Some(Stores::Cached),
            2 => Some(Stores::Streaming),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn set_bounced_part(&self, offset: usize, len: usize, trial: Option<Stores>) {
        self.0[BODY + 2].store(trial.map_or(0, |stores| stores as u64 + 1), Relaxed);
        self.0[BODY].store(offset as u64, Relaxed);
        self.0[BODY + 1].store(len as u64, Relaxed);
    }

    #[inline(always)]
    fn inline_address(&self) -> *mut u8 {
        self.0[BODY..].as_ptr().cast_mut().cast()
    }
}
