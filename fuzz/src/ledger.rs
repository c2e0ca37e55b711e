//! The memory of a rank's operations, and what must hold of them whatever its peers say.

use hawser_transport::raw::{Buffer, Sink};
use hawser_transport::{Error, Status};

/// So many bytes on each side of a buffer are never written.
const MARGIN: usize = 64;
const UNTOUCHED: u8 = 0xa5;

#[derive(Default)]
pub struct Ledger(Vec<Entry>);

struct Entry {
    memory: Vec<u8>,
    /// `None` while it is under way, and then whether it succeeded.
    outcome: Option<bool>,
}

impl Ledger {
    /// The context and the first byte of a new operation's `len` bytes.
    pub fn open(&mut self, len: usize) -> (usize, *mut u8) {
        let mut memory = vec![UNTOUCHED; len + 2 * MARGIN];
        memory[MARGIN..][..len].fill(1);
        let start = memory.as_mut_ptr().wrapping_add(MARGIN);
        self.0.push(Entry { memory, outcome: None });
        (self.0.len() - 1, start)
    }

    pub fn lend(&mut self, len: usize) -> (usize, Buffer) {
        let (context, start) = self.open(len);
        // SAFETY: the memory is kept as long as the domain, and left alone until its operation ends.
        (context, unsafe { Buffer::new(start, len) })
    }

    pub fn end(&mut self, context: usize, succeeded: bool) {
        let Entry { memory, outcome } = &mut self.0[context];
        assert!(outcome.replace(succeeded).is_none(), "an operation ended twice");
        let len = memory.len() - 2 * MARGIN;
        memory[MARGIN..][..len].fill(UNTOUCHED);
    }

    pub fn outcome(&self, context: usize) -> Option<bool> {
        self.0[context].outcome
    }

    pub fn audit(&self) {
        for Entry { memory, outcome } in &self.0 {
            assert!(outcome.is_some(), "an operation outlived its endpoint");
            assert!(*memory == vec![UNTOUCHED; memory.len()], "a write beside a buffer, or after its operation ended");
        }
    }
}

impl Sink for Ledger {
    type Context = usize;

    fn cancel_key(context: &usize) -> u64 {
        *context as u64
    }

    fn sent(&mut self, context: usize, result: Result<(), Error>) {
        self.end(context, result.is_ok());
    }

    fn received(&mut self, context: usize, status: Option<&Status>, result: Result<(), Error>, last: bool) {
        let room = self.0[context].memory.len() - 2 * MARGIN;
        assert!(status.is_none_or(|status| status.offset + status.len <= room), "{status:?} in {room} bytes");
        assert!(self.outcome(context).is_none(), "a message came to a receive that had ended");
        if last {
            self.end(context, result.is_ok());
        }
    }
}
