//! A non-blocking call that uses the segment. The domain's passes drive it, on whichever thread makes them.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;

use super::awaited::{Awaited, Watch};
use super::driver::{Driver, Pending};
use super::exchange::Counts;
use super::name::{Name, Series};
use super::outbox::Blocker;
use super::short::{Progress, Tried};
use super::stage::Stage;
use super::{Attachment, Site};
use crate::collective::Collective;
use crate::collective::caller::Runner;
use crate::collective::kept::{Kept, Part, Parts};
use crate::collective::membership::Membership;
use crate::collective::memory::Scratch;
use crate::types::{Error, Peer};

/// What a process's [sleeper](super::segment::Segment::sleeper) word says, if not one more than a place.
const AWAKE: u32 = 0;
const AWAITS_ANY: u32 = u32::MAX;

/// What is left of a task.
enum Work {
    Short(Kept, Progress),
    /// It gives the bytes that it has posted.
    Stages(Pin<Box<dyn Future<Output = u64>>>),
    Done,
    GivenUp,
}

pub(crate) struct Task {
    /// It borrows the site, and so is dropped first.
    work: Work,
    site: Arc<Site>,
    pub membership: Arc<Membership>,
    pending: Pending,
    pub has_deadline: bool,
    /// Whether it has stood still since the last [`check_members`](Self::check_members).
    is_stalled: bool,
}

// SAFETY: it points to its own memory, and to buffers and an operator that its caller lets any thread use.
unsafe impl Send for Task {}

/// Which call of its group a task is.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    /// The number of the call, or of the one that made its plan.
    pub call: u64,
    /// For a plan, how often it has been started.
    pub start: Option<u64>,
}

impl Turn {
    fn name(self, group: u64, stage: usize) -> Name {
        let series = Series::Started { plan: self.start.and(Some(self.call)), stage };
        Name::new(group, series, self.start.unwrap_or(self.call))
    }
}

/// What has come of [advancing](Task::advance) a task.
pub(crate) enum Advance {
    Nothing,
    Steps,
    Ended(Result<(), Error>),
}

/// A call of a group that is all on this host, which has been tried on the short path or is yet to be.
pub(crate) struct Begun<'a> {
    site: &'a Arc<Site>,
    pub membership: &'a Arc<Membership>,
    collective: &'a Collective<'a>,
    progress: Progress,
}

impl Begun<'_> {
    /// Takes the steps that need no task, and calls `wake` as [`Task::wake_sleepers`] does. Gives the task for the rest.
    #[inline(always)]
    pub fn try_short(mut self, wake: impl FnMut(Peer)) -> Option<Box<Task>> {
        // SAFETY: `begin` has required the same of the collective.
        let tried = unsafe { self.progress.try_short(self.site, self.collective) };
        self.site.wake_sleepers(self.membership, wake);
        if let Tried::Complete = tried {
            count_bytes(self.membership, self.progress.bytes_posted);
            return None;
        }
        let mut task = self.into_task();
        match tried.awaited() {
            None => task.leave_short_path(),
            awaited => task.pending.awaited = awaited,
        }
        Some(task)
    }

    #[inline(always)]
    pub fn into_task(self) -> Box<Task> {
        Task::new(self.site, self.membership, |_| Work::Short(Kept::new(self.collective), self.progress))
    }
}

impl Attachment {
    /// For a call of a group that is all on this host.
    ///
    /// # Safety
    /// The collective has been checked and [can run](Self::can_run) here. Its buffers are valid until the call ends.
    #[inline(always)]
    pub unsafe fn begin<'a>(
        &'a self,
        membership: &'a Arc<Membership>,
        turn: Turn,
        collective: &'a Collective<'a>,
    ) -> Begun<'a> {
        let progress = Progress { name: turn.name(membership.name, 0), posts_made: 0, bytes_posted: 0 };
        Begun { site: &self.site, membership, collective, progress }
    }

    /// A call in any number of stages.
    ///
    /// # Safety
    /// The parts, and the buffers of their collective, are valid until the task ends, and no other task has them.
    pub unsafe fn task_of_parts(&self, membership: &Arc<Membership>, turn: Turn, parts: Arc<Parts>) -> Box<Task> {
        let group = membership.name;
        let stages = |site| async move {
            let (mut bytes, mut stage) = (0, 0);
            for part in &parts.stages {
                match part {
                    Part::Shared(collective) => {
                        // SAFETY: a part is shared only if it has been checked and can run here.
                        bytes += unsafe { run(site, turn.name(group, stage), 0, collective) }.await;
                        stage += 1;
                    }
                    Part::Messages(schedule) => {
                        // SAFETY: the task keeps the parts until the run that it awaits has ended.
                        Driver::wait(|driver| driver.start(turn.call, unsafe { schedule.borrow(&schedule.steps) }))
                            .await;
                    }
                }
            }
            bytes
        };
        Task::new(&self.site, membership, |site| Work::Stages(Box::pin(stages(site))))
    }
}

