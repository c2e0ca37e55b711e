//! What this library keeps for its process, from the first collective to the end of `MPI_Finalize`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::OnceLock;

use crate::abi::{self, Abi, Handle};
use crate::communicator::Communicators;
use crate::datatype::Datatypes;
use crate::hawser::{self, Endpoint};
use crate::operation::Operations;
use crate::pmpi;
use crate::report::Report;
use crate::symbols::Symbol;

pub struct Layer {
    pub abi: Abi,
    pub communicators: Communicators,
    pub datatypes: Datatypes,
    pub operations: Operations,
    pub report: Option<Report>,
    world_rank: c_int,
    endpoint: OnceLock<Option<Endpoint>>,
}

static LAYER: OnceLock<Option<Layer>> = OnceLock::new();

impl Layer {
    /// `None` outside a running MPI whose ABI is known.
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        LAYER.get().map_or_else(Self::start, Option::as_ref)
    }

    #[cold]
    fn start() -> Option<&'static Self> {
        is_running().then(|| LAYER.get_or_init(Self::new).as_ref()).flatten()
    }

    fn new() -> Option<Self> {
        let abi = Abi::detect()?;
        // A failure is reported when the endpoint is wanted.
        let wants_report = hawser::api().and_then(|api| api.switch(c"HAWSER_REPORT")) == Ok(Some(true));
        Some(Self {
            communicators: Communicators::new()?,
            datatypes: Datatypes::new(&abi),
            operations: Operations::new(&abi),
            report: wants_report.then(Report::default),
            // SAFETY: MPI is running.
            world_rank: pmpi::output(|rank| unsafe { pmpi::Comm_rank(abi.comm_world, rank) })?,
            endpoint: OnceLock::new(),
            abi,
        })
    }

    /// Opens the endpoint on first use, unless this rank wants MPI to keep its collectives.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        let open = || {
            let api = hawser::api()?;
            let is_wanted = api.switch(c"HAWSER_COLLECTIVES")?.unwrap_or_else(|| !takes_gpu_buffers());
            is_wanted.then(|| Endpoint::open(api)).transpose()
        };
        let warn = |why: String| {
            say(&format!("hawser: MPI keeps its own collectives: {why}\n"));
            None
        };
        self.endpoint.get_or_init(|| open().unwrap_or_else(warn)).as_ref()
    }

    /// Runs `free`, which frees the communicator at `comm`.
    ///
    /// # Safety
    ///
    /// `comm` is null or readable.
    pub unsafe fn free(comm: *const Handle, free: impl FnOnce() -> c_int) -> c_int {
        let Some(layer) = Self::get().filter(|_| !comm.is_null()) else { return free() };
        // SAFETY: as the caller promises.
        layer.communicators.while_freeing(unsafe { layer.abi.read(comm, 0) }, free)
    }

    /// Prints the report, runs `finalize`, and closes everything. MPI's clean-up may call collectives to the last.
    pub fn finalize(finalize: impl FnOnce() -> c_int) -> c_int {
        let Some(layer) = Self::get().filter(|_| is_running()) else { return finalize() };
        let endpoint = || layer.endpoint.get().and_then(Option::as_ref);
        if let Some(report) = &layer.report {
            let mut link_bytes = endpoint().map(Endpoint::link_bytes).unwrap_or_default();
            link_bytes[hawser::HAWSER_LINK_SHM as usize] += layer.communicators.shared_bytes();
            report.print(layer, link_bytes);
        }
        let code = finalize();
        // SAFETY: by MPI's rules no other thread is in a call, and from here on no communicator is found.
        unsafe {
            layer.communicators.close();
            endpoint().inspect(|endpoint| endpoint.close());
        }
        code
    }
}

fn is_running() -> bool {
    // SAFETY: these two may be called at any time.
    let (begun, ended) =
        unsafe { (pmpi::output(|flag| pmpi::Initialized(flag)), pmpi::output(|flag| pmpi::Finalized(flag))) };
    begun.is_some_and(|flag| flag != 0) && ended == Some(0)
}

/// Hawser reads only host memory.
fn takes_gpu_buffers() -> bool {
    let queries =
        [c"MPIX_Query_cuda_support", c"MPIX_Query_hip_support", c"MPIX_Query_rocm_support", c"MPIX_Query_ze_support"];
    // SAFETY: every MPI that has one of these gives it this signature.
    let ask = |query: Symbol| unsafe { query.function::<unsafe extern "C" fn() -> c_int>()() != 0 };
    // MPICH's first form of the question, which numbers CUDA 0 and ZE 1.
    let ask_by_number = |query: Symbol| {
        // SAFETY: the same.
        let query = unsafe { query.function::<extern "C" fn(c_int, *mut c_int) -> c_int>() };
        (0..2).any(|kind| pmpi::output(|answer| query(kind, answer)).is_some_and(|answer| answer != 0))
    };
    queries.into_iter().filter_map(abi::symbol).any(ask)
        || abi::symbol(c"MPIX_GPU_query_support").is_some_and(ask_by_number)
}

/// Keeps MPI moving while a rank waits, since a peer may be held up by a send to it or by an access to its window.
pub unsafe extern "C" fn poll_mpi(_: *mut c_void) {
    /// The least that MPI allows as the highest tag.
    const TAGS: c_int = 32767;
    thread_local!(static TAG: Cell<c_int> = const { Cell::new(TAGS) });
    let Some(Layer { abi, world_rank, .. }) = Layer::get() else { return };
    // MPICH makes no progress for a probe of `MPI_COMM_SELF`.
    // SAFETY: the thread is inside an MPI call, and a probe takes nothing from the program.
    let found =
        pmpi::output(|found| unsafe { pmpi::Iprobe(*world_rank, TAG.get(), abi.comm_world, found, abi.status_ignore) });
    // A probe that finds a message makes no progress.
    if found != Some(0) {
        TAG.set((TAG.get() + 1) % TAGS);
    }
}

pub fn say(text: &str) {
    // With no standard error there is nobody to tell.
    let _ = std::io::stderr().write_all(text.as_bytes());
}
