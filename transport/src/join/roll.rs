//! What is said at a meeting place: each rank hands rank 0 a card, and gets back a table of everyone's address.

use std::collections::BTreeMap;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::seal::Seal;
use super::{Meeting, Result};
use crate::Address;

pub(super) const CARD_LEN: usize = size_of::<Card>() + Seal::OVERHEAD;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Card {
    rank: U64,
    size: U64,
    address: [u8; Address::LEN],
}

impl Meeting {
    pub fn card(&self) -> Result<Vec<u8>> {
        let (rank, size) = ((self.seat.rank as u64).into(), (self.seat.size as u64).into());
        self.seal.close(Card { rank, size, address: self.own.to_bytes() }.as_bytes())
    }

    pub fn table(&self, addresses: &[Address]) -> Result<Vec<u8>> {
        self.seal.close(&addresses.iter().flat_map(Address::to_bytes).collect::<Vec<_>>())
    }

    pub fn table_len(&self) -> usize {
        self.seat.size.saturating_mul(Address::LEN).saturating_add(Seal::OVERHEAD)
    }

    /// An address is drawn at random, so only a table that was made for this very process has its address in it.
    pub fn read_table(&self, sealed: &[u8]) -> Option<Vec<Address>> {
        let bytes = self.seal.open(sealed)?;
        let addresses: Vec<_> = bytes.chunks(Address::LEN).map(Address::from_bytes).collect::<Result<_, _>>().ok()?;
        (addresses.len() == self.seat.size && addresses[self.seat.rank] == self.own).then_some(addresses)
    }
}

/// The ranks that rank 0 has heard from.
pub(super) struct Roll<'m> {
    meeting: &'m Meeting,
    present: BTreeMap<usize, Address>,
}

impl<'m> Roll<'m> {
    pub fn new(meeting: &'m Meeting) -> Self {
        Self { meeting, present: [(0, meeting.own.clone())].into() }
    }

    /// Gives the card's rank, or `None` for what is no card. A later card replaces an earlier, as after a restart.
    pub fn enter(&mut self, sealed: &[u8]) -> Result<Option<usize>> {
        let card = self.meeting.seal.open(sealed).and_then(|bytes| Card::read_from_bytes(&bytes).ok());
        let Some(Card { rank, size, address }) = card.filter(|card| (1..card.size.get()).contains(&card.rank.get()))
        else {
            return Ok(None);
        };
        if size.get() != self.meeting.seat.size as u64 {
            return Err(format!("rank {rank} has a size of {size}, and rank 0 of {}", self.meeting.seat.size));
        }
        let address = Address::from_bytes(&address).map_err(|cause| format!("rank {rank}: {cause}"))?;
        self.present.insert(rank.get() as usize, address);
        Ok(Some(rank.get() as usize))
    }

    pub fn has(&self, rank: usize) -> bool {
        self.present.contains_key(&rank)
    }

    /// Everyone's address, once everyone has come.
    pub fn complete(&self) -> Option<Vec<Address>> {
        (self.present.len() == self.meeting.seat.size).then(|| self.present.values().cloned().collect())
    }

    /// The error at the deadline.
    pub fn absentees(&self) -> String {
        let absent = name_ranks((0..self.meeting.seat.size).filter(|rank| !self.has(*rank)));
        let deadline = self.meeting.deadline;
        format!("{absent} did not come {deadline}; each rank needs its own number, and the same place and key")
    }
}

/// Such as "ranks 1-3, 7", from ascending numbers.
pub(super) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 16;
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for rank in ranks {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == rank => *last = rank,
            _ => runs.push((rank, rank)),
        }
    }
    let show =
        |&(first, last): &(usize, usize)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    let list = runs.iter().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
    let noun = if matches!(runs[..], [(first, last)] if first == last) { "rank" } else { "ranks" };
    format!("{noun} {list}{}", if runs.len() > SHOWN { " and more" } else { "" })
}

#[test]
fn ranks_are_named_in_runs() {
    assert_eq!(name_ranks([4]), "rank 4");
    assert_eq!(name_ranks([1, 2, 3, 7]), "ranks 1-3, 7");
    assert!(name_ranks((0..100).step_by(2)).ends_with(", 30 and more"));
}
