//! A set of endpoints that share an engine.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use dapl_core::engine::{Engine, State, WaitPolicy};

use super::{Access, EndpointId, Sink};
use crate::settings::Settings;
use crate::status::Server;
use crate::types::Error;
use crate::types::limits::CLOSE_TIMEOUT;
use crate::worker::Worker;

/// Endpoints that progress together, for any number of threads. Dropping it closes those that are open.
///
/// The closures that its methods take run under its lock, and must not call it again. In a forked child every method
/// but [`is_inherited`](Self::is_inherited) panics, and dropping does nothing.
pub struct Domain<S: Sink> {
    pub(super) engine: Engine<Worker<S>>,
    pub(super) close_timeout: Duration,
    pub(super) connects_all: bool,
    pub(super) server: Mutex<Option<Server>>,
}

impl<S: Sink> Domain<S> {
    /// Opens a domain on the links that `settings` allows.
    pub fn open(settings: &Settings, sink: S) -> Result<Self, Error> {
        Ok(Self {
            engine: Engine::open(settings, Worker::new(sink))?,
            close_timeout: CLOSE_TIMEOUT,
            connects_all: settings.connect_all,
            server: Mutex::default(),
        })
    }

    /// Opens a domain on a new host of `network`. Nothing may wait there, so closing does not: to close in good
    /// order, run the network until [`Access::drain`] is done.
    #[cfg(feature = "sim")]
    pub fn simulated(network: &dapl_core::sim::Network, sink: S) -> Self {
        Self {
            engine: Engine::simulated(network, Worker::new(sink)),
            close_timeout: Duration::ZERO,
            connects_all: false,
            server: Mutex::default(),
        }
    }

    /// Opens a domain on real links that, like a [simulated](Self::simulated) one, moves only when it is polled.
    #[cfg(feature = "sim")]
    pub fn unattended(settings: &Settings, sink: S) -> Result<Self, Error> {
        let engine = Engine::unattended(settings, Worker::new(sink))?;
        Ok(Self { engine, close_timeout: Duration::ZERO, connects_all: false, server: Mutex::default() })
    }

    /// Whether this process is a forked child of the one that opened the domain.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.engine.is_inherited()
    }

    /// Whether this thread has the lock or is taking it. An exit handler must ask, since a signal's may call `exit`.
    #[doc(hidden)]
    pub fn is_locked_here(&self) -> bool {
        self.engine.is_locked_here()
    }

    /// Runs `work` under the lock.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut Access<'_, S>) -> T) -> T {
        work(&mut Access(&mut self.engine.lock()))
    }

    /// Asks `ready`, and if it has nothing, makes one pass over the links and asks again.
    ///
    /// A thread that has long polled in vain gives its core away here.
    #[inline(always)]
    pub fn poll<T>(&self, mut ready: impl FnMut(&mut Access<'_, S>) -> Option<T>) -> Option<T> {
        self.engine.poll(
            #[inline(always)]
            |state| ask(state, &mut ready),
        )
    }

    /// As [`poll`](Self::poll), but goes on while passes do something, so that `ready` sees all that had arrived.
    #[inline(always)]
    pub fn poll_all<T>(&self, mut ready: impl FnMut(&mut Access<'_, S>) -> Option<T>) -> Option<T> {
        self.engine.poll_all(
            #[inline(always)]
            |state| ask(state, &mut ready),
        )
    }

    /// Polls, then sleeps, until `ready` has something or the policy's time runs out.
    #[inline(always)]
    pub fn wait_with<T>(
        &self,
        policy: &mut WaitPolicy<'_>,
        mut ready: impl FnMut(&mut Access<'_, S>) -> Option<T>,
    ) -> Option<T> {
        self.engine.wait_with(
            policy,
            #[inline(always)]
            |state| ask(state, &mut ready),
        )
    }

    /// Polls, then sleeps, until `ready` has something or `deadline` passes.
    #[inline]
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Access<'_, S>) -> Option<T>,
    ) -> Option<T> {
        self.engine.wait(deadline, |state| ask(state, &mut ready))
    }

    /// Makes one pass over the links. True if anything happened.
    pub fn progress(&self) -> bool {
        let mut state = self.engine.lock();
        let worked = state.progress();
        ask(&mut state, &mut |_| worked.then_some(())).is_some()
    }

    /// Cancels an endpoint's receives, waits up to [`CLOSE_TIMEOUT`] for its peers to take what it has sent, and
    /// frees it. A fault of the network prolongs that by up to the host timeout. Every operation has then completed,
    /// even if this fails with [`Error::TimedOut`].
    pub fn close_endpoint(&self, endpoint: EndpointId) -> Result<(), Error> {
        let drained = self.wait_to_close(&mut self.start_close_timer(), |access| access.drain(endpoint).then_some(()));
        self.with(|access| access.free(endpoint))?;
        drained.ok_or(Error::TimedOut)
    }
}

#[inline(always)]
fn ask<S: Sink, T>(state: &mut State<Worker<S>>, ready: &mut impl FnMut(&mut Access<'_, S>) -> Option<T>) -> Option<T> {
    let found = ready(&mut Access(state));
    if found.is_none() {
        state.handler.pool.channels.count_empty_poll();
    }
    found
}

impl<S: Sink> Drop for Domain<S> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let endpoints = self.engine.lock().handler.pool.open_endpoints();
            for endpoint in endpoints {
                // What could not be delivered has been logged.
                let _ = self.close_endpoint(endpoint);
            }
        }
        self.stop_serving_status();
    }
}
