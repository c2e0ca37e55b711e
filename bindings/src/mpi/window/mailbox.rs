//! A cache line through which an origin gives a neighbour a command, and gets the answer.
//!
//! A short operation then costs one transfer between the cores each way, which is a fraction of a system call. The
//! origin waits for the answer, so a command is never left behind. The target runs it under its accumulate lock, so by
//! taking that lock the origin can withdraw one that has not begun.
//!
//! A command names addresses that its origin has checked. The origin could write to them by cross-memory attach too.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use hawser_transport::raw::SharedSegment;
use hawser_transport::raw::cross_memory::{self, Span};

use super::node::{Neighbour, Node};
use super::piece::{MAX_PIECE, MOST_VECTORS, Piece};
use super::polling::Nanoseconds;
use super::update::Update;
use super::{OwnPage, Padded};
use crate::mpi::datatype::Vector;

/// Each rank has so many, however many neighbours it has. An origin that finds its one in use goes another way.
const MAILBOXES: usize = 4;
/// The input and the output of a command that are no longer travel in its own line.
const INLINE: usize = 32;
/// Half of a payload's input. With 16 KiB a long accumulate takes half as long again.
const MAX_STAGED: usize = 2 * MAX_PIECE;
/// Most answers come before the clock is first read.
const SPINS_PER_CLOCK_READ: u32 = 32;
/// How long an origin still waits once its target has stopped polling.
const GRACE: Duration = Duration::from_micros(1);

/// The states of a mailbox.
const POSTED: u32 = 1;
const DONE: u32 = 2;
/// Refused by the target, or withdrawn by the origin.
const NOT_DONE: u32 = 3;

/// The kinds of command. These two take their input from the mailbox, and the second leaves its output there.
const UPDATE: u8 = 0;
const UPDATE_AND_FETCH: u8 = 1;
/// The target reaches the origin's buffer by cross-memory attach.
const READ_ORIGIN: u8 = 2;
const WRITE_ORIGIN: u8 = 3;

/// Zeroed memory is one.
#[repr(C)]
pub struct Mailboxes {
    lines: [Padded<Line>; MAILBOXES],
    /// Which of them an origin has reserved. The target never reads these.
    are_reserved: OwnPage<[Padded<AtomicBool>; MAILBOXES]>,
    payloads: [UnsafeCell<Payload>; MAILBOXES],
}

// SAFETY: a command and the bytes that it names are the target's while it is posted, and otherwise the origin's.
unsafe impl Sync for Mailboxes {}

#[repr(C)]
struct Line {
    state: AtomicU32,
    command: UnsafeCell<Command>,
    /// A short input, and then the output.
    inline: UnsafeCell<[u8; INLINE]>,
}

const _: () = assert!(size_of::<Line>() <= 64);

/// Any bits are one. It is packed so that it shares a line with the state.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Command {
    kind: u8,
    update: [u8; 3],
    /// Of the bytes at the target, if they are one run.
    address: usize,
    len: u32,
    /// Its place on the node.
    origin: u16,
    /// How many the payload lists, or 0 for one run.
    vectors: u16,
    /// For a copy, an address in the origin's process. Otherwise the input's offset in the payload, or [`IN_LINE`].
    buffer: usize,
}

const IN_LINE: usize = usize::MAX;

#[repr(C, align(128))]
struct Payload {
    vectors: [Vector; MOST_VECTORS + 1],
    input: [u8; 2 * MAX_STAGED],
    output: [u8; MAX_PIECE],
}

/// One of a neighbour's mailboxes, which this thread has reserved.
pub struct Mailbox<'a> {
    node: &'a Node,
    target: &'a Neighbour,
    index: usize,
    patience: Nanoseconds,
}

impl<'a> Mailbox<'a> {
    /// For one command, which saves `cost` if the target answers. `None` if it is not worth trying.
    #[inline(always)]
    pub fn reserve(node: &'a Node, target: &'a Neighbour, cost: impl FnOnce() -> Nanoseconds) -> Option<Self> {
        let patience = target.patience(cost, node.is_crowded)?;
        let index = node.place % MAILBOXES;
        target.header.mailboxes.are_reserved.0[index].0.compare_exchange(false, true, Acquire, Relaxed).ok()?;
        Some(Self { node, target, index, patience })
    }

    #[inline(always)]
    fn line(&self) -> &Line {
        &self.target.header.mailboxes.lines[self.index].0
    }

