//! How large a device's queues are, and so how much memory it pins.

#![deny(unsafe_code)]

use rdma_mummy_sys::ibv_device_attr;

use super::slots::SLOT;

/// With this much inline data, mlx5 fits a send queue of this depth in 8 KiB.
const SEND_DEPTH: usize = 24;
pub(super) const MAX_INLINE: usize = 124;

/// Cards round a queue's size, and one spare entry, up to a power of two.
const COMPLETIONS: usize = (1 << 14) - 1;
/// Without a shared receive queue, each peer's receives need entries too.
const COMPLETIONS_WITHOUT_SRQ: usize = (1 << 17) - 1;
const COMPLETION_LEN: usize = 64;

const FIRST_RECEIVES: usize = 256;
const RECEIVES_PER_PEER: usize = 2;
/// A shared receive queue grows by this many at a time.
const RECEIVE_STEP: usize = 128;
const MAX_RECEIVES: usize = (1 << 11) - 1;
const RECEIVES_WITHOUT_SRQ: usize = 16;
const MAX_SEND_SLOTS: usize = 256;

/// The sizes that suit a device's limits, and the memory that this process may lock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub has_srq: bool,
    /// The work requests that a send queue is asked to hold.
    pub send_depth: usize,
    /// The entries of the completion queue. It is never resized, since many cards cannot.
    pub completions: usize,
    /// The most sends that all queue pairs have in flight together, beyond one each.
    pub shared_sends: usize,
    /// The most receives in one queue: a zone's, or without shared receive queues, a queue pair's.
    pub max_receives: usize,
    /// The most send slots of a zone, unless stopped peers hold them all.
    pub max_send_slots: usize,
}

impl Budget {
    pub fn new(limits: &ibv_device_attr, lockable: usize) -> Self {
        let has_srq = limits.max_srq > 0 && limits.max_srq_wr > 0;
        let wanted = if has_srq { COMPLETIONS } else { COMPLETIONS_WITHOUT_SRQ };
        let completions = wanted.min((lockable / 8 / COMPLETION_LEN).max(64) - 1).min(limits.max_cqe as usize);
        let receives = if has_srq {
            // irdma and hns keep one entry back.
            MAX_RECEIVES.min(limits.max_srq_wr as usize - 1)
        } else {
            RECEIVES_WITHOUT_SRQ.min(limits.max_qp_wr as usize)
        };
        Self {
            has_srq,
            send_depth: SEND_DEPTH.min(limits.max_qp_wr as usize),
            completions,
            shared_sends: completions.min(COMPLETIONS) / 8,
            max_receives: receives.min(lockable / 4 / SLOT).min(completions / 4).max(2),
            max_send_slots: (lockable / 8 / SLOT).clamp(1, MAX_SEND_SLOTS),
        }
    }

    /// How many receives a queue that serves so many peers should have.
    pub fn receives_for(&self, peers: usize) -> usize {
        let added = peers * RECEIVES_PER_PEER / RECEIVE_STEP * RECEIVE_STEP;
        (FIRST_RECEIVES + added).min(self.max_receives)
    }
}

/// The bytes that this process may lock.
pub(super) fn lockable() -> usize {
    rustix::process::getrlimit(rustix::process::Resource::Memlock).current.map_or(usize::MAX, |bytes| bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::super::object::zeroed;
    use super::*;

    fn connectx(lockable: usize) -> Budget {
        let limits =
            ibv_device_attr { max_srq: 1 << 23, max_srq_wr: 32767, max_qp_wr: 32768, max_cqe: 4_194_303, ..zeroed() };
        Budget::new(&limits, lockable)
    }

    /// What rdma-core's mlx5 provider pins for these sizes.
    fn pinned_on_mlx5(budget: &Budget, peers: usize) -> usize {
        // Every entry has room for the binding of a window, and then for the inline data behind its length.
        let send_entry = (192 + (4 + MAX_INLINE).next_multiple_of(16)).next_multiple_of(64);
        let doorbell_record = 64;
        let queue_pair = (budget.send_depth * send_entry).next_power_of_two() + doorbell_record;
        let shared_queue = (2 * budget.max_receives + 1).next_power_of_two() * 32;
        let completion_queue = (budget.completions + 1).next_power_of_two() * COMPLETION_LEN;
        let slots = (budget.receives_for(peers) + budget.max_send_slots) * SLOT;
        peers * queue_pair + shared_queue + completion_queue + slots
    }

    #[test]
    fn ten_thousand_peers_pin_at_most_100_mib_and_fit_the_completion_queue() {
        let (budget, peers) = (connectx(usize::MAX), 10_000);
        let pinned = pinned_on_mlx5(&budget, peers);
        println!("{:.1} MiB", pinned as f64 / f64::from(1 << 20));
        assert!(pinned <= 100 << 20);
        assert!(budget.shared_sends + budget.receives_for(peers) + peers <= budget.completions);
    }

    #[test]
    fn a_low_limit_on_locked_memory_leaves_room_for_the_first_peers() {
        for lockable in [128 << 10, 1 << 20, 8 << 20] {
            assert!(pinned_on_mlx5(&connectx(lockable), 4) <= lockable, "{lockable}");
        }
    }
}
