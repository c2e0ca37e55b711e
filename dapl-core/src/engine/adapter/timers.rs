//! What an adapter does at set times.

use std::time::Duration;

use super::Adapter;
use crate::link::{End, Pipe};
use crate::os::{HostTimeout, Timers};
use crate::types::Event;

/// How often a verbs connection asks the peer's card for a sign of life.
const PROBE_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Deadlines {
    /// The times given to [`Adapter::wake_at`].
    handler: Timers<()>,
    next_probe: Option<Duration>,
    pub next_path_check: Option<Duration>,
    /// For open tcp connections.
    pub host_timeout: HostTimeout,
}

impl Deadlines {
    pub fn new(host_timeout: Duration) -> Self {
        Self {
            handler: Timers::new(),
            next_probe: None,
            next_path_check: None,
            host_timeout: HostTimeout::new(host_timeout),
        }
    }

    pub fn schedule_probe(&mut self, now: Duration) {
        self.next_probe.get_or_insert(now + PROBE_PERIOD);
    }
}

impl Adapter {
    /// Asks for an [`Event::Timer`] once [`now`](Self::now) reaches `time`.
    pub fn wake_at(&mut self, time: Duration) {
        self.deadlines.handler.set(&self.resources.net, time, ());
    }

    /// How long a host may be silent before it counts as gone.
    pub fn host_timeout(&self) -> Duration {
        self.deadlines.host_timeout.limit()
    }

    /// When [`expire_timers`](Self::expire_timers) next has something to do.
    pub(crate) fn next_alarm(&self) -> Option<Duration> {
        let Deadlines { handler, next_probe, next_path_check, host_timeout } = &self.deadlines;
        [handler.deadline(), *next_probe, *next_path_check, host_timeout.deadline(), self.managers.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn expire_timers(&mut self, now: Duration) {
        self.with_managers(|managers, resources| managers.expire(resources, now));
        if self.deadlines.host_timeout.take_due(now) {
            self.end_silent_streams();
        }
        if self.deadlines.next_probe.take_if(|time| *time <= now).is_some() {
            self.probe_peers(now);
        }
        if self.deadlines.next_path_check.take_if(|time| *time <= now).is_some() {
            self.check_paths(now);
        }
        while self.deadlines.handler.pop_due(now).is_some() {
            self.resources.events.push_back(Event::Timer);
        }
    }

    fn end_silent_streams(&mut self) {
        let mut silent = Vec::new();
        for (ep, endpoint) in &mut self.endpoints {
            if let Some(Pipe::Stream(pipe)) = endpoint.connection().map(|connection| &connection.pair.pipe) {
                self.deadlines.host_timeout.schedule(&self.resources.net);
                silent.extend(self.deadlines.host_timeout.has_expired(pipe.socket()).then_some(ep));
            }
        }
        for ep in silent {
            self.end_connection(ep, End::timed_out(self.deadlines.host_timeout.cause()));
        }
    }

    fn probe_peers(&mut self, now: Duration) {
        for (ep, endpoint) in &mut self.endpoints {
            if let Some(connection) = endpoint.connection()
                && let Pipe::Verbs(pipe) = &mut connection.pair.pipe
            {
                pipe.probe(self.resources.devices.of(pipe));
                connection.list_if_backlogged(ep, &mut self.backlogged);
                self.deadlines.schedule_probe(now);
            }
        }
        self.resources.devices.iter_mut().for_each(|device| device.relieve_stuck_senders());
    }
}
