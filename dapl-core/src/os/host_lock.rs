//! Choosing one process of a host to say what many know.

use std::io::ErrorKind;

use socket2::{Domain, SockAddr, Socket, Type};

use super::fork::CloseOnFork;

/// A name that no other process of this user and host can take while this lasts.
pub struct HostLock {
    _socket: Option<CloseOnFork<Socket>>,
}

impl HostLock {
    /// `None` only if another holds the name. After any other failure it is better that several speak than none.
    pub fn try_take(name: &[u8]) -> Option<Self> {
        let user = rustix::process::geteuid().as_raw();
        let address = format!("\0hawser/lock/{user}/{}", &blake3::hash(name).to_hex()[..32]);
        let bound = CloseOnFork::open(|| Socket::new(Domain::UNIX, Type::DGRAM, None))
            .and_then(|socket| socket.bind(&SockAddr::unix(address)?).map(|()| socket));
        match bound {
            Err(error) if error.kind() == ErrorKind::AddrInUse => None,
            bound => Some(Self { _socket: bound.ok() }),
        }
    }
}

#[test]
fn a_name_has_one_holder_at_a_time() {
    let name = std::process::id().to_le_bytes();
    let first = HostLock::try_take(&name);
    assert!(first.is_some() && HostLock::try_take(&name).is_none());
    drop(first);
    assert!(HostLock::try_take(&name).is_some());
}
