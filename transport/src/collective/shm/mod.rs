//! Collectives among the members of one host, through a segment that all of them map.
//!
//! A member *posts* a chunk of its data, and those who want it read it there. A post is named by its group, its stage
//! and its index in the stage, so any number of groups can use one segment with no set-up and no state in it.
//!
//! A post that finds no room for a while is *spilled*: it goes to its readers as a message. So the unread posts of one
//! group never stop another, and a root may run ahead of its readers as far as a sender may.

mod copy;
mod outbox;
mod post;
mod reduce;
mod segment;
mod short;
mod wait;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use outbox::Outbox;
use post::Stage;
pub(crate) use segment::{Geometry, Segment};

use super::Collective;
use super::call::KINDS;
use super::caller::{Caller, Stopped};
use super::memory::{Scratch, Span};
use super::stages::Team;
use crate::reduce::Operator;
use crate::types::Peer;

/// A host's segment, and who has a place in it.
struct Host {
    segment: Segment,
    outbox: Mutex<Outbox>,
    places: HashMap<Peer, u32>,
}

impl Host {
    #[inline(always)]
    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One group's use of a segment.
pub(crate) struct Attachment {
    host: Arc<Host>,
    /// The place of each of the group's members on this host.
    places: Arc<[u32]>,
    state: State,
}

#[derive(Default)]
struct State {
    /// How many stages the group has run in the segment, in each series of calls.
    stages: [u64; KINDS],
    /// The short path has made the first post of the next stage.
    has_posted: bool,
    bytes_posted: u64,
    /// These two are kept so that calls need not allocate.
    scratch: Scratch,
    unfinished_writers: Vec<usize>,
    /// The runs that send the current stage's spilled posts, oldest first.
    spills: VecDeque<usize>,
}

impl Attachment {
    /// For the group that made the segment. Its members on this host are `peers`, in the order of their places.
    pub fn new(segment: Segment, peers: &[Peer]) -> Self {
        let outbox = Mutex::new(Outbox::new(segment.geometry.buffers));
        let host = Arc::new(Host { segment, outbox, places: peers.iter().copied().zip(0..).collect() });
        Self { host, places: (0..peers.len() as u32).collect(), state: State::default() }
    }

    /// For another group of the same members.
    pub fn duplicate(&self) -> Self {
        Self { host: Arc::clone(&self.host), places: Arc::clone(&self.places), state: State::default() }
    }

    /// For a group whose members on this host are `peers`. `None` unless each of them has a place.
    pub fn subset(&self, peers: impl Iterator<Item = Peer>) -> Option<Self> {
        let places = peers.map(|peer| self.host.places.get(&peer).copied()).collect::<Option<_>>()?;
        Some(Self { host: Arc::clone(&self.host), places, state: State::default() })
    }

    /// Whether this host's processes outnumber their cores.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.host.segment.geometry.crowded
    }

    pub fn bytes_posted(&self) -> u64 {
        self.state.bytes_posted
    }

    /// A buffer must hold an element for every member. A sparse call goes by messages, so that a member waits only for
    /// those that have something for it.
    #[inline(always)]
    pub fn can_run(&self, collective: &Collective<'_>) -> bool {
        let fits = |operator: &Operator| operator.size() * self.places.len() <= self.host.segment.geometry.buffer_len;
        collective.operator().is_none_or(fits) && !collective.is_sparse()
    }

    /// Plays this member's part in a stage among the group's members on this host, who are `team`.
    ///
    /// # Safety
    /// The collective has been checked, [can run](Self::can_run) here, and its buffers are valid.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        caller: &mut Caller<'_, '_>,
        team: Team<'_>,
        collective: &Collective<'_>,
    ) -> Result<(), Stopped> {
        let (me, size) = (team.me, team.size);
        // SAFETY: the stage is given only spans of that collective, and is dropped before this returns.
        let mut stage = unsafe { Stage::new(self, caller, team, collective.signature()) };
        let result = match *collective {
            Collective::Barrier => stage.barrier(),
            Collective::Broadcast { root, buffer, len } => stage.broadcast(root, Span::new(buffer, len)),
            Collective::Reduce { root, ref operands } => stage.reduce(operands, Some(root)),
            Collective::Allreduce(ref operands) => stage.reduce(operands, None),
            Collective::Scan(ref operands) => stage.scan(operands, true),
            Collective::ExclusiveScan(ref operands) => stage.scan(operands, false),
            Collective::ReduceScatter { input, blocks, output, ref operator } => {
                stage.reduce_scatter(input, blocks, output, operator)
            }
            Collective::Gather { root, input, len, output, blocks } => {
                stage.gather(Some(root), Span::new(input, len), output, blocks)
            }
            Collective::Allgather { input, output, blocks } => {
                stage.gather(None, Span::new(input, blocks.len_of(me)), output, blocks)
            }
            Collective::Scatter { root, input, blocks, output, len } => {
                stage.scatter(root..root + 1, input, blocks, |_| Span::new(output, len))
            }
            Collective::Alltoall { input, sent, output, received } => {
                stage.scatter(0..size, input, sent, |writer| received.of(output, writer))
            }
            Collective::Exchange { .. } => unreachable!("it cannot run here"),
        };
        stage.finish(result)
    }
}
