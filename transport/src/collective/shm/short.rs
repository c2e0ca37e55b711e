//! The short path: a call whose posts are short and find room at once.
//!
//! It makes the same posts as the stage's algorithm would, with none of what a long wait needs. It takes nothing until
//! all that it needs has come. So wherever it stops it can be tried again, or the algorithm can take over, and either
//! leaves out the posts that have been made.

use std::hint::spin_loop;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use dapl_core::engine::{self, SharedSegment};

use super::awaited::Awaited;
use super::exchange::Counts;
use super::name::{Label, Name, Series, State, Tag};
use super::outbox;
use super::post::{self, Form, Header, Post};
use super::segment::CellId;
use super::stage::{Others, Readers, Source, Stage};
use super::{Attachment, Site};
use crate::collective::memory::Span;
use crate::collective::sparse::{Direction, Leg};
use crate::collective::{Blocks, Collective, Membership, Memory, Operands};
use crate::reduce::Operator;

/// About a microsecond.
const SPINS: u32 = 48;
/// A thread that shares its core yields instead, which counts as so many. That lets each of the others run a few times.
const SPINS_PER_YIELD: u32 = 8;
/// No algorithm cuts a block of this length.
const LONGEST_BLOCK: usize = 4 << 10;
/// So many of those fill a quarter of a member's buffers.
const MOST_PACKED_POSTS: usize = 128;
const LONGEST_OPERAND: usize = 1 << 10;
/// Each block in a list is compared with those before it.
const LONGEST_LIST: usize = 32;

#[repr(align(64))]
struct Sum(MaybeUninit<[u8; LONGEST_OPERAND]>);

/// Why the short path has stopped.
enum Stop {
    Unsuited,
    Awaits { writer: usize, cell: CellId, tag: Tag },
}

type Outcome = Result<(), Stop>;

#[inline(always)]
fn require(suits: bool) -> Outcome {
    if suits { Ok(()) } else { Err(Stop::Unsuited) }
}

/// One try.
struct Short<'a> {
    stage: Stage<'a>,
    counts: Counts<'a>,
    spins: u32,
    /// How many of the stage's posts it has come to.
    posts: usize,
}

/// A call of either kind. Each collective has its own copy of `attempt`, in which what kind that is costs nothing.
trait Call {
    type Output;

    /// # Safety
    /// The collective's buffers are valid.
    unsafe fn attempt(self, collective: &Collective<'_>, work: impl FnOnce(&mut Short<'_>) -> Outcome) -> Self::Output;
}

struct Blocking<'a> {
    attachment: &'a mut Attachment,
    membership: &'a Membership,
}

impl Call for Blocking<'_> {
    type Output = bool;

    #[inline(always)]
    unsafe fn attempt(self, collective: &Collective<'_>, work: impl FnOnce(&mut Short<'_>) -> Outcome) -> bool {
        let Self { attachment, membership } = self;
        if collective.check(membership.rank, membership.members.len()).is_err()
            || collective.own_mismatch(membership.rank).is_some()
            || !attachment.can_run(collective)
        {
            return false;
        }
        let (group, series, state) = (membership.name, membership.series(collective), &mut attachment.state);
        let name = Name::new(group, Series::Blocking(series), state.stages[series] + 1);
        // SAFETY: the stage is given only spans of the checked collective, and is dropped before this returns.
        let stage = unsafe { Stage::new(&attachment.site, name, collective.signature()) };
        let counts = Counts::ByPair { group, series, counts: &mut state.pair_counts[series] };
        let mut short = Short { spins: SPINS, stage, counts, posts: 0 };
        let is_complete = work(&mut short).is_ok();
        state.bytes_posted += short.stage.bytes_posted.get();
        if is_complete {
            state.stages[series] += 1;
        } else {
            state.posts_made = short.posts;
        }
        is_complete
    }
}

