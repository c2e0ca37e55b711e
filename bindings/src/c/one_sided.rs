//! Puts, gets and atomics.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use hawser_transport::raw::{Atomic, Buffer};
use hawser_transport::{AtomicOp, Error, Peer, Place, limits};
use zerocopy::TryFromBytes;

use self::hawser_atomic_op::*;
use super::argument::{self, deadline, inputs, output, require, variant};
use super::datatype::{self, hawser_datatype};
use super::endpoint::{Access, enter, hawser_endpoint};
use super::events::{Context, HAWSER_SILENT};
use super::peers::{hawser_peer, one_or_any};
use super::result::{Result, boundary, code, hawser_result};

/// The most bytes that one atomic operation can change.
pub const HAWSER_MAX_ATOMIC: usize = 16384;
const _: () = assert!(HAWSER_MAX_ATOMIC == limits::MAX_ATOMIC);

/// A place in a peer's region.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct hawser_place {
    /// The region's key.
    pub key: u64,
    /// An offset in the region, or an address if it was opened with `HAWSER_REGION_VIRTUAL`.
    pub address: u64,
}

/// One run of a vector's bytes. It has the layout of `struct iovec`.
#[repr(C)]
pub struct hawser_run {
    /// Its first byte.
    pub start: *mut c_void,
    /// How many bytes.
    pub length: usize,
}

/// What an atomic operation does to each element.
#[repr(C)]
#[derive(TryFromBytes)]
pub enum hawser_atomic_op {
    HAWSER_ATOMIC_MIN,
    HAWSER_ATOMIC_MAX,
    HAWSER_ATOMIC_SUM,
    HAWSER_ATOMIC_PROD,
    HAWSER_ATOMIC_LOGICAL_OR,
    HAWSER_ATOMIC_LOGICAL_AND,
    HAWSER_ATOMIC_BIT_OR,
    HAWSER_ATOMIC_BIT_AND,
    HAWSER_ATOMIC_LOGICAL_XOR,
    HAWSER_ATOMIC_BIT_XOR,
    /// Changes nothing, and takes no operand.
    HAWSER_ATOMIC_READ,
    /// Stores the operand.
    HAWSER_ATOMIC_WRITE,
    /// Stores the operand if `compare == element`. The next five are alike, with `compare` on the left.
    HAWSER_ATOMIC_SWAP_IF_EQ,
    HAWSER_ATOMIC_SWAP_IF_NE,
    HAWSER_ATOMIC_SWAP_IF_LE,
    HAWSER_ATOMIC_SWAP_IF_LT,
    HAWSER_ATOMIC_SWAP_IF_GE,
    HAWSER_ATOMIC_SWAP_IF_GT,
    /// Stores those bits of the operand that are set in `compare`.
    HAWSER_ATOMIC_MASKED_SWAP,
}

impl From<hawser_atomic_op> for AtomicOp {
    #[inline(always)]
    fn from(op: hawser_atomic_op) -> Self {
        match op {
            HAWSER_ATOMIC_MIN => Self::Min,
            HAWSER_ATOMIC_MAX => Self::Max,
            HAWSER_ATOMIC_SUM => Self::Sum,
            HAWSER_ATOMIC_PROD => Self::Prod,
            HAWSER_ATOMIC_LOGICAL_OR => Self::LogicalOr,
            HAWSER_ATOMIC_LOGICAL_AND => Self::LogicalAnd,
            HAWSER_ATOMIC_BIT_OR => Self::BitOr,
            HAWSER_ATOMIC_BIT_AND => Self::BitAnd,
            HAWSER_ATOMIC_LOGICAL_XOR => Self::LogicalXor,
            HAWSER_ATOMIC_BIT_XOR => Self::BitXor,
            HAWSER_ATOMIC_READ => Self::Read,
            HAWSER_ATOMIC_WRITE => Self::Write,
            HAWSER_ATOMIC_SWAP_IF_EQ => Self::SwapIfEq,
            HAWSER_ATOMIC_SWAP_IF_NE => Self::SwapIfNe,
            HAWSER_ATOMIC_SWAP_IF_LE => Self::SwapIfLe,
            HAWSER_ATOMIC_SWAP_IF_LT => Self::SwapIfLt,
            HAWSER_ATOMIC_SWAP_IF_GE => Self::SwapIfGe,
            HAWSER_ATOMIC_SWAP_IF_GT => Self::SwapIfGt,
            HAWSER_ATOMIC_MASKED_SWAP => Self::MaskedSwap,
        }
    }
}

/// # Safety
///
/// `endpoint` is null or open.
#[inline(always)]
unsafe fn post(
    endpoint: *mut hawser_endpoint,
    (peer, hawser_place { key, address }): (hawser_peer, hawser_place),
    operation: impl FnOnce(&mut Access<'_>, Peer, Place) -> Result,
) -> hawser_result {
    // SAFETY: this function requires an endpoint that is null or open.
    code(unsafe { enter(endpoint) }.and_then(|endpoint| {
        endpoint.domain.with(
            #[inline(always)]
            |access| operation(access, Peer::from_bits(peer), Place { key, address }),
        )
    }))
}

/// # Safety
///
/// `runs` is null or has `count` elements, and each meets the contract of [`Buffer::new`].
unsafe fn vector(runs: *const hawser_run, count: usize) -> Result<Buffer> {
    // SAFETY: the array has `count` runs, and each is lent. None is null unless it is empty.
    unsafe {
        let runs = inputs(runs, count)?;
        runs.iter().try_for_each(|run| argument::buffer(run.start, run.length).map(drop))?;
        Ok(Buffer::vector(runs.iter().map(|run| (run.start.cast(), run.length))))
    }
}

/// Starts to write `length` bytes to a peer's region.
///
/// Like every one-sided operation, it ends with a `HAWSER_EVENT_DONE` once it has taken effect at its target or been
/// refused there, unless `context` is `HAWSER_SILENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_put(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    buffer: *const c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the put ends.
    unsafe {
        post(endpoint, (peer, place), |access, to, at| {
            access.put(to, at, argument::buffer(buffer, length)?, None, Context::new(context))
        })
    }
}

