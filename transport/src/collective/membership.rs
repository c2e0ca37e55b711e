//! Who is in a group, where they are, and whether the group has failed.

#![deny(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use dapl_core::engine::Adapter;
use foldhash::{HashMap, HashSet};

use super::Collective;
use super::history::History;
use crate::pool::Pool;
use crate::reduce::Reduction;
use crate::types::{EndpointId, Error, MemberFailureKind, Peer};

/// What a group's handle and its unfinished calls share.
#[derive(Debug)]
pub(crate) struct Membership {
    /// The same at every member, and in each of the group's messages.
    pub name: u64,
    /// The part of the name that comes from the members' addresses.
    members_hash: u64,
    endpoint: EndpointId,
    pub members: Arc<[Peer]>,
    pub rank: usize,
    pub hosts: Arc<Hosts>,
    pub agreement: Agreement,
    /// Why the group has failed, and the error that its calls give from then on.
    pub failure: OnceLock<(Fault, Error)>,
    /// What its non-blocking calls have written to the host's segment.
    pub bytes_of_tasks: AtomicU64,
    pub history: History,
}

/// How closely the members' calls must agree. The lengths of a reduction always must, and so must those of
/// blocks that are forwarded in bundles or in shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    /// A block of another length, or a call of another kind, fails the group if it is noticed.
    Strict,
    /// As MPI libraries do. A short block fills the start of its room. A long one is cut, and the call ends with
    /// [`Error::Truncated`]. Blocking calls match in order within each kind, so one that a member leaves out disturbs no
    /// other kind. Each member reduces with its own operator, and one on each host may get a [`Dissent`].
    Lenient,
}

/// Members of a lenient group have made a blocking call with another predefined reduction than this one did.
#[derive(Debug)]
pub struct Dissent {
    /// This member's.
    pub own: Reduction,
    /// Theirs.
    pub theirs: Reduction,
    /// Those whose posts this member has read.
    pub members: Vec<u32>,
}

/// Which member made a group fail, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub member: u32,
    pub kind: MemberFailureKind,
}

impl Membership {
    pub const TIMED_OUT: &str = "a call passed its deadline";

    pub fn new(
        pool: &Pool,
        endpoint: EndpointId,
        members: Arc<[Peer]>,
        id: u64,
        agreement: Agreement,
    ) -> Result<Self, Error> {
        pool.address(endpoint)?;
        let mut hasher = blake3::Hasher::new();
        let mut rank = None;
        let mut host_identities = Vec::with_capacity(members.len());
        let mut seen = HashSet::default();
        for (index, &member) in members.iter().enumerate() {
            let peer = pool.check_in(endpoint, member)?;
            let address = pool.address_of(peer).ok_or(Error::UnknownPeer)?;
            if !seen.insert(member) {
                return Err(Error::InvalidArgument("a peer is in the group twice"));
            }
            if pool.is_loopback(peer) {
                rank = Some(index);
            }
            // Members may know a well-known address in different forms, which have only the port in common.
            let identity = address.identity().map_or(address.listener().port.into(), |identity| identity.0 as u64);
            hasher.update(&identity.to_le_bytes());
            host_identities.push(address.identity().and(address.listener().adapter.sharing_host()));
        }
        let rank = rank.ok_or(Error::InvalidArgument("a group's members must include the endpoint that makes it"))?;
        let hosts = Arc::new(Hosts::new(&host_identities, rank));
        Ok(Self::from_parts(endpoint, members, rank, hosts, first_word(&hasher.finalize()), id, agreement))
    }

    pub(super) fn from_parts(
        endpoint: EndpointId,
        members: Arc<[Peer]>,
        rank: usize,
        hosts: Arc<Hosts>,
        members_hash: u64,
        id: u64,
        agreement: Agreement,
    ) -> Self {
        Self {
            name: derive_id(members_hash, id),
            members_hash,
            endpoint,
            members,
            rank,
            hosts,
            agreement,
            failure: OnceLock::new(),
            bytes_of_tasks: AtomicU64::new(0),
            history: History::default(),
        }
    }

