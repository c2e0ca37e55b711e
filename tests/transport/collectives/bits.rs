//! What reductions compute, to the bit.

use std::thread;
use std::time::Duration;

use half::{bf16, f16};
use hawser_transport::{Collective, Datatype, Element, LinkKind, Number, Operator, Reduction, raw};

use super::on_threads;
use crate::harness::open;

test_on!([shm, tcp]: a_float_sum_has_the_same_bits_at_every_member_and_in_every_run);

fn a_float_sum_has_the_same_bits_at_every_member_and_in_every_run(link: LinkKind) {
    let sum = Operator::<f32>::new(Reduction::Sum).unwrap();
    for size in [3, 5, 6, 7] {
        let endpoints = Vec::from_iter((0..size).map(|_| open(link)));
        let run = |seed: u64| {
            on_threads(&endpoints, |group| {
                let mut delays = fastrand::Rng::with_seed(seed * 100 + group.rank() as u64);
                [1, 5003, 60_001].map(|count| {
                    let mut random = fastrand::Rng::with_seed(group.rank() as u64);
                    // Magnitudes differ so widely that any other order of sums would show.
                    let mut values =
                        Vec::from_iter((0..count).map(|_| (random.f32() - 0.5) * (1 << random.u32(..24)) as f32));
                    thread::sleep(Duration::from_micros(delays.u64(..2000)));
                    group.run(Collective::Allreduce(&sum), &mut values[..]).unwrap();
                    Vec::from_iter(values.into_iter().map(f32::to_bits))
                })
            })
        };
        let results: Vec<_> = (0..3).flat_map(run).collect();
        assert!(results.iter().all(|result| *result == results[0]), "{size} members");
    }
}

/// Runs a kernel on unaligned operands, apart and in both places, at a length with whole vectors and a tail.
#[track_caller]
fn check<T: Element>(reduction: Reduction, datatype: Datatype, values: &[T], model: impl Fn(T, T) -> T) {
    let pairs = values.iter().flat_map(|left| values.iter().map(move |right| (*left, *right))).cycle().take(333);
    let bytes = |pick: &dyn Fn(T, T) -> T| {
        [&[0], &pairs.clone().flat_map(|(a, b)| pick(a, b).as_bytes().to_vec()).collect::<Vec<_>>()[..]].concat()
    };
    let (operator, expected) = (raw::Operator::new(reduction, datatype).unwrap(), bytes(&model));
    assert_eq!(operator.size(), size_of::<T>());
    for out in 0..3 {
        let mut buffers = [bytes(&|left, _| left), bytes(&|_, right| right), vec![0; expected.len()]];
        let starts = buffers.each_mut().map(|buffer| buffer[1..].as_mut_ptr());
        // SAFETY: each has so many bytes.
        unsafe { operator.apply(starts[out], starts[0], starts[1], expected.len() - 1) };
        assert!(buffers[out] == expected, "{reduction:?} on {datatype:?}");
    }
}

fn check_number<T: Number + PartialOrd>(values: &[T], [zero, one]: [T; 2], sum: fn(T, T) -> T, product: fn(T, T) -> T) {
    let truth = |is_true| if is_true { one } else { zero };
    check(Reduction::Sum, T::DATATYPE, values, sum);
    check(Reduction::Prod, T::DATATYPE, values, product);
    check(Reduction::Min, T::DATATYPE, values, |a, b| if a < b { a } else { b });
    check(Reduction::Max, T::DATATYPE, values, |a, b| if a > b { a } else { b });
    check(Reduction::LogicalAnd, T::DATATYPE, values, |a, b| truth(a != zero && b != zero));
    check(Reduction::LogicalOr, T::DATATYPE, values, |a, b| truth(a != zero || b != zero));
    check(Reduction::LogicalXor, T::DATATYPE, values, |a, b| truth((a == zero) != (b == zero)));
    assert!(!Reduction::MinLoc.supports(T::DATATYPE));
}

#[test]
fn every_kernel_equals_scalar_arithmetic() {
    macro_rules! integers {
        ($($type:ty)*) => { $(
            let values = [0, 1, 2, 77, <$type>::MAX, <$type>::MIN, !0, !5];
            check_number(&values, [0, 1], <$type>::wrapping_add, <$type>::wrapping_mul);
            check(Reduction::BitAnd, <$type>::DATATYPE, &values, |a, b| a & b);
            check(Reduction::BitOr, <$type>::DATATYPE, &values, |a, b| a | b);
            check(Reduction::BitXor, <$type>::DATATYPE, &values, |a, b| a ^ b);
        )* };
    }
    integers!(i8 u8 i16 u16 i32 u32 i64 u64 i128 u128);

    macro_rules! floats {
        ($($from:expr),*) => { $(
            let values = [0.0, 1.0, -2.5, 0.1, 1e-3, 60000.0, -333.3].map($from);
            check_number(&values, [0.0, 1.0].map($from), |a, b| a + b, |a, b| a * b);
        )* };
    }
    floats!(f16::from_f32, bf16::from_f32, |value: f32| value, |value: f32| f64::from(value));

    macro_rules! complex {
        ($($type:ty: $datatype:ident),*) => { $(
            let values: [[$type; 2]; 3] = [[0.0, 1.0], [0.1, -2.5], [3.0, 7.7]];
            check(Reduction::Sum, Datatype::$datatype, &values, |[a, b], [c, d]| [a + c, b + d]);
            check(Reduction::Prod, Datatype::$datatype, &values, |[a, b], [c, d]| [a * c - b * d, a * d + b * c]);
            assert!(!Reduction::Max.supports(Datatype::$datatype));
        )* };
    }
    complex!(f32: ComplexF32, f64: ComplexF64);

    macro_rules! pairs {
        ($($value:ty, $index:ty, $len:literal: $datatype:ident;)*) => { $(
            let pairs = [(3, 9), (3, 2), (-4, 5), (-4, 7), (8, 0)];
            let encode = |(value, index): (i8, i8)| {
                let mut bytes = [0u8; $len];
                bytes[..size_of::<$value>()].copy_from_slice(&<$value>::from(value).to_ne_bytes());
                bytes[$len / 2..][..size_of::<$index>()].copy_from_slice(&<$index>::from(index).to_ne_bytes());
                bytes
            };
            let decode = |bytes| pairs.into_iter().find(|pair| encode(*pair) == bytes).unwrap();
            check(Reduction::MinLoc, Datatype::$datatype, &pairs.map(encode), |a, b| encode(decode(a).min(decode(b))));
            let greatest_first = |bytes: &[u8; $len]| (-decode(*bytes).0, decode(*bytes).1);
            check(Reduction::MaxLoc, Datatype::$datatype, &pairs.map(encode), |a, b| std::cmp::min_by_key(a, b, greatest_first));
        )* };
    }
    pairs! {
        i16, i32, 8: PairI16I32; i32, i32, 8: PairI32I32; i64, i32, 16: PairI64I32; f32, i32, 8: PairF32I32;
        f64, i32, 16: PairF64I32; f32, f32, 8: PairF32F32; f64, f64, 16: PairF64F64;
    }
}
