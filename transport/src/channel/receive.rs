//! Receiving: putting a frame's body in a buffer, or storing it until there is one.
//!
//! [`Channels::arrived`] gives the layer above a [`Body`]. That layer passes it to [`Channels::receive`] or to
//! [`Channels::store`], and need not know whether the bytes are here, still coming, or waiting at the sender.
#![expect(unsafe_code, reason = "it lends a buffer to the link, and keeps it too")]

use dapl_core::DtoError;
use dapl_core::engine::{Buffer, Loan, WHOLE_BODY, WholeBody};
use zerocopy::IntoBytes;

use super::connection::Connection;
use super::credits::Cost;
use super::pull::Rendezvous;
use super::{Channel, Channels, Deferred, Progress, Token, TransferError};
use crate::types::PeerIndex;
use crate::types::limits::PEER_WINDOW;
use crate::wire::{AckRequest, AckWhen, Control, DeclineReason, DecodedHead, Header, Rts};

/// The body of a frame that has begun to arrive.
pub(crate) enum Body<'a, 'link> {
    /// An eager body, in the link's memory for the length of this call. Only its start may be here yet.
    Lent(&'a DecodedHead, &'a mut Loan<'link>),
    Stored(StoredBody),
}

/// A body that can be kept for as long as it has no buffer.
pub(crate) struct StoredBody(Stored);

enum Stored {
    Eager {
        bytes: Bytes,
        ack: Option<Ticket>,
    },
    Rendezvous(Rendezvous),
    /// A rendezvous message that `buffering` keeps under this number.
    MaybeBuffered {
        len: usize,
        number: u32,
    },
}

enum Bytes {
    /// In words, so that it is moved as such.
    Short([u64; WHOLE_BODY / 8], u8),
    Long(Box<[u8]>),
}

/// The sender's number for a frame, and the channel's generation in which that holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Ticket {
    pub number: u32,
    pub generation: u32,
}

/// An eager body that is still coming. The link finishes it before the peer's next frame, and if the connection breaks
/// first, the next one begins with the same frame.
pub(super) struct Landing {
    frame: DecodedHead,
    len: usize,
    into: Buffer,
    destination: Destination,
}

pub(super) enum Destination {
    Receiver(Option<Token>),
    Storage,
    /// The oldest pull that awaits a `Data` frame.
    Pull,
}

/// What has become of a body that was still coming.
pub(crate) enum Landed {
    /// It is in the buffer that came with this token.
    Received(Token),
    /// It had no buffer. The frame is to be handled again, since there may be one now.
    Stored(Header, StoredBody),
}

impl Body<'_, '_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Lent(_, loan) => loan.len(),
            Self::Stored(stored) => stored.len(),
        }
    }

    /// What it cost its sender, if it is a message.
    #[inline(always)]
    pub fn cost(&self) -> Cost {
        match self {
            Self::Lent(_, loan) => Cost::of(loan.len()),
            Self::Stored(stored) => stored.cost(),
        }
    }
}

impl StoredBody {
    /// A copy of an eager body that asks for no acknowledgement.
    #[inline(always)]
    pub fn plain(body: WholeBody<'_>) -> Self {
        Self(Stored::Eager { bytes: Bytes::copy_of(body), ack: None })
    }

    /// Whether it holds its bytes itself, and has nothing on the heap.
    #[inline(always)]
    pub fn is_inline(&self) -> bool {
        matches!(self.0, Stored::Eager { bytes: Bytes::Short(..), .. })
    }

