//! Where an adapter can be reached, and the routes from one adapter to another.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use arrayvec::ArrayVec;
use zerocopy::{FromBytes, IntoBytes};

use crate::types::{Error, LinkKind, Manager, UdAddress};

const LOCATOR_BYTES: usize = 28;
/// Besides a bit for each link, the first byte has these: the verbs manager, whether loopback is not listened on, and
/// whether it listens in a shared folder.
const MANAGER_BITS: u8 = 0b1_1000;
const OWN_IPS_ONLY: u8 = 0b10_0000;
const IN_FOLDER: u8 = 0b100_0000;
const END: u8 = 0;
const UD: u8 = 1;
const V4: u8 = 4;
const V6: u8 = 6;
/// The host of an address that was made from an IP address alone.
const UNKNOWN_HOST: u64 = 0;

/// The address of an interface adapter: its links, its host, and the best of its IP addresses that fit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IaAddress {
    links: u8,
    host: u64,
    /// Under `ucm` its UD address, and then its IP addresses, best first. Each follows a tag byte.
    locators: [u8; LOCATOR_BYTES],
}

/// One way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub link: LinkKind,
    /// Unused on shm.
    pub ip: IpAddr,
    /// On shm through the shared folder: the host under whose name the peer listens there.
    pub folder: Option<u64>,
}

impl IaAddress {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 1 + 8 + LOCATOR_BYTES;

    pub(crate) fn new(links: &[LinkKind], host: u64, ips: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { links: links.iter().fold(0, |mask, link| mask | link.bit()), host, locators: Self::pack(None, ips) }
    }

    fn pack(ud: Option<UdAddress>, ips: impl IntoIterator<Item = IpAddr>) -> [u8; LOCATOR_BYTES] {
        let mut packed = ArrayVec::<u8, LOCATOR_BYTES>::new();
        if let Some(ud) = ud {
            packed.extend([UD].iter().chain(ud.as_bytes()).copied());
        }
        for ip in ips {
            let locator = match ip {
                IpAddr::V4(ip) => [&[V4][..], &ip.octets()].concat(),
                IpAddr::V6(ip) => [&[V6][..], &ip.octets()].concat(),
            };
            // One that does not fit is left out; a shorter one may still.
            let _ = packed.try_extend_from_slice(&locator);
        }
        let mut locators = [END; LOCATOR_BYTES];
        locators[..packed.len()].copy_from_slice(&packed);
        locators
    }

    /// Records the manager of its verbs connections, whether it listens on its own IP addresses alone, and whether it
    /// listens in the shared folder.
    pub(crate) fn with_options(mut self, manager: Manager, own_ips_only: bool, in_folder: bool) -> Self {
        self.links |= (manager as u8) << MANAGER_BITS.trailing_zeros();
        self.links |= u8::from(own_ips_only) * OWN_IPS_ONLY;
        self.links |= u8::from(in_folder && self.offers(LinkKind::Shm)) * IN_FOLDER;
        self
    }

    /// The host under whose name it listens in the shared folder, if it does.
    pub(crate) fn in_folder(&self) -> Option<u64> {
        (self.links & IN_FOLDER != 0).then_some(self.host)
    }

    /// Makes `ip` the best of its IP addresses.
    pub(crate) fn put_first(&mut self, ip: IpAddr) {
        let ips = [ip].into_iter().chain(self.ips().filter(|other| *other != ip));
        self.locators = Self::new(&[], self.host, ips).locators;
    }

