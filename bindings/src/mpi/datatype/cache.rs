//! The datatypes that have been used, by handle. An attribute tells when the host frees one, and may reuse its handle.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use super::combiner::Combiner;
use super::flatten::Flattened;
use super::{Datatype, Element, flatten, host_accepts, predefined};
use crate::mpi::abi::{self, Handle, RawHandle, SUCCESS};
use crate::mpi::handle_map::HandleMap;
use crate::mpi::host::{self, CopyAttribute, DeleteAttribute};

host::functions! {
    Type_create_keyval(copy: CopyAttribute, delete: DeleteAttribute, key: *mut c_int, data: *mut c_void);
    Type_set_attr(datatype: Handle, key: c_int, value: *mut c_void);
}

/// A predefined datatype without gaps.
pub struct Predefined {
    handle: Handle,
    pub size: u8,
    pub element: Option<Element>,
}

const SLOT_BITS: u32 = 9;

/// The first to need a slot keeps it.
static SLOTS: [OnceLock<Predefined>; 1 << SLOT_BITS] = [const { OnceLock::new() }; 1 << SLOT_BITS];

static KNOWN: HandleMap<Datatype> = HandleMap::new();

/// The sizes of the datatypes, derived ones too, whose elements are just an array of bytes. Each is one word with its
/// handle above it, so any thread may replace it with another's.
static PLAIN_SIZES: [AtomicU64; 1 << SLOT_BITS] = [const { AtomicU64::new(NO_SIZE) }; 1 << SLOT_BITS];
const NO_SIZE: u64 = u64::MAX;

#[inline(always)]
fn slot_of(handle: Handle) -> usize {
    ((handle.0 as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - SLOT_BITS)) as usize
}

/// It may miss one, until [`find`] is next asked for it.
#[inline(always)]
pub fn plain_size(handle: Handle) -> Option<u16> {
    let word = PLAIN_SIZES[slot_of(handle)].load(Relaxed);
    (word >> u16::BITS == handle.0 as u64).then_some(word as u16)
}

/// For a datatype that is known, and so will be forgotten when it is freed. It displaces no predefined one, since
/// nothing would put that back.
fn note_if_plain(handle: Handle, datatype: &Datatype) {
    let is_plain = datatype.is_dense() && datatype.true_lower_bound == 0 && datatype.size > 0;
    if let (true, Ok(size)) = (is_plain, u16::try_from(datatype.size))
        && let Some(word) = (handle.0 as u64).checked_mul(1 << u16::BITS)
        && plain_size(handle).is_none()
        && SLOTS[slot_of(handle)].get().is_none_or(|predefined| predefined.handle == handle)
    {
        PLAIN_SIZES[slot_of(handle)].store(word | u64::from(size), Relaxed);
    }
}

/// It may miss one, which [`find`] then has.
#[inline(always)]
pub fn predefined(handle: Handle) -> Option<&'static Predefined> {
    SLOTS[slot_of(handle)].get().filter(|known| known.handle == handle)
}

/// A datatype that has been used before. Finding it nearly always takes no lock.
///
/// # Safety
///
/// It is not freed during `'a`.
#[inline(always)]
pub unsafe fn find_known<'a>(handle: Handle) -> Option<&'a Datatype> {
    // SAFETY: it is dropped only when it is freed.
    unsafe { KNOWN.find(handle) }.inspect(|datatype| note_if_plain(handle, datatype))
}

#[inline(never)]
pub fn find(handle: Handle) -> Option<Datatype> {
    // SAFETY: a datatype is looked up in a call that has it as an argument, and no program may free it as that begins.
    unsafe { find_known(handle) }.cloned().or_else(|| learn(handle))
}

/// Asks the host, and remembers nothing.
#[cold]
pub fn describe(handle: Handle) -> Option<(Combiner, Datatype)> {
    if is_null(handle) {
        return None;
    }
    let Flattened { combiner, elements, basic } = flatten::flatten(handle)?;
    let (size, extent, run) = (elements.map.size(), elements.extent, elements.map.as_run());
    let is_dense = size == 0 || (run.is_some() && extent == size as isize);
    let (true_lower_bound, true_extent) =
        run.map(|start| (start, size as isize)).or_else(|| flatten::true_bounds(handle))?;
    let datatype = Datatype {
        size,
        extent,
        true_lower_bound,
        true_extent,
        basic,
        elements: (!is_dense).then(|| Arc::new(elements)),
        element: predefined::element(handle, size),
    };
    Some((combiner, datatype))
}

fn is_null(handle: Handle) -> bool {
    handle.0 == 0 || handle == abi::get().datatype_null
}

#[cold]
fn learn(handle: Handle) -> Option<Datatype> {
    if is_null(handle) || !host_accepts(1, handle) {
        return None;
    }
    let (combiner, datatype) = describe(handle)?;
    let is_predefined = combiner == Combiner::Predefined;
    if let (true, Ok(size)) = (is_predefined && datatype.is_dense(), datatype.size.try_into()) {
        SLOTS[slot_of(handle)].get_or_init(|| Predefined { handle, size, element: datatype.element });
    }
    // Of threads that race, only the first may set the attribute: a second would delete the first.
    if KNOWN.insert_if_absent(handle, &Arc::new(datatype.clone())) {
        note_if_plain(handle, &datatype);
        if !is_predefined && !forget_when_freed(handle) {
            // Another thread may have found it meanwhile.
            mem::forget(forget(handle));
        }
    }
    Some(datatype)
}

fn forget(handle: Handle) -> Option<Arc<Datatype>> {
    if plain_size(handle).is_some() {
        PLAIN_SIZES[slot_of(handle)].store(NO_SIZE, Relaxed);
    }
    KNOWN.remove(handle)
}

fn forget_when_freed(handle: Handle) -> bool {
    extern "C" fn delete(_: RawHandle, _: c_int, handle: *mut c_void, _: *mut c_void) -> c_int {
        forget(Handle(handle.addr()));
        SUCCESS
    }

    static KEY: OnceLock<Option<c_int>> = OnceLock::new();
    // SAFETY: the callbacks have the standard's signatures.
    let create = || host::output(|key| unsafe { Type_create_keyval(host::never_copy, delete, key, ptr::null_mut()) });
    let value = ptr::without_provenance_mut(handle.0);
    // SAFETY: the datatype is live, and the host does not follow the value.
    KEY.get_or_init(create).is_some_and(|key| unsafe { Type_set_attr(handle, key, value) } == SUCCESS)
}
