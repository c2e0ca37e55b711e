//! How the ranks of a node come to share a segment. The first of them makes it.

#![deny(unsafe_code)]

use hawser_transport::Error;
use hawser_transport::raw::SharedSegment;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::messages::{Messages, Tag};
use crate::mpi::job;

/// What the first rank tells each of the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Grant {
    /// 0 if no segment could be passed.
    key: u64,
    segment_len: usize,
    /// Of the receiver's part.
    offset: usize,
}

/// A segment, and where this rank's part of it begins. The parts follow each other in the order of the ranks.
pub struct Share {
    pub segment: SharedSegment,
    pub offset: usize,
}

/// All of `ranks` call it, each with the length of its own part, in whole pages. It may fail at only some of them.
pub fn share(messages: &Messages, ranks: &[u32], own_rank: usize, len: usize) -> Result<Share, Error> {
    let first = ranks[0] as usize;
    if own_rank == first { create(messages, &ranks[1..], len) } else { attach(messages, first, len) }
}

/// It answers all the `others` whatever fails, since they wait for that.
fn create(messages: &Messages, others: &[u32], own_len: usize) -> Result<Share, Error> {
    let mut segment_len = own_len;
    let mut offsets = Vec::new();
    // These messages also open the connections over which the segment is passed.
    for &rank in others {
        offsets.push(segment_len);
        segment_len = segment_len.saturating_add(messages.receive(rank as usize, Tag::Segment).unwrap_or(0));
    }
    let created = SharedSegment::create(segment_len);
    let mut result = Ok(());
    for (&rank, offset) in others.iter().zip(offsets) {
        let peer = messages.peers[rank as usize];
        let passed = match &created {
            Ok((_, file)) => job::get().domain.with(|access| access.pass_segment(peer, file)),
            Err(_) => Ok(0),
        };
        let grant = Grant { key: *passed.as_ref().unwrap_or(&0), segment_len, offset };
        result = result.and(passed.map(drop)).and(messages.send(rank as usize, Tag::Segment, &grant));
    }
    result?;
    Ok(Share { segment: created?.0, offset: 0 })
}

fn attach(messages: &Messages, first: usize, len: usize) -> Result<Share, Error> {
    messages.send(first, Tag::Segment, &len)?;
    let Grant { key, segment_len, offset } = messages.receive(first, Tag::Segment)?;
    if key == 0 {
        return Err(Error::InvalidArgument("the first rank on this host could not share memory"));
    }
    let segment = job::get().domain.with(|access| access.attach_segment(messages.peers[first], key, segment_len))?;
    Ok(Share { segment, offset })
}
