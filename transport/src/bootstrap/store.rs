//! The launcher's key-value store, which PMIx and PMI both offer.

use super::{Position, Result};
use crate::types::Address;

/// A store that the ranks of one job share. Any call may block for ever.
pub(super) trait KeyValueStore {
    fn position(&self) -> Position;

    /// Other ranks can read the value after the next [`fence`](Self::fence).
    fn put(&mut self, key: &str, value: &str) -> Result<()>;

    /// Waits until every rank has called it.
    fn fence(&mut self) -> Result<()>;

    /// The value that `rank` put.
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>>;

    /// Every rank must call it.
    fn finalize(self) -> Result<()>;
}

/// Gives the address of every rank.
pub(super) fn exchange(mut store: impl KeyValueStore, own: &Address) -> Result<Vec<Address>> {
    let Position { rank, size } = store.position();
    store.put(&key_of(rank), &hex::encode(own.to_bytes()))?;
    store.fence()?;
    let addresses = (0..size).map(|rank| address_of(&mut store, rank)).collect::<Result<_>>()?;
    store.finalize()?;
    Ok(addresses)
}

fn address_of(store: &mut impl KeyValueStore, rank: usize) -> Result<Address> {
    let text = store.get(rank, &key_of(rank)).map_err(|cause| format!("rank {rank} left no address: {cause}"))?;
    let bytes = hex::decode(text).map_err(|_| format!("the launcher garbled the address of rank {rank}"))?;
    Address::from_bytes(&bytes).map_err(|cause| format!("rank {rank}: {cause}"))
}

/// PMI has one namespace for the whole job, so the key holds the rank.
fn key_of(rank: usize) -> String {
    format!("hawser-{rank}")
}
