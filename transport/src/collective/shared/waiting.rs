//! Waiting for another member of the host: spinning or yielding, then sleeping, and noticing if it will never come.

use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use dapl_core::engine::relax;

use super::board::Board;
use crate::collective::patience::Next;
use crate::collective::roster::Verdict;

/// The looks at a word between two thoughts of doing something else: some microseconds' worth, or a few yields.
const LOOKS: usize = 256;
const CROWDED_LOOKS: usize = 8;
/// Other processes may crowd a member's core even if its group does not, so it `relax`es after so many looks.
const LOOKS_PER_RELAX: usize = 4;

/// The group has failed, and knows why.
pub(crate) struct Stopped;

/// What a session needs from outside the segment, and only once a wait is long. Members are places on the host.
pub(crate) trait Vigil {
    fn next(&mut self, since: &mut Option<Instant>) -> Next;

    /// Why the group has failed, if it has. `posted` is what the segment says.
    fn verdict(&mut self, posted: Option<Verdict>) -> Option<Verdict>;

    /// Fails the group if `member` is dead, unless it is then `excused`.
    fn check_on(&mut self, member: usize, excused: &dyn Fn() -> bool);

    fn time_out(&mut self);

    fn blame_for_mismatch(&mut self, member: usize, cause: &str);
}

/// Waits until a word that `member` writes has reached `least`, and returns it.
#[inline(never)]
pub(super) fn wait(
    board: &Board,
    vigil: &mut dyn Vigil,
    member: usize,
    word: &AtomicU64,
    least: u64,
) -> Result<u64, Stopped> {
    let look = || Some(word.load(Acquire)).filter(|value| *value >= least);
    let (crowded, mut since) = (board.geometry.crowded, None);
    loop {
        for looks in 1..=if crowded { CROWDED_LOOKS } else { LOOKS } {
            if crowded {
                thread::yield_now();
            } else if looks % LOOKS_PER_RELAX == 0 {
                relax(looks == LOOKS_PER_RELAX && since.is_none());
            } else {
                spin_loop();
            }
            if let Some(value) = look() {
                return Ok(value);
            }
        }
        loop {
            match vigil.next(&mut since) {
                Next::Poll => break,
                Next::Glance if crowded => thread::yield_now(),
                Next::Glance => {}
                Next::Sleep(limit) => sleep(board, vigil, member, limit, &|| look().is_some())?,
                Next::GiveUp => {
                    vigil.time_out();
                    return check_verdict(board, vigil).and(Err(Stopped));
                }
            }
            if let Some(value) = look() {
                return Ok(value);
            }
        }
    }
}

fn sleep(
    board: &Board,
    vigil: &mut dyn Vigil,
    member: usize,
    limit: Duration,
    arrived: &dyn Fn() -> bool,
) -> Result<(), Stopped> {
    board.status(member).chime.0.sleep(limit, arrived);
    if !arrived() {
        // It may have left after doing its part, or because of another's death.
        vigil.check_on(member, &|| arrived() || board.verdict().load(Acquire) != 0);
    }
    if arrived() { Ok(()) } else { check_verdict(board, vigil) }
}

/// Shares what is known of a failure, either way.
pub(super) fn check_verdict(board: &Board, vigil: &mut dyn Vigil) -> Result<(), Stopped> {
    let Some(verdict) = vigil.verdict(Verdict::decode(board.verdict().load(Acquire))) else { return Ok(()) };
    // The first verdict stands.
    let _ = board.verdict().compare_exchange(0, verdict.encode(), Release, Relaxed);
    (0..board.geometry.members).for_each(|member| board.status(member).chime.0.wake());
    Err(Stopped)
}