/// # Safety
/// The collective has been checked and can run in the segment, and its buffers are valid while the future lives.
async unsafe fn run(site: &Site, name: Name, posts_made: usize, collective: &Kept) -> u64 {
    // SAFETY: the stage is given only spans of the collective.
    let stage = unsafe { Stage::new(site, name, collective.get().signature()) };
    stage.posts_made.set(posts_made);
    stage.run(collective.get(), Counts::ByCall, &mut Scratch::default()).await;
    stage.finish()
}

/// Calls take turns under the domain's lock, so none loses another's count.
#[inline(always)]
fn count_bytes(membership: &Membership, bytes: u64) {
    membership.bytes_of_tasks.store(membership.bytes_of_tasks.load(Relaxed) + bytes, Relaxed);
}

impl Task {
    #[inline(always)]
    fn new(site: &Arc<Site>, membership: &Arc<Membership>, work: impl FnOnce(&'static Site) -> Work) -> Box<Self> {
        let task = Box::new_uninit();
        let (site, membership) = (Arc::clone(site), Arc::clone(membership));
        // SAFETY: the reference goes only into the work, which the task drops before it lets go of the site.
        let work = work(unsafe { &*Arc::as_ptr(&site) });
        Box::write(
            task,
            Self { work, site, membership, pending: Pending::default(), has_deadline: false, is_stalled: false },
        )
    }

    /// Has the stage's algorithm take over.
    #[inline(never)]
    fn leave_short_path(&mut self) {
        let Work::Short(collective, progress) = std::mem::replace(&mut self.work, Work::Done) else { return };
        // SAFETY: the reference goes only into the work, which is dropped before the site.
        let site = unsafe { &*Arc::as_ptr(&self.site) };
        self.work = Work::Stages(Box::pin(async move {
            // SAFETY: only a collective that can run here, with valid buffers, gets on the short path.
            progress.bytes_posted + unsafe { run(site, progress.name, progress.posts_made, &collective) }.await
        }));
    }

    /// Has it end with this error, if nothing fails.
    pub fn set_truncation(&mut self, truncation: Option<Error>) {
        self.pending.truncation = truncation;
    }

    /// Takes all the steps that can be taken.
    #[inline(always)]
    pub fn advance(&mut self, runner: &dyn Runner) -> Advance {
        let mut advance = Advance::Nothing;
        loop {
            let watch = Watch { runner, membership: &self.membership, site: &self.site };
            match look(watch, &mut self.pending) {
                Poll::Pending => return advance,
                Poll::Ready(true) => {}
                Poll::Ready(false) => {
                    self.work = Work::GivenUp;
                    watch.publish_fault();
                }
            }
            advance = Advance::Steps;
            self.is_stalled = false;
            self.pending.awaited = None;
            let bytes = match &mut self.work {
                Work::Short(collective, progress) => {
                    // SAFETY: only a collective that can run here, with valid buffers, gets on the short path.
                    match unsafe { progress.try_short(&self.site, collective.get()) } {
                        Tried::Complete => Some(progress.bytes_posted),
                        Tried::Unsuited => {
                            self.leave_short_path();
                            continue;
                        }
                        awaits => {
                            self.pending.awaited = awaits.awaited();
                            continue;
                        }
                    }
                }
                Work::Stages(future) => {
                    let mut driver = Driver { watch, pending: &mut self.pending, has_deadline: self.has_deadline };
                    let Poll::Ready(bytes) = driver.poll(future.as_mut()) else { continue };
                    Some(bytes)
                }
                Work::Done | Work::GivenUp => None,
            };
            if let Some(bytes) = bytes {
                count_bytes(&self.membership, bytes);
                self.work = Work::Done;
            }
            match self.pending.spills.pop_front() {
                Some(run) => self.pending.awaited = Some(Awaited::Run(run)),
                None if matches!(self.work, Work::Done) => {
                    return Advance::Ended(self.pending.truncation.take().map_or(Ok(()), Err));
                }
                None => return Advance::Ended(self.membership.check().and(Err(Error::Closed))),
            }
        }
    }

    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.pending.awaited.is_some()
    }

