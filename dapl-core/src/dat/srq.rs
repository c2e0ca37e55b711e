//! The shared receive queue.

use std::sync::Arc;

use super::evd::check_count;
use super::provider::{MAX_RECEIVES, QueueKey, Receive, post_receive};
use super::{Pz, Segment};
use crate::types::Error;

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
    /// The largest capacity, which a new queue has. An endpoint's own queue has it too.
    pub const MAX_CAPACITY: usize = MAX_RECEIVES;

    /// Makes an empty queue for the endpoints and memory regions of `pz`.
    ///
    /// # Errors
    /// In a forked child.
    pub fn new(pz: &Pz) -> Result<Self, Error> {
        let key = pz.engine.with(|state| Ok(state.handler.add_queue()))?;
        Ok(Self(Arc::new(Queue { pz: pz.clone(), key })))
    }

    /// Offers `segments` for one message to any of the queue's endpoints.
    ///
    /// # Errors
    /// If a segment is out of bounds, in another protection zone, or overlaps another; or [`Error::QueueFull`].
    pub fn post_receive(&self, segments: &[Segment<'_>], cookie: u64) -> Result<(), Error> {
        let Queue { pz, key } = &*self.0;
        let receive = Receive::new(Segment::lend_to_fill(segments, &pz.engine, pz.zone)?, cookie.into());
        pz.engine.with(|state| post_receive(state, *key, receive))
    }

    /// The most receives that it holds.
    pub fn capacity(&self) -> usize {
        self.0.pz.engine.with(|state| Ok(state.handler.queue(self.0.key).capacity)).unwrap_or(0)
    }

    /// How many receives wait in it for a message.
    pub fn available(&self) -> usize {
        self.0.pz.engine.with(|state| Ok(state.handler.queue(self.0.key).len())).unwrap_or(0)
    }

    /// Changes the capacity and keeps the receives.
    ///
    /// # Errors
    /// [`Error::InvalidParameter`] unless the capacity is from 1 to [`Srq::MAX_CAPACITY`]; [`Error::InvalidState`] if
    /// it holds more receives than that.
    pub fn resize(&self, capacity: usize) -> Result<(), Error> {
        check_count("an SRQ's capacity", capacity, Self::MAX_CAPACITY)?;
        self.0.pz.engine.with(|state| {
            let queue = state.handler.queue(self.0.key);
            if queue.len() > capacity {
                return Err(Error::InvalidState("the SRQ holds more receives than the new capacity"));
            }
            queue.capacity = capacity;
            Ok(())
        })
    }

    /// Checks that endpoints in `pz` may draw on this queue.
    pub(super) fn id_for(&self, pz: &Pz) -> Result<QueueKey, Error> {
        self.0.pz.check(&pz.engine, pz.zone, "SRQ")?;
        Ok(self.0.key)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pz.engine.unless_forked(|state| state.handler.remove_queue(self.key));
    }
}
