//! A device's queue pairs, from the room that they need until they are drained and destroyed.

use std::mem;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rdma_mummy_sys::*;

use super::Device;
use super::memory::Zone;
use super::object::{Object, Parent, check, zeroed};
use super::send_queue::SendQueue;
use super::slots::{SLOT, Slots};
use crate::types::{EpId, Error};

const FIRST_SEND_SLOTS: usize = 16;
/// A shared receive queue takes at most this share of what is left of the completion queue, so other zones find room.
const ZONE_SHARE: usize = 16;
/// How long a card has to say that a stopped queue pair is drained. It takes microseconds.
const DRAIN_LIMIT: Duration = Duration::from_millis(250);

/// What the device knows of a queue pair, whether reliable or not.
pub(super) struct Pair {
    pub qp: Arc<Object<ibv_qp>>,
    pub ep: EpId,
    /// The index of its [`ZoneQueues`].
    pub zone: usize,
    pub sends: SendQueue,
    /// The entries of the completion queue that are kept for its sends.
    reserved_completions: usize,
    /// The index of its receive queue, if that is its own.
    own_receives: Option<usize>,
    /// Whether it may still take receives from a shared queue, or complete those that it has taken.
    pub may_receive: bool,
    pub was_connected: bool,
}

/// What the queue pairs of one zone share.
pub(super) struct ZoneQueues {
    zone: Arc<Zone>,
    /// The index of its shared receive queue, if the card has those.
    receives: Option<usize>,
    pub sends: Slots,
    max_send_slots: usize,
    /// Whether a send slot has come back since [`Device::relieve_stuck_senders`].
    is_moving: bool,
    pairs: usize,
}

/// What a new queue pair is to be made with.
pub(super) struct Place {
    index: usize,
    reserved_completions: usize,
    pub zone: Arc<Zone>,
    /// All but the type and the capacities of the send queue.
    pub attributes: ibv_qp_init_attr,
    pub parents: Vec<Parent>,
}

/// A queue pair's owner holds this. Dropping it stops the queue pair, and leaves it to [`Device::destroy_dropped`].
pub(super) struct PairHandle {
    pub index: usize,
    pub qp: Arc<Object<ibv_qp>>,
    dropped: mpsc::Sender<usize>,
}

impl ZoneQueues {
    #[inline]
    pub fn give_back(&mut self, slot: u16) {
        self.sends.free.push(slot);
        self.is_moving = true;
    }
}

impl Device {
    /// Makes room in `zone` for a queue pair that keeps so many entries of the completion queue for its sends.
    pub(super) fn find_place(&mut self, zone: u32, reserved_completions: usize) -> Result<Place, Error> {
        self.destroy_dropped();
        self.check_working()?;
        let index = match self.zones.iter().find(|(_, queues)| queues.zone.number == zone) {
            Some((index, _)) => index,
            None => self.add_zone(zone)?,
        };
        let ZoneQueues { zone, receives, .. } = &self.zones[index];
        let shared = receives.and_then(|index| self.receives.shared(index));
        let own_receives = if shared.is_some() { 0 } else { self.budget.max_receives };
        if self.spare_completions() < reserved_completions + own_receives {
            return Err(Error::QueueFull("RDMA device's completion queue"));
        }
        let completions = &self.completions.queue;
        let cap = ibv_qp_cap { max_recv_wr: own_receives as u32, max_recv_sge: shared.is_none().into(), ..zeroed() };
        let mut attributes =
            ibv_qp_init_attr { send_cq: completions.raw(), recv_cq: completions.raw(), cap, ..zeroed() };
        let mut parents: Vec<Parent> = vec![zone.clone(), completions.clone()];
        if let Some(shared) = shared {
            attributes.srq = shared.raw();
            parents.push(shared.clone());
        }
        Ok(Place { index, reserved_completions, zone: Arc::clone(zone), attributes, parents })
    }

    /// Takes in a new queue pair, which is past the reset state, and has its completions go to `ep`.
    pub(super) fn adopt(
        &mut self,
        place: &Place,
        qp: Arc<Object<ibv_qp>>,
        ep: EpId,
        sends: SendQueue,
    ) -> Result<PairHandle, Error> {
        let &Place { index: zone, reserved_completions, .. } = place;
        let shared = self.zones[zone].receives;
        let own_receives = shared.is_none().then(|| self.receives.add_own(&qp));
        let pair = Pair {
            qp: Arc::clone(&qp),
            ep,
            zone,
            sends,
            reserved_completions,
            own_receives,
            may_receive: false,
            was_connected: false,
        };
        let index = self.pairs.insert(pair);
        self.by_number.insert(qp.field(|qp| qp.qp_num), index);
        self.reserved_completions += reserved_completions;
        self.zones[zone].pairs += 1;
        let handle = PairHandle { index, qp, dropped: self.dropped.0.clone() };

        if let Some(own) = own_receives {
            self.add_receives(own, &place.zone, self.budget.max_receives)?;
        }
        if let Some(shared) = shared {
            let wanted = self.budget.receives_for(self.zones[zone].pairs);
            let added = (wanted - self.receives.depth(shared).min(wanted)).min(self.spare_completions() / ZONE_SHARE);
            if added > 0
                && let Err(error) = self.add_receives(shared, &place.zone, added)
            {
                tracing::debug!("the receive queue stays as it is: {error}");
            }
        }
        Ok(handle)
    }

    fn spare_completions(&self) -> usize {
        let Self { budget, receives, reserved_completions, .. } = self;
        budget.completions.saturating_sub(budget.shared_sends + receives.count() + reserved_completions)
    }

