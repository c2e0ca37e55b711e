//! Reductions whose elements the host combines, with `MPI_Reduce_local`: the program's own operations, in whatever
//! language, and those on a `long double` that Hawser has no loops for.
//!
//! Hawser moves packed elements, and the host wants them as their datatype lays them out. To Hawser's operator an
//! *item* is one element, or several that must not be parted.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::rc::Rc;

use hawser_transport::Error;
use hawser_transport::raw::Operator;

use super::operation;
use crate::mpi::abi::Handle;
use crate::mpi::datatype::{self, Datatype};
use crate::mpi::host;
use crate::mpi::request::Hold;

host::functions! {
    Op_commutative(op: Handle, is_commutative: *mut c_int);
    Reduce_local(left: *const u8, right: *mut u8, count: c_int, datatype: Handle, op: Handle);
}

/// Elements are copied in batches that span about so many bytes, and so stay in the cache.
const BATCH: usize = 32 << 10;
const ALIGNMENT: usize = 64;

/// Memory that is aligned for any element, and not initialised.
#[derive(Default)]
pub struct Aligned(Vec<u8>);

impl Aligned {
    /// If it has to grow, what it held is lost.
    pub fn room(&mut self, len: usize) -> *mut u8 {
        self.0.reserve_exact(len + ALIGNMENT);
        self.0.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }
}

/// The elements of an item.
#[derive(Clone, Copy)]
pub enum Grain {
    /// The host gets one item at a time.
    Whole(usize),
    /// It gets any number.
    Tuple(usize),
}

/// It stays in place when it is moved, since its operator points to it.
pub struct HostOperator(Rc<Combiner>);

struct Combiner {
    op: Handle,
    handle: Handle,
    datatype: Datatype,
    is_commutative: bool,
    /// The elements of an item, and those of a batch, which is whole items.
    per_item: usize,
    per_batch: usize,
    /// The bytes that a batch spans, and how far its lowest lies from the address of its first element.
    span: usize,
    lowest: isize,
    /// For a batch of left operands, and one of right ones.
    batches: RefCell<[Aligned; 2]>,
}

impl HostOperator {
    /// For a reduction of `count` elements. `op` is the program's own, or is defined on the datatype. `grain` is told
    /// whether it commutes.
    pub fn new(
        op: Handle,
        handle: Handle,
        datatype: Datatype,
        count: usize,
        grain: impl FnOnce(bool) -> Grain,
    ) -> Option<Self> {
        // SAFETY: the operation is live, and the output is writable.
        let is_commutative = host::output(|answer| unsafe { Op_commutative(op, answer) })? != 0;
        let true_extent = if datatype.is_dense() { datatype.size } else { datatype::true_bounds(handle)?.1 as usize };
        let stride = datatype.extent.unsigned_abs();
        let (per_item, items_per_batch) = match grain(is_commutative) {
            Grain::Whole(per_item) => (per_item, 1),
            Grain::Tuple(per_item) => (per_item, (BATCH / stride.max(datatype.size).max(1)).min(count) / per_item),
        };
        let per_batch = per_item * items_per_batch.max(1);
        c_int::try_from(per_batch).ok()?;
        let span = true_extent + (per_batch - 1) * stride;
        let lowest = datatype.true_lower_bound + (per_batch as isize - 1) * datatype.extent.min(0);
        let batches = RefCell::default();
        Some(Self(Rc::new(Combiner {
            op,
            handle,
            datatype,
            is_commutative,
            per_item,
            per_batch,
            span,
            lowest,
            batches,
        })))
    }

    pub fn per_item(&self) -> usize {
        self.0.per_item
    }

    /// Keeps its operation and its datatype, if they are the program's, for use after the call has returned.
    pub fn holds(&self) -> [Option<Hold>; 2] {
        let Combiner { op, handle, ref datatype, .. } = *self.0;
        [
            operation::predefined(op).is_none().then(|| Hold::op(op)),
            (datatype.basic != Some(handle)).then(|| Hold::datatype(handle)),
        ]
    }

