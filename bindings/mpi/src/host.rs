//! Finds the MPI in this process.
//!
//! Python loads it with `RTLD_LOCAL`, where neither `RTLD_NEXT` nor `RTLD_DEFAULT` looks.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use crate::call::{Definitions, Name};
use crate::elf::{self, Object};
use crate::exports::{self, CALLS};
use crate::{capture, dlsym};

/// Every MPI defines it, and neither this library nor a library of stubs does.
const LANDMARK: &CStr = c"PMPI_Comm_get_attr";

static HOST: OnceLock<Host> = OnceLock::new();

pub struct Host {
    /// Where the object that brought MPI in looks symbols up.
    scope: Scope,
    /// The MPI's library, if its symbols now lead to this one.
    pub redirected: Option<Object>,
}

/// A handle for `dlsym`, which is never closed.
#[derive(Clone, Copy)]
struct Scope(*mut c_void);

// SAFETY: the loader's functions take a handle on any thread.
unsafe impl Send for Scope {}
// SAFETY: the loader locks whatever a look-up changes.
unsafe impl Sync for Scope {}

impl Scope {
    const NEXT: Self = Self(libc::RTLD_NEXT);
    const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    /// The first scope in which an object other than this library defines `name`.
    fn defining(name: &CStr) -> Option<Self> {
        let own = Object::own()?;
        let defines = |scope: &Self| scope.get(name).is_some_and(|address| !own.contains(address));
        let later = || elf::loaded().into_iter().skip_while(|object| object.base != own.base);
        Some(Self::NEXT).filter(defines).or_else(|| later().filter_map(|object| Self::of(&object.path)).find(defines))
    }

    /// A loaded object, and those that it needs.
    fn of(path: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no constructor runs.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle))
    }

    fn get(self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is open, or is one of the two that `dlsym` defines.
        let address = unsafe { dlsym::original()(self.0, name.as_ptr()) }.expose_provenance();
        // SAFETY: it only clears the failure, which the program might take for its own.
        unsafe { libc::dlerror() };
        (address != 0).then_some(address)
    }
}

impl Host {
    pub fn is_linked() -> bool {
        Scope::NEXT.get(LANDMARK).is_some()
    }

    /// `None` while no MPI is loaded.
    pub fn get() -> Option<&'static Self> {
        HOST.get().or_else(|| Scope::defining(LANDMARK).map(|scope| HOST.get_or_init(|| Self::new(scope))))
    }

    /// As [`get`](Self::get), but it spares a process without an MPI's library the search, which opens every object.
    #[allow(dead_code, reason = "not every system has its `dlsym` watched")]
    pub fn find_if_loaded() {
        if HOST.get().is_none() && elf::loaded().iter().any(is_mpi_library) {
            Self::get();
        }
    }

    fn new(scope: Scope) -> Self {
        let library = scope.get(LANDMARK).and_then(Object::containing);
        let is_hosts = |address: &usize| library.as_ref().is_some_and(|library| library.contains(*address));
        let next = |name| Scope::NEXT.get(name).or_else(|| scope.get(name));
        for call in CALLS {
            let profiler = next(call.symbol(Name::Mpi)).filter(|address| !is_hosts(address));
            call.define(Definitions { host: next(call.symbol(Name::Pmpi)), profiler });
        }
        Self { scope, redirected: library.filter(|library| capture::redirect(library).is_ok()) }
    }

    /// The MPI's definition of `name`, or the copy that the program holds of one of its objects.
    pub fn lookup(&self, name: &CStr) -> Option<usize> {
        match exports::find_symbol(name.to_bytes()) {
            Some(call) => call.definitions().host,
            None => Scope::GLOBAL.get(name).or_else(|| self.scope.get(name)),
        }
    }
}

/// Whether it is an MPI's library, or one of its bindings.
pub fn is_mpi_library(object: &Object) -> bool {
    object.file_name().starts_with(b"libmpi")
}

/// The definition of `name` that the program itself would use.
pub fn global_definition(name: &CStr) -> Option<usize> {
    Scope::GLOBAL.get(name)
}

/// Whether the program links an MPI, even statically. A static one may have no symbols left, but has names for errors.
pub fn is_mpi_program() -> bool {
    let names_the_world = |program: &Object| program.holds_text(b"MPI_COMM_WORLD");
    global_definition(LANDMARK).is_some() || elf::loaded().first().is_some_and(names_the_world)
}

/// The first definition of `name` after this library's own.
pub fn next_definition(name: &CStr) -> Option<usize> {
    Scope::defining(name)?.get(name)
}

/// Whether an MPI was started in this process, although no call came through this library.
pub fn has_run_unseen() -> bool {
    let ask = |object: Object| Scope::of(&object.path)?.get(c"PMPI_Initialized");
    let Some(initialized) = elf::loaded().into_iter().filter(is_mpi_library).find_map(ask) else { return false };
    let mut flag = 0;
    // SAFETY: that is its signature, and it may be called at any time.
    unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_int) -> c_int>(initialized)(&raw mut flag) };
    flag != 0
}