    /// The bytes, if they are here and taking them needs no acknowledgement.
    #[inline(always)]
    pub fn plain_bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            Stored::Eager { bytes, ack: None } => Some(bytes.as_slice()),
            _ => None,
        }
    }

    /// A copy of `body`, as if it had arrived eagerly.
    pub fn copy_of(body: &Buffer) -> Self {
        Self(Stored::Eager { bytes: Bytes::filled(body.len(), |bytes| body.copy_to_slice(bytes)), ack: None })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Stored::Eager { bytes, .. } => bytes.as_slice().len(),
            Stored::Rendezvous(Rendezvous { len, .. }) | Stored::MaybeBuffered { len, .. } => *len,
        }
    }

    #[inline(always)]
    pub fn cost(&self) -> Cost {
        Cost::of(self.bytes().map_or(0, <[u8]>::len))
    }

    /// `None` if they come by rendezvous.
    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            Stored::Eager { bytes, .. } => Some(bytes.as_slice()),
            Stored::Rendezvous(_) | Stored::MaybeBuffered { .. } => None,
        }
    }
}

impl Bytes {
    #[inline(always)]
    fn copy_of(body: WholeBody<'_>) -> Self {
        if body.len() <= WHOLE_BODY {
            Self::filled(body.len(), |bytes| body.copy_to_slice(bytes))
        } else {
            Self::Long(body.to_boxed())
        }
    }

    #[inline(always)]
    fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        if len <= WHOLE_BODY {
            let mut words = [0; WHOLE_BODY / 8];
            fill(words.as_mut_bytes());
            Self::Short(words, len as u8)
        } else {
            let mut bytes = vec![0; len].into_boxed_slice();
            fill(&mut bytes);
            Self::Long(bytes)
        }
    }

    #[inline(always)]
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Short(words, len) => &words.as_bytes()[..usize::from(*len)],
            Self::Long(bytes) => bytes,
        }
    }
}

impl Channel {
    pub(super) fn landing_token(&self) -> Option<Token> {
        match self.landing.as_ref()?.destination {
            Destination::Receiver(token) => token,
            Destination::Storage | Destination::Pull => None,
        }
    }

    /// Drops a body that was cut short, if it is a rewrite's. The next connection need not begin with that.
    pub(super) fn abandon_rewrite(&mut self) -> Option<Token> {
        let token = self.landing_token();
        self.landing.take_if(|landing| matches!(landing.frame.header, Header::Rewrite(_))).and(token)
    }

    fn ticket(&self, number: u32) -> Ticket {
        Ticket { number, generation: self.generation }
    }

    /// The ticket to acknowledge when a receive takes the frame's body.
    #[inline(always)]
    fn ack_on_match(&self, frame: &DecodedHead) -> Option<Ticket> {
        frame.fields.ack.filter(|ack| ack.when == AckWhen::Matched).map(|ack| self.ticket(ack.ticket))
    }
}

/// Whether its sender could not know that a buffer awaits it.
#[inline(always)]
fn may_be_early(frame: &DecodedHead) -> bool {
    matches!(frame.header, Header::Message(_) | Header::Piece { .. })
}

impl Channels {
    /// Takes the channel's part of a frame, and gives its body. `None` if the frame was handled before a break.
    #[inline(always)]
    pub fn arrived<'a, 'link>(
        &mut self,
        peer: PeerIndex,
        frame: &'a DecodedHead,
        loan: &'a mut Loan<'link>,
    ) -> Result<Option<Body<'a, 'link>>, DtoError> {
        if let Header::Rewrite(rewrite) = frame.header
            && self[peer].has_had(rewrite)?
        {
            return Ok(None);
        }
        // Only a receipt can come ahead of the frame that a break cut short.
        if self[peer].landing.is_some() && frame.header != Header::Control(Control::Receipt) {
            return self[peer].land_again(frame, loan).map(|()| None);
        }
        if frame.fields.rendezvous {
            return self.rts_arrived(peer, frame, loan).map(|body| Some(Body::Stored(body)));
        }
        // An early body takes memory here, so its length is not the peer's to choose.
        if may_be_early(frame) && loan.len() > PEER_WINDOW {
            return Err(DtoError::BadResponse);
        }
        if loan.is_whole() {
            self.eager_body_complete(peer, frame, loan.len());
        }
        Ok(Some(Body::Lent(frame, loan)))
    }

