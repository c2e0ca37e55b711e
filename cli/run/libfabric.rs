//! `hawser run --libfabric`: makes each MPI send through its libfabric layer, and that through Hawser's provider.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use hawser_transport::Settings;

use super::Variables;
use super::command_line::CommandLine;
use crate::error::Error;
use crate::provider::Provider;

/// These leave an MPI no other way to send a message, so a job that cannot use Hawser fails.
const REQUIRED: [(&str, &str); 8] = [
    ("FI_PROVIDER", "hawser"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "hawser"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("I_MPI_FABRICS", "ofi"),
    ("I_MPI_OFI_PROVIDER", "hawser"),
    ("SHMEM_OFI_PROVIDER", "hawser"),
];

/// These give way to the user's own values.
const DEFAULTS: [(&str, &str); 5] = [
    // Otherwise MPICH keeps the traffic within a node to itself.
    ("MPIR_CVAR_NOLOCAL", "1"),
    // Windows go through libfabric too, but for shared ones. Open MPI 4.1 leaves it out of its list for them.
    ("OMPI_MCA_osc", "rdma,sm"),
    ("OMPI_MCA_btl", "self,ofi"),
    ("OMPI_MCA_osc_rdma_btls", "ofi"),
    // As in Open MPI 5, so that osc/sm takes the windows that are allocated on one node. Those of 4.1's osc/rdma are
    // shared memory too, but crash on a compare-and-swap.
    ("OMPI_MCA_osc_rdma_priority", "20"),
];

const OPEN_MPI_4_BUGS: [(&str, &str); 2] = [
    // It never acknowledges a synchronous send that MPI_Mrecv takes, and mpi4py receives objects that way.
    ("MPI4PY_RC_RECV_MPROBE", "0"),
    // It turns a short accumulate into atomics, and aborts on those that its own btl/ofi lacks, such as a maximum.
    ("OMPI_MCA_osc_rdma_network_max_amo", "0"),
];

/// Open MPI otherwise tells the provider of a peer only when it first sends to it.
const CONNECT_ALL: [(&str, &str); 1] = [("OMPI_MCA_mpi_add_procs_cutoff", "2147483647")];

/// Fails if the job would quietly run on another transport.
pub fn refuse_conflicts(command: &CommandLine) -> Result<(), Error> {
    // It ignores every variable. The other MPIs fail by themselves if they lack libfabric.
    if let Some(launcher) = command.launcher().filter(|launcher| launcher.is_mpich_ch3()) {
        return Err(Error::NoLibfabric(launcher.path().to_owned()));
    }
    for given in command.assignments() {
        if REQUIRED.iter().any(|&(name, needed)| name == given.name && needed != given.value) {
            return Err(Error::Overridden(command.quote(&given)));
        }
    }
    Ok(())
}

pub fn select(variables: &mut Variables, provider: &Provider, settings: &Settings, open_mpi_4: bool) {
    let mut defaults = DEFAULTS.to_vec();
    if open_mpi_4 {
        defaults.extend(OPEN_MPI_4_BUGS);
    }
    if settings.connect_all {
        defaults.extend(CONNECT_ALL);
    }
    for (name, value) in defaults {
        variables.insert(name, env::var_os(name).unwrap_or_else(|| value.into()));
    }
    for (name, value) in REQUIRED {
        variables.insert(name, value.into());
    }
    let search_path = env::var_os("FI_PROVIDER_PATH").unwrap_or_default();
    variables.insert("FI_PROVIDER_PATH", put_first(provider.directory().as_os_str(), &search_path));
}

/// Puts `directory` at the front of a libfabric search path, behind the `@` that can open one.
fn put_first(directory: &OsStr, path: &OsStr) -> OsString {
    let (directory, path) = (directory.as_bytes(), path.as_bytes());
    let (marker, path) = path.split_at(usize::from(path.starts_with(b"@")));
    let others = path.split(|&byte| byte == b':').filter(|other| !other.is_empty() && *other != directory);
    let directories: Vec<_> = [directory].into_iter().chain(others).collect();
    OsString::from_vec([marker, &directories.join(&b':')].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_path_keeps_the_users_entries_and_names_ours_once() {
        for (before, after) in [
            ("", "/h"),
            ("/a:/b", "/h:/a:/b"),
            ("/a::/h:", "/h:/a"),
            ("@/a", "@/h:/a"),
            ("+/a/x-fi.so", "/h:+/a/x-fi.so"),
        ] {
            assert_eq!(put_first(OsStr::new("/h"), OsStr::new(before)), after);
        }
    }
}
