//! A pull that both sides copy at once, by cross-memory attach.
//!
//! The buffer is cut in *chunks*. The puller reads them from the front, and invites the granter to write them from the
//! back. Each claims one at a time from a shared count, so a granter that is busy elsewhere holds nobody up. This way
//! round, the granter copies what it has most likely just written, and the puller what it will read first.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crossbeam_utils::Backoff;

use super::attach::{AttachKey, Refusal};
use crate::os::cross_memory::{self, Span};
use crate::types::Buffer;

/// A chunk costs a system call, and the last one keeps the other side waiting.
const LONG_CHUNK: usize = 512 << 10;
/// A count of chunks fits a byte, so the kernel cannot write half of one.
const MOST_CHUNKS: usize = 128;
const PAGE: usize = 4096;
/// How long the puller waits for a claimed chunk, beyond the time of a very slow copy.
const PATIENCE: Duration = Duration::from_millis(10);
const SLOW_BYTES_PER_MICROSECOND: usize = 250;
/// In place of the count of written chunks, once the granter has given up.
const FAILED: u64 = u64::MAX;

/// What both sides share about the puller's latest split pull.
#[repr(C)]
pub(super) struct Claims {
    /// The pull's number in the high half, and the count of unclaimed chunks in the low one.
    unclaimed: AtomicU64,
    /// The chunks that the granter has written.
    written: AtomicU64,
}

/// What the puller tells the granter.
#[derive(Clone, Copy)]
pub(crate) struct Invitation {
    pub number: u32,
    /// The destination.
    pub address: u64,
    pub len: usize,
}

/// The puller's own account of its latest split pull.
#[derive(Default)]
pub(super) struct Puller {
    number: u32,
    /// The chunks that the granter has claimed.
    claimed: u32,
}

/// How a buffer is cut.
#[derive(Clone, Copy)]
struct Chunks {
    count: usize,
    chunk_len: usize,
    len: usize,
}

impl Chunks {
    fn of(len: usize) -> Self {
        let count = len.div_ceil(LONG_CHUNK).next_multiple_of(2).clamp(2, MOST_CHUNKS);
        Self { count, chunk_len: len.div_ceil(count).next_multiple_of(PAGE), len }
    }

    fn get(self, index: usize) -> Range<usize> {
        self.len.min(index * self.chunk_len)..self.len.min((index + 1) * self.chunk_len)
    }
}

impl Claims {
    /// Claims a chunk of the pull with this number, if it has one left.
    fn claim(&self, number: u32) -> bool {
        let take = |word: u64| ((word >> 32) as u32 == number && word as u32 != 0).then(|| word - 1);
        self.unclaimed.fetch_update(AcqRel, Acquire, take).is_ok()
    }

    /// For the granter: writes chunks of `source` for as long as it can claim any. `key` is the puller's.
    pub fn help(&self, pid: i32, key: &AttachKey, invitation: Invitation, source: &Buffer) {
        let Invitation { number, address, len } = invitation;
        let Some(start) = source.contiguous().filter(|_| len <= source.len()) else { return };
        if self.unclaimed.load(Relaxed) as u32 == 0 || !key.is_shown_by(pid) {
            return;
        }
        let chunks = Chunks::of(len);
        for written in (1..=chunks.count as u64).take_while(|_| self.claim(number)) {
            let part = chunks.get(chunks.count - written as usize);
            // A process stops only outside a system call. So the same call writes the count, and a granter that is
            // stopped after it does not seem to be writing still. The kernel's work on each span orders the two.
            let to = Span::remote((address as usize).wrapping_add(part.start), part.len());
            let mut remote = [to, Span::remote(key.owners_address_of(&self.written), size_of::<u64>())];
            let from = Span::local(start.wrapping_add(part.start), part.len());
            let mut local = [from, Span::local((&raw const written).cast(), size_of::<u64>())];
            // SAFETY: the part lies within `source`, and the puller keeps a claimed chunk open until it is counted.
            if unsafe { cross_memory::write(pid, &mut remote, &mut local) }.is_err() {
                return self.written.store(FAILED, Release);
            }
        }
    }
}

impl Puller {
    /// Whether the granter may still write to the destination of the latest pull.
    pub fn is_being_written_to(&self, claims: &Claims) -> bool {
        self.claimed > 0 && claims.written.load(Acquire) < self.claimed.into()
    }

    /// Opens the chunks of `destination` to claims. [`pull`](Self::pull) must follow.
    pub fn invite(&mut self, claims: &Claims, destination: &Buffer) -> Option<Invitation> {
        let start = destination.contiguous().filter(|_| !self.is_being_written_to(claims))?;
        let len = destination.len();
        *self = Self { number: self.number.wrapping_add(1), claimed: 0 };
        claims.written.store(0, Relaxed);
        claims.unclaimed.store(u64::from(self.number) << 32 | Chunks::of(len).count as u64, Release);
        Some(Invitation { number: self.number, address: start.expose_provenance() as u64, len })
    }

