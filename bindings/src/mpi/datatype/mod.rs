//! MPI's datatypes, as Hawser's buffers.
//!
//! A datatype is flattened on its first use, and remembered until the host frees it. What is made of it is counted,
//! so an operation may outlive `MPI_Type_free`, and it calls no MPI, so the helper thread may pack with it.

mod cache;
mod combiner;
mod concatenation;
mod flatten;
mod pack;
mod predefined;
#[cfg(test)]
mod tests;
mod typemap;

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use concatenation::Concatenation;
pub use flatten::true_bounds;
use hawser_transport::raw::{Buffer, Layout, TypedMemory};
use pack::Elements;
pub use predefined::{Class, Element};
pub use typemap::Vector;

use super::abi::{self, Handle, SUCCESS};
use super::{host, job};

host::functions! {
    Send(address: *const c_void, count: c_int, datatype: Handle, to: c_int, tag: c_int, comm: Handle);
}

/// A committed datatype. Cloning one whose elements are an array of bytes touches no counter.
#[derive(Clone)]
pub struct Datatype {
    /// The bytes of data in one element.
    pub size: usize,
    /// The bytes from one element to the next.
    pub extent: isize,
    /// From an element's address to its lowest byte.
    pub true_lower_bound: isize,
    /// From there to the end of its highest byte.
    true_extent: isize,
    /// `None` if any number of elements are one ascending run.
    elements: Option<Arc<Elements>>,
    /// What reductions take it for.
    pub element: Option<Element>,
    /// The predefined datatype that it is made of, if there is just one.
    pub basic: Option<Handle>,
}

/// Some elements of a datatype in the program's memory.
#[derive(Clone)]
pub struct Data {
    /// The first byte, or with a layout, the address of the first element.
    start: *mut u8,
    len: usize,
    layout: Option<Arc<dyn Layout>>,
}

// SAFETY: only its unsafe methods follow the pointer, and MPI ties a buffer to no thread.
unsafe impl Send for Data {}
// SAFETY: it is never changed.
unsafe impl Sync for Data {}

/// The bytes of `count` elements, if this is a predefined datatype without gaps that has been used before.
#[inline(always)]
pub fn contiguous(handle: Handle, count: i64) -> Option<usize> {
    let size = cache::predefined(handle)?.size;
    // No buffer is so long, and the product cannot overflow.
    (count as u64 >> 48 == 0).then(|| count as usize * usize::from(size))
}

/// As [`contiguous`], and also for a derived datatype whose elements are just an array of bytes.
#[inline(always)]
pub fn plain_len(handle: Handle, count: i64) -> Option<usize> {
    let size = cache::plain_size(handle)?;
    (count as u64 >> 32 == 0).then(|| count as usize * usize::from(size))
}

/// As [`Data::new`] and then [`Data::buffer`].
///
/// # Safety
///
/// The elements stay valid, and the program leaves them alone, for as long as the buffer is used.
pub unsafe fn buffer(address: *const c_void, count: i64, handle: Handle) -> Option<Buffer> {
    // SAFETY: the datatype is an argument of the call that is beginning, and the caller vouches for the elements.
    unsafe {
        let known = if cache::predefined(handle).is_some() { None } else { cache::find_known(handle) };
        let data = known.map_or_else(|| Data::new(address, count, handle), |datatype| datatype.data(address, count))?;
        Some(data.into_buffer())
    }
}

/// Whether the host would send so many elements. Only it knows whether a datatype is committed.
fn host_accepts(count: c_int, handle: Handle) -> bool {
    let anywhere = ptr::dangling::<u64>().cast();
    // SAFETY: a send to `MPI_PROC_NULL` reads nothing, and errors on the private communicator return.
    unsafe { Send(anywhere, count, handle, abi::get().proc_null, 0, job::get().private) == SUCCESS }
}

impl Datatype {
    /// `None` unless `handle` is a committed datatype.
    #[inline(always)]
    pub fn find(handle: Handle) -> Option<Self> {
        match cache::predefined(handle) {
            Some(known) => Some(Self {
                size: known.size.into(),
                extent: known.size.into(),
                true_lower_bound: 0,
                true_extent: known.size.into(),
                elements: None,
                element: known.element,
                basic: Some(handle),
            }),
            None => cache::find(handle),
        }
    }

    /// As [`find`](Self::find), for a call in which the host takes a datatype that is not committed.
    #[inline(always)]
    pub fn find_even_uncommitted(handle: Handle) -> Option<Self> {
        Self::find(handle).or_else(|| cache::describe(handle).map(|(_, datatype)| datatype))
    }

    /// Whether any number of elements are one ascending run.
    pub fn is_dense(&self) -> bool {
        self.elements.is_none()
    }

    /// The offsets within which `count` elements lie, for a count above 0. `None` if they overflow.
    #[inline(always)]
    pub fn span(&self, count: usize) -> Option<Range<isize>> {
        let to_last = isize::try_from(count - 1).ok()?.checked_mul(self.extent)?;
        let end = self.true_lower_bound.checked_add(self.true_extent)?.checked_add(to_last.max(0))?;
        Some(self.true_lower_bound.checked_add(to_last.min(0))?..end)
    }

