//! Closes the ways round a preloaded library.
//!
//! `dlsym` on the MPI's handle and `RTLD_DEEPBIND` both find the MPI's own functions. A message that was sent by one
//! way and received by the other would never arrive.

use std::collections::BTreeMap;
use std::io;

use crate::call::{Call, Name};
use crate::elf::{self, Object};
use crate::host::{self, Host};
use crate::{dlsym, exports};

/// Extensions that would have to see Hawser's messages, requests or epochs.
const UNSUPPORTED: [&str; 3] = ["MPIX_Comm_revoke", "MPIX_Request_is_complete", "MPIX_Win_create_notify"];

/// What Fortran's `MPI_WIN_GET_ATTR` imports: in MPICH, in its older releases, and in Open MPI. A copy of it in the program
/// is called directly, and would describe a window's placeholder.
const FORTRAN_WINDOW_ATTRIBUTES: [&[&str]; 3] =
    [&["MPII_Win_get_attr"], &["MPIR_WinGetAttr"], &["ompi_attr_get_aint", "PMPI_Win_f2c"]];

/// This library's symbols by name. A pointer to one of its functions could be another library's definition.
fn own_addresses(own: &Object) -> BTreeMap<&[u8], usize> {
    own.symbols().filter_map(|symbol| Some((symbol.name, symbol.address?))).collect()
}

/// What replaces the MPI's function. Nothing does if another library stands between, as it would be led back here.
fn replacement(call: &Call, library: &Object, own: &BTreeMap<&[u8], usize>) -> Option<usize> {
    call.definitions().host.filter(|&host| library.contains(host))?;
    own.get(call.symbol(Name::Pmpi).to_bytes()).copied()
}

fn is_absent(call: &Call) -> bool {
    let definitions = call.definitions();
    definitions.host.is_none() && definitions.profiler.is_none()
}

/// Makes later look-ups in the MPI's `library` find this library's functions. Also withdraws the names that the MPI
/// lacks, since programs such as mpi4py use a newer call wherever it is defined.
pub fn redirect(library: &Object) -> io::Result<()> {
    let own = Object::own().ok_or(io::ErrorKind::NotFound)?;
    let addresses = own_addresses(&own);
    let redirected = library.symbols().filter(|symbol| symbol.address.is_some()).filter_map(|symbol| {
        let ours = replacement(exports::find_symbol(symbol.name)?, library, &addresses)?;
        Some((symbol.value_at, ours.wrapping_sub(library.base)))
    });
    // SAFETY: the loader adds the base to each value, and gets a function with the same meaning.
    unsafe { library.patch(&redirected.collect::<Vec<_>>()) }?;
    let absent = own.symbols().filter(|symbol| exports::find_symbol(symbol.name).is_some_and(is_absent));
    // SAFETY: the loader passes over a symbol whose value is 0.
    unsafe { own.patch(&absent.map(|symbol| (symbol.value_at, 0)).collect::<Vec<_>>()) }
}

/// Does for the references that are already bound what [`redirect`] does for later ones.
pub fn rebind(library: &Object) -> io::Result<()> {
    let own = Object::own().ok_or(io::ErrorKind::NotFound)?;
    let addresses = own_addresses(&own);
    let mut result = Ok(());
    elf::each(|object| {
        let is_wanted = |address| library.contains(address) || own.contains(address);
        let mut patches = Vec::new();
        object.each_binding(is_wanted, |at, symbol, bound| {
            let Some(call) = exports::find_symbol(symbol.name) else { return };
            // A reference that is bound lazily points into its own object until it is first used.
            let wanted = if library.contains(bound) && object.base != library.base {
                replacement(call, library, &addresses)
            } else {
                (symbol.is_weak && is_absent(call)).then_some(0)
            };
            patches.extend(wanted.map(|wanted| (at, wanted)));
        });
        // SAFETY: each word holds a function's address, and gets what the loader would now bind it to.
        if let Err(error) = unsafe { object.patch(&patches) } {
            result = Err(error);
        }
    });
    result
}

/// What in this process would reach past Hawser, if anything.
pub fn obstacle() -> Option<String> {
    let objects = elf::loaded();
    if objects.iter().any(|object| object.file_name().starts_with(b"liboshmem")) {
        return Some("Open MPI's OpenSHMEM library reads the MPI's own requests".into());
    }
    if !dlsym::IS_WATCHED && !Host::is_linked() {
        return Some("the program loads its MPI as it runs, and on this system may hold functions of the MPI's".into());
    }
    // The MPI's own libraries import every name, and mpi4py imports `MPIX_Comm_revoke` whether or not it is used.
    let mut found = None;
    elf::each(|object| {
        let is_binding = host::is_mpi_library(&object) || object.file_name().starts_with(b"MPI.");
        if !is_binding && found.is_none() {
            found = obstacle_among(&object.imports().map(|symbol| symbol.name).collect::<Vec<_>>());
        }
    });
    found
}

fn obstacle_among(imports: &[&[u8]]) -> Option<String> {
    let is_imported = |name: &&str| imports.contains(&name.as_bytes());
    if FORTRAN_WINDOW_ATTRIBUTES.iter().any(|names| names.iter().all(is_imported)) {
        return Some("the program links its MPI's Fortran library statically".into());
    }
    UNSUPPORTED.into_iter().find(is_imported).map(|name| format!("the program uses {name}"))
}
