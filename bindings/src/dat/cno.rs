//! Consumer notification objects.

use std::sync::{Arc, Mutex};

use dapl_core::Cno;

use super::error::{Failure, Out, boundary, write_query};
use super::handle::{self, Object, ObjectType, Use};
use super::ia::DatIa;
use super::sys::*;
use super::{Shareable, lock, timeout};

pub struct DatCno {
    pub core: Cno,
    /// The agent, for `dat_cno_query`.
    agent: Mutex<Shareable<DAT_OS_WAIT_PROXY_AGENT>>,
}

impl ObjectType for DatCno {
    const TYPE: DAT_HANDLE_TYPE = DAT_HANDLE_TYPE_CNO;
    const INVALID: DAT_RETURN_SUBTYPE = DAT_INVALID_HANDLE_CNO;
    const IN_USE: DAT_RETURN_SUBTYPE = DAT_INVALID_STATE_CNO_IN_USE;
}

impl Object<DatCno> {
    /// # Safety
    /// The agent's function may be called from any thread, with its data.
    unsafe fn set_agent(&self, agent: DAT_OS_WAIT_PROXY_AGENT) {
        *lock(&self.agent) = Shareable(agent);
        let Some(call) = agent.proxy_agent_func else { return self.core.clear_agent() };
        // The device owns the agent, so a strong reference back would be a cycle.
        let (data, device) = (Shareable(agent.instance_data), Arc::downgrade(&self.ia.device));
        self.core.set_agent(move |evd| {
            let (data, evd) = (data, device.upgrade().map(|device| device.evd(evd)));
            // SAFETY: this function requires an agent that any thread may call with its data.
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
        // SAFETY: `dat_cno_create` takes a pointer to a handle to fill.
        let (ia, out) = (DatIa::get(ia)?, unsafe { Out::required(out, 3) }?);
        let cno = handle::create(&ia, |_| Ok(DatCno { core: Cno::new(&ia.core)?, agent: Mutex::default() }))?;
        // SAFETY: DAT tells consumers that the provider may call an agent from any thread.
        unsafe { cno.set_agent(agent) };
        out.set(cno.handle.raw());
        Ok(())
    })
}

pub unsafe extern "C" fn modify_agent(raw: DAT_CNO_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT) -> DAT_RETURN {
    // SAFETY: `dat_cno_modify_agent` takes an agent that the provider may call from any thread.
    boundary(|| handle::get::<DatCno>(raw).map(|cno| unsafe { cno.set_agent(agent) }))
}

pub unsafe extern "C" fn query(raw: DAT_CNO_HANDLE, _: DAT_CNO_PARAM_MASK, out: *mut DAT_CNO_PARAM) -> DAT_RETURN {
    let query = || {
        let cno = handle::get::<DatCno>(raw)?;
        let mut parameters = DAT_CNO_PARAM { ia_handle: cno.ia.raw(), ..Default::default() };
        if cno.core.has_agent() {
            parameters.proxy_type = DAT_PROXY_TYPE_AGENT;
            parameters.proxy.agent = lock(&cno.agent).0;
        }
        Ok(parameters)
    };
    // SAFETY: `dat_cno_query` takes a pointer to a `DAT_CNO_PARAM` to fill.
    unsafe { write_query(out, query) }
}

pub unsafe extern "C" fn wait(raw: DAT_CNO_HANDLE, limit: DAT_TIMEOUT, out: *mut DAT_EVD_HANDLE) -> DAT_RETURN {
    boundary(|| {
        // SAFETY: `dat_cno_wait` takes a pointer to a handle to fill.
        let (cno, out) = (Use::new(handle::get::<DatCno>(raw)?), unsafe { Out::required(out, 3) }?);
        let trigger = cno.core.wait(timeout(limit))?;
        out.set(trigger.map_or(std::ptr::null_mut(), |evd| cno.ia.device.evd(evd)));
        trigger.map(drop).ok_or(Failure(DAT_QUEUE_EMPTY, DAT_NO_SUBTYPE))
    })
}
