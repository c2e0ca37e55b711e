//! The three ways to a target's memory, and the choice between them for each piece.
//!
//! | The target | The way |
//! | --- | --- |
//! | This process, or a neighbour in an allocated window | Loads and stores |
//! | Another neighbour | Commands or requests if it is sure to answer soon, and otherwise cross-memory attach |
//! | On another host, or out of this process's reach | Requests |

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, slice};

use hawser_transport::limits::MAX_INJECT;
use hawser_transport::raw::{Buffer, Layout, Sink, WaitPolicy};
use hawser_transport::{Error, Place};
use zerocopy::IntoBytes;

use super::attention::{MOST_LEFT_BEHIND, SoleVisit};
use super::constants::is_open_mpi;
use super::control::Control;
use super::epoch::Synchronization;
use super::mailbox::{Command, MAX_UPDATE};
use super::messages::until_accepted;
use super::operation::RequestSlot;
use super::piece::{MAX_PIECE, Piece};
use super::update::Update;
use super::{Member, Outcome, Stop, Window, cross_memory, exposure};
use crate::mpi::abi::{Class, Handle};
use crate::mpi::datatype::{Data, Vector};
use crate::mpi::job::{self, Access};
use crate::mpi::request::{Receives, RequestId};

/// A long input is copied if it cannot leave at once, so it waits while so many transfers are unfinished.
const MOST_LONG_COPIES: u32 = 64;
const LONG_COPY: usize = 1 << 10;
/// System calls for so many blocks take as long as a target's helper thread may need to answer.
const LONG_BURST: u32 = 512;
/// Other hosts than Open MPI always wait for the target, so there a request is never the slower for that.
const SHORT_BURST: u32 = 32;
/// From here on, two system calls at once are quicker than a request.
const MIN_SHARED_COPY: usize = 32 << 10;
/// The bytes that are staged on the stack.
const SHORT: usize = 64;

/// What an operation does, and with which of the program's buffers. Those that it does not use are empty.
pub struct Action {
    pub update: Update,
    pub is_atomic: bool,
    pub operand: Data,
    pub compare: Data,
    pub result: Data,
}

/// An operation that has been checked. Its buffers have every piece's bytes, and are Hawser's until it is complete.
pub struct Operation<'a> {
    pub window: &'a Window,
    pub target: &'a Member,
    pub synchronization: Synchronization,
    pub action: Action,
    pub request: RequestSlot<'a>,
}

impl Action {
    pub const NOTHING: Self = Self {
        update: Update::Keep,
        is_atomic: false,
        operand: Data::EMPTY,
        compare: Data::EMPTY,
        result: Data::EMPTY,
    };

    #[inline(always)]
    fn fetches(&self) -> bool {
        self.result.len() > 0
    }

    /// Shows `work` the `prefix`, and after it the piece's input.
    #[inline(always)]
    fn with_input<T>(&self, prefix: &[u8], piece: Piece<'_>, work: impl FnOnce(&[u8]) -> T) -> T {
        let inputs = self.update.inputs();
        if let (1, [], Some(operand)) = (inputs, prefix, self.operand.as_contiguous()) {
            // SAFETY: the operand has the piece's bytes. A result that shares them is written only after `work`.
            return work(unsafe { slice::from_raw_parts(operand.add(piece.offset), piece.len) });
        }
        staged(prefix.len() + inputs * piece.len, |bytes| {
            let (start, rest) = bytes.split_at_mut(prefix.len());
            start.copy_from_slice(prefix);
            for (data, part) in [&self.operand, &self.compare].into_iter().zip(rest.chunks_mut(piece.len)) {
                // SAFETY: the data has the piece's bytes, and the part has room for them.
                unsafe { data.pack(piece.offset, part.as_mut_ptr(), piece.len) };
            }
            work(bytes)
        })
    }

    /// Has `work` fill a copy of the piece, which then goes to the result if there is one.
    #[inline(always)]
    fn with_output<E>(
        &self,
        piece: Piece<'_>,
        len: usize,
        work: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        staged(len, |output| {
            work(output)?;
            if self.fetches() {
                // SAFETY: the result has the piece's bytes, and so many have been fetched.
                unsafe { self.result.unpack(piece.offset, output.as_ptr(), output.len()) };
            }
            Ok(())
        })
    }
}

#[inline(always)]
fn staged<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let (mut short, mut long) = ([0; SHORT], Vec::new());
    work(short.get_mut(..len).unwrap_or_else(|| {
        long = vec![0; len];
        &mut long
    }))
}

impl Member {
    /// What to add to an address of the member's to get this process's own, if it has one.
    #[inline(always)]
    pub(super) fn shift(&self) -> Option<usize> {
        self.mapped_base.map(|mapped| mapped.wrapping_sub(self.base))
    }
}

