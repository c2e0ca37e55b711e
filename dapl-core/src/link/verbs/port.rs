//! One port: its GID, partition and MTU, and the paths that lead from it.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use if_addrs::{IfAddr, Interface};
use rdma_mummy_sys::*;

use super::object::{Object, check, zeroed};
use crate::link::PortId;
use crate::settings::{Settings, Tuning};
use crate::types::{InterfaceFilter, PortInfo, QpInfo};

const LINK_LAYER_ETHERNET: u8 = 2;
/// `IBV_QPF_GRH_REQUIRED`, as on a virtual function, which shares its LID.
const GRH_REQUIRED: u8 = 1;
/// The bit of a partition key that tells full members from limited ones.
const FULL_MEMBER: u16 = 0x8000;

/// An active port of an open device, and how it is to be used.
pub(crate) struct Port {
    pub context: Arc<Object<ibv_context>>,
    pub limits: ibv_device_attr,
    pub id: PortId,
    pub info: PortInfo,
    pub lid: u16,
    pub gid_index: u8,
    pub pkey_index: u16,
    /// As `ibv_mtu`.
    pub mtu: u8,
    pub max_message: u32,
    /// In Mbit/s.
    pub speed: u32,
    /// The GID that it was first found with, which it goes back to whenever it can.
    first_gid: Ipv6Addr,
    needs_grh: bool,
    service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) tuning: Tuning,
    pub(super) retries: Retries,
}

/// How a card repeats a packet that gets no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Retries {
    /// The exponent in 4.096 µs × 2^n.
    pub timeout: u8,
    pub count: u8,
}

/// This host's IP addresses, which on RoCE are GIDs.
pub(super) struct Interfaces<'a> {
    all: Vec<Interface>,
    /// `HAWSER_INTERFACE`.
    filters: Vec<InterfaceFilter<'a>>,
}

impl Port {
    /// The port as it is now, or what keeps it from use. It prefers the GID `first_gid`.
    pub(super) fn query(
        context: &Arc<Object<ibv_context>>,
        limits: ibv_device_attr,
        id: PortId,
        settings: &Settings,
        interfaces: &Interfaces<'_>,
        first_gid: Option<Ipv6Addr>,
    ) -> Result<Self, String> {
        let (verbs, number) = (&settings.verbs, id.number);
        let mut state: ibv_port_attr = zeroed();
        // SAFETY: the context is open, and the call only fills `state`.
        let queried = unsafe { ibv_query_port(context.raw(), number, &mut state) };
        check(queried).map_err(|error| format!("cannot be queried: {error}"))?;
        if state.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err("is not active: check its cable and the subnet manager".into());
        }
        let gid = choose_gid(context, number, &state, verbs.gid_index, interfaces, first_gid)?;
        let code = |bytes: u32| bytes.ilog2() - 7;
        let mtu = verbs.mtu.map_or(state.active_mtu.min(code(verbs.tuning.highest_mtu)), code);
        if mtu > state.active_mtu {
            return Err(format!("has an MTU of {}: lower HAWSER_MTU", 128 << state.active_mtu));
        }
        let lanes = [(1, 1), (16, 2), (2, 4), (4, 8), (8, 12)].iter().find(|(code, _)| *code == state.active_width);
        let speed =
            lanes.map_or(1, |(_, lanes)| *lanes) * lane_speed(u32::from(state.active_speed).max(state.active_speed_ex));
        Ok(Self {
            context: Arc::clone(context),
            limits,
            id,
            info: PortInfo {
                gid: gid.address.octets(),
                kind: gid.kind as u8,
                prefix_len: if gid.kind == IBV_GID_TYPE_IB { 64 } else { interfaces.prefix_len(gid.address) },
                gigabits: (speed.div_ceil(1000) as u16).into(),
                ordinal: 0,
            },
            lid: state.lid,
            gid_index: gid.index,
            pkey_index: choose_pkey(context, number, &state, verbs.pkey)?,
            mtu: mtu as u8,
            max_message: state.max_msg_sz,
            speed,
            first_gid: first_gid.unwrap_or(gid.address),
            needs_grh: state.flags & GRH_REQUIRED != 0,
            service_level: verbs.service_level,
            traffic_class: verbs.traffic_class,
            tuning: verbs.tuning,
            retries: Retries::within(settings.host_timeout).unless_set(&verbs.tuning),
        })
    }

    /// Reads its addresses and partitions again, unless it is unusable for now. True if what it uses has changed.
    pub fn refresh(&mut self, settings: &Settings) -> bool {
        let (id, interfaces) = (self.id.clone(), Interfaces::new(settings));
        let Ok(now) = Self::query(&self.context, self.limits, id, settings, &interfaces, Some(self.first_gid)) else {
            return false;
        };
        let used = |port: &Self| (port.gid(), port.gid_index, port.lid, port.pkey_index, port.mtu);
        let has_changed = used(self) != used(&now);
        *self = now;
        has_changed
    }

    pub fn gid(&self) -> Ipv6Addr {
        self.info.gid.into()
    }

    /// The port's part of what a peer must know of a queue pair.
    pub fn qp_info(&self) -> QpInfo {
        let (gid, lid) = (self.info.gid, self.lid.into());
        QpInfo { gid, lid, mtu: self.mtu, needs_grh: self.needs_grh.into(), ..QpInfo::default() }
    }

    /// The path to a peer's port. RoCE always needs the global header; InfiniBand between subnets or on demand.
    pub fn path_to(&self, gid: [u8; 16], lid: u16, peer_needs_grh: bool) -> ibv_ah_attr {
        let is_local = self.info.is_infiniband() && lid != 0 && gid[..8] == self.info.gid[..8];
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
            is_global: (!is_local || self.needs_grh || peer_needs_grh).into(),
            port_num: self.id.number,
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, info, gid_index, mtu, .. } = self;
        write!(f, "{id}, {}, GID {gid_index} ({}), MTU {}", info.kind_name(), info.ip(), 128 << mtu)
    }
}

