//! One MPI call's row in the jump table.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::host::{self, Host};
use crate::{hawser, interface};

/// The two names of a call. A profiler defines the first, and calls the second.
#[derive(Clone, Copy)]
pub enum Name {
    Mpi,
    Pmpi,
}

pub struct Call {
    /// With its `PMPI_`.
    name: &'static str,
    /// Where each [`Name`] jumps. At first, to a function that calls [`Call::bind`].
    pub targets: [AtomicPtr<()>; 2],
    definitions: OnceLock<Definitions>,
    /// Hawser's function for it, if there is one.
    route: Mutex<Option<usize>>,
    watcher: OnceLock<extern "C" fn()>,
    /// A function that tells the observer of the call, and where that leads in turn.
    observed: AtomicPtr<()>,
    pub below_observer: AtomicPtr<()>,
    is_observed: AtomicBool,
}

/// The addresses of the definitions that this library hides.
#[derive(Clone, Copy, Default)]
pub struct Definitions {
    /// The MPI's own `PMPI_` function.
    pub host: Option<usize>,
    /// An `MPI_` function that is not the MPI's: that of a profiler which was loaded after this library.
    pub profiler: Option<usize>,
}

impl Call {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str, [mpi, pmpi]: [*mut (); 2], observed: *mut ()) -> Self {
        Self {
            name,
            targets: [AtomicPtr::new(mpi), AtomicPtr::new(pmpi)],
            definitions: OnceLock::new(),
            route: Mutex::new(None),
            watcher: OnceLock::new(),
            observed: AtomicPtr::new(observed),
            below_observer: AtomicPtr::new(std::ptr::null_mut()),
            is_observed: AtomicBool::new(false),
        }
    }

    pub fn symbol(&self, name: Name) -> &'static CStr {
        let skipped = match name {
            Name::Mpi => 1,
            Name::Pmpi => 0,
        };
        CStr::from_bytes_with_nul(&self.name.as_bytes()[skipped..]).unwrap_or_default()
    }

    /// Its name without a prefix.
    pub fn stem(&self) -> &'static [u8] {
        &self.name.as_bytes()["PMPI_".len()..self.name.len() - 1]
    }

    /// Records what the names meant before the MPI's symbols were redirected.
    pub fn define(&self, definitions: Definitions) {
        self.definitions.get_or_init(|| definitions);
    }

    pub fn definitions(&self) -> Definitions {
        self.definitions.get().copied().unwrap_or_default()
    }

    pub fn watch(&self, callback: extern "C" fn()) {
        self.watcher.get_or_init(|| callback);
    }

    /// Has the observer hear of it from now on.
    pub fn observe(&self) {
        self.is_observed.store(true, Release);
        // A watched call stays out of the table, unless it is routed.
        if self.watcher.get().is_none() || self.route.lock().unwrap_or_else(PoisonError::into_inner).is_some() {
            self.update_targets();
        }
    }

    /// The way to `function`, which is Hawser's or the MPI's.
    fn by_way_of_observer(&self, function: usize) -> usize {
        if !self.is_observed.load(Acquire) {
            return function;
        }
        self.below_observer.store(std::ptr::with_exposed_provenance_mut(function), Release);
        self.observed.load(Acquire).expose_provenance()
    }

    /// Sends it to `function`, or else to the MPI, by way of any profiler.
    pub fn route(&self, function: Option<usize>) {
        *self.route.lock().unwrap_or_else(PoisonError::into_inner) = function;
        self.update_targets();
    }

    fn update_targets(&self) {
        let route = self.route.lock().unwrap_or_else(PoisonError::into_inner);
        let Definitions { host, profiler } = self.definitions();
        let below = host.map(|host| self.by_way_of_observer(route.unwrap_or(host)));
        for (target, address) in self.targets.iter().zip([profiler.or(below), below]) {
            if let Some(address) = address {
                target.store(std::ptr::with_exposed_provenance_mut(address), Release);
            }
        }
    }

    /// Where a call under `name` goes, while the table does not say. `None` if nothing defines it.
    pub fn bind(&self, name: Name) -> Option<*mut ()> {
        // A watched call stays out of the table, so that each comes here.
        let (Some(watcher), Definitions { host: Some(host), profiler }) = (self.watcher.get(), self.definitions())
        else {
            return self.bind_first(name);
        };
        let profiler = profiler.filter(|_| matches!(name, Name::Mpi));
        if profiler.is_none() {
            watcher();
        }
        Some(std::ptr::with_exposed_provenance_mut(profiler.unwrap_or_else(|| self.by_way_of_observer(host))))
    }

    #[cold]
    fn bind_first(&self, name: Name) -> Option<*mut ()> {
        let symbol = self.symbol(name);
        let target = if Host::get().is_some() {
            hawser::attach();
            self.update_targets();
            let Definitions { host, profiler } = self.definitions();
            let is_defined = host.is_some() || (matches!(name, Name::Mpi) && profiler.is_some());
            is_defined.then(|| self.targets[name as usize].load(Acquire))
        } else {
            // A program that was built without MPI may have a library of stubs in its place.
            let stub = host::next_definition(symbol).map(std::ptr::with_exposed_provenance_mut);
            stub.inspect(|&stub| self.targets[name as usize].store(stub, Release))
        };
        if target.is_none() {
            let symbol = symbol.to_string_lossy();
            interface::say(&format!("hawser: the program called {symbol}, but has loaded no MPI that defines it\n"));
        }
        target
    }
}
