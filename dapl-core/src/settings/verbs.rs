//! The settings of the verbs link.

use super::variable::{AUTO, Value, Variable, or_auto};
use super::{MANAGER_RETRIES, Settings};
use crate::types::Manager;

/// Overrides of what the verbs link would choose.
#[derive(Clone, Debug, Default)]
pub(crate) struct VerbsSettings {
    /// The devices allowed, each with its one port if not all. An empty list allows any.
    pub devices: Vec<(String, Option<u8>)>,
    /// A DAT IA is one port, since a region has one key.
    pub has_one_port: bool,
    pub gid_index: Option<u8>,
    pub mtu: Option<u32>,
    pub pkey: Option<u16>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub tuning: Tuning,
}

/// What only uDAPL's variables change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// Lowers the port's MTU, and unlike `mtu` may exceed it.
    pub highest_mtu: u32,
    pub hop_limit: u8,
    /// The exponent in 4.096 µs × 2^n. Unless they are set, this and the count follow from the host timeout.
    pub ack_timeout: Option<u8>,
    pub ack_retries: Option<u8>,
    /// InfiniBand's code for the pause before a message that found no receive is sent again.
    pub rnr_pause: u8,
    pub rnr_retries: u8,
    pub address_milliseconds: u16,
    pub route_milliseconds: u16,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            highest_mtu: 4096,
            hop_limit: 255,
            ack_timeout: None,
            ack_retries: None,
            // A peer with no free receive is alive, perhaps in a debugger: retry every 0.64 ms, for ever.
            rnr_pause: 12,
            rnr_retries: 7,
            address_milliseconds: 2000,
            route_milliseconds: 2000,
        }
    }
}

impl VerbsSettings {
    /// Whether the user has asked for a certain port, so that doing without it would hide a mistake.
    pub fn is_chosen(&self) -> bool {
        !self.devices.is_empty() || self.gid_index.is_some() || self.mtu.is_some() || self.pkey.is_some()
    }

    /// Whether this port of the device may be used, or with `None`, whether any may.
    #[cfg(feature = "verbs")]
    pub fn allows(&self, device: &str, port: Option<u8>) -> bool {
        let names_it = |(name, only): &(String, Option<u8>)| {
            name.eq_ignore_ascii_case(device) && (only.is_none() || port.is_none() || *only == port)
        };
        self.devices.is_empty() || self.devices.iter().any(names_it)
    }
}

#[cfg(feature = "verbs")]
impl Settings {
    /// Only `scm` can agree on another port with a peer.
    pub(crate) fn keeps_to_one_port(&self) -> bool {
        self.verbs.has_one_port || self.manager != Manager::Scm
    }
}

pub(super) const VARIABLES: &[Variable<Settings>] = &[
    Variable {
        name: "HAWSER_CM",
        about: "The connection manager for verbs: scm, cma or ucm",
        set: |settings, value| {
            settings.manager = match value.word()?.as_deref() {
                None | Some("scm") => Manager::Scm,
                Some("cma") => Manager::Cma,
                Some("ucm") => Manager::Ucm,
                Some(_) => return Err("use scm, cma or ucm".into()),
            };
            Ok(())
        },
        show: |settings| settings.manager.to_string(),
    },
    Variable {
        name: "HAWSER_CM_RETRIES",
        about: "How often cma and ucm repeat a step that gets no answer",
        set: |settings, value| {
            settings.manager_retries = value.number(0..=1000)?.unwrap_or(MANAGER_RETRIES);
            Ok(())
        },
        show: |settings| settings.manager_retries.to_string(),
    },
    Variable {
        name: "HAWSER_DEVICE",
        about: "The RDMA devices allowed, each as device or device:port",
        set: |settings, value| {
            settings.verbs.devices.clear();
            for item in value.items().iter().filter(|item| *item != AUTO) {
                let (device, port) = item.split_once(':').unwrap_or((item, ""));
                settings.verbs.devices.push((device.trim().into(), Value(port).number(0..=u8::MAX)?));
            }
            Ok(())
        },
        show: |settings| {
            let show =
                |(device, port): &(String, Option<u8>)| port.map_or(device.clone(), |port| format!("{device}:{port}"));
            let devices: Vec<_> = settings.verbs.devices.iter().map(show).collect();
            or_auto((!devices.is_empty()).then(|| devices.join(",")))
        },
    },
    Variable {
        name: "HAWSER_GID_INDEX",
        about: "The entry of the RDMA port's GID table to send from",
        set: |settings, value| {
            settings.verbs.gid_index = value.number(0..=u8::MAX)?;
            Ok(())
        },
        show: |settings| or_auto(settings.verbs.gid_index),
    },
    Variable {
        name: "HAWSER_MTU",
        about: "The RDMA path MTU: 256, 512, 1024, 2048 or 4096",
        set: |settings, value| {
            settings.verbs.mtu = mtu(value)?;
            Ok(())
        },
        show: |settings| or_auto(settings.verbs.mtu),
    },
    Variable {
        name: "HAWSER_PKEY",
        about: "The InfiniBand partition key",
        set: |settings, value| {
            settings.verbs.pkey = value.number(0..=u16::MAX)?;
            Ok(())
        },
        show: |settings| or_auto(settings.verbs.pkey.map(|pkey| format!("{pkey:#x}"))),
    },
    Variable {
        name: "HAWSER_SERVICE_LEVEL",
        about: "The InfiniBand service level, or on RoCE the VLAN priority",
        set: |settings, value| {
            settings.verbs.service_level = value.number(0..=15)?.unwrap_or(0);
            Ok(())
        },
        show: |settings| settings.verbs.service_level.to_string(),
    },
    Variable {
        name: "HAWSER_TRAFFIC_CLASS",
        about: "The traffic class of RDMA packets: on RoCE v2, four times the DSCP plus the ECN bits",
        set: |settings, value| {
            settings.verbs.traffic_class = value.number(0..=u8::MAX)?.unwrap_or(0);
            Ok(())
        },
        show: |settings| settings.verbs.traffic_class.to_string(),
    },
];

pub(super) fn mtu(value: Value<'_>) -> Result<Option<u32>, String> {
    match value.number(256..=4096) {
        Ok(mtu) if mtu.is_none_or(u32::is_power_of_two) => Ok(mtu),
        _ => Err("use 256, 512, 1024, 2048 or 4096".into()),
    }
}
