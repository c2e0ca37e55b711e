//! The latency and the bandwidth between two endpoints.

use std::time::{Duration, Instant};

use hawser_transport::{Completion, Endpoint, Error, Peer, Selector};
use serde::{Deserialize, Serialize};

pub const PING: u64 = 0;
const PONG: u64 = 2;
/// An answer that takes longer is a fault.
pub const PATIENCE: Duration = Duration::from_secs(10);
const ENOUGH: Duration = Duration::from_millis(50);
/// A slow network gets fewer round trips than the fewest.
const TOO_LONG: Duration = Duration::from_secs(2);
const FEWEST: usize = 5;
const MOST: usize = 1000;

/// Against the time that so many bytes take, the answer's is negligible.
pub const LONG_PING: usize = 4 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Speed {
    /// Half of the median round trip.
    pub latency: Duration,
    /// In MB/s.
    pub bandwidth: f64,
}

pub fn measure(endpoint: &Endpoint, peer: Peer) -> Result<Speed, Error> {
    let deadline = Instant::now() + PATIENCE;
    let latency = median_trip(endpoint, peer, Vec::new(), deadline)? / 2;
    let long_trip = median_trip(endpoint, peer, vec![1; LONG_PING], deadline)?;
    Ok(Speed { latency, bandwidth: LONG_PING as f64 / long_trip.as_secs_f64() / 1e6 })
}

fn median_trip(endpoint: &Endpoint, peer: Peer, mut ping: Vec<u8>, deadline: Instant) -> Result<Duration, Error> {
    let (start, mut trips) = (Instant::now(), Vec::new());
    let time_left = || deadline.saturating_duration_since(Instant::now());
    while trips.len() < MOST && start.elapsed() < if trips.len() < FEWEST { TOO_LONG } else { ENOUGH } {
        let sent = Instant::now();
        let mut sending = endpoint.start_send(peer, PING, ping, Completion::Buffered);
        if !sending.test_for(time_left()) {
            return Err(Error::TimedOut);
        }
        let (result, buffer) = sending.wait();
        result?;
        ping = buffer;
        endpoint.recv_timeout(Selector::tagged(PONG).from(peer), &mut [], time_left())?;
        trips.push(sent.elapsed());
    }
    trips.sort();
    trips.get(trips.len() / 2).copied().ok_or(Error::TimedOut)
}

pub fn answer(endpoint: &Endpoint, asker: Peer) {
    // The asker reports an answer that does not arrive.
    let _ = endpoint.inject(asker, PONG, &[]);
}
