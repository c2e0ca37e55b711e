//! Preloads the library that leads a program's MPI calls, or its libfabric, to Hawser.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::Variables;
use super::command_line::CommandLine;
use crate::error::Error;
use crate::provider::try_loading;

const LIBRARY: &str = "libhawser-mpi.so";
const PRELOAD: &str = "LD_PRELOAD";

/// Adds the library in `directory` to the lists in the environment, and to those that `command` gives the ranks.
pub fn include(variables: &mut Variables, directory: &Path, command: &mut CommandLine) -> Result<(), Error> {
    let library = directory.join(LIBRARY);
    // The loader would only warn, once for every process of the job.
    try_loading(&library, "MPI_Barrier").map_err(Error::BadPreload)?;
    // LD_PRELOAD is split at spaces too, and has no quoting.
    let has_space = library.as_os_str().as_bytes().contains(&b' ');
    let additions = [
        Some((PRELOAD, if has_space { LIBRARY.as_ref() } else { library.as_os_str() })),
        has_space.then_some(("LD_LIBRARY_PATH", directory.as_os_str())),
        // AddressSanitizer would refuse to start behind a preloaded library. This one hides nothing that it replaces.
        Some(("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())),
    ];
    for (name, item) in additions.into_iter().flatten() {
        for given in command.assignments().iter().filter(|given| given.name == name) {
            command.reassign(given, &appended(given.value.as_ref(), item));
        }
        variables.insert(name, appended(&env::var_os(name).unwrap_or_default(), item));
    }
    Ok(())
}

/// Takes the library out of the environment, where an outer `hawser run` may have put it.
pub fn exclude(variables: &mut Variables) {
    let list = env::var_os(PRELOAD).unwrap_or_default();
    let items = list.as_bytes().split(|byte| b": ".contains(byte));
    let (ours, others): (Vec<_>, Vec<_>) =
        items.partition(|item| Path::new(OsStr::from_bytes(item)).ends_with(LIBRARY));
    if !ours.is_empty() {
        variables.insert(PRELOAD, OsString::from_vec(others.join(&b':')));
    }
}

/// A list with colons, which ends with `item` unless it has that already.
fn appended(list: &OsStr, item: &OsStr) -> OsString {
    if list.as_bytes().split(|&byte| byte == b':').any(|present| present == item.as_bytes()) {
        return list.into();
    }
    if list.is_empty() { item.into() } else { [list, item].join(":".as_ref()) }
}
