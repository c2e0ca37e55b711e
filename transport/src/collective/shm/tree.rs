//! The trees over the members of a large host. Member 0 is the root of each.

#![deny(unsafe_code)]

use crate::collective::topology::Domains;

/// The most members that meet at one level. A core has about so many cache misses under way at once.
const RADIX: usize = 8;

/// One member's place in a tree.
#[derive(Debug, Default)]
pub(super) struct Tree {
    pub parent: Option<usize>,
    /// The nearest come first.
    pub children: Vec<u32>,
    /// How many members it has below it, and itself.
    pub weight: usize,
}

pub(super) struct Trees {
    /// Its subtrees are runs of consecutive members, so it keeps operands in order, wherever the members run.
    pub by_rank: Tree,
    /// Only one of its edges leaves each cache, and only one each NUMA node.
    pub by_distance: Tree,
}

impl Trees {
    /// `domains` are those of the members. Members that take turns on cores gain nothing by passing news on.
    pub fn new(domains: &[Domains], me: usize, is_crowded: bool) -> Self {
        let in_order = Vec::from_iter(0..domains.len());
        let anywhere: &dyn Fn(usize, usize) -> bool = &|_, _| true;
        let by_rank = Tree::new(&in_order, me, RADIX, &[anywhere]);
        if is_crowded {
            return Self { by_rank, by_distance: Tree::new(&in_order, me, domains.len(), &[anywhere]) };
        }
        let mut nearby = in_order;
        nearby.sort_by_key(|&member| {
            let Domains { node, cache } = domains[member];
            (node != domains[0].node, node, cache != domains[0].cache, cache)
        });
        let same_cache = |a: usize, b: usize| domains[a] == domains[b];
        let same_node = |a: usize, b: usize| domains[a].node == domains[b].node;
        Self { by_rank, by_distance: Tree::new(&nearby, me, RADIX, &[&same_cache, &same_node, anywhere]) }
    }
}

/// The root of a subtree, and that subtree's weight.
#[derive(Clone, Copy)]
struct Leader {
    member: usize,
    weight: usize,
}

impl Tree {
    /// Joins neighbours in `order`: first all that the first of `levels` holds together, then those of the next.
    fn new(order: &[usize], me: usize, radix: usize, levels: &[&dyn Fn(usize, usize) -> bool]) -> Self {
        let mut tree = Self { weight: 1, ..Self::default() };
        let mut leaders: Vec<_> = order.iter().map(|&member| Leader { member, weight: 1 }).collect();
        for are_together in levels {
            loop {
                let domains = leaders.chunk_by(|a, b| are_together(a.member, b.member));
                let teams = domains.flat_map(|all| all.chunks(all.len().div_ceil(all.len().div_ceil(radix))));
                let joined: Vec<_> = teams.map(|team| tree.join(team, me)).collect();
                if joined.len() == leaders.len() {
                    break;
                }
                leaders = joined;
            }
        }
        tree
    }

    /// Puts the others of a team below its first.
    fn join(&mut self, team: &[Leader], me: usize) -> Leader {
        let leader = Leader { member: team[0].member, weight: team.iter().map(|leader| leader.weight).sum() };
        if leader.member == me {
            self.children.extend(team[1..].iter().map(|child| child.member as u32));
            self.weight = leader.weight;
        } else if team.iter().any(|child| child.member == me) {
            self.parent = Some(leader.member);
        }
        leader
    }
}
