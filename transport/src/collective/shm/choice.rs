//! Which algorithm a stage takes. A choice rests only on what all members are bound to agree on.

#![deny(unsafe_code)]

use super::exchange::{Counts, Exchange};
use super::offer;
use super::stage::Stage;
use crate::collective::memory::{Scratch, Span};
use crate::collective::sparse::Direction;
use crate::collective::{Blocks, Collective, Operands};

impl Stage<'_> {
    /// Plays this member's part.
    pub(super) async fn run(&self, collective: &Collective<'_>, counts: Counts<'_>, scratch: &mut Scratch) {
        let (me, size) = (self.me, self.size);
        let exchange = &mut Exchange::new(counts);
        match *collective {
            Collective::Barrier if self.suits_tree() => self.barrier_in_tree().await,
            Collective::Barrier => self.barrier().await,
            Collective::Broadcast { root, buffer, len } => {
                let buffer = Span::new(buffer, len);
                self.spread(root..root + 1, buffer, |_| buffer, exchange).await;
            }
            Collective::Reduce { root, ref operands } => self.reduce(operands, Some(root), scratch).await,
            Collective::Allreduce(ref operands) => self.reduce(operands, None, scratch).await,
            // Between two members, it only copies.
            Collective::ExclusiveScan(operands)
                if size == 2 && operands.len >= offer::shortest(self.geometry(), true) =>
            {
                let (input, output) = operands.spans();
                if me == 0 { exchange.send(self, 1, input) } else { exchange.receive(self, 0, output) }
            }
            Collective::Scan(ref operands) => self.scan(operands, true, scratch).await,
            Collective::ExclusiveScan(ref operands) => self.scan(operands, false, scratch).await,
            Collective::ReduceScatter { input, blocks, output, ref operator } => {
                if self.suits_ring(blocks.longest(), operator) {
                    self.reduce_scatter_in_ring(input, blocks, output, operator).await;
                } else {
                    self.reduce_scatter(input, blocks, output, operator, scratch).await;
                }
            }
            Collective::Allgather { input, output, blocks } => {
                let input = Span::new(input, blocks.len_of(me));
                if self.gathers_in_tree(blocks) {
                    self.allgather_in_tree(input, output, blocks).await;
                } else {
                    self.spread(0..size, input, |writer| blocks.of(output, writer), exchange).await;
                }
            }
            Collective::Scatter { root, input, blocks: Blocks::Equal(sent), output, len } => {
                self.scatter(root..root + 1, input, sent, |_| Span::new(output, len), exchange).await;
            }
            Collective::Alltoall { input, sent: Blocks::Equal(len), output, received } => {
                exchange.is_in_place = input == output;
                self.scatter(0..size, input, len, |writer| received.of(output, writer), exchange).await;
            }
            _ => self.list_blocks(collective, exchange),
        }
        if !exchange.is_empty() {
            self.exchange(exchange).await;
        }
    }

    async fn reduce(&self, operands: &Operands, root: Option<usize>, scratch: &mut Scratch) {
        // The other of two members could only take work off the root by waiting for it.
        let may_circulate = root.is_none() || self.size > 2;
        if self.reduces_in_tree(operands) {
            self.reduce_in_tree(operands, root).await;
        } else if may_circulate && self.suits_ring(operands.len / self.size, &operands.operator) {
            self.reduce_in_ring(operands, root).await;
        } else if self.is_direct(operands.len, root) {
            let folded = if root.is_none_or(|root| root == self.me) { self.size } else { 0 };
            self.fold_directly(operands, self.root_or_all(root), folded, scratch).await;
        } else {
            self.reduce_in_shares(operands, root, scratch).await;
        }
    }

    async fn scan(&self, operands: &Operands, inclusive: bool, scratch: &mut Scratch) {
        let folded = self.me + usize::from(inclusive);
        if self.scans_in_chain() {
            self.scan_in_chain(operands, inclusive).await;
        } else if self.is_direct(operands.len, None) {
            self.fold_directly(operands, self.others(self.me..self.size), folded, scratch).await;
        } else {
            self.scan_in_shares(operands, self.others(usize::from(!inclusive)..self.size), folded).await;
        }
    }

    /// For the calls in which a member may have few partners, or none.
    fn list_blocks(&self, collective: &Collective<'_>, exchange: &mut Exchange<'_>) {
        let is_started = exchange.counts.are_by_call();
        for leg in collective.legs(Direction::Send, self.me, self.size, is_started) {
            exchange.send(self, leg.member, leg.span);
        }
        for leg in collective.legs(Direction::Receive, self.me, self.size, is_started) {
            exchange.receive(self, leg.member, leg.span);
        }
        collective.each_own_block(self.me, |from, to| exchange.keep(self, from, to));
        exchange.is_in_place = collective.swaps_in_place(self.size);
    }
}
