//! The paths that connections take, and which of them have gone silent.
//!
//! What to do about a silent path is for the handler to decide. The adapter only ends a connection that has been silent
//! for the whole host timeout.

use std::time::Duration;

use super::Adapter;
use crate::link::{End, Pipe};
use crate::types::{EpId, Event, GradedPath, IaAddress, LinkKind, Path, PortInfo, Retired};

/// How often watched connections are checked.
const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// What an endpoint knows of its latest connection to another host.
#[derive(Default)]
pub(super) struct PathState {
    path: Option<Path>,
    /// Those that the peer named in the handshake.
    peer_ports: Vec<PortInfo>,
    is_watched: bool,
    is_silent: bool,
    /// Whether the peer has been granted a region.
    pub has_granted: bool,
    pub retired: Retired,
}

impl PathState {
    pub fn new(path: Option<Path>, peer_ports: Vec<PortInfo>) -> Box<Self> {
        Box::new(Self { path, peer_ports, ..Self::default() })
    }
}

impl Adapter {
    /// The path of an endpoint's latest connection, unless that is on shm.
    pub fn ep_path(&self, ep: EpId) -> Option<Path> {
        self.endpoints.get(ep)?.path_state.as_ref()?.path
    }

    /// The paths to the adapter at `peer`, best first. Those on verbs are known only from `ep`'s latest handshake.
    pub fn paths_to(&self, peer: &IaAddress, ep: EpId) -> Vec<GradedPath> {
        let state = self.endpoints.get(ep).and_then(|endpoint| endpoint.path_state.as_deref());
        let (taken, ports) = state.map_or((None, &[][..]), |state| (state.path, &state.peer_ports));
        self.managers.paths_to(&self.resources, peer, ports, taken)
    }

    /// A number that differs between peers of one host that named different RDMA ports to `ep`.
    pub fn peer_ports_id(&self, ep: EpId) -> u128 {
        let ports =
            self.endpoints.get(ep).and_then(|endpoint| endpoint.path_state.as_ref()).map(|state| &state.peer_ports);
        ports.into_iter().flatten().fold(0, |sum, port| sum.wrapping_add(u128::from_be_bytes(port.gid)))
    }

    /// How to speak of a path.
    pub fn describe_path(&self, Path { link, port, peer }: Path) -> String {
        match link {
            LinkKind::Verbs => format!("{} to {peer}", self.resources.devices.port_id(port.into())),
            _ => format!("{link} to {peer}"),
        }
    }

    /// Asks for an [`Event::Silent`] four times a second, while the peer's kernel or card has owed the endpoint's
    /// connection an answer for about a second.
    pub fn watch_path(&mut self, ep: EpId) {
        if let Some(state) = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.path_state.as_mut()) {
            state.is_watched = true;
            self.deadlines.next_path_check.get_or_insert(self.resources.net.now() + CHECK_PERIOD);
        }
    }

    /// Whether a watched connection was silent at the last check.
    pub fn is_silent(&self, ep: EpId) -> bool {
        self.endpoints.get(ep).and_then(|endpoint| endpoint.path_state.as_ref()).is_some_and(|state| state.is_silent)
    }

    /// Ends an endpoint's connection if it has not ended, and gives what is left to know of it.
    pub fn retire(&mut self, ep: EpId) -> Retired {
        self.end_connection(ep, End::Disconnected);
        let state = self.endpoints.get_mut(ep).and_then(|endpoint| endpoint.path_state.as_mut());
        state.map(|state| std::mem::take(&mut state.retired)).unwrap_or_default()
    }

    /// Whether [`retire`](Self::retire) will tell how far the peer's writes had come. Something must have arrived on
    /// the connection already.
    pub fn can_place_writes(&mut self, ep: EpId) -> bool {
        let pipe = self.endpoints.get(ep).and_then(|endpoint| endpoint.verbs_pipe());
        pipe.is_none_or(|pipe| pipe.reports_position(self.resources.devices.of(pipe)))
    }

    pub(super) fn path_of(&self, link: LinkKind, pipe: &Pipe) -> Option<Path> {
        match pipe {
            Pipe::Shm(_) => None,
            Pipe::Stream(pipe) => Some(Path::to_ip(link, pipe.socket().peer()?.ip())),
            Pipe::Verbs(pipe) => Some(Path::between_ports(self.resources.devices.port_of(pipe)?, pipe.peer_gid())),
        }
    }

    pub(super) fn check_paths(&mut self, now: Duration) {
        for (ep, endpoint) in &mut self.endpoints {
            let context = endpoint.context;
            let Some((connection, state)) = endpoint.connection_and_path().filter(|(_, state)| state.is_watched) else {
                continue;
            };
            state.is_silent = match &mut connection.pair.pipe {
                Pipe::Shm(_) => false,
                Pipe::Stream(pipe) => pipe.check_silence(),
                Pipe::Verbs(pipe) => pipe.check_silence(self.resources.devices.of(pipe)),
            };
            connection.list_if_backlogged(ep, &mut self.backlogged);
            if state.is_silent {
                self.resources.events.push_back(Event::Silent { context });
            }
            self.deadlines.next_path_check = Some(now + CHECK_PERIOD);
        }
    }
}
