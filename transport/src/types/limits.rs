//! The limits that programs can meet.

use std::time::Duration;

/// The longest message, in bytes.
pub const MAX_MESSAGE: usize = (1 << 48) - 1;

/// The longest message that can be injected, in bytes.
pub const MAX_INJECT: usize = 8 << 10;

/// The most bytes of a region that one atomic operation can change.
pub const MAX_ATOMIC: usize = 16 << 10;

/// The longest input of a call to a region's service, in bytes. Its output is at most [`MAX_ATOMIC`].
pub const MAX_CALL: usize = 48 << 10;

/// The memory for messages that arrive before their receives, in bytes for one endpoint.
///
/// It is soft. Beyond it each sender gets one more [`PEER_WINDOW`], and after that only as much as is received from
/// it, unless the receiver keeps waiting and matches nothing from that sender.
pub const EARLY_BUDGET: usize = 32 << 20;

/// How many bytes of short messages one peer may have on their way.
pub const PEER_WINDOW: usize = 2 << 20;

/// How long closing an endpoint waits for its peers to take what was sent, and closing a region for them to leave it.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// A deadline for connecting to all peers that outlasts the attempts at any one, so that each failure has its cause.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// How many incoming connections may be waiting to prove that they hold an endpoint's secret, for one domain.
pub const PENDING_HANDSHAKES: usize = dapl_core::engine::MAX_UNPROVEN;
