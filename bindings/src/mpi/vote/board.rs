//! Where the ranks post during the roll call: with their launcher, or else in their MPI's name service.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int};

use hawser_transport::bootstrap::{self, Board};

use super::{Model, Voter};
use crate::mpi::abi::{self, Family, Handle, SUCCESS};
use crate::mpi::host;

host::functions! {
    Publish_name(name: *const c_char, info: Handle, port: *const c_char);
    Lookup_name(name: *const c_char, info: Handle, port: *mut c_char);
    Comm_get_errhandler(comm: Handle, handler: *mut Handle);
    Errhandler_free(handler: *mut Handle);
}

/// No ABI has a higher `MPI_MAX_PORT_NAME`.
const LONGEST_PORT: usize = 1024;

pub fn find(voter: Voter, errors_return: Handle) -> Option<Box<dyn Board>> {
    // The MPI's name service needs `MPI_Init`, and Slurm's PMIx has none.
    let is_slurms_pmix = env::var("PMIX_NAMESPACE").is_ok_and(|name| name.starts_with("slurm"));
    let needs_pmix = voter.model == Model::Sessions || is_slurms_pmix;
    let pmi = || can_speak_pmi().then(bootstrap::pmi_board).flatten();
    let names = || (voter.model == Model::World).then(|| NameService::open(errors_return)).flatten();
    pmi().or_else(|| needs_pmix.then(bootstrap::pmix_board).flatten()).or_else(|| Some(Box::new(names()?) as _))
}

/// Whether the launcher is Hydra, or is Slurm and has been greeted in version 1 of PMI. There the MPI's name service
/// is of no use: MPICH misreads Slurm's answers, or crashes on them.
fn can_speak_pmi() -> bool {
    let is_set = |name| env::var_os(name).is_some();
    let is_asked_for_2 =
        || ["MPIR_CVAR_PMI_VERSION", "I_MPI_PMI"].iter().flat_map(env::var).any(|value| value.ends_with('2'));
    let has_library = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        maps.contains("/libpmi.so") || maps.contains("/libpmi2.so")
    };
    // MPICH's version lists the options that it was built with.
    let may_speak_2 = || is_asked_for_2() || has_library() || host::version().contains("=pmi2");
    // Hydra sets this variable, but under Slurm so does Intel MPI itself.
    abi::get().family != Family::OpenMpi
        && if is_set("SLURM_STEP_ID") { !may_speak_2() } else { is_set("MPI_LOCALNRANKS") }
}

/// While it is open, errors that belong to no communicator return.
struct NameService {
    /// One service may serve several jobs.
    job: String,
    /// The communicators that get such errors, and their own handlers.
    handlers: Vec<(Handle, Handle)>,
}

impl NameService {
    fn open(errors_return: Handle) -> Option<Self> {
        let names = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "PALS_APID", "FLUX_JOB_ID"];
        let job = names.iter().filter_map(|name| env::var(name).ok()).collect::<Vec<_>>().join(".");
        let mut service = Self { job, handlers: Vec::new() };
        let abi = abi::get();
        for comm in [abi.comm_world, abi.comm_self] {
            // SAFETY: MPI has started, and the handles are predefined.
            unsafe {
                service.handlers.push((comm, abi.output(|handler| Comm_get_errhandler(comm, handler))?));
                host::Comm_set_errhandler(comm, errors_return);
            }
        }
        Some(service)
    }

    fn name(&self, key: &str) -> CString {
        CString::new(format!("{key}-{}", self.job)).unwrap_or_default()
    }
}

impl Board for NameService {
    fn post(&mut self, key: &str, value: &str) -> bool {
        let value = CString::new(value).unwrap_or_default();
        // SAFETY: both are C strings.
        unsafe { Publish_name(self.name(key).as_ptr(), abi::get().info_null, value.as_ptr()) == SUCCESS }
    }

    fn read(&mut self, _rank: usize, key: &str) -> Option<String> {
        let mut value = [0u8; LONGEST_PORT + 1];
        // SAFETY: the name is a C string, and the buffer has room for any port.
        let code: c_int =
            unsafe { Lookup_name(self.name(key).as_ptr(), abi::get().info_null, value.as_mut_ptr().cast()) };
        let value = CStr::from_bytes_until_nul(&value).ok().filter(|value| code == SUCCESS && !value.is_empty())?;
        Some(value.to_string_lossy().into_owned())
    }
}

impl Drop for NameService {
    fn drop(&mut self) {
        for &(comm, handler) in &self.handlers {
            // SAFETY: `open` took this reference to the communicator's handler.
            unsafe {
                host::Comm_set_errhandler(comm, handler);
                Errhandler_free(&mut abi::get().store(handler));
            }
        }
    }
}
