//! The elements of collectives, and how they are combined.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Datatype, Error, Reduction, raw};

/// A type that collectives can carry: any that has no padding and no invalid values, as [`zerocopy`]'s derives attest.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + Unpin + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + Unpin + 'static> Element for T {}

/// An element with a [`Datatype`] of its own. The 16-bit floats are those of the [`half`] crate.
pub trait Number: Element {
    /// Its type.
    const DATATYPE: Datatype;
}

macro_rules! numbers {
    ($($type:ty: $datatype:ident),*) => { $(
        impl Number for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )* };
}

numbers!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, i128: I128, u128: U128);
numbers!(f16: F16, bf16: Bf16, f32: F32, f64: F64);

/// How a collective combines elements of type `T`.
#[derive(Clone)]
pub struct Operator<T> {
    pub(super) raw: raw::Operator,
    /// The closure that `raw` points to.
    pub(super) closure: Option<Arc<dyn Send + Sync>>,
    element: PhantomData<fn(T, T) -> T>,
}

impl<T: Element> Operator<T> {
    /// A predefined reduction, if it is defined on `T`.
    pub fn new(reduction: Reduction) -> Result<Self, Error>
    where
        T: Number,
    {
        Self::with_datatype(reduction, T::DATATYPE)
    }

    /// A predefined reduction on a type that is laid out as `datatype` is, such as a complex number or a pair.
    pub fn with_datatype(reduction: Reduction, datatype: Datatype) -> Result<Self, Error> {
        if datatype.size() != size_of::<T>() {
            return Err(Error::InvalidArgument("the element and the datatype differ in size"));
        }
        Ok(Self { raw: raw::Operator::new(reduction, datatype)?, closure: None, element: PhantomData })
    }

    /// The caller's own associative operation. Unless it is `commutative`, its left operand always comes from lower ranks
    /// than its right one.
    ///
    /// It may run on the endpoint's helper thread. If it panics or calls the endpoint, the process aborts or hangs.
    pub fn custom<F: Fn(T, T) -> T + Send + Sync + 'static>(commutative: bool, combine: F) -> Result<Self, Error> {
        let closure = Arc::new(combine);
        let raw = raw::Operator::custom(
            size_of::<T>(),
            commutative,
            combine_all::<T, F>,
            Arc::as_ptr(&closure).cast_mut().cast(),
        )?;
        Ok(Self { raw, closure: Some(closure), element: PhantomData })
    }
}

impl<T> fmt::Debug for Operator<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(formatter)
    }
}

/// # Safety
/// As for a [`raw::CombineFn`] on `T`, whose data is an `F`.
unsafe extern "C" fn combine_all<T: Element, F: Fn(T, T) -> T>(
    out: *mut c_void,
    left: *const c_void,
    right: *const c_void,
    count: usize,
    closure: *mut c_void,
) {
    for index in 0..count {
        // SAFETY: each pointer has `count` elements, `closure` is an `F`, and any bits are a `T`.
        unsafe {
            let [left, right] = [left, right].map(|operand| operand.cast::<T>().add(index).read_unaligned());
            out.cast::<T>().add(index).write_unaligned((*closure.cast::<F>())(left, right));
        }
    }
}