    #[inline(never)]
    fn rts_arrived(&mut self, peer: PeerIndex, frame: &DecodedHead, loan: &Loan<'_>) -> Result<StoredBody, DtoError> {
        if loan.len() != size_of::<Rts>() || !loan.is_whole() {
            return Err(DtoError::BadResponse);
        }
        let mut rts = Rts::default();
        loan.copy_to_slice(rts.as_mut_bytes());
        let len = rts.len.get() as usize;
        self.count_frame(peer, frame, len);
        let channel = &self[peer];
        Ok(StoredBody(Stored::Rendezvous(Rendezvous {
            len,
            grant: (!frame.fields.is_resent).then(|| rts.grant.map(|word| word.get())),
            breaks: channel.breaks,
            is_kept: rts.is_kept != 0,
            ticket: channel.ticket(rts.ticket.get()),
            wants_ack: frame.fields.ack.is_some(),
        })))
    }

    /// All of a frame is here, so it will never come again.
    #[inline(always)]
    fn count_frame(&mut self, peer: PeerIndex, frame: &DecodedHead, len: usize) {
        let channel = &mut self[peer];
        channel.frames.count_received();
        if may_be_early(frame) {
            channel.received.add(len);
        }
        self.credits_returned(peer, frame.fields.credits.into());
        if frame.fields.wants_receipt {
            self.send_receipt_later(peer);
        }
    }

    #[inline(always)]
    fn eager_body_complete(&mut self, peer: PeerIndex, frame: &DecodedHead, len: usize) {
        match frame.header {
            Header::Rewrite(rewrite) => self[peer].count_rewrite(rewrite),
            header if header.is_numbered() => self.count_frame(peer, frame, len),
            _ => {}
        }
        if let Some(AckRequest { ticket, when: AckWhen::Arrived }) = frame.fields.ack {
            self.defer(peer, Deferred::Control(Control::Ack { ticket }));
        }
    }

    /// Puts a body in `into`, as far as it fits. An empty buffer drops it, and its sender's send succeeds.
    #[inline(always)]
    pub fn receive(&mut self, peer: PeerIndex, body: Body<'_, '_>, mut into: Buffer, token: Option<Token>) -> Progress {
        match body {
            Body::Lent(frame, loan) if loan.is_whole() => {
                loan.copy_to(&mut into);
                self.acknowledge(peer, self[peer].ack_on_match(frame));
                Progress::Done
            }
            Body::Lent(frame, loan) => {
                self[peer].land(frame, loan, into, Destination::Receiver(token));
                Progress::Pending
            }
            Body::Stored(StoredBody(Stored::Eager { ack: Some(ticket), .. }))
                if ticket.generation != self[peer].generation =>
            {
                self.complete(peer, token, Err(TransferError::SendFailed));
                Progress::Pending
            }
            Body::Stored(StoredBody(Stored::Eager { bytes, ack })) => {
                into.copy_from_slice(bytes.as_slice());
                self.acknowledge(peer, ack);
                Progress::Done
            }
            Body::Stored(StoredBody(Stored::Rendezvous(rendezvous))) => {
                self.pull(peer, rendezvous, into, token);
                Progress::Pending
            }
            Body::Stored(StoredBody(Stored::MaybeBuffered { number, .. })) => {
                self.receive_buffered(peer, number, into, token)
            }
        }
    }

    /// Keeps a body that has no buffer. `None` if it is still coming: it then returns as [`Landed::Stored`].
    #[inline(always)]
    pub fn store(&mut self, peer: PeerIndex, body: Body<'_, '_>) -> Option<StoredBody> {
        match body {
            Body::Stored(stored) => Some(stored),
            Body::Lent(frame, loan) => {
                if let Some(whole) = loan.whole() {
                    let ack = self[peer].ack_on_match(frame);
                    return Some(StoredBody(Stored::Eager { bytes: Bytes::copy_of(whole), ack }));
                }
                let storage = vec![0; loan.len()].into_boxed_slice();
                self[peer].land(frame, loan, storage.into(), Destination::Storage);
                None
            }
        }
    }

