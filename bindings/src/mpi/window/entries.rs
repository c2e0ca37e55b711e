//! Puts, gets and accumulates, as programs call them.

use std::ffi::{c_int, c_void};

use super::operation::{Remote, Typed};
use super::{Outcome, Window, entry, require};
use crate::mpi::abi::{self, Handle, RawHandle};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::job;
use crate::mpi::request::{RequestId, State};

pub fn entries() -> Vec<Entry> {
    entries![
        Put => put::<c_int>,
        Put_c => put::<i64>,
        Rput => rput::<c_int>,
        Rput_c => rput::<i64>,
        Get => get::<c_int>,
        Get_c => get::<i64>,
        Rget => rget::<c_int>,
        Rget_c => rget::<i64>,
        Accumulate => accumulate::<c_int>,
        Accumulate_c => accumulate::<i64>,
        Raccumulate => raccumulate::<c_int>,
        Raccumulate_c => raccumulate::<i64>,
        Get_accumulate => get_accumulate::<c_int>,
        Get_accumulate_c => get_accumulate::<i64>,
        Rget_accumulate => rget_accumulate::<c_int>,
        Rget_accumulate_c => rget_accumulate::<i64>,
        Fetch_and_op => fetch_and_op::<c_int>,
        Compare_and_swap => compare_and_swap::<c_int>,
    ]
}

/// Defines the entries of a call and of its request form, which take these buffers, a target, and perhaps an operation.
macro_rules! with_and_without_request {
    (
        $name:ident = $call:ident, $rname:ident = $rcall:ident:
        $([$address:ident $count:ident $of:ident])+ $($op:ident)?, short = $short:ident
    ) => {
        entry! {
            #[target = rank]
            #[short = window.$short(
                $(Typed::new($address, $count.into(), $of),)+
                Remote { rank, displacement, count: count.into(), datatype: datatype.get() },
                $($op.get(),)?
            )]
            fn $name = $call(
                $($address: *mut c_void, $count: C, $of: RawHandle,)+
                rank: c_int, displacement: isize, count: C, datatype: RawHandle, $($op: RawHandle,)? window: RawHandle,
            ) on window {
                let target = Remote { rank, displacement, count: count.into(), datatype: datatype.get() };
                // SAFETY: these are the arguments of the call.
                window.$name($(unsafe { Typed::new($address, $count.into(), $of) },)+ target, $($op.get(),)? None)
            }
            #[target = rank]
            #[short = window.with_complete_request(request, || window.$short(
                $(Typed::new($address, $count.into(), $of),)+
                Remote { rank, displacement, count: count.into(), datatype: datatype.get() },
                $($op.get(),)?
            ))]
            fn $rname = $rcall(
                $($address: *mut c_void, $count: C, $of: RawHandle,)+
                rank: c_int, displacement: isize, count: C, datatype: RawHandle, $($op: RawHandle,)? window: RawHandle,
                request: *mut Handle,
            ) on window {
                let target = Remote { rank, displacement, count: count.into(), datatype: datatype.get() };
                // SAFETY: these are the arguments of the call, which may write its request.
                unsafe {
                    window.with_request(request, |id| {
                        window.$name($(Typed::new($address, $count.into(), $of),)+ target, $($op.get(),)? Some(id))
                    })
                }
            }
        }
    };
}

with_and_without_request!(put = Put, rput = Rput: [origin origin_count origin_type], short = put_short);
with_and_without_request!(get = Get, rget = Rget: [origin origin_count origin_type], short = get_short);
with_and_without_request!(
    accumulate = Accumulate, raccumulate = Raccumulate: [origin origin_count origin_type] op, short = accumulate_short
);
with_and_without_request!(
    get_accumulate = Get_accumulate, rget_accumulate = Rget_accumulate:
    [origin origin_count origin_type] [result result_count result_type] op, short = get_accumulate_short
);

entry! {
    #[target = rank]
    #[short = window.get_accumulate_short(
        Typed::new(origin, 1, datatype),
        Typed::new(result, 1, datatype),
        Remote { rank, displacement, count: 1, datatype: datatype.get() },
        op.get(),
    )]
    fn fetch_and_op = Fetch_and_op(
        origin: *mut c_void, result: *mut c_void, datatype: RawHandle,
        rank: c_int, displacement: isize, op: RawHandle, window: RawHandle,
    ) on window {
        // SAFETY: these are the arguments of the call.
        let [origin, result] = [origin, result].map(|address| unsafe { Typed::new(address, 1, datatype) });
        let target = Remote { rank, displacement, count: 1, datatype: datatype.get() };
        window.get_accumulate(origin, result, target, op.get(), None)
    }
    #[target = rank]
    #[short = window.compare_and_swap_short(
        [Typed::new(origin, 1, datatype), Typed::new(compare, 1, datatype), Typed::new(result, 1, datatype)],
        Remote { rank, displacement, count: 1, datatype: datatype.get() },
    )]
    fn compare_and_swap = Compare_and_swap(
        origin: *mut c_void, compare: *mut c_void, result: *mut c_void, datatype: RawHandle,
        rank: c_int, displacement: isize, window: RawHandle,
    ) on window {
        // SAFETY: these are the arguments of the call.
        let buffers = [origin, compare, result].map(|address| unsafe { Typed::new(address, 1, datatype) });
        window.compare_and_swap(buffers, Remote { rank, displacement, count: 1, datatype: datatype.get() })
    }
}

impl Window {
    /// Gives the program a complete request, if `short` makes the operation.
    ///
    /// # Safety
    ///
    /// `request` is null or writable.
    #[inline(always)]
    unsafe fn with_complete_request(&self, request: *mut Handle, short: impl FnOnce() -> Option<()>) -> Option<()> {
        (!request.is_null()).then(short)??;
        self.count_idle_call();
        // SAFETY: it is not null.
        unsafe { abi::get().write(request, 0, self.complete_request) };
        Some(())
    }

    /// Gives the program the request that `start` takes, or if it needs none, one that is complete.
    ///
    /// # Safety
    ///
    /// `request` is null or writable.
    unsafe fn with_request(
        &self,
        request: *mut Handle,
        start: impl FnOnce(&mut Option<RequestId>) -> Outcome,
    ) -> Outcome {
        require(!request.is_null())?;
        let mut id = None;
        let outcome = start(&mut id);
        let handle = id.map_or(self.complete_request, |id| {
            job::get().domain.with(|access| {
                let requests = access.sink();
                let handle = requests[id].handle();
                // The program gets no request from a call that fails.
                match &outcome {
                    Ok(()) => {}
                    Err(_) if requests[id].pending == 0 => requests.release(id),
                    Err(_) => requests[id].state = State::Detached,
                }
                handle
            })
        });
        self.count_idle_call();
        // SAFETY: it is not null.
        outcome.map(|()| unsafe { abi::get().write(request, 0, handle) })
    }
}
