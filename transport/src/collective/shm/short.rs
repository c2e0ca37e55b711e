//! The short path: a barrier, or an allreduce that fits in a cell, whose members all come at about the same time.
//!
//! It makes the same posts as a [`Stage`](super::post::Stage) would, with none of what a long wait needs. Wherever it
//! cannot go on at once, a stage takes over.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use dapl_core::engine::SharedSegment;

use super::Attachment;
use super::outbox::Demand;
use super::post::{StageName, header, mark_read, prefetch_next_cell};
use super::reduce::DIRECT;
use super::segment::{INLINE, LINE};
use crate::collective::{Collective, Membership, Operands};

/// About a microsecond.
const SPINS: u32 = 48;
/// Members that take turns on cores yield instead, which lets each of the others run a few times.
const YIELDS: u32 = 4;

#[repr(align(64))]
struct Sum([u8; LINE]);

impl Attachment {
    /// True if the call is complete. Otherwise the same call must be [run](Self::run) next.
    ///
    /// # Safety
    /// The collective has been checked and its buffers are valid, and the whole group is on this host.
    #[inline(always)]
    pub unsafe fn try_short(&mut self, membership: &Membership, series: usize, collective: &Collective<'_>) -> bool {
        let operands = match collective {
            Collective::Barrier => None,
            Collective::Allreduce(operands) if operands.len <= INLINE && operands.len * self.places.len() <= DIRECT => {
                Some(operands)
            }
            _ => return false,
        };
        let (segment, len) = (&self.host.segment, operands.map_or(0, |operands| operands.len));
        let StageName { id, first_cell } = StageName::new(membership.name, series, self.state.stages[series] + 1);
        let demand = Demand { stage: id, cell: first_cell, len, readers: self.places.len() - 1 };
        if self.host.outbox().claim(segment, &demand).is_err() {
            return false;
        }
        let (own, header) = (segment.cell(segment.me, first_cell), header(collective.signature(), len));
        if let Some(operands) = operands {
            // SAFETY: the cell has been claimed, and has room for the input.
            unsafe { SharedSegment::copy(operands.input, own.data.get().cast(), len) };
        }
        own.header.store(header, Relaxed);
        own.tag.store(id, Release);
        segment.status(segment.me).posted.wake();
        self.state.bytes_posted += len as u64;

        let others = self.places.iter().map(|&place| place as usize).filter(|&place| place != segment.me);
        let mut spins = if segment.geometry.crowded { YIELDS } else { SPINS };
        for cell in others.clone().map(|place| segment.cell(place, first_cell)) {
            while cell.tag.load(Acquire) != id && spins > 0 {
                spins -= 1;
                if segment.geometry.crowded { thread::yield_now() } else { spin_loop() }
            }
            if cell.tag.load(Acquire) != id || cell.header.load(Relaxed) != header {
                self.state.has_posted = true;
                return false;
            }
        }
        prefetch_next_cell(segment, first_cell);
        if let Some(operands) = operands.filter(|_| len > 0) {
            // SAFETY: every other member's post has come, and is as long as this one's.
            unsafe { self.fold_cells(membership.rank, first_cell, operands) };
        }
        others.for_each(|place| {
            mark_read(&segment.read_counts(segment.me, place)[first_cell], &segment.status(place).read)
        });
        self.state.stages[series] += 1;
        true
    }

    /// Folds from the first member to the last, as a stage does.
    ///
    /// # Safety
    /// The operands are valid, and each other member's cell holds its input until it is marked as read.
    #[inline(always)]
    unsafe fn fold_cells(&self, me: usize, cell: usize, operands: &Operands) {
        let operand = |member: usize| match member == me {
            true => operands.input,
            false => self.host.segment.cell(self.places[member] as usize, cell).data.get().cast_const().cast(),
        };
        // In place, the output must not change before this member's input has been used.
        let mut sum = Sum([0; LINE]);
        let sum = sum.0.as_mut_ptr();
        let mut left = operand(0);
        for member in 1..self.places.len() {
            let result = if member + 1 == self.places.len() { operands.output } else { sum };
            // SAFETY: all three have `len` bytes, and the result is one of the operands or apart from both.
            unsafe { operands.operator.apply(result, left, operand(member), operands.len) };
            left = result;
        }
    }
}
