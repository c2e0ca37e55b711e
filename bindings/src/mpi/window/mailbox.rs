//! One cache line through which a visitor gives an attending member a command, and gets the answer.
//!
//! A short operation then costs one transfer between the cores each way, and of a long one each core copies half. The
//! member runs a command under its accumulate lock, so by taking that a visitor can withdraw one that has not begun.

use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::attention::SoleVisit;
use super::control::Control;
use super::cross_memory;
use super::exposure::Exposure;
use super::update::Update;
use crate::mpi::datatype::Vector;

/// The most bytes that a command updates in place.
pub const MAX_UPDATE: usize = 16;
/// Some microseconds, which is longer than an attending member looks away.
const PATIENCE: u32 = 512;

const POSTED: u32 = 1;
const DONE: u32 = 2;
/// Refused by the member, or withdrawn by the visitor.
const UNDONE: u32 = 3;

const UPDATE: u8 = 0;
const UPDATE_AND_FETCH: u8 = 1;
const COPY_IN: u8 = 2;
const COPY_OUT: u8 = 3;

#[repr(C)]
pub struct Mailbox {
    state: AtomicU32,
    /// The member's while it is posted, and otherwise the sole visitor's.
    command: UnsafeCell<Command>,
}

/// Any bits are one. It is packed so that it shares a line with the state.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct Command {
    kind: u8,
    update: [u8; 3],
    /// Of the bytes in the window.
    address: usize,
    len: u32,
    /// For a copy: the visitor's process, and the address of the bytes there.
    pid: libc::pid_t,
    buffer: usize,
    /// For an update: its input, and then what it has fetched.
    bytes: [u8; 2 * MAX_UPDATE],
}

const _: () = assert!(size_of::<Mailbox>() <= 64);

impl Command {
    /// An update of up to [`MAX_UPDATE`] bytes.
    #[inline(always)]
    pub fn update(update: Update, fetches: bool, run: Vector, input: &[u8]) -> Self {
        let kind = if fetches { UPDATE_AND_FETCH } else { UPDATE };
        let mut command =
            Self { kind, update: update.encode(), address: run.address, len: run.len as u32, ..Self::default() };
        command.bytes[..input.len()].copy_from_slice(input);
        command
    }

    /// A put or a get between `run` and this process's `buffer`, which the member makes by cross-memory attach.
    pub fn copy(is_put: bool, run: Vector, buffer: *mut u8) -> Self {
        Self {
            kind: if is_put { COPY_IN } else { COPY_OUT },
            address: run.address,
            len: run.len as u32,
            pid: std::process::id() as libc::pid_t,
            buffer: buffer.expose_provenance(),
            ..Self::default()
        }
    }
}

impl Control {
    /// Posts `command`, runs `meanwhile`, and gives what was fetched. `None` if the member has not done it, nor will.
    #[inline(always)]
    pub fn send_on(
        &self,
        visit: &SoleVisit<'_>,
        command: Command,
        meanwhile: impl FnOnce(),
    ) -> Option<[u8; 2 * MAX_UPDATE]> {
        let mailbox = &self.mailbox.0;
        // SAFETY: none is posted, since each sole visitor stays until its own has ended.
        unsafe { mailbox.command.get().write(command) };
        mailbox.state.store(POSTED, Release);
        meanwhile();
        let mut state = POSTED;
        for _ in 0..PATIENCE {
            spin_loop();
            state = mailbox.state.load(Acquire);
            if state != POSTED || !visit.is_welcome() {
                break;
            }
        }
        if state == POSTED {
            let _accumulating = self.accumulate();
            state =
                mailbox.state.compare_exchange(POSTED, UNDONE, Acquire, Acquire).map_or_else(|state| state, |_| UNDONE);
        }
        // SAFETY: the member has finished with it.
        (state == DONE).then(|| unsafe { (*mailbox.command.get()).bytes })
    }
}

impl Exposure {
    /// Runs the command that is posted, if any.
    #[inline(always)]
    pub fn run_command(&self) -> bool {
        let mailbox = &self.control().mailbox.0;
        if mailbox.state.load(Relaxed) != POSTED {
            return false;
        }
        let accumulating = self.control().accumulate();
        if mailbox.state.load(Acquire) != POSTED {
            return false;
        }
        // SAFETY: it is posted, and cannot be withdrawn while the lock is held.
        let Command { kind, update, address, len, pid, buffer, bytes } = unsafe { mailbox.command.get().read() };
        let (len, mut fetched) = (len as usize, [0; 2 * MAX_UPDATE]);
        let is_done = if kind == COPY_IN || kind == COPY_OUT {
            let (theirs, own) = ([Vector::run(buffer, len)], ptr::with_exposed_provenance_mut(address));
            // SAFETY: these bytes lie in the window, and the visitor offers its own until the command has ended.
            let copy = || unsafe {
                if kind == COPY_IN {
                    cross_memory::read(pid, &theirs, own)
                } else {
                    cross_memory::write(pid, &theirs, own)
                }
            };
            self.bounds().contain(address, len) && copy().is_ok()
        } else {
            let mut apply = || {
                let update = Update::decode(update)?;
                let output = fetched.get_mut(..if kind == UPDATE_AND_FETCH { len } else { 0 })?;
                self.update(
                    &accumulating,
                    update,
                    &[Vector::run(address, len)],
                    bytes.get(..len * update.inputs())?,
                    output,
                )
            };
            apply().is_some()
        };
        // SAFETY: it is still posted.
        unsafe { (*mailbox.command.get()).bytes = fetched };
        mailbox.state.store(if is_done { DONE } else { UNDONE }, Release);
        true
    }
}
