//! Puts and gets, and what a target refuses.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use hawser_transport::raw::{Domain, Sink};
use hawser_transport::sim::{Faults, Network};
use hawser_transport::{
    Addressing, Atomic, AtomicOp, Completion, Datatype, Error, LinkKind, Place, RefusalKind, RegionOptions, Rights,
    Status,
};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, World, failure_of, open, payload, peer, scaled, settings, tags};

test_on!([shm, tcp, sim, verbs]:
    puts_and_gets_of_every_size_move_exactly_their_bytes,
    a_refused_operation_changes_nothing_and_spares_the_connection,
);
test_on!([shm, tcp, sim, verbs_scm]:
    operations_take_effect_in_order,
    immediate_data_follows_its_put,
    a_fence_puts_a_message_behind_a_put_and_a_put_behind_a_get,
);
test_on!([shm, tcp, verbs_scm]:
    vectors_are_gathered_and_scattered,
    a_target_that_computes_still_serves,
    a_dead_target_fails_its_operations,
);
test_on!([shm, tcp]: closing_a_region_lets_a_put_under_way_end);
test_on!([shm]: an_endpoint_reaches_its_own_regions, a_region_may_span_the_address_space, keys_are_unique);
test_on!([sim]: closing_a_region_under_a_stalled_put_keeps_it_out, errors_never_report_an_operation_that_did_not_happen);

const SIZES: [usize; 10] = [0, 1, 8, 32, 33, 4097, 16 << 10, (64 << 10) + 1, LONG, 3 * LONG + 5];
const FOR_EVER: Duration = Duration::MAX;

fn puts_and_gets_of_every_size_move_exactly_their_bytes(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    // The target never inserts the initiator.
    let to = peer(initiator, target);
    for (len, addressing) in SIZES.into_iter().zip([Addressing::Offset, Addressing::Virtual].into_iter().cycle()) {
        let region = target.register(vec![0; len + 6], RegionOptions::default().with_addressing(addressing)).unwrap();
        let (at, bytes) = (region.start().offset(3), payload(len as u64, len));
        world.wait(initiator.start_put(to, at, bytes.clone(), None)).unwrap();
        let mut get = initiator.start_get(to, at, vec![0; len]);
        world.until(|| get.test());
        let (result, fetched) = get.wait();
        result.unwrap();
        assert!(fetched == bytes, "a get of {len} bytes");
        world.round_trip(initiator, target);
        assert_eq!(region.wait_for_writes(0, Duration::ZERO), 1);
        assert!(region.close() == [&[0; 3], &bytes[..], &[0; 3]].concat(), "a put of {len} bytes");
    }
}

fn a_refused_operation_changes_nothing_and_spares_the_connection(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let (to, before) = (peer(initiator, target), payload(1, LONG));
    let register = |read, write| target.register(before.clone(), RegionOptions::new(Rights { read, write })).unwrap();
    let regions @ [open, read_only, write_only] = &[register(true, true), register(true, false), register(false, true)];
    let closed = register(true, true).start();
    let refused = |result: Result<(), Error>, kind| {
        let Err(Error::Refused(refusal)) = result else { panic!("expected {kind:?}, got {result:?}") };
        assert_eq!((refusal.peer, refusal.kind), (to, kind));
        assert!(refusal.to_string().contains(&target.address().to_string()), "`{refusal}` names no peer");
    };
    let put = |at, len| world.wait(initiator.start_put(to, at, vec![7; len], Some(1)));
    let get = |at, len| world.wait(initiator.start_get(to, at, vec![0; len]));
    let add = |at, len: usize, fetched| {
        let operand = vec![1; len];
        world.wait(initiator.start_atomic(to, at, Atomic::new(AtomicOp::Sum, Datatype::U8, &operand), vec![0; fetched]))
    };
    for len in [8, 4096, LONG] {
        for (at, kind) in [
            (Place { key: 12345, address: 0 }, RefusalKind::UnknownKey),
            (closed, RefusalKind::UnknownKey),
            (open.start().offset(LONG - len + 1), RefusalKind::OutOfBounds),
            (Place { address: u64::MAX - 2, ..open.start() }, RefusalKind::OutOfBounds),
        ] {
            refused(put(at, len), kind);
            refused(get(at, len), kind);
            if len < LONG {
                refused(add(at, len, len), kind);
            }
        }
        refused(put(read_only.start(), len), RefusalKind::NoRight);
        refused(get(write_only.start(), len), RefusalKind::NoRight);
    }
    refused(add(read_only.start(), 8, 0), RefusalKind::NoRight);
    refused(add(write_only.start(), 8, 8), RefusalKind::NoRight);

    get(read_only.start(), LONG).unwrap();
    for region in regions {
        let mut now = vec![0; LONG];
        region.read(0, &mut now).unwrap();
        assert!(now == before);
        assert_eq!((region.wait_for_writes(0, Duration::ZERO), region.next_notice(Duration::ZERO)), (0, None));
    }
}

