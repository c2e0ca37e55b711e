//! The RDMA devices of this host, for a caller that wants to choose one.

use std::fmt;
use std::path::Path;

use crate::settings::Settings;

/// An RDMA device that the verbs link can use, as [`Settings::rdma_devices`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Where it is plugged in. A software device is nowhere.
    pub pci: Option<PciAddress>,
    /// Whether its best port is on InfiniBand rather than Ethernet.
    pub is_infiniband: bool,
    /// That port's signalling rate.
    pub bits_per_second: u64,
    /// That port's path MTU, in bytes.
    pub mtu: u32,
}

/// A function on the PCI bus. It is shown as `lspci -D` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    /// The segment.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The slot.
    pub device: u8,
    /// The function.
    pub function: u8,
}

impl PciAddress {
    /// The function at or nearest above `path`, a device's folder in `/sys/devices`.
    pub(crate) fn above(path: &Path) -> Option<Self> {
        path.iter().rev().find_map(|name| {
            let (domain, rest) = name.to_str()?.split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            let [bus, device, function] = [bus, device, function].map(|hex| u8::from_str_radix(hex, 16).ok());
            Some(Self {
                domain: u32::from_str_radix(domain, 16).ok()?,
                bus: bus?,
                device: device?,
                function: function?,
            })
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

impl Settings {
    /// The RDMA devices that these settings allow and that have a usable port. The first is the one that the calling
    /// thread would get without a choice, and the rest follow best first.
    pub fn rdma_devices(&self) -> Vec<RdmaDevice> {
        if self.links.contains(&crate::types::LinkKind::Verbs) { super::verbs::list_devices(self) } else { Vec::new() }
    }

    /// These settings with the verbs link on the device `name`. Opening fails if that has no usable port.
    #[must_use]
    pub fn with_rdma_device(mut self, name: &str) -> Self {
        self.verbs.devices = vec![(name.into(), None)];
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_lies_at_the_nearest_pci_function_above_it() {
        let above = |path: &str| PciAddress::above(path.as_ref()).map(|address| address.to_string());
        assert_eq!(above("/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:1f.1").unwrap(), "0000:3b:1f.1");
        assert_eq!(above("/sys/devices/pci10000:00/10000:af:00.0/mlx5_core.sf.2").unwrap(), "10000:af:00.0");
        assert_eq!(above("/sys/devices/virtual/infiniband/rxe0"), None);
    }

    #[test]
    #[cfg(feature = "verbs")]
    #[ignore = "needs an RDMA device: run scripts/test-verbs"]
    fn each_listed_verbs_device_can_be_chosen() {
        let verbs = crate::types::LinkKind::Verbs;
        let devices = Settings::default().rdma_devices();
        assert!(!devices.is_empty());
        for device in devices {
            let settings = Settings::default().with_rdma_device(&device.name);
            assert!(verbs.probe(&settings).unwrap().starts_with(&format!("{}:", device.name)));
            assert!(device.bits_per_second > 0 && device.mtu >= 256, "{device:?}");
            assert_eq!(settings.rdma_devices(), [device]);
        }
        assert_eq!(Settings::default().with_links(&[crate::types::LinkKind::Tcp]).rdma_devices(), []);
    }
}