impl Retries {
    /// Soft-RoCE takes 7 to mean for ever.
    const MAX_COUNT: u32 = 6;

    /// The shortest timeout whose tries can last for `limit`, and as many of them as do.
    fn within(limit: Duration) -> Self {
        let duration = |exponent: u8| Duration::from_nanos(4096 << exponent);
        let timeout = (1..31).find(|&exponent| duration(exponent) * (Self::MAX_COUNT + 1) >= limit).unwrap_or(31);
        // The slack lets the default of 30 s have its seventh try, which ends at 30.06 s.
        let tries = (limit.div_duration_f64(duration(timeout)) * 1.01) as u32;
        Self { timeout, count: tries.saturating_sub(1).min(Self::MAX_COUNT) as u8 }
    }

    fn unless_set(self, tuning: &Tuning) -> Self {
        Self { timeout: tuning.ack_timeout.unwrap_or(self.timeout), count: tuning.ack_retries.unwrap_or(self.count) }
    }
}

impl<'a> Interfaces<'a> {
    /// Opening the other links reports a bad filter, or a failure to list the interfaces.
    pub fn new(settings: &'a Settings) -> Self {
        let filters =
            InterfaceFilter::parse_list(settings.interface.as_deref().unwrap_or_default()).unwrap_or_default();
        Self { all: if_addrs::get_if_addrs().unwrap_or_default(), filters }
    }

    /// Those that `HAWSER_INTERFACE` names.
    pub fn selected(&self) -> impl Iterator<Item = &Interface> {
        self.all.iter().filter(|interface| self.filters.iter().any(|filter| filter.selects(interface)))
    }

    pub fn selects(&self, gid: Ipv6Addr) -> bool {
        self.selected().any(|interface| interface.ip() == gid.to_canonical())
    }

