//! Messages of every size and shape arrive intact and in order.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{ptr, slice, thread};

use hawser_transport::limits::MAX_INJECT;
use hawser_transport::{Completion, Error, Label, LinkKind, Selector};

use crate::harness::{LONG, SHORT, World, open, payload, peer};

test_on!([shm, tcp, verbs, sim]:
    every_size_arrives_when_expected,
    every_size_arrives_when_early,
    short_and_long_messages_keep_their_order,
    sends_to_self_arrive,
    labels_arrive_with_their_data,
    a_long_message_is_truncated_to_its_buffer,
    injected_bytes_are_copied_at_once,
);
test_on!([shm, tcp, verbs]: vectors_gather_and_scatter);
test_on!([shm, tcp]: a_message_beyond_4_gib_arrives);

/// Protocol boundaries lie at powers of two, or a header short of one.
fn sizes() -> impl Iterator<Item = usize> {
    let near = (9..=16).flat_map(|bits| (1 << bits) - 72..=(1 << bits) + 1);
    let large = (17..=22).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1, (3 << bits) / 2 + 7]);
    (0..=300).chain(near).chain(large)
}

fn every_size_arrives(link: LinkKind, early: bool) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for len in sizes() {
        let sent = payload(len as u64, len);
        let start_recv = || b.start_recv(7, vec![0xAA; len + 8]);
        let expected = (!early).then(start_recv);
        let send = a.start_send(peer(a, b), 7, sent.clone(), Completion::Buffered);
        let mut receive = expected.unwrap_or_else(|| {
            world.until(|| b.peek(7, Duration::ZERO).unwrap().is_some());
            start_recv()
        });
        world.until(|| receive.test());
        let (status, buffer) = receive.wait();
        let status = status.unwrap();
        assert_eq!((status.source, status.len, status.message_len), (peer(b, a), len, len));
        assert!(buffer[..len] == sent && buffer[len..] == [0xAA; 8], "{len} bytes");
        world.wait(send).unwrap();
    }
    assert_eq!(a.link(peer(a, b)), Some(link));
}

fn every_size_arrives_when_expected(link: LinkKind) {
    every_size_arrives(link, false);
}

fn every_size_arrives_when_early(link: LinkKind) {
    every_size_arrives(link, true);
}

fn short_and_long_messages_keep_their_order(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let mut random = fastrand::Rng::with_seed(1);
    let lens: Vec<_> = (0..200).map(|_| random.usize(..1 << 19) >> random.u32(..19)).collect();
    let start_recv = |&len: &usize| b.start_recv(7, vec![0; len]);

    let mut receives: Vec<_> = lens[..100].iter().map(start_recv).collect();
    for (n, &len) in (0..).zip(&lens) {
        world.post(a, b, 7, &payload(n, len));
    }
    world.round_trip(a, b);
    receives.extend(lens[100..].iter().map(start_recv));
    for ((n, &len), receive) in (0..).zip(&lens).zip(receives) {
        assert!(world.message(receive).1 == payload(n, len), "message {n}");
    }
}

fn sends_to_self_arrive(link: LinkKind) {
    let world = World::<1>::new(link);
    let [a] = &world.endpoints;
    let me = peer(a, a);
    for len in [0, SHORT, MAX_INJECT + 1, LONG] {
        let expected = a.start_recv(Selector::tagged(7).from(me), vec![0; len]);
        let sends = [0, 1].map(|n| a.start_send(me, 7, payload(n, len), Completion::Buffered));
        let (status, bytes) = world.message(expected);
        assert!(status.source == me && bytes == payload(0, len));
        assert!(world.recv(a, 7, len).1 == payload(1, len));
        sends.into_iter().for_each(|send| world.wait(send).unwrap());
    }
}

fn labels_arrive_with_their_data(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for len in [0, SHORT, LONG] {
        for (label, selector) in [
            (Label::tagged(u64::MAX), Selector::tagged(u64::MAX)),
            (Label::tagged(0).with_data(u64::MAX), Selector::tagged(0)),
            (Label::untagged(), Selector::untagged()),
            (Label::untagged().with_data(0), Selector::untagged()),
        ] {
            let expected = b.start_recv(selector, vec![0; len]);
            (0..2).for_each(|_| world.post(a, b, label, &payload(0, len)));
            world.round_trip(a, b);
            assert_eq!(world.message(expected).0.label, label);
            assert_eq!(world.recv(b, selector, len).0.label, label);
        }
    }
}

