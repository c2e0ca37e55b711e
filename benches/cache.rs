//! The cost of finding a registration among 10,000, and of a whole hit.
#![allow(missing_docs, reason = "criterion's macros define undocumented public items")]

use std::hint::black_box;
use std::ops::Range;

use criterion::{Criterion, criterion_group, criterion_main};
use dapl_core::Error;
use dapl_core::cache::{Cache, Registrar};

const ENTRIES: usize = 10_000;

/// A hit never reaches the device, so none is needed.
struct NoDevice;

impl Registrar for NoDevice {
    type Region = ();

    fn max_regions(&self) -> usize {
        usize::MAX
    }

    fn register(&mut self, _: Range<usize>) -> Result<(), Error> {
        Ok(())
    }
}

fn use_once(cache: &mut Cache<NoDevice>, buffer: &Range<usize>) {
    let lease = cache.acquire(buffer.clone()).expect("nothing refuses it");
    cache.release(black_box(lease));
}

fn ten_thousand_entries(criterion: &mut Criterion) {
    let (page, mut random) = (rustix::param::page_size(), fastrand::Rng::with_seed(1));
    let stride = 16 * page;
    let memory = Vec::<u8>::with_capacity(ENTRIES * stride);
    // Evenly spaced buffers would flatter a hash.
    let starts = (0..ENTRIES).map(|index| memory.as_ptr().addr() + index * stride + random.usize(..15) * page);
    let mut buffers: Vec<_> = starts.map(|start| start..start + 64).collect();
    random.shuffle(&mut buffers);
    let mut cache = Cache::new(NoDevice);
    buffers.iter().for_each(|buffer| use_once(&mut cache, buffer));
    assert!(buffers.iter().all(|buffer| cache.covers(buffer)), "this needs userfaultfd and `ulimit -l 131072`");

    let mut in_turn = buffers.iter().cycle();
    let mut group = criterion.benchmark_group("cache");
    group.bench_function("lookup, one buffer", |bencher| bencher.iter(|| cache.covers(black_box(&buffers[0]))));
    group.bench_function("lookup, random buffers", |bencher| {
        bencher.iter(|| in_turn.next().map(|buffer| cache.covers(buffer)));
    });
    group.bench_function("hit, one buffer", |bencher| bencher.iter(|| use_once(&mut cache, black_box(&buffers[0]))));
    group.bench_function("hit, random buffers", |bencher| {
        bencher.iter(|| in_turn.next().map(|buffer| use_once(&mut cache, buffer)));
    });
}

criterion_group!(benches, ten_thousand_entries);
criterion_main!(benches);
