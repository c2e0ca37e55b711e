//! What a remote peer does.

use std::process;

use hawser_transport::{Completion, Endpoint, Peer};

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
}

impl Role {
    /// Message `n` of a burst is `payload(n, len)`.
    pub const BURST: u64 = 100;

    pub(super) fn named(name: &str) -> Self {
        let all =
            [Self::Idle, Self::Echo, Self::Sink, Self::Source, Self::BurstThenCompute, Self::BurstThenExit, Self::Fork];
        all.into_iter().find(|role| format!("{role:?}") == name).unwrap()
    }

    pub(super) fn play(self, endpoint: Endpoint, test: Peer, len: usize) -> Endpoint {
        let mut buffer = payload(0, len);
        let burst = || (0..Self::BURST).for_each(|n| endpoint.send(test, tags::DATA, &payload(n, len)).unwrap());
        match self {
            Self::Idle => {}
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
