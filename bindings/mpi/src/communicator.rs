//! What is kept of each communicator. It is an attribute, so it is made by the first collective and freed by MPI.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::{Abi, Handle, SUCCESS, UNDEFINED};
use crate::call::{Outcome, Stop};
use crate::hawser::{Group, hawser_address};
use crate::layer::{Layer, poll_mpi};
use crate::pmpi;

/// MPI lets only one thread at a time make a collective call on a communicator, so its cell needs no lock.
pub struct Communicator {
    pub handle: Handle,
    pub rank: usize,
    /// 0 for an intercommunicator.
    pub size: usize,
    carrier: Cell<Carrier>,
}

#[derive(Clone, Copy)]
enum Carrier {
    /// No call that Hawser could carry has come yet.
    Undecided,
    Hawser(Group),
    Mpi,
}

/// What each rank tells the others.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Ballot {
    address: hawser_address,
    /// Names the group if it is the first rank's. 0 is a veto.
    id: u64,
}

impl Communicator {
    /// Its group, which the ranks make together on first use.
    #[inline(always)]
    pub fn group(&self, layer: &Layer) -> Outcome<Group> {
        match self.carrier.get() {
            Carrier::Hawser(group) => Ok(group),
            Carrier::Mpi => Err(Stop::Declined),
            Carrier::Undecided => self.decide(layer),
        }
    }

    #[cold]
    fn decide(&self, layer: &Layer) -> Outcome<Group> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        self.carrier.set(Carrier::Mpi);
        // A process of another job may lack this library, and would take the ballot for the program's own call.
        if self.size < 2 || self.is_within_world(&layer.abi) != Some(true) {
            return Err(Stop::Declined);
        }
        let endpoint = layer.endpoint();
        let mine = endpoint.map(|endpoint| Ballot { address: endpoint.address, id: NEXT_ID.fetch_add(1, Relaxed) });
        let (mine, mut ballots) = (mine.unwrap_or_default(), vec![Ballot::default(); self.size]);
        let (len, byte) = (size_of::<Ballot>() as c_int, layer.abi.byte);
        // SAFETY: the buffers have those lengths, and every rank is in the same call on this communicator.
        Stop::unless_success(unsafe {
            pmpi::Allgather((&raw const mine).cast(), len, byte, ballots.as_mut_ptr().cast(), len, byte, self.handle)
        })?;

        let endpoint = endpoint.filter(|_| ballots.iter().all(|ballot| ballot.id != 0)).ok_or(Stop::Declined)?;
        let members: Vec<_> = ballots.iter().map(|ballot| ballot.address).collect();
        let group = endpoint.group(&members, ballots[0].id, Some(poll_mpi)).map_err(Stop::failed)?;
        self.carrier.set(Carrier::Hawser(group));
        Ok(group)
    }

    /// The answer is the same at every rank: if one has a member outside its world, so has each.
    fn is_within_world(&self, abi: &Abi) -> Option<bool> {
        if self.handle == abi.comm_world {
            return Some(true);
        }
        let ranks: Vec<_> = (0..self.size as c_int).collect();
        let mut in_world = vec![UNDEFINED; self.size];
        // SAFETY: the handles are live, and the arrays have that length.
        unsafe {
            let group_of = |comm| abi.output(|group| pmpi::Comm_group(comm, group));
            let groups @ [own, world] = [group_of(self.handle)?, group_of(abi.comm_world)?];
            pmpi::Group_translate_ranks(own, ranks.len() as c_int, ranks.as_ptr(), world, in_world.as_mut_ptr());
            groups.into_iter().for_each(|group| _ = pmpi::Group_free(&mut abi.store(group)));
        }
        Some(!in_world.contains(&UNDEFINED))
    }

    /// Keeps the other ranks from waiting for a call that this one could not make.
    pub fn abandon(&self) {
        if let Carrier::Hawser(group) = self.carrier.get() {
            // SAFETY: the group is open.
            unsafe { group.api.hawser_group_abandon(group.raw) };
        }
    }

    /// Closes its group, and gives the bytes that went through that one's shared memory.
    fn leave(&self) -> u64 {
        let bytes = self.shared_bytes();
        if let Carrier::Hawser(group) = self.carrier.replace(Carrier::Mpi) {
            // SAFETY: no call is under way, and the only lasting copy is gone.
            unsafe { group.close() };
        }
        bytes
    }

    fn shared_bytes(&self) -> u64 {
        if let Carrier::Hawser(group) = self.carrier.get() { group.shared_bytes() } else { 0 }
    }
}

/// A short cut to one communicator, which keeps it until it is freed. So whoever finds its own handle here can trust
/// the pointer, whatever other threads do with other communicators.
struct Shortcut {
    handle: AtomicUsize,
    communicator: AtomicPtr<Communicator>,
}

