//! The loops, each compiled for every width of vector and chosen at run time.
//!
//! Elements are combined one by one, never reassociated or fused, so the width does not change a result.

use std::marker::PhantomData;
use std::ptr;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::operations::{self as op, Combine, Complex, Locate, Pair};
use super::{Kernel, Reduction};
use crate::types::Datatype;

/// The body of a [`Kernel`].
trait Loop {
    /// # Safety
    /// As for a [`Kernel`].
    unsafe fn run(out: *mut u8, left: *const u8, right: *const u8, count: usize);
}

/// Combines elements as they are.
struct Plain<T, Op>(PhantomData<(T, Op)>);

impl<T: Copy, Op: Combine<T>> Loop for Plain<T, Op> {
    #[inline(always)]
    unsafe fn run(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
        let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        // The compiler vectorises a loop only for pointers that are plainly equal or, when it runs, apart.
        // SAFETY: the caller vouches for `count` elements at each.
        unsafe {
            if ptr::eq(out, left) {
                each::<T, Op>(out, out, right, count);
            } else if ptr::eq(out, right) {
                each::<T, Op>(out, left, out, count);
            } else {
                each::<T, Op>(out, left, right, count);
            }
        }
    }
}

/// # Safety
/// As for a [`Kernel`].
#[inline(always)]
unsafe fn each<T, Op: Combine<T>>(out: *mut T, left: *const T, right: *const T, count: usize) {
    for index in 0..count {
        // SAFETY: each array has this element, which is read on both sides before it is written.
        unsafe {
            let result = Op::combine(left.add(index).read_unaligned(), right.add(index).read_unaligned());
            out.add(index).write_unaligned(result);
        }
    }
}

/// Combines 16-bit floats as `f32`, which is wide enough for the second rounding to do no harm.
struct Widened<T, Op>(PhantomData<(T, Op)>);

impl<T: Copy + Default, Op: Combine<f32>> Loop for Widened<T, Op>
where
    [T]: HalfFloatSliceExt,
{
    #[inline(always)]
    unsafe fn run(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
        const BLOCK: usize = 128;
        let (mut narrow, mut wide) = ([T::default(); BLOCK], [[0f32; BLOCK]; 2]);
        for done in (0..count).step_by(BLOCK) {
            let (len, offset) = (BLOCK.min(count - done), done * size_of::<T>());
            let narrow = &mut narrow[..len];
            for (operand, wide) in [left, right].into_iter().zip(&mut wide) {
                // SAFETY: the caller vouches for the source, and any bits are a float.
                unsafe {
                    ptr::copy_nonoverlapping(operand.add(offset), narrow.as_mut_ptr().cast(), size_of_val(narrow))
                };
                narrow.convert_to_f32_slice(&mut wide[..len]);
            }
            let [results, operands] = &mut wide;
            results.iter_mut().zip(operands).for_each(|(left, right)| *left = Op::combine(*left, *right));
            narrow.convert_from_f32_slice(&results[..len]);
            // SAFETY: the caller vouches for the destination.
            unsafe { ptr::copy_nonoverlapping(narrow.as_ptr().cast(), out.add(offset), size_of_val(narrow)) };
        }
    }
}

/// # Safety
/// As for a [`Kernel`], on a processor that has these instructions.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn with_avx2<L: Loop>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    // SAFETY: the caller vouches for `count` elements at each pointer.
    unsafe { L::run(out, left, right, count) }
}

/// # Safety
/// As for a [`Kernel`], on a processor that has these instructions.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw")]
unsafe fn with_avx512<L: Loop>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
    // SAFETY: the caller vouches for `count` elements at each pointer.
    unsafe { L::run(out, left, right, count) }
}

#[inline(always)]
fn widest<L: Loop>() -> Option<Kernel> {
    // The processors that slow their clocks for 512-bit vectors are those that lack VBMI2.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vbmi2") && is_x86_feature_detected!("avx512bw") {
        return Some(with_avx512::<L>);
    } else if is_x86_feature_detected!("avx2") {
        return Some(with_avx2::<L>);
    }
    narrowest::<L>()
}

/// For types that gain nothing from wider vectors.
#[inline(always)]
fn narrowest<L: Loop>() -> Option<Kernel> {
    Some(L::run)
}

pub(super) fn select(reduction: Reduction, datatype: Datatype) -> Option<Kernel> {
    macro_rules! among {
        ($width:ident $loop:ident<$type:ty>: $($name:ident)*) => {
            match reduction {
                $(Reduction::$name => $width::<$loop<$type, op::$name>>(),)*
                _ => None,
            }
        };
    }
    macro_rules! number {
        ($width:ident $loop:ident<$type:ty>: $($name:ident)*) => {
            among!($width $loop<$type>: Sum Prod LogicalAnd LogicalOr LogicalXor $($name)*)
        };
    }
    macro_rules! integer {
        ($width:ident $unsigned:ty, $signed:ty, $is_signed:expr) => {
            match reduction {
                // Only order depends on the sign.
                Reduction::Min | Reduction::Max if $is_signed => among!($width Plain<$signed>: Min Max),
                _ => number!($width Plain<$unsigned>: Min Max BitAnd BitOr BitXor),
            }
        };
    }
    use Datatype::*;
    match datatype {
        I8 | U8 => integer!(widest u8, i8, datatype == I8),
        I16 | U16 => integer!(widest u16, i16, datatype == I16),
        I32 | U32 => integer!(widest u32, i32, datatype == I32),
        I64 | U64 => integer!(widest u64, i64, datatype == I64),
        I128 | U128 => integer!(narrowest u128, i128, datatype == I128),
        F16 => number!(widest Widened<f16>: Min Max),
        Bf16 => number!(widest Widened<bf16>: Min Max),
        F32 => number!(widest Plain<f32>: Min Max),
        F64 => number!(widest Plain<f64>: Min Max),
        ComplexF32 => number!(widest Plain<Complex<f32>>:),
        ComplexF64 => number!(widest Plain<Complex<f64>>:),
        PairI16I32 => locate::<Pair<i16, i32, 2>>(reduction),
        PairI32I32 => locate::<Pair<i32, i32>>(reduction),
        PairI64I32 => locate::<Pair<i64, i32, 0, 4>>(reduction),
        PairF32I32 => locate::<Pair<f32, i32>>(reduction),
        PairF64I32 => locate::<Pair<f64, i32, 0, 4>>(reduction),
        PairF32F32 => locate::<Pair<f32, f32>>(reduction),
        PairF64F64 => locate::<Pair<f64, f64>>(reduction),
    }
}

fn locate<T: Copy>(reduction: Reduction) -> Option<Kernel>
where
    Locate<false>: Combine<T>,
    Locate<true>: Combine<T>,
{
    match reduction {
        Reduction::MinLoc => narrowest::<Plain<T, Locate<false>>>(),
        Reduction::MaxLoc => narrowest::<Plain<T, Locate<true>>>(),
        _ => None,
    }
}
