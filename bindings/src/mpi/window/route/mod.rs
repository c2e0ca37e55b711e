//! The ways to a target's memory, and the choice between them for each piece.
//!
//! | The target | The way |
//! | --- | --- |
//! | This process, or a neighbour in an allocated window | Loads and stores |
//! | Another neighbour | Its mailbox if it answers, and otherwise cross-memory attach. Between fences, also requests |
//! | On another node, or out of this process's reach | Requests |

mod kernel;
mod request;

use std::{io, slice};

use libc::pid_t;

pub use self::kernel::cost_of_run;
use super::action::Action;
use super::epoch::Epoch;
use super::mailbox::Mailbox;
use super::node::Neighbour;
use super::operation::RequestSlot;
use super::piece::Piece;
use super::update::Update;
use super::{Local, Member, Outcome, Stop, Window, polling};
use crate::mpi::abi::Class;
use crate::mpi::datatype::Vector;
use crate::mpi::job;

/// Up to here, copying a run through shared memory twice is quicker than a system call.
pub const MAX_COPIED_TWICE: usize = 2 << 10;
/// From here on, two system calls at once are quicker than one.
const MIN_SPLIT_COPY: usize = 32 << 10;

/// The kernel reads so much of a long accumulate at a time, which stays in the cache.
const MAX_READ_AT_ONCE: usize = 64 << 10;

/// An operation that has been checked.
pub struct Operation<'a> {
    pub window: &'a Window,
    pub target: &'a Member,
    pub epoch: Epoch,
    /// Whether the bytes are known to be in the window. If not, they take a way that survives unmapped memory.
    pub is_in_window: bool,
    pub action: Action,
    pub request: RequestSlot<'a>,
}