    /// The addresses to listen on. There are none if it listens on all.
    pub(crate) fn listening_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.ips().filter(|_| self.links & OWN_IPS_ONLY != 0)
    }

    /// The manager of its verbs connections.
    pub(crate) fn manager(&self) -> Manager {
        let index = (self.links & MANAGER_BITS) >> MANAGER_BITS.trailing_zeros();
        Manager::ALL.get(usize::from(index)).copied().unwrap_or_default()
    }

    /// Says that `ucm` answers at `ud`. That leaves room for one IPv4 address.
    pub(crate) fn set_ud_address(&mut self, ud: UdAddress) {
        self.links = self.links & !MANAGER_BITS | (Manager::Ucm as u8) << MANAGER_BITS.trailing_zeros();
        self.locators = Self::pack(Some(ud), self.ips());
    }

    pub(crate) fn ud_address(&self) -> Option<UdAddress> {
        self.split_ud_address().map(|(ud, _)| ud)
    }

    fn split_ud_address(&self) -> Option<(UdAddress, &[u8])> {
        UdAddress::read_from_prefix(self.locators.strip_prefix(&[UD])?).ok()
    }

    /// The manager of its connections over `link`.
    pub(crate) fn manager_of(&self, link: LinkKind) -> Manager {
        if matches!(link, LinkKind::Shm | LinkKind::Tcp) { Manager::Scm } else { self.manager() }
    }

    /// The adapter at `ip`, on whichever link it and the requester both have.
    pub fn from_ip(ip: IpAddr) -> Self {
        Self::new(LinkKind::ALL, UNKNOWN_HOST, [ip])
    }

    /// The same adapter, for a service point that listens at `ip` alone.
    #[must_use]
    pub fn narrowed_to(&self, ip: IpAddr) -> Self {
        let ud = self.ud_address().filter(|_| ip.is_ipv4());
        Self { links: self.links | OWN_IPS_ONLY, host: self.host, locators: Self::pack(ud, [ip]) }
    }

    /// The same adapter, to be reached over any link but verbs.
    #[must_use]
    pub fn without_verbs(&self) -> Self {
        Self { links: self.links & !LinkKind::Verbs.bit(), ..self.clone() }
    }

    /// Recognises a `peer` that was made [`from_ip`](Self::from_ip) of this host, so that shm reaches it.
    #[must_use]
    pub fn locate(&self, peer: &Self) -> Self {
        let is_here = |ip: &IpAddr| {
            let of_an_interface = || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|one| one.ip() == *ip));
            ip.is_loopback() || ip.is_unspecified() || self.ips().any(|own| own == *ip) || of_an_interface()
        };
        match peer.ips().next().filter(|_| peer.host == UNKNOWN_HOST).filter(is_here) {
            Some(ip) => {
                let links = peer.links | self.links & MANAGER_BITS | (u8::from(!ip.is_unspecified()) * OWN_IPS_ONLY);
                Self { links, host: self.host, locators: peer.locators }
            }
            None => peer.clone(),
        }
    }

    /// Whether both are on one host: by its identity, or if one was made from an IP address, by that.
    pub fn shares_host_with(&self, other: &Self) -> bool {
        if self.host == UNKNOWN_HOST || other.host == UNKNOWN_HOST {
            self.ips().any(|ip| other.ips().any(|theirs| theirs == ip))
        } else {
            self.host == other.host
        }
    }

    /// The address, to hand to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [self.links; Self::LEN];
        bytes[1..9].copy_from_slice(&self.host.to_le_bytes());
        bytes[9..].copy_from_slice(&self.locators);
        bytes
    }

    /// The address that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let parse = || {
            let (&links, rest) = bytes.split_first().filter(|(links, _)| **links != 0)?;
            let (host, locators) = rest.split_first_chunk()?;
            Some(Self { links, host: u64::from_le_bytes(*host), locators: locators.try_into().ok()? })
        };
        parse().ok_or_else(|| Error::InvalidParameter(format!("these {} bytes are no adapter's address", bytes.len())))
    }

    /// A number that is the same for all adapters of its host.
    pub fn host_id(&self) -> u64 {
        self.host
    }

    /// Its host, if it offers shm. Adapters with the same one can share a segment.
    pub fn sharing_host(&self) -> Option<u64> {
        (self.offers(LinkKind::Shm) && self.host != UNKNOWN_HOST).then_some(self.host)
    }

    /// Whether `peer` offers verbs, and is known to connect it by another manager.
    pub(crate) fn differs_in_manager(&self, peer: &Self) -> bool {
        peer.offers(LinkKind::Verbs) && peer.host != UNKNOWN_HOST && peer.manager() != self.manager()
    }

    fn offers(&self, link: LinkKind) -> bool {
        self.links & link.bit() != 0
    }

    /// Its IP addresses, best first.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let mut rest = self.split_ud_address().map_or(&self.locators[..], |(_, rest)| rest);
        std::iter::from_fn(move || {
            let (ip, after) = match rest {
                [V4, after @ ..] => after.split_first_chunk::<4>().map(|(ip, after)| (IpAddr::from(*ip), after))?,
                [V6, after @ ..] => after.split_first_chunk::<16>().map(|(ip, after)| (IpAddr::from(*ip), after))?,
                _ => return None,
            };
            rest = after;
            Some(ip)
        })
    }

    /// The ways from here to `peer` over the `allowed` links, best first, or why there is none.
    pub(crate) fn routes_to(&self, peer: &Self, allowed: &[LinkKind]) -> Result<Vec<Route>, String> {
        let same_host = self.host == peer.host;
        let same_kernel = |host: &u64| self.in_folder().is_some_and(|own| own >> 32 == host >> 32);
        let folder = peer.in_folder().filter(|host| !same_host && same_kernel(host));
        let mut routes = Vec::new();
        let managers_agree = !self.differs_in_manager(peer);
        for &link in allowed.iter().filter(|link| peer.offers(**link) && (managers_agree || **link != LinkKind::Verbs))
        {
            let mut ips: Vec<IpAddr> = match (link == LinkKind::Shm, same_host) {
                _ if self.manager_of(link) == Manager::Ucm => peer.ud_address().iter().map(UdAddress::ip).collect(),
                (true, false) if folder.is_none() => continue,
                (true, _) => vec![Ipv4Addr::LOCALHOST.into()],
                (false, true) => vec![peer.listening_ips().next().unwrap_or(Ipv4Addr::LOCALHOST.into())],
                (false, false) => peer.ips().collect(),
            };
            // An address that both hosts have leads back here.
            ips.sort_by_key(|ip| self.ips().any(|own| own == *ip));
            routes.extend(ips.into_iter().map(|ip| Route {
                link,
                ip,
                folder: folder.filter(|_| link == LinkKind::Shm),
            }));
        }
        if routes.is_empty() {
            let ours = LinkKind::list(allowed.iter().copied());
            let theirs = LinkKind::list(LinkKind::ALL.iter().copied().filter(|link| peer.offers(*link)));
            let place = if same_host { "this host" } else { "another host or network namespace" };
            return Err(format!(
                "no link reaches it: it is on {place} and offers {theirs}, and this process may use {ours}; \
                 check HAWSER_LINKS and HAWSER_CM on both, that both hosts have a network address, and for containers \
                 on one host, HAWSER_SHM_DIR"
            ));
        }
        Ok(routes)
    }
}

