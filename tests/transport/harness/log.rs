//! The log of this process: kept for tests to read, and shown when one fails.

use std::io::{self, Write};
use std::sync::Mutex;

static TEXT: Mutex<String> = Mutex::new(String::new());

struct Recorder;

impl Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        io::stderr().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn record() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(|| Recorder).init();
}

/// The warnings and errors so far, one a line.
pub fn lines() -> Vec<String> {
    TEXT.lock().unwrap().lines().map(String::from).collect()
}

/// Forgets them, and frees their memory.
pub fn clear() {
    *TEXT.lock().unwrap() = String::new();
}
