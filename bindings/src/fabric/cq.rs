//! Completion queues. They grow as needed, and failures keep their place among the other entries.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;

use super::error::{Errno, Result, require};
use super::handle::{self, Handle, header};
use super::output::{ErrorText, explain};
use super::poll::Pollable;
use super::sys::*;
use super::table::{pointer, table};
use super::wait::{self, WaitObject};

/// Marks an entry that has a [`CqError`]. Bits from 60 up belong to providers.
const FAILED: u64 = 1 << 60;
const FIRST_CAPACITY: usize = 128;

/// An `fi_cq_tagged_entry` and its source. Every format is a prefix of it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CqEntry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
}

impl CqEntry {
    pub const EMPTY: Self = Self { context: 0, flags: 0, len: 0, buf: 0, data: 0, tag: 0, source: FI_ADDR_NOTAVAIL };

    /// # Safety
    ///
    /// `F` is one of libfabric's entry formats.
    #[inline(always)]
    unsafe fn prefix<F: Copy>(&self) -> F {
        // SAFETY: each format is a prefix of this one.
        unsafe { std::ptr::from_ref(self).cast::<F>().read() }
    }
}

const _: () = assert!(offset_of!(CqEntry, source) == size_of::<fi_cq_tagged_entry>());

/// Why an operation failed. The routine outcomes carry no text: every probe that misses is one.
pub enum CqError {
    NoMessage,
    Canceled,
    Truncated { excess: usize },
    Explained(Errno, String),
}

pub struct CompletionQueue {
    /// Those before `taken` have been read.
    entries: Vec<CqEntry>,
    taken: usize,
    /// One for each entry marked [`FAILED`].
    failures: VecDeque<CqError>,
    /// Calls of `fi_cq_signal`, and how many of them had come when a reader last woke for one.
    signals: u64,
    signals_taken: u64,
    text: ErrorText,
    pub wait_object: WaitObject,
}

impl CompletionQueue {
    fn new(wait_object: WaitObject) -> Self {
        let (entries, failures) = Default::default();
        Self { entries, taken: 0, failures, signals: 0, signals_taken: 0, text: ErrorText::new(), wait_object }
    }

    pub fn is_empty(&self) -> bool {
        self.taken == self.entries.len()
    }

    /// `fi_trywait`. A signal that no reader has woken for keeps the caller awake once.
    pub fn try_wait(&mut self) -> Result {
        let is_signaled = std::mem::replace(&mut self.signals_taken, self.signals) != self.signals;
        self.wait_object.set(is_signaled || !self.is_empty())
    }

    #[inline(always)]
    pub fn push(&mut self, entry: CqEntry) {
        if self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        let len = self.entries.len();
        // SAFETY: there is room, and the entry is written before it is counted. `push` would copy it twice.
        unsafe {
            self.entries.as_mut_ptr().add(len).write(entry);
            self.entries.set_len(len + 1);
        }
        self.wait_object.notify();
    }

    #[cold]
    fn make_room(&mut self) {
        self.entries.drain(..std::mem::take(&mut self.taken));
        self.entries.reserve(self.entries.len().max(FIRST_CAPACITY));
    }