/// More than a window of them, of mixed lengths, and begun before there is a connection.
fn operations_take_effect_in_order(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let (to, region) = (peer(initiator, target), target.register(vec![0; LONG], RegionOptions::default()).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut start = |number: usize| {
        let len = if number % 50 < 2 { random.usize(LONG / 8..LONG) } else { random.usize(8..200) };
        let mut bytes = vec![0; len];
        bytes[..8].copy_from_slice(&(number as u64).to_ne_bytes());
        drop(initiator.start_put(to, region.start(), bytes, None));
        // A get could be overtaken by the next put, but an atomic cannot.
        let is_looked_at = number % 10 == 1;
        let read = Atomic::new(AtomicOp::Read, Datatype::U64, &[]);
        is_looked_at.then(|| (number, initiator.start_atomic(to, region.start(), read, vec![0; 8])))
    };
    let mut reads: Vec<_> = (0..200).filter_map(&mut start).collect();
    (200..scaled(link, 2000)).for_each(|number| drop(start(number * 10)));
    world.until(|| initiator.flush(None, Duration::ZERO).is_ok());
    for (number, mut read) in reads.drain(..) {
        assert!(read.test(), "a flush ended before an operation");
        let (result, bytes) = read.wait();
        assert_eq!((result.unwrap(), bytes), ((), (number as u64).to_ne_bytes().to_vec()));
    }
    assert_eq!(region.close()[..8], ((scaled(link, 2000) as u64 - 1) * 10).to_ne_bytes());
}

fn immediate_data_follows_its_put(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let region = target.register(vec![0; LONG + 8], RegionOptions::default()).unwrap();
    for (data, len) in [(0, 0), (u64::MAX, LONG), (1 << 47, SHORT), (1 << 48, SHORT), (5, LONG)] {
        let bytes = payload(data, len);
        drop(initiator.start_put(peer(initiator, target), region.start().offset(8), bytes.clone(), Some(data)));
        let mut notice = None;
        world.until(|| region.next_notice(Duration::ZERO).map(|found| notice = Some(found)).is_some());
        let (notice, mut landed) = (notice.unwrap(), vec![0; len]);
        assert_eq!((notice.data, notice.len, notice.address, notice.source), (data, len, 8, peer(target, initiator)));
        region.read(8, &mut landed).unwrap();
        assert!(landed == bytes);
    }
}

fn a_fence_puts_a_message_behind_a_put_and_a_put_behind_a_get(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let (to, region) = (peer(initiator, target), target.register(vec![0; 8 * LONG], RegionOptions::default()).unwrap());
    let fence = || world.until(|| initiator.fence(to, Duration::ZERO).is_ok());
    for round in 1..=2 {
        drop(initiator.start_put(to, region.start(), vec![round; 8 * LONG], None));
        fence();
        world.post(initiator, target, tags::DATA, &[]);
        world.recv(target, tags::DATA, 0);
        let mut last = [0];
        region.read(8 * LONG - 1, &mut last).unwrap();
        assert_eq!(last, [round]);

        let mut get = initiator.start_get(to, region.start(), vec![0; 8 * LONG]);
        fence();
        world.wait(initiator.start_put(to, region.start().offset(8 * LONG - 1), vec![9], None)).unwrap();
        world.until(|| get.test());
        assert_eq!(get.wait().1.last(), Some(&round));
    }
    let unmatched = initiator.start_send(to, tags::UNUSED, vec![0], Completion::Matched);
    assert!(matches!(initiator.fence(to, Duration::ZERO), Err(Error::TimedOut)));
    world.recv(target, tags::UNUSED, 1);
    world.wait(unmatched).unwrap();
    initiator.fence(to, Duration::ZERO).unwrap();
}

fn vectors_are_gathered_and_scattered(link: LinkKind) {
    let (initiator, target) = (open(link), open(link));
    for len in [SHORT, 5000, LONG] {
        let (bytes, region) = (payload(2, len), target.register(vec![0; len], RegionOptions::default()).unwrap());
        let parts = [&bytes[..5], &[], &bytes[5..len / 2], &bytes[len / 2..]].map(IoSlice::new);
        initiator.put_vectored(peer(&initiator, &target), region.start(), &parts, None).unwrap();
        let (mut front, mut back) = (vec![0; 7], vec![0; len - 7]);
        let parts = &mut [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)];
        initiator.get_vectored(peer(&initiator, &target), region.start(), parts).unwrap();
        assert!([front, back].concat() == bytes && region.close() == bytes);
    }
}

