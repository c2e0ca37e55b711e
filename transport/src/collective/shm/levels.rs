//! Short collectives on a large host, where reading every member's post would take too long.
//!
//! Data goes up a [tree](super::tree) in each member's post 0, and the result comes down one in its post 1.

use super::stage::{Draft, Readers, Source, Stage};
use super::tree::Tree;
use crate::collective::memory::Span;
use crate::collective::{Blocks, Memory, Operands};
use crate::reduce::Operator;

/// Up to so many members, one step in which each reads all the others beats several steps.
pub(crate) const FLAT: usize = 16;
/// Longer operands are better shared out, since a parent combines all of each child's.
const LONGEST_OPERAND: usize = 16 << 10;
/// Longer blocks fill the lines that they travel in, so that packing them saves no cache miss.
const LONGEST_BLOCK: usize = 32;

const UP: usize = 0;
const DOWN: usize = 1;

impl<'a> Stage<'a> {
    /// For a call whose result is the same in any order. Members that take turns on cores do best with the fewest steps.
    #[inline(always)]
    pub(super) fn suits_tree(&self) -> bool {
        self.size > FLAT && !self.geometry().crowded
    }

    /// Where the order shows in the result, where the members run plays no part in choosing it.
    #[inline(always)]
    pub(super) fn reduces_in_tree(&self, operands: &Operands) -> bool {
        self.size > FLAT && operands.len <= LONGEST_OPERAND && (self.suits_tree() || !operands.operator.is_exact())
    }

    #[inline(always)]
    pub(super) fn gathers_in_tree(&self, blocks: Blocks<'_>) -> bool {
        self.suits_tree() && blocks.longest() <= LONGEST_BLOCK
    }

    pub(super) async fn barrier_in_tree(&self) {
        let tree = &self.site.trees().by_distance;
        let draft = self.draft_upwards(tree, None, 0).await;
        for &child in &tree.children {
            self.read(child as usize, Source::ForAny(UP)).await;
        }
        self.spread_from_top(draft, 0, |_| {}).await;
    }

    /// To `root`, or if there is none, to everyone.
    pub(super) async fn reduce_in_tree(&self, operands: &Operands, root: Option<usize>) {
        let (trees, (input, output)) = (self.site.trees(), operands.spans());
        let tree = if operands.operator.is_exact() { &trees.by_distance } else { &trees.by_rank };
        if (self.me, root) == (0, Some(0)) {
            return self.fold_children(tree, &operands.operator, input, output).await;
        }
        let draft = self.draft_upwards(tree, root, input.len).await;
        self.fold_children(tree, &operands.operator, input, draft.room).await;
        if root.is_none() {
            return self.spread_from_top(draft, input.len, |result| self.copy(result, output)).await;
        }
        self.publish(draft, self.header(input.len)).await;
        if root == Some(self.me) {
            self.get(&self.read_exactly(0, Source::ForAny(DOWN), input.len).await, 0, output);
        }
    }

    async fn fold_children(&self, tree: &Tree, operator: &Operator, input: Span, result: Span) {
        let mut sum = input;
        for &child in &tree.children {
            let post = self.read_exactly(child as usize, Source::ForAny(UP), input.len).await;
            self.combine(operator, sum, Span::new(post.data, input.len), result);
            sum = result;
        }
        self.copy(sum, result);
    }

    /// Each post holds the blocks of a subtree, one after another.
    pub(super) async fn allgather_in_tree(&self, input: Span, output: Memory, blocks: Blocks<'_>) {
        let tree = &self.site.trees().by_rank;
        let len_of = |first, end| (first..end).map(|member| blocks.len_of(member)).sum::<usize>();
        let end = self.me + tree.weight;
        let draft = self.draft_upwards(tree, None, len_of(self.me, end)).await;
        self.put(input, draft.room);
        let mut offset = input.len;
        for (index, &child) in tree.children.iter().enumerate() {
            let len = len_of(child as usize, tree.children.get(index + 1).map_or(end, |&next| next as usize));
            let post = self.read_exactly(child as usize, Source::ForAny(UP), len).await;
            self.get(&post, 0, draft.room.part(offset, len));
            offset += len;
        }
        let unpack = |mut all: Span| {
            for block in (0..self.size).map(|member| blocks.of(output, member)) {
                self.copy(all, block);
                all = all.part(block.len, all.len);
            }
        };
        self.spread_from_top(draft, len_of(0, self.size), unpack).await;
    }

    /// Begins this member's post for its parent. At the top that is the result, for `root` or on its way down.
    async fn draft_upwards(&self, tree: &Tree, root: Option<usize>, len: usize) -> Draft<'a> {
        let (index, readers) = match tree.parent.or(root) {
            Some(reader) => (if tree.parent.is_some() { UP } else { DOWN }, self.root_or_all(Some(reader)).into()),
            None => (DOWN, Readers::Listed(&self.site.trees().by_distance.children)),
        };
        self.draft(self.name.label(index), readers, len).await
    }

    /// Publishes what [`draft_upwards`](Self::draft_upwards) began, and passes the result of `len` bytes down.
    async fn spread_from_top(&self, upwards: Draft<'a>, len: usize, deliver: impl FnOnce(Span)) {
        let (tree, header) = (&self.site.trees().by_distance, self.header(upwards.room.len));
        let Some(parent) = tree.parent else {
            deliver(upwards.room);
            return self.publish(upwards, header).await;
        };
        self.publish(upwards, header).await;
        let post = self.read_exactly(parent, Source::ForAny(DOWN), len).await;
        let result = Span::new(post.data, len);
        if !tree.children.is_empty() {
            self.post(self.name.label(DOWN), Readers::Listed(&tree.children), len, len, |room| self.put(result, room))
                .await;
        }
        deliver(result);
    }
}
