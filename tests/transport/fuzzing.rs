//! A seeded sample of each fuzz target, so that none can rot. `scripts/fuzz` runs them in earnest.

#[path = "../../fuzz/src/lib.rs"]
mod targets;

use crate::harness::{isolate, payload};

fn sample(count: u64, longest: u64, run: impl Fn(&[u8])) {
    for seed in 0..count {
        eprintln!("seed {seed}");
        run(&payload(seed, (seed % longest) as usize));
    }
}

#[test]
fn ranks_that_are_lied_to_stay_sound() {
    isolate::run(concat!(module_path!(), "::ranks_that_are_lied_to_stay_sound"), || {
        sample(400, 400, targets::peers::run)
    });
}

#[test]
fn parsers_take_any_bytes() {
    // SAFETY: the test has its process to itself, and starts no thread.
    let run = |bytes: &[u8]| unsafe { targets::parsers::run(bytes) };
    isolate::run(concat!(module_path!(), "::parsers_take_any_bytes"), || sample(5000, 80, run));
}
