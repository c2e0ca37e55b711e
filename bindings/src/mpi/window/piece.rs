//! Cuts an operation into pieces, each of which one request or one step under the accumulate lock can carry.

#![deny(unsafe_code)]

use hawser_transport::limits::MAX_ATOMIC;

use crate::mpi::datatype::Vector;

/// The most bytes of a piece, unless it is one run.
pub const MAX_PIECE: usize = MAX_ATOMIC;
/// A piece with so many vectors ends with its present element. That leaves it few enough to count in a byte.
const ENOUGH_VECTORS: usize = 200;
pub const MOST_VECTORS: usize = u8::MAX as usize;

/// Some consecutive bytes of an operation's packed data, and where they lie at the target.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub vectors: &'a [Vector],
    pub offset: usize,
    pub len: usize,
}

impl Piece<'_> {
    #[inline(always)]
    pub fn is_one_run(&self) -> bool {
        matches!(self.vectors, [Vector { count: 1, .. }])
    }

    /// Cuts a piece that is one run, from byte `first` on, into parts of up to `longest` bytes.
    pub fn each_part<E>(
        self,
        first: usize,
        longest: usize,
        mut carry: impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        (first..self.len).step_by(longest).try_for_each(|start| {
            let run = Vector::run(self.vectors[0].address + start, longest.min(self.len - start));
            carry(Piece { vectors: &[run], offset: self.offset + start, len: run.len })
        })
    }
}

/// How an operation may be cut.
#[derive(Clone, Copy)]
pub struct Limits {
    /// A piece holds whole elements of this many bytes, which is at most 32.
    pub element: usize,
    /// Longer than [`MAX_PIECE`] if a long run may be a piece of its own.
    pub longest_run: usize,
}

pub struct Cutter<'a, E> {
    limits: Limits,
    /// The bytes of the operation, beyond which vectors are ignored.
    total: usize,
    /// The piece so far, and the length at which it is full.
    vectors: Vec<Vector>,
    offset: usize,
    len: usize,
    capacity: usize,
    carry: &'a mut dyn FnMut(Piece<'_>) -> Result<(), E>,
    result: Result<(), E>,
}

impl<'a, E> Cutter<'a, E> {
    pub fn new(total: usize, limits: Limits, carry: &'a mut dyn FnMut(Piece<'_>) -> Result<(), E>) -> Self {
        let mut cutter =
            Self { limits, total, vectors: Vec::new(), offset: 0, len: 0, capacity: 0, carry, result: Ok(()) };
        cutter.end_piece();
        cutter
    }

    /// Takes the target's next bytes. The last of the operation's end its last piece.
    pub fn push(&mut self, vector: Vector) {
        let has_long_runs = vector.len >= MAX_PIECE && self.limits.longest_run > MAX_PIECE;
        let mut index = 0;
        while index < vector.count && self.is_open() {
            let count = (vector.count - index).min((self.capacity - self.len) / vector.len);
            if count == 0 || has_long_runs {
                self.split_block(vector.block(index), vector.len, has_long_runs);
                index += 1;
            } else {
                self.add(Vector { address: vector.block(index), count, ..vector });
                index += count;
            }
        }
    }

    /// The first failure to carry a piece.
    pub fn finish(self) -> Result<(), E> {
        self.result
    }

    fn is_open(&self) -> bool {
        self.offset < self.total && self.result.is_ok()
    }

    fn split_block(&mut self, address: usize, len: usize, stands_alone: bool) {
        if stands_alone {
            self.end_piece();
        }
        let mut done = 0;
        while done < len && self.is_open() {
            if stands_alone {
                self.capacity = self.limits.longest_run.min(len - done).min(self.total - self.offset);
            }
            let part = (len - done).min(self.capacity - self.len);
            self.add(Vector::run(address.wrapping_add(done), part));
            done += part;
        }
    }

    fn add(&mut self, vector: Vector) {
        self.vectors.push(vector);
        self.len += vector.len * vector.count;
        if self.vectors.len() == ENOUGH_VECTORS {
            self.capacity = self.capacity.min(self.len.next_multiple_of(self.limits.element));
        }
        if self.len == self.capacity {
            self.end_piece();
        }
    }

    fn end_piece(&mut self) {
        if self.len > 0 {
            self.result = (self.carry)(Piece { vectors: &self.vectors, offset: self.offset, len: self.len });
        }
        self.vectors.clear();
        self.offset += self.len;
        self.len = 0;
        self.capacity = (MAX_PIECE - MAX_PIECE % self.limits.element).min(self.total - self.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(vectors: &[Vector]) -> impl Iterator<Item = usize> {
        let blocks = |&vector: &Vector| (0..vector.count).map(move |index| (vector.block(index), vector.len));
        vectors.iter().flat_map(blocks).flat_map(|(address, len)| address..address + len)
    }

    #[test]
    fn pieces_cover_the_operation_in_order_and_hold_whole_elements() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (vectors, longest) = [(3, 40_000), (30, 300), (1000, 3)][random.usize(..3)];
            let mut vector = |_| Vector {
                address: random.usize(1 << 20..1 << 21),
                len: random.usize(1..=longest),
                count: random.usize(1..5),
                stride: random.isize(-50_000..50_000),
            };
            let vectors: Vec<_> = (0..vectors).map(&mut vector).collect();
            let limits = match random.bool() {
                true => Limits { element: 1, longest_run: 2 * MAX_PIECE },
                false => Limits { element: random.usize(1..=32), longest_run: MAX_PIECE },
            };
            let total =
                addresses(&vectors).count().saturating_sub(random.usize(..50)) / limits.element * limits.element;

            let mut covered = Vec::new();
            let mut carry = |piece: Piece<'_>| {
                assert_eq!(piece.offset, covered.len());
                covered.extend(addresses(piece.vectors));
                assert_eq!((piece.offset + piece.len, piece.len % limits.element), (covered.len(), 0));
                assert!(piece.len <= if piece.is_one_run() { limits.longest_run } else { MAX_PIECE });
                u8::try_from(piece.vectors.len()).map(drop)
            };
            let mut cutter = Cutter::new(total, limits, &mut carry);
            vectors.iter().for_each(|&vector| cutter.push(vector));
            assert_eq!(cutter.finish(), Ok(()));
            assert!(addresses(&vectors).take(total).eq(covered), "seed {seed}");
        }
    }
}
