//! The consumer notification object.

use std::sync::Arc;
use std::time::Duration;

use super::evd::deadline_after;
use super::provider::{CnoKey, SharedEngine};
use super::{EvdId, Ia};
use crate::types::Error;

/// A consumer notification object: one place to wait for any of several EVDs. Clones share it.
///
/// An event triggers it if the event's EVD [is attached](crate::Evd::set_cno) and enabled, and has no waiter of its own.
/// An EVD that triggers it again before that is reported is reported once, so empty the EVD after each report.
#[derive(Clone, Debug)]
pub struct Cno(Arc<Notifier>);

#[derive(Debug)]
struct Notifier {
    engine: Arc<SharedEngine>,
    key: CnoKey,
}

impl Cno {
    /// Makes a CNO with no EVD and no agent.
    ///
    /// # Errors
    /// In a forked child.
    pub fn new(ia: &Ia) -> Result<Self, Error> {
        let key = ia.engine.with(|state| Ok(state.handler.dispatchers.notifiers.insert(ia.id())))?;
        Ok(Self(Arc::new(Notifier { engine: Arc::clone(&ia.engine), key })))
    }

    /// Gives the EVD that triggered it first, or `None` if none does within `timeout`. Several threads may wait.
    ///
    /// # Errors
    /// [`Error::Aborted`] once it [is aborted](Cno::abort), or its IA [is closed](Ia::close).
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<EvdId>, Error> {
        let engine = self.0.engine.get()?;
        engine.wait(deadline_after(timeout), |state| state.handler.dispatchers.notifiers.take(self.0.key)).transpose()
    }

    /// Fails every wait, now and later, with [`Error::Aborted`].
    pub fn abort(&self) {
        self.0.engine.unless_forked(|state| {
            state.handler.dispatchers.notifiers.abort(self.0.key);
            state.notify();
        });
    }

    /// Has the next trigger call `agent`, once, in place of any earlier agent.
    ///
    /// It runs on a thread that is in a call on this IA, or on the helper thread. It may use the IA's objects, and must
    /// not block.
    pub fn set_agent(&self, agent: impl FnOnce(EvdId) + Send + 'static) {
        self.replace_agent(Some(Box::new(agent)));
    }

    /// Withdraws the agent.
    pub fn clear_agent(&self) {
        self.replace_agent(None);
    }

    /// Whether an agent is set, and is yet to be called.
    pub fn has_agent(&self) -> bool {
        self.0.engine.with(|state| Ok(state.handler.dispatchers.notifiers.agent(self.0.key).is_some())).unwrap_or(false)
    }

    /// The old agent is dropped without the lock, as it may own handles.
    fn replace_agent(&self, mut agent: Option<super::provider::Agent>) {
        self.0
            .engine
            .unless_forked(|state| std::mem::swap(state.handler.dispatchers.notifiers.agent(self.0.key), &mut agent));
    }

    /// Checks that EVDs of `engine` may trigger it.
    pub(super) fn id_for(&self, engine: &SharedEngine) -> Result<CnoKey, Error> {
        engine.check_same(&self.0.engine, "CNO")?;
        Ok(self.0.key)
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        let _agent = self.engine.with(|state| Ok(state.handler.dispatchers.notifiers.remove(self.key)));
    }
}
