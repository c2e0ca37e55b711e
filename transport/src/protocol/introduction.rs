//! What `transport` puts in the private data of a connection.

use std::mem::offset_of;

use dapl_core::IaAddress;
use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::{Identity, Place};

/// What every manager can carry in an accept.
const ROOM: usize = 128;
/// A century of messages, at one each nanosecond.
const MOST_RECEIVED: u64 = 1 << 62;

/// The private data of a request and of an accept.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Introduction {
    pub identity: Identity,
    pub messages: Tally,
    pub pulls: Tally,
    /// Present if either side has a well-known address.
    pub tenancy: Option<Tenancy>,
    /// How to speak of the sender's process.
    pub process: Box<str>,
}

/// One side's account of the pair's earlier connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    /// How many of its own must have arrived, as the last of them was reported sent.
    pub promised: u64,
    pub received: u64,
}

/// Tells apart the endpoints that listen at one place in turn.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Tenancy {
    /// The low half of the identity of the receiver that the tallies are about.
    pub about: u64,
    /// The sender's well-known address.
    pub place: Option<Place>,
}

/// A request that has little room ends before `promised`. It then promises nothing, and the requester finds any gap
/// from the accept.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fixed {
    identity: U128,
    /// Of messages, then of pulls.
    received: [U64; 2],
    promised: [U64; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TenancyLayout {
    /// Zero, with which no description of a process begins.
    mark: u8,
    about: U64,
    port: U16,
    /// Zeros for no place.
    adapter: [u8; IaAddress::LEN],
}

impl Introduction {
    /// The room that it needs with a tenancy, which cannot be cut.
    pub const WITH_TENANCY: usize = size_of::<Fixed>() + size_of::<TenancyLayout>();

    pub fn encode(&self) -> Vec<u8> {
        let both = |count: fn(Tally) -> u64| [self.messages, self.pulls].map(|tally| count(tally).into());
        let (received, promised) = (both(|tally| tally.received), both(|tally| tally.promised));
        let mut bytes = Fixed { identity: self.identity.0.into(), received, promised }.as_bytes().to_vec();
        if let Some(Tenancy { about, place }) = &self.tenancy {
            let (port, adapter) =
                place.as_ref().map_or((0, [0; IaAddress::LEN]), |place| (place.port, place.adapter.to_bytes()));
            bytes.extend(TenancyLayout { mark: 0, about: (*about).into(), port: port.into(), adapter }.as_bytes());
        }
        bytes.extend(self.process.bytes().take(ROOM - bytes.len()));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut whole = bytes.to_vec();
        if bytes.len() == offset_of!(Fixed, promised) {
            whole.resize(size_of::<Fixed>(), 0);
        }
        let (Fixed { identity, received, promised }, rest) = Fixed::read_from_prefix(&whole).ok()?;
        let (tenancy, process) = match TenancyLayout::read_from_prefix(rest) {
            Ok((TenancyLayout { mark: 0, about, port, adapter }, process)) => {
                let place = IaAddress::from_bytes(&adapter).ok().map(|adapter| Place { adapter, port: port.get() });
                (Some(Tenancy { about: about.get(), place }), process)
            }
            _ => (None, rest),
        };
        let [messages, pulls] = [0, 1].map(|n| Tally { promised: promised[n].get(), received: received[n].get() });
        // Counting goes on from these.
        if messages.received.max(pulls.received) > MOST_RECEIVED {
            return None;
        }
        let process = String::from_utf8_lossy(process).replace(char::is_control, "?").into();
        Some(Self { identity: Identity(identity.get()), messages, pulls, tenancy, process })
    }

    /// The sender's well-known address.
    pub fn place(&self) -> Option<&Place> {
        self.tenancy.as_ref()?.place.as_ref()
    }

    /// As it concerns the endpoint `me`, to which the sender's dealings with an earlier one at its place are nothing.
    pub fn read_by(self, me: Identity) -> Self {
        match self.tenancy {
            Some(Tenancy { about, .. }) if about != me.0 as u64 => {
                Self { messages: Tally::default(), pulls: Tally::default(), ..self }
            }
            _ => self,
        }
    }
}

/// The private data of a reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The requester has, or is about to have, another connection with this listener, or that awaits a queue pair.
    NotNow(Identity),
    MessagesLost,
    /// The listener has given the requester up.
    GivenUp,
}

impl Refusal {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::NotNow(Identity(listener)) => [&[0][..], &listener.to_le_bytes()].concat(),
            Self::MessagesLost => vec![1],
            Self::GivenUp => vec![2],
        }
    }

    pub fn decode(bytes: &[u8]) -> Self {
        match bytes {
            [0, listener @ ..] => {
                U128::read_from_bytes(listener).map_or(Self::GivenUp, |id| Self::NotNow(Identity(id.get())))
            }
            [1] => Self::MessagesLost,
            _ => Self::GivenUp,
        }
    }
}

#[test]
fn an_introduction_survives_the_wire_within_its_room() {
    let place = Place { adapter: IaAddress::from_ip([192, 0, 2, 1].into()), port: 7 };
    for tenancy in [None, Some(Tenancy { about: 5, place: None }), Some(Tenancy { about: 6, place: Some(place) })] {
        let (messages, pulls) = (Tally { promised: 1, received: 2 }, Tally { promised: 3, received: 4 });
        let mut sent = Introduction { identity: Identity(9), messages, pulls, tenancy, process: "process 1".into() };
        assert_eq!(Introduction::decode(&sent.encode()).as_ref(), Some(&sent));
        sent.process = "x".repeat(200).into();
        assert_eq!(sent.encode().len(), ROOM);
    }
}

#[test]
fn a_count_that_could_overflow_is_refused() {
    let (messages, pulls) = (Tally { promised: 0, received: u64::MAX }, Tally::default());
    for (messages, pulls) in [(messages, pulls), (pulls, messages)] {
        let sent = Introduction { identity: Identity(9), messages, pulls, tenancy: None, process: "".into() };
        assert_eq!(Introduction::decode(&sent.encode()), None);
    }
}
