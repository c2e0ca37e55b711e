//! The frames that a channel has sent, and keeps until the peer's receipt for them comes.
//!
//! They lie back to back in chunks, and are read again only after a break. So keeping one is a single append, and a
//! receipt frees whole chunks.

use std::collections::VecDeque;
use std::mem;

use dapl_core::engine::{Buffer, Head};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::chunks::{ChunkPool, SHORT_CHUNK};

/// A receipt is asked for after so many bytes, unless one has come. It costs the peer a send of its own.
const BYTES_PER_RECEIPT: usize = 512 << 10;

#[derive(Default)]
pub(super) struct KeptFrames {
    /// The chunk that takes the next frame, and the full ones before it.
    latest: Chunk,
    full: VecDeque<Chunk>,
    /// The numbers of the last frame that has its receipt, and of the last of all.
    receipted: u64,
    last: u64,
    /// The numbers of the frames whose bodies are lent, and the keys of their transfers.
    lent: VecDeque<(u64, usize)>,
    bytes_since_asking: usize,
    /// Present while it has more memory than a quiet channel should. It counts the trims since it last took a frame.
    pub quiet_trims: Option<u8>,
}

#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    /// The number of its first frame.
    first: u64,
}

/// What stands for a frame in a chunk. A body that is copied follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    head: Head,
    /// With [`LENT`] if the body is.
    len: u64,
}

const LENT: u64 = 1 << 63;

pub(super) enum KeptBody<'a> {
    Copied(&'a [u8]),
    /// It is the start of the buffer of the transfer with this key, which does not end before the receipt.
    Lent {
        key: usize,
        len: usize,
    },
}

impl KeptFrames {
    #[inline]
    pub fn len(&self) -> u64 {
        self.last - self.receipted
    }

    /// Whether the frame with this number still lacks its receipt.
    pub fn holds(&self, number: u64) -> bool {
        self.len() > 0 && number > self.receipted
    }

    /// Whether the next frame, which has `len` bytes, should ask for a receipt.
    #[inline]
    pub fn is_receipt_due(&mut self, len: usize) -> bool {
        self.bytes_since_asking += size_of::<Entry>() + len;
        let is_due = self.bytes_since_asking >= BYTES_PER_RECEIPT;
        if is_due {
            self.bytes_since_asking = 0;
        }
        is_due
    }

    /// Keeps the frame with this number.
    #[inline(always)]
    pub fn push_copy(&mut self, pool: &mut ChunkPool, number: u64, head: Head, body: &Buffer) {
        body.append_to(self.begin_frame(pool, number, Entry { head, len: body.len() as u64 }, body.len()));
    }

    /// The same, where the body is the first `len` bytes of the transfer with this key.
    pub fn push_lent(&mut self, pool: &mut ChunkPool, number: u64, head: Head, key: usize, len: usize) {
        self.begin_frame(pool, number, Entry { head, len: len as u64 | LENT }, 0);
        self.lent.push_back((number, key));
    }

    /// Whether it has more memory than a quiet channel should.
    #[inline]
    pub fn holds_much(&self) -> bool {
        self.latest.bytes.capacity() > SHORT_CHUNK
    }

    /// Gives the chunk that `entry` went into, which has room for `copied` more bytes.
    #[inline(always)]
    fn begin_frame(&mut self, pool: &mut ChunkPool, number: u64, entry: Entry, copied: usize) -> &mut Vec<u8> {
        if self.len() == 0 {
            self.receipted = number - 1;
            self.latest.first = number;
        }
        self.last = number;
        let needed = size_of::<Entry>() + copied;
        if self.latest.bytes.capacity() - self.latest.bytes.len() < needed {
            self.make_room(pool, needed);
        }
        self.latest.bytes.extend_from_slice(entry.as_bytes());
        &mut self.latest.bytes
    }

    #[inline(never)]
    fn make_room(&mut self, pool: &mut ChunkPool, needed: usize) {
        let bytes = &mut self.latest.bytes;
        if bytes.len() + needed <= SHORT_CHUNK && self.quiet_trims.is_none() {
            return bytes.reserve_exact((bytes.len() + needed).next_power_of_two() - bytes.len());
        }
        let previous = mem::replace(&mut self.latest, Chunk { bytes: pool.take(needed), first: self.last });
        if previous.bytes.is_empty() { pool.give_back(previous.bytes) } else { self.full.push_back(previous) }
    }

