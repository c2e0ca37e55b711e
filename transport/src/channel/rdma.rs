//! Reads and writes of a peer's memory that take no frame, under a grant that the peer gave on this connection.
//!
//! The link keeps them in order with the frames that follow. They are not counted among the frames, since the peer
//! never learns of them.
#![expect(unsafe_code, reason = "it lends a transfer's buffer to the link, and keeps it too")]

use dapl_core::RemoteBuffer;
use dapl_core::engine::{Adapter, Buffer, EpId};

use super::{Channel, Channels, Deferred, Direction, Token};
use crate::types::{PeerIndex, Place};
use crate::wire::Control;

/// What to do with the bytes at a place in the peer's memory.
pub(crate) enum Rdma {
    Write(Buffer),
    /// The buffer is free when the call returns.
    WriteCopy(Buffer),
    Read(Buffer),
}

impl Channel {
    /// Whether its link reads and writes a peer's memory without that peer's processor.
    #[inline(always)]
    pub fn has_rdma(&self) -> bool {
        self.has_rdma
    }

    /// Names the connection that frames arrive on. No later one has the same name.
    pub fn ep(&self) -> Option<EpId> {
        self.connection.for_replies()
    }
}

impl Channels {
    /// `token` comes back once the operation has taken effect.
    pub fn start_rdma(
        &mut self,
        adapter: &mut Adapter,
        (peer, ep): (PeerIndex, EpId),
        rdma: Rdma,
        (at, remote): (Place, RemoteBuffer),
        token: Token,
    ) {
        let write = Direction::RdmaWrite { at, follows: self[peer].frames.sent() };
        let cookie = self.transfers.vacant_key() as u64;
        // SAFETY: the buffer becomes that of a transfer, which ends only after the link's completion or its connection.
        let lend = |buffer: &Buffer| unsafe { buffer.alias() };
        let (direction, buffer) = match rdma {
            Rdma::Write(source) => {
                adapter.write(ep, lend(&source), remote, cookie);
                (write, source)
            }
            Rdma::WriteCopy(source) => {
                adapter.write_copy(ep, &source, remote, cookie);
                (write, source.to_owned())
            }
            Rdma::Read(destination) => {
                adapter.read(ep, lend(&destination), remote, cookie);
                (Direction::RdmaRead, destination)
            }
        };
        self.begin_transfer(peer, Some(token), direction, buffer);
    }

    /// Tells the peer, at the end of the pass, that this side no longer uses its grant of the region `key`.
    pub fn release_grant(&mut self, peer: PeerIndex, key: u64, serial: u32) {
        self.defer(peer, Deferred::Control(Control::Release { key, serial }));
    }
}
