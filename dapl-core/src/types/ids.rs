//! The handles by which the layers name each other's objects. A handle whose object is gone names nothing.

slotmap::new_key_type! {
    /// Names an endpoint. Once that is freed it names nothing.
    pub struct EpId;
    /// Names a public service point.
    pub struct PspId;
    /// Names a peer of a datagram endpoint. Once that has failed or is forgotten it names nothing.
    pub struct PeerId;
    /// Names a handshake of the socket connection manager.
    pub(crate) struct HandshakeId;
    /// Names one of librdmacm's ids.
    pub(crate) struct CallId;
}

/// Names one side of a connection of the datagram connection manager, here and on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UcmId(pub u64);

impl UcmId {
    /// Stands for an id that is not known yet.
    pub const NONE: Self = Self(0);
}

/// A connection that is being made, as its manager knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Attempt {
    Scm(HandshakeId),
    #[cfg(feature = "verbs")]
    Cma(CallId),
    Ucm(UcmId),
}

/// Names a connection request, until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CrId(pub(crate) Attempt);
