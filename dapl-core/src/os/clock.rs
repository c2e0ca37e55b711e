//! The monotonic clock as a number, which fits an atomic.

/// It takes some tens of nanoseconds.
#[inline]
pub fn nanoseconds() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// It takes a few nanoseconds, and moves only at the kernel's ticks, every 1 to 10 ms.
#[inline]
pub fn coarse_nanoseconds() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
