//! A member's part in an algorithm, as a list of steps that knows nothing of how messages travel.

use super::Agreement;
use super::memory::{Scratch, Span};
use super::stages::Team;
use crate::reduce::Operator;
use crate::types::Error;

/// Transfers begin in order and end in any. Between two members they match in order.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send {
        to: u32,
        span: Span,
    },
    Receive {
        from: u32,
        span: Span,
    },
    /// For every transfer that has begun. A send may not end before its receive has begun.
    Wait,
    /// As much as fits. Plain bytes may overlap.
    Copy {
        from: Span,
        to: Span,
    },
    Combine {
        left: *const u8,
        right: *const u8,
        to: Span,
    },
}

pub(crate) struct Schedule {
    pub(super) steps: Vec<Step>,
    pub(super) operator: Option<Operator>,
    pub(super) scratch: Vec<Scratch>,
    pub(super) agreement: Agreement,
    /// Whether members must agree on every length even so, as they cut up or bundle what they forward.
    pub(super) needs_exact_lengths: bool,
    /// Whether it is of a non-blocking call or a plan.
    pub(super) is_started: bool,
    /// What it ends with if nothing fails: a block was longer than the room for it.
    pub(super) truncation: Option<Error>,
}

impl Schedule {
    /// # Safety
    /// The spans and the operator that it is given are valid, for any thread, until its run has ended.
    pub(super) unsafe fn new(agreement: Agreement) -> Self {
        Self {
            steps: Vec::with_capacity(8),
            operator: None,
            scratch: Vec::new(),
            agreement,
            needs_exact_lengths: false,
            is_started: false,
            truncation: None,
        }
    }

    /// A schedule of some of its `steps`, which works in this one's scratch memory.
    ///
    /// # Safety
    /// This one, with all that it was given, is valid until the other's run has ended.
    pub(super) unsafe fn borrow(&self, steps: &[Step]) -> Self {
        Self { steps: steps.to_vec(), scratch: Vec::new(), truncation: self.truncation.clone(), ..*self }
    }
}

// SAFETY: it points to its own memory, and to buffers that its caller lets any thread use.
unsafe impl Send for Schedule {}

/// Adds one stage to a schedule. Members are named by their places in the stage's team.
pub(super) struct Writer<'a> {
    schedule: &'a mut Schedule,
    team: Team<'a>,
    pub me: usize,
    pub size: usize,
}

impl<'a> Writer<'a> {
    pub fn new(schedule: &'a mut Schedule, team: Team<'a>) -> Self {
        Self { schedule, team, me: team.me, size: team.size }
    }

    /// The member `distance` places on round the ring.
    pub fn ahead(&self, distance: usize) -> usize {
        (self.me + distance) % self.size
    }

    /// The member `distance` places back, which is at most one lap.
    pub fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    /// A piece of another length than this member expects would put bytes in the wrong places, so it fails the group.
    pub fn require_exact_lengths(&mut self) {
        self.schedule.needs_exact_lengths = true;
    }

    pub fn scratch(&mut self, len: usize) -> Span {
        Scratch::add_to(&mut self.schedule.scratch, len)
    }

    /// An empty transfer is left out, on both sides.
    pub fn send(&mut self, to: usize, span: Span) {
        if span.len > 0 {
            self.send_even_if_empty(to, span);
        }
    }

    pub fn receive(&mut self, from: usize, span: Span) {
        if span.len > 0 {
            self.receive_even_if_empty(from, span);
        }
    }

    pub fn send_even_if_empty(&mut self, to: usize, span: Span) {
        self.schedule.steps.push(Step::Send { to: self.team.rank_of(to), span });
    }

    pub fn receive_even_if_empty(&mut self, from: usize, span: Span) {
        self.schedule.steps.push(Step::Receive { from: self.team.rank_of(from), span });
    }

    /// Sends and receives at once, and waits. The send comes first, so that it travels while the receive is posted.
    pub fn exchange(&mut self, (to, sent): (usize, Span), (from, received): (usize, Span)) {
        self.send(to, sent);
        self.receive(from, received);
        self.wait();
    }

    /// As `exchange`, with messages that say only that their senders have come this far.
    pub fn signal(&mut self, to: usize, from: usize) {
        self.send_even_if_empty(to, Span::EMPTY);
        self.receive_even_if_empty(from, Span::EMPTY);
        self.wait();
    }

    pub fn wait(&mut self) {
        self.schedule.steps.push(Step::Wait);
    }

    pub fn copy(&mut self, from: Span, to: Span) {
        if from.memory != to.memory {
            self.push_unless_empty(to, Step::Copy { from, to });
        }
    }

    /// Copies many spans, in one step where they follow each other on both sides.
    pub fn copy_all(&mut self, pairs: impl IntoIterator<Item = (Span, Span)>) {
        let mut source = Span::EMPTY;
        let mut target = Span::EMPTY;
        for (from, to) in pairs {
            let len = from.len.min(to.len);
            if source.end() == from.memory && target.end() == to.memory {
                source.len += len;
                target.len += len;
            } else {
                self.copy(source, target);
                source = from.part(0, len);
                target = to.part(0, len);
            }
        }
        self.copy(source, target);
    }

    pub fn combine(&mut self, left: Span, right: Span, to: Span) {
        self.push_unless_empty(to, Step::Combine { left: left.address(), right: right.address(), to });
    }

    fn push_unless_empty(&mut self, span: Span, step: Step) {
        if span.len > 0 {
            self.schedule.steps.push(step);
        }
    }
}
