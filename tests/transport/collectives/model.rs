//! What each collective must give each member, worked out in the plainest way.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::OnceLock;

use hawser_transport::{Collective, Element, Operator, Parts, Reduction};

pub trait Sample: Element + PartialEq + Debug {
    fn from_seed(seed: u32) -> Self;
    fn combine(self, right: Self) -> Self;
    fn operator() -> Operator<Self>;
}

/// A predefined, commutative reduction.
impl Sample for u64 {
    fn from_seed(seed: u32) -> Self {
        u64::from(seed).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn combine(self, right: Self) -> Self {
        self.wrapping_add(right)
    }

    fn operator() -> Operator<Self> {
        Operator::new(Reduction::Sum).unwrap()
    }
}

/// A triangular matrix: its product does not commute, and its size is no power of two.
pub type Matrix = [u32; 3];

impl Sample for Matrix {
    fn from_seed(seed: u32) -> Self {
        let mixed = u64::from_seed(seed);
        [mixed as u32 | 1, (mixed >> 16) as u32, (mixed >> 32) as u32 | 1]
    }

    fn combine(self, [x, y, z]: Self) -> Self {
        let [a, b, c] = self;
        [a.wrapping_mul(x), a.wrapping_mul(y).wrapping_add(b.wrapping_mul(z)), c.wrapping_mul(z)]
    }

    fn operator() -> Operator<Self> {
        Operator::custom(false, Self::combine).unwrap()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Broadcast,
    Reduce,
    Allreduce,
    Scan,
    ExclusiveScan,
    ReduceScatter,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
}

use Kind::*;

impl Kind {
    pub const ALL: [Self; 10] =
        [Broadcast, Reduce, Allreduce, Scan, ExclusiveScan, ReduceScatter, Gather, Scatter, Allgather, Alltoall];

    pub fn has_root(self) -> bool {
        matches!(self, Broadcast | Reduce | Gather | Scatter)
    }

    pub fn has_parts(self) -> bool {
        matches!(self, ReduceScatter | Gather | Scatter | Allgather | Alltoall)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Reduce | Allreduce | Scan | ExclusiveScan | ReduceScatter)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub kind: Kind,
    pub size: usize,
    /// Of the whole buffer, or of a part.
    pub count: usize,
    pub root: usize,
    pub varied: bool,
    /// Chooses the data, the varied lengths, and which members work in place.
    pub seed: usize,
}

/// Every form for `size` members whose root is among `roots`. `count` says how many elements, for each kind.
pub fn forms(size: usize, roots: &[usize], count: impl Fn(Kind) -> usize, seed: usize) -> Vec<Form> {
    let mut forms = Vec::new();
    for kind in Kind::ALL {
        for &root in if kind.has_root() { roots } else { &[0] } {
            for &varied in if kind.has_parts() { &[false, true][..] } else { &[false] } {
                forms.push(Form { kind, size, count: count(kind), root, varied, seed: seed + root });
            }
        }
    }
    forms
}

/// A form, with what all its members have in common.
pub struct Case<T> {
    pub form: Form,
    operator: Operator<T>,
    /// The inputs combined up to each member.
    prefixes: OnceLock<Vec<Vec<T>>>,
}

/// One member's arguments, and what its output must become.
pub struct Part<T> {
    /// `None` in place.
    pub input: Option<Vec<T>>,
    pub output: Vec<T>,
    pub expected: Vec<T>,
    pub ranges: Vec<Range<usize>>,
    /// Those of an all-to-all's output.
    pub received: Vec<Range<usize>>,
}

impl<T: Sample> Case<T> {
    pub fn new(form: Form) -> Self {
        Self { form, operator: T::operator(), prefixes: OnceLock::new() }
    }

    /// How many elements go from one member to another. Some varied ones are none.
    fn len(&self, from: usize, to: usize) -> usize {
        let Form { count, varied, seed, .. } = self.form;
        // Members can exchange in place only if the lengths are the same both ways.
        let lopsided = if self.form.kind == Alltoall && seed % 2 == 1 { from } else { 0 };
        if varied { [count, 0, count / 2, count + count.min(1)][(from + to + lopsided + seed) % 4] } else { count }
    }

    /// The `len` elements that `from` has for `to`.
    fn data(&self, from: usize, to: usize, len: usize) -> Vec<T> {
        let first = ((from * self.form.size + to) * 7919 + self.form.seed) as u32;
        (0..len as u32).map(|index| T::from_seed(first.wrapping_mul(1_000_003).wrapping_add(index))).collect()
    }

    /// Lays blocks out in a buffer: varied ones backwards, with gaps.
    fn lay_out(&self, block: impl Fn(usize) -> Vec<T>) -> (Vec<T>, Vec<Range<usize>>) {
        let Form { size, varied, .. } = self.form;
        let (mut buffer, mut ranges) = (Vec::new(), vec![0..0; size]);
        for member in (0..size).map(|index| if varied { size - 1 - index } else { index }) {
            buffer.extend(blank::<T>(varied.into()));
            let start = buffer.len();
            buffer.extend(block(member));
            ranges[member] = start..buffer.len();
        }
        (buffer, ranges)
    }

