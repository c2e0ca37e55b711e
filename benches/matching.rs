//! The time of a send to self and its receive, behind queues of other receives or messages.

use criterion::{BenchmarkId, Criterion};
use hawser_transport::{Endpoint, Error, Selector};

const DEPTHS: [u64; 5] = [0, 8, 64, 4096, 100_000];
/// The tag that passes through. The queues hold lower ones.
const TAG: u64 = 1 << 32;
/// MPIs always ignore a protocol bit or two.
const IGNORED: u64 = 1 << 63;

fn measure(criterion: &mut Criterion, depth: u64, any_source: bool) -> Result<(), Error> {
    let endpoint = Endpoint::open()?;
    let me = endpoint.insert(endpoint.address())?;
    let selector = |tag| {
        let selector = Selector::tagged(tag).ignoring(IGNORED);
        if any_source { selector } else { selector.from(me) }
    };
    let id = || BenchmarkId::new(if any_source { "any_source" } else { "exact" }, depth);

    let waiting: Vec<_> = (0..depth).map(|tag| endpoint.start_recv(selector(tag), Vec::new())).collect();
    criterion.benchmark_group("posted").bench_function(id(), |bencher| {
        bencher.iter(|| {
            let receive = endpoint.start_recv(selector(TAG), Vec::new());
            endpoint.send(me, TAG, &[]).expect("the send ends");
            receive.wait().0.expect("the receive ends")
        });
    });
    drop(waiting);

    (0..depth).try_for_each(|tag| endpoint.send(me, tag, &[]))?;
    criterion.benchmark_group("early").bench_function(id(), |bencher| {
        bencher.iter(|| {
            endpoint.send(me, TAG, &[]).expect("the send ends");
            endpoint.recv(selector(TAG), &mut []).expect("the receive ends")
        });
    });
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut criterion = Criterion::default().configure_from_args();
    for any_source in [false, true] {
        DEPTHS.into_iter().try_for_each(|depth| measure(&mut criterion, depth, any_source))?;
    }
    criterion.final_summary();
    Ok(())
}
