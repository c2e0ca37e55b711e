//! Atomic operations.

use hawser_transport::limits::MAX_ATOMIC;
use hawser_transport::{Atomic, AtomicOp, Datatype, Error, LinkKind, RegionOptions, Selector};

use crate::harness::remote::Remote;
use crate::harness::{Role, open, open_with, peer, tags};

test_on!([shm, tcp, verbs_scm]: every_operation_on_every_type_does_as_its_model);
test_on!([shm]: nonsense_is_refused_before_it_leaves, eight_ranks_on_mixed_links_fetch_distinct_values);

/// Each element's value, operand and value to compare. They are small enough to be exact in every type.
const CASES: [(i32, i32, i32); 6] = [(5, 3, 5), (5, 9, 4), (2, 0, 7), (0, 6, 0), (0, 0, 1), (-3, 4, 2)];

fn model(op: AtomicOp, (value, operand, compare): (i32, i32, i32)) -> i32 {
    let swap_if = |condition| if condition { operand } else { value };
    match op {
        AtomicOp::Min => value.min(operand),
        AtomicOp::Max => value.max(operand),
        AtomicOp::Sum => value + operand,
        AtomicOp::Prod => value * operand,
        AtomicOp::LogicalOr => (value != 0 || operand != 0).into(),
        AtomicOp::LogicalAnd => (value != 0 && operand != 0).into(),
        AtomicOp::LogicalXor => ((value != 0) != (operand != 0)).into(),
        AtomicOp::BitOr => value | operand,
        AtomicOp::BitAnd => value & operand,
        AtomicOp::BitXor => value ^ operand,
        AtomicOp::Read => value,
        AtomicOp::Write => operand,
        AtomicOp::SwapIfEq => swap_if(compare == value),
        AtomicOp::SwapIfNe => swap_if(compare != value),
        AtomicOp::SwapIfLe => swap_if(compare <= value),
        AtomicOp::SwapIfLt => swap_if(compare < value),
        AtomicOp::SwapIfGe => swap_if(compare >= value),
        AtomicOp::SwapIfGt => swap_if(compare > value),
        _ => operand & compare | value & !compare,
    }
}

fn encode(datatype: Datatype, value: i32) -> Vec<u8> {
    let (single, double) = ((value as f32).to_ne_bytes(), f64::from(value).to_ne_bytes());
    match datatype {
        Datatype::I8 | Datatype::U8 => (value as i8).to_ne_bytes().into(),
        Datatype::I16 | Datatype::U16 => (value as i16).to_ne_bytes().into(),
        Datatype::I32 | Datatype::U32 => value.to_ne_bytes().into(),
        Datatype::I64 | Datatype::U64 => i64::from(value).to_ne_bytes().into(),
        Datatype::I128 | Datatype::U128 => i128::from(value).to_ne_bytes().into(),
        Datatype::Bf16 => (((value as f32).to_bits() >> 16) as u16).to_ne_bytes().into(),
        Datatype::F32 => single.into(),
        Datatype::F64 => double.into(),
        Datatype::ComplexF32 => [single, [0; 4]].concat(),
        _ => [double, [0; 8]].concat(),
    }
}

