//! The variables that put each MPI on Hawser. One set serves all, since each ignores those of the others.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use hawser_transport::Settings;

use crate::provider::Provider;

pub type Variables = BTreeMap<&'static str, OsString>;

/// These leave an MPI no other way to send a message, so a job that cannot use Hawser fails.
pub const REQUIRED: [(&str, &str); 8] = [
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

pub fn for_job(provider: &Provider, settings: &Settings, open_mpi_4: bool) -> Variables {
    let workarounds = OPEN_MPI_4_BUGS.into_iter().filter(|_| open_mpi_4);
    let defaults =
        DEFAULTS.into_iter().chain(workarounds).chain(CONNECT_ALL.into_iter().filter(|_| settings.connect_all));
    let defaults = defaults.map(|(name, value)| (name, env::var_os(name).unwrap_or_else(|| value.into())));
    let required = REQUIRED.map(|(name, value)| (name, value.into()));
    let search_path = put_first(provider.directory().as_os_str(), &env::var_os("FI_PROVIDER_PATH").unwrap_or_default());
    defaults.chain(required).chain([("FI_PROVIDER_PATH", search_path)]).collect()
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