    /// Where the bytes of `count` elements begin, if they are one ascending run.
    #[inline(always)]
    pub fn as_run(&self, count: usize) -> Option<isize> {
        let is_run = self.elements.as_ref().is_none_or(|elements| count == 1 && elements.map.as_run().is_some());
        is_run.then_some(self.true_lower_bound)
    }

    /// Shows `visit` where the bytes of `count` elements from `address` on lie, in order. Their size does not overflow.
    pub fn for_each_vector(&self, address: usize, count: usize, visit: &mut dyn FnMut(Vector)) {
        let map = match &self.elements {
            Some(elements) => elements.map.repeated(count, self.extent).unwrap_or_default(),
            None => typemap::TypeMap::run(count * self.size).shifted(self.true_lower_bound),
        };
        map.for_each_vector(address as isize, visit);
    }

    /// `count` elements from `address` on. `None` for a negative count, or for a null pointer that is not `MPI_BOTTOM`.
    #[inline(always)]
    pub fn data(&self, address: *const c_void, count: i64) -> Option<Data> {
        let len = usize::try_from(count).ok()?.checked_mul(self.size)?;
        let base = address.cast::<u8>().cast_mut();
        let lowest = base.wrapping_offset(self.true_lower_bound);
        match &self.elements {
            _ if len == 0 => Some(Data::EMPTY),
            _ if lowest.is_null() => None,
            Some(elements) if count > 1 || elements.map.as_run().is_none() => {
                Some(Data { start: base, len, layout: Some(Arc::clone(elements) as _) })
            }
            _ => Some(Data { start: lowest, len, layout: None }),
        }
    }
}

impl Data {
    pub const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0, layout: None };

    /// `None` if the host would refuse these arguments.
    #[inline(always)]
    pub fn new(address: *const c_void, count: i64, handle: Handle) -> Option<Self> {
        match Datatype::find(handle) {
            Some(datatype) => datatype.data(address, count),
            // Some hosts do not look at the datatype of no elements.
            None => (count == 0 && host_accepts(0, handle)).then_some(Self::EMPTY),
        }
    }

    /// The bytes that it packs to.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its first byte, if it is one run of bytes.
    #[inline(always)]
    pub fn as_contiguous(&self) -> Option<*mut u8> {
        self.layout.is_none().then_some(self.start)
    }

    /// The `parts`, one after another.
    pub fn concatenated(parts: Vec<Self>) -> Self {
        Self::of_parts(Concatenation::new(parts))
    }

    /// These bytes, and then the rest of the longer `whole`.
    pub fn extended_by(self, whole: Self) -> Self {
        Self::of_parts(Concatenation::overlay(self, whole))
    }

    fn of_parts(layout: Concatenation) -> Self {
        Self { start: ptr::null_mut(), len: layout.len(), layout: Some(Arc::new(layout)) }
    }

    /// Its first byte, or else its layout.
    #[inline(always)]
    pub fn into_contiguous(self) -> Result<*mut u8, TypedMemory> {
        self.layout.map_or(Ok(self.start), |layout| Err(TypedMemory { base: self.start, layout }))
    }

    /// Up to `len` of its first bytes.
    pub fn truncated(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// # Safety
    ///
    /// The elements stay valid, and the program leaves them alone, for as long as the buffer is used.
    #[inline]
    pub unsafe fn buffer(&self) -> Buffer {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.clone().into_buffer() }
    }

    /// # Safety
    ///
    /// The elements stay valid, and the program leaves them alone, for as long as the buffer is used.
    #[inline]
    unsafe fn into_buffer(self) -> Buffer {
        // SAFETY: either reaches just the bytes of the elements, for which the caller vouches.
        unsafe {
            match self.layout {
                None => Buffer::new(self.start, self.len),
                Some(layout) => Buffer::with_layout(self.start, self.len, layout),
            }
        }
    }

    /// Copies `len` bytes of its packed form, from `offset` on.
    ///
    /// # Safety
    ///
    /// The elements are readable and have those bytes, and `to` has room for them.
    pub unsafe fn pack(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the range lies within the elements, and only plain bytes may overlap `to`.
        unsafe {
            match &self.layout {
                None => ptr::copy(self.start.add(offset), to, len),
                Some(layout) => layout.pack(self.start, offset, to, len),
            }
        }
    }

    /// Fills `len` bytes of its packed form, from `offset` on.
    ///
    /// # Safety
    ///
    /// The elements are writable and have those bytes, and so many are readable at `from`.
    pub unsafe fn unpack(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the range lies within the elements, and `from` is no part of them.
        unsafe {
            match &self.layout {
                None => ptr::copy_nonoverlapping(from, self.start.add(offset), len),
                Some(layout) => layout.unpack(self.start, offset, from, len),
            }
        }
    }
}
