use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::ring;

#[test]
fn behaves_as_a_bounded_queue_through_resizes() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut capacity = random.usize(1..5);
        let (mut producer, consumer) = ring(capacity);
        let mut model = VecDeque::new();
        for item in 0..2000 {
            match random.u8(..20) {
                0 => {
                    let wanted = random.usize(..item / 20 + 2);
                    let expected = if wanted < model.len() { Err(model.len()) } else { Ok(()) };
                    assert_eq!(producer.resize(wanted), expected, "seed {seed}");
                    capacity = expected.map_or(capacity, |()| wanted);
                }
                1..=8 => assert_eq!(consumer.pop(), model.pop_front(), "seed {seed}"),
                _ if model.len() == capacity => assert_eq!(producer.push(item), Err(item), "seed {seed}"),
                _ => {
                    assert_eq!(producer.push(item), Ok(()), "seed {seed}");
                    model.push_back(item);
                }
            }
            assert_eq!((consumer.len(), consumer.capacity()), (model.len(), capacity), "seed {seed}");
        }
    }
}

#[test]
fn drops_the_items_left_in_every_block() {
    let item = Arc::new(());
    let (mut producer, consumer) = ring(1);
    for capacity in 1..10 {
        producer.resize(capacity).unwrap();
        producer.push(Arc::clone(&item)).unwrap();
    }
    drop(consumer.pop());
    assert_eq!(Arc::strong_count(&item), 9);
    drop((producer, consumer));
    assert_eq!(Arc::strong_count(&item), 1);
}

#[test]
fn threads_take_each_item_once_and_in_order() {
    const ITEMS: u32 = 50_000;
    let deadline = Instant::now() + Duration::from_secs(60);
    let pause = || {
        assert!(Instant::now() < deadline, "the ring is stuck");
        thread::yield_now();
    };
    let (mut producer, consumer) = ring(256);
    let finished = AtomicBool::new(false);
    let consume = || {
        let mut taken = Vec::new();
        while !(finished.load(Ordering::Acquire) && consumer.is_empty()) {
            consumer.pop().map_or_else(pause, |item| taken.push(item));
        }
        assert!(taken.is_sorted());
        taken
    };
    let mut taken = thread::scope(|scope| {
        let consumers = [(); 3].map(|()| scope.spawn(consume));
        for item in 0..ITEMS {
            while producer.push(item).is_err() {
                pause();
            }
            if item % 5000 == 0 {
                producer.resize(producer.capacity() * 3 / 2).unwrap();
            }
        }
        finished.store(true, Ordering::Release);
        consumers.map(|consumer| consumer.join().unwrap()).concat()
    });
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..ITEMS));
}
