//! Writing and reading posts, which is all that the algorithms of a segment do.

use std::ops::Range;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use dapl_core::engine::{Futex, SharedSegment};

use super::outbox::Demand;
use super::segment::{CELLS, Geometry, LINE, Segment};
use super::wait::{self, Arrival};
use super::{Attachment, Host, State};
use crate::collective::call::KINDS;
use crate::collective::caller::{Caller, Stopped};
use crate::collective::memory::{Scratch, Span};
use crate::collective::stages::Team;

/// A header holds a length in its low 48 bits, then the call's signature, then this flag.
const SIGNATURE_SHIFT: u32 = 48;
const IN_BUFFER: u64 = 1 << 63;
/// Each stage begins so many cells after the last, which leaves room for the later posts of that one. It is odd, so
/// that stages use every cell in turn.
const CELLS_PER_STAGE: u64 = 33;

/// What all members of a group know a stage by.
pub(super) struct StageName {
    /// The tag of its first post.
    pub id: u64,
    pub first_cell: usize,
}

impl StageName {
    #[inline(always)]
    pub fn new(group: u64, series: usize, number: u64) -> Self {
        let cell = (group >> 32) + (series * (CELLS / KINDS)) as u64 + number * CELLS_PER_STAGE;
        let id = (number << KINDS.ilog2() | series as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { id: group.wrapping_add(id), first_cell: cell as usize % CELLS }
    }
}

/// The header of a post that lies in its cell.
#[inline(always)]
pub(super) fn header(signature: u16, block_len: usize) -> u64 {
    u64::from(signature) << SIGNATURE_SHIFT & !IN_BUFFER | block_len as u64
}

/// Counts a post as read by this process, which alone writes `reads`.
#[inline(always)]
pub(super) fn mark_read(reads: &AtomicU16, writer: &Futex) {
    reads.store(reads.load(Relaxed).wrapping_add(1), Release);
    writer.wake();
}

/// The next stage's post then takes no trip to the cores that read the last one in its cell.
#[inline(always)]
pub(super) fn prefetch_next_cell(segment: &Segment, first_cell: usize) {
    SharedSegment::prefetch_to_write(segment.cell(segment.me, first_cell + CELLS_PER_STAGE as usize).data.get().cast());
}

/// One stage of a call, as one member runs it. Members are named by their indices in the team.
///
/// Every span that its methods are given is valid until it is dropped, as [`new`](Self::new) requires.
pub(super) struct Stage<'a, 'c, 'p> {
    pub me: usize,
    pub size: usize,
    pub host: &'a Host,
    pub state: &'a mut State,
    pub caller: &'a mut Caller<'c, 'p>,
    pub team: Team<'a>,
    places: &'a [u32],
    id: u64,
    first_cell: usize,
    signature: u64,
}

/// The members in a range, without this one.
#[derive(Clone)]
pub(super) struct Others {
    range: Range<usize>,
    me: usize,
}

impl Others {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.range.len() - usize::from(self.range.contains(&self.me))
    }

    /// From the next member round, so that they do not all read the same one at once.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        let Range { start, end } = self.range;
        (start.max(self.me + 1)..end).chain(start..end.min(self.me))
    }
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

/// Another member's post. Dropping it tells its writer that this member has finished with it.
pub(super) struct Post<'a> {
    /// Readable for the length of a buffer, whatever the writer has put there.
    pub data: *const u8,
    /// The length of the block that it is a chunk of.
    pub block_len: usize,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Cell { reads: &'a AtomicU16, writer: &'a Futex },
    Message { _bytes: Scratch },
}

impl Drop for Post<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Origin::Cell { reads, writer } = self.origin {
            mark_read(reads, writer);
        }
    }
}

