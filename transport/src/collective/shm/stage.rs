//! One stage of a call, as one member runs it: making posts and reading them, which is all that the algorithms do.
//!
//! An algorithm is a future, which a [driver](super::driver) polls. It has no error to return: if its group fails, it
//! is dropped.

use std::cell::Cell;
use std::future::{Future, poll_fn};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Poll;

use dapl_core::engine::SharedSegment;

use super::Site;
use super::awaited::Awaited;
use super::driver::Driver;
use super::name::{Label, Name, State};
use super::outbox::{Blocker, Demand, Reuse};
use super::post::{self, Claim, Form, Header, Post};
use super::segment::{CellId, Geometry, LINE, Segment};
use crate::collective::call::Signature;
use crate::collective::memory::{Scratch, Span};
use crate::reduce::Operator;

/// Members are named by their indices among the group's members on this host.
///
/// Every span that its methods are given is valid until it is dropped, as [`new`](Self::new) requires.
pub(super) struct Stage<'a> {
    pub me: usize,
    pub size: usize,
    pub site: &'a Site,
    pub segment: &'a Segment,
    pub name: Name,
    pub signature: Signature,
    pub reuse: Cell<Reuse>,
    /// How many of its first posts the short path has made already.
    pub posts_made: Cell<usize>,
    pub bytes_posted: Cell<u64>,
}

/// The members in a range, without this one.
#[derive(Clone, Copy)]
pub(super) struct Others {
    start: usize,
    end: usize,
    me: usize,
}

impl Others {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.end - self.start - usize::from((self.start..self.end).contains(&self.me))
    }

    #[inline(always)]
    pub fn in_order(self) -> impl Iterator<Item = usize> {
        (self.start..self.end).filter(move |member| *member != self.me)
    }

    /// From the next member round, so that they do not all read the same one at once.
    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (self.start.max(self.me + 1)..self.end).chain(self.start..self.end.min(self.me))
    }
}

/// Who is to read a post.
#[derive(Clone, Copy)]
pub(super) enum Readers<'a> {
    Others(Others),
    Listed(&'a [u32]),
    /// It goes in the row for this member.
    Only(usize),
    /// It is never published, and so many members will count it as read.
    Holders(usize),
}

impl Readers<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Others(others) => others.len(),
            Self::Listed(members) => members.len(),
            Self::Only(_) => 1,
            Self::Holders(count) => count,
        }
    }

    /// They, and the readers of the stage's earlier posts.
    fn among(self, stage: &Stage<'_>) -> Others {
        match self {
            Self::Others(others) => others,
            Self::Only(_) | Self::Listed(_) | Self::Holders(_) => stage.everyone(),
        }
    }

    fn to_vec(self) -> Vec<usize> {
        match self {
            Self::Others(others) => others.iter().collect(),
            Self::Listed(members) => members.iter().map(|&member| member as usize).collect(),
            Self::Only(member) => vec![member],
            Self::Holders(_) => Vec::new(),
        }
    }
}

impl From<Others> for Readers<'_> {
    #[inline(always)]
    fn from(others: Others) -> Self {
        Self::Others(others)
    }
}

/// Which of a member's posts, and in which of its rows.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// Its post with this index in the stage, in the row that any may read.
    ForAny(usize),
    ForMe(Label),
}

/// How a block is cut into posts.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub len: usize,
    /// At least 1.
    pub count: usize,
}

impl Chunks {
    #[inline(always)]
    pub fn of(self, block: Span, index: usize) -> Span {
        block.part(index * self.len, self.len)
    }
}

/// A post that is being written.
pub(super) struct Draft<'a> {
    pub room: Span,
    pub label: Label,
    readers: Readers<'a>,
    pub medium: Medium<'a>,
}

pub(super) enum Medium<'a> {
    Segment(Claim<'a>),
    /// It is to be spilled. The first line is left for its header.
    Message(Scratch),
}

impl<'a> Stage<'a> {
    /// # Safety
    /// The buffers and the operator that the stage will be given are valid for as long as it lives.
    #[inline(always)]
    pub unsafe fn new(site: &'a Site, name: Name, signature: Signature) -> Self {
        Self {
            me: site.me,
            size: site.places.len(),
            site,
            segment: &site.host.segment,
            name,
            signature,
            reuse: Cell::new(Reuse::InTurn),
            posts_made: Cell::new(0),
            bytes_posted: Cell::new(0),
        }
    }

