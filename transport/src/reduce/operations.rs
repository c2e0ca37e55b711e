//! What each reduction does to two elements.

#![deny(unsafe_code)]

/// A reduction on elements of type `T`.
pub(super) trait Combine<T> {
    fn combine(left: T, right: T) -> T;
}

pub(super) trait Number: Copy + PartialEq {
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(super) struct Complex<T>(T, T);

/// The padding has fields, so that a result is initialised throughout.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Pair<V, I, const GAP: usize = 0, const TAIL: usize = 0> {
    value: V,
    gap: [u8; GAP],
    index: I,
    tail: [u8; TAIL],
}

macro_rules! number {
    ($type:ty, $zero:expr, $one:expr, |$a:ident, $b:ident| $plus:expr, $times:expr) => {
        impl Number for $type {
            const ZERO: Self = $zero;
            const ONE: Self = $one;

            #[inline(always)]
            fn plus(self, $b: Self) -> Self {
                let $a = self;
                $plus
            }

            #[inline(always)]
            fn times(self, $b: Self) -> Self {
                let $a = self;
                $times
            }
        }
    };
    (integers: $($type:ty),*) => { $(number!($type, 0, 1, |a, b| a.wrapping_add(b), a.wrapping_mul(b));)* };
    (floats: $($type:ty),*) => { $(
        number!($type, 0.0, 1.0, |a, b| a + b, a * b);
        number!(Complex<$type>, Self(0.0, 0.0), Self(1.0, 0.0), |a, b| Self(a.0 + b.0, a.1 + b.1),
            Self(a.0 * b.0 - a.1 * b.1, a.0 * b.1 + a.1 * b.0));
    )* };
}

number!(integers: u8, u16, u32, u64, u128);
number!(floats: f32, f64);

macro_rules! reductions {
    ($($name:ident on $bound:path: |$a:ident, $b:ident| $result:expr;)*) => { $(
        pub(super) struct $name;

        impl<T: $bound> Combine<T> for $name {
            #[inline(always)]
            fn combine($a: T, $b: T) -> T {
                $result
            }
        }
    )* };
}

reductions! {
    Min on PartialOrd: |a, b| if b < a { b } else { a };
    Max on PartialOrd: |a, b| if b > a { b } else { a };
    Sum on Number: |a, b| a.plus(b);
    Prod on Number: |a, b| a.times(b);
    LogicalAnd on Number: |a, b| if (a != T::ZERO) & (b != T::ZERO) { T::ONE } else { T::ZERO };
    LogicalOr on Number: |a, b| if (a != T::ZERO) | (b != T::ZERO) { T::ONE } else { T::ZERO };
    LogicalXor on Number: |a, b| if (a != T::ZERO) ^ (b != T::ZERO) { T::ONE } else { T::ZERO };
    BitAnd on std::ops::BitAnd<Output = T>: |a, b| a & b;
    BitOr on std::ops::BitOr<Output = T>: |a, b| a | b;
    BitXor on std::ops::BitXor<Output = T>: |a, b| a ^ b;
}

/// Picks the pair whose value is the greater, or else the lesser.
pub(super) struct Locate<const GREATER: bool>;

impl<V: PartialOrd, I: PartialOrd, const GAP: usize, const TAIL: usize, const GREATER: bool>
    Combine<Pair<V, I, GAP, TAIL>> for Locate<GREATER>
{
    #[inline(always)]
    fn combine(left: Pair<V, I, GAP, TAIL>, right: Pair<V, I, GAP, TAIL>) -> Pair<V, I, GAP, TAIL> {
        let better = if GREATER { right.value > left.value } else { right.value < left.value };
        if better || (right.value == left.value && right.index < left.index) { right } else { left }
    }
}
