//! What every operation on a peer has in common. Each call inlines this with its constants, leaving only its own
//! branches.

use std::ffi::c_void;
use std::ptr::null_mut;

use hawser_transport::raw::Sink;
use hawser_transport::{Error, Peer};

use super::endpoint;
use super::error::{Result, require};
use super::handle::{Access, Handle};
use super::objects::Operation;
use super::sys::*;

/// Flags that would change an operation's meaning, and are not offered.
const UNSUPPORTED_FLAGS: u64 = FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

/// The form of a call, which says where its flags come from.
#[derive(Clone, Copy)]
pub enum CallForm {
    /// It has a context, and takes the endpoint's flags.
    Plain(*mut c_void),
    /// It has a context and flags.
    Flagged(*mut c_void, u64),
    /// It copies its bytes, and has no entry on success.
    Inject,
}

impl CallForm {
    /// `data`, if the call's own flags say that it counts.
    #[inline(always)]
    pub fn data(self, data: u64) -> Option<u64> {
        matches!(self, Self::Flagged(_, flags) if flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
    }
}

/// Has `post` start an operation whose entry has the flags `kind`. That gets the peer at `to` and the flags in force.
#[inline(always)]
pub fn start(
    ep: &Handle<fid_ep>,
    to: fi_addr_t,
    kind: u64,
    form: CallForm,
    post: impl FnOnce(&mut Access, Peer, u64, Operation) -> std::result::Result<(), Error>,
) -> Result {
    let own_flags = if let CallForm::Flagged(_, flags) = form { flags } else { 0 };
    require(own_flags & UNSUPPORTED_FLAGS == 0, FI_EBADFLAGS)?;
    ep.domain.with(
        #[inline(always)]
        move |access| {
            let peer = endpoint::peer(access, ep.key, to)?;
            let side = access.sink().endpoints[ep.key].tx;
            let (context, flags) = match form {
                CallForm::Plain(context) => (context, side.op_flags | side.forced_flags),
                CallForm::Flagged(context, flags) => (context, flags | side.forced_flags),
                CallForm::Inject => (null_mut(), FI_INJECT),
            };
            let operation = Operation::new(ep.key, context, kind | flags & FI_COMPLETION);
            if own_flags & FI_FENCE != 0
                && let Err(error) = access.fence(peer)
            {
                return report_refusal(access, operation, error);
            }
            post(access, peer, flags, operation).or_else(|error| report_refusal(access, operation, error))
        },
    )
}

/// A failed peer gives an error entry, whether it failed before the call or after.
#[cold]
pub fn report_refusal(access: &mut Access, operation: Operation, error: Error) -> Result {
    let (Error::Peer(_) | Error::Member(_)) = error else { return Err(error.into()) };
    access.sink().sent(operation, Err(error));
    access.notify();
    Ok(())
}
