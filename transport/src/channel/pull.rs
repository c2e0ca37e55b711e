//! Fetching the body of a rendezvous frame.
//!
//! The link pulls it under the sender's grant, unless it is [striped](super::stripe). A grant ends with its connection,
//! so after a break the receiver sends a CTS (clear to send) instead, and the body comes in a `Data` frame.
#![expect(unsafe_code, reason = "it lends a transfer's buffer to the link, and keeps it too")]

use dapl_core::DtoError;
use dapl_core::engine::{Adapter, Buffer, Grant};

use super::connection::Connection;
use super::receive::{Body, Destination, Ticket};
use super::{Channels, Deferred, Direction, Token, TransferError};
use crate::types::PeerIndex;
use crate::wire::Control;

/// A body that waits at its sender.
#[derive(Clone, Copy)]
pub(super) struct Rendezvous {
    pub len: usize,
    /// `None` if it was for an earlier connection, or has been given up.
    pub grant: Option<Grant>,
    /// The grant holds while the channel has had this many breaks.
    pub breaks: u32,
    pub ticket: Ticket,
    /// Whether the sender's caller asked to hear of its delivery.
    pub wants_ack: bool,
    /// Whether the sender keeps the body until an `Ack`, and so can answer a CTS.
    pub is_kept: bool,
}

/// A body that has a buffer, and is not in it yet.
#[derive(Clone, Copy)]
pub(super) struct Pulling {
    rendezvous: Rendezvous,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// The link or the rails have it.
    Begun,
    /// They have let go, and it waits for its turn to begin again. It is not offered to the rails again.
    Interrupted,
    /// The channel itself sees a CTS through any further break.
    AwaitingData,
}

impl Channels {
    /// `token` comes back once the body is in `into`, as far as it fits.
    #[inline(never)]
    pub(super) fn pull(&mut self, peer: PeerIndex, rendezvous: Rendezvous, into: Buffer, token: Option<Token>) {
        if rendezvous.ticket.generation != self[peer].generation {
            return self.complete(peer, token, Err(TransferError::SendFailed));
        }
        let pulling = Direction::Pulling(Pulling { rendezvous, stage: Stage::New });
        let key = self.begin_transfer(peer, token, pulling, into.truncated(rendezvous.len));
        self.defer(peer, Deferred::Pull(key));
    }

    /// Ends the grant of a body that is not to be pulled, by a pull of no bytes.
    pub(super) fn end_grant(&mut self, peer: PeerIndex, rendezvous: Rendezvous) {
        if rendezvous.grant.is_some() && rendezvous.breaks == self[peer].breaks {
            self.pull(peer, Rendezvous { wants_ack: false, is_kept: false, ..rendezvous }, Buffer::empty(), None);
        }
    }

    /// The same for the transfer with this key, whose body has begun to come over rails.
    pub(super) fn give_up_grant(&mut self, peer: PeerIndex, key: usize) {
        if let Direction::Pulling(pulling) = &mut self.transfers[key].direction {
            let rendezvous = pulling.rendezvous;
            pulling.rendezvous.grant = None;
            self.end_grant(peer, rendezvous);
        }
    }

    pub(super) fn start_pull(&mut self, adapter: &mut Adapter, peer: PeerIndex, key: usize) {
        let Direction::Pulling(pulling) = &mut self.transfers[key].direction else { return };
        let Pulling { rendezvous, stage } = *pulling;
        pulling.stage = Stage::Begun;
        if stage == Stage::New && rendezvous.is_kept && self.try_stripe(peer, key, rendezvous.ticket.number) {
            return;
        }
        let channel = &self[peer];
        match (rendezvous.grant.filter(|_| rendezvous.breaks == channel.breaks), channel.connection) {
            (Some(grant), Connection::Opening(ep) | Connection::Open(ep) | Connection::RepliesOnly(ep)) => {
                // SAFETY: the transfer keeps its buffer, and ends only after the link's completion or its connection.
                adapter.pull(ep, unsafe { self.transfers[key].buffer.alias() }, grant, key as u64);
            }
            // The connection is ending, and that decides what becomes of the transfer.
            (Some(_), Connection::None | Connection::Awaited) => {}
            (None, _) if rendezvous.is_kept => {
                let transfer = &mut self.transfers[key];
                transfer.direction = Direction::Pulling(Pulling { rendezvous, stage: Stage::AwaitingData });
                let cts = Control::Cts { ticket: rendezvous.ticket.number, len: transfer.buffer.len() as u64 };
                self.awaiting_data.entry(peer).or_default().push_back(key);
                self.send_control(adapter, peer, cts);
            }
            (None, _) if self.transfers[key].buffer.is_empty() => self.end_transfer(key, Ok(())),
            (None, _) => self.end_transfer(key, Err(TransferError::SendFailed)),
        }
    }

    /// Asks again for the body of the transfer with this key, if a link or the rails had it. They have been freed.
    pub(super) fn restart_pull(&mut self, peer: PeerIndex, key: usize) {
        if let Direction::Pulling(Pulling { stage: stage @ Stage::Begun, .. }) = &mut self.transfers[key].direction {
            *stage = Stage::Interrupted;
            self.defer(peer, Deferred::Pull(key));
        }
    }

    /// A `Data` frame has begun to arrive. It answers the oldest CTS.
    #[cold]
    pub fn data_arrived(&mut self, peer: PeerIndex, body: Body<'_, '_>) -> Result<(), DtoError> {
        let oldest = self.awaiting_data.get(&peer).and_then(|keys| keys.front());
        let (Some(&key), Body::Lent(frame, loan)) = (oldest, body) else { return Err(DtoError::BadResponse) };
        let into = &mut self.transfers[key].buffer;
        if loan.len() != into.len() {
            return Err(DtoError::BadResponse);
        }
        if loan.is_whole() {
            loan.copy_to(into);
            self.data_landed(peer);
        } else {
            let into = std::mem::replace(into, Buffer::empty());
            self[peer].land(frame, loan, into, Destination::Pull);
        }
        Ok(())
    }

    pub(super) fn data_landed(&mut self, peer: PeerIndex) {
        if let Some(key) = self.awaiting_data.get_mut(&peer).and_then(|keys| keys.pop_front()) {
            self.body_pulled(key);
        }
    }

    pub(super) fn body_pulled(&mut self, key: usize) {
        let transfer = &self.transfers[key];
        if let Direction::Pulling(Pulling { rendezvous, .. }) = transfer.direction
            && (rendezvous.wants_ack || rendezvous.is_kept)
        {
            self.defer(transfer.peer, Deferred::Control(Control::Ack { ticket: rendezvous.ticket.number }));
        }
        self.end_transfer(key, Ok(()));
    }
}
