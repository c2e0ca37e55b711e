//! Each thread's [`ThreadRecord`](crate::interface::ThreadRecord), in which every call notes its number.
//!
//! A shared library reaches a thread-local variable through a function call, which would cost a short message more than
//! all the rest of this. One that is preloaded can do without, but Rust cannot ask for that. So on x86-64 the variable
//! is written in assembly, in three instructions.

pub use imp::{note_call, record};

#[cfg(target_arch = "x86_64")]
mod imp {
    use std::arch::{asm, global_asm};

    use crate::interface::{CALL_BITS, ThreadRecord};

    global_asm!(
        ".pushsection .tbss,\"awT\",@nobits",
        ".balign 8",
        ".globl hawser_thread_record",
        ".hidden hawser_thread_record",
        ".type hawser_thread_record, @tls_object",
        "hawser_thread_record: .zero {size}",
        ".popsection",
        size = const size_of::<ThreadRecord>(),
    );

    #[inline(always)]
    pub fn note_call<const NUMBER: usize>() {
        // SAFETY: it writes only the first word of this thread's record, each time as a whole.
        unsafe {
            asm!(
                "mov r11, qword ptr [rip + hawser_thread_record@GOTTPOFF]",
                "shl qword ptr fs:[r11], {bits}",
                "or qword ptr fs:[r11], {number}",
                bits = const CALL_BITS,
                number = const NUMBER,
                out("r11") _,
                options(nostack),
            );
        }
    }

    #[inline(always)]
    pub extern "C" fn record() -> *const ThreadRecord {
        let address;
        // SAFETY: it only reads the thread pointer, and the variable's offset from that.
        unsafe {
            asm!(
                "mov {0}, qword ptr fs:0",
                "add {0}, qword ptr [rip + hawser_thread_record@GOTTPOFF]",
                out(reg) address,
                options(nostack, readonly),
            );
        }
        address
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod imp {
    use std::sync::atomic::Ordering::Relaxed;

    use crate::interface::{CALL_BITS, ThreadRecord};

    thread_local!(static RECORD: ThreadRecord = ThreadRecord::default());

    #[inline(always)]
    pub fn note_call<const NUMBER: usize>() {
        RECORD.with(|ThreadRecord { recent, .. }| {
            recent.store(recent.load(Relaxed) << CALL_BITS | NUMBER as u64, Relaxed)
        });
    }

    #[inline(always)]
    pub extern "C" fn record() -> *const ThreadRecord {
        RECORD.with(std::ptr::from_ref)
    }
}
