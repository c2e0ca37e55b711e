//! The entries of the collectives. Each has a second form for large counts, and the two match in a call.

use std::ffi::{c_int, c_void};

use super::call::carry;
use super::{copy, reduce};
use crate::mpi::abi::{Handle, RawHandle};
use crate::mpi::entry::Entry;
use crate::mpi::host::Function;

type Address = *mut c_void;

/// Gives the entry `MPI_$name$suffix`, whose last argument is the communicator.
macro_rules! entry {
    ($name:ident $suffix:literal, $attempt:path, ($($argument:ident: $type:ty),*)) => {{
        const NAME: &str = concat!(stringify!($name), $suffix);
        static HOST: Function = Function::new(concat!("PMPI_", stringify!($name), $suffix, "\0"));
        type Signature = unsafe extern "C-unwind" fn($($type,)* RawHandle) -> c_int;

        unsafe extern "C-unwind" fn entry($($argument: $type,)* comm: RawHandle) -> c_int {
            // SAFETY: the host's function has the standard's signature, and gets the program's own arguments.
            let host = || unsafe { std::mem::transmute::<*const (), Signature>(HOST.address())($($argument,)* comm) };
            // SAFETY: the thread is in this call, whose arguments are as the standard requires.
            unsafe { carry(Row::$name as usize, comm.get(), |call| $attempt(call, $($argument.into()),*), host) }
        }
        (NAME, entry as *const ())
    }};
}

macro_rules! collectives {
    ($($name:ident => $attempt:path[$($argument:ident: $type:ty),*];)*) => {
        /// The rows of the report, without `MPI_`.
        pub const NAMES: &[&str] = &["Barrier", $(stringify!($name)),*];

        #[allow(non_camel_case_types)]
        enum Row {
            Barrier,
            $($name),*
        }

        /// Routed if the job's collectives are Hawser's.
        pub fn entries() -> Vec<Entry> {
            let narrow = {
                type Count = c_int;
                type Displacement = c_int;
                [$(entry!($name "", $attempt, ($($argument: $type),*))),*]
            };
            let wide = {
                type Count = i64;
                type Displacement = isize;
                [$(entry!($name "_c", $attempt, ($($argument: $type),*))),*]
            };
            [&[entry!(Barrier "", copy::barrier, ())][..], &narrow, &wide].concat()
        }
    };
}

collectives! {
    Bcast => copy::bcast[buffer: Address, count: Count, datatype: RawHandle, root: c_int];
    Reduce => reduce::reduce[
        input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle, root: c_int
    ];
    Allreduce => reduce::allreduce[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Reduce_scatter => reduce::reduce_scatter[
        input: Address, output: Address, counts: *const Count, datatype: RawHandle, op: RawHandle
    ];
    Reduce_scatter_block => reduce::reduce_scatter_block[
        input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle
    ];
    Scan => reduce::scan[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Exscan => reduce::exscan[input: Address, output: Address, count: Count, datatype: RawHandle, op: RawHandle];
    Gather => copy::gather[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Gatherv => copy::gatherv[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle, root: c_int
    ];
    Scatter => copy::scatter[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Scatterv => copy::scatterv[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle, root: c_int
    ];
    Allgather => copy::allgather[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Allgatherv => copy::allgatherv[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Alltoall => copy::alltoall[
        input: Address, sent: Count, sent_type: RawHandle,
        output: Address, received: Count, received_type: RawHandle
    ];
    Alltoallv => copy::alltoallv[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_type: RawHandle,
        output: Address, received: *const Count, received_at: *const Displacement, received_type: RawHandle
    ];
    Alltoallw => copy::alltoallw[
        input: Address, sent: *const Count, sent_at: *const Displacement, sent_types: *const Handle,
        output: Address, received: *const Count, received_at: *const Displacement, received_types: *const Handle
    ];
}