impl<'a, 'c, 'p> Stage<'a, 'c, 'p> {
    /// # Safety
    /// The buffers and the operator that the stage will be given are valid for as long as it lives.
    #[inline(always)]
    pub unsafe fn new(
        attachment: &'a mut Attachment,
        caller: &'a mut Caller<'c, 'p>,
        team: Team<'a>,
        signature: u16,
    ) -> Self {
        let Attachment { host, places, state } = attachment;
        state.stages[caller.series] += 1;
        let StageName { id, first_cell } =
            StageName::new(caller.membership.name, caller.series, state.stages[caller.series]);
        Self {
            me: team.me,
            size: team.size,
            host,
            id,
            first_cell,
            state,
            caller,
            team,
            places,
            signature: header(signature, 0),
        }
    }

    /// Waits for the spilled posts to leave, and tells those who wait for this member if the stage has failed.
    #[inline(always)]
    pub fn finish(&mut self, mut result: Result<(), Stopped>) -> Result<(), Stopped> {
        while let Some(run) = self.state.spills.pop_front() {
            result = self.caller.finish(run).and(result);
        }
        prefetch_next_cell(&self.host.segment, self.first_cell);
        result.inspect_err(|_| wait::publish_fault(&self.host.segment, self.caller.membership))
    }

    #[inline(always)]
    pub fn geometry(&self) -> &'a Geometry {
        &self.host.segment.geometry
    }

    #[inline(always)]
    pub fn place(&self, member: usize) -> usize {
        self.places[member] as usize
    }

    #[inline(always)]
    pub fn others(&self, range: Range<usize>) -> Others {
        Others { range, me: self.me }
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
        if block_len <= LINE {
            return Chunks { len: block_len, count: 1 };
        }
        let mut len = room();
        if !self.geometry().crowded {
            len = len.min((block_len / 2).next_power_of_two().max(SHORTEST_HALF).max(unit));
        }
        if block_len <= len {
            return Chunks { len: block_len, count: 1 };
        }
        len -= len % if LINE.is_multiple_of(unit) { LINE } else { unit };
        Chunks { len, count: block_len.div_ceil(len) }
    }

    #[inline(always)]
    fn tag(&self, index: usize) -> u64 {
        self.id.wrapping_add((index as u64).wrapping_mul(0xc2b2_ae3d_27d4_eb4f))
    }

    /// Makes post `index` of this stage, a chunk of a block of `block_len`. `fill` is given room for `len` bytes.
    #[inline(always)]
    pub fn post(
        &mut self,
        index: usize,
        readers: &Others,
        block_len: usize,
        len: usize,
        fill: impl FnOnce(&mut Self, Span) -> Result<(), Stopped>,
    ) -> Result<(), Stopped> {
        let segment = &self.host.segment;
        assert!(len <= segment.geometry.buffer_len);
        if std::mem::take(&mut self.state.has_posted) {
            return Ok(());
        }
        let cell = (self.first_cell + index) % CELLS;
        let demand = Demand { stage: self.id, cell, len, readers: readers.len() };
        let claimed = self.host.outbox().claim(segment, &demand);
        let room = match claimed {
            Ok(buffer) => Some(buffer),
            Err(_) => wait::for_room(self, &demand, readers)?,
        };

        let mut header = block_len as u64 | self.signature;
        let cell = segment.cell(segment.me, cell);
        let mut message = Scratch::default();
        let data = match room {
            Some(None) => cell.data.get().cast(),
            Some(Some(buffer)) => segment.buffer(segment.me, buffer),
            None => message.span(LINE + len).address().wrapping_add(LINE),
        };
        fill(self, Span::new(data, len))?;
        self.state.bytes_posted += len as u64;
        match room {
            None => return self.spill(index, readers, header, message, len),
            Some(None) => {}
            Some(Some(buffer)) => {
                // SAFETY: the cell is this thread's from its claim until its tag is written.
                unsafe { cell.data.get().cast::<u8>().write(buffer) };
                header |= IN_BUFFER;
            }
        }
        cell.header.store(header, Relaxed);
        cell.tag.store(self.tag(index), Release);
        segment.status(segment.me).posted.wake();
        Ok(())
    }

    /// Posts one chunk of a block.
    #[inline(always)]
    pub fn post_chunk(&mut self, index: usize, readers: &Others, block_len: usize, chunk: Span) -> Result<(), Stopped> {
        self.post(index, readers, block_len, chunk.len, |stage, room| {
            stage.put(chunk, room);
            Ok(())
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

    /// Copies between two spans of the caller's memory.
    #[inline(always)]
    pub fn copy(&self, from: Span, to: Span) {
        // SAFETY: the stage's spans are valid, and an input and an output are the same or apart.
        unsafe { to.copy_from(from) };
    }

    /// Sends a post as a message: its header in the first line, and then its `len` bytes.
    #[cold]
    fn spill(
        &mut self,
        index: usize,
        readers: &Others,
        header: u64,
        mut message: Scratch,
        len: usize,
    ) -> Result<(), Stopped> {
        let segment = &self.host.segment;
        let span = message.span(LINE + len);
        // SAFETY: the message begins with a line for the header.
        unsafe { span.address().cast::<[u64; 8]>().write([header, 0, 0, 0, 0, 0, 0, 0]) };
        segment.status(segment.me).has_spilled.store(1, Release);
        let ranks = readers.iter().map(|reader| self.team.rank_of(reader));
        self.state.spills.push_back(self.caller.send_to_all(self.tag(index), ranks, message, span.len)?);
        segment.status(segment.me).posted.wake();
        let is_window_full = self.state.spills.len() > segment.geometry.buffers;
        self.state.spills.pop_front_if(|_| is_window_full).map_or(Ok(()), |oldest| self.caller.finish(oldest))
    }

    /// Waits for post `index` of `writer`.
    #[inline(always)]
    pub fn read(&mut self, writer: usize, index: usize) -> Result<Post<'a>, Stopped> {
        let (segment, place, tag) = (&self.host.segment, self.place(writer), self.tag(index));
        let index = (self.first_cell + index) % CELLS;
        let cell = segment.cell(place, index);
        if cell.tag.load(Acquire) != tag
            && let Arrival::Message(len) = wait::for_post(self, writer, cell, tag)?
        {
            return self.read_spilled(writer, tag, len);
        }
        let header = cell.header.load(Relaxed);
        let mut data = cell.data.get().cast::<u8>();
        if header & IN_BUFFER != 0 {
            // SAFETY: the cell is published, and its writer leaves it alone until this member has read it.
            data = segment.buffer(place, unsafe { data.read() });
        }
        let origin =
            Origin::Cell { reads: &segment.read_counts(segment.me, place)[index], writer: &segment.status(place).read };
        self.open(writer, header, data, origin)
    }

    #[cold]
    fn read_spilled(&mut self, writer: usize, tag: u64, len: usize) -> Result<Post<'a>, Stopped> {
        let mut message = Scratch::default();
        let room = message.span(LINE + self.geometry().buffer_len);
        // SAFETY: the scratch is this function's own until the receive has ended.
        unsafe { self.caller.receive(tag, self.team.rank_of(writer), room.part(0, len.max(LINE))) }?;
        // SAFETY: the receive has filled at least the first line.
        let header = unsafe { room.address().cast::<u64>().read() };
        self.open(writer, header, room.address().wrapping_add(LINE), Origin::Message { _bytes: message })
    }

    #[inline(always)]
    fn open(&mut self, writer: usize, header: u64, data: *const u8, origin: Origin<'a>) -> Result<Post<'a>, Stopped> {
        let block_len = header & ((1 << SIGNATURE_SHIFT) - 1);
        let post = Post { data, block_len: block_len as usize, origin };
        if header & !IN_BUFFER != block_len | self.signature {
            return Err(self.caller.mismatch(self.team.rank_of(writer), "its collective or its root is another"));
        }
        Ok(post)
    }
}
