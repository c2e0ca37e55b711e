//! Random datatypes against the standard's definition: a list with the offset of every byte.

use fastrand::Rng;
use hawser_transport::raw::Layout;

use super::combiner::{ArrayConstants, Combiner, Contents};
use super::pack::Elements;
use super::typemap::{Shape, TypeMap};

const CONSTANTS: ArrayConstants =
    ArrayConstants { order_c: 0, distribute_block: 0, distribute_cyclic: 1, default_block: -1 };
const DISTRIBUTE_NONE: i64 = 2;

#[derive(Clone)]
struct Model {
    bytes: Vec<isize>,
    elements: Elements,
}

impl Model {
    fn basic(size: usize) -> Self {
        Self { bytes: (0..size as isize).collect(), elements: Elements { map: TypeMap::run(size), extent: size as _ } }
    }

    fn extent(&self) -> i64 {
        self.elements.extent as i64
    }

    /// The bytes of `len` elements, from `offset` on.
    fn block(&self, offset: i64, len: i64) -> Vec<isize> {
        let element = |index| self.bytes.iter().map(move |byte| byte + (offset + index * self.extent()) as isize);
        (0..len).flat_map(element).collect()
    }

    fn derive(combiner: Combiner, integers: Vec<i64>, types: &[&Self], bytes: Vec<isize>) -> Self {
        let types = types.iter().map(|model| model.elements.clone()).collect();
        let contents = Contents { integers, addresses: Vec::new(), large_counts: Vec::new(), types };
        let extent = bytes.iter().max().zip(bytes.iter().min()).map_or(0, |(max, min)| max - min + 1);
        Self { bytes, elements: Elements { map: contents.type_map(combiner, &CONSTANTS).unwrap(), extent } }
    }

    fn vector(&self, count: i64, len: i64, stride: i64) -> Self {
        let bytes = (0..count).flat_map(|index| self.block(index * stride * self.extent(), len)).collect();
        Self::derive(Combiner::Vector, vec![count, len, stride], &[self], bytes)
    }

    fn indexed(&self, lens: &[i64], at: &[i64]) -> Self {
        let bytes = lens.iter().zip(at).flat_map(|(len, at)| self.block(at * self.extent(), *len)).collect();
        Self::derive(Combiner::Indexed, [&[lens.len() as i64], lens, at].concat(), &[self], bytes)
    }

    /// The elements of an array whose coordinates are all `wanted`, in the array's order.
    fn select(&self, sizes: &[i64], order: i64, wanted: impl Fn(usize, i64) -> bool) -> Vec<isize> {
        let is_wanted = |&index: &i64| {
            (0..sizes.len()).all(|axis| {
                let faster = if order == CONSTANTS.order_c { &sizes[axis + 1..] } else { &sizes[..axis] };
                wanted(axis, index / faster.iter().product::<i64>() % sizes[axis])
            })
        };
        (0..sizes.iter().product()).filter(is_wanted).flat_map(|index| self.block(index * self.extent(), 1)).collect()
    }

    fn random(rng: &mut Rng, depth: u32) -> Self {
        if depth == 0 {
            return Self::basic(rng.choice([1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 100]).unwrap());
        }
        let old = Self::random(rng, depth - 1);
        if old.bytes.len() > 2000 {
            return old;
        }
        let count = rng.usize(1..=4);
        let mut list = |range: std::ops::Range<i64>| Vec::from_iter((0..count).map(|_| rng.i64(range.clone())));
        let (lens, at, sizes, picks) = (list(0..4), list(-6..7), list(1..6), list(0..3));
        let order = rng.i64(0..2);
        match rng.u32(..8) {
            0 => Self::derive(Combiner::Contiguous, vec![lens[0]], &[&old], old.block(0, lens[0])),
            1 => old.vector(rng.i64(0..40), lens[0], at[0]),
            2 => old.indexed(&lens, &at),
            3 => {
                let at = Vec::from_iter((0..rng.usize(..20)).map(|_| rng.i64(-200..200)));
                let bytes = at.iter().flat_map(|at| old.block(*at, lens[0])).collect();
                Self::derive(Combiner::HindexedBlock, [&[at.len() as i64, lens[0]], &at[..]].concat(), &[&old], bytes)
            }
            4 => {
                let types = Vec::from_iter((0..count).map(|_| Self::random(rng, depth - 1)));
                let bytes = (0..count).flat_map(|index| types[index].block(at[index], lens[index])).collect();
                let integers = [&[count as i64], &lens[..], &at[..]].concat();
                Self::derive(Combiner::Struct, integers, &Vec::from_iter(&types), bytes)
            }
            5 => Self { elements: Elements { extent: rng.isize(-20..60), ..old.elements }, ..old },
            6 => {
                let starts = Vec::from_iter(sizes.iter().map(|size| rng.i64(0..*size)));
                let lens = Vec::from_iter(sizes.iter().zip(&starts).map(|(size, start)| rng.i64(1..=size - start)));
                let bytes = old.select(&sizes, order, |axis, x| (0..lens[axis]).contains(&(x - starts[axis])));
                let integers = [&[count as i64], &sizes[..], &lens[..], &starts[..], &[order]].concat();
                Self::derive(Combiner::Subarray, integers, &[&old], bytes)
            }
            _ => old.darray(rng, &sizes, &picks, order),
        }
    }

