//! Checks a put, a get or an accumulate, and carries it out piece by piece.

use std::ffi::{c_int, c_void};
use std::ptr;

use hawser_transport::Reduction;
use hawser_transport::raw::SharedSegment;

use super::action::Action;
use super::constants::{self, host_checks_addresses, is_open_mpi};
use super::host_reduction::HostReduction;
use super::node::page_size;
use super::piece::{Cutter, Limits, MAX_PIECE, Piece};
use super::route::Operation;
use super::update::{Update, each_block};
use super::{Flavor, Member, Outcome, Stop, Window, require};
use crate::mpi::abi::{Class, Handle, RawHandle};
use crate::mpi::collective::operation as op;
use crate::mpi::datatype::{self, Data, Datatype, Element, Vector};
use crate::mpi::request::RequestId;

/// A target that copies half of a piece is held for that long when its own wait is over.
const LONGEST_RUN: usize = 2 << 20;
/// For data that may have to be packed into a copy.
const LONGEST_PACKED_RUN: usize = 256 << 10;
/// For an accumulate that fetches nothing. Other origins wait while so many bytes are combined.
const LONGEST_REDUCED_RUN: usize = 384 << 10;

/// A buffer of the program's.
#[derive(Clone, Copy)]
pub struct Typed {
    address: *mut c_void,
    count: i64,
    datatype: Handle,
}

/// The arguments that describe the bytes at the target.
#[derive(Clone, Copy)]
pub struct Remote {
    pub rank: c_int,
    pub displacement: isize,
    pub count: i64,
    pub datatype: Handle,
}

/// Those bytes, once they have been checked.
struct Elements {
    /// Of the first, in the target's process.
    address: usize,
    count: usize,
    datatype: Datatype,
    /// How many of their bytes the operation covers.
    len: usize,
}

/// For a request form, where an operation puts the request that it takes.
pub type RequestSlot<'a> = Option<&'a mut Option<RequestId>>;

impl Typed {
    /// # Safety
    ///
    /// They are arguments of the call that the thread is in. So the memory is Hawser's to read, or if it is for a
    /// result to write, until the operation is complete.
    #[inline(always)]
    pub unsafe fn new(address: *mut c_void, count: i64, datatype: RawHandle) -> Self {
        Self { address, count, datatype: datatype.get() }
    }

    /// Its address, if that is not null and it has the same count and datatype.
    #[inline(always)]
    pub fn if_like(self, remote: Remote) -> Option<*mut u8> {
        let is_like = self.count == remote.count && self.datatype == remote.datatype;
        (is_like && !self.address.is_null()).then_some(self.address.cast())
    }

    #[inline(always)]
    fn data(self) -> Outcome<Data> {
        Data::new(self.address, self.count, self.datatype).ok_or(Stop::Declined)
    }
}

impl Window {
    #[inline(always)]
    pub(super) fn put(&self, origin: Typed, target: Remote, request: RequestSlot<'_>) -> Outcome {
        let operand = origin.data()?;
        let len = operand.len();
        self.copy(Action { update: Update::Replace, operand, ..Action::NOTHING }, origin, len, target, request)
    }

    #[inline(always)]
    pub(super) fn get(&self, origin: Typed, target: Remote, request: RequestSlot<'_>) -> Outcome {
        let result = origin.data()?;
        let len = result.len();
        self.copy(Action { result, ..Action::NOTHING }, origin, len, target, request)
    }

    #[inline(always)]
    pub(super) fn accumulate(&self, origin: Typed, target: Remote, op: Handle, request: RequestSlot<'_>) -> Outcome {
        require(op != constants::get().no_op)?;
        let operand = origin.data()?;
        let len = operand.len();
        self.combine(Action { operand, is_atomic: true, ..Action::NOTHING }, len, target, op, request)
    }

    #[inline(always)]
    pub(super) fn get_accumulate(
        &self,
        origin: Typed,
        result: Typed,
        target: Remote,
        op: Handle,
        request: RequestSlot<'_>,
    ) -> Outcome {
        let no_op = constants::get().no_op;
        let (operand, result) = (if op == no_op { Data::EMPTY } else { origin.data()? }, result.data()?);
        let op = if operand.len() == 0 { no_op } else { op };
        let len = [operand.len(), result.len()].into_iter().filter(|&len| len > 0).min().unwrap_or(0);
        self.combine(Action { operand, result, is_atomic: true, ..Action::NOTHING }, len, target, op, request)
    }

