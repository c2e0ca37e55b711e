//! The handles by which the layers name each other's objects. A handle whose object is gone names nothing.

use slotmap::{Key, KeyData};

use super::Manager;

slotmap::new_key_type! {
    /// Names an endpoint. Once that is freed it names nothing.
    pub struct EpId;
    /// Names a public service point.
    pub struct PspId;
    /// Names a peer of a datagram endpoint. Once that has failed or is forgotten it names nothing.
    pub struct PeerId;
    /// Names a handshake of the socket connection manager.
    pub(crate) struct HandshakeId;
}

/// Names a connection, or a request for one, within its connection manager. `ucm` also uses it on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ConnId(pub u64);

impl ConnId {
    /// Names nothing.
    pub const NONE: Self = Self(0);

    pub fn of(key: impl Key) -> Self {
        Self(key.data().as_ffi())
    }

    /// The key that it was made [`of`](Self::of).
    pub fn key<K: Key>(self) -> K {
        KeyData::from_ffi(self.0).into()
    }
}

/// Names a connection request, until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CrId {
    pub(crate) manager: Manager,
    pub(crate) id: ConnId,
}
