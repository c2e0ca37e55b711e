//! One collective call, on its way to Hawser or to MPI.

use std::cell::Cell;
use std::ffi::{CString, c_int, c_void};
use std::time::Instant;

use crate::abi::{Handle, SUCCESS};
use crate::communicator::Communicator;
use crate::entry::Kind;
use crate::hawser::{Api, HAWSER_INVALID_ARGUMENT, HAWSER_OK, hawser_group, hawser_result};
use crate::layer::Layer;
use crate::pmpi;

/// Why Hawser has not carried a call to its end.
pub enum Stop {
    /// It is MPI's, and nothing has changed.
    Declined,
    /// MPI has found an error, and called the handler.
    Raised(c_int),
    Failed(Box<str>),
}

pub type Outcome<T = ()> = Result<T, Stop>;

impl Stop {
    #[inline(always)]
    pub fn unless(is_for_hawser: bool) -> Outcome {
        if is_for_hawser { Ok(()) } else { Err(Self::Declined) }
    }

    pub fn unless_success(code: c_int) -> Outcome {
        if code == SUCCESS { Ok(()) } else { Err(Self::Raised(code)) }
    }

    pub fn failed(why: impl Into<Box<str>>) -> Self {
        Self::Failed(why.into())
    }
}

pub struct Call<'a> {
    pub layer: &'a Layer,
    pub communicator: &'a Communicator,
    /// What this rank's arguments say that it sends, for the report.
    pub bytes: Cell<usize>,
}

impl Call<'_> {
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.communicator.rank
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.communicator.size
    }

    #[inline(always)]
    pub fn root(&self, root: c_int) -> Outcome<usize> {
        Stop::unless((root as usize) < self.size()).map(|()| root as usize)
    }

    #[inline(always)]
    pub fn is_in_place(&self, buffer: *mut c_void) -> bool {
        buffer.addr() == self.layer.abi.in_place
    }

    /// For a rank that sends itself another length than it expects. The others cannot know, so it cannot decline.
    #[cold]
    pub fn refuse_lengths<T>(&self, sent: usize, expected: usize) -> Outcome<T> {
        self.carrier()?;
        Err(Stop::failed(format!(
            "this rank sends itself {sent} bytes and expects {expected}: make the counts agree, or use \
             `hawser run --no-collectives`"
        )))
    }

    /// The way into Hawser. A communicator's first use of it is collective, so a call is checked beforehand.
    #[inline(always)]
    pub fn carrier(&self) -> Outcome<Carrier> {
        self.communicator.group(self.layer).map(Carrier)
    }
}

pub struct Carrier(crate::hawser::Group);

impl Carrier {
    #[inline(always)]
    pub fn run(self, collective: impl FnOnce(&Api, *mut hawser_group) -> hawser_result) -> Outcome {
        match collective(self.0.api, self.0.raw) {
            HAWSER_OK => Ok(()),
            HAWSER_INVALID_ARGUMENT => Err(Stop::Declined),
            failure => self.0.api.check(failure).map_err(Stop::failed),
        }
    }
}

/// Gives a call on `comm` to `attempt`, and if that declines, to `mpi`.
///
/// # Safety
///
/// The thread is in that call.
#[inline(always)]
pub unsafe fn carry(
    kind: Kind,
    comm: Handle,
    attempt: impl FnOnce(&Call<'_>) -> Outcome,
    mpi: impl FnOnce() -> c_int,
) -> c_int {
    let Some(layer) = Layer::get() else { return mpi() };
    let (comm, report) = (layer.abi.clean(comm), layer.report.as_ref().map(|report| (report, Instant::now())));
    let (mut outcome, mut bytes) = (Err(Stop::Declined), 0);
    never_unwind(
        #[inline(always)]
        || {
            // SAFETY: as the caller promises.
            let found = unsafe { layer.communicators.find(&layer.abi, comm) };
            if let Some(communicator) = found.filter(|communicator| communicator.size > 0) {
                let call = Call { layer, communicator, bytes: Cell::new(0) };
                (outcome, bytes) = (attempt(&call), call.bytes.get());
                if matches!(outcome, Err(Stop::Raised(_) | Stop::Failed(_))) {
                    communicator.abandon();
                }
            }
        },
    );
    let (code, was_carried) = match outcome {
        Ok(()) => (SUCCESS, true),
        Err(Stop::Declined) => (mpi(), false),
        Err(Stop::Raised(code)) => (code, true),
        Err(Stop::Failed(why)) => (raise(layer, kind, comm, &why), true),
    };
    if let Some((report, start)) = report {
        report.count(kind, was_carried, bytes, start.elapsed());
    }
    code
}

/// An error handler may throw a C++ exception through an entry, but a panic must not leave by that way.
#[inline(always)]
extern "C" fn never_unwind(work: impl FnOnce()) {
    work();
}

/// Calls the communicator's handler with a new code of class `MPI_ERR_OTHER`, whose string says why.
#[cold]
fn raise(layer: &Layer, kind: Kind, comm: Handle, why: &str) -> c_int {
    /// Open MPI's limit, with room for the terminator. MPICH's is higher.
    const LONGEST: usize = 255;
    let text = format!("MPI_{kind:?} failed in Hawser: {why}");
    let text = CString::new(&text[..text.floor_char_boundary(LONGEST)]).unwrap_or_default();
    let class = layer.abi.err_other;
    // SAFETY: the text is a string, and the handle is live.
    unsafe {
        let code = pmpi::output(|code| pmpi::Add_error_code(class, code));
        let code = code.filter(|&code| pmpi::Add_error_string(code, text.as_ptr()) == SUCCESS).unwrap_or(class);
        pmpi::Comm_call_errhandler(comm, code);
        code
    }
}
