//! The address of this host, and the user of this process.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::interfaces::local_ips;
use crate::settings::Settings;
use crate::types::{Error, IaAddress, LinkKind};

/// The address of an adapter in this process.
pub(crate) fn local_address(links: &[LinkKind], settings: &Settings) -> Result<IaAddress, Error> {
    let ips = if links == [LinkKind::Shm] { Vec::new() } else { local_ips(settings.interface.as_deref())? };
    let address = IaAddress::new(links, host_identity()?, ips);
    Ok(address.with_options(settings.manager, settings.interface.is_some(), settings.shm_dir.is_some()))
}

/// Whether the kernel means this process's user by `uid`.
pub(crate) fn is_own_user(uid: u32) -> bool {
    /// Stands for every user that has no id in this process's namespace.
    const OVERFLOW_UID: u32 = 65534;
    uid == rustix::process::geteuid().as_raw() && uid != OVERFLOW_UID
}

/// Equal for processes that share a kernel and a network namespace, and so abstract sockets and loopback. Its high
/// half depends on the kernel alone.
fn host_identity() -> Result<u64, Error> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").map_err(Error::system("read the boot id in /proc"))?;
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_err(Error::system("find the network namespace"))?;
    let (mut hasher, mut identity) = (blake3::Hasher::new(), [0; 8]);
    hasher.update(&boot).finalize_xof().fill(&mut identity[4..]);
    hasher.update(&namespace.ino().to_le_bytes()).finalize_xof().fill(&mut identity[..4]);
    Ok(u64::from_le_bytes(identity))
}
