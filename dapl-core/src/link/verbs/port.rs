//! The choice of device, port, GID and MTU.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::{fmt, fs, io, ptr, slice};

use rdma_mummy_sys::*;

use super::object::{Object, check, zeroed};
use crate::link::{PciAddress, RdmaDevice};
use crate::settings::{Tuning, VerbsSettings};
use crate::types::Error;

const LINK_LAYER_ETHERNET: u8 = 2;
/// The bit of a partition key that tells full members from limited ones.
const FULL_MEMBER: u16 = 0x8000;

/// An active port of an open device, and how it is to be used.
pub(crate) struct Port {
    pub context: Arc<Object<ibv_context>>,
    pub limits: ibv_device_attr,
    pub name: String,
    pub number: u8,
    pub lid: u16,
    pub gid: Ipv6Addr,
    pub gid_index: u8,
    pub pkey_index: u16,
    /// As `ibv_mtu`.
    pub mtu: u8,
    pub max_message: u32,
    kind: ibv_gid_type,
    /// In Mbit/s.
    speed: u32,
    service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) tuning: Tuning,
}

/// The devices that have a usable port: first the one that the calling thread would get, then the best.
pub(crate) fn list_devices(settings: &VerbsSettings) -> Vec<RdmaDevice> {
    // Opening an adapter says why there is none, if that matters.
    let mut ports = Port::ranked(settings).unwrap_or_default();
    let mut names = HashSet::new();
    ports.retain(|port| names.insert(port.name.clone()));
    ports.iter().map(Port::describe_device).collect()
}

impl Port {
    /// The fastest active port near this thread. Ranks on different cores spread over equal ones.
    pub fn choose(settings: &VerbsSettings) -> Result<Self, Error> {
        Ok(Self::ranked(settings)?.swap_remove(0))
    }

    /// Every usable port: first the one to [`choose`](Self::choose), then the best.
    fn ranked(settings: &VerbsSettings) -> Result<Vec<Self>, Error> {
        let mut faults = Vec::new();
        let mut ports = Vec::new();
        for (name, context) in open_devices(settings, &mut faults)? {
            let mut limits: ibv_device_attr = zeroed();
            // SAFETY: the context is open, and the call only fills `limits`.
            let queried = unsafe { ibv_query_device(context.raw(), &mut limits) };
            check(queried).map_err(Error::system("query an RDMA device"))?;
            for number in
                (1..=limits.phys_port_cnt).filter(|number| settings.port.is_none_or(|wanted| wanted == *number))
            {
                match Self::query(&name, &context, limits, number, settings) {
                    Ok(port) => ports.push(port),
                    Err(fault) => faults.push(format!("{name}:{number} {fault}")),
                }
            }
        }
        let cpu = rustix::thread::sched_getcpu();
        let merit = |port: &Self| (port.kind == IBV_GID_TYPE_IB, port.is_near(cpu), port.speed);
        ports.sort_by_cached_key(|port| (Reverse(merit(port)), port.name.clone()));
        let class = |port: &Self| (merit(port), port.gid.to_bits() >> 64);
        let best = ports.first().map(class).ok_or_else(|| unavailable(settings, &faults))?;
        let (mut equals, others): (Vec<_>, Vec<_>) = ports.into_iter().partition(|port| class(port) == best);
        let turn = cpu % equals.len();
        equals.rotate_left(turn);
        Ok(equals.into_iter().chain(others).collect())
    }

    fn describe_device(&self) -> RdmaDevice {
        let folder = fs::canonicalize(format!("/sys/class/infiniband/{}", self.name));
        RdmaDevice {
            name: self.name.clone(),
            pci: folder.ok().and_then(|folder| PciAddress::above(&folder)),
            is_infiniband: self.kind == IBV_GID_TYPE_IB,
            bits_per_second: u64::from(self.speed) * 1_000_000,
            mtu: 128 << self.mtu,
        }
    }

