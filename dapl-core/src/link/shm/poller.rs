//! Decides which rings a pass looks at.
//!
//! A quiet ring is *parked*: it is not polled, and its sender rings this process's doorbell instead. A sender uses no
//! fence, so it can miss a parking that coincides with its message. Parked rings are therefore looked at again shortly
//! afterwards, and now and then.

#![deny(unsafe_code)]

use std::time::Duration;

use slotmap::Key;

use super::doorbell::Doorbell;
use super::pipe::ShmPipe;
use super::pools::{BouncePools, PoolId};
use super::receiver::RingReceiver;
use crate::link::Resources;
use crate::types::EpId;

/// Parked rings fall in groups, one for each bit of the doorbell.
const GROUPS: usize = u64::BITS as usize;
/// So few rings cost less to poll than their senders would pay for the doorbell.
const ALWAYS_POLLED: usize = 4;
/// A ring that stays quiet for a whole period is parked.
const SWEEP_PERIOD: Duration = Duration::from_millis(20);
/// How long after parking a ring, and how often from then on, all parked rings are looked at.
const FIRST_RECHECK: Duration = Duration::from_millis(1);
const RECHECK_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct RingPoller {
    polled: Vec<RingReceiver>,
    /// By group. Empty until there is a ring.
    parked: Vec<Vec<RingReceiver>>,
    /// How many of those have private doorbells.
    parked_on_sockets: usize,
    /// Ended connections whose peers may still be copying from the bounce buffers.
    lingering: Vec<ShmPipe>,
    next_sweep: Duration,
    next_recheck: Option<Duration>,
}

fn group(ep: EpId) -> usize {
    ep.data().as_ffi() as usize % GROUPS
}

impl RingPoller {
    /// Starts to poll a new connection, whose messages carry `context`.
    pub fn add(&mut self, pipe: &ShmPipe, ep: EpId, context: u64) {
        self.polled.push(RingReceiver::new(pipe, ep, context));
        // Room is made now, so that a wait for a message allocates nothing when it first sleeps.
        self.parked.resize_with(GROUPS, Vec::new);
        self.parked[group(ep)].reserve_exact(1);
    }

    /// Forgets a connection that has ended.
    pub fn remove(&mut self, ep: EpId, mut pipe: ShmPipe, resources: &mut Resources) {
        // A bit set by its peer, whose wake-up goes nowhere, would silence the rest of the group.
        pipe.inbound.on_arrival().set(0);
        pipe.ask_for_room(0);
        self.polled.retain(|ring| ring.ep != ep);
        if let Some(rings) = self.parked.get_mut(group(ep)) {
            for ring in rings.extract_if(.., |ring| ring.ep == ep) {
                self.parked_on_sockets -= usize::from(ring.has_private_doorbell);
            }
        }
        if resources.bounce.as_mut().is_some_and(|pools| !pipe.try_retire(pools)) {
            pipe.hang_up(&mut resources.net);
            self.lingering.push(pipe);
        }
    }

    pub fn get_mut(&mut self, ep: EpId) -> Option<&mut RingReceiver> {
        let parked = self.parked.get_mut(group(ep)).into_iter().flatten();
        self.polled.iter_mut().chain(parked).find(|ring| ring.ep == ep)
    }

    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// How many parked rings show their arrivals only on their sockets.
    #[inline(always)]
    pub fn parked_on_sockets(&self) -> usize {
        self.parked_on_sockets
    }

    /// A pipe's socket has been read. If that stands in for the doorbell, polls its ring again.
    pub fn answer_socket(&mut self, pipe: &ShmPipe, pools: &mut BouncePools) {
        if pipe.pool != PoolId::Common {
            self.answer(pools.get(pipe.pool).doorbell());
        }
    }

    /// Polls again the parked rings whose senders have rung.
    #[inline]
    pub fn answer(&mut self, doorbell: &Doorbell) {
        if doorbell.has_rung() {
            self.unpark(doorbell.take());
        }
    }

    /// The position of the first polled ring, from `start` on, that has an arrival.
    #[inline(always)]
    pub fn next_with_arrivals(&mut self, start: usize) -> Option<usize> {
        let mut position = start;
        while !self.polled.get_mut(position)?.look() {
            position += 1;
        }
        Some(position)
    }

    #[inline(always)]
    pub fn polled(&mut self) -> &mut [RingReceiver] {
        &mut self.polled
    }

    /// Parks quiet rings, looks at parked ones, and drops lingering pipes, as each falls due.
    pub fn maintain(&mut self, now: Duration, pools: &mut BouncePools) {
        if self.next_recheck.is_some_and(|time| time <= now) {
            self.unpark(u64::MAX);
            let any_parked = self.parked.iter().any(|rings| !rings.is_empty());
            self.next_recheck = any_parked.then_some(now + RECHECK_PERIOD);
        }
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP_PERIOD;
            if self.polled.len() > ALWAYS_POLLED {
                self.park(now, |ring| !ring.take_was_active());
            }
            self.lingering.retain_mut(|pipe| !pipe.try_retire(pools));
        }
    }

    /// When a sleeper must wake to call [`maintain`](Self::maintain).
    pub fn deadline(&self) -> Option<Duration> {
        let sweep = (!self.lingering.is_empty()).then_some(self.next_sweep);
        [self.next_recheck, sweep].into_iter().flatten().min()
    }

    /// Has senders wake this process through its sockets. False if something has arrived already.
    pub fn arm(&mut self, now: Duration, doorbell: &Doorbell) -> bool {
        doorbell.set_asleep(true);
        self.park(now, |_| true);
        self.unpark(doorbell.take());
        !self.is_polling()
    }

    /// Has the peer of a pipe with a backlog wake this process when it makes room.
    pub fn arm_for_room(&mut self, now: Duration, ep: EpId, pipe: &ShmPipe) {
        if pipe.ask_for_room(1 << group(ep)) {
            self.next_recheck = Some(now + FIRST_RECHECK);
        }
    }

    /// This process polls again, so the doorbell is enough.
    pub fn disarm(&mut self, doorbell: &Doorbell) {
        doorbell.set_asleep(false);
    }

    /// Parks the polled rings that are quiet and have no arrivals.
    fn park(&mut self, now: Duration, is_quiet: fn(&mut RingReceiver) -> bool) {
        let is_parked = |ring: &mut RingReceiver| {
            if !is_quiet(ring) {
                return false;
            }
            ring.ask_for_arrivals(1 << group(ring.ep));
            let has_arrivals = ring.has_arrivals();
            if has_arrivals {
                ring.ask_for_arrivals(0);
            }
            !has_arrivals
        };
        for ring in self.polled.extract_if(.., is_parked) {
            self.parked_on_sockets += usize::from(ring.has_private_doorbell);
            self.parked[group(ring.ep)].push(ring);
            self.next_recheck = Some(now + FIRST_RECHECK);
        }
    }

    /// Polls again those parked rings of `groups` that have arrivals.
    #[cold]
    #[inline(never)]
    fn unpark(&mut self, groups: u64) {
        for (_, rings) in self.parked.iter_mut().enumerate().filter(|(group, _)| groups >> group & 1 != 0) {
            for ring in rings.extract_if(.., |ring| ring.has_arrivals()) {
                ring.ask_for_arrivals(0);
                self.parked_on_sockets -= usize::from(ring.has_private_doorbell);
                self.polled.push(ring);
            }
        }
    }
}
