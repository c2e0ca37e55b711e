//! An engine, for a thread of Hawser's own that seldom needs it.

#![deny(unsafe_code)]

use std::sync::Arc;

use super::lock::BiasedLock;
use super::{Engine, Handler, State, unlock};

/// Keeps an engine's state alive, so it must be dropped before the engine.
pub struct Visitor<H>(Arc<BiasedLock<State<H>>>);

impl<H: Handler> Engine<H> {
    /// A way for another thread to lock the engine.
    pub fn visitor(&self) -> Visitor<H> {
        Visitor(Arc::clone(&self.lock))
    }
}

impl<H: Handler> Visitor<H> {
    /// Runs `work` under the lock. Unlike a caller, a visitor does not make the lock's bias harder to win back.
    pub fn with<T>(&self, work: impl FnOnce(&mut State<H>) -> T) -> T {
        let mut state = self.0.lock_unbiased();
        let result = work(&mut state);
        state.before_unlock();
        unlock(state);
        result
    }
}
