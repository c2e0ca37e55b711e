//! Memory that an operation reads or fills.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

/// Memory given to an operation: one run of bytes, several, or a box of its own.
///
/// It is two words, so that it travels in registers.
#[derive(Debug)]
pub struct Buffer {
    /// The bytes, or for a vector, a `Box<Vec<Segment>>`.
    start: *mut u8,
    /// The length, with `OWNED` or `VECTOR` if it is one.
    word: usize,
}

/// The bytes are a `Box<[u8]>`.
const OWNED: usize = 1 << (usize::BITS - 1);
const VECTOR: usize = OWNED >> 1;
/// No memory is longer. A receive may claim to be, and is taken to be this long.
const MAX_LEN: usize = VECTOR - 1;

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
        Self { start: Box::into_raw(Box::new(segments)).cast(), word: end | VECTOR }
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

    /// Its first byte, unless it is several runs.
    #[inline]
    pub fn contiguous(&self) -> Option<*mut u8> {
        (self.word & VECTOR == 0).then_some(self.start)
    }

    /// Copies as much of `source` as fits.
    pub fn copy_from(&mut self, source: &Buffer) {
        let mut offset = 0;
        for (start, len) in source.runs(0, self.len()) {
            // SAFETY: a run of a buffer that is borrowed for the call.
            self.scatter(offset, unsafe { Span::new(start, len) });
            offset += len;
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
        // SAFETY: as the caller promises.
        unsafe {
            self.contiguous()
                .map_or_else(|| Self::vector(self.runs(0, usize::MAX)), |start| Self::new(start, self.len()))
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
        } else if self.word & OWNED != 0 {
            self.into_owned().map_or_else(Self::empty, |bytes| Box::<[u8]>::from(&bytes[..len]).into())
        } else {
            self.word = self.word & VECTOR | len;
            self
        }
    }

    /// The box that it was made from, if any.
    pub fn into_owned(self) -> Option<Box<[u8]>> {
        if self.word & OWNED == 0 {
            return None;
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: an owned buffer came from such a box, and `this` is not dropped.
        Some(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(this.start, this.len())) })
    }

    /// The runs of bytes that hold up to `limit` bytes from `offset` on.
    pub(crate) fn runs(&self, offset: usize, limit: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        let stop = self.len().min(offset.saturating_add(limit));
        let (whole, segments) = match self.contiguous() {
            Some(start) => (Some(Segment { start, len: self.len(), end: self.len() }), &[][..]),
            None => {
                // SAFETY: a vector points to such a box, which it owns.
                let all = unsafe { &*self.start.cast::<Vec<Segment>>() };
                (None, &all[all.partition_point(|segment| segment.end <= offset)..])
            }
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
        // SAFETY: the source lies within the buffer, and the caller vouches for `to`.
        unsafe {
            match self.contiguous() {
                Some(start) => copy(start.wrapping_add(offset), to, len.min(self.len().saturating_sub(offset))),
                None => self.gather_runs(offset, to, len),
            }
        }
    }

    #[cold]
    unsafe fn gather_runs(&self, offset: usize, mut to: *mut u8, len: usize) {
        for (start, len) in self.runs(offset, len) {
            // SAFETY: the runs add up to no more than `gather`'s caller vouched for.
            unsafe { copy(start, to, len) };
            to = to.wrapping_add(len);
        }
    }

    /// Adds its bytes to the end of `bytes`.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len());
        // SAFETY: the room was just reserved, and is filled before it is counted.
        unsafe {
            self.gather(0, bytes.spare_capacity_mut().as_mut_ptr().cast(), self.len());
            bytes.set_len(bytes.len() + self.len());
        }
    }

    /// Copies `source` in at `offset`, dropping what does not fit.
    #[inline(always)]
    pub(crate) fn scatter(&mut self, offset: usize, source: Span<'_>) {
        let len = source.len.min(self.len().saturating_sub(offset));
        match self.contiguous() {
            // SAFETY: `len` bytes lie within both, and a destination is nobody else's memory.
            Some(start) => unsafe { copy(source.start, start.wrapping_add(offset), len) },
            None => self.scatter_runs(offset, source),
        }
    }

    /// As [`scatter`](Self::scatter), with the last byte last: programs watch that one to learn that a write is whole.
    pub(crate) fn scatter_in_order(&mut self, offset: usize, source: Span<'_>) {
        let Some(most) = source.len.checked_sub(1) else { return };
        self.scatter(offset, Span { len: most, ..source });
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        self.scatter(offset + most, Span { start: source.start.wrapping_add(most), len: 1, ..source });
    }

    #[cold]
    fn scatter_runs(&mut self, offset: usize, source: Span<'_>) {
        let mut from = source.start;
        for (start, len) in self.runs(offset, source.len) {
            // SAFETY: the runs lie within this buffer and add up to no more than the source.
            unsafe { copy(from, start, len) };
            from = from.wrapping_add(len);
        }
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
        if self.word > MAX_LEN {
            // SAFETY: these are a buffer's parts, and it is not used again.
            unsafe { free(self.start, self.word) };
        }
    }
}

/// # Safety
/// The arguments are the fields of an owned buffer or a vector that is not used again.
#[cold]
unsafe fn free(start: *mut u8, word: usize) {
    // SAFETY: each came from such a box.
    unsafe {
        if word & OWNED != 0 {
            drop(Box::from_raw(ptr::slice_from_raw_parts_mut(start, word & MAX_LEN)));
        } else {
            drop(Box::from_raw(start.cast::<Vec<Segment>>()));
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
    // SAFETY: each arm touches only the first `len` bytes of both.
    unsafe {
        let ends = |width| {
            ptr::copy_nonoverlapping(from, to, width);
            ptr::copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
        };
        match len {
            // A put's target may spin on such a word and reset it, so it is stored only once.
            8 => ptr::copy_nonoverlapping(from, to, 8),
            4 => ptr::copy_nonoverlapping(from, to, 4),
            9..=16 => ends(8),
            5..8 => ends(4),
            0 => {}
            #[cfg(target_arch = "x86_64")]
            2048..=32768 if is_x86_feature_detected!("avx2") => copy_by_vectors(from, to, len),
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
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
