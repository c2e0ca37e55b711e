//! The collectives that only move bytes, through posts that any member may read. Each byte is copied in once, and out
//! by whoever wants it.
//!
//! A post says how long its block is, so a reader follows its writer's lengths and needs no agreement beforehand. A
//! block that does better in an [exchange](super::exchange) is only announced, by a post with no bytes.

use std::ops::Range;

use super::exchange::Exchange;
use super::offer;
use super::stage::{Source, Stage};
use crate::collective::memory::Span;
use crate::collective::{Blocks, Memory};

/// Longer blocks gain by being cut, so that their readers copy while their writers do.
const LONGEST_BUNDLED: usize = 4 << 10;

impl Stage<'_> {
    pub(super) async fn barrier(&self) {
        self.post_chunk(0, self.everyone(), 0, Span::EMPTY).await;
        for writer in self.everyone().iter() {
            self.read(writer, Source::ForAny(0)).await;
        }
    }

    /// With one reader, a post has no copy to save.
    fn is_exchanged(&self, len: usize, writers: &Range<usize>) -> bool {
        self.size == 2 && len >= offer::shortest(self.geometry(), writers.len() == 1)
    }

    /// Each of `writers` gives its `input` to all. `output` says where each writer's goes.
    pub(super) async fn spread(
        &self,
        writers: Range<usize>,
        input: Span,
        output: impl Fn(usize) -> Span,
        exchange: &mut Exchange<'_>,
    ) {
        let (me, everyone, chunks) = (self.me, self.everyone(), self.cut_whole(input.len));
        let mut own_chunks = if writers.contains(&me) { chunks.count } else { 0 };
        if own_chunks > 0 && self.is_exchanged(input.len, &writers) {
            self.post_chunk(0, everyone, input.len, Span::EMPTY).await;
            everyone.iter().for_each(|reader| exchange.send(self, reader, input));
            exchange.keep(self, input, output(me));
            own_chunks = 0;
        }
        self.expect_to_post(input.len);

        // A member reads some chunks behind those that it writes.
        let lag = self.lag(own_chunks);
        let (mut written, mut index) = (0, 0);
        let mut unfinished = Vec::new();
        while index == 0 || written < own_chunks || !unfinished.is_empty() {
            while written < own_chunks.min(index + lag + 1) {
                self.post_chunk(written, everyone, input.len, chunks.of(input, written)).await;
                self.copy(chunks.of(input, written), chunks.of(output(me), written));
                written += 1;
            }
            let first_time = self.others(if index == 0 { writers.clone() } else { 0..0 });
            for writer in first_time.iter().chain(std::mem::take(&mut unfinished)) {
                let post = self.read(writer, Source::ForAny(index)).await;
                if self.is_exchanged(post.block_len(), &writers) {
                    exchange.receive(self, writer, output(writer));
                    continue;
                }
                let block = self.accept(writer, post.block_len(), output(writer)).await;
                let chunks = self.cut_whole(post.block_len());
                if self.outgrows_caches(post.block_len() * writers.len(), self.size) && block.is_plain() {
                    self.stream(Span::new(post.data, chunks.len), chunks.of(block, index));
                } else {
                    self.get(&post, 0, chunks.of(block, index));
                }
                if index + 1 < chunks.count {
                    unfinished.push(writer);
                }
            }
            index += 1;
        }
    }

    /// Whether one post takes a block of this length for each member.
    #[inline(always)]
    pub(super) fn is_bundled(&self, len: usize) -> bool {
        (len <= LONGEST_BUNDLED || self.geometry().crowded)
            && len.saturating_mul(self.size) <= self.geometry().buffer_len
    }

    /// Puts the other members' blocks side by side.
    #[inline(always)]
    pub(super) fn bundle(&self, input: Memory, len: usize, room: Span) {
        for reader in self.everyone().in_order() {
            self.put(Blocks::Equal(len).of(input, reader), room.part(reader * len, len));
        }
    }

    /// Each of `writers` gives every member its block of `input`, of `len` bytes. `output` says where each writer's goes.
    pub(super) async fn scatter(
        &self,
        writers: Range<usize>,
        input: Memory,
        len: usize,
        output: impl Fn(usize) -> Span,
        exchange: &mut Exchange<'_>,
    ) {
        let (me, everyone, block) = (self.me, self.everyone(), |member| Blocks::Equal(len).of(input, member));
        if writers.contains(&me) && self.is_bundled(len) {
            let fill = |room| self.bundle(input, len, room);
            self.post(self.name.label(0), everyone.into(), len, self.size * len, fill).await;
            self.copy(block(me), output(me));
        } else if writers.contains(&me) {
            self.post_chunk(0, everyone, len, Span::EMPTY).await;
            everyone.iter().for_each(|reader| exchange.send(self, reader, block(reader)));
            exchange.keep(self, block(me), output(me));
        }
        for writer in self.others(writers).iter() {
            let post = self.read(writer, Source::ForAny(0)).await;
            if self.is_bundled(post.block_len()) {
                self.get(&post, me * post.block_len(), self.accept(writer, post.block_len(), output(writer)).await);
            } else {
                exchange.receive(self, writer, output(writer));
            }
        }
    }
}
