//! Sets of ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::words::number;

/// The most runs that are written out.
const SHOWN_RUNS: usize = 8;

/// A set of ranks, as rising runs of `[first, last]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ranks(Vec<[u32; 2]>);

impl Ranks {
    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|&[first, last]| first..=last)
    }

    /// The lowest.
    pub fn first(&self) -> Option<u32> {
        self.iter().next()
    }

    /// The rank, if there is just one.
    pub fn only(&self) -> Option<u32> {
        self.first().filter(|_| self.len() == 1)
    }

    /// How many ranks there are.
    pub fn len(&self) -> usize {
        count(&self.0)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `rank` is one of them.
    pub fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|&[first, last]| (first..=last).contains(&rank))
    }
}

fn count(runs: &[[u32; 2]]) -> usize {
    runs.iter().map(|&[first, last]| (first..=last).count()).sum()
}

impl From<Vec<u32>> for Ranks {
    fn from(mut ranks: Vec<u32>) -> Self {
        ranks.sort_unstable();
        let mut runs: Vec<[u32; 2]> = Vec::new();
        for rank in ranks {
            match runs.last_mut() {
                Some([_, last]) if rank - *last <= 1 => *last = rank,
                _ => runs.push([rank, rank]),
            }
        }
        Self(runs)
    }
}

impl FromIterator<u32> for Ranks {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        Vec::from_iter(ranks).into()
    }
}

/// Such as `0, 2-511`. A long list is cut.
impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(SHOWN_RUNS));
        let run = |&[first, last]: &[u32; 2]| if first == last { first.to_string() } else { format!("{first}-{last}") };
        f.write_str(&shown.iter().map(run).collect::<Vec<_>>().join(", "))?;
        if rest.is_empty() { Ok(()) } else { write!(f, " and {} more", number(count(rest) as u64)) }
    }
}
