//! Memory that an operation reads or fills.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{fmt, ptr};

/// Says where the bytes of a packed stream lie in memory, as an MPI datatype does.
///
/// `offset` and `len` count bytes of the packed stream. They may cut it anywhere, also inside an element, and never
/// reach past the length given to [`Buffer::with_layout`]. Calls come from any thread, under the engine's lock.
///
/// # Safety
/// Each method touches only the `len` bytes that it is given and their places in the memory at `base`, and `pack`
/// fills all `len` bytes.
pub unsafe trait Layout: Send + Sync {
    /// Copies a part of the stream out of the memory at `base`.
    ///
    /// # Safety
    /// `base` is that of a live buffer with this layout, and `to` is writable for `len` bytes.
    unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize);

    /// Copies a part of the stream into the memory at `base`. `from` may be memory that a peer can rewrite.
    ///
    /// # Safety
    /// `base` is that of a live destination with this layout, and `from` is readable for `len` bytes.
    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize);
}

/// A layout, less the start of its stream.
struct Skipping {
    layout: Arc<dyn Layout>,
    skipped: usize,
}

// SAFETY: each method passes its bytes on to a layout, as a part of the stream that lies within that one's length.
unsafe impl Layout for Skipping {
    unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: `base` came with the inner layout, and the caller vouches for `to`.
        unsafe { self.layout.pack(base, self.skipped + offset, to, len) }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize) {
        // SAFETY: `base` came with the inner layout, and the caller vouches for `from`.
        unsafe { self.layout.unpack(base, self.skipped + offset, from, len) }
    }
}

/// Memory given to an operation: one run of bytes, several, a [`Layout`], or a box of its own.
///
/// It is two words, so that it travels in registers.
pub struct Buffer {
    /// The bytes, or with `SCATTERED`, a `Box<Scattered>`.
    start: *mut u8,
    /// The length, with `OWNED` or `SCATTERED` if it is one.
    word: usize,
}

/// The bytes are a `Box<[u8]>`.
const OWNED: usize = 1 << (usize::BITS - 1);
/// Both flags have the top bit, so that one test finds a buffer that has something to free.
const SCATTERED: usize = OWNED | OWNED >> 1;
/// No memory is longer. A receive may claim to be, and is taken to be this long.
const MAX_LEN: usize = !SCATTERED;

/// Where the bytes of a buffer lie when they are not one run.
#[derive(Clone)]
enum Scattered {
    Runs(Vec<Segment>),
    Layout { base: *mut u8, layout: Arc<dyn Layout> },
}

#[derive(Clone, Copy, Debug)]
struct Segment {
    start: *mut u8,
    len: usize,
    /// The offset of its end in the whole buffer.
    end: usize,
}

