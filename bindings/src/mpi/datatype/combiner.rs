//! Builds the type map of a derived datatype from the arguments of its constructor.

#![deny(unsafe_code)]

use super::pack::Elements;
use super::typemap::TypeMap;

/// How a datatype was made, as far as its layout depends on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combiner {
    /// A named datatype, or one of Fortran's by precision and range. It cannot be freed.
    Predefined,
    /// A duplicate, or the same bytes with other bounds.
    Same,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
}

/// The values that an ABI gives to the constants of the array constructors.
#[derive(Clone, Copy)]
pub struct ArrayConstants {
    pub order_c: i64,
    pub distribute_block: i64,
    pub distribute_cyclic: i64,
    pub default_block: i64,
}

/// What `MPI_Type_get_contents` gives.
pub struct Contents {
    pub integers: Vec<i64>,
    pub addresses: Vec<i64>,
    /// Empty unless a large-count constructor made the datatype.
    pub large_counts: Vec<i64>,
    pub types: Vec<Elements>,
}

impl Contents {
    /// `None` if the arguments do not suit the combiner.
    pub fn type_map(&self, combiner: Combiner, constants: &ArrayConstants) -> Option<TypeMap> {
        let arguments = self.arguments(combiner)?;
        let old = self.types.first()?;
        let unit = match combiner {
            Combiner::Vector | Combiner::Indexed | Combiner::IndexedBlock => old.extent,
            _ => 1,
        };
        let bytes = |displacement: i64| (displacement as isize).wrapping_mul(unit);
        match (combiner, &arguments[..]) {
            (Combiner::Same, _) => Some(old.map.clone()),
            (Combiner::Contiguous, &[count]) => block(old, count),
            (Combiner::Vector | Combiner::Hvector, &[count, len, stride]) => {
                block(old, len)?.repeated(count.try_into().ok()?, bytes(stride))
            }
            (Combiner::IndexedBlock | Combiner::HindexedBlock, &[_, len, ref displacements @ ..]) => {
                let block = block(old, len)?;
                TypeMap::joined(displacements.iter().map(|&at| Some(block.clone().shifted(bytes(at)))))
            }
            (Combiner::Indexed | Combiner::Hindexed | Combiner::Struct, &[count, ref lists @ ..]) => {
                let (lens, displacements) = lists.split_at_checked(count.try_into().ok()?)?;
                TypeMap::joined(lens.iter().zip(displacements).enumerate().map(|(index, (&len, &at))| {
                    let old = if combiner == Combiner::Struct { self.types.get(index)? } else { old };
                    Some(block(old, len)?.shifted(bytes(at)))
                }))
            }
            (Combiner::Subarray, &[_, ref lists @ .., order]) => {
                let [sizes, lens, starts] = split_evenly(lists)?;
                let select = |axis: usize, row: &Elements| {
                    Some(block(row, lens[axis])?.shifted((starts[axis] as isize).wrapping_mul(row.extent)))
                };
                array(old, sizes, order == constants.order_c, select)
            }
            (Combiner::Darray, &[_, rank, _, ref lists @ .., order]) => {
                let [sizes, distributions, blocks, grid] = split_evenly(lists)?;
                let select = |axis: usize, row: &Elements| {
                    // The grid of processes is in row-major order, whatever the array's order is.
                    let position = rank.checked_div(grid[axis + 1..].iter().product())?.checked_rem(grid[axis])?;
                    let len = constants.block_len(distributions[axis], blocks[axis], sizes[axis], grid[axis]);
                    block_cyclic(row, sizes[axis], len, position, grid[axis])
                };
                array(old, sizes, order == constants.order_c, select)
            }
            _ => None,
        }
    }

    /// The numbers in the order of the constructor's parameters, whichever list each came in.
    fn arguments(&self, combiner: Combiner) -> Option<Vec<i64>> {
        let integers_first = match combiner {
            _ if self.large_counts.is_empty() => self.integers.len(),
            Combiner::Subarray => 1,
            Combiner::Darray => 3,
            _ => 0,
        };
        let (before, after) = self.integers.split_at_checked(integers_first)?;
        Some([before, &self.large_counts, after, &self.addresses].concat())
    }
}

impl ArrayConstants {
    /// The length of the blocks in which an axis of `size` is dealt to so many `processes`.
    fn block_len(&self, distribution: i64, given: i64, size: i64, processes: i64) -> i64 {
        let default = if distribution == self.distribute_block {
            (size + processes - 1) / processes
        } else if distribution == self.distribute_cyclic {
            1
        } else {
            return size;
        };
        if given == self.default_block { default } else { given }
    }
}

fn block(old: &Elements, len: i64) -> Option<TypeMap> {
    old.map.repeated(len.try_into().ok()?, old.extent)
}

fn split_evenly<const N: usize>(lists: &[i64]) -> Option<[&[i64]; N]> {
    let len = lists.len() / N;
    lists.len().is_multiple_of(N).then(|| std::array::from_fn(|index| &lists[index * len..][..len]))
}

/// A part of an array of `old`. Along each axis, from the one that varies fastest, `select` picks among the rows.
fn array(
    old: &Elements,
    sizes: &[i64],
    is_row_major: bool,
    select: impl Fn(usize, &Elements) -> Option<TypeMap>,
) -> Option<TypeMap> {
    let mut row = old.clone();
    for step in 0..sizes.len() {
        let axis = if is_row_major { sizes.len() - 1 - step } else { step };
        row = Elements { map: select(axis, &row)?, extent: row.extent.wrapping_mul(sizes[axis] as isize) };
    }
    Some(row.map)
}

/// The rows that the process at `position` gets, when `size` rows are dealt round in blocks of `len`.
fn block_cyclic(row: &Elements, size: i64, len: i64, position: i64, processes: i64) -> Option<TypeMap> {
    let bytes = |rows: i64| (rows as isize).wrapping_mul(row.extent);
    let (first, cycle) = (position.checked_mul(len)?, processes.checked_mul(len)?);
    let whole_blocks = (size - first - len + cycle).max(0).checked_div(cycle)?;
    let last = first + whole_blocks * cycle;
    TypeMap::joined([
        block(row, len)?.repeated(whole_blocks as usize, bytes(cycle)).map(|blocks| blocks.shifted(bytes(first))),
        block(row, (size - last).max(0)).map(|rest| rest.shifted(bytes(last))),
    ])
}
