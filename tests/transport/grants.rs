//! Puts and gets that a card does by itself, and what a card's peers can reach.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, slice, thread};

use hawser_transport::sim::{Faults, Network};
use hawser_transport::{
    Addressing, Atomic, AtomicOp, Completion, Datatype, Endpoint, Error, LinkKind, Peer, Place, RefusalKind, Region,
    RegionOptions, Rights,
};
use test_support::cards;

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, World, log, open, payload, peer, scaled, tags};

test_on!([sim, verbs_scm]:
    granted_puts_and_gets_of_every_size_move_exactly_their_bytes,
    what_a_grant_does_not_cover_is_refused_and_spares_the_connection,
    granted_operations_keep_their_order_with_atomics,
    a_put_after_a_fence_stays_behind_a_message,
);
test_on!([sim]: a_grant_ends_with_its_connection, a_counted_region_is_never_granted);
test_on!([verbs_scm]: a_stopped_target_still_serves, closing_a_region_in_use_refuses_and_breaks_nothing);

mod on_cards {
    use test_support::cards::{WITH_RC, on_each};

    use crate::harness::isolate;

    #[test]
    #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
    fn a_put_or_get_is_one_work_request_on_verbs_scm() {
        on_each(&WITH_RC, || isolate(super::a_granted_put_or_get_is_one_work_request));
    }

    #[test]
    #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
    fn peers_reach_only_granted_bytes_on_verbs_scm() {
        on_each(&["mlx5", "bnxt_re"], || isolate(super::a_peer_reaches_only_what_is_granted_and_only_while_it_is));
    }

    #[test]
    #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
    fn a_window_is_reused_on_verbs_scm() {
        on_each(&["mlx5"], || isolate(super::a_window_serves_message_after_message));
    }

    #[test]
    #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
    fn uncached_memory_is_copied_on_verbs_scm() {
        on_each(&["mlx5"], || isolate(super::memory_that_the_cache_cannot_keep_is_copied_unless_it_is_long));
    }

    #[test]
    #[ignore = "needs Soft-RoCE: run scripts/test-verbs"]
    fn an_unpinned_region_is_served_on_verbs_scm() {
        on_each(&["mlx5"], || isolate(super::a_region_that_cannot_be_pinned_is_served_by_requests));
    }
}

fn uncounted() -> RegionOptions {
    RegionOptions::default().uncounted()
}

/// The writes that have come as requests.
fn requested_writes(region: &Region<'_>) -> u64 {
    region.wait_for_writes(0, Duration::ZERO)
}

/// Uses the region often enough for the first endpoint to be granted it, and changes nothing.
fn earn_grant(world: &World<2>, region: &Region<'_>) -> Peer {
    let [initiator, target] = &world.endpoints;
    let to = peer(initiator, target);
    (0..2).for_each(|_| world.wait(initiator.start_get(to, region.start(), vec![0])).unwrap());
    to
}

fn fetch(world: &World<2>, from: Peer, at: Place, len: usize) -> Vec<u8> {
    let mut get = world.endpoints[0].start_get(from, at, vec![0; len]);
    world.until(|| get.test());
    let (result, fetched) = get.wait();
    result.unwrap();
    fetched
}

/// Memory that the cache cannot keep. It stays until the process ends.
fn shared(len: usize) -> &'static mut [u8] {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks an unused address, and nothing else refers to it.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, access, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        slice::from_raw_parts_mut(start.cast(), len)
    }
}

fn granted_puts_and_gets_of_every_size_move_exactly_their_bytes(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let sizes = [1, 8, 33, 200, 8 << 10, (8 << 10) + 65, (64 << 10) + 1, LONG + 5];
    for (len, addressing) in sizes.into_iter().zip([Addressing::Offset, Addressing::Virtual].into_iter().cycle()) {
        let region = target.register(vec![0; len + 6], uncounted().with_addressing(addressing)).unwrap();
        let (to, at, bytes) = (earn_grant(&world, &region), region.start().offset(3), payload(len as u64, len));
        world.wait(initiator.start_put(to, at, bytes.clone(), None)).unwrap();
        assert!(fetch(&world, to, at, len) == bytes, "a get of {len} bytes");
        assert_eq!(requested_writes(&region), 0);
        assert!(region.close() == [&[0; 3], &bytes[..], &[0; 3]].concat(), "a put of {len} bytes");
    }
}