    #[inline(always)]
    pub fn geometry(&self) -> &'a Geometry {
        &self.segment.geometry
    }

    #[inline(always)]
    pub fn others(&self, Range { start, end }: Range<usize>) -> Others {
        Others { start, end, me: self.me }
    }

    #[inline(always)]
    pub fn everyone(&self) -> Others {
        self.others(0..self.size)
    }

    /// `root`, or if there is none, everyone.
    #[inline(always)]
    pub fn root_or_all(&self, root: Option<usize>) -> Others {
        self.others(root.map_or(0..self.size, |root| root..root + 1))
    }

    /// How many chunks a member posts before it reads the first of another's, so that it seldom has to wait. A stage
    /// has at most two such lags of posts unread, which its buffers must hold.
    #[inline(always)]
    pub fn lag(&self, chunks: usize) -> usize {
        let lag = if self.geometry().crowded { self.geometry().buffers / 4 } else { 1 };
        lag.min(chunks.saturating_sub(1))
    }

    /// Cuts a block into chunks of whole `unit`s, of at most `room` bytes.
    ///
    /// A block that would fit is still cut in two, so that readers copy one half while its writer copies
    /// the other. Members that take turns on a core gain nothing by that.
    #[inline(always)]
    pub fn cut(&self, block_len: usize, room: impl FnOnce() -> usize, unit: usize) -> Chunks {
        const SHORTEST_HALF: usize = 4 << 10;
        const LONGEST_HALF: usize = 32 << 10;
        if block_len <= LINE {
            return Chunks { len: block_len, count: 1 };
        }
        let mut len = room();
        if !self.geometry().crowded {
            let half = (block_len / 2).next_power_of_two().clamp(SHORTEST_HALF, LONGEST_HALF);
            len = len.min(half.max(unit));
        }
        if block_len <= len {
            return Chunks { len: block_len, count: 1 };
        }
        len -= len % if LINE.is_multiple_of(unit) { LINE } else { unit };
        Chunks { len, count: block_len.div_ceil(len) }
    }

    /// How a block is cut that has its posts to itself.
    #[inline(always)]
    pub fn cut_whole(&self, len: usize) -> Chunks {
        self.cut(len, || self.geometry().buffer_len, 1)
    }

    /// Says how many bytes this member is about to post. Many would push the caller's own out of the cache.
    #[inline(always)]
    pub fn expect_to_post(&self, len: usize) {
        const MANY: usize = 256 << 10;
        const WINDOW: usize = 8;
        if len >= MANY {
            self.reuse.set(Reuse::Soonest { window: WINDOW });
        }
    }

    #[inline(always)]
    pub fn header(&self, block_len: usize) -> Header {
        Header::new(self.signature, block_len)
    }

    #[inline(always)]
    pub fn demand(&self, label: Label, readers: Readers<'_>, len: usize) -> Demand {
        assert!(len <= self.geometry().buffer_len);
        let reader = if let Readers::Only(member) = readers { Some(self.site.place(member)) } else { None };
        let cell = self.segment.cell_id(self.segment.me, reader, label.cell);
        Demand { stage: self.name.id, label, cell, len, readers: readers.len(), reuse: self.reuse.get() }
    }

    /// Where `writer` makes a post, and what it calls it.
    #[inline(always)]
    pub fn locate(&self, writer: usize, source: Source) -> (CellId, Label) {
        let (reader, label) = match source {
            Source::ForAny(index) => (None, self.name.label(index)),
            Source::ForMe(label) => (Some(self.segment.me), label),
        };
        (self.segment.cell_id(self.site.place(writer), reader, label.cell), label)
    }

    /// True if the stage's next post has been made already.
    #[inline(always)]
    pub fn skip_post(&self) -> bool {
        self.posts_made.replace(self.posts_made.get().saturating_sub(1)) > 0
    }

    /// Makes a post, unless there is no room for it now. `fill` is given room for `len` bytes.
    #[inline(always)]
    pub fn try_post(&self, demand: &Demand, header: Header, fill: impl FnOnce(Span)) -> Result<(), Blocker> {
        let claim = self.site.host.claim(demand)?;
        fill(Span::new(claim.data, demand.len));
        claim.publish(self.segment, demand.label.tag, header, demand.len);
        self.bytes_posted.set(self.bytes_posted.get() + demand.len as u64);
        Ok(())
    }

    /// Makes a post that is a chunk of a block of `block_len`. `fill` is given room for `len` bytes.
    #[inline(always)]
    pub fn post(
        &self,
        label: Label,
        readers: Readers<'a>,
        block_len: usize,
        len: usize,
        mut fill: impl FnMut(Span),
    ) -> impl Future<Output = ()> {
        poll_fn(
            #[inline(always)]
            move |context| {
                if self.skip_post() {
                    return Poll::Ready(());
                }
                let (demand, header) = (self.demand(label, readers, len), self.header(block_len));
                let Err(blocker) = self.try_post(&demand, header, &mut fill) else { return Poll::Ready(()) };
                Driver::with(context, |driver| {
                    self.wait_or_spill(driver, &demand, readers, blocker).map(|draft| {
                        fill(draft.room);
                        self.finish_draft(driver, draft, header);
                    })
                })
            },
        )
    }

    /// Posts one chunk of a block.
    #[inline(always)]
    pub fn post_chunk(&self, index: usize, readers: Others, block_len: usize, chunk: Span) -> impl Future<Output = ()> {
        self.post(self.name.label(index), readers.into(), block_len, chunk.len, move |room| self.put(chunk, room))
    }

    /// Begins a post of `len` bytes, for one who must wait for others while filling it.
    pub fn draft(&self, label: Label, readers: Readers<'a>, len: usize) -> impl Future<Output = Draft<'a>> {
        poll_fn(move |context| {
            let demand = self.demand(label, readers, len);
            match self.site.host.claim(&demand) {
                Ok(claim) => {
                    let room = Span::new(claim.data, len);
                    Poll::Ready(Draft { room, label, readers, medium: Medium::Segment(claim) })
                }
                Err(blocker) => Driver::with(context, |driver| self.wait_or_spill(driver, &demand, readers, blocker)),
            }
        })
    }

    pub async fn publish(&self, draft: Draft<'a>, header: Header) {
        Driver::ask(|driver| self.finish_draft(driver, draft, header)).await;
    }

    fn finish_draft(&self, driver: &mut Driver<'_>, draft: Draft<'a>, header: Header) {
        let Draft { room, label, readers, medium } = draft;
        self.bytes_posted.set(self.bytes_posted.get() + room.len as u64);
        match medium {
            Medium::Segment(claim) => claim.publish(self.segment, label.tag, header, room.len),
            Medium::Message(message) => driver.spill(label.tag, &readers.to_vec(), header, message, room.len),
        }
    }

    #[cold]
    fn wait_or_spill(
        &self,
        driver: &mut Driver<'_>,
        demand: &Demand,
        readers: Readers<'a>,
        blocker: Blocker,
    ) -> Poll<Draft<'a>> {
        if blocker != Blocker::Overdue {
            return driver.suspend(Awaited::room(*demand, readers.among(self), blocker));
        }
        driver.limit_spills().map(|()| {
            let mut message = Scratch::default();
            let room = message.span(LINE + demand.len).part(LINE, demand.len);
            Draft { room, label: demand.label, readers, medium: Medium::Message(message) }
        })
    }

    /// Waits for a post of `writer`'s.
    #[inline(always)]
    pub fn read(&self, writer: usize, source: Source) -> impl Future<Output = Post<'a>> {
        poll_fn(
            #[inline(always)]
            move |context| {
                let (cell, Label { tag, .. }) = self.locate(writer, source);
                let post = if self.segment.cell(cell).tag.load(Acquire) == tag.with(State::Posted) {
                    Post::open(self.segment, cell, tag)
                } else {
                    std::task::ready!(Driver::with(context, |driver| driver.await_post(writer, cell, tag)))
                };
                if post.header.with(Form::Inline) == self.header(post.block_len()) {
                    return Poll::Ready(post);
                }
                let (theirs, own) = (post.header.signature(), self.header(0).signature());
                Driver::with(context, |driver| driver.signatures_differ(writer, theirs, own)).map(|()| post)
            },
        )
    }

    /// The header of a post, if that is in its cell now.
    pub fn peek(&self, writer: usize, source: Source) -> Option<Header> {
        let (id, label) = self.locate(writer, source);
        let cell = self.segment.cell(id);
        (cell.tag.load(Acquire) == label.tag.with(State::Posted)).then(|| Header(cell.header.load(Relaxed)))
    }

    /// Reads a post that must be a chunk of a block of `block_len`, as those of a reduction must.
    #[inline(always)]
    pub async fn read_exactly(&self, writer: usize, source: Source, block_len: usize) -> Post<'a> {
        let post = self.read(writer, source).await;
        if post.block_len() != block_len {
            let cause = "it has another number of bytes";
            poll_fn(|context| Driver::with(context, |driver| driver.mismatch::<()>(writer, cause))).await;
        }
        post
    }

    /// The part of `block` that the `sent` bytes of `writer` fill.
    #[inline(always)]
    pub fn accept(&self, writer: usize, sent: usize, block: Span) -> impl Future<Output = Span> {
        poll_fn(move |context| {
            if sent == block.len {
                return Poll::Ready(block);
            }
            Driver::with(context, |driver| driver.lengths_differ(writer, sent, block.len)).map(|()| block.part(0, sent))
        })
    }

    /// Copies a chunk of the caller's memory to the start of `room`, as far as it fits.
    #[inline(always)]
    pub fn put(&self, chunk: Span, room: Span) {
        // SAFETY: the stage's spans are valid, and the room in a post is no part of the caller's memory.
        unsafe { chunk.part(0, room.len).pack(room.address()) };
    }

    /// Fills a chunk of the caller's memory from `offset` in a post.
    #[inline(always)]
    pub fn get(&self, post: &Post<'_>, offset: usize, chunk: Span) {
        assert!(offset + chunk.len <= self.geometry().buffer_len);
        // SAFETY: the stage's spans are valid, and a post is readable for the length of a buffer.
        unsafe { chunk.unpack(post.data.add(offset)) };
    }

    /// Whether outputs of this length at so many members leave the caches before anyone can read them.
    pub fn outgrows_caches(&self, len: usize, members: usize) -> bool {
        const OWN_CACHE: usize = 2 << 20;
        const SHARED_CACHE: usize = 32 << 20;
        len >= OWN_CACHE && len.saturating_mul(members) >= SHARED_CACHE
    }

    /// Fills a plain chunk of such an output from a post's `data`, without fetching the lines that it overwrites.
    pub fn stream(&self, data: Span, chunk: Span) {
        assert!(chunk.is_plain() && chunk.len <= data.len);
        // SAFETY: the stage's spans are valid, and a post is no part of the caller's memory.
        unsafe { SharedSegment::stream(data.address(), chunk.address(), chunk.len) };
    }

    /// Copies between two spans of the caller's memory, or of posts.
    #[inline(always)]
    pub fn copy(&self, from: Span, to: Span) {
        // SAFETY: the stage's spans are valid, and an input and an output are the same or apart.
        unsafe { to.copy_from(from) };
    }

    #[inline(always)]
    pub fn combine(&self, operator: &Operator, left: Span, right: Span, result: Span) {
        if result.len > 0 {
            // SAFETY: each is a chunk of the stage's buffers or of a post, cut to the same length, and the result is
            // one of the operands or apart from both.
            unsafe { operator.apply(result.address(), left.address(), right.address(), result.len) };
        }
    }

    /// The next stage's post in that row then takes no trip to the cores that read the last one in its cell.
    #[inline(always)]
    pub fn prefetch_next_cell(&self, cell: CellId) {
        SharedSegment::prefetch_to_write(post::in_next_stage(self.segment, cell));
    }

    /// Ends the stage, and gives the bytes that it has posted.
    #[inline(always)]
    pub fn finish(&self) -> u64 {
        self.prefetch_next_cell(self.segment.cell_id(self.segment.me, None, self.name.label(0).cell));
        self.bytes_posted.get()
    }
}
