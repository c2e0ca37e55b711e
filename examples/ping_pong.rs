//! Two endpoints pass a counter back and forth: `cargo run --release --example ping_pong`.
//!
//! They live in two threads here. Between processes or hosts, only the way that the address travels would differ.

use std::thread;
use std::time::Instant;

use hawser_transport::{Address, Endpoint, Error, Selector};

const PING: u64 = 1;
const PONG: u64 = 2;
const ROUNDS: u32 = 100_000;

fn main() -> Result<(), Error> {
    let server = Endpoint::open()?;
    let address = server.address().to_bytes();
    let serving = thread::spawn(move || serve(server));

    let client = Endpoint::open()?;
    let peer = client.insert(&Address::from_bytes(&address)?)?;
    let mut counter = [0; 4];
    let start = Instant::now();
    for _ in 0..ROUNDS {
        client.send(peer, PING, &counter)?;
        // Naming the source turns its death into an error instead of an endless wait.
        client.recv(Selector::tagged(PONG).from(peer), &mut counter)?;
    }
    println!("counted to {}, at {:?} a round trip", u32::from_le_bytes(counter), start.elapsed() / ROUNDS);

    serving.join().expect("the server does not panic")?;
    client.close()
}

/// Needs no address: each message says who sent it.
fn serve(endpoint: Endpoint) -> Result<(), Error> {
    let mut counter = [0; 4];
    for _ in 0..ROUNDS {
        let status = endpoint.recv(PING, &mut counter)?;
        endpoint.send(status.source, PONG, &(u32::from_le_bytes(counter) + 1).to_le_bytes())?;
    }
    endpoint.close()
}