    /// Drops the frames that are among the channel's first `count`, and tells `returned` of each lent body.
    pub fn release(&mut self, pool: &mut ChunkPool, count: u64, mut returned: impl FnMut(usize)) {
        self.receipted = count.clamp(self.receipted, self.last);
        while let Some((_, key)) = self.lent.pop_front_if(|(number, _)| *number <= count) {
            returned(key);
        }
        while self.full.get(1).unwrap_or(&self.latest).first <= self.receipted + 1
            && let Some(chunk) = self.full.pop_front()
        {
            pool.give_back(chunk.bytes);
        }
        if self.len() == 0 && self.holds_much() {
            pool.give_back(mem::take(&mut self.latest.bytes));
        } else if self.len() == 0 {
            self.latest.bytes.clear();
        }
        if self.full.len() <= 1 {
            let kept = self.full.iter().chain([&self.latest]).map(|chunk| chunk.bytes.len()).sum();
            self.bytes_since_asking = self.bytes_since_asking.min(kept);
        }
    }

    /// Gives back the room that a burst has left.
    pub fn shrink(&mut self) {
        self.full.shrink_to_fit();
        self.lent.shrink_to_fit();
    }

    /// Lowers the frames' numbers by `count`, since so many before them will never arrive.
    pub fn renumber(&mut self, count: u64) {
        if self.len() == 0 {
            return;
        }
        let firsts = self.full.iter_mut().chain([&mut self.latest]).map(|chunk| &mut chunk.first);
        let lent = self.lent.iter_mut().map(|(number, _)| number);
        firsts.chain(lent).chain([&mut self.receipted, &mut self.last]).for_each(|number| *number -= count);
    }

    /// Each frame with its number, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Head, KeptBody<'_>)> {
        let mut keys = self.lent.iter().map(|&(_, key)| key);
        let entries = self.full.iter().chain([&self.latest]).flat_map(Chunk::entries);
        entries.filter(|&(number, ..)| number > self.receipted).map_while(move |(number, Entry { head, len }, copy)| {
            let body = match len & LENT {
                0 => KeptBody::Copied(copy),
                _ => KeptBody::Lent { key: keys.next()?, len: (len & !LENT) as usize },
            };
            Some((number, head, body))
        })
    }
}

impl Chunk {
    /// Each with its frame's number, and the bytes that were copied.
    fn entries(&self) -> impl Iterator<Item = (u64, Entry, &[u8])> {
        let mut rest = &self.bytes[..];
        (self.first..).map_while(move |number| {
            let (entry, after) = Entry::read_from_prefix(rest).ok()?;
            let (copy, later) = after.split_at(if entry.len & LENT == 0 { entry.len as usize } else { 0 });
            rest = later;
            Some((number, entry, copy))
        })
    }
}

#[test]
fn frames_come_back_as_they_went_in_and_their_memory_is_freed() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut kept, mut pool, mut model) = (KeptFrames::default(), ChunkPool::default(), VecDeque::new());
    let mut numbers = 1..;
    for _ in 0..400 {
        for number in numbers.by_ref().take(random.usize(..6)) {
            let body = Some(vec![number as u8; random.usize(..300_000) >> random.u32(..20)]).filter(|_| random.bool());
            match &body {
                Some(body) => Buffer::with_slice(body, |body| kept.push_copy(&mut pool, number, [number; 3], body)),
                None => kept.push_lent(&mut pool, number, [number; 3], number as usize, 7),
            }
            model.push_back((number, body));
        }
        let released: Vec<_> = model.drain(..random.usize(..=model.len())).collect();
        let mut lent = released.iter().filter(|(_, body)| body.is_none()).map(|(number, _)| *number as usize);
        kept.release(&mut pool, released.last().map_or(0, |last| last.0), |key| assert_eq!(Some(key), lent.next()));
        assert_eq!(lent.next(), None);
        let found = kept.iter().map(|(number, head, body)| match body {
            KeptBody::Copied(bytes) => (head[0], Some(bytes.to_vec())),
            KeptBody::Lent { key, len } => (key as u64, (len != 7 || key as u64 != number).then(Vec::new)),
        });
        assert!(found.eq(model.iter().cloned()));
    }
    kept.release(&mut pool, u64::MAX, |_| {});
    assert_eq!(pool.bytes_in_use(), 0);
}
