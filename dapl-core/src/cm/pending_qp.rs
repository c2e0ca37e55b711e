//! The queue pair of a connection whose handshake is under way.

use super::{Connected, LocalEp, Report};
use crate::link::verbs::{RcQp, VerbsPipe};
use crate::link::{Pipe, Resources};
#[cfg(feature = "sim")]
use crate::types::Token;
use crate::types::{Error, LinkKind, QpInfo, Qualifiers};

pub(super) enum PendingQp {
    Reliable(RcQp),
    /// A datagram endpoint has its queue pair already, and only needs to learn the peer's.
    Datagram {
        own: QpInfo,
        peer: QpInfo,
    },
    /// In a simulation a stream stands for the queue pair.
    #[cfg(feature = "sim")]
    Sim(crate::sim::Socket, Token),
}

impl PendingQp {
    /// One on the adapter's port at this place in its order.
    pub fn new(resources: &mut Resources, ep: LocalEp, port: usize) -> Result<Self, Error> {
        if let Some(own) = ep.datagram_qp {
            return Ok(Self::Datagram { own, peer: QpInfo::default() });
        }
        #[cfg(feature = "sim")]
        if let crate::os::Net::Sim(node) = &resources.net {
            return Ok(Self::Sim(node.create_qp(), Token::Endpoint(ep.id)));
        }
        resources.devices.open_port(port, &mut resources.net)?.create_qp(ep.id, ep.zone, ep.reads).map(Self::Reliable)
    }

    pub fn reliable(&self) -> Option<&RcQp> {
        if let Self::Reliable(qp) = self { Some(qp) } else { None }
    }

    /// What to tell the peer.
    pub fn info(&self, resources: &Resources) -> QpInfo {
        match self {
            Self::Reliable(qp) => qp.info(&resources.devices[qp.device()]),
            Self::Datagram { own, .. } => *own,
            #[cfg(feature = "sim")]
            Self::Sim(socket, _) => socket.qp_info(),
        }
    }

    /// Takes what the peer has told.
    pub fn connect(&mut self, resources: &mut Resources, remote: &QpInfo) -> Result<(), Error> {
        match self {
            Self::Reliable(qp) => qp.connect(&mut resources.devices[qp.device()], remote),
            Self::Datagram { peer, .. } => {
                *peer = *remote;
                Ok(())
            }
            #[cfg(feature = "sim")]
            Self::Sim(socket, _) => socket.join(remote).map_err(Error::system("connect a queue pair")),
        }
    }

    /// The handshake has succeeded.
    pub fn finish(self, qualifiers: Qualifiers, private_data: Vec<u8>) -> Report {
        let (link, pipe) = match self {
            Self::Reliable(qp) => (LinkKind::Verbs, Pipe::Verbs(Box::new(VerbsPipe::new(qp)))),
            Self::Datagram { peer, .. } => return Report::Resolved { peer, private_data },
            #[cfg(feature = "sim")]
            Self::Sim(mut socket, token) => {
                // It fails only on a node that was killed.
                let _ = socket.watch(Some((token, crate::types::Interest::Read)));
                (LinkKind::Sim, Pipe::Stream(crate::link::tcp::StreamPipe::new(socket.into(), token, &[])))
            }
        };
        Report::Connected(Box::new(Connected { link, pipe, qualifiers, private_data, peer_ports: Vec::new() }))
    }
}
