//! An adapter's RDMA ports. The best is opened at once, and any other when a connection first needs it.

#![deny(unsafe_code)]

use std::fmt;
use std::ops::{Index, IndexMut};

use super::verbs::{Device, VerbsPipe, usable_ports};
use crate::os::Net;
use crate::settings::Settings;
use crate::types::{Error, PortInfo};

/// A port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortId {
    pub device: String,
    pub number: u8,
}

/// A port as a survey found it.
pub(crate) struct UsablePort {
    pub id: PortId,
    pub info: PortInfo,
}

/// It is empty where verbs is not in use.
#[derive(Default)]
pub(crate) struct Devices {
    /// In the order of opening. Each has its own protection domains, and so its own keys.
    open: Vec<Device>,
    /// Best first, each with its place in `open`.
    ports: Vec<(UsablePort, Option<usize>)>,
    /// Why the first is best.
    reason: String,
    settings: Option<Box<Settings>>,
}

impl Devices {
    /// Fails if no port can be opened.
    pub fn open(settings: &Settings, net: &mut Net) -> Result<Self, Error> {
        let (ports, reason) = usable_ports(settings)?;
        let ports = ports.into_iter().map(|port| (port, None)).collect();
        let mut devices = Self { open: Vec::new(), ports, reason, settings: Some(Box::new(settings.clone())) };
        while let Err(error) = devices.open_port(0, net) {
            let (failed, _) = devices.ports.remove(0);
            if devices.ports.is_empty() {
                return Err(error);
            }
            devices.reason = format!("{} failed: {error}", failed.id);
            tracing::warn!("another RDMA port is used, since {}", devices.reason);
        }
        Ok(devices)
    }

    /// The device of the port at this place in [`ports`](Self::ports).
    pub fn open_port(&mut self, port: usize, net: &mut Net) -> Result<&mut Device, Error> {
        let (Some((port, place)), Some(settings)) = (self.ports.get_mut(port), &self.settings) else {
            return Err(Error::InvalidState("the adapter has no such RDMA port"));
        };
        let index = place.unwrap_or(self.open.len());
        if place.is_none() {
            let device = Device::open(port, settings, index)?;
            device.watch(net)?;
            tracing::debug!("verbs uses {}", device.describe());
            self.open.push(device);
            *place = Some(index);
        }
        Ok(&mut self.open[index])
    }

    /// Best first.
    pub fn ports(&self) -> Vec<PortInfo> {
        let current = |(port, place): &(UsablePort, Option<usize>)| PortInfo {
            ordinal: port.info.ordinal,
            ..place.map_or(port.info, |index| self.open[index].port_info())
        };
        self.ports.iter().map(current).collect()
    }

    /// The name of the port at this place in [`ports`](Self::ports).
    pub fn port_id(&self, port: usize) -> &PortId {
        &self.ports[port].0.id
    }

    /// The best port, and why it is.
    pub fn describe(&self) -> Option<String> {
        self.open.first().map(|device| format!("{}: {}", device.describe(), self.reason))
    }

    /// That of the best port. Regions, datagram endpoints, `cma` and `ucm` use no other.
    pub fn first(&mut self) -> Option<&mut Device> {
        self.open.first_mut()
    }

    /// The one that carries a connection.
    #[inline]
    pub fn of(&mut self, pipe: &VerbsPipe) -> &mut Device {
        &mut self.open[pipe.device()]
    }

    /// The place in [`ports`](Self::ports) of the one that carries a connection.
    pub fn port_of(&self, pipe: &VerbsPipe) -> Option<usize> {
        self.ports.iter().position(|(_, place)| *place == Some(pipe.device()))
    }

    /// How many are open.
    #[inline]
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Device> {
        self.open.iter_mut()
    }

    #[inline(always)]
    pub fn are_in_use(&self) -> bool {
        self.open.iter().any(|device| device.is_in_use())
    }
}

impl Index<usize> for Devices {
    type Output = Device;

    #[inline]
    fn index(&self, index: usize) -> &Device {
        &self.open[index]
    }
}

impl IndexMut<usize> for Devices {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Device {
        &mut self.open[index]
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}
