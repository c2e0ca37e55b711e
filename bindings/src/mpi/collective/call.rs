//! One collective call, on its way to Hawser or to the host.

use std::ffi::{c_int, c_void};
use std::mem;

use hawser_transport::raw::{Collective, Group, Memory};
use hawser_transport::{Error, MemberFailureKind};

use super::request::{self, CollectiveRequest};
use super::{NAMES, SHARED, State};
use crate::mpi::abi::{self, Class, Family, Handle, RawHandle, SUCCESS};
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::datatype::{Data, Datatype};
use crate::mpi::diagnosis::{self, Arguments};
use crate::mpi::job::{self, Job};
use crate::mpi::request::RequestId;
use crate::mpi::{error, progress};

/// Why Hawser has not carried a call to a good end.
pub enum Stop {
    /// It is the host's, and nothing has changed.
    Declined,
    /// It has run, and this rank was sent more than it had room for.
    Truncated,
    Failed(Box<Error>),
}

pub type Outcome<T = ()> = Result<T, Stop>;

/// Declines the call unless it `is_for_hawser`.
#[inline(always)]
pub fn require(is_for_hawser: bool) -> Outcome {
    if is_for_hawser { Ok(()) } else { Err(Stop::Declined) }
}

impl From<Error> for Stop {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidArgument(_) => Self::Declined,
            Error::Truncated { .. } => Self::Truncated,
            error => Self::Failed(error.into()),
        }
    }
}

/// A buffer as MPI's calls describe one.
#[derive(Clone, Copy)]
pub struct Typed {
    pub address: *mut c_void,
    pub count: i64,
    pub datatype: Handle,
    is_output: bool,
}

impl Typed {
    #[inline(always)]
    pub fn input(address: *mut c_void, count: i64, datatype: RawHandle) -> Self {
        Self { address, count, datatype: datatype.get(), is_output: false }
    }

    #[inline(always)]
    pub fn output(address: *mut c_void, count: i64, datatype: RawHandle) -> Self {
        Self { address, count, datatype: datatype.get(), is_output: true }
    }

    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        is_in_place(self.address)
    }

    #[inline(always)]
    pub fn find_datatype(&self) -> Option<Datatype> {
        find_datatype(self.datatype, self.is_output)
    }

    #[inline(always)]
    pub fn data(&self) -> Outcome<Data> {
        require(!self.is_in_place())?;
        let data = match self.find_datatype() {
            Some(datatype) => datatype.data(self.address, self.count),
            None => Data::new(self.address, self.count, self.datatype),
        };
        data.ok_or(Stop::Declined)
    }
}

/// Open MPI seldom asks whether the datatype of an output is committed. A rank that declined for that would wait alone.
#[inline(always)]
pub fn find_datatype(handle: Handle, is_output: bool) -> Option<Datatype> {
    if is_output && abi::get().family == Family::OpenMpi {
        Datatype::find_even_uncommitted(handle)
    } else {
        Datatype::find(handle)
    }
}

#[inline(always)]
pub fn is_in_place(address: *mut c_void) -> bool {
    address.addr() == abi::get().in_place
}

/// For a call that passes one buffer as both input and output. The standard forbids that, so it goes to a host that
/// will say so. Under any other it works in place.
#[cold]
pub fn allow_alias() -> Outcome {
    require(SHARED.get().is_some_and(|shared| !shared.refuses_aliases))
}

/// The three forms of each collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Blocking,
    Immediate,
    Persistent,
}

pub struct Call<'a> {
    pub job: &'static Job,
    pub communicator: &'a Communicator,
    pub mode: Mode,
    /// What this rank's arguments say that it sends, for the report.
    pub bytes: usize,
    /// What must last as long as this call or its request. Most calls have nothing.
    pub kept: Option<Box<CollectiveRequest>>,
    /// The request of an immediate call, once that has started.
    pub request: Option<(RequestId, Handle)>,
}

