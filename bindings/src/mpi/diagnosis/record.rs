//! A communicator's name and its last few collectives, by which a mismatch is explained.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, OnceLock, PoisonError};

use hawser_diagnosis::{Call, Group, Ranks, words};
use hawser_transport::Reduction;
use hawser_transport::raw::{CallLog, CallWords, Dissent};

use crate::mpi::abi::{self, Handle, RawHandle, SUCCESS};
use crate::mpi::collective::NAMES;
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::entry::{Entry, entries};
use crate::mpi::interface::say;
use crate::mpi::{datatype, host, job};

#[derive(Default)]
pub struct Record {
    pub calls: CallLog,
    name: Mutex<Option<String>>,
    /// Why its collectives fail, once that has been asked.
    mismatch: OnceLock<Option<String>>,
}

/// The arguments of a collective on which its members must agree.
#[derive(Clone, Copy)]
pub struct Arguments {
    /// Its place in [`NAMES`].
    pub row: usize,
    pub root: Option<c_int>,
    /// Only then must the count and the datatype agree.
    pub reduces: bool,
    pub count: Option<i64>,
    pub datatype: Option<RawHandle>,
}

impl Arguments {
    /// The fields are the row and the root plus one; and a reduction's count and datatype.
    #[inline(always)]
    pub fn to_words(self) -> CallWords {
        let first = self.row as u64 | u64::from(self.root.map_or(0, |root| root.wrapping_add(1) as u32)) << 32;
        match (self.reduces, self.count, self.datatype) {
            (true, Some(count), Some(datatype)) => [first, count as u64, datatype.bits() as u64],
            _ => [first, 0, 0],
        }
    }
}

fn call_of([first, count, datatype]: CallWords) -> Call {
    let len = || datatype::contiguous(RawHandle::from_bits(datatype as usize).get(), count as i64);
    Call {
        name: format!("MPI_{}", NAMES.get(first as u32 as usize).unwrap_or(&"")),
        root: ((first >> 32) as u32).checked_sub(1),
        // Operations that differ hold no call up.
        operation: None,
        bytes: (datatype != 0).then(len).flatten().map(|len| len as u64),
    }
}

fn name_of(reduction: Reduction) -> &'static str {
    match reduction {
        Reduction::Min => "MPI_MIN",
        Reduction::Max => "MPI_MAX",
        Reduction::Sum => "MPI_SUM",
        Reduction::Prod => "MPI_PROD",
        Reduction::LogicalAnd => "MPI_LAND",
        Reduction::LogicalOr => "MPI_LOR",
        Reduction::LogicalXor => "MPI_LXOR",
        Reduction::BitAnd => "MPI_BAND",
        Reduction::BitOr => "MPI_BOR",
        Reduction::BitXor => "MPI_BXOR",
        Reduction::MinLoc => "MPI_MINLOC",
        Reduction::MaxLoc => "MPI_MAXLOC",
        _ => "another operation",
    }
}

/// The parts of a split share their context, so the id has the job's rank of the first member too.
fn id_of(communicator: &Communicator, first_member: usize) -> String {
    format!("{:x}.{first_member}", communicator.context)
}

/// Without its members. `first_member` is a rank of the job.
pub(super) fn group_of(communicator: &Communicator, first_member: usize) -> Group {
    let record = &communicator.record;
    let name = record.name.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_else(|| {
        if communicator.handle == abi::get().comm_world {
            return "MPI_COMM_WORLD".into();
        }
        let label = communicator::derive_context(communicator.context, first_member as u64) as u16;
        format!("communicator {label:04x} of {}", words::count(communicator.members.len(), "rank"))
    });
    let (calls, recent) = record.calls.read();
    let recent = recent.into_iter().map(call_of).collect();
    Group { id: id_of(communicator, first_member), name, calls, recent, ..Group::default() }
}

/// Asks the other members of a communicator what they called, after its collective has failed with a mismatch.
#[cold]
pub fn explain_mismatch(communicator: &Communicator) -> Option<&str> {
    let explanation = communicator.record.mismatch.get_or_init(|| {
        let job = job::get();
        let first_member = job.members.iter().position(|&member| member == communicator.members[0])?;
        Some(job.domain.find_mismatch(&id_of(communicator, first_member), communicator.rank)?.sentence)
    });
    explanation.as_deref()
}

/// The MPIs let a reduction finish whose members name different operations, so Hawser does too.
#[cold]
pub fn warn_of(communicator: &Communicator, dissent: &Dissent) {
    let job = job::get();
    let rank_of = |member: usize| job.members.iter().position(|&peer| peer == communicator.members[member]);
    let others: Ranks = dissent.members.iter().filter_map(|&member| Some(rank_of(member as usize)? as u32)).collect();
    let own = Ranks::from(vec![job.rank as u32]);
    // One that differs from several is the odd one.
    let (odd, odd_reduction, usual, usual_reduction) = match others.only() {
        Some(_) => (others, dissent.theirs, own, dissent.own),
        None => (own, dissent.own, others, dissent.theirs),
    };
    let group = group_of(communicator, rank_of(0).unwrap_or(0));
    let (Some(odd), Some(Call { name: call, .. })) = (odd.first(), group.recent.last()) else { return };
    say(&format!(
        "hawser: warning: {} called {call} with {} where {} {usual} called it with {}, in collective number {} on {}. \
         The result is undefined.\n",
        job.domain.with(|access| access.peer_name(job.members[odd as usize])),
        name_of(odd_reduction),
        if usual.len() == 1 { "rank" } else { "ranks" },
        name_of(usual_reduction),
        words::number(group.calls),
        group.name,
    ));
}

pub fn entries() -> Vec<Entry> {
    unsafe extern "C-unwind" fn set_name(comm: RawHandle, name: *const c_char) -> c_int {
        host::functions! {
            Comm_set_name(comm: Handle, name: *const c_char);
        }
        // SAFETY: the host checks both arguments, so after a success the name is a C string.
        unsafe {
            let code = Comm_set_name(comm.get(), name);
            if let (SUCCESS, false, Some(communicator)) = (code, name.is_null(), communicator::find(comm.get())) {
                let name = words::printable(CStr::from_ptr(name).to_string_lossy().trim());
                let name = Some(name.chars().take(64).collect::<String>());
                *communicator.record.name.lock().unwrap_or_else(PoisonError::into_inner) =
                    name.filter(|it| !it.is_empty());
            }
            code
        }
    }
    entries![Comm_set_name => set_name]
}
