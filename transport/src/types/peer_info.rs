//! What an endpoint can tell of a peer.

use std::sync::Arc;

use dapl_core::LinkKind;

use super::PeerFailure;

/// A peer's connection and traffic, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Where its connection stands.
    pub state: PeerState,
    /// The link of its latest connection, even if that has ended.
    pub link: Option<LinkKind>,
    /// Why it has that link, and not a better one.
    pub link_reason: Option<String>,
    /// While verbs carries it: this side's port and the peer's GID, as in `mlx5_0:1 to 192.0.2.7`.
    pub rdma_path: Option<String>,
    /// The messages that have been handed to a connection, or for a long one, announced on it.
    pub sent: Traffic,
    /// The messages that have arrived or been announced, whether or not a receive has taken them.
    pub received: Traffic,
    /// How often its connection has broken without a failure.
    pub breaks: u32,
    /// How often it has had to leave its path for another.
    pub failovers: u32,
    /// How many frames were sent again, or late, because of a break.
    pub resent_frames: u64,
    /// Its latest failure, even if it has connected again since.
    pub failure: Option<Arc<PeerFailure>>,
}

/// Where the connection to a peer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// There is none. One is made when it is needed.
    Idle,
    /// It is being made.
    Connecting,
    /// It is open, or the peer is the endpoint itself.
    Connected,
    /// It is being closed in good order.
    Closing,
    /// The peer has failed for good.
    Failed,
}

/// Messages in one direction, over all of a pair's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// Their lengths, added up.
    pub bytes: u64,
}

impl Traffic {
    /// Counts one message.
    #[inline(always)]
    pub(crate) fn add(&mut self, len: usize) {
        self.messages += 1;
        // A peer can announce any length.
        self.bytes = self.bytes.wrapping_add(len as u64);
    }
}
