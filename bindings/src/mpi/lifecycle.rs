//! From the first MPI call to the last.
//!
//! A process votes once: in `MPI_Init`, or if it has only sessions, at its first communicator that spans the job.
//! In the first case the job lasts until `MPI_Finalize`, and what sessions make is the host's, as it may outlive that.
//! In the second it lasts until the program has neither a session nor a world.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::abi::{self, Handle, RawHandle, SUCCESS};
use super::entry::{self, Entry, entries};
use super::interface::{self, Preload};
use super::job::{self, Job};
use super::vote::{self, Model, Voter};
use super::{collective, communicator, constructor, diagnosis, host, message, progress, report, request, window};

host::functions! {
    Init(count: usize, words: usize);
    Init_thread(count: usize, words: usize, wanted: c_int, provided: *mut c_int);
    Finalize();
    Group_rank(group: Handle, rank: *mut c_int);
    Session_init(info: Handle, handler: Handle, session: *mut Handle);
    Session_finalize(session: *mut Handle);
    Group_from_session_pset(session: Handle, name: *const c_char, group: *mut Handle);
    Group_size(group: Handle, size: *mut c_int);
    Comm_create_from_group(group: Handle, tag: *const c_char, info: Handle, handler: Handle, new: *mut Handle);
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Undecided,
    Running(Model),
    /// The vote is under way, or was lost.
    Aside,
    Ended(Model),
}

struct Process {
    phase: Phase,
    /// The program's open sessions.
    sessions: Vec<Handle>,
    has_world: bool,
    own_session: Option<Handle>,
    /// Why some of this process's calls may not reach Hawser.
    obstacle: Option<String>,
}

fn process() -> MutexGuard<'static, Process> {
    static PROCESS: Mutex<Process> = Mutex::new(Process {
        phase: Phase::Undecided,
        sessions: Vec::new(),
        has_world: false,
        own_session: None,
        obstacle: None,
    });
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Moves from one phase to another. False if the process is not in the first.
fn change_phase(from: Phase, to: Phase) -> bool {
    let mut process = process();
    let is_due = process.phase == from;
    if is_due {
        process.phase = to;
    }
    is_due
}

/// Called by `libhawser-mpi.so`, before the program's first MPI call goes ahead.
///
/// # Safety
///
/// It is called once, and `obstacle` is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn hawser_mpi_attach(preload: &Preload, obstacle: *const c_char) {
    if preload.version != interface::VERSION {
        return interface::stand_aside("libhawser-mpi.so and libhawser.so are of different releases", true);
    }
    host::PRELOAD.get_or_init(|| *preload);
    // SAFETY: nothing is routed yet.
    if !unsafe { abi::detect() } {
        let why = format!("{} has none of the ABIs of Open MPI, MPICH and MPI 5", host::file());
        return interface::stand_aside(&why, interface::seems_first_rank());
    }
    // SAFETY: it is not null.
    process().obstacle = (!obstacle.is_null()).then(|| unsafe { CStr::from_ptr(obstacle) }.to_string_lossy().into());
    // The host is about to start threads.
    hawser_transport::raw::prepare_process();
    let entries: Vec<Entry> = entries![
        Init => init,
        Init_thread => init_thread,
        Finalize => finalize,
        Session_init => session_init,
        Session_finalize => session_finalize,
        Comm_create_from_group => create_from_group,
    ];
    entry::route(&entries);
}

/// The entries that need a job.
fn job_entries(job: &Job) -> Vec<Entry> {
    let collectives =
        if job.carries_collectives { collective::entries() } else { progress::entries_without_collectives() };
    [
        constructor::entries(),
        message::entries(),
        request::entries(),
        window::entries(),
        diagnosis::entries(),
        collectives,
    ]
    .concat()
}

/// Holds the vote, unless there has been one. Gives the job if it has now begun.
/// `make_private` is collective, and gets the handler that returns errors.
fn begin(voter: Voter, make_private: fn(Handle) -> Option<Handle>) -> Option<&'static Job> {
    if !change_phase(Phase::Undecided, Phase::Aside) {
        return None;
    }
    let obstacle = process().obstacle.take();
    // SAFETY: only one thread ever leaves the first phase, and the entries are routed below.
    let job = unsafe { job::set(vote::hold(voter, make_private, obstacle)?) };
    if job.carries_collectives {
        collective::start(job);
        window::start(job);
    }
    progress::watch_host(job);
    entry::route(&job_entries(job));
    diagnosis::start(job);
    process().phase = Phase::Running(voter.model);
    Some(job)
}

