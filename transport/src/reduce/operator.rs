//! A reduction bound to its element type: a predefined one, or the caller's own.

use std::ffi::c_void;

use super::{Kernel, Reduction};
use crate::types::{Datatype, Error};

/// `function(out, left, right, count, data)` sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements.
///
/// `out` may equal either operand, and otherwise overlaps neither. The pointers are as well aligned as the caller's own
/// buffers, up to 64 bytes.
pub type CombineFn = unsafe extern "C" fn(*mut c_void, *const c_void, *const c_void, usize, *mut c_void);

/// How a collective combines elements.
#[derive(Clone, Copy, Debug)]
pub struct Operator {
    size: u32,
    commutative: bool,
    exact: bool,
    needs_calling_thread: bool,
    /// `None` for the caller's own.
    pub(crate) reduction: Option<Reduction>,
    function: Function,
}

#[derive(Clone, Copy, Debug)]
enum Function {
    Predefined(Kernel),
    Custom(CombineFn, *mut c_void),
}

// SAFETY: only the unsafe calls that take an operator use its data, and their callers allow any thread to.
unsafe impl Send for Operator {}
// SAFETY: it is never changed, and its data is only passed on to its function.
unsafe impl Sync for Operator {}

impl Operator {
    /// A predefined reduction, if it is defined on `datatype`.
    #[inline]
    pub fn new(reduction: Reduction, datatype: Datatype) -> Result<Self, Error> {
        match reduction.kernel(datatype) {
            Some(kernel) => Ok(Self {
                size: datatype.size() as u32,
                commutative: true,
                exact: is_integer(datatype),
                needs_calling_thread: false,
                reduction: Some(reduction),
                function: Function::Predefined(kernel),
            }),
            None => Err(Error::InvalidArgument("the reduction is not defined on this type of element")),
        }
    }

    /// The caller's own associative operation on elements of `size` bytes. Unless it is `commutative`, a left operand
    /// always comes from lower ranks than its right one.
    ///
    /// It may run on any thread, and under the domain's lock.
    pub fn custom(size: usize, commutative: bool, function: CombineFn, data: *mut c_void) -> Result<Self, Error> {
        let size = u32::try_from(size).ok().filter(|size| *size > 0);
        let size = size.ok_or(Error::InvalidArgument("an element has at least one byte, and less than 4 GiB"))?;
        Ok(Self {
            size,
            commutative,
            exact: false,
            needs_calling_thread: false,
            reduction: None,
            function: Function::Custom(function, data),
        })
    }

    /// Has it run only on the thread that makes the call, with no lock held. Only a blocking call can take it then.
    #[must_use]
    pub fn on_calling_thread(self) -> Self {
        Self { needs_calling_thread: true, ..self }
    }

    pub(crate) fn needs_calling_thread(&self) -> bool {
        self.needs_calling_thread
    }

    /// The bytes of one element.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub(crate) fn is_commutative(&self) -> bool {
        self.commutative
    }

    /// Whether its result has the same bits in any order of operands.
    pub(crate) fn is_exact(&self) -> bool {
        self.exact
    }

    /// How many whole elements `len` bytes hold.
    #[inline(always)]
    pub(crate) fn count(&self, len: usize) -> usize {
        if self.size.is_power_of_two() { len >> self.size.trailing_zeros() } else { len / self.size() }
    }

    /// Combines `len` bytes of elements here and now.
    ///
    /// # Safety
    /// The pointers are valid for `len` bytes, and overlap only as a [`CombineFn`]'s may. A custom function is sound.
    #[inline(always)]
    pub unsafe fn apply(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        // SAFETY: each pointer has so many elements, and they overlap only as both kinds of function allow.
        unsafe {
            match self.function {
                Function::Predefined(kernel) => kernel(out, left, right, self.count(len)),
                Function::Custom(function, data) => {
                    function(out.cast(), left.cast(), right.cast(), self.count(len), data)
                }
            }
        }
    }
}

#[inline]
fn is_integer(datatype: Datatype) -> bool {
    use Datatype::*;
    matches!(datatype, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | I128 | U128)
}
