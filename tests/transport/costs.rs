//! What messages cost in memory.

use std::time::Duration;

use hawser_transport::{Completion, LinkKind};

use crate::harness::remote::Remote;
use crate::harness::{LONG, Role, SHORT, World, allocator, open, peer, scaled, tags};

test_on!([shm, tcp, verbs_scm]: a_short_message_allocates_nothing, early_messages_cost_memory_in_proportion_to_their_size);

fn a_short_message_allocates_nothing(link: LinkKind) {
    let endpoint = open(link);
    let remote = Remote::spawn(&endpoint, link, Role::Echo, SHORT);
    let mut buffers = (vec![0; SHORT], vec![0; SHORT]);
    let mut allocations = Vec::with_capacity(10);
    while allocations.len() < allocations.capacity() {
        let before = allocator::calls();
        for _ in 0..scaled(link, 200) {
            let receive = endpoint.start_recv(tags::DATA, buffers.0);
            let send = endpoint.start_send(remote.peer, tags::DATA, buffers.1, Completion::Buffered);
            buffers = (receive.wait().1, send.wait().1);

            endpoint.send(remote.peer, tags::DATA, &buffers.1).unwrap();
            endpoint.recv(tags::DATA, &mut buffers.0).unwrap();

            endpoint.inject(remote.peer, tags::DATA, &buffers.1).unwrap();
            endpoint.peek(tags::DATA, Duration::MAX).unwrap();
            endpoint.recv(tags::DATA, &mut buffers.0).unwrap();
        }
        allocations.push(allocator::calls() - before);
    }
    // Connecting allocates, and so may the first use of a path that timing makes rare.
    assert!(allocations.iter().filter(|&&count| count == 0).count() >= 5, "{allocations:?}");
}

fn early_messages_cost_memory_in_proportion_to_their_size(link: LinkKind) {
    /// For a message's place in a queue whose capacity doubles.
    const OVERHEAD: usize = 320;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for (len, count) in [(1, 20_000), (100, 20_000), (2000, 5000)] {
        let bytes = vec![0; len];
        world.round_trip(a, b);
        let before = allocator::bytes();
        for _ in 0..count {
            world.wait(a.start_send(peer(a, b), 7, bytes.clone(), Completion::Buffered)).unwrap();
        }
        world.round_trip(a, b);
        let (held, expected) = (allocator::bytes() - before, count * len..count * (len + OVERHEAD));
        assert!(expected.contains(&held) && expected.contains(&b.early_bytes()), "{held} for {count} of {len} bytes");

        (0..count).for_each(|_| drop(world.recv(b, 7, len)));
        assert_eq!(b.early_bytes(), 0);
        assert!(allocator::bytes() < before + held / 4, "draining gives the memory back");
    }
    world.post(a, b, 7, &vec![0; LONG]);
    world.round_trip(a, b);
    assert!(b.early_bytes() <= OVERHEAD, "a long message waits at its sender");
    world.recv(b, 7, LONG);
}
