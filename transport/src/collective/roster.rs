//! Who is in a group, and where.

use std::sync::OnceLock;

use foldhash::HashMap;

use crate::types::{Error, MemberFailureKind, Peer};

/// What a group's handle and its unfinished calls share.
#[derive(Debug)]
pub(crate) struct Roster {
    /// The same at every member, and in each of the group's messages.
    pub name: u64,
    pub members: Box<[Peer]>,
    pub rank: usize,
    /// Why the group has failed, and the error that its calls give from then on.
    pub failure: OnceLock<(Verdict, Error)>,
}

/// Which member made a group fail, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub member: u32,
    pub kind: MemberFailureKind,
}

impl Roster {
    pub const TIMED_OUT: &str = "a call passed its deadline";

    /// The verdict of a member whose own call has timed out.
    pub fn timed_out(&self) -> Verdict {
        Verdict::new(self.rank, MemberFailureKind::TimedOut)
    }

    /// Tells it from the other groups of the domain.
    pub fn key(&self) -> (u32, u64) {
        (self.members[self.rank].serial, self.name)
    }

    #[inline(always)]
    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

impl Verdict {
    const KINDS: [MemberFailureKind; 3] =
        [MemberFailureKind::Lost, MemberFailureKind::TimedOut, MemberFailureKind::Mismatch];

    pub fn new(member: usize, kind: MemberFailureKind) -> Self {
        Self { member: member as u32, kind }
    }

    /// Never 0.
    pub fn encode(self) -> u64 {
        u64::from(self.member) << 32 | (self.kind as u64 + 1)
    }

    pub fn decode(word: u64) -> Option<Self> {
        Some(Self { member: (word >> 32) as u32, kind: *Self::KINDS.get((word as u32).checked_sub(1)? as usize)? })
    }
}

/// The members of a group by host. Every member works out the same hosts, numbered by their lowest ranks.
#[derive(Debug)]
pub(crate) struct Hosts {
    /// By rank.
    pub host_of: Box<[u32]>,
    /// The lowest rank of each host.
    pub leaders: Box<[u32]>,
    /// The ranks on this member's host, rising.
    pub mates: Box<[u32]>,
    /// Whether each host has a run of consecutive ranks.
    pub consecutive: bool,
}

impl Hosts {
    /// A member whose place is `None` is a host by itself.
    pub fn new(places: impl Iterator<Item = Option<u64>>, rank: usize) -> Self {
        let (mut numbers, mut leaders) = (HashMap::default(), Vec::new());
        let number = |(rank, place): (u32, Option<u64>)| {
            let next = leaders.len() as u32;
            let host = place.map_or(next, |place| *numbers.entry(place).or_insert(next));
            if host == next {
                leaders.push(rank);
            }
            host
        };
        let host_of: Box<[u32]> = (0..).zip(places).map(number).collect();
        let mates = (0..).zip(&host_of).filter(|(_, host)| **host == host_of[rank]).map(|(rank, _)| rank).collect();
        Self { consecutive: host_of.is_sorted(), host_of, leaders: leaders.into(), mates }
    }
}
