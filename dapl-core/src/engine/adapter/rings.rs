//! Joins the shm link's poller to the endpoints whose rings it polls.

#![deny(unsafe_code)]

use std::time::Duration;

use super::Adapter;
use super::endpoint::Endpoint;
use crate::engine::{Handler, WholeBody};
use crate::link::shm::ShmPipe;
use crate::link::{End, Head};
use crate::types::{EpId, Event};

pub(super) fn pipe(endpoint: Option<&mut Endpoint>) -> Option<&mut ShmPipe> {
    endpoint?.connection()?.pair.shm()
}

impl Adapter {
    /// Looks once at each ring that is not parked. True if anything had arrived.
    #[inline(always)]
    pub(super) fn poll_rings(&mut self, handler: &mut impl Handler) -> bool {
        let mut start = 0;
        while let Some(position) = self.rings.next_with_arrivals(start) {
            self.serve_ring(position, handler);
            start = position + 1;
        }
        start > 0
    }

    #[inline(always)]
    pub(crate) fn has_ring_arrivals(&mut self) -> bool {
        self.rings.next_with_arrivals(0).is_some()
    }

    #[inline(never)]
    fn serve_ring(&mut self, position: usize, handler: &mut impl Handler) {
        let ring = &mut self.rings.polled()[position];
        if !ring.deliver(handler) {
            self.give_to_queue_pair(position, handler);
        } else if ring.owes_room_report() {
            let ep = ring.ep;
            self.report_room(ep);
        }
    }

    /// Offers the oldest message of the first ring that has an arrival to `take`. `None` if no ring has one.
    ///
    /// A message that is refused is the next to arrive, by this call or by a pass.
    #[inline(always)]
    pub(crate) fn offer_arrival(&mut self, mut take: impl FnMut(u64, &Head, WholeBody<'_>) -> bool) -> Option<bool> {
        for ring in self.rings.polled() {
            let offered = ring.offer(
                #[inline(always)]
                |context, head, body| take(context, head, body),
            );
            let Some(is_taken) = offered else { continue };
            if !is_taken || ring.owes_room_report() {
                let ep = ring.ep;
                self.finish_offer(ep, is_taken);
            }
            return offered;
        }
        None
    }

    /// A ring whose arrival was not taken is polled first from now on.
    #[inline(never)]
    fn finish_offer(&mut self, ep: EpId, is_taken: bool) {
        let rings = self.rings.polled();
        let Some(position) = rings.iter().position(|ring| ring.ep == ep) else { return };
        let owes_room_report = rings[position].owes_room_report();
        if !is_taken {
            rings.swap(0, position);
        }
        if owes_room_report {
            self.report_room(ep);
        }
    }

    /// If the connection ends, another ring may take this position, and waits for the next pass.
    #[inline(never)]
    fn give_to_queue_pair(&mut self, position: usize, handler: &mut impl Handler) {
        let ring = &mut self.rings.polled()[position];
        let ep = ring.ep;
        let Some(connection) = self.endpoints.get_mut(ep).and_then(Endpoint::connection) else { return };
        let received = ring.receive(&mut connection.pair.sink(&mut self.resources, handler));
        connection.list_if_backlogged(ep, &mut self.backlogged);
        match received {
            Ok(()) if ring.owes_room_report() => self.report_room(ep),
            Ok(()) => {}
            Err(end) => self.end_connection(ep, end),
        }
    }

    #[cold]
    fn report_room(&mut self, ep: EpId) {
        if let Some(pipe) = pipe(self.endpoints.get_mut(ep)) {
            pipe.report_room();
        }
    }

    #[inline(always)]
    pub(super) fn doorbell_has_rung(&self) -> bool {
        self.resources.bounce.as_ref().is_some_and(|bounce| bounce.doorbell().has_rung())
    }

    #[inline]
    pub(super) fn answer_doorbell(&mut self, handler: &mut impl Handler) {
        if let Some(pools) = self.resources.bounce.as_ref().filter(|pools| pools.doorbell().has_rung()) {
            self.rings.answer(pools.doorbell());
            self.serve_host_segment(handler);
        }
    }

    /// Reads the socket of a shm connection.
    pub(super) fn serve_ring_socket(&mut self, ep: EpId, handler: &mut impl Handler) {
        self.end_ring_if_closed(ep, handler);
        if let (Some(pipe), Some(pools)) = (pipe(self.endpoints.get_mut(ep)), &mut self.resources.bounce) {
            self.rings.answer_socket(pipe, pools);
        }
    }

    /// If the peer has closed a shm connection, delivers what the ring holds, and ends it.
    pub(super) fn end_ring_if_closed(&mut self, ep: EpId, handler: &mut impl Handler) {
        let Some(endpoint) = self.endpoints.get_mut(ep) else { return };
        let context = endpoint.context;
        let Some(connection) = endpoint.connection() else { return };
        if !connection.pair.shm().is_some_and(ShmPipe::peer_has_closed) {
            return;
        }
        if connection.pair.shm().is_some_and(|pipe| pipe.peer_has_left_unaware()) {
            self.resources.events.push_back(Event::Draining { context, ep });
            return self.end_connection(ep, End::Disconnected);
        }
        let drained = match self.rings.get_mut(ep) {
            Some(ring) => ring.drain(&mut connection.pair.sink(&mut self.resources, handler)),
            None => Ok(()),
        };
        self.end_connection(ep, drained.err().unwrap_or_else(End::vanished));
    }

    pub(super) fn maintain_rings(&mut self, now: Duration, handler: &mut impl Handler) {
        if let Some(pools) = &mut self.resources.bounce {
            self.rings.maintain(now, pools);
        }
        if let Some(membership) = self.host.membership() {
            membership.maintain(now);
            self.serve_host_segment(handler);
        }
    }

    /// When a sleeper must wake to call [`maintain_rings`](Self::maintain_rings).
    pub(super) fn rings_deadline(&mut self) -> Option<Duration> {
        self.rings.deadline().into_iter().chain(self.host.membership().map(|membership| membership.deadline())).min()
    }

    /// Has peers wake this process through its sockets, for arrivals and for room to send. False if some have come.
    pub(super) fn arm_rings(&mut self, now: Duration) -> bool {
        let Some(bounce) = &self.resources.bounce else { return true };
        for &ep in &self.backlogged {
            if let Some(pipe) = pipe(self.endpoints.get_mut(ep)) {
                self.rings.arm_for_room(now, ep, pipe);
            }
        }
        self.rings.arm(now, bounce.doorbell())
            && !self.host.membership().is_some_and(|membership| membership.has_news())
    }

    pub(super) fn disarm_rings(&mut self) {
        let Some(bounce) = &self.resources.bounce else { return };
        self.rings.disarm(bounce.doorbell());
        for &ep in &self.backlogged {
            if let Some(pipe) = pipe(self.endpoints.get_mut(ep)) {
                pipe.ask_for_room(0);
            }
        }
    }

    /// Lets `edit` change each cell that a shm peer has yet to read, and the counters of its ring.
    #[cfg(feature = "sim")]
    pub fn tamper_with_rings(&mut self, mut edit: impl FnMut(&[std::sync::atomic::AtomicU64])) {
        let pipes = self.endpoints.values_mut().filter_map(|endpoint| pipe(Some(endpoint)));
        pipes.for_each(|pipe| pipe.tamper(&mut edit));
    }
}
