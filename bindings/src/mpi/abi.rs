//! What differs between the ABIs. It is data, so that each call is compiled once.

use std::ffi::{CStr, c_int};

use super::global::Global;
use super::host;

/// The same in every ABI.
pub const SUCCESS: c_int = 0;
pub const UNDEFINED: c_int = -32766;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// MPICH and its relatives, such as Intel MPI. A handle is an `int`.
    Mpich,
    /// The standard ABI of MPI 5. A handle is a pointer, and a predefined one is a small number.
    Standard,
    /// Open MPI 4 and 5. A handle is a pointer, and a predefined one is a symbol's address.
    OpenMpi,
}

/// Any of MPI's handles. It takes one register or stack slot in every ABI, so one signature serves them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// A handle as an argument brings it. Above an `int`, its bits may be anything.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RawHandle(usize);

impl RawHandle {
    #[inline(always)]
    pub fn get(self) -> Handle {
        Handle(self.0 & get().handle_mask)
    }

    #[inline(always)]
    pub fn bits(self) -> usize {
        self.0
    }

    #[inline(always)]
    pub fn from_bits(bits: usize) -> Self {
        Self(bits)
    }
}

/// A predefined handle: its value in MPICH's ABI and in the standard one, and what it points to in Open MPI.
#[derive(Clone, Copy)]
pub struct Predefined(pub u32, pub u32, pub &'static CStr);

/// The error classes that Hawser raises itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Buffer,
    Count,
    Type,
    Request,
    Group,
    Argument,
    Truncate,
    Other,
    InStatus,
    Pending,
    RmaSync,
    RmaRange,
    RmaFlavor,
    Unknown,
}

pub struct Abi {
    pub family: Family,
    handle_mask: usize,
    pub any_source: c_int,
    pub any_tag: c_int,
    pub proc_null: c_int,
    pub tag_ub_key: c_int,
    pub in_place: usize,
    /// Also `MPI_STATUSES_IGNORE`.
    pub status_ignore: usize,
    pub status_size: usize,
    pub comm_null: Handle,
    pub comm_world: Handle,
    pub comm_self: Handle,
    pub request_null: Handle,
    pub message_null: Handle,
    pub info_null: Handle,
    pub datatype_null: Handle,
    pub byte: Handle,
    pub uint64: Handle,
    pub min: Handle,
    pub sum: Handle,
}

static ABI: Global<Abi> = Global::new();

/// The host's ABI.
#[inline(always)]
pub fn get() -> &'static Abi {
    // SAFETY: no call is routed to this library before `detect` has succeeded.
    unsafe { ABI.get() }
}

/// Finds out the host's ABI. False if it is none of the three.
///
/// # Safety
///
/// It is called once, before any call is routed.
pub unsafe fn detect() -> bool {
    // SAFETY: no entry can be running, and only entries read it.
    Family::of_host().and_then(Abi::of).map(|abi| unsafe { ABI.set(abi) }).is_some()
}

impl Family {
    fn of_host() -> Option<Self> {
        host::functions! {
            Abi_get_version(major: *mut c_int, minor: *mut c_int);
        }
        let mut minor = 0;
        // SAFETY: it may be called before MPI has started. A library with an ABI of its own answers -1.
        let standard = host::output(|major| unsafe { Abi_get_version(major, &raw mut minor) });
        // Some of MPICH's relatives answer 1 from both of their libraries. `MPI_DUP_FN` is a macro for this name.
        if host::symbol(c"MPIR_Dup_fn").is_some() && !host::file().contains("libmpi_abi") {
            Some(Self::Mpich)
        } else if standard == Some(1) {
            Some(Self::Standard)
        } else {
            host::symbol(c"ompi_mpi_comm_world").map(|_| Self::OpenMpi)
        }
    }

    pub fn pick<T>(self, mpich: T, standard: T, open_mpi: T) -> T {
        match self {
            Self::Mpich => mpich,
            Self::Standard => standard,
            Self::OpenMpi => open_mpi,
        }
    }

    /// Other processors' conventions have the caller extend an `int`, and the callee rely on that.
    fn handle_mask(self) -> usize {
        let has_spare_bits = self == Self::Mpich && cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
        if has_spare_bits { u32::MAX as usize } else { usize::MAX }
    }

    fn resolve(self, Predefined(mpich, standard, open_mpi): Predefined) -> Option<Handle> {
        match self {
            Self::Mpich => Some(Handle(mpich as c_int as usize & self.handle_mask())),
            Self::Standard => Some(Handle(standard as usize)),
            Self::OpenMpi => host::symbol(open_mpi).map(Handle),
        }
    }
}

impl Abi {
    /// Whether `level` is `MPI_THREAD_MULTIPLE`, which is the highest. The standard ABI has other numbers than the rest.
    pub fn is_thread_multiple(&self, level: c_int) -> bool {
        level > if self.family == Family::Standard { 2048 } else { 2 }
    }

