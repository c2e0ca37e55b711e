//! Socket addresses and connection qualifiers, as DAT has them.

use std::cell::UnsafeCell;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{AF_INET, AF_INET6, in6_addr, sockaddr_in, sockaddr_in6};

use super::error::{Failure, Result};
use super::sys::*;

/// An address that the consumer is given a pointer to.
pub struct SockAddr(UnsafeCell<sockaddr_in6>);

// SAFETY: Rust changes it only through `&mut`, and DAT lets the consumer only read it.
unsafe impl Sync for SockAddr {}

impl SockAddr {
    pub fn new(address: SocketAddr) -> Self {
        // SAFETY: all zeros are a valid `sockaddr_in6`.
        let mut raw: sockaddr_in6 = unsafe { std::mem::zeroed() };
        raw.sin6_port = address.port().to_be();
        match address {
            // `sockaddr_in` has its address at the offset of `sin6_flowinfo`.
            SocketAddr::V4(v4) => {
                raw.sin6_family = AF_INET as _;
                raw.sin6_flowinfo = v4.ip().to_bits().to_be();
            }
            SocketAddr::V6(v6) => {
                raw.sin6_family = AF_INET6 as _;
                raw.sin6_addr = in6_addr { s6_addr: v6.ip().octets() };
                raw.sin6_flowinfo = v6.flowinfo().to_be();
                raw.sin6_scope_id = v6.scope_id();
            }
        }
        Self(raw.into())
    }

    pub fn pointer(&self) -> DAT_IA_ADDRESS_PTR {
        self.0.get().cast()
    }

    pub fn into_raw(self) -> DAT_SOCK_ADDR6 {
        // SAFETY: both are the C library's `sockaddr_in6`.
        unsafe { std::mem::transmute(self.0.into_inner()) }
    }
}

/// What an endpoint has before it has a peer.
pub const UNSPECIFIED: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// # Safety
/// `address` is null, or as long as its family demands.
pub unsafe fn read(address: DAT_IA_ADDRESS_PTR) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(Failure(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED));
    }
    // SAFETY: the address is not null, and is read only as the type that its family names.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            AF_INET => {
                let raw = address.cast::<sockaddr_in>().read_unaligned();
                Ok((Ipv4Addr::from_bits(u32::from_be(raw.sin_addr.s_addr)), 0).into())
            }
            AF_INET6 => {
                let raw = address.cast::<sockaddr_in6>().read_unaligned();
                let (port, flow) = (u16::from_be(raw.sin6_port), u32::from_be(raw.sin6_flowinfo));
                Ok(SocketAddrV6::new(raw.sin6_addr.s6_addr.into(), port, flow, raw.sin6_scope_id).into())
            }
            _ => Err(Failure(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED)),
        }
    }
}

/// The port that stands for a qualifier. One below 1024 or above 65535 is mapped as uDAPL's cma maps it.
pub fn port(qualifier: DAT_CONN_QUAL) -> u16 {
    u16::try_from(qualifier).ok().filter(|port| *port >= 1024).unwrap_or((qualifier % 32001 + 33534) as u16)
}
