//! What messages and connections cost in memory.

use std::mem;
use std::time::Duration;

use hawser_transport::{Completion, Endpoint, Error, LinkKind};

use crate::harness::remote::Remote;
use crate::harness::{Footprint, LONG, Role, SHORT, World, allocator, open, peer, tags};

test_on!([shm, tcp]: a_short_message_allocates_nothing);
test_on!([shm, tcp, verbs_scm]: early_messages_cost_memory_in_proportion_to_their_size);
test_on!([shm, tcp]: an_idle_connection_is_small_even_among_300);
test_on!([shm]: a_million_early_bytes_are_held_cheaply_and_given_back);

/// The count covers every thread. `tests/install/c/cost.c` counts system calls too.
fn a_short_message_allocates_nothing(link: LinkKind) {
    let endpoint = open(link);
    let remote = Remote::spawn(&endpoint, link, Role::Echo, SHORT);
    let (mut inbox, mut outbox) = (vec![0; SHORT], vec![0; SHORT]);
    let mut allocations_in = |rounds| {
        let before = allocator::calls();
        for _ in 0..rounds {
            let receive = endpoint.start_recv(tags::DATA, mem::take(&mut inbox));
            let send = endpoint.start_send(remote.peer, tags::DATA, mem::take(&mut outbox), Completion::Buffered);
            inbox = receive.wait().1;
            outbox = send.wait().1;

            endpoint.send(remote.peer, tags::DATA, &outbox).unwrap();
            endpoint.recv(tags::DATA, &mut inbox).unwrap();

            endpoint.inject(remote.peer, tags::DATA, &outbox).unwrap();
            endpoint.peek(tags::DATA, Duration::MAX).unwrap();
            endpoint.recv(tags::DATA, &mut inbox).unwrap();
        }
        allocator::calls() - before
    };
    assert!(allocations_in(2000) > 0, "connecting allocates, which shows that allocations are counted");
    let before = allocator::calls();
    // A wait that is long enough to sleep.
    assert_eq!(endpoint.peek(tags::DATA, Duration::from_millis(50)).unwrap(), None);
    assert_eq!(allocator::calls() - before, 0);
    // On a network, the room for what may have to be sent again grows now and then.
    assert!(allocations_in(2000) <= if link == LinkKind::Shm { 0 } else { 20 });
}

fn early_messages_cost_memory_in_proportion_to_their_size(link: LinkKind) {
    /// For a message's place in a queue whose capacity doubles.
    const OVERHEAD: usize = 320;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    // The sender is in this process too, and keeps some for resending.
    let copies = if link == LinkKind::Shm { 0 } else { 3 << 20 };
    for (len, count) in [(1, 20_000), (100, 20_000), (2000, 5000)] {
        let bytes = vec![0; len];
        world.round_trip(a, b);
        let before = allocator::bytes();
        for _ in 0..count {
            world.wait(a.start_send(peer(a, b), 7, bytes.clone(), Completion::Buffered)).unwrap();
        }
        world.round_trip(a, b);
        let (held, expected) = (allocator::bytes() - before, count * len..count * (len + OVERHEAD));
        assert!(expected.contains(&b.early_bytes()), "{} for {count} of {len} bytes", b.early_bytes());
        assert!((expected.start..expected.end + copies).contains(&held), "{held} for {count} of {len} bytes");

        (0..count).for_each(|_| drop(world.recv(b, 7, len)));
        assert_eq!(b.early_bytes(), 0);
        assert!(allocator::bytes() < before + held / 4 + copies, "draining gives the memory back");
    }
    world.post(a, b, 7, &vec![0; LONG]);
    world.round_trip(a, b);
    assert!(b.early_bytes() <= OVERHEAD, "a long message waits at its sender");
    world.recv(b, 7, LONG);
}

fn a_million_early_bytes_are_held_cheaply_and_given_back(link: LinkKind) {
    const COUNT: usize = 1_000_000;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    world.round_trip(a, b);
    let (to_b, resident, allocated) = (peer(a, b), Footprint::memory("Rss"), allocator::bytes());
    for n in 0..COUNT {
        while let Err(error) = a.inject(to_b, 7, &[n as u8]) {
            assert!(matches!(error, Error::TryAgain));
            b.progress();
        }
    }
    world.round_trip(a, b);
    let held = Footprint::memory("Rss") - resident;
    for n in 0..COUNT {
        let mut byte = [0];
        assert_eq!((b.recv(7, &mut byte).unwrap().len, byte), (1, [n as u8]));
    }
    let kept = Footprint::memory("Rss").saturating_sub(resident);
    println!("{} resident bytes a message, and {kept} in all once drained", held / COUNT);
    // What the C library then keeps of the freed memory is its own affair.
    assert!(held / COUNT <= 200 && allocator::bytes() < allocated + held / 16);
}

/// Both ends of each connection are in this process, and each bears half of what they share.
fn an_idle_connection_is_small_even_among_300(link: LinkKind) {
    const PEERS: usize = 300;
    let (hub, opener, spokes) = (open(link), open(link), [(); PEERS].map(|()| open(link)));
    let converse = |a: &Endpoint, b: &Endpoint, count| {
        for (from, to) in [(a, b), (b, a)].repeat(count) {
            from.send(peer(from, to), 7, &[0; SHORT]).unwrap();
            to.recv(7, &mut [0; SHORT]).unwrap();
        }
    };
    // An endpoint's first connection brings buffers that all of them share.
    spokes.iter().chain([&hub]).for_each(|endpoint| converse(&opener, endpoint, 2));
    let used = || allocator::bytes() + Footprint::memory("Pss_Shmem");
    let before = used();
    // Enough to touch every page of the rings.
    spokes.iter().for_each(|spoke| converse(&hub, spoke, if link == LinkKind::Shm { 130 } else { 2 }));

    let each = (used() - before) / (2 * PEERS);
    println!("an idle connection costs each side {each} bytes on {link}");
    assert!(each <= if link == LinkKind::Shm { 16 << 10 } else { 2304 });
    assert!(spokes.iter().all(|spoke| hub.link(peer(&hub, spoke)) == Some(link)));
}
