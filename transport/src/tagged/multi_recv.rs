//! Multi-receive buffers: one posted buffer that takes message after message.

use dapl_core::engine::Buffer;
use slab::Slab;

use super::queues::{Delivery, MessageInfo};

/// Those of one endpoint that have not been given back to their owners.
#[derive(Default)]
pub(super) struct MultiRecvBuffers(Slab<MultiRecvBuffer>);

struct MultiRecvBuffer {
    /// One run of bytes.
    memory: Buffer,
    used: usize,
    min_free: usize,
    /// Messages on their way into it.
    filling: usize,
    /// Whether it takes further messages.
    is_open: bool,
}

impl MultiRecvBuffers {
    pub fn add(&mut self, memory: Buffer, min_free: usize) -> u32 {
        self.0.insert(MultiRecvBuffer { memory, used: 0, min_free, filling: 0, is_open: true }) as u32
    }

    pub fn is_open(&self, key: u32) -> bool {
        self.0.get(key as usize).is_some_and(|buffer| buffer.is_open)
    }

    /// Reserves room for a message, or gives `None` if too little is left. A message is cut only if it is too long for
    /// the whole buffer.
    #[expect(unsafe_code, reason = "it lends a part of the buffer")]
    pub fn reserve<C>(&mut self, key: u32, message: &MessageInfo, context: C) -> Option<(Buffer, Delivery<C>)> {
        let buffer = &mut self.0[key as usize];
        let room = buffer.memory.len() - buffer.used;
        let start = buffer.memory.contiguous().filter(|_| message.len <= room || buffer.used == 0)?;
        let status = message.status(room, buffer.used);
        buffer.used += status.len;
        buffer.filling += 1;
        buffer.is_open = room - status.len >= buffer.min_free.max(1);
        // SAFETY: no other message has these bytes, and `filling` keeps the memory from its owner until this one is in.
        let part = unsafe { Buffer::new(start.wrapping_add(status.offset), status.len) };
        Some((part, Delivery { context, status, multi_recv: Some(key) }))
    }

    /// Stops a buffer from taking messages. True if none is on its way in, so that it goes back to its owner now.
    pub fn close(&mut self, key: u32) -> bool {
        self.0[key as usize].is_open = false;
        self.remove_if_finished(key)
    }

    /// A message has come into its reserved room, or has failed to. True if the buffer goes back to its owner with it.
    pub fn filled(&mut self, key: u32) -> bool {
        self.0[key as usize].filling -= 1;
        self.remove_if_finished(key)
    }

    fn remove_if_finished(&mut self, key: u32) -> bool {
        let buffer = &self.0[key as usize];
        let is_finished = !buffer.is_open && buffer.filling == 0;
        if is_finished {
            self.0.remove(key as usize);
        }
        is_finished
    }
}
