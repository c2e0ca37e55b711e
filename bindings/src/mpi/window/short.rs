//! The short path: one short or mapped run of a predefined datatype, in an epoch that is open.
//!
//! Each function gives `None` if the operation is of any other kind, and has then changed nothing.

use std::{ptr, slice};

use hawser_transport::raw::cross_memory::{self, Span};
use hawser_transport::raw::{Buffer, SharedSegment};

use super::epoch::State;
use super::mailbox::Mailbox;
use super::node::Neighbour;
use super::operation::{Remote, Typed, copy_run, own_reduction};
use super::piece::{MAX_PIECE, Piece};
use super::route::{MAX_COPIED_TWICE, cost_of_run};
use super::update::Update;
use super::{Member, Window, constants, polling};
use crate::mpi::abi::Handle;
use crate::mpi::collective::operation as op;
use crate::mpi::datatype::{self, Class, Datatype, Vector};

/// The most bytes that an accumulate fetches here.
const MAX_FETCHED: usize = 16;

/// The bytes of an operation, which lie in its target's window.
#[derive(Clone, Copy)]
struct Run<'a> {
    target: &'a Member,
    offset: usize,
    len: usize,
}

impl Run<'_> {
    /// In the target's process.
    #[inline(always)]
    fn address(self) -> usize {
        self.target.base.wrapping_add(self.offset)
    }

    /// Where this process has them, if it does.
    #[inline(always)]
    fn mapped(self) -> Option<*mut u8> {
        self.target.mapped_base.map(|base| ptr::with_exposed_provenance_mut(base.wrapping_add(self.offset)))
    }
}