// SAFETY: the constructors' contract lets any thread use the memory.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Lends `len` bytes at `start`.
    ///
    /// # Safety
    /// Until the buffer is dropped, or the operation it was given to completes, any thread may read the memory, and
    /// write it if the buffer is used as a destination. Nothing else may write it, or read a destination, meanwhile,
    /// except through raw pointers while it holds the engine: only an RDMA device touches it at other times.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, word: len.min(MAX_LEN) }
    }

    /// Shows `bytes` to `read` as a buffer. Being borrowed, it can be neither written nor given to an operation.
    #[inline(always)]
    pub fn with_slice<T>(bytes: &[u8], read: impl FnOnce(&Self) -> T) -> T {
        read(&Self { start: bytes.as_ptr().cast_mut(), word: bytes.len().min(MAX_LEN) })
    }

    /// Lends several runs of bytes as one buffer.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for each run.
    pub unsafe fn vector(runs: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let mut runs = runs.into_iter().filter(|(_, len)| *len > 0).peekable();
        let Some(first @ (start, len)) = runs.next() else { return Self::empty() };
        if runs.peek().is_none() {
            return Self { start, word: len.min(MAX_LEN) };
        }
        let mut end = 0;
        let segment = |(start, len): (*mut u8, usize)| {
            let len = len.min(MAX_LEN - end);
            end += len;
            Segment { start, len, end }
        };
        let segments: Vec<_> = [first].into_iter().chain(runs).map(segment).collect();
        Self::from_scattered(Scattered::Runs(segments), end)
    }

    /// Lends memory whose `packed_len` bytes are packed straight into the link's buffers, or unpacked from them.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for every byte that `layout` reaches from `base`.
    pub unsafe fn with_layout(base: *mut u8, packed_len: usize, layout: Arc<dyn Layout>) -> Self {
        Self::from_scattered(Scattered::Layout { base, layout }, packed_len.min(MAX_LEN))
    }

    fn from_scattered(scattered: Scattered, len: usize) -> Self {
        Self { start: Box::into_raw(Box::new(scattered)).cast(), word: len | SCATTERED }
    }

    #[inline]
    fn scattered(&self) -> Option<&Scattered> {
        // SAFETY: with that flag, `start` is such a box, which the buffer owns.
        (self.word >= SCATTERED).then(|| unsafe { &*self.start.cast() })
    }

    /// Whether its bytes can only be copied, so that [`runs`](Self::runs) has none to show.
    #[inline]
    pub(crate) fn has_layout(&self) -> bool {
        matches!(self.scattered(), Some(Scattered::Layout { .. }))
    }

    /// Whether dropping it frees its bytes.
    #[inline]
    pub fn owns_bytes(&self) -> bool {
        self.word & SCATTERED == OWNED
    }

    /// A buffer of no bytes.
    #[inline]
    pub fn empty() -> Self {
        Self { start: ptr::dangling_mut(), word: 0 }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.word & MAX_LEN
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is one run of at most `len` bytes, which is far below `MAX_LEN`.
    #[inline(always)]
    pub(crate) fn is_one_run_of_at_most(&self, len: usize) -> bool {
        self.word & !OWNED <= len
    }

    /// Its bytes, if it is one run.
    #[inline(always)]
    pub(crate) fn as_span(&self) -> Option<Span<'_>> {
        // SAFETY: the run is readable for as long as the buffer lives.
        Some(unsafe { Span::new(self.contiguous()?, self.len()) })
    }

    /// Its first byte, if it is one run of bytes.
    #[inline]
    pub fn contiguous(&self) -> Option<*mut u8> {
        (self.word < SCATTERED).then_some(self.start)
    }

    /// Copies as much of `source` as fits.
    pub fn copy_from(&mut self, source: &Buffer) {
        let len = self.len().min(source.len());
        match (self.contiguous(), source.contiguous()) {
            // SAFETY: this buffer has room for `len` bytes, and being a destination, is no part of the source.
            (Some(to), _) => unsafe { source.gather(0, to, len) },
            // SAFETY: the source has `len` bytes, and is borrowed for the call.
            (_, Some(from)) => self.scatter(0, unsafe { Span::new(from, len) }),
            (None, None) => self.copy_in_pieces(source, len),
        }
    }

    fn copy_in_pieces(&mut self, source: &Buffer, len: usize) {
        const PIECE: usize = 8 << 10;
        let mut piece = Vec::new();
        for offset in (0..len).step_by(PIECE) {
            piece.clear();
            source.append_part_to(offset, PIECE.min(len - offset), &mut piece);
            self.scatter(offset, piece[..].into());
        }
    }

    /// Copies as much of `source` as fits.
    #[inline(always)]
    pub fn copy_from_slice(&mut self, source: &[u8]) {
        self.scatter(0, source.into());
    }

    /// As [`copy_from`](Self::copy_from), for a source that may overlap it.
    pub fn move_from(&mut self, source: &Buffer) {
        match (self.contiguous(), source.contiguous(), self.len().min(source.len())) {
            (_, _, 0) => {}
            // SAFETY: so many bytes lie within both.
            (Some(to), Some(from), len) => unsafe { ptr::copy(from, to, len) },
            _ => self.copy_from(&source.to_owned()),
        }
    }

    /// Copies as much of it as fits `destination`.
    #[inline(always)]
    pub fn copy_to_slice(&self, destination: &mut [u8]) {
        // SAFETY: the slice is writable, and being borrowed mutably, is no part of this buffer.
        unsafe { self.gather(0, destination.as_mut_ptr(), destination.len()) };
    }

    /// Another buffer of the same memory.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and it does not outlive this one.
    #[inline(always)]
    #[must_use]
    pub unsafe fn alias(&self) -> Self {
        match self.scattered() {
            Some(scattered) => Self::from_scattered(scattered.clone(), self.len()),
            None => Self { start: self.start, word: self.len() },
        }
    }

    /// Another buffer of up to `len` of its bytes, from `offset` on.
    ///
    /// # Safety
    /// As for [`alias`](Self::alias).
    #[must_use]
    pub unsafe fn alias_part(&self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len().saturating_sub(offset));
        match self.scattered() {
            Some(Scattered::Layout { base, layout }) => {
                let layout = Arc::new(Skipping { layout: Arc::clone(layout), skipped: offset });
                Self::from_scattered(Scattered::Layout { base: *base, layout }, len)
            }
            // SAFETY: the runs are parts of this buffer, for which the caller vouches.
            _ => unsafe { Self::vector(self.runs(offset, len)) },
        }
    }

    /// A copy that owns its bytes.
    #[must_use]
    pub fn to_owned(&self) -> Self {
        let mut bytes = Vec::with_capacity(self.len());
        self.append_to(&mut bytes);
        bytes.into_boxed_slice().into()
    }

    /// Its first `len` bytes, or all if it has no more.
    #[must_use]
    pub fn truncated(mut self, len: usize) -> Self {
        if len >= self.len() {
            self
        } else if self.word & SCATTERED == OWNED {
            self.into_owned().map_or_else(Self::empty, |bytes| Box::<[u8]>::from(&bytes[..len]).into())
        } else {
            self.word = self.word & SCATTERED | len;
            self
        }
    }

    /// The box that it was made from, if any.
    pub fn into_owned(self) -> Option<Box<[u8]>> {
        if self.word & SCATTERED != OWNED {
            return None;
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: an owned buffer came from such a box, and `this` is not dropped.
        Some(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(this.start, this.len())) })
    }

    /// The runs of bytes that hold up to `limit` bytes from `offset` on. A buffer with a layout has none.
    pub(crate) fn runs(&self, offset: usize, limit: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        let stop = self.len().min(offset.saturating_add(limit));
        let (whole, segments) = match self.scattered() {
            None => (Some(Segment { start: self.start, len: self.len(), end: self.len() }), &[][..]),
            Some(Scattered::Runs(all)) => (None, &all[all.partition_point(|segment| segment.end <= offset)..]),
            Some(Scattered::Layout { .. }) => (None, &[][..]),
        };
        whole.into_iter().chain(segments.iter().copied()).map_while(move |Segment { start, len, end }| {
            let (from, to) = (offset.max(end - len), stop.min(end));
            (from < to).then(|| (start.wrapping_add(from - (end - len)), to - from))
        })
    }

    /// Copies `len` bytes from `offset` on, or as many as there are.
    ///
    /// # Safety
    /// `to` is writable for `len` bytes, and is no part of this buffer.
    #[inline(always)]
    pub(crate) unsafe fn gather(&self, offset: usize, to: *mut u8, len: usize) {
        let len = len.min(self.len().saturating_sub(offset));
        match self.contiguous() {
            // SAFETY: the source lies within the buffer, and the caller vouches for `to`.
            Some(start) => unsafe { copy(start.wrapping_add(offset), to, len) },
            // SAFETY: the part lies within the buffer, and the caller vouches for `to`.
            None => unsafe { self.gather_scattered(offset, to, len) },
        }
    }

    /// # Safety
    /// As for [`gather`](Self::gather), and the buffer has `len` bytes from `offset` on.
    #[cold]
    unsafe fn gather_scattered(&self, offset: usize, mut to: *mut u8, len: usize) {
        if let Some(Scattered::Layout { base, layout }) = self.scattered()
            && len > 0
        {
            // SAFETY: `base` came with this layout, and the caller vouches for the part and for `to`.
            return unsafe { layout.pack(*base, offset, to, len) };
        }
        for (start, len) in self.runs(offset, len) {
            // SAFETY: the runs add up to no more than `gather`'s caller vouched for.
            unsafe { copy(start, to, len) };
            to = to.wrapping_add(len);
        }
    }

    /// Adds its bytes to the end of `bytes`.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        self.append_part_to(0, self.len(), bytes);
    }

    /// Adds up to `limit` bytes from `offset` on to the end of `bytes`, and returns how many.
    #[inline]
    pub(crate) fn append_part_to(&self, offset: usize, limit: usize, bytes: &mut Vec<u8>) -> usize {
        let len = limit.min(self.len().saturating_sub(offset));
        bytes.reserve(len);
        // SAFETY: the part lies within the buffer. The room was just reserved, and is filled before it is counted.
        unsafe {
            let to = bytes.spare_capacity_mut().as_mut_ptr().cast();
            match self.contiguous() {
                // Within private memory the C library's copy is the faster.
                Some(start) if len > 32 => ptr::copy_nonoverlapping(start.add(offset), to, len),
                _ => self.gather(offset, to, len),
            }
            bytes.set_len(bytes.len() + len);
        }
        len
    }

    /// Copies all of `source` in, if this is one borrowed run of bytes that has room. Otherwise it does nothing.
    #[inline(always)]
    pub(crate) fn try_fill(&mut self, source: Span<'_>) -> bool {
        // With a flag the word is negative, and no span is that long.
        let has_room = self.word.cast_signed() >= source.len.cast_signed();
        if has_room {
            // SAFETY: the span's bytes fit the run, and a destination is nobody else's memory.
            unsafe { copy(source.start, self.start, source.len) };
        }
        has_room
    }

    /// Copies all of `source` in, if this is one borrowed run of bytes that has room. Otherwise it does nothing.
    #[inline(always)]
    pub fn try_copy_from_slice(&mut self, source: &[u8]) -> bool {
        self.try_fill(source.into())
    }

    /// Copies `source` in at `offset`, dropping what does not fit.
    #[inline(always)]
    pub(crate) fn scatter(&mut self, offset: usize, source: Span<'_>) {
        let len = source.len.min(self.len().saturating_sub(offset));
        match self.contiguous() {
            // SAFETY: `len` bytes lie within both, and a destination is nobody else's memory.
            Some(start) => unsafe { copy(source.start, start.wrapping_add(offset), len) },
            None => self.scatter_scattered(offset, Span { len, ..source }),
        }
    }

    /// As [`scatter`](Self::scatter), with the last byte last: programs watch that one to learn that a write is whole.
    pub(crate) fn scatter_in_order(&mut self, offset: usize, source: Span<'_>) {
        let Some(most) = source.len.checked_sub(1) else { return };
        self.scatter(offset, Span { len: most, ..source });
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        self.scatter(offset + most, Span { start: source.start.wrapping_add(most), len: 1, ..source });
    }

    /// `source` fits the buffer from `offset` on.
    #[cold]
    fn scatter_scattered(&mut self, offset: usize, source: Span<'_>) {
        if let Some(Scattered::Layout { base, layout }) = self.scattered()
            && source.len > 0
        {
            // SAFETY: `base` came with this layout, a span is readable, and `scatter` has cut it to fit.
            return unsafe { layout.unpack(*base, offset, source.start, source.len) };
        }
        let mut from = source.start;
        for (start, len) in self.runs(offset, source.len) {
            // SAFETY: the runs lie within this buffer and add up to no more than the source.
            unsafe { copy(from, start, len) };
            from = from.wrapping_add(len);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("start", &self.contiguous()).field("len", &self.len()).finish()
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        Self { word: bytes.len() | OWNED, start: Box::into_raw(bytes).cast() }
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        if self.word & OWNED != 0 {
            // SAFETY: these are a buffer's parts, and it is not used again.
            unsafe { free(self.start, self.word) };
        }
    }
}

