//! What two endpoints tell each other in the private data of a new connection.

use std::mem::offset_of;

use dapl_core::IaAddress;
use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Identity, ListenAddress};

/// What every manager can carry in an accept.
const ROOM: usize = 128;
/// A century of frames, at one each nanosecond.
const MOST_RECEIVED: u64 = 1 << 62;

/// The private data of a request and of an accept.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Introduction {
    pub identity: Identity,
    pub history: History,
    /// Present if either side has a well-known address.
    pub well_known: Option<WellKnown>,
    /// How to speak of the sender's process.
    pub process: Box<str>,
}

/// One side's account of the pair's earlier connections, by which the other can tell whether they lost anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    pub frames: Counts,
    /// The bodies of rendezvous frames, which travel later and in the order in which they are pulled.
    pub pulls: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// How many of this side's must have arrived, because the last of them was reported to its caller as sent.
    pub promised: u64,
    pub received: u64,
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
    /// Of frames, then of pulls.
    received: [U64; 2],
    promised: [U64; 2],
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
        let History { frames, pulls } = self.history;
        let received = [frames.received.into(), pulls.received.into()];
        let promised = [frames.promised.into(), pulls.promised.into()];
        let mut bytes = Fixed { identity: self.identity.0.into(), received, promised }.as_bytes().to_vec();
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
        let (Fixed { identity, received, promised }, rest) = Fixed::read_from_prefix(&whole).ok()?;
        let (well_known, process) = match WellKnownLayout::read_from_prefix(rest) {
            Ok((WellKnownLayout { mark: 0, about, port, adapter }, process)) => {
                let listener =
                    IaAddress::from_bytes(&adapter).ok().map(|adapter| ListenAddress { adapter, port: port.get() });
                (Some(WellKnown { about: about.get(), listener }), process)
            }
            _ => (None, rest),
        };
        let [frames, pulls] = [0, 1].map(|n| Counts { promised: promised[n].get(), received: received[n].get() });
        // Counting goes on from these, and must not overflow.
        if frames.received.max(pulls.received) > MOST_RECEIVED {
            return None;
        }
        let process = String::from_utf8_lossy(process).replace(char::is_control, "?").into();
        Some(Self { identity: Identity(identity.get()), history: History { frames, pulls }, well_known, process })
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

/// The private data of a reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    /// The requester has, or is about to have, another connection with this listener, or that awaits a queue pair.
    NotNow(Identity),
    MessagesLost,
    /// The listener has given the requester up.
    GivenUp,
}

impl Rejection {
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
    let listener = ListenAddress { adapter: IaAddress::from_ip([192, 0, 2, 1].into()), port: 7 };
    for well_known in
        [None, Some(WellKnown { about: 5, listener: None }), Some(WellKnown { about: 6, listener: Some(listener) })]
    {
        let (frames, pulls) = (Counts { promised: 1, received: 2 }, Counts { promised: 3, received: 4 });
        let mut sent = Introduction {
            identity: Identity(9),
            history: History { frames, pulls },
            well_known,
            process: "process 1".into(),
        };
        assert_eq!(Introduction::decode(&sent.encode()).as_ref(), Some(&sent));
        sent.process = "x".repeat(200).into();
        assert_eq!(sent.encode().len(), ROOM);
    }
}

#[test]
fn a_count_that_could_overflow_is_refused() {
    let (frames, pulls) = (Counts { promised: 0, received: u64::MAX }, Counts::default());
    for (frames, pulls) in [(frames, pulls), (pulls, frames)] {
        let sent = Introduction {
            identity: Identity(9),
            history: History { frames, pulls },
            well_known: None,
            process: "".into(),
        };
        assert_eq!(Introduction::decode(&sent.encode()), None);
    }
}
