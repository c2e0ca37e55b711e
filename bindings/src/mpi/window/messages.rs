//! The messages between the members of a window, in a tag space of its own.

use std::sync::Arc;

use hawser_transport::raw::{Buffer, Envelope, Pattern, Sink, TagSpace};
use hawser_transport::{Error, Peer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::mpi::abi::Handle;
use crate::mpi::job::{self, Access};
use crate::mpi::request::{Receives, RequestId};
use crate::mpi::status::Status;

#[derive(Clone, Copy)]
pub enum Tag {
    /// About the segment of a node.
    Segment,
    /// The sender has begun an exposure epoch.
    Posted,
    /// The sender has ended its access epoch.
    Completed,
}

pub struct Messages {
    /// By rank.
    pub peers: Arc<[Peer]>,
    space: TagSpace,
}

impl Messages {
    pub fn new(peers: Arc<[Peer]>, context: u64) -> Self {
        Self { peers, space: TagSpace::new(context) }
    }

    pub fn send(&self, rank: usize, tag: Tag, value: &(impl IntoBytes + Immutable)) -> Result<(), Error> {
        let envelope = Envelope::in_space(self.space, tag as u64);
        until_accepted(|access| {
            Buffer::with_slice(value.as_bytes(), |body| access.inject(self.peers[rank], envelope, body))
        })
    }

    /// Posts the receive of a message, for [`finish`] to wait for.
    pub fn expect(&self, access: &mut Access<'_>, rank: usize, tag: Tag, into: Buffer) -> RequestId {
        let id = access.sink().take(Handle::default(), 1, Receives::FromOne);
        let pattern = Pattern::in_space(self.space, Some(self.peers[rank]), tag as u64, 0);
        if let Err(error) = access.receive(job::get().endpoint, pattern, into, id) {
            access.sink().received(id, None, Err(error), true);
        }
        id
    }

    pub fn receive<T: FromBytes + IntoBytes>(&self, rank: usize, tag: Tag) -> Result<T, Error> {
        let mut value = T::new_zeroed();
        // SAFETY: any bytes are a `T`, and the value is left alone until the receive has ended.
        let into = unsafe { Buffer::new((&raw mut value).cast(), size_of::<T>()) };
        finish(job::get().domain.with(|access| self.expect(access, rank, tag, into)))?;
        Ok(value)
    }

    /// Drops those that have arrived, and that nothing will receive.
    pub fn discard_unmatched(&self) {
        let (job, any) = (job::get(), Pattern::in_space(self.space, None, 0, u64::MAX));
        job.domain.with(|access| {
            while let Ok(Some((_, claim))) = access.claim(job.endpoint, any)
                && access.discard(claim).is_ok()
            {}
        });
    }
}

/// Waits for a request that the program does not know of, and frees it.
pub fn finish(id: RequestId) -> Result<(), Error> {
    // SAFETY: the status is ignored.
    let result = job::get().wait(|access| unsafe { access.sink().finish_blocking(id, Status::ignore()) });
    result.map_err(|failure| failure.error)
}

/// Repeats `post` while it says to try again.
#[inline(always)]
pub fn until_accepted(mut post: impl FnMut(&mut Access<'_>) -> Result<(), Error>) -> Result<(), Error> {
    match job::get().domain.with(&mut post) {
        Err(Error::TryAgain) => try_again(&mut post),
        result => result,
    }
}

#[cold]
fn try_again(post: &mut dyn FnMut(&mut Access<'_>) -> Result<(), Error>) -> Result<(), Error> {
    job::get().wait(|access| Some(post(access)).filter(|result| !matches!(result, Err(Error::TryAgain))))
}
