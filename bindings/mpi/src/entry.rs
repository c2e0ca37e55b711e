//! The names that this library exports.
//!
//! Each collective is taken at its `PMPI_` name, below any profiler, and where the Fortran bindings of Open MPI and
//! some of MPICH's arrive. Its `MPI_` name leads there, by way of a profiler if one was loaded after this library.

use std::ffi::{CStr, c_int, c_void};
use std::slice;
use std::sync::OnceLock;

use crate::abi::Handle;
use crate::call::{Outcome, Stop, carry};
use crate::layer::{Layer, poll_mpi, say};
use crate::narrow::{self, Narrow};
use crate::pmpi::{ABSENT, Next, c_name};
use crate::symbols::Symbol;
use crate::{movers, reductions};

/// An argument with a count or a displacement for each rank.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array<T>(pub *const T);

impl<T: Copy + TryInto<i64>> Array<T> {
    /// # Safety
    ///
    /// It is null, or has `ranks` items while they are read.
    pub unsafe fn items<'a>(self, ranks: usize) -> Outcome<impl Iterator<Item = i64> + 'a>
    where
        T: 'a,
    {
        Stop::unless(!self.0.is_null())?;
        // SAFETY: as the caller promises.
        Ok(unsafe { slice::from_raw_parts(self.0, ranks) }.iter().map(|&item| item.try_into().unwrap_or(-1)))
    }
}

/// The next definition of an `MPI_` name, unless it is just MPI's alias for `real`. That is a profiler's, or the stub
/// of a program that was built without MPI.
fn detour(name: &CStr, real: &Next) -> Option<Symbol> {
    Symbol::next(name).filter(|next| real.get().is_none_or(|real| !next.is_beside(real)))
}

#[cold]
fn absent(name: &str) -> c_int {
    say(&format!("hawser: the program called {name}, but has loaded no MPI that defines it\n"));
    ABSENT
}

/// Exports `MPI_$name` and `PMPI_$name`. The latter is `$body`, in which `$mpi` calls MPI's own. If there is no such
/// function, both are `$missing`.
macro_rules! export {
    ($name:expr, ($($argument:ident: $type:ty),*), |$mpi:ident| $body:expr, $missing:expr) => {
        const _: () = {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static REAL: Next = Next::new(c_name!("PMPI_", $name));
            static DETOUR: OnceLock<Option<Symbol>> = OnceLock::new();

            #[unsafe(export_name = concat!("MPI_", $name))]
            unsafe extern "C-unwind" fn public($($argument: $type),*) -> c_int {
                // SAFETY: every definition has the standard's signature, and MPI's rules hold for the arguments.
                unsafe {
                    match *DETOUR.get_or_init(|| detour(c_name!("MPI_", $name), &REAL)) {
                        Some(detour) => detour.function::<Function>()($($argument),*),
                        None => below($($argument),*),
                    }
                }
            }

            #[unsafe(export_name = concat!("PMPI_", $name))]
            unsafe extern "C-unwind" fn profiled($($argument: $type),*) -> c_int {
                // SAFETY: by MPI's rules.
                unsafe { below($($argument),*) }
            }

            #[inline(never)]
            #[allow(clippy::too_many_arguments)]
            unsafe extern "C-unwind" fn below($($argument: $type),*) -> c_int {
                // SAFETY: as in `public`.
                unsafe {
                    let Some(real) = REAL.get() else { return $missing };
                    let $mpi = || real.function::<Function>()($($argument),*);
                    $body
                }
            }
        };
    };
}