/// Ends the job around `finalize`, the host's last call.
///
/// Callbacks in that call may communicate to the last, and the helper thread serves peers meanwhile. Afterwards
/// Hawser waits until each of its sends is taken, or its receiver has died or finalized.
fn end(finalize: impl FnOnce() -> c_int) -> c_int {
    let job = job::get();
    diagnosis::begin_finalizing();
    let part = job.report.as_ref().map(|report| report.own_part(job));
    job.domain.with(|access| access.hand_over());
    let code = finalize();
    // Before that call a peer may have been waiting for one of its callbacks.
    if let Some(part) = part {
        report::conclude(job, &part);
    }
    diagnosis::stop(job);
    entry::unroute(&job_entries(job));
    communicator::forget_all();
    job.domain.wait(None, |access| access.drain(job.endpoint).then_some(()));
    // What could not be delivered has been logged.
    let _ = job.domain.close_endpoint(job.endpoint);
    code
}

/// Whether the job lasts until `MPI_Finalize`. In one that sessions began, each rank may leave when it likes.
pub fn ends_in_finalize() -> bool {
    process().phase == Phase::Running(Model::World)
}

/// Whether the job that `model` began is now to end. A forked child has no part in it.
fn is_ending(model: Model) -> bool {
    change_phase(Phase::Running(model), Phase::Ended(model)) && !job::get().domain.is_inherited()
}

fn duplicate_world(errors_return: Handle) -> Option<Handle> {
    let private = vote::together::duplicate(abi::get().comm_world)?;
    // SAFETY: the communicator has just been made, and the handler is predefined.
    (unsafe { host::Comm_set_errhandler(private, errors_return) } == SUCCESS).then_some(private)
}

fn begin_world(code: c_int) -> c_int {
    let world = abi::get().comm_world;
    if code != SUCCESS || std::mem::replace(&mut process().has_world, true) {
        return code;
    }
    match Voter::in_world().and_then(|voter| begin(voter, duplicate_world)) {
        Some(job) => {
            diagnosis::watch_callbacks();
            constructor::adopt(world, Arc::clone(&job.members), 0).map_or(host::ABSENT, |()| SUCCESS)
        }
        None => join_sessions(world, |work| with_group_of(world, work)),
    }
}

fn with_group_of(comm: Handle, work: &dyn Fn(Handle) -> Option<c_int>) -> Option<c_int> {
    // SAFETY: the communicator is live.
    let group = abi::get().output(|group| unsafe { host::Comm_group(comm, group) })?;
    let result = work(group);
    // SAFETY: the group was made above.
    unsafe { host::Group_free(&mut abi::get().store(group)) };
    result
}

/// Adopts a new communicator into a job that sessions began. That job may have ended at some of its members, and then
/// none adopts it. `with_whole` lends the group of the whole job.
fn join_sessions(comm: Handle, with_whole: impl FnOnce(&dyn Fn(Handle) -> Option<c_int>) -> Option<c_int>) -> c_int {
    let phase = process().phase;
    match phase {
        Phase::Running(Model::Sessions) => constructor::adopt_by_agreement(comm),
        Phase::Ended(Model::Sessions) => with_whole(&|whole| Some(constructor::veto(comm, whole))).unwrap_or(SUCCESS),
        _ => SUCCESS,
    }
}

unsafe extern "C-unwind" fn init(count: usize, words: usize) -> c_int {
    // SAFETY: both words are null or the addresses of `argc` and `argv`, and pass through unread.
    begin_world(unsafe { Init(count, words) })
}

unsafe extern "C-unwind" fn init_thread(count: usize, words: usize, wanted: c_int, provided: *mut c_int) -> c_int {
    // SAFETY: the words pass through unread, and the standard makes `provided` writable.
    let start = || unsafe { Init_thread(count, words, wanted, provided) };
    begin_world(diagnosis::starting_host(abi::get().is_thread_multiple(wanted), start))
}

unsafe extern "C-unwind" fn finalize() -> c_int {
    // SAFETY: it is the call that the program made.
    let finalize = || unsafe { Finalize() };
    if is_ending(Model::World) {
        return end(finalize);
    }
    let code = finalize();
    process().has_world = false;
    end_if_unused();
    code
}

