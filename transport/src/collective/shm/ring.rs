//! Long reductions, in buffers that go round the members.
//!
//! Each member starts the sum of one share in a buffer of its own, and *leases* that buffer to the next, who adds its
//! input to it where it lies and passes it on. So no input is copied but the first, and a line changes cores once a
//! step, where a line that is read and later rewritten takes two trips. A member waits only for the one before it.
//!
//! A share's sum starts just after the member that ends it. That order follows from the ranks and the length alone.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::name::Label;
use super::outbox::Reuse;
use super::post::{self, Form};
use super::reduce::share_unit;
use super::segment::{CellId, INLINE, Location};
use super::stage::{Chunks, Medium, Readers, Source, Stage};
use crate::collective::memory::{Scratch, Span};
use crate::collective::{Blocks, Operands};
use crate::reduce::Operator;

/// A round takes a step for each member, which pays once each step adds so many bytes.
const SHORTEST_SHARE: usize = 16 << 10;
const SHORTEST_SHARE_OF_TWO: usize = 4 << 10;
/// No buffer is shorter.
const LONGEST_SHARE: usize = 64 << 10;

/// A buffer of the process at `place`, which is free again once its `cell` has been counted as read.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Lease {
    place: u32,
    cell: u32,
    location: Location,
}

/// The sum of one share so far.
struct Sum {
    span: Span,
    home: Home,
}

enum Home {
    Leased(Lease),
    /// Its first member had no buffer to spare, so it travels in posts.
    Private {
        _bytes: Scratch,
    },
}

/// What all rounds of a ring have in common.
struct Ring<'o> {
    operator: &'o Operator,
    /// What each post must say of its block's length.
    block_len: usize,
    /// How many members want each sum.
    holders: usize,
}

