//! Collectives among the members of one host, through a segment that all of them map.
//!
//! The members go through the same numbered *rounds*. In a round each may *post* some bytes, which any other may read
//! until it *releases* the round. Every flag has one writer, so there is no lock and no locked instruction.

mod board;
mod moving;
mod reducing;
mod session;
mod waiting;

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
                let (longest, output) = (self.agree_on_longest(blocks, len)?, (me == root).then_some((output, blocks)));
                self.sign(7, root, longest).gather(Span::new(input, len), output, me != root, longest)
            }
            Collective::Scatter { root, input, blocks, output, len } => {
                let longest = self.agree_on_longest(blocks, len)?;
                self.sign(8, root, longest).scatter(root, (input, blocks), Span::new(output, len), longest)
            }
            Collective::Allgather { input, output, blocks } => {
                let (input, longest) = (Span::new(input, blocks.len_of(me)), blocks.longest());
                self.sign(9, 0, longest).gather(input, Some((output, blocks)), true, longest)
            }
            Collective::Alltoall { input, sent, output, received } => {
                let longest = self.agree_on_longest(sent, sent.longest())?;
                self.sign(10, 0, longest).alltoall((input, sent), (output, received), longest)
            }
        }
    }

    /// The longest block of any member, which sets the number of rounds.
    #[inline(always)]
    fn agree_on_longest(&mut self, blocks: Blocks<'_>, mine: usize) -> Result<usize, Stopped> {
        match blocks {
            Blocks::Equal(len) => Ok(len),
            Blocks::Varied(_) => self.sign(11, 0, 0).maximum(mine),
        }
    }
}
