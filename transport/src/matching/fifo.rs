//! A first-in, first-out queue for the short path. `VecDeque`'s calls are not inlined, and cost three times as much.

use std::mem;

const MIN_SLOTS: usize = 8;

pub(super) struct Fifo<T> {
    /// A power of two of them. The vacant ones are `None`, so an empty queue needs no test of its own.
    slots: Box<[Option<T>]>,
    /// How many items have ever been removed, and added.
    popped: usize,
    pushed: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Box::default(), popped: 0, pushed: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.popped == self.pushed
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        if self.pushed - self.popped == self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.pushed & (self.slots.len() - 1)];
        // The slot is vacant. Saying so spares the code that would drop its item.
        mem::forget(slot.replace(item));
        self.pushed += 1;
    }

    #[inline(always)]
    pub fn front(&mut self) -> Option<&mut T> {
        self.front_slot()?.as_mut()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let item = self.front_slot()?.take()?;
        self.popped += 1;
        Some(item)
    }

    /// Removes the oldest item without dropping it, if `consume` makes something of it.
    #[inline(always)]
    pub fn consume<R>(&mut self, consume: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let slot = self.front_slot()?;
        let outcome = consume(slot.as_mut()?)?;
        mem::forget(slot.take());
        self.popped += 1;
        Some(outcome)
    }

    /// The items, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    #[inline(always)]
    fn front_slot(&mut self) -> Option<&mut Option<T>> {
        self.slots.get_mut(self.popped & self.slots.len().wrapping_sub(1))
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let count = MIN_SLOTS.max(2 * self.slots.len());
        let pushed = self.slots.len();
        let slots = (0..count).map(|_| self.pop()).collect();
        *self = Self { slots, popped: 0, pushed };
    }
}