/// # Safety
/// The arguments are the fields of an owned or scattered buffer that is not used again.
#[cold]
unsafe fn free(start: *mut u8, word: usize) {
    // SAFETY: each came from such a box.
    unsafe {
        if word & SCATTERED == OWNED {
            drop(Box::from_raw(ptr::slice_from_raw_parts_mut(start, word & MAX_LEN)));
        } else {
            drop(Box::from_raw(start.cast::<Scattered>()));
        }
    }
}

/// Bytes that may only be copied out, since they can lie in memory that a peer rewrites.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *const u8,
    pub len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl Span<'_> {
    /// # Safety
    /// The bytes stay readable for the span's lifetime.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// # Safety
    /// `to` is writable for all its bytes, and is no part of them.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: *mut u8) {
        // SAFETY: a span is readable, and the caller vouches for `to`.
        unsafe { copy(self.start, to, self.len) }
    }

    /// A copy on the heap.
    #[inline]
    pub fn to_boxed(self) -> Box<[u8]> {
        let mut bytes = Box::<[u8]>::new_uninit_slice(self.len);
        // SAFETY: the box is new and as long as the span, and the copy fills it.
        unsafe {
            self.copy_to(bytes.as_mut_ptr().cast());
            bytes.assume_init()
        }
    }

    /// A copy of the first bytes, and the rest.
    #[inline]
    pub fn split_first<T: zerocopy::FromBytes>(self) -> Option<(T, Self)> {
        let len = self.len.checked_sub(size_of::<T>())?;
        // SAFETY: so many bytes are readable, and any bytes are a `T`.
        Some(unsafe { (self.start.cast::<T>().read_unaligned(), Self::new(self.start.add(size_of::<T>()), len)) })
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

/// `memcpy`, without the call for the sizes at which the call is most of the cost.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], but either pointer may be null if `len` is 0.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each branch touches only the first `len` bytes of both.
    unsafe {
        // A put's target may spin on a word and reset it, so 4 or 8 bytes are stored only once.
        if len == 8 {
            ptr::copy_nonoverlapping(from, to, 8);
        } else if len > 32 {
            copy_long(from, to, len);
        } else if len >= 16 {
            copy_ends::<16>(from, to, len);
        } else if len > 8 {
            copy_ends::<8>(from, to, len);
        } else if len > 4 {
            copy_ends::<4>(from, to, len);
        } else if len == 4 {
            ptr::copy_nonoverlapping(from, to, 4);
        } else if len > 1 {
            copy_ends::<2>(from, to, len);
        } else if len == 1 {
            *to = *from;
        }
    }
}

