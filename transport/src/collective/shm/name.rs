//! How writers and readers agree on where a post is and what it is called, with no word between them.

#![deny(unsafe_code)]

use crate::collective::call::KINDS;

/// Each stage begins so many cells after the last, which leaves room for the later posts of that one. It is odd, so
/// that stages use every cell in turn.
pub(super) const CELLS_PER_STAGE: usize = 33;
const CELLS_PER_SERIES: usize = 9;

/// Stages that follow each other in the same order at all who take part in them.
#[derive(Clone, Copy)]
pub(crate) enum Series {
    /// Of blocking calls, by their kind.
    Blocking(usize),
    /// What blocking calls of one kind move from one member to another. Calls that move nothing there do not count.
    Pair(usize),
    /// The first or the second stage on this host of non-blocking calls, or of the runs of one plan.
    Started { plan: Option<u64>, stage: usize },
}

/// What all members of a group know a stage by.
#[derive(Clone, Copy)]
pub(super) struct Name {
    /// The same for all stages of its group and series.
    pub series: u64,
    pub id: u64,
    first_cell: usize,
}

/// What a post is known by.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub tag: Tag,
    /// Its cell, if a row had no end.
    pub cell: usize,
    pub series: u64,
}

impl Name {
    #[inline(always)]
    pub fn new(group: u64, series: Series, number: u64) -> Self {
        let series = match series {
            Series::Blocking(kind) => kind,
            Series::Pair(kind) => KINDS + kind,
            Series::Started { plan, stage } => 2 * KINDS + 2 * plan.unwrap_or(0) as usize + stage,
        };
        let first_cell = ((group >> 32) as usize)
            .wrapping_add(series.wrapping_mul(CELLS_PER_SERIES))
            .wrapping_add((number as usize).wrapping_mul(CELLS_PER_STAGE));
        let series = group.wrapping_add((series as u64).wrapping_mul(0xd6e8_feb8_6659_fd93));
        Self { series, id: series.wrapping_add(number.wrapping_mul(0x9e37_79b9_7f4a_7c15)), first_cell }
    }

    /// Another name that follows from it, for each number but 0.
    #[inline(always)]
    pub fn variant(self, number: usize) -> Self {
        let id = self.id.wrapping_add((number as u64).wrapping_mul(0x94d0_49bb_1331_11eb));
        Self { id, first_cell: self.first_cell.wrapping_add(number * CELLS_PER_SERIES), ..self }
    }

    /// Of a member's post `index` in the row that any may read.
    #[inline(always)]
    pub fn label(self, index: usize) -> Label {
        self.numbered(index, 2 * index as u64)
    }

    /// Of a member's post `index` in the row for one reader.
    #[inline(always)]
    pub fn pair_label(self, index: usize) -> Label {
        self.numbered(index, 2 * index as u64 + 1)
    }

    #[inline(always)]
    fn numbered(self, index: usize, number: u64) -> Label {
        let tag = Tag(self.id.wrapping_add(number.wrapping_mul(0xc2b2_ae3d_27d4_eb4f)) << State::BITS);
        Label { tag, cell: self.first_cell.wrapping_add(index), series: self.series }
    }
}

/// Tells a post from all others. In its cell, the lowest bits say what has become of the post.
#[derive(Clone, Copy)]
pub(super) struct Tag(u64);

/// Only a post for one reader ever leaves the state `Posted`, and only an offer reaches those after `Read`.
#[derive(Clone, Copy, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub(super) enum State {
    Posted = 1,
    /// The cell is free again.
    Read = 2,
    /// The reader asks the writer to copy a part.
    Asked = 3,
    Writing = 4,
    Written = 5,
    /// The reader wants this block posted.
    Refused = 6,
    /// The kernel does not let the reader reach the writer's memory.
    Forbidden = 7,
    /// The writer's call has failed.
    Withdrawn = 0,
}

impl State {
    const BITS: u32 = 3;
}

impl Tag {
    #[inline(always)]
    pub fn with(self, state: State) -> u64 {
        self.0 | state as u64
    }

    /// `None` if the word is another post's.
    pub fn state_in(self, word: u64) -> Option<State> {
        zerocopy::try_transmute!(u8::try_from(word ^ self.0).ok()?).ok()
    }

    /// The tag of the message, if the post is spilled.
    pub fn of_message(self) -> u64 {
        self.with(State::Posted)
    }

    /// Of a cell that has never been used.
    pub const NONE: Self = Self(0);
}
