//! One pass over an adapter's links, and the preparations for sleeping instead.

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
    /// True if anything happened. Only a `thorough` pass reads the clock and is sure to look at every socket.
    #[inline(always)]
    pub(crate) fn pass(&mut self, handler: &mut impl Handler, thorough: bool) -> bool {
        let mut worked = !self.backlogged.is_empty() && self.flush();
        worked |= self.poll_rings(handler);
        worked |= self.poll_device(handler);
        if !self.severed.is_empty() {
            self.end_severed(handler);
        }
        if thorough {
            worked |= self.attend(handler);
        } else if self.sockets_are_due() {
            worked |= self.poll_sockets(handler);
        }
        worked |= !self.resources.events.is_empty();
        if worked {
            self.settle(handler);
        }
        self.resources.pass += 1;
        worked
    }

    /// Whether calls have left work for a pass.
    #[inline(always)]
    pub(crate) fn has_leftovers(&self) -> bool {
        !self.backlogged.is_empty() || !self.resources.events.is_empty() || !self.severed.is_empty()
    }

    #[inline(always)]
    fn settle(&mut self, handler: &mut impl Handler) {
        if self.resources.events.is_empty() {
            handler.settle(self);
        }
        if self.has_leftovers() {
            self.dispatch(handler);
        }
    }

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

    /// Sockets come before alarms, so that a process that was stopped reads what came meanwhile before it gives up.
    #[cold]
    fn attend(&mut self, handler: &mut impl Handler) -> bool {
        let worked = self.poll_all_sockets(handler);
        let now = self.now();
        self.expire_timers(now);
        self.tend_rings(now);
        worked
    }

    #[inline(never)]
    fn flush(&mut self) -> bool {
        let (mut index, mut moved) = (0, false);
        while let Some(&ep) = self.backlogged.get(index) {
            let Some(connection) = self.endpoints[ep].connection() else { break };
            match connection.pair.flush(&mut self.resources) {
                Ok(progress) => {
                    moved |= progress;
                    connection.listed = connection.pair.wants_flush();
                    if connection.listed {
                        index += 1;
                    } else {
                        connection.pair.shm().inspect(|pipe| _ = pipe.summon_on_room(0));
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
        if !self.arm_device() {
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
        Some(self.next_alarm().into_iter().chain(self.rings.deadline()).min()?.saturating_sub(now))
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