/// Copies the first and the last `WIDTH` bytes, which may overlap, and are all if `len` is at most twice that.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is at least `WIDTH`.
#[inline(always)]
unsafe fn copy_ends<const WIDTH: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both ends lie within the `len` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, to, WIDTH);
        if len > WIDTH {
            ptr::copy_nonoverlapping(from.add(len - WIDTH), to.add(len - WIDTH), WIDTH);
        }
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if (2048..=32768).contains(&len) && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the caller vouches for the memory.
        return unsafe { copy_by_vectors(from, to, len) };
    }
    // SAFETY: the contract is the caller's own.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

/// For a few pages the C library uses `rep movsb`, which on Zen 4 streams through shared memory at little over half
/// the speed of this loop.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and the processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_by_vectors(from: *const u8, to: *mut u8, len: usize) {
    const LINE: usize = 64;
    let lines = len - len % LINE;
    // SAFETY: every access lies within the first `len` bytes of both.
    unsafe {
        for offset in (0..lines).step_by(LINE) {
            ptr::copy_nonoverlapping(from.add(offset), to.add(offset), LINE);
            // Keeps the compiler from turning the loop back into a call.
            std::arch::asm!("", options(nostack, preserves_flags));
        }
        ptr::copy_nonoverlapping(from.add(lines), to.add(lines), len - lines);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_size_class_fills_exactly_its_bytes() {
        let source: Vec<u8> = (0..40_000).map(|index| (index % 251 + 1) as u8).collect();
        for len in (0..=40).chain([2047, 2048, 2049, 4159, 32767, 32768, 32769]) {
            let mut memory = vec![0; len + 2];
            // SAFETY: the run lies within `memory`, which outlives the buffer.
            unsafe { Buffer::new(memory[1..].as_mut_ptr(), len) }.copy_from_slice(&source);
            assert_eq!(memory, [&[0], &source[..len], &[0]].concat());
        }
    }

    /// The stream lies in memory back to front, ending at `base`.
    struct Reversed(usize);

    // SAFETY: each method copies exactly the bytes that it is asked for.
    unsafe impl Layout for Reversed {
        unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize) {
            assert!(offset + len <= self.0);
            // SAFETY: the part lies within the stream, as just checked.
            (0..len).for_each(|index| unsafe { *to.add(index) = *base.add(self.0 - 1 - offset - index) });
        }

        unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize) {
            assert!(offset + len <= self.0);
            // SAFETY: the part lies within the stream, as just checked.
            (0..len).for_each(|index| unsafe { *base.add(self.0 - 1 - offset - index) = *from.add(index) });
        }
    }

    #[test]
    fn every_operation_goes_through_a_layout() {
        const LEN: usize = if cfg!(miri) { 200 } else { 20_000 };
        let stream: Vec<u8> = (0..LEN).map(|index| (index % 251 + 1) as u8).collect();
        let (mut first, mut second, layout) = (vec![0; LEN], vec![0; LEN], Arc::new(Reversed(LEN)));
        // SAFETY: the memory outlives the buffers, and is not touched otherwise until they are dropped.
        let lend = |memory: &mut [u8]| unsafe { Buffer::with_layout(memory.as_mut_ptr(), LEN, layout.clone()) };
        let bytes = |buffer: &Buffer| buffer.to_owned().into_owned().unwrap().into_vec();
        let (mut a, mut b) = (lend(&mut first), lend(&mut second));
        assert_eq!(a.contiguous(), None);

        a.copy_from(&[&stream[..], &[9]].concat().into_boxed_slice().into());
        b.copy_from(&a);
        assert_eq!(bytes(&b), stream);
        // SAFETY: the alias is dropped within the statement.
        a.move_from(&unsafe { a.alias() }.truncated(7));
        a.scatter(LEN + 1, stream[..].into());
        let mut start = [0; 5];
        a.copy_to_slice(&mut start);
        assert_eq!(start, stream[..5]);
        // SAFETY: the part is dropped within the statement.
        assert_eq!(bytes(&unsafe { b.alias_part(LEN - 20, 30) }), stream[LEN - 20..]);
        assert_eq!(bytes(&b.truncated(9)), stream[..9]);

        drop(a);
        assert!(first.iter().rev().eq(&stream) && first == second);
        assert_eq!(Arc::strong_count(&layout), 1);
    }

    #[test]
    fn every_window_of_a_vector_is_filled_and_read_in_order() {
        let source: Vec<u8> = (1..=40).collect();
        for offset in 0..=32 {
            for len in 0..=source.len() {
                let mut memory = [0u8; 30];
                let base = memory.as_mut_ptr();
                let runs = [(20, 10), (5, 0), (0, 3), (3, 17)].map(|(at, len)| (base.wrapping_add(at), len));
                // SAFETY: the runs are disjoint parts of `memory`, which outlives the buffer.
                let mut buffer = unsafe { Buffer::vector(runs) };
                buffer.scatter(offset, source[..len].into());
                let expected: Vec<u8> = vec![0; offset].into_iter().chain(1..=len as u8).chain([0; 30]).collect();
                assert_eq!(*buffer.to_owned().into_owned().unwrap(), expected[..30]);
                assert_eq!([&memory[20..], &memory[..20]].concat(), expected[..30]);
            }
        }
    }
}