/// The target's loop ends only when it is killed, so whatever completes has done so during the loop.
fn a_target_that_computes_still_serves(link: LinkKind) {
    let endpoint = open(link);
    let mut target = Remote::spawn(&endpoint, link, Role::ExposeThenSpin, LONG);
    target.wait_until_done();
    for len in [8, LONG] {
        let (bytes, mut fetched) = (payload(3, len), vec![0; len]);
        endpoint.put(target.peer, Role::EXPOSED, &bytes).unwrap();
        endpoint.get(target.peer, Role::EXPOSED, &mut fetched).unwrap();
        assert!(fetched == bytes);
        let read = Atomic::new(AtomicOp::Read, Datatype::U64, &[]);
        endpoint.atomic(target.peer, Role::EXPOSED.offset(len - 8), read, Some(&mut fetched[..8])).unwrap();
        assert_eq!(fetched[..8], bytes[len - 8..]);
    }
}

fn a_dead_target_fails_its_operations(link: LinkKind) {
    let endpoint = open(link);
    let mut target = Remote::spawn(&endpoint, link, Role::ExposeThenSpin, LONG);
    target.wait_until_done();
    endpoint.put(target.peer, Role::EXPOSED, &[1]).unwrap();
    target.stop();
    let start = |number| match number % 3 {
        0 => endpoint.start_put(target.peer, Role::EXPOSED, vec![0; if number < 9 { LONG } else { 8 }], None),
        1 => endpoint.start_get(target.peer, Role::EXPOSED, vec![0; 100]),
        _ => endpoint.start_put(target.peer, Role::EXPOSED, vec![], Some(1)),
    };
    let requests: Vec<_> = (0..600).map(start).collect();
    let add = Atomic::new(AtomicOp::Sum, Datatype::U8, &[1]);
    let repost = || endpoint.start_atomic(target.peer, Role::EXPOSED, add, vec![]);
    let is_busy = |result: &Result<(), Error>| matches!(result, Err(Error::TryAgain));
    let refused = std::iter::repeat_with(repost).find_map(|mut request| request.test().then(|| request.wait().0));
    assert!(is_busy(&refused.unwrap()));
    let peer = target.peer;
    target.kill();
    let mut tries = std::iter::repeat_with(|| endpoint.start_atomic(peer, Role::EXPOSED, add, vec![]).wait().0);
    failure_of(target.peer, &target.address, tries.find(|result| !is_busy(result)).unwrap());
    endpoint.flush(Some(target.peer), FOR_EVER).unwrap();
    for request in requests {
        failure_of(target.peer, &target.address, request.wait().0);
    }
    failure_of(target.peer, &target.address, endpoint.put(target.peer, Role::EXPOSED, &[1]));
}

fn closing_a_region_lets_a_put_under_way_end(link: LinkKind) {
    let (initiator, target) = (open(link), open(link));
    let region = target.register(vec![0; 64 * LONG], RegionOptions::default()).unwrap();
    let put = initiator.start_put(peer(&initiator, &target), region.start(), vec![1; 64 * LONG], None);
    let mut first = [0];
    while first == [0] {
        initiator.progress();
        target.progress();
        region.read(0, &mut first).unwrap();
    }
    assert!(region.close() == vec![1; 64 * LONG]);
    put.wait().0.unwrap();
}

/// Nothing may wait on a simulated network, so there the time for leaving a region is up at once.
fn closing_a_region_under_a_stalled_put_keeps_it_out(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let (to, region) = (peer(initiator, target), target.register(vec![0; LONG], RegionOptions::default()).unwrap());
    let put = initiator.start_put(to, region.start(), vec![1; LONG], None);
    let mut first = [0];
    world.until(|| region.read(0, &mut first).is_ok() && first == [1]);
    let memory = region.close();
    let at_closing = memory.clone();
    failure_of(to, target.address(), world.wait(put));
    assert!(memory == at_closing && memory.last() == Some(&0));
}