impl Call<'_> {
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.communicator.rank
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.communicator.members.len()
    }

    #[inline(always)]
    pub fn root(&self, root: c_int) -> Outcome<usize> {
        require((root as usize) < self.size()).map(|()| root as usize)
    }

    #[inline(always)]
    pub fn comm(&self) -> Handle {
        self.communicator.handle
    }

    #[inline(always)]
    pub fn state(&mut self) -> &mut State {
        // SAFETY: this thread is the one in a collective call on the communicator, and has only this `Call` for it.
        unsafe { &mut *self.communicator.collective.get() }
    }

    #[inline(always)]
    pub fn group(&mut self) -> Outcome<&mut Group> {
        let (job, communicator) = (self.job, self.communicator);
        Ok(self.state().group(job, communicator)?)
    }

    #[inline(never)]
    pub fn keep(&mut self) -> &mut CollectiveRequest {
        self.kept.get_or_insert_default()
    }

    /// Where `data` begins, for as long as this call or its request lasts.
    #[inline(always)]
    pub fn memory(&mut self, data: Data) -> Memory {
        data.into_contiguous().map_or_else(|typed| self.keep().add(typed), Memory::from)
    }

    /// Runs, starts or plans the collective, as this call's mode asks. Only a blocking call may do so more than once.
    ///
    /// # Safety
    ///
    /// The collective's memory is that of this call's arguments.
    #[inline(always)]
    pub unsafe fn run(&mut self, collective: &Collective<'_>) -> Outcome {
        if self.mode != Mode::Blocking {
            // SAFETY: the caller vouches for the memory.
            return unsafe { request::prepare(self, collective) };
        }
        let (job, communicator) = (self.job, self.communicator);
        let group = self.group()?;
        job.with_wait_policy(
            #[inline(always)]
            // SAFETY: the group is this domain's, and the program leaves a call's buffers alone until it returns.
            |policy| unsafe { job.domain.collective(group, collective, policy) },
        )?;
        if let Some(dissent) = group.take_dissent() {
            diagnosis::warn_of(communicator, &dissent);
        }
        Ok(())
    }
}

/// Gives a call with these `arguments` to `attempt`, and if that declines, to `host`.
///
/// # Safety
///
/// The thread is in that call, on `comm`. Unless the call is blocking, `request` is null or writable.
#[inline(always)]
pub unsafe fn carry(
    arguments: Arguments,
    (mode, request): (Mode, *mut Handle),
    comm: Handle,
    attempt: impl FnOnce(&mut Call<'_>) -> Outcome,
    host: impl FnOnce() -> c_int,
) -> c_int {
    let job = job::get();
    let mut outcome = Err(Stop::Declined);
    let mut bytes = 0;
    never_unwind(
        #[inline(always)]
        || {
            // SAFETY: a communicator is not freed during a call on it.
            let Some(communicator) = (unsafe { communicator::find(comm) }) else { return };
            if communicator.members.len() == 1 || (mode != Mode::Blocking && request.is_null()) {
                return;
            }
            // The MPIs make no progress in a call that only starts work, and Open MPI 4 needs that: it mixes up several
            // `MPI_Comm_idup` if it advances the first before the last has begun.
            if mode == Mode::Blocking {
                job.tick();
            }
            let mut call = Call { job, communicator, mode, bytes: 0, kept: None, request: None };
            communicator.record.calls.begin(arguments.to_words());
            outcome = attempt(&mut call);
            communicator.record.calls.end();
            bytes = call.bytes;
            if mode != Mode::Blocking {
                let made = request::finish(&mut call, mem::replace(&mut outcome, Ok(())));
                // SAFETY: `request` is not null.
                outcome = made.map(|handle| unsafe { abi::get().write(request, 0, handle) });
            }
        },
    );
    let was_carried = !matches!(outcome, Err(Stop::Declined));
    let code = match outcome {
        Ok(()) => SUCCESS,
        Err(Stop::Declined) => {
            if mode == Mode::Immediate {
                progress::note_host_work();
            }
            let _in_host = (mode == Mode::Blocking).then(|| job.enter_host());
            host()
        }
        Err(Stop::Truncated) => error::raise_class(comm, Class::Truncate),
        Err(Stop::Failed(error)) => raise(arguments.row, comm, &error),
    };
    if let Some(report) = &job.report {
        report.count(arguments.row, was_carried, bytes);
    }
    code
}

/// As [`carry`], for the forms that give a request. They share this one copy of it.
///
/// # Safety
///
/// The thread is in that call, on `comm`, and `request` is null or writable.
#[inline(never)]
pub unsafe fn carry_with_request(
    arguments: Arguments,
    form: (Mode, *mut Handle),
    comm: Handle,
    attempt: &dyn Fn(&mut Call<'_>) -> Outcome,
    host: &dyn Fn() -> c_int,
) -> c_int {
    // SAFETY: the caller vouches for the call and for the request.
    unsafe { carry(arguments, form, comm, attempt, host) }
}

#[cold]
fn raise(row: usize, comm: Handle, error: &Error) -> c_int {
    let is_mismatch = matches!(error, Error::Member(failure) if failure.kind == MemberFailureKind::Mismatch);
    // SAFETY: the thread is still in its call on the communicator.
    let explanation = unsafe { communicator::find(comm) }.filter(|_| is_mismatch).and_then(diagnosis::explain_mismatch);
    error::raise(comm, &format!("MPI_{}", NAMES[row]), &explanation.map_or_else(|| error.to_string(), String::from))
}

/// An error handler may throw a C++ exception through an entry, but a panic must not leave by that way.
#[inline(always)]
extern "C" fn never_unwind(work: impl FnOnce()) {
    work();
}