    fn darray(&self, rng: &mut Rng, sizes: &[i64], distributions: &[i64], order: i64) -> Self {
        let (mut grid, mut given, mut lens, mut position, mut rank) = (vec![], vec![], vec![], vec![], 0);
        for (&size, &distribution) in sizes.iter().zip(distributions) {
            let processes = if distribution == DISTRIBUTE_NONE { 1 } else { rng.i64(1..4) };
            let least = if distribution == CONSTANTS.distribute_cyclic { 1 } else { (size - 1) / processes + 1 };
            let extra = rng.i64(0..3);
            grid.push(processes);
            given.push(if extra == 0 { CONSTANTS.default_block } else { least + extra });
            lens.push(least + extra);
            position.push(rng.i64(0..processes));
            rank = rank * processes + position[position.len() - 1];
        }
        let bytes = self.select(sizes, order, |axis, x| x / lens[axis] % grid[axis] == position[axis]);
        let head = [grid.iter().product(), rank, sizes.len() as i64];
        Self::derive(Combiner::Darray, [&head, sizes, distributions, &given, &grid, &[order]].concat(), &[self], bytes)
    }
}

#[test]
fn any_range_of_any_datatype_is_packed_and_unpacked() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::random(rng, seed as u32 % 4);
        let is_ascending_run = model.bytes.windows(2).all(|pair| pair[1] == pair[0] + 1);
        assert_eq!(model.elements.map.as_run().is_some(), is_ascending_run, "seed {seed}");
        assert_eq!(model.elements.map.size(), model.bytes.len(), "seed {seed}");

        let places = model.block(0, if model.bytes.len() < 300 { rng.i64(1..80) } else { 2 });
        let (Some(&lowest), Some(&highest)) = (places.iter().min(), places.iter().max()) else { continue };
        if highest - lowest > 1 << 18 {
            continue;
        }
        let mut memory = vec![0; (highest - lowest + 1) as usize];
        rng.fill(&mut memory);
        let start = rng.usize(..places.len());
        for range in [0..places.len(), start..rng.usize(start..=places.len())] {
            let places = Vec::from_iter(places[range.clone()].iter().map(|place| (place - lowest) as usize));
            let mut stream = vec![0; range.len() + 1];
            let base = memory.as_mut_ptr().wrapping_offset(-lowest);
            // SAFETY: the memory spans the elements, and the stream has room for the range.
            unsafe { model.elements.pack(base, range.start, stream.as_mut_ptr(), range.len()) };
            assert!(places.iter().map(|&place| memory[place]).chain([0]).eq(stream), "seed {seed}");

            // Bytes that share a place get the same value, since MPI lets them be unpacked in any order.
            let stream = Vec::from_iter(places.iter().map(|&place| !memory[place]));
            let mut expected = memory.clone();
            places.iter().zip(&stream).for_each(|(&place, &byte)| expected[place] = byte);
            let base = memory.as_mut_ptr().wrapping_offset(-lowest);
            // SAFETY: the memory spans the elements, and the stream has the range's bytes.
            unsafe { model.elements.unpack(base, range.start, stream.as_ptr(), range.len()) };
            assert!(memory == expected, "seed {seed}");
        }
    }
}

#[test]
fn a_permutation_without_gaps_is_no_run() {
    let int = Model::basic(4);
    assert_eq!(int.indexed(&[1, 2, 1], &[3, 4, 6]).elements.map.as_run(), Some(12));
    assert_eq!(int.indexed(&[1, 1], &[1, 0]).elements.map.as_run(), None);
    assert_eq!(int.vector(4, 1, -1).elements.map.as_run(), None);
}

#[test]
fn regular_datatypes_take_one_node() {
    let is_one_node =
        |map: &TypeMap| matches!(map.shape.as_deref(), Some(Shape::Strided { item, .. }) if item.as_run().is_some());
    let column = TypeMap::run(8).repeated(1 << 30, 64).unwrap();
    assert!(is_one_node(&column.repeated(1 << 10, 64 << 30).unwrap()));
    assert!(is_one_node(&Model::basic(8).indexed(&[2; 4], &[0, 5, 10, 15]).elements.map));
    assert!(column.repeated(1 << 40, 1).is_none());
}

#[test]
fn large_count_arguments_give_the_same_map() {
    let runs = |combiner, integers: &[i64], large_counts: &[i64]| {
        let (integers, large_counts) = (integers.to_vec(), large_counts.to_vec());
        let contents = Contents { integers, addresses: vec![], large_counts, types: vec![Model::basic(4).elements] };
        let mut runs = Vec::new();
        contents.type_map(combiner, &CONSTANTS).unwrap().for_each_run(0, &mut |offset, len| runs.push((offset, len)));
        runs
    };
    assert_eq!(runs(Combiner::Hvector, &[], &[2, 1, 12]), [(0, 4), (12, 4)]);
    assert_eq!(runs(Combiner::Subarray, &[2, 0], &[4, 4, 2, 1, 1, 2]), [(24, 4), (40, 4)]);
    assert_eq!(runs(Combiner::Darray, &[2, 1, 1, 1, 2, 2, 0], &[7]), [(8, 8), (24, 4)]);
}
