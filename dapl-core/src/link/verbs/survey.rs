//! Finds this host's RDMA devices, and the ports of theirs that can be used.

use std::collections::HashSet;
use std::ffi::CStr;
use std::sync::{Arc, Once};
use std::{fs, io, slice};

use rdma_mummy_sys::*;

use super::Port;
use super::object::{Object, check, zeroed};
use super::port::Interfaces;
use super::ranking::{Merit, rank};
use crate::link::{PciAddress, PortId, RdmaDevice, UsablePort};
use crate::settings::Settings;
use crate::types::Error;

const DEVICES: &str = "/sys/class/infiniband";

struct OpenDevice {
    name: String,
    context: Arc<Object<ibv_context>>,
    limits: ibv_device_attr,
}

/// Whether the kernel knows of an RDMA device, usable or not.
pub(crate) fn has_cards() -> bool {
    fs::read_dir(DEVICES).is_ok_and(|mut entries| entries.next().is_some())
}

/// The ports that the calling thread would use, best first, and why the first is.
pub(crate) fn usable_ports(settings: &Settings) -> Result<(Vec<UsablePort>, String), Error> {
    let has_one_port = settings.keeps_to_one_port();
    let (mut ports, reason) = ranked(settings, has_one_port)?;
    if has_one_port {
        ports.truncate(1);
    }
    Ok((ports.into_iter().map(|port| UsablePort { id: port.id, info: port.info }).collect(), reason))
}

/// The devices that have a usable port: first the one for a caller that will keep to it, then the best.
pub(crate) fn list_devices(settings: &Settings) -> Vec<RdmaDevice> {
    // Opening an adapter says why there is none, if that matters.
    let (mut ports, _) = ranked(settings, true).unwrap_or_default();
    let mut names = HashSet::new();
    ports.retain(|port| names.insert(port.id.device.clone()));
    let describe = |port: Port| RdmaDevice {
        pci: fs::canonicalize(format!("{DEVICES}/{}", port.id.device)).ok().and_then(|path| PciAddress::above(&path)),
        name: port.id.device,
        is_infiniband: port.info.is_infiniband(),
        bits_per_second: u64::from(port.speed) * 1_000_000,
        mtu: 128 << port.mtu,
    };
    ports.into_iter().map(describe).collect()
}

/// Opens a port that a survey has found. The survey keeps nothing open, since most ports are never needed.
pub(super) fn open_port(UsablePort { id, info }: &UsablePort, settings: &Settings) -> Result<Port, Error> {
    let mut faults = Vec::new();
    if let Some(OpenDevice { context, limits, .. }) = open_devices(|name| name == id.device, &mut faults)?.pop() {
        return Port::query(&context, limits, id.clone(), settings, &Interfaces::new(settings), Some(info.gid.into()))
            .map_err(|fault| Error::LinkUnavailable(format!("{id} {fault}")));
    }
    Err(Error::LinkUnavailable(format!("{id} is gone: {}", faults.join("; "))))
}

fn ranked(settings: &Settings, has_one_port: bool) -> Result<(Vec<Port>, String), Error> {
    let interfaces = Interfaces::new(settings);
    // A DAT program's peers are told its address beforehand, so that must not depend on where it happens to run.
    let core = if settings.serves_dat_programs { 0 } else { rustix::thread::sched_getcpu() };
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    let mut devices = open_devices(|name| settings.verbs.allows(name, None), &mut faults)?;
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    for OpenDevice { name, context, limits } in devices {
        for number in (1..=limits.phys_port_cnt).filter(|number| settings.verbs.allows(&name, Some(*number))) {
            let id = PortId { device: name.clone(), number };
            match Port::query(&context, limits, id.clone(), settings, &interfaces, None) {
                Ok(mut port) => {
                    port.info.ordinal = ports.len() as u8;
                    let is_selected = is_selected(&port, &interfaces);
                    ports.push((Merit { info: port.info, is_selected, is_near: is_near(&name, core) }, port));
                }
                Err(fault) => faults.push(format!("{id} {fault}")),
            }
        }
    }
    if ports.is_empty() {
        return Err(unavailable(settings, &faults));
    }
    let mut reason = rank(&mut ports, core, has_one_port);
    if !settings.verbs.devices.is_empty() {
        reason += " of those named";
    }
    Ok((ports.into_iter().map(|(_, port)| port).collect(), reason))
}

