//! Plain sockets at the addresses of a test's own service points.

use std::net::{Ipv4Addr, SocketAddr};

use dapl_core::{Manager, Target};
use socket2::{SockAddr, Socket, Type};

use super::{Node, PATIENCE, World};

impl World {
    /// A plain connection to the service point on `qualifier`.
    pub fn stranger(&self, qualifier: u16) -> Socket {
        let address = self.socket_address(qualifier);
        let socket = plain_socket(&address);
        socket.connect(&address).unwrap();
        socket
    }

    fn socket_address(&self, qualifier: u16) -> SockAddr {
        match self.link.loopback().or(self.has_card().then_some(Ipv4Addr::LOCALHOST.into())) {
            Some(ip) => SocketAddr::new(ip, qualifier).into(),
            None => SockAddr::unix(format!("\0hawser/{qualifier}")).unwrap(),
        }
    }
}

/// A qualifier that the test holds and no service point serves. If it has a socket, that refuses connections until
/// it listens.
pub struct Decoy {
    pub target: Target,
    pub socket: Option<Socket>,
}

impl Decoy {
    pub fn new(node: &Node<'_>) -> Self {
        let world = node.world;
        // Another socket may take the qualifier in the moment that it is free.
        world.until(|| {
            let target = world.target(&node.listen());
            if world.network.is_some() || world.settings().manager != Manager::Scm {
                return Some(Self { target, socket: None });
            }
            let address = world.socket_address(target.qualifier);
            let socket = plain_socket(&address);
            socket.bind(&address).ok().map(|()| Self { target, socket: Some(socket) })
        })
    }
}

fn plain_socket(address: &SockAddr) -> Socket {
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}
