//! The messages at a meeting place: each rank sends rank 0 a registration, and gets back a table of all addresses.

use std::collections::BTreeMap;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cipher::Cipher;
use super::deadline::Deadline;
use super::{Position, Result};
use crate::types::Address;

pub(super) const REGISTRATION_LEN: usize = size_of::<Registration>() + Cipher::OVERHEAD;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Registration {
    rank: U64,
    size: U64,
    address: [u8; Address::LEN],
}

/// One rank's side of a meeting.
pub(super) struct Meeting {
    pub position: Position,
    pub own: Address,
    pub cipher: Cipher,
    pub deadline: Deadline,
}

impl Meeting {
    pub fn registration(&self) -> Result<Vec<u8>> {
        let registration = Registration {
            rank: U64::new(self.position.rank as u64),
            size: U64::new(self.position.size as u64),
            address: self.own.to_bytes(),
        };
        self.cipher.encrypt(registration.as_bytes())
    }

    pub fn table(&self, addresses: &[Address]) -> Result<Vec<u8>> {
        self.cipher.encrypt(&addresses.iter().flat_map(Address::to_bytes).collect::<Vec<_>>())
    }

    pub fn table_len(&self) -> usize {
        self.position.size.saturating_mul(Address::LEN).saturating_add(Cipher::OVERHEAD)
    }

    /// An address is drawn at random, so only a table that was made for this very process has its address in it.
    pub fn read_table(&self, encrypted: &[u8]) -> Option<Vec<Address>> {
        let bytes = self.cipher.decrypt(encrypted)?;
        let addresses: Vec<_> = bytes.chunks(Address::LEN).map(Address::from_bytes).collect::<Result<_, _>>().ok()?;
        (addresses.len() == self.position.size && addresses[self.position.rank] == self.own).then_some(addresses)
    }
}

/// The ranks that rank 0 has heard from.
pub(super) struct Registry<'m> {
    meeting: &'m Meeting,
    present: BTreeMap<usize, Address>,
}

impl<'m> Registry<'m> {
    pub fn new(meeting: &'m Meeting) -> Self {
        Self { meeting, present: [(0, meeting.own.clone())].into() }
    }

    /// Gives the rank that registered, or `None` if the bytes are no registration. A rank that restarts replaces its
    /// earlier entry.
    pub fn add(&mut self, encrypted: &[u8]) -> Result<Option<usize>> {
        let Some(bytes) = self.meeting.cipher.decrypt(encrypted) else { return Ok(None) };
        let Ok(Registration { rank, size, address }) = Registration::read_from_bytes(&bytes) else { return Ok(None) };
        if !(1..size.get()).contains(&rank.get()) {
            return Ok(None);
        }
        if size.get() != self.meeting.position.size as u64 {
            return Err(format!("rank {rank} has a size of {size}, and rank 0 of {}", self.meeting.position.size));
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
        (self.present.len() == self.meeting.position.size).then(|| self.present.values().cloned().collect())
    }

    /// The error at the deadline.
    pub fn timeout_error(&self) -> String {
        let absent = name_ranks((0..self.meeting.position.size).filter(|rank| !self.has(*rank)));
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