    fn add_receives(&mut self, queue: usize, zone: &Zone, count: usize) -> Result<(), Error> {
        self.memory.cache.with_room(count * SLOT, |_| self.receives.grow(queue, zone, count))
    }

    /// The queues of a zone that no queue pair uses last until another zone needs some, so that reconnecting is cheap.
    fn add_zone(&mut self, number: u32) -> Result<usize, Error> {
        self.zones.retain(|_, queues| {
            if let (0, Some(shared)) = (queues.pairs, queues.receives) {
                self.receives.remove(shared);
            }
            queues.pairs > 0
        });
        let zone = self.zone(number)?;
        let max_send_slots = self.budget.max_send_slots;
        let (mut sends, count) = (Slots::default(), FIRST_SEND_SLOTS.min(max_send_slots));
        self.memory.cache.with_room(count * SLOT, |_| sends.grow(&zone, count))?;
        let mut receives = None;
        if self.budget.has_srq {
            let count = self.budget.receives_for(0).min(self.spare_completions() / ZONE_SHARE);
            if count == 0 {
                return Err(Error::QueueFull("RDMA device's completion queue"));
            }
            let shared = self.receives.add_shared(&zone, self.budget.max_receives)?;
            self.add_receives(shared, &zone, count).inspect_err(|_| self.receives.remove(shared))?;
            receives = Some(shared);
        }
        Ok(self.zones.insert(ZoneQueues { zone, receives, sends, max_send_slots, is_moving: true, pairs: 0 }))
    }

    /// The zone has no free send slot. Takes back those whose sends have completed, or else makes more.
    #[cold]
    pub(super) fn find_send_slots(&mut self, zone: usize) {
        while self.poll() {}
        let ZoneQueues { zone, sends, max_send_slots, .. } = &mut self.zones[zone];
        let count = sends.len().min(max_send_slots.saturating_sub(sends.len()));
        if sends.free.is_empty()
            && count > 0
            && let Err(error) = self.memory.cache.with_room(count * SLOT, |_| sends.grow(zone, count))
        {
            tracing::debug!("the send slots stay as they are: {error}");
            *max_send_slots = sends.len();
        }
    }

    /// Allows more send slots to each zone that has had none back since the last call: stopped peers hold them all.
    pub fn relieve_stuck_senders(&mut self) {
        for (_, queues) in &mut self.zones {
            if !mem::take(&mut queues.is_moving) && queues.sends.free.is_empty() {
                queues.max_send_slots = queues.max_send_slots.max(2 * queues.sends.len());
            }
        }
    }

    /// Destroys the queue pairs that were dropped, or resets them until the port is up. Afterwards they touch no memory.
    pub fn destroy_dropped(&mut self) {
        while let Ok(index) = self.dropped.1.try_recv() {
            self.drain(index);
            self.abandon_sends(index);
            let Pair { qp, zone, reserved_completions, own_receives, was_connected, .. } = self.pairs.remove(index);
            let number = qp.field(|qp| qp.qp_num);
            self.by_number.remove(&number);
            self.reserved_completions -= reserved_completions;
            self.zones[zone].pairs -= 1;
            self.destroy(qp, was_connected);
            if let Some(own) = own_receives {
                self.receives.remove(own);
            }
            // Soft-RoCE leaves the last completions in the queue, for the next queue pair of that number to find.
            while self.poll() {}
            self.discard_completions(number);
        }
    }

    /// On Soft-RoCE a destruction waits for the unsent packets, which takes 3 s while the port is down, and would hold up
    /// the failover. A queue pair that is reset touches no memory either. None connects meanwhile, so they do not pile up.
    fn destroy(&mut self, qp: Arc<Object<ibv_qp>>, was_connected: bool) {
        let would_block = was_connected && self.is_port_down;
        if would_block && modify(&qp, state(ibv_qp_state::IBV_QPS_RESET), ibv_qp_attr_mask(0)).is_ok() {
            self.awaiting_port.push(qp);
        }
    }

    /// Polls a stopped queue pair's last receives. Destroying it would discard them, and their slots would be lost.
    fn drain(&mut self, index: usize) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        while self.pairs[index].may_receive && self.events.may_raise_last_wqe() && self.failure.is_none() {
            let time_left = deadline.saturating_duration_since(Instant::now());
            self.events.wait(time_left);
            self.read_events();
            if time_left.is_zero() {
                self.events.missed_last_wqe();
                break;
            }
        }
        while self.poll() {}
    }
}

impl PairHandle {
    #[inline]
    pub fn number(&self) -> u32 {
        self.qp.field(|qp| qp.qp_num)
    }
}

impl Drop for PairHandle {
    fn drop(&mut self) {
        // It fails only on a dead device, which has stopped already.
        let _ = modify(&self.qp, state(ibv_qp_state::IBV_QPS_ERR), ibv_qp_attr_mask(0));
        // If the device is gone, this handle is the queue pair's last owner.
        let _ = self.dropped.send(self.index);
    }
}

/// Attributes that name a state and nothing else.
pub(super) fn state(qp_state: ibv_qp_state::Type) -> ibv_qp_attr {
    ibv_qp_attr { qp_state, ..zeroed() }
}

/// Moves a queue pair to the state in `attributes`, setting `fields` too.
pub(super) fn modify(
    qp: &Object<ibv_qp>,
    mut attributes: ibv_qp_attr,
    fields: ibv_qp_attr_mask,
) -> std::io::Result<()> {
    let fields = (fields | ibv_qp_attr_mask::IBV_QP_STATE).0 as i32;
    // SAFETY: the queue pair is borrowed here, and the attributes hold no pointer.
    check(unsafe { ibv_modify_qp(qp.raw(), &mut attributes, fields) })
}
