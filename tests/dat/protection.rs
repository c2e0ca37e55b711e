//! What an endpoint, and the peer behind it, may not touch.

use dapl_core::ConnectionEvent::Broken;
use dapl_core::DtoError::{Flushed, RemoteAccess, Transport};
use dapl_core::Error::{InvalidParameter, OtherZone};
use dapl_core::Operation::{self, Read, Write};
use dapl_core::{Ep, Error, Lmr, Psp, Pz, RemoteBuffer, Rights, Srq};

use crate::harness::{Side, World};

on_every_link!(
    an_unknown_key_is_refused,
    the_key_of_a_dropped_region_opens_no_other,
    a_range_beyond_the_region_is_refused,
    a_missing_right_is_refused,
    many_regions_can_lack_all_rights,
    a_region_in_another_zone_is_refused,
    dropping_a_region_ends_the_transfers_under_way,
    a_bad_local_segment_fails_the_call_and_nothing_else,
    objects_of_different_ias_or_zones_do_not_mix,
);
on_links!([shm]: copies_stay_within_the_region, a_region_too_large_for_the_system_is_an_error);

const BOTH: Rights = Rights { read: true, write: true };

fn post(side: &Side<'_>, operation: Operation, near: &Lmr, far: RemoteBuffer, cookie: u64) {
    let post = if operation == Read { Ep::post_read } else { Ep::post_write };
    post(&side.ep, &[near.segment(..)], far, cookie).unwrap();
}

