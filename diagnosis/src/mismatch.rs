//! Collective calls that differ between the members of a group.

use std::collections::{BTreeMap, BTreeSet};

use crate::sentences::Namer;
use crate::words::{capitalized, count, number};
use crate::{Call, Ranks, Snapshot};

/// A collective call that differs between the members of a group.
#[derive(Debug)]
pub struct Mismatch {
    /// The smaller side.
    pub odd: Ranks,
    /// Names them and both calls. It has no full stop.
    pub sentence: String,
}

/// What one member does not know is no difference.
pub(crate) fn agree(one: &Call, other: &Call) -> bool {
    fn same<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
        one.is_none() || other.is_none() || one == other
    }
    one.name == other.name
        && same(&one.root, &other.root)
        && same(&one.operation, &other.operation)
        && same(&one.bytes, &other.bytes)
}

impl Mismatch {
    /// The earliest among the recent calls on group `id`.
    pub fn find(snapshot: &Snapshot, id: &str) -> Option<Self> {
        let members: Vec<_> = snapshot.ranks.iter().filter_map(|rank| Some((rank.rank, rank.group(id)?))).collect();
        let known = members.iter().flat_map(|(_, group)| (1..=group.calls).rev().take(group.recent.len()));
        known.collect::<BTreeSet<_>>().into_iter().find_map(|call_number| {
            let mut callers = BTreeMap::<&Call, Vec<u32>>::new();
            for (rank, group) in &members {
                if let Some(call) = group.call(call_number) {
                    callers.entry(call).or_default().push(*rank);
                }
            }
            // In a tie, the side with the lowest rank is taken to be right.
            let mut sides: Vec<_> = callers.into_iter().collect();
            sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
            let (usual, most) = sides.first()?;
            let (odd, few) = sides.iter().find(|(call, _)| !agree(usual, call))?;
            let (few, most) = (Ranks::from(few.clone()), Ranks::from(most.clone()));
            let namer = Namer(snapshot);
            let sentence = format!(
                "{} called {} where {} called {}, in collective number {} on {}",
                capitalized(&namer.full(&few)),
                contrast(odd, usual),
                namer.short(&most),
                contrast(usual, odd),
                number(call_number),
                members[0].1.name,
            );
            Some(Self { odd: few, sentence })
        })
    }
}

/// Describes `call` by what tells it from `other`.
fn contrast(call: &Call, other: &Call) -> String {
    let Call { name, root, operation, bytes } = call;
    match (root, operation, bytes) {
        _ if *name != other.name => name.clone(),
        (Some(own), ..) if *root != other.root => format!("{name} with root {own}"),
        (_, Some(own), _) if *operation != other.operation => format!("{name} with {own}"),
        (.., Some(own)) => format!("{name} on {}", count(*own as usize, "byte")),
        _ => name.clone(),
    }
}
