//! The collectives of a segment that only move bytes. Each byte is copied in once, and out by whoever wants it.
//!
//! A post says how long its block is, so a reader follows its writer's lengths and needs no agreement beforehand.

use std::mem;
use std::ops::Range;

use super::post::{Chunks, Others, Stage};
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
            let (chunks, everyone) = (self.cut_whole(buffer.len), self.root_or_all(None));
            return (0..chunks.count)
                .try_for_each(|index| self.post_chunk(index, &everyone, buffer.len, chunks.of(buffer, index)));
        }
        let mut index = 0;
        while self.read_chunk(root, index, buffer)? {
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
        let (chunks, readers) = (self.cut_whole(input.len), self.root_or_all(root));
        let has_output = root.is_none_or(|root| root == self.me);
        let write = |stage: &mut Self, index| {
            if readers.len() > 0 {
                stage.post_chunk(index, &readers, input.len, chunks.of(input, index))?;
            }
            if has_output {
                stage.copy(chunks.of(input, index), chunks.of(blocks.of(output, stage.me), index));
            }
            Ok(())
        };
        let writers = self.others(0..if has_output { self.size } else { 0 });
        self.exchange(chunks.count, write, &writers, |stage, writer, index| {
            stage.read_chunk(writer, index, blocks.of(output, writer))
        })
    }

    /// Each of `writers` gives every member its block of `input`. `output` says where each writer's block goes.
    ///
    /// The blocks are equal, and a post has a chunk of each, side by side.
    #[inline(always)]
    pub(super) fn scatter(
        &mut self,
        writers: Range<usize>,
        input: Memory,
        blocks: Blocks<'_>,
        output: impl Fn(usize) -> Span,
    ) -> Result<(), Stopped> {
        let (me, size, everyone, len) = (self.me, self.size, self.root_or_all(None), blocks.longest());
        let cut = |stage: &Self, len| stage.cut(len, || stage.geometry().buffer_len / size, 1);
        let chunks = cut(self, len);

        let write = |stage: &mut Self, index| {
            stage.post(index, &everyone, len, size * chunks.len, |stage, room| {
                for reader in everyone.iter() {
                    stage.put(chunks.of(blocks.of(input, reader), index), chunks.of(room, reader));
                }
                Ok(())
            })?;
            stage.copy(chunks.of(blocks.of(input, me), index), chunks.of(output(me), index));
            Ok(())
        };
        let read = |stage: &mut Self, writer, index| {
            let post = stage.read(writer, index)?;
            let chunks = cut(stage, post.block_len);
            let block = stage.accept(writer, post.block_len, output(writer))?;
            stage.get(&post, me * chunks.len, chunks.of(block, index));
            Ok(index + 1 < chunks.count)
        };
        let own_chunks = if writers.contains(&me) { chunks.count } else { 0 };
        self.exchange(own_chunks, write, &self.others(writers), read)
    }

    /// How a block is cut that has its posts to itself.
    #[inline(always)]
    fn cut_whole(&self, len: usize) -> Chunks {
        self.cut(len, || self.geometry().buffer_len, 1)
    }

    /// Reads a chunk of `writer`'s one block into `block`, and says whether more follow.
    #[inline(always)]
    fn read_chunk(&mut self, writer: usize, index: usize, block: Span) -> Result<bool, Stopped> {
        let post = self.read(writer, index)?;
        let chunks = self.cut_whole(post.block_len);
        let block = self.accept(writer, post.block_len, block)?;
        self.get(&post, 0, chunks.of(block, index));
        Ok(index + 1 < chunks.count)
    }

    /// The part of `block` that the `sent` bytes of `writer` fill.
    #[inline(always)]
    fn accept(&mut self, writer: usize, sent: usize, block: Span) -> Result<Span, Stopped> {
        if sent != block.len {
            self.caller.lengths_differ(self.team.rank_of(writer), sent, block.len)?;
        }
        Ok(block.part(0, sent))
    }

    /// Writes this member's chunks, and some chunks behind them, reads those of `writers`. `read` says whether its
    /// writer has more.
    #[inline(always)]
    fn exchange(
        &mut self,
        own_chunks: usize,
        mut write: impl FnMut(&mut Self, usize) -> Result<(), Stopped>,
        writers: &Others,
        mut read: impl FnMut(&mut Self, usize, usize) -> Result<bool, Stopped>,
    ) -> Result<(), Stopped> {
        let lag = self.lag(own_chunks);
        for index in 0..own_chunks.min(lag + 1) {
            write(self, index)?;
        }
        for writer in writers.iter() {
            if read(self, writer, 0)? {
                self.state.unfinished_writers.push(writer);
            }
        }
        let mut index = 1;
        while index + lag < own_chunks || !self.state.unfinished_writers.is_empty() {
            if index + lag < own_chunks {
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
