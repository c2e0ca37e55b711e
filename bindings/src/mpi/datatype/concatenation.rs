//! Several buffers as one stream, such as the blocks of a collective that each have a datatype of their own.

use hawser_transport::raw::Layout;

use super::Data;

/// Its parts hold their own addresses, so it ignores the base that it is given.
pub struct Concatenation {
    parts: Vec<Data>,
    /// Where each part ends in the stream. It gives as many of its last bytes as follow the end of the one before.
    ends: Vec<usize>,
}

impl Concatenation {
    pub fn new(parts: Vec<Data>) -> Self {
        let mut end = 0usize;
        let ends = parts.iter().map(|part| {
            end = end.saturating_add(part.len());
            end
        });
        Self { ends: ends.collect(), parts }
    }

    /// `whole`, with the shorter `front` in place of its first bytes.
    pub fn overlay(front: Data, whole: Data) -> Self {
        Self { ends: vec![front.len(), whole.len()], parts: vec![front, whole] }
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Gives `visit` each part of a range of the stream: where in the part it begins, where in the range, and its length.
    fn for_each_part(&self, offset: usize, len: usize, mut visit: impl FnMut(&Data, usize, usize, usize)) {
        let first = self.ends.partition_point(|end| *end <= offset);
        let mut done = 0;
        for (part, end) in self.parts[first..].iter().zip(&self.ends[first..]) {
            if done == len {
                break;
            }
            let left_in_part = end - (offset + done);
            let taken = left_in_part.min(len - done);
            visit(part, part.len() - left_in_part, done, taken);
            done += taken;
        }
    }
}

// SAFETY: each method cuts its range at the ends of the parts, and passes every piece to the part that it lies in.
unsafe impl Layout for Concatenation {
    unsafe fn pack(&self, _: *const u8, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the parts are the live buffer, and the piece lies within both its part and the room at `to`.
        self.for_each_part(offset, len, |part, offset, done, len| unsafe { part.pack(offset, to.add(done), len) });
    }

    unsafe fn unpack(&self, _: *mut u8, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the parts are the live destination, and the piece lies within both its part and the bytes at `from`.
        self.for_each_part(offset, len, |part, offset, done, len| unsafe { part.unpack(offset, from.add(done), len) });
    }
}
