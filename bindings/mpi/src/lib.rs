//! `libhawser-mpi.so`: preloaded, it leads a program's MPI calls to `libhawser.so`.
//!
//! Each exported name is one jump through a table. A call goes to the MPI's own function until `libhawser.so`, which
//! is opened by the first call, routes it elsewhere. A process without MPI is left alone, but that one
//! which links libfabric gets Hawser's provider.

mod call;
mod capture;
mod dlsym;
mod elf;
mod exports;
mod fortran;
mod hawser;
mod host;
mod interface;
mod libfabric;
mod observer;
mod thread;

use host::Host;

/// A program that links MPI may ask `dlsym` for its functions before it calls any.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn find_linked_mpi() {
        if Host::is_linked() {
            Host::get();
        }
    }
    find_linked_mpi
};

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn notice_bypass() {
        if !hawser::was_wanted() && host::has_run_unseen() && interface::seems_first_rank() {
            let why =
                "the program loaded its MPI and took MPI_Init from it directly; add the MPI's library to LD_PRELOAD";
            interface::say(&interface::notice(why, false));
        }
    }
    notice_bypass
};
