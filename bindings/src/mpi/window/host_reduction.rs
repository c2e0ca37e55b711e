//! Accumulates for which Hawser has no operator. The origin fetches a piece, has the host reduce it, and swaps the
//! result in if the piece is still the same. So the target never calls MPI, and the update is atomic with all others.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::action::Action;
use super::constants::is_open_mpi;
use super::piece::Piece;
use super::route::Operation;
use super::update::Update;
use super::{Outcome, Stop, Window, raised};
use crate::mpi::abi::{self, Class, Handle};
use crate::mpi::datatype::{Data, Datatype};
use crate::mpi::host;

host::functions! {
    Accumulate(
        origin: *const c_void, origin_count: c_int, origin_type: Handle,
        rank: c_int, displacement: isize, count: c_int, datatype: Handle, op: Handle, window: Handle,
    );
    Reduce_local(input: *const c_void, output: *mut c_void, count: c_int, datatype: Handle, op: Handle);
}

pub struct HostReduction {
    op: Handle,
    handle: Handle,
    datatype: Datatype,
}

impl HostReduction {
    /// `datatype` is a predefined one.
    pub fn new(window: &Window, op: Handle, datatype: Datatype) -> Outcome<Self> {
        let handle = datatype.basic.ok_or(Stop::Refused(Class::Type))?;
        // Open MPI says at the origin, and through the window's handler, that an operation does not suit a datatype.
        if is_open_mpi() {
            let (anywhere, nobody) = (ptr::dangling::<u64>().cast(), abi::get().proc_null);
            // SAFETY: an operation on `MPI_PROC_NULL` reads nothing.
            raised(unsafe { Accumulate(anywhere, 1, handle, nobody, 0, 1, handle, op, window.handle) })?;
        }
        Ok(Self { op, handle, datatype })
    }

    pub fn carry(&self, operation: &Operation<'_>, piece: Piece<'_>) -> Outcome {
        let Action { operand, result, .. } = &operation.action;
        let mut packed = vec![0; piece.len];
        // SAFETY: the operand has the piece's bytes.
        unsafe { operand.pack(piece.offset, packed.as_mut_ptr(), piece.len) };
        let mut earlier = exchange(operation, piece, Update::Keep, &[], &[])?;
        loop {
            let found = exchange(operation, piece, Update::SwapIfEqual, &self.reduce(&packed, &earlier)?, &earlier)?;
            if found == earlier {
                break;
            }
            earlier = found;
        }
        if result.len() > 0 {
            // SAFETY: the result has the piece's bytes.
            unsafe { result.unpack(piece.offset, earlier.as_ptr(), piece.len) };
        }
        Ok(())
    }

    /// Combines two packed arrays of the same length.
    fn reduce(&self, operand: &[u8], earlier: &[u8]) -> Outcome<Vec<u8>> {
        let count = operand.len() / self.datatype.size;
        let unpack = |packed: &[u8]| {
            let mut array = vec![0u128; (count * self.datatype.extent as usize).div_ceil(size_of::<u128>())];
            let start: *mut c_void = array.as_mut_ptr().cast();
            let data = self.datatype.data(start, count as i64).ok_or(Stop::Refused(Class::Type))?;
            // SAFETY: the array has room for the elements, since a predefined datatype lies within its extent.
            unsafe { data.unpack(0, packed.as_ptr(), data.len()) };
            Ok::<_, Stop>((array, start, data))
        };
        let ((_input_array, input, _), (_output_array, output, data)) = (unpack(operand)?, unpack(earlier)?);
        let mut packed = earlier.to_vec();
        // SAFETY: both arrays hold so many elements, and `packed` has room for them.
        unsafe {
            raised(Reduce_local(input, output, count as c_int, self.handle, self.op))?;
            data.pack(0, packed.as_mut_ptr(), data.len());
        }
        Ok(packed)
    }
}

/// Updates the piece, waits, and gives what it held.
fn exchange(
    operation: &Operation<'_>,
    piece: Piece<'_>,
    update: Update,
    new: &[u8],
    expected: &[u8],
) -> Outcome<Vec<u8>> {
    let Operation { window, target, epoch, is_in_window, .. } = *operation;
    let mut found = vec![0; piece.len];
    let bytes =
        |start: *const u8, len: usize| Data::new(start.cast(), len as i64, abi::get().byte).ok_or(Stop::Declined);
    let action = Action {
        update,
        is_atomic: true,
        operand: bytes(new.as_ptr(), new.len())?,
        compare: bytes(expected.as_ptr(), expected.len())?,
        result: bytes(found.as_mut_ptr(), piece.len)?,
    };
    Operation { window, target, epoch, is_in_window, action, request: None }.carry(Piece { offset: 0, ..piece })?;
    window.flush_local(Some(target.rank)).map(|()| found)
}
