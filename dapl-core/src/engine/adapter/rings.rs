//! Joins the shm link's poller to the endpoints whose rings it polls.

#![deny(unsafe_code)]

use std::time::Duration;

use slotmap::SlotMap;

use super::Adapter;
use super::endpoint::Endpoint;
use crate::engine::Handler;
use crate::link::shm::{RingReceiver, ShmPipe};
use crate::link::{End, Resources};
use crate::types::EpId;

pub(super) fn pipe(endpoint: Option<&mut Endpoint>) -> Option<&mut ShmPipe> {
    endpoint?.connection()?.pair.shm()
}

impl Adapter {
    #[inline(always)]
    pub(super) fn poll_rings(&mut self, handler: &mut impl Handler) -> bool {
        let Self { rings, endpoints, resources, backlogged, severed, .. } = self;
        if let Some(bounce) = &resources.bounce {
            rings.answer(bounce.doorbell());
        }
        rings.poll(
            handler,
            #[inline(always)]
            |ring, handler| {
                if let Err(end) = receive(ring, endpoints, resources, backlogged, handler) {
                    sever(severed, ring.ep, end);
                }
            },
        )
    }

    /// Reads the socket of a shm connection. If the peer has closed it, delivers what the ring holds, and ends.
    pub(super) fn serve_ring_socket(&mut self, ep: EpId, handler: &mut impl Handler) {
        let Some(connection) = self.endpoints.get_mut(ep).and_then(Endpoint::connection) else { return };
        if connection.pair.shm().is_some_and(ShmPipe::peer_has_closed) {
            let drained = match self.rings.get_mut(ep) {
                Some(ring) => ring.drain(&mut connection.pair.sink(&mut self.resources, handler)),
                None => Ok(()),
            };
            self.end_connection(ep, drained.err().unwrap_or_else(End::vanished));
        }
    }

    pub(super) fn maintain_rings(&mut self, now: Duration) {
        if let Some(bounce) = &mut self.resources.bounce {
            self.rings.maintain(now, bounce);
        }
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

/// Gives a ring's arrivals to its queue pair.
#[inline(never)]
fn receive(
    ring: &mut RingReceiver,
    endpoints: &mut SlotMap<EpId, Endpoint>,
    resources: &mut Resources,
    backlogged: &mut Vec<EpId>,
    handler: &mut impl Handler,
) -> Result<(), End> {
    let Some(connection) = endpoints.get_mut(ring.ep).and_then(Endpoint::connection) else { return Ok(()) };
    ring.receive(&mut connection.pair.sink(resources, handler))?;
    if let Some(pipe) = connection.pair.shm() {
        pipe.report_room();
    }
    connection.list_if_backlogged(ring.ep, backlogged);
    Ok(())
}

/// A connection cannot end while the poller is going through its rings, so it ends later in the same pass.
#[cold]
fn sever(severed: &mut Vec<(EpId, End)>, ep: EpId, end: End) {
    severed.push((ep, end));
}
