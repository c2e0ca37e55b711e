//! One-sided operations, as callers post them.

use std::sync::Arc;

use dapl_core::Rights;
use dapl_core::engine::Buffer;

use crate::atomic::AtomicOp;
use crate::channel::{Channel, SendPolicy};
use crate::pool::Pool;
use crate::types::limits::{MAX_ATOMIC, MAX_CALL, MAX_INJECT, MAX_MESSAGE};
use crate::types::{Datatype, Error, PeerIndex, Place, Refusal, RefusalKind};
use crate::wire::{AtomicRequest, Request};

pub(super) const READ: Rights = Rights { read: true, write: false };
pub(super) const WRITE: Rights = Rights { read: false, write: true };

/// An atomic operation on a vector, with its inputs.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// What to do to each element.
    pub op: AtomicOp,
    /// What the elements are.
    pub datatype: Datatype,
    /// One for each element. Empty for [`AtomicOp::Read`].
    pub operand: &'a Buffer,
    /// One for each element if the operation [compares](AtomicOp::compares), else empty.
    pub compare: &'a Buffer,
}

/// An operation that has been checked and not yet sent.
pub(crate) struct Operation<C> {
    pub(super) at: Place,
    pub(super) request: Request,
    pub(super) body: Buffer,
    /// Whether the body is the caller's only until the call returns.
    pub(super) is_copied: bool,
    /// Takes what it fetches.
    pub(super) into: Buffer,
    pub(super) context: C,
}

/// How a request is answered, and whether later frames can overtake it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// An eager put, or an atomic or a call that fetches nothing.
    Write,
    RendezvousPut,
    Get,
    /// Or a call with an output.
    FetchingAtomic,
    /// A put or a get under a grant, which takes no request.
    RdmaWrite,
    RdmaRead,
}

impl Request {
    /// The rights under which a device could do it, if one could.
    #[inline(always)]
    pub(super) fn rdma_needs(self) -> Option<Rights> {
        match self {
            Self::Put { data: None } => Some(WRITE),
            Self::Get { .. } => Some(READ),
            Self::Put { data: Some(_) } | Self::Atomic(_) | Self::Call { .. } => None,
        }
    }
}

impl Atomic<'_> {
    /// The request, if the operation, its type and the lengths of its buffers agree.
    #[inline(always)]
    pub(crate) fn check(&self, result: Option<&Buffer>) -> Result<AtomicRequest, Error> {
        let Self { op, datatype, operand, compare } = *self;
        let fetched = result.map(Buffer::len);
        let len = if op == AtomicOp::Read { fetched.unwrap_or(0) } else { operand.len() };
        op.check(datatype, len)?;
        if fetched.is_some_and(|fetched| fetched != len) || (op.compares() && compare.len() != len) {
            return Err(Error::InvalidArgument("an atomic's operand, compare and result buffers differ in length"));
        }
        Ok(AtomicRequest { op, datatype, len: len as u16, fetches: fetched.is_some() })
    }
}

impl<C> Operation<C> {
    #[inline(always)]
    pub fn put(at: Place, body: Buffer, is_copied: bool, data: Option<u64>, context: C) -> Result<Self, Error> {
        Error::check_len(body.len(), if is_copied { MAX_INJECT } else { MAX_MESSAGE })?;
        Ok(Self { at, request: Request::Put { data }, body, is_copied, into: Buffer::empty(), context })
    }

    #[inline(always)]
    pub fn get(at: Place, into: Buffer, context: C) -> Result<Self, Error> {
        Error::check_len(into.len(), MAX_MESSAGE)?;
        Ok(Self {
            at,
            request: Request::Get { len: into.len() },
            body: Buffer::empty(),
            is_copied: false,
            into,
            context,
        })
    }

    /// `inputs` holds the operands and then the values to compare with. It is copied if it cannot leave at once.
    #[inline(always)]
    pub fn atomic(at: Place, request: AtomicRequest, inputs: Buffer, result: Option<Buffer>, context: C) -> Self {
        let into = result.unwrap_or_else(Buffer::empty);
        Self { at, request: Request::Atomic(request), body: inputs, is_copied: true, into, context }
    }

    /// `input` is copied if it cannot leave at once.
    #[inline(always)]
    pub fn call(at: Place, selector: u32, input: Buffer, output: Buffer, context: C) -> Result<Self, Error> {
        Error::check_len(input.len(), MAX_CALL)?;
        Error::check_len(output.len(), MAX_ATOMIC)?;
        let request = Request::Call { selector, output_len: output.len() as u16 };
        Ok(Self { at, request, body: input, is_copied: true, into: output, context })
    }

    /// How many of the target's bytes it touches, or for a call, how many it fetches.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self.request {
            Request::Put { .. } => self.body.len(),
            Request::Get { len } => len,
            Request::Atomic(atomic) => atomic.len.into(),
            Request::Call { output_len, .. } => output_len.into(),
        }
    }

    /// A request without a body is injected, so that a get's token comes back only once, for the bytes of its reply.
    #[inline(always)]
    pub(super) fn policy(&self) -> SendPolicy {
        if self.is_copied || self.body.is_empty() { SendPolicy::Inject } else { SendPolicy::Expected }
    }

    #[inline(always)]
    pub(super) fn kind(&self, channel: &Channel) -> Kind {
        match self.request {
            Request::Put { .. } if channel.uses_rendezvous(self.policy(), self.body.len()) => Kind::RendezvousPut,
            Request::Get { .. } => Kind::Get,
            Request::Atomic(AtomicRequest { fetches: true, .. }) | Request::Call { output_len: 1.., .. } => {
                Kind::FetchingAtomic
            }
            Request::Put { .. } | Request::Atomic(_) | Request::Call { .. } => Kind::Write,
        }
    }
}

#[cold]
pub(super) fn refusal(pool: &Pool, peer: PeerIndex, kind: RefusalKind, at: Place, len: usize) -> Error {
    Error::Refused(Arc::new(Refusal { peer: pool.channels[peer].peer(), kind, name: pool.name(peer), at, len }))
}
