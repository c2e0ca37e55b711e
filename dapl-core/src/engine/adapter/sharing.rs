//! Passing a shared segment over a shm connection.

use super::rings::pipe;
use super::{Adapter, EpId};
use crate::link::shm::{SegmentFile, SharedSegment};
use crate::types::Error;

const NOT_SHM: Error = Error::InvalidState("only an open shm connection can pass a shared segment");

impl Adapter {
    /// Passes a segment to a [trusted](Self::trust_peer) peer, and returns the key to send after it in a message.
    pub fn pass_segment(&mut self, ep: EpId, file: &SegmentFile) -> Result<u64, Error> {
        let pipe = pipe(self.endpoints.get_mut(ep)).ok_or(NOT_SHM)?;
        let passed = pipe.pass(file.as_fd()).and_then(|()| SegmentFile::key_of(file.as_fd()));
        passed.map_err(Error::system("pass shared memory to a peer"))
    }

    /// Maps the segment of `len` bytes that the peer has passed under `key`.
    pub fn attach_segment(&mut self, ep: EpId, key: u64, len: usize) -> Result<SharedSegment, Error> {
        let pipe = pipe(self.endpoints.get_mut(ep)).ok_or(NOT_SHM)?;
        let file = pipe.take_passed(|file| SegmentFile::key_of(file).is_ok_and(|found| found == key));
        let file = file.map_err(Error::system("take shared memory from a peer"))?;
        SharedSegment::attach(
            &file.ok_or(Error::InvalidState("the peer's segment has not come; check `ulimit -n`"))?,
            len,
        )
    }
}
