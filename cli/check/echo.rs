//! The latency between two endpoints.

use std::time::{Duration, Instant};

use hawser_transport::{Endpoint, Error, Peer, Selector};

pub const PING: u64 = 0;
const PONG: u64 = 2;
/// An answer that takes longer is a fault.
pub const PATIENCE: Duration = Duration::from_secs(10);
const ENOUGH: Duration = Duration::from_millis(50);
const FEWEST: usize = 5;
const MOST: usize = 1000;

/// Half of the median round trip.
pub fn latency(endpoint: &Endpoint, peer: Peer) -> Result<Duration, Error> {
    let (start, mut trips) = (Instant::now(), Vec::new());
    while trips.len() < FEWEST || (trips.len() < MOST && start.elapsed() < ENOUGH) {
        let sent = Instant::now();
        endpoint.send(peer, PING, &[])?;
        endpoint.recv_timeout(Selector::tagged(PONG).from(peer), &mut [], PATIENCE.saturating_sub(start.elapsed()))?;
        trips.push(sent.elapsed());
    }
    trips.sort();
    Ok(trips[trips.len() / 2] / 2)
}

pub fn answer(endpoint: &Endpoint, asker: Peer) {
    // The asker reports an answer that does not arrive.
    let _ = endpoint.inject(asker, PONG, &[]);
}
