//! The engine as the handles share it.

use std::fmt;
use std::sync::Arc;

use super::Provider;
use crate::engine::{Engine, State};
use crate::types::Error;

/// What every object of one IA holds alive. All ways to the engine's lock go through here, and stop in a forked child.
pub(in crate::dat) struct SharedEngine {
    engine: Engine<Provider>,
}

impl SharedEngine {
    pub fn new(engine: Engine<Provider>) -> Arc<Self> {
        Arc::new(Self { engine })
    }

    #[inline(always)]
    pub fn get(&self) -> Result<&Engine<Provider>, Error> {
        if self.engine.is_inherited() {
            return Err(Error::InvalidState("this IA belongs to the parent process; open another after a fork"));
        }
        Ok(&self.engine)
    }

    /// Runs `action` under the lock. It must drop no handle, since that takes the lock again.
    pub fn with<T>(&self, action: impl FnOnce(&mut State<Provider>) -> Result<T, Error>) -> Result<T, Error> {
        action(&mut self.get()?.lock())
    }

    /// As [`SharedEngine::with`], and the events that `action` raises are on their EVDs when it returns.
    pub fn with_progress<T>(&self, action: impl FnOnce(&mut State<Provider>) -> Result<T, Error>) -> Result<T, Error> {
        self.with(|state| state.connecting(|state| action(state).inspect(|_| _ = state.progress())))
    }

    /// Frees what a dropped handle stood for, unless it is the parent process's.
    pub fn unless_forked(&self, action: impl FnOnce(&mut State<Provider>)) {
        if let Ok(engine) = self.get() {
            action(&mut engine.lock());
        }
    }

    /// Checks that `what`, which belongs to `other`, may be used with this IA's objects.
    pub fn check_same(&self, other: &Self, what: &str) -> Result<(), Error> {
        if std::ptr::eq(self, other) {
            return Ok(());
        }
        Err(Error::InvalidParameter(format!("the {what} belongs to another IA")))
    }
}

impl fmt::Debug for SharedEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEngine").finish_non_exhaustive()
    }
}
