//! The collectives of a segment that only move bytes. Each byte is copied in once, and out by whoever wants it.
//!
//! A post says how long its block is, so a reader follows its writer's lengths and needs no agreement beforehand.

use std::mem;
use std::ops::Range;

use super::post::{Others, Pieces, Stage};
use crate::collective::caller::Stopped;
use crate::collective::memory::Span;
use crate::collective::{Blocks, Memory};

impl Stage<'_, '_, '_> {
    #[inline(always)]
    pub(super) fn barrier(&mut self) -> Result<(), Stopped> {
        let everyone = self.root_or_all(None);
        self.post(0, &everyone, 0, 0, |_, _| Ok(()))?;
        for writer in everyone.iter() {
            self.read(writer, 0)?;
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn broadcast(&mut self, root: usize, buffer: Span) -> Result<(), Stopped> {
        if self.me == root {
            let (pieces, everyone) = (self.cut_whole(buffer.len), self.root_or_all(None));
            return (0..pieces.count)
                .try_for_each(|index| self.post_piece(index, &everyone, buffer.len, pieces.of(buffer, index)));
        }
        let mut index = 0;
        while self.read_piece(root, index, buffer)? {
            index += 1;
        }
        Ok(())
    }

    /// To `root`, or if there is none, to everyone.
    #[inline(never)]
    pub(super) fn gather(
        &mut self,
        root: Option<usize>,
        input: Span,
        output: Memory,
        blocks: Blocks<'_>,
    ) -> Result<(), Stopped> {
        let (pieces, readers) = (self.cut_whole(input.len), self.root_or_all(root));
        let has_output = root.is_none_or(|root| root == self.me);
        let write = |stage: &mut Self, index| {
            if readers.len() > 0 {
                stage.post_piece(index, &readers, input.len, pieces.of(input, index))?;
            }
            if has_output {
                stage.copy(pieces.of(input, index), pieces.of(blocks.of(output, stage.me), index));
            }
            Ok(())
        };
        let writers = self.others(0..if has_output { self.size } else { 0 });
        self.exchange(pieces.count, write, &writers, |stage, writer, index| {
            stage.read_piece(writer, index, blocks.of(output, writer))
        })
    }

    /// Each of `writers` gives every member its block of `input`. `output` says where each writer's block goes.
    ///
    /// A post has a piece of every block, side by side. Varied blocks are followed by a table of their lengths.
    #[inline(always)]
    pub(super) fn scatter(
        &mut self,
        writers: Range<usize>,
        input: Memory,
        blocks: Blocks<'_>,
        output: impl Fn(usize) -> Span,
    ) -> Result<(), Stopped> {
        const ENTRY: usize = size_of::<usize>();
        let (me, size, everyone) = (self.me, self.size, self.root_or_all(None));
        let table_len = if matches!(blocks, Blocks::Varied(_)) { size * ENTRY } else { 0 };
        // In place, a block must be posted before it is overwritten. So writers with varied blocks cut them alike,
        // whatever their longest is.
        let cut = |stage: &Self, longest| {
            stage.cut(longest, || (stage.geometry().buffer_len - table_len) / size, 1, table_len == 0)
        };
        let longest = if writers.contains(&me) { blocks.longest() } else { 0 };
        let pieces = cut(self, longest);

        let write = |stage: &mut Self, index| {
            stage.post(index, &everyone, longest, size * pieces.len + table_len, |stage, room| {
                for reader in everyone.iter() {
                    let block = blocks.of(input, reader);
                    stage.put(pieces.of(block, index), pieces.of(room, reader));
                    if table_len > 0 {
                        let entry = Span::new(std::ptr::from_ref(&block.len).cast::<u8>(), ENTRY);
                        stage.put(entry, room.part(size * pieces.len + reader * ENTRY, ENTRY));
                    }
                }
                Ok(())
            })?;
            stage.copy(pieces.of(blocks.of(input, me), index), pieces.of(output(me), index));
            Ok(())
        };
        let read = |stage: &mut Self, writer, index| {
            let post = stage.read(writer, index)?;
            let pieces = cut(stage, post.block_len);
            let mut len = post.block_len;
            if table_len > 0 {
                let entry = Span::new(std::ptr::from_mut(&mut len).cast::<u8>(), ENTRY);
                stage.get(&post, size * pieces.len + me * ENTRY, entry);
            }
            let block = stage.accept(writer, len, output(writer))?;
            stage.get(&post, me * pieces.len, pieces.of(block, index));
            Ok(index + 1 < pieces.count)
        };
        let own_pieces = if writers.contains(&me) { pieces.count } else { 0 };
        self.exchange(own_pieces, write, &self.others(writers), read)
    }

    /// How a block is cut that has its posts to itself.
    #[inline(always)]
    fn cut_whole(&self, len: usize) -> Pieces {
        self.cut(len, || self.geometry().buffer_len, 1, true)
    }

    /// Reads a piece of `writer`'s one block into `block`, and says whether more follow.
    #[inline(always)]
    fn read_piece(&mut self, writer: usize, index: usize, block: Span) -> Result<bool, Stopped> {
        let post = self.read(writer, index)?;
        let pieces = self.cut_whole(post.block_len);
        let block = self.accept(writer, post.block_len, block)?;
        self.get(&post, 0, pieces.of(block, index));
        Ok(index + 1 < pieces.count)
    }

    /// The part of `block` that the `sent` bytes of `writer` fill.
    #[inline(always)]
    fn accept(&mut self, writer: usize, sent: usize, block: Span) -> Result<Span, Stopped> {
        if sent != block.len {
            self.caller.lengths_differ(self.team.rank_of(writer), sent, block.len)?;
        }
        Ok(block.part(0, sent))
    }

    /// Writes this member's pieces, and some pieces behind them, reads those of `writers`. `read` says whether its
    /// writer has more.
    #[inline(always)]
    fn exchange(
        &mut self,
        own_pieces: usize,
        mut write: impl FnMut(&mut Self, usize) -> Result<(), Stopped>,
        writers: &Others,
        mut read: impl FnMut(&mut Self, usize, usize) -> Result<bool, Stopped>,
    ) -> Result<(), Stopped> {
        let lag = self.lag(own_pieces);
        for index in 0..own_pieces.min(lag + 1) {
            write(self, index)?;
        }
        for writer in writers.iter() {
            if read(self, writer, 0)? {
                self.state.unfinished_writers.push(writer);
            }
        }
        let mut index = 1;
        while index + lag < own_pieces || !self.state.unfinished_writers.is_empty() {
            if index + lag < own_pieces {
                write(self, index + lag)?;
            }
            let mut unfinished = mem::take(&mut self.state.unfinished_writers);
            let mut result = Ok(());
            unfinished.retain(|&writer| {
                result.is_ok() && read(self, writer, index).inspect_err(|_| result = Err(Stopped)).unwrap_or(false)
            });
            self.state.unfinished_writers = unfinished;
            result?;
            index += 1;
        }
        Ok(())
    }
}
