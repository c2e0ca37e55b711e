//! The time of a round trip between two threads, by link and message size, and with many idle peers connected to both.

use std::thread;

use criterion::{BenchmarkId, Criterion, Throughput};
use hawser_transport::{Completion, Endpoint, Error, LinkKind, Selector, Settings};

const PING: u64 = 0;
const STOP: u64 = 1;
const GREETING: u64 = 2;
const SIZES: [usize; 4] = [8, 1 << 10, 64 << 10, 1 << 20];
const IDLE_PEERS: usize = 255;

fn echo(endpoint: &Endpoint) -> Result<(), Error> {
    let mut buffer = vec![0; SIZES[SIZES.len() - 1]];
    loop {
        let status = endpoint.recv(Selector::tagged(PING).ignoring(STOP), &mut buffer)?;
        if status.label.tag == Some(STOP) {
            return Ok(());
        }
        endpoint.send(status.source, PING, &buffer[..status.len])?;
    }
}

fn measure(criterion: &mut Criterion, link: LinkKind, idle_peers: usize) -> Result<(), Error> {
    let settings = Settings::default().with_links(&[link]);
    let (client, server) = (Endpoint::with_settings(&settings)?, Endpoint::with_settings(&settings)?);
    let peer = client.insert(server.address())?;
    let idle = (0..idle_peers).map(|_| Endpoint::with_settings(&settings)).collect::<Result<Vec<_>, _>>()?;
    for (other, busy) in idle.iter().flat_map(|other| [(other, &client), (other, &server)]) {
        other.send_until(other.insert(busy.address())?, GREETING, &[], Completion::Delivered)?;
        busy.recv(GREETING, &mut [])?;
    }
    let echoing = thread::spawn(move || echo(&server));

    let mut group =
        criterion.benchmark_group(if idle.is_empty() { "round_trip" } else { "round_trip_among_idle_peers" });
    for &size in if idle.is_empty() { &SIZES[..] } else { &SIZES[..1] } {
        let mut buffer = vec![1; size];
        group.throughput(Throughput::Bytes(2 * size as u64));
        group.bench_function(BenchmarkId::new(link.to_string(), size), |bencher| {
            bencher.iter(|| {
                client.send(peer, PING, &buffer).expect("the ping leaves");
                client.recv(Selector::tagged(PING).from(peer), &mut buffer).expect("the echo arrives")
            });
        });
    }
    group.finish();
    client.send(peer, STOP, &[])?;
    echoing.join().expect("the echo does not panic")
}

fn main() -> Result<(), Error> {
    let mut criterion = Criterion::default().configure_from_args();
    for link in [LinkKind::Shm, LinkKind::Tcp] {
        measure(&mut criterion, link, 0)?;
        measure(&mut criterion, link, IDLE_PEERS)?;
    }
    criterion.final_summary();
    Ok(())
}