    fn operand(&self, rank: usize) -> (Vec<T>, Vec<Range<usize>>) {
        match self.form.kind {
            ReduceScatter => self.lay_out(|to| self.data(rank, to, self.len(0, to))),
            _ => (self.data(rank, 0, self.form.count), Vec::new()),
        }
    }

    fn prefix(&self, last: usize) -> Vec<T> {
        let prefixes = self.prefixes.get_or_init(|| {
            let mut prefixes = vec![self.operand(0).0];
            for rank in 1..self.form.size {
                let sum = prefixes[rank - 1].iter().zip(self.operand(rank).0).map(|(left, right)| left.combine(right));
                prefixes.push(sum.collect());
            }
            prefixes
        });
        prefixes[last].clone()
    }

    pub fn part(&self, rank: usize) -> Part<T> {
        let Form { kind, size, count, root, seed, varied } = self.form;
        let in_place = (seed + rank).is_multiple_of(3) && !(kind == Alltoall && varied && seed % 2 == 1);
        let own = |member| self.data(member, 0, self.len(0, member));
        let (mut received, mut preset) = (Vec::new(), None);
        let ((input, ranges), mut expected) = match kind {
            Broadcast => {
                let expected = self.data(root, 0, count);
                let output = if rank == root { expected.clone() } else { blank(count) };
                return Part { input: None, output, expected, ranges: Vec::new(), received };
            }
            Reduce if rank != root => (self.operand(rank), if in_place { self.operand(rank).0 } else { Vec::new() }),
            Reduce | Allreduce => (self.operand(rank), self.prefix(size - 1)),
            Scan => (self.operand(rank), self.prefix(rank)),
            ExclusiveScan if rank == 0 => (self.operand(0), if in_place { self.operand(0).0 } else { blank(count) }),
            ExclusiveScan => (self.operand(rank), self.prefix(rank - 1)),
            ReduceScatter => {
                let (input, ranges) = self.operand(rank);
                let mine = self.prefix(size - 1)[ranges[rank].clone()].to_vec();
                ((input, ranges), mine)
            }
            Gather if rank != root => ((own(rank), Vec::new()), if in_place { own(rank) } else { Vec::new() }),
            Gather | Allgather => {
                preset =
                    Some(self.lay_out(|member| if member == rank { own(rank) } else { blank(self.len(0, member)) }).0);
                let (all, ranges) = self.lay_out(own);
                ((own(rank), ranges), all)
            }
            Scatter if rank != root => ((blank(self.len(0, rank)), Vec::new()), own(rank)),
            Scatter => (self.lay_out(own), if in_place { self.lay_out(own).0 } else { own(rank) }),
            Alltoall => {
                let (all, ranges) = self.lay_out(|from| self.data(from, rank, self.len(from, rank)));
                received = ranges;
                (self.lay_out(|to| self.data(rank, to, self.len(rank, to))), all)
            }
        };
        if !in_place {
            return Part { output: blank(expected.len()), input: Some(input), expected, ranges, received };
        }
        if kind == ReduceScatter {
            expected.extend(&input[expected.len()..]);
        }
        Part { input: None, output: preset.unwrap_or(input), expected, ranges, received }
    }

    pub fn collective<'a>(&'a self, ranges: &'a [Range<usize>], received: &'a [Range<usize>]) -> Collective<'a, T> {
        let (Form { kind, root, varied, .. }, operator) = (self.form, &self.operator);
        let [parts, received] =
            [ranges, received].map(|ranges| if varied { Parts::Varied(ranges) } else { Parts::Equal });
        match kind {
            Broadcast => Collective::Broadcast { root },
            Reduce => Collective::Reduce { root, operator },
            Allreduce => Collective::Allreduce(operator),
            Scan => Collective::Scan(operator),
            ExclusiveScan => Collective::ExclusiveScan(operator),
            ReduceScatter => Collective::ReduceScatter { parts, operator },
            Gather => Collective::Gather { root, parts },
            Scatter => Collective::Scatter { root, parts },
            Allgather => Collective::Allgather(parts),
            Alltoall => Collective::Alltoall { sent: parts, received },
        }
    }

    #[track_caller]
    pub fn check(&self, rank: usize, output: &[T], expected: &[T]) {
        let wrong = output.iter().zip(expected).position(|(got, expected)| got != expected);
        assert_eq!((output.len(), wrong), (expected.len(), None), "member {rank} in {:?}", self.form);
    }
}

fn blank<T: Sample>(len: usize) -> Vec<T> {
    vec![T::from_seed(u32::MAX); len]
}
