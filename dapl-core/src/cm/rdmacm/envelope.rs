//! What goes in librdmacm's private data, which is short and arrives padded with zeros.
//!
//! Without a secret it is the consumer's bytes as given, so any librdmacm program can be the peer. With one, a
//! header comes first, with the true length and a proof. A request has no round trip to spare for a challenge, so
//! its proof covers the address and queue pair that it comes from; an answer's covers the request's nonce too.

use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cm::proof::{Key, MAGIC, VERSION, check_preamble};
use crate::types::{ConnectionEvent, Error, Secret};

pub(super) type Nonce = [u8; 6];
type ShortProof = [u8; 12];

/// Begins a reject that no consumer made. The reason follows.
const REFUSAL: &[u8] = b"Hawser refuses: ";
/// Ends the padding of a consumer's reject that is all zeros, as the kernel's is when a listener dies.
const DELIBERATE: &[u8] = b"HWSR";
pub(super) const WRONG_SECRET: &str = "the listener there does not hold this address's secret";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Message {
    Request,
    Accept,
    Reject,
}

/// Who made a request.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub address: SocketAddr,
    pub queue_pair: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u8,
    len: u8,
    /// The request's.
    nonce: Nonce,
    proof: ShortProof,
}

/// Wraps and unwraps the private data of one request and its answer.
pub(super) struct Envelope {
    key: Option<Key>,
    nonce: Nonce,
    origin: Origin,
}

impl Message {
    /// What InfiniBand's message holds, less librdmacm's own header.
    pub(super) fn capacity(self) -> usize {
        match self {
            Self::Request => 56,
            Self::Accept => 196,
            Self::Reject => 148,
        }
    }

    /// How many bytes of it are the consumer's.
    pub fn room(self, has_secret: bool) -> usize {
        self.capacity() - if has_secret { size_of::<Header>() } else { 0 }
    }

    pub(super) fn check(self, has_secret: bool, private_data: &[u8]) -> Result<(), Error> {
        let (len, room) = (private_data.len(), self.room(has_secret));
        if len <= room {
            return Ok(());
        }
        let (message, beside) = (format!("{self:?}").to_lowercase(), if has_secret { " with a secret" } else { "" });
        Err(Error::InvalidParameter(format!(
            "{len} bytes of private data; under HAWSER_CM=cma at most {room} fit in each {message}{beside}"
        )))
    }
}

/// The private data of a reject that is the provider's.
pub(crate) fn refusal(why: &str) -> Vec<u8> {
    REFUSAL.iter().copied().chain(why.bytes()).take(Message::Reject.capacity()).collect()
}

impl Envelope {
    pub fn new(secret: Option<Secret>, nonce: Nonce, origin: Origin) -> Self {
        Self { key: secret.map(|_| Key::new("hawser cma proof", secret)), nonce, origin }
    }

    /// The envelope for the answer and the consumer's bytes, or the reason to refuse.
    pub fn open_request(secret: Option<Secret>, origin: Origin, bytes: &[u8]) -> Result<(Self, Vec<u8>), String> {
        let header = Header::read_from_prefix(bytes).ok().map(|(header, _)| header);
        let header = header.filter(|header| header.magic == MAGIC);
        match (secret, &header) {
            (Some(_), Some(_)) => check_preamble(bytes).map_err(|why| format!("of the requester, {why}"))?,
            (None, Some(header)) if header.version == VERSION => return Err(WRONG_SECRET.into()),
            _ => {}
        }
        let envelope = Self::new(secret, header.map(|header| header.nonce).unwrap_or_default(), origin);
        let private_data = envelope.open(Message::Request, bytes).ok_or(WRONG_SECRET)?;
        Ok((envelope, private_data))
    }

    pub fn has_secret(&self) -> bool {
        self.key.is_some()
    }

    /// `private_data` fits the message.
    pub fn seal(&self, message: Message, private_data: &[u8]) -> Vec<u8> {
        let Some(key) = &self.key else {
            let mut bytes = private_data.to_vec();
            let padding_ends = message.capacity() - DELIBERATE.len();
            if matches!(message, Message::Reject) && is_blank(&bytes) && bytes.len() <= padding_ends {
                bytes.resize(padding_ends, 0);
                bytes.extend(DELIBERATE);
            }
            return bytes;
        };
        let (len, proof) = (private_data.len() as u8, self.prove(key, message, private_data));
        [Header { magic: MAGIC, version: VERSION, len, nonce: self.nonce, proof }.as_bytes(), private_data].concat()
    }

    /// The consumer's bytes, unless their sender lacks the secret.
    pub fn open(&self, message: Message, bytes: &[u8]) -> Option<Vec<u8>> {
        let Some(key) = &self.key else { return Some(bytes.to_vec()) };
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let private_data =
            rest.get(..header.len.into()).filter(|_| (header.magic, header.version) == (MAGIC, VERSION))?;
        constant_time_eq::constant_time_eq_n(&header.proof, &self.prove(key, message, private_data))
            .then(|| private_data.to_vec())
    }

    /// Whose reject this is. InfiniBand gives the consumer's code to all of these.
    pub fn open_reject(&self, bytes: &[u8]) -> ConnectionEvent {
        let why = match (bytes.strip_prefix(REFUSAL), self.open(Message::Reject, bytes)) {
            (Some(why), _) => String::from_utf8_lossy(why).trim_end_matches('\0').replace(char::is_control, "?"),
            _ if is_blank(bytes) => "the listener dropped the request, so its process has ended or closed it".into(),
            (None, Some(_)) if !self.has_secret() && bytes.strip_suffix(DELIBERATE).is_some_and(is_blank) => {
                return ConnectionEvent::PeerRejected(vec![0; bytes.len()]);
            }
            (None, Some(private_data)) => return ConnectionEvent::PeerRejected(private_data),
            (None, None) => WRONG_SECRET.into(),
        };
        ConnectionEvent::NonPeerRejected(why)
    }

    fn prove(&self, key: &Key, message: Message, private_data: &[u8]) -> ShortProof {
        let Origin { address, queue_pair } = self.origin;
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let origin = [&ip.octets()[..], &address.port().to_le_bytes(), &queue_pair.to_le_bytes()].concat();
        key.draw(&[&[VERSION, message as u8][..], &self.nonce, &origin, private_data].concat())
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| *byte == 0)
}
