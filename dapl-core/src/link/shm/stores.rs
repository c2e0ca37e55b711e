//! How a sender stores the parts of a long body in its bounce buffers, and how a pair chooses that.
//!
//! Ordinary stores leave a part in the sender's cache, which is best for a core that shares one with it. Between
//! sockets or chiplets, memory can be much nearer than the other's cache, and streaming stores are better. A virtual
//! machine hides which is so, and may change it at any time. So now and then the sender makes a *trial*: it stores two
//! parts of one body in the two ways. The receiver times its copies of them, and says which way it wants.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::prefetch::{self, LINE};

/// A core fetches few lines at a time for its stores, and more if it is asked for them early.
const WRITE_AHEAD: usize = 2048;
const BODIES_PER_TRIAL: u8 = 64;
/// Streaming costs the sender more, so it wins a trial only if the other part took this much longer to read.
const MARGIN: f32 = 1.3;
/// The wish changes once the other way leads by so many trials.
const LEAD: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    Streaming,
}

impl Stores {
    fn streaming_if(is_streaming: bool) -> Self {
        if is_streaming { Self::Streaming } else { Self::Cached }
    }

    /// Copies to the start of a cache line. It may prefetch the `room` bytes there.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline(never)]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize, room: usize) {
        assert!(to.addr().is_multiple_of(LINE));
        let lines = len - len % LINE;
        // SAFETY: the whole lines and the rest are together the caller's `len` bytes, and `to` begins a line.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Streaming => stream_lines(from, to, lines),
                _ => copy_lines(from, to, lines, room),
            }
            ptr::copy_nonoverlapping(from.add(lines), to.add(lines), len - lines);
        }
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is whole lines.
#[inline(always)]
unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize, room: usize) {
    let last = room.saturating_sub(1);
    for offset in (0..len).step_by(LINE) {
        prefetch::to_write(to.wrapping_add(last.min(offset + WRITE_AHEAD)));
        // SAFETY: the line lies within the first `len` bytes of both.
        unsafe { ptr::copy_nonoverlapping(from.add(offset), to.add(offset), LINE) };
    }
}

/// # Safety
/// As for [`copy_lines`], and `to` begins a line.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let (from, to) = (from.cast::<__m128i>(), to.cast::<__m128i>());
    // SAFETY: each vector lies within both, those at `to` are aligned, and the fence comes before any other access.
    unsafe {
        for index in 0..len / size_of::<__m128i>() {
            _mm_stream_si128(to.add(index), _mm_loadu_si128(from.add(index)));
        }
        _mm_sfence();
    }
}

/// The receiver's wish, in the pair's memory.
#[repr(transparent)]
pub(super) struct Wish(AtomicU64);

impl Wish {
    #[inline(always)]
    pub fn get(&self) -> Stores {
        Stores::streaming_if(self.0.load(Relaxed) != 0)
    }

    pub fn set(&self, stores: Stores) {
        self.0.store((stores == Stores::Streaming).into(), Relaxed);
    }
}

/// The sender's side of the trials.
#[derive(Default)]
pub(super) struct TrialSchedule {
    bodies: u8,
}

impl TrialSchedule {
    /// Counts a body that has left in parts.
    pub fn count_body(&mut self) {
        self.bodies = self.bodies.wrapping_add(1);
    }

    /// How to store part `index` of the present body's `count`, if it is on trial.
    ///
    /// The first and the last part are not, since the receiver has more to do for them than to copy.
    pub fn trial(&self, index: usize, count: usize) -> Option<Stores> {
        let is_due = cfg!(target_arch = "x86_64") && self.bodies % BODIES_PER_TRIAL == BODIES_PER_TRIAL - 1;
        // The two ways take turns to go first.
        let turn = usize::from(self.bodies / BODIES_PER_TRIAL);
        (is_due && count >= 4 && (1..=2).contains(&index)).then(|| Stores::streaming_if((index + turn) % 2 == 1))
    }
}

/// The receiver's side of the trials.
#[derive(Default)]
pub(super) struct Judge {
    /// How the first part of the present trial was stored, and the seconds that it took to copy.
    first: Option<(Stores, f32)>,
    /// From 0, where it wishes for cached stores, to `LEAD`, where it wishes for streaming ones.
    score: u8,
}

impl Judge {
    /// Takes the `time` of a part on trial. Gives the wish, if this trial has made it certain.
    pub fn time(&mut self, stores: Stores, time: Duration) -> Option<Stores> {
        let second = time.as_secs_f32();
        let Some((_, first)) = self.first.take().filter(|(other, _)| *other != stores) else {
            self.first = Some((stores, second));
            return None;
        };
        let (cached, streaming) = if stores == Stores::Streaming { (first, second) } else { (second, first) };
        let before = self.score;
        self.score = if cached > streaming * MARGIN { LEAD.min(before + 1) } else { before.saturating_sub(1) };
        (self.score != before && [0, LEAD].contains(&self.score)).then(|| Stores::streaming_if(self.score == LEAD))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn both_ways_fill_exactly_their_bytes() {
        let source: Vec<u8> = (1..=251).cycle().take(5000).collect();
        for (stores, len) in
            [Stores::Cached, Stores::Streaming].map(|way| [0, 63, 64, 4159].map(|len| (way, len))).concat()
        {
            let mut memory = vec![0u8; len + 2 * LINE];
            let start = memory.as_ptr().align_offset(LINE);
            // SAFETY: both vectors have `len` bytes at these places.
            unsafe { stores.copy(source[1..].as_ptr(), memory[start..].as_mut_ptr(), len, len) };
            assert_eq!(memory, [&vec![0; start], &source[1..=len], &vec![0; 2 * LINE - start]].concat());
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_wish_follows_the_cores_as_they_move_and_ignores_a_stray_time() {
        let (wish, mut schedule, mut judge) = (Wish(0.into()), TrialSchedule::default(), Judge::default());
        // Sends the bodies for so many trials, whose parts take these nanoseconds to read.
        let mut wish_after = |trials: usize, cached: u64, streaming: u64| {
            for _ in 0..trials * usize::from(BODIES_PER_TRIAL) {
                for stores in (0..8).filter_map(|index| schedule.trial(index, 8)) {
                    let time = Duration::from_nanos(if stores == Stores::Cached { cached } else { streaming });
                    judge.time(stores, time).inspect(|&stores| wish.set(stores));
                }
                schedule.count_body();
            }
            wish.get()
        };
        assert_eq!(wish_after(10, 1200, 1000), Stores::Cached, "near cores");
        assert_eq!(wish_after(1, 4_000_000, 1000), Stores::Cached, "the receiver was preempted");
        assert_eq!(wish_after(3, 2500, 1000), Stores::Streaming, "distant cores");
        assert_eq!(wish_after(1, 2500, 4_000_000), Stores::Streaming);
        assert_eq!(wish_after(3, 600, 1000), Stores::Cached);
    }
}