impl Attachment {
    /// True if a blocking call is complete. Otherwise the same call must be [run](Self::run) next.
    ///
    /// # Safety
    /// The collective's buffers and operator are valid, and the whole group is on this host.
    #[inline(never)]
    pub unsafe fn try_short(&mut self, membership: &Membership, collective: &Collective<'_>) -> bool {
        // SAFETY: the caller vouches for the buffers.
        unsafe { choose(Blocking { attachment: self, membership }, collective) }
    }
}

/// How far a non-blocking call has got on the short path.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub name: Name,
    pub posts_made: usize,
    pub bytes_posted: u64,
}

/// What has come of one try of a non-blocking call.
pub(super) enum Tried {
    Complete,
    Awaits { writer: usize, cell: CellId, tag: Tag },
    Unsuited,
}

impl Tried {
    #[inline(always)]
    pub fn awaited(&self) -> Option<Awaited> {
        let Self::Awaits { writer, cell, tag } = *self else { return None };
        Some(Awaited::Post { writer, cell, tag })
    }
}

struct Started<'a> {
    site: &'a Site,
    progress: &'a mut Progress,
}

impl Call for Started<'_> {
    type Output = Tried;

    #[inline(always)]
    unsafe fn attempt(self, collective: &Collective<'_>, work: impl FnOnce(&mut Short<'_>) -> Outcome) -> Tried {
        let Self { site, progress } = self;
        // SAFETY: the stage is given only spans of the collective, and is dropped before this returns.
        let stage = unsafe { Stage::new(site, progress.name, collective.signature()) };
        stage.posts_made.set(progress.posts_made);
        let mut short = Short { stage, counts: Counts::ByCall, spins: 0, posts: 0 };
        let outcome = work(&mut short);
        progress.posts_made = short.posts;
        progress.bytes_posted += short.stage.bytes_posted.get();
        let segment = &site.host.segment;
        match outcome {
            Ok(()) => Tried::Complete,
            // Only the algorithm can take a post that comes as a message.
            Err(Stop::Awaits { writer, cell, tag }) if segment.status(segment.me).spills.load(Relaxed) == 0 => {
                Tried::Awaits { writer, cell, tag }
            }
            Err(_) => Tried::Unsuited,
        }
    }
}

impl Progress {
    /// Takes the call as far as it can go without waiting.
    ///
    /// # Safety
    /// The collective has been checked, can run in the segment, and has valid buffers.
    #[inline(never)]
    pub unsafe fn try_short(&mut self, site: &Site, collective: &Collective<'_>) -> Tried {
        // SAFETY: the caller vouches for the buffers.
        unsafe { choose(Started { site, progress: self }, collective) }
    }
}