fn errors_never_report_an_operation_that_did_not_happen(_: LinkKind) {
    let mut failures = 0;
    for seed in 0..30 {
        let faults = Faults { max_delay: Duration::from_micros(50), short_writes: true, ..Faults::default() };
        let network = Network::new(seed, faults);
        let world = World::<2>::simulated(&network);
        let [initiator, target] = &world.endpoints;
        let (to, region) = (peer(initiator, target), target.register(vec![0; LONG], RegionOptions::default()).unwrap());
        let (mut confirmed, mut random) = (0u64, fastrand::Rng::with_seed(seed));
        for _ in 0..20 {
            let len = random.usize(..LONG / 4) >> random.u32(..12);
            drop(initiator.start_put(to, region.start().offset(8), vec![1; len], None));
            drop(initiator.start_get(to, region.start(), vec![0; len]));
            let one = 1u64.to_ne_bytes();
            let add = Atomic::new(AtomicOp::Sum, Datatype::U64, &one);
            if random.u8(..4) == 0 {
                (0..random.u8(..30)).for_each(|_| _ = world.step());
                initiator.provoke_dto_error(to);
            }
            let addition = initiator.start_atomic(to, region.start(), add, vec![]);
            match world.wait(addition) {
                Ok(()) => confirmed += 1,
                Err(Error::Peer(_)) => failures += 1,
                Err(error) => panic!("seed {seed}: {error}"),
            }
        }
        world.until(|| initiator.flush(None, Duration::ZERO).is_ok());
        let total = u64::from_ne_bytes(region.close()[..8].try_into().unwrap());
        assert!((confirmed..=20).contains(&total), "seed {seed}: {confirmed} additions were confirmed, {total} made");
    }
    assert!(failures > 0, "no error hit an operation");
}

fn an_endpoint_reaches_its_own_regions(link: LinkKind) {
    let endpoint = open(link);
    let (me, region) = (peer(&endpoint, &endpoint), endpoint.register(*b"abcd", RegionOptions::default()).unwrap());
    endpoint.put(me, region.start().offset(1), b"XY").unwrap();
    let mut bytes = [0; 4];
    endpoint.atomic(me, region.start(), Atomic::new(AtomicOp::Sum, Datatype::U8, &[1; 4]), Some(&mut bytes)).unwrap();
    assert_eq!(&bytes, b"aXYd");
    endpoint.get(me, region.start(), &mut bytes).unwrap();
    assert_eq!(&bytes, b"bYZe");
    assert!(matches!(endpoint.put(me, region.start(), b"12345"), Err(Error::Refused(_))));
}

fn keys_are_unique(link: LinkKind) {
    let endpoint = open(link);
    let register = |options| endpoint.register([0], options);
    let first = register(RegionOptions::default()).unwrap().start().key;
    let chosen = register(RegionOptions::default().with_key(first + 1)).unwrap();
    let generated = register(RegionOptions::default()).unwrap();
    assert!(![first, first + 1].contains(&generated.start().key));
    assert!(matches!(register(RegionOptions::default().with_key(first + 1)), Err(Error::KeyInUse(_))));
    drop(chosen);
    register(RegionOptions::default().with_key(first + 1)).unwrap();
}

struct Silent;

impl Sink for Silent {
    type Context = ();

    fn cancel_key((): &()) -> u64 {
        0
    }

    fn sent(&mut self, (): (), _: Result<(), Error>) {}

    fn received(&mut self, (): (), _: Option<&Status>, _: Result<(), Error>, _: bool) {}
}

fn a_region_may_span_the_address_space(link: LinkKind) {
    let (initiator, target) = (open(link), Domain::open(&settings().with_links(&[link]), Silent).unwrap());
    let mut memory = Box::new([0u8; 4]);
    let address = target.with(|access| {
        // SAFETY: the peer can write only `memory`, which outlives the region.
        unsafe { access.register(std::ptr::null_mut(), usize::MAX, RegionOptions::default().with_key(0), 0) }.unwrap();
        let endpoint = access.open_endpoint().unwrap();
        access.address(endpoint).unwrap()
    });
    let at = Place { key: 0, address: memory.as_mut_ptr().expose_provenance() as u64 };
    let peer = initiator.insert(&address).unwrap();
    let is_refused =
        |result| matches!(result, Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::OutOfBounds);

    let unmapped = Place { key: 0, address: 8 };
    for len in [4, 100_000] {
        assert!(is_refused(initiator.put(peer, unmapped, &vec![0; len])));
        assert!(is_refused(initiator.get(peer, unmapped, &mut vec![0; len])));
    }

    static CONSTANT: [u8; 4] = *b"kept";
    let read_only = Place { key: 0, address: CONSTANT.as_ptr().expose_provenance() as u64 };
    assert!(is_refused(initiator.put(peer, read_only, b"lost")));
    let mut copy = [0; 4];
    initiator.get(peer, read_only, &mut copy).unwrap();
    assert_eq!(copy, CONSTANT);

    initiator.put(peer, at, b"here").unwrap();
    target.close_region(0).unwrap();
    assert_eq!(&*memory, b"here");
}
