//! Addresses as applications give them: as bytes, or as a node and a service. And the keys that go with the latter.

use std::ffi::{CStr, CString, c_char, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{iter, ptr, slice};

use hawser_transport::Address;

use super::error::{Errno, Result, require};
use super::sys::*;

/// The source that leaves the place open, and so stands for an ordinary endpoint with a secret address.
pub fn anywhere() -> Address {
    Address::well_known((Ipv4Addr::UNSPECIFIED, 0).into())
}

/// # Safety
///
/// `text` is null or terminated, and outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: `text` is not null, so it is terminated and outlives the result.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
///
/// `bytes` is null or has `len` bytes.
pub unsafe fn address(bytes: *const c_void, len: usize) -> Result<Option<Address>> {
    // SAFETY: `bytes` is not null, so it has `len` bytes.
    let bytes = (!bytes.is_null()).then(|| unsafe { slice::from_raw_parts(bytes.cast(), len) });
    Ok(bytes.map(Address::from_bytes).transpose()?)
}

/// An `auth_key`, which is empty if there is none.
///
/// # Safety
///
/// `bytes` is null or has `len` bytes.
pub unsafe fn key(bytes: *const u8, len: usize) -> Result<Vec<u8>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    // A length alone asks for 1.20's keys in the address vector.
    require(!bytes.is_null(), FI_EINVAL)?;
    // SAFETY: `bytes` is not null, so it has `len` bytes.
    Ok(unsafe { slice::from_raw_parts(bytes, len) }.to_vec())
}

/// An address that came with a key keeps it where the endpoint has none.
pub fn with_key(address: Address, key: &[u8]) -> Address {
    if key.is_empty() { address } else { address.with_key(key) }
}

/// Looks up a node and a service, as `fi_getinfo` takes them with `flags`.
///
/// No node means every interface for a source, and this host otherwise. IPv4 is preferred, so that both ends agree.
pub fn resolve(node: Option<&CStr>, service: Option<&CStr>, flags: u64) -> std::result::Result<SocketAddr, String> {
    let flag = |theirs, ours| if flags & theirs == 0 { 0 } else { ours };
    let pointer = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    let found = |why: &CStr| {
        let [node, service] = [node, service].map(Option::unwrap_or_default);
        format!("node {node:?} and service {service:?}: {}", why.to_string_lossy())
    };
    // SAFETY: zeros are valid hints. The list is read only after the call has made it, each address as the type of its
    // family, and then freed.
    unsafe {
        let mut hints: libc::addrinfo = std::mem::zeroed();
        hints.ai_socktype = libc::SOCK_STREAM;
        hints.ai_flags = flag(FI_SOURCE, libc::AI_PASSIVE) | flag(FI_NUMERICHOST, libc::AI_NUMERICHOST);
        // The C library would take a port that is too large modulo 65536.
        if service.and_then(|service| service.to_str().ok()?.trim().parse::<u64>().ok()) > Some(u16::MAX.into()) {
            return Err(found(c"a port is at most 65535"));
        }
        let mut list = ptr::null_mut();
        let code = libc::getaddrinfo(pointer(node), pointer(service), &hints, &mut list);
        if code != 0 {
            return Err(found(CStr::from_ptr(libc::gai_strerror(code))));
        }
        let places = iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()).filter_map(|entry| {
            Some(match entry.ai_family {
                libc::AF_INET => {
                    let at = entry.ai_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    (Ipv4Addr::from(u32::from_be(at.sin_addr.s_addr)), u16::from_be(at.sin_port)).into()
                }
                libc::AF_INET6 => {
                    let at = entry.ai_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    SocketAddrV6::new(Ipv6Addr::from(at.sin6_addr.s6_addr), u16::from_be(at.sin6_port), 0, 0).into()
                }
                _ => return None,
            })
        });
        let best = places.min_by_key(SocketAddr::is_ipv6);
        libc::freeaddrinfo(list);
        best.ok_or_else(|| found(c"no IP address"))
    }
}

/// The node `steps` after `first`: the next IP addresses, or the names whose final number counts up.
pub fn nth_node(first: &CStr, steps: usize) -> Option<CString> {
    if steps == 0 {
        return Some(first.into());
    }
    let first = first.to_str().ok()?;
    let name = if let Ok(ip) = first.parse::<Ipv4Addr>() {
        Ipv4Addr::from(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string()
    } else if let Ok(ip) = first.parse::<Ipv6Addr>() {
        Ipv6Addr::from(ip.to_bits().checked_add(steps as u128)?).to_string()
    } else {
        let (stem, digits) = first.split_at(first.trim_end_matches(|last: char| last.is_ascii_digit()).len());
        format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len())
    };
    CString::new(name).ok()
}

/// The well-known address of the peer that is `ports` ports after `place`.
pub fn peer_at(place: SocketAddr, ports: usize) -> std::result::Result<Address, String> {
    let port = u16::try_from(ports).ok().and_then(|ports| place.port().checked_add(ports)).filter(|port| *port != 0);
    Ok(Address::well_known((place.ip(), port.ok_or("a peer's port is from 1 to 65535")?).into()))
}

/// The source and the destination that `fi_getinfo`'s arguments name.
///
/// # Safety
///
/// The arguments are as that call takes them.
pub unsafe fn ends(
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: &fi_info,
) -> Result<(Address, Option<Address>)> {
    // SAFETY: `node` and `service` are null or strings, and each address in the hints is null or as long as they say.
    unsafe {
        let (node, service) = (text(node), text(service));
        let named = node.or(service).map(|_| resolve(node, service, flags).map(Address::well_known)).transpose();
        let named = named.map_err(|why| {
            tracing::debug!("fi_getinfo cannot resolve {why}");
            Errno(FI_ENODATA)
        })?;
        let (source, destination) = if flags & FI_SOURCE != 0 { (named, None) } else { (None, named) };
        let or_hint = |named: Option<Address>, bytes, len| named.map_or_else(|| address(bytes, len), |at| Ok(Some(at)));
        let source = or_hint(source, hints.src_addr, hints.src_addrlen)?.unwrap_or_else(anywhere);
        // An ordinary address cannot be taken over: its secret and its port are another endpoint's.
        require(source.socket_addr().is_some(), FI_EINVAL)?;
        Ok((source, or_hint(destination, hints.dest_addr, hints.dest_addrlen)?))
    }
}
