//! The names that this library exports.
//!
//! Every argument of these calls, and every result, takes one word. So a jump needs to know only how many there are.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Acquire;

use crate::call::{Call, Name};
use crate::interface::CALL_BITS;
use crate::observer::{self, Visit};
use crate::thread;

/// What a call gives if no library defines it. Any code but success serves.
const ABSENT: usize = usize::MAX;

/// Defines one name of a call, and the function that its first call goes to.
macro_rules! jump {
    ($symbol:expr, $name:expr, $first:ident, ($($argument:ident)*)) => {
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn $first($($argument: usize),*) -> usize {
            // SAFETY: the target is a definition of this call, and gets the caller's arguments.
            CALL.bind($name).map_or(ABSENT, |target| unsafe { as_function(target)($($argument),*) })
        }

        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C-unwind" fn export($($argument: usize),*) -> usize {
                thread::note_call::<NUMBER>();
                // SAFETY: the table holds only functions with this call's arguments.
                unsafe { as_function(CALL.targets[$name as usize].load(Acquire))($($argument),*) }
            }
        };
    };
}

macro_rules! call {
    ($name:ident ($($argument:ident)*)) => {{
        type Function = unsafe extern "C-unwind" fn($($argument: usize),*) -> usize;

        #[inline(always)]
        unsafe fn as_function(target: *mut ()) -> Function {
            // SAFETY: the caller gives the address of such a function.
            unsafe { std::mem::transmute::<*mut (), Function>(target) }
        }

        const NUMBER: usize = Number::$name as usize;

        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn observed($($argument: usize),*) -> usize {
            if observer::is_skipped(NUMBER) {
                // SAFETY: it is Hawser's function for this call, or the MPI's.
                return unsafe { as_function(CALL.below_observer.load(Acquire))($($argument),*) };
            }
            // SAFETY: these are the call's own arguments.
            unsafe { visited($($argument),*) }
        }

        // It is a function of its own, so that a call that is skipped saves no register.
        #[allow(clippy::too_many_arguments)]
        #[inline(never)]
        unsafe extern "C-unwind" fn visited($($argument: usize),*) -> usize {
            let _visit = Visit::begin(NUMBER);
            // SAFETY: the observer leads to a function with this call's arguments.
            unsafe { as_function(CALL.below_observer.load(Acquire))($($argument),*) }
        }

        jump!(concat!("MPI_", stringify!($name)), Name::Mpi, first_mpi, ($($argument)*));
        jump!(concat!("PMPI_", stringify!($name)), Name::Pmpi, first_pmpi, ($($argument)*));
        static CALL: Call = Call::new(
            concat!("PMPI_", stringify!($name), "\0"),
            [first_mpi as *mut (), first_pmpi as *mut ()],
            observed as *mut (),
        );
        &CALL
    }};
}

/// Each row has some arguments, and the calls that take so many.
macro_rules! calls {
    ($($arguments:tt: $($name:ident)*;)*) => {
        pub static CALLS: &[&Call] = &[$($(call!($name $arguments),)*)*];

        /// A call's place in [`CALLS`], from 1.
        #[allow(non_camel_case_types)]
        enum Number {
            _None,
            $($($name,)*)*
            End,
        }
        const _: () = assert!(Number::End as usize <= 1 << CALL_BITS);
    };
}