impl fmt::Display for IaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ips().next().or(self.ud_address().as_ref().map(UdAddress::ip)) {
            Some(IpAddr::V4(ip)) => write!(f, "{ip}"),
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            None => write!(f, "host-{:08x}", self.host as u32),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.link == LinkKind::Shm { self.link.fmt(f) } else { write!(f, "{} to {}", self.link, self.ip) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use LinkKind::{Shm, Tcp};

    fn address(links: &[LinkKind], host: u64, ips: &[&str]) -> IaAddress {
        IaAddress::new(links, host, ips.iter().map(|ip| ip.parse().unwrap()))
    }

    fn routes(from: &IaAddress, to: &IaAddress) -> Vec<String> {
        from.routes_to(to, &[Shm, Tcp]).unwrap().iter().map(Route::to_string).collect()
    }

    #[test]
    fn the_best_locators_that_fit_survive_the_trip() {
        let sent = address(&[Tcp], 7, &["2001:db8::1", "2001:db8::2", "192.0.2.1", "192.0.2.2", "192.0.2.3"]);
        let got = IaAddress::from_bytes(&sent.to_bytes()).unwrap();
        assert_eq!(got, sent);
        assert_eq!(got.ips().map(|ip| ip.to_string()).collect::<Vec<_>>(), ["2001:db8::1", "192.0.2.1", "192.0.2.2"]);
        assert!(IaAddress::from_bytes(&sent.to_bytes()[1..]).is_err());
    }

    #[test]
    fn a_ud_address_travels_with_the_best_ipv4_address() {
        let mut sent = address(&[Tcp], 7, &["2001:db8::1", "192.0.2.1", "192.0.2.2"]);
        assert_eq!(sent.ud_address(), None);
        sent.set_ud_address(UdAddress::new([4; 16], 0x1234, 0xab_cdef));
        let got = IaAddress::from_bytes(&sent.to_bytes()).unwrap();
        let ud = got.ud_address().unwrap();
        assert_eq!((ud.gid, ud.lid.get(), ud.qpn()), ([4; 16], 0x1234, 0xab_cdef));
        assert_eq!(got.ips().map(|ip| ip.to_string()).collect::<Vec<_>>(), ["192.0.2.1"]);
    }

    #[test]
    fn routes_prefer_memory_and_put_an_address_of_both_hosts_last() {
        let here = address(&[Shm, Tcp], 1, &["192.0.2.1", "198.51.100.1"]);
        assert_eq!(routes(&here, &here), ["shm", "tcp to 127.0.0.1"]);
        let there = address(&[Shm, Tcp], 2, &["198.51.100.1", "192.0.2.2"]);
        assert_eq!(routes(&here, &there), ["tcp to 192.0.2.2", "tcp to 198.51.100.1"]);
        assert!(here.routes_to(&there, &[Shm]).unwrap_err().contains("HAWSER_LINKS"));
    }
}
