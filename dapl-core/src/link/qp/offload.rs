//! The queue pair on an RDMA device, which does some requests by itself.

use super::inbound::Receiver;
use super::outbound::{PendingRequest, Request};
use super::{MessageSink, QueuePair, Queues};
use crate::link::verbs::Completion;
use crate::link::{End, FrameKind, Grant, Pipe, Resources};
use crate::types::Buffer;

impl QueuePair {
    /// The short path of a request that is one work request and has nothing to wait for. Any other's buffer comes back.
    #[inline(always)]
    pub fn try_request_at_once(
        &mut self,
        resources: &mut Resources,
        request: &Request,
        local: Buffer,
        cookie: u64,
    ) -> Result<(), Buffer> {
        let Pipe::Verbs(pipe) = &mut self.pipe else { return Err(local) };
        let is_next = self.queues.backlog.is_empty() && !self.queues.awaits_processor();
        if !is_next || !pipe.try_post_short(resources.devices.of(pipe), request, &local) {
            return Err(local);
        }
        let (frame, _, destination) = request.into_frame(local);
        self.queues.pending.push_back(PendingRequest {
            frame,
            cookie,
            destination,
            is_sent: true,
            is_offloaded: true,
            is_done: false,
        });
        Ok(())
    }

    /// Whether the device, not the peer's reply, will complete `request`; if so, the kind of frame to queue for it.
    pub(super) fn offload(
        &mut self,
        resources: &mut Resources,
        request: &Request,
        local: &Buffer,
    ) -> Option<FrameKind> {
        let Pipe::Verbs(pipe) = &mut self.pipe else { return None };
        match request {
            Request::Send(_) => return Some(FrameKind::ConfirmedMessage),
            Request::Pull { .. } => {}
            // The device would overtake a request that waits for the peer's processor.
            _ if self.queues.awaits_processor() => return None,
            _ => {}
        }
        pipe.offload(resources.devices.of(pipe), request, local).then_some(FrameKind::Offloaded)
    }

    /// The grant at `index` in a form that the peer's device can read, if there is one.
    pub(super) fn offload_grant(&mut self, resources: &mut Resources, index: usize) -> Option<Grant> {
        let Pipe::Verbs(pipe) = &mut self.pipe else { return None };
        pipe.grant(resources.devices.of(pipe), index as u32, &self.queues.grants[index].0)
    }

    /// Handles one of the device's completions.
    #[inline(always)]
    pub fn complete(
        &mut self,
        resources: &mut Resources,
        completion: &Completion,
        handler: &mut impl MessageSink,
    ) -> Result<(), End> {
        let Pipe::Verbs(pipe) = &mut self.pipe else { return Ok(()) };
        let Resources { events, regions, devices, .. } = resources;
        let device = devices.of(pipe);
        let outcome =
            pipe.complete(device, completion, &mut Receiver { queues: &mut self.queues, events, regions, handler });
        device.recycle(completion);
        outcome
    }
}

impl Queues {
    /// Whether a read, a write or an atomic waits for the peer's processor. Then so do all the later ones.
    #[inline(always)]
    fn awaits_processor(&self) -> bool {
        let mut latest_first = self.pending.iter().rev();
        let latest =
            latest_first.find(|request| !matches!(request.frame.kind, FrameKind::ConfirmedMessage | FrameKind::Pull));
        latest.is_some_and(|request| !request.is_offloaded && !request.is_done)
    }
}
