//! A seeded sample of each fuzz target, so that none can rot. `scripts/fuzz` runs them in earnest.

#[path = "../../fuzz/src/lib.rs"]
mod targets;

use std::sync::atomic::Ordering::Relaxed;

use hawser_transport::raw::Domain;
use hawser_transport::{Completion, FailureKind, Label, LinkKind};
use targets::ledger::Ledger;

use crate::harness::{isolate, payload, settings};

test_on!([shm]: a_first_part_that_leaves_a_short_body_unfinished_breaks_the_connection);

fn sample(count: u64, longest: u64, run: impl Fn(&[u8])) {
    for seed in 0..count {
        eprintln!("seed {seed}");
        run(&payload(seed, (seed % longest) as usize));
    }
}

#[test]
fn ranks_that_are_lied_to_stay_sound() {
    isolate(|| sample(400, 400, targets::peers::run));
}

#[test]
fn parsers_take_any_bytes() {
    // SAFETY: the test has its process to itself, and starts no thread.
    let run = |bytes: &[u8]| unsafe { targets::parsers::run(bytes) };
    isolate(|| sample(5000, 80, run));
}

fn a_first_part_that_leaves_a_short_body_unfinished_breaks_the_connection(link: LinkKind) {
    let [a, b] = [(); 2].map(|()| Domain::unattended(&settings().with_links(&[link]), Ledger::default()).unwrap());
    let address = b.with(|access| access.open_endpoint().and_then(|at| access.address(at))).unwrap();
    let to = a.with(|access| access.open_endpoint().and_then(|at| access.insert(at, &address))).unwrap();
    // The first message waits for the connection, and so is in no ring to be tampered with.
    for is_honest in [true, false] {
        let send = a.with(|access| {
            let (context, body) = access.sink().lend(100);
            access.send(to, Label::untagged(), body, Completion::Delivered, context).unwrap();
            // The sixth word of a cell is the length of its part.
            access.adapter().tamper_with_rings(|words| words[5].store(1, Relaxed));
            context
        });
        let turn = |_| {
            b.progress();
            a.poll(|access| access.sink().outcome(send))
        };
        assert_eq!((0..10_000).find_map(turn), Some(is_honest));
    }
    assert_eq!(a.with(|access| access.peer_info(to)).unwrap().failure.unwrap().kind, FailureKind::Broken);
}
