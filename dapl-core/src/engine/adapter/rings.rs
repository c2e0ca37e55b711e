//! Which shm rings a pass looks at.
//!
//! A quiet ring is *parked*: it is not polled, and its sender sets a bit in this process's bell instead. A sender
//! uses no fence, so it can miss a parking that coincides with its message; parked rings are therefore looked at
//! again shortly afterwards, and now and then.

use std::time::Duration;

use slotmap::Key;

use super::endpoint::Endpoint;
use super::{Adapter, EpId};
use crate::engine::Handler;
use crate::link::Resources;
use crate::link::shm::{Lookout, ShmPipe};

const GROUPS: usize = u64::BITS as usize;
/// So few rings cost less to poll than to summon.
const ALWAYS_POLLED: usize = 4;
/// A ring that stays quiet for a whole period is parked.
const SWEEP_PERIOD: Duration = Duration::from_millis(20);
const SHORTLY: Duration = Duration::from_millis(1);
const NOW_AND_THEN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Rings {
    polled: Vec<Polled>,
    /// By bell bit. Empty until a ring is first parked.
    parked: Vec<Vec<EpId>>,
    /// Ended connections whose peers may still be copying from the pool.
    lingering: Vec<ShmPipe>,
    next_sweep: Duration,
    next_review: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Polled {
    ep: EpId,
    lookout: Lookout,
    pace: Pace,
}

/// Looking at the cell after a lone message can cost as much as the message did, so it waits until the caller has
/// that message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    /// The last look found nothing: take one frame.
    Single,
    /// One frame was just taken: sit this pass out.
    Resting,
    /// Take all there is.
    Streaming,
}

impl Polled {
    fn new(ep: EpId, pipe: &ShmPipe) -> Self {
        Self { ep, lookout: pipe.lookout(), pace: Pace::Streaming }
    }
}

fn group(ep: EpId) -> usize {
    ep.data().as_ffi() as usize % GROUPS
}

#[inline(always)]
pub(super) fn pipe(endpoint: Option<&mut Endpoint>) -> Option<&mut ShmPipe> {
    endpoint?.connection()?.pair.shm()
}

impl Rings {
    #[inline]
    pub fn any_polled(&self) -> bool {
        !self.polled.is_empty()
    }

    pub fn add(&mut self, ep: EpId, pipe: &ShmPipe) {
        self.polled.push(Polled::new(ep, pipe));
    }

    pub fn remove(&mut self, ep: EpId, mut pipe: ShmPipe, resources: &mut Resources) {
        // A bit set by its peer, whose wake-up goes nowhere, would silence the rest of the group.
        pipe.summon_on_arrival(0);
        pipe.summon_on_room(0);
        self.polled.retain(|ring| ring.ep != ep);
        if let Some(list) = self.parked.get_mut(group(ep)) {
            list.retain(|listed| *listed != ep);
        }
        if resources.pool.as_mut().is_some_and(|pool| !pipe.is_spent(pool)) {
            pipe.hang_up(&mut resources.net);
            self.lingering.push(pipe);
        }
    }

    /// When a sleeper must wake to call [`Adapter::tend_rings`].
    pub fn deadline(&self) -> Option<Duration> {
        self.next_review.into_iter().chain((!self.lingering.is_empty()).then_some(self.next_sweep)).min()
    }

    fn review_shortly(&mut self, now: Duration) {
        self.next_review = Some(now + SHORTLY);
    }
}

impl Adapter {
    #[inline(always)]
    pub(super) fn poll_rings(&mut self, handler: &mut impl Handler) -> bool {
        self.answer_summons();
        let (mut index, mut worked) = (0, false);
        while let Some(ring) = self.rings.polled.get_mut(index) {
            match ring.pace {
                Pace::Resting => ring.pace = Pace::Streaming,
                // SAFETY: a ring leaves the list before its pipe is dropped.
                _ if unsafe { ring.lookout.sees_arrival() } => worked |= self.take_arrivals(index, handler),
                _ => ring.pace = Pace::Single,
            }
            index += 1;
        }
        worked
    }

