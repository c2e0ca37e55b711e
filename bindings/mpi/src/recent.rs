//! Each thread's last few calls, as one word: every call shifts its number in.
//!
//! A shared library reaches a thread-local variable through a function call, which would cost a short message more than
//! all the rest of this. One that is preloaded can do without, but Rust cannot ask for that. So on x86-64 the variable
//! is written in assembly, in three instructions.

pub use imp::{address, record};

#[cfg(target_arch = "x86_64")]
mod imp {
    use std::arch::{asm, global_asm};
    use std::sync::atomic::AtomicU64;

    use crate::interface::CALL_BITS;

    global_asm!(
        ".pushsection .tbss,\"awT\",@nobits",
        ".balign 8",
        ".globl hawser_recent_calls",
        ".hidden hawser_recent_calls",
        ".type hawser_recent_calls, @tls_object",
        "hawser_recent_calls: .zero 8",
        ".popsection",
    );

    #[inline(always)]
    pub fn record<const NUMBER: usize>() {
        // SAFETY: it writes only this thread's variable, each time as a whole word.
        unsafe {
            asm!(
                "mov r11, qword ptr [rip + hawser_recent_calls@GOTTPOFF]",
                "shl qword ptr fs:[r11], {bits}",
                "or qword ptr fs:[r11], {number}",
                bits = const CALL_BITS,
                number = const NUMBER,
                out("r11") _,
                options(nostack),
            );
        }
    }

    pub extern "C" fn address() -> *const AtomicU64 {
        let address;
        // SAFETY: it only reads the thread pointer, and the variable's offset from that.
        unsafe {
            asm!(
                "mov {0}, qword ptr fs:0",
                "add {0}, qword ptr [rip + hawser_recent_calls@GOTTPOFF]",
                out(reg) address,
                options(nostack, readonly),
            );
        }
        address
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod imp {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use crate::interface::CALL_BITS;

    thread_local!(static RECENT: AtomicU64 = const { AtomicU64::new(0) });

    #[inline(always)]
    pub fn record<const NUMBER: usize>() {
        RECENT.with(|recent| recent.store(recent.load(Relaxed) << CALL_BITS | NUMBER as u64, Relaxed));
    }

    pub extern "C" fn address() -> *const AtomicU64 {
        RECENT.with(std::ptr::from_ref)
    }
}
