//! A rank that waits inside MPI answers a request sooner than the kernel copies from its memory. So while it waits it
//! *attends* to the windows that its neighbours use, and they send it requests. Otherwise they help themselves.
//!
//! A neighbour *visits* for as long as it needs to post its request, and the rank answers every visitor before it
//! returns to the program. So no request is left waiting for a rank that computes.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::exposure::Exposure;
use super::locked;
use crate::mpi::job::Job;

const GIVEN: u32 = 1;
/// A neighbour has helped itself since attention was last withdrawn.
const WANTED: u32 = 2;
const VISITOR: u32 = 4;

/// The most requests that a visitor may leave unanswered.
pub const MOST_LEFT_BEHIND: u32 = 32;
/// A visitor that takes longer has lost its core, or died. The helper thread serves it.
const LONGEST_VISIT: Duration = Duration::from_millis(1);
/// A rank watches its mailboxes until so many looks have found nothing, which takes a microsecond or two.
const VAIN_LOOKS: usize = 64;
/// After this long it looks at its own wait again.
const LONGEST_WATCH: Duration = Duration::from_micros(20);
/// How many windows one offer looks at.
const WINDOWS_PER_OFFER: usize = 16;
/// A rank that has been off its core for so long has kept its visitors waiting, and attends to nobody for a while.
const TOO_LONG_OFF_CORE: Duration = Duration::from_micros(500);
const PENALTY: u32 = 32;
const MAX_PENALTY: Duration = Duration::from_secs(1);

/// The word in a member's [`Control`](super::control::Control).
#[repr(transparent)]
pub struct Attention(AtomicU32);

pub struct Visit<'a> {
    attention: &'a Attention,
    /// Whether there was no other when it began.
    is_first: bool,
}

/// A visit that may use the member's mailbox. No two of them overlap.
pub struct SoleVisit<'a>(&'a Attention);

impl Attention {
    /// `None` if the member does not attend to this window, which it will when it next waits.
    #[inline(always)]
    pub fn visit(&self) -> Option<Visit<'_>> {
        let word = self.0.load(Relaxed);
        if word & GIVEN == 0 {
            if word & WANTED == 0 {
                self.0.fetch_or(WANTED, Relaxed);
            }
            return None;
        }
        let word = self.0.fetch_add(VISITOR, AcqRel);
        Some(Visit { attention: self, is_first: word < VISITOR }).filter(|_| word & GIVEN != 0)
    }
}

impl Visit<'_> {
    #[inline(always)]
    pub fn as_sole(&self) -> Option<SoleVisit<'_>> {
        self.is_first.then_some(SoleVisit(self.attention))
    }
}

impl SoleVisit<'_> {
    /// Whether the member still attends.
    #[inline(always)]
    pub fn is_welcome(&self) -> bool {
        self.0.0.load(Relaxed) & GIVEN != 0
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.attention.0.fetch_sub(VISITOR, Release);
    }
}

struct Attendant {
    /// The windows in which neighbours have the choice.
    windows: Vec<Arc<Exposure>>,
    next: usize,
    attended: Vec<Arc<Exposure>>,
    /// A time, and how long this thread had run by then.
    sample: Option<(Instant, Duration)>,
    off_until: Option<Instant>,
}

static ATTENDANT: Mutex<Attendant> =
    Mutex::new(Attendant { windows: Vec::new(), next: 0, attended: Vec::new(), sample: None, off_until: None });
static IS_GIVEN: AtomicBool = AtomicBool::new(false);

fn word(exposure: &Exposure) -> &AtomicU32 {
    &exposure.control().attention.0.0
}

pub(super) fn add(exposure: &Arc<Exposure>) {
    locked(&ATTENDANT).windows.push(Arc::clone(exposure));
}

pub(super) fn remove(exposure: &Arc<Exposure>) {
    locked(&ATTENDANT).windows.retain(|other| !Arc::ptr_eq(other, exposure));
}

#[inline(always)]
pub fn is_given() -> bool {
    IS_GIVEN.load(Relaxed)
}

/// For the hook of a long wait, which must [`withdraw`] when it ends. True if the wait must stay awake.
pub fn offer() -> bool {
    let Ok(mut attendant) = ATTENDANT.try_lock() else { return is_given() };
    if attendant.windows.is_empty() {
        return false;
    }
    let now = Instant::now();
    attendant.check_core(now);
    if attendant.off_until.is_some_and(|time| now < time) {
        attendant.attended.iter().for_each(|exposure| _ = word(exposure).fetch_and(!GIVEN, AcqRel));
    } else {
        attendant.attend_where_wanted();
    }
    is_given()
}

/// For the hook of a wait that attends. Runs commands while they keep coming, and until a message or a request does.
pub fn run_commands(job: &Job) {
    let Ok(attendant) = ATTENDANT.try_lock() else { return };
    let (start, mut looks) = (Instant::now(), 0);
    while looks < VAIN_LOOKS && !attendant.attended.is_empty() {
        looks += attendant.attended.len();
        if attendant.attended.iter().filter(|exposure| exposure.run_command()).count() > 0 {
            looks = 0;
            if start.elapsed() > LONGEST_WATCH || job.domain.progress() {
                return;
            }
        } else if looks.is_multiple_of(4) && job.domain.progress() {
            return;
        }
        spin_loop();
    }
}

/// Answers the last visitors, if this rank attends to any window. The domain is not locked.
#[inline(always)]
pub fn withdraw(job: &Job) {
    if is_given() {
        see_visitors_off(job);
    }
}

#[cold]
fn see_visitors_off(job: &Job) {
    let mut attendant = locked(&ATTENDANT);
    IS_GIVEN.store(false, Relaxed);
    attendant.sample = None;
    attendant.attended.iter().for_each(|exposure| _ = word(exposure).fetch_and(!(GIVEN | WANTED), AcqRel));
    let start = Instant::now();
    for exposure in attendant.attended.drain(..) {
        while word(&exposure).load(Acquire) >= VISITOR && start.elapsed() < LONGEST_VISIT {
            job.domain.progress();
        }
    }
    // A pass may take just one request from each peer.
    (0..=MOST_LEFT_BEHIND).take_while(|_| job.domain.progress()).for_each(drop);
}

impl Attendant {
    fn attend_where_wanted(&mut self) {
        for _ in 0..self.windows.len().min(WINDOWS_PER_OFFER) {
            self.next = (self.next + 1) % self.windows.len();
            let exposure = &self.windows[self.next];
            if word(exposure).load(Relaxed) & (GIVEN | WANTED) == WANTED {
                word(exposure).fetch_or(GIVEN, Release);
                IS_GIVEN.store(true, Relaxed);
                if !self.attended.iter().any(|other| Arc::ptr_eq(other, exposure)) {
                    self.attended.push(Arc::clone(exposure));
                }
            }
        }
    }

    /// Notices if other threads take turns with this one on its core.
    fn check_core(&mut self, now: Instant) {
        if self.attended.is_empty() || self.sample.is_some_and(|(then, _)| now - then < TOO_LONG_OFF_CORE) {
            return;
        }
        let run_time = run_time();
        if let Some((then, earlier)) = self.sample.replace((now, run_time))
            && let off_core = (now - then).saturating_sub(run_time.saturating_sub(earlier))
            && off_core > TOO_LONG_OFF_CORE
        {
            self.off_until = Some(now + MAX_PENALTY.min(off_core * PENALTY));
        }
    }
}

/// How long this thread has run.
fn run_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
