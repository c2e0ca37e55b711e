//! The adapter's side of the verbs link: completions, device events, and ends that come from outside the queue pair.

use std::os::fd::AsFd;
use std::time::Duration;

use super::endpoint::Connection;
use super::manager::ControlPath;
use super::{Adapter, Alarm, EpId, ucm};
use crate::engine::Handler;
use crate::link::verbs::{Completion, Device, Mailbox, Pair, Trouble};
use crate::link::{End, Pipe};
use crate::os::Net;
use crate::settings::Settings;
use crate::types::{DeviceEvent, DtoError, Error, Event, LinkKind, Token};

/// How often a connection with no socket asks the peer's card for a sign of life.
const PROBE_PERIOD: Duration = Duration::from_secs(2);

pub(super) fn open_device(net: &mut Net, settings: &Settings) -> Result<Box<Device>, Error> {
    let device = Device::open(&settings.verbs)?;
    net.watch_file(device.completions.file.as_fd(), Token::Device)?;
    net.watch_file(device.events.file.as_fd(), Token::Device)?;
    if let Some(bell) = device.unmapping_bell() {
        net.watch_bell(bell, Token::Device)?;
    }
    tracing::debug!("verbs uses {}", device.port);
    Ok(Box::new(device))
}

impl Adapter {
    pub(super) fn device(&mut self) -> Result<&mut Device, Error> {
        self.resources.device.as_deref_mut().ok_or(Error::InvalidState("the adapter has no RDMA device"))
    }

    pub(super) fn open_mailbox(&mut self, settings: &Settings) -> Result<(), Error> {
        let mailbox = Box::new(Mailbox::open(self.device()?)?);
        self.resources.net.watch_file(mailbox.file(), Token::Mailbox)?;
        self.start_ucm(ucm::Mailbox::Verbs(mailbox), self.new_secret()?, settings.manager_retries);
        self.meets_by_socket = settings.serves_dat_programs;
        // Listening everywhere instead would go against the setting.
        if settings.interface.is_some() && self.address.sole_ip().is_none() && self.links.contains(&LinkKind::Tcp) {
            return Err(Error::InvalidParameter(
                "HAWSER_INTERFACE: with HAWSER_CM=ucm the interface needs an IPv4 address, or HAWSER_LINKS no tcp"
                    .into(),
            ));
        }
        Ok(())
    }

    /// A queue pair for an endpoint that is connecting.
    pub(super) fn create_pair(&mut self, ep: EpId) -> Result<Pair, Error> {
        let (zone, reads) = (self.endpoints[ep].zone, self.endpoints[ep].reads);
        self.device()?.create_pair(ep, zone, reads)
    }

    #[inline]
    pub(super) fn poll_device(&mut self, handler: &mut impl Handler) -> bool {
        self.resources.device.as_ref().is_some_and(|device| device.is_in_use()) && self.take_completions(handler)
    }

    #[inline(never)]
    fn take_completions(&mut self, handler: &mut impl Handler) -> bool {
        let Some(device) = &mut self.resources.device else { return false };
        // What arrived before an end is delivered before it.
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
        let is_its = |connection: &mut Connection| matches!(&connection.pair.pipe, Pipe::Verbs(pipe) if pipe.pair.number() == completion.qp_num);
        if !self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.connection()).is_some_and(is_its) {
            if !self.complete_datagram(ep, &completion, handler) {
                self.resources.device.iter_mut().for_each(|device| device.hold(completion));
            }
            return;
        }
        self.serve(ep, |pair, resources| pair.complete(resources, &completion, handler).map(|()| true));
    }

    /// One of the device's descriptors is readable.
    pub(super) fn serve_device(&mut self) {
        let Some(device) = &mut self.resources.device else { return };
        device.unpin_unmapped();
        device.completions.acknowledge();
        let troubles: Vec<_> = std::iter::from_fn(|| device.events.next()).collect();
        for trouble in troubles {
            let Some(device) = &self.resources.device else { return };
            match trouble {
                Trouble::QueuePair { number, status, cause } => {
                    if let Some(ep) = device.owner(number) {
                        self.condemn(ep, End::local(status, cause));
                    }
                }
                Trouble::Device(event) => {
                    tracing::warn!("{}:{}: {event}", device.port.name, device.port.number);
                    if matches!(event, DeviceEvent::Failed(_)) {
                        for ep in device.all_owners() {
                            self.condemn(ep, End::remote(DtoError::Transport, event.to_string()));
                        }
                    }
                    self.resources.events.push_back(Event::Device(event));
                }
            }
        }
    }

    /// The device has given up on the queue pair of `ep`.
    fn condemn(&mut self, ep: EpId, end: End) {
        self.end_datagram_ep(ep, &end);
        self.sever(ep, end);
    }

    /// Has the next completion show on the adapter's descriptor. False if there are some already.
    pub(super) fn arm_device(&mut self) -> bool {
        let Some(device) = self.resources.device.as_mut().filter(|device| device.is_in_use()) else { return true };
        device.bury();
        // A queue that cannot be armed has failed, and a device event says so.
        device.completions.arm();
        device.poll();
        !device.has_pending()
    }

    pub(super) fn verbs_opened(&mut self, control: &ControlPath) {
        if let Some(device) = &mut self.resources.device {
            device.release_held();
        }
        if !matches!(control, ControlPath::Socket(_)) {
            self.keep_probing();
        }
    }

    fn keep_probing(&mut self) {
        if !std::mem::replace(&mut self.probing, true) {
            self.set_alarm(self.now() + PROBE_PERIOD, Alarm::Probe);
        }
    }

    pub(super) fn probe_peers(&mut self) {
        let mut any = false;
        for connection in self.endpoints.values_mut().filter_map(|endpoint| endpoint.connection()) {
            if let Pipe::Verbs(pipe) = &mut connection.pair.pipe
                && !matches!(connection.control, ControlPath::Socket(_))
            {
                pipe.probe();
                any = true;
            }
        }
        self.probing = false;
        if any {
            self.keep_probing();
        }
    }
}
