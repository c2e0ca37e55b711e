//! Gives an RDMA device's completions and events to the endpoints that they concern.

use super::Adapter;
use crate::engine::Handler;
use crate::link::Pipe;
use crate::link::verbs::Completion;
use crate::types::{EpId, Error, Event};

impl Adapter {
    /// The MTU of its RDMA port, if it has one.
    pub(crate) fn mtu(&self) -> Option<usize> {
        self.resources.device.as_ref().map(|device| device.mtu())
    }

    /// Makes the queue pair for an unconnected endpoint's next connection now, if there is a device.
    pub(crate) fn prepare(&mut self, ep: EpId) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        let endpoint = &self.endpoints[ep];
        self.resources.device.as_mut().map_or(Ok(()), |device| device.prepare_qp(ep, endpoint.zone, endpoint.reads))
    }

    /// Frees what [`prepare`](Self::prepare) made, if no connection has taken it.
    pub(crate) fn unprepare(&mut self, ep: EpId) {
        if let Some(device) = &mut self.resources.device {
            device.discard_prepared(ep);
        }
    }

    #[inline]
    pub(super) fn poll_device(&mut self, handler: &mut impl Handler) -> bool {
        self.resources.device.as_ref().is_some_and(|device| device.is_in_use()) && self.take_completions(handler)
    }

    #[inline(never)]
    fn take_completions(&mut self, handler: &mut impl Handler) -> bool {
        let Some(device) = &mut self.resources.device else { return false };
        // One batch is enough, unless a connection is about to end: all that arrived on it must be delivered first.
        while device.poll() && !self.severed.is_empty() {}
        let mut worked = false;
        while let Some(completion) = self.resources.device.as_mut().and_then(|device| device.next_completion()) {
            worked = true;
            self.complete(completion, handler);
        }
        worked
    }

    fn complete(&mut self, completion: Completion, handler: &mut impl Handler) {
        let Some(device) = &mut self.resources.device else { return };
        let Some(ep) = device.owner(completion.qp_num) else { return device.recycle(&completion) };
        let pipe = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.connection()).map(|open| &open.pair.pipe);
        if matches!(pipe, Some(Pipe::Verbs(pipe)) if pipe.qp_number() == completion.qp_num) {
            self.serve(ep, |pair, resources| pair.complete(resources, &completion, handler).map(|()| true));
        } else if !self.complete_datagram(ep, &completion, handler)
            && let Some(device) = &mut self.resources.device
        {
            // The message has overtaken the end of its connection's handshake.
            device.hold(completion);
        }
    }

    /// One of the device's descriptors is readable.
    pub(super) fn serve_device(&mut self) {
        let Some(device) = &mut self.resources.device else { return };
        let (failed, events) = device.handle_events();
        for (ep, end) in failed {
            self.end_datagram_ep(ep, &end);
            self.sever(ep, end);
        }
        self.resources.events.extend(events.into_iter().map(Event::Device));
    }

    /// Has the next completion show on the adapter's descriptor. False if there are some already.
    pub(super) fn arm_device(&mut self) -> bool {
        self.resources.device.as_mut().is_none_or(|device| device.arm())
    }
}
