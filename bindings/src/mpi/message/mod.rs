//! Point-to-point messages.
//!
//! A communicator's context is Hawser's tag space, and the sender's rank travels beside the tag. A call on a
//! communicator that is not adopted goes to the host, and so does one with an invalid argument, for the host to refuse.

mod buffered;
mod exchange;
mod persistent;
mod probe;
mod receive;
mod send;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use hawser_transport::Peer;
use hawser_transport::raw::{Buffer, Envelope, Pattern, TagSpace};

pub use self::persistent::Persistent;
use super::abi::{self, Handle, RawHandle};
use super::communicator::{self, Communicator};
use super::entry::Entry;
use super::host::Counted;
use super::request::Receives;
use super::status::Origin;
use super::{datatype, job};

pub fn entries() -> Vec<Entry> {
    [
        send::entries(),
        receive::entries(),
        exchange::entries(),
        probe::entries(),
        persistent::entries(),
        buffered::entries(),
    ]
    .concat()
}

/// The arguments that describe a message to send or to receive.
#[derive(Clone, Copy)]
struct Message {
    address: *mut c_void,
    count: i64,
    datatype: Handle,
    rank: c_int,
    tag: c_int,
    comm: Handle,
}

/// Where a message goes. `MPI_PROC_NULL` has none.
#[derive(Clone, Copy)]
struct Destination {
    peer: Peer,
    envelope: Envelope,
}

/// Which messages a receive or a probe takes. `MPI_PROC_NULL` has none.
#[derive(Clone, Copy)]
struct Source {
    pattern: Pattern,
    receives: Receives,
}

impl Destination {
    /// `None` unless the rank is a member's and the tag is valid.
    #[inline(always)]
    fn member(comm: &Communicator, rank: c_int, tag: c_int) -> Option<Self> {
        let peer = *comm.members.get(rank.cast_unsigned() as usize)?;
        let envelope = Envelope::in_space(TagSpace::new(comm.context), Origin::new(comm.rank as c_int, tag).0);
        is_valid_tag(tag).then_some(Self { peer, envelope })
    }
}

impl Source {
    /// `None` unless the rank and the tag are valid or wildcards, and the rank is not `MPI_PROC_NULL`.
    #[inline(always)]
    fn member(comm: &Communicator, rank: c_int, tag: c_int) -> Option<Self> {
        let (peer, receives, mut ignored) = match comm.members.get(rank.cast_unsigned() as usize) {
            Some(&peer) => (Some(peer), Receives::FromOne, 0),
            None if rank == abi::get().any_source => (None, Receives::FromAny, Origin::RANK_BITS),
            None => return None,
        };
        if !is_valid_tag(tag) {
            ignored |= (tag == abi::get().any_tag).then_some(Origin::TAG_BITS)?;
        }
        let pattern =
            Pattern::in_space(TagSpace::new(comm.context), peer, Origin::new(rank, tag).0 & !ignored, ignored);
        Some(Self { pattern, receives })
    }

    /// `None` if the call is the host's.
    ///
    /// # Safety
    ///
    /// The thread is in a call on `comm`.
    #[inline(always)]
    unsafe fn find(comm: Handle, rank: c_int, tag: c_int) -> Option<Option<Self>> {
        // SAFETY: a communicator is not freed during a call on it.
        let comm = unsafe { communicator::find(comm) }?;
        let is_nowhere = || rank == abi::get().proc_null && (is_valid_tag(tag) || tag == abi::get().any_tag);
        Self::member(comm, rank, tag).map(Some).or_else(|| is_nowhere().then_some(None))
    }
}

/// A message with gaps, of up to so many bytes, takes the short path through a packed copy.
const LONGEST_STAGED: usize = 1 << 10;

/// Lends `work` room for `len` plain bytes, which it may not keep. False if they are too many.
#[inline(always)]
fn with_staging(len: usize, work: impl FnOnce(&mut Buffer) -> bool) -> bool {
    let mut room = MaybeUninit::<[u8; LONGEST_STAGED]>::uninit();
    // SAFETY: the room has so many bytes, and `work` only borrows the buffer.
    len <= LONGEST_STAGED && work(&mut unsafe { Buffer::new(room.as_mut_ptr().cast(), len) })
}