/// Ends a job that sessions began, once the program has neither a session nor a world.
fn end_if_unused() {
    let is_unused = {
        let process = process();
        process.sessions.is_empty() && !process.has_world
    };
    if is_unused && is_ending(Model::Sessions) {
        end(close_own_session);
    }
}

unsafe extern "C-unwind" fn session_init(info: RawHandle, handler: RawHandle, session: *mut Handle) -> c_int {
    // SAFETY: these are the program's own arguments, and a call that succeeds has written the session.
    unsafe {
        let code = diagnosis::starting_host(true, || Session_init(info.get(), handler.get(), session));
        if code == SUCCESS {
            process().sessions.push(abi::get().read(session, 0));
        }
        code
    }
}

unsafe extern "C-unwind" fn session_finalize(session: *mut Handle) -> c_int {
    // SAFETY: it is not null.
    let handle = (!session.is_null()).then(|| unsafe { abi::get().read(session, 0) });
    process().sessions.retain(|&open| Some(open) != handle);
    // SAFETY: the host checks the address and the handle.
    let code = unsafe { Session_finalize(session) };
    end_if_unused();
    code
}

/// Calls `work` with the group of the whole job.
fn with_whole_job<T>(session: Handle, work: impl FnOnce(Handle) -> Option<T>) -> Option<T> {
    let abi = abi::get();
    // SAFETY: the session is open, and the name is a C string.
    let group = abi.output(|group| unsafe { Group_from_session_pset(session, c"mpi://WORLD".as_ptr(), group) })?;
    let result = work(group);
    // SAFETY: the group was made above.
    unsafe { host::Group_free(&mut abi.store(group)) };
    result
}

/// This process as a voter, if `group` spans the job.
fn voter_if_spanned(group: Handle) -> Option<Voter> {
    let session = process().sessions.first().copied()?;
    // SAFETY: both groups are live.
    with_whole_job(session, |whole| unsafe {
        let size = host::output(|size| Group_size(whole, size))?;
        let rank = host::output(|rank| Group_rank(whole, rank))?;
        let voter = Voter { model: Model::Sessions, rank: rank as usize, size: size as usize };
        (host::output(|size| Group_size(group, size))? == size).then_some(voter)
    })
}

/// Makes the private communicator of a job that has only sessions. It has a session of its own, as the program may
/// end any of its sessions first.
fn private_from_own_session(errors_return: Handle) -> Option<Handle> {
    let abi = abi::get();
    // SAFETY: the handles are predefined.
    let session = abi.output(|session| unsafe { Session_init(abi.info_null, errors_return, session) })?;
    process().own_session = Some(session);
    with_whole_job(session, |group| {
        // SAFETY: the group is live, and every rank of it makes this call.
        abi.output(|new| unsafe {
            Comm_create_from_group(group, c"hawser".as_ptr(), abi.info_null, errors_return, new)
        })
    })
}

fn close_own_session() -> c_int {
    let (abi, job) = (abi::get(), job::get());
    window::free_communicator();
    // SAFETY: the program has ended its sessions, so nothing uses these again.
    unsafe {
        host::Group_free(&mut abi.store(job.group));
        host::Comm_free(&mut abi.store(job.private));
    }
    finalize_own_session()
}

fn finalize_own_session() -> c_int {
    let session = process().own_session.take();
    // SAFETY: the session is open, and has no objects left.
    session.map_or(SUCCESS, |session| unsafe { Session_finalize(&mut abi::get().store(session)) })
}

unsafe extern "C-unwind" fn create_from_group(
    group: RawHandle,
    tag: *const c_char,
    info: RawHandle,
    handler: RawHandle,
    new: *mut Handle,
) -> c_int {
    // SAFETY: the tag is the program's C string, the host checks the handles, and success writes `new`.
    let (code, made) = unsafe {
        let code = Comm_create_from_group(group.get(), tag, info.get(), handler.get(), new);
        (code, constructor::made(code, new))
    };
    let Some(comm) = made else { return code };
    let phase = process().phase;
    if phase == Phase::Undecided
        && let Some(voter) = voter_if_spanned(group.get())
        && begin(voter, private_from_own_session).is_none()
    {
        finalize_own_session();
    }
    let session = process().sessions.first().copied();
    join_sessions(comm, |work| with_whole_job(session?, work))
}
