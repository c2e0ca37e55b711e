//! Collectives among the members of one host, through a segment that all of them map.
//!
//! The members go through the same numbered *rounds*. In a round each may *post* some bytes, which any other may read
//! until it *releases* the round. Every flag has one writer, so there is no lock and no locked instruction.

mod board;
mod moving;
mod reducing;
mod session;
mod waiting;

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

pub(crate) use board::{Board, Geometry};
pub(crate) use session::Session;
pub(crate) use waiting::{Stopped, Vigil};

use super::call::Span;
use super::{Blocks, Collective};

impl Session<'_> {
    /// Plays this member's part. A root is a place among the host's members.
    ///
    /// # Safety
    /// The collective has been checked, its operator [fits](Board::fits), and its pointers are valid.
    pub unsafe fn run(&mut self, collective: &Collective<'_>) -> Result<(), Stopped> {
        let (me, size) = (self.me(), self.size());
        match *collective {
            Collective::Barrier => self.sign(0, 0, 0).barrier(),
            Collective::Broadcast { root, buffer, len } => {
                self.sign(1, root, len).broadcast(root, Span::new(buffer, len))
            }
            Collective::Reduce { root, ref operands } => {
                self.sign(2, root, operands.len).reduce(operands, if me == root { size } else { 0 }, Some(root))
            }
            Collective::Allreduce(ref operands) => self.sign(3, 0, operands.len).reduce(operands, size, None),
            Collective::Scan(ref operands) => self.sign(4, 0, operands.len).scan(operands, me + 1),
            Collective::ExclusiveScan(ref operands) => self.sign(5, 0, operands.len).scan(operands, me),
            Collective::ReduceScatter { input, blocks, output, ref operator } => {
                self.sign(6, 0, blocks.longest()).reduce_scatter(input, blocks, output, operator)
            }
            Collective::Gather { root, input, len, output, blocks } => {
                let expected = (0..if me == root { size } else { 0 }).map(|from| (from, blocks.len_of(from)));
                let longest = self.agree_on_longest(blocks, [(root, len)], expected)?;
                let output = (me == root).then_some((output, blocks));
                self.sign(7, root, longest).gather(Span::new(input, len), output, me != root, longest)
            }
            Collective::Scatter { root, input, blocks, output, len } => {
                let sent = (0..if me == root { size } else { 0 }).map(|to| (to, blocks.len_of(to)));
                let longest = self.agree_on_longest(blocks, sent, [(root, len)])?;
                self.sign(8, root, longest).scatter(root, (input, blocks), Span::new(output, len), longest)
            }
            Collective::Allgather { input, output, blocks } => {
                let (input, longest) = (Span::new(input, blocks.len_of(me)), blocks.longest());
                let lengths = match blocks {
                    Blocks::Equal(len) => len,
                    Blocks::Varied(_) => sum((0..size).map(|from| (from, 0, blocks.len_of(from)))) as usize,
                };
                self.sign(9, 0, lengths).gather(input, Some((output, blocks)), true, longest)
            }
            Collective::Alltoall { input, sent, output, received } => {
                let [out, back] =
                    [sent, received].map(|blocks| (0..size).map(move |other| (other, blocks.len_of(other))));
                let longest = self.agree_on_longest(sent, out, back)?;
                self.sign(10, 0, longest).alltoall((input, sent), (output, received), longest)
            }
        }
    }

    /// The longest block of any member, which sets the number of rounds. The lists pair other members with lengths.
    #[inline(always)]
    fn agree_on_longest(
        &mut self,
        blocks: Blocks<'_>,
        sent: impl IntoIterator<Item = (usize, usize)>,
        expected: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<usize, Stopped> {
        if let Blocks::Equal(len) = blocks {
            return Ok(len);
        }
        let (me, mut longest) = (self.me(), 0);
        let sent = sum(sent.into_iter().inspect(|&(_, len)| longest = longest.max(len)).map(|(to, len)| (me, to, len)));
        let expected = sum(expected.into_iter().map(|(from, len)| (from, me, len)));
        self.sign(11, 0, 0).settle_lengths(longest, sent.wrapping_sub(expected))
    }
}

/// Adds up a hash of each block's sender, receiver and length.
fn sum(blocks: impl Iterator<Item = (usize, usize, usize)>) -> u64 {
    blocks.map(|block| FixedState::default().hash_one(block)).fold(0, u64::wrapping_add)
}