    pub(super) fn compare_and_swap(&self, [origin, compare, result]: [Typed; 3], target: Remote) -> Outcome {
        use datatype::Class::*;
        let datatype = Datatype::find(target.datatype).ok_or(Stop::Declined)?;
        // Open MPI compares the bytes of any predefined datatype, and MPICH only those of an integer.
        let is_no_integer = datatype.size > size_of::<u64>()
            || matches!(
                datatype.element,
                Some(Element { class: Float | ShortFloat(_) | Complex | FloatPair | Pair(_), .. })
            );
        require(is_open_mpi() || (datatype.basic == Some(target.datatype) && !is_no_integer))?;
        if datatype.basic != Some(target.datatype) {
            return Err(Stop::Refused(Class::Type));
        }
        let (operand, compare, result) = (origin.data()?, compare.data()?, result.data()?);
        let action = Action { update: Update::SwapIfEqual, is_atomic: true, operand, compare, result };
        let Some((mut operation, elements)) = self.begin(action, datatype.size, target, None)? else { return Ok(()) };
        elements.cut(Limits { element: datatype.size, longest_run: MAX_PIECE }, |piece| operation.carry(piece))
    }

    /// Checks the target and the epoch, for an operation on up to `len` bytes. `None` if there is nothing to do.
    #[inline(always)]
    fn begin<'a>(
        &'a self,
        action: Action,
        len: usize,
        remote: Remote,
        request: RequestSlot<'a>,
    ) -> Outcome<Option<(Operation<'a>, Elements)>> {
        let count = usize::try_from(remote.count).map_err(|_| Stop::Declined)?;
        let datatype = Datatype::find(remote.datatype);
        require(datatype.is_some() || (count == 0 && Data::new(ptr::null(), 0, remote.datatype).is_some()))?;
        let Some(target) = self.member(remote.rank)? else { return Ok(None) };
        require(remote.displacement >= 0 || self.flavor == Flavor::Dynamic)?;
        let epoch = self.access_epoch(target)?;
        self.count_operation();
        let Some(datatype) = datatype.filter(|datatype| len > 0 && count > 0 && datatype.size > 0) else {
            return Ok(None);
        };
        let locate = || {
            let address = target.base.wrapping_add_signed(remote.displacement.checked_mul(target.unit as isize)?);
            let span = datatype.span(count)?;
            let len = len.min(count.checked_mul(datatype.size)?);
            Some((address, len, self.check_range(target, address.wrapping_add_signed(span.start), span.len())?))
        };
        let (address, len, is_in_window) = locate().ok_or(Stop::Refused(Class::RmaRange))?;
        let operation = Operation { window: self, target, epoch, is_in_window, action, request };
        Ok(Some((operation, Elements { address, count, datatype, len })))
    }

    /// Whether these bytes are known to be in the target's window. `None` if the host would refuse them.
    #[inline(always)]
    fn check_range(&self, target: &Member, start: usize, len: usize) -> Option<bool> {
        if target.bounds.contain(start, len) {
            return Some(true);
        }
        let is_outside = match (self.flavor, target.control()) {
            (Flavor::Allocated, _) => return None,
            (Flavor::Created, _) => true,
            (Flavor::Dynamic, None) => false,
            (Flavor::Dynamic, Some(control)) if control.attachments.contain(start, len) => return Some(true),
            // A datatype may reach from one attached region to another.
            (Flavor::Dynamic, Some(control)) => {
                [start, start.wrapping_add(len - 1)].iter().any(|&end| control.attachments.lack_page(end, page_size()))
            }
        };
        if is_outside && host_checks_addresses() { None } else { Some(false) }
    }

    #[inline(always)]
    fn copy(&self, action: Action, origin: Typed, len: usize, target: Remote, request: RequestSlot<'_>) -> Outcome {
        let Some((mut operation, elements)) = self.begin(action, len, target, request)? else { return Ok(()) };
        let is_put = operation.action.update == Update::Replace;
        let local = if is_put { &operation.action.operand } else { &operation.action.result };
        let Some(shift) = operation.target.shift().filter(|_| operation.is_in_window) else {
            let longest_run = if local.as_contiguous().is_some() { LONGEST_RUN } else { LONGEST_PACKED_RUN };
            return elements.cut(Limits { element: 1, longest_run }, |piece| operation.carry(piece));
        };
        let address = ptr::with_exposed_provenance(elements.address.wrapping_add(shift));
        let remote = elements.datatype.data(address, target.count).ok_or(Stop::Refused(Class::RmaRange))?;
        let (from, to) = if is_put { (local, &remote) } else { (&remote, local) };
        // With the same datatype on both sides, each block moves by the same distance.
        let to_origin = origin.if_like(target).map(|start| start.expose_provenance().wrapping_sub(elements.address));
        let shifts = to_origin.map(|to_origin| if is_put { (to_origin, shift) } else { (shift, to_origin) });
        // SAFETY: both have at least so many bytes. One is the program's buffer, and the other lies in the window.
        unsafe {
            match (from.as_contiguous(), to.as_contiguous()) {
                (Some(from), Some(to)) if operation.target.rank == self.rank => ptr::copy(from, to, elements.len),
                (Some(from), Some(to)) => copy_run(from, to, elements.len),
                _ => copy_typed(from, to, &elements, shifts),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn combine(&self, action: Action, len: usize, target: Remote, op: Handle, request: RequestSlot<'_>) -> Outcome {
        let (constants, reduction) = (constants::get(), op::predefined(op));
        require(reduction.is_some() || op == constants.replace || op == constants.no_op)?;
        let Some((mut operation, mut elements)) = self.begin(action, len, target, request)? else { return Ok(()) };
        let basic = elements.datatype.basic.and_then(Datatype::find);
        let mut limits = Limits { element: basic.as_ref().map_or(1, |basic| basic.size), longest_run: MAX_PIECE };
        operation.action.update = match reduction {
            None if op == constants.replace => Update::Replace,
            None => Update::Keep,
            Some(reduction) => {
                let basic = basic.ok_or(Stop::Refused(Class::Type))?;
                match basic.element.and_then(|element| own_reduction(reduction, element, basic.size)) {
                    Some(update) => update,
                    None => {
                        elements.len -= elements.len % basic.size;
                        let reduction = HostReduction::new(self, op, basic)?;
                        return elements.cut(limits, |piece| reduction.carry(&operation, piece));
                    }
                }
            }
        };
        let action = &operation.action;
        if matches!(action.update, Update::Reduce(..)) && action.sole_buffer().is_some() {
            limits.longest_run = LONGEST_REDUCED_RUN;
        }
        elements.cut(limits, |piece| operation.carry(piece))
    }
}

/// Stores a word just once, since its target may spin on it and reset it. Longer runs are the C library's.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy_run(from: *const u8, to: *mut u8, len: usize) {
    const MAX_INLINE: usize = 32;
    // SAFETY: both functions have the caller's contract.
    unsafe {
        if len <= MAX_INLINE { SharedSegment::copy(from, to, len) } else { ptr::copy_nonoverlapping(from, to, len) }
    }
}

/// Copies the bytes of the `elements` between two buffers, of which at least one is not one run.
///
/// # Safety
///
/// Both have so many bytes, which do not overlap. `shifts`, if given, lead from the elements to their bytes in each.
#[inline(never)]
unsafe fn copy_typed(from: &Data, to: &Data, elements: &Elements, shifts: Option<(usize, usize)>) {
    // SAFETY: each copy stays within those bytes.
    unsafe {
        match (from.as_contiguous(), to.as_contiguous(), shifts) {
            (Some(from), _, _) => to.unpack(0, from, elements.len),
            (_, Some(to), _) => from.pack(0, to, elements.len),
            (None, None, Some((from, to))) => {
                elements.datatype.for_each_vector(elements.address, elements.count, &mut |vector| {
                    let distance = to.wrapping_sub(from);
                    each_block(&[vector], from, |block, _, len| {
                        SharedSegment::copy(block, block.wrapping_add(distance), len)
                    });
                });
            }
            (None, None, None) => to.buffer().copy_from(&from.buffer()),
        }
    }
}

/// `None` if Hawser has no operator that works on the packed elements, which have so many bytes.
#[inline(always)]
pub fn own_reduction(reduction: Reduction, element: Element, packed_size: usize) -> Option<Update> {
    let datatype = element.datatype.filter(|datatype| datatype.size() == packed_size)?;
    Some(Update::Reduce(op::for_class(reduction, element.class)?, datatype))
}

impl Elements {
    #[inline(always)]
    fn cut(&self, limits: Limits, mut carry: impl FnMut(Piece<'_>) -> Outcome) -> Outcome {
        match self.datatype.as_run(self.count) {
            Some(start) if self.len <= limits.longest_run => {
                let run = Vector::run(self.address.wrapping_add_signed(start), self.len);
                carry(Piece { vectors: &[run], offset: 0, len: self.len })
            }
            _ => self.cut_in_several(limits, &mut carry),
        }
    }

    #[inline(never)]
    fn cut_in_several(&self, limits: Limits, carry: &mut dyn FnMut(Piece<'_>) -> Outcome) -> Outcome {
        let mut cutter = Cutter::new(self.len, limits, carry);
        self.datatype.for_each_vector(self.address, self.count, &mut |vector| cutter.push(vector));
        cutter.finish()
    }
}
