//! Consumer notification objects.

use std::sync::{Arc, Mutex};

use dapl_core::Cno;

use super::error::{Failure, Out, answer, boundary};
use super::handle::{self, Body, Object, Use};
use super::ia::Adapter;
use super::sys::*;
use super::{Plain, lock, timeout};

pub struct Notifier {
    pub core: Cno,
    /// The last that was set.
    agent: Mutex<Plain<DAT_OS_WAIT_PROXY_AGENT>>,
}

impl Body for Notifier {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_CNO;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_CNO;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_INVALID_STATE_CNO_IN_USE;
}

impl Object<Notifier> {
    /// # Safety
    /// The agent's function may be called from any thread, with its data.
    unsafe fn set_agent(&self, agent: DAT_OS_WAIT_PROXY_AGENT) {
        *lock(&self.agent) = Plain(agent);
        let Some(call) = agent.proxy_agent_func else { return self.core.clear_agent() };
        // The device holds the agent, which therefore may not hold the device.
        let (data, device) = (Plain(agent.instance_data), Arc::downgrade(&self.ia.device));
        self.core.set_agent(move |evd| {
            let (data, evd) = (data, device.upgrade().map(|device| device.evd(evd)));
            // SAFETY: the caller's word.
            evd.into_iter().for_each(|evd| unsafe { call(data.0, evd) });
        });
    }
}

pub unsafe extern "C" fn create(
    ia: DAT_IA_HANDLE,
    agent: DAT_OS_WAIT_PROXY_AGENT,
    out: *mut DAT_CNO_HANDLE,
) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: the consumer's word.
        let (ia, out) = (Adapter::get(ia)?, unsafe { Out::required(out, 3) }?);
        let cno = handle::create(&ia, |_| Ok(Notifier { core: Cno::new(&ia.core)?, agent: Mutex::default() }))?;
        // SAFETY: the consumer's word.
        unsafe { cno.set_agent(agent) };
        out.set(cno.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn modify_agent(raw: DAT_CNO_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT) -> DAT_RETURN {
    // SAFETY: the consumer's word.
    boundary(|| handle::get::<Notifier>(raw).map(|cno| unsafe { cno.set_agent(agent) }))
}

pub unsafe extern "C" fn query(raw: DAT_CNO_HANDLE, _: DAT_CNO_PARAM_MASK, out: *mut DAT_CNO_PARAM) -> DAT_RETURN {
    let query = || {
        let cno = handle::get::<Notifier>(raw)?;
        let mut parameters = DAT_CNO_PARAM { ia_handle: cno.ia.raw(), ..Default::default() };
        if cno.core.has_agent() {
            (parameters.proxy_type, parameters.proxy.agent) = (DAT_PROXY_TYPE_AGENT, lock(&cno.agent).0);
        }
        Ok(parameters)
    };
    // SAFETY: the consumer's word.
    unsafe { answer(out, query) }
}

pub unsafe extern "C" fn wait(raw: DAT_CNO_HANDLE, limit: DAT_TIMEOUT, out: *mut DAT_EVD_HANDLE) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: the consumer's word.
        let (cno, out) = (Use::new(handle::get::<Notifier>(raw)?), unsafe { Out::required(out, 3) }?);
        let trigger = cno.core.wait(timeout(limit))?;
        out.set(trigger.map_or(std::ptr::null_mut(), |evd| cno.ia.device.evd(evd)));
        trigger.map(drop).ok_or(Failure(DAT_QUEUE_EMPTY, DAT_NO_SUBTYPE))
    })
}
