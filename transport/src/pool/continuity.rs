//! Whether a new connection carries on from the pair's last one.

use dapl_core::engine::Adapter;

use crate::types::Error;
use crate::wire::Continuity;

/// What this side says in its introductions to one peer, and what it has heard in that peer's.
#[derive(Default)]
pub(super) struct PairKeys {
    /// Its key is 0 until the first introduction.
    ours: Continuity,
    /// From the latest introduction that was admitted, unless the channel has been reset since.
    theirs: Option<Continuity>,
}

/// How an introduction stands to what this side knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// Neither side has anything under way from earlier connections.
    Fresh,
    /// It is the peer's newest, so the peer has given up any connection that looks open from here.
    Successor,
    /// It is older than one that has been admitted, or its sender lacks the peer's key.
    Invalid,
    /// The peer has reset its channel, and this side has yet to.
    PeerHasReset,
    /// This side has reset its channel, and the peer has yet to.
    PeerIsBehind,
}

impl PairKeys {
    pub fn next(&mut self, adapter: &mut Adapter) -> Result<Continuity, Error> {
        if self.ours.key == 0 {
            self.ours.key = u128::from_le_bytes(adapter.new_secret()?.to_bytes()) as u64;
        }
        self.ours.serial = self.ours.serial.wrapping_add(1);
        Ok(self.ours)
    }

    pub fn own_key(&self) -> u64 {
        self.ours.key
    }

    pub fn is_their_key(&self, key: u64) -> bool {
        self.theirs.is_some_and(|theirs| theirs.key == key)
    }

    pub fn resets(&self) -> u16 {
        self.ours.resets
    }

    /// Whether the peer may count on what this side's channel holds.
    pub fn is_paired(&self) -> bool {
        self.theirs.is_some()
    }

    pub fn judge(&self, new: Continuity) -> Standing {
        let is_later = |new: u16, old: u16| new.wrapping_sub(old).cast_signed() > 0;
        match self.theirs {
            Some(old) if new.key != old.key || !is_later(new.serial, old.serial) => Standing::Invalid,
            _ if is_later(self.ours.resets, new.resets) => Standing::PeerIsBehind,
            None => Standing::Fresh,
            Some(_) if new.resets == self.ours.resets => Standing::Successor,
            Some(_) => Standing::PeerHasReset,
        }
    }

    pub fn admit(&mut self, theirs: Continuity) {
        self.ours.resets = theirs.resets;
        self.theirs = Some(theirs);
    }

    pub fn count_reset(&mut self) {
        if self.theirs.take().is_some() {
            self.ours.resets = self.ours.resets.wrapping_add(1);
        }
    }

    pub fn catch_up(&mut self, resets: u16) {
        self.ours.resets = resets;
    }
}

#[test]
fn only_a_newer_introduction_with_the_peers_key_succeeds_the_last() {
    let first = Continuity { key: 7, serial: u16::MAX, resets: 0 };
    let mut keys = PairKeys::default();
    assert_eq!(keys.judge(first), Standing::Fresh);
    keys.admit(first);
    let next = Continuity { serial: 0, ..first };
    assert_eq!(keys.judge(next), Standing::Successor);
    assert_eq!(keys.judge(first), Standing::Invalid);
    assert_eq!(keys.judge(Continuity { key: 8, ..next }), Standing::Invalid);
    assert_eq!(keys.judge(Continuity { key: 8, resets: 1, ..next }), Standing::Invalid);
    assert_eq!(keys.judge(Continuity { resets: 1, ..next }), Standing::PeerHasReset);
    keys.count_reset();
    assert_eq!(keys.judge(next), Standing::PeerIsBehind);
}