thread_local! {
    /// The communicators whose attribute callbacks this thread may be running.
    static BEING_FREED: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// The communicators that have the attribute.
pub struct Communicators {
    key: c_int,
    /// Asking MPI for an attribute takes longer than some collectives do.
    shortcuts: [Shortcut; 256],
    /// Their addresses.
    all: Mutex<BTreeSet<usize>>,
    bytes_of_the_freed: AtomicU64,
    is_closed: AtomicBool,
}

impl Communicators {
    pub fn new() -> Option<Self> {
        Some(Self {
            // SAFETY: the two functions have the standard's signatures.
            key: pmpi::output(|key| unsafe { pmpi::Comm_create_keyval(never_copy, delete, key, ptr::null_mut()) })?,
            shortcuts: [const { Shortcut { handle: AtomicUsize::new(0), communicator: AtomicPtr::new(ptr::null_mut()) } };
                256],
            all: Mutex::default(),
            bytes_of_the_freed: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        })
    }

    /// # Safety
    ///
    /// The thread is in a collective call on `handle` for `'a`.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, abi: &Abi, handle: Handle) -> Option<&'a Communicator> {
        let shortcut = self.shortcut(handle);
        // SAFETY: a communicator is not freed during a call on it.
        unsafe {
            if shortcut.handle.load(Acquire) == handle.0 && handle.0 != 0 {
                return shortcut.communicator.load(Relaxed).as_ref();
            }
            self.ask_mpi(abi, handle).map(|found| found.as_ref())
        }
    }

    #[inline(always)]
    fn shortcut(&self, handle: Handle) -> &Shortcut {
        &self.shortcuts[usize::from(handle.hash())]
    }

    #[cold]
    fn ask_mpi(&self, abi: &Abi, handle: Handle) -> Option<NonNull<Communicator>> {
        let is_gone = self.is_closed.load(Relaxed) || BEING_FREED.with_borrow(|freed| freed.contains(&handle));
        if handle.0 == 0 || handle == abi.comm_null || is_gone {
            return None;
        }
        let mut value = ptr::null_mut();
        // SAFETY: MPI checks the handle.
        let has_one = pmpi::output(|found| unsafe { pmpi::Comm_get_attr(handle, self.key, &raw mut value, found) })?;
        let found = if has_one != 0 { NonNull::new(value.cast()) } else { self.attach(handle) }?;
        let shortcut = self.shortcut(handle);
        if shortcut.communicator.compare_exchange(ptr::null_mut(), found.as_ptr(), Acquire, Relaxed).is_ok() {
            shortcut.handle.store(handle.0, Release);
        }
        Some(found)
    }

    fn attach(&self, handle: Handle) -> Option<NonNull<Communicator>> {
        // SAFETY: the handle is live, and MPI hands the box back to `delete`.
        unsafe {
            let ask =
                |query: unsafe fn(_, _) -> _| pmpi::output(|answer| query(handle, answer)).map(|n: c_int| n as usize);
            let size = if ask(pmpi::Comm_test_inter)? == 0 { ask(pmpi::Comm_size)? } else { 0 };
            let carrier = Cell::new(Carrier::Undecided);
            let made =
                NonNull::from(Box::leak(Box::new(Communicator { handle, rank: ask(pmpi::Comm_rank)?, size, carrier })));
            self.all().insert(made.as_ptr().expose_provenance());
            (pmpi::Comm_set_attr(handle, self.key, made.as_ptr().cast()) == SUCCESS).then_some(made)
        }
    }

    fn all(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Visits each communicator, while no thread is in a call.
    fn each(&self, mut visit: impl FnMut(&Communicator)) {
        // SAFETY: a communicator leaves the set before it is freed.
        self.all().iter().for_each(|&address| visit(unsafe { &*ptr::with_exposed_provenance(address) }));
    }

    /// The bytes that this rank has sent through its groups' shared memory.
    pub fn shared_bytes(&self) -> u64 {
        let mut bytes = self.bytes_of_the_freed.load(Relaxed);
        self.each(|communicator| bytes += communicator.shared_bytes());
        bytes
    }

    /// Closes the groups of the communicators that the program never freed.
    ///
    /// # Safety
    ///
    /// No thread is in a call.
    pub unsafe fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.shortcuts.iter().for_each(|shortcut| shortcut.handle.store(0, Relaxed));
        self.each(|communicator| _ = communicator.leave());
    }

    /// Runs `free`, and leaves to MPI the collectives that callbacks make on `handle` meanwhile. One that came after this
    /// library's own callback would attach anew, and the next communicator with that handle would inherit the group.
    pub fn while_freeing(&self, handle: Handle, free: impl FnOnce() -> c_int) -> c_int {
        let _ = self.shortcut(handle).handle.compare_exchange(handle.0, 0, Relaxed, Relaxed);
        BEING_FREED.with_borrow_mut(|freed| freed.push(handle));
        let code = free();
        BEING_FREED.with_borrow_mut(Vec::pop);
        code
    }

    fn forget(&self, communicator: &Communicator) {
        let shortcut = self.shortcut(communicator.handle);
        if ptr::eq(shortcut.communicator.load(Relaxed), communicator) {
            shortcut.handle.store(0, Relaxed);
            shortcut.communicator.store(ptr::null_mut(), Release);
        }
        self.all().remove(&ptr::from_ref(communicator).addr());
        self.bytes_of_the_freed.fetch_add(communicator.leave(), Relaxed);
    }
}

unsafe extern "C" fn never_copy(
    _: Handle,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI gives a place for the answer.
    unsafe { copied.write(0) };
    SUCCESS
}

unsafe extern "C" fn delete(_: Handle, _: c_int, value: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: this key's values are boxes from `attach`, and MPI deletes each once.
    let communicator = unsafe { Box::from_raw(value.cast::<Communicator>()) };
    Layer::get().inspect(|layer| layer.communicators.forget(&communicator));
    SUCCESS
}