fn what_a_grant_does_not_cover_is_refused_and_spares_the_connection(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let register = |len, options: RegionOptions| target.register(vec![1; len], options.uncounted()).unwrap();
    let open = register(100, RegionOptions::default().with_addressing(Addressing::Virtual));
    let read_only = register(100, RegionOptions::new(Rights { read: true, write: false }));
    let closed = register(100, RegionOptions::default().with_key(5));
    let [to, ..] = [&open, &read_only, &closed].map(|region| earn_grant(&world, region));
    let at_key_5 = closed.start();
    drop(closed);
    // On a simulated network a close cannot wait.
    world.round_trip(initiator, target);

    let refused = |at, len, kind| {
        let result = world.wait(initiator.start_put(to, at, vec![7; len], None));
        assert!(matches!(&result, Err(Error::Refused(refusal)) if refusal.kind == kind), "{result:?}, not {kind:?}");
    };
    refused(open.start().offset(93), 8, RefusalKind::OutOfBounds);
    refused(Place { address: open.start().address - 1, ..open.start() }, 8, RefusalKind::OutOfBounds);
    refused(Place { address: u64::MAX - 2, ..open.start() }, 8, RefusalKind::OutOfBounds);
    refused(read_only.start(), 8, RefusalKind::NoRight);
    refused(at_key_5, 8, RefusalKind::UnknownKey);
    let shorter = register(10, RegionOptions::default().with_key(5));
    refused(at_key_5.offset(50), 8, RefusalKind::OutOfBounds);

    assert!(initiator.peer_info(to).unwrap().failure.is_none());
    assert!([open, read_only, shorter].into_iter().flat_map(Region::close).all(|byte| byte == 1));
}

/// Each put sets a word and each atomic adds to it, so any two that change places give another result.
fn granted_operations_keep_their_order_with_atomics(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let region = target.register(vec![0; 100_000], uncounted()).unwrap();
    let (to, at) = (earn_grant(&world, &region), region.start());
    let (mut random, mut word, mut puts, mut additions) = (fastrand::Rng::with_seed(1), 0u64, 0, 0);
    let mut fetches = Vec::new();
    for _ in 0..scaled(link, 4000) {
        match random.u8(..20) {
            0..2 => {
                let one = 1u64.to_ne_bytes();
                let add = Atomic::new(AtomicOp::Sum, Datatype::U64, &one);
                fetches.push((word, initiator.start_atomic(to, at, add, vec![0; 8])));
                word += 1;
                additions += 1;
            }
            2..5 => world.until(|| initiator.flush(None, Duration::ZERO).is_ok()),
            kind => {
                word = random.u64(..u64::MAX / 2);
                let mut bytes = vec![0; if kind == 5 { random.usize(8..100_000) } else { random.usize(8..400) }];
                bytes[..8].copy_from_slice(&word.to_ne_bytes());
                drop(initiator.start_put(to, at, bytes, None));
                puts += 1;
            }
        }
    }
    world.until(|| initiator.flush(None, Duration::ZERO).is_ok());
    for (expected, fetch) in fetches {
        let (result, bytes) = fetch.wait();
        assert_eq!((result.unwrap(), bytes), ((), expected.to_ne_bytes().to_vec()));
    }
    assert_eq!(fetch(&world, to, at, 8), word.to_ne_bytes());
    assert!((1..puts).contains(&(requested_writes(&region) - additions)), "the puts did not take both ways");
}

fn a_put_after_a_fence_stays_behind_a_message(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let region = target.register(vec![0; 8], uncounted()).unwrap();
    let to = earn_grant(&world, &region);
    let fence_and_put = || {
        world.until(|| initiator.fence(to, Duration::ZERO).is_ok());
        world.wait(initiator.start_put(to, region.start(), vec![1], None)).unwrap();
        requested_writes(&region)
    };
    assert_eq!(fence_and_put(), 0);
    world.post(initiator, target, tags::DATA, &[]);
    assert_eq!([fence_and_put(), fence_and_put()], [1, 1], "only the first needs the target's processor");
}

