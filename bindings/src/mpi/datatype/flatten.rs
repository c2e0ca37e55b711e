//! Asks the host how a datatype was built, down to its predefined ones.

use std::ffi::c_int;

use foldhash::HashMap;

use super::combiner::{ArrayConstants, Combiner, Contents};
use super::pack::Elements;
use super::typemap::TypeMap;
use crate::mpi::abi::{self, Family, Handle, SUCCESS};
use crate::mpi::host::{self, ABSENT};

host::functions! {
    Type_free(datatype: *mut Handle);
    Type_size_x(datatype: Handle, size: *mut i64);
    Type_get_extent(datatype: Handle, lower_bound: *mut isize, extent: *mut isize);
    Type_get_true_extent(datatype: Handle, lower_bound: *mut isize, extent: *mut isize);
    Type_get_envelope(
        datatype: Handle, integers: *mut c_int, addresses: *mut c_int, types: *mut c_int, combiner: *mut c_int,
    );
    Type_get_envelope_c(
        datatype: Handle, integers: *mut i64, addresses: *mut i64, counts: *mut i64, types: *mut i64,
        combiner: *mut c_int,
    );
    Type_get_contents(
        datatype: Handle, max_integers: c_int, max_addresses: c_int, max_types: c_int,
        integers: *mut c_int, addresses: *mut isize, types: *mut Handle,
    );
    Type_get_contents_c(
        datatype: Handle, max_integers: i64, max_addresses: i64, max_counts: i64, max_types: i64,
        integers: *mut c_int, addresses: *mut isize, counts: *mut i64, types: *mut Handle,
    );
}

/// A datatype's combiner, and how many integers, addresses, large counts and datatypes its constructor took.
struct Envelope {
    combiner: Combiner,
    lens: [i64; 4],
}

/// What the host has said of a datatype.
#[derive(Clone)]
pub struct Flattened {
    pub combiner: Combiner,
    pub elements: Elements,
    /// The predefined datatype that it is made of, if there is just one.
    pub basic: Option<Handle>,
}

/// `handle` is a valid datatype. `None` if the host gives answers that no standard describes.
pub fn flatten(handle: Handle) -> Option<Flattened> {
    let envelope = envelope(handle)?;
    // SAFETY: the datatype is live, and the output is writable.
    let size = usize::try_from(host::output(|size| unsafe { Type_size_x(handle, size) })?).ok()?;
    // SAFETY: the datatype is live, and both outputs are writable.
    let extent = host::output(|extent| unsafe { Type_get_extent(handle, &mut 0, extent) })?;
    let (map, basic) = match envelope.combiner {
        _ if size == 0 => (TypeMap::default(), None),
        Combiner::Predefined => (predefined_map(size, true_bounds(handle)?.1 as usize)?, Some(handle)),
        combiner => {
            let (contents, basics) = contents(handle, envelope.lens)?;
            (contents.type_map(combiner, &array_constants())?, common_basic(combiner, &contents, &basics))
        }
    };
    (map.size() == size).then_some(Flattened { combiner: envelope.combiner, elements: Elements { map, extent }, basic })
}

/// Members of a struct that hold no bytes do not count.
fn common_basic(combiner: Combiner, contents: &Contents, basics: &[Option<Handle>]) -> Option<Handle> {
    let block_len = |index: usize| contents.integers.get(1 + index).or(contents.large_counts.get(1 + index));
    let is_empty = |index: usize| contents.types[index].map.size() == 0 || block_len(index) == Some(&0);
    let mut used = (0..basics.len()).filter(|&index| combiner != Combiner::Struct || !is_empty(index));
    let first = basics[used.next()?];
    first.filter(|_| used.all(|index| basics[index] == first))
}

/// The offset of the lowest byte, and the distance from there to the end of the highest.
pub fn true_bounds(handle: Handle) -> Option<(isize, isize)> {
    let mut lower_bound = 0;
    // SAFETY: the datatype is live, and both outputs are writable.
    let extent = host::output(|extent| unsafe { Type_get_true_extent(handle, &raw mut lower_bound, extent) })?;
    Some((lower_bound, extent))
}

/// Only a pair of a value and an `int` can have a hole, as `MPI_SHORT_INT` does.
fn predefined_map(size: usize, true_extent: usize) -> Option<TypeMap> {
    const INDEX: usize = size_of::<c_int>();
    if true_extent <= size {
        return Some(TypeMap::run(size));
    }
    let index = TypeMap::run(INDEX).shifted((true_extent - INDEX) as isize);
    TypeMap::joined([size.checked_sub(INDEX).map(TypeMap::run), Some(index)])
}

