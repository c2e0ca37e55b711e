//! Where the bytes of one element of a datatype lie, in the order in which they are sent.
//!
//! A map nests as its datatype does, so a vector of a million blocks is one node. The constructors merge whatever
//! they can, and a map whose bytes are one ascending run always ends up as that run.

#![deny(unsafe_code)]

use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `count` blocks of `len` bytes, each `stride` bytes after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Vector {
    pub address: usize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

impl Vector {
    /// One block.
    #[inline(always)]
    pub fn run(address: usize, len: usize) -> Self {
        Self { address, len, count: 1, stride: 0 }
    }

    /// Where block `index` begins.
    #[inline(always)]
    pub fn block(&self, index: usize) -> usize {
        self.address.wrapping_add_signed((index as isize).wrapping_mul(self.stride))
    }
}

/// Cloning one is cheap, and shares its nodes.
#[derive(Clone, Debug, Default)]
pub struct TypeMap {
    /// Added to every address in the map.
    pub(super) offset: isize,
    /// The bytes of data.
    pub(super) size: usize,
    /// `None` for one run of bytes.
    pub(super) shape: Option<Arc<Shape>>,
}

/// Each has at least two items, and none of them is empty.
#[derive(Debug)]
pub(super) enum Shape {
    Strided {
        count: usize,
        stride: isize,
        item: TypeMap,
    },
    Indexed {
        offsets: Box<[isize]>,
        item: TypeMap,
    },
    /// `ends[i]` is the size of the items up to and including `i`.
    Mixed {
        items: Box<[TypeMap]>,
        ends: Box<[usize]>,
    },
}

impl TypeMap {
    /// `size` consecutive bytes.
    pub fn run(size: usize) -> Self {
        Self { offset: 0, size, shape: None }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Where its bytes begin, if they are one ascending run.
    pub fn as_run(&self) -> Option<isize> {
        self.shape.is_none().then_some(self.offset)
    }

    /// Offsets wrap, since those that count from `MPI_BOTTOM` are addresses.
    pub fn shifted(mut self, by: isize) -> Self {
        self.offset = self.offset.wrapping_add(by);
        self
    }

    /// `count` copies, each `stride` bytes after the last. `None` if their size overflows.
    pub fn repeated(&self, count: usize, stride: isize) -> Option<Self> {
        let size = self.size.checked_mul(count)?;
        if size == 0 {
            return Some(Self::default());
        }
        let shape = match self.shape.as_deref() {
            _ if count == 1 => return Some(self.clone()),
            None if stride == self.size as isize => return Some(Self { size, ..self.clone() }),
            Some(&Shape::Strided { count: inner, stride: step, ref item })
                if step.checked_mul(inner as isize) == Some(stride) =>
            {
                Shape::Strided { count: count * inner, stride: step, item: item.clone() }
            }
            _ => Shape::Strided { count, stride, item: self.at_origin() },
        };
        Some(Self { offset: self.offset, size, shape: Some(Arc::new(shape)) })
    }

    /// The `parts`, one after another. `None` if one of them is, or if their size overflows.
    pub fn joined(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut items: Vec<Self> = Vec::new();
        let mut size = 0usize;
        for part in parts {
            let part = part?;
            size = size.checked_add(part.size)?;
            match items.last_mut() {
                _ if part.size == 0 => {}
                Some(last) if last.is_continued_by(&part) => last.size += part.size,
                _ => items.push(part),
            }
        }
        let [first, second, ..] = &items[..] else { return Some(items.pop().unwrap_or_default()) };

        let shape = if items.iter().all(|item| item.is_like(first)) {
            let stride = second.offset.wrapping_sub(first.offset);
            if items.windows(2).all(|pair| pair[1].offset.wrapping_sub(pair[0].offset) == stride) {
                return first.repeated(items.len(), stride);
            }
            Shape::Indexed { offsets: items.iter().map(|item| item.offset).collect(), item: first.at_origin() }
        } else {
            let mut end = 0;
            let ends = items.iter().map(|item| {
                end += item.size;
                end
            });
            Shape::Mixed { ends: ends.collect(), items: items.into() }
        };
        Some(Self { offset: 0, size, shape: Some(Arc::new(shape)) })
    }

    fn at_origin(&self) -> Self {
        Self { offset: 0, ..self.clone() }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.shape.is_none() && next.as_run() == Some(self.offset.wrapping_add_unsigned(self.size))
    }

    /// Whether the two are known to differ only in their offsets.
    fn is_like(&self, other: &Self) -> bool {
        self.size == other.size && self.shape.as_ref().map(Arc::as_ptr) == other.shape.as_ref().map(Arc::as_ptr)
    }

    /// Gives `visit` the offset and length of each run, in order.
    pub(super) fn for_each_run(&self, base: isize, visit: &mut dyn FnMut(isize, usize)) {
        self.for_each_vector(base, &mut |vector| {
            (0..vector.count).for_each(|index| visit(vector.block(index) as isize, vector.len));
        });
    }

    /// Gives `visit` its runs in order, those at a fixed stride together.
    pub(super) fn for_each_vector(&self, base: isize, visit: &mut dyn FnMut(Vector)) {
        let base = base.wrapping_add(self.offset);
        match self.shape.as_deref() {
            None => visit(Vector::run(base as usize, self.size)),
            Some(&Shape::Strided { count, stride, ref item }) if item.shape.is_none() => {
                visit(Vector { address: base.wrapping_add(item.offset) as usize, len: item.size, count, stride });
            }
            Some(Shape::Strided { count, stride, item }) => {
                for index in 0..*count as isize {
                    item.for_each_vector(base.wrapping_add(index.wrapping_mul(*stride)), visit);
                }
            }
            Some(Shape::Indexed { offsets, item }) => {
                offsets.iter().for_each(|offset| item.for_each_vector(base.wrapping_add(*offset), visit));
            }
            Some(Shape::Mixed { items, .. }) => items.iter().for_each(|item| item.for_each_vector(base, visit)),
        }
    }
}
