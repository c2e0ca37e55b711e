//! The shared receive queue.

use std::sync::Arc;

use super::provider::{QueueKey, Receive, post_receive};
use super::{Pz, Segment};
use crate::Error;

/// A shared receive queue: one supply of receives for many endpoints. Clones share the queue.
///
/// Each message takes the oldest receive and completes on the receive EVD of the endpoint that it came to. When a
/// connection ends, only a receive that it had begun to fill is flushed.
#[derive(Clone, Debug)]
pub struct Srq(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    pz: Pz,
    key: QueueKey,
}

impl Srq {
    /// Makes an empty queue for the endpoints and memory regions of `pz`.
    ///
    /// # Errors
    /// In a forked child.
    pub fn new(pz: &Pz) -> Result<Self, Error> {
        let key = pz.device.with(|state| Ok(state.handler.add_queue()))?;
        Ok(Self(Arc::new(Queue { pz: pz.clone(), key })))
    }

    /// Offers `segments` for one message to any of the queue's endpoints.
    ///
    /// # Errors
    /// If a segment is out of bounds, in another protection zone, or overlaps another.
    pub fn post_receive(&self, segments: &[Segment<'_>], cookie: u64) -> Result<(), Error> {
        let receive = Receive::new(Segment::lend_to_fill(segments, &self.0.pz)?, cookie);
        self.0.pz.device.with(|state| {
            post_receive(state, self.0.key, receive);
            Ok(())
        })
    }

    /// Checks that endpoints in `pz` may draw on this queue.
    pub(super) fn serve(&self, pz: &Pz) -> Result<QueueKey, Error> {
        pz.admit(&self.0.pz, "SRQ")?;
        Ok(self.0.key)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pz.device.release(|state| state.handler.remove_queue(self.key));
    }
}
