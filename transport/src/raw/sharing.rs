//! How the members on a host come by their segment, or agree to do without.

use dapl_core::engine::SharedSegment;
use rustix::thread::{CpuSet, sched_getaffinity};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::blocking::Caller;
use super::{Block, Blocks, Collective, Sink};
use crate::collective::shared::{Board, Geometry};
use crate::collective::stages::Team;
use crate::types::Error;

/// A bit for each CPU on which a member may run.
type Cpus = [u64; CpuSet::MAX_CPU / 64];

/// What the leader tells a member.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Invitation {
    /// 0 if no segment could be passed.
    key: u64,
    crowded: u64,
}

impl<S: Sink> Caller<'_, '_, S> {
    pub(super) fn set_up_segment(&mut self, team: Team<'_>) -> Result<Option<Board>, Error> {
        if team.size == 1 {
            return Ok(None);
        }
        let peer = |member| self.roster.members[team.rank_of(member) as usize];
        let (leader, mates): (_, Vec<_>) = (peer(0), (1..team.size).map(peer).collect());

        // This also opens the connections over which the segment is passed.
        let all_cpus = self.tell_leader(team, own_cpus())?;
        let (mut invitations, mut created) = (Vec::new(), None);
        if team.me == 0 {
            let cpus_in =
                |word: usize| all_cpus.iter().fold(0u64, |union, cpus: &Cpus| union | cpus[word]).count_ones() as usize;
            let crowded = team.size > (0..size_of::<Cpus>() / 8).map(cpus_in).sum();
            invitations.resize(team.size, Invitation { key: 0, crowded: crowded.into() });
            created =
                Some(SharedSegment::create(Geometry::new(team.size, crowded).len()).map_err(Error::from).and_then(
                    |(segment, file)| {
                        for (&mate, invitation) in mates.iter().zip(&mut invitations[1..]) {
                            invitation.key = self.domain.with(|access| {
                                access.post(|worker, adapter| worker.pass_segment(adapter, mate, &file))
                            })?;
                        }
                        Ok(segment)
                    },
                ));
        }
        let Invitation { key, crowded } = self.hear_leader(team, &invitations)?;
        let geometry = Geometry::new(team.size, crowded != 0);
        let segment = created.or_else(|| {
            (key != 0).then(|| {
                self.domain.with(|access| {
                    access.post(|worker, adapter| worker.attach_segment(adapter, leader, key, geometry.len()))
                })
            })
        });
        let segment = segment.and_then(|segment| {
            segment
                .inspect_err(|error| {
                    tracing::warn!("a group's collectives on this host go by messages, which is slower: {error}")
                })
                .ok()
        });

        let lacking = self.tell_leader(team, u8::from(segment.is_none()))?.contains(&1);
        let lacking = self.hear_leader(team, &vec![u8::from(lacking); team.size])? != 0;
        // SAFETY: it was made or checked to be so long, and the team has this member.
        Ok(segment.filter(|_| !lacking).map(|segment| unsafe { Board::new(segment, geometry, team.me) }))
    }

    /// Gives the leader everyone's value, and the others none.
    fn tell_leader<T: FromBytes + IntoBytes + Immutable + Clone>(
        &mut self,
        team: Team<'_>,
        value: T,
    ) -> Result<Vec<T>, Error> {
        let mut all = vec![T::new_zeroed(); if team.me == 0 { team.size } else { 0 }];
        let (input, output, blocks) = (value.as_bytes().as_ptr(), all.as_mut_ptr().cast(), blocks_of(&all));
        self.exchange(
            team,
            &Collective::Gather { root: 0, input, len: size_of::<T>(), output, blocks: Blocks::Varied(&blocks) },
        )?;
        Ok(all)
    }

    /// Gives each member its value of the leader's.
    fn hear_leader<T: FromBytes + IntoBytes + Immutable>(&mut self, team: Team<'_>, all: &[T]) -> Result<T, Error> {
        let mut value = T::new_zeroed();
        let (input, output, blocks) = (all.as_ptr().cast(), value.as_mut_bytes().as_mut_ptr(), blocks_of(all));
        self.exchange(
            team,
            &Collective::Scatter { root: 0, input, blocks: Blocks::Varied(&blocks), output, len: size_of::<T>() },
        )?;
        Ok(value)
    }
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
