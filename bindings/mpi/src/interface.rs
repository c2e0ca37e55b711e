//! What `libhawser-mpi.so` and `libhawser.so` share. Both compile this file.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64};

/// The function of `libhawser.so` that takes a [`Preload`], and null or why some calls may bypass that library.
#[allow(dead_code, reason = "libhawser.so defines it by an attribute")]
pub const ATTACH: &CStr = c"hawser_mpi_attach";

/// Whether this process is rank 0 or alone, as far as the launcher's variables tell. It speaks for a job whose MPI
/// cannot be asked.
pub fn seems_first_rank() -> bool {
    let ranks = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID"];
    ranks.into_iter().find_map(std::env::var_os).is_none_or(|rank| rank == "0")
}

/// Whether `HAWSER_LINKS` is set, which makes running without Hawser an error.
pub fn is_hawser_demanded() -> bool {
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == b',';
    std::env::var_os("HAWSER_LINKS").is_some_and(|links| !links.as_encoded_bytes().iter().all(is_blank))
}

/// The line that says why a job runs without Hawser, or why it may not.
pub fn notice(why: &str, is_demanded: bool) -> String {
    if is_demanded {
        format!("hawser: HAWSER_LINKS demands Hawser, but {why}. Unset it to let the job run on its MPI alone.\n")
    } else {
        format!("hawser: this job runs without Hawser: {why}\n")
    }
}

/// Writes to standard error in one piece, so that the lines of ranks do not mix.
pub fn say(text: &str) {
    // With no standard error there is nobody to tell.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// Says why Hawser cannot be used, and ends the process if it is demanded.
pub fn stand_aside(why: &str, is_speaker: bool) {
    let is_demanded = is_hawser_demanded();
    if is_speaker || is_demanded {
        say(&notice(why, is_demanded));
    }
    if is_demanded {
        std::process::exit(1);
    }
}

/// Changes whenever [`Preload`] or its list of calls does.
pub const VERSION: u32 = 3;

/// The bits in a call's number, which is never 0.
pub const CALL_BITS: u32 = 9;

/// Routed as if it were a call, to a [`CorrectAttribute`].
pub const FORTRAN_WINDOW_ATTRIBUTE: &str = "Win_get_attr in Fortran";

/// May change the value that the MPI's Fortran binding has found for an attribute of a window.
pub type CorrectAttribute = extern "C" fn(window: c_int, key: c_int, value: &mut isize);

/// The services of the preloaded library. Names are C strings, and addresses are 0 for none.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Preload {
    /// Its [`VERSION`].
    pub version: u32,
    /// The MPI's own definition of a symbol, even of one that the preloaded library hides.
    pub lookup: unsafe extern "C" fn(name: *const c_char) -> usize,
    /// Sends the call `MPI_name` to `function`, or with 0 back to the MPI. A call that the MPI lacks stays absent.
    pub route: unsafe extern "C" fn(name: *const c_char, function: usize),
    /// Has `callback` run before each call of `MPI_name`, unless that is routed.
    pub watch: unsafe extern "C" fn(name: *const c_char, callback: extern "C" fn()),
    /// The `MPI_` name of the call with this number, or null.
    pub name_of: extern "C" fn(number: usize) -> *const c_char,
    /// That of the calling thread.
    pub thread_record: extern "C" fn() -> *const ThreadRecord,
    /// Has the call with this number, if there is one, reported to `observer`. That is the same for all calls.
    pub observe: extern "C" fn(number: usize, observer: Observer),
}

/// Hears when calls begin and end, on their own threads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Observer {
    pub enter: extern "C" fn(number: usize),
    pub leave: extern "C" fn(number: usize),
}

/// What the preloaded library keeps for each thread.
#[derive(Default)]
#[repr(C)]
pub struct ThreadRecord {
    /// The numbers of its recent calls, with the newest lowest.
    pub recent: AtomicU64,
    /// Null, or a table that lasts for ever.
    pub skips: AtomicPtr<Skips>,
}

/// For each number, how many of a thread's next calls the [`Observer`] need not hear of.
pub type Skips = [AtomicU8; 1 << CALL_BITS];