fn a_grant_ends_with_its_connection(_: LinkKind) {
    let network = Network::new(1, Faults::default());
    let world = World::<2>::simulated(&network);
    let [initiator, target] = &world.endpoints;
    let region = target.register(vec![0; 8], uncounted().with_key(5)).unwrap();
    let to = earn_grant(&world, &region);
    for requested in 1..4 {
        network.reset_random_connection();
        world.until(|| initiator.link(to).is_none());
        (0..3).for_each(|_| world.wait(initiator.start_put(to, region.start(), vec![1], None)).unwrap());
        assert_eq!(requested_writes(&region), requested, "the first on each connection earns a new grant");
    }
}

fn a_counted_region_is_never_granted(link: LinkKind) {
    let world = World::<2>::new(link);
    let [initiator, target] = &world.endpoints;
    let mut options = RegionOptions::default();
    options.counted.reads = false;
    let region = target.register(vec![0; 8], options).unwrap();
    let to = earn_grant(&world, &region);
    (0..5).for_each(|_| world.wait(initiator.start_put(to, region.start(), vec![1], None)).unwrap());
    assert_eq!(requested_writes(&region), 5);
}

fn a_stopped_target_still_serves(link: LinkKind) {
    let endpoint = open(link);
    let mut target = Remote::spawn(&endpoint, link, Role::ExposeUncounted, LONG);
    target.wait_until_done();
    (0..2).for_each(|_| endpoint.put(target.peer, Role::EXPOSED, &[0]).unwrap());
    target.stop();
    for len in [8, 5000, 100_000, LONG] {
        for (source, fetched) in [(vec![0; len].leak(), vec![0; len].leak()), (shared(len), shared(len))] {
            source.copy_from_slice(&payload(source.as_ptr().addr() as u64, len));
            endpoint.put(target.peer, Role::EXPOSED, source).unwrap();
            endpoint.get(target.peer, Role::EXPOSED, fetched).unwrap();
            assert!(fetched == source, "{len} bytes");
        }
    }
}

fn closing_a_region_in_use_refuses_and_breaks_nothing(link: LinkKind) {
    const LEN: usize = 50_000;
    let (initiator, target) = (open(link), open(link));
    let to = peer(&initiator, &target);
    for _ in 0..5 {
        let region = target.register(vec![0; LEN], uncounted().with_key(5)).unwrap();
        let (at, is_streaming) = (region.start(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                for round in 0.. {
                    is_streaming.store(round > 2, Relaxed);
                    let put = initiator.start_put(to, at, vec![1; LEN], None);
                    let gets = [(); 3].map(|()| initiator.start_get(to, at, vec![0; LEN]));
                    let results: Vec<_> = gets.into_iter().chain([put]).map(|request| request.wait().0).collect();
                    assert!(
                        results.iter().all(|result| matches!(result, Ok(()) | Err(Error::Refused(_)))),
                        "{results:?}"
                    );
                    if results.iter().any(Result::is_err) {
                        is_streaming.store(true, Relaxed);
                        return;
                    }
                }
            });
            while !is_streaming.load(Relaxed) {
                thread::yield_now();
            }
            drop(region);
        });
    }
    assert!(initiator.peer_info(to).unwrap().failure.is_none());
}

/// Both endpoints are in this process, so the counts include whatever the target posts.
fn a_granted_put_or_get_is_one_work_request() {
    let world = World::<2>::new(LinkKind::Verbs);
    let [initiator, target] = &world.endpoints;
    let region = target.register(vec![0; 64 << 10], uncounted()).unwrap();
    let to = earn_grant(&world, &region);
    for len in [8, 64 << 10] {
        let (bytes, mut fetched) = (payload(1, len), vec![0; len]);
        let counts = ["work_requests", "writes", "reads"];
        let put = cards::counted(counts, || initiator.put(to, region.start(), &bytes).unwrap());
        if std::env::var("TEST_CARD").unwrap() == cards::GRANTS_ONLY_READS {
            assert!(put[1] == 0 && requested_writes(&region) > 0, "{put:?}");
            // The receipts of that request must not be counted with the get.
            world.round_trip(initiator, target);
        } else {
            assert_eq!(put, [1, 1, 0]);
        }
        assert_eq!(cards::counted(counts, || initiator.get(to, region.start(), &mut fetched).unwrap()), [1, 0, 1]);
        assert!(fetched == bytes);
    }
    assert_eq!(cards::count("exposed_bytes"), 64 << 10);
    drop(region);
    assert_eq!(cards::count("exposed_bytes"), 0);
}

