//! Groups, and their collectives: blocking on borrowed memory, or as requests that own it.

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::blocking::AbortOnUnwind;
use super::operation::{self, Operation};
use super::{Buffers, Collective, Element, Endpoint};
use crate::{Error, Peer, raw};

/// Endpoints that make collective calls together: the same calls, in the same order, and each blocking at all or at none.
///
/// ```
/// use hawser_transport::{Collective, Endpoint, Error, Operator, Reduction};
///
/// let endpoints = [Endpoint::open()?, Endpoint::open()?];
/// let member = |endpoint: &Endpoint| {
///     let peers = endpoints.iter().map(|other| endpoint.insert(other.address()));
///     let mut group = endpoint.group(&peers.collect::<Result<Vec<_>, _>>()?, 0)?;
///     let mut values = [1.0, group.rank() as f64];
///     group.run(Collective::Allreduce(&Operator::new(Reduction::Sum)?), &mut values[..])?;
///     Ok::<_, Error>(values)
/// };
/// std::thread::scope(|scope| {
///     let other = scope.spawn(|| member(&endpoints[1]));
///     assert_eq!(member(&endpoints[0]).unwrap(), [2.0, 1.0]);
///     assert_eq!(other.join().unwrap().unwrap(), [2.0, 1.0]);
/// });
/// # Ok::<(), Error>(())
/// ```
///
/// After [`Error::InvalidArgument`] nothing has happened. Any other error fails the group for good, at every member.
/// Dropping a group is local and never blocks: its requests carry on, and slower members finish their calls.
pub struct Group<'e> {
    endpoint: &'e Endpoint,
    raw: raw::Group,
    id: u64,
    timeout: Option<Duration>,
}

impl Endpoint {
    /// Makes a group of inserted peers, in rank order, with this endpoint's own among them. It costs nothing until used.
    ///
    /// Every member gives the same members and `id`, which together name the group. So ids need only differ between
    /// groups of the same members, and that of a failed group is never used again with them.
    pub fn group(&self, members: &[Peer], id: u64) -> Result<Group<'_>, Error> {
        let raw = self.domain.with(|access| access.group(self.id, members, id))?;
        Ok(Group { endpoint: self, raw, id, timeout: None })
    }
}

impl<'e> Group<'e> {
    /// This member's place among the [`members`](Self::members).
    pub fn rank(&self) -> usize {
        self.raw.rank()
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.raw.size()
    }

    /// Its members, by rank.
    pub fn members(&self) -> &[Peer] {
        self.raw.members()
    }

    /// The bytes that this member has written to its host's shared segment.
    pub fn shared_bytes(&self) -> u64 {
        self.raw.shared_bytes()
    }

    /// Has each later call fail with [`Error::TimedOut`] if it waits for so long. At first there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// A new group of the same members but one, such as the one that [`Error::Member`] names. All must leave out the same.
    pub fn without(&self, member: usize) -> Result<Self, Error> {
        let others: Vec<_> = (0..self.size()).filter(|rank| *rank != member).map(|rank| self.members()[rank]).collect();
        Ok(Self { timeout: self.timeout, ..self.endpoint.group(&others, self.id)? })
    }

    /// Returns once all members have called it.
    #[inline]
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.run::<u8>(Collective::Barrier, &mut [][..])
    }

    /// Makes a collective call, and returns when this member's part is over. Within a host it runs in shared memory.
    #[inline]
    pub fn run<T: Element>(
        &mut self,
        collective: Collective<'_, T>,
        mut buffers: impl Buffers<T>,
    ) -> Result<(), Error> {
        assert!(!self.endpoint.domain.is_inherited(), "a forked child cannot use its parent's Hawser objects");
        let mut lists = Default::default();
        let collective = collective.lower(buffers.lend(), &self.raw, &mut lists)?;
        // SAFETY: the call stays within the buffers, which like the operator are held until it returns.
        unsafe { self.run_raw(&collective) }
    }

    /// # Safety
    /// The memory and the operator that `collective` names are lent until this returns.
    unsafe fn run_raw(&mut self, collective: &raw::Collective<'_>) -> Result<(), Error> {
        let guard = AbortOnUnwind;
        // SAFETY: a blocking collective ends before it returns, and the guard keeps a panic from ending the loan early.
        let result = unsafe {
            self.endpoint.domain.collective(&mut self.raw, collective, raw::WaitPolicy::timeout(self.timeout))
        };
        mem::forget(guard);
        result
    }

    /// Starts a collective, which goes on without further calls. Any number may be under way.
    pub fn start<T: Element, B: Buffers<T> + Send + 'static>(
        &mut self,
        collective: Collective<'_, T>,
        buffers: B,
    ) -> GroupRequest<'e, B> {
        let mut held =
            ManuallyDrop::new((buffers, collective.operator().and_then(|operator| operator.closure.clone())));
        let mut lists = Default::default();
        let lowered = collective.lower(held.0.lend(), &self.raw, &mut lists);
        let operation = Operation::post(self.endpoint, |access, slot_id| {
            let collective = lowered?;
            // SAFETY: the call stays within the buffers, which like the operator are neither given back nor freed
            // before it ends.
            unsafe { access.start_collective(&mut self.raw, &collective, self.timeout, slot_id) }
        });
        GroupRequest { endpoint: self.endpoint, operation, held: Some(ManuallyDrop::into_inner(held)) }
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(formatter)
    }
}

/// A collective that is under way. [`wait`](Self::wait) for it, or `.await` it; if it is dropped, it carries on.
#[must_use = "a request's result and buffers are had only by waiting for it"]
pub struct GroupRequest<'e, B: Send + 'static> {
    endpoint: &'e Endpoint,
    operation: Operation,
    /// The buffers, and the operator's closure. `None` once they have been given back.
    held: Option<(B, Option<Arc<dyn Send + Sync>>)>,
}

impl<B: Send + 'static> GroupRequest<'_, B> {
    /// Makes progress without blocking. Once this is true, [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        self.operation.test(self.endpoint)
    }

    /// Blocks until the collective ends, and gives its result and its buffers.
    pub fn wait(mut self) -> (Result<(), Error>, B) {
        self.finish()
    }

    fn finish(&mut self) -> (Result<(), Error>, B) {
        let result = operation::sent(self.operation.finish(self.endpoint));
        (result, self.held.take().expect("a request is not used again after it has given its result").0)
    }
}

impl<B: Send + Unpin + 'static> Future for GroupRequest<'_, B> {
    type Output = (Result<(), Error>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.operation.poll_ready(self.endpoint, context));
        Poll::Ready(self.finish())
    }
}

impl<B: Send + 'static> Drop for GroupRequest<'_, B> {
    fn drop(&mut self) {
        if let Some(held) = self.held.take() {
            self.operation.abandon(self.endpoint, held, false);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for GroupRequest<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("GroupRequest").field(&self.operation).finish()
    }
}
