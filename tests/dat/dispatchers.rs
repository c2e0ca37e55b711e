//! Dequeue, wait, resize and overflow.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use dapl_core::ConnectionEvent::NonPeerRejected;
use dapl_core::Error::{InvalidParameter, InvalidState};
use dapl_core::{Close, Evd, Event};

use crate::harness::{PATIENCE, Side, World};

on_every_link!(a_request_that_finds_the_evd_full_is_refused_as_non_peer);
on_real_links!(
    a_wait_ends_when_the_threshold_is_reached,
    a_waiter_owns_the_evd,
    a_waiter_is_woken_by_another_threads_call,
    threads_dequeue_each_event_once,
);
on_links!([shm]:
    a_wait_that_times_out_removes_nothing,
    capacities_and_thresholds_are_checked,
    resizing_keeps_events,
    a_run_of_lost_events_is_reported_once,
    an_async_evd_that_overflows_becomes_unusable,
);

/// An endpoint on which every receive completes at once.
fn disconnected(world: &World) -> Side<'_> {
    let (side, _peer) = world.pair();
    side.ep.disconnect(Close::Abrupt).unwrap();
    side.connection_event();
    side
}

fn raise(side: &Side<'_>, cookies: Range<u64>) {
    cookies.for_each(|cookie| side.ep.post_receive(&[], cookie).unwrap());
}

fn cookie(event: Event) -> u64 {
    let Event::Completion(completion) = event else { panic!("{event:?} is not a completion") };
    completion.cookie
}

fn drain(evd: &Evd) -> Vec<u64> {
    std::iter::from_fn(|| evd.dequeue().unwrap()).map(cookie).collect()
}

fn until_waited_on(world: &World, evd: &Evd) {
    world.until(|| evd.dequeue().err());
}

fn a_wait_ends_when_the_threshold_is_reached(world: &World) {
    let (a, b) = world.pair();
    raise(&b, 0..3);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| b.evd.wait(3, None).unwrap());
        until_waited_on(world, &b.evd);
        for _ in 0..3 {
            assert!(!waiter.is_finished());
            a.send(b"", 0);
            a.completion();
        }
        let waited = waiter.join().unwrap();
        assert_eq!((waited.event.map(cookie), waited.nmore), (Some(0), 2));
    });
    assert_eq!(drain(&b.evd), [1, 2]);
}

fn a_wait_that_times_out_removes_nothing(world: &World) {
    let side = disconnected(world);
    raise(&side, 0..2);
    for timeout in [Duration::ZERO, Duration::from_millis(30)] {
        let start = Instant::now();
        let waited = side.evd.wait(3, Some(timeout)).unwrap();
        assert_eq!((waited.event.map(cookie), waited.nmore), (None, 2));
        assert!(start.elapsed() >= timeout);
    }
    raise(&side, 2..3);
    assert_eq!(side.evd.wait(3, Some(Duration::ZERO)).unwrap().event.map(cookie), Some(0));
}

fn a_waiter_owns_the_evd(world: &World) {
    let side = disconnected(world);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| side.evd.wait(2, Some(Duration::MAX)).unwrap());
        until_waited_on(world, &side.evd);
        raise(&side, 0..1);
        assert_is!(side.evd.dequeue(), Err(InvalidState(_)));
        assert_is!(side.evd.clone().wait(1, Some(Duration::ZERO)), Err(InvalidState(_)));
        assert_is!(side.evd.resize(10), Err(InvalidState(_)));
        raise(&side, 1..2);
        assert_eq!(waiter.join().unwrap().event.map(cookie), Some(0));
    });
    assert_eq!(drain(&side.evd), [1]);
}

fn a_waiter_is_woken_by_another_threads_call(world: &World) {
    let (a, b) = world.pair();
    a.send(b"", 0);
    a.completion();
    let calls: [&dyn Fn(); 4] =
        [&|| raise(&b, 0..1), &|| b.ep.disconnect(Close::Abrupt).unwrap(), &|| raise(&b, 0..1), &|| b.send(b"", 0)];
    for call in calls {
        thread::scope(|scope| {
            let waiter = scope.spawn(|| b.evd.wait(1, None).unwrap());
            until_waited_on(world, &b.evd);
            // Long enough, as a rule, for the waiter to stop polling. The test holds either way.
            assert_is!(a.requests.wait(1, Some(Duration::from_millis(20))).unwrap().event, None);
            call();
            assert_is!(waiter.join().unwrap().event, Some(_));
        });
    }
}

