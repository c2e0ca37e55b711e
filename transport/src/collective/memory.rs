//! The memory that a collective reads and writes: plain bytes, or the packed stream of a layout.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{fmt, ptr};

use dapl_core::engine::{Buffer, Layout, SharedSegment};

/// Memory whose bytes a [`Layout`] picks out, such as elements of an MPI datatype.
#[derive(Clone)]
pub struct TypedMemory {
    /// What the layout's addresses count from.
    pub base: *mut u8,
    /// Packs and unpacks it.
    pub layout: Arc<dyn Layout>,
}

impl fmt::Debug for TypedMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "TypedMemory({:?})", self.base)
    }
}

/// Where a buffer begins. Like the pointer that it is made from, it does not keep that buffer alive.
///
/// Offsets and lengths in a [`TypedMemory`] count bytes of its packed stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// An address, or with `typed`, an offset in its stream.
    start: *mut u8,
    typed: *const TypedMemory,
}

impl Memory {
    /// For a buffer that is not used.
    pub const NONE: Self = Self { start: ptr::null_mut(), typed: ptr::null() };

    /// The place so many bytes further on.
    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self { start: self.start.wrapping_offset(bytes), ..self }
    }
}

impl From<*mut u8> for Memory {
    #[inline(always)]
    fn from(start: *mut u8) -> Self {
        Self { start, typed: ptr::null() }
    }
}

impl From<*const u8> for Memory {
    #[inline(always)]
    fn from(start: *const u8) -> Self {
        start.cast_mut().into()
    }
}

impl From<&TypedMemory> for Memory {
    #[inline(always)]
    fn from(typed: &TypedMemory) -> Self {
        Self { start: ptr::null_mut(), typed }
    }
}

/// Some bytes of the caller's memory, or of scratch memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub memory: Memory,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { memory: Memory { start: ptr::dangling_mut(), typed: ptr::null() }, len: 0 };

    #[inline(always)]
    pub fn new(memory: impl Into<Memory>, len: usize) -> Self {
        Self { memory: memory.into(), len }
    }

    /// Up to `len` of its bytes, from `offset` on.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { memory: self.memory.offset(offset as isize), len: len.min(self.len.saturating_sub(offset)) }
    }

    /// The place just after it.
    pub fn end(self) -> Memory {
        self.memory.offset(self.len as isize)
    }

    /// Whether its bytes lie one after another.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.memory.typed.is_null()
    }

    /// Its first byte. Only scratch memory and the operands of reductions are sure to have one.
    #[inline(always)]
    pub fn address(self) -> *mut u8 {
        debug_assert!(self.memory.typed.is_null());
        self.memory.start
    }

    /// Copies its bytes to `to`.
    ///
    /// # Safety
    /// The span is readable, and `to` has room for it elsewhere.
    #[inline(always)]
    pub unsafe fn pack(self, to: *mut u8) {
        let Memory { start, typed } = self.memory;
        // SAFETY: a readable span's `TypedMemory` is alive, and the caller vouches for both sides of the copy.
        unsafe {
            match typed.as_ref() {
                None => SharedSegment::copy(start, to, self.len),
                Some(typed) => typed.layout.pack(typed.base, start.addr(), to, self.len),
            }
        }
    }

    /// Fills it from `from`.
    ///
    /// # Safety
    /// The span is writable, and `from` has as many bytes elsewhere.
    #[inline(always)]
    pub unsafe fn unpack(self, from: *const u8) {
        let Memory { start, typed } = self.memory;
        // SAFETY: a writable span's `TypedMemory` is alive, and the caller vouches for both sides of the copy.
        unsafe {
            match typed.as_ref() {
                None => SharedSegment::copy(from, start, self.len),
                Some(typed) => typed.layout.unpack(typed.base, start.addr(), from, self.len),
            }
        }
    }

    /// Copies as much of `source` as fits, unless that is in place already.
    ///
    /// # Safety
    /// `source` is readable and this span writable. They overlap only if both are plain bytes.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: Self) {
        let len = self.len.min(source.len);
        if len == 0 || self.memory == source.memory {
            return;
        }
        // SAFETY: both have `len` bytes.
        unsafe {
            if self.memory.typed.is_null() && source.memory.typed.is_null() {
                ptr::copy(source.memory.start, self.memory.start, len);
            } else {
                self.part(0, len).repack(source.part(0, len));
            }
        }
    }

    /// # Safety
    /// `source` is readable, and this span is writable, as long, and apart from it.
    #[inline(never)]
    unsafe fn repack(self, source: Self) {
        const STEP: usize = 8 << 10;
        if self.memory.typed.is_null() {
            // SAFETY: this span is plain bytes, with room for the source.
            return unsafe { source.pack(self.address()) };
        } else if source.memory.typed.is_null() {
            // SAFETY: the source is plain bytes, enough to fill this span.
            return unsafe { self.unpack(source.address()) };
        }
        let mut packed = MaybeUninit::<[u8; STEP]>::uninit();
        for offset in (0..self.len).step_by(STEP) {
            // SAFETY: the two parts are equally long, and fit in `packed`.
            unsafe {
                source.part(offset, STEP).pack(packed.as_mut_ptr().cast());
                self.part(offset, STEP).unpack(packed.as_ptr().cast());
            }
        }
    }

    /// The span as the buffer of a transfer.
    ///
    /// # Safety
    /// The span stays valid, and nothing else writes to it, for as long as the buffer is used.
    #[inline]
    pub unsafe fn lend(self) -> Buffer {
        let Memory { start, typed } = self.memory;
        // SAFETY: a valid span's `TypedMemory` is alive, and the caller vouches for the bytes that either reaches.
        unsafe {
            match typed.as_ref() {
                None => Buffer::new(start, self.len),
                Some(TypedMemory { base, layout }) => {
                    let rest = Suffix { layout: Arc::clone(layout), skipped: start.addr() };
                    Buffer::with_layout(*base, self.len, Arc::new(rest))
                }
            }
        }
    }
}

/// The stream of another layout, without its first bytes.
struct Suffix {
    layout: Arc<dyn Layout>,
    skipped: usize,
}

// SAFETY: it passes each range on to a layout, at the place that the range has there.
unsafe impl Layout for Suffix {
    unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: `base` came with the inner layout, and the caller vouches for `to`.
        unsafe { self.layout.pack(base, self.skipped + offset, to, len) }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize) {
        // SAFETY: `base` came with the inner layout, and the caller vouches for `from`.
        unsafe { self.layout.unpack(base, self.skipped + offset, from, len) }
    }
}

/// Memory that stays in place until this is dropped. It is aligned to a cache line, and not initialised.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    /// Its first `len` bytes. If it has to grow for them, earlier spans are no longer valid.
    #[inline]
    pub fn span(&mut self, len: usize) -> Span {
        const LINE: usize = 64;
        // The C library's aligned allocation costs several times its plain one.
        self.0.reserve_exact(len + LINE - 1);
        Span::new(self.0.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE)), len)
    }

    /// A span of a new scratch, which is added to `kept`.
    pub fn add_to(kept: &mut Vec<Self>, len: usize) -> Span {
        let mut scratch = Self::default();
        let span = scratch.span(len);
        kept.push(scratch);
        span
    }
}
