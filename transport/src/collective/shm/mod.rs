//! Collectives among the members of one host, through a segment that all of them map.
//!
//! A member *posts* a chunk of its data, and those who want it read it there. A post is [named](name) by its group, its
//! stage and its index in the stage, so any number of groups can use one segment with no set-up and no state in it.
//!
//! A post that finds no room for a while is *spilled*: it goes to its readers as a message. So the unread posts of one
//! group never stop another, and a root may run ahead of its readers as far as a sender may.
//!
//! The algorithms are futures over a [`stage`]. The same ones serve blocking calls, which [`wait`], and non-blocking
//! ones, each of which is a [`task`].

mod awaited;
mod choice;
mod copy;
mod driver;
mod exchange;
mod levels;
mod name;
mod offer;
mod outbox;
mod post;
mod reduce;
mod ring;
mod segment;
mod short;
#[cfg(test)]
mod simulation;
mod stage;
mod task;
mod tree;
mod wait;

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use dapl_core::engine::BiasedLock;
use exchange::{Counts, PairCount};
use foldhash::HashMap;
pub(crate) use levels::FLAT;
use name::{Name, Series};
use offer::Reach;
use outbox::Outbox;
pub(crate) use segment::{Geometry, Segment};
use stage::Stage;
pub(crate) use task::{Advance, Begun, Task, Turn};
use tree::Trees;

use super::Collective;
use super::call::KINDS;
use super::caller::{Caller, Stopped};
use super::memory::Scratch;
use super::topology::Domains;
use crate::types::Peer;

/// A host's segment, and this process's use of it.
pub(crate) struct Host {
    segment: Segment,
    outbox: BiasedLock<Outbox>,
    places: HashMap<Peer, u32>,
    reach: Reach,
}

impl Host {
    /// Tells the other processes what they need to know of this one. `peers` are in the order of their places.
    pub fn new(segment: Segment, peers: &[Peer], domains: Domains) -> Arc<Self> {
        let host = Arc::new(Self {
            outbox: BiasedLock::new(Outbox::new(&segment.geometry)),
            reach: Reach::new(segment.geometry.places),
            segment,
            places: peers.iter().copied().zip(0..).collect(),
        });
        let status = host.segment.status(host.segment.me);
        host.reach.show(&status.process);
        status.domains[0].store(domains.node, Relaxed);
        status.domains[1].store(domains.cache, Relaxed);
        host
    }
}

/// Where a group's members on this host are in its segment. Groups of the same members share one.
struct Site {
    host: Arc<Host>,
    places: Box<[u32]>,
    /// This member's index in `places`.
    me: usize,
    trees: OnceLock<Trees>,
}

impl Site {
    #[inline(always)]
    fn place(&self, member: usize) -> usize {
        self.places[member] as usize
    }

    fn trees(&self) -> &Trees {
        let segment = &self.host.segment;
        let domains_of = |&place: &u32| {
            let [node, cache] = segment.status(place as usize).domains.each_ref().map(|word| word.load(Relaxed));
            Domains { node, cache }
        };
        let make =
            || Trees::new(&Vec::from_iter(self.places.iter().map(domains_of)), self.me, segment.geometry.crowded);
        self.trees.get_or_init(make)
    }
}

/// One group's use of a segment.
pub(crate) struct Attachment {
    site: Arc<Site>,
    state: State,
}

/// What its blocking calls keep.
#[derive(Default)]
struct State {
    /// How many stages the group has run in the segment, in each series of calls.
    stages: [u64; KINDS],
    pair_counts: [Vec<PairCount>; KINDS],
    /// How many posts of the next stage the short path has made.
    posts_made: usize,
    bytes_posted: u64,
    /// It is kept so that calls need not allocate.
    scratch: Scratch,
}

impl Attachment {
    /// For the group that made the segment, once all its members have made their hosts.
    pub fn new(host: Arc<Host>) -> Self {
        let (places, me) = ((0..host.segment.geometry.places as u32).collect(), host.segment.me);
        Self::at(Arc::new(Site { host, places, me, trees: OnceLock::new() }))
    }

    fn at(site: Arc<Site>) -> Self {
        Self { site, state: State::default() }
    }

    /// For another group of the same members, or for a plan.
    pub fn duplicate(&self) -> Self {
        Self::at(Arc::clone(&self.site))
    }

    /// For a group whose members on this host are `peers`. `None` unless each of them has a place.
    pub fn subset(&self, peers: impl Iterator<Item = Peer>) -> Option<Self> {
        let host = Arc::clone(&self.site.host);
        let places: Box<[u32]> = peers.map(|peer| host.places.get(&peer).copied()).collect::<Option<_>>()?;
        let me = places.iter().position(|&place| place as usize == host.segment.me)?;
        Some(Self::at(Arc::new(Site { host, places, me, trees: OnceLock::new() })))
    }

    /// Whether this host's processes outnumber their cores.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.site.host.segment.geometry.crowded
    }

    pub fn bytes_posted(&self) -> u64 {
        self.state.bytes_posted
    }

    /// A buffer must hold an element for every member.
    #[inline(always)]
    pub fn can_run(&self, collective: &Collective<'_>) -> bool {
        let Site { host, places, .. } = &*self.site;
        collective.operator().is_none_or(|operator| operator.size() * places.len() <= host.segment.geometry.buffer_len)
    }

    /// Plays this member's part in a stage among the group's members on this host.
    ///
    /// # Safety
    /// The collective has been checked, [can run](Self::can_run) here, and its buffers are valid.
    #[inline(never)]
    pub unsafe fn run(&mut self, caller: &mut Caller<'_, '_>, collective: &Collective<'_>) -> Result<(), Stopped> {
        let (group, series, state) = (caller.membership.name, caller.series, &mut self.state);
        state.stages[series] += 1;
        let name = Name::new(group, Series::Blocking(series), state.stages[series]);
        // SAFETY: the stage is given only spans of that collective, and is dropped before this returns.
        let stage = unsafe { Stage::new(&self.site, name, collective.signature()) };
        stage.posts_made.set(std::mem::take(&mut state.posts_made));
        let counts = Counts::ByPair { group, series, counts: &mut state.pair_counts[series] };
        let result = wait::block_on(caller, &self.site, pin!(stage.run(collective, counts, &mut state.scratch)));
        state.bytes_posted += stage.finish();
        result
    }
}
