//! Two levels: a collective as stages within each host and among one member of each.

#![deny(unsafe_code)]

use std::ptr;

use super::membership::Hosts;
use super::memory::{Scratch, Span};
use super::{Block, Blocks, Collective, Operands};

/// The members that take part in a stage, as seen by one of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Team<'a> {
    /// Their ranks in the group, or `None` if they are all of it.
    ranks: Option<&'a [u32]>,
    pub me: usize,
    pub size: usize,
    /// Whether they are this host's members.
    pub is_host: bool,
}

impl<'a> Team<'a> {
    pub fn everyone(hosts: &Hosts, rank: usize) -> Self {
        Self { ranks: None, me: rank, size: hosts.host_of.len(), is_host: hosts.leaders.len() == 1 }
    }

    pub fn host(hosts: &'a Hosts, rank: usize) -> Self {
        let me = hosts.local.partition_point(|member| (*member as usize) < rank);
        Self { ranks: Some(&hosts.local), me, size: hosts.local.len(), is_host: true }
    }

    /// A team member's rank in the group.
    pub fn rank_of(&self, member: usize) -> u32 {
        self.ranks.map_or(member as u32, |ranks| ranks[member])
    }
}

/// Calls `run` for each stage that member `rank` takes part in, in order. A stage's root is a place in its team.
pub(crate) fn each_stage<E>(
    hosts: &Hosts,
    rank: usize,
    collective: &Collective<'_>,
    scratch: &mut Vec<Scratch>,
    mut run: impl FnMut(Team<'_>, &Collective<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let everyone = Team::everyone(hosts, rank);
    let in_order = hosts.consecutive || collective.operator().is_none_or(|operator| operator.is_commutative());
    if !in_order || [1, everyone.size].contains(&hosts.leaders.len()) {
        return run(everyone, collective);
    }
    // A root leads its own host, which saves a step.
    let root = match *collective {
        Collective::Broadcast { root, .. } | Collective::Reduce { root, .. } => root,
        _ => 0,
    };
    let (here, root_host, mut ranks) =
        (hosts.host_of[rank] as usize, hosts.host_of[root] as usize, hosts.leaders.clone());
    ranks[root_host] = root as u32;
    let (host, leader) = (Team::host(hosts, rank), Team::host(hosts, ranks[here] as usize).me);
    let leaders =
        (host.me == leader).then_some(Team { ranks: Some(&ranks), me: here, size: ranks.len(), is_host: false });
    let mut stage =
        |team: Option<Team<'_>>, collective: Collective<'_>| team.map_or(Ok(()), |team| run(team, &collective));
    let broadcast_here = |span: Span| Collective::Broadcast { root: leader, buffer: span.memory, len: span.len };

    match *collective {
        Collective::Barrier => {
            [Some(host), leaders, Some(host)].into_iter().try_for_each(|team| stage(team, *collective))
        }
        Collective::Broadcast { buffer, len, .. } => {
            stage(leaders, Collective::Broadcast { root: root_host, buffer, len })?;
            stage(Some(host), broadcast_here(Span::new(buffer, len)))
        }
        Collective::Reduce { operands, .. } => {
            let output = match leaders {
                Some(_) if rank == root => operands.output,
                Some(_) => Scratch::add_to(scratch, operands.len).address(),
                None => ptr::null_mut(),
            };
            stage(Some(host), Collective::Reduce { root: leader, operands: Operands { output, ..operands } })?;
            stage(
                leaders,
                Collective::Reduce { root: root_host, operands: Operands { input: output, output, ..operands } },
            )
        }
        Collective::Allreduce(operands) => {
            stage(Some(host), Collective::Reduce { root: leader, operands })?;
            stage(leaders, Collective::Allreduce(Operands { input: operands.output, ..operands }))?;
            stage(Some(host), broadcast_here(operands.spans().1))
        }
        Collective::Allgather { input, output, blocks: blocks @ Blocks::Equal(len) } if hosts.consecutive => {
            let ends = ranks.iter().skip(1).map(|rank| *rank as usize).chain([everyone.size]);
            let block = |(&first, end): (&u32, usize)| Block {
                offset: (first as usize * len) as isize,
                len: (end - first as usize) * len,
            };
            let by_host: Vec<_> = ranks.iter().zip(ends).map(block).collect();
            let ours = output.offset(by_host[here].offset);
            stage(Some(host), Collective::Gather { root: leader, input, len, output: ours, blocks })?;
            stage(leaders, Collective::Allgather { input: ours, output, blocks: Blocks::Varied(&by_host) })?;
            stage(Some(host), broadcast_here(Span::new(output, len * everyone.size)))
        }
        _ => run(everyone, collective),
    }
}