impl Operation<'_> {
    #[inline(always)]
    pub fn carry(&mut self, piece: Piece<'_>) -> Outcome {
        match (self.target.control(), self.target.shift(), self.target.pid.load(Relaxed)) {
            (Some(control), Some(shift), _) => self.update_mapped(control, shift, piece),
            (Some(control), None, pid @ 1..) => self.carry_to_neighbour(control, pid, piece),
            _ => self.request(piece),
        }
    }

    fn update_mapped(&self, control: &Control, shift: usize, piece: Piece<'_>) -> Outcome {
        let action = &self.action;
        action.with_output(piece, if action.fetches() { piece.len } else { 0 }, |earlier| {
            action.with_input(&[], piece, |input| {
                let _accumulating = control.accumulate();
                // SAFETY: the piece lies in the window, which is mapped there, and the buffers are made to fit it.
                unsafe { action.update.apply(piece.vectors, shift, input, earlier) };
            });
            Ok(())
        })
    }

    #[inline(always)]
    fn unfinished(&self) -> u32 {
        self.window.ledger.unfinished(Some(self.target.rank))
    }

    fn carry_to_neighbour(&mut self, control: &Control, pid: libc::pid_t, piece: Piece<'_>) -> Outcome {
        // Short requests stream, where each system call would take a microsecond.
        let suits_request = piece.len <= MAX_INJECT || !piece.is_one_run();
        let will_be_answered = match self.synchronization {
            Synchronization::Fence => suits_request || self.unfinished() > 0,
            Synchronization::Start => (suits_request && !self.action.fetches()) || self.unfinished() > 0,
            Synchronization::Passive => suits_request && self.is_in_long_burst(piece),
        };
        if will_be_answered {
            return self.request(piece);
        }
        if let Some(visit) = control.attention.0.visit() {
            let sole = visit.as_sole().filter(|_| piece.is_one_run() && self.unfinished() == 0);
            // A command takes a round trip, which suits an operation that is flushed at once, and not a stream of them.
            let is_alone = self.window.unflushed_blocks.load(Relaxed) <= 1;
            match (sole, self.plain_buffer()) {
                (Some(visit), _) if piece.len <= MAX_UPDATE && is_alone => {
                    if self.send_update(control, &visit, piece) {
                        return Ok(());
                    }
                }
                (Some(visit), Some(buffer)) if piece.len >= MIN_SHARED_COPY => {
                    return self.share_copy(control, &visit, pid, piece, buffer);
                }
                _ => {
                    self.request(piece)?;
                    if piece.len > MAX_PIECE || self.unfinished() >= MOST_LEFT_BEHIND {
                        self.await_requests();
                    }
                    return Ok(());
                }
            }
        }
        // This piece must not overtake earlier ones. The target has answered them, or is about to.
        if self.unfinished() > 0 {
            self.await_requests();
        }
        let copied = self.copy_across(control, pid, piece);
        self.conclude_copy(copied, piece)
    }

    /// False if the target has not done it.
    #[inline(always)]
    fn send_update(&self, control: &Control, visit: &SoleVisit<'_>, piece: Piece<'_>) -> bool {
        let action = &self.action;
        let command = action
            .with_input(&[], piece, |input| Command::update(action.update, action.fetches(), piece.vectors[0], input));
        let Some(fetched) = control.send_on(visit, command, || ()) else { return false };
        if action.fetches() {
            // SAFETY: the result has the piece's bytes, and a command's piece is no longer than its answer.
            unsafe { action.result.unpack(piece.offset, fetched.as_ptr(), piece.len) };
        }
        true
    }

    /// The buffer of a put or a get, if it is one run.
    #[inline(always)]
    fn plain_buffer(&self) -> Option<*mut u8> {
        let Action { is_atomic, operand, result, .. } = &self.action;
        if self.action.fetches() { result } else { operand }.as_contiguous().filter(|_| !is_atomic)
    }

    /// Has the target copy the second half of a put or a get, while this process copies the first.
    #[inline(never)]
    fn share_copy(
        &mut self,
        control: &Control,
        visit: &SoleVisit<'_>,
        pid: libc::pid_t,
        piece: Piece<'_>,
        buffer: *mut u8,
    ) -> Outcome {
        let (address, half) = (piece.vectors[0].address, piece.len / 2);
        let (first, second) = ([Vector::run(address, half)], [Vector::run(address + half, piece.len - half)]);
        let command = Command::copy(!self.action.fetches(), second[0], buffer.wrapping_add(piece.offset + half));
        let mut copied = Ok(());
        let copy_first = || copied = self.copy_across(control, pid, Piece { vectors: &first, len: half, ..piece });
        if control.send_on(visit, command, copy_first).is_none() {
            let second = Piece { vectors: &second, offset: piece.offset + half, len: piece.len - half };
            copied = copied.and_then(|()| self.copy_across(control, pid, second));
        }
        self.conclude_copy(copied, piece)
    }

    fn conclude_copy(&mut self, copied: io::Result<()>, piece: Piece<'_>) -> Outcome {
        match copied {
            Ok(()) => Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Err(Stop::Refused(Class::RmaRange)),
            // The call has been forbidden, or the target has died, as a request will say.
            Err(_) => {
                self.target.pid.store(0, Relaxed);
                self.request(piece)
            }
        }
    }

    /// Counts the piece's blocks. A target on a crowded host may be long in coming, and so is never relied on.
    fn is_in_long_burst(&self, piece: Piece<'_>) -> bool {
        let blocks = piece.vectors.iter().map(|vector| vector.count as u32).sum();
        let blocks = self.window.unflushed_blocks.load(Relaxed).saturating_add(blocks);
        self.window.unflushed_blocks.store(blocks, Relaxed);
        blocks > if is_open_mpi() { LONG_BURST } else { SHORT_BURST } && !self.window.is_crowded
    }

    /// It attends to no window. Two ranks that visit each other would then each wait for the other to leave.
    fn await_requests(&self) {
        let job = job::get();
        let mut hook = || job.tend();
        let mut policy = WaitPolicy::until(None).with_hook(Some(&mut hook));
        job.domain.wait_with(&mut policy, |_| (self.unfinished() == 0).then_some(()));
    }

    fn copy_across(&self, control: &Control, pid: libc::pid_t, piece: Piece<'_>) -> io::Result<()> {
        let action = &self.action;
        let accumulate = || action.is_atomic.then(|| control.accumulate());
        // SAFETY: every buffer that is given to it has the piece's length.
        let read = |to: *mut u8| unsafe { cross_memory::read(pid, piece.vectors, to) };
        // SAFETY: the piece lies in the window, and every buffer that is given to it has the piece's length.
        let write = |from: &[u8]| unsafe { cross_memory::write(pid, piece.vectors, from.as_ptr()) };
        match (action.update, action.result.as_contiguous()) {
            (Update::Keep, Some(result)) => {
                let _accumulating = accumulate();
                read(result.wrapping_add(piece.offset))
            }
            (Update::Replace, _) if !action.fetches() => action.with_input(&[], piece, |input| {
                let _accumulating = accumulate();
                write(input)
            }),
            (update, _) => action.with_output(piece, piece.len, |earlier| {
                action.with_input(&[], piece, |input| {
                    staged(piece.len, |copy| {
                        let _accumulating = accumulate();
                        read(copy.as_mut_ptr())?;
                        let whole = Vector::run(copy.as_mut_ptr().expose_provenance(), piece.len);
                        // SAFETY: the copy is this function's own, and the buffers are made to fit it.
                        unsafe { update.apply(&[whole], 0, input, earlier) };
                        if copy == earlier { Ok(()) } else { write(copy) }
                    })
                })
            }),
        }
    }

    fn request(&mut self, piece: Piece<'_>) -> Outcome {
        let Self { window, target, ref action, ref mut request, .. } = *self;
        let peer = window.messages.peers[target.rank];
        let at = Place { key: window.key, address: piece.vectors[0].address as u64 };
        let request = request.as_deref_mut();
        // SAFETY: the data is one of the operation's buffers.
        let lend = |data: &Data| unsafe { part(data, piece) };
        if !action.is_atomic && piece.is_one_run() {
            return if action.fetches() {
                window.post_transfer(target, true, request, |access, id| access.get(peer, at, lend(&action.result), id))
            } else if piece.len > MAX_INJECT {
                let put = |access: &mut Access<'_>, id| access.put(peer, at, lend(&action.operand), None, id);
                window.post_transfer(target, true, request, put)
            } else {
                let body = lend(&action.operand);
                window.post_transfer(target, false, None, |access, id| access.put_copy(peer, at, &body, None, id))
            };
        }
        let vectors = if piece.is_one_run() { &[] } else { piece.vectors };
        let selector = exposure::selector(action.update, vectors.len() as u8);
        action.with_input(vectors.as_bytes(), piece, |input| {
            window.post_transfer(target, action.fetches(), request, |access, id| {
                if input.len() >= LONG_COPY && window.ledger.unfinished(Some(target.rank)) > MOST_LONG_COPIES {
                    return Err(Error::TryAgain);
                }
                let output = if action.fetches() { lend(&action.result) } else { Buffer::empty() };
                Buffer::with_slice(input, |input| access.call_service(peer, at, selector, input, output, id))
            })
        })
    }
}

impl Window {
    /// Has `post` post a request with the context that it is given, and counts that until it ends. One that `borrows` a
    /// buffer of the program's also holds up the program's `request`.
    #[inline(always)]
    pub(super) fn post_transfer(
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
