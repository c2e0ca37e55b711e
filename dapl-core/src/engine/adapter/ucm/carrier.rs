//! What the datagram manager runs on: an RDMA device, or a simulation of one.

use crate::link::{Pipe, Resources};
use crate::types::{Error, LinkKind, QpInfo, UdAddress};

use super::super::{Adapter, EpId};
#[cfg(feature = "sim")]
use crate::link::tcp::StreamPipe;
#[cfg(feature = "verbs")]
use crate::link::verbs;
#[cfg(feature = "sim")]
use crate::sim;
#[cfg(feature = "sim")]
use crate::types::Token;

/// The one datagram queue pair.
pub(in crate::engine::adapter) enum Mailbox {
    #[cfg(feature = "verbs")]
    Verbs(Box<verbs::Mailbox>),
    #[cfg(feature = "sim")]
    Sim(sim::Mailbox),
}

/// The queue pair of a connection that is not yet open.
pub(super) enum Pair {
    #[cfg(feature = "verbs")]
    Verbs(verbs::Pair),
    /// A datagram endpoint's, which outlasts the handshake.
    #[cfg(feature = "verbs")]
    Datagram { own: QpInfo, peer: QpInfo },
    #[cfg(feature = "sim")]
    Sim(sim::Socket),
}

#[cfg(feature = "verbs")]
fn device(resources: &Resources) -> Result<&verbs::Device, Error> {
    resources.device.as_deref().ok_or(Error::InvalidState("the adapter has no RDMA device"))
}

impl Mailbox {
    pub fn station(&self) -> UdAddress {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref mailbox) => mailbox.station(),
            #[cfg(feature = "sim")]
            Self::Sim(ref mailbox) => mailbox.station(),
        }
    }

    /// The length of the longest datagram.
    pub(super) fn longest(&self) -> usize {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref mailbox) => mailbox.longest(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => usize::MAX,
        }
    }

    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub(super) fn send(&mut self, resources: &Resources, to: &UdAddress, datagram: Vec<u8>) -> Result<(), Error> {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref mut mailbox) => mailbox.send(device(resources)?, to, datagram),
            #[cfg(feature = "sim")]
            Self::Sim(ref mut mailbox) => mailbox.send(to, datagram).map_err(Error::system("send a datagram")),
        }
    }

    pub(super) fn receive(&mut self, take: impl FnMut(&[u8])) {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref mut mailbox) => mailbox.receive(take),
            #[cfg(feature = "sim")]
            Self::Sim(ref mut mailbox) => mailbox.receive(take),
        }
    }
}

impl Pair {
    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub fn new(adapter: &mut Adapter, ep: EpId) -> Result<Self, Error> {
        #[cfg(feature = "verbs")]
        if let Some(own) = adapter.proxy_details(ep) {
            return Ok(Self::Datagram { own, peer: QpInfo::default() });
        }
        match adapter.ucm()?.mailbox {
            #[cfg(feature = "verbs")]
            Mailbox::Verbs(_) => adapter.create_pair(ep).map(Self::Verbs),
            #[cfg(feature = "sim")]
            Mailbox::Sim(ref mailbox) => Ok(Self::Sim(mailbox.create_pair())),
        }
    }

    pub fn details(&self) -> QpInfo {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref pair) => pair.details(),
            #[cfg(feature = "verbs")]
            Self::Datagram { own, .. } => own,
            #[cfg(feature = "sim")]
            Self::Sim(ref pair) => pair.details(),
        }
    }

    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    pub fn connect(&mut self, resources: &Resources, peer: &QpInfo) -> Result<(), Error> {
        match *self {
            #[cfg(feature = "verbs")]
            Self::Verbs(ref mut pair) => pair.connect(device(resources)?, peer),
            #[cfg(feature = "verbs")]
            Self::Datagram { peer: ref mut known, .. } => {
                *known = *peer;
                Ok(())
            }
            #[cfg(feature = "sim")]
            Self::Sim(ref pair) => pair.join(peer).map_err(Error::system("connect a queue pair")),
        }
    }

    /// A datagram endpoint has no pipe, and gives its peer's details instead.
    #[cfg_attr(not(feature = "sim"), expect(unused_variables))]
    pub fn into_pipe(self, ep: EpId) -> Result<(LinkKind, Pipe), QpInfo> {
        Ok(match self {
            #[cfg(feature = "verbs")]
            Self::Datagram { peer, .. } => return Err(peer),
            #[cfg(feature = "verbs")]
            Self::Verbs(pair) => (LinkKind::Verbs, Pipe::Verbs(Box::new(verbs::VerbsPipe::new(pair)))),
            #[cfg(feature = "sim")]
            Self::Sim(mut pair) => {
                // It fails only on a node that was killed.
                let _ = pair.watch(Some((Token::Endpoint(ep), crate::types::Interest::Read)));
                (LinkKind::Sim, Pipe::Stream(StreamPipe::new(pair.into(), Token::Endpoint(ep), &[])))
            }
        })
    }
}