    fn of(family: Family) -> Option<Self> {
        let handle = |mpich, standard, open_mpi| family.resolve(Predefined(mpich, standard, open_mpi));
        Some(Self {
            family,
            handle_mask: family.handle_mask(),
            any_source: family.pick(-2, -1, -1),
            any_tag: family.pick(-1, -2, -1),
            proc_null: family.pick(-1, -3, -2),
            tag_ub_key: family.pick(0x6440_0001, 501, 0),
            in_place: family.pick(usize::MAX, 1, 1),
            status_ignore: family.pick(1, 0, 0),
            status_size: family.pick(20, 32, 24),
            comm_null: handle(0x0400_0000, 0x100, c"ompi_mpi_comm_null")?,
            comm_world: handle(0x4400_0000, 0x101, c"ompi_mpi_comm_world")?,
            comm_self: handle(0x4400_0001, 0x102, c"ompi_mpi_comm_self")?,
            request_null: handle(0x2c00_0000, 0x180, c"ompi_request_null")?,
            message_null: handle(0x2c00_0000, 0x128, c"ompi_message_null")?,
            info_null: handle(0x1c00_0000, 0x130, c"ompi_mpi_info_null")?,
            datatype_null: handle(0x0c00_0000, 0x200, c"ompi_mpi_datatype_null")?,
            byte: handle(0x4c00_010d, 0x247, c"ompi_mpi_byte")?,
            uint64: handle(0x4c00_083e, 0x259, c"ompi_mpi_uint64_t")?,
            min: handle(0x5800_0002, 0x22, c"ompi_mpi_op_min")?,
            sum: handle(0x5800_0003, 0x21, c"ompi_mpi_op_sum")?,
        })
    }

    /// `None` if Open MPI was built without it.
    pub fn resolve(&self, name: Predefined) -> Option<Handle> {
        self.family.resolve(name)
    }

    /// `MPI_ERRORS_RETURN`, once MPI has started.
    pub fn errors_return(&self) -> Option<Handle> {
        host::functions! {
            File_get_errhandler(file: Handle, handler: *mut Handle);
        }
        const FILE_NULL: Handle = Handle(0x118);
        // Intel MPI's standard ABI has a draft's value for it, so ask for the default handler of files.
        if self.family == Family::Standard {
            // SAFETY: the output is writable.
            return self.output(|handler| unsafe { File_get_errhandler(FILE_NULL, handler) });
        }
        self.resolve(Predefined(0x5400_0001, 0, c"ompi_mpi_errors_return"))
    }

    pub fn class(&self, class: Class) -> c_int {
        let family = self.family;
        match class {
            Class::Buffer => 1,
            Class::Count => 2,
            Class::Type => 3,
            Class::Request => family.pick(19, 7, 7),
            Class::Group => family.pick(8, 9, 9),
            Class::Argument => family.pick(12, 13, 13),
            Class::Truncate => family.pick(14, 15, 15),
            Class::Other => family.pick(15, 16, 16),
            Class::InStatus => family.pick(17, 19, 18),
            Class::Pending => family.pick(18, 18, 19),
            Class::RmaSync => family.pick(50, 50, 47),
            Class::RmaRange => family.pick(55, 48, 68),
            Class::RmaFlavor => family.pick(58, 57, 70),
            Class::Unknown => family.pick(13, 14, 14),
        }
    }

    pub fn handle_size(&self) -> usize {
        if self.family == Family::Mpich { size_of::<c_int>() } else { size_of::<usize>() }
    }

    /// Reads an item of a C array of handles.
    ///
    /// # Safety
    ///
    /// The array has that item.
    #[inline(always)]
    pub unsafe fn read(&self, array: *const Handle, index: usize) -> Handle {
        // SAFETY: the item exists, and has the width of this ABI's handles.
        unsafe {
            match self.family {
                Family::Mpich => Handle(*array.cast::<c_int>().add(index) as usize & Family::Mpich.handle_mask()),
                Family::Standard | Family::OpenMpi => *array.add(index),
            }
        }
    }

    /// Writes an item of a C array of handles.
    ///
    /// # Safety
    ///
    /// The array has that item, and is writable.
    #[inline(always)]
    pub unsafe fn write(&self, array: *mut Handle, index: usize, handle: Handle) {
        // SAFETY: the item is writable, and has the width of this ABI's handles.
        unsafe {
            match self.family {
                Family::Mpich => *array.cast::<c_int>().add(index) = handle.0 as c_int,
                Family::Standard | Family::OpenMpi => *array.add(index) = handle,
            }
        }
    }

    /// A word that holds `handle` as a C variable would, for a call that takes its address.
    pub fn store(&self, handle: Handle) -> Handle {
        let mut word = Handle::default();
        // SAFETY: a word has room for either kind of handle.
        unsafe { self.write(&raw mut word, 0, handle) };
        word
    }

    /// The handle that `call` writes, unless it fails.
    pub fn output(&self, call: impl FnOnce(*mut Handle) -> c_int) -> Option<Handle> {
        let mut word = Handle::default();
        // SAFETY: the word is initialised, and as wide as any handle.
        (call(&raw mut word) == SUCCESS).then(|| unsafe { self.read(&raw const word, 0) })
    }
}