fn every_operation_on_every_type_does_as_its_model(link: LinkKind) {
    use AtomicOp::*;
    use Datatype::*;
    let ops = [
        Min, Max, Sum, Prod, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor, Read, Write, SwapIfEq, SwapIfNe,
        SwapIfLe, SwapIfLt, SwapIfGe, SwapIfGt, MaskedSwap,
    ];
    let (signed, others) =
        ([I8, I16, I32, I64, I128, Bf16, F32, F64], [U8, U16, U32, U64, U128, ComplexF32, ComplexF64]);
    let (initiator, target) = (open(link), open(link));
    let mut tried = 0;
    for (op, datatype) in ops.into_iter().flat_map(|op| signed.iter().chain(&others).map(move |&each| (op, each))) {
        if !op.supports(datatype) {
            continue;
        }
        tried += 1;
        // Aligned or not, and one element, a few, or more than arrive in one piece.
        let (offset, count) = (tried % 2, [6, 1, 6, 6, 1020][tried % 5]);
        let cases = CASES[..5 + usize::from(signed.contains(&datatype))].iter().cycle().skip(tried).take(count);
        let column = |pick: &dyn Fn((i32, i32, i32)) -> i32| -> Vec<u8> {
            cases.clone().flat_map(|&case| encode(datatype, pick(case))).collect()
        };
        let (before, operand, compare) = (column(&|case| case.0), column(&|case| case.1), column(&|case| case.2));
        let region = target.register([&[0; 1][..offset], &before].concat(), RegionOptions::default()).unwrap();
        let atomic = Atomic::new(op, datatype, if op == Read { &[] } else { &operand });
        let atomic = if op.compares() { atomic.comparing(&compare) } else { atomic };
        let mut fetched = (op == Read || tried % 3 > 0).then(|| vec![0; before.len()]);
        initiator
            .atomic(peer(&initiator, &target), region.start().offset(offset), atomic, fetched.as_deref_mut())
            .unwrap();
        assert!(fetched.is_none_or(|fetched| fetched == before), "{op:?} on {datatype:?} fetched wrongly");
        assert!(region.close()[offset..] == column(&|case| model(op, case)), "{op:?} on {datatype:?}");
    }
    assert_eq!(tried, 10 * 19 + 3 * 15 + 2 * 9);
}

fn nonsense_is_refused_before_it_leaves(link: LinkKind) {
    let endpoint = open(link);
    let region = endpoint.register(vec![0; 2 * MAX_ATOMIC], RegionOptions::default()).unwrap();
    let run = |atomic: Atomic, result: Option<&mut [u8]>| {
        endpoint.atomic(peer(&endpoint, &endpoint), region.start(), atomic, result)
    };
    for (atomic, fetched) in [
        (Atomic::new(AtomicOp::BitOr, Datatype::F32, &[1; 4]), 4),
        (Atomic::new(AtomicOp::Sum, Datatype::PairI32I32, &[1; 8]), 8),
        (Atomic::new(AtomicOp::Sum, Datatype::U32, &[1; 6]), 6),
        (Atomic::new(AtomicOp::Sum, Datatype::U32, &[1; 8]), 4),
        (Atomic::new(AtomicOp::SwapIfNe, Datatype::U32, &[1; 4]), 4),
    ] {
        assert!(matches!(run(atomic, Some(&mut vec![0; fetched])), Err(Error::InvalidArgument(_))), "{atomic:?}");
    }
    let too_long = run(Atomic::new(AtomicOp::Sum, Datatype::U8, &[1; MAX_ATOMIC + 1]), None);
    assert!(matches!(too_long, Err(Error::TooLong { limit: MAX_ATOMIC, .. })));
    assert!(region.close().iter().all(|&byte| byte == 0));
}

fn eight_ranks_on_mixed_links_fetch_distinct_values(_: LinkKind) {
    const EACH: usize = 100_000;
    let owner = open_with(&[LinkKind::Shm, LinkKind::Tcp]);
    let counter = owner.register([0; 8], RegionOptions::default().with_key(Role::EXPOSED.key)).unwrap();
    let links = [LinkKind::Shm, LinkKind::Tcp].into_iter().cycle().take(7);
    let ranks: Vec<_> = links.map(|link| (link, Remote::spawn(&owner, link, Role::Add, EACH))).collect();

    let mut fetched = Role::add(&owner, peer(&owner, &owner), EACH);
    for (link, rank) in &ranks {
        let mut theirs = vec![0; EACH * 8];
        owner.recv(Selector::tagged(tags::DATA).from(rank.peer), &mut theirs).unwrap();
        assert_eq!(owner.link(rank.peer), Some(*link));
        fetched.extend(theirs);
    }
    let mut values: Vec<_> = fetched.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    values.sort_unstable();
    assert!(values.into_iter().eq(0..8 * EACH as u64));
    assert_eq!(counter.close(), (8 * EACH as u64).to_ne_bytes());
}
