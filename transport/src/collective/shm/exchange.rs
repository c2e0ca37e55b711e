//! Blocks that each go from one member to one other, in the rows that pairs have to themselves.
//!
//! Only those two know of a block. So a member waits for none that has nothing for it, and one with no part in a
//! blocking call may leave it out.
//!
//! The members pair up in rounds, and both sides put posts in order by round and index. A member waits to make a post
//! only when it has read all that come before, and reads one only when it has made all up to it. So the first post that
//! is outstanding can always be made and read, and a block is sent before it is overwritten in place.

use smallvec::SmallVec;

use super::name::{Label, Name, Series};
use super::offer::{self, Help, Offer};
use super::post::Form;
use super::stage::{Readers, Source, Stage};
use crate::collective::memory::Span;
use crate::collective::sparse::Direction;

/// A block that is posted after all, since its offer was refused, has indices from here on.
const FIRST_RETRY: usize = 1 << 30;

/// How many blocks one series of blocking calls has moved to and from a member, by [`Direction`].
pub(super) type PairCount = [u32; 2];

/// What names the blocks.
pub(super) enum Counts<'a> {
    /// Every member makes every call, so the stage's name will do.
    ByCall,
    /// The list is by member, and empty until it is needed.
    ByPair { group: u64, series: usize, counts: &'a mut Vec<PairCount> },
}

impl Counts<'_> {
    #[inline(always)]
    pub fn are_ready(&self) -> bool {
        !matches!(self, Self::ByPair { counts, .. } if counts.is_empty())
    }

    /// Whether every member makes every call.
    #[inline(always)]
    pub fn are_by_call(&self) -> bool {
        matches!(self, Self::ByCall)
    }

    fn prepare(&mut self, size: usize) {
        if let Self::ByPair { counts, .. } = self {
            counts.resize(size, PairCount::default());
        }
    }

    /// The name of a block that follows `repeat` others of its stage, none of which has been [taken](Self::take_name).
    #[inline(always)]
    pub fn name(&self, stage: &Stage<'_>, member: usize, direction: Direction, repeat: usize) -> Name {
        let Self::ByPair { group, series, counts } = self else { return stage.name.variant(repeat) };
        let number = counts[member][direction as usize].wrapping_add(repeat as u32);
        Name::new(*group, Series::Pair(*series), number.into())
    }

    /// Counts a block and gives its name. Those of its stage that it follows have been taken.
    #[inline(always)]
    pub fn take_name(
        &mut self,
        stage: &Stage<'_>,
        member: usize,
        direction: Direction,
        repeat: impl Fn() -> usize,
    ) -> Name {
        let name = self.name(stage, member, direction, if self.are_by_call() { repeat() } else { 0 });
        if let Self::ByPair { counts, .. } = self {
            let count = &mut counts[member][direction as usize];
            *count = count.wrapping_add(1);
        }
        name
    }
}

/// One block.
#[derive(Clone, Copy)]
struct Leg {
    member: usize,
    round: usize,
    /// It is given once the blocks are in order.
    name: Name,
    span: Span,
    /// Whether the short path has posted it.
    is_sent: bool,
}

type Legs = SmallVec<[Leg; 2]>;

/// This member's blocks. Those to or from one member match in order.
pub(super) struct Exchange<'a> {
    pub counts: Counts<'a>,
    sends: Legs,
    receives: Legs,
    /// The long block that this member has for itself, and where it goes.
    own: Option<(Span, Span)>,
    /// Whether the blocks received overwrite those sent.
    pub is_in_place: bool,
}

impl<'a> Exchange<'a> {
    #[inline(always)]
    pub fn new(counts: Counts<'a>) -> Self {
        Self { counts, sends: Legs::new(), receives: Legs::new(), own: None, is_in_place: false }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty() && self.own.is_none()
    }

    pub fn send(&mut self, stage: &Stage<'_>, member: usize, span: Span) {
        let is_sent = stage.skip_post();
        self.sends.push(Leg { member, round: stage.round_with(member), name: stage.name, span, is_sent });
    }

    pub fn receive(&mut self, stage: &Stage<'_>, member: usize, span: Span) {
        self.receives.push(Leg { member, round: stage.round_with(member), name: stage.name, span, is_sent: false });
    }

    /// Has a block of this member's own copied. The last is left until the others are under way.
    pub fn keep(&mut self, stage: &Stage<'_>, from: Span, to: Span) {
        if from.memory != to.memory
            && let Some((from, to)) = self.own.replace((from, to))
        {
            stage.copy(from, to);
        }
    }

    fn put_in_order(&mut self, stage: &Stage<'_>) {
        self.counts.prepare(stage.size);
        for (legs, direction) in [(&mut self.sends, Direction::Send), (&mut self.receives, Direction::Receive)] {
            legs.sort_by_key(|leg| leg.round);
            for of_round in legs.chunk_by_mut(|a, b| a.round == b.round) {
                for (repeat, leg) in of_round.iter_mut().enumerate() {
                    leg.name = self.counts.take_name(stage, leg.member, direction, || repeat);
                }
            }
        }
    }
}

/// How far a member has got with its sends, or with its receives.
struct Cursor<'l> {
    legs: &'l mut [Leg],
    chunk: usize,
    /// Counts the posts of one round.
    index: usize,
    /// The index that labels a block's first chunk.
    first_index: usize,
}

impl<'l> Cursor<'l> {
    fn new(legs: &'l mut [Leg], first_index: usize) -> Self {
        Self { legs, chunk: 0, index: 0, first_index }
    }

    /// The next post's place in the order.
    #[inline(always)]
    fn turn(&self) -> (usize, usize) {
        (self.legs.first().map_or(usize::MAX, |leg| leg.round), self.index)
    }