/// Whether `HAWSER_INTERFACE` names one of the port's interfaces, which on InfiniBand are IPoIB's.
fn is_selected(port: &Port, interfaces: &Interfaces<'_>) -> bool {
    let PortId { device, number } = &port.id;
    let is_its_own = |name: &str| {
        let index = fs::read_to_string(format!("{DEVICES}/{device}/device/net/{name}/dev_port"));
        index.is_ok_and(|index| index.trim().parse() == Ok(number - 1))
    };
    if port.info.is_infiniband() {
        interfaces.selected().any(|interface| is_its_own(&interface.name))
    } else {
        interfaces.selects(port.gid())
    }
}

/// A device that names no NUMA node is near every core.
fn is_near(device: &str, core: usize) -> bool {
    let node = fs::read_to_string(format!("{DEVICES}/{device}/device/numa_node"));
    let node = node.ok().and_then(|node| node.trim().parse::<u32>().ok());
    node.is_none_or(|node| fs::exists(format!("/sys/devices/system/cpu/cpu{core}/node{node}")).unwrap_or(true))
}

fn open_devices(is_wanted: impl Fn(&str) -> bool, faults: &mut Vec<String>) -> Result<Vec<OpenDevice>, Error> {
    let mut count = 0;
    // SAFETY: the call only writes the count.
    let list = unsafe { ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Err(Error::LinkUnavailable(match io::Error::last_os_error() {
            error if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                "libibverbs is not installed: install rdma-core (libibverbs1 and ibverbs-providers on Debian)".into()
            }
            error => format!("the kernel offers no RDMA device ({error}): it needs a card, and the ib_uverbs module"),
        }));
    }
    let mut open = Vec::new();
    // SAFETY: the list holds `count` devices until it is freed, and an opened context outlives it.
    unsafe {
        for &device in slice::from_raw_parts(list, count as usize) {
            let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
            if !is_wanted(&name) {
                faults.push(format!("{name} is not the device asked for"));
            } else if (*device).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                faults.push(format!("{name} is neither InfiniBand nor RoCE"));
            } else {
                prepare_for_forks();
                let context = Object::new("open it", ibv_open_device(device), ibv_close_device, &[]);
                match context.and_then(|context| OpenDevice::query(name.clone(), context)) {
                    Ok(device) => open.push(device),
                    Err(error) => faults.push(format!("{name}: {error}")),
                }
            }
        }
        ibv_free_device_list(list);
    }
    Ok(open)
}

impl OpenDevice {
    fn query(name: String, context: Object<ibv_context>) -> Result<Self, Error> {
        let mut limits: ibv_device_attr = zeroed();
        // SAFETY: the context is open, and the call only fills `limits`.
        check(unsafe { ibv_query_device(context.raw(), &mut limits) }).map_err(Error::system("query it"))?;
        Ok(Self { name, context: Arc::new(context), limits })
    }
}

/// Before Linux 5.12, a write after a fork moves the parent off its pinned pages, and the card's queues are among them.
/// libibverbs can keep such pages from children, if it is told before a device is opened.
fn prepare_for_forks() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        // SAFETY: neither call takes an argument.
        let code = unsafe { if ibv_is_fork_initialized() == IBV_FORK_DISABLED { ibv_fork_init() } else { 0 } };
        // Another library has used verbs first, so the program cannot have relied on forks either.
        if let Err(error) = check(code) {
            tracing::info!("a fork may break RDMA connections ({error}); RDMAV_FORK_SAFE=1 prevents that");
        }
    });
}

fn unavailable(settings: &Settings, faults: &[String]) -> Error {
    let advice = if settings.verbs.devices.is_empty() { "" } else { "; check HAWSER_DEVICE" };
    Error::LinkUnavailable(match faults {
        [] => format!("there is no RDMA device or port: it needs a card, and its driver in ibverbs-providers{advice}"),
        _ => format!("no RDMA port can be used: {}{advice}", faults.join("; ")),
    })
}
