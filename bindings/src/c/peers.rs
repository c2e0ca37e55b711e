//! Naming peers, connecting to them, and asking after them.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use hawser_transport::{Address, LinkKind, Peer, PeerInfo, PeerState, Traffic};

use self::hawser_link::*;
use self::hawser_peer_state::*;
use super::argument::{inputs, output, outputs, timeout};
use super::endpoint::{enter, hawser_address, hawser_endpoint};
use super::events::Context;
use super::result::hawser_result::{self, HAWSER_OK};
use super::result::{Result, boundary};

/// A remote endpoint, as one local endpoint knows it. It is never 0, and needs no freeing.
pub type hawser_peer = u64;

/// In place of a peer: any sender for a receive or a probe, and every target for a flush.
pub const HAWSER_ANY_PEER: hawser_peer = 0;

/// What carries a connection.
#[repr(C)]
pub enum hawser_link {
    /// Nothing: there is no connection, or the peer is the endpoint itself.
    HAWSER_LINK_NONE = 0,
    /// Shared memory.
    HAWSER_LINK_SHM = 1,
    /// InfiniBand or RoCE.
    HAWSER_LINK_VERBS = 2,
    /// TCP.
    HAWSER_LINK_TCP = 3,
}

/// How things stand with a peer.
#[repr(C)]
pub enum hawser_peer_state {
    /// There is no connection. A send makes one.
    HAWSER_STATE_IDLE = 0,
    /// A connection is being made.
    HAWSER_STATE_CONNECTING = 1,
    /// A connection is open, or the peer is the endpoint itself.
    HAWSER_STATE_CONNECTED = 2,
    /// The connection is closing in good order.
    HAWSER_STATE_CLOSING = 3,
    /// The peer has failed or left, for good.
    HAWSER_STATE_FAILED = 4,
}

/// What has gone one way between an endpoint and a peer.
#[repr(C)]
pub struct hawser_traffic {
    /// How many messages.
    pub messages: u64,
    /// Their bytes, headers left out.
    pub bytes: u64,
}

/// What an endpoint knows of a peer.
#[repr(C)]
pub struct hawser_peer_info {
    /// Its state.
    pub state: hawser_peer_state,
    /// Its link.
    pub link: hawser_link,
    /// Its latest failure, even if it has reconnected since, or `HAWSER_OK`.
    pub failure: hawser_result,
    /// What was sent to it.
    pub sent: hawser_traffic,
    /// What came from it.
    pub received: hawser_traffic,
}

impl From<Traffic> for hawser_traffic {
    fn from(Traffic { messages, bytes, .. }: Traffic) -> Self {
        Self { messages, bytes }
    }
}

impl From<PeerInfo> for hawser_peer_info {
    fn from(info: PeerInfo) -> Self {
        let state = match info.state {
            PeerState::Connecting => HAWSER_STATE_CONNECTING,
            PeerState::Connected => HAWSER_STATE_CONNECTED,
            PeerState::Closing => HAWSER_STATE_CLOSING,
            PeerState::Failed => HAWSER_STATE_FAILED,
            _ => HAWSER_STATE_IDLE,
        };
        let link = match info.link {
            Some(LinkKind::Shm) => HAWSER_LINK_SHM,
            #[cfg(feature = "verbs")]
            Some(LinkKind::Verbs) => HAWSER_LINK_VERBS,
            Some(LinkKind::Tcp) => HAWSER_LINK_TCP,
            _ => HAWSER_LINK_NONE,
        };
        let failure = info.failure.map_or(HAWSER_OK, |failure| failure.kind.into());
        Self { state, link, failure, sent: info.sent.into(), received: info.received.into() }
    }
}

/// `None` for [`HAWSER_ANY_PEER`].
#[inline(always)]
pub fn one_or_any(peer: hawser_peer) -> Option<Peer> {
    (peer != HAWSER_ANY_PEER).then(|| Peer::from_bits(peer))
}

/// # Safety
///
/// As for [`inputs`].
pub unsafe fn peer_list(peers: *const hawser_peer, count: usize) -> Result<Vec<Peer>> {
    // SAFETY: `inputs` has this function's requirement, and the peers are copied at once.
    Ok(unsafe { inputs(peers, count) }?.iter().copied().map(Peer::from_bits).collect())
}

/// Names the endpoints at `count` addresses, without connecting to them.
///
/// The same address always gives the same peer, and the endpoint's own gives one for sends to itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_insert(
    endpoint: *mut hawser_endpoint,
    addresses: *const hawser_address,
    count: usize,
    peers: *mut hawser_peer,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint, `count` addresses and room for as many peers.
        let (endpoint, addresses, peers) =
            unsafe { (enter(endpoint)?, inputs(addresses, count)?, outputs(peers, count)?) };
        let insert = |address: &hawser_address| {
            let address = Address::from_bytes(&address.bytes)?;
            Ok(endpoint.domain.with(|access| access.insert(endpoint.id, &address))?.to_bits())
        };
        peers.write_copy_of_slice(&addresses.iter().map(insert).collect::<Result<Vec<_>>>()?);
        Ok(())
    })
}

/// Connects to `count` peers at once, so that no later send waits for a connection. They need not call this too.
///
/// It ends with one `HAWSER_EVENT_DONE`. If that has `HAWSER_PEER_UNREACHABLE`, `hawser_peer_query` tells which peers
/// are not connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_connect_all(
    endpoint: *mut hawser_endpoint,
    peers: *const hawser_peer,
    count: usize,
    timeout_ms: c_int,
    context: *mut c_void,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and `count` peers.
        let (endpoint, peers) = unsafe { (enter(endpoint)?, peer_list(peers, count)?) };
        let timeout = timeout(timeout_ms).unwrap_or(Duration::MAX);
        endpoint.domain.with(|access| access.connect_all(endpoint.id, &peers, timeout, Context::with_event(context)?))
    })
}

/// Gives a peer's state, link and counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hawser_peer_query(
    endpoint: *mut hawser_endpoint,
    peer: hawser_peer,
    info: *mut hawser_peer_info,
) -> hawser_result {
    boundary(|| {
        // SAFETY: hawser.h requires an open endpoint and an `info` to fill.
        let (endpoint, info) = unsafe { (enter(endpoint)?, output(info)?) };
        info.write(endpoint.domain.with(|access| access.peer_info(Peer::from_bits(peer)))?.into());
        Ok(())
    })
}