    #[inline(always)]
    fn payload(&self) -> *mut Payload {
        self.target.header.mailboxes.payloads[self.index].get()
    }

    #[inline(always)]
    fn command(&self, kind: u8, update: Update, run: Vector, buffer: usize) -> Command {
        let (address, len, origin) = (run.address, run.len as u32, self.node.place as u16);
        Command { kind, update: update.encode(), address, len, origin, vectors: 0, buffer }
    }

    /// Has the target update a piece of up to [`MAX_PIECE`] bytes. `fill` writes the input, and `take` gets the output
    /// if the update `fetches`. False if nothing has been done.
    #[inline(always)]
    pub fn update(
        self,
        update: Update,
        fetches: bool,
        piece: Piece<'_>,
        fill: impl FnOnce(&mut [u8]),
        take: impl FnOnce(&[u8]),
    ) -> bool {
        let (inline, payload) = (self.line().inline.get(), self.payload());
        let input_len = piece.len * update.inputs();
        let is_inline = input_len.max(piece.len) <= INLINE;
        let kind = if fetches { UPDATE_AND_FETCH } else { UPDATE };
        let run = Vector::run(piece.vectors[0].address, piece.len);
        let mut command = self.command(kind, update, run, if is_inline { IN_LINE } else { 0 });
        // SAFETY: the mailbox is reserved, and no command is posted.
        unsafe {
            if !piece.is_one_run() {
                command.vectors = piece.vectors.len() as u16;
                (&mut (*payload).vectors)[..piece.vectors.len()].copy_from_slice(piece.vectors);
            }
            let input: &mut [u8] = if is_inline { &mut *inline } else { &mut (*payload).input };
            fill(&mut input[..input_len]);
        }
        let is_done = self.send(command, || ());
        if is_done && fetches {
            // SAFETY: the target has finished with the command.
            let output: &[u8] = unsafe { if is_inline { &*inline } else { &(*payload).output } };
            take(&output[..piece.len]);
        }
        is_done
    }

    /// Has the target update a long run from `operand`. Each part is copied to the payload while the target works on
    /// the one before. Gives how many bytes have been done.
    pub fn update_run(self, update: Update, address: usize, operand: &[u8]) -> usize {
        let offset_in_payload = |start: usize| start % (2 * MAX_STAGED);
        let len_from = |start: usize| MAX_STAGED.min(operand.len() - start);
        // SAFETY: the part lies in the operand, and has a half of the input that no posted command names.
        let stage = |start: usize| unsafe {
            if start < operand.len() {
                let to = (&raw mut (*self.payload()).input).cast::<u8>().add(offset_in_payload(start));
                SharedSegment::copy(operand.as_ptr().add(start), to, len_from(start));
            }
        };
        stage(0);
        for start in (0..operand.len()).step_by(MAX_STAGED) {
            let run = Vector::run(address + start, len_from(start));
            if !self.send(self.command(UPDATE, update, run, offset_in_payload(start)), || stage(start + MAX_STAGED)) {
                return start;
            }
        }
        operand.len()
    }

    /// Has the target make a put or a get between `run` and `buffer` by cross-memory attach, while this thread does
    /// `meanwhile`. False if that is still to be done.
    ///
    /// # Safety
    ///
    /// The buffer is as long as the run, and is the target's to read or write until this returns.
    pub unsafe fn copy(self, is_put: bool, run: Vector, buffer: *mut u8, meanwhile: impl FnOnce()) -> bool {
        let kind = if is_put { READ_ORIGIN } else { WRITE_ORIGIN };
        self.send(self.command(kind, Update::Keep, run, buffer.expose_provenance()), meanwhile)
    }

    #[inline(always)]
    fn send(&self, command: Command, meanwhile: impl FnOnce()) -> bool {
        let line = self.line();
        // SAFETY: the mailbox is reserved, and each origin stays until its own command has ended.
        unsafe { line.command.get().write(command) };
        line.state.store(POSTED, Release);
        meanwhile();
        let is_done = self.spin().unwrap_or_else(|| self.wait_or_withdraw()) == DONE;
        if is_done {
            self.target.note_answer();
        } else {
            self.target.note_timeout(self.patience);
        }
        is_done
    }

