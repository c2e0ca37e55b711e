//! The time of a send to self and its receive, behind queues of other receives or messages, and of a cancel.

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput};
use hawser_transport::{Endpoint, Error, Request, Selector, Status};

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

/// Cancels receives of one tag, newest first. The rate should not fall as their count grows.
fn measure_cancel(criterion: &mut Criterion) -> Result<(), Error> {
    let endpoint = Endpoint::open()?;
    let mut group = criterion.benchmark_group("cancel_in_reverse");
    for count in [3000, 30_000] {
        let post = || (0..count).map(|_| endpoint.start_recv(TAG, Vec::new())).collect::<Vec<_>>();
        group.sample_size(10).throughput(Throughput::Elements(count));
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            let cancel = |receives: &mut Vec<Request<'_, Status>>| assert!(receives.iter().rev().all(Request::cancel));
            bencher.iter_batched_ref(post, cancel, BatchSize::PerIteration);
        });
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut criterion = Criterion::default().configure_from_args();
    for any_source in [false, true] {
        DEPTHS.into_iter().try_for_each(|depth| measure(&mut criterion, depth, any_source))?;
    }
    measure_cancel(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}