fn exchange(from: &Endpoint, to: &Endpoint, source: &[u8], destination: &mut [u8]) {
    thread::scope(|scope| {
        scope.spawn(|| from.send(peer(from, to), tags::DATA, source).unwrap());
        to.recv(tags::DATA, destination).unwrap();
    });
    assert!(source == destination);
}

fn a_peer_reaches_only_what_is_granted_and_only_while_it_is() {
    const LEN: usize = 300_001;
    let world = World::<2>::new(LinkKind::Verbs);
    let [sender, receiver] = &world.endpoints;
    let (source, mut destination) = (payload(1, LEN + 2), vec![0; LEN]);
    for _ in 0..2 {
        exchange(sender, receiver, &source[1..=LEN], &mut destination);
        assert_eq!((cards::count("most_exposed_bytes"), cards::count("exposed_bytes")), (LEN, 0));
    }

    let mut unreceived = sender.start_send(peer(sender, receiver), tags::UNUSED, vec![0; LEN], Completion::Buffered);
    world.round_trip(sender, receiver);
    assert_eq!((unreceived.test(), cards::count("exposed_bytes")), (false, LEN));
    world.wait(receiver.start_recv(tags::UNUSED, Vec::new())).unwrap_err();
    world.wait(unreceived).unwrap();
    assert_eq!(cards::count("exposed_bytes"), 0, "a message that is dropped ends its grant too");

    // The connection ends with a grant open.
    drop(sender.start_send(peer(sender, receiver), tags::UNUSED, vec![0; LEN], Completion::Buffered));
    world.round_trip(sender, receiver);
    let [sender, receiver] = world.endpoints;
    drop(receiver);
    sender.close().ok();
    assert_eq!(
        (cards::count("registered_bytes"), log::lines().iter().any(|line| line.contains("destroy"))),
        (0, false)
    );
}

/// Its key wraps within the thousand sends of `registration`.
fn a_window_serves_message_after_message() {
    let (sender, receiver) = (open(LinkKind::Verbs), open(LinkKind::Verbs));
    let (source, mut destination) = (payload(1, 17 << 10), vec![0; 17 << 10]);
    exchange(&sender, &receiver, &source, &mut destination);
    let counts = cards::counted(["binds", "reads", "registrations", "windows"], || {
        (0..5).for_each(|_| exchange(&sender, &receiver, &source, &mut destination));
    });
    assert_eq!(counts, [5, 5, 0, 0]);
}

fn memory_that_the_cache_cannot_keep_is_copied_unless_it_is_long() {
    let (sender, receiver) = (open(LinkKind::Verbs), open(LinkKind::Verbs));
    for (len, registrations) in [(64 << 10, 0), (LONG, 2)] {
        let (source, destination) = (shared(len), shared(len));
        source.copy_from_slice(&payload(1, len));
        // The first may add bounce buffers.
        exchange(&sender, &receiver, source, destination);
        let counts = cards::counted(["registrations"], || exchange(&sender, &receiver, source, destination));
        assert_eq!(counts, [registrations], "{len} bytes");
    }
}

fn a_region_that_cannot_be_pinned_is_served_by_requests() {
    let (initiator, target) = (open(LinkKind::Verbs), open(LinkKind::Verbs));
    let to = peer(&initiator, &target);
    initiator.connect_all(&[to], Duration::from_secs(30)).unwrap();
    cards::set(&format!("max_registration={}", LONG - 1));
    for _ in 0..2 {
        let region = target.register(vec![0; LONG], uncounted()).unwrap();
        (0..5).for_each(|byte| initiator.put(to, region.start(), &[byte]).unwrap());
        assert_eq!((requested_writes(&region), region.close()[0]), (5, 4));
    }
    let [said] = &log::lines()[..] else { panic!("{:?}", log::lines()) };
    assert!(said.contains("ulimit -l"), "{said}");
}