/// # Safety
/// The collective's buffers are valid.
#[inline(always)]
unsafe fn choose<C: Call>(call: C, collective: &Collective<'_>) -> C::Output {
    macro_rules! attempt {
        (|$short:ident, $stage:pat_param| $work:expr) => {
            // SAFETY: the caller vouches for the buffers.
            unsafe {
                call.attempt(
                    collective,
                    #[inline(always)]
                    |$short| {
                        let $stage = $short.stage;
                        $work
                    },
                )
            }
        };
    }
    match *collective {
        Collective::Barrier => attempt!(|short, Stage { size, .. }| {
            require(!short.stage.suits_tree())?;
            short.spread(0..size, Span::EMPTY, |_| Span::EMPTY)
        }),
        Collective::Broadcast { root, buffer, len } => {
            attempt!(|short, _| short.spread(root..root + 1, Span::new(buffer, len), |_| Span::new(buffer, len)))
        }
        Collective::Allgather { input, output, blocks } => attempt!(|short, Stage { me, size, .. }| {
            require(!short.stage.gathers_in_tree(blocks))?;
            short.spread(0..size, Span::new(input, blocks.len_of(me)), |writer| blocks.of(output, writer))
        }),
        Collective::Allreduce(ref operands) => attempt!(|short, Stage { size, .. }| {
            require(!short.stage.reduces_in_tree(operands))?;
            short.fold(operands, short.stage.everyone(), size)
        }),
        Collective::Reduce { root, ref operands } => attempt!(|short, Stage { me, size, .. }| {
            require(!short.stage.reduces_in_tree(operands))?;
            short.fold(operands, short.stage.root_or_all(Some(root)), if root == me { size } else { 0 })
        }),
        Collective::Scan(ref operands) => attempt!(|short, _| short.scan(operands, true)),
        Collective::ExclusiveScan(ref operands) => attempt!(|short, _| short.scan(operands, false)),
        Collective::ReduceScatter { input, blocks, output, ref operator } => {
            attempt!(|short, _| short.reduce_scatter(input, blocks, output, operator))
        }
        Collective::Scatter { root, input, blocks: Blocks::Equal(sent), output, len } => {
            attempt!(|short, _| short.scatter(root..root + 1, input, sent, |_| Span::new(output, len)))
        }
        Collective::Alltoall { input, sent: Blocks::Equal(len), output, received } => {
            attempt!(|short, Stage { size, .. }| short.scatter(0..size, input, len, |from| received.of(output, from)))
        }
        Collective::Gather { .. } => attempt!(|short, _| short.exchange(collective)),
        Collective::Scatter { .. } => attempt!(|short, _| short.exchange(collective)),
        Collective::Alltoall { .. } => attempt!(|short, _| short.exchange(collective)),
        Collective::Exchange { sends, receives, .. } => attempt!(|short, _| {
            require(sends.len().max(receives.len()) <= LONGEST_LIST)?;
            short.exchange(collective)
        }),
    }
}

impl<'a> Short<'a> {
    #[inline(always)]
    fn spread(&mut self, writers: Range<usize>, input: Span, output: impl Fn(usize) -> Span) -> Outcome {
        let (me, others) = (self.stage.me, self.stage.others(writers.clone()));
        if writers.contains(&me) {
            require(input.len <= LONGEST_BLOCK)?;
            self.post_for(self.stage.everyone(), input.len, input.len, |stage, room| stage.put(input, room))?;
        }
        for writer in others.in_order() {
            self.await_post(writer, Source::ForAny(0), output(writer).len)?;
        }
        self.finish();
        for writer in others.in_order() {
            self.stage.get(&open(&self.stage, writer, Source::ForAny(0)), 0, output(writer));
        }
        if writers.contains(&me) {
            self.stage.copy(input, output(me));
        }
        Ok(())
    }

    #[inline(always)]
    fn scatter(&mut self, writers: Range<usize>, input: Memory, len: usize, output: impl Fn(usize) -> Span) -> Outcome {
        let (me, size, others) = (self.stage.me, self.stage.size, self.stage.others(writers.clone()));
        // The blocks received are all as long.
        let expected = output(writers.start).len;
        require(self.stage.is_bundled(len) && self.stage.is_bundled(expected))?;
        if writers.contains(&me) {
            self.post_for(self.stage.everyone(), len, size * len, |stage, room| stage.bundle(input, len, room))?;
            self.stage.copy(Blocks::Equal(len).of(input, me), output(me));
        }
        for writer in others.in_order() {
            self.await_post(writer, Source::ForAny(0), expected)?;
        }
        self.finish();
        for writer in others.in_order() {
            self.stage.get(&open(&self.stage, writer, Source::ForAny(0)), me * expected, output(writer));
        }
        Ok(())
    }

    /// Posts this member's input for `readers`, and folds the inputs of the first `folded` members into its output.
    #[inline(always)]
    fn fold(&mut self, operands: &Operands, readers: Others, folded: usize) -> Outcome {
        let (input, output) = operands.spans();
        require(input.len <= LONGEST_OPERAND && self.stage.is_direct(input.len, None))?;
        if readers.len() > 0 {
            self.post_for(readers, input.len, input.len, |stage, room| stage.put(input, room))?;
        }
        self.fold_posts(&operands.operator, folded, (input.len, 0), input, output)
    }

