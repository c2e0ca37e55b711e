//! Joining the host's segment, and connecting to its other members.

#![deny(unsafe_code)]

use std::mem;
use std::os::fd::AsFd;

use super::{Adapter, rings};
use crate::engine::Handler;
use crate::link::Pipe;
use crate::link::shm::host::{self, Membership, News};
use crate::os::{WakeAddress, WakeSocket};
use crate::types::{EpId, Error, Event, LinkKind, Token};

pub(super) enum Host {
    Outside,
    AwaitingOffer(WakeSocket),
    Member(Box<Membership>),
}

impl Host {
    pub fn membership(&mut self) -> Option<&mut Membership> {
        if let Self::Member(membership) = self { Some(membership) } else { None }
    }
}

/// The processes of one job and user on a host can share a segment, in which they connect with no handshake and no
/// descriptor for each pair. All of them finish each of these steps before any takes the next:
///
/// 1. Each [prepares](Self::prepare_for_host_segment), and tells the first its address.
/// 2. The first makes the [offer](Self::offer_host_segment).
/// 3. Each [joins](Self::join_host_segment). One that cannot is still reached by [`connect`](Self::connect).
/// 4. They [connect](Self::connect_member) as they please.
impl Adapter {
    /// Gives the address to which the segment must be offered. It fails unless shm is the best link.
    pub fn prepare_for_host_segment(&mut self) -> Result<WakeAddress, Error> {
        if self.open_links().first() != Some(&LinkKind::Shm) || matches!(self.host, Host::Member(_)) {
            return Err(Error::InvalidState("an adapter joins one host segment, and only if shm is its best link"));
        }
        let socket = WakeSocket::bind().map_err(Error::system("open a socket for the host's segment"))?;
        let address = socket.address();
        self.host = Host::AwaitingOffer(socket);
        Ok(address)
    }

    /// Makes a segment with a place for each of `members`, and offers it to them.
    pub fn offer_host_segment(&self, members: &[WakeAddress]) -> Result<(), Error> {
        host::offer(members).map_err(Error::system("create the host's segment"))
    }

    /// Takes `place` in the segment that has been offered to so many `members`.
    pub fn join_host_segment(&mut self, place: usize, members: usize) -> Result<(), Error> {
        let now = self.now();
        let (socket, pools) = match (mem::replace(&mut self.host, Host::Outside), &mut self.resources.bounce) {
            (Host::AwaitingOffer(socket), Some(pools)) if place < members => (socket, pools),
            (host, _) => {
                self.host = host;
                return Err(Error::InvalidState("the adapter is not prepared for that place in a host's segment"));
            }
        };
        self.resources.net.watch_file(socket.as_fd(), Token::HostSegment)?;
        let membership = Membership::join(socket, place, members, pools, now);
        self.host = Host::Member(Box::new(membership.map_err(Error::system("join the host's segment"))?));
        Ok(())
    }

    /// Leaves the segment, or stops awaiting it. End the connections to its members first.
    pub fn leave_host_segment(&mut self) {
        self.host = Host::Outside;
    }

    /// A new endpoint, which is connected to the member at `place` at once and with no event, and the id that the
    /// member's process has in its own namespace.
    ///
    /// `None` if that member has not joined or has gone, or the pair has had its one connection in the segment.
    pub fn connect_member(&mut self, place: usize, context: u64) -> Option<(EpId, u32)> {
        let pid = self.host.membership()?.can_open(place)?;
        let ep = self.create_ep(context, 0);
        let pipe = self.host.membership()?.open(place, ep, self.resources.bounce.as_mut()?);
        self.install_pipe(ep, LinkKind::Shm, Pipe::Shm(pipe));
        Some((ep, pid))
    }

    /// Whether an endpoint's open connection lies in the segment, so that closing it would free no descriptor.
    pub fn is_in_host_segment(&mut self, ep: EpId) -> bool {
        rings::pipe(self.endpoints.get_mut(ep)).is_some_and(|pipe| pipe.is_in_host_segment())
    }

    /// Breaks the connection that an [`Event::MemberRequest`] told of, unless this side has connected since.
    pub fn decline_member(&mut self, place: usize) {
        if let Some(membership) = self.host.membership() {
            membership.decline(place);
        }
    }

    /// Reports the connections that members have opened, and ends those that they have closed.
    #[inline(never)]
    pub(super) fn serve_host_segment(&mut self, handler: &mut impl Handler) {
        while let Some(news) = self.host.membership().and_then(Membership::next_news) {
            match news {
                News::Opened(place) => self.resources.events.push_back(Event::MemberRequest { place }),
                News::Closed(ep) => self.end_ring_if_closed(ep, handler),
            }
        }
    }
}
