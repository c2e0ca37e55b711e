//! The constants of MPI's one-sided calls, in each ABI.

#![deny(unsafe_code)]

use std::ffi::c_int;
use std::fs;
use std::sync::OnceLock;

use super::{Outcome, require};
use crate::mpi::abi::{self, Family, Handle, Predefined};
use crate::mpi::host;

pub struct Constants {
    pub replace: Handle,
    pub no_op: Handle,
    pub group_null: Handle,
    pub lock_exclusive: c_int,
    pub lock_shared: c_int,
    pub no_check: c_int,
    pub no_precede: c_int,
    pub no_put: c_int,
    pub no_store: c_int,
    pub no_succeed: c_int,
    /// By [`Flavor`](super::Flavor).
    pub flavors: [c_int; 3],
    attribute_keys: [(c_int, Attribute); 4],
}

/// The predefined attributes that describe a window's memory.
#[derive(Clone, Copy)]
pub enum Attribute {
    Base,
    Size,
    Unit,
    Flavor,
}

impl Constants {
    pub fn attribute(&self, key: c_int) -> Option<Attribute> {
        self.attribute_keys.iter().find(|(known, _)| *known == key).map(|&(_, attribute)| attribute)
    }
}

#[inline(always)]
pub fn get() -> &'static Constants {
    static CONSTANTS: OnceLock<Constants> = OnceLock::new();
    CONSTANTS.get_or_init(|| {
        let (abi, family) = (abi::get(), abi::get().family);
        let handle = |name| abi.resolve(name).unwrap_or_default();
        Constants {
            replace: handle(Predefined(0x5800_000d, 0x3c, c"ompi_mpi_op_replace")),
            no_op: handle(Predefined(0x5800_000e, 0x3d, c"ompi_mpi_op_no_op")),
            group_null: handle(Predefined(0x0800_0000, 0x108, c"ompi_mpi_group_null")),
            lock_exclusive: family.pick(234, 301, 1),
            lock_shared: family.pick(235, 302, 2),
            no_check: family.pick(1024, 1024, 1),
            no_precede: family.pick(8192, 2048, 2),
            no_put: family.pick(4096, 4096, 4),
            no_store: family.pick(2048, 8192, 8),
            no_succeed: family.pick(16384, 16384, 16),
            flavors: family.pick([1, 2, 3], [311, 312, 313], [1, 2, 3]),
            attribute_keys: [
                (family.pick(0x6600_0001, 601, 7), Attribute::Base),
                (family.pick(0x6600_0003, 603, 8), Attribute::Size),
                (family.pick(0x6600_0005, 602, 9), Attribute::Unit),
                (family.pick(0x6600_0007, 604, 10), Attribute::Flavor),
            ],
        }
    })
}

#[inline(always)]
pub fn is_open_mpi() -> bool {
    abi::get().family == Family::OpenMpi
}

/// Whether the host refuses memory that a program has not put in its window. Only Open MPI does, and not with its
/// `pt2pt` component, which may be chosen wherever it is loaded.
#[cold]
pub fn host_checks_addresses() -> bool {
    static CHECKS: OnceLock<bool> = OnceLock::new();
    let has_pt2pt = || {
        host::symbol(c"mca_osc_pt2pt_component").is_some()
            || fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("mca_osc_pt2pt"))
    };
    *CHECKS.get_or_init(|| is_open_mpi() && !has_pt2pt())
}

/// Open MPI refuses an assertion that a call does not take. Not every release of the others does.
#[inline(always)]
pub fn check_assertion(assertion: c_int, allowed: c_int) -> Outcome {
    require(assertion & !allowed == 0 || !is_open_mpi())
}
