//! The frames that a channel has sent, and keeps until the peer's receipt for them comes.

use std::collections::VecDeque;

use dapl_core::engine::{Buffer, Head};

use super::copies::{ChunkPool, Copies};

/// A receipt is asked for after so many frames, or so many copied bytes. It costs the peer a send of its own.
const FRAMES_PER_RECEIPT: u32 = 1024;
const BYTES_PER_RECEIPT: usize = 1 << 20;
/// So many frames may stay kept for as long as the channel is quiet.
const FEW_FRAMES: usize = 32;

pub(super) struct KeptFrames {
    frames: VecDeque<(Head, KeptBody)>,
    /// How many frames the channel sent before the first of those.
    earlier: u64,
    copies: Copies,
    frames_since_asking: u32,
    bytes_since_asking: usize,
    /// Present while it has more memory than a quiet channel should. It counts the trims since it last took a frame.
    pub quiet_trims: Option<u8>,
}

#[derive(Clone, Copy)]
pub(super) enum KeptBody {
    Copied {
        len: usize,
    },
    /// It is the start of the buffer of the transfer with this key, which does not end before the receipt.
    Lent {
        key: usize,
        len: usize,
    },
}

impl KeptFrames {
    pub fn new() -> Self {
        Self {
            frames: VecDeque::new(),
            earlier: 0,
            copies: Copies::default(),
            frames_since_asking: 0,
            bytes_since_asking: 0,
            quiet_trims: None,
        }
    }

    pub fn len(&self) -> u64 {
        self.frames.len() as u64
    }

    /// Whether the frame with this number still lacks its receipt.
    pub fn holds(&self, number: u64) -> bool {
        !self.frames.is_empty() && number > self.earlier
    }

    /// Whether the next frame, which has `len` bytes, should ask for a receipt.
    #[inline]
    pub fn is_receipt_due(&mut self, len: usize) -> bool {
        self.frames_since_asking += 1;
        self.bytes_since_asking += len;
        let is_due = self.frames_since_asking >= FRAMES_PER_RECEIPT || self.bytes_since_asking >= BYTES_PER_RECEIPT;
        if is_due {
            self.restart_counts();
        }
        is_due
    }

    /// Keeps the frame with this number. True if it now holds more than a quiet channel should.
    #[inline]
    pub fn push_copy(&mut self, pool: &mut ChunkPool, number: u64, head: Head, body: &Buffer) -> bool {
        self.push(number, head, KeptBody::Copied { len: body.len() });
        self.copies.push(pool, body, self.quiet_trims.is_some()) || self.frames.len() > FEW_FRAMES
    }

    #[inline]
    pub fn push(&mut self, number: u64, head: Head, body: KeptBody) {
        if self.frames.is_empty() {
            self.earlier = number - 1;
        }
        self.frames.push_back((head, body));
    }

    /// Drops the frames that are among the channel's first `count`, and tells `returned` of each lent body.
    pub fn release(&mut self, pool: &mut ChunkPool, count: u64, mut returned: impl FnMut(usize)) {
        let released = count.saturating_sub(self.earlier).min(self.len());
        self.earlier += released;
        let mut bytes = 0;
        for (_, body) in self.frames.drain(..released as usize) {
            match body {
                KeptBody::Copied { len } => bytes += len,
                KeptBody::Lent { key, .. } => returned(key),
            }
        }
        self.copies.free(pool, bytes);
        if self.frames.is_empty() {
            self.restart_counts();
        }
    }

    /// Gives back the room that a burst has left.
    pub fn shrink(&mut self) {
        self.frames.shrink_to(FEW_FRAMES);
    }

    /// Has the frames follow the channel's first `count`.
    pub fn renumber(&mut self, count: u64) {
        self.earlier = count;
    }

    /// Each frame, oldest first, with its bytes if they were copied.
    pub fn iter(&self) -> impl Iterator<Item = (Head, KeptBody, &[u8])> {
        let mut next_copy = self.copies.reader();
        self.frames.iter().map(move |&(head, body)| match body {
            KeptBody::Copied { len } => (head, body, next_copy(len)),
            KeptBody::Lent { .. } => (head, body, &[][..]),
        })
    }

    fn restart_counts(&mut self) {
        self.frames_since_asking = 0;
        self.bytes_since_asking = 0;
    }
}
