//! Subnets, and the choice of a network interface by name or by subnet.

use std::fmt;
use std::net::IpAddr;

use if_addrs::Interface;

/// A subnet in which this host has an address.
#[derive(Clone)]
pub(crate) struct Network {
    pub interface: String,
    pub ip: IpAddr,
    pub prefix_len: u32,
    /// The interface's speed, if it names one.
    pub megabits: Option<u32>,
}

impl Network {
    pub fn holds(&self, ip: IpAddr) -> bool {
        common_prefix(self.ip, ip) >= Some(self.prefix_len)
    }
}

/// What one item of `HAWSER_INTERFACE` selects.
pub(crate) enum InterfaceFilter<'a> {
    Name(&'a str),
    Subnet(IpAddr, u32),
}

impl<'a> InterfaceFilter<'a> {
    /// The items of a list with commas.
    pub fn parse_list(text: &'a str) -> Result<Vec<Self>, String> {
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Self::parse).collect()
    }

    /// An address alone is a subnet of one.
    fn parse(text: &'a str) -> Result<Self, String> {
        let (address, prefix) = text.split_once('/').map_or((text, None), |(ip, bits)| (ip, Some(bits.trim())));
        let problem = || format!("{text:?} is not a subnet, such as 192.0.2.0/24");
        let Ok(ip) = address.trim().parse() else { return prefix.map_or(Ok(Self::Name(text)), |_| Err(problem())) };
        let width = common_prefix(ip, ip).unwrap_or(0);
        let bits = prefix.map_or(Some(width), |bits| bits.parse().ok()).filter(|bits| *bits <= width);
        bits.map(|bits| Self::Subnet(ip, bits)).ok_or_else(problem)
    }

    pub fn selects(&self, interface: &Interface) -> bool {
        match *self {
            Self::Name(name) => name.eq_ignore_ascii_case(&interface.name),
            Self::Subnet(ip, bits) => common_prefix(ip, interface.ip()) >= Some(bits),
        }
    }
}

impl fmt::Display for InterfaceFilter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Subnet(ip, bits) => write!(f, "{ip}/{bits}"),
        }
    }
}

/// How many leading bits two addresses of one family share.
pub(crate) fn common_prefix(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}
