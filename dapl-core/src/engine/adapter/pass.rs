//! One pass over an adapter's links, and the preparations for sleeping instead.

#![deny(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Adapter;
use crate::engine::Handler;
use crate::link::qp::QueuePair;
use crate::link::{End, Resources};
use crate::os::fork::CloseOnFork;
use crate::types::EpId;

impl Adapter {
    /// The whole of a pass, if it [has only rings to poll](Self::has_only_rings_to_poll). True if anything happened.
    #[inline(always)]
    pub(crate) fn short_pass(&mut self, handler: &mut impl Handler) -> bool {
        let worked = self.poll_rings(handler);
        if worked {
            handler.settle(self);
            if self.has_deferred_work() {
                self.dispatch(handler);
            }
        }
        worked
    }

    /// Looks once at each link that is in use, without reading the clock.
    #[inline(always)]
    pub(crate) fn pass(&mut self, handler: &mut impl Handler) -> bool {
        let mut worked = self.poll_links(handler);
        worked |= self.poll_sockets(handler);
        self.end_pass(handler, worked)
    }

    /// A pass that also looks at every socket, and at the clock.
    ///
    /// Sockets come before timers, so that a process that was stopped reads what came meanwhile before it gives up.
    pub(crate) fn full_pass(&mut self, handler: &mut impl Handler) -> bool {
        let mut worked = self.poll_links(handler);
        worked |= self.poll_all_sockets(handler);
        let now = self.now();
        self.expire_timers(now);
        self.maintain_rings(now, handler);
        self.end_pass(handler, worked)
    }

    /// All but the sockets.
    #[inline(always)]
    fn poll_links(&mut self, handler: &mut impl Handler) -> bool {
        let mut worked = !self.backlogged.is_empty() && self.flush();
        self.answer_doorbell(handler);
        worked |= self.poll_rings(handler);
        worked |= self.poll_devices(handler);
        if !self.severed.is_empty() {
            self.end_severed(handler);
        }
        worked
    }

    #[inline(always)]
    fn end_pass(&mut self, handler: &mut impl Handler, worked: bool) -> bool {
        let worked = worked || !self.resources.events.is_empty();
        if worked {
            self.dispatch(handler);
        }
        self.resources.pass += 1;
        worked
    }

    /// Whether calls have left work for a pass. The counts are joined so that the short path tests them all at once.
    #[inline(always)]
    pub(crate) fn has_deferred_work(&self) -> bool {
        self.deferred_work() != 0
    }

    /// Zero if there is none.
    #[inline(always)]
    fn deferred_work(&self) -> usize {
        self.backlogged.len() | self.resources.events.len() | self.severed.len()
    }

    #[inline(always)]
    pub(crate) fn has_only_rings_to_poll(&self) -> bool {
        // One test for them all, since this is on the short path.
        self.deferred_work() | self.streams.len() | self.rings.parked_on_sockets() == 0
            && !self.managers.is_handshaking()
            && !self.resources.devices.are_in_use()
            && !self.doorbell_has_rung()
    }

    #[inline(always)]
    pub(crate) fn is_handshaking(&self) -> bool {
        self.managers.is_handshaking()
    }

    #[inline(always)]
    pub(crate) fn polls_rings(&self) -> bool {
        self.rings.is_polling()
    }

    /// Gives the handler its events, and sends what it makes of them, until there are no more.
    #[inline(never)]
    fn dispatch(&mut self, handler: &mut impl Handler) {
        loop {
            while let Some(event) = self.resources.events.pop_front() {
                handler.event(self, event);
            }
            handler.settle(self);
            if !self.backlogged.is_empty() {
                self.flush();
            }
            if self.resources.events.is_empty() {
                return;
            }
        }
    }

    /// Sends what it can of every backlog. True if anything moved.
    #[inline(never)]
    fn flush(&mut self) -> bool {
        let mut index = 0;
        let mut moved = false;
        while let Some(&ep) = self.backlogged.get(index) {
            let Some(connection) = self.endpoints[ep].connection() else { break };
            match connection.pair.flush(&mut self.resources) {
                Ok(progress) => {
                    moved |= progress;
                    connection.listed = connection.pair.wants_flush();
                    if connection.listed {
                        index += 1;
                    } else {
                        if let Some(pipe) = connection.pair.shm() {
                            pipe.ask_for_room(0);
                        }
                        self.backlogged.swap_remove(index);
                    }
                }
                // This takes it off the list.
                Err(end) => self.end_connection(ep, end),
            }
        }
        moved
    }

    /// Runs `receive` on an open connection, and deals with the replies or the end that it brings.
    #[inline(always)]
    pub(super) fn serve(
        &mut self,
        ep: EpId,
        receive: impl FnOnce(&mut QueuePair, &mut Resources) -> Result<bool, End>,
    ) -> bool {
        let Some(connection) = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.connection()) else {
            return false;
        };
        match receive(&mut connection.pair, &mut self.resources) {
            Ok(worked) => {
                connection.list_if_backlogged(ep, &mut self.backlogged);
                worked
            }
            Err(end) => {
                self.end_connection(ep, end);
                true
            }
        }
    }

    /// Makes everything that needs a pass show on the [`descriptor`](Self::descriptor). Returns how long a sleeper
    /// may wait for that, if not for ever.
    pub(crate) fn arm(&mut self) -> Option<Duration> {
        if !self.arm_devices() {
            return Some(Duration::ZERO);
        }
        let now = self.now();
        if !self.arm_rings(now)
            || !self.severed.is_empty()
            || (!self.backlogged.is_empty() && self.flush())
            || !self.resources.events.is_empty()
        {
            return Some(Duration::ZERO);
        }
        Some(self.next_alarm().into_iter().chain(self.rings_deadline()).min()?.saturating_sub(now))
    }

    pub(crate) fn disarm(&mut self) {
        self.disarm_rings();
    }

    /// Readable while a socket is ready. A simulated adapter has none.
    pub(crate) fn descriptor(&self) -> Option<Arc<CloseOnFork<OwnedFd>>> {
        self.resources.net.descriptor()
    }
}

impl Drop for Adapter {
    /// Peers see a disconnect, not a death.
    fn drop(&mut self) {
        for ep in self.endpoints.keys().collect::<Vec<_>>() {
            self.end_connection(ep, End::Disconnected);
        }
        self.managers.close(&mut self.resources);
    }
}
