//! What two endpoints tell each other in the private data of a new connection.

use std::mem::offset_of;

use dapl_core::IaAddress;
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Identity, ListenAddress};

/// What every manager can carry in an accept.
const ROOM: usize = 128;

/// The private data of a request and of an accept.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Introduction {
    pub identity: Identity,
    pub continuity: Continuity,
    pub history: History,
    /// Present if either side has a well-known address.
    pub well_known: Option<WellKnown>,
    /// How to speak of the sender's process.
    pub process: Box<str>,
}

/// What ties a connection to the pair's earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Continuity {
    /// A random number that the sender tells this peer alone. Only one who knows it can take a channel over.
    pub key: u64,
    /// Counts the sender's introductions to this peer, so that a late one can be told from a new one.
    pub serial: u16,
    /// Counts the resets of the pair's channels. A side that is behind has yet to learn of the last.
    pub resets: u16,
}

/// One side's account of the pair's earlier connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    /// The low bits of how many frames it has received.
    pub received: u32,
    /// How many of its own must have arrived: the last of them was reported sent, and cannot be sent again.
    pub promised: u64,
}

/// Tells apart the endpoints that listen at one well-known address, one after another.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct WellKnown {
    /// The low half of the identity of the receiver that the history is about.
    pub about: u64,
    /// The sender's well-known address.
    pub listener: Option<ListenAddress>,
}

/// A request that has little room ends before `promised`. It then promises nothing, and the requester finds any gap
/// from the accept.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fixed {
    identity: U128,
    key: U64,
    serial: U16,
    resets: U16,
    received: U32,
    promised: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WellKnownLayout {
    /// Zero, with which no description of a process begins.
    mark: u8,
    about: U64,
    port: U16,
    /// Zeros if the sender has no well-known address.
    adapter: [u8; IaAddress::LEN],
}

impl Introduction {
    /// The room that it needs with a [`WellKnown`] part, which cannot be cut.
    pub const WELL_KNOWN_LEN: usize = size_of::<Fixed>() + size_of::<WellKnownLayout>();

    pub fn encode(&self) -> Vec<u8> {
        let fixed = Fixed {
            identity: self.identity.0.into(),
            key: self.continuity.key.into(),
            serial: self.continuity.serial.into(),
            resets: self.continuity.resets.into(),
            received: self.history.received.into(),
            promised: self.history.promised.into(),
        };
        let mut bytes = fixed.as_bytes().to_vec();
        if let Some(WellKnown { about, listener }) = &self.well_known {
            let (port, adapter) = listener
                .as_ref()
                .map_or((0, [0; IaAddress::LEN]), |listener| (listener.port, listener.adapter.to_bytes()));
            bytes.extend(WellKnownLayout { mark: 0, about: (*about).into(), port: port.into(), adapter }.as_bytes());
        }
        bytes.extend(self.process.bytes().take(ROOM - bytes.len()));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut whole = bytes.to_vec();
        if bytes.len() == offset_of!(Fixed, promised) {
            whole.resize(size_of::<Fixed>(), 0);
        }
        let (fixed, rest) = Fixed::read_from_prefix(&whole).ok()?;
        let (well_known, process) = match WellKnownLayout::read_from_prefix(rest) {
            Ok((WellKnownLayout { mark: 0, about, port, adapter }, process)) => {
                let listener =
                    IaAddress::from_bytes(&adapter).ok().map(|adapter| ListenAddress { adapter, port: port.get() });
                (Some(WellKnown { about: about.get(), listener }), process)
            }
            _ => (None, rest),
        };
        let process = String::from_utf8_lossy(process).replace(char::is_control, "?").into();
        Some(Self {
            identity: Identity(fixed.identity.get()),
            continuity: Continuity { key: fixed.key.get(), serial: fixed.serial.get(), resets: fixed.resets.get() },
            history: History { received: fixed.received.get(), promised: fixed.promised.get() },
            well_known,
            process,
        })
    }

    /// The sender's well-known address.
    pub fn listener(&self) -> Option<&ListenAddress> {
        self.well_known.as_ref()?.listener.as_ref()
    }

    /// Drops a history that is not about `me`, but about an earlier endpoint at the same well-known address.
    pub fn read_by(self, me: Identity) -> Self {
        match self.well_known {
            Some(WellKnown { about, .. }) if about != me.0 as u64 => Self { history: History::default(), ..self },
            _ => self,
        }
    }
}

/// The private data of a request for a side connection, and of its accept. It is shorter than any introduction.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub identity: Identity,
    /// That of the sender's introductions.
    pub key: u64,
}

impl Credentials {
    pub fn encode(self) -> Vec<u8> {
        [&self.identity.0.to_le_bytes()[..], &self.key.to_le_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (identity, key) = bytes.split_first_chunk()?;
        Some(Self { identity: Identity(u128::from_le_bytes(*identity)), key: u64::from_le_bytes(key.try_into().ok()?) })
    }
}

/// The private data of a reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    /// The requester has, or is about to have, another connection with this listener, or that awaits a queue pair.
    NotNow(Identity),
    MessagesLost,
    /// The listener has given the requester up.
    GivenUp,
    /// The listener has reset its channel, and counts so many resets. The requester must reset its own.
    Reset(u16),
}

impl Rejection {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::NotNow(Identity(listener)) => [&[0][..], &listener.to_le_bytes()].concat(),
            Self::MessagesLost => vec![1],
            Self::GivenUp => vec![2],
            Self::Reset(resets) => [&[3][..], &resets.to_le_bytes()].concat(),
        }
    }

    pub fn decode(bytes: &[u8]) -> Self {
        match bytes {
            [0, listener @ ..] => {
                U128::read_from_bytes(listener).map_or(Self::GivenUp, |id| Self::NotNow(Identity(id.get())))
            }
            [1] => Self::MessagesLost,
            [3, low, high] => Self::Reset(u16::from_le_bytes([*low, *high])),
            _ => Self::GivenUp,
        }
    }
}

#[test]
fn an_introduction_survives_the_wire_within_its_room() {
    let listener = ListenAddress { adapter: IaAddress::from_ip([192, 0, 2, 1].into()), port: 7 };
    for well_known in
        [None, Some(WellKnown { about: 5, listener: None }), Some(WellKnown { about: 6, listener: Some(listener) })]
    {
        let mut sent = Introduction {
            identity: Identity(9),
            continuity: Continuity { key: u64::MAX, serial: 1, resets: 2 },
            history: History { received: 3, promised: 4 },
            well_known,
            process: "process 1".into(),
        };
        assert_eq!(Introduction::decode(&sent.encode()).as_ref(), Some(&sent));
        sent.process = "x".repeat(200).into();
        assert_eq!(sent.encode().len(), ROOM);
    }
}