/// Tries each operation, short and long, on the region and place that `aim` gives. No byte may change on either side.
fn assert_refused(world: &World, operations: &[Operation], aim: impl Fn(&Side<'_>, usize) -> (Lmr, RemoteBuffer)) {
    for (&operation, len) in operations.iter().flat_map(|operation| [(operation, 8), (operation, world.bulk(1 << 20))])
    {
        let (a, b) = world.pair();
        let (far, place) = aim(&b, len);
        far.write(0, &vec![2; far.len()]).unwrap();
        let near = a.region(&vec![1; len]);
        post(&a, operation, &near, place, 0);
        a.completes(operation, 0, Err(RemoteAccess));
        assert_is!(a.connection_event(), Broken(RemoteAccess, _));
        b.is_ended_by_peers(RemoteAccess);
        for (lmr, byte) in [(near, 1), (far, 2)] {
            assert!(lmr.segment(..).to_vec().unwrap() == vec![byte; lmr.len()], "{operation:?} of {len} bytes");
        }
    }
}

fn at_start(lmr: Lmr) -> (Lmr, RemoteBuffer) {
    let place = lmr.remote();
    (lmr, place)
}

fn an_unknown_key_is_refused(world: &World) {
    for flipped in [1, 1 << 31] {
        assert_refused(world, &[Read, Write], |owner, len| {
            let (far, place) = at_start(owner.blank(len));
            (far, RemoteBuffer { key: place.key ^ flipped, ..place })
        });
    }
}

fn the_key_of_a_dropped_region_opens_no_other(world: &World) {
    assert_refused(world, &[Read, Write], |owner, len| {
        let key = owner.blank(len).remote().key;
        let (far, place) = at_start(owner.blank(len));
        (far, RemoteBuffer { key, ..place })
    });
}

fn many_regions_can_lack_all_rights(world: &World) {
    let node = world.node();
    let regions = [(); 3].map(|()| Lmr::with_rights(&node.pz, 8, Rights { read: false, write: false }).unwrap());
    let [a, b, c] = regions.each_ref().map(|region| region.remote().key);
    assert!(a != b && b != c && a != c);
}

fn a_range_beyond_the_region_is_refused(world: &World) {
    let moves: [fn(u64) -> u64; 4] = [|start| start - 1, |start| start + 1, |_| 0, |_| u64::MAX - 3];
    for moved in moves {
        assert_refused(world, &[Read, Write], |owner, len| {
            let (far, place) = at_start(owner.blank(len));
            (far, RemoteBuffer { address: moved(place.address), ..place })
        });
    }
}

fn a_missing_right_is_refused(world: &World) {
    for (operation, rights) in [(Read, Rights { read: false, ..BOTH }), (Write, Rights { write: false, ..BOTH })] {
        assert_refused(world, &[operation], |owner, len| at_start(Lmr::with_rights(&owner.pz, len, rights).unwrap()));
    }
    assert_refused(world, &[Read, Write], |owner, len| at_start(Lmr::new(&owner.pz, len).unwrap()));
}

fn a_region_in_another_zone_is_refused(world: &World) {
    assert_refused(world, &[Read, Write], |owner, len| {
        at_start(Lmr::with_rights(&Pz::new(&owner.ia).unwrap(), len, BOTH).unwrap())
    });
}

/// The region is unmapped when it is dropped, so a transfer that went on would crash the test.
fn dropping_a_region_ends_the_transfers_under_way(world: &World) {
    let len = world.bulk(16 << 20);
    for operation in [Read, Write] {
        let (a, b) = world.pair();
        let (near, far) = (a.blank(len), b.blank(len));
        let (source, destination) = if operation == Read { (&far, &near) } else { (&near, &far) };
        source.write(0, &[1]).unwrap();
        let place = far.remote();
        (0..3).for_each(|cookie| post(&a, operation, &near, place, cookie));
        world.until(|| (destination.segment(..1).to_vec().unwrap() == [1]).then_some(()));
        drop(far);

        // On a real link the transfers may have won the race. This one cannot.
        post(&a, operation, &near, place, 3);
        let events: Vec<_> = (0..5).map(|_| world.next(&a.evd)).collect();
        let result = |event: &_| if let dapl_core::Event::Completion(done) = event { Some(done.result) } else { None };
        let mut results = events.iter().filter_map(result).skip_while(|result| *result == Ok(len));
        // The refusal cannot be sent in the middle of a read's data.
        let cut_short = |result| operation == Read && result == Err(Transport);
        assert_is!(results.next(), Some(result) if result == Err(RemoteAccess) || cut_short(result));
        assert!(results.all(|result| result == Err(Flushed)), "{events:?}");
        b.is_ended_by_peers(RemoteAccess);
    }
}

fn a_bad_local_segment_fails_the_call_and_nothing_else(world: &World) {
    let (a, b) = world.pair();
    let (own, far) = (a.blank(8), b.blank(64));
    let other_zone = Lmr::new(&Pz::new(&a.ia).unwrap(), 8).unwrap();
    let srq = Srq::new(&a.pz).unwrap();
    let backwards = std::ops::Range { start: 5, end: 4 };
    let ranges = [own.segment(..9), own.segment(9..), own.segment(backwards), own.segment(..=usize::MAX)];
    for bad in ranges.into_iter().chain([other_zone.segment(..), far.segment(..)]) {
        let segments = [own.segment(..0), bad];
        assert_is!(a.ep.post_send(&segments, 0), Err(InvalidParameter(_) | OtherZone(_)));
        assert_is!(a.ep.post_receive(&segments, 0), Err(InvalidParameter(_) | OtherZone(_)));
        assert_is!(a.ep.post_read(&segments, far.remote(), 0), Err(InvalidParameter(_) | OtherZone(_)));
        assert_is!(a.ep.post_write(&segments, far.remote(), 0), Err(InvalidParameter(_) | OtherZone(_)));
        assert_is!(srq.post_receive(&segments, 0), Err(InvalidParameter(_) | OtherZone(_)));
    }
    a.reaches(&b);
    b.reaches(&a);
}

fn objects_of_different_ias_or_zones_do_not_mix(world: &World) {
    let (a, b) = (world.node().side(), world.node().side());
    let builder = || Ep::builder(&a.pz, &a.evd);
    let other_zone = Srq::new(&Pz::new(&a.ia).unwrap()).unwrap();
    assert_is!(Ep::new(&a.pz, &b.evd), Err(InvalidParameter(_)));
    assert_is!(builder().receive_evd(&b.evd).build(), Err(InvalidParameter(_)));
    assert_is!(builder().request_evd(&b.evd).build(), Err(InvalidParameter(_)));
    assert_is!(builder().srq(&other_zone).build(), Err(OtherZone(_)));
    assert_is!(builder().srq(&Srq::new(&b.pz).unwrap()).build(), Err(OtherZone(_)));
    assert_is!(Psp::new(&a.ia, &b.evd, None, None), Err(InvalidParameter(_)));

    let psp = b.listen();
    a.dial(&psp, &[]);
    let cr = b.request();
    assert_is!(cr.accept(&a.side().ep, &[]), Err(InvalidParameter(_)));
    a.accepted_by(&b, &cr);
}

fn copies_stay_within_the_region(world: &World) {
    let lmr = world.node().region(b"abcd");
    for offset in [3, 5, usize::MAX] {
        assert_is!(lmr.write(offset, b"xy"), Err(InvalidParameter(_)));
        assert_is!(lmr.read(offset, &mut [0; 2]), Err(InvalidParameter(_)));
    }
    assert_is!(lmr.segment(..usize::MAX).to_vec(), Err(InvalidParameter(_)));
    lmr.write(2, b"xy").unwrap();
    lmr.write(4, b"").unwrap();
    assert_eq!(lmr.segment(1..=3).to_vec().unwrap(), b"bxy");
}

fn a_region_too_large_for_the_system_is_an_error(world: &World) {
    for len in [usize::MAX, usize::MAX / 4] {
        assert_is!(Lmr::new(&world.node().pz, len), Err(Error::System { .. }));
    }
}