    /// It may be used for as long as this lives. An item of no bytes, or of 4 GiB, has none.
    pub fn operator(&self) -> Result<Operator, Error> {
        unsafe extern "C" fn combine(
            out: *mut c_void,
            left: *const c_void,
            right: *const c_void,
            count: usize,
            data: *mut c_void,
        ) {
            // SAFETY: `data` is the combiner below, which one thread uses at a time, and the arrays are a `CombineFn`'s.
            unsafe { (*data.cast::<Combiner>()).combine(out.cast(), left.cast(), right.cast(), count) }
        }
        let data = Rc::as_ptr(&self.0).cast_mut().cast();
        Operator::custom(self.0.per_item * self.0.datatype.size, self.0.is_commutative, combine, data)
            .map(Operator::on_calling_thread)
    }

    /// From a buffer's address to the bytes of item `index`, if elements lie in memory just as they are packed.
    pub fn dense_offset(&self, index: usize) -> Option<isize> {
        let datatype = &self.0.datatype;
        datatype
            .is_dense()
            .then(|| datatype.true_lower_bound.wrapping_add_unsigned(index * self.0.per_item * datatype.size))
    }

    /// Packs `count` items of `buffer` from `first` on or, without `PACK`, unpacks them.
    ///
    /// # Safety
    ///
    /// The buffer has those items, and `packed` has room for them elsewhere.
    pub unsafe fn convert<const PACK: bool>(&self, buffer: *mut u8, first: usize, count: usize, packed: *mut u8) {
        let (first, count) = (first * self.0.per_item, count * self.0.per_item);
        let address = buffer.wrapping_offset((first as isize).wrapping_mul(self.0.datatype.extent));
        // SAFETY: the elements from `first` on begin at that address.
        unsafe { self.0.convert::<PACK>(address, count, packed) }
    }
}

impl Combiner {
    /// # Safety
    ///
    /// There are `count` elements at `address`, and `packed` has room for them elsewhere.
    unsafe fn convert<const PACK: bool>(&self, address: *mut u8, count: usize, packed: *mut u8) {
        if let Some(data) = self.datatype.data(address.cast(), count as i64) {
            // SAFETY: the range is the whole of those elements.
            unsafe { if PACK { data.pack(0, packed, data.len()) } else { data.unpack(0, packed, data.len()) } }
        }
    }

    /// # Safety
    ///
    /// Each pointer has so many packed `items`. `out` may equal either operand, and otherwise overlaps neither.
    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, items: usize) {
        let count = items * self.per_item;
        let Datatype { size, true_lower_bound, .. } = self.datatype;
        let is_dense = self.datatype.is_dense();
        let mut batches = self.batches.borrow_mut();
        let mut batch = |index: usize| {
            let address = batches[index].room(self.span + ALIGNMENT).wrapping_offset(self.lowest.wrapping_neg());
            address.wrapping_add(address.addr().wrapping_neg() % ALIGNMENT)
        };
        let address_of = |bytes: *mut u8| bytes.wrapping_offset(true_lower_bound.wrapping_neg());
        for first in (0..count).step_by(self.per_batch) {
            let count = self.per_batch.min(count - first);
            let [out, left, right] =
                [out, left.cast_mut(), right.cast_mut()].map(|array| array.wrapping_add(first * size));
            // The host puts the result in place of the right operand.
            let is_direct = is_dense && out != left;
            let left_elements = if is_dense { address_of(left) } else { batch(0) };
            let right_elements = if is_direct { address_of(out) } else { batch(1) };
            // SAFETY: the arrays have these elements, and each batch has room for them as their datatype lays them out.
            unsafe {
                if !is_dense {
                    self.convert::<false>(left_elements, count, left);
                }
                if is_direct {
                    ptr::copy(right, out, count * size);
                } else {
                    self.convert::<false>(right_elements, count, right);
                }
                Reduce_local(left_elements, right_elements, count as c_int, self.handle, self.op);
                if !is_direct {
                    self.convert::<true>(right_elements, count, out);
                }
            }
        }
    }
}