impl Stage<'_> {
    /// Whether a reduction of so many bytes for each member goes round. Where the members run plays no part in that.
    #[inline(always)]
    pub(super) fn suits_ring(&self, share: usize, operator: &Operator) -> bool {
        let shortest = if self.size == 2 { SHORTEST_SHARE_OF_TWO } else { SHORTEST_SHARE };
        share >= shortest && operator.size() <= shortest && (self.size == 2 || operator.is_commutative())
    }

    /// To `root`, or if there is none, to everyone.
    pub(super) async fn reduce_in_ring(&self, operands: &Operands, root: Option<usize>) {
        let (me, size, (input, output)) = (self.me, self.size, operands.spans());
        let holders = if root.is_some() { 1 } else { size };
        let ring = Ring { operator: &operands.operator, block_len: input.len, holders };
        let rounds = self.rounds(input.len.div_ceil(size), ring.operator);
        let (readers, has_output) = (self.root_or_all(root), root.is_none_or(|root| root == me));
        let streams = self.outgrows_caches(output.len, holders);
        let deliver = |from, to| if streams { self.stream(from, to) } else { self.copy(from, to) };
        for round in 0..rounds.count {
            let share = |whole, member| rounds.of(whole, round * size + member);
            let sum = self.circulate(&ring, round, |member| share(input, member)).await;
            self.add(&ring, &sum, share(input, me), sum.span);
            if readers.len() > 0 {
                self.pass(&ring, &sum, self.name.label(2 * round + 1), readers.into()).await;
            }
            if !has_output {
                continue;
            }
            deliver(sum.span, share(output, me));
            self.release(sum);
            for writer in self.everyone().iter() {
                let sum = self.take(&ring, writer, Source::ForAny(2 * round + 1), share(output, writer).len).await;
                deliver(sum.span, share(output, writer));
                self.release(sum);
            }
        }
    }

    pub(super) async fn reduce_scatter_in_ring(
        &self,
        input: *const u8,
        blocks: Blocks<'_>,
        output: *mut u8,
        operator: &Operator,
    ) {
        let ring = Ring { operator, block_len: blocks.longest(), holders: 1 };
        let rounds = self.rounds(ring.block_len, operator);
        for round in 0..rounds.count {
            let share = |member| rounds.of(blocks.of(input, member), round);
            let result = rounds.of(Span::new(output, blocks.len_of(self.me)), round);
            let sum = self.circulate(&ring, round, share).await;
            // In place, the output may overlap this member's block without being it.
            let total = if input == output { sum.span } else { result };
            self.add(&ring, &sum, share(self.me), total);
            self.copy(total, result);
            self.release(sum);
        }
    }

    /// Cuts what each member sums into equal shares, one for each round.
    fn rounds(&self, len: usize, operator: &Operator) -> Chunks {
        self.reuse.set(Reuse::Soonest { window: usize::MAX });
        let unit = share_unit(operator);
        let count = len.div_ceil(LONGEST_SHARE / unit * unit).max(1);
        Chunks { len: len.div_ceil(count).next_multiple_of(unit), count }
    }

    /// Takes part in one round, and gives the sum of all others' inputs for this member's share.
    async fn circulate(&self, ring: &Ring<'_>, round: usize, input: impl Fn(usize) -> Span) -> Sum {
        let behind = |distance| (self.me + self.size - distance) % self.size;
        let (previous, next) = (behind(1), behind(self.size - 1));
        let mut sum = self.start_sum(ring, round, input(previous)).await;
        for step in 1..self.size {
            let (label, own) = (self.name.pair_label(round * self.size + step), input(behind(step + 1)));
            self.pass(ring, &sum, label, Readers::Only(next)).await;
            sum = self.take(ring, previous, Source::ForMe(label), own.len).await;
            if step + 1 < self.size {
                self.add(ring, &sum, own, sum.span);
            }
        }
        sum
    }

    async fn start_sum(&self, ring: &Ring<'_>, round: usize, own: Span) -> Sum {
        let label = self.name.label(2 * round);
        let draft = self.draft(label, Readers::Holders(ring.holders), own.len.max(INLINE + 1)).await;
        let span = draft.room.part(0, own.len);
        self.put(own, span);
        let home = match draft.medium {
            Medium::Segment(claim) => Home::Leased(Lease {
                place: self.segment.me as u32,
                cell: self.segment.cell_id(self.segment.me, None, label.cell).index as u32,
                location: claim.location.expect("it is too long for a cell"),
            }),
            Medium::Message(bytes) => Home::Private { _bytes: bytes },
        };
        Sum { span, home }
    }

    /// Two members keep their operands in rank order, so that any operator will do.
    fn add(&self, ring: &Ring<'_>, sum: &Sum, own: Span, result: Span) {
        let (left, right) = if self.size == 2 && self.me == 0 { (own, sum.span) } else { (sum.span, own) };
        self.combine(ring.operator, left, right, result);
    }

    async fn pass(&self, ring: &Ring<'_>, sum: &Sum, label: Label, readers: Readers<'_>) {
        let (bytes, form) = match &sum.home {
            Home::Leased(lease) => (Span::new(lease.as_bytes().as_ptr(), size_of::<Lease>()), Form::Lease),
            Home::Private { .. } => (sum.span, Form::Inline),
        };
        let draft = self.draft(label, readers, bytes.len).await;
        self.put(bytes, draft.room);
        self.publish(draft, self.header(ring.block_len).with(form)).await;
        self.bytes_posted.set(self.bytes_posted.get() + (sum.span.len as u64).saturating_sub(bytes.len as u64));
    }

    /// Reads what `writer` has passed on, a sum of `len` bytes.
    async fn take(&self, ring: &Ring<'_>, writer: usize, source: Source, len: usize) -> Sum {
        let post = self.read_exactly(writer, source, ring.block_len).await;
        if post.header.form() == Form::Lease {
            // SAFETY: a post is readable for longer than this, and any bytes are a lease.
            let mut lease = unsafe { post.data.cast::<Lease>().read_unaligned() };
            lease.place = lease.place.min(self.geometry().places as u32 - 1);
            let span = Span::new(self.segment.buffer(lease.place as usize, lease.location), len);
            return Sum { span, home: Home::Leased(lease) };
        }
        let mut bytes = Scratch::default();
        let span = bytes.span(len);
        self.get(&post, 0, span);
        Sum { span, home: Home::Private { _bytes: bytes } }
    }

    /// For one of the members that want the sum, once it has finished with it.
    fn release(&self, sum: Sum) {
        if let Home::Leased(Lease { place, cell, .. }) = sum.home {
            let cell = CellId { writer: place as usize, reader: None, index: cell as usize };
            post::count_read(post::read_count(self.segment, cell), &self.segment.status(cell.writer).read);
        }
    }
}
