//! Copies any range of a packed stream out of typed memory, or into it.
//!
//! One walk serves both ways: with `PACK` it writes the stream, and without it the memory. It keeps no state between
//! calls, so a link may ask for pieces of any length in any order.

use std::ops::Range;
use std::ptr;

use hawser_transport::raw::Layout;

use super::typemap::{Shape, TypeMap};

/// Elements of at most this size are copied a field at a time, [`BATCH`] elements at once. The loop over a field has
/// a fixed length to copy, and the batch stays in the first-level cache.
const SMALL: usize = 256;
const BATCH: usize = 32;

/// Any number of elements, each `extent` bytes after the last.
#[derive(Clone, Debug)]
pub struct Elements {
    pub map: TypeMap,
    pub extent: isize,
}

// SAFETY: `copy_items` visits exactly the bytes of the range, each at its place in the map.
unsafe impl Layout for Elements {
    unsafe fn pack(&self, base: *const u8, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the elements and for `to`, and packing only reads the elements.
        unsafe { copy_items::<true>(&self.map, strided(base.cast_mut(), self.extent), offset, to, len) }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for the elements and for `from`, and unpacking only reads the stream.
        unsafe { copy_items::<false>(&self.map, strided(base, self.extent), offset, from.cast_mut(), len) }
    }
}

fn strided(base: *mut u8, stride: isize) -> impl Fn(usize) -> *mut u8 + Copy {
    move |index| base.wrapping_offset((index as isize).wrapping_mul(stride))
}

fn indexed(base: *mut u8, offsets: &[isize]) -> impl Fn(usize) -> *mut u8 + Copy {
    move |index| base.wrapping_offset(offsets[index])
}

/// Copies `len` bytes from `offset` on, of the stream of items that lie at `place(0)`, `place(1)` and so on.
///
/// # Safety
/// The items have those bytes, `stream` is valid for `len` bytes, and the two do not overlap.
unsafe fn copy_items<const PACK: bool>(
    item: &TypeMap,
    place: impl Fn(usize) -> *mut u8 + Copy,
    offset: usize,
    stream: *mut u8,
    len: usize,
) {
    if len == 0 {
        return;
    }
    let skipped = offset % item.size;
    let head = if skipped == 0 { 0 } else { len.min(item.size - skipped) };
    let tail = (len - head) % item.size;
    let first = offset.div_ceil(item.size);
    let end = first + (len - head) / item.size;
    // SAFETY: the end of an item, whole items and the start of an item add up to the caller's range.
    unsafe {
        if head > 0 {
            copy_part::<PACK>(item, place(first - 1), skipped, stream, head);
        }
        copy_whole::<PACK>(item, place, first..end, stream.add(head));
        if tail > 0 {
            copy_part::<PACK>(item, place(end), 0, stream.add(len - tail), tail);
        }
    }
}

/// Copies `len` bytes from `offset` on, of the one element at `base`.
///
/// # Safety
/// The element has those bytes, `stream` is valid for `len` bytes, and the two do not overlap.
unsafe fn copy_part<const PACK: bool>(map: &TypeMap, base: *mut u8, offset: usize, stream: *mut u8, len: usize) {
    let base = base.wrapping_offset(map.offset);
    match map.shape.as_deref() {
        // SAFETY: the range lies within this run.
        None => unsafe { copy_runs::<PACK>([(base.wrapping_add(offset), stream)].into_iter(), len) },
        Some(Shape::Strided { stride, item, .. }) => {
            // SAFETY: these items are the element.
            unsafe { copy_items::<PACK>(item, strided(base, *stride), offset, stream, len) }
        }
        Some(Shape::Indexed { offsets, item }) => {
            // SAFETY: the items at these offsets are the element.
            unsafe { copy_items::<PACK>(item, indexed(base, offsets), offset, stream, len) }
        }
        Some(Shape::Mixed { items, ends }) => {
            let first = if offset == 0 { 0 } else { ends.partition_point(|end| *end <= offset) };
            let mut skipped = offset - (ends[first] - items[first].size);
            let mut done = 0;
            for item in &items[first..] {
                let part = (item.size - skipped).min(len - done);
                // SAFETY: `part` is cut to both the item and the rest of the range.
                unsafe {
                    match item.as_run() {
                        Some(start) => {
                            let memory = base.wrapping_offset(start).wrapping_add(skipped);
                            copy_runs::<PACK>([(memory, stream.add(done))].into_iter(), part);
                        }
                        None => copy_part::<PACK>(item, base, skipped, stream.add(done), part),
                    }
                }
                skipped = 0;
                done += part;
                if done == len {
                    break;
                }
            }
        }
    }
}