    /// That of another group of the same endpoint. One of the same members shares this one's tables.
    pub fn subset(&self, pool: &Pool, members: &Arc<[Peer]>, id: u64, agreement: Agreement) -> Result<Self, Error> {
        if *members != self.members {
            return Self::new(pool, self.endpoint, Arc::clone(members), id, agreement);
        }
        pool.address(self.endpoint)?;
        let (members, hosts) = (Arc::clone(&self.members), Arc::clone(&self.hosts));
        Ok(Self::from_parts(self.endpoint, members, self.rank, hosts, self.members_hash, id, agreement))
    }

    /// Blocking calls of one series match in order, whatever calls of other series come between.
    #[inline(always)]
    pub fn series(&self, collective: &Collective<'_>) -> usize {
        if self.agreement == Agreement::Strict { 0 } else { collective.kind() }
    }

    /// Makes sure of learning of a member's death, and gives the cause if it is known.
    pub fn watch(&self, adapter: &mut Adapter, pool: &mut Pool, rank: u32) -> Result<(), String> {
        let peer = pool.check(self.members[rank as usize]);
        peer.and_then(|peer| pool.ensure_watched(adapter, peer)).map_err(|error| error.cause())
    }

    /// The fault of a member whose own call has timed out.
    pub fn timed_out(&self) -> Fault {
        Fault::new(self.rank, MemberFailureKind::TimedOut)
    }

    /// Tells it from the other groups of the domain.
    pub fn key(&self) -> (u32, u64) {
        (self.members[self.rank].serial, self.name)
    }

    /// Its members on this host.
    pub fn local_members(&self) -> impl Iterator<Item = Peer> {
        self.hosts.local.iter().map(|&rank| self.members[rank as usize])
    }

    #[inline(always)]
    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

impl Fault {
    const KINDS: [MemberFailureKind; 3] =
        [MemberFailureKind::Lost, MemberFailureKind::TimedOut, MemberFailureKind::Mismatch];

    pub fn new(member: usize, kind: MemberFailureKind) -> Self {
        Self { member: member as u32, kind }
    }

    pub fn lost(member: usize) -> Self {
        Self::new(member, MemberFailureKind::Lost)
    }

    /// Never 0.
    pub fn encode(self) -> u64 {
        u64::from(self.member) << 32 | (self.kind as u64 + 1)
    }

    pub fn decode(word: u64) -> Option<Self> {
        Some(Self { member: (word >> 32) as u32, kind: *Self::KINDS.get((word as u32).checked_sub(1)? as usize)? })
    }
}

/// An id made of another and a number, the same in every process and as good as unique.
pub fn derive_id(parent: u64, number: u64) -> u64 {
    first_word(&blake3::hash([parent.to_le_bytes(), number.to_le_bytes()].as_flattened()))
}

fn first_word(hash: &blake3::Hash) -> u64 {
    let [first, ..]: [[u8; 8]; 4] = zerocopy::transmute!(*hash.as_bytes());
    u64::from_le_bytes(first)
}

/// The members of a group by host. Every member works out the same hosts, numbered by their lowest ranks.
#[derive(Debug)]
pub(crate) struct Hosts {
    /// By rank.
    pub host_of: Box<[u32]>,
    /// The lowest rank of each host.
    pub leaders: Box<[u32]>,
    /// The ranks on this member's host, rising.
    pub local: Box<[u32]>,
    /// Whether each host has a run of consecutive ranks.
    pub consecutive: bool,
}

impl Hosts {
    /// `identities` are those of the members' hosts. A member with none is a host by itself.
    pub fn new(identities: &[Option<u64>], rank: usize) -> Self {
        let mut numbers = HashMap::default();
        let mut leaders = Vec::new();
        let mut host_of = Vec::with_capacity(identities.len());
        for (member, identity) in (0..).zip(identities) {
            let next = leaders.len() as u32;
            let host = identity.map_or(next, |identity| *numbers.entry(identity).or_insert(next));
            if host == next {
                leaders.push(member);
            }
            host_of.push(host);
        }
        let local = (0..host_of.len() as u32).filter(|&member| host_of[member as usize] == host_of[rank]).collect();
        Self { consecutive: host_of.is_sorted(), host_of: host_of.into(), leaders: leaders.into(), local }
    }
}
