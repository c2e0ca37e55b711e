//! The calls that `libhawser-mpi.so` numbers, and hearing when they begin and end.
//!
//! That takes some nanoseconds. So it is done only for calls that may block in the host, or if there is to be a report.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use hawser_diagnosis::WaitKind;

use super::Caller;
use crate::mpi::abi::SUCCESS;
use crate::mpi::interface::{CALL_BITS, Observer};
use crate::mpi::job::Job;
use crate::mpi::{collective, constructor, host, progress};

/// One more than the highest number. No call has number 0.
pub const COUNT: usize = 1 << CALL_BITS;

/// Collective calls on windows that are made at the host too.
const WINDOW_CONSTRUCTORS: &str = "Win_create Win_create_dynamic Win_allocate Win_allocate_shared Win_free";
/// The calls that begin with a message to send: its buffer, count, datatype and destination.
const SENDS: &str = "Send Bsend Rsend Ssend Isend Ibsend Irsend Issend \
    Sendrecv Sendrecv_replace Isendrecv Isendrecv_replace";

#[derive(Clone, Copy, Default)]
pub struct Traits {
    /// How it blocks in the host, if it always does.
    pub in_host: Option<WaitKind>,
    pub sends: bool,
    pub has_wide_counts: bool,
}

static TRAITS: OnceLock<Box<[Traits; COUNT]>> = OnceLock::new();

fn symbol(number: usize) -> Option<&'static str> {
    let name = (host::PRELOAD.get()?.name_of)(number);
    // SAFETY: it is a C string of the preloaded library's, which is never unloaded.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?.to_str().ok()
}

/// Such as `MPI_Send`, also for its form with large counts.
pub fn name(number: usize) -> Option<&'static str> {
    symbol(number).map(|symbol| symbol.strip_suffix("_c").unwrap_or(symbol))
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
    let sends: BTreeSet<_> = SENDS.split_whitespace().collect();
    let traits = TRAITS.get_or_init(|| {
        Box::new(std::array::from_fn(|number| {
            let stem = name(number).and_then(|name| name.strip_prefix("MPI_")).unwrap_or_default();
            let in_host = constructors.contains(stem).then_some(WaitKind::MpiConstructor);
            Traits {
                in_host: in_host.or(others.contains(stem).then_some(WaitKind::Mpi)),
                sends: sends.contains(stem),
                has_wide_counts: symbol(number) != name(number),
            }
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

/// # Safety
///
/// `arguments` are those of the call with this number.
unsafe extern "C" fn leave(number: usize, arguments: *const usize, result: usize) {
    let (caller, traits) = (Caller::current(), traits(number));
    if let Some(tally) = &caller.tally {
        tally.leave(number);
        if traits.sends && result as c_int == SUCCESS {
            // SAFETY: each of these calls has more than four arguments.
            tally.count_send(unsafe { arguments.cast::<[usize; 4]>().read() }, traits.has_wide_counts);
        }
    }
    if traits.in_host.is_some() {
        caller.leave_host();
    }
}
