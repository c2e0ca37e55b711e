//! The MPI's own name service, as a board for the roll call.

use std::ffi::{CStr, CString, c_char, c_int};

use hawser_transport::bootstrap::Board;

use crate::mpi::abi::{self, Handle, SUCCESS};
use crate::mpi::host;

host::functions! {
    Publish_name(name: *const c_char, info: Handle, port: *const c_char);
    Lookup_name(name: *const c_char, info: Handle, port: *mut c_char);
    Comm_get_errhandler(comm: Handle, handler: *mut Handle);
    Errhandler_free(handler: *mut Handle);
}

/// No ABI has a higher `MPI_MAX_PORT_NAME`.
const LONGEST_PORT: usize = 1024;

/// While it is open, errors that belong to no communicator return.
pub struct NameService {
    /// One service may serve several jobs.
    job: String,
    /// The communicators that get such errors, and their own handlers.
    handlers: Vec<(Handle, Handle)>,
}

impl NameService {
    pub fn open(errors_return: Handle) -> Option<Self> {
        let names = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "PALS_APID", "FLUX_JOB_ID"];
        let job = names.iter().filter_map(|name| std::env::var(name).ok()).collect::<Vec<_>>().join(".");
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
