//! What in a rank's MPI keeps Hawser from being sure of it.

use std::ffi::c_int;

use hawser_transport::Settings;

use crate::mpi::{host, status};

/// The last release of the standard whose calls have been reviewed. A later one may add a way to send or to wait.
const REVIEWED: (c_int, c_int) = (5, 0);

pub fn check(settings: &Settings) -> Result<(), String> {
    host::functions! {
        Get_version(major: *mut c_int, minor: *mut c_int);
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both outputs are writable.
    unsafe { Get_version(&raw mut major, &raw mut minor) };
    if (major, minor) > REVIEWED {
        Err(format!("its MPI follows release {major}.{minor} of the standard, which is newer than this Hawser"))
    } else if !status::is_layout_known() {
        Err("its MPI's statuses have an unknown layout".into())
    } else if tolerates_faults() {
        Err("its MPI has fault tolerance turned on".into())
    } else if settings.collectives != Some(true) && takes_gpu_buffers() {
        Err("its MPI takes GPU buffers, which Hawser cannot read (if the program passes none, set HAWSER_COLLECTIVES=on)".into())
    } else {
        Ok(())
    }
}

/// A revoked communicator would have to fail Hawser's requests too.
fn tolerates_faults() -> bool {
    host::is_open_mpi_flag_set(c"ompi_ftmpi_enabled")
}

fn takes_gpu_buffers() -> bool {
    let queries =
        [c"MPIX_Query_cuda_support", c"MPIX_Query_hip_support", c"MPIX_Query_rocm_support", c"MPIX_Query_ze_support"];
    // SAFETY: every MPI that has one of these gives it this signature.
    let ask = |query| unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(query)() != 0 };
    // MPICH's first form of the question, which numbers CUDA 0 and ZE 1.
    let ask_by_number = |query| {
        // SAFETY: that is its signature in MPICH's header.
        let query = unsafe { std::mem::transmute::<usize, extern "C" fn(c_int, *mut c_int) -> c_int>(query) };
        (0..2).any(|kind| host::output(|answer| query(kind, answer)).is_some_and(|answer| answer != 0))
    };
    // Intel's, Cray's and MVAPICH may have no such question, and take them only when told to.
    let switches = ["I_MPI_OFFLOAD", "MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA", "MV2_USE_ROCM", "MVP_ENABLE_GPU"];
    let offloads = switches.into_iter().flat_map(std::env::var).any(|level| !["", "0"].contains(&level.trim()));
    offloads
        || queries.into_iter().filter_map(host::symbol).any(ask)
        || host::symbol(c"MPIX_GPU_query_support").is_some_and(ask_by_number)
}
