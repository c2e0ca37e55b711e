//! What a stage needs of whoever polls it.
//!
//! A stage that cannot go on says what it [awaits](Awaited), and is polled again only once that has come. A blocking
//! call [waits](super::wait) for it there and then, and for a [task](super::task) the domain's passes look.

use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use super::awaited::{Awaited, Watch};
use super::name::Tag;
use super::post::{Header, Post};
use super::segment::{CellId, LINE};
use crate::collective::call::Signature;
use crate::collective::membership::{Agreement, Dissent, Fault};
use crate::collective::memory::Scratch;
use crate::collective::schedule::{Schedule, Step};
use crate::types::{Error, MemberFailureKind};

/// What a call keeps between two polls of its stage.
#[derive(Default)]
pub(super) struct Pending {
    pub awaited: Option<Awaited>,
    /// The runs that send its spilled posts, oldest first.
    pub spills: VecDeque<usize>,
    /// Takes a spilled post, in the run that is awaited.
    incoming: Option<Scratch>,
    /// A block was longer than the room for it.
    pub truncation: Option<Error>,
    pub dissent: Option<Box<Dissent>>,
}

pub(super) struct Driver<'a> {
    pub watch: Watch<'a>,
    pub pending: &'a mut Pending,
    pub has_deadline: bool,
}

/// Marks a waker whose data is a driver. It wakes nothing, and a clone of it is not such a waker.
static DRIVER: RawWakerVTable =
    RawWakerVTable::new(|_| RawWaker::new(ptr::null(), Waker::noop().vtable()), |_| {}, |_| {}, |_| {});