    /// Gives the state, if the command ends soon. The target may be waiting for a command of its own meanwhile.
    #[inline(always)]
    fn spin(&self) -> Option<u32> {
        for _ in 0..SPINS_PER_CLOCK_READ {
            self.node.run_commands();
            spin_loop();
            let state = self.line().state.load(Acquire);
            if state != POSTED {
                return Some(state);
            }
        }
        None
    }

    #[inline(never)]
    fn wait_or_withdraw(&self) -> u32 {
        let start = Instant::now();
        let mut patience = Duration::from_nanos(self.patience.into());
        let was_polling = self.target.is_polling();
        while start.elapsed() < patience {
            if let Some(state) = self.spin() {
                return state;
            }
            if self.node.is_crowded {
                thread::yield_now();
            } else if was_polling && !self.target.is_polling() {
                patience = GRACE;
            }
        }
        let _guard = self.target.lock_accumulates();
        self.line().state.compare_exchange(POSTED, NOT_DONE, Acquire, Acquire).err().unwrap_or(NOT_DONE)
    }
}

impl Drop for Mailbox<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.target.header.mailboxes.are_reserved.0[self.index].0.store(false, Release);
    }
}

impl Node {
    #[inline(always)]
    pub fn has_command(&self) -> bool {
        self.own().header.mailboxes.lines.iter().any(|line| line.0.state.load(Relaxed) == POSTED)
    }

    /// Runs the commands that are posted to this rank. True if there were any.
    #[inline(always)]
    pub fn run_commands(&self) -> bool {
        let mut has_run = false;
        for (index, line) in self.own().header.mailboxes.lines.iter().enumerate() {
            if line.0.state.load(Relaxed) == POSTED {
                self.run_command(index);
                has_run = true;
            }
        }
        has_run
    }

    #[inline(never)]
    fn run_command(&self, index: usize) {
        let own = self.own();
        let (line, payload) = (&own.header.mailboxes.lines[index].0, own.header.mailboxes.payloads[index].get());
        let _guard = own.lock_accumulates();
        if line.state.load(Acquire) == POSTED {
            // SAFETY: the command is posted, and cannot be withdrawn while the lock is held.
            let is_done = unsafe { self.execute(line, payload) }.is_some();
            line.state.store(if is_done { DONE } else { NOT_DONE }, Release);
        }
    }

    /// `None` if the origin is to do it all itself.
    ///
    /// # Safety
    ///
    /// The line has a command that stays posted, and `payload` is that of its mailbox.
    #[inline(always)]
    unsafe fn execute(&self, line: &Line, payload: *mut Payload) -> Option<()> {
        // SAFETY: a posted command is the target's.
        let Command { kind, update, address, len, origin, vectors, buffer } = unsafe { line.command.get().read() };
        let (update, len, origin) = (Update::decode(update)?, len as usize, self.neighbours.get(usize::from(origin))?);
        origin.note_activity();
        if matches!(kind, READ_ORIGIN | WRITE_ORIGIN) {
            let copy = if kind == READ_ORIGIN { cross_memory::read } else { cross_memory::write };
            let in_window = Span::local(ptr::with_exposed_provenance(address), len);
            // SAFETY: the run lies in a window, and the origin lends its buffer until the command has ended.
            return unsafe { copy(origin.pid()?, &mut [Span::remote(buffer, len)], &mut [in_window]) }.ok();
        }
        let (input_len, output_len) = (len * update.inputs(), if kind == UPDATE_AND_FETCH { len } else { 0 });
        let run = [Vector::run(address, len)];
        // SAFETY: the vectors lie in a window and have `len` bytes. The buffers are cut to that, within the mailbox.
        unsafe {
            let vectors = if vectors == 0 { &run } else { (*payload).vectors.get(..usize::from(vectors))? };
            if buffer == IN_LINE {
                let mut output = [0; INLINE];
                update.apply(vectors, 0, (*line.inline.get()).get(..input_len)?, output.get_mut(..output_len)?);
                // The origin is reading this line, so it is written last, and all at once.
                SharedSegment::copy(output.as_ptr(), line.inline.get().cast(), output_len);
            } else {
                (buffer.checked_add(input_len)? <= 2 * MAX_STAGED).then_some(())?;
                let input = slice::from_raw_parts((&raw const (*payload).input).cast::<u8>().add(buffer), input_len);
                update.apply(vectors, 0, input, (*payload).output.get_mut(..output_len)?);
            }
        }
        Some(())
    }
}
