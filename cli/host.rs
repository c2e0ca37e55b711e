//! Tells hosts apart, even those with one name.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    boot: String,
    /// To the network, a container with a namespace of its own is a host.
    network: u64,
}

impl Host {
    pub fn this() -> Self {
        Self {
            name: rustix::system::uname().nodename().to_string_lossy().replace(|c: char| !c.is_ascii_graphic(), "?"),
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into(),
            network: fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino()),
        }
    }
}
