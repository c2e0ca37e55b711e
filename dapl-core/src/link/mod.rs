//! Links. Each is a pipe of frames under the one software queue pair.

mod datagram_qp;
mod devices;
mod frame;
mod probe;
pub(crate) mod qp;
mod rdma_device;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "no_verbs.rs")]
pub(crate) mod verbs;

use std::collections::VecDeque;

pub(crate) use datagram_qp::DatagramQp;
#[cfg(feature = "verbs")]
use devices::PortId;
pub(crate) use devices::{Devices, UsablePort};
pub(crate) use frame::{End, Frame, FrameKind, FrameSink, HEADER_LEN, Header, Progress};
pub use frame::{Head, WHOLE_BODY};
pub use rdma_device::{PciAddress, RdmaDevice};

use crate::os::Net;
use crate::types::{Buffer, Error, Event};

/// Lets the peer of one connection [`pull`](crate::engine::Adapter::pull) one buffer, once. The words mean something to the link.
pub type Grant = [u64; 2];

/// What the connections of one adapter share, so that an idle one costs little.
pub(crate) struct Resources {
    pub net: Net,
    pub events: VecDeque<Event>,
    pub regions: qp::Regions,
    /// Absent where shm is not in use.
    pub bounce: Option<shm::BouncePools>,
    pub scratch: tcp::Scratch,
    /// Counts the engine's passes, except those that look at rings alone.
    pub pass: u64,
    pub devices: Devices,
}

impl Resources {
    pub fn new(net: Net) -> Self {
        let (events, regions, scratch) = Default::default();
        Self { net, events, regions, bounce: None, scratch, pass: 0, devices: Devices::default() }
    }

    pub fn require_device(&mut self) -> Result<&mut verbs::Device, Error> {
        self.devices.first().ok_or(Error::InvalidState("the adapter has no RDMA device"))
    }
}

/// Carries frames, whole and in order, until it ends.
pub(crate) enum Pipe {
    Shm(shm::ShmPipe),
    Stream(tcp::StreamPipe),
    Verbs(Box<verbs::VerbsPipe>),
}

impl Pipe {
    /// Writes as much of the frame as there is room for. True once the pipe needs no more of it.
    #[inline(always)]
    pub fn write(&mut self, resources: &mut Resources, frame: &Frame, body: &Buffer, progress: &mut Progress) -> bool {
        match self {
            Self::Shm(pipe) => {
                resources.bounce.as_mut().is_some_and(|bounce| pipe.write(bounce, frame, body, progress))
            }
            Self::Stream(pipe) => pipe.write(resources, frame, body, progress),
            Self::Verbs(pipe) => pipe.write(resources.devices.of(pipe), frame, body, progress),
        }
    }

    /// Whether frames that were written still need flushes, or the connection, to leave.
    #[inline]
    pub fn holds_bytes(&self) -> bool {
        match self {
            Self::Shm(_) => false,
            Self::Stream(pipe) => pipe.holds_bytes(),
            Self::Verbs(pipe) => pipe.is_unsettled(),
        }
    }

    /// Whether writing is no use until the socket is reported writable.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        matches!(self, Self::Stream(pipe) if pipe.is_blocked())
    }
}