    #[inline(always)]
    fn scan(&mut self, operands: &Operands, inclusive: bool) -> Outcome {
        let (me, size, (input, output)) = (self.stage.me, self.stage.size, operands.spans());
        if !self.stage.scans_in_chain() {
            return self.fold(operands, self.stage.others(me..size), me + usize::from(inclusive));
        }
        require(input.len <= LONGEST_OPERAND)?;
        if me > 0 {
            self.await_post(me - 1, Source::ForAny(0), input.len)?;
        }
        let add = |stage: &Stage<'_>, room| {
            let before = (me > 0).then(|| open(stage, me - 1, Source::ForAny(0)));
            stage.add_to_chain(&operands.operator, before.as_ref(), (input, output), room, inclusive);
        };
        if me + 1 == size {
            add(&self.stage, None);
            return Ok(());
        }
        self.post_for(self.stage.others(me + 1..me + 2), input.len, input.len, |stage, room| add(stage, Some(room)))
    }

    #[inline(always)]
    fn reduce_scatter(
        &mut self,
        input: *const u8,
        blocks: Blocks<'_>,
        output: *mut u8,
        operator: &Operator,
    ) -> Outcome {
        let (me, size, longest) = (self.stage.me, self.stage.size, blocks.longest());
        // In place, the output may overlap this member's block without being it.
        require(longest <= LONGEST_OPERAND && size * longest <= self.stage.geometry().buffer_len && input != output)?;
        self.post_for(self.stage.everyone(), longest, size * longest, |stage, room| {
            for reader in stage.everyone().in_order() {
                stage.put(blocks.of(input, reader), room.part(reader * longest, longest));
            }
        })?;
        let own = blocks.of(input, me);
        self.fold_posts(operator, size, (longest, me * longest), own, Span::new(output, own.len))
    }

    /// Folds the operands of the first `folded` members: this one's `own`, and those at `offset` in the others' posts.
    #[inline(always)]
    fn fold_posts(
        &mut self,
        operator: &Operator,
        folded: usize,
        (block_len, offset): (usize, usize),
        own: Span,
        output: Span,
    ) -> Outcome {
        for writer in self.stage.others(0..folded).in_order() {
            self.await_post(writer, Source::ForAny(0), block_len)?;
        }
        self.finish();
        if folded == 0 {
            return Ok(());
        }
        // In place, the output must not change before this member's input has been used.
        let mut sum = Sum(MaybeUninit::uninit());
        let sum = Span::new(sum.0.as_mut_ptr().cast::<u8>(), own.len);
        let (mut left, _first_post) = self.operand(0, offset, own);
        if folded == 1 {
            self.stage.copy(left, output);
        }
        for member in 1..folded {
            let (right, _post) = self.operand(member, offset, own);
            let result = if member + 1 == folded { output } else { sum };
            self.stage.combine(operator, left, right, result);
            left = result;
        }
        Ok(())
    }

    /// A member's operand, and the post that it lies in.
    #[inline(always)]
    fn operand(&self, member: usize, offset: usize, own: Span) -> (Span, Option<Post<'a>>) {
        if member == self.stage.me {
            return (own, None);
        }
        let post = open(&self.stage, member, Source::ForAny(0));
        (Span::new(post.data.wrapping_add(offset), own.len), Some(post))
    }

    #[inline(always)]
    fn exchange(&mut self, collective: &Collective<'_>) -> Outcome {
        let (me, size, geometry) = (self.stage.me, self.stage.size, self.stage.geometry());
        let is_started = self.counts.are_by_call();
        require(self.counts.are_ready())?;
        for leg @ Leg { member, span, .. } in collective.legs(Direction::Send, me, size, is_started) {
            require(span.len <= LONGEST_BLOCK)?;
            // These posts are not in the order of the rounds, so the algorithm must be left buffers for earlier ones.
            let most_posts =
                if outbox::is_packed(geometry, span.len) { MOST_PACKED_POSTS } else { geometry.buffers / 2 };
            require(self.posts < most_posts)?;
            let label = self.label(member, Direction::Send, leg.repeat());
            self.post(label, Readers::Only(member), span.len, span.len, |stage, room| stage.put(span, room))?;
        }
        for leg in collective.legs(Direction::Receive, me, size, is_started) {
            let label = self.label(leg.member, Direction::Receive, leg.repeat());
            self.await_post(leg.member, Source::ForMe(label), leg.span.len)?;
        }
        for leg in collective.legs(Direction::Receive, me, size, is_started) {
            let name = self.counts.take_name(&self.stage, leg.member, Direction::Receive, || leg.repeat());
            self.stage.get(&open(&self.stage, leg.member, Source::ForMe(name.pair_label(0))), 0, leg.span);
        }
        for leg in collective.legs(Direction::Send, me, size, is_started) {
            self.counts.take_name(&self.stage, leg.member, Direction::Send, || 0);
        }
        collective.each_own_block(me, |from, to| self.stage.copy(from, to));
        Ok(())
    }

    #[inline(always)]
    fn label(&self, member: usize, direction: Direction, repeat: usize) -> Label {
        self.counts.name(&self.stage, member, direction, repeat).pair_label(0)
    }

    #[inline(always)]
    fn post_for(
        &mut self,
        readers: Others,
        block_len: usize,
        len: usize,
        fill: impl FnOnce(&Stage<'_>, Span),
    ) -> Outcome {
        self.post(self.stage.name.label(0), readers.into(), block_len, len, fill)
    }

    #[inline(always)]
    fn post(
        &mut self,
        label: Label,
        readers: Readers<'_>,
        block_len: usize,
        len: usize,
        fill: impl FnOnce(&Stage<'_>, Span),
    ) -> Outcome {
        let stage = &self.stage;
        if !stage.skip_post() {
            let demand = stage.demand(label, readers, len);
            require(stage.try_post(&demand, stage.header(block_len), |room| fill(stage, room)).is_ok())?;
            if let Readers::Only(_) = readers {
                stage.prefetch_next_cell(demand.cell);
            }
        }
        self.posts += 1;
        Ok(())
    }

    /// Waits briefly for a post that is a whole block of `len` bytes.
    #[inline(always)]
    fn await_post(&mut self, writer: usize, source: Source, len: usize) -> Outcome {
        require(len <= LONGEST_BLOCK)?;
        let (id, Label { tag, .. }) = self.stage.locate(writer, source);
        let cell = self.stage.segment.cell(id);
        let has_come = || cell.tag.load(Acquire) == tag.with(State::Posted);
        if self.posts == 0 && has_come() {
            // A writer that waits for nobody may be several calls ahead.
            SharedSegment::prefetch_to_read(post::in_next_stage(self.stage.segment, id));
        }
        while !has_come() {
            let is_crowded = self.stage.geometry().crowded || engine::is_crowded();
            let spins = self.spins.checked_sub(if is_crowded { SPINS_PER_YIELD } else { 1 });
            self.spins = spins.ok_or(Stop::Awaits { writer, cell: id, tag })?;
            if is_crowded {
                engine::yield_core();
            } else {
                spin_loop();
            }
        }
        require(Header(cell.header.load(Relaxed)).with(Form::Inline) == self.stage.header(len))
    }

    #[inline(always)]
    fn finish(&self) {
        if self.posts > 0 {
            self.stage.finish();
        }
    }
}

/// A post that has been awaited.
#[inline(always)]
fn open<'a>(stage: &Stage<'a>, writer: usize, source: Source) -> Post<'a> {
    let (id, label) = stage.locate(writer, source);
    Post::open(stage.segment, id, label.tag)
}