    /// How many leading bits of `gid` name its subnet. All do if its interface is in another network namespace.
    fn prefix_len(&self, gid: Ipv6Addr) -> u8 {
        match self.all.iter().find(|interface| interface.ip() == gid.to_canonical()).map(|found| &found.addr) {
            Some(IfAddr::V4(address)) => 96 + address.prefixlen,
            Some(IfAddr::V6(address)) => address.prefixlen,
            None if gid.is_unicast_link_local() => 64,
            None => 128,
        }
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

struct Gid {
    index: u8,
    address: Ipv6Addr,
    kind: ibv_gid_type,
}

/// On RoCE: version 2 before version 1, then `first_gid`, one of `HAWSER_INTERFACE`, IPv4, IPv6, and link-local.
fn choose_gid(
    context: &Object<ibv_context>,
    port: u8,
    state: &ibv_port_attr,
    wanted: Option<u8>,
    interfaces: &Interfaces<'_>,
    first_gid: Option<Ipv6Addr>,
) -> Result<Gid, String> {
    let entry = |index: u8| {
        // SAFETY: the context is open, and the call only fills `entry`. Any 16 bytes are a GID.
        unsafe {
            let mut entry: ibv_gid_entry = zeroed();
            check(ibv_query_gid_ex(context.raw(), port.into(), index.into(), &mut entry, 0))?;
            std::io::Result::Ok(Gid { index, address: entry.gid.raw.into(), kind: entry.gid_type })
        }
    };
    if entry(0).is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP)) {
        return Err("needs rdma-core 32 or later".into());
    }
    if let Some(index) = wanted.or((state.link_layer != LINK_LAYER_ETHERNET).then_some(0)) {
        return entry(index).map_err(|_| format!("has no GID {index}: check HAWSER_GID_INDEX"));
    }
    let flaws = |gid: &Gid| {
        [
            gid.kind != IBV_GID_TYPE_ROCE_V2,
            gid.address.is_unicast_link_local(),
            first_gid.is_some_and(|first| first != gid.address),
            first_gid.is_none() && !interfaces.filters.is_empty() && !interfaces.selects(gid.address),
            gid.address.to_ipv4_mapped().is_none(),
        ]
    };
    // Each entry costs a system call, so the search ends at one that cannot be bettered.
    let mut best: Option<Gid> = None;
    for gid in (0..=u8::MAX).take(state.gid_tbl_len as usize).filter_map(|index| entry(index).ok()) {
        if !flaws(&gid).contains(&true) {
            return Ok(gid);
        }
        best = best.into_iter().chain([gid]).min_by_key(flaws);
    }
    best.ok_or_else(|| "has no GID: give its network interface an address".into())
}

/// The first key of the `wanted` partition, or of any. A full member's goes first, since two limited ones cannot talk.
fn choose_pkey(
    context: &Object<ibv_context>,
    port: u8,
    state: &ibv_port_attr,
    wanted: Option<u16>,
) -> Result<u16, String> {
    let mut limited = None;
    for index in 0..state.pkey_tbl_len {
        let mut pkey = 0;
        // SAFETY: the context is open, and the call only writes the key.
        let code = unsafe { ibv_query_pkey(context.raw(), port, index.into(), ptr::from_mut(&mut pkey)) };
        let (pkey, partition) = (u16::from_be(pkey), u16::from_be(pkey) & !FULL_MEMBER);
        if code == 0 && partition != 0 && wanted.is_none_or(|wanted| wanted & !FULL_MEMBER == partition) {
            if pkey & FULL_MEMBER != 0 {
                return Ok(index);
            }
            limited.get_or_insert(index);
        }
    }
    match wanted {
        Some(wanted) => limited.ok_or_else(|| format!("is not in partition {wanted:#x}: check HAWSER_PKEY")),
        None => Ok(limited.unwrap_or(0)),
    }
}

#[test]
fn a_card_retries_for_most_of_the_host_timeout_and_no_longer() {
    for seconds in (6..600).chain([3600, 36_000]) {
        let Retries { timeout, count } = Retries::within(Duration::from_secs(seconds));
        let share = f64::from(count + 1) * 4.096e-6 * 2f64.powi(timeout.into()) / seconds as f64;
        assert!((0.74..=1.01).contains(&share) && count >= 2, "{seconds} s: {share}");
    }
    assert_eq!(Retries::within(Duration::from_secs(30)), Retries { timeout: 20, count: 6 });
}
