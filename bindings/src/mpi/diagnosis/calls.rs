//! The calls that `libhawser-mpi.so` numbers, and hearing when they begin and end.
//!
//! That takes some nanoseconds. So it is done only for calls that may block in the host, or if there is to be a report.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::OnceLock;

use hawser_diagnosis::WaitKind;

use super::Caller;
use crate::mpi::interface::{CALL_BITS, Observer};
use crate::mpi::job::Job;
use crate::mpi::{collective, constructor, host, progress};

/// One more than the highest number. No call has number 0.
pub const COUNT: usize = 1 << CALL_BITS;

/// Collective calls on windows that are made at the host too.
const WINDOW_CONSTRUCTORS: &str = "Win_create Win_create_dynamic Win_allocate Win_free";
/// How the names of the frequent calls that never block begin.
const IMMEDIATE: [&str; 7] = ["I", "Test", "Start", "Put", "Get", "Accumulate", "Request"];

#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// How it blocks in the host among ranks of this job, if it always does.
    pub in_host: Option<WaitKind>,
    pub is_immediate: bool,
}

static TRAITS: OnceLock<Box<[Traits; COUNT]>> = OnceLock::new();

/// Such as `MPI_Send`, also for its form with large counts.
pub fn name(number: usize) -> Option<&'static str> {
    let symbol = (host::PRELOAD.get()?.name_of)(number);
    // SAFETY: it is a C string of the preloaded library's, which is never unloaded.
    let symbol = (!symbol.is_null()).then(|| unsafe { CStr::from_ptr(symbol) })?.to_str().ok()?;
    Some(symbol.strip_suffix("_c").unwrap_or(symbol))
}

/// The numbers in a word of recent calls, newest first.
pub fn numbers(recent: u64) -> impl Iterator<Item = usize> {
    let number = move |age| (recent >> (age * CALL_BITS)) as usize % COUNT;
    (0..u64::BITS / CALL_BITS).map(number).filter(|&number| number != 0)
}

#[inline]
pub fn traits(number: usize) -> Traits {
    TRAITS.get().map(|traits| traits[number % COUNT]).unwrap_or_default()
}

pub(super) fn observe(job: &Job) {
    let constructors = constructor::entries().into_iter().map(|(name, _)| name);
    let constructors: BTreeSet<_> = constructors.chain(WINDOW_CONSTRUCTORS.split_whitespace()).collect();
    let mut others: BTreeSet<_> = progress::calls_left_to_host().collect();
    if !job.carries_collectives {
        others.extend(collective::NAMES.iter().step_by(3));
    }
    let traits = TRAITS.get_or_init(|| {
        Box::new(std::array::from_fn(|number| {
            let stem = name(number).and_then(|name| name.strip_prefix("MPI_")).unwrap_or_default();
            let in_host = constructors.contains(stem).then_some(WaitKind::MpiConstructor);
            let in_host = in_host.or(others.contains(stem).then_some(WaitKind::Mpi));
            Traits { in_host, is_immediate: in_host.is_none() && IMMEDIATE.iter().any(|start| stem.starts_with(start)) }
        }))
    });
    let Some(preload) = host::PRELOAD.get() else { return };
    for number in (0..COUNT).filter(|&number| job.report.is_some() || traits[number].in_host.is_some()) {
        (preload.observe)(number, Observer { enter, leave });
    }
}

extern "C" fn enter(number: usize) {
    let caller = Caller::current();
    if traits(number).in_host.is_some() {
        caller.enter_host(number);
    }
    if let Some(tally) = &caller.tally {
        tally.enter(number);
    }
}

extern "C" fn leave(number: usize) {
    let caller = Caller::current();
    if let Some(tally) = &caller.tally {
        tally.leave(number);
    }
    if traits(number).in_host.is_some() {
        caller.leave_host();
    }
}