/// Where the host has large counts, the older call refuses a datatype that was made with them.
fn envelope(handle: Handle) -> Option<Envelope> {
    let mut lens = [0; 4];
    let [integers, addresses, counts, types] = &mut lens;
    // SAFETY: the datatype is live, and the outputs are writable.
    let number = host::output(|combiner| unsafe {
        let code = Type_get_envelope_c(handle, integers, addresses, counts, types, combiner);
        if code != ABSENT {
            return code;
        }
        let mut narrow = [0; 3];
        let code = Type_get_envelope(handle, &raw mut narrow[0], &raw mut narrow[1], &raw mut narrow[2], combiner);
        [*integers, *addresses, *types] = narrow.map(i64::from);
        code
    })?;
    Some(Envelope { combiner: combiner(number)?, lens })
}

fn combiner(number: c_int) -> Option<Combiner> {
    use Combiner::*;
    #[rustfmt::skip]
    const CLASSIC: &[Combiner] = &[
        Predefined, Same, Contiguous, Vector, Hvector, Hvector, Indexed, Hindexed, Hindexed, IndexedBlock,
        Struct, Struct, Subarray, Darray, Predefined, Predefined, Predefined, Same, HindexedBlock, Predefined,
    ];
    #[rustfmt::skip]
    const STANDARD: &[Combiner] = &[
        Predefined, Same, Contiguous, Vector, Hvector, Indexed, Hindexed, IndexedBlock, HindexedBlock,
        Struct, Subarray, Darray, Predefined, Predefined, Predefined, Same, Predefined,
    ];
    let (named, in_order) = abi::get().family.pick((1, CLASSIC), (101, STANDARD), (0, CLASSIC));
    in_order.get(usize::try_from(number - named).ok()?).copied()
}

fn array_constants() -> ArrayConstants {
    let [order_c, distribute_block, distribute_cyclic, default_block] = match abi::get().family {
        Family::Mpich => [56, 121, 122, -49767],
        Family::Standard => [12, 17, 18, 19],
        Family::OpenMpi => [0, 0, 1, -1],
    };
    ArrayConstants { order_c, distribute_block, distribute_cyclic, default_block }
}

/// Also gives the basic datatype of each of the constructor's datatypes.
fn contents(handle: Handle, lens: [i64; 4]) -> Option<(Contents, Vec<Option<Handle>>)> {
    let mut integers = vec![0; lens[0] as usize];
    let mut addresses = vec![0; lens[1] as usize];
    let mut large_counts = vec![0; lens[2] as usize];
    let mut handles = vec![Handle::default(); lens[3] as usize];
    let (ints, offsets, types) = (integers.as_mut_ptr(), addresses.as_mut_ptr(), handles.as_mut_ptr());
    // SAFETY: the datatype is live, and each array is as long as its envelope says.
    let code = unsafe {
        let counts = large_counts.as_mut_ptr();
        match Type_get_contents_c(handle, lens[0], lens[1], lens[2], lens[3], ints, offsets, counts, types) {
            ABSENT => Type_get_contents(handle, lens[0] as _, lens[1] as _, lens[3] as _, ints, offsets, types),
            code => code,
        }
    };
    if code != SUCCESS {
        return None;
    }
    // SAFETY: the host has written so many handles.
    let handles: Vec<_> = (0..handles.len()).map(|index| unsafe { abi::get().read(types, index) }).collect();
    let (types, basics) = flatten_and_free(&handles)?.into_iter().map(|old| (old.elements, old.basic)).unzip();
    let contents = Contents {
        integers: integers.into_iter().map(i64::from).collect(),
        addresses: addresses.into_iter().map(|address| address as i64).collect(),
        large_counts,
        types,
    };
    Some((contents, basics))
}

/// Each derived one is a new reference. Members of a struct that have the same datatype share its map.
fn flatten_and_free(handles: &[Handle]) -> Option<Vec<Flattened>> {
    let mut flattened = HashMap::default();
    for &handle in handles {
        flattened.entry(handle).or_insert_with(|| flatten(handle));
    }
    let free_and_take = |handle: &Handle| {
        let old = flattened[handle].as_ref()?;
        if old.combiner != Combiner::Predefined {
            // SAFETY: this reference is Hawser's own, and is not used again.
            unsafe { Type_free(&mut abi::get().store(*handle)) };
        }
        Some(old.clone())
    };
    handles.iter().map(free_and_take).collect()
}
