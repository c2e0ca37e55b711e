//! Requests as futures, and what happens to those that are dropped or forgotten.

use std::mem;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_lite::FutureExt;
use futures_lite::future::{block_on, zip};
use hawser_transport::{Claimed, Completion, Endpoint, LinkKind, MultiRecv, Request, Status};

use crate::harness::{LONG, SHORT, World, open, payload, peer};

test_on!([shm, tcp, verbs, sim]:
    a_dropped_send_keeps_its_buffer_until_it_ends,
    dropped_receives_take_no_message,
    abandoned_receives_write_only_their_own_memory,
);
test_on!([shm, tcp, verbs]: tasks_on_one_thread_play_ping_pong, only_the_latest_waker_is_woken, a_waker_may_own_the_endpoint);

const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Endpoint, Request<'_, Status>, Request<'_, (), Arc<[u8]>>, Claimed<'_>, MultiRecv<'_>)>();
};

fn a_dropped_send_keeps_its_buffer_until_it_ends(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let bytes: Arc<[u8]> = payload(0, LONG).into();
    drop(a.start_send(peer(a, b), 7, bytes.clone(), Completion::Buffered));
    world.round_trip(a, b);
    assert_eq!(Arc::strong_count(&bytes), 2);
    assert!(world.recv(b, 7, LONG).1 == *bytes);
    world.until(|| Arc::strong_count(&bytes) == 1);
}

fn dropped_receives_take_no_message(link: LinkKind) {
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    // So many that a cancel which walked the whole queue would not finish.
    drop((0..300_000).map(|_| b.start_recv(7, vec![])).collect::<Vec<_>>());
    drop(b.start_multi_recv(7, vec![0], 1));
    world.post(a, b, 7, &[1]);
    assert_eq!(world.recv(b, 7, 1).1, [1]);
}

fn abandoned_receives_write_only_their_own_memory(link: LinkKind) {
    // Small enough that the allocator would hand a freed buffer straight out again.
    const LEN: usize = 100_000;
    let world = World::<2>::new(link);
    let [a, b] = &world.endpoints;
    let sends = [(); 3].map(|()| a.start_send(peer(a, b), 7, vec![1; LEN], Completion::Matched));
    world.round_trip(a, b);
    drop(b.start_recv(7, vec![0; LEN]));
    mem::forget(b.start_recv(7, vec![0; LEN]));
    drop(b.start_multi_recv(7, vec![0; LEN], 1));
    let neighbours = [(); 3].map(|()| vec![2; LEN]);
    sends.into_iter().for_each(|send| world.wait(send).unwrap());
    world.round_trip(a, b);
    assert!(neighbours.iter().flatten().all(|&byte: &u8| byte == 2));
}

fn tasks_on_one_thread_play_ping_pong(link: LinkKind) {
    async fn play(me: &Endpoint, other: &Endpoint, serves: bool) {
        for (n, len) in (0..40).zip([SHORT, LONG].into_iter().cycle()) {
            if (n % 4 < 2) == serves {
                me.start_send(peer(me, other), 7, payload(n, len), Completion::Buffered).await.0.unwrap();
            } else {
                let (status, buffer) = me.start_recv(7, vec![0; len]).await;
                assert!(status.unwrap().len == len && buffer == payload(n, len));
            }
        }
    }
    let (a, b) = (open(link), open(link));
    block_on(zip(play(&a, &b, true), play(&b, &a, false)));
}

/// Reports being woken. Its channel closes once what it holds has been dropped.
struct Alarm<T>(T, mpsc::Sender<()>);

impl<T> Wake for Alarm<T> {
    fn wake(self: Arc<Self>) {
        self.1.send(()).unwrap();
    }
}

fn alarm(held: impl Send + Sync + 'static) -> (Waker, mpsc::Receiver<()>) {
    let (ring, rung) = mpsc::channel();
    (Arc::new(Alarm(held, ring)).into(), rung)
}

fn only_the_latest_waker_is_woken(link: LinkKind) {
    let (a, b) = (open(link), open(link));
    let mut receive = b.start_recv(7, vec![0]);
    let [(first, first_rung), (second, second_rung)] = [alarm(()), alarm(())];
    for waker in [&first, &second] {
        assert!(receive.poll(&mut Context::from_waker(waker)).is_pending());
    }
    a.send(peer(&a, &b), 7, &[1]).unwrap();
    second_rung.recv().unwrap();
    assert!(first_rung.try_recv().is_err());
    assert!(receive.poll(&mut Context::from_waker(Waker::noop())).is_ready());
}

/// An executor that shuts down can leave a task, and so its endpoint, to be dropped by the thread that wakes it.
fn a_waker_may_own_the_endpoint(link: LinkKind) {
    let (a, b) = (open(link), Arc::new(open(link)));
    let to_b = peer(&a, &b);
    let (waker, rung) = alarm(b.clone());
    let mut receive = b.start_recv(7, vec![0]);
    assert!(receive.poll(&mut Context::from_waker(&waker)).is_pending());
    mem::forget(receive);
    drop((waker, b));

    a.send(to_b, 7, &[1]).unwrap();
    rung.recv().unwrap();
    assert_eq!(rung.recv_timeout(Duration::from_secs(60)), Err(mpsc::RecvTimeoutError::Disconnected));
    assert!(a.send_until(to_b, 7, &[2], Completion::Delivered).is_err());
}
