//! Run with `RUSTFLAGS="--cfg loom" cargo test -p dapl-core --lib loom`.

use loom::thread::{self, JoinHandle};

use super::{Consumer, ring};

fn model(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(scenario);
}

fn take(consumer: &Consumer<u8>, attempts: usize) -> JoinHandle<Vec<u8>> {
    let consumer = consumer.clone();
    thread::spawn(move || (0..attempts).filter_map(|_| consumer.pop()).collect())
}

/// Checks that each thread saw its items in order, and that with those still queued they are exactly `pushed`.
fn assert_delivered<const N: usize>(threads: [JoinHandle<Vec<u8>>; N], rest: &Consumer<u8>, pushed: &[u8]) {
    let taken = threads.map(|thread| thread.join().unwrap());
    assert!(taken.iter().all(|items| items.is_sorted()));
    let mut all = taken.concat();
    all.sort_unstable();
    all.extend(std::iter::from_fn(|| rest.pop()));
    assert_eq!(all, pushed);
}

#[test]
fn an_item_is_whole_when_it_is_seen() {
    model(|| {
        let (mut producer, consumer) = ring(2);
        let thread = take(&consumer, 2);
        producer.push(1).unwrap();
        producer.push(2).unwrap();
        assert_delivered([thread], &consumer, &[1, 2]);
    });
}

#[test]
fn a_slot_is_reused_only_after_it_was_emptied() {
    model(|| {
        let (mut producer, consumer) = ring(1);
        let thread = take(&consumer, 3);
        let pushed: Vec<u8> = (0..4).filter(|&item| producer.push(item).is_ok()).collect();
        assert_delivered([thread], &consumer, &pushed);
    });
}

#[test]
fn racing_consumers_take_each_item_once() {
    model(|| {
        let (mut producer, consumer) = ring(2);
        producer.push(1).unwrap();
        let threads = [take(&consumer, 2), take(&consumer, 1)];
        producer.push(2).unwrap();
        assert_delivered(threads, &consumer, &[1, 2]);
    });
}

#[test]
fn a_stalled_consumer_neither_fills_the_ring_nor_loses_its_item() {
    model(|| {
        let (mut producer, consumer) = ring(1);
        producer.push(0).unwrap();
        let thread = take(&consumer, 1);
        let mut taken = Vec::new();
        for item in 1..4 {
            taken.extend(consumer.pop());
            producer.push(item).unwrap();
        }
        taken.extend(thread.join().unwrap());
        taken.extend(consumer.pop());
        taken.sort_unstable();
        assert_eq!(taken, [0, 1, 2, 3]);
    });
}

#[test]
fn growing_keeps_items_in_order() {
    model(|| {
        let (mut producer, consumer) = ring(1);
        producer.push(1).unwrap();
        let threads = [take(&consumer, 2), take(&consumer, 1)];
        producer.resize(3).unwrap();
        producer.push(2).unwrap();
        producer.push(3).unwrap();
        assert_delivered(threads, &consumer, &[1, 2, 3]);
    });
}

/// The consumer claims an item of the old block, so only `newest` orders its look at the new one.
#[test]
fn a_new_block_is_whole_when_it_is_seen() {
    model(|| {
        let (mut producer, consumer) = ring(1);
        producer.push(1).unwrap();
        let grower = thread::spawn(move || producer.resize(3).unwrap());
        assert_delivered([take(&consumer, 1)], &consumer, &[1]);
        grower.join().unwrap();
    });
}

#[test]
fn the_length_never_exceeds_the_capacity() {
    model(|| {
        let (mut producer, consumer) = ring(1);
        let observer = consumer.clone();
        let thread = thread::spawn(move || assert!(observer.len() <= 1));
        for item in 0..3 {
            producer.push(item).unwrap();
            assert_eq!(consumer.pop(), Some(item));
        }
        thread.join().unwrap();
    });
}
