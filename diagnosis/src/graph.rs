//! Who waits for whom.
//!
//! The ranks in one collective all wait for the same set. So sets are nodes of the graph too, and it stays as small as
//! the job.

use std::collections::BTreeMap;

use crate::mismatch::agree;
use crate::{Rank, Ranks, Snapshot, State, Wait};

/// What one call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    /// The set with this index.
    Set(usize),
    /// It cannot be told, so any rank might end the wait.
    Anyone,
    /// Nobody: every member has come, and the call is under way.
    Nobody,
}

pub(crate) struct Graph<'a> {
    snapshot: &'a Snapshot,
    sets: Vec<Ranks>,
    /// By rank, for each of its waits.
    awaited: Vec<Vec<Awaited>>,
    /// By rank: it waits or has finalized, and so does every rank that it waits for, directly or not.
    is_stuck: Vec<bool>,
}

impl<'a> Graph<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut graph = Self { snapshot, sets: Vec::new(), awaited: Vec::new(), is_stuck: Vec::new() };
        let mut collectives = BTreeMap::new();
        for rank in &snapshot.ranks {
            let awaited = rank.waits.iter().map(|wait| match (&wait.group, wait.number) {
                (Some(id), Some(number)) => {
                    let call = rank.group(id).and_then(|group| group.call(number));
                    *collectives.entry((id, number, call)).or_insert_with(|| graph.latecomers(rank, id, number))
                }
                _ => graph.peers_of(wait),
            });
            let awaited = awaited.collect();
            graph.awaited.push(awaited);
        }
        graph.find_stuck();
        graph
    }

    fn add_set(&mut self, ranks: Vec<u32>) -> Awaited {
        self.sets.push(ranks.into_iter().filter(|&rank| self.snapshot.get(rank).is_some()).collect());
        Awaited::Set(self.sets.len() - 1)
    }

    fn peers_of(&mut self, wait: &Wait) -> Awaited {
        let of_messages = wait.receives.iter().chain(&wait.sends).map(|message| message.peer);
        let peers: Option<Vec<_>> = of_messages.chain(wait.peer.map(Some)).collect();
        peers.filter(|peers| !peers.is_empty()).map_or(Awaited::Anyone, |peers| self.add_set(peers))
    }

    /// The members that have not made the call which `waiter` is in.
    fn latecomers(&mut self, waiter: &Rank, id: &str, number: u64) -> Awaited {
        let Some((group, call)) = waiter.group(id).and_then(|group| Some((group, group.call(number)?))) else {
            return Awaited::Anyone;
        };
        let mut late = Vec::new();
        let mut is_in_doubt = false;
        for member in group.members.iter().map_while(|member| self.snapshot.get(member)) {
            match member.group(id).filter(|theirs| theirs.calls >= number).map(|theirs| theirs.call(number)) {
                Some(Some(theirs)) if agree(call, theirs) => {}
                // It is so far ahead that it has forgotten.
                Some(None) => is_in_doubt = true,
                _ => late.push(member.rank),
            }
        }
        match (late.is_empty(), is_in_doubt) {
            (false, _) => self.add_set(late),
            (true, true) => Awaited::Anyone,
            (true, false) => Awaited::Nobody,
        }
    }

    /// Whether a rank may do something without another's help, as far as anyone knows.
    fn may_move(&self, rank: &Rank) -> bool {
        let is_under_way = rank.is_transferring
            || !rank.cut_off_peers.is_empty()
            || self.awaited_by(rank.rank).contains(&Awaited::Nobody);
        match rank.state {
            // A wait that began while the ranks were being asked may have been ended by one that answered earlier.
            State::Waiting => is_under_way || rank.waits.iter().any(|wait| wait.seconds < self.snapshot.seconds),
            State::Polling => is_under_way,
            State::Finalized => !rank.cut_off_peers.is_empty(),
            _ => true,
        }
    }

    /// Spreads hope from the ranks that may move to those that wait for them.
    fn find_stuck(&mut self) {
        let size = self.snapshot.ranks.len();
        let mut sets_of = vec![Vec::new(); size];
        for (index, set) in self.sets.iter().enumerate() {
            set.iter().for_each(|rank| sets_of[rank as usize].push(index));
        }
        let mut waiters = vec![Vec::new(); self.sets.len()];
        let mut waiting_for_anyone = Vec::new();
        for (rank, awaited) in self.awaited.iter().enumerate() {
            for awaited in awaited {
                match *awaited {
                    Awaited::Set(set) => waiters[set].push(rank),
                    Awaited::Anyone => waiting_for_anyone.push(rank),
                    Awaited::Nobody => {}
                }
            }
        }
        let mut hopeful: Vec<_> = (0..size).filter(|&rank| self.may_move(&self.snapshot.ranks[rank])).collect();
        if !hopeful.is_empty() {
            hopeful.append(&mut waiting_for_anyone);
        }
        self.is_stuck = vec![true; size];
        while let Some(rank) = hopeful.pop() {
            if std::mem::take(&mut self.is_stuck[rank]) {
                sets_of[rank].iter().for_each(|&set| hopeful.append(&mut waiters[set]));
            }
        }
    }

    pub fn is_stuck(&self, rank: u32) -> bool {
        self.is_stuck.get(rank as usize) == Some(&true)
    }

    /// One for each of the rank's waits.
    pub fn awaited_by(&self, rank: u32) -> &[Awaited] {
        self.awaited.get(rank as usize).map_or(&[], Vec::as_slice)
    }

    pub fn ranks(&self, awaited: Awaited) -> Option<&Ranks> {
        if let Awaited::Set(set) = awaited { Some(&self.sets[set]) } else { None }
    }

    /// The ranks that some other is known to wait for.
    pub fn all_awaited(&self) -> Ranks {
        self.sets.iter().flat_map(Ranks::iter).collect()
    }

    /// Stuck ranks of which each waits for the next, and the last for the first, which is the lowest.
    pub fn cycle(&self) -> Option<Vec<u32>> {
        let waits_for_ever = |rank: &u32| self.is_stuck(*rank) && !self.awaited_by(*rank).is_empty();
        let next = |rank| {
            let sets = self.awaited_by(rank).iter().filter_map(|&awaited| self.ranks(awaited));
            sets.flat_map(Ranks::iter).find(waits_for_ever)
        };
        let mut is_visited = vec![false; self.awaited.len()];
        for start in (0..self.awaited.len() as u32).filter(waits_for_ever) {
            let mut path = Vec::new();
            let mut at = Some(start);
            while let Some(rank) = at.filter(|&rank| !is_visited[rank as usize]) {
                is_visited[rank as usize] = true;
                path.push(rank);
                at = next(rank);
            }
            if let Some(first) = path.iter().position(|&rank| Some(rank) == at) {
                let mut cycle = path.split_off(first);
                let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
                cycle.rotate_left(lowest);
                return Some(cycle);
            }
        }
        None
    }
}