fn a_long_message_is_truncated_to_its_buffer(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    for from in [a, b] {
        for (len, room) in [SHORT, 4000, 30_000, LONG].into_iter().flat_map(|len| [(len, 0), (len, 9), (len, len - 1)])
        {
            let expected = b.start_recv(7, vec![0; room]);
            let sends = [(); 2].map(|()| from.start_send(peer(from, b), 7, payload(0, len), Completion::Delivered));
            world.post(from, b, 7, b"next");
            world.round_trip(from, b);
            for mut receive in [expected, b.start_recv(7, vec![0; room])] {
                world.until(|| receive.test());
                let (result, buffer) = receive.wait();
                let Err(Error::Truncated { message_len, buffer_len }) = result else { panic!("{result:?}") };
                assert_eq!((message_len, buffer_len), (len, room));
                assert!(buffer == payload(0, len)[..room]);
            }
            sends.into_iter().for_each(|send| world.wait(send).unwrap());
            assert_eq!(world.recv(b, 7, 4).1, b"next");
        }
    }
}

fn injected_bytes_are_copied_at_once(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let len_of = |n: u64| [0, SHORT, MAX_INJECT][n as usize % 3];
    let receives: Vec<_> = (0..600).map(|n| b.start_recv(7, vec![0; len_of(n)])).collect();
    for n in 0..600 {
        let mut bytes = payload(n, len_of(n));
        world.until(|| match a.inject(peer(a, b), 7, &bytes) {
            Err(Error::TryAgain) => false,
            result => result.map(|()| true).unwrap(),
        });
        bytes.fill(0);
    }
    for (n, receive) in (0..).zip(receives) {
        assert!(world.message(receive).1 == payload(n, len_of(n)), "message {n}");
    }
    let result = a.inject(peer(a, b), 7, &vec![0; MAX_INJECT + 1]);
    assert!(matches!(result, Err(Error::TooLong { limit: MAX_INJECT, .. })), "{result:?}");
}

fn vectors_gather_and_scatter(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let mut random = fastrand::Rng::with_seed(1);
    // Separate allocations, some of them empty, and at times more than one system call takes.
    let mut cut = |bytes: &[u8], parts: usize| {
        let mut ends: Vec<_> = (1..parts).map(|_| random.usize(..=bytes.len())).chain([0, bytes.len()]).collect();
        ends.sort_unstable();
        ends.windows(2).map(|ends| bytes[ends[0]..ends[1]].to_vec()).collect::<Vec<_>>()
    };
    for from in [&a, &b] {
        for len in [0, SHORT, 4000, 30_000, 3 * LONG] {
            for (gathered, scattered) in [(1, 5), (5, 1), (3, 4), (1500, 2500)] {
                let sent = payload(len as u64, len);
                let (source, mut target) = (cut(&sent, gathered), cut(&vec![0; len], scattered));
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let parts: Vec<_> = source.iter().map(|part| IoSlice::new(part)).collect();
                        from.send_vectored(peer(from, &b), 7, &parts, Completion::Buffered).unwrap();
                    });
                    let mut parts: Vec<_> = target.iter_mut().map(|part| IoSliceMut::new(part)).collect();
                    assert_eq!(b.recv_vectored(7, &mut parts, Duration::MAX).unwrap().len, len);
                });
                assert!(target.concat() == sent, "{len} bytes from {gathered} parts into {scattered}");
            }
        }
    }
}

const TILE: usize = 4 << 20;

/// Over 4 GiB that costs a few tiles of memory: all but the first and the last two are the same pages.
fn huge_buffer() -> &'static mut [u8] {
    use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_POPULATE, MAP_PRIVATE, MAP_SHARED};
    let (len, access) = ((4 << 30) + TILE - 3, libc::PROT_READ | libc::PROT_WRITE);
    let tile = rustix::fs::memfd_create("tile", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&tile, TILE as u64).unwrap();
    // SAFETY: a new mapping, parts of which are then replaced. It is never unmapped, and the test looks only at the
    // tiles that are not shared.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        assert_ne!(start, MAP_FAILED);
        for offset in (TILE..len - 2 * TILE).step_by(TILE) {
            let flags = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
            assert_ne!(libc::mmap(start.add(offset), TILE, access, flags, tile.as_raw_fd(), 0), MAP_FAILED);
        }
        slice::from_raw_parts_mut(start.cast(), len)
    }
}

fn a_message_beyond_4_gib_arrives(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let (source, target) = (huge_buffer(), huge_buffer());
    let ends = [0..TILE, (4 << 30) - TILE..source.len()];
    for (seed, end) in (0..).zip(ends.clone()) {
        source[end.clone()].copy_from_slice(&payload(seed, end.len()));
    }
    thread::scope(|scope| {
        scope.spawn(|| a.send(peer(&a, &b), 7, source).unwrap());
        assert_eq!(b.recv(7, target).unwrap().len, source.len());
    });
    assert!(ends.into_iter().all(|end| source[end.clone()] == target[end]));
}
