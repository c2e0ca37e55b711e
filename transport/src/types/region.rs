//! The words of one-sided operations: regions, places in them, and refusals.

use std::fmt;

use dapl_core::Rights;

use super::Peer;

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Names the region.
    pub key: u64,
    /// As the region's [`Addressing`] says.
    pub address: u64,
}

impl Place {
    /// The place `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.saturating_add(bytes as u64), ..self }
    }
}

/// How peers name the bytes of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    /// The first is 0.
    #[default]
    Offset,
    /// By their addresses in the process that owns them.
    Virtual,
}

/// Which of its peers' operations a region's owner must learn of. Those always need its processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counted {
    /// Gets.
    pub reads: bool,
    /// Puts.
    pub writes: bool,
}

/// How a region is offered to peers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RegionOptions {
    /// What they may do. An atomic needs the right to write if it may change anything, and to read if it fetches.
    pub rights: Rights,
    /// With none, one is made that no earlier region had.
    pub key: Option<u64>,
    /// How they name its bytes.
    pub addressing: Addressing,
    /// By default, everything. See [`uncounted`](Self::uncounted).
    pub counted: Counted,
}

impl RegionOptions {
    /// A region with a key made for it, addressed by offset.
    pub fn new(rights: Rights) -> Self {
        Self { rights, key: None, addressing: Addressing::Offset, counted: Counted { reads: true, writes: true } }
    }

    /// Gives the region this key, so that peers can know it without being told.
    #[must_use]
    pub fn with_key(self, key: u64) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Has peers name the region's bytes this way.
    #[must_use]
    pub fn with_addressing(self, addressing: Addressing) -> Self {
        Self { addressing, ..self }
    }

    /// Lets RDMA cards do the region's puts and gets by themselves, so that its owner does not learn of them.
    ///
    /// The region may then be pinned, so the same pages must stay mapped there until it is closed. Atomics, and puts
    /// with immediate data, are still seen.
    #[must_use]
    pub fn uncounted(self) -> Self {
        Self { counted: Counted { reads: false, writes: false }, ..self }
    }
}

impl Default for RegionOptions {
    /// Peers may read and write.
    fn default() -> Self {
        Self::new(Rights { read: true, write: true })
    }
}

/// The one-sided operations that a region's owner defines, beyond puts, gets and atomics.
///
/// It is called under the domain's lock, by whichever thread holds that.
pub trait Service: Send + Sync {
    /// Carries out a peer's call, and fills `output`. It must check every argument, as nothing else has.
    fn serve(&self, address: u64, selector: u32, input: &[u8], output: &mut [u8]) -> Result<(), RefusalKind>;

    /// Whether a put, a get or an atomic may touch these bytes, which lie in the region. If that spans the address
    /// space, it must refuse what is not mapped.
    fn admits(&self, _address: u64, _len: usize) -> bool {
        true
    }
}

/// A one-sided operation that its target turned down. Nothing changed there, and the connection carries on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// The target.
    pub peer: Peer,
    /// Why.
    pub kind: RefusalKind,
    pub(crate) name: String,
    pub(crate) at: Place,
    pub(crate) len: usize,
}

/// Why a target turns a one-sided operation down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RefusalKind {
    /// No region has the key, or it has been closed.
    UnknownKey,
    /// Some of the bytes lie outside the region.
    OutOfBounds,
    /// The region's rights do not allow it.
    NoRight,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, at: Place { key, address }, len, .. } = self;
        write!(f, "{name} refused access to {len} bytes at {address:#x} under key {key:#x}: ")?;
        f.write_str(match self.kind {
            RefusalKind::UnknownKey => "it has no open region with that key",
            RefusalKind::OutOfBounds => "they are not all in the region; check its length and its addressing",
            RefusalKind::NoRight => "the region was registered without the right to that",
        })
    }
}

impl std::error::Error for Refusal {}
