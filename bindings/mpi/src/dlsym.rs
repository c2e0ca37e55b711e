//! Stands in front of `dlsym`, so that an MPI which is loaded late is redirected before it gives out a function.
//!
//! The look-up itself is always the C library's. That takes the return address for the caller, so the way there must be
//! a jump, which only assembly can promise.

use std::ffi::{c_char, c_void};

pub type Dlsym = unsafe extern "C" fn(handle: *mut c_void, name: *const c_char) -> *mut c_void;

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod system {
    use std::arch::naked_asm;
    use std::ffi::{CStr, c_char, c_void};
    use std::mem::transmute;
    use std::ptr;
    use std::sync::atomic::AtomicPtr;
    use std::sync::atomic::Ordering::Relaxed;

    use super::Dlsym;
    use crate::exports;
    use crate::host::Host;

    pub const IS_WATCHED: bool = true;

    /// The architecture's first release of glibc. Every later one keeps its symbols.
    const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

    #[unsafe(no_mangle)]
    #[unsafe(naked)]
    unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            "push rdi",
            "push rsi",
            "sub rsp, 8",
            "call {prepare}",
            "add rsp, 8",
            "pop rsi",
            "pop rdi",
            "jmp rax",
            prepare = sym prepare,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!(
            "stp x29, x30, [sp, #-32]!",
            "stp x0, x1, [sp, #16]",
            "bl {prepare}",
            "mov x16, x0",
            "ldp x0, x1, [sp, #16]",
            "ldp x29, x30, [sp], #32",
            "br x16",
            prepare = sym prepare,
        );
    }

    /// Sanitizers and allocators come here before they can serve a call, so no other name leads to any.
    unsafe extern "C" fn prepare(_handle: *mut c_void, name: *const c_char) -> Dlsym {
        // SAFETY: `dlsym` takes a C string.
        let is_carried = unsafe {
            matches!(*name.cast::<u8>(), b'M' | b'P') && exports::find_symbol(CStr::from_ptr(name).to_bytes()).is_some()
        };
        if is_carried {
            Host::find_if_loaded();
        }
        next()
    }

    /// The C library's own `dlsym`, for this library's look-ups. In another tool's, `RTLD_NEXT` would start from that tool.
    pub fn original() -> Dlsym {
        static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        // SAFETY: glibc defines that version of it, with that signature.
        unsafe {
            if ORIGINAL.load(Relaxed).is_null() {
                ORIGINAL.store(libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()), Relaxed);
            }
            transmute::<*mut c_void, Dlsym>(ORIGINAL.load(Relaxed))
        }
    }

    /// The `dlsym` that the program would have without this library, which may be another tool's.
    fn next() -> Dlsym {
        static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        // SAFETY: the C library defines the name, and whatever has that name has that signature.
        unsafe {
            if NEXT.load(Relaxed).is_null() {
                NEXT.store(original()(libc::RTLD_NEXT, c"dlsym".as_ptr()), Relaxed);
            }
            transmute::<*mut c_void, Dlsym>(NEXT.load(Relaxed))
        }
    }
}

#[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod system {
    pub const IS_WATCHED: bool = false;

    pub fn original() -> super::Dlsym {
        libc::dlsym
    }
}

pub use system::{IS_WATCHED, original};
