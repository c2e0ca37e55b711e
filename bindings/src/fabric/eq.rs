//! Event queues. They belong to the fabric, so each has a lock of its own, which is taken after any domain's.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{process, ptr, slice};

use super::error::{Code, Errno, Result, Success, boundary, require};
use super::handle::header;
use super::output::{ErrorText, explain};
use super::sys::*;
use super::table::{pointer, table};
use super::wait::{self, WaitObject};

/// What the objects bound to a queue share with it.
pub struct EventQueue {
    state: Mutex<State>,
    arrived: Condvar,
    process: u32,
}

struct State {
    events: VecDeque<Event>,
    wait_object: WaitObject,
    text: ErrorText,
}

enum Event {
    Success { kind: u32, bytes: Vec<u8> },
    Failure { eq_entry: EqEntry, errno: Errno, text: String },
}

/// An `fi_eq_entry`, with addresses for its pointers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EqEntry {
    object: usize,
    context: usize,
    data: u64,
}

impl EqEntry {
    pub fn new<F>(object: *const F, context: *mut c_void, data: u64) -> Self {
        Self { object: object.expose_provenance(), context: context.expose_provenance(), data }
    }
}

impl EventQueue {
    pub fn report(&self, kind: u32, EqEntry { object, context, data }: EqEntry) {
        let bytes = [&object.to_ne_bytes()[..], &context.to_ne_bytes(), &data.to_ne_bytes()].concat();
        self.push(Event::Success { kind, bytes });
    }

    pub fn report_failure(&self, eq_entry: EqEntry, errno: Errno, text: String) {
        self.push(Event::Failure { eq_entry, errno, text });
    }

    pub fn try_wait(&self) -> Result {
        let State { events, wait_object, .. } = &mut *self.lock();
        wait_object.set(!events.is_empty())
    }

    fn push(&self, event: Event) {
        let mut state = self.lock();
        state.events.push_back(event);
        state.wait_object.notify();
        self.arrived.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks it once it has an event, or `deadline` has passed.
    fn lock_when_ready(&self, deadline: Option<Instant>) -> MutexGuard<'_, State> {
        let is_empty = |state: &mut State| state.events.is_empty();
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            None => self.arrived.wait_while(self.lock(), is_empty).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                self.arrived.wait_timeout_while(self.lock(), left, is_empty).unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }
}

#[repr(C)]
struct EqHandle {
    descriptor: fid_eq,
    events: Arc<EventQueue>,
    /// Whether the application's error entries have `err_data_size`.
    has_error_size: bool,
    /// Keeps the fabric from closing.
    _fabric: Arc<()>,
}

pub static FID: fi_ops = table!(fi_ops { close: close, control: control } unsupported { bind, ops_open });

static OPS: fi_ops_eq =
    table!(fi_ops_eq { read: read, readerr: readerr, write: write, sread: sread, strerror: strerror });

pub fn open(fabric: Arc<()>, api_version: u32, attr: &fi_eq_attr, context: *mut c_void) -> Result<*mut fid_eq> {
    require(attr.flags & !(FI_WRITE | FI_AFFINITY) == 0, FI_EBADFLAGS)?;
    let state = Mutex::new(State {
        events: VecDeque::new(),
        wait_object: WaitObject::new(attr.wait_obj)?,
        text: ErrorText::new(),
    });
    let events = Arc::new(EventQueue { state, arrived: Condvar::new(), process: process::id() });
    let descriptor = fid_eq { fid: header(FI_CLASS_EQ, &FID, context), ops: pointer(&OPS) };
    let has_error_size = api_version >= version(1, 5);
    Ok(Box::into_raw(Box::new(EqHandle { descriptor, events, has_error_size, _fabric: fabric })).cast())
}

/// The events of `object`, if that is an event queue that this process opened.
///
/// # Safety
///
/// `object` is null or an open object, and stays so while the result is used.
pub unsafe fn events_of<'a>(object: *mut fid) -> Result<&'a Arc<EventQueue>> {
    // SAFETY: an open object starts with its `fid`, and only an event queue has this table.
    let events = unsafe {
        require(object.as_ref().is_some_and(|object| object.ops == pointer(&FID)), FI_EINVAL)?;
        &(*object.cast::<EqHandle>()).events
    };
    require(events.process == process::id(), FI_EOPBADSTATE)?;
    Ok(events)
}