impl Driver<'_> {
    /// Polls a stage, and lends it this driver meanwhile.
    #[inline(always)]
    pub fn poll<F: Future + ?Sized>(&mut self, stage: Pin<&mut F>) -> Poll<F::Output> {
        // SAFETY: none of the table's functions uses the data.
        let waker = std::mem::ManuallyDrop::new(unsafe { Waker::new(ptr::from_mut(self).cast(), &DRIVER) });
        stage.poll(&mut Context::from_waker(&waker))
    }

    /// Gives `work` the driver that is polling.
    #[inline(always)]
    pub fn with<T>(context: &mut Context<'_>, work: impl FnOnce(&mut Driver<'_>) -> T) -> T {
        assert!(ptr::eq(context.waker().vtable(), &DRIVER), "only a driver polls a stage");
        // SAFETY: such a waker exists only during `poll`, which has borrowed the driver, as this does the context.
        work(unsafe { &mut *context.waker().data().cast_mut().cast() })
    }

    /// As [`with`](Self::with), in an `async` function.
    pub fn ask<T>(work: impl FnOnce(&mut Driver<'_>) -> T) -> impl Future<Output = T> {
        let mut work = Some(work);
        poll_fn(move |context| work.take().map_or(Poll::Pending, |work| Poll::Ready(Driver::with(context, work))))
    }

    /// Waits for what `choose` gives.
    pub fn wait(choose: impl FnOnce(&mut Driver<'_>) -> Awaited) -> impl Future<Output = ()> {
        let mut choose = Some(choose);
        poll_fn(move |context| match choose.take() {
            None => Poll::Ready(()),
            Some(choose) => Driver::with(context, |driver| {
                let awaited = choose(driver);
                driver.suspend(awaited)
            }),
        })
    }

    #[inline(always)]
    pub fn suspend<T>(&mut self, awaited: Awaited) -> Poll<T> {
        self.pending.awaited = Some(awaited);
        Poll::Pending
    }

    /// Starts a run of messages, which is then to be awaited.
    pub fn start(&mut self, tag: u64, schedule: Schedule) -> Awaited {
        self.watch.runner.start(self.watch.membership, tag, schedule).map_or(Awaited::Failure, Awaited::Run)
    }

    /// For a post that is not in its cell. It may have been spilled.
    #[inline(never)]
    pub fn await_post<'p>(&mut self, writer: usize, cell: CellId, tag: Tag) -> Poll<Post<'p>> {
        let segment = &self.watch.site.host.segment;
        if let Some(message) = self.pending.incoming.take() {
            segment.status(segment.me).spills.fetch_sub(1, Relaxed);
            // SAFETY: the stage is polled again only after the receive below has ended well.
            return Poll::Ready(unsafe { Post::from_message(message) });
        }
        let Some(len) = self.watch.spilled_len(writer, tag) else {
            return self.suspend(Awaited::Post { writer, cell, tag });
        };
        let span = self.pending.incoming.insert(Scratch::default()).span(LINE + segment.geometry.buffer_len);
        // SAFETY: the schedule gets only the scratch, which the call keeps until the awaited run has ended.
        let mut schedule = unsafe { Schedule::new(Agreement::Strict) };
        schedule.steps.push(Step::Receive { from: self.watch.rank(writer), span: span.part(0, len.max(LINE)) });
        let run = self.start(tag.of_message(), schedule);
        self.suspend(run)
    }

    /// Waits while the stage has as many spilled posts under way as it could have buffers.
    pub fn limit_spills(&mut self) -> Poll<()> {
        let is_window_full = self.pending.spills.len() > self.watch.site.host.segment.geometry.buffers;
        match self.pending.spills.pop_front_if(|_| is_window_full) {
            Some(oldest) => self.suspend(Awaited::Run(oldest)),
            None => Poll::Ready(()),
        }
    }

    /// Sends a post as a message: its header in the first line, and then its `len` bytes.
    #[cold]
    pub fn spill(&mut self, tag: Tag, readers: &[usize], header: Header, mut message: Scratch, len: usize) {
        let segment = &self.watch.site.host.segment;
        let span = message.span(LINE + len);
        // SAFETY: the message begins with a line for the header.
        unsafe { span.address().cast::<[u64; 8]>().write([header.0, 0, 0, 0, 0, 0, 0, 0]) };
        // SAFETY: the schedule owns the only memory that it gets.
        let mut schedule = unsafe { Schedule::new(Agreement::Strict) };
        schedule.scratch.push(message);
        for &reader in readers {
            segment.status(self.watch.site.place(reader)).spills.fetch_add(1, Release);
            schedule.steps.push(Step::Send { to: self.watch.rank(reader), span });
        }
        // It fails only if the group has.
        self.pending.spills.extend(self.watch.runner.start(self.watch.membership, tag.of_message(), schedule));
        segment.status(segment.me).posted.wake();
    }

    #[cold]
    pub fn mismatch<T>(&mut self, member: usize, cause: &str) -> Poll<T> {
        let fault = Fault::new(self.watch.rank(member) as usize, MemberFailureKind::Mismatch);
        self.watch.runner.fail_group(self.watch.membership, fault, Some(cause));
        self.suspend(Awaited::Failure)
    }

    /// `member` has posted for a call that is not quite this one.
    #[cold]
    pub fn signatures_differ(&mut self, member: usize, theirs: Signature, own: Signature) -> Poll<()> {
        if !theirs.is_same_call(own) {
            return self.mismatch(member, "its collective or its root is another");
        }
        // An operator of the caller's own may well do what a predefined one does.
        let (Some(theirs), Some(own)) = (theirs.reduction(), own.reduction()) else { return Poll::Ready(()) };
        if self.watch.membership.agreement == Agreement::Strict {
            return self.mismatch(member, &format!("it reduces with {theirs:?}, not with {own:?}"));
        }
        let dissent =
            self.pending.dissent.get_or_insert_with(|| Box::new(Dissent { own, theirs, members: Vec::new() }));
        let member = self.watch.rank(member);
        if dissent.theirs == theirs && !dissent.members.contains(&member) {
            dissent.members.push(member);
        }
        Poll::Ready(())
    }

    /// `member` has sent a block of another length than this one expects.
    #[cold]
    pub fn lengths_differ(&mut self, member: usize, sent: usize, expected: usize) -> Poll<()> {
        if self.watch.membership.agreement == Agreement::Strict {
            return self.mismatch(member, &format!("it sent {sent} bytes where {expected} were expected"));
        }
        if sent > expected {
            self.pending.truncation.get_or_insert(Error::Truncated { message_len: sent, buffer_len: expected });
        }
        Poll::Ready(())
    }
}