    /// Has `read` fill the chunks that it can claim of `len` bytes, and waits briefly for the granter's.
    ///
    /// If it fails, the destination may [still be written to](Self::is_being_written_to).
    pub fn pull(
        &mut self,
        claims: &Claims,
        len: usize,
        mut read: impl FnMut(Range<usize>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let chunks = Chunks::of(len);
        let mut own = 0;
        let mut outcome = Ok(());
        while outcome.is_ok() && own < chunks.count && claims.claim(self.number) {
            outcome = read(chunks.get(own));
            own += 1;
        }
        let unclaimed = claims.unclaimed.swap(0, AcqRel) as u32;
        self.claimed = ((chunks.count - own) as u32).saturating_sub(unclaimed);
        outcome?;
        self.await_granter(claims, chunks);
        if claims.written.load(Acquire) == self.claimed.into() { Ok(()) } else { Err(Refusal::ThisTime) }
    }

    fn await_granter(&self, claims: &Claims, chunks: Chunks) {
        let patience = PATIENCE + Duration::from_micros((chunks.chunk_len / SLOW_BYTES_PER_MICROSECOND) as u64);
        let backoff = Backoff::new();
        let mut since = None;
        while self.is_being_written_to(claims) {
            if backoff.is_completed() && since.get_or_insert_with(Instant::now).elapsed() > patience {
                return;
            }
            backoff.snooze();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const LEN: usize = 5 * LONG_CHUNK + 123;

    /// Both sides in one process.
    struct Pair {
        key: AttachKey,
        claims: Claims,
        pid: i32,
    }

    impl Pair {
        fn new() -> Box<Self> {
            let claims = Claims { unclaimed: AtomicU64::new(0), written: AtomicU64::new(0) };
            let pair = Box::new(Self { key: AttachKey::hidden(), claims, pid: std::process::id().cast_signed() });
            assert!(pair.key.show());
            pair
        }
    }

    fn filled(byte: u8) -> Buffer {
        vec![byte; LEN].into_boxed_slice().into()
    }

    #[test]
    fn chunks_cover_a_buffer_once() {
        for len in [1, PAGE, 3 * PAGE + 1, LEN, 65 << 20, (1 << 40) + 1] {
            let chunks = Chunks::of(len);
            let end = (0..chunks.count).try_fold(0, |end, index| {
                let part = chunks.get(index);
                (part.start == end).then_some(part.end)
            });
            assert_eq!(end, Some(len));
        }
    }

    #[test]
    fn the_granter_writes_what_is_left_whenever_it_comes() {
        let (pair, chunks, mut puller) = (Pair::new(), Chunks::of(LEN), Puller::default());
        for reads_before in 1..=chunks.count {
            let destination = filled(0);
            let invitation = puller.invite(&pair.claims, &destination).unwrap();
            let stale = Invitation { number: invitation.number.wrapping_sub(1), ..invitation };
            pair.claims.help(pair.pid, &pair.key, stale, &filled(9));
            let mut read_to = 0;
            let read = |part: Range<usize>| {
                read_to = part.end;
                if part == chunks.get(reads_before - 1) {
                    pair.claims.help(pair.pid, &pair.key, invitation, &filled(7));
                }
                Ok(())
            };
            assert_eq!(puller.pull(&pair.claims, LEN, read), Ok(()));
            pair.claims.help(pair.pid, &pair.key, invitation, &filled(9));
            assert_eq!(read_to, chunks.get(reads_before - 1).end);
            assert!(*destination.into_owned().unwrap() == [vec![0; read_to], vec![7; LEN - read_to]].concat());
        }
    }

    #[test]
    fn a_granter_that_stops_or_fails_fails_the_pull() {
        let (pair, mut puller, destination) = (Pair::new(), Puller::default(), filled(0));
        let invitation = puller.invite(&pair.claims, &destination).unwrap();
        assert!(pair.claims.claim(invitation.number));
        assert_eq!(puller.pull(&pair.claims, LEN, |_| Ok(())), Err(Refusal::ThisTime));
        assert!(puller.is_being_written_to(&pair.claims) && puller.invite(&pair.claims, &destination).is_none());

        pair.claims.written.store(1, Release);
        let unmapped = Invitation { address: 0, ..puller.invite(&pair.claims, &destination).unwrap() };
        pair.claims.help(pair.pid, &pair.key, unmapped, &filled(7));
        assert_eq!(puller.pull(&pair.claims, LEN, |_| Ok(())), Err(Refusal::ThisTime));
        assert!(!puller.is_being_written_to(&pair.claims));
    }

    #[test]
    fn nothing_is_written_to_a_process_that_does_not_show_the_key() {
        let (pair, mut puller, destination) = (Pair::new(), Puller::default(), filled(0));
        let invitation = puller.invite(&pair.claims, &destination).unwrap();
        pair.key.withdraw();
        pair.claims.help(pair.pid, &pair.key, invitation, &filled(7));
        assert!(destination.into_owned().unwrap().iter().all(|byte| *byte == 0));
    }
}
