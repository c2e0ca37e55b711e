//! Hints that start a cache line's journey between cores early. They never fault, whatever the address.

pub(super) const LINE: usize = 64;

/// Asks for a line that is about to be read.
#[inline(always)]
pub(super) fn to_read<T>(place: *const T) {
    // SAFETY: a prefetch changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) place.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) place.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Asks for sole ownership of a line that is about to be written.
#[inline(always)]
pub(super) fn to_write<T>(place: *const T) {
    // SAFETY: it writes nothing, and processors without the instruction take it for a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) place.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) place.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Runs `hint` on each line of `len` bytes, from the line at `start`.
#[inline(always)]
pub(super) fn lines(start: *const u8, len: usize, hint: impl Fn(*const u8)) {
    let mut offset = 0;
    while offset < len {
        hint(start.wrapping_add(offset));
        offset += LINE;
    }
}