    /// Whether it waits for other calls' posts to be read.
    pub fn lacks_room(&self) -> bool {
        matches!(self.pending.awaited, Some(Awaited::Room { blocker: Blocker::Others, .. }))
    }

    /// If it has stood still since the last such call, makes sure that those whom it awaits can still come.
    pub fn check_members(&mut self, runner: &dyn Runner) {
        if std::mem::replace(&mut self.is_stalled, true)
            && let Some(awaited) = &mut self.pending.awaited
        {
            Watch { runner, membership: &self.membership, site: &self.site }.check_members(awaited);
        }
    }

    /// Asks whoever it awaits to send this process a message with its next step. True if that had not been asked.
    pub fn ask_for_wakeup(&self) -> bool {
        let wanted = match self.pending.awaited {
            Some(Awaited::Post { writer: member, .. } | Awaited::Change { member, .. }) => {
                self.site.place(member) as u32 + 1
            }
            Some(Awaited::Room { .. }) => AWAITS_ANY,
            _ => return false,
        };
        let segment = &self.site.host.segment;
        let ask = |asked| match asked {
            AWAKE => Some(wanted),
            _ => (asked != wanted && asked != AWAITS_ANY).then_some(AWAITS_ANY),
        };
        segment.sleeper(segment.me).fetch_update(SeqCst, SeqCst, ask).is_ok()
    }

    /// Takes back what any task of this process has asked for.
    #[inline(always)]
    pub fn cancel_wakeup(&self) {
        let sleeper = self.site.host.segment.sleeper(self.site.host.segment.me);
        if sleeper.load(Relaxed) != AWAKE {
            sleeper.store(AWAKE, Relaxed);
        }
    }

    /// Calls `wake` for each member that has asked for a message with this process's next step.
    #[inline(always)]
    pub fn wake_sleepers(&self, wake: impl FnMut(Peer)) {
        self.site.wake_sleepers(&self.membership, wake);
    }
}

impl Site {
    #[inline(always)]
    fn wake_sleepers(&self, membership: &Membership, mut wake: impl FnMut(Peer)) {
        let segment = &self.host.segment;
        for (member, &place) in self.places.iter().enumerate() {
            let sleeper = segment.sleeper(place as usize);
            let asked = sleeper.load(Relaxed);
            if (asked == segment.me as u32 + 1 || (asked == AWAITS_ANY && member != self.me))
                && sleeper.swap(AWAKE, Relaxed) != AWAKE
            {
                wake(membership.members[membership.hosts.local[member] as usize]);
            }
        }
    }
}

/// Once the wait is over, whether the task can go on.
#[inline(always)]
fn look(watch: Watch<'_>, pending: &mut Pending) -> Poll<bool> {
    let Some(awaited) = &mut pending.awaited else { return Poll::Ready(true) };
    if let Awaited::Run(run) = *awaited {
        return match watch.runner.take_result(run) {
            None => Poll::Pending,
            Some(Err(truncation @ Error::Truncated { .. })) => {
                pending.truncation.get_or_insert(truncation);
                Poll::Ready(true)
            }
            Some(result) => Poll::Ready(result.is_ok()),
        };
    }
    // The group may have failed after the awaited member did its part.
    let has_failed = watch.membership.failure.get().is_some();
    if watch.has_come(awaited) {
        Poll::Ready(true)
    } else if has_failed {
        Poll::Ready(false)
    } else {
        Poll::Pending
    }
}