fn threads_dequeue_each_event_once(world: &World) {
    const EVENTS: u64 = 1500;
    let (a, b) = world.pair();
    raise(&b, 0..EVENTS);
    let (left, deadline) = (AtomicUsize::new(EVENTS as usize), Instant::now() + PATIENCE);
    let consume = || {
        let mut taken = Vec::new();
        while left.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            taken.extend(b.evd.dequeue().unwrap().map(cookie).inspect(|_| _ = left.fetch_sub(1, Ordering::Relaxed)));
        }
        assert!(taken.is_sorted());
        taken
    };
    let mut taken = thread::scope(|scope| {
        let consumers = [(); 3].map(|()| scope.spawn(consume));
        (0..EVENTS).for_each(|cookie| a.ep.post_send(&[], cookie).unwrap());
        consumers.map(|consumer| consumer.join().unwrap()).concat()
    });
    taken.sort_unstable();
    assert!(taken.into_iter().eq(0..EVENTS));
}

fn capacities_and_thresholds_are_checked(world: &World) {
    let ia = world.open();
    let evd = Evd::new(&ia, 3).unwrap();
    for capacity in [0, Evd::MAX_CAPACITY + 1, usize::MAX] {
        assert_is!(Evd::new(&ia, capacity), Err(InvalidParameter(_)));
        assert_is!(evd.resize(capacity), Err(InvalidParameter(_)));
    }
    for threshold in [0, 4] {
        assert_is!(evd.wait(threshold, None), Err(InvalidParameter(why)) if why.contains("from 1 to 3"));
    }
    assert_is!(evd.dequeue(), Ok(None));
}

fn resizing_keeps_events(world: &World) {
    let side = disconnected(world);
    raise(&side, 0..3);
    assert_is!(side.evd.resize(2), Err(InvalidState(_)));
    side.evd.resize(3).unwrap();
    assert_eq!(side.evd.capacity(), 3);
    side.evd.resize(5000).unwrap();
    raise(&side, 3..5000);
    assert!(drain(&side.evd).into_iter().eq(0..5000));
    assert_is!(side.ia.async_evd().dequeue(), Ok(None));
}

fn a_run_of_lost_events_is_reported_once(world: &World) {
    let side = disconnected(world);
    side.evd.resize(2).unwrap();
    for _ in 0..2 {
        raise(&side, 0..5);
        assert_eq!(drain(&side.evd), [0, 1]);
        assert_is!(side.ia.async_evd().dequeue(), Ok(Some(Event::Overflow { evd })) if evd == side.evd.id());
        assert_is!(side.ia.async_evd().dequeue(), Ok(None));
    }
}

fn an_async_evd_that_overflows_becomes_unusable(world: &World) {
    let side = disconnected(world);
    let async_evd = side.ia.async_evd();
    let overflow = || {
        raise(&side, 0..2);
        assert_eq!(drain(&side.evd), [0]);
    };
    side.evd.resize(1).unwrap();
    async_evd.resize(1).unwrap();
    overflow();
    overflow();
    assert_is!(async_evd.dequeue(), Ok(Some(Event::Overflow { .. })));
    overflow();
    assert_is!(async_evd.dequeue(), Err(InvalidState(_)));
    assert_is!(async_evd.wait(1, None), Err(InvalidState(_)));
}

fn a_request_that_finds_the_evd_full_is_refused_as_non_peer(world: &World) {
    let (first, b) = (world.node().side(), world.node().side());
    let second = first.side();
    let psp = b.listen();
    first.dial(&psp, &[]);
    world.until_queued(&b.requests, 1);
    b.requests.resize(1).unwrap();
    second.dial(&psp, &[]);
    assert_is!(second.connection_event(), NonPeerRejected(_));
    assert_is!(world.next(b.ia.async_evd()), Event::Overflow { evd } if evd == b.requests.id());
    first.accepted_by(&b, &b.request());
}