    #[inline(always)]
    fn label(&self) -> Label {
        self.legs[0].name.pair_label(self.first_index + self.chunk)
    }

    fn is_last_of_round(&self) -> bool {
        self.legs.get(1).is_none_or(|next| next.round != self.legs[0].round)
    }

    /// Follows a post of a block that has so many.
    #[inline(always)]
    fn advance(&mut self, chunks: usize) {
        self.chunk += 1;
        self.index += 1;
        if self.chunk >= chunks {
            if self.is_last_of_round() {
                self.index = 0;
            }
            self.legs = &mut std::mem::take(&mut self.legs)[1..];
            self.chunk = 0;
        }
    }
}

impl<'a> Stage<'a> {
    #[inline(always)]
    fn round_with(&self, member: usize) -> usize {
        if self.me + member < self.size { self.me + member } else { self.me + member - self.size }
    }

    pub(super) async fn exchange(&self, exchange: &mut Exchange<'_>) {
        exchange.put_in_order(self);
        self.expect_to_post(exchange.sends.iter().map(|leg| leg.span.len).sum());
        for first_index in [0, FIRST_RETRY] {
            self.move_blocks(exchange, first_index).await;
            if exchange.is_empty() {
                break;
            }
        }
    }

    /// Between two rounds, puts a block first that can be taken whole now. Its writer may be waiting for that.
    fn prefer_arrived(&self, receives: &mut Cursor<'_>) {
        let legs = &*receives.legs;
        let is_alone = |at: usize| {
            [at.wrapping_sub(1), at + 1]
                .iter()
                .all(|&next| legs.get(next).is_none_or(|leg| leg.round != legs[at].round))
        };
        let has_come = |leg: &Leg| {
            let header = self.peek(leg.member, Source::ForMe(leg.name.pair_label(receives.first_index)));
            header.is_some_and(|header| header.form() == Form::Offer || self.cut_whole(header.block_len()).count == 1)
        };
        if receives.index == 0
            && let Some(at) = (0..legs.len()).find(|&at| is_alone(at) && has_come(&legs[at]))
        {
            receives.legs[..=at].rotate_right(1);
        }
    }

    /// Leaves in `exchange` the blocks whose offers were refused.
    async fn move_blocks(&self, exchange: &mut Exchange<'_>, first_index: usize) {
        let may_offer = first_index == 0 && !exchange.is_in_place;
        // A writer with nothing to receive has time to copy for its readers.
        let can_help = exchange.receives.is_empty();
        let help = if exchange.receives.len() > 1 { Help::All } else { Help::Half };
        let mut sends = Cursor::new(&mut exchange.sends, first_index);
        let mut receives = Cursor::new(&mut exchange.receives, first_index);
        let mut offers: Vec<(Leg, Offer<'a>)> = Vec::new();
        let mut shared_pulls = Vec::new();
        let mut refused = Legs::new();

        loop {
            while let Some(&leg) = sends.legs.first() {
                if leg.is_sent {
                    sends.advance(1);
                    continue;
                }
                let (label, reader, chunks) = (sends.label(), Readers::Only(leg.member), self.cut_whole(leg.span.len));
                let chunk = chunks.of(leg.span, sends.chunk);
                let is_offered = may_offer && sends.chunk == 0 && self.can_offer(leg.span, can_help);
                let demand = self.demand(label, reader, if is_offered { offer::LEN } else { chunk.len });
                let is_due = sends.turn() <= receives.turn();
                if is_offered {
                    if !is_due && self.site.host.outbox.lock().find_room(self.segment, &demand).is_err() {
                        break;
                    }
                    if let Some(offer) = self.offer(leg.member, label, leg.span, can_help).await {
                        offers.push((leg, offer));
                        sends.advance(1);
                        continue;
                    }
                }
                let fill = |room| self.put(chunk, room);
                if is_due {
                    self.post(label, reader, leg.span.len, chunk.len, fill).await;
                } else if is_offered || self.try_post(&demand, self.header(leg.span.len), fill).is_err() {
                    break;
                }
                if sends.chunk == 0 {
                    self.prefetch_next_cell(demand.cell);
                }
                sends.advance(chunks.count);
            }

            if sends.legs.is_empty() && self.geometry().crowded {
                self.prefer_arrived(&mut receives);
            }
            let Some(&leg) = receives.legs.first() else { break };
            let post = self.read(leg.member, Source::ForMe(receives.label())).await;
            let block = self.accept(leg.member, post.block_len(), leg.span).await;
            if post.header.form() != Form::Offer {
                let chunks = self.cut_whole(post.block_len());
                self.get(&post, 0, chunks.of(block, receives.chunk));
                receives.advance(chunks.count);
                continue;
            }
            let pull = self.pull(leg.member, receives.label(), (!exchange.is_in_place).then_some(block), help).await;
            // A later block from the same writer might need the offer's cell.
            if pull.has_asked() && receives.is_last_of_round() {
                shared_pulls.push((leg, pull));
            } else if !self.finish_pull(pull).await {
                refused.push(leg);
            }
            receives.advance(1);
        }

        if let Some((from, to)) = exchange.own.take() {
            self.copy(from, to);
        }
        for (leg, pull) in shared_pulls {
            if !self.finish_pull(pull).await {
                refused.push(leg);
            }
        }
        refused.sort_by_key(|leg| leg.round);
        exchange.receives = refused;
        exchange.sends.clear();
        for (leg, offer) in offers {
            if !self.finish_offer(offer).await {
                exchange.sends.push(leg);
            }
        }
    }
}