    /// Lets the send of a stored message complete without a receive, if it is at most `limit` bytes long and does not
    /// ask to hear of its delivery.
    #[inline(always)]
    pub fn allow_buffering(&mut self, peer: PeerIndex, body: &mut StoredBody, limit: usize) {
        if let Stored::Rendezvous(rendezvous @ Rendezvous { len, wants_ack: false, .. }) = body.0
            && len <= limit
        {
            body.0 = Stored::MaybeBuffered { len, number: self.buffer_later(peer, rendezvous) };
        }
    }

    /// The number by which the peer knows a stored message, if it still waits for a receive to take that.
    pub fn ticket_of(&self, peer: PeerIndex, body: &StoredBody) -> Option<u32> {
        let ticket = match body.0 {
            Stored::Eager { ack, .. } => ack?,
            Stored::Rendezvous(rendezvous) => rendezvous.ticket,
            Stored::MaybeBuffered { number, .. } => self.unbuffered(number)?.ticket,
        };
        (ticket.generation == self[peer].generation).then_some(ticket.number)
    }

    /// Drops a message. If its sender waits for it to be received, that send fails with `reason`.
    pub fn decline(&mut self, peer: PeerIndex, body: StoredBody, reason: DeclineReason) {
        let ticket = self.ticket_of(peer, &body).filter(|_| self[peer].connection != Connection::None);
        let rendezvous = match body.0 {
            Stored::Eager { .. } => None,
            Stored::Rendezvous(rendezvous) => Some(rendezvous),
            Stored::MaybeBuffered { number, .. } => self.drop_buffered(peer, number),
        };
        let Some(ticket) = ticket else { return };
        self.defer(peer, Deferred::Control(Control::Decline { ticket, reason }));
        if let Some(rendezvous) = rendezvous {
            self.end_grant(peer, rendezvous);
        }
    }

    /// The link has put the rest of a body in its buffer. `None` if nobody wants to know.
    pub fn landed(&mut self, peer: PeerIndex) -> Option<Landed> {
        let Landing { frame, len, into, destination } = self[peer].landing.take()?;
        self.eager_body_complete(peer, &frame, len);
        let ack = self[peer].ack_on_match(&frame);
        match destination {
            Destination::Receiver(token) => {
                self.acknowledge(peer, ack);
                token.map(Landed::Received)
            }
            Destination::Storage => {
                let bytes = Bytes::Long(into.into_owned()?);
                Some(Landed::Stored(frame.header, StoredBody(Stored::Eager { bytes, ack })))
            }
            Destination::Pull => {
                self.data_landed(peer);
                None
            }
        }
    }

    #[inline(always)]
    fn acknowledge(&mut self, peer: PeerIndex, ticket: Option<Ticket>) {
        if let Some(Ticket { number, .. }) = ticket {
            self.defer(peer, Deferred::Control(Control::Ack { ticket: number }));
        }
    }
}

impl Channel {
    #[inline(never)]
    pub(super) fn land(&mut self, frame: &DecodedHead, loan: &mut Loan<'_>, into: Buffer, destination: Destination) {
        self.landing.insert(Landing { frame: *frame, len: loan.len(), into, destination }).begin(loan);
    }

    #[cold]
    fn land_again(&mut self, frame: &DecodedHead, loan: &mut Loan<'_>) -> Result<(), DtoError> {
        let is_same = |landing: &&mut Landing| landing.frame.header == frame.header && landing.len == loan.len();
        let landing = self.landing.as_mut().filter(is_same).ok_or(DtoError::BadResponse)?;
        landing.frame = *frame;
        landing.begin(loan);
        Ok(())
    }
}

impl Landing {
    fn begin(&self, loan: &mut Loan<'_>) {
        // SAFETY: a landing is dropped only after the link has finished with it, or its connection has been freed.
        loan.land_in(unsafe { self.into.alias() });
    }
}