    #[inline(never)]
    fn take_arrivals(&mut self, index: usize, handler: &mut impl Handler) -> bool {
        let Polled { ep, mut lookout, pace } = self.rings.polled[index];
        let greedy = pace == Pace::Streaming;
        let worked = self.serve(
            ep,
            #[inline(always)]
            |pair, resources| {
                let worked = pair.receive_cells(resources, handler, greedy);
                lookout = pair.shm().map_or(lookout, |pipe| pipe.lookout());
                worked
            },
        );
        if let Some(ring) = self.rings.polled.get_mut(index).filter(|ring| ring.ep == ep) {
            lookout.prefetch();
            *ring = Polled { ep, lookout, pace: if greedy { Pace::Streaming } else { Pace::Resting } };
        }
        worked
    }

    #[inline(always)]
    fn answer_summons(&mut self) {
        let groups = self.resources.pool.as_ref().map_or(0, |pool| pool.take_summons());
        if groups != 0 {
            self.review(groups);
        }
    }

    /// Polls again those parked rings of `groups` that have arrivals.
    #[cold]
    fn review(&mut self, groups: u64) {
        let Rings { polled, parked, .. } = &mut self.rings;
        for (_, list) in parked.iter_mut().enumerate().filter(|(group, _)| groups >> group & 1 != 0) {
            list.retain(|&ep| {
                let Some(pipe) = pipe(self.endpoints.get_mut(ep)).filter(|pipe| pipe.has_arrivals()) else {
                    return true;
                };
                pipe.summon_on_arrival(0);
                polled.push(Polled::new(ep, pipe));
                false
            });
        }
    }

    /// Parks the polled rings that have no arrivals and are `quiet`.
    fn park(&mut self, now: Duration, quiet: fn(&mut ShmPipe) -> bool) {
        let Rings { polled, parked, .. } = &mut self.rings;
        let before = polled.len();
        polled.retain(|&Polled { ep, .. }| {
            let Some(pipe) = pipe(self.endpoints.get_mut(ep)) else { return false };
            if !quiet(pipe) {
                return true;
            }
            pipe.summon_on_arrival(1 << group(ep));
            if pipe.has_arrivals() {
                pipe.summon_on_arrival(0);
                return true;
            }
            parked.resize_with(GROUPS, Vec::new);
            parked[group(ep)].push(ep);
            false
        });
        if polled.len() < before {
            self.rings.review_shortly(now);
        }
    }

    /// Lets `edit` change each cell that a shm peer has yet to read, and the counters of its ring.
    #[cfg(feature = "sim")]
    pub fn tamper_with_rings(&mut self, mut edit: impl FnMut(&[std::sync::atomic::AtomicU64])) {
        let pipes = self.endpoints.values_mut().filter_map(|endpoint| pipe(Some(endpoint)));
        pipes.for_each(|pipe| pipe.unread_words().for_each(&mut edit));
    }

    pub(super) fn tend_rings(&mut self, now: Duration) {
        if self.rings.next_review.is_some_and(|time| time <= now) {
            self.review(u64::MAX);
            self.rings.next_review =
                self.rings.parked.iter().any(|list| !list.is_empty()).then_some(now + NOW_AND_THEN);
        }
        if self.rings.next_sweep <= now {
            self.rings.next_sweep = now + SWEEP_PERIOD;
            if self.rings.polled.len() > ALWAYS_POLLED {
                self.park(now, |pipe| !std::mem::take(&mut pipe.heard));
            }
            if let Some(pool) = &mut self.resources.pool {
                self.rings.lingering.retain_mut(|pipe| !pipe.is_spent(pool));
            }
        }
    }

    /// Has peers wake this process through its sockets, for arrivals and for room to send. False if some have come.
    pub(super) fn arm_rings(&mut self, now: Duration) -> bool {
        let Some(pool) = &self.resources.pool else { return true };
        pool.set_asleep(true);
        self.park(now, |_| true);
        if self.ask_for_room(true) {
            self.rings.review_shortly(now);
        }
        self.answer_summons();
        !self.rings.any_polled()
    }

    pub(super) fn disarm_rings(&mut self) {
        if let Some(pool) = &self.resources.pool {
            pool.set_asleep(false);
            self.ask_for_room(false);
        }
    }

    /// True if that changed anything.
    fn ask_for_room(&mut self, ask: bool) -> bool {
        self.backlogged.iter().fold(false, |changed, &ep| {
            changed
                | pipe(self.endpoints.get_mut(ep)).is_some_and(|pipe| pipe.summon_on_room(u64::from(ask) << group(ep)))
        })
    }
}
