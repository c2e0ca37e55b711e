//! What is parsed away from any link: addresses, settings, and `cma`'s private data.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use dapl_core::{IaAddress, Secret};
use hawser_transport::{Address, Settings};

use super::edit::Edit;
use super::input::Input;

/// Runs one input, and panics on a finding.
///
/// # Safety
/// It changes the environment, which no other thread may use meanwhile.
pub unsafe fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    match input.below(3) {
        0 => address(input.0),
        1 => cma(input),
        // SAFETY: the caller keeps other threads away from the environment.
        _ => unsafe { setting(input) },
    }
}

fn address(bytes: &[u8]) {
    let bytes = &bytes[..bytes.len().min(Address::LEN)];
    if let Ok(address) = Address::from_bytes(bytes) {
        assert_eq!(address.to_bytes(), bytes);
        assert!(!address.to_string().is_empty());
        assert_eq!(address.socket_addr().is_some(), address.clone().with_key(b"another key") != address);
    }
    if let Ok(adapter) = IaAddress::from_bytes(&bytes[bytes.len().saturating_sub(IaAddress::LEN)..]) {
        for ip in adapter.ips() {
            assert!(adapter.narrowed_to(ip).ips().eq([ip]));
            assert!(adapter.shares_host_with(&IaAddress::from_ip(ip)));
        }
    }
}

fn cma(input: &mut Input<'_>) {
    let choices = [None, Some(Secret::from_bytes([1; 16])), Some(Secret::from_bytes([2; 16]))];
    let (secrets, accept, sent) = ([(); 2].map(|()| input.pick(&choices)), input.flag(), input.bytes());
    let tamper = |packet: &mut _| (0..input.below(4)).for_each(|_| Edit::choose(input, 0).apply(packet));
    let given = dapl_core::engine::fuzz_rdmacm_handshake(secrets, sent, accept, tamper);
    if let [Some(requesters), Some(listeners)] = secrets {
        assert!(given.iter().all(|heard| requesters == listeners && heard == sent), "a forgery was believed");
    }
}

/// A value is refused by name, or shown in a form that means the same.
///
/// # Safety
/// As for [`run`].
unsafe fn setting(input: &mut Input<'_>) {
    let known = Settings::default().describe();
    let index = input.below(known.len());
    let name = known[index].name;
    let read = |value: &[u8]| {
        // SAFETY: no other thread uses the environment.
        unsafe {
            env::set_var(name, OsStr::from_bytes(value));
            let settings = Settings::from_env();
            env::remove_var(name);
            settings.map(|settings| settings.describe().swap_remove(index).value)
        }
    };
    match read(input.0.split(|byte| *byte == 0).next().unwrap_or_default()) {
        Ok(shown) => assert_eq!(read(shown.as_bytes()), Ok(shown), "{name}"),
        Err(error) => assert!(error.to_string().starts_with(name), "{error}"),
    }
}