calls! {
    // Starting and ending
    (): Finalize;
    (session): Session_finalize;
    (count words): Init;
    (info handler session): Session_init;
    (count words wanted provided): Init_thread;

    // Making communicators
    (comm new): Comm_dup;
    (comm name): Comm_set_name;
    (comm a b): Comm_dup_with_info Comm_idup Comm_create Cart_sub;
    (comm a b c): Comm_idup_with_info Comm_split Comm_create_group;
    (from a b c new): Comm_split_type Comm_create_from_group;
    (comm a b c reorder new): Cart_create Graph_create;
    (comm count sources degrees targets weights info reorder new): Dist_graph_create;
    (comm ins sources in_weights outs targets out_weights info reorder new): Dist_graph_create_adjacent;

    // Messages
    (buffer count datatype rank tag comm): Send Send_c Bsend Bsend_c Rsend Rsend_c Ssend Ssend_c;
    (buffer count datatype rank tag comm output):
        Isend Isend_c Ibsend Ibsend_c Irsend Irsend_c Issend Issend_c Recv Recv_c Irecv Irecv_c
        Send_init Send_init_c Bsend_init Bsend_init_c Rsend_init Rsend_init_c Ssend_init Ssend_init_c
        Recv_init Recv_init_c;
    (input sent sent_type to sent_tag buffer received received_type from received_tag comm output):
        Sendrecv Sendrecv_c Isendrecv Isendrecv_c;
    (buffer count datatype to sent_tag from received_tag comm output):
        Sendrecv_replace Sendrecv_replace_c Isendrecv_replace Isendrecv_replace_c;
    (rank tag comm status): Probe;
    (rank tag comm output status): Iprobe Mprobe;
    (rank tag comm found message status): Improbe;
    (buffer count datatype message output): Mrecv Mrecv_c Imrecv Imrecv_c;
    (buffer size): Buffer_attach Buffer_attach_c Buffer_detach Buffer_detach_c;
    (owner buffer size):
        Comm_attach_buffer Comm_attach_buffer_c Comm_detach_buffer Comm_detach_buffer_c
        Session_attach_buffer Session_attach_buffer_c;
    (): Buffer_flush;
    (comm): Comm_flush_buffer;

    // Requests
    (handle):
        Start Cancel Comm_disconnect Request_free Request_c2f Request_f2c Request_toint Request_fromint
        Message_c2f Message_f2c Message_toint Message_fromint;
    (handle): Op_free Type_free;
    (a b): Wait Startall;
    (a b status): Test Request_get_status Waitall;
    (count requests output statuses): Testall Request_get_status_all Waitany;
    (count requests a b statuses): Testany Request_get_status_any Waitsome Testsome Request_get_status_some;

    // Blocking collectives
    (comm): Barrier;
    (buffer count datatype root comm): Bcast Bcast_c;
    (input output count datatype op comm):
        Allreduce Allreduce_c Reduce_scatter Reduce_scatter_c Reduce_scatter_block Reduce_scatter_block_c
        Scan Scan_c Exscan Exscan_c;
    (a b c d e f comm):
        Reduce Reduce_c Allgather Allgather_c Alltoall Alltoall_c
        Neighbor_allgather Neighbor_allgather_c Neighbor_alltoall Neighbor_alltoall_c;
    (a b c d e f g comm):
        Gather Gather_c Scatter Scatter_c Allgatherv Allgatherv_c Neighbor_allgatherv Neighbor_allgatherv_c;
    (a b c d e f g h comm):
        Gatherv Gatherv_c Scatterv Scatterv_c Alltoallv Alltoallv_c Alltoallw Alltoallw_c
        Neighbor_alltoallv Neighbor_alltoallv_c Neighbor_alltoallw Neighbor_alltoallw_c;

    // Non-blocking collectives
    (comm request): Ibarrier;
    (buffer count datatype root comm request): Ibcast Ibcast_c;
    (input output count datatype op comm request):
        Iallreduce Iallreduce_c Ireduce_scatter Ireduce_scatter_c Ireduce_scatter_block Ireduce_scatter_block_c
        Iscan Iscan_c Iexscan Iexscan_c;
    (a b c d e f comm request):
        Ireduce Ireduce_c Iallgather Iallgather_c Ialltoall Ialltoall_c
        Ineighbor_allgather Ineighbor_allgather_c Ineighbor_alltoall Ineighbor_alltoall_c;
    (a b c d e f g comm request):
        Igather Igather_c Iscatter Iscatter_c Iallgatherv Iallgatherv_c Ineighbor_allgatherv Ineighbor_allgatherv_c;
    (a b c d e f g h comm request):
        Igatherv Igatherv_c Iscatterv Iscatterv_c Ialltoallv Ialltoallv_c Ialltoallw Ialltoallw_c
        Ineighbor_alltoallv Ineighbor_alltoallv_c Ineighbor_alltoallw Ineighbor_alltoallw_c;

    // Persistent collectives
    (comm info request): Barrier_init;
    (buffer count datatype root comm info request): Bcast_init Bcast_init_c;
    (input output count datatype op comm info request):
        Allreduce_init Allreduce_init_c Reduce_scatter_init Reduce_scatter_init_c
        Reduce_scatter_block_init Reduce_scatter_block_init_c Scan_init Scan_init_c Exscan_init Exscan_init_c;
    (a b c d e f comm info request):
        Reduce_init Reduce_init_c Allgather_init Allgather_init_c Alltoall_init Alltoall_init_c
        Neighbor_allgather_init Neighbor_allgather_init_c Neighbor_alltoall_init Neighbor_alltoall_init_c;
    (a b c d e f g comm info request):
        Gather_init Gather_init_c Scatter_init Scatter_init_c Allgatherv_init Allgatherv_init_c
        Neighbor_allgatherv_init Neighbor_allgatherv_init_c;
    (a b c d e f g h comm info request):
        Gatherv_init Gatherv_init_c Scatterv_init Scatterv_init_c Alltoallv_init Alltoallv_init_c
        Alltoallw_init Alltoallw_init_c Neighbor_alltoallv_init Neighbor_alltoallv_init_c
        Neighbor_alltoallw_init Neighbor_alltoallw_init_c;

    // Windows
    (a b c): Win_create_dynamic Win_attach;
    (a b c d e window): Win_create Win_create_c Win_allocate Win_allocate_c Win_allocate_shared Win_allocate_shared_c;
    (window): Win_free Win_complete Win_wait Win_unlock_all Win_flush_all Win_flush_local_all Win_sync;
    (a b): Win_fence Win_test Win_lock_all Win_unlock Win_flush Win_flush_local Win_detach Win_get_group;
    (group assertion window): Win_post Win_start;
    (a b c d): Win_lock Win_get_attr;
    (window rank size unit base): Win_shared_query Win_shared_query_c;
    (a b c d e f window): Fetch_and_op Compare_and_swap;
    (a b c d e f g window): Put Put_c Get Get_c;
    (a b c d e f g h i): Rput Rput_c Rget Rget_c Accumulate Accumulate_c;
    (a b c d e f g op window request): Raccumulate Raccumulate_c;
    (a b c d e f g h i j op window): Get_accumulate Get_accumulate_c;
    (a b c d e f g h i j op window request): Rget_accumulate Rget_accumulate_c;

    // The ways to an intercommunicator
    (port info root comm new): Comm_accept Comm_connect;
    (comm leader bridge other_leader tag new): Intercomm_create;
    (a b c d e f g h): Comm_spawn Intercomm_create_from_groups;
    (count commands arguments sizes infos root comm new codes): Comm_spawn_multiple;
    (socket new): Comm_join;
    (comm high new): Intercomm_merge;

    // Collective calls on files
    (file): File_close File_sync;
    (file a): File_set_size File_preallocate File_set_info File_set_atomicity;
    (file a b):
        File_seek_shared File_read_all_end File_write_all_end File_read_at_all_end File_write_at_all_end
        File_read_ordered_end File_write_ordered_end;
    (file buffer count datatype):
        File_read_all_begin File_read_all_begin_c File_write_all_begin File_write_all_begin_c
        File_read_ordered_begin File_read_ordered_begin_c File_write_ordered_begin File_write_ordered_begin_c;
    (a b c d e):
        File_open File_read_all File_read_all_c File_write_all File_write_all_c
        File_read_ordered File_read_ordered_c File_write_ordered File_write_ordered_c
        File_read_at_all_begin File_read_at_all_begin_c File_write_at_all_begin File_write_at_all_begin_c;
    (file a b c d e): File_set_view File_read_at_all File_read_at_all_c File_write_at_all File_write_at_all_c;
}

pub fn numbered(number: usize) -> Option<&'static Call> {
    CALLS.get(number.checked_sub(1)?).copied()
}

/// The call whose name, without a prefix, is `stem`.
pub fn find(stem: &[u8]) -> Option<&'static Call> {
    static BY_NAME: LazyLock<Vec<&Call>> = LazyLock::new(|| {
        let mut calls = CALLS.to_vec();
        calls.sort_unstable_by_key(|call| call.stem());
        calls
    });
    BY_NAME.binary_search_by_key(&stem, |call| call.stem()).ok().map(|index| BY_NAME[index])
}

/// The call that defines `symbol`, under either of its names.
pub fn find_symbol(symbol: &[u8]) -> Option<&'static Call> {
    find(symbol.strip_prefix(b"MPI_").or_else(|| symbol.strip_prefix(b"PMPI_"))?)
}
