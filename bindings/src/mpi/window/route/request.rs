//! Pieces that travel as Hawser's one-sided requests.

use std::sync::Arc;

use hawser_transport::limits::{MAX_CALL, MAX_INJECT};
use hawser_transport::raw::{Buffer, Layout, Sink};
use hawser_transport::{Error, Place};
use zerocopy::IntoBytes;

use super::Operation;
use crate::mpi::abi::Handle;
use crate::mpi::datatype::Data;
use crate::mpi::job::Access;
use crate::mpi::request::{Receives, RequestId};
use crate::mpi::window::messages::until_accepted;
use crate::mpi::window::operation::RequestSlot;
use crate::mpi::window::piece::Piece;
use crate::mpi::window::service::{self, Region};
use crate::mpi::window::{Member, Outcome, Window};

/// A long input is copied if it cannot leave at once, so it waits while so many transfers are unfinished.
const MOST_LONG_COPIES: u32 = 32;
const LONG_COPY: usize = 1 << 10;

impl Operation<'_> {
    pub(super) fn request(&mut self, piece: Piece<'_>) -> Outcome {
        if !self.action.is_atomic && piece.is_one_run() {
            return self.put_or_get(piece);
        }
        if piece.len <= MAX_CALL {
            return self.call_service(piece);
        }
        // So long a piece is one run, and fetches nothing.
        piece.each_part(0, MAX_CALL, |part| self.call_service(part))
    }

    #[inline(always)]
    fn put_or_get(&mut self, piece: Piece<'_>) -> Outcome {
        let Self { window, target, ref action, ref mut request, .. } = *self;
        let (peer, address) = (window.messages.peers[target.rank], piece.vectors[0].address);
        let at = window.place_of_run(target, address, piece.len);
        let request = request.as_deref_mut();
        // SAFETY: the data is one of the operation's buffers.
        let lend = |data: &Data| unsafe { part(data, piece) };
        if action.fetches() {
            window.post_transfer(target, true, request, |access, id| access.get(peer, at, lend(&action.result), id))
        } else if piece.len > MAX_INJECT {
            let put = |access: &mut Access<'_>, id| access.put(peer, at, lend(&action.operand), None, id);
            window.post_transfer(target, true, request, put)
        } else {
            window.put_copy(target, address, &lend(&action.operand))
        }
    }

    fn call_service(&mut self, piece: Piece<'_>) -> Outcome {
        let Self { window, target, ref action, ref mut request, .. } = *self;
        let peer = window.messages.peers[target.rank];
        let at = Place { key: Region::Checked.key(window.key), address: piece.vectors[0].address as u64 };
        let vectors = if piece.is_one_run() { &[] } else { piece.vectors };
        let selector = service::selector(action.update, vectors.len() as u8);
        action.with_input(vectors.as_bytes(), piece, |input| {
            window.post_transfer(target, action.fetches(), request.as_deref_mut(), |access, id| {
                if input.len() >= LONG_COPY && window.ledger.unfinished(Some(target.rank)) > MOST_LONG_COPIES {
                    return Err(Error::TryAgain);
                }
                // SAFETY: the result is one of the operation's buffers.
                let output = if action.fetches() { unsafe { part(&action.result, piece) } } else { Buffer::empty() };
                Buffer::with_slice(input, |input| access.call_service(peer, at, selector, input, output, id))
            })
        })
    }
}

impl Window {
    /// What a plain put or get calls these bytes.
    #[inline(always)]
    fn place_of_run(&self, target: &Member, address: usize, len: usize) -> Place {
        let is_data = target.local.is_none() && target.bounds.contain(address, len);
        let region = if is_data { Region::Data } else { Region::Checked };
        Place { key: region.key(self.key), address: address as u64 }
    }

    /// Puts a copy of up to [`MAX_INJECT`] bytes.
    #[inline(always)]
    pub(in crate::mpi::window) fn put_copy(&self, target: &Member, address: usize, body: &Buffer) -> Outcome {
        let (peer, at) = (self.messages.peers[target.rank], self.place_of_run(target, address, body.len()));
        self.post_transfer(target, false, None, |access, id| access.put_copy(peer, at, body, None, id))
    }

    /// Has `post` post a request with the context that it is given, and counts that until it ends. One that `borrows` a
    /// buffer of the program's also holds up the program's `request`.
    #[inline(always)]
    pub(in crate::mpi::window) fn post_transfer(
        &self,
        target: &Member,
        borrows: bool,
        request: RequestSlot<'_>,
        mut post: impl FnMut(&mut Access<'_>, RequestId) -> Result<(), Error>,
    ) -> Outcome {
        let mut slot = request.filter(|_| borrows);
        Ok(until_accepted(|access| {
            let requests = access.sink();
            let take = || requests.take(Handle::default(), 0, Receives::Nothing);
            let request = slot.as_deref_mut().map(|slot| *slot.get_or_insert_with(take));
            if request.is_some_and(|request| requests[request].pending == u8::MAX) {
                return Err(Error::TryAgain);
            }
            // SAFETY: the ledger is boxed with its window, which is flushed and takes the lock before it is freed.
            let id = unsafe { requests.begin_transfer(&self.ledger, target.rank, borrows, request) };
            post(access, id).inspect_err(|_| access.sink().sent(id, Ok(())))
        })?)
    }
}

/// The piece's bytes of `data`.
///
/// # Safety
///
/// It has them, and they are Hawser's for as long as the buffer is used.
#[inline(always)]
unsafe fn part(data: &Data, piece: Piece<'_>) -> Buffer {
    // SAFETY: either reaches just those bytes.
    unsafe {
        match data.as_contiguous() {
            Some(start) => Buffer::new(start.add(piece.offset), piece.len),
            None => {
                let rest = Rest { data: data.clone(), skipped: piece.offset };
                Buffer::with_layout(std::ptr::null_mut(), piece.len, Arc::new(rest))
            }
        }
    }
}

/// Packed data without its first bytes.
struct Rest {
    data: Data,
    skipped: usize,
}

// SAFETY: it copies exactly the range that it is asked for, further on in the data.
unsafe impl Layout for Rest {
    unsafe fn pack(&self, _: *const u8, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the range lies within the buffer's length, which the data has after those that are skipped.
        unsafe { self.data.pack(self.skipped + offset, to, len) }
    }

    unsafe fn unpack(&self, _: *mut u8, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the range lies within the data, which is writable if the buffer is a destination.
        unsafe { self.data.unpack(self.skipped + offset, from, len) }
    }
}
