//! One collective call, on its way to Hawser or to the host.

use std::ffi::{c_int, c_void};
use std::time::Instant;

use hawser_transport::Error;
use hawser_transport::raw::{Collective, Memory, TypedMemory, WaitPolicy};

use super::{NAMES, SHARED};
use crate::mpi::abi::{self, Class, Handle, RawHandle, SUCCESS};
use crate::mpi::communicator::{self, Communicator};
use crate::mpi::datatype::Data;
use crate::mpi::error;
use crate::mpi::job::{self, Job};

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
}

impl Typed {
    #[inline(always)]
    pub fn new(address: *mut c_void, count: i64, datatype: RawHandle) -> Self {
        Self { address, count, datatype: datatype.get() }
    }

    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        is_in_place(self.address)
    }

    #[inline(always)]
    pub fn data(&self) -> Outcome<Data> {
        require(!self.is_in_place())?;
        Data::new(self.address, self.count, self.datatype).ok_or(Stop::Declined)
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

pub struct Call<'a> {
    pub job: &'static Job,
    communicator: &'a Communicator,
    /// What this rank's arguments say that it sends, for the report.
    pub bytes: usize,
    #[allow(clippy::vec_box, reason = "each `Memory` points to one of them")]
    typed: Vec<Box<TypedMemory>>,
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

    /// Where `data` begins, for as long as this call lasts.
    #[inline(always)]
    pub fn memory(&mut self, data: Data) -> Memory {
        data.into_contiguous().map_or_else(|typed| self.keep(typed), Memory::from)
    }

    #[inline(never)]
    fn keep(&mut self, typed: TypedMemory) -> Memory {
        self.typed.push(Box::new(typed));
        Memory::from(&*self.typed[self.typed.len() - 1])
    }

    /// # Safety
    ///
    /// The collective's memory is that of this call's arguments.
    pub unsafe fn run(&mut self, collective: &Collective<'_>) -> Outcome {
        let job = self.job;
        // SAFETY: this thread is the one in a collective call on the communicator.
        let group = unsafe { &mut *self.communicator.collective.get() }.group(job, self.communicator)?;
        let mut tend = || job.tend();
        let policy = WaitPolicy::until(None).with_hook(Some(&mut tend));
        // SAFETY: the group is this domain's, and the program leaves a call's buffers alone until it returns.
        Ok(unsafe { job.domain.collective(group, collective, policy) }?)
    }
}

/// Gives a call of `NAMES[row]` to `attempt`, and if that declines, to `host`.
///
/// # Safety
///
/// The thread is in that call, on `comm`.
#[inline(always)]
pub unsafe fn carry(
    row: usize,
    comm: Handle,
    attempt: impl FnOnce(&mut Call<'_>) -> Outcome,
    host: impl FnOnce() -> c_int,
) -> c_int {
    let job = job::get();
    let report = job.report.as_ref().map(|report| (report, Instant::now()));
    let mut outcome = Err(Stop::Declined);
    let mut bytes = 0;
    never_unwind(|| {
        // SAFETY: a communicator is not freed during a call on it.
        let communicator = unsafe { communicator::find(comm) };
        if let Some(communicator) = communicator.filter(|communicator| communicator.members.len() > 1) {
            job.tick();
            let mut call = Call { job, communicator, bytes: 0, typed: Vec::new() };
            outcome = attempt(&mut call);
            bytes = call.bytes;
        }
    });
    let was_carried = !matches!(outcome, Err(Stop::Declined));
    let code = match outcome {
        Ok(()) => SUCCESS,
        Err(Stop::Declined) => host(),
        Err(Stop::Truncated) => error::raise_class(comm, Class::Truncate),
        Err(Stop::Failed(error)) => raise(row, comm, &error),
    };
    if let Some((report, start)) = report {
        report.count(row, was_carried, bytes, start.elapsed());
    }
    code
}

#[cold]
fn raise(row: usize, comm: Handle, error: &Error) -> c_int {
    error::raise(comm, &format!("MPI_{}", NAMES[row]), error)
}

/// An error handler may throw a C++ exception through an entry, but a panic must not leave by that way.
#[inline(always)]
extern "C" fn never_unwind(work: impl FnOnce()) {
    work();
}
