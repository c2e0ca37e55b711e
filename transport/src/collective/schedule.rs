//! A member's part in an algorithm, as a list of steps that knows nothing of how messages travel.

use super::call::Span;
use super::stages::Team;
use crate::reduce::Operator;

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
    /// The two may overlap.
    Copy {
        from: *const u8,
        to: Span,
    },
    Combine {
        left: *const u8,
        right: *const u8,
        to: Span,
    },
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub steps: Vec<Step>,
    pub operator: Option<Operator>,
    pub scratch: Scratch,
}

// SAFETY: it points to its own memory, and to buffers that its caller lets any thread use.
unsafe impl Send for Schedule {}

/// Memory that stays in place until this is dropped.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Vec<Line>>);

#[repr(align(64))]
struct Line {
    _bytes: [u8; 64],
}

impl Scratch {
    /// Its bytes are not initialised.
    pub fn take(&mut self, len: usize) -> Span {
        let mut lines = Vec::<Line>::with_capacity(len.div_ceil(size_of::<Line>()));
        let span = Span::new(lines.as_mut_ptr().cast(), len);
        self.0.push(lines);
        span
    }

    pub fn keep(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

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

    pub fn scratch(&mut self, len: usize) -> Span {
        self.schedule.scratch.take(len)
    }

    /// Both sides know a transfer's length, so an empty one is left out.
    pub fn send(&mut self, to: usize, span: Span) {
        self.push_unless_empty(span, Step::Send { to: self.team.rank_of(to), span });
    }

    pub fn receive(&mut self, from: usize, span: Span) {
        self.push_unless_empty(span, Step::Receive { from: self.team.rank_of(from), span });
    }

    /// Sends and receives at once, and waits.
    pub fn exchange(&mut self, (to, sent): (usize, Span), (from, received): (usize, Span)) {
        self.receive(from, received);
        self.send(to, sent);
        self.wait();
    }

    /// As `exchange`, with messages that say only that their senders have come this far.
    pub fn signal(&mut self, to: usize, from: usize) {
        let (to, from, span) = (self.team.rank_of(to), self.team.rank_of(from), Span::EMPTY);
        self.schedule.steps.extend([Step::Receive { from, span }, Step::Send { to, span }, Step::Wait]);
    }

    pub fn wait(&mut self) {
        self.schedule.steps.push(Step::Wait);
    }

    pub fn copy(&mut self, from: Span, to: Span) {
        if from.start != to.start {
            self.push_unless_empty(to, Step::Copy { from: from.start, to });
        }
    }

    /// Copies many runs of one buffer to another, in one step where they follow each other in both.
    pub fn copy_all(&mut self, runs: impl IntoIterator<Item = (Span, Span)>) {
        let (mut source, mut target) = (Span::EMPTY, Span::EMPTY);
        for (from, to) in runs {
            let follows = |run: Span, next: Span| target.len > 0 && run.start.wrapping_add(target.len) == next.start;
            if follows(source, from) && follows(target, to) {
                target.len += to.len;
            } else {
                self.copy(source, target);
                (source, target) = (from, to);
            }
        }
        self.copy(source, target);
    }

    pub fn combine(&mut self, left: Span, right: Span, to: Span) {
        self.push_unless_empty(to, Step::Combine { left: left.start, right: right.start, to });
    }

    fn push_unless_empty(&mut self, span: Span, step: Step) {
        if span.len > 0 {
            self.schedule.steps.push(step);
        }
    }
}
