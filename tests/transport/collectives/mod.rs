//! Collectives: every form against a plain model, their costs, and how they fail.

mod bits;
mod failure;
mod model;
mod real;
mod simulated;
mod started;

use std::thread;

use hawser_transport::{Endpoint, Group};

use crate::harness::peer;

/// The group of all `endpoints`, as `endpoint` has it.
fn group_of<'e>(endpoint: &'e Endpoint, endpoints: &[Endpoint], id: u64) -> Group<'e> {
    let members: Vec<_> = endpoints.iter().map(|other| peer(endpoint, other)).collect();
    endpoint.group(&members, id).unwrap()
}

/// Runs `member` on a thread for each endpoint.
fn on_threads<R: Send>(endpoints: &[Endpoint], member: impl Fn(&mut Group<'_>) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let member = &member;
        let start = |endpoint| scope.spawn(move || member(&mut group_of(endpoint, endpoints, 0)));
        endpoints.iter().map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
