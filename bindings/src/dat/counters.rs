//! The counters extension. Those of uDAPL's counters that have no counterpart read 0.

use std::collections::HashMap;
use std::ffi::{CString, c_int};
use std::sync::Mutex;

use dapl_core::Operation;

use super::ep::{DatEp, EpKind, either};
use super::error::{Failure, Out, Result, count, require};
use super::evd::DatEvd;
use super::ia::IaHandle;
use super::sys::*;
use super::{handle, lock};

/// The readings at which an object's counters were last reset.
#[derive(Default)]
pub struct CounterBaseline(Mutex<HashMap<u32, u64>>);

/// An IA counts calls of the C interface, so its counters are kept here.
#[derive(Default)]
pub struct IaCounters {
    counts: Mutex<HashMap<DAT_IA_COUNTERS, u64>>,
    baseline: CounterBaseline,
}

/// A counter's number, name and value.
type Reading = (u32, &'static str, u64);

macro_rules! readings {
    ($($counter:ident: $value:expr),* $(,)?) => { vec![$(($counter, stringify!($counter), $value)),*] };
}

impl IaCounters {
    pub fn add(&self, counter: DAT_IA_COUNTERS) {
        *lock(&self.counts).entry(counter).or_default() += 1;
    }

    pub fn created(&self, kind: DAT_HANDLE_TYPE) {
        match kind {
            DAT_HANDLE_TYPE_CR => self.add(DCNT_IA_SP_CR),
            _ => Self::of(kind).into_iter().for_each(|[created, _]| self.add(created)),
        }
    }

    pub fn freed(&self, kind: DAT_HANDLE_TYPE) {
        Self::of(kind).into_iter().for_each(|[_, freed]| self.add(freed));
    }

    fn of(kind: DAT_HANDLE_TYPE) -> Option<[DAT_IA_COUNTERS; 2]> {
        Some(match kind {
            DAT_HANDLE_TYPE_PZ => [DCNT_IA_PZ_CREATE, DCNT_IA_PZ_FREE],
            DAT_HANDLE_TYPE_LMR => [DCNT_IA_LMR_CREATE, DCNT_IA_LMR_FREE],
            DAT_HANDLE_TYPE_PSP => [DCNT_IA_PSP_CREATE, DCNT_IA_PSP_FREE],
            DAT_HANDLE_TYPE_RSP => [DCNT_IA_RSP_CREATE, DCNT_IA_RSP_FREE],
            DAT_HANDLE_TYPE_EVD => [DCNT_IA_EVD_CREATE, DCNT_IA_EVD_FREE],
            DAT_HANDLE_TYPE_EP => [DCNT_IA_EP_CREATE, DCNT_IA_EP_FREE],
            DAT_HANDLE_TYPE_SRQ => [DCNT_IA_SRQ_CREATE, DCNT_IA_SRQ_FREE],
            _ => return None,
        })
    }

    fn read(&self) -> Vec<Reading> {
        let counts = lock(&self.counts);
        macro_rules! counted {
            ($($counter:ident)*) => { readings!($($counter: counts.get(&$counter).copied().unwrap_or(0)),*) };
        }
        counted!(
            DCNT_IA_PZ_CREATE DCNT_IA_PZ_FREE DCNT_IA_LMR_CREATE DCNT_IA_LMR_FREE DCNT_IA_PSP_CREATE DCNT_IA_PSP_FREE
            DCNT_IA_RSP_CREATE DCNT_IA_RSP_FREE DCNT_IA_EVD_CREATE DCNT_IA_EVD_FREE DCNT_IA_EP_CREATE DCNT_IA_EP_FREE
            DCNT_IA_SRQ_CREATE DCNT_IA_SRQ_FREE DCNT_IA_SP_CR DCNT_IA_SP_CR_ACCEPTED DCNT_IA_SP_CR_REJECTED
            DCNT_IA_ASYNC_ERROR
        )
    }
}

fn of_endpoint(endpoint: &DatEp) -> Vec<Reading> {
    let counters = either!(endpoint, ep => ep.counters());
    let [send, receive, write, immediate, read] =
        [Operation::Send, Operation::Receive, Operation::Write, Operation::WriteWithImmediate, Operation::Read]
            .map(|operation| counters.posted(operation));
    let mut readings = match endpoint.core {
        EpKind::Reliable(_) => readings! {
            DCNT_EP_POST_SEND: send.count,
            DCNT_EP_POST_SEND_DATA: send.bytes,
            DCNT_EP_POST_WRITE: write.count,
            DCNT_EP_POST_WRITE_DATA: write.bytes,
            DCNT_EP_POST_WRITE_IMM: immediate.count,
            DCNT_EP_POST_WRITE_IMM_DATA: immediate.bytes,
            DCNT_EP_POST_READ: read.count,
            DCNT_EP_POST_READ_DATA: read.bytes,
            DCNT_EP_POST_CMP_SWAP: counters.posted(Operation::CompareSwap).count,
            DCNT_EP_POST_FETCH_ADD: counters.posted(Operation::FetchAdd).count,
            DCNT_EP_RECV: counters.received.count,
            DCNT_EP_RECV_DATA: counters.received.bytes,
            DCNT_EP_RECV_RDMA_IMM: counters.written.count,
            DCNT_EP_RECV_RDMA_IMM_DATA: counters.written.bytes,
        },
        EpKind::Datagram(_) => readings! {
            DCNT_EP_POST_SEND_UD: send.count,
            DCNT_EP_POST_SEND_UD_DATA: send.bytes,
            DCNT_EP_RECV_UD: counters.received.count,
            DCNT_EP_RECV_UD_DATA: counters.received.bytes,
        },
    };
    readings.extend(readings! {
        DCNT_EP_CONNECT: counters.connects,
        DCNT_EP_DISCONNECT: counters.disconnects,
        DCNT_EP_POST_RECV: receive.count,
        DCNT_EP_POST_RECV_DATA: receive.bytes,
    });
    readings
}

fn of_dispatcher(evd: &DatEvd) -> Vec<Reading> {
    let counters = evd.core.counters();
    readings! {
        DCNT_EVD_WAIT: counters.waits,
        DCNT_EVD_WAIT_BLOCKED: counters.blocked_waits,
        DCNT_EVD_DEQUEUE: counters.found + counters.not_found,
        DCNT_EVD_DEQUEUE_FOUND: counters.found,
        DCNT_EVD_DEQUEUE_NOT_FOUND: counters.not_found,
    }
}

/// The numbers that `wanted` stands for, and their readings since the last reset.
fn read(raw: DAT_HANDLE, wanted: c_int, reset: bool) -> Result<(std::ops::Range<u32>, Vec<Reading>)> {
    let wanted = count(wanted, 2)? as u32;
    let select = |all, mut readings: Vec<Reading>, CounterBaseline(baseline): &CounterBaseline| {
        require(wanted <= all, Failure::argument(2))?;
        let numbers = if wanted == all { 0..all } else { wanted..wanted + 1 };
        readings.retain(|(number, ..)| numbers.contains(number));
        let mut baseline = lock(baseline);
        for (number, _, value) in &mut readings {
            let base = baseline.entry(*number).or_default();
            (*value, *base) = (value.saturating_sub(*base), if reset { *value } else { *base });
        }
        Ok((numbers, readings))
    };
    if let Ok(opened) = handle::get::<IaHandle>(raw) {
        select(DCNT_IA_ALL_COUNTERS, opened.ia.counters.read(), &opened.ia.counters.baseline)
    } else if let Ok(endpoint) = handle::get::<DatEp>(raw) {
        select(DCNT_EP_ALL_COUNTERS, of_endpoint(&endpoint), &endpoint.baseline)
    } else {
        handle::get::<DatEvd>(raw).and_then(|evd| select(DCNT_EVD_ALL_COUNTERS, of_dispatcher(&evd), &evd.baseline))
    }
}

/// # Safety
/// `out` is null, or has room for the one counter or for all the object's.
pub unsafe fn query(raw: DAT_HANDLE, wanted: c_int, out: *mut u64, reset: bool) -> Result {
    require(!out.is_null(), Failure::argument(3))?;
    let (numbers, readings) = read(raw, wanted, reset)?;
    for (index, wanted) in numbers.enumerate() {
        let reading = readings.iter().find(|(number, ..)| *number == wanted);
        // SAFETY: `out` has room for every counter that `numbers` names.
        unsafe { Out::optional(out.add(index)) }.set(reading.map_or(0, |(.., value)| *value));
    }
    Ok(())
}

/// Prints those that are not 0, through the stream that the program's own lines take.
pub fn print(raw: DAT_HANDLE, wanted: c_int, reset: bool) -> Result {
    for (_, name, value) in read(raw, wanted, reset)?.1.into_iter().filter(|(.., value)| *value != 0) {
        let line = CString::new(format!("{name} = {value}")).unwrap_or_default();
        // SAFETY: a `CString` is terminated.
        unsafe { libc::puts(line.as_ptr()) };
    }
    Ok(())
}