/// # Safety
///
/// `eq` is open.
unsafe fn enter<T: Success, C: Code>(eq: *mut fid_eq, call: impl FnOnce(&EventQueue) -> Result<T>) -> C {
    // SAFETY: `eq` is open for the whole call, and the reference does not outlive that.
    boundary(|| call(unsafe { events_of(eq.cast()) }?))
}

unsafe extern "C" fn close(eq: *mut fid) -> c_int {
    // SAFETY: this table is only on queues that `open` boxed, and nothing uses one after `fi_close`.
    boundary(|| unsafe {
        // In a forked child there is nothing to do.
        if let Ok(events) = events_of(eq) {
            require(Arc::strong_count(events) == 1, FI_EBUSY)?;
            drop(Box::from_raw(eq.cast::<EqHandle>()));
        }
        Ok(())
    })
}

unsafe extern "C" fn control(eq: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    // SAFETY: `fi_control` takes an open queue, and an `out` of the type that the command names.
    unsafe {
        enter(eq.cast(), |events| {
            let State { events, wait_object, .. } = &mut *events.lock();
            wait_object.control(command, out, !events.is_empty())
        })
    }
}

unsafe extern "C" fn read(eq: *mut fid_eq, kind: *mut u32, out: *mut c_void, room: usize, flags: u64) -> isize {
    // SAFETY: `fi_eq_read` takes what `fi_eq_sread` does, less the timeout.
    unsafe { sread(eq, kind, out, room, 0, flags) }
}

unsafe extern "C" fn sread(
    eq: *mut fid_eq,
    kind_out: *mut u32,
    out: *mut c_void,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: `fi_eq_sread` takes an open queue. Each output is null or writable, `out` for `room` bytes.
    unsafe {
        enter(eq, |events| {
            let mut state = if timeout == 0 { events.lock() } else { events.lock_when_ready(wait::deadline(timeout)) };
            let Event::Success { kind, bytes } = state.events.front().ok_or(Errno(FI_EAGAIN))? else {
                return Err(Errno(FI_EAVAIL));
            };
            // As with libfabric's own queues, a reader gets as much of the entry as it has room for.
            let len = if out.is_null() { 0 } else { bytes.len().min(room) };
            if len > 0 {
                out.cast::<u8>().copy_from(bytes.as_ptr(), len);
            }
            if let Some(kind_out) = kind_out.as_mut() {
                *kind_out = *kind;
            }
            if flags & FI_PEEK == 0 {
                state.events.pop_front();
            }
            Ok(len)
        })
    }
}

unsafe extern "C" fn readerr(eq: *mut fid_eq, out: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: `fi_eq_readerr` takes an open queue and a writable entry, with `err_data_size` bytes at its `err_data`.
    unsafe {
        enter(eq, |events| {
            require(!out.is_null(), FI_EINVAL)?;
            let has_size = (*eq.cast::<EqHandle>()).has_error_size;
            let State { events, text: own, .. } = &mut *events.lock();
            let Some(Event::Failure { eq_entry, errno, text }) = events.front() else { return Err(Errno(FI_EAGAIN)) };
            out.cast::<EqEntry>().write(*eq_entry);
            (*out).err = errno.0 as c_int;
            (*out).prov_errno = errno.0 as c_int;
            let size = if has_size { &raw mut (*out).err_data_size } else { ptr::null_mut() };
            own.fill_entry(Some(text), &raw mut (*out).err_data, size);
            if flags & FI_PEEK == 0 {
                events.pop_front();
            }
            Ok(size_of::<fi_eq_err_entry>())
        })
    }
}

unsafe extern "C" fn write(eq: *mut fid_eq, kind: u32, entry: *const c_void, len: usize, _flags: u64) -> isize {
    // SAFETY: `fi_eq_write` takes an open queue, and `len` readable bytes at `entry`.
    unsafe {
        enter(eq, |events| {
            require(len == 0 || !entry.is_null(), FI_EINVAL)?;
            let bytes = if len == 0 { Vec::new() } else { slice::from_raw_parts(entry.cast(), len).to_vec() };
            events.push(Event::Success { kind, bytes });
            Ok(len)
        })
    }
}

unsafe extern "C" fn strerror(
    _: *mut fid_eq,
    prov_errno: c_int,
    err_data: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: `fi_eq_strerror` takes the fields of an error entry, and `room` writable bytes at `out`.
    unsafe { explain(prov_errno, err_data, out, room) }
}
