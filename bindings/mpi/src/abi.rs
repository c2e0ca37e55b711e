//! What differs between the ABIs of Open MPI and of MPICH and its relatives.

use std::ffi::{CStr, c_int};

use crate::symbols::{Object, Symbol};

/// A communicator, datatype, operation or group: a pointer in Open MPI, an `int` in MPICH.
///
/// Either takes one register or stack slot, so one signature serves both. Above an `int` the bits may be anything, until
/// [`Abi::clean`] has seen it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// Spreads handles over `0..256`.
    #[inline(always)]
    pub fn hash(self) -> u8 {
        ((self.0 as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8
    }
}

/// A predefined handle: its value in MPICH, and the object that it points to in Open MPI.
#[derive(Clone, Copy)]
pub struct Predefined(pub u32, pub &'static CStr);

pub struct Abi {
    is_mpich: bool,
    /// The bits of a word that a handle leaves unused.
    spare_bits: u32,
    pub in_place: usize,
    pub status_ignore: usize,
    pub err_other: c_int,
    pub combiner_named: c_int,
    pub comm_null: Handle,
    pub comm_world: Handle,
    pub datatype_null: Handle,
    pub byte: Handle,
}

/// The same in every ABI.
pub const SUCCESS: c_int = 0;
pub const ERR_COUNT: c_int = 2;
pub const UNDEFINED: c_int = -32766;

/// The library that implements MPI.
fn library() -> Option<Object> {
    // The standard ABI's library may share its insides with that of the MPI's own ABI.
    let file = Symbol::next(c"PMPI_Comm_get_attr")?.file();
    Object::loaded(file).filter(|_| !file.to_string_lossy().contains("libmpi_abi"))
}

/// A symbol of MPI's that this library does not hide.
pub fn symbol(name: &CStr) -> Option<Symbol> {
    Symbol::global(name).or_else(|| library()?.get(name))
}

impl Abi {
    /// That of the MPI in this process, unless it is a third.
    pub fn detect() -> Option<Self> {
        // MPICH's `MPI_DUP_FN` is a macro for this name, which makes it part of the ABI.
        let is_mpich = library()?.get(c"MPIR_Dup_fn").is_some();
        if !is_mpich {
            library()?.get(c"ompi_mpi_comm_world")?;
        }
        let handle = |mpich, open_mpi| resolve(is_mpich, Predefined(mpich, open_mpi));
        Some(Self {
            is_mpich,
            spare_bits: if is_mpich { usize::BITS - c_int::BITS } else { 0 },
            in_place: if is_mpich { usize::MAX } else { 1 },
            status_ignore: is_mpich.into(),
            err_other: if is_mpich { 15 } else { 16 },
            combiner_named: is_mpich.into(),
            comm_null: handle(0x0400_0000, c"ompi_mpi_comm_null")?,
            comm_world: handle(0x4400_0000, c"ompi_mpi_comm_world")?,
            datatype_null: handle(0x0c00_0000, c"ompi_mpi_datatype_null")?,
            byte: handle(0x4c00_010d, c"ompi_mpi_byte")?,
        })
    }

    pub fn resolve(&self, name: Predefined) -> Option<Handle> {
        resolve(self.is_mpich, name)
    }

    /// The form in which handles compare equal: an `int` is sign-extended, as some processors require of an argument.
    #[inline(always)]
    pub fn clean(&self, handle: Handle) -> Handle {
        Handle(((handle.0 << self.spare_bits) as isize >> self.spare_bits) as usize)
    }

    /// Reads an item of a C array of handles.
    ///
    /// # Safety
    ///
    /// The array has that item.
    pub unsafe fn read(&self, array: *const Handle, index: usize) -> Handle {
        // SAFETY: as the caller promises.
        unsafe { if self.is_mpich { Handle(*array.cast::<c_int>().add(index) as usize) } else { *array.add(index) } }
    }

    /// A word that holds `handle` as a C variable would, for a call that takes its address.
    pub fn store(&self, handle: Handle) -> Handle {
        Handle(if cfg!(target_endian = "big") { handle.0 << self.spare_bits } else { handle.0 })
    }

    /// The handle that `call` writes, unless it fails.
    pub fn output(&self, call: impl FnOnce(*mut Handle) -> c_int) -> Option<Handle> {
        let mut written = Handle::default();
        // SAFETY: a word has room for either kind of handle.
        (call(&raw mut written) == SUCCESS).then(|| unsafe { self.read(&raw const written, 0) })
    }
}

fn resolve(is_mpich: bool, Predefined(value, object): Predefined) -> Option<Handle> {
    if is_mpich { Some(Handle(value as c_int as usize)) } else { symbol(object).map(|found| Handle(found.address())) }
}

/// What is known of some predefined handles, for look-ups that take a few instructions.
pub struct ByHandle<T>(Box<[Option<(Handle, T)>; 256]>);

impl<T> ByHandle<T> {
    /// There must be fewer than 256 items.
    pub fn new(abi: &Abi, items: impl IntoIterator<Item = (Predefined, T)>) -> Self {
        let mut slots = Box::new([const { None }; 256]);
        for (handle, item) in items.into_iter().filter_map(|(name, item)| Some((abi.resolve(name)?, item))) {
            let mut at = handle.hash();
            while slots[usize::from(at)].is_some() {
                at = at.wrapping_add(1);
            }
            slots[usize::from(at)] = Some((handle, item));
        }
        Self(slots)
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        let mut at = handle.hash();
        loop {
            match &self.0[usize::from(at)] {
                Some((key, item)) if *key == handle => return Some(item),
                Some(_) => at = at.wrapping_add(1),
                None => return None,
            }
        }
    }
}
