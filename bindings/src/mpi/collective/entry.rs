//! The entries of the collectives. Each is blocking, immediate or persistent, and each of those has a second form for
//! large counts, which matches the first in a call.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use super::call::{Mode, carry, carry_with_request};
use super::{copy, neighbor, reduce};
use crate::mpi::abi::{Handle, RawHandle};
use crate::mpi::diagnosis::Arguments;
use crate::mpi::entry::Entry;
use crate::mpi::host::Function;

type Address = *mut c_void;

/// Gives the entry `MPI_$name`. In `$body`, `$host` calls the host's function with the same arguments.
macro_rules! entry {
    ($name:expr, ($($argument:ident: $type:ty),*), |$host:ident| $body:expr) => {{
        static HOST: Function = Function::new(concat!("PMPI_", $name, "\0"));
        type Signature = unsafe extern "C-unwind" fn($($type),*) -> c_int;

        unsafe extern "C-unwind" fn entry($($argument: $type),*) -> c_int {
            // SAFETY: the host's function has the standard's signature, and gets the program's own arguments.
            let $host = || unsafe { mem::transmute::<*const (), Signature>(HOST.address())($($argument),*) };
            // SAFETY: the thread is in this call, whose arguments are as the standard requires.
            unsafe { $body }
        }
        ($name, entry as *const ())
    }};
}

/// Picks a call's [`Arguments`] out by their names. Each is given twice: to match, and to use.
macro_rules! arguments {
    ($row:expr;) => { Arguments { row: $row, root: None, reduces: false, count: None, datatype: None } };
    ($row:expr; root $it:ident $($rest:ident)*) => { Arguments { root: Some($it), ..arguments!($row; $($rest)*) } };
    ($row:expr; op $it:ident $($rest:ident)*) => { Arguments { reduces: true, ..arguments!($row; $($rest)*) } };
    ($row:expr; count $it:ident $($rest:ident)*) => {
        Arguments { count: Some($it.into()), ..arguments!($row; $($rest)*) }
    };
    ($row:expr; datatype $it:ident $($rest:ident)*) => {
        Arguments { datatype: Some($it), ..arguments!($row; $($rest)*) }
    };
    ($row:expr; $other:ident $it:ident $($rest:ident)*) => { arguments!($row; $($rest)*) };
}

/// Gives the three entries of a collective, for one width of counts.
macro_rules! forms {
    ($name:ident $immediate:ident $suffix:literal, $attempt:path, ($($argument:ident: $type:ty),*)) => {{
        const ROW: usize = 3 * Kind::$name as usize;
        [
            entry!(concat!(stringify!($name), $suffix), ($($argument: $type,)* comm: RawHandle), |host| {
                let form = (Mode::Blocking, ptr::null_mut());
                carry(arguments!(ROW; $($argument $argument)*), form, comm.get(), #[inline(always)] |call| $attempt(call, $($argument.into()),*), host)
            }),
            entry!(
                concat!(stringify!($immediate), $suffix),
                ($($argument: $type,)* comm: RawHandle, request: *mut Handle),
                |host| {
                    let form = (Mode::Immediate, request);
                    let arguments = arguments!(ROW + 1; $($argument $argument)*);
                    carry_with_request(arguments, form, comm.get(), &|call| $attempt(call, $($argument.into()),*), &host)
                }
            ),
            entry!(
                concat!(stringify!($name), "_init", $suffix),
                ($($argument: $type,)* comm: RawHandle, info: RawHandle, request: *mut Handle),
                |host| {
                    let form = (Mode::Persistent, request);
                    let arguments = arguments!(ROW + 2; $($argument $argument)*);
                    carry_with_request(arguments, form, comm.get(), &|call| $attempt(call, $($argument.into()),*), &host)
                }
            ),
        ]
    }};
}

macro_rules! collectives {
    ($($name:ident $immediate:ident => $attempt:path[$($argument:ident: $type:ty),*];)*) => {
        /// The rows of the report, without `MPI_`.
        pub const NAMES: &[&str] =
            &[$(stringify!($name), stringify!($immediate), concat!(stringify!($name), "_init")),*];

        #[allow(non_camel_case_types)]
        enum Kind {
            $($name),*
        }

        /// Routed if the job's collectives are Hawser's.
        pub fn entries() -> Vec<Entry> {
            let narrow = {
                type Count = c_int;
                type Displacement = c_int;
                [$(forms!($name $immediate "", $attempt, ($($argument: $type),*))),*]
            };
            let wide = {
                type Count = i64;
                type Displacement = isize;
                [$(forms!($name $immediate "_c", $attempt, ($($argument: $type),*))),*]
            };
            // A barrier has no counts.
            [narrow.as_flattened(), wide[1..].as_flattened()].concat()
        }
    };
}

/// The calls that give the host work to do later, in a job whose collectives are the host's.
pub fn immediate_names() -> impl Iterator<Item = String> {
    entries().into_iter().skip(1).step_by(3).map(|(name, _)| name.to_owned())
}

collectives! {
    Barrier Ibarrier => copy::barrier[];
    Bcast Ibcast => copy::bcast[buffer: Address, count: Count, datatype: RawHandle, root: c_int];
    Reduce Ireduce => reduce::reduce[
        input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle, root: c_int
    ];
    Allreduce Iallreduce => reduce::allreduce[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Reduce_scatter Ireduce_scatter => reduce::reduce_scatter[
        input: Address, output: Address, counts: *const Count, datatype: RawHandle, op: RawHandle
    ];
    Reduce_scatter_block Ireduce_scatter_block => reduce::reduce_scatter_block[
        input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle
    ];
    Scan Iscan => reduce::scan[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Exscan Iexscan => reduce::exscan[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Gather Igather => copy::gather[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Gatherv Igatherv => copy::gatherv[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle, root: c_int
    ];
    Scatter Iscatter => copy::scatter[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Scatterv Iscatterv => copy::scatterv[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Allgather Iallgather => copy::allgather[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Allgatherv Iallgatherv => copy::allgatherv[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Alltoall Ialltoall => copy::alltoall[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Alltoallv Ialltoallv => copy::alltoallv[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Alltoallw Ialltoallw => copy::alltoallw[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_types: *const Handle,
        output: Address, received: *const Count, received_at: *const Displacement, received_types: *const Handle
    ];
    Neighbor_allgather Ineighbor_allgather => neighbor::allgather[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Neighbor_allgatherv Ineighbor_allgatherv => neighbor::allgatherv[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Neighbor_alltoall Ineighbor_alltoall => neighbor::alltoall[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Neighbor_alltoallv Ineighbor_alltoallv => neighbor::alltoallv[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Neighbor_alltoallw Ineighbor_alltoallw => neighbor::alltoallw[
        input: Address, sent: *const Count, sent_at: *const isize, sent_types: *const Handle,
        output: Address, received: *const Count, received_at: *const isize, received_types: *const Handle
    ];
}
