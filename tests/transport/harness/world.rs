//! Endpoints that one thread drives, the same way on real and simulated links.

use std::array;
use std::thread;
use std::time::Duration;

use hawser_transport::sim::{Faults, Network};
use hawser_transport::{Completion, Endpoint, Error, Label, LinkKind, Request, Selector, SendBuffer, Status};

use super::{open, peer};

pub struct World<const N: usize> {
    pub endpoints: [Endpoint; N],
    network: Option<Network>,
}

impl<const N: usize> World<N> {
    pub fn new(link: LinkKind) -> Self {
        if link != LinkKind::Sim {
            return Self { endpoints: array::from_fn(|_| open(link)), network: None };
        }
        let max_delay = Duration::from_micros(50);
        Self::simulated(&Network::new(1, Faults { max_delay, short_writes: true, ..Faults::default() }))
    }

    pub fn simulated(network: &Network) -> Self {
        Self { endpoints: array::from_fn(|_| Endpoint::simulated(network).unwrap()), network: Some(network.clone()) }
    }

    /// Gives every endpoint a turn. False if a simulation has come to rest.
    pub fn step(&self) -> bool {
        if self.endpoints.iter().fold(false, |busy, endpoint| endpoint.progress() | busy) {
            return true;
        }
        self.network.as_ref().map_or_else(
            || {
                thread::yield_now();
                true
            },
            Network::advance,
        )
    }

    #[track_caller]
    pub fn until(&self, mut done: impl FnMut() -> bool) {
        // `done` polls too, so one idle step is not yet rest.
        let mut idle_steps = 0;
        while !done() {
            idle_steps = if self.step() { 0 } else { idle_steps + 1 };
            assert!(idle_steps < 10_000, "the simulation came to rest first");
        }
    }

    #[track_caller]
    pub fn wait<T, B: SendBuffer>(&self, mut request: Request<'_, T, B>) -> Result<T, Error> {
        self.until(|| request.test());
        request.wait().0
    }

    /// The status and bytes of a receive that must succeed.
    #[track_caller]
    pub fn message(&self, mut request: Request<'_, Status>) -> (Status, Vec<u8>) {
        self.until(|| request.test());
        let (status, mut buffer) = request.wait();
        let status = status.unwrap();
        buffer.truncate(status.len);
        (status, buffer)
    }

    #[track_caller]
    pub fn recv(&self, at: &Endpoint, selector: impl Into<Selector>, capacity: usize) -> (Status, Vec<u8>) {
        self.message(at.start_recv(selector, vec![0; capacity]))
    }

    /// Starts a send and leaves it to end by itself.
    pub fn post(&self, from: &Endpoint, to: &Endpoint, label: impl Into<Label>, bytes: &[u8]) {
        drop(from.start_send(peer(from, to), label, bytes.to_vec(), Completion::Buffered));
    }

    /// Returns once `to` has seen all that `from` has sent, and `from` all that `to` then had to say.
    #[track_caller]
    pub fn round_trip(&self, from: &Endpoint, to: &Endpoint) {
        const TAG: u64 = u64::MAX - 1;
        for (from, to) in [(from, to), (to, from)] {
            self.post(from, to, TAG, &[]);
            self.recv(to, TAG, 0);
        }
    }
}