/// Copies the whole items with these `indices`.
///
/// # Safety
/// The items exist, `stream` is valid for all their bytes, and the two do not overlap.
unsafe fn copy_whole<const PACK: bool>(
    item: &TypeMap,
    place: impl Fn(usize) -> *mut u8 + Copy,
    indices: Range<usize>,
    stream: *mut u8,
) {
    let (first, size) = (indices.start, item.size);
    let packed = |index: usize| stream.wrapping_add((index - first) * size);
    if let Some(offset) = item.as_run() {
        // SAFETY: each item is this one run.
        unsafe { copy_field::<PACK>(place, indices, (offset, size), (stream, size)) };
    } else if size <= SMALL && indices.len() >= BATCH / 4 {
        for start in indices.clone().step_by(BATCH) {
            let mut field = packed(start);
            item.for_each_run(0, &mut |offset, len| {
                // SAFETY: each item has this run, and the runs so far come before it in the item's packed form.
                unsafe {
                    copy_field::<PACK>(place, start..indices.end.min(start + BATCH), (offset, len), (field, size))
                };
                field = field.wrapping_add(len);
            });
        }
    } else {
        for index in indices {
            // SAFETY: it is one of the caller's items, with its own bytes of the stream.
            unsafe { copy_part::<PACK>(item, place(index), 0, packed(index), size) };
        }
    }
}

/// Copies the `len` bytes at `offset` in each of some items. In the stream they lie from `first` on, `size` bytes apart.
///
/// It takes everything by value. Behind a reference, each store would make the loop load its strides again.
///
/// # Safety
/// Both sides have those bytes, and they do not overlap.
#[inline(never)]
unsafe fn copy_field<const PACK: bool>(
    place: impl Fn(usize) -> *mut u8 + Copy,
    indices: Range<usize>,
    (offset, len): (isize, usize),
    (first, size): (*mut u8, usize),
) {
    let start = indices.start;
    let runs =
        indices.map(move |index| (place(index).wrapping_offset(offset), first.wrapping_add((index - start) * size)));
    // SAFETY: the caller vouches for both addresses of each run.
    unsafe { copy_runs::<PACK>(runs, len) }
}

/// Copies `len` bytes, at least one, for each pair of an address in memory and one in the stream. Short runs take one
/// or two moves of a fixed width, where a call to `memcpy` would cost several times as much.
///
/// # Safety
/// Both addresses of each pair are valid for `len` bytes, which do not overlap.
#[inline(always)]
unsafe fn copy_runs<const PACK: bool>(runs: impl Iterator<Item = (*mut u8, *mut u8)>, len: usize) {
    let runs = runs.map(|(memory, stream)| if PACK { (memory, stream) } else { (stream, memory) });
    // SAFETY: each arm's width is at most `len`, so every move lies within its run.
    unsafe {
        match len {
            1 => runs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 1)),
            2..4 => runs.for_each(|(from, to)| copy_both_ends::<2>(from, to, len)),
            4 => runs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 4)),
            5..8 => runs.for_each(|(from, to)| copy_both_ends::<4>(from, to, len)),
            8 => runs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 8)),
            9..16 => runs.for_each(|(from, to)| copy_both_ends::<8>(from, to, len)),
            16 => runs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 16)),
            17..=32 => runs.for_each(|(from, to)| copy_both_ends::<16>(from, to, len)),
            33..=64 => runs.for_each(|(from, to)| copy_both_ends::<32>(from, to, len)),
            _ => runs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, len)),
        }
    }
}

/// Copies the first and the last `WIDTH` of `len` bytes.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is at least `WIDTH`.
#[inline(always)]
unsafe fn copy_both_ends<const WIDTH: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both moves lie within the `len` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from, to, WIDTH);
        ptr::copy_nonoverlapping(from.add(len - WIDTH), to.add(len - WIDTH), WIDTH);
    }
}