#[inline(always)]
fn is_valid_tag(tag: c_int) -> bool {
    tag.cast_unsigned() <= job::get().highest_tag
}

impl Message {
    /// # Safety
    ///
    /// They are the arguments of the call that the thread is in. So the memory is Hawser's to read, or for a receive
    /// to write, until the operation is complete.
    #[inline(always)]
    unsafe fn new(
        address: *mut c_void,
        count: impl Into<i64>,
        datatype: RawHandle,
        rank: c_int,
        tag: c_int,
        comm: RawHandle,
    ) -> Self {
        Self { address, count: count.into(), datatype: datatype.get(), rank, tag, comm: comm.get() }
    }

    /// The communicator and the bytes, where finding them takes a few instructions.
    #[inline(always)]
    fn plain(&self) -> Option<(&Communicator, Buffer)> {
        // SAFETY: a communicator is not freed during a call on it.
        let comm = unsafe { communicator::find_cached(self.comm) }?;
        let len = datatype::plain_len(self.datatype, self.count)?;
        // SAFETY: `new` was promised this memory.
        (!self.address.is_null() || len == 0).then(|| (comm, unsafe { Buffer::new(self.address.cast(), len) }))
    }

    /// `None` if the count or the datatype is invalid.
    fn buffer(&self) -> Option<Buffer> {
        // SAFETY: `new` was promised this memory.
        unsafe { datatype::buffer(self.address, self.count, self.datatype) }
    }

    /// `None` if the call is the host's.
    fn destination(&self) -> Option<Option<Destination>> {
        // SAFETY: a communicator is not freed during a call on it.
        let comm = unsafe { communicator::find(self.comm) }?;
        let is_nowhere = || self.rank == abi::get().proc_null && is_valid_tag(self.tag);
        Destination::member(comm, self.rank, self.tag).map(Some).or_else(|| is_nowhere().then_some(None))
    }

    /// `None` if the call is the host's.
    fn source(&self) -> Option<Option<Source>> {
        // SAFETY: `new` was promised that the thread is in a call on it.
        unsafe { Source::find(self.comm, self.rank, self.tag) }
    }

    /// Makes the call at the host. A blocking send has no `output`, and ignores it.
    ///
    /// # Safety
    ///
    /// `call` takes these arguments, and `output` is the program's last.
    #[cold]
    unsafe fn forward(&self, call: &Counted, output: *mut c_void) -> c_int {
        type Signature =
            unsafe extern "C-unwind" fn(*mut c_void, i64, Handle, c_int, c_int, Handle, *mut c_void) -> c_int;
        let Self { address, count, datatype, rank, tag, comm } = *self;
        // SAFETY: the caller vouches for the signature, and the arguments are the program's own.
        unsafe {
            let function = std::mem::transmute::<*const (), Signature>(call.address(&[count]));
            function(address, count, datatype, rank, tag, comm, output)
        }
    }

    /// As [`forward`](Self::forward), for a call that may block.
    ///
    /// # Safety
    ///
    /// `call` takes these arguments, and `output` is the program's last.
    #[cold]
    unsafe fn forward_blocking(&self, call: &Counted, output: *mut c_void) -> c_int {
        let _in_host = job::get().enter_host();
        // SAFETY: the caller vouches for the call and its output.
        unsafe { self.forward(call, output) }
    }
}

/// Defines an entry, generic over the type of its count, whose arguments are a [`Message`] and perhaps one more.
macro_rules! entry {
    ($(#[$attribute:meta])* fn $name:ident $(<const $mode:ident: u8>)? ($message:ident $(, $output:ident: $type:ty)?) $body:block) => {
        $(#[$attribute])*
        unsafe extern "C-unwind" fn $name<C: Into<i64> $(, const $mode: u8)?>(
            address: *mut std::ffi::c_void,
            count: C,
            datatype: $crate::mpi::abi::RawHandle,
            rank: std::ffi::c_int,
            tag: std::ffi::c_int,
            comm: $crate::mpi::abi::RawHandle,
            $($output: $type)?
        ) -> std::ffi::c_int {
            // SAFETY: the standard leaves the buffer to MPI until this call's operation is complete.
            let $message = unsafe { $crate::mpi::message::Message::new(address, count, datatype, rank, tag, comm) };
            $body
        }
    };
}
use entry;