/// Each argument is listed but the last, which is the communicator.
macro_rules! collectives {
    ($($name:ident => $attempt:path[$($argument:ident: $type:ty),*];)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(non_camel_case_types)]
        pub enum Kind {
            Barrier,
            $($name),*
        }

        impl Kind {
            pub const ALL: &[Self] = &[Self::Barrier, $(Self::$name),*];
        }

        $(
            const _: () = {
                #[allow(dead_code)]
                type Count = c_int;
                #[allow(dead_code)]
                type Displacement = c_int;
                export!(
                    stringify!($name),
                    ($($argument: $type,)* comm: Handle),
                    |mpi| carry(Kind::$name, comm, #[inline(always)] |call| $attempt(call, $($argument),*), mpi),
                    absent(concat!("MPI_", stringify!($name)))
                );
            };

            // MPI 4's form for large counts, which matches the other in a collective.
            const _: () = {
                #[allow(dead_code)]
                type Count = i64;
                #[allow(dead_code)]
                type Displacement = isize;
                export!(
                    concat!(stringify!($name), "_c"),
                    ($($argument: $type,)* comm: Handle),
                    |mpi| carry(Kind::$name, comm, #[inline(always)] |call| $attempt(call, $($argument),*), mpi),
                    {
                        static OLDER: OnceLock<Option<Symbol>> = OnceLock::new();
                        let older = OLDER.get_or_init(|| Symbol::global(c_name!("MPI_", stringify!($name))));
                        let Some(older) = older else { return ABSENT };
                        let older = older.function::<unsafe extern "C-unwind" fn($(<$type as Narrow>::To,)* Handle) -> c_int>();
                        let ranks = || narrow::ranks(Kind::$name, comm);
                        narrow::or_refuse(comm, || Some(older($(<$type>::pass(&$argument.narrow(ranks)?),)* comm)))
                    }
                );
            };
        )*
    };
}

type Buffer = *mut c_void;

/// One poll may take just one message.
const POLLS_TO_CATCH_UP: usize = 4;

export!("Finalize", (), |mpi| Layer::finalize(mpi), absent("MPI_Finalize"));
export!("Comm_free", (comm: *mut Handle), |mpi| Layer::free(comm, mpi), absent("MPI_Comm_free"));
export!("Comm_disconnect", (comm: *mut Handle), |mpi| Layer::free(comm, mpi), absent("MPI_Comm_disconnect"));

// Programs take a barrier to have delivered what was sent before it, and MPICH answers this call before it polls.
export!(
    "Win_test",
    (window: Handle, flag: *mut c_int),
    |mpi| {
        (0..POLLS_TO_CATCH_UP).for_each(|_| poll_mpi(std::ptr::null_mut()));
        mpi()
    },
    absent("MPI_Win_test")
);

export!(
    "Barrier",
    (comm: Handle),
    |mpi| carry(Kind::Barrier, comm, #[inline(always)] |call| movers::barrier(call), mpi),
    absent("MPI_Barrier")
);

collectives! {
    Bcast => movers::bcast[buffer: Buffer, count: Count, datatype: Handle, root: c_int];
    Reduce => reductions::reduce[input: Buffer, output: Buffer, count: Count, datatype: Handle, op: Handle, root: c_int];
    Allreduce => reductions::allreduce[input: Buffer, output: Buffer, count: Count, datatype: Handle, op: Handle];
    Reduce_scatter => reductions::reduce_scatter[
        input: Buffer, output: Buffer, counts: Array<Count>, datatype: Handle, op: Handle
    ];
    Reduce_scatter_block => reductions::reduce_scatter_block[
        input: Buffer, output: Buffer, count: Count, datatype: Handle, op: Handle
    ];
    Scan => reductions::scan[input: Buffer, output: Buffer, count: Count, datatype: Handle, op: Handle];
    Exscan => reductions::exscan[input: Buffer, output: Buffer, count: Count, datatype: Handle, op: Handle];
    Gather => movers::gather[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Count, received_type: Handle, root: c_int
    ];
    Gatherv => movers::gatherv[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Array<Count>, received_at: Array<Displacement>, received_type: Handle, root: c_int
    ];
    Scatter => movers::scatter[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Count, received_type: Handle, root: c_int
    ];
    Scatterv => movers::scatterv[
        input: Buffer, sent: Array<Count>, sent_at: Array<Displacement>, sent_type: Handle,
        output: Buffer, received: Count, received_type: Handle, root: c_int
    ];
    Allgather => movers::allgather[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Count, received_type: Handle
    ];
    Allgatherv => movers::allgatherv[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Array<Count>, received_at: Array<Displacement>, received_type: Handle
    ];
    Alltoall => movers::alltoall[
        input: Buffer, sent: Count, sent_type: Handle,
        output: Buffer, received: Count, received_type: Handle
    ];
    Alltoallv => movers::alltoallv[
        input: Buffer, sent: Array<Count>, sent_at: Array<Displacement>, sent_type: Handle,
        output: Buffer, received: Array<Count>, received_at: Array<Displacement>, received_type: Handle
    ];
    Alltoallw => movers::alltoallw[
        input: Buffer, sent: Array<Count>, sent_at: Array<Displacement>, sent_types: *const Handle,
        output: Buffer, received: Array<Count>, received_at: Array<Displacement>, received_types: *const Handle
    ];
}