impl Window {
    #[inline(always)]
    fn locate(&self, remote: Remote) -> Option<Run<'_>> {
        let target = self.members.get(remote.rank.cast_unsigned() as usize)?;
        let len = datatype::contiguous(remote.datatype, remote.count)?;
        // A negative displacement is out of bounds as an unsigned one.
        let offset = remote.displacement.cast_unsigned().checked_mul(target.unit)?;
        let is_within = offset < target.bounds.len && len.wrapping_sub(1) < target.bounds.len - offset;
        (is_within && self.is_accessible(target)).then_some(Run { target, offset, len })
    }

    #[inline(always)]
    pub(super) fn put_short(&self, origin: Typed, remote: Remote) -> Option<()> {
        self.copy_short(origin, remote, true)
    }

    #[inline(always)]
    pub(super) fn get_short(&self, origin: Typed, remote: Remote) -> Option<()> {
        self.copy_short(origin, remote, false)
    }

    #[inline(always)]
    fn copy_short(&self, origin: Typed, remote: Remote, is_put: bool) -> Option<()> {
        let (buffer, run) = (origin.if_like(remote)?, self.locate(remote)?);
        // SAFETY: the buffer is as long as the run. Only this rank's own window can overlap it.
        unsafe {
            match run.mapped() {
                Some(start) => {
                    let (from, to) = if is_put { (buffer, start) } else { (start, buffer) };
                    if run.target.rank == self.rank {
                        ptr::copy(from, to, run.len)
                    } else {
                        copy_run(from, to, run.len)
                    }
                }
                None => self.copy_unmapped(run, buffer, is_put)?,
            }
        }
        self.count_operation();
        Some(())
    }

    #[inline(always)]
    pub(super) fn accumulate_short(&self, origin: Typed, remote: Remote, op: Handle) -> Option<()> {
        let run = self.locate(remote).filter(|run| run.len <= MAX_PIECE)?;
        let update = update_for(op, remote.datatype).filter(|update| *update != Update::Keep)?;
        // SAFETY: the origin's buffer is as long as the run.
        unsafe { self.update_atomically(run, update, origin.if_like(remote)?, None) }
    }

    #[inline(always)]
    pub(super) fn get_accumulate_short(&self, origin: Typed, result: Typed, remote: Remote, op: Handle) -> Option<()> {
        let run = self.locate(remote).filter(|run| run.len <= MAX_FETCHED)?;
        let update = update_for(op, remote.datatype)?;
        let input = if update == Update::Keep { ptr::dangling_mut() } else { origin.if_like(remote)? };
        // SAFETY: the buffers that the update uses are as long as the run.
        unsafe { self.update_atomically(run, update, input, Some(result.if_like(remote)?)) }
    }

    #[inline(always)]
    pub(super) fn compare_and_swap_short(&self, [origin, compare, result]: [Typed; 3], remote: Remote) -> Option<()> {
        let run = self.locate(remote).filter(|run| run.len <= size_of::<u64>())?;
        let class = Datatype::find(remote.datatype)?.element?.class;
        matches!(class, Class::Signed | Class::Unsigned | Class::Integer).then_some(())?;
        let mut input = [0; 2 * size_of::<u64>()];
        // SAFETY: each buffer has one element, and `input` has room for two.
        unsafe {
            SharedSegment::copy(origin.if_like(remote)?, input.as_mut_ptr(), run.len);
            SharedSegment::copy(compare.if_like(remote)?, input.as_mut_ptr().add(run.len), run.len);
            self.update_atomically(run, Update::SwapIfEqual, input.as_ptr(), Some(result.if_like(remote)?))
        }
    }

    /// # Safety
    ///
    /// The input is as long as the update needs. A result has room for the run, which is then at most [`MAX_FETCHED`].
    #[inline(always)]
    unsafe fn update_atomically(
        &self,
        run: Run<'_>,
        update: Update,
        input: *const u8,
        result: Option<*mut u8>,
    ) -> Option<()> {
        // SAFETY: the run lies in the window. The result may share the input's bytes, and so is written last.
        unsafe {
            if let Some(start) = run.mapped() {
                let mut earlier = [0; MAX_FETCHED];
                let earlier = &mut earlier[..result.map_or(0, |_| run.len)];
                let input = slice::from_raw_parts(input, run.len * update.inputs());
                let guard = run.target.local.as_ref()?.neighbour.lock_accumulates();
                update.apply(&[Vector::run(start.expose_provenance(), run.len)], 0, input, earlier);
                drop(guard);
                if let Some(result) = result {
                    SharedSegment::copy(earlier.as_ptr(), result, run.len);
                }
            } else {
                (run.len <= MAX_COPIED_TWICE).then_some(())?;
                self.command(self.direct_neighbour(run.target)?, run, update, input, result)?;
            }
        }
        self.count_operation();
        Some(())
    }

    /// The neighbour whose mailbox and process an operation may use at once, if those are the ways for it.
    #[inline(always)]
    fn direct_neighbour(&self, target: &Member) -> Option<&'static Neighbour> {
        let is_between_fences = target.epoch.get() == State::Closed;
        let is_direct = !is_between_fences && self.ledger.unfinished(Some(target.rank)) == 0;
        target.local.as_ref().filter(|_| is_direct).map(|local| local.neighbour)
    }

    /// After a failure the general path tries again, and reports it.
    ///
    /// # Safety
    ///
    /// The buffer is as long as the run.
    #[inline(never)]
    unsafe fn copy_unmapped(&self, run: Run<'_>, buffer: *mut u8, is_put: bool) -> Option<()> {
        let Run { target, len, .. } = run;
        (len <= MAX_COPIED_TWICE).then_some(())?;
        // SAFETY: the run lies in the window, the buffer is as long, and a request copies it at once.
        unsafe {
            let Some(neighbour) = self.direct_neighbour(target) else {
                let is_by_request = target.local.is_none() || target.epoch.get() == State::Closed;
                (is_put && is_by_request).then_some(())?;
                return self.put_copy(target, run.address(), &Buffer::new(buffer, len)).ok();
            };
            let (update, result) = if is_put { (Update::Replace, None) } else { (Update::Keep, Some(buffer)) };
            self.command(neighbour, run, update, buffer, result).or_else(|| {
                polling::run_commands();
                let copy = if is_put { cross_memory::write } else { cross_memory::read };
                copy(neighbour.pid()?, &mut [Span::remote(run.address(), len)], &mut [Span::local(buffer, len)]).ok()
            })
        }
    }

    /// Has the target make the update, if it answers.
    ///
    /// # Safety
    ///
    /// The input is as long as the update needs, and a result has room for the run.
    #[inline(never)]
    unsafe fn command(
        &self,
        target: &Neighbour,
        run: Run<'_>,
        update: Update,
        input: *const u8,
        result: Option<*mut u8>,
    ) -> Option<()> {
        let len = run.len;
        let mailbox = Mailbox::reserve(self.node, target, || cost_of_run(update, result.is_some(), len))?;
        let piece = Piece { vectors: &[Vector::run(run.address(), len)], offset: 0, len };
        // SAFETY: the mailbox asks for just as many bytes as the update needs.
        let fill = |to: &mut [u8]| unsafe { SharedSegment::copy(input, to.as_mut_ptr(), to.len()) };
        let take = |output: &[u8]| {
            if let Some(result) = result {
                // SAFETY: the output is as long as the run.
                unsafe { SharedSegment::copy(output.as_ptr(), result, len) };
            }
        };
        mailbox.update(update, result.is_some(), piece, fill, take).then_some(())
    }
}

#[inline(always)]
fn update_for(op: Handle, datatype: Handle) -> Option<Update> {
    if let Some(reduction) = op::predefined(op) {
        let datatype = Datatype::find(datatype)?;
        return own_reduction(reduction, datatype.element?, datatype.size);
    }
    let constants = constants::get();
    if op == constants.replace { Some(Update::Replace) } else { (op == constants.no_op).then_some(Update::Keep) }
}
