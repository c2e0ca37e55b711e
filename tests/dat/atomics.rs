//! Fetch-add and compare-swap.

use dapl_core::Atomic::{CompareSwap, FetchAdd};
use dapl_core::ConnectionEvent::Broken;
use dapl_core::DtoError::RemoteAccess;
use dapl_core::Error::InvalidParameter;
use dapl_core::Operation;
use dapl_core::{Ep, Lmr, Privileges, RemoteBuffer, Rights};

use crate::harness::World;

on_every_link!(
    the_atomic_privilege_allows_no_read_and_no_write,
    an_atomic_changes_one_word_and_yields_its_earlier_value,
    additions_from_several_peers_each_count_once,
    an_atomic_of_the_wrong_length_or_alignment_fails_the_call,
    an_atomic_needs_both_rights_and_a_word_within_the_region,
);

fn words(lmr: &Lmr) -> Vec<u64> {
    lmr.segment(..).to_vec().unwrap().as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

fn at(lmr: &Lmr, offset: u64) -> RemoteBuffer {
    RemoteBuffer { address: lmr.remote().address + offset, ..lmr.remote() }
}

fn an_atomic_changes_one_word_and_yields_its_earlier_value(world: &World) {
    const WIDE: u64 = 0x0102_0304_0506_0708;
    let (a, b) = world.pair();
    let (near, far) = (a.blank(24), b.blank(24));
    let steps = [
        (FetchAdd(WIDE), WIDE),
        (CompareSwap { compare: 0, swap: 1 }, WIDE),
        (CompareSwap { compare: WIDE, swap: u64::MAX }, u64::MAX),
        (FetchAdd(3), 2),
    ];
    for (cookie, (atomic, after)) in (0..).zip(steps) {
        let before = words(&far)[1];
        a.ep.post_atomic(near.segment(8..16), at(&far, 8), atomic, cookie).unwrap();
        a.completes(
            if matches!(atomic, FetchAdd(_)) { Operation::FetchAdd } else { Operation::CompareSwap },
            cookie,
            Ok(8),
        );
        assert_eq!([words(&near), words(&far)], [[0, before, 0], [0, after, 0]], "{atomic:?}");
    }
    b.hears_no_more();
}

fn additions_from_several_peers_each_count_once(world: &World) {
    const EACH: usize = 100;
    let owner = world.node();
    let counter = owner.blank(8);
    let peers = [(); 3].map(|()| {
        let (a, b) = (world.node().side(), owner.side());
        a.join(&b);
        (a.blank(8 * EACH), a, b)
    });
    for n in 0..EACH {
        for (tickets, a, _) in &peers {
            a.ep.post_atomic(tickets.segment(8 * n..8 * n + 8), counter.remote(), FetchAdd(1), n as u64).unwrap();
        }
    }
    let mut drawn = Vec::new();
    for (tickets, a, _) in &peers {
        (0..EACH).for_each(|n| a.completes(Operation::FetchAdd, n as u64, Ok(8)));
        assert!(words(tickets).is_sorted());
        drawn.extend(words(tickets));
    }
    drawn.sort_unstable();
    assert!(drawn.into_iter().eq(0..3 * EACH as u64));
}

fn an_atomic_of_the_wrong_length_or_alignment_fails_the_call(world: &World) {
    let (a, b) = world.pair();
    let (near, far) = (a.blank(16), b.blank(16));
    for (result, offset) in [(0..0, 0), (0..4, 0), (0..16, 0), (4..12, 0), (16..24, 0), (0..8, 1), (0..8, 4)] {
        let posted = a.ep.post_atomic(near.segment(result), at(&far, offset), FetchAdd(1), 0);
        assert_is!(posted, Err(InvalidParameter(_)));
    }
    a.reaches(&b);
    assert_eq!(words(&far), [0, 0]);
}

fn an_atomic_needs_both_rights_and_a_word_within_the_region(world: &World) {
    for (read, write, offset) in [(true, false, 0), (false, true, 0), (true, true, 8)] {
        let (a, b) = world.pair();
        let (near, far) = (a.blank(8), Lmr::with_rights(&b.pz, 12, Rights { read, write }).unwrap());
        a.ep.post_atomic(near.segment(..), at(&far, offset), FetchAdd(u64::MAX), 0).unwrap();
        a.completes(Operation::FetchAdd, 0, Err(RemoteAccess));
        assert_is!(a.connection_event(), Broken(RemoteAccess, why) if why.contains("atomic"));
        b.is_ended_by_peers(RemoteAccess);
        assert_eq!(far.segment(..).to_vec().unwrap(), [0; 12]);
    }
}

fn the_atomic_privilege_allows_no_read_and_no_write(world: &World) {
    for operation in [Operation::Read, Operation::Write] {
        let (a, b) = world.pair();
        let (near, mut word) = (a.blank(8), 40u64);
        let only_atomics = Privileges { atomic: true, ..Privileges::default() };
        // SAFETY: the word outlives the region, and is next read after that is dropped.
        let far = unsafe { Lmr::register(&b.pz, (&raw mut word).cast(), 8, only_atomics, false) }.unwrap();
        a.ep.post_atomic(near.segment(..), far.remote(), FetchAdd(2), 0).unwrap();
        a.completes(Operation::FetchAdd, 0, Ok(8));
        let post = if operation == Operation::Read { Ep::post_read } else { Ep::post_write };
        post(&a.ep, &[near.segment(..)], far.remote(), 1).unwrap();
        a.completes(operation, 1, Err(RemoteAccess));
        drop(far);
        assert_eq!((words(&near), word), (vec![40], 42));
    }
}