impl Operation<'_> {
    #[inline(always)]
    pub fn carry(&mut self, piece: Piece<'_>) -> Outcome {
        let Some(local) = &self.target.local else { return self.request(piece) };
        if let Some(shift) = self.target.shift() {
            return self.update_mapped(local, shift, piece);
        }
        match local.neighbour.pid() {
            Some(pid) => self.carry_to_neighbour(local.neighbour, pid, piece),
            None => self.request(piece),
        }
    }

    fn update_mapped(&self, local: &Local, shift: usize, piece: Piece<'_>) -> Outcome {
        let Self { window, ref action, is_in_window, .. } = *self;
        if !is_in_window && !window.own_service(local).admits_vectors(piece.vectors) {
            return Err(Stop::Refused(Class::RmaRange));
        }
        action.with_output(piece, |earlier| {
            action.with_input(&[], piece, |input| {
                let _guard = local.neighbour.lock_accumulates();
                // SAFETY: the piece lies in memory that is mapped there, and the buffers are made to fit it.
                unsafe { action.update.apply(piece.vectors, shift, input, earlier) };
            });
            Ok(())
        })
    }

    #[inline(always)]
    fn has_unfinished_requests(&self) -> bool {
        self.window.ledger.unfinished(Some(self.target.rank)) > 0
    }

    #[inline(always)]
    fn carry_to_neighbour(&mut self, target: &Neighbour, pid: pid_t, piece: Piece<'_>) -> Outcome {
        let is_short = piece.len <= MAX_COPIED_TWICE || !piece.is_one_run();
        // The next fence waits for the target anyway, and requests stream.
        if self.epoch == Epoch::Fence && self.is_in_window && (is_short || self.has_unfinished_requests()) {
            return self.request(piece);
        }
        // This piece must not overtake earlier ones.
        if self.has_unfinished_requests() {
            job::get().wait(|_| (!self.has_unfinished_requests()).then_some(()));
        }
        if self.is_in_window && is_short && self.update_through_mailbox(target, piece) {
            return Ok(());
        }
        if let (Update::Reduce(..), Some(operand), false) = (self.action.update, self.action.sole_buffer(), is_short) {
            return self.reduce_long_run(target, pid, piece, operand);
        }
        let copied = if self.is_in_window && !is_short {
            self.carry_long_run(target, pid, piece)
        } else {
            self.by_kernel(target, pid, piece)
        };
        self.conclude(copied, target, piece)
    }

    /// Takes the outcome of cross-memory attach.
    fn conclude(&mut self, copied: io::Result<()>, target: &Neighbour, piece: Piece<'_>) -> Outcome {
        match copied {
            Ok(()) => Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Err(Stop::Refused(Class::RmaRange)),
            // The call has been forbidden, or the target has died, as a request will say.
            Err(_) => {
                target.set_unreachable();
                self.request(piece)
            }
        }
    }

    #[inline(always)]
    fn mailbox<'a>(&self, target: &'a Neighbour, piece: Piece<'_>) -> Option<Mailbox<'a>> {
        Mailbox::reserve(self.window.node, target, || kernel::cost(&self.action, piece))
    }

    /// False if the target has not done it.
    #[inline(always)]
    fn update_through_mailbox(&self, target: &Neighbour, piece: Piece<'_>) -> bool {
        let action = &self.action;
        let fill = |input: &mut [u8]| action.pack_input(piece, input);
        let take = |output: &[u8]| action.unpack_output(piece, output);
        self.mailbox(target, piece)
            .is_some_and(|mailbox| mailbox.update(action.update, action.fetches(), piece, fill, take))
    }

    #[inline(never)]
    fn reduce_long_run(&mut self, target: &Neighbour, pid: pid_t, piece: Piece<'_>, operand: *mut u8) -> Outcome {
        // SAFETY: the operand has the piece's bytes.
        let operand = unsafe { slice::from_raw_parts(operand.add(piece.offset), piece.len) };
        let mailbox = self.is_in_window.then(|| self.mailbox(target, piece)).flatten();
        let done =
            mailbox.map_or(0, |mailbox| mailbox.update_run(self.action.update, piece.vectors[0].address, operand));
        piece.each_part(done, MAX_READ_AT_ONCE, |part| self.conclude(self.by_kernel(target, pid, part), target, part))
    }

    #[inline(never)]
    fn carry_long_run(&self, target: &Neighbour, pid: pid_t, piece: Piece<'_>) -> io::Result<()> {
        let action = &self.action;
        match action.sole_buffer() {
            Some(buffer) if !action.is_atomic && piece.len >= MIN_SPLIT_COPY && target.is_polling() => {
                self.split_copy(target, pid, piece, buffer.wrapping_add(piece.offset))
            }
            // The kernel would need two calls.
            _ if action.fetches() && action.update != Update::Keep && self.update_through_mailbox(target, piece) => {
                Ok(())
            }
            _ => self.by_kernel(target, pid, piece),
        }
    }

    /// The target may be waiting for this rank in turn, so it is answered first.
    fn by_kernel(&self, target: &Neighbour, pid: pid_t, piece: Piece<'_>) -> io::Result<()> {
        polling::run_commands();
        kernel::carry(&self.action, target, pid, piece)
    }

    /// Has the target copy the second half of a put or a get, while this process copies the first.
    fn split_copy(&self, target: &Neighbour, pid: pid_t, piece: Piece<'_>, buffer: *mut u8) -> io::Result<()> {
        let copy = |piece: Piece<'_>| kernel::carry(&self.action, target, pid, piece);
        let Some(mailbox) = self.mailbox(target, piece) else { return copy(piece) };
        let (address, half) = (piece.vectors[0].address, piece.len / 2);
        let (first, second) = (Vector::run(address, half), Vector::run(address + half, piece.len - half));
        let mut copied = Ok(());
        let copy_first = || copied = copy(Piece { vectors: &[first], len: half, ..piece });
        // SAFETY: the buffer has the piece's bytes, and this process touches only the first half of them.
        if unsafe { mailbox.copy(!self.action.fetches(), second, buffer.add(half), copy_first) } {
            return copied;
        }
        copied.and_then(|()| copy(Piece { vectors: &[second], offset: piece.offset + half, len: second.len }))
    }
}