    pub fn push_failure(&mut self, entry: CqEntry, failure: CqError) {
        self.push(CqEntry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// Moves up to `count` entries to `out`, stopping at a failure. `None` if the queue is empty.
    ///
    /// # Safety
    ///
    /// `out`, and `sources` unless null, have room for `count` entries, and `F` is one of libfabric's entry formats.
    #[inline(always)]
    unsafe fn take<F: Copy>(&mut self, out: *mut F, sources: *mut fi_addr_t, count: usize) -> Option<Result<usize>> {
        if self.entries.get(self.taken)?.flags & FAILED != 0 {
            return Some(Err(Errno(FI_EAVAIL)));
        }
        let mut taken = 0;
        while taken < count
            && let Some(entry) = self.entries.get(self.taken + taken)
            && entry.flags & FAILED == 0
        {
            // SAFETY: `taken` is below `count`, for which both arrays have room, and `F` is an entry format.
            unsafe {
                out.add(taken).write(entry.prefix());
                if !sources.is_null() {
                    sources.add(taken).write(entry.source);
                }
            }
            taken += 1;
        }
        self.taken += taken;
        Some(Ok(taken))
    }

    fn take_failure(&mut self) -> Option<(CqEntry, CqError)> {
        let entry = *self.entries.get(self.taken).filter(|entry| entry.flags & FAILED != 0)?;
        self.taken += 1;
        Some((CqEntry { flags: entry.flags & !FAILED, ..entry }, self.failures.pop_front()?))
    }
}

pub static FID: fi_ops = table!(fi_ops { close: close, control: control } unsupported { bind, ops_open });

const fn ops<F: Copy>() -> fi_ops_cq {
    table!(fi_ops_cq {
        read: read::<F>,
        readfrom: readfrom::<F>,
        readerr: readerr,
        sread: sread::<F>,
        sreadfrom: sreadfrom::<F>,
        signal: signal,
        strerror: strerror,
    })
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_cq_open` takes an open domain, readable attributes, and a writable `out`.
    unsafe {
        handle::open(domain, out, |domain| {
            let attr = attr.as_ref().ok_or(Errno(FI_EINVAL))?;
            require(attr.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
            let wait_object = WaitObject::new(attr.wait_obj)?;
            let ops = match attr.format {
                FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { ops::<fi_cq_entry>() },
                FI_CQ_FORMAT_MSG => &const { ops::<fi_cq_msg_entry>() },
                FI_CQ_FORMAT_DATA => &const { ops::<fi_cq_data_entry>() },
                FI_CQ_FORMAT_TAGGED => &const { ops::<fi_cq_tagged_entry>() },
                _ => return Err(Errno(FI_EINVAL)),
            };
            let key = domain.with(|access| access.sink().queues.insert(CompletionQueue::new(wait_object)));
            Ok((fid_cq { fid: header(FI_CLASS_CQ, &FID, context), ops: pointer(ops) }, key))
        })
    }
}

unsafe extern "C" fn close(cq: *mut fid) -> c_int {
    // SAFETY: `fi_close` takes an open completion queue, which nothing uses afterwards.
    unsafe {
        handle::close::<fid_cq>(cq, |cq| {
            cq.domain.with(|access| {
                require(!access.sink().is_in_use(Pollable::Queue(cq.key)), FI_EBUSY)?;
                access.sink().queues.remove(cq.key);
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn control(cq: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    // SAFETY: `fi_control` takes an open queue, and an `out` of the type that the command names.
    unsafe {
        Handle::from_c(cq.cast::<fid_cq>()).enter(|cq| {
            cq.domain.with(|access| {
                let queue = &mut access.sink().queues[cq.key];
                queue.wait_object.control(command, out, !queue.is_empty())
            })
        })
    }
}

unsafe extern "C" fn read<F: Copy>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: `fi_cq_read` takes an open queue and room for `count` entries. `open` chose `F` by the queue's format.
    unsafe { poll::<F>(cq, out, count, null_mut()) }
}

unsafe extern "C" fn readfrom<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: `fi_cq_readfrom` takes an open queue, and room for `count` entries of its format and as many sources.
    unsafe { poll::<F>(cq, out, count, sources) }
}

/// # Safety
///
/// `cq` is open and has format `F`. `out`, and `sources` unless null, have room for `count` entries.
#[inline(always)]
unsafe fn poll<F: Copy>(cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: `cq` is open, and `take` has this function's requirements of `out` and `sources`.
    unsafe {
        Handle::from_c(cq).enter_quickly(
            #[inline(always)]
            move |cq| {
                // Reading no entries is how an application asks for progress, whatever the queue holds.
                if count == 0 {
                    cq.domain.progress();
                }
                let taken = cq.domain.poll(
                    #[inline(always)]
                    move |access| access.sink().queues[cq.key].take(out.cast::<F>(), sources, count),
                );
                taken.unwrap_or(Err(Errno(FI_EAGAIN)))
            },
        )
    }
}

unsafe extern "C" fn sread<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: `fi_cq_sread` takes what `fi_cq_sreadfrom` does, less the sources.
    unsafe { sreadfrom::<F>(cq, out, count, null_mut(), condition, timeout) }
}

/// A threshold in `_condition` is only a hint, so the first entry ends the wait.
unsafe extern "C" fn sreadfrom<F: Copy>(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: `fi_cq_sreadfrom` takes an open queue, and room for `count` entries of its format and as many sources.
    unsafe {
        Handle::from_c(cq).enter(|cq| {
            // A signal wakes every reader that is waiting, or else the next one.
            let mut signals_before = None;
            let taken = cq.domain.wait(wait::deadline(timeout), |access| {
                let queue = &mut access.sink().queues[cq.key];
                let is_signaled = *signals_before.get_or_insert(queue.signals_taken) != queue.signals;
                queue.take(out.cast::<F>(), sources, count).or_else(|| {
                    queue.signals_taken = queue.signals;
                    is_signaled.then_some(Err(Errno(FI_EAGAIN)))
                })
            });
            taken.unwrap_or(Err(Errno(FI_EAGAIN)))
        })
    }
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: `fi_cq_readerr` takes an open queue and a writable entry, with `err_data_size` bytes at its `err_data`.
    // It is written field by field, because its size depends on the headers that the application was built with.
    unsafe {
        Handle::from_c(cq).enter(|cq| {
            require(!out.is_null(), FI_EINVAL)?;
            let taken = cq.domain.poll(|access| {
                let api_version = access.sink().config.api_version;
                let queue = &mut access.sink().queues[cq.key];
                let (entry, failure) = queue.take_failure()?;
                let (errno, excess, text) = match &failure {
                    CqError::NoMessage => (FI_ENOMSG, 0, None),
                    CqError::Canceled => (FI_ECANCELED, 0, None),
                    CqError::Truncated { excess } => (FI_ETRUNC, *excess, None),
                    CqError::Explained(Errno(errno), text) => (*errno, 0, Some(text)),
                };
                out.cast::<fi_cq_tagged_entry>().write(entry.prefix());
                (*out).olen = excess;
                (*out).err = errno as c_int;
                (*out).prov_errno = errno as c_int;
                let size = if api_version >= version(1, 5) { &raw mut (*out).err_data_size } else { null_mut() };
                queue.text.fill_entry(text, &raw mut (*out).err_data, size);
                if api_version >= version(1, 20) {
                    // That version appended `src_addr`.
                    size.add(1).cast::<fi_addr_t>().write(entry.source);
                }
                Some(1_usize)
            });
            taken.ok_or(Errno(FI_EAGAIN))
        })
    }
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    // SAFETY: `fi_cq_signal` takes an open queue.
    unsafe { Handle::from_c(cq) }.enter(|cq| {
        cq.domain.with(|access| {
            let queue = &mut access.sink().queues[cq.key];
            queue.signals += 1;
            queue.wait_object.notify();
            access.notify();
        });
        Ok(())
    })
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    prov_errno: c_int,
    err_data: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: `fi_cq_strerror` takes the fields of an error entry, and `room` writable bytes at `out`.
    unsafe { explain(prov_errno, err_data, out, room) }
}
