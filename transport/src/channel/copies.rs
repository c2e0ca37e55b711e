//! Memory for the bodies that a channel keeps for resending.
//!
//! Bodies are freed in the order of copying, so they lie back to back in chunks. Long chunks belong to the domain, and
//! the one that was freed last is used next, while the cache still holds it.

use std::collections::VecDeque;

use dapl_core::engine::Buffer;

/// The most that a channel with little traffic keeps for itself.
const SHORT_CHUNK: usize = 1 << 10;
const LONG_CHUNK: usize = 256 << 10;
const MOST_SPARE_CHUNKS: usize = 8;

/// One channel's copies, oldest first.
#[derive(Default)]
pub(super) struct Copies {
    chunks: VecDeque<Vec<u8>>,
    /// How many bytes of the first chunk have been freed.
    freed: usize,
}

/// What the channels of a domain share.
#[derive(Default)]
pub(super) struct ChunkPool {
    spare: Vec<Vec<u8>>,
    /// The length of all the copies that channels hold.
    bytes: usize,
}

impl ChunkPool {
    pub fn bytes_in_use(&self) -> usize {
        self.bytes
    }

    fn take(&mut self, len: usize) -> Vec<u8> {
        let spare = self.spare.pop_if(|_| len <= LONG_CHUNK);
        spare.unwrap_or_else(|| Vec::with_capacity(len.max(LONG_CHUNK)))
    }

    fn give_back(&mut self, mut chunk: Vec<u8>) {
        if chunk.capacity() == LONG_CHUNK && self.spare.len() < MOST_SPARE_CHUNKS {
            chunk.clear();
            self.spare.push(chunk);
        }
    }
}

impl Copies {
    /// True if the copy went into a long chunk. A channel that `is_busy` takes no other.
    #[inline]
    pub fn push(&mut self, pool: &mut ChunkPool, body: &Buffer, is_busy: bool) -> bool {
        let len = body.len();
        if len == 0 {
            return false;
        }
        pool.bytes += len;
        let fits = |chunk: &Vec<u8>| chunk.len() + len <= chunk.capacity().max(SHORT_CHUNK);
        let mut chunk = match self.chunks.pop_back_if(|last| fits(last) || last.is_empty()) {
            Some(last) if fits(&last) => last,
            _ if self.chunks.is_empty() && len <= SHORT_CHUNK && !is_busy => Vec::new(),
            _ => pool.take(len),
        };
        // A short chunk grows as it is needed, and to no more than its limit.
        if chunk.capacity() - chunk.len() < len {
            chunk.reserve_exact((chunk.len() + len).next_power_of_two() - chunk.len());
        }
        body.append_to(&mut chunk);
        let is_long = chunk.capacity() > SHORT_CHUNK;
        self.chunks.push_back(chunk);
        is_long
    }

    /// Frees the oldest copies, whose lengths add up to `len`.
    pub fn free(&mut self, pool: &mut ChunkPool, len: usize) {
        pool.bytes -= len;
        self.freed += len;
        while let Some(mut chunk) = self.chunks.pop_front_if(|first| first.len() <= self.freed) {
            self.freed -= chunk.len();
            if self.chunks.is_empty() && chunk.capacity() <= SHORT_CHUNK {
                chunk.clear();
                return self.chunks.push_back(chunk);
            }
            pool.give_back(chunk);
        }
    }

    /// A function that gives each copy in turn, when it is told its length.
    pub fn reader<'a>(&'a self) -> impl FnMut(usize) -> &'a [u8] {
        let mut chunks = self.chunks.iter();
        let mut rest = chunks.next().map_or(&[][..], |first| &first[self.freed..]);
        move |len| {
            if rest.is_empty() && len > 0 {
                rest = chunks.next().map_or(&[], Vec::as_slice);
            }
            let (copy, later) = rest.split_at(len);
            rest = later;
            copy
        }
    }
}

#[test]
fn copies_come_back_as_they_went_in_and_their_memory_is_freed() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut copies, mut pool, mut model) = (Copies::default(), ChunkPool::default(), VecDeque::new());
    for round in 0..400 {
        for _ in 0..random.usize(..4) {
            let body = vec![round as u8; random.usize(..2 * LONG_CHUNK) >> random.u32(..20)];
            Buffer::with_slice(&body, |body| copies.push(&mut pool, body, random.bool()));
            model.push_back(body);
        }
        let freed = model.drain(..random.usize(..=model.len())).map(|body| body.len()).sum();
        copies.free(&mut pool, freed);
        let mut next = copies.reader();
        assert!(model.iter().all(|body| next(body.len()) == body));
    }
    copies.free(&mut pool, model.iter().map(Vec::len).sum());
    assert_eq!(pool.bytes_in_use(), 0);
    assert!(copies.chunks.iter().map(Vec::capacity).sum::<usize>() <= SHORT_CHUNK);
}