/// As `hawser_put`, and then gives the target a `HAWSER_EVENT_NOTIFIED` with `tag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_put_notify(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the put ends.
    unsafe {
        post(endpoint, (peer, place), |access, to, at| {
            access.put(to, at, argument::buffer(buffer, length)?, Some(tag), Context::new(context))
        })
    }
}

/// A silent put of a copy of up to `HAWSER_MAX_INJECT` bytes. It may give `HAWSER_TRY_AGAIN`, as `hawser_inject` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_put_inject(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    buffer: *const c_void,
    length: usize,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and `length` readable bytes, which are copied before this returns.
    unsafe {
        post(endpoint, (peer, place), |access, to, at| {
            access.put_copy(to, at, &argument::buffer(buffer, length)?, None, Context::new(HAWSER_SILENT))
        })
    }
}

/// As `hawser_put`, from `count` runs in turn. The array itself is free at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_putv(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    runs: *const hawser_run,
    count: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and `count` runs, and lends their bytes until the put ends.
    unsafe {
        post(endpoint, (peer, place), |access, to, at| {
            access.put(to, at, vector(runs, count)?, None, Context::new(context))
        })
    }
}

/// Starts to read `length` bytes from a peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_get(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    buffer: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint, and lends the buffer until the get ends.
    unsafe {
        post(endpoint, (peer, place), |access, from, at| {
            access.get(from, at, argument::buffer(buffer, length)?, Context::new(context))
        })
    }
}

/// As `hawser_get`, into `count` runs in turn. The array itself is free at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_getv(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    runs: *const hawser_run,
    count: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and `count` runs, and lends their bytes until the get ends.
    unsafe {
        post(endpoint, (peer, place), |access, from, at| {
            access.get(from, at, vector(runs, count)?, Context::new(context))
        })
    }
}

/// Starts to change `length` bytes of a peer's region, up to `HAWSER_MAX_ATOMIC`, each element atomically.
///
/// `operand` and `compare` are read if `op` needs them, and are free at once, so this may give `HAWSER_TRY_AGAIN`.
/// `result` takes the earlier values, unless it is null. Each is `length` bytes long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_atomic(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    place: hawser_place,
    op: MaybeUninit<hawser_atomic_op>,
    datatype: MaybeUninit<hawser_datatype>,
    operand: *const c_void,
    compare: *const c_void,
    result: *mut c_void,
    length: usize,
    context: *mut c_void,
) -> hawser_result {
    // SAFETY: hawser.h requires an open endpoint and readable operands, which are copied now, and lends `result` until
    // the operation ends. Both enums were passed by C, so they are initialised.
    unsafe {
        post(endpoint, (peer, place), |access, to, at| {
            let op: AtomicOp = variant(op, "that is no hawser_atomic_op")?.into();
            require(op != AtomicOp::Read || !result.is_null(), "an atomic read needs a result")?;
            let operand = &argument::buffer(operand, if op == AtomicOp::Read { 0 } else { length })?;
            let compare = &argument::buffer(compare, if op.compares() { length } else { 0 })?;
            let result = (!result.is_null()).then(|| argument::buffer(result, length)).transpose()?;
            let atomic = Atomic { op, datatype: datatype::datatype(datatype)?, operand, compare };
            access.atomic(to, at, atomic, result, Context::new(context))
        })
    }
}

/// Waits until whatever goes to `peer` next, message or not, is sure to take effect after all that was posted to it.
///
/// Behind puts and atomics alone there is seldom a wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_fence(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    timeout_ms: c_int,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint. The peer is checked.
        let endpoint = unsafe { enter(endpoint) }?;
        let fenced = endpoint.domain.wait(deadline(timeout_ms), |access| {
            Some(access.fence(Peer::from_bits(peer))).filter(|result| !matches!(result, Err(Error::TryAgain)))
        });
        fenced.unwrap_or(Err(Error::TimedOut))
    })
}

/// Waits until every one-sided operation to `peer`, or to all with `HAWSER_ANY_PEER`, has ended.
///
/// It fails if a silent one has, once for each peer with such a failure since the last flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_flush(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    timeout_ms: c_int,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint. The peer is checked.
        let endpoint = unsafe { enter(endpoint) }?;
        let flushed = endpoint.domain.wait(deadline(timeout_ms), |access| match access.unfinished(one_or_any(peer)) {
            Ok(0) => Some(access.sink().silent_outcome(peer)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        });
        flushed.unwrap_or(Err(Error::TimedOut))
    })
}

/// Counts the one-sided operations to `peer`, or to all with `HAWSER_ANY_PEER`, that have not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_unfinished(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    count: *mut usize,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and a count to fill.
        let (endpoint, count) = unsafe { (enter(endpoint)?, output(count)?) };
        count.write(endpoint.domain.with(|access| access.unfinished(one_or_any(peer)))?);
        Ok(())
    })
}
