//! A strict group's last blocking calls, by which a mismatch is explained. MPI keeps its own, under its own names.

#![deny(unsafe_code)]

use std::sync::OnceLock;

use hawser_diagnosis::{Call, Group};

use super::Collective;
use super::call::{KINDS, Signature};
use super::membership::Membership;
use crate::types::{CallLog, CallWords, Error};

/// By [`Collective::kind`].
const NAMES: [&str; KINDS] = [
    "barrier",
    "broadcast",
    "reduce",
    "allreduce",
    "scan",
    "exclusive scan",
    "reduce-scatter",
    "exchange",
    "gather",
    "varied gather",
    "allgather",
    "varied allgather",
    "scatter",
    "varied scatter",
    "all-to-all",
    "varied all-to-all",
];

#[derive(Debug, Default)]
pub(crate) struct History {
    pub calls: CallLog,
    /// The error that names the odd member, once the others have been asked.
    pub mismatch: OnceLock<Error>,
}

impl Collective<'_> {
    /// Its signature; its root plus one; and a reduction's length plus one.
    #[inline(always)]
    pub(crate) fn to_words(self) -> CallWords {
        let len = match self {
            Self::Reduce { operands, .. }
            | Self::Allreduce(operands)
            | Self::Scan(operands)
            | Self::ExclusiveScan(operands) => (operands.len as u64).wrapping_add(1),
            _ => 0,
        };
        let root = self.root().map_or(0, |root| (root as u64).wrapping_add(1));
        [self.signature().0.into(), root, len]
    }
}

fn call_of([signature, root, len]: CallWords) -> Call {
    let signature = Signature(signature as u32);
    Call {
        name: NAMES[signature.kind()].into(),
        root: (root as u32).checked_sub(1),
        operation: signature.reduction().map(|reduction| format!("{reduction:?}")),
        bytes: len.checked_sub(1),
    }
}

impl Membership {
    /// The same at every member.
    pub fn id(&self) -> String {
        format!("{:x}", self.name)
    }

    /// Without its members.
    pub fn describe(&self) -> Group {
        let (calls, recent) = self.history.calls.read();
        let name = format!("group {:04x} of {} members", self.name as u16, self.members.len());
        Group { id: self.id(), name, calls, recent: recent.into_iter().map(call_of).collect(), ..Group::default() }
    }
}
