//! What a remote peer does.

use std::{hint, mem, process, thread};

use hawser_transport::{
    Address, Atomic, AtomicOp, Collective, Completion, Datatype, Endpoint, Operator, Peer, Place, Reduction,
    RegionOptions, Request,
};

use super::payload;

pub mod tags {
    /// Carries the messages of every role.
    pub const DATA: u64 = 1;
    /// Opens a connection, and is never received.
    pub const GREETING: u64 = 3;
    /// No role sends or receives this.
    pub const UNUSED: u64 = 2;
}

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Never calls its endpoint.
    Idle,
    /// Sends each message back.
    Echo,
    /// Receives for ever.
    Sink,
    /// Sends `payload(0, len)` for ever.
    Source,
    /// Sends a burst, and never calls its endpoint again.
    BurstThenCompute,
    /// Sends a burst, closes its endpoint and exits.
    BurstThenExit,
    /// Connects, forks a child that lingers, and sends its process id.
    Fork,
    /// Receives the addresses of a group's members, and sums bytes with them until that fails.
    Member,
    /// Offers `len` bytes at `EXPOSED`, and then only computes.
    ExposeThenSpin,
    /// Offers them uncounted, and never calls its endpoint again.
    ExposeUncounted,
    /// Adds to the counter at `EXPOSED` `len` times, and sends what it fetched.
    Add,
}

impl Role {
    /// Message `n` of a burst is `payload(n, len)`.
    pub const BURST: u64 = 100;

    pub const EXPOSED: Place = Place { key: 7, address: 0 };

    /// Adds 1 to `owner`'s counter `count` times, some at once, and returns the values fetched.
    pub fn add(endpoint: &Endpoint, owner: Peer, count: usize) -> Vec<u8> {
        let one = 1u64.to_ne_bytes();
        let start = |_| {
            endpoint.start_atomic(owner, Self::EXPOSED, Atomic::new(AtomicOp::Sum, Datatype::U64, &one), vec![0; 8])
        };
        let batches = (0..count / 200).flat_map(|_| (0..200).map(start).collect::<Vec<_>>());
        batches.map(Request::wait).flat_map(|(result, fetched)| result.map(|()| fetched).unwrap()).collect()
    }

    pub(super) fn named(name: &str) -> Self {
        let all = [
            Self::Idle,
            Self::Echo,
            Self::Sink,
            Self::Source,
            Self::BurstThenCompute,
            Self::BurstThenExit,
            Self::Fork,
            Self::Member,
            Self::ExposeThenSpin,
            Self::ExposeUncounted,
            Self::Add,
        ];
        all.into_iter().find(|role| format!("{role:?}") == name).unwrap()
    }

    pub(super) fn play(self, endpoint: Endpoint, test: Peer, len: usize) -> Endpoint {
        let mut buffer = payload(0, len);
        let burst = || (0..Self::BURST).for_each(|n| endpoint.send(test, tags::DATA, &payload(n, len)).unwrap());
        match self {
            Self::Idle => {}
            Self::ExposeThenSpin => {
                mem::forget(endpoint.register(buffer, RegionOptions::default().with_key(Self::EXPOSED.key)).unwrap());
                thread::spawn(|| {
                    loop {
                        hint::spin_loop()
                    }
                });
            }
            Self::ExposeUncounted => {
                let options = RegionOptions::default().with_key(Self::EXPOSED.key).uncounted();
                mem::forget(endpoint.register(buffer, options).unwrap());
            }
            Self::Add => endpoint.send(test, tags::DATA, &Self::add(&endpoint, test, len)).unwrap(),
            Self::Echo => loop {
                let status = endpoint.recv(tags::DATA, &mut buffer).unwrap();
                endpoint.send(test, tags::DATA, &buffer[..status.len]).unwrap();
            },
            Self::Sink => while endpoint.recv(tags::DATA, &mut buffer).is_ok() {},
            Self::Source => while endpoint.send(test, tags::DATA, &buffer).is_ok() {},
            Self::BurstThenCompute => burst(),
            Self::BurstThenExit => {
                burst();
                endpoint.close().unwrap();
                process::exit(0);
            }
            Self::Member => {
                let mut addresses = vec![0; 1 << 12];
                let status = endpoint.recv(tags::DATA, &mut addresses).unwrap();
                let insert = |bytes| endpoint.insert(&Address::from_bytes(bytes).unwrap()).unwrap();
                let members: Vec<_> = addresses[..status.len].chunks(Address::LEN).map(insert).collect();
                let (mut group, sum) = (endpoint.group(&members, 0).unwrap(), Operator::new(Reduction::Sum).unwrap());
                while group.run(Collective::Allreduce(&sum), (&vec![1; len][..], &mut buffer[..])).is_ok() {}
            }
            Self::Fork => {
                endpoint.send_until(test, tags::GREETING, &[], Completion::Delivered).unwrap();
                // SAFETY: the child only sleeps and exits.
                let child = unsafe {
                    let child = libc::fork();
                    if child == 0 {
                        libc::sleep(60);
                        libc::_exit(0);
                    }
                    child
                };
                assert!(child > 0);
                endpoint.send(test, tags::DATA, &child.to_le_bytes()).unwrap();
            }
        }
        endpoint
    }
}
