//! Cross-memory attach: the kernel copies a granted buffer straight out of the peer's process.
//!
//! A granting process shows a random *key* in the pair's memory, with the address at which it maps that word. A reader
//! copies the word along with the buffer. If it gets the key, then the bytes came from the right process, and not from
//! one that has taken over a dead peer's id. The key is withdrawn before a connection's end frees its granted buffers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::os::cross_memory::{self, Span};
use crate::types::Buffer;

/// One call copies it all under the engine's lock, so a longer buffer goes in parts through the bounce buffers.
const MAX_LEN: usize = 16 << 20;

#[repr(C)]
pub(super) struct AttachKey {
    /// Zero unless granted buffers may be read.
    key: AtomicU64,
    address: AtomicU64,
}

/// Why a buffer was not read.
pub(super) enum Refusal {
    /// The kernel does not let this process read that one.
    Forbidden,
    /// Only this buffer cannot be read so. Some of it may have been.
    ThisTime,
}

impl AttachKey {
    /// For the granting side. False if there is no key to be had.
    pub fn show(&self) -> bool {
        if self.key.load(Relaxed) == 0 {
            let Ok(key) = getrandom::u64() else { return false };
            self.address.store(self.key.as_ptr().expose_provenance() as u64, Relaxed);
            self.key.store(key | 1, Release);
        }
        true
    }

    /// For the granting side, before it frees buffers that the peer has not finished with.
    pub fn withdraw(&self) {
        self.key.store(0, Relaxed);
        fence(SeqCst);
    }

    /// Fills `destination` from `address` in the process `pid`, which shows this key.
    pub fn read(&self, pid: i32, address: u64, destination: &mut Buffer) -> Result<(), Refusal> {
        let key = self.key.load(Acquire);
        let len = destination.len();
        let start = destination.contiguous().filter(|_| key != 0 && len <= MAX_LEN).ok_or(Refusal::ThisTime)?;
        let mut seen = 0u64;
        let key_address = self.address.load(Relaxed) as usize;
        let mut remote = [Span::remote(address as usize, len), Span::remote(key_address, size_of::<u64>())];
        let mut local = [Span::local(start, len), Span::local((&raw mut seen).cast(), size_of::<u64>())];
        // SAFETY: the spans are the destination's run, which is borrowed for writing, and `seen`.
        let outcome = unsafe { cross_memory::read(pid, &mut remote, &mut local) };
        if outcome.is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT)) {
            return Err(Refusal::Forbidden);
        }
        // If the key is still there after the copy, the buffer was granted throughout.
        fence(SeqCst);
        if seen == key && self.key.load(Relaxed) == key { Ok(()) } else { Err(Refusal::ThisTime) }
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_buffer_is_read_only_while_the_key_is_shown() {
    let source = [7u8; 100];
    let read = |key: &AttachKey, address: *const u8| {
        let mut destination = Buffer::from(Box::<[u8]>::from([0; 100]));
        key.read(std::process::id().cast_signed(), address.expose_provenance() as u64, &mut destination).ok()?;
        destination.into_owned()
    };
    let key = AttachKey { key: AtomicU64::new(0), address: AtomicU64::new(0) };
    assert_eq!(read(&key, source.as_ptr()), None);
    assert!(key.show());
    assert_eq!(read(&key, source.as_ptr()).as_deref(), Some(&source[..]));
    assert_eq!(read(&key, std::ptr::null()), None);

    let address = key.address.swap(source.as_ptr().addr() as u64, Relaxed);
    assert_eq!(read(&key, source.as_ptr()), None, "another process has other bytes there");
    key.address.store(address, Relaxed);
    key.withdraw();
    assert_eq!(read(&key, source.as_ptr()), None);
}
