//! Cross-memory attach: the kernel copies a granted buffer straight from one process to the other.
//!
//! Each side shows a random *key* in the pair's memory, with the address at which it maps that word. Finding the key
//! there proves that a process is the peer, and not one that has taken over a dead peer's id. A reader copies the word
//! along with the buffer, and the key is withdrawn before a connection's end frees its granted buffers.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::os::cross_memory::{self, Span};
use crate::types::Buffer;

const WORD: usize = size_of::<u64>();

#[repr(C)]
pub(super) struct AttachKey {
    /// Zero unless the peer may attach.
    key: AtomicU64,
    address: AtomicU64,
}

/// Why bytes were not copied. Some of them may have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The kernel does not let this process reach that one.
    Forbidden,
    /// Only this buffer cannot be copied so.
    ThisTime,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        if error.raw_os_error() == Some(libc::EFAULT) { Self::ThisTime } else { Self::Forbidden }
    }
}

impl AttachKey {
    /// For its owner. False if there is no key to be had.
    pub fn show(&self) -> bool {
        if self.key.load(Relaxed) == 0 {
            let Ok(key) = getrandom::u64() else { return false };
            self.address.store(self.key.as_ptr().expose_provenance() as u64, Relaxed);
            self.key.store(key | 1, Release);
        }
        true
    }

    /// For its owner, before it frees buffers that the peer has not finished with.
    pub fn withdraw(&self) {
        self.key.store(0, Relaxed);
        fence(SeqCst);
    }

    /// Whether process `pid` can be read, and shows this key.
    pub fn is_shown_by(&self, pid: i32) -> bool {
        let key = self.key.load(Acquire);
        key != 0 && cross_memory::finds(pid, self.address.load(Relaxed) as usize, key)
    }

    /// Where the key's owner maps `word`, which lies in the same memory.
    pub fn owners_address_of(&self, word: &AtomicU64) -> usize {
        let offset = word.as_ptr().addr().wrapping_sub(self.key.as_ptr().addr());
        (self.address.load(Relaxed) as usize).wrapping_add(offset)
    }

    /// Fills `part` of `destination` from the same part of the buffer at `address` in process `pid`, which shows this key.
    pub fn read(&self, pid: i32, address: u64, destination: &mut Buffer, part: Range<usize>) -> Result<(), Refusal> {
        assert!(part.end <= destination.len());
        let key = self.key.load(Acquire);
        let start = destination.contiguous().filter(|_| key != 0).ok_or(Refusal::ThisTime)?;
        let mut seen = 0u64;
        let from = Span::remote((address as usize).wrapping_add(part.start), part.len());
        let mut remote = [from, Span::remote(self.address.load(Relaxed) as usize, WORD)];
        let to = Span::local(start.wrapping_add(part.start), part.len());
        let mut local = [to, Span::local((&raw mut seen).cast(), WORD)];
        // SAFETY: the spans are a part of the destination's run, which is borrowed for writing, and `seen`.
        unsafe { cross_memory::read(pid, &mut remote, &mut local) }?;
        // If the key is still there after the copy, the buffer was granted throughout.
        fence(SeqCst);
        if seen == key && self.key.load(Relaxed) == key { Ok(()) } else { Err(Refusal::ThisTime) }
    }
}

#[cfg(all(test, not(loom)))]
impl AttachKey {
    pub fn hidden() -> Self {
        Self { key: AtomicU64::new(0), address: AtomicU64::new(0) }
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_buffer_is_read_only_while_the_key_is_shown() {
    let source = [7u8; 100];
    let read = |key: &AttachKey, address: *const u8| {
        let mut destination = Buffer::from(Box::<[u8]>::from([0; 100]));
        let (pid, address) = (std::process::id().cast_signed(), address.expose_provenance() as u64);
        key.read(pid, address, &mut destination, 0..100).ok()?;
        destination.into_owned()
    };
    let key = AttachKey::hidden();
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