    fn query(
        name: &str,
        context: &Arc<Object<ibv_context>>,
        limits: ibv_device_attr,
        number: u8,
        settings: &VerbsSettings,
    ) -> Result<Self, String> {
        let mut state: ibv_port_attr = zeroed();
        // SAFETY: the context is open, and the call only fills `state`.
        let queried = unsafe { ibv_query_port(context.raw(), number, &mut state) };
        check(queried).map_err(|error| format!("cannot be queried: {error}"))?;
        if state.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err("is not active: check its cable and the subnet manager".into());
        }
        if limits.max_srq == 0 {
            return Err("has no shared receive queues".into());
        }
        let (gid_index, gid, kind) = choose_gid(context, number, &state, settings.gid_index)?;
        let code = |bytes: u32| bytes.ilog2() - 7;
        let mtu = settings.mtu.map_or(state.active_mtu.min(code(settings.tuning.highest_mtu)), code);
        if mtu > state.active_mtu {
            return Err(format!("has an MTU of {}: lower HAWSER_MTU", 128 << state.active_mtu));
        }
        let lanes = [(1, 1), (16, 2), (2, 4), (4, 8), (8, 12)].iter().find(|(code, _)| *code == state.active_width);
        Ok(Self {
            context: Arc::clone(context),
            limits,
            name: name.into(),
            number,
            lid: state.lid,
            gid,
            gid_index,
            pkey_index: settings.pkey.map_or(Ok(0), |pkey| find_pkey(context, number, &state, pkey))?,
            mtu: mtu as u8,
            max_message: state.max_msg_sz,
            kind,
            speed: lanes.map_or(1, |(_, lanes)| *lanes)
                * lane_speed(u32::from(state.active_speed).max(state.active_speed_ex)),
            service_level: settings.service_level,
            traffic_class: settings.traffic_class,
            tuning: settings.tuning,
        })
    }

    /// A device that names no NUMA node is near every core.
    fn is_near(&self, cpu: usize) -> bool {
        let node = fs::read_to_string(format!("/sys/class/infiniband/{}/device/numa_node", self.name));
        let node = node.ok().and_then(|node| node.trim().parse::<u32>().ok());
        node.is_none_or(|node| fs::exists(format!("/sys/devices/system/cpu/cpu{cpu}/node{node}")).unwrap_or(true))
    }

    /// The path to a peer's port. RoCE always needs the global header; InfiniBand only between subnets.
    pub fn path_to(&self, gid: [u8; 16], lid: u16) -> ibv_ah_attr {
        let global = self.kind != IBV_GID_TYPE_IB || lid == 0 || gid[..8] != self.gid.octets()[..8];
        let (sgid_index, traffic_class) = (self.gid_index, self.traffic_class);
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: gid },
                flow_label: 0,
                sgid_index,
                hop_limit: self.tuning.hop_limit,
                traffic_class,
            },
            dlid: lid,
            sl: self.service_level,
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: self.number,
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, number, gid, gid_index, mtu, .. } = self;
        let kind = match self.kind {
            IBV_GID_TYPE_IB => "InfiniBand",
            IBV_GID_TYPE_ROCE_V1 => "RoCE v1",
            _ => "RoCE v2",
        };
        write!(f, "{name}:{number}, {kind}, GID {gid_index} ({gid}), MTU {}", 128 << mtu)
    }
}

/// In Mbit/s, from the code for SDR, DDR, QDR, FDR10, FDR, or EDR and its doublings.
fn lane_speed(code: u32) -> u32 {
    match code {
        ..=4 => 2500 * code,
        8 => 10_000,
        16 => 14_000,
        _ => 25_000 * (code / 32),
    }
}

type OpenDevice = (String, Arc<Object<ibv_context>>);

fn open_devices(settings: &VerbsSettings, faults: &mut Vec<String>) -> Result<Vec<OpenDevice>, Error> {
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
            if settings.device.as_ref().is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&name)) {
                faults.push(format!("{name} is not the device asked for"));
            } else if (*device).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                faults.push(format!("{name} is neither InfiniBand nor RoCE"));
            } else {
                match Object::new("open it", ibv_open_device(device), ibv_close_device, &[]) {
                    Ok(context) => open.push((name, Arc::new(context))),
                    Err(error) => faults.push(format!("{name}: {error}")),
                }
            }
        }
        ibv_free_device_list(list);
    }
    Ok(open)
}

fn unavailable(settings: &VerbsSettings, faults: &[String]) -> Error {
    let advice = if settings.device.is_some() { "; check HAWSER_DEVICE" } else { "" };
    Error::LinkUnavailable(match faults {
        [] => format!("there is no RDMA device or port: it needs a card, and its driver in ibverbs-providers{advice}"),
        _ => format!("no RDMA port can be used: {}{advice}", faults.join("; ")),
    })
}

/// On RoCE: version 2 before version 1, then IPv4 before IPv6 before link-local.
fn choose_gid(
    context: &Object<ibv_context>,
    port: u8,
    state: &ibv_port_attr,
    wanted: Option<u8>,
) -> Result<(u8, Ipv6Addr, ibv_gid_type), String> {
    let entry = |index: u8| {
        // SAFETY: the context is open, and the call only fills `entry`. Any 16 bytes are a GID.
        unsafe {
            let mut entry: ibv_gid_entry = zeroed();
            check(ibv_query_gid_ex(context.raw(), port.into(), index.into(), &mut entry, 0)).ok()?;
            Some((index, Ipv6Addr::from(entry.gid.raw), entry.gid_type))
        }
    };
    if let Some(index) = wanted.or((state.link_layer != LINK_LAYER_ETHERNET).then_some(0)) {
        return entry(index).ok_or_else(|| format!("has no GID {index}: check HAWSER_GID_INDEX"));
    }
    let entries = (0..=u8::MAX).take(state.gid_tbl_len as usize).filter_map(entry);
    entries
        .min_by_key(|(_, gid, kind)| {
            (*kind != IBV_GID_TYPE_ROCE_V2, gid.to_ipv4_mapped().is_none(), gid.is_unicast_link_local())
        })
        .ok_or_else(|| "has no GID: give its network interface an address".into())
}

fn find_pkey(context: &Object<ibv_context>, port: u8, state: &ibv_port_attr, wanted: u16) -> Result<u16, String> {
    let is_it = |&index: &u16| {
        let mut pkey = 0;
        // SAFETY: the call only writes the key.
        let code = unsafe { ibv_query_pkey(context.raw(), port, index.into(), ptr::from_mut(&mut pkey)) };
        code == 0 && u16::from_be(pkey) | FULL_MEMBER == wanted | FULL_MEMBER
    };
    (0..state.pkey_tbl_len).find(is_it).ok_or_else(|| format!("is not in partition {wanted:#x}: check HAWSER_PKEY"))
}
