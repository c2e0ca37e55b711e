//! The records of CNOs.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use slotmap::SlotMap;

use super::{CnoKey, IaId};
use crate::dat::EvdId;
use crate::types::Error;

pub(in crate::dat) type Agent = Box<dyn FnOnce(EvdId) + Send>;

#[derive(Default)]
pub(in crate::dat) struct Notifiers {
    all: SlotMap<CnoKey, Notifier>,
    /// Agents to call once the engine is unlocked.
    due: Option<Vec<Waker>>,
}

struct Notifier {
    owner: IaId,
    triggers: VecDeque<EvdId>,
    agent: Option<Agent>,
    is_aborted: bool,
}

struct Call(Mutex<Option<Agent>>, EvdId);

impl Wake for Call {
    fn wake(self: Arc<Self>) {
        if let Some(agent) = self.0.lock().ok().and_then(|mut agent| agent.take()) {
            agent(self.1);
        }
    }
}

impl Notifiers {
    pub fn insert(&mut self, owner: IaId) -> CnoKey {
        self.all.insert(Notifier { owner, triggers: VecDeque::new(), agent: None, is_aborted: false })
    }

    pub fn remove(&mut self, key: CnoKey) -> Option<Agent> {
        self.all.remove(key)?.agent
    }

    pub fn agent(&mut self, key: CnoKey) -> &mut Option<Agent> {
        &mut self.all[key].agent
    }

    pub fn take(&mut self, key: CnoKey) -> Option<Result<EvdId, Error>> {
        let notifier = &mut self.all[key];
        if notifier.is_aborted { Some(Err(Error::Aborted)) } else { notifier.triggers.pop_front().map(Ok) }
    }

    pub(super) fn trigger(&mut self, key: CnoKey, evd: EvdId) {
        let Some(Notifier { triggers, agent, .. }) = self.all.get_mut(key) else { return };
        if !triggers.contains(&evd) {
            triggers.push_back(evd);
        }
        if agent.is_some() {
            self.due.get_or_insert_default().push(Arc::new(Call(Mutex::new(agent.take()), evd)).into());
        }
    }

    /// Withdraws the trigger of an EVD that leaves.
    pub(super) fn detach(&mut self, key: Option<CnoKey>, evd: EvdId) {
        if let Some(notifier) = key.and_then(|key| self.all.get_mut(key)) {
            notifier.triggers.retain(|trigger| *trigger != evd);
        }
    }

    pub fn abort(&mut self, key: CnoKey) {
        self.all[key].is_aborted = true;
    }

    pub(super) fn abort_all(&mut self, owner: IaId) {
        self.all
            .values_mut()
            .filter(|notifier| notifier.owner == owner)
            .for_each(|notifier| notifier.is_aborted = true);
    }

    #[inline]
    pub(super) fn take_due(&mut self) -> Option<Vec<Waker>> {
        self.due.take()
    }
}
