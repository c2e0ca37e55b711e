//! Memory for the frames that channels keep for resending.
//!
//! Long chunks belong to the domain. The one that was freed last is used next, while the cache still holds it.

/// The most that a channel with little traffic keeps for itself.
pub(super) const SHORT_CHUNK: usize = 1 << 10;
/// The sizes of long chunks are this and its doublings, each with room for a head besides.
const LEAST_LONG_CHUNK: usize = 16 << 10;
const HEADROOM: usize = 256;
const SIZES: usize = 5;
const MOST_SPARE_BYTES: usize = 2 << 20;

/// What the channels of a domain share.
#[derive(Default)]
pub(super) struct ChunkPool {
    /// By size.
    spare: [Vec<Vec<u8>>; SIZES],
    spare_bytes: usize,
    bytes_in_use: usize,
}

fn capacity_of(size: usize) -> usize {
    (LEAST_LONG_CHUNK << size) + HEADROOM
}

impl ChunkPool {
    /// The size of all the long chunks that channels hold.
    pub fn bytes_in_use(&self) -> usize {
        self.bytes_in_use
    }

    /// An empty long chunk with room for `len` bytes.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let size = (0..SIZES).find(|&size| capacity_of(size) >= len);
        let spare = size.and_then(|size| self.spare[size].pop());
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        let chunk = spare.unwrap_or_else(|| Vec::with_capacity(size.map_or(len, capacity_of)));
        self.bytes_in_use += chunk.capacity();
        chunk
    }

    /// Takes any chunk back.
    pub fn give_back(&mut self, mut chunk: Vec<u8>) {
        if chunk.capacity() <= SHORT_CHUNK {
            return;
        }
        self.bytes_in_use -= chunk.capacity();
        if let Some(size) = (0..SIZES).find(|&size| capacity_of(size) == chunk.capacity())
            && self.spare_bytes + chunk.capacity() <= MOST_SPARE_BYTES
        {
            chunk.clear();
            self.spare_bytes += chunk.capacity();
            self.spare[size].push(chunk);
        }
    }
}
