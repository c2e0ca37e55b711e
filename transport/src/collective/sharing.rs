//! How the members on a host come by their segment, or agree to do without. The first of them makes it.

use dapl_core::engine::SharedSegment;
use rustix::thread::{CpuSet, sched_getaffinity};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::caller::{Caller, Stopped};
use super::shm::{Attachment, FLAT, Geometry, Host, Segment};
use super::stages::Team;
use super::topology::Domains;
use super::{Block, Blocks, Collective};
use crate::types::{Error, Peer};

/// A bit for each CPU on which a member may run.
type Cpus = [u64; CpuSet::MAX_CPU / 64];

/// What the first member tells each of the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    /// 0 if no segment could be passed.
    key: u64,
    crowded: u64,
}

pub(super) fn set_up(caller: &mut Caller<'_, '_>, team: Team<'_>) -> Result<Option<Attachment>, Stopped> {
    if team.size == 1 {
        return Ok(None);
    }
    let peers: Vec<_> = caller.membership.local_members().collect();

    // This also opens the connections over which the segment is passed.
    let cpus = gather(caller, team, own_cpus())?;
    let mut offers = vec![Offer { key: 0, crowded: (team.size > count_union(&cpus)).into() }; cpus.len()];
    let created = (team.me == 0).then(|| create(caller, &peers, &mut offers));
    let Offer { key, crowded } = scatter(caller, team, &offers)?;
    let geometry = Geometry::new(team.size, crowded != 0);
    let attach = || (key != 0).then(|| caller.messenger.attach_segment(peers[0], key, geometry.len()));
    let warn = |error: &Error| tracing::warn!("collectives on this host go by messages, which is slower: {error}");
    let mapping = created.or_else(attach).and_then(|mapping| mapping.inspect_err(warn).ok());

    // Only trees have a use for them.
    let domains = if team.size > FLAT { Domains::own() } else { Domains::ANYWHERE };
    // SAFETY: the mapping was made, or checked, to be so long.
    let host =
        mapping.map(|mapping| Host::new(unsafe { Segment::new(mapping.into(), geometry, team.me) }, &peers, domains));

    let is_lacking = gather(caller, team, u8::from(host.is_none()))?.contains(&1);
    let is_lacking = scatter(caller, team, &vec![u8::from(is_lacking); team.size])? != 0;
    Ok(host.filter(|_| !is_lacking).map(Attachment::new))
}

/// Makes the segment, passes it to the other `peers`, and puts the keys in their offers.
fn create(caller: &Caller<'_, '_>, peers: &[Peer], offers: &mut [Offer]) -> Result<SharedSegment, Error> {
    let (mapping, file) = SharedSegment::create(Geometry::new(peers.len(), offers[0].crowded != 0).len())?;
    for (&peer, offer) in peers.iter().zip(offers).skip(1) {
        offer.key = caller.messenger.pass_segment(peer, &file)?;
    }
    Ok(mapping)
}

/// Gives the first member everyone's value, and the others none.
fn gather<T>(caller: &mut Caller<'_, '_>, team: Team<'_>, value: T) -> Result<Vec<T>, Stopped>
where
    T: FromBytes + IntoBytes + Immutable + Clone,
{
    let mut all = vec![T::new_zeroed(); if team.me == 0 { team.size } else { 0 }];
    let blocks = blocks_of(&all);
    let (input, output) = (value.as_bytes().as_ptr().into(), all.as_mut_bytes().as_mut_ptr().into());
    let gather = Collective::Gather { root: 0, input, len: size_of::<T>(), output, blocks: Blocks::Varied(&blocks) };
    // SAFETY: the root has a block for each member, and any bytes are a `T`.
    unsafe { caller.run_by_messages(team, &gather) }?;
    Ok(all)
}

/// Gives each member its item of the first member's `all`.
fn scatter<T>(caller: &mut Caller<'_, '_>, team: Team<'_>, all: &[T]) -> Result<T, Stopped>
where
    T: FromBytes + IntoBytes + Immutable,
{
    let mut value = T::new_zeroed();
    let blocks = blocks_of(all);
    let (input, output) = (all.as_bytes().as_ptr().into(), value.as_mut_bytes().as_mut_ptr().into());
    let scatter = Collective::Scatter { root: 0, input, blocks: Blocks::Varied(&blocks), output, len: size_of::<T>() };
    // SAFETY: the blocks are those of `all`, and the output is one `T`, which any bytes are.
    unsafe { caller.run_by_messages(team, &scatter) }?;
    Ok(value)
}

/// Varied blocks go straight between the root and each member, so no other connection is made.
fn blocks_of<T>(values: &[T]) -> Vec<Block> {
    (0..values.len()).map(|index| Block { offset: (index * size_of::<T>()) as isize, len: size_of::<T>() }).collect()
}

/// All of them, if the system does not say.
fn own_cpus() -> Cpus {
    let allowed = sched_getaffinity(None);
    let is_allowed = |cpu| u64::from(allowed.as_ref().map_or(true, |allowed| allowed.is_set(cpu)));
    std::array::from_fn(|word| (0..64).fold(0, |bits, bit| bits | is_allowed(64 * word + bit) << bit))
}

/// How many CPUs are in any of the sets.
fn count_union(sets: &[Cpus]) -> usize {
    let union = |word: usize| sets.iter().fold(0, |bits, cpus| bits | cpus[word]);
    (0..CpuSet::MAX_CPU / 64).map(|word| union(word).count_ones() as usize).sum()
}
