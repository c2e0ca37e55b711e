//! Reductions of C's `long double` on x86-64, for which Rust has no type.

use std::arch::asm;
use std::cmp::Ordering;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::{Add, Mul, Sub};

use hawser_transport::Reduction::{self, *};
use hawser_transport::raw::Operator;

use crate::mpi::datatype::Class::{self, *};

/// The x87's format of ten bytes, and its padding.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Extended(MaybeUninit<[u8; 16]>);

#[derive(Clone, Copy)]
#[repr(C)]
struct Complex(Extended, Extended);

#[derive(Clone, Copy)]
#[repr(C)]
struct Pair {
    value: Extended,
    index: c_int,
}

/// Pushes two numbers on the x87's stack, the first on top, and runs `$instructions`, which must leave it empty.
macro_rules! x87 {
    ($top:expr, $below:expr, [$($instruction:expr),*], $($operand:tt)*) => {
        asm!(
            "fld tbyte ptr [{below}]", "fld tbyte ptr [{top}]", $($instruction),*,
            top = in(reg) &raw const $top, below = in(reg) &raw const $below, $($operand)*,
            out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
            out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
            options(nostack),
        )
    };
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $instruction:literal;)*) => { $(
        impl $trait for Extended {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let mut result = Self(MaybeUninit::uninit());
                // SAFETY: it reads the two operands and writes the result, and pops both numbers that it pushes.
                unsafe {
                    x87!(
                        self, other, [concat!($instruction, " st, st(1)"), "fstp tbyte ptr [{to}]", "fstp st(0)"],
                        to = in(reg) &raw mut result
                    );
                }
                result
            }
        }
    )* };
}

arithmetic! {
    Add add "fadd";
    Sub sub "fsub";
    Mul mul "fmul";
}

impl Extended {
    /// False if either is not a number.
    #[inline(always)]
    fn is_at_least(self, other: Self) -> bool {
        let answer: u8;
        // SAFETY: it only reads the two operands, and pops both numbers that it pushes.
        unsafe {
            x87!(self, other, ["fucomip st, st(1)", "fstp st(0)", "setae {answer}"], answer = out(reg_byte) answer);
        }
        answer != 0
    }

    #[inline(always)]
    fn compare(self, other: Self) -> Option<Ordering> {
        match (self.is_at_least(other), other.is_at_least(self)) {
            (true, true) => Some(Ordering::Equal),
            (true, false) => Some(Ordering::Greater),
            (false, true) => Some(Ordering::Less),
            (false, false) => None,
        }
    }

    /// Keeps this one unless `other` is strictly `better`, as the reductions of other floats do.
    #[inline(always)]
    fn or_if(self, other: Self, better: Ordering) -> Self {
        if other.compare(self) == Some(better) { other } else { self }
    }
}

impl Pair {
    /// The one whose value is `better`, or of equals the one with the lesser index.
    #[inline(always)]
    fn or_if(self, other: Self, better: Ordering) -> Self {
        match other.value.compare(self.value) {
            Some(Ordering::Equal) if other.index < self.index => other,
            order if order == Some(better) => other,
            _ => self,
        }
    }
}

/// The operator that makes `$result` of each two elements.
macro_rules! operator {
    ($type:ty, |$left:ident, $right:ident| $result:expr) => {{
        unsafe extern "C" fn combine(
            out: *mut c_void,
            left: *const c_void,
            right: *const c_void,
            count: usize,
            _: *mut c_void,
        ) {
            for index in 0..count {
                // SAFETY: each array has `count` elements, and both operands are read before the result is written.
                unsafe {
                    let $left = left.cast::<$type>().add(index).read_unaligned();
                    let $right = right.cast::<$type>().add(index).read_unaligned();
                    out.cast::<$type>().add(index).write_unaligned($result);
                }
            }
        }
        Operator::custom(size_of::<$type>(), true, combine, std::ptr::null_mut()).ok()
    }};
}

/// `None` unless the class is one of `long double` and allows the reduction.
pub fn operator(reduction: Reduction, class: Class) -> Option<Operator> {
    match (reduction, class) {
        (Sum, LongDouble) => operator!(Extended, |a, b| a + b),
        (Prod, LongDouble) => operator!(Extended, |a, b| a * b),
        (Min, LongDouble) => operator!(Extended, |a, b| a.or_if(b, Ordering::Less)),
        (Max, LongDouble) => operator!(Extended, |a, b| a.or_if(b, Ordering::Greater)),
        (Sum, LongDoubleComplex) => operator!(Complex, |a, b| Complex(a.0 + b.0, a.1 + b.1)),
        (Prod, LongDoubleComplex) => operator!(Complex, |a, b| Complex(a.0 * b.0 - a.1 * b.1, a.0 * b.1 + a.1 * b.0)),
        (MinLoc, LongDoublePair) => operator!(Pair, |a, b| a.or_if(b, Ordering::Less)),
        (MaxLoc, LongDoublePair) => operator!(Pair, |a, b| a.or_if(b, Ordering::Greater)),
        _ => None,
    }
}
