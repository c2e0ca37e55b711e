//! The questions about a window to which its placeholder would give the wrong answer.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use super::constants::{self, Attribute};
use super::{Flavor, Member, Outcome, Stop, Window, entry, find, raised, require};
use crate::mpi::abi::{self, Family, Handle, RawHandle};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::{host, interface};

host::functions! {
    Group_excl(group: Handle, count: c_int, ranks: *const c_int, new: *mut Handle);
    Win_shared_query(window: Handle, rank: c_int, size: *mut isize, unit: *mut c_int, base: *mut usize);
}

pub fn entries() -> Vec<Entry> {
    let mut entries: Vec<Entry> = entries![
        Win_get_attr => get_attr::<c_int>,
        Win_get_group => get_group::<c_int>,
        Win_shared_query => shared_query::<c_int>,
        Win_shared_query_c => shared_query::<i64>,
    ];
    let correct: interface::CorrectAttribute = correct_for_fortran;
    entries.push((interface::FORTRAN_WINDOW_ATTRIBUTE, correct as *const ()));
    entries
}

/// The predefined attributes that C is given pointers to.
pub struct Attributes {
    size: isize,
    unit: c_int,
    flavor: c_int,
}

impl Attributes {
    pub fn new(flavor: Flavor, own: &Member) -> Self {
        Self { size: own.size as isize, unit: own.unit as c_int, flavor: constants::get().flavors[flavor as usize] }
    }
}

entry! {
    fn get_attr = Win_get_attr(window: RawHandle, key: c_int, value: *mut *const c_void, found: *mut c_int) on window {
        require(!value.is_null() && !found.is_null())?;
        let Attributes { size, unit, flavor } = &window.attributes;
        let answer = match constants::get().attribute(key).ok_or(Stop::Declined)? {
            Attribute::Base => ptr::with_exposed_provenance(window.own().base),
            Attribute::Size => ptr::from_ref(size).cast(),
            Attribute::Unit => ptr::from_ref(unit).cast(),
            Attribute::Flavor => ptr::from_ref(flavor).cast(),
        };
        // SAFETY: the standard lets the call write both.
        unsafe {
            value.write_unaligned(answer);
            found.write(1);
        }
        Ok(())
    }
    fn get_group = Win_get_group(window: RawHandle, group: *mut Handle) on window {
        require(!group.is_null())?;
        // SAFETY: the group is live, no rank is read, and the standard lets the call write the new one.
        raised(unsafe { Group_excl(window.host_group.0, 0, &0, group) })
    }
    #[target = rank]
    fn shared_query = Win_shared_query(
        window: RawHandle, rank: c_int, size: *mut isize, unit: *mut C, base: *mut *mut c_void,
    ) on window {
        require(!size.is_null() && !unit.is_null() && !base.is_null())?;
        let member = window.member(rank)?.unwrap_or_else(|| window.first_with_memory());
        window.check_shared_query()?;
        let mapped_base = member.mapped_base.filter(|_| member.size > 0);
        // SAFETY: the standard lets the call write all three, and `C` is the type of one of its two forms.
        unsafe {
            size.write(mapped_base.map_or(0, |_| member.size as isize));
            base.write_unaligned(ptr::with_exposed_provenance_mut(mapped_base.unwrap_or(0)));
            if size_of::<C>() == size_of::<c_int>() {
                unit.cast::<c_int>().write(member.unit as c_int);
            } else {
                unit.cast::<usize>().write(member.unit);
            }
        }
        Ok(())
    }
}

impl Window {
    fn first_with_memory(&self) -> &Member {
        let has_memory = |member: &&Member| member.size > 0 && member.mapped_base.is_some();
        self.members.iter().find(has_memory).unwrap_or(&self.members[0])
    }

    /// Hosts from before MPI 4.1 refuse the call on the program's own memory.
    fn check_shared_query(&self) -> Outcome {
        if self.flavor == Flavor::Allocated {
            return Ok(());
        }
        // SAFETY: the placeholder has a rank 0, and the outputs are writable.
        raised(unsafe { Win_shared_query(self.handle, 0, &mut 0, &mut 0, &mut 0) })
    }
}

/// Fortran's `MPI_WIN_GET_ATTR` bypasses the C call, and has just given the placeholder's `value`.
extern "C" fn correct_for_fortran(window: c_int, key: c_int, value: &mut isize) {
    // MPICH's keys for Fortran follow those for C.
    let key = key.wrapping_sub(abi::get().family.pick(1, 0, 0));
    let Some(attribute) = constants::get().attribute(key) else { return };
    // SAFETY: the thread is in a call on the window.
    let Some(window) = from_fortran(window).and_then(|handle| unsafe { find(handle) }) else { return };
    *value = match attribute {
        Attribute::Base => window.own().base.cast_signed(),
        Attribute::Size => window.attributes.size,
        Attribute::Unit => window.own().unit.cast_signed(),
        Attribute::Flavor => window.attributes.flavor as isize,
    };
}

fn from_fortran(window: c_int) -> Option<Handle> {
    let abi = abi::get();
    let name = match abi.family {
        // SAFETY: a handle is this same `int`.
        Family::Mpich => return Some(unsafe { abi.read(ptr::from_ref(&window).cast(), 0) }),
        Family::Standard => c"PMPI_Win_fromint",
        Family::OpenMpi => c"PMPI_Win_f2c",
    };
    // SAFETY: both functions have this signature, and take any number.
    Some(unsafe { mem::transmute::<usize, unsafe extern "C" fn(c_int) -> Handle>(host::symbol(name)?)(window) })
}
