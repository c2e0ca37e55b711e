//! The cost of passing an event through the EVD ring.
#![allow(missing_docs, reason = "criterion's macros define undocumented public items")]

use std::hint::{black_box, spin_loop};
use std::thread;
use std::time::Instant;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dapl_core::evd::ring;

/// As large as a completion.
type Event = [u64; 4];

const BATCH: u64 = 64;

fn one_thread(criterion: &mut Criterion) {
    let (mut producer, consumer) = ring::<Event>(1024);
    let mut group = criterion.benchmark_group("evd");
    group.bench_function("empty dequeue", |bencher| bencher.iter(|| consumer.pop()));
    group.bench_function("post and dequeue", |bencher| {
        bencher.iter(|| (producer.push(black_box([1; 4])), consumer.pop()));
    });
    group.throughput(Throughput::Elements(BATCH));
    group.bench_function("batch of 64", |bencher| {
        bencher.iter(|| {
            (0..BATCH).for_each(|cookie| _ = black_box(producer.push([cookie; 4])));
            while black_box(consumer.pop()).is_some() {}
        });
    });
}

fn two_threads(criterion: &mut Criterion) {
    let (mut producer, consumer) = ring::<Event>(1024);
    let mut group = criterion.benchmark_group("evd");
    group.throughput(Throughput::Elements(1));
    group.bench_function("stream between threads", |bencher| {
        bencher.iter_custom(|events| {
            let start = Instant::now();
            thread::scope(|scope| {
                scope.spawn(|| {
                    for cookie in 0..events {
                        while producer.push([cookie; 4]).is_err() {
                            spin_loop();
                        }
                    }
                });
                for _ in 0..events {
                    while black_box(consumer.pop()).is_none() {
                        spin_loop();
                    }
                }
            });
            start.elapsed()
        });
    });
}

criterion_group!(benches, one_thread, two_threads);
criterion_main!(benches);
