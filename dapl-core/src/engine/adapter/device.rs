//! Gives the completions and events of RDMA devices to the endpoints that they concern.

use super::Adapter;
use crate::engine::Handler;
use crate::link::Pipe;
use crate::link::verbs::{Completion, probe_outcome};
use crate::types::{EpId, Error, Event};

impl Adapter {
    /// The RDMA port that it prefers, and why, if it has one.
    pub fn rdma_port(&self) -> Option<String> {
        self.resources.devices.describe()
    }

    /// The ports at both ends of an endpoint's open verbs connection.
    pub fn rdma_path(&self, ep: EpId) -> Option<String> {
        let pipe = self.endpoints.get(ep)?.verbs_pipe()?;
        Some(pipe.describe_path(&self.resources.devices[pipe.device()]))
    }

    /// The MTU of its first RDMA port, if it has one.
    pub(crate) fn mtu(&self) -> Option<usize> {
        (self.resources.devices.len() > 0).then(|| self.resources.devices[0].mtu())
    }

    /// Makes the queue pair for an unconnected endpoint's next connection now, if there is a device.
    pub(crate) fn prepare(&mut self, ep: EpId) -> Result<(), Error> {
        self.check_unconnected(ep)?;
        let endpoint = &self.endpoints[ep];
        self.resources.devices.first().map_or(Ok(()), |device| device.prepare_qp(ep, endpoint.zone, endpoint.reads))
    }

    /// Frees what [`prepare`](Self::prepare) made, if no connection has taken it.
    pub(crate) fn unprepare(&mut self, ep: EpId) {
        if let Some(device) = self.resources.devices.first() {
            device.discard_prepared(ep);
        }
    }

    #[inline]
    pub(super) fn poll_devices(&mut self, handler: &mut impl Handler) -> bool {
        let mut worked = false;
        for index in 0..self.resources.devices.len() {
            worked |= self.resources.devices[index].is_in_use() && self.take_completions(index, handler);
        }
        worked
    }

    #[inline(never)]
    fn take_completions(&mut self, index: usize, handler: &mut impl Handler) -> bool {
        if self.resources.devices[index].has_events() {
            self.handle_device_events(index);
        }
        // One batch is enough, unless a connection is about to end: all that arrived on it must be delivered first.
        while self.resources.devices[index].poll() && !self.severed.is_empty() {}
        let mut worked = false;
        while let Some(completion) = self.resources.devices[index].next_completion() {
            worked = true;
            self.complete(index, completion, handler);
        }
        worked
    }

    #[inline(always)]
    fn complete(&mut self, index: usize, completion: Completion, handler: &mut impl Handler) {
        let (device, number) = (&mut self.resources.devices[index], completion.qp_num);
        let Some(ep) = device.owner(number) else { return device.recycle(&completion) };
        let pipe = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.connection()).map(|open| &open.pair.pipe);
        if matches!(pipe, Some(Pipe::Verbs(pipe)) if pipe.qp_number() == number && pipe.device() == index) {
            self.serve(
                ep,
                #[inline(always)]
                |pair, resources| pair.complete(resources, &completion, handler).map(|()| true),
            );
        } else if let Some(outcome) = probe_outcome(&completion) {
            self.with_managers(|managers, resources| managers.probed(resources, ep, (index, number), outcome));
        } else if !self.complete_datagram(ep, &completion, handler) {
            // The message has overtaken the end of its connection's handshake.
            self.resources.devices[index].hold(completion);
        }
    }

    /// A device has an event, or memory was unmapped.
    pub(super) fn serve_devices(&mut self) {
        for index in 0..self.resources.devices.len() {
            self.resources.devices[index].read_descriptors();
            self.handle_device_events(index);
        }
    }

    #[cold]
    fn handle_device_events(&mut self, index: usize) {
        let (failed, events) = self.resources.devices[index].handle_events(&mut self.resources.net);
        for (ep, end) in failed {
            self.end_datagram_ep(ep, &end);
            // The endpoint may have tried this device, and gone on to another.
            if self
                .endpoints
                .get(ep)
                .and_then(|endpoint| endpoint.verbs_pipe())
                .is_some_and(|its| its.device() == index)
            {
                self.sever(ep, end);
            }
        }
        self.resources.events.extend(events.into_iter().map(Event::Device));
    }

    /// Has the next completion show on the adapter's descriptor. False if there are some already.
    pub(super) fn arm_devices(&mut self) -> bool {
        self.resources.devices.iter_mut().all(|device| device.arm())
    }
}
